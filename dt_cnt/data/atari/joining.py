"""Joining Atari stores into one, as for `--data A B`."""

from collections.abc import Sequence
from dataclasses import replace

from dt_cnt.data.joining import check_overlap, joined_path, store_name
from dt_cnt.data.provenance import AtariProvenance
from dt_cnt.data.store import Store, open_store
from dt_cnt.data.writer import save_episodes
from dt_cnt.errors import UserError


def joined(stores: Sequence[Store]) -> Store:
    """Return a store under data/cache that holds the episodes of all the given stores."""
    if (path := joined_path(stores)).exists():
        return open_store(path)
    first, names = stores[0], " and ".join(map(store_name, stores))
    if len({store.game for store in stores}) > 1:
        raise UserError(f"{names} hold different games.")
    # A step limit only cuts games short, so it may differ.
    protocol = max((store.protocol for store in stores), key=lambda one: one.max_steps)
    for name, value in protocol.model_dump(exclude={"max_steps"}).items():
        if any(getattr(store.protocol, name) != value for store in stores):
            raise UserError(
                f"{names} were recorded with different values of the emulator's {name}."
            )
    notes = [note for store in stores for note in store.provenance.notes]
    notes += check_overlap(stores, list(map(iter, stores)))
    clipped = any(store.rewards_clipped for store in stores)
    episodes = (episode for store in stores for episode in store)
    if clipped and not all(store.rewards_clipped for store in stores):
        notes.append("one source has clipped rewards, so the others' were clipped too")
        episodes = (replace(one, rewards=one.rewards.clip(-1, 1)) for one in episodes)
    provenance = AtariProvenance(
        game=first.game,
        source=first.source if len({store.source for store in stores}) == 1 else "other",
        rewards_clipped=clipped,
        protocol=protocol,
        origin={"format": "joined", "from": [str(store.path) for store in stores]},
        notes=tuple(dict.fromkeys(notes)),
        unreplayable=next((x for store in stores if (x := store.provenance.unreplayable)), ""),
    )
    return save_episodes(path, episodes, provenance, "Joining")
