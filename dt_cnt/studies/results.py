"""A study's results file, which has one JSON line for each run that finished or diverged.

A line holds all that a report needs, and no local path, so the file can be committed or moved.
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
from dt_cnt.upgrade import FORMAT_VERSION, check_version, upgraded

NAME = "results.jsonl"  # in the study's folder, unless the user names another file
MAX_BYTES = 1 << 30
MAX_CURVE_POINTS = 100
Entry = dict[str, Any]  # one line; `read_folder` shows its keys


def read_folder(run: Run) -> Entry:
    """Collect a run folder's JSON files. "result" is None until the run has finished."""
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
    """Shorten paths to file names."""
    saved = entry["config"]
    data, train = (saved["settings"][name] for name in ("data", "train"))
    for section, key in ((saved["data"], "store"), (data, "path"), (train, "init_from")):
        if section.get(key):
            section[key] = Path(section[key]).name
    if data.get("more"):
        data["more"] = [Path(path).name for path in data["more"]]
    if "reads" in saved:
        reads = saved["reads"].items()
        saved["reads"] = {Path(k).name if Path(k).is_absolute() else k: v for k, v in reads}
    return entry


def thinned(entry: Entry) -> Entry:
    """Drop the evaluation that the result repeats, and most lines of metrics."""
    result = entry["result"] or {}
    evals = [e for e in entry["evals"] if any(result.get(key) != e[key] for key in e)]
    always_logged = {"format_version", "update", "lr", "loss"}  # prefer lines with a validation
    lines = [line for line in entry["metrics"] if set(line) - always_logged] or entry["metrics"]
    lines = lines[:: -(len(lines) // MAX_CURVE_POINTS + 1)][::-1]  # thin out, keeping the last
    metrics = [{k: v for k, v in line.items() if k != "format_version"} for line in lines]
    return {"format_version": FORMAT_VERSION, **entry, "evals": evals, "metrics": metrics}


def lines(path: Path) -> Iterator[tuple[int, str]]:
    numbered = enumerate(read_text(path, MAX_BYTES).split("\n"), 1)
    return ((number, text) for number, text in numbered if text.strip())


def parse(text: str, where: str) -> Entry:
    try:
        entry = json.loads(text)
    except (json.JSONDecodeError, RecursionError):
        raise UserError(f"{where} is not valid JSON. Fix or remove that line.") from None
    fields = entry if isinstance(entry, dict) else {}
    if "format_version" in fields:  # first, since a later version may have other fields
        check_version(where, fields["format_version"])
    types = {"format_version": int, "run": str, "config": dict, "evals": list, "metrics": list}
    types |= {"diverged": int, "result": NoneType} if "diverged" in fields else {"result": dict}
    if not all(name in fields and isinstance(fields[name], types[name]) for name in types):
        raise UserError(f"{where} is not a run's results, as `dt-cnt sweep` writes them.")
    for report in filter(None, [fields["result"], *fields["evals"]]):
        upgraded("result", report, report.get("format_version", fields["format_version"]), where)
    saved = fields["config"]
    return fields | {"config": upgraded_config(saved, saved.get("format_version"), where)}


def read_results(path: Path) -> dict[str, Entry]:
    """Return finished runs by name. Where a name repeats, as after a merge, the first counts."""
    finished: dict[str, Entry] = {}
    for number, text in lines(path) if path.exists() else ():
        entry = parse(text, f"Line {number} of {path}")
        if entry["result"] is not None:
            finished.setdefault(entry["run"], entry)
    return finished


def _outcome(entry: Entry) -> tuple[str, bool]:
    """Identify a line. A retry that finishes gets a new one, so the divergence stays on record."""
    return entry["run"], "diverged" in entry


def record(path: Path, runs: Iterable[Run]) -> None:
    """Add a line for each run that has ended, or update its line. A score is never replaced."""
    ended = (run for run in runs if run.result.exists() or run.diverged.exists())
    entries = [thinned(_portable(read_folder(run))) for run in ended]
    if not entries:
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_name(f".{path.name}.lock")):
        texts = [text for _, text in lines(path)] if path.exists() else []
        existing = [parse(text, f"A line of {path}") for text in texts]
        indices = {_outcome(entry): index for index, entry in reversed(list(enumerate(existing)))}
        for entry in entries:
            text = json.dumps(entry, separators=(",", ":"))
            if (index := indices.get(_outcome(entry))) is None:
                texts.append(text)
            elif existing[index]["result"] == entry["result"]:
                texts[index] = text
        with atomic(path) as temporary:
            temporary.write_text("".join(f"{text}\n" for text in texts), encoding="utf-8")
