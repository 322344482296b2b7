"""Write docs/settings.md from the classes that define the settings.

Run it as `python docs/write_settings.py`. A setting's description is its field's comment.
"""

import ast
import inspect
import json
import textwrap
from collections.abc import Iterator, Mapping
from dataclasses import is_dataclass
from itertools import takewhile
from pathlib import Path
from typing import Any

from pydantic import AfterValidator, BaseModel, TypeAdapter

from dt_cnt.algos.registry import CLASSES
from dt_cnt.cnt import recipe
from dt_cnt.envs.atari.settings import AtariSettings
from dt_cnt.envs.gym.settings import GymSettings
from dt_cnt.settings import algorithms, common, rl
from dt_cnt.settings.conditions import conditions_of
from dt_cnt.training.collector.settings import DqnSettings
from dt_cnt.vision import settings as vision

PAGE = Path(__file__).with_name("settings.md")
INTRODUCTION = """\
# Settings

<!-- Generated: edit the comments in the code, then run `python docs/write_settings.py`. -->

This page lists every setting. Change one with `--set name=value`, in a config file, or with its
flag if it has one. The value `none` unsets a setting. The default shown here applies where
[the preset](training.md#presets) does not set another value, and `--dry-run` prints the values
that a given command would use.

A run refuses a setting that you give and that it would ignore, so each entry says when it applies.
Your own model, encoder, loss or algorithm can read any `model` setting, so naming such a plugin
lifts most of the conditions in that section.

**To add a setting,** add a field with a comment above it to the file that is linked under the
section's heading, and read the field where you need it. `--set`, config files, studies and
`--dry-run` then know it. Run `python docs/write_settings.py` to update this page. If the new
default changes what runs do, give saved runs the old behaviour in
[`upgrade.py`](../dt_cnt/upgrade.py)."""
TYPES = {"integer": "integer", "number": "number", "string": "string", "boolean": "`true`, `false`"}
BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}


def descriptions(cls: type) -> dict[str, str]:
    """Return the comment above or beside each field that the class itself declares."""
    source = textwrap.dedent(inspect.getsource(cls))
    lines, comments = [line.strip() for line in source.splitlines()], {}
    for node in ast.parse(source).body[0].body:
        if isinstance(node, ast.AnnAssign):
            above = takewhile(lambda line: line.startswith("#"), lines[node.lineno - 2 :: -1])
            beside = lines[node.end_lineno - 1].partition("  # ")[2]
            comments[node.target.id] = " ".join(line[2:] for line in [*above][::-1]) or beside
    return comments


def values_text(schema: dict[str, Any]) -> str:
    """Describe the values that a JSON schema allows."""
    if "anyOf" in schema:
        return ", or ".join(map(values_text, schema["anyOf"]))
    if "enum" in schema:
        return ", ".join(f"`{choice}`" for choice in schema["enum"])
    if schema["type"] == "array":
        items = schema.get("prefixItems") or [schema["items"]]
        size = f"{len(items)} " if "prefixItems" in schema else ""
        return f"list of {size}{TYPES[items[0]['type']]}s"
    bounds = [f"{sign} {schema[key]:,.10g}" for key, sign in BOUNDS.items() if key in schema]
    kind = (TYPES | {"null": "`none`", "object": "table"})[schema["type"]]
    if {"minimum", "maximum"} <= schema.keys():
        return f"{kind} from {schema['minimum']:,.10g} to {schema['maximum']:,.10g}"
    return f"{kind} {' and '.join(bounds)}".strip()


def allowed_values(cls: Any, name: str, schema: dict[str, Any]) -> str:
    if cls is recipe.Recipe and name in recipe._RANGES:
        low, high = recipe._RANGES[name]
        high = common.MAX_CNT_WIDTH if name == "width" else high  # training's limit is the lower
        schema = schema | {"minimum": low, "maximum": high}
    for item in cls.model_fields[name].metadata if issubclass(cls, BaseModel) else ():
        if isinstance(item, AfterValidator):  # it takes a built-in name or a plugin
            return ", ".join(f"`{choice}`" for choice in (*item.func.args[0], "MODULE:OBJECT"))
    return values_text(schema)


