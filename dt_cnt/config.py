"""Reading, combining and validating settings. dt_cnt/settings/ defines the settings themselves.

An overlay is a flat mapping of dotted keys, such as {"optim.lr": 1e-3}. The user's layer of
settings is a list of overlays (--config, each --set, the other flags), and later ones win.
"""

import ast
import json
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from dt_cnt.errors import UserError, suggestion
from dt_cnt.files import read_text

PRESET_NAMES = ("quick", "paper", "demos")
COMMAND_OPTIONS = ("out", "dry_run")  # they are given like settings, but a run does not keep them
Overlay = dict[str, Any]
S = TypeVar("S", bound=BaseModel)


def flatten(nested: Mapping[str, Any], prefix: str = "") -> Overlay:
    flat: Overlay = {}
    for key, value in nested.items():
        name = prefix + str(key).replace("-", "_")
        flat |= flatten(value, f"{name}.") if isinstance(value, Mapping) else {name: value}
    return flat


def read_toml(path: Path) -> Overlay:
    try:
        return flatten(tomllib.loads(read_text(path)))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UserError(f"{path} is not valid TOML: {error}.") from None


def parse_value(text: str) -> Any:
    """Read a value as TOML or Python writes it. A bare word is a string, and `none` is None."""
    with suppress(tomllib.TOMLDecodeError):
        return tomllib.loads(f"value = {text}")["value"]
    with suppress(ValueError, SyntaxError, TypeError):  # as a string, `False` would count as true
        return json.loads(json.dumps(ast.literal_eval(text)))
    return {"none": None, "true": True, "false": False}.get(text.lower(), text)


def parse_assignment(text: str) -> Overlay:
    """Read one `section.key=value` of --set."""
    key, equals, value = (part.strip() for part in text.partition("="))
    if not key or not equals:
        raise UserError(f"--set takes section.key=value, such as optim.lr=1e-3, not {text!r}.")
    return flatten({key: parse_value(value)})


def setting_names(schema: type[BaseModel]) -> list[str]:
    """Return the schema's dotted keys. One that ends in `.*` stands for any key under it."""
    names = [f"{name}.*" for name in getattr(schema, "open_sections", ())]
    for name, field in schema.model_fields.items():
        inner = field.annotation
        if isinstance(inner, type) and issubclass(inner, BaseModel):
            names += [f"{name}.{key}" for key in setting_names(inner)]
        elif is_dataclass(inner):
            names += [f"{name}.{part.name}" for part in fields(inner)]
        else:
            names += [name, f"{name}.*"] if name.endswith("args") else [name]
    return names


def check_names(keys: Iterable[str], known: Iterable[str], where: str = "") -> None:
    known = list(known)
    open_ended = tuple(name[:-1] for name in known if name.endswith(".*"))
    for key in keys:
        if key not in known and not key.startswith(open_ended):
            misplaced = [name for name in known if name.split(".")[-1] == key.split(".")[-1]]
            advice = f" Did you mean {misplaced[0]}?" if misplaced else suggestion(key, known)
            raise UserError(f"Unknown setting {key!r}{where}.{advice}")


def normalise(schema: Any, given: Mapping[str, Any], where: str = "") -> Overlay:
    """Turn flag names and nested tables into dotted keys, and refuse unknown ones.

    Keys under a preset's name, such as `quick.`, keep that prefix, and apply only with that preset.
    """
    overlay: Overlay = {}
    known = [*setting_names(schema), *schema.aliases, *COMMAND_OPTIONS, "policies", "critic"]
    for full_key, value in flatten(given).items():
        preset, _, key = full_key.partition(".")
        prefix, key = (f"{preset}.", key) if preset in PRESET_NAMES and key else ("", full_key)
        if key == "cnt" and isinstance(value, bool):
            key, value = "method", "cnt" if value else "baseline"
        if key == "dry_run" and not isinstance(value, bool):
            raise UserError(f"dry_run takes true or false, not {value!r}.")
        check_names([key], known, where)
        key = prefix + schema.aliases.get(key, key)
        if key in overlay and overlay[key] != value:
            raise UserError(f"{key} is set twice{where}: to {overlay[key]!r} and to {value!r}.")
        overlay[key] = str(value) if isinstance(value, Path) else value
    return overlay


