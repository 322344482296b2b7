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
    method: Method = "baseline"
    noise: Noise = "gaussian"

    # The hint: y(t) = a(t) y + s(t) z.
    beta_min: float = BETAS[0]  # the rate at which noise is added at t = 0
    beta_max: float = BETAS[1]  # and at t = 1
    level_power: float = 1.0  # t is a uniform draw to this power, so under 1 hints are fainter
    anneal: float = 0.0  # share of training over which the lowest t rises to 1; 0: it never does
    hint_share: float = 1.0  # of the examples; the others get pure noise
    coding: Literal["signed", "binary"] = "signed"  # y is -1 or 1, or it is 0 or 1

    # How the network reads it.
    gate: bool = False  # read a(t) y(t), which all but vanishes at t = 1
    width: int = 64  # outputs of each of the embedding's two branches
    features: int = 32  # Fourier frequencies for the noise level
    scale: float = 16.0  # their standard deviation
    norms: Literal["all", "early", "late", "last"] = "all"  # early, late: that half of them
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
