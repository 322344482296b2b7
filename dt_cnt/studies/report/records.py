"""Reading the JSON in run folders and results files into records, one for each score."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from dt_cnt import hub, tasks
from dt_cnt.config import Overlay
from dt_cnt.data.atari.emulation import Emulation
from dt_cnt.engine.identity import Identity
from dt_cnt.errors import UserError
from dt_cnt.runs import Run, find_file
from dt_cnt.settings import algorithms
from dt_cnt.studies import results
from dt_cnt.studies.results import Entry

ESTIMATED = " (estimated)"  # ends the name of a task whose scores are estimates from logs
# Settings that do not separate arms. How a run was evaluated is read from the evaluation itself.
INCIDENTAL = {
    *("train.seed", "train.micro_batch"),
    *(f"eval.{key}" for key in ("episodes", "every", "first_seed", "targets", "protocol")),
    *(f"eval.{key}" for key in ("max_steps", "score", "target_quantile", "levels", "examples")),
}


class _DeclinedError(UserError):
    """The run's only score would be an estimate, and the estimator declined to give one."""


class _Checked(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)


class _TargetScore(_Checked):
    target_return: float | None
    mean: float
    normalised: float | None = None


class _Evaluation(_Checked):
    update: int
    protocol: str
    emulator: Emulation
    target_unit: str
    temperature: float | None  # in these three, None stands for the run's own setting
    sample_steps: int | None
    execute: int | None
    scored_by: str
    env: str | None = None
    env_options: dict[str, Any] | None = None
    env_wrappers: list[Any] | None = None
    env_code: str | None = None
    seeds: list[int] = Field(min_length=1)
    targets: list[_TargetScore] = Field(min_length=1)


class _Estimate(_Checked):
    update: int
    target_return: float | None
    estimate: float | None
    low: float | None = None
    high: float | None = None
    declined: str | None
    steps: int
    logs: str
    simulator: int  # its version


class _Result(_Checked):
    noise_sensitivity: float | None = None
    accuracy: float | None = None  # vision only


@dataclass(frozen=True)
class Record:
    """One run's score on one task."""

    run: str
    seed: int
    task: Overlay  # the data, and how the run was evaluated
    settings: Overlay  # the other settings that define the experiment, without the seed
    names: tuple[str, ...] = ()  # its --name, split at commas; a study adds one part for each axis
    score: float = 0.0
    metrics: list[dict[str, Any]] = field(default_factory=list)
    chosen: frozenset[str] = frozenset()  # the settings that came from the user, not a preset
    sizes: Overlay = field(default_factory=dict)  # the actual steps and data size, for --by
    sensitivity: float | None = None  # noise sensitivity, in percent
    by_target: dict[Any, float] = field(default_factory=dict)  # RL: the score at each target return
    normalised: dict[Any, float] = field(default_factory=dict)  # likewise, if the task has a scale
    # Vision: the accuracy on each head or question type, and that of guessing from the question.
    breakdown: dict[str, tuple[float, float | None]] = field(default_factory=dict)
    interval: tuple[float | None, float | None] = None, None  # if the score is an estimate
    data_name: str = ""  # the name of the data file

    @property
    def subject(self) -> str:
        named = self.task.get("game") or self.task.get("env") or self.task.get("task")
        return str(named or self.data_name)


@dataclass
class RunCollection:
    records: list[Record] = field(default_factory=list)  # the runs that have a score
    unfinished: list[Record] = field(default_factory=list)  # these have curves, but no score
    diverged: list[Record] = field(default_factory=list)  # a subset of the unfinished runs
    declined: list[Record] = field(default_factory=list)  # finished, but no estimate was given
    left_out: list[tuple[str, str]] = field(default_factory=list)  # each run's label and the reason


def find_sources(top: Path, seen: set[str]) -> Iterator[Path]:
    """Yield the run folders at or under `top`, and then the results files."""
    if not top.is_dir() and not (top.is_file() and top.suffix == ".jsonl"):
        raise UserError(
            f"{top} is not a folder or a .jsonl results file. Name a run, a study or their parent."
        )
    files = [top] if top.is_file() else []
    for folder, subfolders, names in os.walk(top, followlinks=True):
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        if (real := os.path.realpath(folder)) in seen:
            subfolders.clear()
        elif {"config.json", "result.json", "output.log"} & set(names):
            subfolders[:] = [name for name in subfolders if name not in ("wandb", "evals")]
            yield Path(folder)
        else:
            files += sorted(Path(folder).glob("[!.]*.jsonl"))
        seen.add(real)
    for file in files:
        if (real := os.path.realpath(file)) not in seen:
            seen.add(real)
            yield file


