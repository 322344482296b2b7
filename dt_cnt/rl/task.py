"""What the training loop needs for offline RL: batches, hints, the loss and play."""

import copy
import math
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dt_cnt.algos import leaks
from dt_cnt.algos.spec import action_range
from dt_cnt.cnt.noise import Hint, pure_noise
from dt_cnt.cnt.norms import mixes_examples
from dt_cnt.data.store import Store
from dt_cnt.data.windows import Windows
from dt_cnt.engine import parts
from dt_cnt.engine.devices import choose_device
from dt_cnt.engine.runner import Runner
from dt_cnt.engine.seeds import generator, seeded
from dt_cnt.engine.tracking import tracker
from dt_cnt.nn.fast import accelerate
from dt_cnt.progress import say
from dt_cnt.rl import rollout
from dt_cnt.rl.agent import Agent, Card, build_model
from dt_cnt.rl.feed import Feed
from dt_cnt.rl.optim import cosine_rate, stock_optimiser
from dt_cnt.rl.rules import rules_for
from dt_cnt.rl.settings import DataSettings, RlSettings
from dt_cnt.runs import Run

CPU_MICRO_BATCH_STEPS = 960  # of Atari's frames: more take more memory, and fewer more calls
HELD_OUT_STEPS = 8192
NOTICEABLE = 0.1  # change in a continuous action, in units of half its range


def split_episodes(store: Store, settings: DataSettings) -> tuple[list[int], list[int]]:
    """Return the episodes to train on and those held out. The best is never held out."""
    best_first = np.argsort(-store.returns, kind="stable")
    steps = store.lengths[best_first].cumsum()
    kept = best_first[: np.searchsorted(steps, settings.top_fraction * steps[-1]) + 1]
    count = min(math.ceil(settings.holdout * len(kept)), len(kept) - 1)
    order = torch.randperm(len(kept) - 1, generator=generator(settings.seed, "holdout"))
    held = kept[1:][order[:count].numpy()]
    return np.setdiff1d(kept, held).tolist(), sorted(held.tolist())


