"""A store as a source, to take a smaller sample from it."""

from functools import partial

from dt_cnt.data.episode import Episode
from dt_cnt.data.source import Entries, Entry, Found, Request, Shard, Source
from dt_cnt.data.store import Store, open_store
from dt_cnt.errors import UserError


def _load(store: Store, index: int) -> list[Episode]:
    return [store[index]]


def store_entries(store: Store, request: Request) -> Entries:
    for index, (steps, origin) in enumerate(zip(store.lengths, store.origins, strict=True)):
        if request.wants_checkpoint(origin):
            yield Entry(int(steps), partial(_load, store, index))


def read(found: Found, request: Request) -> Source:
    store = open_store(found.path)
    if request.is_atari(bool(store.game)) != bool(store.game):
        other = f"{store.game} data. train-atari takes that" if store.game else ""
        raise UserError(f"{found.path} holds {other or 'no Atari data. train-gym takes it'}.")
    if store.game:
        request.settle_game(store.game, found.path)
    if request.checkpoints and store.provenance.episode_origin != "checkpoint":
        raise UserError(f"{found.path} names no checkpoints, so --checkpoints cannot apply.")
    shard = Shard(store.path, partial(store_entries, store, request), True)
    return Source("store", store.provenance, [shard])
