"""What an agent attends to in each image that it sees, for `--video --inspect`.

The object encoder has attention weights, so those are shown. Any other encoder gets a saliency map
of the newest image: the gradient of the action that was taken, times the input. The input is
measured from the image's median colour, so that a plain background stays clear.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.ndimage import gaussian_filter
from torch import Tensor

from dt_cnt.agent import Agent
from dt_cnt.data.spaces import Nest, leaves, mapped
from dt_cnt.evaluation.eval_config import EvalConfig
from dt_cnt.evaluation.policy import BatchedPolicy, rollout_generator
from dt_cnt.evaluation.rollout import Rollout
from dt_cnt.models.object_encoder import ObjectEncoder

BLUR = 1 / 40  # the std of a map's blur, as a fraction of the image's side
MIN_ANCHOR_WEIGHT = 0.25


class Attended(NamedTuple):
    image: np.ndarray  # uint8 (H, W, 3), as the model was given it
    heat: np.ndarray  # (H, W), from 0 to 1
    objects: np.ndarray = np.zeros((0, 2))  # the row and the column of each object that was found
    anchors: np.ndarray = np.zeros((0, 2))  # and of those that the others are read relative to


def _channels_last(image: Tensor) -> np.ndarray:
    """Take an image (H, W), (H, W, C) or (C, H, W)."""
    pixels = np.atleast_3d(image.detach().cpu().numpy())
    return pixels if pixels.shape[2] <= 4 else pixels.transpose(1, 2, 0)


def _rgb(image: Tensor) -> np.ndarray:
    pixels = _channels_last(image).astype(np.uint8)
    return pixels if pixels.shape[2] == 3 else pixels[..., -1:].repeat(3, 2)


def _smooth(heat: np.ndarray) -> np.ndarray:
    blurred = gaussian_filter(heat, BLUR * max(heat.shape))
    return np.asarray(blurred / (blurred.max() or 1))


class ObjectAttention:
    def __init__(self, encoder: ObjectEncoder) -> None:
        self.encoder, self.before = encoder, torch.zeros(1)

    @torch.no_grad()
    def look(self, observation: Nest, reward: float, action: Any) -> list[Attended]:
        frame = torch.tensor(observation)
        stack = torch.stack([self.before.expand_as(frame).byte(), frame])[None]
        self.before = frame
        scene = self.encoder.finder(stack.to(self.encoder.finder.median.device))
        _, anchors, readers = self.encoder.relate(scene)
        present = scene.present[0].cpu()
        centres = scene.centres[0].cpu()[present].numpy()
        anchors, readers = (weights[0].amax(0).cpu()[present] for weights in (anchors, readers))
        heat = np.zeros(frame.shape)
        np.add.at(heat, tuple(centres.round().astype(int).T), readers.numpy())
        chosen = centres[anchors.numpy() > MIN_ANCHOR_WEIGHT]
        return [Attended(_rgb(frame), _smooth(heat), centres, chosen)]


class Saliency(BatchedPolicy):
    """Follows an episode's actions again, with gradients to each step's images."""

    def __init__(self, agent: Agent, config: EvalConfig, rollout: Rollout) -> None:
        # A greedy or sharpened policy has no gradient to speak of.
        options = config.options
        if agent.card.spaces.action.n:
            options = replace(options, temperature=1.0, sharpen=1.0, epsilon=0.0)
        starts = [rollout.target or 0], [rollout_generator(rollout.seed)]
        super().__init__(agent, replace(config, options=options), *starts)
        self._without_gradients = torch.enable_grad  # type: ignore[assignment]
        self.actor.register_forward_pre_hook(self._with_float_images)
        self.images: list[Tensor] = []
        self.heats: list[np.ndarray] = []

    def _with_float_images(self, _: object, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        state, observation, *rest = inputs
        observation = mapped(
            lambda x: x.float().requires_grad_() if x.dtype == torch.uint8 else x, observation
        )
        self.images = [x for _, x in leaves(observation) if x.requires_grad]
        return state, observation, *rest

    def _maps(self, outputs: Tensor) -> list[np.ndarray]:
        """Return a map (H, W) for each image, summed over the outputs and the colours."""
        sizes = [torch.zeros_like(image) for image in self.images]
        for output in outputs if outputs.requires_grad and self.images else ():
            gradients = torch.autograd.grad(
                output, self.images, retain_graph=True, materialize_grads=True
            )
            sizes = [size + gradient.abs() for size, gradient in zip(sizes, gradients, strict=True)]
        images = (_channels_last(image[0]) for image in self.images)
        contrasts = (np.abs(image - np.median(image, (0, 1))) for image in images)
        pairs = zip(sizes, contrasts, strict=True)
        return [(_channels_last(size[0]) * contrast).sum(2) for size, contrast in pairs]

    def look(self, observation: Nest, reward: float, action: Any) -> list[Attended]:
        outputs = self.observe(mapped(lambda x: np.array([x]), observation), np.array([reward]))
        self.override(action)
        if not self.spec.continuous:
            self.sample(outputs.detach())  # so that later noise is drawn as it was in the episode
        heats = self._maps(outputs[0] if self.spec.continuous else outputs[0, self.last].log())
        self.state = mapped(Tensor.detach, self.state)
        # While a policy carries out a chunk of actions it reads no image, so the last map stays.
        if not self.heats or any(heat.any() for heat in heats):
            self.heats = list(map(_smooth, heats))
        return [Attended(_rgb(x[0]), heat) for x, heat in zip(self.images, self.heats, strict=True)]


def attention_of(agent: Agent, config: EvalConfig, rollout: Rollout) -> ObjectAttention | Saliency:
    """Return an object whose `look` takes the episode's steps, one after another."""
    model = getattr(agent.model, "policy", agent.model)  # critics have encoders of their own
    encoder = next((part for part in model.modules() if isinstance(part, ObjectEncoder)), None)
    return ObjectAttention(encoder) if encoder else Saliency(agent, config, rollout)
