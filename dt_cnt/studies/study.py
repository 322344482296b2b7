"""Reading a study file, which has shared settings and a grid. Each point of the grid is a run."""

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
from typing import Annotated, Any

from pydantic import Field

from dt_cnt import config, tasks
from dt_cnt.config import PRESET_NAMES, Overlay
from dt_cnt.engine.find_run import for_the_runs_policy
from dt_cnt.engine.identity import ADJUSTABLE
from dt_cnt.errors import UserError, suggestion
from dt_cnt.runs import RUNS, Run
from dt_cnt.settings.common import RunSettings, Section
from dt_cnt.studies import results

_PACKAGE = Path(__file__).parents[1]
# A wheel has the built-in studies inside the package, and a checkout has them beside it.
_IN_WHEEL = _PACKAGE / "study_files", _PACKAGE / "atari_configs/studies"
_IN_CHECKOUT = _PACKAGE.parent / "studies", _PACKAGE.parent / "atari_configs/studies"
STUDY_FOLDERS = _IN_WHEEL if _IN_WHEEL[0].is_dir() else _IN_CHECKOUT
TABLES = ("settings", "grid", "slurm")
MAX_POINTS = 10_000
MAX_NAME = 150  # characters in the name of a run folder
# A Slurm option may not hold a space or a line break, which would end it in the batch script.
Word = Annotated[str, Field(pattern=r"^[\w.,:&|*@=+()\[\]-]+$")]


class SlurmSettings(Section):
    """A study's [slurm] table. All but `max_array_size` are the sbatch options of the same name."""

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
    max_array_size: int = Field(default=1001, ge=1)  # a larger study takes several job arrays


class _Cluster(Section):
    slurm: SlurmSettings = SlurmSettings()


@dataclass(frozen=True)
class Point:
    task: str
    run: Run
    overlays: list[Overlay]  # its settings; later overlays override earlier ones
    results: Path  # the study's results file
    recorded_config: dict[str, Any] | None = None  # its config.json, if that file has its result

    @property
    def name(self) -> str:
        return self.run.folder.name

    @property
    def log(self) -> Path:
        return self.run.folder / "output.log"

    @property
    def state(self) -> str:
        if self.recorded_config or self.run.result.exists():
            return "finished"
        state = "interrupted" if self.run.config.exists() else "new"
        return "diverged" if self.run.diverged.exists() else state

    @property
    def devices(self) -> list[str | None]:
        """The devices for training and evaluation, from its settings or its saved config.json."""
        saved = Run.read(self.run.config)["settings"] if self.run.config.exists() else {}
        settings = config.merged([config.flatten(saved), *self.overlays], None)
        return [value for key, value in settings.items() if key.endswith(".device")]

    def arguments(self) -> list[str]:
        """Return the command line that trains this run. It is never passed to a shell."""
        words = [sys.executable, "-P", "-m", "dt_cnt", f"train-{self.task}"]
        words.append(f"--out={self.run.folder}")
        for overlay in self.overlays:
            # A later --set overrides an earlier one, so the more specific keys come last.
            for key in sorted(overlay, key=lambda k: (k.split(".")[0] in PRESET_NAMES, k)):
                text = json.dumps(overlay[key], ensure_ascii=False)
                words.append(f"--set={key}={'none' if overlay[key] is None else text}")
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


def _label(value: Any) -> str:
    if isinstance(value, dict):
        return str(value.get("name") or "+".join(map(_label, config.flatten(value).values())))
    return "+".join(map(_label, value)) if isinstance(value, list) else str(value)


def _folder_name(choice: dict[str, Any]) -> str:
    """Name a run after its grid values. If that is unsafe or too long, clean it and add a hash."""
    full = ",".join(f"{axis}={_label(value)}" for axis, value in choice.items()) or "run"
    safe = re.sub(r"[^A-Za-z0-9_.,=+-]", "_", full)[:MAX_NAME]
    digest = hashlib.sha256(ascii(full).encode()).hexdigest()[:8]
    return safe if safe == full else f"{safe}-{digest}"


def _overlays(task: type[RunSettings], given: Overlay, path: Path) -> list[Overlay]:
    if "out" in given:
        raise UserError(f"{path} sets `out`, but each run gets its own folder. Pass --out instead.")
    if "dry_run" in given:
        raise UserError(f"{path} sets `dry_run`. Pass --dry-run to sweep instead.")
    overlays = [task.normalise({k: v for k, v in given.items() if k != "config"}, f" in {path}")]
    if "config" in given:  # look for the file beside the study first
        file = Path(str(given["config"]))
        beside = path.parent / file
        overlays.insert(0, task.read(beside if beside.exists() else file))
    return overlays


def _point_settings(choice: dict[str, Any], settings: Overlay, path: Path) -> Overlay:
    """Add a point's grid values to the shared settings. A table may set several, and a name."""
    given = dict(settings)
    names = [given.pop("name")] if "name" in given else []
    for axis, value in choice.items():
        values = config.flatten(value) if isinstance(value, dict) else {axis: value}
        if "name" in values:
            names.append(values.pop("name"))
        for key in values:
            if key in given:
                raise UserError(f"{path} sets {key} twice. Keep it in one place.")
            given[key] = values[key]
    return given | ({"name": ", ".join(map(str, names))} if names else {})


