"""The training loop. It knows no game and no image."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from dt_cnt.engine import checkpoints
from dt_cnt.engine.tensorboard import board
from dt_cnt.engine.tracking import tracker
from dt_cnt.errors import DivergedError
from dt_cnt.progress import Progress, duration, say
from dt_cnt.runs import Run
from dt_cnt.runtime import limits
from dt_cnt.runtime.distributed import World, world
from dt_cnt.runtime.seeds import seeded
from dt_cnt.settings.common import TrainSettings
from dt_cnt.signals import Abandoned, stop, stoppable, uninterrupted

CHECKPOINT_SECONDS = 60
ESTIMATE_AFTER_SECONDS = 10
FIGURES_SHOWN = 3  # beside the progress bar; the metrics have all


class Trainer(ABC):
    """What the loop needs to know about the thing that it trains."""

    model: nn.Module
    optimisers: dict[str, torch.optim.Optimizer]  # a phase names one, or several as in "a+b"
    device: torch.device
    updates: int
    grad_clip: float | None = None
    evaluate_every: int | None = None

    def phases(self, update: int) -> Iterable[str]:
        return self.optimisers

    @abstractmethod
    def rate(self, update: int, phase: str) -> float:
        """Return the learning rate."""

    @abstractmethod
    def losses(self, update: int, phase: str) -> Iterator[dict[str, Tensor]]:
        """Yield named losses for each micro-batch. The phase minimises the sum of all."""

    def after_update(self, update: int) -> None:  # noqa: B027
        """Change the model in any way but by its gradients."""

    @abstractmethod
    def validate(self) -> dict[str, float]:
        """Return figures that are cheap to measure."""

    def evaluate(self, update: int) -> tuple[dict[str, float], dict[str, Any]]:
        """Run the full evaluation. Return figures for the metrics, and a report for the result."""
        return {}, {}

    @abstractmethod
    def card(self, update: int) -> dict[str, Any]:
        """Return what the model file must say beside the weights."""

    def state_dict(self) -> dict[str, Any]:
        """Return what resuming needs beyond the model, the optimisers and the update's number."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:  # noqa: B027
        pass


@dataclass
class State:
    update: int = 0  # updates done
    reported: int = 0  # the update of the last line of metrics
    metrics_bytes: int = 0
    sums: dict[str, float] = field(default_factory=dict)  # of each loss, since that line
    counts: dict[str, int] = field(default_factory=dict)
    seconds: float = 0.0  # spent in updates
    figures: dict[str, float] = field(default_factory=dict)
    report: dict[str, Any] = field(default_factory=dict)


