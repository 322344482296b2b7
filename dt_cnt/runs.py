"""A run folder: the names of its files, and reading and writing those that need no torch."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from dt_cnt import hub
from dt_cnt.errors import UserError
from dt_cnt.files import read_json, read_text, write_json
from dt_cnt.upgrade import FORMAT_VERSION, check_version, upgraded

RUNS = Path("runs")


def upgraded_config(content: dict[str, Any], version: object, where: Path | str) -> dict[str, Any]:
    return upgraded("config", content, version, where) | {"format_version": FORMAT_VERSION}


def score_name(target: float | None) -> str:
    """Return what the metrics call the score at a target return."""
    return "score" if target is None else f"score@{target:g}"


class Run:
    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder).expanduser()
        self.config = self.folder / "config.json"
        self.metrics = self.folder / "metrics.jsonl"
        self.checkpoint = self.folder / "checkpoint.pt"
        self.model = self.folder / "model.safetensors"
        self.result = self.folder / "result.json"
        self.diverged = self.folder / "diverged.json"
        self.evals = self.folder / "evals"
        self.tracking = self.folder / "wandb.json"
        self.board = self.folder / "tensorboard"

    def kept(self, update: int) -> Path:
        """Return the file of a model that --keep-every keeps."""
        return self.folder / "models" / f"{update:09d}.safetensors"

    def kept_updates(self) -> list[int]:
        return sorted(int(path.stem) for path in self.folder.glob(f"models/{'[0-9]' * 9}.*tensors"))

    @staticmethod
    def read(path: Path) -> dict[str, Any]:
        content = read_json(path)
        version = check_version(path, content.get("format_version"))
        if path.name == "config.json":
            return upgraded_config(content, version, path)
        return upgraded("result", content, version, path)

    @staticmethod
    def write(path: Path, content: dict[str, Any]) -> dict[str, Any]:
        content = {"format_version": FORMAT_VERSION, **content}
        write_json(path, content)
        return content

    def diverged_by(self) -> int | None:
        """Return the update by which its last try had diverged, if it did."""
        return int(self.read(self.diverged)["update"]) if self.diverged.exists() else None

    def check_usable(self) -> None:
        """Refuse a place where starting a run would overwrite something."""
        if hub.is_remote(self.folder):
            raise UserError("--out takes a folder. `export-policy --to hub` uploads a run.")
        if self.folder.exists() and not self.folder.is_dir():
            raise UserError(f"--out {self.folder} is a file. Name a folder.")
        if not self.config.exists():
            for path in (self.metrics, self.checkpoint, self.model, self.result):
                if path.exists():
                    raise UserError(
                        f"{self.folder} holds {path.name} but no config.json, so it cannot be "
                        "resumed. Choose another --out."
                    )

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Keep other processes from training in this folder. The system frees it if we die."""
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            held = FileLock(self.folder / ".lock").acquire(blocking=False)
        except Timeout:
            raise UserError(f"Another process is training in {self.folder}.") from None
        with held:
            for leftover in self.folder.glob(".*.part"):
                leftover.unlink()
            yield

    def log(self, line: dict[str, Any]) -> int:
        """Append a line of metrics, and return the file's new length."""
        with self.metrics.open("ab") as file:
            file.write(json.dumps({"format_version": FORMAT_VERSION, **line}).encode() + b"\n")
            file.flush()
            os.fsync(file.fileno())  # a checkpoint will count on these bytes
            return file.tell()

    def read_metrics(self) -> list[dict[str, Any]]:
        """Return the whole lines. A killed run may have left half of one at the end."""
        lines = read_text(self.metrics).split("\n")[:-1] if self.metrics.exists() else []
        try:
            return [dict(json.loads(line)) for line in lines if line.strip()]
        except (ValueError, TypeError):
            raise UserError(f"{self.metrics} is damaged.") from None

    def rewind_metrics(self, length: int) -> None:
        """Drop the lines written after a checkpoint: resuming writes them again."""
        with self.metrics.open("ab") as file:
            file.truncate(min(length, file.tell()))


def latest_run(*tasks: str) -> Run:
    """Return the run of those tasks under ./runs whose model was saved last."""
    models = sorted(RUNS.rglob("model.safetensors"), key=lambda path: -path.stat().st_mtime_ns)
    for run in (Run(path.parent) for path in models):
        if run.config.exists() and Run.read(run.config).get("task") in tasks:
            return run
    raise UserError(f"There is no {' or '.join(tasks)} run under ./{RUNS}. Train one, or name one.")


def run_of(model: Path) -> Run | None:
    """Return the run that a model file belongs to, as its last or as a kept one."""
    run = Run(model.parent.parent if model.parent.name == "models" else model.parent)
    return run if run.config.exists() else None


def find_file(source: str | Path, *names: str) -> Path | None:
    """Return the first of these files that a folder has. One of hf://USER/NAME is downloaded."""
    if hub.is_remote(source):
        return hub.download(source, *names)
    return next(filter(Path.is_file, (Path(source).expanduser() / name for name in names)), None)


def model_file(run: str | Path, update: int | None = None) -> Path:
    """Return the model file of a run folder or of hf://USER/NAME, or the file itself.

    `update` picks a kept one.
    """
    path = Path(run).expanduser()
    if update is not None and hub.is_remote(run):
        raise UserError("A repository on the Hub has one model, so leave --update out.")
    if update is not None and path.exists():
        if (found := Run(path)).kept(update).is_file():
            return found.kept(update)
        if not (found.result.is_file() and Run.read(found.result).get("update") == update):
            kept = ", ".join(map(str, found.kept_updates())) or "none, as it had no --keep-every"
            raise UserError(f"{path} kept no model at update {update}. It kept {kept}.")
    if path.is_file():
        if path.suffix != ".safetensors":
            raise UserError(f"{path} is not a model. Name a run folder or its model.safetensors.")
        return path
    if model := find_file(run, Run(path).model.name):
        return model
    if hub.is_remote(run):
        raise UserError(
            f"{run} holds no dt-cnt model. `import-policy` reads those of transformers."
        )
    reason = "holds no model.safetensors" if path.exists() else "does not exist"
    raise UserError(f"{path} {reason}. Name the folder of a run that has saved a checkpoint.")
