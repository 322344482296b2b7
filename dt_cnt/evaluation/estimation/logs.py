"""The logs as flat arrays in the data's own units, split into training and held-out episodes."""

import hashlib
import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dt_cnt.algos import lookback
from dt_cnt.algos.history import HistoryFeatures, Lookback, Past
from dt_cnt.data import units
from dt_cnt.data.holdout import held_out_steps
from dt_cnt.data.returns import reachable_returns
from dt_cnt.data.spaces import MASK, Nest, Space, leaves, mapped
from dt_cnt.data.step_table import width
from dt_cnt.data.store import Store
from dt_cnt.errors import UserError
from dt_cnt.evaluation.estimation.limits import Limits, unclipped
from dt_cnt.settings.rl import DataSettings

MIN_STEPS, MIN_EPISODES = 1000, 10
MAX_EPISODE_STEPS, SEGMENT_STEPS = 10_000, 1000
MAX_WIDTH = 1024  # columns of a state and an action together, after one-hot encoding
MAX_VALUES = 20_000_000  # From larger logs, only evenly spaced episodes are read.
TIMED_SHARE = 0.1  # If this share of episodes terminates at the longest length, it is a time limit.
TIME_BINS = 16  # An episode's timesteps fall into this many bins.
HELD_OUT = 0.1  # This share of the episodes is held out, by the same split as in training.


class NoEstimateError(UserError):
    """These logs allow no estimate for any policy. The message says why."""


def flat(space: Space, steps: Nest) -> np.ndarray:
    """Flatten to (N, D). Discrete values become one-hot, and NaNs are filled and flagged."""

    def columns(part: Space, values: np.ndarray) -> np.ndarray:
        values = np.reshape(values, (len(values), -1))
        if part.fill:
            return np.hstack([np.where(np.isnan(values), part.fill, values), np.isnan(values)])
        return part.indices(values) == np.arange(part.n) if part.n else values

    return np.hstack([x for _, x in leaves(mapped(columns, space.nest, steps))]).astype(float)


def column_slices(space: Space) -> Nest:
    """Return the slice of `flat`'s columns that holds each part of the space."""
    result, end = {}, 0
    for path, part in leaves(space.nest):
        result[path] = slice(end, end := end + width(part))
    return mapped(result.get, space.paths())


def nested(space: Space, rows: np.ndarray) -> Nest:
    """Undo `flat`. A discrete value is the argmax of its columns."""

    def steps(part: Space, columns: slice) -> np.ndarray:
        values = rows[:, columns]
        if part.fill:
            values = np.where(values[:, part.size :] > 0.5, np.nan, values[:, : part.size])
        return part.stored(values.argmax(1)) if part.n else values.reshape(-1, *part.shape)

    return mapped(steps, space.nest, column_slices(space))


class Steps(NamedTuple):
    states: np.ndarray  # (N, D)
    actions: np.ndarray  # (N, A)
    changes: np.ndarray  # (N, D): the next state minus this one, or NaN where it was not logged
    rewards: np.ndarray  # (N, 1)
    terminated: np.ndarray  # (N,)
    times: np.ndarray  # (N,): the timestep within the episode


class Scaler:
    """Standardises columns for a network, and back. A constant column is encoded as zero."""

    def __init__(self, rows: np.ndarray) -> None:
        known = np.ma.masked_invalid(rows)
        self.mean, self.std = known.mean(0).filled(0), known.std(0).filled(0)
        self.std[np.ma.ptp(known, axis=0).filled(0) == 0] = 0

    def encode(self, rows: np.ndarray) -> Tensor:
        std = np.where(self.std > 0, self.std, np.inf)
        return torch.from_numpy((rows - self.mean) / std).float()

    def decode(self, values: Tensor) -> np.ndarray:
        return np.asarray(self.mean + self.std * values.numpy())


def _require_usable(store: Store) -> None:
    parts = [part for _, part in leaves(store.spaces.observation.nest)]
    size = sum(part.size for part in [*parts, store.spaces.action])
    for wrong, reason in [
        (any(part.kind == "image" for part in parts), "have images, which it cannot simulate"),
        (not store.has_rewards, "have no rewards"),
        (store.shuffled, "are shuffled, so they do not show how episodes start"),
        (size > MAX_WIDTH, f"have {size:,} values a step, and the limit is {MAX_WIDTH:,}"),
        (store.steps < MIN_STEPS, f"have {store.steps:,} steps, and it needs {MIN_STEPS:,}"),
    ]:
        if wrong:
            raise NoEstimateError(f"There is no estimate, since the logs {reason}.")