def _evaluated(record: Record, entry: Entry) -> list[Record]:
    """Return a scored record for each way in which the final model was evaluated.

    Only the first evaluation of a target return counts, so repeating one cannot raise the score.
    """
    result, settings = entry["result"], record.settings
    reports = [result, *entry["evals"]] if "targets" in result else entry["evals"]
    distinct: dict[str, Record] = {}
    for e in (_Evaluation.model_validate(x) for x in reports if "estimate" not in x):
        if e.update != result["update"]:
            continue
        conditions = {"protocol": e.protocol, **e.emulator.model_dump()}
        if e.env:
            conditions = {"protocol": e.protocol, "env": e.env, "max_steps": e.emulator.max_steps}
            variant = e.model_dump(include={"env_options", "env_wrappers", "env_code"})
            conditions |= {key: str(value) for key, value in variant.items() if value}
        conditions |= {} if e.scored_by == "sum" else {"score": e.scored_by}
        conditions |= {"target unit": e.target_unit, "games": f"{e.seeds[0]}-{e.seeds[-1]}"}
        acting = {"eval.temperature": e.temperature, "eval.sample_steps": e.sample_steps}
        acting["eval.execute"] = e.execute if settings["model.chunk"] != 1 else None
        acting = {key: settings[key] if x is None else x for key, x in acting.items()}
        first = e.targets[0]  # the score is that of the first target return, not the best one
        task = record.task | conditions | {"target": first.target_return}
        curves = [] if distinct else record.metrics  # training evaluated only in the first way
        new = replace(record, task=task, settings=settings | acting, metrics=curves)
        new = replace(new, score=first.mean, by_target={}, normalised={})
        scored = distinct.setdefault(repr((conditions, acting)), new)
        for row in (row for row in e.targets if row.target_return not in scored.by_target):
            scored.by_target[row.target_return] = row.mean
            if row.normalised is not None:
                scored.normalised[row.target_return] = row.normalised
    return list(distinct.values())


def _unscored(entry: Entry, label: str) -> Record:
    """Split a run's saved settings into those that define its task and those of its arm."""
    saved, metrics = entry["config"], entry["metrics"]
    if saved["task"] not in tasks.TASKS:
        raise UserError(f"it is a {saved['task']} run")
    numeric = all(isinstance(value, int | float) for line in metrics for value in line.values())
    if not numeric or any("update" not in line for line in metrics):
        raise UserError("metrics.jsonl is damaged")
    schema = tasks.TASKS[saved["task"]]
    identity, data = Identity.of(saved, schema), saved["data"]
    settings = {key: value for key, value in identity.settings.items() if key not in INCIDENTAL}
    task = {key: settings.pop(key) for key in schema.data_keys}
    task |= {key: str(data[key]) for key in ("source", "split") if key in data}
    task |= {key: settings.pop(key) for key in list(settings) if key.startswith("env_args.")}
    task["data"] = str(data["fingerprint"])
    if settings["cnt.method"] == "baseline":  # the other cnt.* settings have no effect on it
        settings = {k: v for k, v in settings.items() if k == "cnt.method" or k[:4] != "cnt."}
    if identity.model:  # a user's model: pair CNT with the baseline by the network without CNT
        kind, whole = identity.model.partition(",")[0], saved.get("model_fingerprint", "")
        settings["model"] = f"{kind} {saved.get('backbone_fingerprint', '')[:8]}".strip()
        settings["cnt.model"] = f"{identity.model} {whole[:8]}".strip()
    if code := [value for key, value in sorted(saved.get("parts", {}).items()) if key != "env"]:
        code += saved.get("reads", {}).values()
        settings["parts"] = hashlib.sha256("".join(code).encode()).hexdigest()[:8]
    if "init_from" in saved:
        settings["init_from"] = str(saved["init_from"]["label"])
    unused = set(algorithms.SECTIONS) - {algorithms.section_of(settings.get("model.policy", ""))}
    settings = {key: value for key, value in settings.items() if key.split(".")[0] not in unused}
    name = saved["settings"].get("name")
    sizes = {"train.steps": saved["updates"], "data.transitions": data.get("steps")}
    return Record(
        label,
        identity.settings["train.seed"],
        task,
        settings,
        tuple(str(name).split(", ")) if name else (),
        metrics=metrics,
        chosen=frozenset(saved["chosen"]),
        sizes=sizes | {"data.train_images": data.get("train")},
        data_name=Path(saved["settings"]["data"].get("path") or "").name,
    )


