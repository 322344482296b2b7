"""Reading Minari data sets, from Atari or from any other task."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from dt_cnt.data.atari.emulation import Emulation
from dt_cnt.data.atari.frames import MAX_SCREEN_BYTES, is_screen, looks_like_frames, single_frames
from dt_cnt.data.atari.games import NUM_ACTIONS, game_in_path, recognise_game
from dt_cnt.data.environment import Environment
from dt_cnt.data.episode import REWARD, Episode
from dt_cnt.data.formats.gymnasium_spec import read_spec
from dt_cnt.data.formats.minari_files import MAIN_FILE, METADATA, MinariFiles
from dt_cnt.data.provenance import AtariProvenance, GymProvenance
from dt_cnt.data.source import (
    DataLocation,
    Entries,
    Entry,
    ReadOptions,
    Shard,
    Source,
    reward_notices,
)
from dt_cnt.data.spaces import Space, Spaces, leaves, mapped
from dt_cnt.errors import UserError
from dt_cnt.files import read_json
from dt_cnt.upgrade import UNVERSIONED_MINARI_EXPORT, upgraded

MANIFEST_KEY, VERSION_KEY = "dt_cnt_provenance", "dt_cnt_format"  # in our own exports' metadata
FLAG = Space(kind="vector")


@contextmanager
def reporting_damage(folder: Path) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except ImportError as error:
        advice = "needs the minari extra: pip install '.[minari]'"
        raise UserError(f"{folder} {advice} ({error}).") from None
    except (OSError, ValueError, LookupError, TypeError, AssertionError, AttributeError) as error:
        raise UserError(f"The Minari data set {folder} is damaged: {error!r}.") from None


def _environment(metadata: dict[str, Any]) -> dict[str, Any]:
    return dict(json.loads(metadata.get("env_spec") or "{}"))


def find(folder: Path, names: list[str]) -> Iterator[DataLocation]:
    if MAIN_FILE in names or (METADATA in names and folder.absolute().name == "data"):
        metadata = read_json(folder / METADATA)
        if MAIN_FILE in names or "total_episodes" in metadata:
            with reporting_damage(folder):
                words = [_environment(metadata).get("id", "")]
                words += metadata.get("dataset_id", "").split("/")
                game = next(filter(None, map(recognise_game, words)), game_in_path(folder))
            yield DataLocation("minari", folder, game)


def _spaces(metadata: dict[str, Any], folder: Path) -> Spaces:
    from minari.serialization import deserialize_space

    # Without these, minari would import and run whatever entry point the file names.
    if not {"observation_space", "action_space"} <= set(metadata):
        raise UserError(f"{folder / METADATA} does not give the observation and action spaces.")
    given = (deserialize_space(metadata[f"{name}_space"]) for name in ("observation", "action"))
    return Spaces.of_gymnasium(next(given), next(given), folder)


def _game_source(game: str, metadata: dict[str, Any], spaces: Spaces, files: MinariFiles) -> Source:
    """Work out how the emulator ran, with a notice for whatever a rollout cannot reproduce."""
    folder, spec, shape = files.folder, _environment(metadata), spaces.observation.shape
    if not shape or spaces.observation.size > MAX_SCREEN_BYTES:
        raise UserError(f"{folder} does not hold Atari frames: it has {spaces.observation}.")
    if spaces.action.n != NUM_ACTIONS[game]:
        raise UserError(
            f"{folder} has {spaces.action.n or 'continuous'} actions, but the minimal set of "
            f"{game} has {NUM_ACTIONS[game]}. Only data with the minimal action set can be used."
        )
    if MANIFEST_KEY in metadata:
        return Source("minari", AtariProvenance.model_validate_json(metadata[MANIFEST_KEY]), [])
    protocol, skip, rewards_may_differ, unknown = read_spec(spec, folder)
    doubts = [f"{name} is not understood, so rollouts leave it out" for name in unknown]
    if not spec:
        protocol, rewards_may_differ = Emulation(max_pool=not is_screen(shape)), True
        doubts.append("the data set names no environment, so DQN replay's protocol is assumed")
    if files.count:
        files.read(0, {"observations": spaces.observation})  # this sets `has_jpeg`
    lossy = ["its frames went through JPEG compression"] if files.has_jpeg else []
    if skip != 4:
        lossy.append(f"its steps last {skip} emulator frames, not 4")
        doubts.append(lossy[-1])
    each = (files.read(index, {"rewards": REWARD})[0].ravel() for index in range(files.count))
    rewards = np.concatenate([[], *each])
    resized = ["frames were made grey and resized from whole screens"] if is_screen(shape) else []
    provenance = AtariProvenance(
        game=game,
        source="other",
        rewards_clipped=rewards_may_differ and bool((np.abs(rewards) <= 1).all()),
        protocol=protocol,
        notes=tuple(dict.fromkeys([*doubts, *resized, *lossy])),
        unreplayable=" and ".join(lossy),
    )
    notices = [f"In {folder}, {doubt}." for doubt in doubts]
    return Source("minari", provenance, [], (*notices, *reward_notices(rewards, folder)))


def _gym_source(metadata: dict[str, Any], spaces: Spaces) -> Source:
    if "spaces" in (ours := json.loads(metadata.get(MANIFEST_KEY, "{}"))):
        upgraded("store", ours, metadata.get(VERSION_KEY, UNVERSIONED_MINARI_EXPORT), METADATA)
        return Source("minari", GymProvenance.model_validate(ours), [])
    # Some data sets are recorded in one environment, and meant to be evaluated in another.
    spec = json.loads(metadata.get("eval_env_spec") or metadata.get("env_spec") or "{}")
    env = Environment.of_spec(spec, metadata.get("requirements") or ()) if spec else None
    scores = metadata.get("ref_min_score"), metadata.get("ref_max_score")
    references = scores if None not in scores and scores[0] != scores[1] else None
    fields = {"source": "other", "spaces": spaces, "env": env, "references": references}
    return Source("minari", GymProvenance.model_validate(fields), [])


def _load(files: MinariFiles, spaces: Spaces, atari: bool, ours: bool, index: int) -> list[Episode]:
    wanted = {"observations": spaces.observation, "actions": spaces.action}
    wanted |= {"rewards": REWARD, "terminations": FLAG}
    with reporting_damage(files.folder):
        frames, actions, rewards, terminations = files.read(index, wanted)
        # Our export repeats the last observation where the final one is not known.
        if ours and all(np.array_equal(*steps[-2:]) for _, steps in leaves(frames)):
            frames = mapped(lambda steps: steps[:-1], frames)
        frames = single_frames(frames, files.folder) if atari else frames
        return [Episode(frames, actions, rewards, bool(terminations[-1]))]


def _entries(files: MinariFiles, spaces: Spaces, atari: bool, ours: bool) -> Entries:
    with reporting_damage(files.folder):
        lengths = files.lengths()
    for index, steps in enumerate(lengths):
        yield Entry(steps, partial(_load, files, spaces, atari, ours, index))


def read(location: DataLocation, request: ReadOptions) -> Source:
    folder, metadata = location.path, read_json(location.path / METADATA)
    with reporting_damage(folder):
        spaces, files = _spaces(metadata, folder), MinariFiles(folder, metadata)
        named = location.game or not _environment(metadata)  # or at least names no other task
        if atari := request.is_atari(bool(named) and looks_like_frames(spaces.observation.shape)):
            game = request.resolve_game(location.game, folder)
            source = _game_source(game, metadata, spaces, files)
        else:
            source = _gym_source(metadata, spaces)
    entries = partial(_entries, files, spaces, atari, MANIFEST_KEY in metadata)
    return replace(source, shards=[Shard(folder, entries, True)])
