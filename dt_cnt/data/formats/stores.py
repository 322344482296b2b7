"""Reading a store as a source, so that a smaller sample can be imported from it."""

from functools import partial

from dt_cnt.data.source import DataLocation, Entries, Entry, ReadOptions, Shard, Source
from dt_cnt.data.store import Store, open_store
from dt_cnt.errors import UserError


def store_entries(store: Store, request: ReadOptions) -> Entries:
    for index, (steps, origin) in enumerate(zip(store.lengths, store.origins, strict=True)):
        if request.wants_checkpoint(origin):
            yield Entry(int(steps), partial(lambda i: [store[i]], index))


def read_store(location: DataLocation, request: ReadOptions) -> Source:
    store = open_store(location.path)
    if store.game:
        request.resolve_game(store.game, location.path)
    elif request.is_atari(False):
        raise UserError(f"{location.path} holds no Atari data. train-gym takes it.")
    if request.checkpoints and store.provenance.episode_origin != "checkpoint":
        raise UserError(f"{location.path} names no checkpoints, so --checkpoints cannot apply.")
    shard = Shard(store.path, partial(store_entries, store, request), True)
    return Source("store", store.provenance, [shard])