def _scored(record: Record, entry: Entry) -> list[Record]:
    """Add a finished run's score. An agent gets one record for each way it was evaluated."""
    result, checked = entry["result"], _Result.model_validate(entry["result"])
    if checked.noise_sensitivity is not None:
        record = replace(record, sensitivity=100 * checked.noise_sensitivity)
    if "task" in record.task:  # vision
        guesses = {key: 100 * value for key, value in result.get("question_only", {}).items()}
        breakdown = {
            key.removeprefix("accuracy_"): (100 * float(value), guesses.get(key))
            for key, value in result.items()
            if key.startswith("accuracy_")
        }
        return [replace(record, score=100 * float(result["accuracy"]), breakdown=breakdown)]
    return _evaluated(record, entry) or [_estimated(record, entry)]


def _estimated(record: Record, entry: Entry) -> Record:
    """Score a run that has no rollouts by its first estimate from the newest simulator version."""
    result = entry["result"]
    reports = [*result.get("estimates", ()), *(x for x in entry["evals"] if "estimate" in x)]
    final = [x for x in map(_Estimate.model_validate, reports) if x.update == result["update"]]
    if not final:
        raise UserError("its final model has not been evaluated; `dt-cnt eval-rollout` does that")
    newest = [x for x in final if x.simulator == max(other.simulator for other in final)]
    if (first := newest[0]).estimate is None:
        raise _DeclinedError(f"it has no estimate. {first.declined}")
    scores: dict[Any, float] = {}
    for x in newest:
        if x.estimate is not None and (x.logs, x.steps) == (first.logs, first.steps):
            scores.setdefault(x.target_return, x.estimate)
    task = record.task | {"env": f"{record.subject}{ESTIMATED}", "logs": first.logs[:8]}
    task |= {"max_steps": first.steps, "target": first.target_return, "simulator": first.simulator}
    interval = first.low, first.high
    return replace(record, task=task, score=first.estimate, by_target=scores, interval=interval)


def _labelled_sources(top: Path, seen: set[str]) -> Iterator[tuple[Path, str]]:
    """Yield each source with its label. That is a relative path, because reports get shared."""
    if hub.is_remote(top):
        name = f"hf://{hub.parse(top)[0]}"
        if (file := find_file(top, results.NAME)) is None:
            raise UserError(f"{name} has no {results.NAME}, so there is nothing to report.")
        yield file, name
        return
    for source in find_sources(top, seen):
        yield source, (source.relative_to(top.parent) if top.is_absolute() else source).as_posix()


def read_runs(tops: Iterable[Path]) -> RunCollection:
    """Read every run under these paths."""
    runs, visited, already_read = RunCollection(), set[str](), set[str]()
    sources = [pair for top in tops for pair in _labelled_sources(top, visited)]
    for source, name in sorted(sources, key=lambda pair: pair[0].is_file()):
        # A run folder holds one run. A results file holds one on each line.
        for number, line in results.lines(source) if source.is_file() else [(0, "")]:
            label = f"{name}:{number}" if line else name
            try:
                if not (line or Run(source).config.exists()):
                    raise UserError("it has no config.json, so it may have failed to start")
                entry = results.parse(line, "it") if line else results.read_folder(Run(source))
                record = _unscored(entry, label)
                key = repr((entry["run"], entry["config"].get("versions"), entry["result"]))
                key += repr((record.task, record.settings, record.seed))
                if line and key in already_read:
                    continue  # this run was read from its folder
                already_read.add(key)
                if entry["result"] is None:
                    runs.unfinished.append(record)
                    done = record.metrics[-1]["update"] if record.metrics else 0
                    total = entry["config"]["updates"]
                    if update := entry.get("diverged"):
                        runs.diverged.append(record)
                        raise UserError(f"seed {record.seed} diverged by update {update:,}")
                    raise UserError(f"unfinished, at update {done:,} of {total:,}")
                runs.records += _scored(record, entry)
            except UserError as error:
                runs.declined += [record] if isinstance(error, _DeclinedError) else []
                runs.left_out.append((label, str(error).replace(f"{source}{os.sep}", "")))
            except (KeyError, TypeError, ValueError, AttributeError):  # pydantic's errors too
                runs.left_out.append((label, "its JSON is damaged"))
    return runs
