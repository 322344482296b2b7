"""Learned simulators: an ensemble of dynamics models, and a CNT denoiser of their residuals."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from filelock import FileLock
from torch import Tensor, nn
from torch.nn import functional as F

from dt_cnt.algos.ensembles import VALIDATION_ROWS, subsample
from dt_cnt.algos.history import Past
from dt_cnt.cnt.embedding import embedding_for
from dt_cnt.cnt.noise import Hint, training_hint
from dt_cnt.cnt.norms import ConditionalLayerNorm
from dt_cnt.cnt.recipe import Recipe
from dt_cnt.cnt.sampling import denoise
from dt_cnt.engine.loop import Loop
from dt_cnt.engine.muon import Muon
from dt_cnt.engine.trainer import Trainer
from dt_cnt.evaluation.estimation.logs import TIME_BINS, Logs, Scaler
from dt_cnt.files import CACHE
from dt_cnt.models.critics import Linears, frozen_copy
from dt_cnt.progress import say
from dt_cnt.runs import Run
from dt_cnt.runtime.seeds import seeded
from dt_cnt.settings.common import TrainSettings

VERSION = 4  # Raise this when training changes. Caches and reports keep the versions apart.
ENSEMBLE_SIZE, WIDTH, LAYERS, BATCH, LR, WEIGHT_DECAY = 5, 80, 5, 448, 8e-3, 0.05
ENSEMBLE_MEAN = ENSEMBLE_SIZE  # the model index with which `step` averages all models
MIN_UPDATES, MAX_UPDATES, STEPS_PER_UPDATE, MIN_NOISE_UPDATES = 300, 5000, 5, 500
NOISE_FROM = 0.6  # The denoiser starts after this share of the updates, once residuals are stable.
RECIPE = Recipe(method="cnt", coding="binary", scale=0.2, width=16, features=8, level_power=1.5)
SAMPLE_STEPS = 8
SPARSITY = 0.15  # The group lasso's weight is this divided by the square root of the step count.
VALIDATIONS = 10  # held-out evaluations during training. Each model keeps its best weights.
CLOCK_PRIOR = 12.5  # This is a Gaussian prior with a std of 2 on each time bin's termination logit.
MIN_STD = 0.03  # of a predicted outcome, in standardised units


class Outcome(NamedTuple):
    states: np.ndarray
    rewards: np.ndarray  # sampled, with noise
    mean_rewards: np.ndarray
    terminated: np.ndarray
    past: Past


class Prediction(NamedTuple):
    means: Tensor  # (ENSEMBLE_SIZE, N, outcomes)
    stds: Tensor  # the same shape. They are large at a contact, and in a noisy task.
    end_logits: Tensor  # (ENSEMBLE_SIZE, N)


class DynamicsEnsemble(nn.Module):
    """Residual MLPs that predict a Gaussian outcome, from inputs (ENSEMBLE_SIZE, N, features)."""

    def __init__(self, inputs: int, outcomes: int) -> None:
        super().__init__()
        self.first = Linears(ENSEMBLE_SIZE, inputs, WIDTH)
        self.hidden = nn.ModuleList(Linears(ENSEMBLE_SIZE, WIDTH, WIDTH) for _ in range(LAYERS - 1))
        self.head = Linears(ENSEMBLE_SIZE, WIDTH + inputs, 2 * outcomes + 1)
        # Each time bin biases the termination logit, since termination may depend on the time.
        self.clock = nn.Parameter(torch.zeros(ENSEMBLE_SIZE, TIME_BINS))

    def forward(self, inputs: Tensor, time_bins: Tensor) -> Prediction:
        x = F.silu(self.first(inputs))
        for layer in self.hidden:
            x = x + F.silu(layer(x))
        outputs = self.head(torch.cat([x, inputs], -1))
        means, log_stds = outputs[..., :-1].chunk(2, -1)
        stds = ((2 * log_stds.clamp(max=5) - 4).exp() + MIN_STD**2).sqrt()
        logits = outputs[..., -1] + self.clock.gather(1, time_bins.expand(ENSEMBLE_SIZE, -1))
        return Prediction(means, stds, 10 * logits - 5)  # Termination is rare and sudden.

    def input_norm(self) -> Tensor:
        """Return the group lasso penalty, which zeroes the weights of useless inputs."""
        squares = self.first.weight.square().sum(-1) + self.head.weight[:, WIDTH:].square().sum(-1)
        return (squares + 1e-8).sqrt().sum(-1).mean()


class ResidualDenoiser(nn.Module):
    """A CNT denoiser that samples the ensemble's residuals, in units of predicted std * `size`.

    Residuals hold the task's noise and the models' own error, so a fragile policy fails here too.
    """

    size: Tensor  # (outcomes,): a running std of the residuals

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
    """Trains and runs the simulators. An outcome is a step's state change and its reward."""

    def __init__(self, logs: Logs) -> None:
        self.logs, self.device, rows = logs, torch.device("cpu"), logs.all
        held_out = torch.tensor(logs.held_out)
        self.trained, self.held_out = (~held_out).nonzero()[:, 0], held_out.nonzero()[:, 0]
        inputs = torch.cat([logs.features, logs.action_scaler.encode(rows.actions)], 1)
        outcomes = np.hstack([rows.changes, rows.rewards])
        self.inputs, self.scaler = inputs, Scaler(outcomes)
        self.outcomes = self.scaler.encode(outcomes)
        self.terminated, count = torch.from_numpy(rows.terminated).float(), len(self.trained)
        self.time_bins = torch.from_numpy(logs.time_bin(rows.times))
        self.can_end = bool(rows.terminated.any())
        sizes = inputs.shape[1], outcomes.shape[1]
        with seeded(self.device, "simulator"):
            self.online, self.noise = DynamicsEnsemble(*sizes), ResidualDenoiser(*sizes)
        self.ensemble = frozen_copy(self.online)  # each model's best weights so far
        # Cached checkpoints use these keys, and the optimisers' names below.
        self.model = nn.ModuleDict({"learners": self.online, "members": self.ensemble})
        self.model["noise"] = self.noise
        self.model.register_buffer("best", torch.full((ENSEMBLE_SIZE,), math.inf))
        # In the same time, Muon reaches less than half of AdamW's error.
        square = [layer.weight for layer in self.online.hidden]
        others = [x for x in self.online.parameters() if all(x is not y for y in square)]
        groups: list[dict[str, Any]] = [
            {"params": others},
            {"params": square, "muon": True, "lr_factor": 2},
        ]
        self.optimisers = {
            "members": Muon(groups, LR, (0.95, 0.99), weight_decay=WEIGHT_DECAY, fused=True),
            "noise": torch.optim.AdamW(self.noise.parameters(), LR, (0.9, 0.99), fused=True),
        }
        fitting = min(max(count // STEPS_PER_UPDATE, MIN_UPDATES), MAX_UPDATES)
        noise_from = round(NOISE_FROM * fitting)
        self.updates = max(fitting, noise_from + MIN_NOISE_UPDATES)
        self._spans = {"members": range(fitting), "noise": range(noise_from, self.updates)}

    def phases(self, update: int) -> list[str]:
        return [phase for phase, span in self._spans.items() if update in span]

    def rate(self, update: int, phase: str) -> float:
        span = self._spans[phase]
        return LR * math.cos(math.pi / 2 * min((update - span.start) / len(span), 1)) ** 2

    def losses(self, update: int, phase: str) -> Iterator[dict[str, Tensor]]:
        if phase == "noise":
            inputs, residuals = self._residuals(BATCH // ENSEMBLE_SIZE)
            variance, size = residuals.square().nanmean(0).nan_to_num(), self.noise.size
            size.copy_(size.square().lerp(variance, 0.01 if size.any() else 1).sqrt())
            residuals = residuals / size.clamp(min=1e-6)
            predicted = self.noise(inputs, training_hint(residuals.nan_to_num(), RECIPE))
            yield {"noise": (predicted - residuals).nan_to_num().square().mean()}
            return
        rows = self._sample_rows(BATCH)
        means, stds, logits = self.online(self.inputs[rows], self.time_bins[rows])
        outcomes = self.outcomes[rows]
        # Beta-NLL (Seitzer et al. 2022): weighting by the std keeps hard steps from being ignored.
        nll = ((means - outcomes.nan_to_num()) / stds).square() / 2 + stds.log()
        fit = (nll * stds.detach() * ~outcomes.isnan()).mean()
        ends = F.binary_cross_entropy_with_logits(logits, self.terminated[rows])
        # Without this prior, a time bin with no logged termination would rule termination out.
        clock = CLOCK_PRIOR * self.online.clock.square().sum(1).mean() / len(self.trained)
        # Only noise can be overfitted, so the penalty fades where the outcomes are predictable.
        noisy = (means.detach() - outcomes).square().nanmean((0, 1)).nanmean()
        sparsity = SPARSITY * noisy / math.sqrt(len(self.trained)) / outcomes.shape[-1]
        penalty = clock + sparsity * self.online.input_norm()
        yield {"outcome": fit, "end": ends, "penalty": penalty}

    def _sample_rows(self, count: int) -> Tensor:
        return self.trained[torch.randint(len(self.trained), (ENSEMBLE_SIZE, count))]

    def _keep_best(self) -> None:
        """Save each model whose held-out negative log-likelihood is its lowest so far."""
        rows = subsample(self.held_out, VALIDATION_ROWS).expand(ENSEMBLE_SIZE, -1)
        means, _, logits = self.online(self.inputs[rows], self.time_bins[rows])
        errors = (means - self.outcomes[rows]).square().nanmean(1) + 1e-6
        ends = F.binary_cross_entropy_with_logits(logits, self.terminated[rows], reduction="none")
        varies = torch.from_numpy(self.scaler.std > 0)
        loss = errors[:, varies].log().nansum(1) / 2 + ends.mean(1)
        best = self.model.get_buffer("best")
        better = loss <= best
        best.copy_(best.minimum(loss))
        for kept, new in zip(self.ensemble.parameters(), self.online.parameters(), strict=True):
            kept[better] = new[better]

    def validate(self) -> dict[str, float]:
        return {}

    def card(self, update: int) -> dict[str, Any]:
        return {"task": "simulator", "update": update}

    @torch.no_grad()
    def _residuals(self, count: int) -> tuple[Tensor, Tensor]:
        """Sample `count` inputs for each model. Return them, and its residuals over its stds."""
        rows = self._sample_rows(count)
        means, stds, _ = self.ensemble(self.inputs[rows], self.time_bins[rows])
        residuals = (self.outcomes[rows] - means) / stds
        return self.inputs[rows].flatten(0, 1), residuals.flatten(0, 1)

    def after_update(self, update: int) -> None:
        left = len(self._spans["members"]) - 1 - update
        if left >= 0 and left % (len(self._spans["members"]) // VALIDATIONS) == 0:
            self._keep_best()
        if update + 1 == self.updates:  # Few-step samples have too small a variance: rescale them.
            inputs, residuals = self._residuals(4000)
            sampled = self.noise.draw(inputs, torch.randn(residuals.shape)).square().mean(0)
            variance = residuals.square().nanmean(0).nan_to_num()
            self.noise.size = (variance / sampled.clamp(min=0.25)).sqrt()

    @torch.no_grad()
    def step(
        self,
        past: Past,
        states: np.ndarray,
        actions: np.ndarray,
        times: np.ndarray,
        models: np.ndarray,
        z: Tensor,
    ) -> Outcome:
        """Simulate one step. `models` (N,) holds each row's model index, or ENSEMBLE_MEAN.

        `z` (N, D + 2) is standard normal noise, for termination, the state and the reward.
        """
        features = self.logs.features_of(past, states)
        x = torch.cat([features, self.logs.action_scaler.encode(actions)], 1)
        time_bins = torch.from_numpy(self.logs.time_bin(times))
        means, stds, logits = (
            torch.cat([each, each.mean(0, True)])[models, torch.arange(len(x))]
            for each in self.ensemble(x.expand(ENSEMBLE_SIZE, -1, -1), time_bins)
        )
        noise = stds * self.noise.size * self.noise.draw(x, z[:, 1:])
        sampled = self.scaler.decode(means + noise)
        return Outcome(
            self.logs.valid_states(states + sampled[:, :-1]),
            self.logs.valid_rewards(sampled[:, -1:])[:, 0],
            self.scaler.decode(means)[:, -1],
            (torch.special.ndtr(z[:, 0]) < logits.sigmoid() * self.can_end).numpy(),
            self.logs.advance(past, states, actions),
        )


def load_or_train(logs: Logs) -> Simulator:
    """Train the simulators, or load them from the cache. Wait if another process has the lock."""
    simulator = Simulator(logs)
    run = Run(CACHE / f"simulator-v{VERSION}-{logs.digest()[:12]}")
    run.folder.mkdir(parents=True, exist_ok=True)
    with FileLock(run.folder / ".queue"), run.claimed(), torch.enable_grad():
        loop = Loop(simulator, run, TrainSettings(batch_size=BATCH), auxiliary=True)
        if run.result.exists():
            loop.restore()
        else:
            say(f"Learning simulators from the logs, once, in {run.folder}.")
            run.write(run.result, loop.train())
    return simulator
