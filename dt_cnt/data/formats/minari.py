"""Minari data sets, read by the `minari` package."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from dt_cnt.data.episode import Episode, check_length
from dt_cnt.data.formats.d3rlpy import MAX_ROW_BYTES
from dt_cnt.data.frames import is_screen, single_frames
from dt_cnt.data.games import NUM_ACTIONS, recognise_game
from dt_cnt.data.protocol import Protocol
from dt_cnt.data.provenance import Provenance
from dt_cnt.data.source import Entries, Entry, Found, Part, Request, Source, game_in_path
from dt_cnt.data.store import dataset, open_hdf5
from dt_cnt.errors import UserError
from dt_cnt.files import read_json

METADATA, MAIN_FILE = "metadata.json", "main_data.hdf5"


@contextmanager
def _naming_damage(folder: Path) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except ImportError as error:
        raise UserError(
            f"Reading {folder} needs the minari extra: pip install '.[minari]' ({error})."
        ) from None
    except (OSError, ValueError, LookupError, TypeError, AssertionError, AttributeError) as error:
        raise UserError(f"The Minari data set {folder} is damaged: {error!r}.") from None


def _environment(metadata: dict[str, Any]) -> dict[str, Any]:
    return dict(json.loads(metadata.get("env_spec") or "{}"))


def find(folder: Path, names: list[str]) -> Iterator[Found]:
    if MAIN_FILE in names or (METADATA in names and folder.absolute().name == "data"):
        metadata = read_json(folder / METADATA)
        if MAIN_FILE in names or "total_episodes" in metadata:
            with _naming_damage(folder):
                words = [_environment(metadata).get("id", "")]
                words += metadata.get("dataset_id", "").split("/")
                game = next(filter(None, map(recognise_game, words)), game_in_path(folder))
            yield Found("minari", folder, game)


def _provenance(game: str, metadata: dict[str, Any], storage: Any) -> Provenance:
    """Work out how the emulator ran from the environment's description, without building it."""
    spec, shape = _environment(metadata), storage.observation_space.shape
    options = spec.get("kwargs") or {}
    wrappers = {w["name"]: w.get("kwargs") or {} for w in spec.get("additional_wrappers") or ()}
    preprocessing = wrappers.get("AtariPreprocessing", {})
    skip = options.get("frameskip", 4)
    skip = skip * preprocessing.get("frame_skip", 1) if isinstance(skip, int) else skip
    notes = (
        [] if spec else ["the data set names no environment, so DQN replay's protocol is assumed"]
    )
    if is_screen(shape):
        notes.append("frames were made grey and resized from whole screens")
    lossy = []
    if storage.jpeg_encoding and _holds_jpeg(storage):
        lossy.append("its frames went through JPEG compression")
    if skip != 4:
        lossy.append(f"its steps last {skip} emulator frames, not 4")
    protocol = Protocol(
        sticky=options.get("repeat_action_probability", Protocol().sticky),
        noop_max=preprocessing.get("noop_max", 0),
        max_pool=not is_screen(shape),
    )
    return Provenance(
        game=game,
        source="other",
        rewards_clipped="ClipReward" in wrappers,
        protocol=protocol,
        notes=(*notes, *lossy),
        unreplayable=" and ".join(lossy),
    )


def _holds_jpeg(storage: Any) -> bool:
    from minari.dataset.minari_storage import is_image_space

    return bool(is_image_space(storage.observation_space))


def _load(storage: Any, index: int) -> list[Episode]:
    folder = storage.data_path
    with _naming_damage(folder):
        if storage.FORMAT == "hdf5":  # minari allocates whatever the file claims
            with open_hdf5(folder / MAIN_FILE) as file:
                for name in ("observations", "actions", "rewards", "terminations", "truncations"):
                    column = dataset(file, f"episode_{index}/{name}", "biufO")
                    check_length(len(column) - 1, folder)
                    if column.nbytes > MAX_ROW_BYTES * len(column):
                        raise UserError(f"{folder} has {name} of shape {column.shape}.")
        [episode] = storage.get_episodes([index])
        frames = single_frames(np.asarray(episode["observations"][:-1]), folder)
        actions, rewards = np.asarray(episode["actions"]), np.asarray(episode["rewards"])
        return [Episode(frames, actions, rewards, bool(episode["terminations"][-1]))]


def _entries(storage: Any) -> Entries:
    with _naming_damage(storage.data_path):
        listed = storage.get_episode_metadata(range(storage.total_episodes))
        lengths = [int(episode["total_steps"]) for episode in listed]
    for index, steps in enumerate(lengths):
        yield Entry(steps, partial(_load, storage, index))


def read(found: Found, request: Request) -> Source:
    folder, game = found.path, request.settle_game(found.game, found.path)
    metadata = read_json(folder / METADATA)
    with _naming_damage(folder):
        # Without these, minari would import and run whatever entry point the file names.
        if not {"observation_space", "action_space"} <= set(metadata):
            raise UserError(f"{folder / METADATA} does not give the observation and action spaces.")
        shape = json.loads(metadata["observation_space"]).get("shape")
        if not shape or math.prod(shape) > MAX_ROW_BYTES:
            raise UserError(f"{folder} does not hold Atari frames: its observations are {shape}.")
        from minari.dataset.minari_storage import MinariStorage

        if metadata.get("data_format", "hdf5") == "hdf5":
            with open_hdf5(folder / MAIN_FILE):  # minari's own error would not name the file
                pass
        storage = MinariStorage.read(folder)
        actions = getattr(storage.action_space, "n", "continuous")
        if actions != NUM_ACTIONS[game]:
            raise UserError(
                f"{folder} has {actions} actions, but the minimal set of {game} has "
                f"{NUM_ACTIONS[game]}. Only data with the minimal action set can be used."
            )
        provenance = _provenance(game, metadata, storage)
    return Source("minari", provenance, [Part(folder, partial(_entries, storage), True)])
