"""When a setting applies. A run refuses a setting that the user gave and that it would ignore.

A field states its condition in its type, as in `heads: Annotated[int, TRANSFORMER]`. The same
conditions appear in --dry-run's output and in docs/settings.md.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel

from dt_cnt import config


@dataclass(frozen=True)
class OnlyIf:
    """A condition on a field. On a section, it holds for all of the section's settings."""

    description: str  # completes the sentence "It applies only if ..."
    # Takes the run's settings and the data's traits. A trait that is not known yet is missing, and
    # the condition must then hold: a wrong refusal is worse than a missed one.
    holds: Callable[[Any, Mapping[str, bool]], object]
    exempt: tuple[str, ...] = ()  # the settings of a section that apply regardless


def conditions_of(schema: Any, key: str) -> list[OnlyIf]:
    """Return the conditions on a dotted key: those of its section, then those of its field."""
    name, _, rest = key.partition(".")
    if name in getattr(schema, "open_sections", ()):
        return [schema.open_sections[name]]
    if (field := getattr(schema, "model_fields", {}).get(name)) is None:
        return []
    stated = [item for item in field.metadata if isinstance(item, OnlyIf)]
    return [one for one in stated if rest not in one.exempt] + conditions_of(field.annotation, rest)


def unused_settings(settings: BaseModel, data_traits: Mapping[str, bool]) -> dict[str, str]:
    """Return the keys that this run ignores, each with the condition that it does not meet."""
    unused: dict[str, str] = {}
    for key in config.flatten(settings.model_dump()):
        for condition in conditions_of(type(settings), key):
            if not condition.holds(settings, data_traits):
                unused.setdefault(key, condition.description)
    return unused
