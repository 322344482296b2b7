"""Reading Dopamine's replay checkpoints, the format of DQN replay. d4rl-atari only renames them.

A checkpoint is a ring buffer. Three zero rows precede each episode, and a terminal flag ends it.
"""

import re
from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from isal import igzip
from pydantic import BaseModel, ValidationError

from dt_cnt.data.atari.emulation import FRAME_SHAPE, FRAME_STACK, STEP_LIMIT
from dt_cnt.data.atari.games import game_in_path
from dt_cnt.data.episode import MAX_EPISODE_STEPS, Episode, check_length
from dt_cnt.data.formats.npy import GzippedArray, read_array
from dt_cnt.data.provenance import AtariProvenance, SourceName
from dt_cnt.data.source import DataLocation, Entries, Entry, ReadOptions, Shard, Source, find_clash
from dt_cnt.errors import UserError
from dt_cnt.files import read_json
from dt_cnt.upgrade import check_version

PADDING = FRAME_STACK - 1
COLUMNS = ("observation", "action", "reward", "terminal")
PUBLISHED_ROWS = 1_000_000
MANIFEST = "dt-cnt.json"
MANIFEST_VERSION = 1
# The usual prefix is "$store$_", but a shell may have expanded the $ signs, so any is accepted.
_NAME = re.compile(rf"(?!\._)(.*)({'|'.join(COLUMNS)})_ckpt\.(\d+)\.gz")


class Manifest(BaseModel):
    """The metadata beside our own export, so that importing it does not take it for DQN replay."""

    format_version: int = MANIFEST_VERSION
    provenance: AtariProvenance
    # By checkpoint, then by the episode's last row: whether it terminated, and its origin.
    episodes: dict[int, dict[int, tuple[bool, float | None]]]


def _read_manifest(folder: Path) -> Manifest | None:
    path = folder / MANIFEST
    if not path.exists():
        return None
    content = read_json(path)
    check_version(path, content.get("format_version"), MANIFEST_VERSION)
    try:
        return Manifest.model_validate(content)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        raise UserError(f"{path} is damaged at {where}: {first['msg'].rstrip('.')}.") from None


def _run_number(folder: Path) -> int | None:
    return int(folder.name) if folder.name.isdecimal() else None


def find(folder: Path, names: list[str]) -> Iterator[DataLocation]:
    """Yield the data sets that the files `names` in a folder make up."""
    files: dict[int, Any] = {}
    matches = list(filter(None, map(_NAME.fullmatch, names)))
    for match in matches:
        prefix, _, checkpoint = match.groups()
        paths = {column: folder / f"{prefix}{column}_ckpt.{checkpoint}.gz" for column in COLUMNS}
        files[int(checkpoint)] = paths | {"add_count": folder / f"add_count_ckpt.{checkpoint}.gz"}
    if files:
        manifest = _read_manifest(folder)
        game = manifest.provenance.game if manifest else game_in_path(folder)
        clash = find_clash(((match[2], int(match[3])), match[0]) for match in matches)
        above = folder.absolute().parent if folder.name == "replay_logs" else folder
        yield DataLocation("dopamine", folder, game, _run_number(above), files, clash)
    if any(f"{column}.gz" in names for column in COLUMNS):
        # In d4rl-atari each checkpoint has a folder of its own. `locate` merges those of one run.
        checkpoint = _run_number(folder.absolute())
        files = {checkpoint or 0: {column: folder / f"{column}.gz" for column in COLUMNS}}
        run = folder if checkpoint is None else folder.absolute().parent
        yield DataLocation("d4rl-atari", run, game_in_path(folder), _run_number(run), files)


