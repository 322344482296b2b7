"""When a setting applies. A run refuses a setting that the user gave and that it would ignore.

A field states its conditions in its type, as in `heads: Annotated[int, TRANSFORMER]`. The same
conditions appear in --dry-run's output and in docs/settings.md.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from dt_cnt.errors import UserError


@dataclass(frozen=True)
class OnlyIf:
    """A condition on a field. On a section, it is a condition on all of the section's settings."""

    description: str  # completes the sentence "It applies only if ..."
    # Takes the run's settings and the data's traits, such as {"images": False}. The traits are
    # empty until the data is read. In doubt, it must hold: a wrong refusal is worse than none.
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


def unmet_condition(settings: Any, key: str, data: Mapping[str, bool] = {}) -> str | None:
    """Describe why the run ignores this setting, or return None if the setting applies."""
    conditions = conditions_of(type(settings), key)
    return next((one.description for one in conditions if not one.holds(settings, data)), None)


def refuse_unused(settings: Any, origins: Mapping[str, str], data: Mapping[str, bool] = {}) -> None:
    """Refuse a setting that the run would ignore, if the user gave it directly."""
    if settings.allow_unused:
        return
    for key, layer in origins.items():
        if layer == "user" and (condition := unmet_condition(settings, key, data)):
            raise UserError(
                f"This run would ignore {key}, which applies only if {condition}. "
                "Leave it out, or pass --allow-unused."
            )
