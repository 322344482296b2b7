"""When a run evaluates during training without being asked, to give its report a curve of scores.

Evaluating changes no weight, so the choice is only one of time. It is made from the settings and
not from a clock, so that a run logs the same lines on any machine.
"""

import math

from dt_cnt.agent import Card
from dt_cnt.data.spaces import leaves
from dt_cnt.envs.spec import GymEnvSpec

POINTS = 5  # evaluations in a run, the final one included
MIN_UPDATES = 1000
EPISODES_PER_UPDATE = 10  # one step of this many episodes takes a small part of an update's time
FAST_SIMULATORS = "gymnasium.envs.", "dt_cnt."  # any other may be slow, or even a real device


def cheap_interval(card: Card, updates: int, log_every: int) -> int | None:
    """Return the number of updates between evaluations, or None if they would be expensive.

    They are cheap if an evaluation has no more steps than there are updates between two of them.
    """
    env, s = card.environment.env if isinstance(card.environment, GymEnvSpec) else None, card.eval
    if not (env and (env.entry_point or "").startswith(FAST_SIMULATORS) and s.episodes):
        return None
    images = any(part.kind == "image" for _, part in leaves(card.spaces.observation.nest))
    if images or updates < MIN_UPDATES or not (length := s.max_steps or env.episode_steps):
        return None
    batches = math.ceil(s.episodes * max(len(s.targets), 1) / EPISODES_PER_UPDATE)
    passes = math.ceil((s.sample_steps or 1) / (s.execute or 1))  # of the model, for each step
    # On a logged update, so that no mean of the losses covers other updates than it would have.
    interval = math.ceil(updates / POINTS / log_every) * log_every
    return interval if length * batches * passes <= interval else None
