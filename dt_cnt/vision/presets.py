"""Choosing a vision run's preset file, and the defaults that depend on its data set or model."""

from pathlib import Path
from typing import NamedTuple

from dt_cnt.config import Overlay, build_some, merged
from dt_cnt.settings.layers import PRESETS, Resolved, apply_layers
from dt_cnt.vision.settings import GENERATED, RESNETS, STREAMED, VisionSettings


class DataSetDefaults(NamedTuple):
    """The defaults that suit one data set under one preset. A preset file overrides them."""

    model: str
    stem: str
    patch: int
    length: int  # in epochs for `paper`, and in updates for `quick`
    pad: int = 0  # where images may be shifted, they may also be flipped
    validate_every: int = 500


DATA_SETS = {
    ("paper", "shapes"): DataSetDefaults("resnet18", "plain", 8, 200),
    ("paper", "hard-shapes"): DataSetDefaults("resnet18", "plain", 8, 200),
    ("paper", "sort-of-clevr"): DataSetDefaults("resnet18", "plain", 15, 100),
    ("paper", "fashion-mnist"): DataSetDefaults("resnet18", "plain", 4, 200, pad=2),
    ("paper", "cifar10"): DataSetDefaults("resnet18", "plain", 4, 2000, pad=4),
    ("paper", "cifar100"): DataSetDefaults("resnet18", "plain", 4, 2000, pad=4),
    ("paper", "tiny-imagenet"): DataSetDefaults("resnet18", "plain", 8, 1000, pad=4),
    ("paper", "imagenet"): DataSetDefaults("resnet18", "imagenet", 16, 2000, pad=4),
    ("paper", "folder"): DataSetDefaults("resnet18", "imagenet", 16, 200, pad=4),
    ("quick", "shapes"): DataSetDefaults("resnet9", "stride3", 8, 3000),
    ("quick", "hard-shapes"): DataSetDefaults("resnet9", "stride3", 8, 1500),
    ("quick", "sort-of-clevr"): DataSetDefaults("resnet9", "stride3", 15, 16_000, 0, 1000),
    ("quick", "fashion-mnist"): DataSetDefaults("resnet9", "plain", 4, 3000, 0, 1000),
    ("quick", "cifar10"): DataSetDefaults("fastnet", "plain", 4, 3000, pad=4),
    ("quick", "cifar100"): DataSetDefaults("fastnet", "plain", 4, 3000, pad=4),
    ("quick", "tiny-imagenet"): DataSetDefaults("fastnet", "stride2", 8, 3000, pad=4),
    ("quick", "imagenet"): DataSetDefaults("fastnet", "stride2", 8, 2000, pad=4),
    ("quick", "folder"): DataSetDefaults("fastnet", "stride2", 8, 2000, pad=4),
}
# A learning rate suits one optimiser, so choosing another than the preset's also changes the rate.
USUAL_RATES = {"sgd": 0.1, "adam": 1e-3, "muon": 0.025}
# Changing to or from Muon also changes these settings.
TO_MUON: Overlay = {"optim.momentum": 0.7, "optim.weight_decay": 0.2}
FROM_MUON: Overlay = {
    "optim.lr": USUAL_RATES["sgd"],  # a plugin gets this rate, as it does with the ResNets
    "optim.full_rate_steps": None,
    "optim.momentum": 0.9,
    "optim.weight_decay": 5e-4,
}


def preset_file(model: str, preset: str, task: str) -> Path:
    """Return the most specific file in dt_cnt/presets/vision/ that there is for a run."""
    task = task.removeprefix("hard-")
    names = f"{model}-{preset}-{task}", f"{model}-{preset}", f"{preset}-{task}", preset
    files = {path.stem: path for path in (PRESETS / "vision").iterdir()}
    return next(files[name] for name in names if name in files)


def _defaults(preset: str, user: Overlay) -> Overlay:
    """Return the defaults that depend on the data set and the model that the user chose."""
    deciding = "task", "model.name", "model.channels", "data.flip"
    chosen = build_some(VisionSettings, user, deciding)
    data_set = DATA_SETS[preset, chosen.task]
    model = chosen.model.name if "model.name" in user else data_set.model
    flip = chosen.data.flip if "data.flip" in user else data_set.pad > 0
    defaults = {
        "preset": preset,
        "task": chosen.task,
        "data.flip": flip,
        "data.pad": data_set.pad,
        "model.name": model,
        "model.stem": data_set.stem,
        "model.patch": data_set.patch,
        "model.fast_dropout": model in RESNETS,
        "train.epochs" if preset == "paper" else "train.steps": data_set.length,
        "train.validate_every": data_set.validate_every,
        "eval.mirror": flip and (model, preset) == ("fastnet", "quick"),
    }
    if preset == "quick" and chosen.task in STREAMED:
        defaults["data.size"] = 64
    if preset == "paper" and chosen.task not in (*GENERATED, "fashion-mnist"):
        low_capacity = model == "resnet9" or chosen.model.channels <= 8
        defaults["data.mixup"] = 0.5 if low_capacity else 1.0  # as in the paper
    return defaults


def _for_optimiser(chosen: str, presets_own: str) -> Overlay:
    """Return the settings that change when the user replaces the preset's optimiser."""
    if chosen == presets_own:
        return {}
    changes = TO_MUON if chosen == "muon" else FROM_MUON if presets_own == "muon" else {}
    return changes | ({"optim.lr": USUAL_RATES[chosen]} if chosen in USUAL_RATES else {})


def resolve_layers(overlays: list[Overlay]) -> Resolved[VisionSettings]:
    """Apply the defaults, then the preset file, then the user's overlays."""
    preset = build_some(VisionSettings, merged(overlays, None), ["preset"]).preset
    user = merged(overlays, preset)
    defaults = _defaults(preset, user)
    task, model = defaults["task"], defaults["model.name"]
    file, additions = preset_file(model, preset, task), {}
    if optimiser := user.get("optim.name"):
        presets_own = VisionSettings.read(file)["optim.name"]
        additions[f"for --optimiser {optimiser}"] = _for_optimiser(str(optimiser), presets_own)
    if "optim.lr" in user:  # a rate that the user chose is used in a run of any length
        additions["for a given optim.lr"] = {"optim.full_rate_steps": None}
    settings, origins = apply_layers(VisionSettings, file, user, defaults, additions)
    return Resolved(settings, f"{task}-{model}-{settings.cnt.method}", {"task", *user}, origins)


def resolve(overlays: list[Overlay]) -> VisionSettings:
    return resolve_layers(overlays).settings
