"""Before training: split the episodes, take the data's statistics, and write the model card."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from dt_cnt.agent import Card
from dt_cnt.algos.registry import algorithm_class, validated_settings
from dt_cnt.data import units
from dt_cnt.data.holdout import split_store
from dt_cnt.data.returns import reachable_returns
from dt_cnt.data.rewards import RewardTransform, fit_reward_transform
from dt_cnt.data.spaces import Spaces, leaves
from dt_cnt.data.store import Store
from dt_cnt.data.windows import Windows
from dt_cnt.engine import plugins
from dt_cnt.envs.spec import EnvSpec, GymEnvSpec
from dt_cnt.models.object_finder import FRAMES_FOR_BACKGROUND, background
from dt_cnt.progress import say
from dt_cnt.settings.rl import RlSettings, resolve_eval
from dt_cnt.training.expected_target import expected_target


class Prepared(NamedTuple):
    card: Card
    training: Windows
    held_out: Windows | None
    moments: dict[str, units.Moments]


def _return_facts(store: Store, returns: Any, quantile: float, steps: int | None) -> dict[str, Any]:
    """Return the default target return, and the episode length that it is meant for."""
    if returns is None:
        return {"default_target": None}
    target = np.nanquantile(returns, quantile).item()
    nearest = np.nanargmin(np.abs(returns - target))
    timed = steps and (not store.terminated[nearest] or store.lengths[nearest] > steps)
    return {
        "default_target": target,
        "target_steps": steps if timed else None,
    }


def _reward_transform(store: Store, settings: RlSettings) -> RewardTransform | None:
    """Return the rewards' normalisation, unless the algorithm's own settings transform them."""
    raw = any(
        map(settings.algorithm_settings.get, ("clip_rewards", "reward_scale", "reward_shift"))
    )
    if raw or not (settings.data.normalise_rewards and store.has_rewards):
        return None
    found = fit_reward_transform(store)
    if outliers := int(((store.rewards < found.low) | (store.rewards > found.high)).sum()):
        say(
            f"Rewards far from all others: {outliers}. Training clips them to {found.low:.4g} and "
            f"{found.high:.4g}. If they are real, set data.normalise_rewards=false."
        )
    return None if found == RewardTransform() else found


def _reward_facts(store: Store, transform: RewardTransform | None) -> dict[str, Any]:
    """Return the ranges of the rewards and returns that the algorithm will see."""
    if not store.has_rewards:
        return {}
    rewards, returns = store.rewards, store.returns
    if transform:
        rewards = transform(rewards)
        returns = np.add.reduceat(rewards, store.episode_starts[: len(store)], dtype=np.float64)
    return {
        "reward_range": (rewards.min(), rewards.max()),
        "return_range": np.ptp(returns) or np.abs(returns).max() or 1,
    }


def in_model_units(
    store: Store, task: GymEnvSpec, s: RlSettings, inherited: dict[str, Any]
) -> GymEnvSpec:
    if s.model.units == "bounds":
        return task
    before = Spaces(**inherited["environment"]["spaces"]) if inherited else None
    spaces = units.fitted(store, task.spaces, before, s.data.unlogged_actions)
    return task.model_copy(update={"spaces": spaces})


def _action_range(card: Card, windows: Windows, inherited: dict[str, Any]) -> units.Range:
    space, actions = card.spaces.action, windows.actions[:-1]
    if space.n:
        return (), ()
    if card.model.units == "bounds":
        return units.range_of_bounds(space, actions)
    bounded = card.model.squash or not card.model.algorithm.imitates  # by a tanh
    return units.range_of_data(
        space, actions, inherited.get("action_range"), 0.05 if bounded else 9
    )


def prepare(
    settings: RlSettings,
    store: Store,
    environment: EnvSpec,
    custom_model: bool,
    inherited: dict[str, Any],
    resumed: Mapping[str, Any] = {},
) -> Prepared:
    """`inherited` has the units of the run whose weights this one starts from, if any.

    `resumed` has the algorithm's settings as this run first took them from the data.
    """
    plugin_names, steps = settings.plugins(), environment.episode_steps
    store, trained, held = split_store(store, settings.data, settings.train.seed, steps)
    returns = reachable_returns(store, steps) if store.has_rewards else None
    continuous = not environment.spaces.action.n
    algorithm_type = algorithm_class(policy := settings.model.policy)
    algorithm_settings = {
        name: resumed.get(name) if x is None else x
        for name, x in settings.algorithm_settings.items()
    }
    asked = validated_settings(algorithm_type, policy, algorithm_settings)
    inferred = algorithm_type.infer_from_data(asked, store, steps, settings.model.chunk)
    model = settings.model.model_copy(update={"chunk": settings.model.chunk or inferred["chunk"]})
    algorithm_settings = {
        name: inferred.get(name) if x is None else x for name, x in algorithm_settings.items()
    }
    transform = _reward_transform(store, settings)
    card = Card.model_validate(
        {
            "model": model,
            "cnt": settings.cnt,
            "eval": resolve_eval(settings.eval, model, settings.cnt, continuous, inferred),
            "task": environment.task,
            "environment": environment,
            "algorithm": algorithm_settings,
            "compute": settings.train.compute,
            "custom_model": custom_model,
            "parts": {key: plugins.fingerprint(name) for key, name in plugin_names.items()},
            "source": store.source,
            "columns": store.provenance.columns,
            "max_timestep": int(store.lengths[trained].max()) - 1,
        }
        | _return_facts(store, returns, settings.eval.target_quantile, steps)
        | _reward_facts(store, transform)
        | ({} if algorithm_type.has_default_target else {"default_target": None})
    )
    if settings.eval.expected_target and model.algorithm.reads_target and store.has_rewards:
        card = card.model_copy(update=expected_target(store, card.spaces))
    algorithm = card.make_algorithm(plugin_names.get("model.policy"))
    options: dict[str, Any] = {"spaces": card.spaces, "longest": steps}
    options |= {"transform": transform} if transform else {}
    on_disk = {"memory": False, "disk": True}.get(settings.data.kept_in)
    training = algorithm.batches(store, trained, on_disk=on_disk, **options)
    held_out = algorithm.batches(store, held, on_disk=True, **options) if held else None
    moments = training.moments()
    if card.model.encoder == "objects":
        moments["background"] = background(training.spaced_frames(FRAMES_FOR_BACKGROUND))
    elif card.spaces.stack > 1 and card.model.frames != "scaled":
        moments["frames"] = training.frame_moments()
    for path, space in leaves(card.spaces.observation.nest):
        if space.kind == "image" and card.model.keypoints:
            moments[f"pixels{path}"] = training.frame_moments(path)
    facts = {
        "lowest_target": float(training.returns.min()),
        "action_range": _action_range(card, training, inherited),
    }
    return Prepared(card.model_copy(update=facts), training, held_out, moments)