class Logs:
    """`steps` is the task's time limit. Without one, rollouts last as long as logged episodes.

    Very few or very long episodes are split into segments, each of which counts as an episode.
    """

    def __init__(self, store: Store, steps: int | None, data_seed: int = 0) -> None:
        _require_usable(store)
        if steps and steps > MAX_EPISODE_STEPS:
            raise NoEstimateError(
                f"There is no estimate of episodes of over {MAX_EPISODE_STEPS:,} steps. "
                "`estimate --max-steps` sets fewer."
            )
        self.store, self.spaces = store, units.fitted(store, store.spaces, None)
        rows, self.store_rows = self._load()
        self.logged = rows  # `all` is the same, but with saturated sensors restored.
        states, changes = unclipped(rows.states, rows.actions, rows.changes, rows.times)
        self.all = rows = rows._replace(states=states, changes=changes)
        longest = int(store.lengths.max())
        segmented = len(store) < MIN_EPISODES or longest > MAX_EPISODE_STEPS
        self.steps = steps or (SEGMENT_STEPS if segmented else longest)
        if not segmented and (store.terminated & (store.lengths == longest)).mean() >= TIMED_SHARE:
            rows.terminated[rows.times + 1 == longest] = False
            self.steps = min(self.steps, longest)
        self._span = math.inf if segmented else longest
        self.times = rows.times % self.steps if segmented else rows.times
        firsts = self.times == 0
        self.episodes, starts = firsts.cumsum() - 1, firsts.nonzero()[0]
        lengths = np.diff(starts, append=len(firsts))
        terminated = rows.terminated[starts + lengths - 1]
        complete = terminated | (lengths == self.steps) | (not segmented)
        if complete.sum() < MIN_EPISODES:
            raise NoEstimateError(
                f"There is no estimate, since that needs {MIN_EPISODES} episodes, or segments of "
                f"{self.steps:,} steps. `estimate --max-steps` makes those shorter."
            )
        self.start_rows, self.starts = starts[complete], rows.states[starts[complete]]
        # Without a time limit, a rollout is truncated where its logged episode was.
        self.lengths = np.where(terminated | bool(steps), self.steps, lengths)[complete]
        returns = np.add.reduceat(rows.rewards[:, 0], starts)[complete]
        self.mean_return = float(
            np.nanmean(reachable_returns(store, steps) if steps and not segmented else returns)
        )
        self.return_range = returns.min(), returns.max()
        split = DataSettings(holdout=HELD_OUT, seed=data_seed)
        held = held_out_steps(store, split)[self.store_rows]
        self.held_out = held if 0 < held.mean() < 1 else self.episodes == self.episodes[-1]
        self._compute_features(segmented)
        self._limits, self.valid_rewards = Limits(rows.states), Limits(rows.rewards)
        self.sensor_limits = Limits(self.logged.states)

    def _compute_features(self, segmented: bool) -> None:
        """Compute each step's history, and the features (N, F) that the networks read."""
        rows, reads = self.all, lookback.needed(self.store)
        if segmented:  # A segment starts at an arbitrary step, so its start and time mean nothing.
            reads = Lookback(reads.past_actions, reads.past_observations)
        self._state_scaler, self.action_scaler = Scaler(rows.states), Scaler(rows.actions)
        self.history = HistoryFeatures(reads, rows.states.shape[1], rows.actions.shape[1])
        given = *self._encoded(rows.states, rows.actions), torch.from_numpy(rows.times)
        self.features = self.history.table(*given, fit=True)
        self._pasts = self.history.pasts(*given)

    def _encoded(self, states: np.ndarray, actions: np.ndarray) -> tuple[Tensor, Tensor]:
        return self._state_scaler.encode(states), self.action_scaler.encode(actions)

    def past_of(self, rows: np.ndarray) -> Past:
        return {name: part[rows] for name, part in self._pasts.items()}

    def advance(self, past: Past, states: np.ndarray, actions: np.ndarray) -> Past:
        return self.history.advance(past, *self._encoded(states, actions))

    def features_of(self, past: Past, states: np.ndarray) -> Tensor:
        """Return the features (N, F) of simulated states."""
        return self.history(past, self._state_scaler.encode(states))

    def _load(self) -> tuple[Steps, np.ndarray]:
        """Return the steps, and their indices in the store."""
        store, space, result = self.store, self.spaces.observation, []
        size = width(space) + self.spaces.action.size
        every = min(-(-store.steps * size // MAX_VALUES), max(len(store) // MIN_EPISODES, 1))
        for episode in store.episodes(range(0, len(store), every)):
            states, times = flat(space, episode.frames), np.arange(len(episode))
            final = np.nan * states[:1]
            if episode.final is not None:
                final = flat(space, mapped(lambda x: np.array([x]), episode.final))
            changes = np.diff(states, axis=0, append=final)
            actions, rewards = flat(self.spaces.action, episode.actions), episode.rewards[:, None]
            terminated = episode.terminated & (times == times[-1])
            result.append((states, actions, changes, rewards, terminated, times))
        chosen = (np.arange(len(store)) % every == 0).repeat(store.lengths)
        return Steps(*map(np.concatenate, zip(*result, strict=True))), np.flatnonzero(chosen)

    @property
    def training(self) -> Steps:
        return Steps(*(column[~self.held_out] for column in self.all))

    def time_bin(self, times: np.ndarray) -> np.ndarray:
        return np.asarray((times * TIME_BINS / self._span).clip(max=TIME_BINS - 1), np.int64)

    def digest(self) -> str:
        """Return a hash of everything that a simulator learns from."""
        rows = self.training
        learned = rows._replace(times=self.time_bin(rows.times))
        parts = *learned, np.array(self.history.lookback)
        return hashlib.sha256(b"".join(x.tobytes() for x in parts)).hexdigest()

    def valid_states(self, states: np.ndarray) -> np.ndarray:
        """Project predicted states (N, D) to the nearest valid ones."""
        space, result = self.spaces.observation, self._limits(states)
        slices = dict(leaves(column_slices(space)))
        for path, part in leaves(space.nest):
            columns = slices[path]
            largest = states[:, columns].argmax(1)[:, None] == np.arange(width(part))
            if part.n:
                result[:, columns] = largest
            elif part.fill:
                result[:, columns] = flat(part, nested(part, result[:, columns]))
            elif path == f"/{MASK}":  # At least one action is always allowed.
                result[:, columns] = np.maximum(result[:, columns], largest)
        return result
