"""The two evaluation protocols."""

from dataclasses import dataclass

from dt_cnt.config import build
from dt_cnt.data.atari.emulation import Emulation
from dt_cnt.envs.atari import published
from dt_cnt.errors import UserError
from dt_cnt.rl.agent import Card


@dataclass(frozen=True)
class Rules:
    name: str
    emulator: Emulation
    default_target: float
    clip_rewards: bool  # whether the target falls by clipped rewards; the score is always raw


def rules_for(
    card: Card, name: str | None, sticky: float | None = None, max_steps: int | None = None
) -> Rules:
    """Return the rules of a protocol, by default the run's own."""
    name = name or card.eval.protocol
    if name not in ("data", "published"):
        raise UserError(f"The protocol is 'data' or 'published', not {name!r}.")
    emulator, target, clip = card.protocol.model_dump(), card.default_target, card.rewards_clipped
    if name == "published":
        emulator |= {"sticky": 0.0, "noop_max": 29}
        if card.source == "dqn-replay" and card.game in published.TARGETS:
            target, clip = published.TARGETS[card.game], False
    changes = {"sticky": sticky, "max_steps": max_steps}
    emulator |= {key: value for key, value in changes.items() if value is not None}
    return Rules(name, build(Emulation, emulator), target, clip)
