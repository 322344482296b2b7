"""Where an agent plays: an Atari game, or any Gymnasium task. Both answer the same questions."""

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

ONLY = "--protocol published and --sticky are for Atari; --env and --env-args for the rest."


@dataclass(frozen=True)
class EnvOverrides:
    """What the user asks of the environment for play."""

    protocol: str = "data"
    sticky: float | None = None
    max_steps: int | None = None
    env: str | None = None  # their own word, so it may import a module
    env_args: Mapping[str, Any] = field(default_factory=dict)


class AtariEnvSpec(Section):
    task: ClassVar[str] = "atari"
    game: str
    protocol: Emulation = Emulation()
    rewards_clipped: bool = False  # in the data, so that a target falls by clipped rewards

    _canonical = field_validator("game")(canonical_game)

    @classmethod
    def of(cls, store: Store) -> Self:
        return cls(game=store.game, protocol=store.protocol, rewards_clipped=store.rewards_clipped)

    @property
    def spaces(self) -> Spaces:
        return Spaces.of_game(self.game)

    @property
    def episode_steps(self) -> None:
        """A game's time limit is a safeguard, and no part of the task."""

    @property
    def unplayable(self) -> str:
        installed = find_spec("ale_py") and find_spec("gymnasium")
        return "" if installed else "ale-py or gymnasium is not installed"

    def changed(self, asked: EnvOverrides) -> Self:
        if asked.env or asked.env_args:
            raise UserError(ONLY)
        options = self.protocol.model_dump()
        options |= {"sticky": 0.0, "noop_max": 29} if asked.protocol == "published" else {}
        given = {"sticky": asked.sticky, "max_steps": asked.max_steps}
        options |= {key: value for key, value in given.items() if value is not None}
        return self.model_copy(update={"protocol": build(Emulation, options)})

    def published_target(self) -> float | None:
        return published.TARGETS.get(self.game)

    def make(self, asked: EnvOverrides, render: bool = False) -> Any:
        from dt_cnt.envs.atari.emulator import AtariEnv

        return AtariEnv(self.game, self.protocol)

    def cuts_at(self, asked: EnvOverrides) -> int | None:
        return self.protocol.max_steps

    def described(self, asked: EnvOverrides) -> dict[str, Any]:
        """Return what a report says of it."""
        return {"game": self.game, "emulator": self.protocol.model_dump()}

    def normalised(self, score: float) -> dict[str, float | None]:
        return {"human_normalised": published.human_normalised(self.game, score)}


class GymEnvSpec(Section):
    task: ClassVar[str] = "gym"
    rewards_clipped: ClassVar[bool] = False
    env: Environment | None = None
    spaces: Spaces
    references: tuple[float, float] | None = None  # the data's own random and expert scores

    @property
    def episode_steps(self) -> int | None:
        return self.env.episode_steps if self.env else None

    @property
    def unplayable(self) -> str:
        return "" if self.env else "Neither the data nor --env names an environment"

    def changed(self, asked: EnvOverrides) -> Self:
        if asked.protocol == "published" or asked.sticky is not None:
            raise UserError(ONLY)
        env = self.env
        if asked.env or asked.env_args:
            from dt_cnt.envs.gym.make import described

            env = described(asked.env, env, asked.env_args, self.spaces.declared)
        if env and asked.max_steps and asked.max_steps > (own := env.episode_steps or 1 << 62):
            inner = asked.max_steps * -(-(env.max_steps or own) // own)  # a step may be several
            env = env.model_copy(update={"max_steps": inner})
        references = self.references if env and env.same_task(self.env) else None
        return self.model_copy(update={"env": env, "references": references})

    def published_target(self) -> None:
        pass

    def make(self, asked: EnvOverrides, render: bool = False) -> Any:
        from gymnasium.wrappers import TimeLimit

        from dt_cnt.envs.gym.make import make, require_playable

        if self.env is None:
            raise UserError("This run names no environment. Pass --env.")
        env = make(self.env, asked.env is not None, render)
        require_playable(env, self.spaces, self.env)
        return TimeLimit(env, limit) if (limit := self.cuts_at(asked)) else env

    def cuts_at(self, asked: EnvOverrides) -> int | None:
        """Return the step at which play gives up, if that comes before the task's own end."""
        limit = asked.max_steps or self.episode_steps or STEP_LIMIT
        return limit if limit != self.episode_steps else None

    def described(self, asked: EnvOverrides) -> dict[str, Any]:
        assert self.env
        from dt_cnt.envs.gym.make import fingerprint

        about = self.env.model_dump(mode="json", include={"options", "wrappers"})
        about["code"] = fingerprint(self.env.id)
        return {
            "env": self.env.id,
            **{f"env_{key}": value for key, value in about.items() if value},
            "emulator": {"max_steps": self.cuts_at(asked) or self.episode_steps},
        }

    def normalised(self, score: float) -> dict[str, float | None]:
        found: dict[str, float | None] = {"human_normalised": None}
        if self.references:
            random, expert = self.references
            found["normalised"] = 100 * (score - random) / (expert - random)
        return found


EnvSpec = AtariEnvSpec | GymEnvSpec
