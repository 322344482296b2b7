"""The two evaluation protocols, and human-normalised scores."""

from dataclasses import dataclass

from dt_cnt.atari.agent import Card
from dt_cnt.config import build
from dt_cnt.data.protocol import Protocol
from dt_cnt.errors import UserError

# From Chen et al. 2021, "Decision Transformer" (arXiv 2106.01345).
PUBLISHED_TARGETS = {"Breakout": 90.0, "Qbert": 2500.0, "Pong": 20.0, "Seaquest": 1450.0}
RANDOM_AND_HUMAN = {
    "Breakout": (2, 30),
    "Qbert": (164, 13_455),
    "Pong": (-21, 15),
    "Seaquest": (68, 42_055),
}


@dataclass(frozen=True)
class Rules:
    name: str
    emulator: Protocol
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
        if card.source == "dqn-replay" and card.game in PUBLISHED_TARGETS:
            target, clip = PUBLISHED_TARGETS[card.game], False
    changes = {"sticky": sticky, "max_steps": max_steps}
    emulator |= {key: value for key, value in changes.items() if value is not None}
    return Rules(name, build(Protocol, emulator), target, clip)


def human_normalised(game: str, score: float) -> float | None:
    if game not in RANDOM_AND_HUMAN:
        return None
    random, human = RANDOM_AND_HUMAN[game]
    return 100 * (score - random) / (human - random)
