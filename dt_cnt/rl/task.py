"""What the training loop needs for offline RL: batches, hints, the loss and play."""

import copy
import inspect
import math
from collections.abc import Iterator
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd import grad

from dt_cnt.cnt.embedding import HintEmbedding
from dt_cnt.cnt.noise import Hint, pure_noise
from dt_cnt.cnt.norms import mixes_examples
from dt_cnt.cnt.recipe import Recipe
from dt_cnt.data.store import Store
from dt_cnt.data.windows import Batch, Windows
from dt_cnt.engine.devices import choose_device
from dt_cnt.engine.loop import evaluating
from dt_cnt.engine.runner import Runner
from dt_cnt.engine.saving import unwrapped
from dt_cnt.engine.seeds import generator, seeded
from dt_cnt.engine.tracking import tracker
from dt_cnt.errors import UserError
from dt_cnt.nn.fast import accelerate
from dt_cnt.progress import say
from dt_cnt.rl.agent import Agent, Card
from dt_cnt.rl.feed import Feed
from dt_cnt.rl.optim import adamw, cosine_rate
from dt_cnt.rl.rules import rules_for
from dt_cnt.rl.settings import DataSettings, RlSettings
from dt_cnt.runs import Run

CPU_MICRO_BATCH_STEPS = 480  # about what stays in the cache
HELD_OUT_STEPS = 8192


def split_episodes(store: Store, settings: DataSettings) -> tuple[list[int], list[int]]:
    """Return the episodes to train on and those held out. The best is never held out."""
    best_first = np.argsort(-store.returns, kind="stable")
    steps = store.lengths[best_first].cumsum()
    kept = best_first[: np.searchsorted(steps, settings.top_fraction * steps[-1]) + 1]
    count = min(math.ceil(settings.holdout * len(kept)), len(kept) - 1)
    order = torch.randperm(len(kept) - 1, generator=generator(settings.seed, "holdout"))
    held = kept[1:][order[:count].numpy()]
    return np.setdiff1d(kept, held).tolist(), sorted(held.tolist())


def check_model(model: nn.Module, cnt: Recipe) -> None:
    """Refuse a user's model that cannot be called as the task will call it."""
    hint = {"hint": None} if cnt.conditional else {}
    try:
        inspect.signature(unwrapped(model).forward).bind(None, None, None, None, **hint)
    except TypeError:
        raise UserError(
            f"With method {cnt.method}, the model's forward must take (returns_to_go, states, "
            f"actions, first_step{', hint' if hint else ''})."
        ) from None
    embeddings = [module for module in model.modules() if isinstance(module, HintEmbedding)]
    if cnt.gate and any(not e.gate or tuple(e.betas) != cnt.betas for e in embeddings):
        raise UserError(
            f"This run has cnt.gate, so build the model's HintEmbedding with gate=True and "
            f"betas={cnt.betas}, or set cnt.gate=false."
        )


