"""The one training loop. It gets its model and its losses from a `Trainer`, for any task."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from dt_cnt.engine import checkpoints
from dt_cnt.engine.tensorboard import board
from dt_cnt.engine.tracking import tracker
from dt_cnt.engine.trainer import Trainer, evaluating
from dt_cnt.errors import DivergedError
from dt_cnt.progress import Progress, duration, say
from dt_cnt.runs import Run
from dt_cnt.runtime import limits
from dt_cnt.runtime.distributed import World, world
from dt_cnt.runtime.seeds import seeded
from dt_cnt.settings.common import TrainSettings
from dt_cnt.signals import Abandoned, stop, stoppable, uninterrupted

CHECKPOINT_SECONDS = 60
ESTIMATE_AFTER = 10  # seconds, after which the run says how long it will take
FIGURES_SHOWN = 3  # beside the progress bar; the metrics have all


@dataclass
class State:
    """The loop's own part of a checkpoint."""

    update: int = 0  # updates done
    reported: int = 0  # the update of the last line of metrics
    metrics_bytes: int = 0  # the length of metrics.jsonl then
    sums: dict[str, float] = field(default_factory=dict)  # of each loss, since that line
    counts: dict[str, int] = field(default_factory=dict)
    seconds: float = 0.0  # spent in updates
    figures: dict[str, float] = field(default_factory=dict)
    report: dict[str, Any] = field(default_factory=dict)


