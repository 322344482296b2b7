"""A study as a Slurm job array, through submitit."""

import shutil
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from dt_cnt.errors import UserError
from dt_cnt.experiments import sweep
from dt_cnt.experiments.study import Point, Study

try:
    import submitit
except ModuleNotFoundError:
    raise UserError("--slurm needs submitit: pip install submitit.") from None

CLUSTER = "slurm"
MAX_TIMEOUTS = 20  # a run is requeued this often at its time limit, and always when pre-empted
GRACE_SECONDS = 60
STOPPED = (143, -signal.SIGTERM, -signal.SIGUSR2)


class Job:
    process: sweep.Process | None = None

    def __call__(self, point: Point) -> None:
        while (process := sweep.start(point, {})) is None:
            time.sleep(sweep.POLL_SECONDS)
        self.process = process
        while (code := process.poll()) is None:
            time.sleep(sweep.POLL_SECONDS)
        if code in STOPPED:  # Slurm signals the run too, and may do so first
            time.sleep(GRACE_SECONDS)
        if code:
            raise RuntimeError(sweep.failure(point, code))

    def checkpoint(self, point: Point) -> Any:
        """submitit calls this on pre-emption and at the time limit, and requeues the result."""
        if self.process:
            self.process.terminate()
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(GRACE_SECONDS)
        return submitit.helpers.DelayedSubmission(Job(), point)


def check_folder(folder: Path) -> None:
    path = str(folder.resolve())
    if "%" in path or not path.isprintable():
        raise UserError(
            f"Slurm would misread the % or control character in {path!r}. Change --out."
        )


def executor(study: Study, jobs: int | None) -> submitit.Executor:
    if CLUSTER == "slurm" and not (shutil.which("sbatch") and shutil.which("srun")):
        raise UserError("--slurm needs sbatch and srun. Run it on the cluster, or leave it out.")
    made = submitit.AutoExecutor(
        study.folder / "slurm", CLUSTER, slurm_max_num_timeout=MAX_TIMEOUTS
    )
    options = study.slurm.model_dump(exclude={"time"})
    made.update_parameters(
        name="dt-cnt",
        timeout_min=study.slurm.time,
        slurm_array_parallelism=jobs or len(study.points),
        slurm_additional_parameters={"requeue": True},
        **{f"slurm_{key}": value for key, value in options.items() if value},
    )
    return made


def submit(study: Study, through: submitit.Executor) -> list[submitit.Job[None]]:
    return through.map_array(Job(), study.unfinished) if study.unfinished else []


def describe(study: Study, jobs: list[submitit.Job[None]]) -> str:
    if not jobs:
        return sweep.summary(study, [])
    return (
        f"Submitted {len(jobs):,} runs as job {jobs[0].job_id.partition('_')[0]}. "
        "--dry-run shows which have finished, and the same command submits the rest again."
    )
