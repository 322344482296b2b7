"""The test that the simulators must pass before any estimate is given."""

import numpy as np
import torch

from dt_cnt.evaluation.estimation.simulator import MEMBERS, Simulator
from dt_cnt.runtime.seeds import generator

STRETCHES, STRETCH_STEPS, DRAWS = 1000, 20, 2
MAX_ERROR = 0.2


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
    by_all, past = np.full(len(copies), MEMBERS), logs.past_of(copies)
    for step in copies + np.arange(span)[:, None]:
        chance = torch.randn(len(step), states.shape[1] + 2, generator=stream)
        given = rows.actions[step], rows.times[step], by_all, chance
        states, *_, past = simulator.step(past, states, *given)
        # At the logged states: those actions answered the real noise, and would earn less here.
        earned += simulator.step(logs.past_of(step), rows.states[step], *given).rewards
    last = firsts + span - 1
    sums = np.convolve(rows.rewards[:, 0], np.ones(span), "valid")[:, None]
    return {
        "states": _excess(states, rows.states[last] + rows.changes[last], rows.states),
        "rewards": _excess(earned, sums[firsts], sums),
    }
