"""Removing the user's paths and names from what is published."""

import os
import re
from typing import Any

from dt_cnt import hub
from dt_cnt.agent import Card
from dt_cnt.envs.family import BUILTIN
from dt_cnt.progress import say
from dt_cnt.studies import results
from dt_cnt.studies.results import Entry

# Of config.json and its "data", only what a report or the model card reads is published.
CONFIG_KEYS = {"format_version", "task", "settings", "chosen", "updates", "data", "imported"}
CONFIG_KEYS |= {"init_from", "parts", "custom_model", "model", "model_fingerprint"}
DATA_KEYS = {"fingerprint", "source", "steps", "episodes", "mean_return", "best_return"}
# A path that starts as /a, ~/a, ../a, C:\a or a://b, even within a longer text.
ROOTED = re.compile(r"""(^|[=:,'"( ])(~\w*|\.{0,2})[/\\]\S""")
SUFFIX = re.compile(r"\.\w+$")


def _is_path(text: str) -> bool:
    has_slash, has_suffix = "/" in text or "\\" in text, bool(SUFFIX.search(text))
    relative = (has_slash and has_suffix) or ((has_slash or has_suffix) and os.path.exists(text))
    return not hub.is_remote(text) and (relative or bool(ROOTED.search(text)))


def _without_paths(value: Any) -> Any:
    """Replace each text that looks like a path, as an argument of an environment may be."""
    if isinstance(value, dict):
        return {key: _without_paths(x) for key, x in value.items()}
    if isinstance(value, list):
        return list(map(_without_paths, value))
    return "PATH" if isinstance(value, str) and _is_path(value) else value


def public_card(card: Card) -> dict[str, Any]:
    """Return the metadata for the weights' file."""
    content = card.model_dump(mode="json")
    if env := content["environment"].get("env"):
        env["entry_point"] = None  # it names a module, and is never imported
    public = _without_paths(content)
    # The policy acts on the data's own columns and categories, whatever they look like.
    public["columns"] = content["columns"]
    if card.task == "gym":
        public["environment"]["spaces"] = content["environment"]["spaces"]
    if public != content:
        say("An argument of the environment or of a plugin is a path. It is published as PATH.")
    return dict(public)


def public_entry(entry: Entry) -> Entry:
    """Return a run's line of a results file."""
    saved = {key: value for key, value in entry["config"].items() if key in CONFIG_KEYS}
    saved["data"] = {key: value for key, value in saved["data"].items() if key in DATA_KEYS}
    settings = saved["settings"]
    settings["name"], data, train = None, settings["data"], settings["train"]
    if data["path"] and data["path"] != BUILTIN:
        data["path"] = "DATA"
    data["more"] = [f"DATA{number}" for number, _ in enumerate(data.get("more", ()), 2)]
    for section, key, placeholder in (train, "init_from", "RUN"), (saved, "imported", "FOLDER"):
        if section.get(key) and not hub.is_remote(section[key]):
            section[key] = placeholder
    if "init_from" in saved:
        saved["init_from"] = {key: saved["init_from"][key] for key in ("sha256", "label")}
    return dict(_without_paths(results.thinned(entry | {"run": "model", "config": saved})))
