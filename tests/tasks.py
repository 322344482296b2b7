"""Tiny tasks, as the loop gets them."""

import torch

from dt_cnt.envs.atari.settings import AtariSettings
from dt_cnt.envs.gym.settings import GymSettings
from dt_cnt.envs.spec import AtariEnvSpec, GymEnvSpec
from dt_cnt.runs import Run
from dt_cnt.training.resolver import apply_preset
from dt_cnt.training.trainer import RlTrainer
from dt_cnt.vision import datasets, presets
from dt_cnt.vision.settings import VisionSettings
from dt_cnt.vision.trainer import VisionTrainer
from tests import helpers
from tests.vision import writers


def atari_task(store, changes, model=None, device="cpu"):
    user = AtariSettings.normalise(helpers.TINY | changes | {"game": "Breakout"})
    chosen, _ = apply_preset(AtariSettings, "quick", user)
    return RlTrainer(chosen, store, AtariEnvSpec.of(store), Run("run"), torch.device(device), model)


def gym_task(store, changes, preset="paper"):
    chosen, _ = apply_preset(GymSettings, preset, GymSettings.normalise(changes))
    return RlTrainer(
        chosen, store, GymEnvSpec(spaces=store.spaces), Run("run"), torch.device("cpu")
    )


def vision_settings(**given):
    return presets.resolve([VisionSettings.normalise(given)])


def vision_task(device="cpu", **given):
    few = {"data.train_images": 20, "data.test_images": 8}
    chosen = vision_settings(**writers.TINY | few | given)
    return VisionTrainer(chosen, *datasets.load(chosen)[:3], torch.device(device))


def loss_of(task, update):
    """Return the loss of a whole update, for a task with one optimiser."""
    return sum(sum(losses.values()) for losses in task.losses(update, "model"))
