"""Writing a store as a Minari data set."""

import re
from dataclasses import replace
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np

from dt_cnt.data.atari.games import rom_id
from dt_cnt.data.discover import minari_home
from dt_cnt.data.environment import Environment, without_module
from dt_cnt.data.episode import append_final
from dt_cnt.data.formats.minari import MANIFEST_KEY, VERSION_KEY, reporting_damage
from dt_cnt.data.provenance import GymProvenance
from dt_cnt.data.spaces import Nest, Space, mapped
from dt_cnt.data.store import Store
from dt_cnt.errors import UserError
from dt_cnt.files import atomic_folder
from dt_cnt.progress import Progress
from dt_cnt.upgrade import FORMAT_VERSION

ID = re.compile(r"([\w-]{2,}/)*[\w-]+-v\d+")


def _space(space: Space, steps: Nest) -> Any:
    from gymnasium import spaces

    if space.kind == "dict":
        return spaces.Dict({key: _space(part, steps[key]) for key, part in space.parts.items()})
    if space.values:  # Minari has no space for a list of numbers, so only our metadata keeps it
        return spaces.Box(-np.inf, np.inf, (), np.float64)
    if space.kind == "discrete":
        return spaces.Discrete(space.n, start=space.start)
    if space.kind == "image":
        return spaces.Box(0, 255, space.shape, np.uint8)
    dtype = steps.dtype if steps.dtype.kind == "f" else np.dtype("f8")
    low = [-np.inf if x is None else x for x in space.low or [None] * space.size]
    high = [np.inf if x is None else x for x in space.high or [None] * space.size]
    bounds = np.array([low, high], dtype).reshape(2, *space.shape)
    return spaces.Box(bounds[0, ...], bounds[1, ...], dtype=dtype)


def _gym_spec(provenance: GymProvenance) -> Any:
    """Return the task's EnvSpec, or None if its entry point or one of its wrappers is unknown."""
    from gymnasium.envs.registration import EnvSpec, WrapperSpec, registry

    if (env := provenance.env) is None or any(wrapper.options is None for wrapper in env.wrappers):
        return None
    known = (
        Environment.of_spec(vars(registry[without_module(env.id)]))
        if without_module(env.id) in registry
        else env
    )
    if not (entry_point := env.entry_point or known.entry_point):
        return None
    specs = [WrapperSpec(w.name, f"gymnasium.wrappers:{w.name}", w.options) for w in env.wrappers]
    return EnvSpec(
        without_module(env.id),
        entry_point,
        max_episode_steps=env.max_steps if provenance.spaces.declared else known.max_steps,
        kwargs=known.options | env.options,
        additional_wrappers=tuple(specs),
    )


def _env_spec(store: Store) -> Any:
    """Return the Gymnasium EnvSpec of a store's environment, or None."""
    from gymnasium.envs.registration import EnvSpec, WrapperSpec

    if not store.game:
        return _gym_spec(store.provenance)
    game, emulation = store.game, store.protocol
    options = {"game": rom_id(game), "frameskip": 1, "repeat_action_probability": emulation.sticky}
    options["max_num_frames_per_episode"] = 4 * emulation.max_steps
    preprocessing = {"noop_max": emulation.noop_max, "frame_skip": 4, "screen_size": 84}
    name, entry_point = "AtariPreprocessing", "ale_py.env:AtariEnv"
    wrappers = (WrapperSpec(name, f"gymnasium.wrappers:{name}", preprocessing),)
    return EnvSpec(f"ALE/{game}-v5", entry_point, kwargs=options, additional_wrappers=wrappers)


def _dataset_id(out: Path) -> str:
    """Return the export's id. Inside Minari's folder, one invalid id breaks Minari's listing."""
    out, home = out.resolve(), minari_home().resolve()
    if not out.is_relative_to(home):
        name = re.sub(r"[^\w-]", "_", out.name)
        return name if ID.fullmatch(name) else f"{name}-v0"
    if not ID.fullmatch(name := out.relative_to(home).as_posix()):
        raise UserError(
            f"Minari cannot list {name}. An id is like mine/{out.stem}-v0: it has letters, digits, "
            "- and _, and ends in a version. Choose such an --out."
        )
    return name


def _metadata(store: Store, name: str) -> dict[str, Any]:
    provenance = store.provenance
    note = "" if store.has_final.all() else " Where a final observation is not known, it repeats."
    metadata: dict[str, Any] = {"dataset_id": name, "description": f"From dt-cnt: {store!r}.{note}"}
    if provenance.references:
        metadata["ref_min_score"], metadata["ref_max_score"] = provenance.references
    if provenance.env and provenance.env.requirements:
        metadata["requirements"] = list(provenance.env.requirements)
    return metadata | {MANIFEST_KEY: provenance.model_dump_json(), VERSION_KEY: FORMAT_VERSION}


def export_minari(store: Store, out: Path) -> None:
    """Export a store. Minari needs final observations, so a missing one repeats the last one."""
    if not store.has_rewards:
        raise UserError(f"{store.path} has no rewards, and Minari needs them.")
    if (action := store.spaces.action).factors:
        raise UserError(f"The actions of {store.path} are {action}, which is not exported.")
    name = _dataset_id(out)
    with reporting_damage(out):
        import minari
        from minari import namespace
        from minari.dataset.minari_storage import MinariStorage

    first, spaces = store[0], store.spaces
    given = _space(spaces.observation, first.frames), _space(spaces.action, first.actions)
    with atomic_folder(out) as folder, Progress("Exporting", len(store.actions), "steps") as bar:
        spec = _env_spec(store)
        storage = MinariStorage.new(folder / "data", *given, spec, jpeg_encoding=False)
        for episode in store:
            last = np.arange(len(episode)) == len(episode) - 1
            if episode.final is None:
                episode = replace(episode, final=mapped(itemgetter(-1), episode.frames))
            ends: Any = last & episode.terminated, last & (not episode.terminated)
            columns: Any = append_final(episode).frames, episode.actions, episode.rewards, *ends
            names = "observations", "actions", "rewards", "terminations", "truncations"
            fields: Any = dict(zip(names, columns, strict=True))
            storage.update_episodes([minari.data_collector.EpisodeBuffer(**fields)])
            bar.advance(len(episode))
        storage.update_metadata(_metadata(store, name) | {"minari_version": minari.__version__})
    space = name.rpartition("/")[0]
    if space and space not in namespace.list_local_namespaces():
        namespace.create_namespace(space)
