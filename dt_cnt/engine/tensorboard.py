"""A copy of a run's metrics for TensorBoard."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

from dt_cnt.errors import UserError
from dt_cnt.runs import Run


def require() -> None:
    if not find_spec("tensorboard"):
        raise UserError("--tensorboard needs that package: pip install tensorboard.")


@contextmanager
def board(run: Run, wanted: bool) -> Iterator[Any]:
    """Yield a function that logs a line of metrics. Old events are rebuilt from metrics.jsonl."""
    if not wanted:
        yield lambda line: None
        return
    from torch.utils.tensorboard import SummaryWriter

    for earlier in run.board.glob("events.out.tfevents.*"):
        earlier.unlink()
    with SummaryWriter(str(run.board), flush_secs=10) as writer:

        def log(line: dict[str, Any]) -> None:
            for name in line.keys() - {"update", "format_version"}:
                writer.add_scalar(name.replace("@", "_at_"), line[name], line["update"])

        for line in run.read_metrics():
            log(line)
        yield log
