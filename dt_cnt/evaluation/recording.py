"""`eval-rollout --record`: keeping the episodes that an agent plays, as a store."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dt_cnt.data.episode import Episode
from dt_cnt.data.provenance import AtariProvenance, GymProvenance, Provenance
from dt_cnt.data.spaces import Nest, mapped
from dt_cnt.data.writer import save_episodes
from dt_cnt.envs.spec import AtariEnvSpec, EnvSpec
from dt_cnt.errors import UserError
from dt_cnt.evaluation.eval_config import EvalConfig
from dt_cnt.progress import say

# A model that learns from recorded episodes must not have seen its evaluation's starts.
FIRST_SEED = 1_000_000
NUM_ENVS = 10  # fewer than otherwise, since memory holds the observations of those in progress


class Step(NamedTuple):
    observation: Nest
    action: Any
    reward: float


def check_path(path: Path) -> None:
    if path.suffix.lower() not in (".h5", ".hdf5"):
        raise UserError(f"--record takes a file that ends in .h5, not {path}.")
    if path.exists():
        raise UserError(f"{path} exists already. Choose another file for --record.")


def copied(observation: Nest) -> Nest:
    """An environment may write its next observation into the same array."""
    return mapped(np.array, observation)


def as_episode(steps: list[Step], final: Nest, terminated: bool, env: EnvSpec) -> Episode:
    observations, actions, rewards = zip(*steps, strict=True)
    stacked = mapped(lambda *each: np.stack(each), *observations)
    earned = np.clip(rewards, -1, 1) if env.rewards_clipped else np.array(rewards)
    return Episode(stacked, np.array(actions), earned, terminated, final=copied(final))


def _provenance(config: EvalConfig, origin: dict[str, Any]) -> Provenance:
    if isinstance(env := config.environment, AtariEnvSpec):
        return AtariProvenance(source="other", origin=origin, **dict(env))
    from dt_cnt.envs.gym.make import spaces_of

    with config.make_env() as made:
        spaces = spaces_of(made)  # the environment's own, and not in the model's units
    return GymProvenance(
        source="other", origin=origin, spaces=spaces, env=env.env, references=env.references
    )


def save(path: Path, episodes: Iterable[Episode], config: EvalConfig, seeds: Sequence[int]) -> None:
    origin = {"format": "record", "first_seed": seeds[0], "seeds": len(seeds)}
    store = save_episodes(path, episodes, _provenance(config, origin), "Recording")
    say(f"Wrote {path}: {store!r}.")
