"""Whether the logs cover a policy's states and actions, and the policy's importance ratios."""

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor

from dt_cnt.algos.behaviour import Behaviour
from dt_cnt.evaluation.estimation.doubly_robust import Rollouts
from dt_cnt.evaluation.estimation.logs import Logs
from dt_cnt.runtime.seeds import seeded

NEIGHBOURS, PROBES = 3, 4000  # k of the k nearest neighbours; the most steps that are tested
MARGIN, MIN_RADIUS = 2.0, 0.15
MAX_FAR = 0.1  # the largest share of a policy's steps that may be out of distribution
# The largest share of unsupported actions, above the held-out logs' own share. An untried discrete
# action can do anything, whereas a continuous one lies near actions that were tried.
MAX_UNSUPPORTED_DISCRETE, MAX_UNSUPPORTED_CONTINUOUS = 0.03, 0.1
BANDWIDTH = 0.6  # of the Gaussian kernel around a continuous action, in the behaviour policy's stds
MAX_RATIO = 100.0


class Neighbours:
    """Finds out-of-distribution steps: those much farther from the logs than held-out steps are.

    Columns are standardised, and the state and the action weigh equally in the distance.
    """

    def __init__(self, logs: Logs) -> None:
        def scale(rows: np.ndarray) -> np.ndarray:
            varies = np.ptp(rows, axis=0) > 0
            std = np.where(varies, rows.std(0), 1e-5 * np.abs(rows[0]).clip(min=1))
            return np.asarray(std * max(varies.sum(), 1) ** 0.5)

        self.scale = np.concatenate([scale(logs.all.states), scale(logs.all.actions)])
        pairs = np.hstack([logs.all.states, logs.all.actions])
        # Duplicates are limited to k, because a k-d tree cannot split equal points.
        distinct, counts = np.unique(pairs[~logs.held_out], axis=0, return_counts=True)
        self.tree = KDTree(distinct.repeat(counts.clip(max=NEIGHBOURS), 0) / self.scale)
        held_out = pairs[logs.held_out]
        typical = np.quantile(self._distances(held_out[:: -(-len(held_out) // PROBES)]), 0.95)
        self.radius = max(MARGIN * typical, MIN_RADIUS)

    def _distances(self, pairs: np.ndarray) -> np.ndarray:
        return np.asarray(self.tree.query(pairs / self.scale, [NEIGHBOURS], eps=0.2)[0][:, 0])

    def far(self, pairs: np.ndarray) -> np.ndarray:
        return np.asarray(self._distances(pairs) > self.radius)


class Coverage:
    """The behaviour model tests the actions, because irrelevant columns dilute any distance. A
    distance is still needed for the states, which that model does not test."""

    def __init__(self, logs: Logs) -> None:
        self.logs, self.neighbours, trained = logs, Neighbours(logs), ~logs.held_out
        self.continuous, actions = not logs.spaces.action.n, logs.all.actions
        self._low, self._range = actions.min(0), np.ptp(actions, axis=0).clip(min=1e-300)
        x, encoded = logs.features, self._encode(actions)
        with seeded(torch.device("cpu"), "behaviour"):
            self.behaviour = Behaviour(x.shape[1], actions.shape[1], self.continuous)
            self.behaviour.fit(x[trained], encoded[trained], torch.from_numpy(logs.times[trained]))
        supported = self.behaviour.supports(x[logs.held_out], encoded[logs.held_out])
        self._held_out_unsupported = 1 - supported.float().mean().item()

    def _encode(self, actions: np.ndarray) -> Tensor:
        encoded = 2 * (actions - self._low) / self._range - 1 if self.continuous else actions
        return torch.from_numpy(encoded).float()

    def uncovered(self, steps: Rollouts) -> tuple[float, bool]:
        """Return the share of steps that the logs do not cover, and whether that is acceptable."""
        chosen = np.random.default_rng(0).permutation(len(steps.times))[:PROBES]
        far = self.neighbours.far(np.hstack([steps.states[chosen], steps.actions[chosen]]))
        actions = self._encode(steps.actions[chosen])
        unsupported = ~self.behaviour.supports(steps.features[chosen], actions).numpy()
        limit = MAX_UNSUPPORTED_CONTINUOUS if self.continuous else MAX_UNSUPPORTED_DISCRETE
        allowed = far.mean() <= MAX_FAR and unsupported.mean() <= self._held_out_unsupported + limit
        return float((far | unsupported).mean()), bool(allowed)

    def ratios(self, rows: np.ndarray, policy: np.ndarray) -> np.ndarray:
        """Return the clipped importance ratios pi(a | s) / mu(a | s) (N,) of these logged rows.

        `policy` holds the policy's probabilities (N, n) there, or its continuous actions (N, A).
        """
        logs, x = self.logs, self.logs.features[rows]
        taken = self._encode(logs.all.actions[rows])
        log_mu = self.behaviour.log_prob(x, taken)
        if self.continuous:
            log_weights, _, stds = self.behaviour.mixture(x)
            width = BANDWIDTH * (log_weights.exp()[..., None] * stds).sum(1)
            log_pi = torch.distributions.Normal(self._encode(policy), width).log_prob(taken).sum(-1)
        else:
            log_pi = (self._encode(policy) * taken).sum(-1).log()
            if (propensities := logs.store.propensities) is not None:
                log_mu = torch.from_numpy(propensities[logs.store_rows[rows]]).log()
        return np.asarray((log_pi - log_mu).double().exp().clamp(max=MAX_RATIO).numpy())
