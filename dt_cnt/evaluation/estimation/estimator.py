"""Estimates a return by rollouts in learned simulators, and checks it on held-out steps."""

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
from dt_cnt.evaluation.estimation.simulator import ENSEMBLE_SIZE, VERSION, load_or_train
from dt_cnt.evaluation.eval_config import EvalConfig
from dt_cnt.evaluation.policy import BatchedPolicy, rollout_generator
from dt_cnt.progress import Progress
from dt_cnt.runtime.seeds import generator

# Each model simulates about STEPS steps for a policy, within these bounds on its episode count.
STEPS, EPISODES = 10_000, (20, 400)
CHECKED_STEPS, MIN_EFFECTIVE_STEPS = 10_000, 10  # of the held-out steps in the correction
# These are shares of the range of returns: the largest gap between two estimates whose intervals
# do not overlap, and the smallest half-width of an interval.
MAX_DISAGREEMENT, RESOLUTION = 0.1, 0.001
MORE_DATA = "Log more episodes, or add any other columns that the outcome depends on."
FIGURES = "estimate", "low", "high", "declined", "uncovered", "simulated", "doubly_robust"
Report = dict[str, Any]


class DeclinedError(Exception):
    """This policy gets no estimate. The message gives the reason, and says what to try."""


def interval(returns: np.ndarray) -> tuple[float, float, float]:
    """Return the mean of returns (models, episodes), and the two ends of its 95% interval.

    It is a prediction interval, which treats the real task as one more model of the ensemble.
    """
    models, episodes = returns.shape
    sampling_variance = returns.var(1, ddof=1).mean() / episodes
    model_variance = max(returns.mean(1).var(ddof=1) - sampling_variance, 0) * (1 + 1 / models)
    half = stdtrit(models - 1, 0.975) * np.sqrt(model_variance + sampling_variance / models)
    return float(returns.mean()), float(returns.mean() - half), float(returns.mean() + half)


def _category_names(space: Space, steps: np.ndarray) -> np.ndarray:
    """Use names, since a policy that was trained on other logs may number them differently."""
    return np.array(space.names)[steps] if space.names else steps


