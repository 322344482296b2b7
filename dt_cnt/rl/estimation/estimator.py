"""Playing an agent in the simulators of one set of logs."""

from typing import Any

import numpy as np
import torch
from scipy.special import stdtrit

from dt_cnt.data.spaces import Space, mapped
from dt_cnt.data.store import Store
from dt_cnt.engine.seeds import generator
from dt_cnt.errors import UserError
from dt_cnt.progress import Progress
from dt_cnt.rl.agent import Agent
from dt_cnt.rl.estimation import trust
from dt_cnt.rl.estimation.logs import Logs, flat, nested
from dt_cnt.rl.estimation.simulator import MEMBERS, VERSION, learned
from dt_cnt.rl.policy import Histories, play_generator
from dt_cnt.rl.rules import Rules

# What each member plays for a policy: about that many steps, within those numbers of episodes.
STEPS, EPISODES = 10_000, (20, 100)


def interval(returns: np.ndarray) -> tuple[float, float, float]:
    """Return the mean of returns (members, episodes), and its 95% interval.

    That holds the chance in the episodes, and takes the real task for one more member.
    """
    members, episodes = returns.shape
    chance = returns.var(1, ddof=1).mean() / episodes
    doubt = max(returns.mean(1).var(ddof=1) - chance, 0) * (1 + 1 / members)
    half = stdtrit(members - 1, 0.975) * np.sqrt(doubt + chance / members)
    return float(returns.mean()), float(returns.mean() - half), float(returns.mean() + half)


def _in_words(space: Space, steps: np.ndarray) -> np.ndarray:
    """A policy of other logs may number the same categories in another way."""
    return np.array(space.names)[steps] if space.names else steps


class Estimator:
    def __init__(self, store: Store, steps: int | None) -> None:
        self.logs = Logs(store, steps)
        self.simulator, self.coverage = learned(self.logs), trust.Coverage(self.logs)
        self.errors = trust.errors(self.simulator)

    def _play(self, agent: Agent, rules: Rules, target: float) -> tuple[np.ndarray, np.ndarray]:
        """Return each member's returns, and the states and actions of all steps.

        Every policy gets the same starts and the same noise, which makes their order surer.
        """
        logs, seen, stream = self.logs, self.logs.spaces.observation, generator("estimate")
        count = MEMBERS * int(np.clip(STEPS // logs.steps, *EPISODES))
        live = np.arange(count)
        members = live * MEMBERS // count
        starts = np.random.default_rng(0).permutation(len(logs.starts))[live % len(logs.starts)]
        games = Histories(
            agent, rules, [target] * len(live), list(map(play_generator, live.tolist()))
        )
        states, rewards, earned = logs.starts[starts], np.zeros(len(live)), np.zeros(len(live))
        visited = []
        with Progress("Simulating", len(live), "episodes") as progress:
            while len(live):
                shown = mapped(_in_words, seen.nest, nested(seen, logs.as_sensed(states)))
                shown = agent.card.spaces.observation.checked(shown, "The logs' observations")
                chosen = np.array(games.act(shown, rewards))
                actions = flat(
                    logs.spaces.action, logs.spaces.action.checked(chosen, "Its actions")
                )
                visited.append(np.hstack([states, actions]))
                chance = torch.randn(count, states.shape[1] + 2, generator=stream)[live]
                times = np.full(len(live), games.steps - 1)
                outcome = self.simulator.step(states, actions, times, members[live], chance)
                earned[live] += outcome.mean_rewards
                going = ~outcome.ended & (games.steps < logs.lengths[starts[live]])
                live, states, rewards = live[going], outcome.states[going], outcome.rewards[going]
                if not going.all():
                    games.keep(going.nonzero()[0].tolist())
                progress.advance(int((~going).sum()))
        return earned.reshape(MEMBERS, -1), np.concatenate(visited)

    def _judged(self, agent: Agent, rules: Rules, target: float) -> dict[str, Any]:
        what, error = max(self.errors.items(), key=lambda item: item[1])
        if error > trust.MAX_ERROR:
            return {
                "declined": f"The simulator fails on held-out episodes: its error in their {what} "
                f"is {error:.2f}, and the limit {trust.MAX_ERROR}. The logs may be too few, or "
                "lack something that matters."
            }
        if rules.score != "sum":
            return {"declined": "Its score is an episode's best reward, and not their sum."}
        try:
            earned, visited = self._play(agent, rules, target)
        except UserError as error:
            return {"declined": f"The policy does not fit the logs. {error}"}
        if (share := self.coverage.uncovered(visited)) > trust.MAX_UNCOVERED:
            reason = f"The policy leaves what the logs cover, in {share:.0%} of its steps."
            return {"declined": reason, "uncovered": share}
        figures = interval(earned)
        return dict(zip(("estimate", "low", "high"), figures, strict=True)) | {"uncovered": share}

    def of(self, agent: Agent, rules: Rules, target: float | None) -> dict[str, Any]:
        """Return a report. Its figures are None where "declined" gives a reason."""
        options = rules.options
        return {
            "update": agent.card.update,
            "target_return": target,
            **dict.fromkeys(("estimate", "low", "high", "declined", "uncovered")),
            **self._judged(agent, rules, target or 0.0),
            "data_return": self.logs.mean_return,
            "steps": self.logs.steps,
            "logs": self.logs.store.fingerprint,
            "simulator": VERSION,
            "temperature": options.temperature,
            "sample_steps": options.sample_steps,
            "execute": options.execute,
        }