def _read_tables(path: Path) -> tuple[str, Overlay, Overlay, Overlay]:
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


def _canonical(task: type[RunSettings], key: str) -> str:
    """Return the dotted key of a setting that is given as a flag, an alias or a preset's key."""
    key = key.partition(".")[2] if key.partition(".")[0] in PRESET_NAMES else key
    key = key.replace("-", "_")
    return str(task.aliases.get("method" if key == "cnt" else key, key))


def _check_axes(
    task: type[RunSettings], axes: dict[str, list[Any]], shared: Overlay, overrides: Overlay
) -> None:
    """Refuse a setting that would override a grid axis, which would make the folders' names wrong.

    Any of `overrides`, which come from --set, would do so. One of the `shared` settings would if it
    is prefixed with a preset's name, or if it sets the steps while the axis sets the epochs.
    """
    prefixed = [key for key in shared if key.partition(".")[0] in PRESET_NAMES]
    winners = {_canonical(task, key): key for key in [*prefixed, *overrides]}
    for one, other in (("train.steps", "train.epochs"), ("train.epochs", "train.steps")):
        for key in overrides if one == "train.epochs" else [*shared, *overrides]:
            if _canonical(task, key) == one:
                winners.setdefault(other, key)
    for axis, values in axes.items():
        for value in values:
            for key in config.flatten(value) if isinstance(value, dict) else [axis]:
                winner = winners.get(_canonical(task, key)) if key != "name" else None
                if winner and (winner in overrides or key.partition(".")[0] not in PRESET_NAMES):
                    raise UserError(
                        f"{winner} would override {key}, which the grid's axis {axis} sets. "
                        f"Leave it out, or replace the axis with --set {axis}=..."
                    )


def built_in_studies() -> dict[str, Path]:
    return {file.stem: file for folder in STUDY_FOLDERS for file in sorted(folder.glob("*.toml"))}


def read_study(
    path: Path, out: Path | None = None, assignments: Sequence[str] = (), file: Path | None = None
) -> Study:
    """Read a study. Each --set assignment replaces a grid axis, or else applies to every run."""
    if not path.exists() and len(path.parts) == 1:
        if path.stem not in (known := built_in_studies()):
            raise UserError(f"{path} does not exist.{suggestion(path.stem, known)}")
        path = known[path.stem]
    task_name, settings, grid, slurm = _read_tables(path)
    task, folder, overrides = tasks.TASKS[task_name], out or RUNS / path.stem, []
    if folder.exists() and (not folder.is_dir() or Run(folder).config.exists()):
        raise UserError(f"--out {folder} is a file or a single run. Name a folder for the study.")
    axes = {axis: values if isinstance(values, list) else [values] for axis, values in grid.items()}
    changed: Overlay = {}  # overrides that make other experiments, and so go into folder names
    for assignment in map(config.parse_assignment, assignments):
        for key, value in assignment.items():
            alike = [axis for axis in axes if _canonical(task, axis) == _canonical(task, key)]
            if axis := key if key in axes else next(iter(alike), None):
                named = {_label(known): known for known in axes[axis]}
                values = value if isinstance(value, list) else [value]
                if "cnt" in (key, axis) and key != axis:  # `cnt` is a bool, `method` a name
                    values = [{"method": "cnt" if v is True else v or "baseline"} for v in values]
                axes[axis] = [named.get(_label(one), one) for one in values]
            elif key.startswith("slurm."):
                slurm[key.removeprefix("slurm.")] = value
            else:
                overrides += _overlays(task, {key: value}, Path("--set"))
                if _canonical(task, key) not in ADJUSTABLE:
                    changed[_canonical(task, key)] = value
    if empty := [axis for axis, values in axes.items() if not values]:
        raise UserError(f"The grid of {path} has no value for {empty[0]}.")
    if (count := math.prod(map(len, axes.values()))) > MAX_POINTS:
        raise UserError(f"The grid of {path} has {count:,} points; the limit is {MAX_POINTS:,}.")
    _check_axes(task, axes, settings, {key: None for overlay in overrides for key in overlay})
    file = file or folder / results.NAME
    if file.suffix != ".jsonl" or file.is_dir():
        raise UserError(f"--results {file} must name a file that ends in .jsonl.")
    finished, points = results.read_results(file), []
    for combination in itertools.product(*axes.values()):
        choice = dict(zip(axes, combination, strict=True))
        overlays = _overlays(task, _point_settings(choice, settings, path), path)
        name = _folder_name(choice | dict(sorted(changed.items())))
        saved = finished[name]["config"] if name in finished else None
        # The runs share their settings, so some of them may ignore one that others read.
        overlays = [{"allow_unused": True}, *overlays, *overrides]
        overlays = for_the_runs_policy(tasks.spec_of(task_name), overlays)
        points.append(Point(task_name, Run(folder / name), overlays, file, saved))
    [(name, times)] = Counter(point.name.lower() for point in points).most_common(1)
    if times > 1:
        raise UserError(f"The grid of {path} has the point {name} {times} times.")
    cluster = {f"slurm.{key}": value for key, value in slurm.items()}
    config.check_names(cluster, config.setting_names(_Cluster), f" in {path}")
    return Study(folder, file, points, config.build(_Cluster, cluster).slurm)
