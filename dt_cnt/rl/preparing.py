"""From a store to what a run trains on: its episodes, their batches, and the card's facts."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from dt_cnt.algos.registry import TRANSFORMERS
from dt_cnt.data import units
from dt_cnt.data.returns import returns_in_play
from dt_cnt.data.rewards import RewardTransform, normalising
from dt_cnt.data.spaces import Spaces
from dt_cnt.data.store import Store
from dt_cnt.data.windows import Windows
from dt_cnt.engine import parts
from dt_cnt.engine.seeds import generator
from dt_cnt.errors import UserError
from dt_cnt.progress import say
from dt_cnt.rl.agent import Card
from dt_cnt.rl.environments import GymTask, Playground
from dt_cnt.rl.expected_target import expected_target
from dt_cnt.rl.recipes import algorithm_class, own_settings
from dt_cnt.rl.settings import DataSettings, RlSettings, settled

MIN_STRETCH = 20  # steps that are worth holding out


class Prepared(NamedTuple):
    card: Card
    training: Windows
    held_out: Windows | None
    moments: dict[str, units.Moments]


def split_episodes(
    store: Store, returns: np.ndarray | None, s: DataSettings, seed: int = 0
) -> tuple[list[int], list[int]]:
    """Return the episodes to train on and those held out. `holdout` never takes the best."""
    kept = np.arange(len(store))
    if returns is not None:
        best_first = np.argsort(-(returns if s.top_fraction < 1 else store.returns), kind="stable")
        steps = store.lengths[best_first].cumsum()
        kept = best_first[: np.searchsorted(steps, s.top_fraction * steps[-1]) + 1]
    elif s.top_fraction < 1:
        raise UserError(f"--top-fraction needs rewards, and {store.path} has none.")
    if s.episodes is None:
        count = min(math.ceil(s.holdout * len(kept)), len(kept) - 1)
        order = torch.randperm(len(kept) - 1, generator=generator(s.seed, "holdout"))
        held = kept[1:][order[:count].numpy()]
    elif s.episodes <= len(kept):
        order = torch.randperm(len(kept), generator=generator(seed, "episodes"))
        held = np.sort(kept)[order[s.episodes :].numpy()]
    else:
        raise UserError(f"--train-episodes is {s.episodes:,}, but there are only {len(kept):,}.")
    return np.setdiff1d(kept, held).tolist(), sorted(held.tolist())


def _split(
    store: Store, s: DataSettings, seed: int, steps: int | None
) -> tuple[Store, list[int], list[int]]:
    """Like `split_episodes`, but a single episode is cut in two, in the store that is returned."""
    if s.stretch and len(store) == 1 and not s.episodes and s.holdout * store.steps >= MIN_STRETCH:
        return store.split(round((1 - s.holdout) * store.steps)), [0], [1]
    returns = returns_in_play(store, steps) if store.has_rewards else None
    return store, *split_episodes(store, returns, s, seed)


def held_out_steps(store: Store, s: DataSettings, seed: int = 0) -> np.ndarray:
    """Mark those that such a run holds out. A larger `holdout` takes the same ones, and more."""
    store, _, held = _split(store, s, seed, None)
    return np.isin(np.arange(len(store)), held).repeat(store.lengths)


def _of_returns(store: Store, returns: Any, quantile: float, steps: int | None) -> dict[str, Any]:
    """Return what the card says of them."""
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
    """An algorithm's own `clip_rewards` or `reward_scale` refers to the rewards as they are."""
    raw = any(map(settings.of_algorithm.get, ("clip_rewards", "reward_scale", "reward_shift")))
    if raw or not (settings.data.normalise_rewards and store.has_rewards):
        return None
    found = normalising(store)
    if outliers := int(((store.rewards < found.low) | (store.rewards > found.high)).sum()):
        say(
            f"Rewards far from all others: {outliers}. Training clips them to {found.low:.4g} and "
            f"{found.high:.4g}. If they are real, set data.normalise_rewards=false."
        )
    return None if found == RewardTransform() else found


def _of_rewards(store: Store, transform: RewardTransform | None) -> dict[str, Any]:
    """Return what the card says of the rewards that the algorithm will see."""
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
    store: Store, task: GymTask, s: RlSettings, inherited: dict[str, Any]
) -> GymTask:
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
    bounded = card.model.squash or card.model.policy not in TRANSFORMERS  # by a tanh
    return units.range_of_data(
        space, actions, inherited.get("action_range"), 0.05 if bounded else 9
    )


def prepare(
    settings: RlSettings,
    store: Store,
    environment: Playground,
    custom_model: bool,
    inherited: dict[str, Any],
    resumed: Mapping[str, Any] = {},
) -> Prepared:
    """`inherited` has the units of the run whose weights this one starts from, if any.

    `resumed` has the algorithm's settings as this run first took them from the data.
    """
    named, steps = settings.parts(), environment.episode_steps
    store, trained, held = _split(store, settings.data, settings.train.seed, steps)
    returns = returns_in_play(store, steps) if store.has_rewards else None
    continuous = not environment.spaces.action.n
    kind = algorithm_class(policy := settings.model.policy, settings.model.plans)
    own = {name: resumed.get(name) if x is None else x for name, x in settings.of_algorithm.items()}
    asked = own_settings(kind, policy, own)
    suited = kind.suited(asked, store, steps, settings.model.chunk)
    model = settings.model.model_copy(update={"chunk": settings.model.chunk or suited["chunk"]})
    own = {name: suited.get(name) if x is None else x for name, x in own.items()}
    transform = _reward_transform(store, settings)
    card = Card.model_validate(
        {
            "model": model,
            "cnt": settings.cnt,
            "eval": settled(settings.eval, model, settings.cnt, continuous, suited),
            "task": environment.task,
            "environment": environment,
            "algorithm": own,
            "compute": settings.train.compute,
            "custom_model": custom_model,
            "parts": {key: parts.fingerprint(name) for key, name in named.items()},
            "source": store.source,
            "columns": getattr(store.provenance, "columns", None),
            "max_timestep": int(store.lengths[trained].max()) - 1,
        }
        | _of_returns(store, returns, settings.eval.target_quantile, steps)
        | _of_rewards(store, transform)
        | ({"default_target": None} if model.policy in ("critic", "fqi") else {})
    )
    if settings.eval.expected_target and policy == "dt" and store.has_rewards:
        card = card.model_copy(update=expected_target(store, card.spaces))
    algorithm = card.make_algorithm(named.get("model.policy"))
    options: dict[str, Any] = {"spaces": card.spaces, "longest": steps}
    options |= {"transform": transform} if transform else {}
    on_disk = {"memory": False, "disk": True}.get(settings.data.kept_in)
    training = algorithm.batches(store, trained, on_disk=on_disk, **options)
    held_out = algorithm.batches(store, held, on_disk=True, **options) if held else None
    moments = training.moments()
    if card.spaces.stack > 1 and card.model.frames != "scaled":
        moments["frames"] = training.frame_moments()
    facts = {
        "lowest_target": float(training.returns.min()),
        "action_range": _action_range(card, training, inherited),
    }
    return Prepared(card.model_copy(update=facts), training, held_out, moments)
