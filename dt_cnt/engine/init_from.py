"""Starting a run from another run's weights."""

import hashlib
import json
from typing import Any

import torch
from torch import nn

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

MAY_DIFFER = "model.dropout", "model.input_noise", "model.units"  # they change no weight's shape
CNT_SIZES = ("width", "features", "norms")  # the CNT settings that do


class InitialWeights:
    """The model that --init-from names."""

    def __init__(self, source: str, task: str) -> None:
        self.path = model_file(source)
        self.weights, self.card = checkpoints.load_model(self.path)
        if self.card.get("task") != task:
            raise UserError(f"--init-from {source} is no {task} run.")
        self.conditional = self.card["cnt"].get("method") != "baseline"

    def _settings(self) -> Overlay:
        cnt = {key: self.card["cnt"][key] for key in CNT_SIZES if key in self.card["cnt"]}
        return config.flatten({"model": self.card["model"], "cnt": cnt if self.conditional else {}})

    def overlay(self) -> Overlay:
        """Return the settings that the new run inherits. The user must name plugins again."""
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
                    f"{self.path} was trained with a plugin. Pass {PLUGIN_FLAGS[key]} too."
                )
            if asked.get(key) != value and not own and key not in MAY_DIFFER:
                raise UserError(
                    f"{self.path} has {key} = {value}, not {asked.get(key)}. Leave that setting "
                    "out, or --init-from."
                )

    def described(self) -> dict[str, Any]:
        """Return a hash of the weights, a label that runs from other seeds share, and its units."""
        shared = {key: value for key, value in self.card.items() if key != "compute"}
        checksum = checkpoints.checksum(self.weights, "")
        if self.card.get("update") == 0:  # imported, so its card does not say how it was trained
            shared["weights"] = checksum
        recipe = hashlib.sha256(json.dumps(shared, sort_keys=True).encode()).hexdigest()[:6]
        label = f"{self.card['cnt'].get('method')} at {self.card.get('update')} {recipe}"
        units = {key: self.card[key] for key in ("environment", "action_range") if key in self.card}
        return {"sha256": checksum, "label": label, "units": units}

    @torch.no_grad()
    def load_into(self, model: nn.Module, card: dict[str, Any]) -> None:
        """Copy the weights into the model that `card` describes.

        CNT layers that the source lacks start at zero, and change nothing.
        """
        model, unused, fresh = checkpoints.unwrapped(model), dict(self.weights), []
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
            unwrapped_names = (
                w + key.removeprefix(f"{w}net.") for w in wrappers if key.startswith(f"{w}net.")
            )
            old = next(
                (unused.pop(name) for name in (key, *unwrapped_names) if name in unused), None
            )
            owner, _, name = key.rpartition(".")
            resize = getattr(modules[owner], "resized_weight", lambda name, old: old)
            if isinstance(modules[owner], Modulation):
                tensor.zero_()
                if old is not None:  # a question's columns follow the hint's
                    tensor[:, -old.shape[1] :] = old
            elif old is None:
                if not key.startswith(tuple(of_cnt)):
                    raise UserError(f"{self.path} does not fit this model: it has no {key}.")
            elif (old := resize(name, old)).shape == tensor.shape:
                tensor.copy_(old)
            else:
                fresh.append(key)
        if unused:
            raise UserError(
                f"{self.path} does not fit this model, which has no {next(iter(unused))}."
            )
        say(f"Starting from the weights of {self.path}.")
        games = {about.get("environment", {}).get("game") for about in (self.card, card)}
        if refitted := [
            name
            for name, m in scaling.items()
            if m.refit(other_game=len(games) > 1, **measured[name])
        ]:
            say(f"This data has other statistics, so these are rescaled: {', '.join(refitted)}.")
        if fresh:
            say(
                f"These have another shape for this data, so they start afresh: {', '.join(fresh)}."
            )
