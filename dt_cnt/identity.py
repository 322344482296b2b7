"""When two runs are the same experiment: the same settings, data and model.

Naming, resuming, a study's skipping and a report's pooling all go by this.
"""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

from pydantic import BaseModel

from dt_cnt import config
from dt_cnt.config import Overlay
from dt_cnt.errors import UserError

# Settings that a run may change when it resumes, since they leave the experiment the same.
ADJUSTABLE = frozenset(
    {
        "name",
        *(f"train.{key}" for key in ("device", "threads", "compile", "cuda_graphs", "wandb")),
        *("train.fast", "train.tf32", "train.deterministic", "train.tensorboard", "eval.device"),
        *(f"train.{key}_every" for key in ("log", "validate", "checkpoint", "keep")),
        *(f"data.{key}" for key in ("kept_in", "prefetch", "workers")),
        *("data.path", "train.init_from"),  # they may move: fingerprints tell if they are the same
    }
)


@dataclass(frozen=True)
class Identity:
    task: str
    settings: Overlay  # without the adjustable ones
    data: str | None  # the fingerprint of its content; None until it has been read
    model: str | None = None  # of the user's own: its class and size
    model_fingerprint: str | None = None  # which runs of format 1 lack
    parts: str | None = None  # the fingerprints of the parts that its settings name
    start: str | None = None  # that of the weights that it started from

    @classmethod
    def of(cls, saved: dict[str, Any], schema: type[BaseModel]) -> Self:
        """Read it from a config.json. A setting that an older run lacks gets its default."""
        built = config.build(schema, config.flatten(saved["settings"]))
        values = config.flatten(built.model_dump(mode="json"))
        return cls(
            str(saved["task"]),
            {key: value for key, value in values.items() if key not in ADJUSTABLE},
            saved["data"]["fingerprint"] if "data" in saved else None,
            str(saved.get("model")) if saved.get("custom_model") else None,
            saved.get("model_fingerprint"),
            "".join(value for _, value in sorted(saved.get("parts", {}).items())) or None,
            saved.get("init_from", {}).get("sha256"),
        )

    def digest(self, keys: Iterable[str], data_path: str | None) -> str:
        """Return six digits for a folder's name.

        They cover the settings in `keys` alone, so that a command finds its run again after a
        preset has changed. They cover the data's path, and not its content, so that changed data
        is refused and does not quietly start a second run.
        """
        values = {key: self.settings[key] for key in keys if key in self.settings}
        model = self.model_fingerprint or self.model is not None
        more = filter(None, (self.parts, self.start))
        text = json.dumps([values | {"data.path": data_path}, model, *more], sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()[:6]

    def without_fingerprint(self) -> Self:
        return replace(self, model_fingerprint=None)

    def same_model(self, other: "Identity") -> bool:
        fingerprints = {self.model_fingerprint, other.model_fingerprint} - {None}
        return self.model == other.model and len(fingerprints) < 2

    def require(self, asked: "Identity", where: object) -> None:
        """Refuse to take this saved run for one that has other settings or another model."""
        for key in self.settings | asked.settings:
            if (was := self.settings.get(key)) != (now := asked.settings.get(key)):
                raise UserError(
                    f"{where} was started with {key} = {was}, not {now}. Choose another --out."
                )
        if self.parts != asked.parts:
            raise UserError(
                f"The code of your own part has changed since {where} was started. Undo the "
                "change, or choose another --out."
            )
        if self.start != asked.start:
            raise UserError(f"{where} was started from other weights. Choose another --out.")
        if not self.same_model(asked):
            was = f"another model ({self.model})" if self.model else "the built-in model"
            raise UserError(f"{where} was started with {was}. Choose another --out.")


def other_data(where: object, detail: object) -> UserError:
    return UserError(
        f"{where} was started on other data: {detail} Pass the same --data to resume it, or "
        "another --out."
    )
