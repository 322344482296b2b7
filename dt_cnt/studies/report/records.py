"""Reading run folders and results files. Only JSON is needed: no weights, no data and no torch."""

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from dt_cnt import tasks
from dt_cnt.config import Overlay
from dt_cnt.data.atari.emulation import Emulation
from dt_cnt.engine.identity import Identity
from dt_cnt.errors import UserError
from dt_cnt.runs import Run
from dt_cnt.settings import algorithms
from dt_cnt.studies import results
from dt_cnt.studies.results import Entry

ESTIMATED = " (estimated)"  # ends the name of a task whose scores are estimates from logs
# What leaves a score's meaning the same. The games played are compared as facts.
INCIDENTAL = {
    *("train.seed", "train.micro_batch"),
    *(f"eval.{key}" for key in ("episodes", "every", "first_seed", "targets", "protocol")),
    *(f"eval.{key}" for key in ("max_steps", "score", "target_quantile", "levels", "examples")),
}


class _DeclinedError(UserError):
    pass


class _Checked(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)


class _Target(_Checked):
    target_return: float | None
    mean: float
    normalised: float | None = None


class _Evaluation(_Checked):
    update: int
    protocol: str
    emulator: Emulation
    target_unit: str
    temperature: float | None = None  # older evaluations had the run's own
    sample_steps: int | None = None
    execute: int | None = None
    scored_by: str = "sum"
    env: str | None = None
    env_options: dict[str, Any] | None = None
    env_wrappers: list[Any] | None = None
    env_code: str | None = None
    seeds: list[int] = Field(min_length=1)
    targets: list[_Target] = Field(min_length=1)


class _Estimate(_Checked):
    update: int
    target_return: float | None
    estimate: float | None
    low: float | None = None
    high: float | None = None
    declined: str | None
    steps: int
    logs: str
    simulator: int = 1  # its version


class _Result(_Checked):
    noise_sensitivity: float | None = None


class _Accuracy(_Checked):
    accuracy: float


@dataclass(frozen=True)
class Record:
    """One run's score on one task."""

    run: str
    seed: int
    task: Overlay  # the data, and how the score was taken
    settings: Overlay  # all else that it takes to be the same experiment, but for the seed
    names: tuple[str, ...] = ()  # the parts of its name
    score: float = 0.0
    metrics: list[dict[str, Any]] = field(default_factory=list)
    chosen: frozenset[str] = frozenset()  # the settings that came from the user, not a preset
    sizes: Overlay = field(default_factory=dict)  # what settings that were left unset came to
    sensitivity: float | None = None  # in percent
    by_target: dict[Any, float] = field(default_factory=dict)  # offline RL
    normalised: dict[Any, float] = field(default_factory=dict)  # by target, where there is a scale
    # Vision: further accuracies, each with its guess.
    parts: dict[str, tuple[float, float | None]] = field(default_factory=dict)
    interval: tuple[float | None, float | None] = None, None  # of a score that is an estimate
    data_name: str = ""  # of its file

    @property
    def subject(self) -> str:
        named = self.task.get("game") or self.task.get("env") or self.task.get("task")
        return str(named or self.data_name)


@dataclass
class Found:
    records: list[Record] = field(default_factory=list)
    unfinished: list[Record] = field(default_factory=list)  # they have curves, and no score
    diverged: list[Record] = field(default_factory=list)  # some of those
    declined: list[Record] = field(default_factory=list)  # finished, and their estimate is none
    left_out: list[tuple[str, str]] = field(default_factory=list)  # each with the reason


def places(top: Path, seen: set[str]) -> Iterator[Path]:
    """Yield the run folders at or under `top`, and then the results files."""
    if not top.is_dir() and not (top.is_file() and top.suffix == ".jsonl"):
        raise UserError(
            f"{top} is not a folder or a .jsonl results file. Name a run, a study or their parent."
        )
    files = [top] if top.is_file() else []
    for folder, inner, names in os.walk(top, followlinks=True):
        inner[:] = sorted(name for name in inner if not name.startswith("."))
        if (real := os.path.realpath(folder)) in seen:
            inner.clear()
        elif {"config.json", "result.json", "output.log"} & set(names):
            inner[:] = [name for name in inner if name not in ("wandb", "evals")]
            yield Path(folder)
        else:
            files += sorted(Path(folder).glob("[!.]*.jsonl"))
        seen.add(real)
    for file in files:
        if (real := os.path.realpath(file)) not in seen:
            seen.add(real)
            yield file


