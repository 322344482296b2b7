"""Starting a run from another run's weights."""

import hashlib
import json
from typing import Any

import torch
from torch import Tensor, nn

from dt_cnt import config
from dt_cnt.cnt.adapter import CntModel
from dt_cnt.cnt.embedding import HintEmbedding
from dt_cnt.cnt.norms import Modulation
from dt_cnt.config import Overlay
from dt_cnt.engine import checkpoints
from dt_cnt.errors import UserError
from dt_cnt.progress import say
from dt_cnt.runs import model_file
from dt_cnt.settings.common import PLUGIN_FLAGS, RunSettings

FREE = "model.dropout", "model.input_noise", "model.units"  # these shape no weight
SHAPING = ("width", "features", "norms")  # of CNT's settings


class Start:
    """The model that --init-from names."""

    def __init__(self, source: str, task: str) -> None:
        self.path = model_file(source)
        self.weights, self.card = checkpoints.load_model(self.path)
        if self.card.get("task") != task:
            raise UserError(f"--init-from {source} is no {task} run.")
        self.conditional = self.card["cnt"].get("method") != "baseline"

    def _settings(self) -> Overlay:
        cnt = {key: self.card["cnt"][key] for key in SHAPING if key in self.card["cnt"]}
        return config.flatten({"model": self.card["model"], "cnt": cnt if self.conditional else {}})

    def overlay(self) -> Overlay:
        """Return the settings that the new run inherits. It must name any own part itself."""
        settings = {key: value for key, value in self._settings().items() if key != "model.units"}
        return {k: v for k, v in settings.items() if k not in PLUGIN_FLAGS or ":" not in str(v)}

    def check(self, settings: RunSettings) -> None:
        asked = config.flatten(settings.model_dump(mode="json"))
        if self.conditional and not settings.cnt.conditional:
            raise UserError(f"{self.path} has CNT, so pass --method {self.card['cnt']['method']}.")
        for key, value in self._settings().items():
            own = key in PLUGIN_FLAGS and ":" in str(value)
            if own and key not in settings.plugins():
                raise UserError(
                    f"{self.path} has a part of your own. Pass {PLUGIN_FLAGS[key]} too."
                )
            if asked.get(key) != value and not own and key not in FREE:
                raise UserError(
                    f"{self.path} has {key} = {value}, not {asked.get(key)}. Leave that setting "
                    "out, or --init-from."
                )

    def described(self) -> dict[str, Any]:
        """Return a hash of the weights, a label that runs from other seeds share, and its units."""
        shared = {key: value for key, value in self.card.items() if key != "compute"}
        recipe = hashlib.sha256(json.dumps(shared, sort_keys=True).encode()).hexdigest()[:6]
        label = f"{self.card['cnt'].get('method')} at {self.card.get('update')} {recipe}"
        units = {key: self.card[key] for key in ("environment", "action_range") if key in self.card}
        return {"sha256": checkpoints.checksum(self.weights, ""), "label": label, "units": units}

    @torch.no_grad()
    def load_into(self, model: nn.Module) -> None:
        """Conditioning that the source lacks starts at zero, so the outputs are the source's."""
        model, left, fresh = checkpoints.unwrapped(model), dict(self.weights), []
        modules = dict(model.named_modules(remove_duplicate=False))
        of_cnt = [f"{n}." for n, m in modules.items() if isinstance(m, HintEmbedding | Modulation)]
        wrappers = [
            f"{name}.".lstrip(".") for name, m in modules.items() if isinstance(m, CntModel)
        ]
        # A layer that scales its inputs by the data's statistics may find the old ones unusable.
        scaling: dict[str, Any] = {name: m for name, m in modules.items() if hasattr(m, "refit")}
        measured = {
            name: {key: x.clone() for key, x in m.named_buffers()} for name, m in scaling.items()
        }
        for key, tensor in model.state_dict().items():
            bare = (
                w + key.removeprefix(f"{w}net.") for w in wrappers if key.startswith(f"{w}net.")
            )
            old = next((left.pop(name) for name in (key, *bare) if name in left), None)
            if isinstance(modules[key.rpartition(".")[0]], Modulation):
                tensor.zero_()
                if old is not None:  # a question's columns follow the hint's
                    tensor[:, -old.shape[1] :] = old
            elif old is None:
                if not key.startswith(tuple(of_cnt)):
                    raise UserError(f"{self.path} does not fit this model: it has no {key}.")
            elif (fitted := _fitted(key, old, tensor)) is not None:
                tensor.copy_(fitted)
            else:
                fresh.append(key)
        if left:
            raise UserError(
                f"{self.path} does not fit this model, which has no {next(iter(left))}."
            )
        say(f"Starting from the weights of {self.path}.")
        if refitted := [name for name, m in scaling.items() if m.refit(**measured[name])]:
            say(f"This data lies elsewhere, so these are scaled anew: {', '.join(refitted)}.")
        if fresh:
            say(
                f"These have another shape for this data, so they start afresh: {', '.join(fresh)}."
            )


def _fitted(key: str, old: Tensor, new: Tensor) -> Tensor | None:
    if key.rpartition(".")[2] == "times" and old.shape[1:] == new.shape[1:]:
        return old[torch.arange(len(new)).clamp(max=len(old) - 1)]  # as play reads past its end
    return old if old.shape == new.shape else None
