"""Two runs are the same experiment if they have the same settings, data and user's code.

Naming, resuming, a study's skipping and a report's pooling all use this identity. The data is
compared in experiment.py, and source_files.py makes the fingerprints of the code.
"""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

from pydantic import BaseModel

from dt_cnt import config
from dt_cnt.config import Overlay
from dt_cnt.errors import UserError

# Settings that a run may change when it resumes, since they leave the experiment the same.
ADJUSTABLE = frozenset(
    {
        *("name", "allow_unused"),
        *(f"train.{key}" for key in ("device", "threads", "compile", "cuda_graphs", "wandb")),
        *("train.fast", "train.tf32", "train.deterministic", "train.tensorboard", "eval.device"),
        *(f"train.{key}_every" for key in ("log", "validate", "checkpoint", "keep")),
        *(f"data.{key}" for key in ("kept_in", "prefetch", "workers")),
        # Files may move, since their fingerprints tell whether they are the same.
        *("data.path", "data.more", "train.init_from"),
    }
)


@dataclass(frozen=True)
class Identity:
    task: str
    settings: Overlay  # without the adjustable ones
    model: str | None = None  # for a model that was passed as an object, its class and size
    code: str | None = None  # the fingerprints of that model, the plugins and the environment
    start: str | None = None  # the fingerprint of the initial weights

    @classmethod
    def of(cls, saved: dict[str, Any], schema: type[BaseModel]) -> Self:
        """Read it from a config.json."""
        built = config.build(schema, config.flatten(saved["settings"]))
        values = config.flatten(built.model_dump(mode="json"))
        parts = (value for _, value in sorted(saved.get("parts", {}).items()))
        return cls(
            str(saved["task"]),
            {key: value for key, value in values.items() if key not in ADJUSTABLE},
            str(saved.get("model")) if saved.get("custom_model") else None,
            saved.get("model_fingerprint", "") + "".join(parts) or None,
            saved.get("first_weights", "") + saved.get("init_from", {}).get("sha256", "") or None,
        )

    def digest(self, keys: Iterable[str], data_path: str | None) -> str:
        """Return six digits for a folder's name.

        They cover the settings in `keys` alone, so that a command finds its run again after a
        preset has changed. They cover the data's path, and not its content, so that changed data
        is refused and does not quietly start a second run.
        """
        values = {key: self.settings[key] for key in keys if key in self.settings}
        more = [self.model is not None, *filter(None, (self.code, self.start))]
        text = json.dumps([values | {"data.path": data_path}, *more], sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()[:6]

    def require(self, asked: "Identity", where: object) -> None:
        """Refuse to take this saved run for one that has other settings, code or first weights."""
        for key in self.settings | asked.settings:
            if (was := self.settings.get(key)) != (now := asked.settings.get(key)):
                raise UserError(
                    f"{where} was started with {key} = {was}, not {now}. Choose another --out."
                )
        if self.model != asked.model:
            was = f"another model ({self.model})" if self.model else "the built-in model"
            raise UserError(f"{where} was started with {was}. Choose another --out.")
        if self.code != asked.code:
            what = "with another model, or your code" if self.model else "and your own code"
            raise UserError(
                f"{where} was started {what} has changed since. Undo the change, or choose "
                "another --out."
            )
        if self.start != asked.start:
            how = "Seed the model as then" if self.model else "Name those"
            raise UserError(
                f"{where} was started from other weights. {how}, or choose another --out."
            )


def other_data(where: object, detail: object) -> UserError:
    return UserError(
        f"{where} was started on other data: {detail} Pass the same --data to resume it, or "
        "another --out."
    )