def _played(
    entry: Entry, settings: Overlay
) -> Iterator[tuple[Overlay, Overlay, dict[Any, _Target]]]:
    """Yield each way in which the final model was played: its rules, style and scores by target.

    A target's first evaluation counts, so that playing again cannot pick a luckier one.
    """
    result = entry["result"]
    reports = [result, *entry["evals"]] if "targets" in result else entry["evals"]
    found: dict[str, tuple[Overlay, Overlay, dict[Any, _Target]]] = {}
    for one in (_Evaluation.model_validate(x) for x in reports if "estimate" not in x):
        if one.update == result["update"]:
            how = {"protocol": one.protocol, **one.emulator.model_dump()}
            if one.env:
                how = {
                    "protocol": one.protocol,
                    "env": one.env,
                    "max_steps": one.emulator.max_steps,
                }
                task = one.model_dump(include={"env_options", "env_wrappers", "env_code"})
                how |= {key: str(value) for key, value in task.items() if value}
            chosen = {"eval.temperature": one.temperature, "eval.sample_steps": one.sample_steps}
            chosen["eval.execute"] = one.execute if settings["model.chunk"] != 1 else None
            how |= {} if one.scored_by == "sum" else {"score": one.scored_by}
            style = {key: settings[key] if x is None else x for key, x in chosen.items()}
            how |= {"target unit": one.target_unit, "games": f"{one.seeds[0]}-{one.seeds[-1]}"}
            *_, scores = found.setdefault(repr((how, style)), (how, style, {}))
            for row in one.targets:
                scores.setdefault(row.target_return, row)
    yield from found.values()


def _unscored(entry: Entry, label: str) -> Record:
    saved, metrics = entry["config"], entry["metrics"]
    if saved["task"] not in tasks.TASKS:
        raise UserError(f"it is a {saved['task']} run")
    if not all(
        "update" in line and all(isinstance(v, int | float) for v in line.values())
        for line in metrics
    ):
        raise UserError("metrics.jsonl is damaged")
    about = tasks.settings_of(saved["task"])
    identity, data = Identity.of(saved, about.SCHEMA), saved["data"]
    settings = {key: value for key, value in identity.settings.items() if key not in INCIDENTAL}
    task = {key: settings.pop(key) for key in about.OF_THE_DATA}
    task |= {key: str(data[key]) for key in ("source", "split") if key in data}
    task |= {key: settings.pop(key) for key in list(settings) if key.startswith("env_args.")}
    task["data"] = str(data["fingerprint"])
    if settings["cnt.method"] == "baseline":  # which the other settings of CNT do not touch
        settings = {k: v for k, v in settings.items() if k == "cnt.method" or k[:4] != "cnt."}
    if identity.model:
        kind, whole = identity.model.partition(",")[0], saved.get("model_fingerprint", "")
        settings["model"] = f"{kind} {saved.get('backbone_fingerprint', '')[:8]}".strip()
        settings["cnt.model"] = f"{identity.model} {whole[:8]}".strip()
    if code := [value for key, value in sorted(saved.get("parts", {}).items()) if key != "env"]:
        code += saved.get("reads", {}).values()
        settings["parts"] = hashlib.sha256("".join(code).encode()).hexdigest()[:8]
    if "init_from" in saved:
        settings["init_from"] = str(saved["init_from"]["label"])
    others = set(algorithms.SECTIONS) - {algorithms.section_of(settings.get("model.policy", ""))}
    settings = {key: value for key, value in settings.items() if key.split(".")[0] not in others}
    name = saved["settings"].get("name")
    sizes = {"train.steps": saved["updates"], "data.transitions": data.get("steps")}
    return Record(
        label,
        identity.settings["train.seed"],
        task,
        settings,
        tuple(str(name).split(", ")) if name else (),
        metrics=metrics,
        # Format 1 does not say. A game's file set only the length then.
        chosen=frozenset(saved.get("chosen", set(identity.settings) - {"train.steps"})),
        sizes=sizes | {"data.train_images": data.get("train")},
        data_name=Path(saved["settings"]["data"].get("path") or "").name,
    )