class _RingBuffer:
    """One checkpoint. A time counts from its oldest step, and a row from the start of the file."""

    def __init__(self, paths: dict[str, Path], frames_file: Any) -> None:
        self.frames = frames = GzippedArray(frames_file, FRAME_SHAPE, "iuf")
        self.size = frames.rows
        if frames.dtype != np.uint8:
            raise UserError(f"{frames.path} holds {frames.dtype} frames; expected uint8.")
        frames.check_whole()
        self.actions = read_array(paths["action"], (), "iuf")
        self.rewards = read_array(paths["reward"], (), "iuf")
        self.terminals = read_array(paths["terminal"], (), "biuf")
        columns = {"action": self.actions, "reward": self.rewards, "terminal": self.terminals}
        for name, column in columns.items():
            if len(column) != self.size:
                raise UserError(
                    f"{paths[name]} has {len(column):,} rows, but {frames.path.name} has "
                    f"{self.size:,}. They are not of the same checkpoint."
                )
        if "add_count" in paths and paths["add_count"].exists():
            added = int(read_array(paths["add_count"], None, "iu")[0])
            if added < 0:
                raise UserError(f"{paths['add_count']} holds a negative count.")
            self.length, self.from_start = min(added, self.size), added <= self.size
            self.oldest = 0 if self.from_start or not self.size else added % self.size
        elif "add_count" in paths and self.size != PUBLISHED_ROWS:
            raise UserError(f"{paths['add_count']} is missing. It says which rows hold data.")
        else:
            self.length, self.from_start = self.size, False
            self.oldest = self.size - 1 if self.size == PUBLISHED_ROWS else 0

    def rows(self, start: int, stop: int) -> np.ndarray:
        """Return the rows that hold the times from `start` to `stop`."""
        return (self.oldest + np.arange(start, stop)) % max(self.size, 1)

    def spans(self) -> list[tuple[int, int]]:
        """Return the spans of time between terminal flags, in file order."""
        flags = self.terminals[self.rows(0, self.length)]
        if not np.isin(flags, (0, 1)).all():
            raise UserError(f"The terminal flags of {self.frames.path} are not all 0 or 1.")
        edges = sorted({0, self.length, *(flags.nonzero()[0] + 1).tolist()})
        spans = list(pairwise(edges))
        for start, stop in spans[1:-1]:
            check_length(stop - start, self.frames.path)
        spans = [span for span in spans if span[1] - span[0] <= MAX_EPISODE_STEPS]
        return sorted(spans, key=lambda span: (self.oldest + span[0]) % self.size)

    def _read(self, rows: np.ndarray) -> np.ndarray:
        before_wrap = min(len(rows), self.size - rows[0])
        frames = self.frames.read(rows[0], before_wrap)
        if before_wrap < len(rows):
            frames = np.concatenate([frames, self.frames.read(0, len(rows) - before_wrap)])
        return frames

    def episodes(self, start: int, stop: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the rows and frames of each whole episode in a span."""
        # The oldest span also reads a few rows after it, to learn whether this file is padded.
        rows = self.rows(start, min(stop if start else stop + PADDING, self.length))
        frames, count = self._read(rows), stop - start
        black = frames.reshape(len(frames), -1).max(axis=1) == 0
        zero = black & (self.actions[rows] == 0) & (self.rewards[rows] == 0)
        zero &= self.terminals[rows] == 0

        def padding_at(row: int) -> bool:
            return int(zero[row : row + PADDING].sum()) == PADDING

        padded = padding_at(0)
        whole = padded or start > 0 or (self.from_start and not padding_at(count))  # not a tail
        begin, cuts = PADDING * padded, []
        if padded or start == 0:
            # Newer Dopamine sets no terminal flag at the step limit, so only the next padding
            # shows that end. A longer run of black frames belongs to the game itself.
            cuts = [
                row
                for row in zero[: max(count - PADDING, 0)].nonzero()[0].tolist()
                if row > begin and padding_at(row) and not black[[row - 1, row + PADDING]].any()
            ]
        ended = self.terminals[rows[count - 1]]
        for end in [*cuts, count] if ended else cuts:
            if whole and end > begin:
                yield rows[begin:end], frames[begin:end]
            begin, whole = end + PADDING, True


def _entries(paths: dict[str, Path], checkpoint: int, manifest: Manifest | None) -> Entries:
    known = manifest.episodes.get(checkpoint, {}) if manifest else {}
    with igzip.open(paths["observation"], "rb") as file:
        ring = _RingBuffer(paths, file)
        spans = ring.spans()

        def load(start: int, stop: int) -> list[Episode]:
            episodes = []
            for rows, pixels in ring.episodes(start, stop):
                # The published data also flags an episode that was truncated at the step limit.
                terminated = bool(ring.terminals[rows[-1]]) and len(rows) != STEP_LIMIT
                terminated, origin = known.get(int(rows[-1]), (terminated, checkpoint))
                origin = np.nan if origin is None else origin
                actions, rewards = ring.actions[rows], ring.rewards[rows]
                episodes.append(Episode(pixels, actions, rewards, terminated, origin))
            if (start, stop) == spans[-1]:
                ring.frames.finish()
            return episodes

        for start, stop in spans:
            yield Entry(max(stop - start - PADDING, 1), partial(load, start, stop))


def _looks_clipped(paths: dict[str, Path]) -> bool:
    with igzip.open(paths["observation"], "rb") as file:
        ring = _RingBuffer(paths, file)
    return bool((np.abs(ring.rewards[: ring.length]) <= 1).all())


def read(location: DataLocation, request: ReadOptions) -> Source:
    game, files = request.resolve_game(location.game, location.path), location.chosen_files(request)
    for path in (paths[column] for _, paths in files for column in COLUMNS):
        if not path.is_file():  # fail now, and not after minutes of reading
            raise UserError(f"{path} is missing. Copy it, or leave it out with --checkpoints.")
    manifest = _read_manifest(location.path)
    if manifest:
        provenance = manifest.provenance
    else:
        clipped = _looks_clipped(files[-1][1])
        source: SourceName = "dqn-replay" if clipped and request.rewards != "raw" else "other"
        provenance = AtariProvenance(
            game=game, source=source, rewards_clipped=clipped, episode_origin="checkpoint"
        )
    shards = [Shard(p["observation"], partial(_entries, p, n, manifest)) for n, p in files]
    return Source(location.format, provenance, shards)
