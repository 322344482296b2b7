"""Writing a store as Dopamine replay checkpoints."""

import math
import pickle
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from isal import igzip
from numpy.lib import format as npy

from dt_cnt.data.atari.emulation import FRAME_SHAPE, FRAME_STACK
from dt_cnt.data.formats.dopamine import MANIFEST, PADDING, PUBLISHED_ROWS, Manifest
from dt_cnt.data.store import Store
from dt_cnt.errors import UserError
from dt_cnt.files import atomic_folder, write_json
from dt_cnt.progress import Progress

SPARE_ROWS = FRAME_STACK  # after the write cursor, for the rows that Dopamine marks as invalid
_ZERO_BLOCK = 4096


def _write_rows(
    path: Path, pieces: Iterable[np.ndarray], shape: tuple[int, ...], dtype: type
) -> None:
    """Write the pieces as one gzipped array, with padding before each and zeros after the last."""
    header = {"descr": npy.dtype_to_descr(np.dtype(dtype)), "fortran_order": False, "shape": shape}
    with igzip.open(path, "wb") as file:
        npy.write_array_header_1_0(file, header)
        left = shape[0]
        for piece in pieces:
            file.write(np.zeros((PADDING, *shape[1:]), dtype).tobytes())
            file.write(piece.astype(dtype).tobytes())
            left -= PADDING + len(piece)
        for start in range(0, left, _ZERO_BLOCK):
            file.write(np.zeros((min(_ZERO_BLOCK, left - start), *shape[1:]), dtype).tobytes())


def _groups(store: Store, capacity: int) -> Iterator[list[int]]:
    """Yield the indices of the episodes that go into each checkpoint."""
    group: list[int] = []
    room = capacity - SPARE_ROWS
    if (needed := store.lengths.max() + PADDING + SPARE_ROWS) > capacity:
        raise UserError(f"--capacity must be at least {needed}.")
    for index, rows in enumerate((store.lengths + PADDING).tolist()):
        if rows > room:
            yield group
            group, room = [], capacity - SPARE_ROWS
        group.append(index)
        room -= rows
    yield group


def _write_checkpoint(
    store: Store, group: list[int], folder: Path, number: int, capacity: int | None, bar: Progress
) -> list[int]:
    """Write one checkpoint, and return the last row of each of its episodes."""
    ends = (store.lengths[group] + PADDING).cumsum()
    added = int(ends[-1])
    rows = capacity or added + SPARE_ROWS
    spans = [slice(store.episode_starts[i], store.episode_ends[i]) for i in group]

    def frames() -> Iterator[np.ndarray]:
        for index in group:
            yield store[index].frames
            bar.advance(int(store.lengths[index]))

    def path(name: str) -> Path:
        return folder / f"{name}_ckpt.{number}.gz"

    _write_rows(path("$store$_observation"), frames(), (rows, *FRAME_SHAPE), np.uint8)
    _write_rows(path("$store$_action"), (store.actions[s] for s in spans), (rows,), np.int32)
    _write_rows(path("$store$_reward"), (store.rewards[s] for s in spans), (rows,), np.float32)
    # As in the published data, a truncated episode is flagged too. The manifest tells them apart.
    flags = (np.arange(length) == length - 1 for length in store.lengths[group])
    _write_rows(path("$store$_terminal"), flags, (rows,), np.uint8)
    invalid_range = np.arange(added - 1, added + SPARE_ROWS)
    for name, array in ("add_count", np.array(added)), ("invalid_range", invalid_range):
        with igzip.open(path(name), "wb") as file:
            npy.write_array(file, array, allow_pickle=False)
    with igzip.open(path("episode_end_indices"), "wb") as file:
        file.write(pickle.dumps(set((ends - 1).tolist()), protocol=2))
    return list((ends - 1).tolist())


def export_dopamine(store: Store, out: Path, capacity: int | None = None) -> int:
    """Export a store, and return the number of checkpoints. `capacity` pads each to that size."""
    if not store.game:
        raise UserError(f"{store.path} holds no Atari data. Export it --to minari.")
    groups = list(_groups(store, capacity or PUBLISHED_ROWS))
    manifest = Manifest(provenance=store.provenance, episodes={})
    with atomic_folder(out) as temporary:
        with Progress("Exporting", len(store.actions), "steps") as progress:
            for number, group in enumerate(groups):
                lasts = _write_checkpoint(store, group, temporary, number, capacity, progress)
                origins = [None if math.isnan(x) else x for x in store.origins[group].tolist()]
                facts = zip(store.terminated[group].tolist(), origins, strict=True)
                manifest.episodes[number] = dict(zip(lasts, facts, strict=True))
        write_json(temporary / MANIFEST, manifest.model_dump(mode="json"))
    return len(groups)
