"""The two tests that an estimate must pass: the simulator's, and the policy's."""

import numpy as np
import torch
from scipy.spatial import KDTree

from dt_cnt.engine.seeds import generator
from dt_cnt.rl.estimation.logs import Logs
from dt_cnt.rl.estimation.simulator import MEMBERS, Simulator

STRETCHES, STRETCH_STEPS, DRAWS = 1000, 20, 2
MAX_ERROR = 0.2
NEIGHBOURS, PROBES = 3, 4000
MARGIN, LEAST_RADIUS = 2.0, 0.15
MAX_UNCOVERED = 0.1  # share of an episode's steps


def _excess(drawn: np.ndarray, truth: np.ndarray, whole: np.ndarray) -> float:
    """Compare draws (DRAWS * N, D) with the truth (N, D), in the mean deviations of `whole`."""
    known, varies = ~np.isnan(truth).any(1), np.ptp(whole, axis=0) > 0
    if not (known.any() and varies.any()):
        return 0.0
    drawn, truth = drawn.reshape(DRAWS, *truth.shape)[:, known], truth[known]
    from_truth, apart = (np.abs(drawn - x).mean((0, 1)) for x in (truth, np.roll(drawn, 1, 0)))
    usual = np.abs(whole - np.random.default_rng(0).permutation(whole)).mean(0)
    return float((np.abs(from_truth - apart)[varies] / usual[varies].clip(min=1e-300)).mean())


def errors(simulator: Simulator) -> dict[str, float]:
    """Replay stretches of held-out episodes with their own actions, several times each.

    If the simulator is right, the truth lies as far from a draw as another draw does, however noisy
    the task. Return the difference, over the distance between two random stretches.
    """
    logs, rows = simulator.logs, simulator.logs.all
    lengths = np.unique(logs.episodes[logs.held], return_counts=True)[1]
    span = int(np.clip(np.median(lengths) // 2, 1, STRETCH_STEPS))
    firsts = logs.held[: len(logs.held) + 1 - span].nonzero()[0]
    firsts = firsts[logs.episodes[firsts] == logs.episodes[firsts + span - 1]]
    firsts = firsts[:: -(-len(firsts) // STRETCHES)]
    copies, stream = np.tile(firsts, DRAWS), generator("replay")
    states, earned = rows.states[copies], np.zeros(len(copies))
    by_all = np.full(len(copies), MEMBERS)
    for step in copies + np.arange(span)[:, None]:
        chance = torch.randn(len(step), states.shape[1] + 2, generator=stream)
        given = rows.actions[step], rows.times[step], by_all, chance
        states = simulator.step(states, *given).states
        # At the logged states: those actions answered the real noise, and would earn less here.
        earned += simulator.step(rows.states[step], *given).rewards
    last = firsts + span - 1
    sums = np.convolve(rows.rewards[:, 0], np.ones(span), "valid")[:, None]
    return {
        "states": _excess(states, rows.states[last] + rows.changes[last], rows.states),
        "rewards": _excess(earned, sums[firsts], sums),
    }


class Coverage:
    """A step is covered if logged steps are about as near to it as they are to held-out ones.

    The state and the action count alike, each value in units of its spread.
    """

    def __init__(self, logs: Logs) -> None:
        def scale(rows: np.ndarray) -> np.ndarray:
            varies = np.ptp(rows, axis=0) > 0
            spread = np.where(varies, rows.std(0), 1e-5 * np.abs(rows[0]).clip(min=1))
            return np.asarray(spread * max(varies.sum(), 1) ** 0.5)

        self.scale = np.concatenate([scale(logs.all.states), scale(logs.all.actions)])
        pairs = np.hstack([logs.all.states, logs.all.actions])
        # Each distinct step a few times at most: a tree cannot split many equal ones.
        distinct, counts = np.unique(pairs[~logs.held], axis=0, return_counts=True)
        self.tree = KDTree(distinct.repeat(counts.clip(max=NEIGHBOURS), 0) / self.scale)
        held = pairs[logs.held]
        usual = np.quantile(self._distances(held[:: -(-len(held) // PROBES)]), 0.95)
        self.radius = max(MARGIN * usual, LEAST_RADIUS)

    def _distances(self, pairs: np.ndarray) -> np.ndarray:
        return np.asarray(self.tree.query(pairs / self.scale, [NEIGHBOURS], eps=0.2)[0][:, 0])

    def uncovered(self, pairs: np.ndarray) -> float:
        """Return the share of those states and actions (N, D + A) that the logs do not cover."""
        chosen = np.random.default_rng(0).permutation(len(pairs))[:PROBES]
        return float((self._distances(pairs[chosen]) > self.radius).mean())
