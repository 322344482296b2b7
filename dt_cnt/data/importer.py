"""Importing data: episodes are sampled from a source in another format, and written to a store."""

import hashlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from dt_cnt.data.discover import locate, open_source
from dt_cnt.data.episode import Episode
from dt_cnt.data.sampler import sample
from dt_cnt.data.source import ReadOptions, Source
from dt_cnt.data.store import MAX_STEPS, Store, open_store
from dt_cnt.data.writer import check_overwrite, save_episodes
from dt_cnt.errors import UserError
from dt_cnt.files import CACHE, DATA, stamp
from dt_cnt.progress import say

DEFAULT_TRANSITIONS = 500_000  # on Atari. Other tasks import everything by default
READER_VERSION = 8  # raise this when a reader's output changes, so that cached stores are rebuilt


@dataclass(frozen=True)
class Import:
    """One import: the source, the user's options, and how many transitions to sample."""

    source: Source
    request: ReadOptions
    where: str  # the path or address that the source is read from
    transitions: int = DEFAULT_TRANSITIONS
    seed: int = 0
    uniform: bool = False

    @classmethod
    def of(
        cls, given: str | Path, request: ReadOptions, transitions: int | None = None, seed: int = 0
    ) -> Self:
        location = locate(given, request)
        source = open_source(location, request)
        transitions = transitions or (DEFAULT_TRANSITIONS if source.provenance.game else MAX_STEPS)
        return cls(source, request, str(location.path.resolve()), transitions, seed)

    @property
    def provenance(self) -> Any:
        """The source's provenance, with this import recorded as its `origin`."""
        inherited = self.source.provenance
        names = "run", "checkpoints", "source", "rewards", "reward_shift"
        options = {name: getattr(self.request, name) for name in names}
        if self.source.format not in ("rl-unplugged", "tfds"):
            del options["reward_shift"]
        origin: dict[str, Any] = {
            "format": self.source.format,
            "from": self.where,
            "transitions": self.transitions,
            "seed": self.seed,
            "uniform": self.uniform,
            **{name: value for name, value in options.items() if value is not None},
        }
        if self.request.columns:
            origin["columns"] = self.request.columns
        if self.source.format == "lerobot" and inherited.spaces.observation.has_camera:
            origin["camera_size"] = self.request.camera_size
        if inherited.origin:
            origin["before"] = inherited.origin
        return inherited.model_copy(update={"origin": json.loads(json.dumps(origin))})

    def default_path(self) -> Path:
        name = f"{self.source.provenance.subject}-{self.source.provenance.source}"
        return DATA / (re.sub(r"[^\w-]", "_", name) + ".h5")

    def cache_path(self) -> Path:
        """Return a path that changes with the options, and with any source file's size or date."""
        files = [shard.path for shard in self.source.shards]
        if self.source.format in ("dopamine", "d4rl-atari", "minari") or files[0].is_dir():
            folders = {path if path.is_dir() else path.parent for path in files}
            files = sorted(file for folder in folders for file in folder.rglob("*"))
        key = f"{READER_VERSION} {self.provenance.model_dump_json()} {stamp(files)}".encode()
        return CACHE / f"{self.default_path().stem}-{hashlib.sha256(key).hexdigest()[:12]}.h5"

    def _episodes(self) -> Iterator[Episode]:
        task, empty = self.source.provenance.game or self.source.provenance.spaces, True
        for episode in sample(self.source.shards, task, self.transitions, self.seed, self.uniform):
            empty = False
            yield episode
        if empty:
            within = " in those --checkpoints" if self.request.checkpoints else ""
            raise UserError(f"{self.where} holds no whole episode{within}.")

    def write(self, path: Path, same_as: Store | None = None) -> Store:
        wanted = None if self.transitions == MAX_STEPS else self.transitions  # None means all
        store = save_episodes(path, self._episodes(), self.provenance, "Importing", wanted, same_as)
        if wanted and (steps := store.episode_ends[-1]) < wanted:
            say(
                f"{self.where} has only {steps:,} transitions in whole episodes, "
                f"fewer than {self.transitions:,}; took them all."
            )
        return store

    def cached(self) -> Store:
        """Return the store under data/cache, and import it first if it is not there."""
        for notice in self.source.notices:
            say(notice)
        if (path := self.cache_path()).exists():
            return open_store(path)
        say(f"Importing {self.source.format} data, once, to {path}.")
        return self.write(path)

    def to(self, out: Path | None, overwrite: bool) -> Store:
        """Import to `out`, or to the default path. Other data there needs `overwrite`."""
        out, source = out or self.default_path(), self.source
        if out.exists() and any(out.samefile(part.path) for part in source.shards):
            raise UserError(f"{out} is the data being imported. Choose another --out.")
        earlier = None if overwrite else check_overwrite(out, self.provenance)
        say(f"Reading {source.format} data from {self.where}.")
        for notice in (*source.notices, *source.provenance.reading()):
            say(notice)
        return self.write(out, same_as=earlier)


def import_path(
    path: Path,
    request: ReadOptions,
    transitions: int | None = None,
    seed: int = 0,
    uniform: bool = False,
    out: Path | None = None,
    overwrite: bool = False,
) -> Store:
    return replace(Import.of(path, request, transitions, seed), uniform=uniform).to(out, overwrite)
