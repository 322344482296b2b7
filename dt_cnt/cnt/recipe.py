"""CNT's settings. They are `cnt.*` in a training run, and keyword arguments of `add_cnt`."""

import math
from dataclasses import dataclass, fields
from typing import Any, Literal, get_args

Method = Literal["baseline", "only-noise", "cnt", "cnt-plus"]
Noise = Literal["gaussian", "laplace"]
METHODS: tuple[str, ...] = get_args(Method)
HINTED = ("cnt", "cnt-plus")  # the methods that are shown a noisy target in training
BETAS = 0.2, 20.0  # beta_min and beta_max in the CNT paper
MAX_SAMPLE_STEPS = 1000

# The method `cnt-plus` is `cnt` with these defaults, which the user's settings override.
CNT_PLUS: dict[str, Any] = {"scale": 0.2, "gate": True, "anneal": 0.5}

_RANGES = {
    "width": (1, 1_000_000),
    "features": (1, 8192),
    "scale": (1e-9, 1e9),
    "beta_min": (0, 1000),
    "beta_max": (1e-3, 1000),
    "level_power": (1e-3, 1000),
    "anneal": (0, 1),
    "hint_share": (0, 1),
}


@dataclass(frozen=True)
class Recipe:
    # `baseline` has no conditional layers. `cnt` shows them a noisy target in training, as in the
    # paper. `cnt-plus` is `cnt` with `gate`, `anneal` = 0.5 and `scale` = 0.2. The control,
    # `only-noise`, has CNT's layers but only ever shows them pure noise.
    method: Method = "baseline"
    # The distribution of the noise z in the noisy target y(t) = a(t) y + s(t) z. Its variance is 1.
    noise: Noise = "gaussian"
    beta_min: float = BETAS[0]  # The rate at which the schedule adds noise at level t = 0.
    beta_max: float = BETAS[1]  # The rate at which the schedule adds noise at level t = 1.
    # The noise level t is a uniform draw raised to this power. A power below 1 gives noisier hints.
    level_power: float = 1.0
    # The fraction of training over which the lowest noise level rises to 1. From then on, every
    # hint is pure noise. 0 turns annealing off.
    anneal: float = 0.0
    # The fraction of training examples that get a noisy target. The others get pure noise.
    hint_share: float = 1.0
    # The values of a one-hot target before the noise: -1 and 1 if `signed`, 0 and 1 if `binary`.
    coding: Literal["signed", "binary"] = "signed"
    # Multiply the noisy target by a(t) before embedding it, so that pure noise has little effect.
    gate: bool = False
    # The output size of each of the two MLPs that embed the noise level and the noisy target.
    width: int = 64
    features: int = 32  # The number of random Fourier frequencies that encode the noise level.
    # The standard deviation of the random Fourier frequencies that encode the noise level.
    scale: float = 16.0
    # Which norm layers read the hint: `all`, the `early` half, the `late` half or the `last` one.
    norms: Literal["all", "early", "late", "last"] = "all"
    # How the weights that map the hint's embedding to a norm's scale and shift are initialised.
    # With `zero`, the network starts out equal to the baseline. `xavier` draws them at random.
    init: Literal["zero", "xavier"] = "zero"

    def __post_init__(self) -> None:
        for field in fields(self):
            name, value = field.name, getattr(self, field.name)
            if name in _RANGES:
                low, high = _RANGES[name]
                if not low <= value <= high:
                    raise ValueError(f"{name} must be from {low:,} to {high:,}, not {value}")
            elif value not in (allowed := get_args(field.type) or (False, True)):
                raise ValueError(f"{name} must be one of {allowed}, not {value!r}")
        if self.beta_min > self.beta_max:
            raise ValueError(f"beta_min ({self.beta_min}) is above beta_max ({self.beta_max})")

    @property
    def betas(self) -> tuple[float, float]:
        return self.beta_min, self.beta_max

    @property
    def conditional(self) -> bool:  # the network has conditional layers
        return self.method != "baseline"

    @property
    def hinted(self) -> bool:  # in training, those layers are shown a noisy target
        return self.method in HINTED

    def cannot_sample(self) -> str:
        """Return why the trained model cannot denoise, or "" if it is trained at every level."""
        if not self.hinted or not self.hint_share:
            return f"with method {self.method} and these settings it never saw a noisy target"
        if self.anneal:
            return "its hints were annealed to pure noise, so train with cnt.anneal=0"
        return ""

    def conditioned(self, count: int) -> range:
        """Return the indices of the layers that read the hint, among `count` norm layers."""
        half = math.ceil(count / 2)
        first = {"late": count - half, "last": count - 1}.get(self.norms, 0)
        return range(first, half if self.norms == "early" else count)
