"""Detecting an episode whose rows are split across two of the files that are being joined."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import permutations
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dt_cnt.data.discover import WITH_COLUMNS, locate, opener
from dt_cnt.data.formats.rows import Rows
from dt_cnt.data.source import Request, parse_columns
from dt_cnt.data.store import Store
from dt_cnt.errors import UserError
from dt_cnt.files import CACHE


class _Span(NamedTuple):
    start: list[float]  # the time columns in the episode's first row. Empty if there are none
    stop: list[float]  # and in its last row
    ended: bool  # by an end marker, or by a last row without an action


def _spans(store: Store) -> dict[str, _Span]:
    """Return the span of each named episode. A store keeps no names, so its source is reread."""
    origin, use = store.provenance.origin, store.provenance.columns
    cached = store.path.parent == CACHE and origin.get("format") in WITH_COLUMNS
    if not (cached and "episode" in use.roles and Path(origin["from"]).exists()):
        return {}
    request = Request(task="gym", columns=parse_columns(origin.get("columns", {})))
    with opener(locate(origin["from"], request), request)() as recording:
        if any(name not in recording.columns for names in use.roles.values() for name in names):
            return {}  # the file has changed since this store was made from it
        rows = Rows(recording, defaultdict(tuple, use.roles), dict(request.columns))
        lasts, firsts = np.flatnonzero(rows.last), np.flatnonzero(np.roll(rows.last, 1))
        ids = [rows[name].ravel()[lasts] for name in use.roles["episode"]]
        times = [rows[name].ravel() for name in use.roles.get("time", ())]
    times = [time.astype("M8[ns]") if time.dtype.kind == "M" else time for time in times]
    table = np.array([time.astype(float) for time in times]).reshape(-1, rows.count).T
    names = (", ".join(str(x).removesuffix(".0") for x in row) for row in zip(*ids, strict=True))
    ended = (rows.ended | rows.final)[lasts]
    spans = map(_Span, table[firsts].tolist(), table[lasts].tolist(), ended)
    return dict(zip(names, spans, strict=True))


def refuse_split_episodes(stores: Sequence[Store]) -> None:
    """Refuse sources in which an episode has not ended in one, and goes on later in another."""
    for (first, old), (second, new) in permutations([(x, _spans(x)) for x in stores], 2):
        shared = [name for name in old if name in new]
        timed = all(old[name].stop and new[name].start for name in shared)
        unended = [name for name in shared if not old[name].ended]
        split = [name for name in unended if not timed or new[name].start > old[name].stop]
        # Files that each count from 0 or 1 are separate logs, unless the times all say otherwise.
        renumbered = all(next(iter(spans), "") in ("0", "1") for spans in (old, new))
        if split and not (renumbered and (not timed or split != shared)):
            one, other = (store.provenance.origin["from"] for store in (first, second))
            raise UserError(
                f"Episode {split[0]} has not ended in {one}, and seems to continue in {other}. If "
                "it is one episode, put its rows in one file. If they are two, give them different "
                "names, or add a column `truncated` that is true in the last row of each episode."
            )
