"""Minari data sets of any task, read by the `minari` package."""

import json
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from dt_cnt.data.episode import Episode, check_length
from dt_cnt.data.formats.minari import MAIN_FILE, MANIFEST_KEY, METADATA, holds_jpeg, naming_damage
from dt_cnt.data.provenance import Environment, GymProvenance
from dt_cnt.data.source import Entries, Entry, Part, Source
from dt_cnt.data.spaces import Spaces, leaves, mapped
from dt_cnt.data.store import nested, open_hdf5
from dt_cnt.errors import UserError
from dt_cnt.files import read_json

HARMLESS = {"DataCollector", "RecordEpisodeStatistics", "RecordVideo", "RenderCollection"}


def _load(storage: Any, index: int) -> list[Episode]:
    folder = storage.data_path
    with naming_damage(folder):
        if storage.FORMAT == "hdf5":  # minari allocates whatever the file claims
            with open_hdf5(folder / MAIN_FILE) as file:
                for name in ("observations", "actions", "rewards", "terminations", "truncations"):
                    for _, column in leaves(nested(file, f"episode_{index}/{name}", "biufO")):
                        check_length(len(column) - 1, folder)
        [episode] = storage.get_episodes([index])
        seen = mapped(lambda steps: np.asarray(steps)[:-1], episode["observations"])
        over = bool(episode["terminations"][-1])
        return [Episode(seen, np.asarray(episode["actions"]), np.asarray(episode["rewards"]), over)]


def _entries(storage: Any) -> Entries:
    with naming_damage(storage.data_path):
        listed = storage.get_episode_metadata(range(storage.total_episodes))
        lengths = [int(episode["total_steps"]) for episode in listed]
    for index, steps in enumerate(lengths):
        yield Entry(steps, partial(_load, storage, index))


def read(folder: Path) -> Source:
    metadata = read_json(folder / METADATA)
    with naming_damage(folder):
        # Without these, minari would import and run whatever entry point the file names.
        if not {"observation_space", "action_space"} <= set(metadata):
            raise UserError(f"{folder / METADATA} does not give the observation and action spaces.")
        from minari.dataset.minari_storage import MinariStorage

        storage = MinariStorage.read(folder)
        given = storage.observation_space, storage.action_space
        spaces = Spaces.of_gymnasium(*given, folder)
        if spaces.observation.kind == "image":
            storage = type(storage)(folder, *given, jpeg_encoding=holds_jpeg(storage))
        # Some data sets are recorded in one environment, and meant to be played in another.
        spec = json.loads(metadata.get("eval_env_spec") or metadata.get("env_spec") or "{}")
        options = {k: v for k, v in (spec.get("kwargs") or {}).items() if k != "render_mode"}
        limit = spec.get("max_episode_steps")
        env = Environment(id=spec["id"], options=options, max_steps=limit) if spec else None
        wrappers = sorted({w["name"] for w in spec.get("additional_wrappers") or ()} - HARMLESS)
        scores = metadata.get("ref_min_score"), metadata.get("ref_max_score")
        known = None not in scores and scores[0] != scores[1]
        notes = tuple(f"it was recorded through {name}, which play leaves out" for name in wrappers)
        provenance = GymProvenance.model_validate(
            {"source": "other", "spaces": spaces, "env": env, "notes": notes}
            | {"references": scores if known else None}
        )
        if MANIFEST_KEY in metadata and "spaces" in (ours := json.loads(metadata[MANIFEST_KEY])):
            provenance = GymProvenance.model_validate(ours)
    notices = tuple(f"In {folder}, {note}." for note in notes)
    return Source("minari", provenance, [Part(folder, partial(_entries, storage), True)], notices)
