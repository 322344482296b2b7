"""`Spec` holds everything that is needed to build a network, whether built in or a plugin."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from dt_cnt.cnt.recipe import Recipe
from dt_cnt.cnt.targets import Classes, Gaussian, Real, Target
from dt_cnt.data.spaces import MASK, Nest, Space, Spaces, mapped
from dt_cnt.data.units import Moments, Range, bounds
from dt_cnt.models import encoders
from dt_cnt.models.keypoints import KeypointEncoder
from dt_cnt.models.object_encoder import ObjectEncoder
from dt_cnt.settings.model import ModelSettings

FORBIDDEN = -1e9  # the logit of a forbidden action; finite, since padding forbids every action
PIXEL_STD_FLOOR = 10  # grey levels added to each pixel's std, since some pixels never vary


@dataclass(frozen=True)
class Spec:
    spaces: Spaces
    model: ModelSettings
    cnt: Recipe
    settings: Any = None  # the algorithm's `Settings`
    fast: bool = True
    max_timestep: int = 0  # the last step of the longest training episode
    return_range: float = 1.0  # the best episode's return minus the worst's
    reward_range: tuple[float, float] = 0.0, 1.0  # the lowest and the highest reward
    action_range: Range = ((), ())
    # The training data's means and stds, for a new model. A saved model has them as buffers.
    moments: Mapping[str, Moments] = field(default_factory=dict)
    own_encoder: Callable[["Spec"], nn.Module] | None = None

    @property
    def continuous(self) -> bool:
        return self.spaces.action.kind == "vector"

    @property
    def num_actions(self) -> int:
        """The number of discrete actions, or of a continuous action's dimensions."""
        return self.spaces.action.size

    @property
    def num_outputs(self) -> int:
        return self.model.chunk * self.target.outputs

    @property
    def hint_size(self) -> int:
        return self.model.chunk * self.num_actions

    @property
    def observation_shape(self) -> Any:
        """The shape of one step of `states`, or a dict of such shapes."""
        stack = () if self.spaces.stack == 1 else (self.spaces.stack,)
        return mapped(lambda space: (*stack, *space.model_shape), self.spaces.observation.nest)

    @property
    def target(self) -> Target:
        """The kind of target that the model predicts, which determines its loss."""
        if not self.continuous:
            return Classes(self.num_actions)
        return (Gaussian if self.model.gaussian else Real)(self.num_actions, self.model.squash)

    def masked(self, values: Tensor, states: Nest) -> Tensor:
        """Return logits or values (..., n) with the action mask of the states applied."""
        if not self.spaces.has_mask:
            return values
        return values.float().masked_fill(states[MASK] == 0, FORBIDDEN)

    def encoder(self) -> nn.Module:
        """Return a new encoder, from states (..., *observation_shape) to (..., model.width)."""
        if self.own_encoder:
            return self.own_encoder(self)
        if self.spaces.stack == 1:
            return self._encoder(self.spaces.observation, "")
        if self.model.encoder == "objects":
            objects = ObjectEncoder(self.model.width, self.fast)
            if "background" in self.moments:
                objects.finder.fit(*self.moments["background"])
            return objects
        s, by_pixel = self.model, self.model.frames == "by-pixel"
        encoder = encoders.FrameEncoder(
            s.channels, s.width, s.frames != "scaled", by_pixel, self.fast
        )
        if "frames" in self.moments:
            mean, std = self.moments["frames"]
            encoder.mean_frame.copy_(mean)
            if encoder.spread_frame is not None:
                encoder.spread_frame.copy_(std + PIXEL_STD_FLOOR)
        return encoder

    def _encoder(self, space: Space, path: str) -> nn.Module:
        width = self.model.width
        if space.kind == "dict":
            parts = {k: self._encoder(part, f"{path}/{k}") for k, part in space.parts.items()}
            return encoders.SumEncoder(parts)
        if space.kind == "discrete":
            return nn.Embedding(space.n, width)
        if space.kind == "image" and (s := self.model).keypoints:
            moments = self.moments.get(f"pixels{path}")
            return KeypointEncoder(
                space.shape, s.channels, s.keypoints, width, moments, s.input_noise
            )
        if space.kind == "image":
            return encoders.ImageEncoder(space.shape, self.model.channels, width)
        return encoders.VectorEncoder(
            space.model_shape, width, self.moments.get(path), self.model.fourier, path
        )

    def standardiser(self, name: str) -> nn.Module:
        return encoders.Standardise((), self.moments.get(name))


class ActionCoder(nn.Module):
    """Converts continuous actions between their own units and the model's, about -1 to 1."""

    centre: Tensor
    scale: Tensor
    low: Tensor
    high: Tensor

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        centre, scale = map(torch.tensor, spec.action_range)
        low, high = bounds(spec.spaces.action)
        for name, values in {"centre": centre, "scale": scale, "low": low, "high": high}.items():
            self.register_buffer(name, values)

    def encode(self, actions: Tensor) -> Tensor:
        """Logged actions may exceed the bounds. They are clipped, as the environment would do."""
        gap = actions.clamp(self.low, self.high) - self.centre
        return gap / self.scale.where(self.scale > 0, torch.inf)

    def decode(self, coded: Tensor) -> Tensor:
        return (self.centre + self.scale * coded).clamp(self.low, self.high)