class Estimator:
    """It holds what is learned once from a set of logs. `report` estimates one policy."""

    def __init__(self, store: Store, steps: int | None, data_seed: int = 0) -> None:
        self.logs = Logs(store, steps, data_seed)
        self.simulator, self.coverage = load_or_train(self.logs), Coverage(self.logs)
        self.errors = trust.errors(self.simulator)

    def _observations(self, agent: Agent, states: np.ndarray) -> Nest:
        space = self.logs.spaces.observation
        named = mapped(_category_names, space.nest, nested(space, self.logs.sensor_limits(states)))
        return agent.card.spaces.observation.checked(named, "The logs' observations")

    def _as_rows(self, actions: Any) -> np.ndarray:
        space = self.logs.spaces.action
        return flat(space, space.checked(np.array(actions), "Its actions"))

    def _rollout(
        self, agent: Agent, config: EvalConfig, target: float
    ) -> tuple[np.ndarray, Rollouts]:
        """Roll the policy out in the simulators. Return the returns (models, episodes) and steps.

        Every policy gets the same starts and noise, which makes their ranking less noisy.
        """
        logs, stream = self.logs, generator("estimate")
        count = ENSEMBLE_SIZE * int(np.clip(STEPS // logs.steps, *EPISODES))
        live = np.arange(count)
        models = live * ENSEMBLE_SIZE // count
        starts = np.random.default_rng(0).permutation(len(logs.starts))[live % len(logs.starts)]
        actor = BatchedPolicy(
            agent, config, [target] * count, list(map(rollout_generator, range(count)))
        )
        states, past = logs.starts[starts], logs.past_of(logs.start_rows[starts])
        rewards, returns, visited = np.zeros(count), np.zeros(count), []
        with Progress("Simulating", count, "episodes") as progress:
            while len(live):
                actions = self._as_rows(actor.act(self._observations(agent, states), rewards))
                noise = torch.randn(count, states.shape[1] + 2, generator=stream)[live]
                times = np.full(len(live), actor.steps - 1)
                features = logs.features_of(past, states)
                visited.append((features, states, actions, times, returns[live], live))
                outcome = self.simulator.step(past, states, actions, times, models[live], noise)
                returns[live] += outcome.mean_rewards
                alive = ~outcome.terminated & (actor.steps < logs.lengths[starts[live]])
                live, states, rewards = live[alive], outcome.states[alive], outcome.rewards[alive]
                past = {name: part[alive] for name, part in outcome.past.items()}
                if not alive.all():
                    actor.keep(alive.nonzero()[0].tolist())
                progress.advance(int((~alive).sum()))
        inputs, *columns, before, episodes = map(np.concatenate, zip(*visited, strict=True))
        states, actions, times = columns
        steps = torch.from_numpy(inputs), states, actions, times, returns[episodes] - before
        return returns.reshape(ENSEMBLE_SIZE, -1), Rollouts(*steps, episodes)

    def _replay(self, agent: Agent, config: EvalConfig, target: float, rows: np.ndarray) -> Any:
        """Replay logged rows. Return the policy's probabilities (N, n) or actions (N, A) there."""
        logs, space = self.logs, agent.card.spaces.action
        follows = np.append(False, np.diff(logs.episodes[rows]) == 0)
        # Each episode has a cursor into `rows`, and all cursors advance together.
        cursors, outputs = np.flatnonzero(~follows), np.zeros(logs.all.actions[rows].shape)
        generators = list(map(rollout_generator, cursors.tolist()))
        actor = BatchedPolicy(agent, config, [target] * len(cursors), generators)
        # This maps the policy's discrete actions to the logs', which may include others.
        choices = self._as_rows([space.choice(i) for i in range(space.n)]) if space.n else None
        rewards = np.zeros(len(cursors))
        while len(cursors):
            states, taken = logs.all.states[rows[cursors]], logs.all.actions[rows[cursors]]
            chosen = actor.act(self._observations(agent, states), rewards)
            if choices is None:
                outputs[cursors] = self._as_rows(chosen)
                actor.last = torch.tensor(taken - (space.origin or 0)).float()
            else:
                outputs[cursors] = actor.found.numpy() @ choices
                actor.last = torch.tensor((taken @ choices.T).argmax(1))
            alive = np.append(follows, False)[cursors + 1]
            cursors, rewards = cursors[alive] + 1, logs.all.rewards[rows[cursors[alive]], 0]
            if not alive.all():
                actor.keep(alive.nonzero()[0].tolist())
        return outputs

    def _unseen_rows(self, unseen: np.ndarray) -> np.ndarray:
        """Return the rows that neither the simulators nor the policy trained on."""
        logs = self.logs
        rows = np.flatnonzero(logs.held_out & unseen[logs.store_rows] & (logs.times < logs.steps))
        if not len(rows):
            raise DeclinedError(
                "No episode of these logs is known to be new to the policy, and its training "
                "episodes would overrate it. Estimate on later logs with --data, or train with "
                "data.holdout=0.1 and no --top-fraction."
            )
        return np.asarray(rows[logs.episodes[rows] <= logs.episodes[rows[:CHECKED_STEPS][-1]]])

    def _correction(
        self, agent: Agent, config: EvalConfig, target: float, rollouts: Rollouts, rows: np.ndarray
    ) -> Correction:
        ratios = self.coverage.ratios(rows, self._replay(agent, config, target, rows))
        errors = doubly_robust.residuals(self.simulator, rollouts, rows)
        length = len(rollouts.times) / (rollouts.times == 0).sum()
        found = doubly_robust.correction(errors, ratios, self.logs.times[rows], length)
        if found.effective_steps < MIN_EFFECTIVE_STEPS:
            raise DeclinedError(
                f"Only about {found.effective_steps:.0f} held-out steps did what the policy does, "
                "which is too few to check an estimate. Log more, or train with data.holdout=0.1."
            )
        return found

    def _estimate(
        self, agent: Agent, config: EvalConfig, target: float, unseen: np.ndarray, report: Report
    ) -> None:
        """Fill in the report, or raise DeclinedError at the first check that fails."""
        what, error = max(self.errors.items(), key=lambda item: item[1])
        # That error is in the simulators' sampled noise, which one-step episodes never use.
        if error > trust.MAX_ERROR and self.logs.steps > 1:
            raise DeclinedError(
                f"The simulator fails on held-out episodes: its error in their {what} is "
                f"{error:.2f}, and the limit is {trust.MAX_ERROR}. {MORE_DATA}"
            )
        if config.score != "sum":
            raise DeclinedError("Its score is an episode's best reward. Only sums are estimated.")
        rows = self._unseen_rows(unseen)
        returns, rollouts = self._rollout(agent, config, target)
        report["uncovered"], allowed = self.coverage.uncovered(rollouts)
        if not allowed:
            raise DeclinedError(
                f"The policy leaves what the logs cover, in {report['uncovered']:.0%} of its "
                "steps. Train with --policy fqi, which stays within them, or log a trial of it."
            )
        simulated, low, high = interval(returns)
        # `gap` is the doubly robust correction, and `half` is the half-width of its interval.
        gap, half, _ = self._correction(agent, config, target, rollouts, rows)
        corrected = simulated + gap
        report |= {"simulated": simulated, "doubly_robust": corrected}
        width = np.ptp([*self.logs.return_range, simulated])
        if abs(gap) > max(half + high - simulated, MAX_DISAGREEMENT * width):
            raise DeclinedError(
                f"Two estimates disagree: the simulators give {simulated:.4g}, and held-out steps "
                f"{corrected:.4g}. {MORE_DATA}"
            )
        estimate = float(np.clip(simulated, corrected - half, corrected + half))
        ends = [low, high, corrected - half, corrected + half]
        ends += [estimate - RESOLUTION * width, estimate + RESOLUTION * width]
        report |= {"estimate": estimate, "low": min(ends), "high": max(ends)}

    def report(
        self, agent: Agent, config: EvalConfig, target: float | None, unseen: np.ndarray
    ) -> Report:
        """Return a report. Its figures are None where "declined" gives a reason.

        `unseen` marks the store's steps that the policy did not train on.
        """
        report = {"update": agent.card.update, "target_return": target} | dict.fromkeys(FIGURES)
        try:
            self._estimate(agent, config, target or 0.0, unseen, report)
        except DeclinedError as reason:
            report["declined"] = str(reason)
        except UserError as error:
            report["declined"] = f"The policy does not fit the logs. {error}"
        return report | {
            "data_return": self.logs.mean_return,
            "steps": self.logs.steps,
            "logs": self.logs.store.fingerprint,
            "simulator": VERSION,
            "temperature": config.options.temperature,
            "sample_steps": config.options.sample_steps,
            "execute": config.options.execute,
        }
