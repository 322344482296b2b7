"""Checking a study, preparing its data, and running it on this machine."""

import copy
import fcntl
import os
import subprocess
import time
from collections import defaultdict, deque
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from dt_cnt import config, tasks
from dt_cnt.engine import experiment as experiments
from dt_cnt.engine import life_cycle
from dt_cnt.errors import MissingDataError, UserError
from dt_cnt.progress import Progress, say
from dt_cnt.runs import Run
from dt_cnt.runtime import limits
from dt_cnt.runtime.devices import choose_device
from dt_cnt.studies import results
from dt_cnt.studies.study import Point, Study
from dt_cnt.vision import datasets

POLL_SECONDS = 0.1
Process = subprocess.Popen[bytes]
Experiment = experiments.Experiment[Any]


def _experiment(point: Point) -> Experiment:
    kind = tasks.spec_of(point.task)
    if point.held is not None:
        # Its line stands for its folder, but names no path: the data is where this machine has it.
        path = config.merged(point.overlays, point.held["settings"].get("preset")).get("data.path")
        path = path if path in (None, "builtin") else str(Path(str(path)).expanduser().resolve())
        saved = copy.deepcopy(point.held)
        saved["settings"]["data"]["path"] = path or saved["settings"]["data"]["path"]
        held = experiments.resume(kind, Run(point.results), saved, point.overlays, whole=True)
        if not point.run.result.exists():
            return held
    return experiments.find(kind, [*point.overlays, {"out": str(point.run.folder)}], whole=True)


def _require_images(checked: list[Experiment]) -> None:
    """Name every missing image set of the unfinished runs at once, without reading any.

    The other tasks look for their data when their settings are resolved.
    """
    waiting = (one.settings for one in checked if one.kind.name == "vision" and not one.finished)
    missing = []
    for settings in {(s.task, s.data.path): s for s in waiting}.values():
        try:
            datasets.require_files(settings)
        except MissingDataError as error:
            missing.append(str(error))
    if missing:
        raise MissingDataError("\n".join(["The study needs data that is missing:", *missing]))


def check(study: Study, here: bool) -> list[Experiment]:
    """Check every point's settings, against those that it was started with too."""
    found = []
    for point in study.points:
        try:
            experiment = _experiment(point)
            life_cycle.check(experiment)
            if here and not experiment.finished:
                choose_device(experiment.settings.train.device)
            found.append(experiment)
        except UserError as error:
            raise UserError(f"In the run {point.name}: {error}") from None
    _require_images(found)
    return found


def listing(study: Study) -> str:
    lines = [f"{point.state:<12} {point.run.folder}" for point in study.points]
    return "\n".join([*lines, f"{len(lines):,} runs, {len(study.unfinished):,} of them to do."])


def prepare(study: Study, checked: list[Experiment]) -> None:
    """Read each data set once, check it against the runs started on it, and keep their results."""
    say(f"{study.folder}: {len(study.points):,} runs, {len(study.unfinished):,} of them to do.")
    by_data = defaultdict(list)
    for experiment in checked:
        by_data[experiment.kind.data_key(experiment.settings)].append(experiment)
    for sharing in by_data.values():
        experiments.load(sharing)
    for experiment in checked:
        if experiment.run.result.exists():
            life_cycle.rename(experiment)
    results.keep(study.results, [point.run for point in study.points])


def start(point: Point, environment: dict[str, str]) -> Process | None:
    """Start a run, unless an earlier sweep's process is still at it.

    The process inherits the lock on its log, so it lasts even if the sweep is killed.
    """
    point.run.folder.mkdir(parents=True, exist_ok=True)
    # The run imports this very package, also from a checkout that is not installed.
    paths = [str(Path(__file__).parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])]
    if any(":" in str(device) for device in point.devices):  # it has chosen its own GPU
        environment = {k: v for k, v in environment.items() if k != "CUDA_VISIBLE_DEVICES"}
    group = {"WANDB_RUN_GROUP": point.run.folder.parent.resolve().name}
    environment = group | dict(os.environ) | environment | {"PYTHONPATH": os.pathsep.join(paths)}
    with point.log.open("ab") as log:
        try:
            fcntl.flock(log, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return None
        return subprocess.Popen(
            point.arguments(), stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment
        )


def failure(point: Point, code: int) -> str:
    last = point.log.read_text(errors="replace").strip().rpartition("\n")[2]
    cause = f"killed by signal {-code}." if code < 0 else last.removeprefix("dt-cnt: ")
    return f"{point.name} failed: {cause} See {point.log}."


def shares(jobs: int) -> list[dict[str, str]]:
    """Divide the cores, memory and GPUs: return each job's environment."""
    threads = max(torch.get_num_threads() // jobs, 1)
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    count = torch.cuda.device_count()
    gpus = listed.split(",")[:count] if listed else list(map(str, range(count)))
    return [
        dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(threads))
        | {limits.JOBS: str(jobs)}
        | ({"CUDA_VISIBLE_DEVICES": gpus[job % len(gpus)]} if gpus else {})
        for job in range(jobs)
    ]


def _stop(processes: list[Process]) -> None:
    """Have each save a checkpoint. A Ctrl-C has reached them too, so first give that time."""
    time.sleep(1)
    for process in processes:
        process.terminate()
    for process in processes:
        with suppress(subprocess.TimeoutExpired):
            process.wait(120)


def run_here(study: Study, jobs: int) -> list[str]:
    """Run what is unfinished, `jobs` at a time. Return a line for each run that failed."""
    waiting, environments, failures = deque(study.unfinished), shares(jobs), []
    points: dict[int, Point] = {}  # by job
    processes: dict[int, Process] = {}
    with Progress("Study", len(study.points), "runs", len(study.points) - len(waiting)) as progress:
        try:
            while waiting or points:
                for job in range(jobs):
                    if job not in points and waiting:
                        points[job] = waiting.popleft()
                        verb = "Starting" if points[job].state == "new" else "Resuming"
                        say(
                            f"{verb} {points[job].name}; its output goes to {points[job].log.name}."
                        )
                    if job not in points:
                        continue
                    if job not in processes:
                        if process := start(points[job], environments[job]):
                            processes[job] = process
                    elif (code := processes[job].poll()) is not None:
                        point, _ = points.pop(job), processes.pop(job)
                        results.keep(point.results, [point.run])
                        failures += [failure(point, code)] if code else []
                        say(failures[-1] if code else f"Finished {point.name}.")
                        progress.advance()
                time.sleep(POLL_SECONDS)
        except BaseException:
            _stop(list(processes.values()))
            say("The same command resumes the study.")
            raise
    return failures


def summary(study: Study, failures: list[str]) -> str:
    if failures:
        return "\n".join([f"{len(failures):,} of {len(study.points):,} runs failed:", *failures])
    return f"All {len(study.points):,} runs have finished. `dt-cnt report` reads {study.results}."
