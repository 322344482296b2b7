"""Learned simulators: several networks for what a step does on average, and CNT for its noise."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from filelock import FileLock
from torch import Tensor, nn
from torch.nn import functional as F

from dt_cnt.algos.ensembles import CHECKED_ROWS, evenly
from dt_cnt.algos.history import Past
from dt_cnt.cnt.embedding import embedding_for
from dt_cnt.cnt.noise import Hint, training_hint
from dt_cnt.cnt.norms import ConditionalLayerNorm
from dt_cnt.cnt.recipe import Recipe
from dt_cnt.cnt.sampling import denoise
from dt_cnt.engine.loop import Loop
from dt_cnt.engine.muon import Muon
from dt_cnt.engine.trainer import Trainer
from dt_cnt.evaluation.estimation.logs import PERIODS, Logs, Units
from dt_cnt.files import CACHE
from dt_cnt.models.critics import Linears, frozen_copy
from dt_cnt.progress import say
from dt_cnt.runs import Run
from dt_cnt.runtime.seeds import seeded
from dt_cnt.settings.common import TrainSettings

VERSION = 4  # of how they are made: another's cache is not used, nor its estimates pooled
MEMBERS, WIDTH, LAYERS, BATCH, RATE, DECAY = 5, 80, 5, 448, 8e-3, 0.05
FEWEST_UPDATES, MOST_UPDATES, STEPS_PER_UPDATE = 300, 5000, 5
FEWEST_NOISE_UPDATES = 500
NOISE_FROM = 0.6  # share of the updates after which what the members miss has settled
RECIPE = Recipe(method="cnt", coding="binary", scale=0.2, width=16, features=8, level_power=1.5)
SAMPLE_STEPS = 8
SPARSITY = 0.15  # the weight of the group lasso, times the square root of the number of steps
CHECKS = 10  # on held-out steps. Each member is kept as it was at its best.
CLOCK_PRIOR = 12.5  # that is a normal one, with a spread of 2 in the logit
LEAST_SPREAD = 0.03  # of a prediction, in its outcome's: finer errors all weigh alike


class Outcome(NamedTuple):
    states: np.ndarray
    rewards: np.ndarray  # as drawn
    mean_rewards: np.ndarray
    ended: np.ndarray
    past: Past


class Prediction(NamedTuple):
    means: Tensor  # (MEMBERS, N, O)
    spreads: Tensor  # of what those miss: large at a contact, and in a noisy task
    end_logits: Tensor  # (MEMBERS, N)


class Members(nn.Module):
    """Residual MLPs, side by side, of inputs (MEMBERS, N, I)."""

    def __init__(self, inputs: int, outcomes: int) -> None:
        super().__init__()
        self.first = Linears(MEMBERS, inputs, WIDTH)
        self.hidden = nn.ModuleList(Linears(MEMBERS, WIDTH, WIDTH) for _ in range(LAYERS - 1))
        self.head = Linears(MEMBERS, WIDTH + inputs, 2 * outcomes + 1)
        # What a period adds to an end's logit: an episode may also end because it has lasted.
        self.clock = nn.Parameter(torch.zeros(MEMBERS, PERIODS))

    def forward(self, inputs: Tensor, periods: Tensor) -> Prediction:
        x = F.silu(self.first(inputs))
        for layer in self.hidden:
            x = x + F.silu(layer(x))
        outputs = self.head(torch.cat([x, inputs], -1))
        means, logs = outputs[..., :-1].chunk(2, -1)
        spreads = ((2 * logs.clamp(max=5) - 4).exp() + LEAST_SPREAD**2).sqrt()
        logits = outputs[..., -1] + self.clock.gather(1, periods.expand(MEMBERS, -1))
        return Prediction(means, spreads, 10 * logits - 5)  # ends are rare, and sudden

    def input_norm(self) -> Tensor:
        """Return the group lasso's penalty, which switches off inputs that say nothing."""
        squares = self.first.weight.square().sum(-1) + self.head.weight[:, WIDTH:].square().sum(-1)
        return (squares + 1e-8).sqrt().sum(-1).mean()