def merged(overlays: Iterable[Overlay], preset: str | None) -> Overlay:
    """Combine overlays. Within each, the keys under this preset's name override the plain ones."""
    result: Overlay = {}
    prefix = f"{preset}."
    for overlay in overlays:
        keys = {k: v for k, v in overlay.items() if k.split(".")[0] not in PRESET_NAMES}
        keys |= {k.removeprefix(prefix): v for k, v in overlay.items() if k.startswith(prefix)}
        if "train.epochs" in keys:  # otherwise an earlier number of updates would override it
            result.pop("train.steps", None)
        result |= keys
    return result


def for_policy(overlays: list[Overlay]) -> list[Overlay]:
    """Turn --critic into a policy, and drop each overlay whose `policies` omit the policy."""
    user = merged(overlays, None)
    policy = user.get("model.policy", "dt")
    if user.get("critic"):
        if policy not in ("dt", "bc", "critic"):
            raise UserError(f"--critic is for --policy dt and bc, not {policy}.")
        policy = "critic"
        overlays = [*overlays, {"model.policy": policy}]
    applicable = []
    for overlay in overlays:
        listed = overlay.get("policies", [policy])
        if not isinstance(listed, list | tuple):
            raise UserError(f'policies takes a list, such as ["dt", "bc"], not {listed!r}.')
        # A file for dt or bc is for its chunked form too.
        if policy in listed or str(policy).removeprefix("chunked-") in listed:
            applicable.append({k: v for k, v in overlay.items() if k not in ("policies", "critic")})
    return applicable


def label(key: str, schema: Any) -> str:
    """Name a setting in a message, with its flag if it has one."""
    flags = [name for name, target in getattr(schema, "aliases", {}).items() if target == key]
    return f"{key} (--{flags[0].replace('_', '-')})" if flags else key


@contextmanager
def naming_bad_values(*section: str, schema: Any = None) -> Iterator[None]:
    """Turn pydantic's report into one line that names the first bad setting."""
    try:
        yield
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(part for part in (*section, *first["loc"]) if isinstance(part, str))
        reason = first["msg"].removeprefix("Value error, ").replace("Input", "it", 1)
        value = "" if isinstance(first["input"], dict) else f" {first['input']!r}"
        raise UserError(f"Bad value{value} for {label(key, schema)}: {reason}.") from None


def build(schema: type[S], overlay: Overlay) -> S:
    """Validate an overlay, and return it as settings. Missing keys get their defaults."""
    nested: dict[str, Any] = {}
    for key, value in overlay.items():
        *sections, name = key.split(".")
        place = nested
        for section in sections:
            place = place.setdefault(section, {})
        place[name] = value
    with naming_bad_values(schema=schema):
        return schema.model_validate(nested)


def build_some(schema: type[S], overlay: Overlay, keys: Iterable[str]) -> S:
    """Validate only these keys, which are needed before the preset can be chosen."""
    return build(schema, {key: overlay[key] for key in keys if key in overlay})


def resumed(
    schema: type[S], saved: Mapping[str, Any], chosen: Overlay, folder: Path, free: frozenset[str]
) -> S:
    """Return a run's saved settings. The user may change only the `free` ones."""
    before = flatten(saved)
    check_names(before, setting_names(schema), f" in {folder / 'config.json'}")
    settings = build(schema, before | chosen)
    old, new = (flatten(s.model_dump(mode="json")) for s in (build(schema, before), settings))
    for key in chosen:
        if key not in free and old.get(key) != new.get(key):
            raise UserError(
                f"{folder} was started with {label(key, schema)} = {old.get(key)}, not "
                f"{new.get(key)}. Leave that out to resume it, or choose another --out."
            )
    return settings
