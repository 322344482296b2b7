"""Writing a store as a Minari data set."""

from pathlib import Path
from typing import Any

import numpy as np

from dt_cnt.data.atari.games import rom_id
from dt_cnt.data.formats.minari import MANIFEST_KEY, naming_damage
from dt_cnt.data.provenance import GymProvenance
from dt_cnt.data.spaces import Nest, Space, mapped
from dt_cnt.data.store import Store
from dt_cnt.files import atomic_folder
from dt_cnt.progress import Progress


def _space(space: Space, steps: Nest) -> Any:
    from gymnasium import spaces

    if space.kind == "dict":
        return spaces.Dict({key: _space(part, steps[key]) for key, part in space.parts.items()})
    if space.kind == "discrete":
        return spaces.Discrete(space.n, start=space.start)
    if space.kind == "image":
        return spaces.Box(0, 255, space.shape, np.uint8)
    low, high = (
        np.reshape(
            [sign * np.inf if x is None else x for x in end or [None] * space.size], space.shape
        )
        for sign, end in ((-1, space.low), (1, space.high))
    )
    kind = steps.dtype if steps.dtype.kind == "f" else np.dtype("f8")
    return spaces.Box(low.astype(kind), high.astype(kind), dtype=kind)


def _environment(store: Store) -> Any:
    """Return Gymnasium's description of it, where its id is known."""
    from gymnasium.envs.registration import EnvSpec, WrapperSpec, registry

    if isinstance(store.provenance, GymProvenance):
        env = store.provenance.env
        if env is None or ":" in env.id:
            return None
        known = registry.get(env.id)
        entry = known.entry_point if known and isinstance(known.entry_point, str) else None
        only_named = not store.provenance.spaces.declared
        limit = known.max_episode_steps if known and only_named else env.max_steps
        return EnvSpec(env.id, entry, max_episode_steps=limit, kwargs=dict(env.options))
    game, emulation = store.game, store.protocol
    options = {"game": rom_id(game), "frameskip": 1, "repeat_action_probability": emulation.sticky}
    options["max_num_frames_per_episode"] = 4 * emulation.max_steps
    preprocessing = {"noop_max": emulation.noop_max, "frame_skip": 4, "screen_size": 84}
    wrapper = WrapperSpec(
        "AtariPreprocessing", "gymnasium.wrappers:AtariPreprocessing", preprocessing
    )
    return EnvSpec(
        f"ALE/{game}-v5", "ale_py.env:AtariEnv", kwargs=options, additional_wrappers=(wrapper,)
    )


def export_minari(store: Store, out: Path) -> None:
    """A store lacks the observation after an episode's last action, so the one before repeats."""
    with naming_damage(out):
        import minari
        from minari.dataset.minari_storage import MinariStorage

    first, spaces = store[0], store.spaces
    given = _space(spaces.observation, first.frames), _space(spaces.action, first.actions)
    with atomic_folder(out) as folder, Progress("Exporting", len(store.actions), "steps") as bar:
        storage = MinariStorage.new(
            folder / "data", *given, _environment(store), jpeg_encoding=False
        )
        for episode in store:
            last = np.arange(len(episode)) == len(episode) - 1
            seen = mapped(lambda steps: np.concatenate([steps, steps[-1:]]), episode.frames)
            ends: Any = last & episode.terminated, last & (not episode.terminated)
            columns: Any = seen, episode.actions, episode.rewards, *ends
            names = "observations", "actions", "rewards", "terminations", "truncations"
            fields: Any = dict(zip(names, columns, strict=True))
            storage.update_episodes([minari.data_collector.EpisodeBuffer(**fields)])
            bar.advance(len(episode))
        about: dict[str, Any] = {
            "dataset_id": out.resolve().name,
            "minari_version": minari.__version__,
        }
        about["description"] = (
            f"From dt-cnt: {store!r}. Each episode's last observation is a repeat."
        )
        about[MANIFEST_KEY] = store.provenance.model_dump_json()
        if isinstance(store.provenance, GymProvenance) and store.provenance.references:
            about["ref_min_score"], about["ref_max_score"] = store.provenance.references
        storage.update_metadata(about)
