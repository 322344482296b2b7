"""Which preset file a vision run takes, and which settings it refuses."""

from itertools import product
from typing import get_args

import pytest

from dt_cnt.settings.layers import PRESETS
from dt_cnt.vision import presets
from dt_cnt.vision.settings import CONVNETS, TaskName
from tests.tasks import vision_settings


def test_every_combination_resolves_and_every_file_is_used():
    used = set()
    for model, preset, task in product((*CONVNETS, "vit"), ("quick", "paper"), get_args(TaskName)):
        vision_settings(model=model, preset=preset, task=task)
        used.add(presets.preset_file(model, preset, task))
    assert used == set((PRESETS / "vision").iterdir())


@pytest.mark.parametrize(
    ("flags", "condition"),
    [
        (["--model=vit", "--channels=8"], "a built-in convnet"),
        (["--set=model.heads=2"], "the model is `vit`"),
        (["--task=folder", "--set=data.pad=2"], "not `imagenet` or `folder`"),
        (["--optimiser=adam", "--set=optim.nesterov=true"], "the optimiser is `sgd`"),
    ],
)
def test_a_setting_that_the_run_would_ignore_is_refused(flags, condition, refused):
    assert condition in refused("train-vision", *flags)
