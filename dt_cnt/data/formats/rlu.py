"""Reading RL Unplugged's episode shards of DQN replay, and TensorFlow Datasets' copy of them."""

import re
import struct
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
from isal import igzip

from dt_cnt.data.atari.emulation import FRAME_SHAPE
from dt_cnt.data.atari.games import game_in_path, recognise_game
from dt_cnt.data.episode import Episode, check_length
from dt_cnt.data.formats.npy import GZIP_ERRORS
from dt_cnt.data.formats.tfrecord import BadRecordError, parse_example, records
from dt_cnt.data.provenance import AtariProvenance
from dt_cnt.data.source import DataLocation, Entries, Entry, ReadOptions, Shard, Source, find_clash
from dt_cnt.errors import UserError
from dt_cnt.files import read_json

_SHARD = re.compile(r"run_(?P<split>\d+)-(?P<shard>\d+)-of-(?P<of>\d+)(\.gz)?")
_TFDS_SHARD = re.compile(r"(?!\._)(?P<split>.*)\.tfrecord-(?P<shard>\d+)-of-(?P<of>\d+)")
_TFDS_CONFIG = re.compile(r"([A-Za-z]+)_run_(\d+)")
_PNG_START = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + struct.pack(">II", *FRAME_SHAPE)
# Each format's keys for the frames, the actions, the rewards and the checkpoint's number.
_RLU_KEYS = ("observations", "actions", "clipped_rewards", "checkpoint_idx")
_TFDS_KEYS = ("steps/observation", "steps/action", "steps/reward", "checkpoint_id")


class EncodedEpisode(NamedTuple):
    pngs: Any  # one PNG image for each frame
    actions: Any
    rewards: Any  # as stored, which is one step early
    checkpoint: int | None
    terminated: bool


def _tfds_name(folder: Path) -> tuple[str | None, int | None]:
    """Return the game and run of a TFDS configuration, such as Pong_run_1."""
    info = folder / "dataset_info.json"
    config = read_json(info).get("configName", "") if info.exists() else ""
    for name in (str(config), *folder.absolute().parts[:-3:-1]):
        if match := _TFDS_CONFIG.fullmatch(name):
            return recognise_game(match[1]), int(match[2])
    return game_in_path(folder), None


def _missing(matches: list[re.Match[str]], folder: Path) -> tuple[str, ...]:
    """Return a notice if shards are missing. Each file name says how many its split has."""
    totals = {match["split"]: int(match["of"]) for match in matches}
    present = len({(match["split"], int(match["shard"])) for match in matches})
    total = sum(totals.values())
    return (f"{folder} has {present:,} of {total:,} shards.",) if present < total else ()


def find(folder: Path, names: list[str]) -> Iterator[DataLocation]:
    runs = defaultdict(list)
    for match in filter(None, map(_SHARD.fullmatch, names)):
        runs[int(match["split"])].append(match)
    for run, matches in runs.items():
        files = {int(match["shard"]): folder / match[0] for match in matches}
        clash = find_clash((int(match["shard"]), match[0]) for match in matches)
        game = game_in_path(folder, 2)
        yield DataLocation(
            "rl-unplugged", folder, game, run, files, clash, _missing(matches, folder)
        )
    # A TFDS data set may have a split for each checkpoint, and all use the same shard numbers.
    if matches := list(filter(None, map(_TFDS_SHARD.fullmatch, names))):
        matches.sort(key=lambda match: (_split_checkpoint(match[0]) or 0, match[0]))
        files = {index: folder / match[0] for index, match in enumerate(matches)}
        sets = {match["split"].rpartition("-")[0]: match[0] for match in matches}
        clash = find_clash(((match["split"], int(match["shard"])), match[0]) for match in matches)
        clash = clash or find_clash(("set", name) for name in sets.values())
        yield DataLocation(
            "tfds", folder, *_tfds_name(folder), files, clash, _missing(matches, folder)
        )


def _split_checkpoint(name: str) -> int | None:
    match = re.search(r"-checkpoint_(\d+)\.tfrecord", name)
    return int(match[1]) if match else None


