"""The test on held-out episodes that the simulators must pass before any estimate is given."""

import numpy as np
import torch

from dt_cnt.evaluation.estimation.simulator import ENSEMBLE_MEAN, Simulator
from dt_cnt.runtime.seeds import generator

SEGMENTS, SEGMENT_STEPS, SAMPLES = 1000, 20, 2
MAX_ERROR = 0.2


def _error(samples: np.ndarray, truth: np.ndarray, logged: np.ndarray) -> float:
    """Return |E|X - y| - E|X - X'|| / E|y - y'|, averaged over the columns.

    X and X' are `samples` (SAMPLES * N, D), and y is the `truth` (N, D). The numerator is zero if
    they have the same distribution. In the denominator, y and y' are random rows of `logged`.
    """
    known, varies = ~np.isnan(truth).any(1), np.ptp(logged, axis=0) > 0
    if not (known.any() and varies.any()):
        return 0.0
    samples, truth = samples.reshape(SAMPLES, *truth.shape)[:, known], truth[known]
    to_truth, to_other = (np.abs(samples - x).mean((0, 1)) for x in (truth, np.roll(samples, 1, 0)))
    scale = np.abs(logged - np.random.default_rng(0).permutation(logged)).mean(0)
    return float((np.abs(to_truth - to_other)[varies] / scale[varies].clip(min=1e-300)).mean())


def errors(simulator: Simulator) -> dict[str, float]:
    """Replay held-out segments' actions. Return the errors in the last state and the reward sum."""
    logs, rows = simulator.logs, simulator.logs.all
    lengths = np.unique(logs.episodes[logs.held_out], return_counts=True)[1]
    span = int(np.clip(np.median(lengths) // 2, 1, SEGMENT_STEPS))
    firsts = logs.held_out[: len(logs.held_out) + 1 - span].nonzero()[0]
    firsts = firsts[logs.episodes[firsts] == logs.episodes[firsts + span - 1]]
    firsts = firsts[:: -(-len(firsts) // SEGMENTS)]
    copies, stream = np.tile(firsts, SAMPLES), generator("replay")
    states, returns = rows.states[copies], np.zeros(len(copies))
    models, past = np.full(len(copies), ENSEMBLE_MEAN), logs.past_of(copies)
    for step in copies + np.arange(span)[:, None]:
        noise = torch.randn(len(step), states.shape[1] + 2, generator=stream)
        given = rows.actions[step], rows.times[step], models, noise
        states, *_, past = simulator.step(past, states, *given)
        # Rewards are sampled at the logged states, because the actions were chosen for those.
        returns += simulator.step(logs.past_of(step), rows.states[step], *given).rewards
    last = firsts + span - 1
    sums = np.convolve(rows.rewards[:, 0], np.ones(span), "valid")[:, None]
    return {
        "states": _error(states, rows.states[last] + rows.changes[last], rows.states),
        "rewards": _error(returns, sums[firsts], sums),
    }
