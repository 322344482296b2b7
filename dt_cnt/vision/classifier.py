"""Classifying a user's images with a saved model."""

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from pydantic import ValidationError
from torch import Tensor, nn

from dt_cnt.cnt.noise import pure_noise
from dt_cnt.engine import checkpoints, plugins
from dt_cnt.errors import UserError
from dt_cnt.runs import model_file
from dt_cnt.runtime.devices import choose_device, computing
from dt_cnt.runtime.seeds import generator
from dt_cnt.vision import clevr
from dt_cnt.vision.formats.folders import images_under
from dt_cnt.vision.images import centre_crop, open_image, upright
from dt_cnt.vision.model import ModelCard, VisionModel
from dt_cnt.vision.settings import SHAPES

Picture = str | Path | Image.Image | np.ndarray


class Prediction(NamedTuple):
    label: str
    probability: float
    probabilities: dict[str, float]  # the probability of every class


class Classifier:
    def __init__(self, card: ModelCard, model: VisionModel) -> None:
        self._card, self.model, self.classes = card, model, card.classes

    def _pixels(self, picture: Picture) -> np.ndarray:
        card = self._card
        if isinstance(picture, np.ndarray):
            image_shaped = picture.ndim == 2 or picture.shape[2:] in ((1,), (3,), (4,))
            if picture.dtype != np.uint8 or not image_shaped or not picture.size:
                raise UserError(
                    f"An array must be uint8, (H, W) or (H, W, 3), not {picture.dtype} "
                    f"{picture.shape}."
                )
            picture = Image.fromarray(picture[..., 0] if picture.shape[2:] == (1,) else picture)
        if isinstance(picture, Image.Image):
            return centre_crop(upright(picture, card.channels), card.size, card.crop)
        if not isinstance(picture, str | Path):
            kind = type(picture).__name__
            raise UserError(f"An image is a path, a Pillow image or an array, not {kind}.")
        image = open_image(Path(picture).expanduser(), card.channels)
        return centre_crop(image, card.size, card.crop)

    def _encode_question(self, text: str | None) -> Tensor | None:
        if self._card.question_size and text is None:
            raise UserError('A Sort-of-CLEVR model needs a question, such as "nearest red".')
        if text is not None and not self._card.question_size:
            raise UserError(f"A {self._card.dataset} model takes no question.")
        device = self.model.mean.device
        return None if text is None else torch.tensor(clevr.parse_question(text)[None]).to(device)

    @torch.no_grad()
    def classify(self, image: Picture, *, question: str | None = None, seed: int = 0) -> Prediction:
        """Classify a file, a Pillow image or a uint8 array. `seed` seeds CNT's pure noise."""
        card, device, encoded = self._card, self.model.mean.device, self._encode_question(question)
        pixels = torch.tensor(self._pixels(image), device=device)[None]
        hint = pure_noise((1, card.outputs), card.cnt.noise, generator(seed, "classify"))
        with computing(card.compute, device):
            [logits] = self.model.predict(pixels, encoded, hint)
        if card.dataset in SHAPES:  # the four classes are combinations of two binary labels
            four_sides, equal = torch.stack([-logits, logits], dim=1).sigmoid()
            probabilities = four_sides.outer(equal).flatten().tolist()
        else:
            probabilities = logits.softmax(0).tolist()
        best = int(np.argmax(probabilities))
        by_class = dict(zip(self.classes, probabilities, strict=True))
        return Prediction(self.classes[best], probabilities[best], by_class)


def load_classifier(
    run: str | Path, *, device: str = "cpu", model: str | Callable[..., nn.Module] | None = None
) -> Classifier:
    """Load a classifier from a vision run folder, or from its model file.

    If the run was trained with a plugin model, pass the same plugin as `model`.
    """
    path = model_file(run)
    weights, content = checkpoints.load_model(path)
    try:
        card = ModelCard.model_validate(content)
    except ValidationError:
        raise UserError(f"{path} is damaged, or not a vision model.") from None
    plugins.check_given(run, {"model.name": model}, {"model.name": card.model.name}, card.parts)
    build = partial(VisionModel, card, model)
    restored = checkpoints.restore(build, weights, path, choose_device(str(device)), bool(model))
    return Classifier(card, restored)


def image_files(paths: Iterable[Path]) -> list[Path]:
    """Replace each folder by the images under it."""
    files = []
    for path in paths:
        images = list(map(Path, images_under(path, []))) if path.is_dir() else [path]
        if not images:
            raise UserError(f"{path} holds no image.")
        files += images
    return files