def _scored(record: Record, entry: Entry) -> list[Record]:
    result = entry["result"]
    if (sensitivity := _Result.model_validate(result).noise_sensitivity) is not None:
        record = replace(record, sensitivity=100 * sensitivity)
    if "task" in record.task:  # vision
        guesses = {key: 100 * value for key, value in result.get("question_only", {}).items()}
        parts = {
            key.removeprefix("accuracy_"): (100 * float(value), guesses.get(key))
            for key, value in result.items()
            if key.startswith("accuracy_")
        }
        return [replace(record, score=100 * _Accuracy.model_validate(result).accuracy, parts=parts)]
    records: list[Record] = []
    for how, style, rows in _played(entry, record.settings):
        scores = {target: row.mean for target, row in rows.items()}
        scaled = {target: x for target, row in rows.items() if (x := row.normalised) is not None}
        target, score = next(iter(scores.items()))  # the first asked for, not the best
        task = record.task | how | {"target": target}
        curves = [] if records else record.metrics  # training played under the first rules alone
        played = replace(record, task=task, settings=record.settings | style, metrics=curves)
        records.append(replace(played, score=score, by_target=scores, normalised=scaled))
    return records or [_estimated(record, entry)]


def _estimated(record: Record, entry: Entry) -> Record:
    """Score a run that was never played by the newest simulator's first estimate."""
    result = entry["result"]
    reports = [*result.get("estimates", ()), *(x for x in entry["evals"] if "estimate" in x)]
    found = [x for x in map(_Estimate.model_validate, reports) if x.update == result["update"]]
    if not found:
        raise UserError("its final model has not been played; `dt-cnt eval-rollout` does that")
    found = [x for x in found if x.simulator == max(other.simulator for other in found)]
    if (first := found[0]).estimate is None:
        raise _DeclinedError(f"it has no estimate. {first.declined}")
    scores: dict[Any, float] = {}
    for one in found:
        if one.estimate is not None and (one.logs, one.steps) == (first.logs, first.steps):
            scores.setdefault(one.target_return, one.estimate)
    name = record.subject
    how: Overlay = {"env": f"{name}{ESTIMATED}", "logs": first.logs[:8], "max_steps": first.steps}
    how |= {"target": first.target_return, "simulator": first.simulator}
    record = replace(record, interval=(first.low, first.high))
    return replace(record, task=record.task | how, score=first.estimate, by_target=scores)


def _folder_entry(folder: Path) -> Entry:
    if not Run(folder).config.exists():
        raise UserError("it has no config.json, so it may have failed to start")
    return results.read_folder(Run(folder))


def _entries(place: Path, label: str) -> Iterator[tuple[str, Callable[[], Entry]]]:
    if place.is_dir():
        yield label, partial(_folder_entry, place)
    else:
        for number, text in results.lines(place):
            yield f"{label}:{number}", partial(results.parse, text, "it")


def read_runs(tops: Iterable[Path]) -> Found:
    """Read every run. None is labelled by an absolute path, since reports are passed on."""
    found, seen = Found(), set[str]()
    located = [(place, top) for top in tops for place in places(top, seen)]
    read: set[str] = set()
    for place, top in sorted(located, key=lambda pair: pair[0].is_file()):
        shown = place.relative_to(top.parent) if top.is_absolute() else place
        for label, load in _entries(place, shown.as_posix()):
            try:
                entry = load()
                key = repr((entry["run"], entry["config"].get("versions"), entry["result"]))
                record = _unscored(entry, label)
                key += repr((record.task, record.settings, record.seed))
                if place.is_file() and key in read:
                    continue  # the line of a run whose folder is here too
                read.add(key)
                if entry["result"] is None:
                    found.unfinished.append(record)
                    done = record.metrics[-1]["update"] if record.metrics else 0
                    total = entry["config"]["updates"]
                    if by := entry.get("diverged"):
                        found.diverged.append(record)
                        raise UserError(f"seed {record.seed} diverged by update {by:,}")
                    raise UserError(f"unfinished, at update {done:,} of {total:,}")
                found.records += _scored(record, entry)
            except UserError as error:
                found.declined += [record] if isinstance(error, _DeclinedError) else []
                found.left_out.append((label, str(error).replace(f"{place}{os.sep}", "")))
            except (KeyError, TypeError, ValueError, AttributeError, ValidationError):
                found.left_out.append((label, "its JSON is damaged"))
    return found
