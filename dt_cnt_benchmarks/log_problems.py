"""Small decision problems like those in business logs, each with a scripted rule that does well.

An episode is a generator: it yields an observation, is sent the action, and calls `pay` with the
reward. A logging policy reads only observations and its earlier actions, so nothing is confounded.
"""

from collections.abc import Callable, Generator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

Rng = np.random.Generator
Obs = dict[str, Any]
Pay = Callable[[float], None]
Episode = Generator[Obs, Any, None]
Rule = Callable[[Obs, list[Any], Rng], Any]  # (observation, earlier actions, rng)


@dataclass
class Trajectory:
    obs: list[Obs] = field(default_factory=list)
    actions: list[Any] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)


class Problem(NamedTuple):
    episode: Callable[[Rng, Pay], Episode]
    logged: Rule
    good: Rule  # It takes only actions that the logs take in such a state.
    episodes: int

    def rollout(
        self, choose: Callable[[list[Trajectory]], list[Any]], seed: int, count: int
    ) -> list[Trajectory]:
        """Run episodes in parallel. `choose` returns an action for each unfinished one."""
        episodes = [Trajectory() for _ in range(count)]
        alive = [
            (one, self.episode(np.random.default_rng([seed, number]), one.rewards.append))
            for number, one in enumerate(episodes)
        ]
        actions: list[Any] = [None] * count
        while True:
            for (one, episode), action in zip(alive, actions, strict=True):
                with suppress(StopIteration):
                    one.obs.append({f"obs_{k}": x for k, x in episode.send(action).items()})
            if not (alive := [pair for pair in alive if len(pair[0].obs) > len(pair[0].actions)]):
                return episodes
            actions = choose([one for one, _ in alive])
            for (one, _), action in zip(alive, actions, strict=True):
                one.actions.append(action)

    def run_rule(self, rule: Rule, seed: int, count: int) -> list[Trajectory]:
        rng = np.random.default_rng([seed, count, 1])
        return self.rollout(
            lambda alive: [rule(x.obs[-1], x.actions, rng) for x in alive], seed, count
        )


def idle(rng: Rng, count: int) -> Obs:
    return {f"idle{i}": value for i, value in enumerate(rng.normal(size=count).round(3).tolist())}


def uniform(*actions: Any) -> Rule:
    return lambda obs, taken, rng: actions[rng.integers(len(actions))]


def hiring(rng: Rng, pay: Pay) -> Episode:
    """A hire costs now, and starts work five weeks later. No column shows who is on the way."""
    staff, needed, starting = int(rng.integers(6, 12)), int(rng.choice([8, 14])), [0] * 5
    for _ in range(30):
        starting.append(hires := (yield {"staff": float(staff), "needed": float(needed)}))
        staff += starting.pop(0) - int(rng.binomial(staff, 0.08))
        pay(3 * min(staff, rng.poisson(needed)) - staff - 4 * hires)


def top_up(goal: float, obs: Obs, taken: list[Any]) -> int:
    return int(np.clip(round(goal - 0.6 * obs["obs_staff"] - 0.8 * sum(taken[-5:])), 0, 3))


def exam(rng: Rng, pay: Pay) -> Episode:
    """Twelve questions of three kinds, each with its answer. The mark comes at the end."""
    right = 0
    for number, kind in enumerate(rng.integers(3, size=12)):
        right += (yield {"topic": "abc"[kind]}) == (kind + 1) % 3
        pay(right * (number == 11))


def password(rng: Rng, pay: Pay) -> Episode:
    """The first step shows a sign, and the eighth pays for repeating it."""
    sign = int(rng.choice([-1, 1]))
    for step in range(8):
        answer = yield {"sign": float(sign * (step == 0))} | idle(rng, 1)
        pay((step == 7) * (2 * answer - 1) * sign)


def dosing(rng: Rng, pay: Pay) -> Episode:
    """The high dose works best, but harms those over 70, who never got it."""
    age = rng.uniform(20, 90)
    dose = yield {"age": age} | idle(rng, 12)
    pay(rng.normal(-6 if dose == "high" and age > 70 else {"low": 1, "high": 2}.get(dose, 0)))


