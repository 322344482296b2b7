"""A model of the policy that made the logs: how likely was this action, here?"""

import math

import torch
from torch import Tensor, nn

from dt_cnt.algos import ensembles

MEMBERS, MODES, UPDATES = 3, 3, 600
LEAST_STD = 0.02  # of a continuous action, in half its range
# An action is supported where it is as likely as at all but a few of the steps that took it: this
# share of them, and this many. So rare exploration counts, and the blurred edge of a ban does not.
FEW_SHARE, FEW_STEPS = 0.005, 5
NEARLY = 0.3  # of that probability


class Behaviour(nn.Module):
    """It reads standardised features. Continuous actions run from -1 to 1, and follow a mixture of
    Gaussians, so that the gap between two habits is not taken for something that was tried."""

    threshold: Tensor  # the least log-probability of each choice, or the least log-density

    def __init__(self, inputs: int, actions: int, continuous: bool) -> None:
        super().__init__()
        self.continuous, self.actions = continuous, actions
        sizes = (1, inputs, MODES * (1 + 2 * actions)) if continuous else (MEMBERS, inputs, actions)
        self.network = ensembles.Ensemble(*sizes)
        self.register_buffer("threshold", torch.zeros(1 if continuous else actions))

    def choices(self, x: Tensor) -> Tensor:
        """Return the log-probabilities (N, n) of discrete actions."""
        return self.network(x).log_softmax(-1).logsumexp(0) - math.log(MEMBERS)

    def modes(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the mixture's log-weights (N, MODES), means and deviations (N, MODES, A)."""
        outputs = self.network(x)[0].unflatten(-1, (MODES, -1))
        means, logs = outputs[..., 1:].chunk(2, -1)
        apart = torch.linspace(-0.5, 0.5, MODES, device=x.device)[:, None]  # at the start
        return outputs[..., 0].log_softmax(-1), means + apart, LEAST_STD + (logs - 1).sigmoid()

    def log_prob(self, x: Tensor, actions: Tensor) -> Tensor:
        """Return that (N,) of one-hot choices (N, n), or the log-density of actions (N, A)."""
        if not self.continuous:
            return (self.choices(x) * actions).sum(-1)
        weights, means, stds = self.modes(x)
        each = torch.distributions.Normal(means, stds, validate_args=False).log_prob(
            actions[:, None]
        )
        return (weights + each.sum(-1)).logsumexp(-1)

    def supports(self, x: Tensor, actions: Tensor) -> Tensor:
        """Say where the actions are supported, or nearly: a policy's own model may differ a bit."""
        least = self.threshold if self.continuous else actions @ self.threshold
        return self.log_prob(x, actions) >= least + math.log(NEARLY)

    def fit(self, x: Tensor, actions: Tensor, times: Tensor) -> None:
        def losses(rows: Tensor) -> Tensor:
            if self.continuous:
                return -self.log_prob(x[rows], actions[rows])[None]
            return -(self.network(x[rows]).log_softmax(-1) * actions[rows]).sum(-1)

        ensembles.fit(self.network, losses, ensembles.some_episodes(times, 6), UPDATES)
        self.requires_grad_(False)
        rows = ensembles.evenly(torch.arange(len(x)), 100_000)
        self._set_thresholds(x[rows], actions[rows])

    def _set_thresholds(self, x: Tensor, actions: Tensor) -> None:
        logged = self.log_prob(x, actions)
        groups = [logged] if self.continuous else [logged[taken] for taken in actions.T.bool()]
        everywhere = None if self.continuous else self.choices(x)  # (N, n)
        for action, group in enumerate(groups):
            tail = max(FEW_STEPS, round(FEW_SHARE * len(group)))
            if len(group) < tail:
                continue  # The threshold stays at log(1): only a certain action passes it.
            threshold = group.kthvalue(tail).values - 0.01
            # Every action has a lowest tail, even if the logs choose at random. The tail marks a
            # ban only if so many states lie below it that the action is clearly missing there.
            if everywhere is not None:
                expected_uses = (everywhere[:, action] < threshold).sum() * threshold.exp()
                threshold += math.log(0.5) * (expected_uses < 3 * tail)
            self.threshold[action] = threshold