@contextmanager
def evaluating(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Evaluate without a trace: modes and the global random stream are put back."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.no_grad(), seeded(device, "evaluation"):
            yield
    finally:
        for module, mode in modes:
            module.training = mode


class Loop:
    def __init__(
        self, task: Trainer, run: Run, settings: TrainSettings, aside: bool = False
    ) -> None:
        """`aside` is for a helper's training within a run: by this process alone, and untracked."""
        self.aside = aside
        self.task, self.run, self.settings = task, run, settings
        self.state, self.world = State(), World() if aside else world()
        self._sums: dict[str, Tensor] = {}  # read only when a line is due
        self._saved_at, self._saved_update = time.monotonic(), 0

    def train(self) -> dict[str, Any]:
        """Train to the end, from the checkpoint if there is one, and return the final figures."""
        self._resume()
        task, state = self.task, self.state
        task.model.train()
        started, first, estimated = time.monotonic(), state.update, False
        together = self.world.size > 1  # then all must stop at the same update
        held: AbstractContextManager[list[int]] = uninterrupted() if together else nullcontext([])
        with (
            stoppable(),
            held as signals,
            board(self.run, self.settings.tensorboard and self.world.first) as self._plot,
            Progress("Training", task.updates, "updates", first) as progress,
        ):
            try:
                self._report(progress)  # a checkpoint comes before its update's evaluation
                while state.update < task.updates:
                    if together and (number := self.world.largest(max(signals, default=0))):
                        stop(number)
                    with uninterrupted():
                        self.update()
                        if self._checkpoint_due():
                            self._save()
                    progress.advance()
                    self._report(progress)
                    if not estimated and time.monotonic() - started > ESTIMATE_AFTER_SECONDS:
                        estimated = state.update > first + 1
                        if estimated and progress.seconds_left() > ESTIMATE_AFTER_SECONDS:
                            say(f"Training will take about {duration(progress.seconds_left())}.")
            except Abandoned:  # perhaps in the middle of an update
                raise
            except KeyboardInterrupt:
                with uninterrupted():
                    self._save()
                say(f"Stopped at update {state.update:,}. The same command resumes the run.")
                raise
            except (RuntimeError, MemoryError) as error:
                if not limits.ran_out(error):
                    raise
                raise MemoryError(
                    f"A batch size of {self.settings.batch_size:,} does not fit this model on "
                    f"{task.device}. Try a smaller one in a new run."
                ) from None
        summary = {"update": state.update, "training_seconds": round(state.seconds, 1)}
        return summary | state.figures | state.report

    def _step(self, phase: str) -> dict[str, Tensor]:
        task, update = self.task, self.state.update
        optimisers, weights = {name: task.optimisers[name] for name in phase.split("+")}, []
        for name, optimiser in optimisers.items():
            for group in optimiser.param_groups:
                group["lr"] = task.rate(update, name) * group.get("lr_factor", 1)
                weights += [weight for weight in group["params"] if weight.requires_grad]
        totals: dict[str, Tensor] = {}
        for losses in task.losses(update, phase):
            # An actor's loss passes through the critic, whose weights it must leave alone.
            only = weights if len(task.optimisers) > 1 else None
            torch.autograd.backward(list(losses.values()), inputs=only)
            totals |= {name: totals.get(name, 0) + x.detach() for name, x in losses.items()}
        self.world.add_up([*(w.grad for w in weights if w.grad is not None), *totals.values()])
        if task.grad_clip is not None:
            nn.utils.clip_grad_norm_(weights, task.grad_clip, foreach=True)
        for optimiser in optimisers.values():
            optimiser.step()
        for weight in weights:
            weight.grad = None
        return totals

    def update(self) -> None:
        task, state, start = self.task, self.state, time.monotonic()
        losses: dict[str, Tensor] = {}
        with seeded(task.device, self.settings.seed, "dropout", state.update, *self.world.key):
            for phase in task.phases(state.update):
                losses |= self._step(phase)
            with torch.no_grad():
                task.after_update(state.update)
        named = {f"{name}_loss": x for name, x in losses.items() if name != "loss"}
        total = sum(losses.values(), torch.zeros((), device=task.device))
        for name, loss in {"loss": total, **named}.items():
            self._sums[name] = self._sums.get(name, 0) + loss
            state.counts[name] = state.counts.get(name, 0) + 1
        state.update += 1
        state.seconds += time.monotonic() - start

    def mean_losses(self) -> dict[str, float]:
        """Return the means since the last line of metrics."""
        return {name: total.item() / self.state.counts[name] for name, total in self._sums.items()}

    def _due(self, interval: int | None) -> bool:
        update = self.state.update
        return update == self.task.updates or (interval is not None and update % interval == 0)

    def _checkpoint_due(self) -> bool:
        every = self.settings.checkpoint_every
        overdue = every is None and time.monotonic() - self._saved_at > CHECKPOINT_SECONDS
        intervals = every, self.settings.keep_every, self.task.evaluate_every
        return overdue or any(map(self._due, intervals))

    def _report(self, progress: Progress) -> None:
        task, state = self.task, self.state
        evaluate = self._due(task.evaluate_every)
        validate = evaluate or self._due(self.settings.validate_every)
        if state.reported == state.update or not (validate or self._due(self.settings.log_every)):
            return
        self._check_finite()
        if not self.world.first:
            return
        figures = self.mean_losses()
        report: dict[str, Any] = {}
        with evaluating(task.model, task.device):
            if validate:
                figures |= task.validate()
            if evaluate:
                scores, report = task.evaluate(state.update)
                figures |= scores
        with uninterrupted():
            rate = task.rate(state.update - 1, next(iter(task.optimisers)))
            line = {"update": state.update, "lr": rate, **figures}
            state.metrics_bytes = self.run.log(line)
            state.reported, state.report = state.update, report
            state.figures |= figures
            self._sums, state.counts = {}, {}
        if not self.aside:
            tracker.log(line)
        self._plot(line)
        shown = list(state.figures.items())[:FIGURES_SHOWN]
        progress.note = ", ".join(f"{name} {round(value, 3):,}" for name, value in shown)

    def _check_finite(self) -> None:
        # This is the first to wait for a GPU, so the wait is the rest of the updates' time.
        start = time.monotonic()
        with torch.no_grad():
            norm = nn.utils.get_total_norm(self.task.model.parameters())
            total = (self._sums.get("loss", 0) + norm).item()
        self.state.seconds += time.monotonic() - start
        if not math.isfinite(total):
            kept = f"The checkpoint of update {self._saved_update:,} is kept. "
            raise DivergedError(
                f"The loss or the weights became NaN or infinite by update {self.state.update:,}. "
                f"{kept if self._saved_update else ''}Try a lower optim.lr in a new run."
            )

    def _save(self) -> None:
        task, state = self.task, self.state
        if not self.world.first:
            return
        self._check_finite()
        state.sums = {name: total.item() for name, total in self._sums.items()}
        checkpoints.save_model(self.run.model, task.model, task.card(state.update))
        if self.settings.keep_every and self._due(self.settings.keep_every):
            checkpoints.save_model(self.run.kept(state.update), task.model, task.card(state.update))
        content = {
            "model": checkpoints.unwrapped(task.model).state_dict(),
            "optimisers": {name: one.state_dict() for name, one in task.optimisers.items()},
            "task": task.state_dict(),
            "state": asdict(state),
        }
        checkpoints.save_checkpoint(self.run.checkpoint, content)
        self._saved_at, self._saved_update = time.monotonic(), state.update

    def restore(self) -> None:
        """Go back to the checkpoint, and write its model file, which may have been lost."""
        content = checkpoints.load_checkpoint(self.run.checkpoint)
        checkpoints.load_weights(self.task.model, content["model"], self.run.checkpoint)
        for name, optimiser in self.task.optimisers.items():
            optimiser.load_state_dict(content["optimisers"][name])
        self.task.load_state_dict(content["task"])
        self.state = State(**content["state"])
        self._sums = {k: torch.tensor(x).to(self.task.device) for k, x in self.state.sums.items()}
        self._saved_update = self.state.update
        if self.world.first:
            checkpoints.save_model(
                self.run.model, self.task.model, self.task.card(self.state.update)
            )

    def _resume(self) -> None:
        if self.run.checkpoint.exists():
            self.restore()
            say(f"Resuming from update {self.state.update:,} of {self.task.updates:,}.")
        if self.world.first:
            self.run.rewind_metrics(self.state.metrics_bytes)
