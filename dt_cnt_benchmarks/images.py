"""The vision workloads: updates of the `paper` preset's ResNets, on random pixels."""

import numpy as np
import torch
from torch.nn import functional as F

from dt_cnt.config import Overlay
from dt_cnt.settings.common import TrainSettings
from dt_cnt.vision import presets
from dt_cnt.vision.splits import Resident
from dt_cnt.vision.trainer import VisionTrainer
from dt_cnt_benchmarks.contenders import Work, update
from dt_cnt_benchmarks.plain_resnet import PlainResNet9

RESNET18: Overlay = {"task": "cifar10"}
NARROW_RESNET9: Overlay = {"task": "cifar100", "model.name": "resnet9", "model.channels": 8}
CLASSES = {"cifar10": 10, "cifar100": 100}


def paper_task(
    network: Overlay, method: str, train: TrainSettings, device: torch.device
) -> VisionTrainer:
    """Of `train`, only the settings that say how to compute are used."""
    computing = "fast", "bf16", "compile", "cuda_graphs"
    chosen = {f"train.{key}": getattr(train, key) for key in computing}
    settings = presets.resolve([chosen | network | {"preset": "paper", "cnt.method": method}])
    rng, classes = np.random.default_rng(0), CLASSES[settings.task]
    images = rng.integers(256, size=(1000, 3, 32, 32), dtype=np.uint8)
    split = Resident.of(images, rng.integers(classes, size=len(images)))
    return VisionTrainer(settings, split, split, tuple(map(str, range(classes))), device)


def our_update(task: VisionTrainer) -> Work:
    return update(task, task.settings.train)


def plain_update(task: VisionTrainer) -> Work:
    """An update of the task's ResNet9 in plain PyTorch.

    It is channels-last, as ours is, and keeps one batch, so it spends no time on augmentation.
    """
    s, classes, device = task.settings, task.about.outputs, task.device
    model = PlainResNet9(s.model.channels, classes, s.model.dropout, s.cnt.conditional)
    model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    rate, decay = task.rate(0, "model"), s.optim.weight_decay
    sgd = torch.optim.SGD(
        model.parameters(), rate, s.optim.momentum, weight_decay=decay, nesterov=True
    )
    with device:
        images = torch.randn(s.train.batch_size, 32, 32, 3).permute(0, 3, 1, 2)
        labels = torch.randint(classes, (len(images),))
        hint = 1 - torch.rand(len(images)), torch.randn(len(images), classes)

    def work() -> None:
        F.cross_entropy(model(images, hint if s.cnt.conditional else None), labels).backward()
        sgd.step()
        sgd.zero_grad()

    return work