class Loop:
    def __init__(
        self, trainer: Trainer, run: Run, settings: TrainSettings, auxiliary: bool = False
    ) -> None:
        """`auxiliary` is for a side model, which one process trains, without wandb."""
        self.trainer, self.run, self.settings, self.auxiliary = trainer, run, settings, auxiliary
        self.state, self.world = State(), World() if auxiliary else world()
        self._sums: dict[str, Tensor] = {}  # kept on the device until they are logged
        self._saved_at, self._saved_update = time.monotonic(), 0

    def train(self) -> dict[str, Any]:
        """Train to the end, from the checkpoint if there is one, and return the final metrics."""
        self._resume()
        trainer, state = self.trainer, self.state
        trainer.model.train()
        with (
            stoppable(),
            self._stopping_together() as stop_if_signalled,
            board(self.run, self.settings.tensorboard and self.world.first) as self._plot,
            Progress("Training", trainer.updates, "updates", state.update) as progress,
            self._saving_if_stopped(),
        ):
            self._report(progress)  # in case the run was stopped before this update's evaluation
            self._first_update, self._estimate_at = state.update, time.monotonic() + ESTIMATE_AFTER
            while state.update < trainer.updates:
                stop_if_signalled()
                with uninterrupted():
                    self.update()
                    if self._checkpoint_due():
                        self._save()
                progress.advance()
                self._report(progress)
                self._say_duration_once(progress)
        summary = {"update": state.update, "training_seconds": round(state.seconds, 1)}
        return summary | state.figures | state.report

    def update(self) -> None:
        """Take one gradient step for each phase. Most algorithms have only one phase."""
        trainer, state, start = self.trainer, self.state, time.monotonic()
        losses: dict[str, Tensor] = {}
        with seeded(trainer.device, self.settings.seed, "dropout", state.update, *self.world.key):
            for phase in trainer.phases(state.update):
                losses |= self._gradient_step(phase)
            with torch.no_grad():
                trainer.after_update(state.update)
        named = {f"{name}_loss": x for name, x in losses.items() if name != "loss"}
        total = sum(losses.values(), torch.zeros((), device=trainer.device))
        for name, loss in {"loss": total, **named}.items():
            self._sums[name] = self._sums.get(name, 0) + loss
            state.counts[name] = state.counts.get(name, 0) + 1
        state.update += 1
        state.seconds += time.monotonic() - start

    def _gradient_step(self, phase: str) -> dict[str, Tensor]:
        trainer, update = self.trainer, self.state.update
        optimisers, weights = {name: trainer.optimisers[name] for name in phase.split("+")}, []
        for name, optimiser in optimisers.items():
            for group in optimiser.param_groups:
                group["lr"] = trainer.rate(update, name) * group.get("lr_factor", 1)
                weights += [weight for weight in group["params"] if weight.requires_grad]
        # An actor's loss passes through the critic, whose weights must get no gradient from it.
        only = weights if len(trainer.optimisers) > 1 else None
        totals: dict[str, Tensor] = {}
        for losses in trainer.losses(update, phase):  # for offline RL, see training/trainer.py
            torch.autograd.backward(list(losses.values()), inputs=only)
            totals |= {name: totals.get(name, 0) + x.detach() for name, x in losses.items()}
        self.world.all_reduce_sum(
            [*(w.grad for w in weights if w.grad is not None), *totals.values()]
        )
        if trainer.grad_clip is not None:
            nn.utils.clip_grad_norm_(weights, trainer.grad_clip, foreach=True)
        for optimiser in optimisers.values():
            optimiser.step()
        for weight in weights:
            weight.grad = None
        return totals

    # The rest is bookkeeping: signals, logging and checkpoints.

    @contextmanager
    def _stopping_together(self) -> Iterator[Callable[[], None]]:
        """Under torchrun, hold signals back, so that all processes stop at the same update."""
        if self.world.size == 1:
            yield lambda: None
            return
        with uninterrupted() as signals:

            def stop_if_signalled() -> None:
                if number := self.world.largest(max(signals, default=0)):
                    stop(number)

            yield stop_if_signalled

    @contextmanager
    def _saving_if_stopped(self) -> Iterator[None]:
        try:
            yield
        except Abandoned:  # a second signal, perhaps in the middle of an update
            raise
        except KeyboardInterrupt:
            with uninterrupted():
                self._save()
            say(f"Stopped at update {self.state.update:,}. The same command resumes the run.")
            raise
        except (RuntimeError, MemoryError) as error:
            if not limits.ran_out(error):
                raise
            raise MemoryError(
                f"A batch size of {self.settings.batch_size:,} does not fit this model on "
                f"{self.trainer.device}. Try a smaller one in a new run."
            ) from None

    def _say_duration_once(self, progress: Progress) -> None:
        if time.monotonic() > self._estimate_at and self.state.update > self._first_update + 1:
            self._estimate_at = math.inf
            # A side model's first updates may be unlike the rest, as the collector's warm-up is.
            if progress.seconds_left() > ESTIMATE_AFTER and not self.auxiliary:
                say(f"Training will take about {duration(progress.seconds_left())}.")

    def mean_losses(self) -> dict[str, float]:
        """Return the means since the last line of metrics."""
        return {name: total.item() / self.state.counts[name] for name, total in self._sums.items()}

    def _due(self, interval: int | None) -> bool:
        update = self.state.update
        return update == self.trainer.updates or (interval is not None and update % interval == 0)

    def _checkpoint_due(self) -> bool:
        every = self.settings.checkpoint_every
        overdue = every is None and time.monotonic() - self._saved_at > CHECKPOINT_SECONDS
        intervals = every, self.settings.keep_every, self.trainer.evaluate_every
        return overdue or any(map(self._due, intervals))

    def _report(self, progress: Progress) -> None:
        trainer, state = self.trainer, self.state
        evaluate = self._due(trainer.evaluate_every)
        validate = evaluate or self._due(self.settings.validate_every)
        if state.reported == state.update or not (validate or self._due(self.settings.log_every)):
            return
        self._check_finite()
        if not self.world.first:
            return
        figures = self.mean_losses()
        report: dict[str, Any] = {}
        with evaluating(trainer.model, trainer.device):
            if validate:
                figures |= trainer.validate()
            if evaluate:
                scores, report = trainer.evaluate(state.update)
                figures |= scores
        with uninterrupted():
            rate = trainer.rate(state.update - 1, next(iter(trainer.optimisers)))
            line = {"update": state.update, "lr": rate, **figures}
            state.metrics_bytes = self.run.log(line)
            state.reported, state.report = state.update, report
            state.figures |= figures
            self._sums, state.counts = {}, {}
        if not self.auxiliary:
            tracker.log(line)
        self._plot(line)
        shown = list(state.figures.items())[:FIGURES_SHOWN]
        progress.note = ", ".join(f"{name} {round(value, 3):,}" for name, value in shown)

    def _check_finite(self) -> None:
        # A GPU runs behind the CPU. This call waits for it, so its time counts as training time.
        start = time.monotonic()
        with torch.no_grad():
            norm = nn.utils.get_total_norm(self.trainer.model.parameters())
            total = (self._sums.get("loss", 0) + norm).item()
        self.state.seconds += time.monotonic() - start
        if not math.isfinite(total):
            kept = f"The checkpoint of update {self._saved_update:,} is kept. "
            raise DivergedError(
                f"The loss or the weights became NaN or infinite by update {self.state.update:,}. "
                f"{kept if self._saved_update else ''}Try a lower optim.lr in a new run."
            )

    def _save(self) -> None:
        trainer, state = self.trainer, self.state
        if not self.world.first:
            return
        self._check_finite()
        state.sums = {name: total.item() for name, total in self._sums.items()}
        checkpoints.save_model(self.run.model, trainer.model, trainer.card(state.update))
        if self.settings.keep_every and self._due(self.settings.keep_every):
            checkpoints.save_model(
                self.run.kept(state.update), trainer.model, trainer.card(state.update)
            )
        content = {
            "model": checkpoints.unwrapped(trainer.model).state_dict(),
            "optimisers": {name: one.state_dict() for name, one in trainer.optimisers.items()},
            "task": trainer.state_dict(),
            "state": asdict(state),
        }
        checkpoints.save_checkpoint(self.run.checkpoint, content)
        self._saved_at, self._saved_update = time.monotonic(), state.update

    def restore(self) -> None:
        """Load the checkpoint, and write the model file again in case that was lost."""
        content = checkpoints.load_checkpoint(self.run.checkpoint)
        checkpoints.load_weights(self.trainer.model, content["model"], self.run.checkpoint)
        for name, optimiser in self.trainer.optimisers.items():
            optimiser.load_state_dict(content["optimisers"][name])
        self.trainer.load_state_dict(content["task"])
        self.state = State(**content["state"])
        self._sums = {
            k: torch.tensor(x).to(self.trainer.device) for k, x in self.state.sums.items()
        }
        self._saved_update = self.state.update
        if self.world.first:
            checkpoints.save_model(
                self.run.model, self.trainer.model, self.trainer.card(self.state.update)
            )

    def _resume(self) -> None:
        if self.run.checkpoint.exists():
            self.restore()
            say(f"Resuming from update {self.state.update:,} of {self.trainer.updates:,}.")
        if self.world.first:
            self.run.rewind_metrics(self.state.metrics_bytes)
