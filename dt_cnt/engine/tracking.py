"""Logging to Weights & Biases. If anything goes wrong here, training goes on without it."""

import os
import re
import tempfile
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from dt_cnt.progress import say
from dt_cnt.runs import Run

FINISH_SECONDS = 120  # after which `wandb sync` can send the rest


@contextmanager
def _harmless(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        say(f"wandb could not {what}: {error}. The run folder still gets everything.")


def metric_name(name: str) -> str:
    """wandb sorts and filters only names of letters, digits and underscores."""
    return re.sub(r"\W", "_", name.replace("@", "_at_").replace("-", "minus_").replace("+", ""))


class Tracker:
    """It does nothing until `start` has succeeded."""

    def __init__(self) -> None:
        self._remote: Any = None

    def start(self, run: Run) -> None:
        with _harmless("start"):
            import wandb

            new = not run.tracking.exists()
            identity = {"id": uuid.uuid4().hex[:12]} if new else Run.read(run.tracking)
            saved = Run.read(run.config)
            remote = wandb.init(
                id=identity["id"],
                resume="allow",
                name=run.folder.resolve().name,
                project=os.environ.get("WANDB_PROJECT", "dt-cnt"),
                dir=run.folder,
                job_type=saved["task"],
                config=saved["settings"] | {"store": saved["data"]},
                allow_val_change=True,
                reinit="create_new",
                settings=wandb.Settings(console="off", finish_timeout=FINISH_SECONDS),
            )
            self._remote = remote
            run.write(run.tracking, identity)
            # wandb's own step only grows, and a killed run goes back to its checkpoint.
            remote.define_metric("*", step_metric="update")
            for line in run.read_metrics() if new else ():
                self.log(line)

    def log(self, line: dict[str, Any]) -> None:
        if self._remote:
            remote, self._remote = self._remote, None  # after a failure it stays off
            with _harmless("log, and is now off"):
                remote.log({metric_name(k): v for k, v in line.items() if k != "format_version"})
                self._remote = remote

    def table(self, update: int, columns: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
        if self._remote:
            with _harmless("log a table"):
                import wandb

                table = wandb.Table(list(columns), [list(row) for row in rows])
                self.log({"update": update, "evaluation": table})

    def video(self, update: int, write: Callable[[Path], object]) -> None:
        if self._remote:
            with _harmless("log a video"), tempfile.TemporaryDirectory() as folder:
                import wandb

                write(path := Path(folder, "play.mp4"))
                self.log({"update": update, "video": wandb.Video(str(path), format="mp4")})

    def finish(self, exit_code: int) -> None:
        remote, self._remote = self._remote, None
        if remote:
            with _harmless("finish"):
                remote.finish(exit_code)


tracker = Tracker()


@contextmanager
def tracked(run: Run) -> Iterator[None]:
    """Send what the block logs to the wandb run that belongs to this folder."""
    exit_code = 1
    try:
        tracker.start(run)
        yield
        exit_code = 0
    finally:
        tracker.finish(exit_code)
