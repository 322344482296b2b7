"""Minari data sets, read by the `minari` package."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from dt_cnt.data.atari.emulation import Emulation
from dt_cnt.data.atari.frames import is_screen, single_frames
from dt_cnt.data.atari.games import NUM_ACTIONS, recognise_game
from dt_cnt.data.episode import Episode, check_length
from dt_cnt.data.formats.d3rlpy import MAX_ROW_BYTES
from dt_cnt.data.formats.gymnasium_spec import read_spec
from dt_cnt.data.provenance import Provenance
from dt_cnt.data.source import (
    Entries,
    Entry,
    Found,
    Part,
    Request,
    Source,
    game_in_path,
    reward_notices,
)
from dt_cnt.data.store import dataset, open_hdf5
from dt_cnt.errors import UserError
from dt_cnt.files import read_json

METADATA, MAIN_FILE = "metadata.json", "main_data.hdf5"
MANIFEST_KEY = "dt_cnt_provenance"  # in the metadata of our own exports


@contextmanager
def naming_damage(folder: Path) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except ImportError as error:
        raise UserError(
            f"{folder} needs the minari extra: pip install '.[minari]' ({error})."
        ) from None
    except (OSError, ValueError, LookupError, TypeError, AssertionError, AttributeError) as error:
        raise UserError(f"The Minari data set {folder} is damaged: {error!r}.") from None


def _environment(metadata: dict[str, Any]) -> dict[str, Any]:
    return dict(json.loads(metadata.get("env_spec") or "{}"))


def find(folder: Path, names: list[str]) -> Iterator[Found]:
    if MAIN_FILE in names or (METADATA in names and folder.absolute().name == "data"):
        metadata = read_json(folder / METADATA)
        if MAIN_FILE in names or "total_episodes" in metadata:
            with naming_damage(folder):
                words = [_environment(metadata).get("id", "")]
                words += metadata.get("dataset_id", "").split("/")
                game = next(filter(None, map(recognise_game, words)), game_in_path(folder))
            yield Found("minari", folder, game)


def _describe(game: str, metadata: dict[str, Any], storage: Any) -> tuple[Provenance, list[str]]:
    """Return what the store will say, and notices of what play cannot follow."""
    folder, spec = storage.data_path, _environment(metadata)
    if MANIFEST_KEY in metadata:
        return Provenance.model_validate_json(metadata[MANIFEST_KEY]), []
    screens = is_screen(storage.observation_space.shape)
    protocol, skip, rewards_may_differ, unknown = read_spec(spec, folder)
    doubts = [f"{name} is not understood, so play leaves it out" for name in unknown]
    if not spec:
        protocol, rewards_may_differ = Emulation(max_pool=not screens), True
        doubts.append("the data set names no environment, so DQN replay's protocol is assumed")
    lossy = ["its frames went through JPEG compression"] if storage.jpeg_encoding else []
    if skip != 4:
        lossy.append(f"its steps last {skip} emulator frames, not 4")
        doubts.append(lossy[-1])
    rewards = _rewards(storage)
    resized = ["frames were made grey and resized from whole screens"] if screens else []
    provenance = Provenance(
        game=game,
        source="other",
        rewards_clipped=rewards_may_differ and bool((np.abs(rewards) <= 1).all()),
        protocol=protocol,
        notes=tuple(dict.fromkeys([*doubts, *resized, *lossy])),
        unreplayable=" and ".join(lossy),
    )
    notices = [f"In {folder}, {doubt}." for doubt in doubts]
    return provenance, [*notices, *reward_notices(rewards, folder)]


def _arrow(storage: Any, index: int) -> Any:
    from pyarrow import dataset as arrow

    folder = storage.data_path / str(index)
    return arrow.dataset(folder, format=storage.FORMAT, ignore_prefixes=["_", ".", METADATA])


def _rewards(storage: Any) -> np.ndarray:
    """Read them without the frames, which minari cannot do."""
    episodes = range(storage.total_episodes)
    if storage.FORMAT != "hdf5":
        tables = (_arrow(storage, index).to_table(["rewards"]) for index in episodes)
        return np.concatenate([[], *(table["rewards"].to_numpy() for table in tables)])
    with open_hdf5(storage.data_path / MAIN_FILE) as file:
        columns = (dataset(file, f"episode_{index}/rewards", "biuf") for index in episodes)
        return np.concatenate([[], *(column[:].ravel() for column in columns)])


def holds_jpeg(storage: Any) -> bool:
    """Look at the data. Where the metadata is silent minari assumes JPEG, but 0.5.2 wrote none."""
    if not storage.total_episodes:
        return False
    if storage.FORMAT != "hdf5":
        return "binary" in str(_arrow(storage, 0).schema.field("observations").type)
    with open_hdf5(storage.data_path / MAIN_FILE) as file:
        stored = dataset(file, "episode_0/observations", "biufO").shape[1:]
    return bool(stored != storage.observation_space.shape)


def _load(storage: Any, index: int) -> list[Episode]:
    folder = storage.data_path
    with naming_damage(folder):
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
    with naming_damage(storage.data_path):
        listed = storage.get_episode_metadata(range(storage.total_episodes))
        lengths = [int(episode["total_steps"]) for episode in listed]
    for index, steps in enumerate(lengths):
        yield Entry(steps, partial(_load, storage, index))


def read(found: Found, request: Request) -> Source:
    folder, game = found.path, request.settle_game(found.game, found.path)
    metadata = read_json(folder / METADATA)
    with naming_damage(folder):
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
        spaces = storage.observation_space, storage.action_space
        storage = type(storage)(folder, *spaces, jpeg_encoding=holds_jpeg(storage))
        provenance, notices = _describe(game, metadata, storage)
    part = Part(folder, partial(_entries, storage), True)
    return Source("minari", provenance, [part], tuple(notices))
