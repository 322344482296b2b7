"""Reading run folders. Only their JSON is needed: no weights, no data and no torch."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from dt_cnt import config
from dt_cnt.atari.settings import AtariSettings
from dt_cnt.config import ADJUSTABLE, Layer
from dt_cnt.data.protocol import Protocol
from dt_cnt.errors import UserError
from dt_cnt.runs import Run
from dt_cnt.vision.settings import VisionSettings

SCHEMAS: dict[str, type[BaseModel]] = {"atari": AtariSettings, "vision": VisionSettings}
# What leaves a score's meaning the same. The data and the games played are compared as facts.
INCIDENTAL = ADJUSTABLE | {
    *("train.seed", "train.micro_batch", "data.path"),
    *(f"eval.{key}" for key in ("episodes", "every", "first_seed", "targets", "protocol")),
    *(f"eval.{key}" for key in ("max_steps", "target_quantile", "levels", "examples")),
}


class _Checked(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)


class _Target(_Checked):
    target_return: float
    mean: float


class _Evaluation(_Checked):
    update: int
    protocol: str
    emulator: Protocol
    target_unit: str
    seeds: list[int] = Field(min_length=1)
    targets: list[_Target] = Field(min_length=1)


class _Accuracy(_Checked):
    accuracy: float


@dataclass(frozen=True)
class Record:
    """One run's score under one set of conditions."""

    run: str
    seed: int
    arm: Layer  # the method and its settings
    conditions: Layer  # all else: only records that agree in these are pooled
    score: float
    metrics: list[dict[str, Any]]
    by_target: dict[float, float]  # Atari
    parts: dict[str, tuple[float, float | None]]  # vision: further accuracies, and their guesses


def _folders(tops: Iterable[Path]) -> Iterator[Path]:
    seen = set()
    for top in tops:
        if not top.is_dir():
            raise UserError(f"{top} is not a folder. Name a run folder, or one that holds some.")
        for folder, inner, files in os.walk(top, followlinks=True):
            inner[:] = sorted(name for name in inner if not name.startswith("."))
            if (real := os.path.realpath(folder)) in seen:
                inner.clear()
            elif {"config.json", "result.json", "output.log"} & set(files):
                inner[:] = [name for name in inner if name not in ("wandb", "evals")]
                yield Path(folder)
            seen.add(real)


def _played(run: Run, result: dict[str, Any]) -> Iterator[tuple[Layer, dict[float, float]]]:
    """Yield each way in which the final model was played, with its mean score by target.

    A target's first evaluation counts, so that playing again cannot pick a luckier one.
    """
    reports = [result] * ("targets" in result) + list(
        map(Run.read, sorted(run.evals.glob("[!.]*.json")))
    )
    found: dict[str, tuple[Layer, dict[float, float]]] = {}
    for one in map(_Evaluation.model_validate, reports):
        if one.update == result["update"]:
            how = {"protocol": one.protocol, **one.emulator.model_dump()}
            how |= {"target unit": one.target_unit, "games": f"{one.seeds[0]}-{one.seeds[-1]}"}
            _, scores = found.setdefault(repr(how), (how, {}))
            for row in one.targets:
                scores.setdefault(row.target_return, row.mean)
    yield from found.values()


def _records(run: Run) -> list[Record]:
    if not run.config.exists():
        raise UserError("it has no config.json, so it may have failed to start")
    saved = Run.read(run.config)
    if saved["task"] not in SCHEMAS:
        raise UserError(f"it is a {saved['task']} run")
    metrics = run.read_metrics()
    if not run.result.exists():
        done = metrics[-1]["update"] if metrics else 0
        raise UserError(f"unfinished, at update {done:,} of {saved['updates']:,}")
    if not all(
        "update" in line and all(isinstance(v, int | float) for v in line.values())
        for line in metrics
    ):
        raise UserError(f"{run.metrics.name} is damaged")
    # Through the schema, so that a setting which an older run lacks gets its default.
    built = config.build(SCHEMAS[saved["task"]], config.flatten(saved["settings"]))
    settings, result, data = config.flatten(built.model_dump()), Run.read(run.result), saved["data"]
    arm = {key: value for key, value in settings.items() if key.startswith("cnt.")}
    conditions = {k: v for k, v in settings.items() if k not in INCIDENTAL and k not in arm}
    conditions["data"] = str(data["fingerprint"])
    if arm["cnt.method"] == "baseline":  # which the other settings of CNT do not touch
        arm = {"cnt.method": "baseline"}
    common = str(run.folder), settings["train.seed"]
    if saved["task"] == "vision":
        guesses = result.get("question_only", {})
        parts = {
            key.removeprefix("accuracy_"): (
                100 * float(value),
                (guesses and 100 * guesses[key]) or None,
            )
            for key, value in result.items()
            if key.startswith("accuracy_")
        }
        score = 100 * _Accuracy.model_validate(result).accuracy
        conditions["split"] = str(data["split"])
        return [Record(*common, arm, conditions, score, metrics, {}, parts)]
    if saved["custom_model"]:
        arm["model"] = str(saved.get("model"))
    conditions |= {"source": str(data["source"]), "own model": saved["custom_model"]}
    records: list[Record] = []
    for how, scores in _played(run, result):
        target, score = next(iter(scores.items()))  # the first asked for, not the best
        played = conditions | how | {"target": target}
        curves = [] if records else metrics  # training played under the first rules alone
        records.append(Record(*common, arm, played, score, curves, scores, {}))
    if not records:
        raise UserError("its final model has not been played; `dt-cnt eval-rollout` does that")
    return records


def read_runs(folders: Iterable[Path]) -> tuple[list[Record], list[tuple[str, str]]]:
    """Return the records, and each run that has none with the reason."""
    records, left_out = [], []
    for folder in _folders(folders):
        try:
            records += _records(Run(folder))
        except UserError as error:
            left_out.append((str(folder), str(error).replace(f"{folder}{os.sep}", "")))
        except (KeyError, TypeError, ValueError, AttributeError, ValidationError):
            left_out.append((str(folder), "its JSON files are damaged"))
    return records, left_out
