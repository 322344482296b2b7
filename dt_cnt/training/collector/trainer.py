"""An online DQN for the training loop. An update is `update_period` steps and one minibatch."""

import math
import statistics
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dt_cnt.data.atari.games import NUM_ACTIONS
from dt_cnt.data.episode import Episode
from dt_cnt.data.provenance import AtariProvenance
from dt_cnt.data.store import open_store
from dt_cnt.data.writer import save_episodes
from dt_cnt.engine.trainer import Trainer
from dt_cnt.models.critics import Dqn, mlp, taken, td_target
from dt_cnt.models.encoders import FrameEncoder
from dt_cnt.runtime.seeds import derive, seeded
from dt_cnt.training.collector.games import Games
from dt_cnt.training.collector.replay import Replay
from dt_cnt.training.collector.settings import DqnSettings


class DqnTrainer(Trainer):
    """Finished episodes go to the log, a folder of stores, whenever the loop saves."""

    def __init__(
        self,
        provenance: AtariProvenance,
        settings: DqnSettings,
        steps: int,
        log: Path,
        device: torch.device,
    ) -> None:
        self.provenance, self.settings, self.log, self.device = provenance, settings, log, device
        self.num_actions = NUM_ACTIONS[provenance.game]
        with seeded(torch.device("cpu"), settings.seed, "init"):
            encoder = FrameEncoder(
                settings.channels,
                settings.hidden,
                settings.frames == "standardised",
                fast=settings.fast,
            )
            self.networks = Dqn(
                mlp(encoder, settings.hidden, 1, self.num_actions, settings.fast)
            ).to(device)
        self.model: nn.Module = self.networks
        adam = torch.optim.Adam(
            self.networks.online.parameters(), settings.lr, eps=settings.adam_epsilon, fused=True
        )
        self.optimisers = {"model": adam}
        self.updates = math.ceil(steps / settings.update_period)
        self.replay = Replay(
            settings.capacity, settings.num_envs, settings.horizon, settings.discount
        )
        self.steps = self.blocks = 0
        self.copied_at: int | None = None  # the step of the last copy to the target network
        self.scores: deque[float] = deque(maxlen=100)
        self._unlogged: list[Episode] = []
        self._games: Games | None = None

    def block_paths(self) -> list[Path]:
        return [self.log / f"{number:05d}.h5" for number in range(self.blocks)]

    def state_dict(self) -> dict[str, Any]:
        if self._unlogged:
            episodes = (replace(episode, origin=self.blocks) for episode in self._unlogged)
            save_episodes(self.log / f"{self.blocks:05d}.h5", episodes, self.provenance, "Logging")
            self._unlogged, self.blocks = [], self.blocks + 1
        counters = {name: getattr(self, name) for name in ("steps", "blocks", "copied_at")}
        return counters | {"scores": list(self.scores)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Refill the replay buffer from the end of the log. Unfinished episodes are lost."""
        self.steps, self.blocks = state["steps"], state["blocks"]
        self.copied_at = state["copied_at"]
        self.scores.extend(state["scores"])
        stores, room = [], self.settings.capacity
        for path in reversed(self.block_paths()):
            stores.append(open_store(path))
            if (room := room - len(stores[-1].actions)) <= 0:
                break
        for store in reversed(stores):
            for episode in store:
                self.replay.add_episode(episode)

    def _play(self, rng: np.random.Generator) -> None:
        count = self.settings.num_envs
        if self._games is None:
            seeds = rng.integers(1, 2**31, count)
            self._games = Games(
                self.provenance.game, seeds, torch.get_num_threads(), self.provenance.protocol
            )
        stacks, actions = self._games.stacks, rng.integers(self.num_actions, size=count)
        greedy = rng.random(count) >= self.settings.epsilon(self.steps)
        if greedy.any():
            with torch.no_grad():
                values = self.networks.online(torch.from_numpy(stacks[greedy]).to(self.device))
            actions[greedy] = values.argmax(-1).cpu().numpy()
        rewards, ended, episodes = self._games.step(actions)
        for lane, reward in enumerate(rewards.clip(-1, 1)):
            self.replay.add(lane, stacks[lane, -1], actions[lane], reward, ended[lane])
        self.scores.extend(float(episode.rewards.sum()) for episode in episodes)
        self._unlogged += [replace(e, rewards=e.rewards.clip(-1, 1)) for e in episodes]
        self.steps += count

    def losses(self, update: int, phase: str) -> Iterator[dict[str, Tensor]]:
        settings, online, target = self.settings, self.networks.online, self.networks.target
        rng = np.random.default_rng(derive(settings.seed, "dqn", update))
        while self.steps < (update + 1) * settings.update_period:
            self._play(rng)
        if self.steps < settings.warmup or not self.replay.ready():
            return
        if self.copied_at is None and settings.frames == "standardised":
            seen = self.replay.frames[:, : self.replay.counts.min()]
            online.get_buffer("0.mean_frame").copy_(torch.from_numpy(seen.mean(axis=(0, 1))))
        if self.copied_at is None or self.steps - self.copied_at >= settings.target_period:
            self.networks.renew_target()
            self.copied_at = self.steps
        batch = self.replay.sample(settings.batch_size, rng)
        states, actions, rewards, discounts = (torch.from_numpy(x).to(self.device) for x in batch)
        now, later = online(states[:, 0]).unsqueeze(-1), target(states[:, 1]).unsqueeze(-1)
        yield {"loss": F.mse_loss(taken(now, actions), td_target(rewards, discounts, later, later))}

    def rate(self, update: int, phase: str) -> float:
        return self.settings.lr

    def validate(self) -> dict[str, float]:
        recent = {"score_of_last_100": statistics.fmean(self.scores)} if self.scores else {}
        return {"steps": self.steps, **recent}

    def card(self, update: int) -> dict[str, Any]:
        return {"task": "dqn", "game": self.provenance.game, "steps": self.steps}
