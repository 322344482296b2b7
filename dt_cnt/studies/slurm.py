"""Running a study as a Slurm job array, through submitit."""

import io
import math
import shutil
import signal
import subprocess
import time
from contextlib import redirect_stderr, suppress
from pathlib import Path
from typing import Any

from dt_cnt.errors import UserError
from dt_cnt.studies import results, sweep
from dt_cnt.studies.study import Point, Study

try:
    import submitit
    from submitit.core.utils import FailedJobError, FailedSubmissionError
except ModuleNotFoundError:
    raise UserError("--slurm needs submitit: pip install submitit.") from None

CLUSTER = "slurm"
MAX_TIMEOUTS = 20  # a run is requeued this often at its time limit, and always when pre-empted
GRACE_SECONDS = 60  # the time that a run gets to save its checkpoint
STOPPED = (143, -signal.SIGTERM, -signal.SIGUSR2)  # exit codes of a run that was told to stop


class Job:
    process: sweep.Process | None = None

    def __call__(self, point: Point) -> None:
        while (process := sweep.start(point, {})) is None:
            time.sleep(sweep.POLL_SECONDS)
        self.process = process
        while (code := process.poll()) is None:
            time.sleep(sweep.POLL_SECONDS)
        if code in STOPPED:  # Slurm may signal the run before submitit calls `checkpoint`
            time.sleep(GRACE_SECONDS)
        results.record(point.results, [point.run])
        if code:
            raise RuntimeError(sweep.failure_message(point, code))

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
        raise UserError(f"Slurm would misread a % or control character in {path!r}. Change --out.")


def executor(study: Study, jobs: int | None) -> submitit.Executor:
    if CLUSTER == "slurm" and not (shutil.which("sbatch") and shutil.which("srun")):
        raise UserError("--slurm needs sbatch and srun. Run it on the cluster, or leave it out.")
    logs = study.folder / "slurm"
    auto = submitit.AutoExecutor(logs, CLUSTER, slurm_max_num_timeout=MAX_TIMEOUTS)
    options = study.slurm.model_dump(exclude={"time", "max_array_size"})
    arrays = max(math.ceil(len(study.unfinished) / study.slurm.max_array_size), 1)
    auto.update_parameters(
        name="dt-cnt",
        timeout_min=study.slurm.time,
        slurm_array_parallelism=max(jobs // arrays, 1) if jobs else len(study.points),
        # From Slurm 22.05 on, srun may not inherit this option from sbatch.
        slurm_srun_args=[f"--cpus-per-task={study.slurm.cpus_per_task}"],
        slurm_additional_parameters={"requeue": True},
        **{f"slurm_{key}": value for key, value in options.items() if value},
    )
    return auto


def submit(study: Study, executor: submitit.Executor) -> list[submitit.Job[None]]:
    waiting, size = study.unfinished, study.slurm.max_array_size
    jobs: list[submitit.Job[None]] = []
    for first in range(0, len(waiting), size):
        try:
            with redirect_stderr(io.StringIO()):  # submitit prints the reason, and raises it too
                jobs += executor.map_array(Job(), waiting[first : first + size])
        except (FailedJobError, FailedSubmissionError) as error:
            before = f" {len(jobs):,} runs were submitted before, as {_ids(jobs)}." if jobs else ""
            reason = " ".join(str(error).split()).rstrip(".")
            raise UserError(f"sbatch refused the job: {reason}.{before}") from None
    return jobs


def _ids(jobs: list[submitit.Job[None]]) -> str:
    ids = list(dict.fromkeys(job.job_id.partition("_")[0] for job in jobs))
    return f"job {ids[0]}" if len(ids) == 1 else f"jobs {', '.join(ids)}"


def describe(study: Study, jobs: list[submitit.Job[None]]) -> str:
    if not jobs:
        return sweep.summary(study, [])
    return (
        f"Submitted {len(jobs):,} runs as {_ids(jobs)}. "
        "--dry-run shows which have finished, and the same command submits the rest again."
    )
