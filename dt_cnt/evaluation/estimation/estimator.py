"""Playing an agent in the simulators of one set of logs, and checking that on held-out steps."""

from typing import Any

import numpy as np
import torch
from scipy.special import stdtrit

from dt_cnt.agent import Agent
from dt_cnt.data.spaces import Nest, Space, mapped
from dt_cnt.data.store import Store
from dt_cnt.errors import UserError
from dt_cnt.evaluation.estimation import doubly_robust, trust
from dt_cnt.evaluation.estimation.coverage import Coverage
from dt_cnt.evaluation.estimation.doubly_robust import Correction, Rollouts
from dt_cnt.evaluation.estimation.logs import Logs, flat, nested
from dt_cnt.evaluation.estimation.simulator import MEMBERS, VERSION, learned
from dt_cnt.evaluation.eval_config import EvalConfig
from dt_cnt.evaluation.policy import Histories, play_generator
from dt_cnt.progress import Progress
from dt_cnt.runtime.seeds import generator

# What each member plays for a policy: about that many steps, within those numbers of episodes.
STEPS, EPISODES = 10_000, (20, 400)
CHECKED_STEPS, FEWEST_CHECKED = 10_000, 10  # held-out steps; effective ones
MAX_DISAGREEMENT = 0.1  # between two estimates whose intervals do not meet, in the returns' range
RESOLUTION = 0.001  # the least half-width of an interval, as a share of the range of returns
FIGURES = "estimate", "low", "high", "declined", "uncovered", "simulated", "doubly_robust"


