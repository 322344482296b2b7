"""A study file: settings, and a grid whose every point is a run."""

import hashlib
import itertools
import json
import math
import re
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any

from pydantic import Field

from dt_cnt import config, tasks
from dt_cnt.config import PRESET_NAMES, Overlay
from dt_cnt.engine.identity import ADJUSTABLE
from dt_cnt.errors import UserError, suggestion
from dt_cnt.runs import RUNS, Run
from dt_cnt.settings.common import Section
from dt_cnt.studies import results
from dt_cnt.training.atari import settings as atari

STUDIES = atari.CONFIGS / "studies"
TABLES = ("settings", "grid", "slurm")
MAX_POINTS = 10_000
MAX_NAME = 150
# No space or line break, which would end a value in the batch script.
Word = Annotated[str, Field(pattern=r"^[\w.,:&|*@=+()\[\]-]+$")]


class SlurmSettings(Section):
    """Each but the last is the sbatch option of its name."""

    time: int = Field(default=1440, ge=1)  # minutes
    cpus_per_task: int = Field(default=4, ge=1)
    gpus_per_node: int = Field(default=0, ge=0)
    mem: Word = "16G"
    partition: Word | None = None
    account: Word | None = None
    qos: Word | None = None
    constraint: Word | None = None
    gres: Word | None = None
    exclude: Word | None = None
    max_array_size: int = Field(default=1001, ge=1)  # the cluster's; a larger study takes several


class _Cluster(Section):
    slurm: SlurmSettings = SlurmSettings()


@dataclass(frozen=True)
class Point:
    task: str
    run: Run
    overlays: list[Overlay]
    results: Path  # the study's file
    held: dict[str, Any] | None = None  # its config.json, if that file has the run

    @property
    def name(self) -> str:
        return self.run.folder.name

    @property
    def log(self) -> Path:
        return self.run.folder / "output.log"

    @property
    def state(self) -> str:
        started = "interrupted" if self.run.config.exists() else "new"
        started = "diverged" if self.run.diverged.exists() else started
        return "finished" if self.held or self.run.result.exists() else started

    @property
    def devices(self) -> list[str | None]:
        """The devices that it names for training and play, now or when it was started."""
        saved = Run.read(self.run.config)["settings"] if self.run.config.exists() else {}
        settings = config.merged([config.flatten(saved), *self.overlays], None)
        return [value for key, value in settings.items() if key.endswith(".device")]

    def arguments(self) -> list[str]:
        """Return the command that trains it. No shell ever reads this."""
        words = [sys.executable, "-P", "-m", "dt_cnt", f"train-{self.task}"]
        words.append(f"--out={self.run.folder}")
        for overlay in self.overlays:
            # Each --set is an overlay, so what would win within one comes last.
            for key in sorted(overlay, key=lambda k: (k.split(".")[0] in PRESET_NAMES, k)):
                value = (
                    "none" if overlay[key] is None else json.dumps(overlay[key], ensure_ascii=False)
                )
                words.append(f"--set={key}={value}")
        return words


@dataclass(frozen=True)
class Study:
    folder: Path
    results: Path
    points: list[Point]
    slurm: SlurmSettings

    @property
    def unfinished(self) -> list[Point]:
        return [point for point in self.points if point.state != "finished"]


def _text(value: Any) -> str:
    if isinstance(value, dict):
        return str(value.get("name") or "+".join(map(_text, config.flatten(value).values())))
    return "+".join(map(_text, value)) if isinstance(value, list) else str(value)


def _name(choice: dict[str, Any]) -> str:
    """Name a point's folder. What is not safe in a name gives way to a digest of it."""
    whole = ",".join(f"{axis}={_text(value)}" for axis, value in choice.items()) or "run"
    safe = re.sub(r"[^A-Za-z0-9_.,=+-]", "_", whole)[:MAX_NAME]
    return (
        safe if safe == whole else f"{safe}-{hashlib.sha256(ascii(whole).encode()).hexdigest()[:8]}"
    )


def _overlays(task: ModuleType, given: Overlay, path: Path) -> list[Overlay]:
    if "out" in given:
        raise UserError(f"{path} sets `out`, but each run gets its own folder. Pass --out instead.")
    overlays = [task.normalise({k: v for k, v in given.items() if k != "config"}, f" in {path}")]
    if "config" in given:
        beside = path.parent / str(given["config"])
        overlays.insert(
            0, task.read_config(beside if beside.exists() else Path(str(given["config"])))
        )
    return overlays


def _chosen(choice: dict[str, Any], settings: Overlay, path: Path) -> Overlay:
    """Add a point's values to the settings. A table sets several at once, and names are joined."""
    given = dict(settings)
    names = [given.pop("name")] if "name" in given else []
    for axis, value in choice.items():
        several = config.flatten(value) if isinstance(value, dict) else {axis: value}
        if "name" in several:
            names.append(several.pop("name"))
        for key in several:
            if key in given:
                raise UserError(f"{path} sets {key} twice. Keep it in one place.")
            given[key] = several[key]
    return given | ({"name": ", ".join(map(str, names))} if names else {})


