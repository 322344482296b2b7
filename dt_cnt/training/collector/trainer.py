"""An online DQN for the training loop. An update is `update_period` steps and one minibatch."""

import math
import statistics
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from dt_cnt.agent import Card
from dt_cnt.algos.dqn import DeepQLearning
from dt_cnt.cnt.recipe import Recipe
from dt_cnt.data.episode import Episode
from dt_cnt.data.provenance import AtariProvenance
from dt_cnt.data.store import open_store
from dt_cnt.data.transitions import TransitionBatch
from dt_cnt.data.writer import save_episodes
from dt_cnt.engine.trainer import Trainer
from dt_cnt.envs.spec import AtariEnvSpec
from dt_cnt.models.critics import Dqn
from dt_cnt.models.fast.heap import keep_freed_memory
from dt_cnt.models.object_encoder import ObjectEncoder
from dt_cnt.models.object_finder import FRAMES_FOR_BACKGROUND, background
from dt_cnt.runtime import limits
from dt_cnt.runtime.seeds import derive, seeded
from dt_cnt.settings.common import Compute
from dt_cnt.settings.model import ModelSettings
from dt_cnt.settings.rl import EvalSettings
from dt_cnt.training.collector.games import Games
from dt_cnt.training.collector.replay import Replay
from dt_cnt.training.collector.settings import DqnSettings