def parse_episode(payload: bytes, where: object) -> EncodedEpisode:
    """Parse one record of a shard, without decoding its frames."""
    example = parse_example(payload, where)
    if "o_t" in example:
        raise UserError(
            f"{where} holds shuffled single transitions, which cannot make sequences. Use the "
            "shards of RL Unplugged's atari_episodes_ordered folder instead."
        )
    *needed, checkpoint = _TFDS_KEYS if _TFDS_KEYS[0] in example else _RLU_KEYS
    tfds = checkpoint == _TFDS_KEYS[-1]
    columns = []
    for key in (*needed, "steps/is_terminal" if tfds else "discounts"):
        if not example.get(key) or isinstance(example[key][0], bytes) != (key == needed[0]):
            raise UserError(f"{where} holds a record without {key!r}, so not an Atari episode.")
        columns.append(example[key])
    frames, actions, rewards, ends = columns
    if not len(frames) == len(actions) == len(rewards):
        raise UserError(
            f"{where} has an episode of {len(frames)} frames, {len(actions)} actions and "
            f"{len(rewards)} rewards."
        )
    check_length(len(frames), where)
    number = next(iter(example.get(checkpoint, ())), None)
    terminated = bool(ends[-1]) if tfds else not ends[-1]  # a final discount of 0 is a termination
    number = number if isinstance(number, int) else None
    return EncodedEpisode(frames, actions, rewards, number, terminated)


def _decode(png: bytes, path: Path) -> np.ndarray:
    sized = png.startswith(_PNG_START)
    frame = cv2.imdecode(np.frombuffer(png, np.uint8), cv2.IMREAD_GRAYSCALE) if sized else None
    if frame is None:
        raise UserError(f"{path} holds a frame that is not an 84x84 PNG image.")
    return frame


def _load(episode: EncodedEpisode, path: Path, origin: float, shift: int) -> list[Episode]:
    decoded = (_decode(png, path) for png in episode.pngs)
    frames = np.fromiter(decoded, np.dtype((np.uint8, FRAME_SHAPE)), len(episode.pngs))
    rewards = np.concatenate([np.zeros(shift), episode.rewards])[: len(frames)]  # delay by `shift`
    return [Episode(frames, np.array(episode.actions), rewards, episode.terminated, origin)]


def entries(path: Path, shard: int | None, request: ReadOptions) -> Entries:
    """Yield a file's episodes. `shard` is their checkpoint, or None if each record names one."""
    with path.open("rb") as raw:
        start = raw.read(2)
    if not start:
        raise UserError(f"{path} is empty. Copy it again, or move it away.")
    try:
        with igzip.open(path, "rb") if start == b"\x1f\x8b" else path.open("rb") as stream:
            for payload in records(stream):
                episode = parse_episode(payload, path)
                checkpoint = episode.checkpoint if shard is None else shard
                if checkpoint is None and request.checkpoints:
                    raise UserError(f"{path} names no checkpoints, so --checkpoints cannot apply.")
                if checkpoint is None or request.wants_checkpoint(checkpoint):
                    origin = np.nan if checkpoint is None else checkpoint
                    load = partial(_load, episode, path, origin, request.reward_shift)
                    yield Entry(len(episode.pngs), load)
    except (*GZIP_ERRORS, BadRecordError) as error:
        problem = f"truncated, damaged, or not a shard ({error})"
        raise UserError(f"{path} is {problem}. Copy it again.") from None


def provenance(game: str) -> AtariProvenance:
    return AtariProvenance(
        game=game, source="dqn-replay", rewards_clipped=True, episode_origin="checkpoint"
    )


def read(location: DataLocation, request: ReadOptions) -> Source:
    game = request.resolve_game(location.game, location.path)
    files: list[tuple[int | None, Path]]
    if location.format == "tfds":
        named = [(_split_checkpoint(path.name), path) for _, path in sorted(location.files.items())]
        files = [(n, path) for n, path in named if n is None or request.wants_checkpoint(n)]
    else:
        files = list(location.chosen_files(request))
    shards = [Shard(path, partial(entries, path, shard, request)) for shard, path in files]
    return Source(location.format, provenance(game), shards)