def _tables(path: Path) -> tuple[str, Overlay, Overlay, Overlay]:
    content = config.read_toml(path)
    command = str(content.pop("command", "")).replace("_", "-").removesuffix(".py")
    if command not in (known := [f"train-{task}" for task in tasks.TASKS]):
        raise UserError(f"{path} must start with command = {' or '.join(map(json.dumps, known))}.")
    tables: dict[str, Overlay] = {name: {} for name in TABLES}
    for key, value in content.items():
        table, _, rest = key.partition(".")
        if table not in tables or not rest:
            advice = suggestion(table, set(TABLES) - {table}) or " Put it in [settings] or [grid]."
            raise UserError(f"Unknown key {table!r} in {path}.{advice}")
        tables[table][rest] = value
    return command.removeprefix("train-"), tables["settings"], tables["grid"], tables["slurm"]


def _setting(task: ModuleType, key: str) -> str:
    """Return a setting's one name, whichever way it is spelt."""
    key = key.partition(".")[2] if key.partition(".")[0] in PRESET_NAMES else key
    key = key.replace("-", "_")
    return str(task.ALIASES.get("method" if key == "cnt" else key, key))


def _check_axes(
    task: ModuleType, axes: dict[str, list[Any]], others: Overlay, late: Overlay
) -> None:
    """Refuse a setting that would overrule an axis, since folders would be named for the axis.

    `late` settings overrule all. Of the `others`, a preset's own do, and steps overrule epochs.
    """
    prefixed = [key for key in others if key.partition(".")[0] in PRESET_NAMES]
    winners = {_setting(task, key): key for key in [*prefixed, *late]}
    for one, other in (("train.steps", "train.epochs"), ("train.epochs", "train.steps")):
        for key in late if one == "train.epochs" else [*others, *late]:
            if _setting(task, key) == one:
                winners.setdefault(other, key)
    for axis, values in axes.items():
        for value in values:
            for key in config.flatten(value) if isinstance(value, dict) else [axis]:
                winner = winners.get(_setting(task, key)) if key != "name" else None
                if winner and (winner in late or key.partition(".")[0] not in PRESET_NAMES):
                    raise UserError(
                        f"{winner} would overrule {key}, which the grid's axis {axis} sets. "
                        f"Leave it out, or replace the axis with --set {axis}=..."
                    )


def read_study(
    path: Path, out: Path | None = None, assignments: Sequence[str] = (), file: Path | None = None
) -> Study:
    """An assignment replaces the grid's axis for that setting, or else makes new runs of all."""
    if not path.exists() and len(path.parts) == 1:
        known = {file.stem: file for file in STUDIES.glob("*.toml")}
        if path.stem not in known:
            raise UserError(f"{path} does not exist.{suggestion(path.stem, known)}")
        path = known[path.stem]
    kind, settings, grid, slurm = _tables(path)
    task, folder, overrides = tasks.settings_of(kind), out or RUNS / path.stem, []
    if folder.exists() and (not folder.is_dir() or Run(folder).config.exists()):
        raise UserError(f"--out {folder} is a file or a single run. Name a folder for the study.")
    axes = {axis: values if isinstance(values, list) else [values] for axis, values in grid.items()}
    changed: Overlay = {}
    for assignment in map(config.parse_assignment, assignments):
        for key, value in assignment.items():
            alike = [axis for axis in axes if _setting(task, axis) == _setting(task, key)]
            if axis := key if key in axes else next(iter(alike), None):
                named = {_text(known): known for known in axes[axis]}
                values = value if isinstance(value, list) else [value]
                if "cnt" in (key, axis) and key != axis:  # one takes true, the other a method
                    values = [{"method": "cnt" if v is True else v or "baseline"} for v in values]
                axes[axis] = [named.get(_text(one), one) for one in values]
            elif key.startswith("slurm."):
                slurm[key.removeprefix("slurm.")] = value
            else:
                overrides += _overlays(task, {key: value}, Path("--set"))
                if _setting(task, key) not in ADJUSTABLE:  # so these are other runs than the file's
                    changed[_setting(task, key)] = value
    if empty := [axis for axis, values in axes.items() if not values]:
        raise UserError(f"The grid of {path} has no value for {empty[0]}.")
    if (count := math.prod(map(len, axes.values()))) > MAX_POINTS:
        raise UserError(f"The grid of {path} has {count:,} points; the limit is {MAX_POINTS:,}.")
    _check_axes(task, axes, settings, {key: None for overlay in overrides for key in overlay})
    file = file or folder / results.NAME
    if file.suffix != ".jsonl" or file.is_dir():
        raise UserError(f"--results {file} must name a file that ends in .jsonl.")
    held, points = results.read_results(file), []
    for combination in itertools.product(*axes.values()):
        choice = dict(zip(axes, combination, strict=True))
        overlays = _overlays(task, _chosen(choice, settings, path), path)
        name = _name(choice | dict(sorted(changed.items())))
        saved = held[name]["config"] if name in held else None
        points.append(
            Point(kind, Run(folder / name), config.for_policy(overlays + overrides), file, saved)
        )
    [(name, times)] = Counter(point.name.lower() for point in points).most_common(1)
    if times > 1:
        raise UserError(f"The grid of {path} has the point {name} {times} times.")
    cluster = {f"slurm.{key}": value for key, value in slurm.items()}
    config.check_names(cluster, config.setting_names(_Cluster), f" in {path}")
    return Study(folder, file, points, config.build(_Cluster, cluster).slurm)
