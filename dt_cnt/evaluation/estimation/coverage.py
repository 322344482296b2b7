"""Whether the logs cover a policy's steps, and how likely the logged policy was to take them."""

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor

from dt_cnt.algos.behaviour import Behaviour
from dt_cnt.evaluation.estimation.doubly_robust import Rollouts
from dt_cnt.evaluation.estimation.logs import Logs
from dt_cnt.runtime.seeds import seeded

NEIGHBOURS, PROBES = 3, 4000
MARGIN, LEAST_RADIUS = 2.0, 0.15
MAX_FAR = 0.1  # share of a policy's steps whose state and action have no logged neighbours
# The share of its actions that may lack support, beyond that of the logs' own. An untried choice
# may do anything, but a continuous action lies near ones that were tried.
MAX_UNSUPPORTED_CHOICES, MAX_UNSUPPORTED_ACTIONS = 0.03, 0.1
KERNEL = 0.6  # a continuous action counts as the policy's within so many logged standard deviations
MAX_RATIO = 100.0


class Neighbours:
    """A step is far unless logged steps are about as near to it as they are to held-out ones.

    The state and the action count alike, each value in units of its standard deviation.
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

    def far(self, pairs: np.ndarray) -> np.ndarray:
        return np.asarray(self._distances(pairs) > self.radius)


class Coverage:
    """A model of the logged policy judges the actions, since idle columns wash a distance out. The
    distance still judges the states, of which that model knows nothing."""

    def __init__(self, logs: Logs) -> None:
        self.logs, self.neighbours, trained = logs, Neighbours(logs), ~logs.held
        self.continuous, actions = not logs.spaces.action.n, logs.all.actions
        self._low, self._range = actions.min(0), np.ptp(actions, axis=0).clip(min=1e-300)
        x, coded = logs.features, self._coded(actions)
        with seeded(torch.device("cpu"), "behaviour"):
            self.behaviour = Behaviour(x.shape[1], actions.shape[1], self.continuous)
            self.behaviour.fit(x[trained], coded[trained], torch.from_numpy(logs.times[trained]))
        self._usual = (
            1 - self.behaviour.supports(x[logs.held], coded[logs.held]).float().mean().item()
        )

    def _coded(self, actions: np.ndarray) -> Tensor:
        coded = 2 * (actions - self._low) / self._range - 1 if self.continuous else actions
        return torch.from_numpy(coded).float()

    def uncovered(self, steps: Rollouts) -> tuple[float, bool]:
        """Return the share of those steps that the logs do not cover, and whether it is allowed."""
        chosen = np.random.default_rng(0).permutation(len(steps.times))[:PROBES]
        far = self.neighbours.far(np.hstack([steps.states[chosen], steps.actions[chosen]]))
        supported = self.behaviour.supports(
            steps.features[chosen], self._coded(steps.actions[chosen])
        )
        unsupported = ~supported.numpy()
        most = MAX_UNSUPPORTED_ACTIONS if self.continuous else MAX_UNSUPPORTED_CHOICES
        allowed = far.mean() <= MAX_FAR and unsupported.mean() <= self._usual + most
        return float((far | unsupported).mean()), bool(allowed)

    def ratios(self, rows: np.ndarray, chosen: np.ndarray) -> np.ndarray:
        """Return how much likelier the policy is than the logged one to take those rows' actions.

        `chosen` has its probabilities there, or its continuous actions.
        """
        logs, x = self.logs, self.logs.features[rows]
        taken = self._coded(logs.all.actions[rows])
        logged = self.behaviour.log_prob(x, taken)
        if self.continuous:
            weights, _, stds = self.behaviour.modes(x)
            width = KERNEL * (weights.exp()[..., None] * stds).sum(1)
            own = torch.distributions.Normal(self._coded(chosen), width).log_prob(taken).sum(-1)
        else:
            own = (self._coded(chosen) * taken).sum(-1).log()
            if (propensities := logs.store.propensities) is not None:
                logged = torch.from_numpy(propensities[logs.store_rows[rows]]).log()
        return np.asarray((own - logged).double().exp().clamp(max=MAX_RATIO).numpy())
