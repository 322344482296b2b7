"""Writing a store as a Minari data set."""

import re
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np

from dt_cnt.data.atari.games import rom_id
from dt_cnt.data.discover import minari_home
from dt_cnt.data.environment import Environment, bare
from dt_cnt.data.formats.minari import MANIFEST_KEY, VERSION_KEY, naming_damage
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
    if space.values:  # Minari has no space of chosen numbers, so only our manifest keeps them
        return spaces.Box(-np.inf, np.inf, (), np.float64)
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


def _task(about: GymProvenance) -> Any:
    """Without an entry point, or with a wrapper that is not known, Minari could not make it."""
    from gymnasium.envs.registration import EnvSpec, WrapperSpec, registry

    if (env := about.env) is None or any(wrapper.options is None for wrapper in env.wrappers):
        return None
    known = Environment.of_spec(vars(registry[bare(env.id)])) if bare(env.id) in registry else env
    if not (entry_point := env.entry_point or known.entry_point):
        return None
    wrappers = (
        WrapperSpec(w.name, f"gymnasium.wrappers:{w.name}", w.options) for w in env.wrappers
    )
    return EnvSpec(
        bare(env.id),
        entry_point,
        max_episode_steps=env.max_steps if about.spaces.declared else known.max_steps,
        kwargs=known.options | env.options,
        additional_wrappers=tuple(wrappers),
    )


def _environment(store: Store) -> Any:
    """Return Gymnasium's description of it, if it has one."""
    from gymnasium.envs.registration import EnvSpec, WrapperSpec

    if isinstance(store.provenance, GymProvenance):
        return _task(store.provenance)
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


def _dataset_id(out: Path) -> str:
    """In Minari's own folder the id must be the path, and one bad name breaks its whole listing."""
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
    about = store.provenance
    repeat = "" if store.has_final.all() else " Where a final observation is not known, it repeats."
    found: dict[str, Any] = {"dataset_id": name, "description": f"From dt-cnt: {store!r}.{repeat}"}
    if isinstance(about, GymProvenance) and about.references:
        found |= dict(zip(("ref_min_score", "ref_max_score"), about.references, strict=True))
    if isinstance(about, GymProvenance) and about.env and about.env.requirements:
        found["requirements"] = list(about.env.requirements)
    return found | {MANIFEST_KEY: about.model_dump_json(), VERSION_KEY: FORMAT_VERSION}


def export_minari(store: Store, out: Path) -> None:
    """Minari wants each episode's final observation. Where it is not known, the last repeats."""
    if not store.has_rewards:
        raise UserError(f"{store.path} has no rewards, and Minari needs them.")
    if store.spaces.action.factors:
        raise UserError(
            f"The actions of {store.path} are {store.spaces.action}, which is not exported."
        )
    name = _dataset_id(out)
    with naming_damage(out):
        import minari
        from minari import namespace
        from minari.dataset.minari_storage import MinariStorage

    first, spaces = store[0], store.spaces
    given = _space(spaces.observation, first.frames), _space(spaces.action, first.actions)
    with atomic_folder(out) as folder, Progress("Exporting", len(store.actions), "steps") as bar:
        storage = MinariStorage.new(
            folder / "data", *given, _environment(store), jpeg_encoding=False
        )
        for episode in store:
            last = np.arange(len(episode)) == len(episode) - 1
            final = (
                mapped(itemgetter(-1), episode.frames) if episode.final is None else episode.final
            )
            seen = mapped(lambda steps, one: np.concatenate([steps, [one]]), episode.frames, final)
            ends: Any = last & episode.terminated, last & (not episode.terminated)
            columns: Any = seen, episode.actions, episode.rewards, *ends
            names = "observations", "actions", "rewards", "terminations", "truncations"
            fields: Any = dict(zip(names, columns, strict=True))
            storage.update_episodes([minari.data_collector.EpisodeBuffer(**fields)])
            bar.advance(len(episode))
        storage.update_metadata(_metadata(store, name) | {"minari_version": minari.__version__})
    space = name.rpartition("/")[0]
    if space and space not in namespace.list_local_namespaces():
        namespace.create_namespace(space)
