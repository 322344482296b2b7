"""A model's environment for rollouts: an Atari game or a Gymnasium task, behind one interface."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Any, ClassVar, Self

from pydantic import field_validator

from dt_cnt.config import build
from dt_cnt.data.atari.emulation import STEP_LIMIT, Emulation
from dt_cnt.data.atari.games import canonical_game
from dt_cnt.data.environment import Environment
from dt_cnt.data.spaces import Spaces
from dt_cnt.data.store import Store
from dt_cnt.envs.atari import published
from dt_cnt.errors import UserError
from dt_cnt.settings.common import Section

WRONG_TASK = "--protocol published and --sticky are for Atari; --env and --env-args for the rest."


@dataclass(frozen=True)
class EnvOverrides:
    """The command line's changes to the environment that a model was trained for."""

    protocol: str = "data"  # on Atari: the training data's protocol, or the "published" one
    sticky: float | None = None
    max_steps: int | None = None
    env: str | None = None  # typed by the user, so it is trusted to import a module
    env_args: Mapping[str, Any] = field(default_factory=dict)


class AtariEnvSpec(Section):
    task: ClassVar[str] = "atari"
    game: str
    protocol: Emulation = Emulation()
    rewards_clipped: bool = False  # if so in the data, rollouts subtract clipped rewards too

    _canonical = field_validator("game")(canonical_game)

    @classmethod
    def of(cls, store: Store) -> Self:
        return cls(game=store.game, protocol=store.protocol, rewards_clipped=store.rewards_clipped)

    @property
    def spaces(self) -> Spaces:
        return Spaces.of_game(self.game)

    @property
    def episode_steps(self) -> None:
        """None, because a game's time limit is only a safeguard, and not part of the task."""

    @property
    def why_unavailable(self) -> str:
        """The reason why rollouts cannot run here, or "" if they can."""
        installed = find_spec("ale_py") and find_spec("gymnasium")
        return "" if installed else "ale-py or gymnasium is not installed"

    def changed(self, overrides: EnvOverrides) -> Self:
        """Return a copy with the overrides applied."""
        if overrides.env or overrides.env_args:
            raise UserError(WRONG_TASK)
        options = self.protocol.model_dump()
        options |= {"sticky": 0.0, "noop_max": 29} if overrides.protocol == "published" else {}
        given = {"sticky": overrides.sticky, "max_steps": overrides.max_steps}
        options |= {key: value for key, value in given.items() if value is not None}
        return self.model_copy(update={"protocol": build(Emulation, options)})

    def published_target(self) -> float | None:
        return published.TARGETS.get(self.game)

    def make(self, overrides: EnvOverrides, render: bool = False) -> Any:
        from dt_cnt.envs.atari.emulator import AtariEnv

        return AtariEnv(self.game, self.protocol)

    def truncates_at(self, overrides: EnvOverrides) -> int | None:
        return self.protocol.max_steps

    def described(self, overrides: EnvOverrides) -> dict[str, Any]:
        """Return the fields that describe this environment in an evaluation's results."""
        return {"game": self.game, "emulator": self.protocol.model_dump()}

    def normalised(self, score: float) -> dict[str, float | None]:
        return {"human_normalised": published.human_normalised(self.game, score)}


class GymEnvSpec(Section):
    task: ClassVar[str] = "gym"
    rewards_clipped: ClassVar[bool] = False
    env: Environment | None = None
    spaces: Spaces
    references: tuple[float, float] | None = None  # the random and expert scores of the data

    @property
    def episode_steps(self) -> int | None:
        return self.env.episode_steps if self.env else None

    @property
    def why_unavailable(self) -> str:
        return "" if self.env else "Neither the data nor --env names an environment"

    def changed(self, overrides: EnvOverrides) -> Self:
        if overrides.protocol == "published" or overrides.sticky is not None:
            raise UserError(WRONG_TASK)
        env = self.env
        if overrides.env or overrides.env_args:
            from dt_cnt.envs.gym.make import described

            env = described(overrides.env, env, overrides.env_args, self.spaces.declared)
        wanted, limit = overrides.max_steps, env and env.episode_steps
        if env and wanted and limit and wanted > limit:
            frame_skip = -(-(env.max_steps or limit) // limit)  # inner steps per step of the agent
            env = env.model_copy(update={"max_steps": wanted * frame_skip})
        references = self.references if env and env.same_task(self.env) else None
        return self.model_copy(update={"env": env, "references": references})

    def published_target(self) -> None:
        """None, because only Atari games have a published target return."""

    def make(self, overrides: EnvOverrides, render: bool = False) -> Any:
        from gymnasium.wrappers import TimeLimit

        from dt_cnt.envs.gym.make import make, require_compatible

        if self.env is None:
            raise UserError("This run names no environment. Pass --env.")
        env = make(self.env, overrides.env is not None, render)
        require_compatible(env, self.spaces, self.env)
        return TimeLimit(env, limit) if (limit := self.truncates_at(overrides)) else env

    def truncates_at(self, overrides: EnvOverrides) -> int | None:
        """Return the step at which a rollout is truncated, or None at the task's own limit."""
        limit = overrides.max_steps or self.episode_steps or STEP_LIMIT
        return limit if limit != self.episode_steps else None

    def described(self, overrides: EnvOverrides) -> dict[str, Any]:
        assert self.env
        from dt_cnt.envs.gym.make import fingerprint

        details = self.env.model_dump(mode="json", include={"options", "wrappers"})
        details["code"] = fingerprint(self.env.id)
        return {
            "env": self.env.id,
            **{f"env_{key}": value for key, value in details.items() if value},
            "emulator": {"max_steps": self.truncates_at(overrides) or self.episode_steps},
        }

    def normalised(self, score: float) -> dict[str, float | None]:
        scores: dict[str, float | None] = {"human_normalised": None}
        if self.references:
            random, expert = self.references
            scores["normalised"] = 100 * (score - random) / (expert - random)
        return scores


EnvSpec = AtariEnvSpec | GymEnvSpec
