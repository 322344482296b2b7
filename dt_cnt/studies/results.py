"""A study's results file: JSON Lines, a line for each run that ended, with all that a report reads.

It holds no path of the machine that wrote it, so it can be committed, and carried to another.
"""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import NoneType
from typing import Any

from filelock import FileLock

from dt_cnt.errors import UserError
from dt_cnt.files import atomic, read_text
from dt_cnt.runs import Run, upgraded_config
from dt_cnt.upgrade import FORMAT_VERSION, check_version

NAME = "results.jsonl"  # in the study's folder, unless the user names another file
MAX_BYTES = 1 << 30
MAX_CURVE_POINTS = 100
Entry = dict[str, Any]  # run, config, result, evals and metrics; and diverged, if it did


def read_folder(run: Run) -> Entry:
    """Return a run folder's JSON. The result is None until the run has finished."""
    diverged = None if run.result.exists() else run.diverged_by()
    return {
        "run": run.folder.name,
        "config": Run.read(run.config),
        "result": Run.read(run.result) if run.result.exists() else None,
        "evals": [Run.read(path) for path in sorted(run.evals.glob("[!.]*.json"))],
        "metrics": run.read_metrics(),
        **({} if diverged is None else {"diverged": diverged}),
    }


def _portable(entry: Entry) -> Entry:
    """Drop paths, the evaluation that the result repeats, and most lines of metrics."""
    saved, result = entry["config"], entry["result"] or {}
    data, train = (saved["settings"][name] for name in ("data", "train"))
    for section, key in ((saved["data"], "store"), (data, "path"), (train, "init_from")):
        if section.get(key):
            section[key] = Path(section[key]).name
    if data.get("more"):
        data["more"] = [Path(path).name for path in data["more"]]
    if "reads" in saved:
        reads = saved["reads"].items()
        saved["reads"] = {Path(k).name if Path(k).is_absolute() else k: v for k, v in reads}
    evals = [e for e in entry["evals"] if any(result.get(key) != e[key] for key in e)]
    plain = {"format_version", "update", "lr", "loss"}
    lines = [line for line in entry["metrics"] if set(line) - plain] or entry["metrics"]
    lines = lines[:: -(len(lines) // MAX_CURVE_POINTS + 1)][::-1]  # so that the last stays
    metrics = [{k: v for k, v in line.items() if k != "format_version"} for line in lines]
    return {"format_version": FORMAT_VERSION, **entry, "evals": evals, "metrics": metrics}


def lines(path: Path) -> Iterator[tuple[int, str]]:
    numbered = enumerate(read_text(path, MAX_BYTES).split("\n"), 1)
    return ((number, text) for number, text in numbered if text.strip())


def parse(text: str, where: str) -> Entry:
    try:
        entry = json.loads(text)
    except (json.JSONDecodeError, RecursionError):
        raise UserError(f"{where} is not valid JSON. Mend or remove that line.") from None
    fields = entry if isinstance(entry, dict) else {}
    if "format_version" in fields:  # first, since a later version may have other fields
        check_version(where, fields["format_version"])
    kinds = {"format_version": int, "run": str, "config": dict, "evals": list, "metrics": list}
    kinds |= {"diverged": int, "result": NoneType} if "diverged" in fields else {"result": dict}
    if not all(name in fields and isinstance(fields[name], kinds[name]) for name in kinds):
        raise UserError(f"{where} is not a run's results, as `dt-cnt sweep` writes them.")
    saved = fields["config"]
    return fields | {"config": upgraded_config(saved, saved.get("format_version"), where)}


def read_results(path: Path) -> dict[str, Entry]:
    """Return finished runs by name. Where a name repeats, as after a merge, the first counts."""
    held: dict[str, Entry] = {}
    for number, text in lines(path) if path.exists() else ():
        entry = parse(text, f"Line {number} of {path}")
        if entry["result"] is not None:
            held.setdefault(entry["run"], entry)
    return held


def _outcome(entry: Entry) -> tuple[str, bool]:
    """Rounding can decide whether a run diverges, so a luckier try must not erase that it did."""
    return entry["run"], "diverged" in entry


def keep(path: Path, runs: Iterable[Run]) -> None:
    """Add the runs that have ended, or bring their lines up to date. No score is ever replaced."""
    ended = (run for run in runs if run.result.exists() or run.diverged.exists())
    entries = [_portable(read_folder(run)) for run in ended]
    if not entries:
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_name(f".{path.name}.lock")):
        texts = [text for _, text in lines(path)] if path.exists() else []
        held = [parse(text, f"A line of {path}") for text in texts]
        places = {_outcome(entry): place for place, entry in reversed(list(enumerate(held)))}
        for entry in entries:
            text = json.dumps(entry, separators=(",", ":"))
            if (place := places.get(_outcome(entry))) is None:
                texts.append(text)
            elif held[place]["result"] == entry["result"]:
                texts[place] = text
        with atomic(path) as temporary:
            temporary.write_text("".join(f"{text}\n" for text in texts), encoding="utf-8")