class RlTask:
    def __init__(
        self,
        settings: RlSettings,
        store: Store,
        run: Run,
        device: torch.device,
        model: nn.Module | None = None,
    ) -> None:
        self.settings, self.run, self.device = settings, run, device
        context, train = settings.model.context, settings.train
        trained, held = split_episodes(store, settings.data)
        on_disk = {"memory": False, "disk": True}.get(settings.data.kept_in)
        self.windows = Windows(store, context, trained, on_disk=on_disk)
        self.held_out = Windows(store, context, held, on_disk=True) if held else None
        card = Card(
            game=store.game,
            custom_model=model is not None,
            model=settings.model,
            cnt=settings.cnt,
            eval=settings.eval,
            source=store.source,
            protocol=store.protocol,
            rewards_clipped=store.rewards_clipped,
            max_timestep=int(store.lengths[trained].max()) - 1,
            default_target=np.quantile(store.returns, settings.eval.target_quantile).item(),
            lowest_target=self.windows.lowest_return_to_go(),
        )
        self.algorithm = card.algorithm
        self.spec = self.algorithm.spec
        if model is None:
            with seeded(torch.device("cpu"), train.seed, "init"):
                model = self.algorithm.build()
            if settings.model.frames == "standardised":
                model.get_buffer("encoder.mean_frame").copy_(self.windows.mean_frame())
        self.model: nn.Module = model.to(device)
        if train.fast:
            accelerate(self.model)
        self.agent = Agent(card, self.model, device)
        self.runner = Runner(self.model, train, device)
        self.optimiser = adamw(self.model, settings.optim)
        self.updates = train.steps or math.ceil(train.epochs * len(self.windows) / train.batch_size)
        share = self.runner.share
        self.feed = Feed(self.windows, settings, self.spec.target, share, device, self.updates)
        self.grad_clip, self.evaluate_every = settings.optim.grad_clip, settings.eval.every

        self.micro_batch = train.batch_size
        if not mixes_examples(self.model):
            cached = max(CPU_MICRO_BATCH_STEPS // context, 1)
            usual = cached if device.type == "cpu" else train.batch_size
            self.micro_batch = train.micro_batch or usual
        self.plays = settings.eval.episodes > 0
        if self.plays and not (find_spec("ale_py") and find_spec("gymnasium")):
            self.plays = False
            say("ale-py or gymnasium is not installed, so the model will be saved but not played.")
        if card.custom_model and settings.cnt.conditional and not self._reads_hint():
            say("The model's logits do not depend on its hint, so this run trains without CNT.")

    def _reads_hint(self) -> bool:
        """Look for a path in the graph: the outputs show nothing while W_s and W_b are zero."""
        batch = self.windows.gather([0, 0], self.device)
        shape = (*batch.actions.shape, self.spec.num_actions)
        hint = Hint(torch.ones(shape[:-1]), torch.zeros(shape, requires_grad=True))
        # cuDNN's recurrent layers have no gradient in evaluation mode.
        plain = torch.backends.cudnn.flags(enabled=False)
        with evaluating(self.model, self.device), torch.enable_grad(), plain:
            total = self._predict(batch, hint)[0].sum()
        return total.requires_grad and grad(total, hint.y, allow_unused=True)[0] is not None

    def rate(self, update: int) -> float:
        targets = self.settings.train.batch_size * self.settings.model.context
        return cosine_rate(update, self.updates, targets, self.settings.optim)

    def _predict(
        self, batch: Batch, hint: Hint | None, through: Runner | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return outputs (B, K, A) and losses (B, K), which are zero on padding."""
        hint = hint and Hint(*(part.to(self.device) for part in hint))
        outputs, losses = self.algorithm.predict(self.model, through or self.model, batch, hint)
        return outputs, losses.where(batch.mask, 0)

    def losses(self, update: int) -> Iterator[Tensor]:
        for batch, hint, count in self.feed.parts(update, self.runner.parts(self.micro_batch)):
            yield self._predict(batch, hint, self.runner)[1].sum() / count

    def _predict_sample(self, windows: Windows, stream: str) -> list[Tensor]:
        """Return the choices, actions and losses of evenly spaced windows, under pure noise."""
        cnt, context = self.settings.cnt, self.settings.model.context
        count = max(min(HELD_OUT_STEPS, len(windows)) // context, 1)
        indices, found = torch.arange(count) * len(windows) // count, []
        t, y = pure_noise((count, context, self.spec.num_actions), cnt.noise, generator(stream))
        for part in torch.arange(count).split(self.micro_batch):
            batch = windows.gather(indices[part], self.device)
            hint = Hint(t[part], y[part]) if cnt.conditional else None
            outputs, losses = self._predict(batch, hint)
            columns = self.spec.target.choose(outputs), batch.actions, losses
            found.append([column[batch.mask] for column in columns])
        return [torch.cat(parts) for parts in zip(*found, strict=True)]

    def _noise_sensitivity(self) -> dict[str, float]:
        """Return the share of likeliest actions that differ between two draws of pure noise."""
        windows = self.windows if self.held_out is None else self.held_out
        first, second = (self._predict_sample(windows, s)[0] for s in ("held-out", "second draw"))
        return {"noise_sensitivity": (first != second).float().mean().item()}

    def validate(self) -> dict[str, float]:
        """Measure on held-out episodes with pure noise: the training loss has seen the answer."""
        if self.held_out is None:
            return {}
        choices, actions, losses = self._predict_sample(self.held_out, "held-out")
        accuracy = (choices == actions).float().mean().item()
        return {"heldout_loss": losses.mean().item(), "heldout_accuracy": accuracy}

    def card(self, update: int) -> dict[str, Any]:
        return self.agent.card.model_dump(mode="json") | {"update": update}

    def state_dict(self) -> dict[str, Any]:
        return {}  # windows and hints follow from the update's number

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass

    def evaluate(self, update: int) -> tuple[dict[str, float], dict[str, Any]]:
        figures = self._noise_sensitivity() if self.settings.cnt.conditional else {}
        scores, report = self._play(update) if self.plays else ({}, {})
        return scores | figures, report

    def _play(self, update: int) -> tuple[dict[str, float], dict[str, Any]]:
        from dt_cnt.rl import rollout

        chosen = self.settings.eval
        agent = replace(self.agent, card=Card.model_validate(self.card(update)))
        if chosen.device and (device := choose_device(chosen.device)) != self.device:
            agent = Agent(agent.card, copy.deepcopy(self.model).to(device), device)
        rules = rules_for(agent.card, chosen.protocol, max_steps=chosen.max_steps)
        seeds = range(chosen.first_seed, chosen.first_seed + chosen.episodes)
        report, firsts = rollout.play(agent, rules, seeds, chosen.targets)
        self.run.write(self.run.evals / f"train-{update:09d}.json", report)
        say(rollout.format_report(report))

        def film(path: Path) -> None:
            from dt_cnt.rl.video import write_video

            write_video(path, agent.card, rules, firsts)

        games = [
            (row["target_return"], *game)
            for row in report["targets"]
            for game in zip(seeds, row["returns"], row["steps"], row["cut"], strict=True)
        ]
        tracker.table(update, ("target", "seed", "score", "steps", "cut"), games)
        tracker.video(update, film)
        return {f"score@{row['target_return']:g}": row["mean"] for row in report["targets"]}, report