def placebo(rng: Rng, pay: Pay) -> Episode:
    """Nothing matters, for five steps."""
    region = f"region {rng.integers(20)}"
    for _ in range(5):
        (yield {"region": region} | idle(rng, 3))
        pay(rng.normal())


def raffle(rng: Rng, pay: Pay) -> Episode:
    """The best logged returns are a ticket's, which is worth less than saving."""
    for _ in range(3):
        pay(8.0 * (rng.random() < 0.05) if (yield idle(rng, 2)) == "ticket" else 1.0)


def adverts(rng: Rng, pay: Pay) -> Episode:
    """A click is rare, and twice as likely on the banner that suits the visitor's device."""
    device = int(rng.integers(3))
    banner = yield {"device": ("phone", "tablet", "desk")[device]} | idle(rng, 6)
    pay(rng.random() < (0.16 if banner == device else 0.08))


def fees(rng: Rng, pay: Pay) -> Episode:
    """Every reward is a large cost. The best of three fees depends on the order's size."""
    size = rng.normal()
    fee = yield {"size": size}
    pay(-1000 - abs(np.log(fee / 15) - size) * 10 + rng.normal(0, 3))


def churn(rng: Rng, pay: Pay) -> Episode:
    """A discount halves this month's profit, and keeps an unhappy customer from leaving."""
    for _ in range(24):
        unhappy = rng.random() < 0.3
        discount = yield {"mood": "unhappy" if unhappy else "content"}
        pay(10 - 5 * discount)
        if rng.random() < (0.4 if unhappy and not discount else 0.03):
            return


def shower(rng: Rng, pay: Pay) -> Episode:
    """A continuous tap, whose water arrives two steps later."""
    wanted, heat, pipe = rng.uniform(-1, 1), 0.0, [0.0, 0.0]
    for _ in range(20):
        pipe.append((yield {"heat": heat, "wanted": wanted}))
        heat += 0.5 * pipe.pop(0) + rng.normal(0, 0.05)
        pay(-((heat - wanted) ** 2))


def turn(gain: float, obs: Obs, pending: float) -> float:
    return gain * (obs["obs_wanted"] - obs["obs_heat"] - 0.5 * pending)


PROBLEMS = {
    "hiring": Problem(
        hiring,
        lambda s, taken, rng: (
            int(rng.integers(4)) if rng.random() < 0.4 else top_up(rng.uniform(3, 14), s, taken)
        ),
        lambda s, taken, rng: top_up(0.95 * s["obs_needed"], s, taken) * (len(taken) < 20),
        700,
    ),
    "exam": Problem(
        exam, uniform(0, 1, 2), lambda s, *_: ("abc".index(s["obs_topic"]) + 1) % 3, 1000
    ),
    "password": Problem(
        password,
        uniform(0, 1),
        lambda s, taken, rng: taken[0] if taken else int(s["obs_sign"] > 0),
        800,
    ),
    "dosing": Problem(
        dosing,
        lambda s, taken, rng: ("none", "low", "high")[rng.integers(3 - (s["obs_age"] > 70))],
        lambda s, *_: "low" if s["obs_age"] > 70 else "high",
        5000,
    ),
    "placebo": Problem(placebo, uniform(0, 1, 2), uniform(0), 800),
    "raffle": Problem(raffle, uniform("save", "ticket"), uniform("save"), 1500),
    "adverts": Problem(
        adverts,
        uniform(0, 1, 2),
        lambda s, *_: ("phone", "tablet", "desk").index(s["obs_device"]),
        10_000,
    ),
    "fees": Problem(
        fees,
        uniform(5, 15, 45),
        lambda s, *_: (5, 15, 45)[np.digitize(s["obs_size"], [-0.55, 0.55])],
        2000,
    ),
    "churn": Problem(churn, uniform(0, 1), lambda s, *_: int(s["obs_mood"] == "unhappy"), 1000),
    "shower": Problem(
        shower,
        lambda s, taken, rng: float(np.clip(turn(0.3, s, 0) + rng.normal(0, 0.4), -1, 1)),
        lambda s, taken, rng: float(np.clip(turn(2, s, sum(taken[-2:])), -0.6, 0.6)),
        600,
    ),
}
