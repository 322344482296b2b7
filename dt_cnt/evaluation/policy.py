"""Choosing actions with a trained agent: `Policy` for one episode, `BatchedPolicy` for a batch."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dt_cnt.agent import Agent, Factory, load_agent
from dt_cnt.algos.actor import State
from dt_cnt.cnt.noise import draw_noise
from dt_cnt.data.spaces import MASK, Nest, mapped
from dt_cnt.data.units import as_tensor
from dt_cnt.errors import UserError
from dt_cnt.evaluation.eval_config import EvalConfig, env_overrides, eval_config_for
from dt_cnt.runtime.devices import choose_device, computing
from dt_cnt.runtime.seeds import generator


class BatchedPolicy:
    """An agent's state in a batch of episodes that started together.

    Each episode draws its noise and its actions from its own random generator, so its result does
    not depend on the other episodes in the batch.
    """

    def __init__(
        self,
        agent: Agent,
        config: EvalConfig,
        targets: Sequence[float],
        generators: Sequence[torch.Generator],
    ) -> None:
        self.device, self.generators, self.steps = agent.device, list(generators), 0
        self._without_gradients = torch.inference_mode if agent.built_in else torch.no_grad
        self.compute = agent.card.compute
        self.actor = agent.algorithm.actor(agent.model, config.options).to(self.device)
        self.spec, count = self.actor.spec, len(targets)
        self.state: State = {
            "remaining": torch.tensor(targets, dtype=torch.float64, device=self.device),
            "steps": torch.zeros(count, dtype=torch.int64, device=self.device),
        }
        self.last = torch.zeros(count)  # each episode's last action, as the actor takes it
        self.mask: Tensor | None = None  # allowed actions, if the observations do not say
        self.found = torch.zeros(count, 0)  # the actor's last output

    def keep(self, episodes: list[int]) -> None:
        """Drop every episode from the batch except those with these indices."""
        self.generators, self.last = [self.generators[i] for i in episodes], self.last[episodes]
        self.state = mapped(lambda past: past[episodes], self.state)

    def _noise(self) -> Tensor:
        spec = self.spec
        noise = torch.zeros(len(self.generators), 2, spec.hint_size)
        for (hint_noise, head_noise), stream in zip(noise, self.generators, strict=True):
            if spec.cnt.conditional:
                hint_noise.copy_(draw_noise(hint_noise.shape, spec.cnt.noise, stream))
            if spec.model.gaussian:
                head_noise.normal_(generator=stream)
        return noise

    def observe(self, observations: Nest, rewards: np.ndarray) -> Tensor:
        """Advance by one step. Return action probabilities (B, A) or continuous actions."""
        observations = mapped(as_tensor, self.spec.spaces.observation.nest, observations)
        inputs = observations, torch.tensor(rewards), self.last, self._noise()
        on_device = (mapped(lambda x: x.to(self.device), nest) for nest in inputs)
        with self._without_gradients(), computing(self.compute, self.device):
            outputs, self.state = self.actor(self.state, *on_device, mask=self.mask)
        self.found, self.steps = outputs.cpu(), self.steps + 1
        return self.found

    def sample(self, probabilities: Tensor) -> Tensor:
        uniform = torch.stack([torch.rand(1, generator=stream) for stream in self.generators])
        cdf = probabilities.double().cumsum(-1)  # rounding keeps its last value from being 1
        return (cdf[:, :-1] <= uniform * cdf[:, -1:]).sum(-1)

    def override(self, executed: Any) -> None:
        """Replace the last action of a single episode by the one that was really executed."""
        if not self.steps:
            raise UserError("executed= is the previous action, so the first step cannot take it.")
        space = self.spec.spaces.action
        taken = as_tensor(space, space.checked(np.array([executed]), "The executed actions"))
        self.last = taken if space.n else taken.reshape(1, -1)

    def remaining(self, episode: int) -> float:  # its return-to-go
        return float(self.state["remaining"][episode])

    def act(self, observations: Nest, rewards: np.ndarray) -> list[Any]:
        outputs, space = self.observe(observations, rewards), self.spec.spaces.action
        if not outputs.isfinite().all():
            self.spec.spaces.observation.checked(observations, "The environment's observations")
            if self.spec.spaces.has_mask and not observations[MASK].any(-1).all():
                raise UserError("An action mask forbids every action.")
            raise UserError("The model gave NaN or infinite outputs during a rollout.")
        if self.spec.continuous:
            self.last = outputs
            actions = outputs.numpy() + space.origin if space.origin else outputs.numpy().copy()
            return list(actions.reshape(-1, *space.shape))
        self.last = self.sample(outputs)
        return list(map(space.choice, self.last.tolist()))


def as_reward(given: Any, whose: str) -> float:
    reward = np.asarray(given)
    if reward.size != 1 or reward.dtype.kind not in "biuf" or not np.isfinite(reward).all():
        raise UserError(f"{whose} reward must be a finite number, not {given}.")
    return float(reward.item())


def rollout_generator(seed: int) -> torch.Generator:
    return generator(int(seed), "play")


class Policy:
    """An agent for your own environment loop. Call `reset` before each episode, then `act`."""

    def __init__(self, agent: Agent, config: EvalConfig) -> None:
        self._agent, self._config = agent, config
        self._generator = rollout_generator(0)
        self._batch: BatchedPolicy | None = None
        self.game, self.model = getattr(agent.card.environment, "game", ""), agent.model
        self.default_target = config.default_target or 0.0

    @property
    def probabilities(self) -> np.ndarray:
        """The distribution that the last discrete action was drawn from."""
        if self._batch is None or not self._batch.steps or self._batch.spec.continuous:
            raise UserError("Probabilities exist only after act(), and for discrete actions.")
        return self._batch.found[0].numpy().copy()

    def reset(self, target_return: float | None = None, *, seed: int | None = None) -> None:
        """Start an episode. As in Gymnasium, the generator is reseeded only if `seed` is given."""
        target = self.default_target if target_return is None else target_return
        if not math.isfinite(target):
            raise UserError(f"The target return must be a finite number, not {target}.")
        if seed is not None:
            self._generator = rollout_generator(seed)
        self._batch = BatchedPolicy(self._agent, self._config, [float(target)], [self._generator])

    def act(self, frame: Nest, reward: float = 0.0, executed: Any = None, mask: Any = None) -> Any:
        """Return an action for an observation, given the raw reward of the last action.

        On Atari the observation is one 84x84 uint8 frame. A continuous action is a NumPy array.
        A policy that was trained on a table takes a dict with the table's column names. A column
        that had missing values in training may be None or NaN. A camera's frame is uint8
        (H, W, 3), at its video's own size. Pass `executed` if the previous action was not the one
        that `act` returned. `mask` has a 1 for each allowed discrete action.
        """
        if self._batch is None:
            raise UserError("Call reset(target_return) before act().")
        spaces, self._batch.mask = self._agent.card.spaces, None
        if mask is not None:
            if np.shape(mask) != (spaces.action.n,) or not np.any(mask):
                raise UserError(
                    f"mask= needs a 0 or 1 for each of {spaces.action}, and one 1 at least."
                )
            self._batch.mask = torch.tensor(np.array([mask]) != 0, device=self._agent.device)
            if spaces.has_mask and isinstance(frame, Mapping):
                frame = {**frame, MASK: mask}
        if columns := self._agent.card.columns:
            frame = columns.observation(frame, spaces.observation)
        space, batch = spaces.observation, mapped(lambda x: np.array([x]), frame)
        if self.game and (np.shape(frame) != space.shape or batch.dtype != np.uint8):
            raise UserError(
                f"act() takes one 84x84 uint8 frame, not {np.asarray(frame).dtype} of shape "
                f"{np.shape(frame)}. dt_cnt.make_env gives such frames."
            )
        checked = space.checked(batch, "The observations that act() got")
        if executed is not None:
            self._batch.override(executed)
        return self._batch.act(checked, np.array([as_reward(reward, "The")]))[0]


def load_policy(
    run: str | Path,
    *,
    protocol: str | None = None,
    device: str = "cpu",
    model: nn.Module | Factory | None = None,
    encoder: Factory | None = None,
    policy: Factory | None = None,
    update: int | None = None,
    temperature: float | None = None,
    sample_steps: int | None = None,
    execute: int | None = None,
    folded: bool = False,
) -> Policy:
    """Load the agent of a run folder or model file.

    `model` is a module that receives the weights, or the factory that the run was trained with.
    `encoder` and `policy` are the run's plugins, if it had any. `update` picks an earlier model
    that the run kept. With `folded`, the hint's noise is fixed at zero, as in an exported policy.
    """
    agent = load_agent(run, choose_device(str(device)), model, encoder, update, policy)
    overrides = env_overrides(protocol or agent.card.eval.protocol)
    settings = {"temperature": temperature, "sample_steps": sample_steps, "execute": execute}
    return Policy(agent, eval_config_for(agent.card, overrides, folded, **settings))