class Noise(nn.Module):
    """A CNT denoiser of what the members miss, in units of their spreads times `size`.

    That is the task's noise, and their own error: a policy that it topples may fall in earnest.
    """

    size: Tensor

    def __init__(self, inputs: int, outcomes: int, width: int = 64) -> None:
        super().__init__()
        self.embedding = embedding_for(RECIPE, outcomes)
        self.first, self.second = nn.Linear(inputs + outcomes, width), nn.Linear(width, width)
        self.norm = ConditionalLayerNorm(width, self.embedding.size)
        self.head = nn.Linear(2 * width, outcomes)
        self.register_buffer("size", torch.zeros(outcomes))

    def forward(self, x: Tensor, hint: Hint) -> Tensor:
        x = self.norm(self.first(torch.cat([x, hint.y], -1))[:, None], self.embedding(*hint))[:, 0]
        return self.head(torch.cat([x, F.silu(self.second(F.silu(x)))], -1))

    def draw(self, x: Tensor, z: Tensor) -> Tensor:
        return denoise(lambda hint: self(x, hint), z, SAMPLE_STEPS, RECIPE)


class Simulator(Trainer):
    """An outcome is a step's change of state, and then its reward."""

    def __init__(self, logs: Logs) -> None:
        self.logs, self.device, rows = logs, torch.device("cpu"), logs.all
        self.trained, self.held = (torch.tensor(x).nonzero()[:, 0] for x in (~logs.held, logs.held))
        inputs = torch.cat([logs.features, logs.action_units.encode(rows.actions)], 1)
        outcomes = np.hstack([rows.changes, rows.rewards])
        self.inputs, self.outcome_units = inputs, Units(outcomes)
        self.outcomes = self.outcome_units.encode(outcomes)
        self.ended, count = torch.from_numpy(rows.ended).float(), len(self.trained)
        self.periods = torch.from_numpy(logs.period(rows.times))
        self.can_end = bool(rows.ended.any())
        sizes = inputs.shape[1], outcomes.shape[1]
        with seeded(self.device, "simulator"):
            self.learners, self.noise = Members(*sizes), Noise(*sizes)
        self.members = frozen_copy(self.learners)
        self.model = nn.ModuleDict({x: getattr(self, x) for x in ("learners", "members", "noise")})
        self.model.register_buffer("best", torch.full((MEMBERS,), math.inf))
        # Muon leaves under half of the error that AdamW does in the same time.
        square = [layer.weight for layer in self.learners.hidden]
        others = [x for x in self.learners.parameters() if all(x is not y for y in square)]
        groups: list[dict[str, Any]] = [
            {"params": others},
            {"params": square, "muon": True, "lr_factor": 2},
        ]
        self.optimisers = {
            "members": Muon(groups, RATE, (0.95, 0.99), weight_decay=DECAY, fused=True),
            "noise": torch.optim.AdamW(self.noise.parameters(), RATE, (0.9, 0.99), fused=True),
        }
        fitting = min(max(count // STEPS_PER_UPDATE, FEWEST_UPDATES), MOST_UPDATES)
        noise_from = round(NOISE_FROM * fitting)
        self.updates = max(fitting, noise_from + FEWEST_NOISE_UPDATES)
        self._spans = {"members": range(fitting), "noise": range(noise_from, self.updates)}

    def phases(self, update: int) -> list[str]:
        return [phase for phase, span in self._spans.items() if update in span]

    def rate(self, update: int, phase: str) -> float:
        span = self._spans[phase]
        return RATE * math.cos(math.pi / 2 * min((update - span.start) / len(span), 1)) ** 2

    def losses(self, update: int, phase: str) -> Iterator[dict[str, Tensor]]:
        if phase == "noise":
            inputs, missed = self._missed(BATCH // MEMBERS)
            variance, size = missed.square().nanmean(0).nan_to_num(), self.noise.size
            size.copy_(size.square().lerp(variance, 0.01 if size.any() else 1).sqrt())
            missed = missed / size.clamp(min=1e-6)
            guess = self.noise(inputs, training_hint(missed.nan_to_num(), RECIPE))
            yield {"noise": (guess - missed).nan_to_num().square().mean()}
            return
        rows = self._drawn(BATCH)
        means, spreads, logits = self.learners(self.inputs[rows], self.periods[rows])
        outcomes = self.outcomes[rows]
        # A Gaussian's surprise, weighted by its spread, so that hard steps are not given up
        # (Seitzer et al. 2022).
        surprise = ((means - outcomes.nan_to_num()) / spreads).square() / 2 + spreads.log()
        fit = (surprise * spreads.detach() * ~outcomes.isnan()).mean()
        ends = F.binary_cross_entropy_with_logits(logits, self.ended[rows])
        # A prior, since a period in which no episode happened to end does not rule ends out.
        clock = CLOCK_PRIOR * self.learners.clock.square().sum(1).mean() / len(self.trained)
        # Only noise can be overfitted, so the penalty fades where the outcomes are predictable.
        noisy = (means.detach() - outcomes).square().nanmean((0, 1)).nanmean()
        sparsity = SPARSITY * noisy / math.sqrt(len(self.trained)) / outcomes.shape[-1]
        penalty = clock + sparsity * self.learners.input_norm()
        yield {"outcome": fit, "end": ends, "penalty": penalty}

    def _drawn(self, count: int) -> Tensor:
        return self.trained[torch.randint(len(self.trained), (MEMBERS, count))]

    def _keep_the_best(self) -> None:
        """Go by the held-out steps' negative log-likelihood, at each outcome's own variance."""
        rows = evenly(self.held, CHECKED_ROWS).expand(MEMBERS, -1)
        means, _, logits = self.learners(self.inputs[rows], self.periods[rows])
        errors = (means - self.outcomes[rows]).square().nanmean(1) + 1e-6
        ends = F.binary_cross_entropy_with_logits(logits, self.ended[rows], reduction="none")
        varies = torch.from_numpy(self.outcome_units.spread > 0)
        loss = errors[:, varies].log().nansum(1) / 2 + ends.mean(1)
        best = self.model.get_buffer("best")
        better = loss <= best
        best.copy_(best.minimum(loss))
        for kept, new in zip(self.members.parameters(), self.learners.parameters(), strict=True):
            kept[better] = new[better]

    def validate(self) -> dict[str, float]:
        return {}

    def card(self, update: int) -> dict[str, Any]:
        return {"task": "simulator", "update": update}

    @torch.no_grad()
    def _missed(self, count: int) -> tuple[Tensor, Tensor]:
        """Return that many inputs for each member, and what it misses there, over its spreads."""
        rows = self._drawn(count)
        means, spreads, _ = self.members(self.inputs[rows], self.periods[rows])
        missed = (self.outcomes[rows] - means) / spreads
        return self.inputs[rows].flatten(0, 1), missed.flatten(0, 1)

    def after_update(self, update: int) -> None:
        left = len(self._spans["members"]) - 1 - update
        if left >= 0 and left % (len(self._spans["members"]) // CHECKS) == 0:
            self._keep_the_best()
        if update + 1 == self.updates:  # draws in few steps fall short of the noise's size
            inputs, missed = self._missed(4000)
            drawn = self.noise.draw(inputs, torch.randn(missed.shape)).square().mean(0)
            variance = missed.square().nanmean(0).nan_to_num()
            self.noise.size = (variance / drawn.clamp(min=0.25)).sqrt()

    @torch.no_grad()
    def step(
        self,
        past: Past,
        states: np.ndarray,
        actions: np.ndarray,
        times: np.ndarray,
        members: np.ndarray,
        chance: Tensor,
    ) -> Outcome:
        """Each row goes by one of the `members`, of which number MEMBERS is the mean of all.

        `chance` (N, D + 2) is standard normal noise.
        """
        x = torch.cat([self.logs.read(past, states), self.logs.action_units.encode(actions)], 1)
        periods = torch.from_numpy(self.logs.period(times))
        means, spreads, logits = (
            torch.cat([each, each.mean(0, True)])[members, torch.arange(len(x))]
            for each in self.members(x.expand(MEMBERS, -1, -1), periods)
        )
        noise = spreads * self.noise.size * self.noise.draw(x, chance[:, 1:])
        drawn = self.outcome_units.decode(means + noise)
        return Outcome(
            self.logs.possible(states + drawn[:, :-1]),
            self.logs.possible_reward(drawn[:, -1:])[:, 0],
            self.outcome_units.decode(means)[:, -1],
            (torch.special.ndtr(chance[:, 0]) < logits.sigmoid() * self.can_end).numpy(),
            self.logs.advance(past, states, actions),
        )


def learned(logs: Logs) -> Simulator:
    """Train one, or go on with the one in the cache. Another process may be at it: then wait."""
    simulator = Simulator(logs)
    run = Run(CACHE / f"simulator-v{VERSION}-{logs.digest()[:12]}")
    run.folder.mkdir(parents=True, exist_ok=True)
    with FileLock(run.folder / ".queue"), run.claimed(), torch.enable_grad():
        loop = Loop(simulator, run, TrainSettings(batch_size=BATCH), aside=True)
        if run.result.exists():
            loop.restore()
        else:
            say(f"Learning simulators from the logs, once, in {run.folder}.")
            run.write(run.result, loop.train())
    return simulator