def applies(conditions: list[Any]) -> str:
    return f" only if {' and '.join(one.description for one in conditions)}."


def table(cls: Any, section: str, root: Any, aliases: Mapping[str, str]) -> Iterator[str]:
    """Yield the lines for the fields of one class. `root` is the task's whole schema."""
    prefix = f"{section}." if section else ""
    shared = conditions_of(root, prefix) if section else []
    path = Path(inspect.getfile(cls)).relative_to(Path(common.__file__).parents[2])
    note = f"These are defined in [`{path}`](../{path})."
    if shared:
        exempt = "".join(f"Except for `{prefix}{name}`, t" for name in shared[0].exempt)
        note += f" {exempt or 'T'}hey apply{applies(shared)}"
    yield from (note, "", "| setting | values | default | meaning |", "|---|---|---|---|")
    properties = TypeAdapter(cls).json_schema()["properties"]
    classes = [base for base in cls.__mro__ if base.__module__.startswith("dt_cnt")]
    for owner in classes if section else [cls]:  # a task's inherited settings are listed once
        for name, description in descriptions(owner).items():
            schema, key = properties.get(name), prefix + name
            if schema is None or "$ref" in schema:  # a class variable, or a section
                continue
            flags = [alias.replace("_", "-") for alias in aliases if aliases[alias] == key]
            flags += [name.replace("_", "-")] if not section and aliases else []
            label = ", ".join([f"`{key}`", *(f"`--{flag}`" for flag in flags)])
            default = json.dumps(schema["default"]).replace("null", "none").strip('"')
            if own := [one for one in conditions_of(root, key) if one not in shared]:
                description += f" It applies{applies(own)}"
            values, description = allowed_values(cls, name, schema), description.replace("|", r"\|")
            yield f"| {label} | {values} | `{default}` | {description} |"


def sections(root: Any) -> Iterator[tuple[str, type]]:
    """Yield the sections that the class itself declares."""
    for name in descriptions(root):
        inner = getattr(root.model_fields.get(name), "annotation", None)
        if is_dataclass(inner) or (isinstance(inner, type) and issubclass(inner, BaseModel)):
            yield name, inner


def page() -> str:
    lines = [INTRODUCTION]

    def add(heading: str, cls: type, section: str, root: Any, aliases: Mapping[str, str]) -> None:
        lines.extend(["", heading, "", *table(cls, section, root, aliases)])

    def add_sections(root: Any, aliases: Mapping[str, str], suffix: str = "") -> None:
        for name, cls in sections(root):
            add(f"### `{name}`{suffix}", cls, name, root, aliases)

    add("## Every task", common.RunSettings, "", common.RunSettings, common.RunSettings.aliases)
    add_sections(common.RunSettings, common.RunSettings.aliases)
    add("## Atari", AtariSettings, "", AtariSettings, rl.RlSettings.aliases)
    add("## Gymnasium", GymSettings, "", GymSettings, rl.RlSettings.aliases)
    lines.extend(["", "## Atari and Gymnasium"])
    add_sections(rl.RlSettings, rl.RlSettings.aliases, " in RL")
    lines.extend(["", "## The algorithms"])
    for name in algorithms.SECTIONS:
        if name in CLASSES:
            add(f"### `{name}`", CLASSES[name].Settings, name, rl.RlSettings, {})
    plugin = "A [plugin algorithm](own-idea.md#an-algorithm) defines this section itself."
    lines.extend(["", f"### `{algorithms.PLUGIN_SECTION}`", "", plugin])
    add(
        "## Vision", vision.VisionSettings, "", vision.VisionSettings, vision.VisionSettings.aliases
    )
    add_sections(vision.VisionSettings, vision.VisionSettings.aliases, " in vision")
    add("## The DQN of `prepare-data collect`", DqnSettings, "", DqnSettings, {})
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
