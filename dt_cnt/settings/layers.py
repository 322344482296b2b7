"""A run's settings come from three layers: the defaults, one preset file, and the user.

Each layer overrides the ones before it. A preset is a flat TOML file under dt_cnt/presets/.
"""

import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from dt_cnt import config
from dt_cnt.cnt.recipe import CNT_PLUS
from dt_cnt.config import Overlay
from dt_cnt.settings.common import RunSettings
from dt_cnt.settings.conditions import unmet_condition

S = TypeVar("S", bound=RunSettings)
PRESETS = Path(__file__).parents[1] / "presets"
Origins = dict[str, str]  # for each dotted key, the layer that set it; the rest are defaults


class Resolved(NamedTuple, Generic[S]):
    """What a task makes of the user's settings."""

    settings: S
    title: str  # the start of the run folder's automatic name
    chosen: Collection[str]  # the keys whose values go into that name's digest
    origins: Origins


def apply_layers(
    schema: type[S],
    preset_file: Path,
    user: Overlay,
    defaults: Mapping[str, Any] = {},
    preset_additions: Mapping[str, Overlay] = {},
) -> tuple[S, Origins]:
    """Return the validated settings, and the layer that set each.

    `defaults` has those that the schema cannot state, such as where the data was found.
    `preset_additions` has settings that count as part of the preset, by where they come from.
    """
    preset = schema.read(preset_file)
    cnt_plus = CNT_PLUS if user.get("cnt.method") == "cnt-plus" else {}
    layers = {
        "default": dict(defaults),
        f"preset {preset_file.parent.name}/{preset_file.name}": preset,
        **{f"preset ({source})": values for source, values in preset_additions.items()},
        "user (--method cnt-plus)": config.flatten({"cnt": cnt_plus}),
        "user": user,
    }
    values = config.merged(layers.values(), None)
    origins = {key: name for name, layer in layers.items() for key in layer if key in values}
    return config.build(schema, values), origins


def explain(settings: RunSettings, origins: Origins) -> dict[str, dict[str, Any]]:
    """Return each setting's value, the layer that set it, and whether the run uses it."""
    return {
        key: {
            "value": value,
            "layer": origins.get(key, "default"),
            "used": unmet_condition(settings, key) is None,
        }
        for key, value in config.flatten(settings.model_dump(mode="json")).items()
    }


def format_explanation(explained: dict[str, dict[str, Any]]) -> str:
    """Return --dry-run's table. Values are written as --set reads them."""
    lines = [f"{'setting':<26} {'value':<20} set by"]
    for key, row in explained.items():
        value = "none" if row["value"] is None else json.dumps(row["value"], ensure_ascii=False)
        note = "" if row["used"] else " (unused in this run)"
        lines.append(f"{key:<26} {value:<20} {row['layer']}{note}")
    return "\n".join(lines)
