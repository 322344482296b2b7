"""The recipes: `paper` for each experiment, and `quick` for minutes on two cores."""

from dt_cnt.config import Overlay, merged, method_overlay
from dt_cnt.vision.settings import RESNETS, VisionSettings, build

_UNAUGMENTED = {"data.flip": False, "data.pad": 0}  # a flip would change Sort-of-CLEVR's answers
_SHAPES = {
    **_UNAUGMENTED,
    "model.patch": 8,
    "paper.train.epochs": 200,
    "quick.model.channels": 8,
    "quick.model.stem": "stride3",
}
_PHOTOGRAPHS = {"paper.data.mixup": 1.0, "paper.train.epochs": 2000, "quick.model.name": "fastnet"}
_LARGE = {
    "paper.model.stem": "imagenet",
    "paper.model.patch": 16,
    "quick.data.size": 64,
    "quick.model.stem": "stride2",
    "quick.model.patch": 8,
    "quick.train.steps": 2000,
}

COMMON: Overlay = {
    "model.patch": 4,
    "paper.train.batch_size": 100,
    "paper.cnt.width": 512,
    "paper.cnt.init": "xavier",
    "paper.optim.conditional_gamma_to_one": True,
    "paper.optim.nesterov": True,
    "paper.optim.warmup": 0.1,  # so only a run of under 100 epochs warms up for under 10
    "paper.optim.max_warmup_epochs": 10,
    "quick.model.name": "resnet9",
    "quick.model.channels": 16,
    "quick.model.activation": "relu",  # torch's Mish would take a quarter of a CPU's update
    "quick.model.dropout": 0.0,
    "quick.cnt.width": 16,
    "quick.cnt.scale": 0.2,
    "quick.optim.schedule": "cosine",
    "quick.optim.warmup": 0.1,
    "quick.optim.weight_decay": 5e-4,
    "quick.train.batch_size": 64,
    "quick.train.steps": 3000,
    "quick.train.validate_every": 500,
}
TASKS: dict[str, Overlay] = {
    "shapes": _SHAPES,
    "hard-shapes": _SHAPES | {"quick.train.steps": 1500},
    "sort-of-clevr": {
        **_UNAUGMENTED,
        "model.patch": 15,
        "paper.train.epochs": 100,
        "quick.model.stem": "stride3",
        "quick.model.pool": "flatten",
        "quick.cnt.width": 32,
        "quick.optim.name": "adam",
        "quick.optim.lr": 2e-3,
        "quick.optim.warmup": 0.03,
        "quick.train.steps": 16_000,
        "quick.train.validate_every": 1000,
    },
    "fashion-mnist": {
        "paper.train.epochs": 200,
        "paper.data.pad": 2,
        "quick.data.pad": 0,  # three passes are too few to overfit
        "quick.data.flip": False,
        "quick.train.validate_every": 1000,
    },
    "cifar10": _PHOTOGRAPHS,
    "cifar100": _PHOTOGRAPHS,
    "tiny-imagenet": {
        **_PHOTOGRAPHS,
        "model.patch": 8,
        "paper.train.epochs": 1000,
        "quick.model.stem": "stride2",
    },
    "imagenet": _PHOTOGRAPHS | _LARGE,
    "folder": _PHOTOGRAPHS | _LARGE | {"paper.train.epochs": 200},
}
RESNET: Overlay = {"model.fast_dropout": True, "paper.model.head": "mlp"}
FASTNET: Overlay = {
    "model.activation": "gelu",
    "quick.model.channels": 32,
    "quick.data.alternate_flips": True,
    "quick.data.pad_min_epochs": 10,  # shifts slow learning, and a few epochs hardly overfit
    "quick.data.label_smoothing": 0.2,
    "quick.optim.name": "muon",
    "quick.optim.schedule": "linear",
    "quick.optim.warmup": 0.03,
    "quick.train.batch_size": 128,
    "quick.train.steps": 1400,
    "quick.train.validate_every": 200,
    "quick.eval.examples": 500,
}
# TinyImageNet has twice CIFAR's images, and this is three epochs of them.
FASTNET_ON_TINY_IMAGENET: Overlay = {"quick.train.steps": 2400, "quick.train.validate_every": 400}
MUON: Overlay = {"optim.lr": 0.025, "optim.momentum": 0.7, "optim.weight_decay": 0.2}
CAFFENET: Overlay = {"model.activation": "relu", "paper.model.channels": 32}
TRANSFORMER: Overlay = {
    "optim.name": "adam",
    "optim.weight_decay": 0.0,
    "paper.optim.lr": 1e-4,
    "paper.optim.schedule": "constant",
    "paper.optim.warmup": 0.0,
    "paper.train.batch_size": 64,
    "paper.cnt.width": 64,
    "quick.optim.lr": 1e-3,
    "quick.optim.grad_clip": 1.0,
    "quick.model.width": 64,
    "quick.model.hidden": 128,
    "quick.model.layers": 3,
}


def resolve(overlays: list[Overlay]) -> VisionSettings:
    """Apply the preset for the chosen task and model, then the user's overlays."""
    preset = build({k: v for k, v in merged(overlays, None).items() if k == "preset"}).preset
    task = build({k: v for k, v in merged(overlays, preset).items() if k == "task"}).task
    recipe = [COMMON, TASKS[task]]
    first = build(merged([*recipe, *overlays], preset))
    if first.model.name == "vit":
        recipe += [TRANSFORMER, {"quick.train.steps": 28_000} if task == "sort-of-clevr" else {}]
    elif first.model.name == "caffenet":
        recipe.append(CAFFENET)
    elif first.model.name == "fastnet":
        mirror = {"quick.eval.mirror": first.data.flip}
        recipe += [FASTNET, mirror, FASTNET_ON_TINY_IMAGENET if task == "tiny-imagenet" else {}]
        if task != "cifar10":  # 16 outputs are too few to tell 100 noisy classes apart
            recipe.append({"quick.cnt.width": 128})
    elif task == "sort-of-clevr":
        recipe.append({"model.activation": "relu"})
    if first.model.name in RESNETS:
        recipe.append(RESNET)
    if merged([*recipe, *overlays], preset).get("optim.name") == "muon":
        recipe.append(MUON)
    low_capacity = first.model.name == "resnet9" or first.model.channels <= 8
    if preset == "paper" and low_capacity and merged(recipe, preset).get("data.mixup"):
        recipe.append({"data.mixup": 0.5})
    recipe.append(method_overlay(merged(overlays, preset)))
    return build(merged([*recipe, *overlays, {"preset": preset}], preset))
