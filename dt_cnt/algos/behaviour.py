"""A model of the behaviour policy, mu(a | x): the policy that produced the logs."""

import math

import torch
from torch import Tensor, nn

from dt_cnt.algos import ensembles

ENSEMBLE_SIZE, COMPONENTS, UPDATES = 3, 3, 600
MIN_STD = 0.02  # for continuous actions, which are scaled to [-1, 1]
# An action is supported where mu is above its lowest tail among the steps that took that action.
TAIL_SHARE, MIN_TAIL_STEPS = 0.005, 5
TOLERANCE = 0.3  # `supports` scales the threshold by this, since two fits of mu differ a little.


class Behaviour(nn.Module):
    """Classifiers for discrete actions, or a Gaussian mixture for continuous ones. A single
    Gaussian would count the gap between two modes as supported. `x` is (N, features)."""

    threshold: Tensor  # the lowest supported log mu: (n,) for discrete actions, or else (1,)

    def __init__(self, inputs: int, actions: int, continuous: bool) -> None:
        super().__init__()
        count = 1 if continuous else ENSEMBLE_SIZE
        outputs = COMPONENTS * (1 + 2 * actions) if continuous else actions
        self.continuous, self.network = continuous, ensembles.Ensemble(count, inputs, outputs)
        self.register_buffer("threshold", torch.zeros(1 if continuous else actions))

    def log_probs(self, x: Tensor) -> Tensor:
        """Return log mu (N, n) of every discrete action, with mu averaged over the ensemble."""
        return self.network(x).log_softmax(-1).logsumexp(0) - math.log(ENSEMBLE_SIZE)

    def mixture(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the log-weights (N, COMPONENTS), and the means and stds (N, COMPONENTS, A)."""
        outputs = self.network(x)[0].unflatten(-1, (COMPONENTS, -1))
        means, raw_stds = outputs[..., 1:].chunk(2, -1)
        offsets = torch.linspace(-0.5, 0.5, COMPONENTS, device=x.device)[:, None]  # to start apart
        return outputs[..., 0].log_softmax(-1), means + offsets, MIN_STD + (raw_stds - 1).sigmoid()

    def log_prob(self, x: Tensor, actions: Tensor) -> Tensor:
        """Return log mu (N,) of one-hot actions (N, n) or of continuous actions (N, A)."""
        if not self.continuous:
            return (self.log_probs(x) * actions).sum(-1)
        log_weights, means, stds = self.mixture(x)
        normal = torch.distributions.Normal(means, stds, validate_args=False)
        return (log_weights + normal.log_prob(actions[:, None]).sum(-1)).logsumexp(-1)

    def supports(self, x: Tensor, actions: Tensor) -> Tensor:
        """Return whether (N,) the logs support each action, within the tolerance."""
        threshold = self.threshold if self.continuous else actions @ self.threshold
        return self.log_prob(x, actions) >= threshold + math.log(TOLERANCE)

    def fit(self, x: Tensor, actions: Tensor, times: Tensor) -> None:
        def losses(rows: Tensor) -> Tensor:
            if self.continuous:
                return -self.log_prob(x[rows], actions[rows])[None]
            return -(self.network(x[rows]).log_softmax(-1) * actions[rows]).sum(-1)

        ensembles.fit(self.network, losses, ensembles.holdout_mask(times, 6), UPDATES)
        self.requires_grad_(False)
        rows = ensembles.subsample(torch.arange(len(x)), 100_000)
        self._set_thresholds(x[rows], actions[rows])

    def _set_thresholds(self, x: Tensor, actions: Tensor) -> None:
        logged = self.log_prob(x, actions)
        groups = [logged] if self.continuous else [logged[taken] for taken in actions.T.bool()]
        everywhere = None if self.continuous else self.log_probs(x)  # (N, n)
        for action, group in enumerate(groups):
            tail = max(MIN_TAIL_STEPS, round(TAIL_SHARE * len(group)))
            if len(group) < tail:
                continue  # The threshold stays at log(1): only a certain action passes it.
            threshold = group.kthvalue(tail).values - 0.01
            # Every action has a lowest tail, even if the logs choose at random. The tail marks a
            # ban only if so many states lie below it that the action is clearly missing there.
            if everywhere is not None:
                expected_uses = (everywhere[:, action] < threshold).sum() * threshold.exp()
                threshold += math.log(0.5) * (expected_uses < 3 * tail)
            self.threshold[action] = threshold