class RlTask:
    def __init__(
        self,
        settings: RlSettings,
        store: Store,
        run: Run,
        device: torch.device,
        model: nn.Module | None = None,
        about: dict[str, Any] | None = None,
        env: str | None = None,
    ) -> None:
        """Outside Atari, `about` is the card's account of the environment, and `env` is --env."""
        self.settings, self.run, self.device, self.env = settings, run, device, env
        train, named = settings.train, settings.parts()
        trained, held = split_episodes(store, settings.data)
        card = Card(
            **(about or {"game": store.game, "protocol": store.protocol}),
            **{name: getattr(settings, name) for name in ("model", "cnt", "cql", "eval")},
            custom_model=model is not None,
            parts={key: parts.fingerprint(name) for key, name in named.items()},
            source=store.source,
            rewards_clipped=store.rewards_clipped,
            max_timestep=int(store.lengths[trained].max()) - 1,
            default_target=np.quantile(store.returns, settings.eval.target_quantile).item(),
        )
        on_disk = {"memory": False, "disk": True}.get(settings.data.kept_in)
        self.windows = card.algorithm().windows(store, trained, on_disk)
        self.held_out = card.algorithm().windows(store, held, True) if held else None
        card, moments = self._measured(card)
        self.spec = card.algorithm().spec
        loss = parts.build_loss(settings.loss, self.spec)
        self.algorithm = card.algorithm(named.get("model.encoder"), moments, loss)
        with seeded(torch.device("cpu"), train.seed, "init"):
            built = build_model(self.algorithm, named.get("model.name")) if model is None else model
        self.model: nn.Module = built.to(device)
        self.agent = Agent(card, self.model, device)
        if train.fast:
            accelerate(self.model)
        self.runner = Runner(self.model, train, device)
        self.optimiser = parts.build_optimiser(settings.optim, self.model) or stock_optimiser(
            self.model, settings.optim
        )
        self.updates = train.steps or math.ceil(train.epochs * len(self.windows) / train.batch_size)
        self.feed = Feed(self.windows, settings, self.spec, self.runner.share, device, self.updates)
        self.grad_clip, self.evaluate_every = settings.optim.grad_clip, settings.eval.every

        self.micro_batch = train.batch_size
        if not mixes_examples(self.model):
            fitting = max(CPU_MICRO_BATCH_STEPS // settings.model.context, 1)
            usual = fitting if device.type == "cpu" and card.game else train.batch_size
            self.micro_batch = train.micro_batch or usual
        self.plays = settings.eval.episodes > 0
        if self.plays and card.game and not (find_spec("ale_py") and find_spec("gymnasium")):
            self.plays = False
            say("ale-py or gymnasium is not installed, so the model will be saved but not played.")
        if not self.agent.stock and settings.model.policy != "cql":
            leaks.check_signature(self.model, settings.cnt)
            middle = torch.tensor([1, 2], device=self.windows.device) * len(self.windows) // 3
            batch = self.feed.batch(self.windows, self.windows.fields(middle))
            leaks.check_leaks(self.model, self.spec, batch)

    def _measured(self, card: Card) -> tuple[Card, dict[str, tuple[Tensor, Tensor]]]:
        """Return the card with what the training episodes show, and their means and spreads."""
        moments = self.windows.moments()
        facts: dict[str, Any] = {"lowest_target": self.windows.lowest_return_to_go()}
        if card.game and card.model.frames != "scaled":
            moments["frames"] = self.windows.frame_moments()
        if "actions" in moments:
            facts["action_range"] = action_range(card.spaces.action, *moments["actions"])
        return card.model_copy(update=facts), moments

    def rate(self, update: int) -> float:
        targets = self.settings.train.batch_size * self.settings.model.context
        return cosine_rate(update, self.updates, targets, self.settings.optim)

    def _predict(
        self, batch: Any, hint: Hint | None, through: Runner | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return outputs (B, K, A) and losses (B, K), which are zero on padding."""
        hint = hint and Hint(*(part.to(self.device) for part in hint))
        outputs, losses = self.algorithm.predict(self.model, through or self.model, batch, hint)
        return outputs, losses.where(batch.mask, 0)

    def losses(self, update: int) -> Iterator[Tensor]:
        self.algorithm.before_update(self.model, update)
        for batch, hint, count in self.feed.parts(update, self.runner.parts(self.micro_batch)):
            yield self._predict(batch, hint, self.runner)[1].sum() / count

    def _predict_sample(self, windows: Windows, stream: str) -> list[Tensor]:
        """Return the choices, actions and losses of evenly spaced windows, under pure noise."""
        cnt, context = self.settings.cnt, self.settings.model.context
        count = max(min(HELD_OUT_STEPS, len(windows)) // context, 1)
        indices, found = torch.arange(count) * len(windows) // count, []
        t, y = pure_noise((count, context, self.spec.num_actions), cnt.noise, generator(stream))
        for part in torch.arange(count).split(self.micro_batch):
            batch = self.feed.batch(windows, windows.fields(indices[part].to(windows.device)))
            outputs, losses = self._predict(
                batch, Hint(t[part], y[part]) if cnt.conditional else None
            )
            columns = self.spec.target.choose(outputs), batch.actions, losses
            found.append([column[batch.mask] for column in columns])
        return [torch.cat(pieces) for pieces in zip(*found, strict=True)]

    def _noise_sensitivity(self) -> dict[str, float]:
        """Return the share of likeliest actions that differ between two draws of pure noise."""
        windows = self.windows if self.held_out is None else self.held_out
        first, second = (self._predict_sample(windows, s)[0] for s in ("held-out", "second draw"))
        gap = (first - second).abs()
        differ = gap.amax(-1) > NOTICEABLE if self.spec.continuous else gap > 0
        return {"noise_sensitivity": differ.float().mean().item()}

    def validate(self) -> dict[str, float]:
        """Measure on held-out episodes with pure noise: the training loss has seen the answer."""
        if self.held_out is None:
            return {}
        choices, actions, losses = self._predict_sample(self.held_out, "held-out")
        figures = {"heldout_loss": losses.mean().item()} if len(losses) else {}
        if figures and not self.spec.continuous:
            figures["heldout_accuracy"] = (choices == actions).float().mean().item()
        return figures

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
        chosen = self.settings.eval
        agent = Agent(Card.model_validate(self.card(update)), self.model, self.device)
        if chosen.device and (device := choose_device(chosen.device)) != self.device:
            agent = Agent(agent.card, copy.deepcopy(self.model).to(device), device)
        rules = rules_for(agent.card, chosen.protocol, max_steps=chosen.max_steps, env=self.env)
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


def check(settings: RlSettings, model: nn.Module | None) -> None:
    """Refuse what can be refused without the data."""
    settings.check(model is not None)
    if settings.eval.device:
        choose_device(settings.eval.device)
    if model is not None:
        leaks.check_signature(model, settings.cnt)


def facts(store: Store) -> dict[str, Any]:
    """Return what config.json says of the data."""
    return {
        "store": str(store.path.resolve()),
        "fingerprint": store.fingerprint,
        "source": store.source,
        "steps": len(store.actions),
        "episodes": len(store),
        "mean_return": store.returns.mean(),
        "best_return": store.returns.max(),
    }