class DeclinedError(Exception):
    """The message gives the reason, and what to try."""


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
    def __init__(self, store: Store, steps: int | None, data_seed: int = 0) -> None:
        self.logs = Logs(store, steps, data_seed)
        self.simulator, self.coverage = learned(self.logs), Coverage(self.logs)
        self.errors = trust.errors(self.simulator)

    def _shown(self, agent: Agent, states: np.ndarray) -> Nest:
        seen = self.logs.spaces.observation
        shown = mapped(_in_words, seen.nest, nested(seen, self.logs.as_sensed(states)))
        return agent.card.spaces.observation.checked(shown, "The logs' observations")

    def _as_rows(self, actions: Any) -> np.ndarray:
        space = self.logs.spaces.action
        return flat(space, space.checked(np.array(actions), "Its actions"))

    def _play(self, agent: Agent, rules: EvalConfig, target: float) -> tuple[np.ndarray, Rollouts]:
        """Return each member's returns, and all steps.

        Every policy gets the same starts and the same noise, which makes their order surer.
        """
        logs, stream = self.logs, generator("estimate")
        count = MEMBERS * int(np.clip(STEPS // logs.steps, *EPISODES))
        live = np.arange(count)
        members = live * MEMBERS // count
        starts = np.random.default_rng(0).permutation(len(logs.starts))[live % len(logs.starts)]
        games = Histories(agent, rules, [target] * count, list(map(play_generator, live.tolist())))
        states, past = logs.starts[starts], logs.past_of(logs.start_rows[starts])
        rewards, earned, visited = np.zeros(count), np.zeros(count), []
        with Progress("Simulating", count, "episodes") as progress:
            while len(live):
                actions = self._as_rows(games.act(self._shown(agent, states), rewards))
                chance = torch.randn(count, states.shape[1] + 2, generator=stream)[live]
                times = np.full(len(live), games.steps - 1)
                visited.append(
                    (logs.read(past, states), states, actions, times, earned[live], live)
                )
                outcome = self.simulator.step(past, states, actions, times, members[live], chance)
                earned[live] += outcome.mean_rewards
                going = ~outcome.ended & (games.steps < logs.lengths[starts[live]])
                live, states, rewards = live[going], outcome.states[going], outcome.rewards[going]
                past = {name: part[going] for name, part in outcome.past.items()}
                if not going.all():
                    games.keep(going.nonzero()[0].tolist())
                progress.advance(int((~going).sum()))
        features, states, actions, times, before, episodes = map(
            np.concatenate, zip(*visited, strict=True)
        )
        steps = torch.from_numpy(features), states, actions, times, earned[episodes] - before
        return earned.reshape(MEMBERS, -1), Rollouts(*steps, episodes)

    def _along_the_logs(
        self, agent: Agent, rules: EvalConfig, target: float, rows: np.ndarray
    ) -> Any:
        """Show the policy those runs of logged steps. Return its probabilities or its actions."""
        logs, space = self.logs, agent.card.spaces.action
        follows = np.append(False, np.diff(logs.episodes[rows]) == 0)
        places, found = np.flatnonzero(~follows), np.zeros(logs.all.actions[rows].shape)
        games = Histories(
            agent, rules, [target] * len(places), list(map(play_generator, places.tolist()))
        )
        # Each of the policy's choices, as a row of the logs. It may lack some of theirs.
        choices = self._as_rows([space.choice(i) for i in range(space.n)]) if space.n else None
        rewards = np.zeros(len(places))
        while len(places):
            states, taken = logs.all.states[rows[places]], logs.all.actions[rows[places]]
            chosen = games.act(self._shown(agent, states), rewards)
            if choices is None:
                found[places] = self._as_rows(chosen)
                games.last = torch.tensor(taken - (space.origin or 0)).float()
            else:
                found[places] = games.found.numpy() @ choices
                games.last = torch.tensor((taken @ choices.T).argmax(1))
            going = np.append(follows, False)[places + 1]
            places, rewards = places[going] + 1, logs.all.rewards[rows[places[going]], 0]
            if not going.all():
                games.keep(going.nonzero()[0].tolist())
        return found

    def _unseen_rows(self, unseen: np.ndarray) -> np.ndarray:
        """Return the held-out rows among those of the store that `unseen` marks."""
        logs = self.logs
        rows = np.flatnonzero(logs.held & unseen[logs.store_rows] & (logs.times < logs.steps))
        if not len(rows):
            raise DeclinedError(
                "No episode of these logs is known to be new to the policy, and on the others it "
                "would be judged by noise that it has fitted. Estimate on later logs, with --data, "
                "or train with data.holdout=0.1 and no --top-fraction."
            )
        return np.asarray(rows[logs.episodes[rows] <= logs.episodes[rows[:CHECKED_STEPS][-1]]])

    def _correction(
        self, agent: Agent, rules: EvalConfig, target: float, rollouts: Rollouts, rows: np.ndarray
    ) -> Correction:
        ratios = self.coverage.ratios(rows, self._along_the_logs(agent, rules, target, rows))
        errors = doubly_robust.residuals(self.simulator, rollouts, rows)
        length = len(rollouts.times) / (rollouts.times == 0).sum()
        found = doubly_robust.correction(errors, ratios, self.logs.times[rows], length)
        if found.effective_steps < FEWEST_CHECKED:
            raise DeclinedError(
                f"Only about {found.effective_steps:.0f} held-out steps did what the policy does, "
                "which is too few to check an estimate. Log more, or train with data.holdout=0.1."
            )
        return found

    def _judge(
        self,
        agent: Agent,
        rules: EvalConfig,
        target: float,
        unseen: np.ndarray,
        report: dict[str, Any],
    ) -> None:
        """Add each figure to the report as it is found."""
        what, error = max(self.errors.items(), key=lambda item: item[1])
        # That test is of the simulators' random draws, which a one-step episode never uses.
        if error > trust.MAX_ERROR and self.logs.steps > 1:
            raise DeclinedError(
                f"The simulator fails on held-out episodes: its error in their {what} is "
                f"{error:.2f}, and the limit {trust.MAX_ERROR}. Log more episodes, or add the "
                "columns that the outcome also depends on."
            )
        if rules.score != "sum":
            raise DeclinedError("Its score is an episode's best reward. Only sums are estimated.")
        rows = self._unseen_rows(unseen)
        earned, rollouts = self._play(agent, rules, target)
        report["uncovered"], allowed = self.coverage.uncovered(rollouts)
        if not allowed:
            raise DeclinedError(
                f"The policy leaves what the logs cover, in {report['uncovered']:.0%} of its "
                "steps. Train with --policy fqi, which keeps to them, or log a trial of this one."
            )
        simulated, low, high = interval(earned)
        gap, half, _ = self._correction(agent, rules, target, rollouts, rows)
        second = simulated + gap
        report |= {"simulated": simulated, "doubly_robust": second}
        reach = np.ptp([*self.logs.return_range, simulated])
        if abs(gap) > max(half + high - simulated, MAX_DISAGREEMENT * reach):
            raise DeclinedError(
                f"Two estimates disagree: the simulators give {simulated:.4g}, and held-out steps "
                f"{second:.4g}. Log more episodes, or add the columns that the outcome also "
                "depends on."
            )
        estimate = float(np.clip(simulated, second - half, second + half))
        ends = low, high, second - half, second + half
        ends += estimate - RESOLUTION * reach, estimate + RESOLUTION * reach
        report |= {"estimate": estimate, "low": min(ends), "high": max(ends)}

    def of(
        self, agent: Agent, rules: EvalConfig, target: float | None, unseen: np.ndarray
    ) -> dict[str, Any]:
        """Return a report. Its figures are None where "declined" gives a reason.

        `unseen` marks the store's steps that the policy has not learned from.
        """
        options = rules.options
        report = {"update": agent.card.update, "target_return": target} | dict.fromkeys(FIGURES)
        try:
            self._judge(agent, rules, target or 0.0, unseen, report)
        except DeclinedError as reason:
            report["declined"] = str(reason)
        except UserError as error:
            report["declined"] = f"The policy does not fit the logs. {error}"
        return report | {
            "data_return": self.logs.mean_return,
            "steps": self.logs.steps,
            "logs": self.logs.store.fingerprint,
            "simulator": VERSION,
            "temperature": options.temperature,
            "sample_steps": options.sample_steps,
            "execute": options.execute,
        }