def _card(game: str, settings: DqnSettings) -> Card:
    """Describe the DQN as an ordinary agent, so that its model file plays and exports."""
    network = settings.model_dump(include={"encoder", "channels", "frames"})
    shared = settings.model_dump(include={"discount", "horizon", "dueling", "huber"})
    return Card(
        environment=AtariEnvSpec(game=game, rewards_clipped=True),
        custom_model=False,
        model=ModelSettings(policy="dqn", context=1, layers=1, width=settings.hidden, **network),
        cnt=Recipe(),
        algorithm=DeepQLearning.Settings(**shared).model_dump(),
        eval=EvalSettings(protocol="data", temperature=0, epsilon=settings.final_epsilon),
        compute=Compute(fast=settings.fast),
        source="collected",
        max_timestep=0,
        default_target=None,
    )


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
        self._card = _card(provenance.game, settings)
        self.algorithm = self._card.make_algorithm()
        with seeded(torch.device("cpu"), settings.seed, "init"):
            self.networks = cast(Dqn, self.algorithm.build()).to(device)
        adam = torch.optim.Adam(
            self.networks.online.parameters(), settings.lr, eps=settings.adam_epsilon, fused=True
        )
        if settings.encoder == "objects" and settings.fast and device.type == "cpu":
            keep_freed_memory()
        self.model = self.networks
        self.optimisers = {"model": adam}
        self.updates = math.ceil(steps / settings.update_period)
        returns = settings.horizon, settings.discount, settings.terminal_on_life_loss
        self.replay = Replay(settings.capacity, settings.num_envs, *returns)
        self.steps = self.blocks = 0
        self.copied_at: int | None = None  # the step of the last copy to the target network
        self.scores: deque[float] = deque(maxlen=100)
        self._unlogged: list[Episode] = []
        # For each finished episode, the steps that lost a life. A store does not hold those.
        self._lives_lost: list[list[int]] = []
        self._games: Games | None = None

    def block_paths(self) -> list[Path]:
        return [self.log / f"{number:05d}.h5" for number in range(self.blocks)]

    def state_dict(self) -> dict[str, Any]:
        if self._unlogged:
            episodes = (replace(episode, origin=self.blocks) for episode in self._unlogged)
            save_episodes(self.log / f"{self.blocks:05d}.h5", episodes, self.provenance, "Logging")
            self._unlogged, self.blocks = [], self.blocks + 1
        counters = {name: getattr(self, name) for name in ("steps", "blocks", "copied_at")}
        return counters | {"scores": list(self.scores), "lives_lost": self._lives_lost}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Refill the replay buffer from the end of the log. Unfinished episodes are lost."""
        self.steps, self.blocks = state["steps"], state["blocks"]
        self.copied_at, self._lives_lost = state["copied_at"], state["lives_lost"]
        self.scores.extend(state["scores"])
        stores, room = [], self.settings.capacity
        for path in reversed(self.block_paths()):
            stores.append(open_store(path))
            if (room := room - len(stores[-1].actions)) <= 0:
                break
        count = sum(map(len, stores))
        lives_lost = ([[]] * count + self._lives_lost)[len(self._lives_lost) :]
        episodes = (episode for store in reversed(stores) for episode in store)
        for episode, lost in zip(episodes, lives_lost, strict=True):
            self.replay.add_episode(episode, lost)

    def _epsilon_greedy(self, stacks: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        actions = rng.integers(self.algorithm.spec.num_actions, size=len(stacks))
        greedy = rng.random(len(stacks)) >= self.settings.epsilon(self.steps)
        if not greedy.any():
            return actions
        # Every state is evaluated, so that the updates can reuse the objects that were found in it.
        with torch.no_grad():
            values = self.algorithm.act(self.networks, torch.from_numpy(stacks).to(self.device))
        return np.where(greedy, values.argmax(-1).cpu().numpy(), actions)

    def _play(self, rng: np.random.Generator) -> None:
        """Take one step in every emulator."""
        if self._games is None:
            seeds, data = rng.integers(1, 2**31, self.settings.num_envs), self.provenance
            self._games = Games(data.game, seeds, limits.cores(), data.protocol)
        games = self._games
        if games.pending is None:
            games.send(self._epsilon_greedy(games.stacks, rng))
        steps, finished = games.receive()
        self.steps += len(steps)
        if self.settings.overlap:
            games.send(self._epsilon_greedy(games.stacks, rng))
        for lane, step in enumerate(steps):
            self.replay.add(lane, step)
        for episode, lives_lost in finished:
            self.scores.append(float(episode.rewards.sum()))
            self._unlogged.append(replace(episode, rewards=episode.rewards.clip(-1, 1)))
            self._lives_lost.append(lives_lost)

    def _fit_encoder(self) -> None:
        """Give the encoder the statistics of the frames in the replay buffer."""
        encoder = self.networks.online[0]
        if isinstance(encoder, ObjectEncoder):
            encoder.finder.fit(*background(self.replay.seen(FRAMES_FOR_BACKGROUND)))
        elif self.settings.frames == "standardised":
            mean = self.replay.seen().numpy().mean(axis=0)
            encoder.get_buffer("mean_frame").copy_(torch.from_numpy(mean))

    def _background_is_due(self, steps_before: int) -> bool:
        """The background is fitted again whenever the steps double, until the buffer is full.

        A better player changes parts of the screen that random play leaves alone. Against the old
        background, those parts would crowd the player out of the list of objects.
        """
        settings = self.settings
        before, now = (steps // max(settings.warmup, 1) for steps in (steps_before, self.steps))
        doubled = now.bit_length() > before.bit_length()
        return settings.encoder == "objects" and doubled and self.steps <= settings.capacity

    def losses(self, update: int, phase: str) -> Iterator[dict[str, Tensor]]:
        settings = self.settings
        rng = np.random.default_rng(derive(settings.seed, "dqn", update))
        steps_before = self.steps
        while self.steps < (update + 1) * settings.update_period:
            self._play(rng)
        if self.steps < settings.warmup or not self.replay.ready():
            return
        if self.copied_at is None or self._background_is_due(steps_before):
            self._fit_encoder()
        if self.copied_at is None or self.steps - self.copied_at >= settings.target_period:
            self.networks.renew_target()
            self.copied_at = self.steps
        sample = self.replay.sample(settings.batch_size, rng)
        batch = TransitionBatch(*(column.to(self.device) for column in sample))
        yield {"loss": self.algorithm.losses(phase, self.networks, batch, None)["loss"].mean()}

    def rate(self, update: int, phase: str) -> float:
        return self.settings.lr * (1 - (1 - self.settings.final_lr) * update / self.updates)

    def validate(self) -> dict[str, float]:
        recent = {"score_of_last_100": statistics.fmean(self.scores)} if self.scores else {}
        return {"steps": self.steps, **recent}

    def card(self, update: int) -> dict[str, Any]:
        return self._card.model_dump(mode="json") | {"update": update}
