"""Logs as a simulator reads them: rows of numbers, in episodes of which some are held out."""

import hashlib
import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dt_cnt.algos import lookback
from dt_cnt.algos.history import HistoryFeatures, Past
from dt_cnt.data import units
from dt_cnt.data.holdout import held_out_steps
from dt_cnt.data.returns import returns_in_play
from dt_cnt.data.spaces import MASK, Nest, Space, leaves, mapped
from dt_cnt.data.step_table import width
from dt_cnt.data.store import Store
from dt_cnt.errors import UserError
from dt_cnt.evaluation.estimation.limits import Limits, uncapped
from dt_cnt.settings.rl import DataSettings

MIN_STEPS, MIN_EPISODES = 1000, 10
MAX_EPISODE_STEPS, STRETCH_STEPS = 10_000, 1000
MAX_WIDTH = 1024  # values of a state and an action, with one for each choice of a category
MAX_VALUES = 20_000_000  # of larger logs, evenly spaced episodes are read
TIMED_SHARE = 0.1
PERIODS = 16  # into which an episode's time is divided
HELD_OUT = 0.1  # of the episodes, among which are those that a run holds out


class CannotKnowError(UserError):
    """These logs give no estimate. The message says why."""


def flat(space: Space, steps: Nest) -> np.ndarray:
    """Return rows (N, values). A choice becomes a 1 among zeros. Gaps are filled and marked."""

    def columns(part: Space, values: np.ndarray) -> np.ndarray:
        values = np.reshape(values, (len(values), -1))
        if part.fill:
            return np.hstack([np.where(np.isnan(values), part.fill, values), np.isnan(values)])
        return part.indices(values) == np.arange(part.n) if part.n else values

    return np.hstack([x for _, x in leaves(mapped(columns, space.nest, steps))]).astype(float)


def places(space: Space) -> Nest:
    """Return the nest of the slices that its parts take in such rows."""
    found, end = {}, 0
    for path, part in leaves(space.nest):
        found[path] = slice(end, end := end + width(part))
    return mapped(found.get, space.paths())


def nested(space: Space, rows: np.ndarray) -> Nest:
    """Undo `flat`. Of a choice's values, the largest counts."""

    def steps(part: Space, place: slice) -> np.ndarray:
        values = rows[:, place]
        if part.fill:
            values = np.where(values[:, part.size :] > 0.5, np.nan, values[:, : part.size])
        return part.stored(values.argmax(1)) if part.n else values.reshape(-1, *part.shape)

    return mapped(steps, space.nest, places(space))


class Steps(NamedTuple):
    states: np.ndarray  # (N, D)
    actions: np.ndarray  # (N, A)
    changes: np.ndarray  # (N, D) NaN where the logs lack the next state
    rewards: np.ndarray  # (N, 1)
    ended: np.ndarray  # (N,) by the task itself
    times: np.ndarray  # (N,) within the episode


class Units:
    """Between rows and a network's values. A column that never varies is never read."""

    def __init__(self, rows: np.ndarray) -> None:
        known = np.ma.masked_invalid(rows)
        self.mean, self.spread = known.mean(0).filled(0), known.std(0).filled(0)
        self.spread[np.ma.ptp(known, axis=0).filled(0) == 0] = 0

    def encode(self, rows: np.ndarray) -> Tensor:
        spread = np.where(self.spread > 0, self.spread, np.inf)
        return torch.from_numpy((rows - self.mean) / spread).float()

    def decode(self, values: Tensor) -> np.ndarray:
        return np.asarray(self.mean + self.spread * values.numpy())


def _require_usable(store: Store) -> None:
    parts = [part for _, part in leaves(store.spaces.observation.nest)]
    size = sum(part.size for part in [*parts, store.spaces.action])
    for wrong, reason in [
        (any(part.kind == "image" for part in parts), "have images, which it cannot simulate"),
        (not store.has_rewards, "have no rewards"),
        (store.shuffled, "are shuffled, so they do not show how episodes start"),
        (size > MAX_WIDTH, f"have {size:,} values a step, and the limit is {MAX_WIDTH:,}"),
        (store.steps < MIN_STEPS, f"have {store.steps:,} steps, and it takes {MIN_STEPS:,}"),
    ]:
        if wrong:
            raise CannotKnowError(f"There is no estimate, since the logs {reason}.")


class Logs:
    """`steps` is the task's time limit. Without one, an episode lasts as the logs' own do.

    Few or very long episodes are cut into stretches, each of which counts as an episode.
    """

    def __init__(self, store: Store, steps: int | None, data_seed: int = 0) -> None:
        _require_usable(store)
        if steps and steps > MAX_EPISODE_STEPS:
            raise CannotKnowError(
                f"There is no estimate of episodes of over {MAX_EPISODE_STEPS:,} steps. "
                "`estimate --max-steps` sets fewer."
            )
        self.store, self.spaces = store, units.fitted(store, store.spaces, None)
        rows, self.store_rows = self._read()
        self.logged = rows
        states, changes = uncapped(rows.states, rows.actions, rows.changes, rows.times)
        self.all = rows = rows._replace(states=states, changes=changes)
        longest = int(store.lengths.max())
        cut = len(store) < MIN_EPISODES or longest > MAX_EPISODE_STEPS
        self.steps = steps or (STRETCH_STEPS if cut else longest)
        # Where many episodes end at the longest length, that is a time limit by another name.
        if not cut and (store.terminated & (store.lengths == longest)).mean() >= TIMED_SHARE:
            rows.ended[rows.times + 1 == longest] = False
            self.steps = min(self.steps, longest)
        self._span = math.inf if cut else longest
        self.times = rows.times % self.steps if cut else rows.times  # as play counts them
        firsts = self.times == 0
        self.episodes, starts = firsts.cumsum() - 1, firsts.nonzero()[0]
        lengths = np.diff(starts, append=len(firsts))
        ended = rows.ended[starts + lengths - 1]
        whole = ended | (lengths == self.steps) | (not cut)
        if whole.sum() < MIN_EPISODES:
            raise CannotKnowError(
                f"There is no estimate, since that takes {MIN_EPISODES} episodes, or stretches of "
                f"{self.steps:,} steps. `estimate --max-steps` makes those shorter."
            )
        self.start_rows, self.starts = starts[whole], rows.states[starts[whole]]
        self.lengths = np.where(ended | bool(steps), self.steps, lengths)[whole]  # that play takes
        returns = np.add.reduceat(rows.rewards[:, 0], starts)[whole]
        self.mean_return = float(
            np.nanmean(returns_in_play(store, steps) if steps and not cut else returns)
        )
        self.return_range = returns.min(), returns.max()
        held = held_out_steps(store, DataSettings(holdout=HELD_OUT, seed=data_seed))[
            self.store_rows
        ]
        self.held = held if 0 < held.mean() < 1 else self.episodes == self.episodes[-1]
        self._remember(cut)
        self._limits, self.possible_reward = Limits(rows.states), Limits(rows.rewards)
        self.as_sensed = Limits(self.logged.states)

    def _remember(self, cut: bool) -> None:
        """Give each step its past, and the features that the networks read."""
        rows, reads = self.all, lookback.needed(self.store)
        if cut:  # a stretch is no episode, whose start or time could matter
            reads = reads._replace(
                totals=False, products=False, first_observation=False, time=False
            )
        self._state_units, self.action_units = Units(rows.states), Units(rows.actions)
        self.history = HistoryFeatures(reads, rows.states.shape[1], rows.actions.shape[1])
        given = *self._encoded(rows.states, rows.actions), torch.from_numpy(rows.times)
        self.features = self.history.table(*given, fit=True)
        self._pasts = self.history.pasts(*given)

    def _encoded(self, states: np.ndarray, actions: np.ndarray) -> tuple[Tensor, Tensor]:
        return self._state_units.encode(states), self.action_units.encode(actions)

    def past_of(self, rows: np.ndarray) -> Past:
        return {name: part[rows] for name, part in self._pasts.items()}

    def advance(self, past: Past, states: np.ndarray, actions: np.ndarray) -> Past:
        return self.history.advance(past, *self._encoded(states, actions))

    def read(self, past: Past, states: np.ndarray) -> Tensor:
        """Return the features of any states, as `features` has those of the logged ones."""
        return self.history(past, self._state_units.encode(states))

    def _read(self) -> tuple[Steps, np.ndarray]:
        """Return the steps, and their places in the store."""
        store, seen, found = self.store, self.spaces.observation, []
        size = width(seen) + self.spaces.action.size
        every = min(-(-store.steps * size // MAX_VALUES), max(len(store) // MIN_EPISODES, 1))
        for episode in store.episodes(range(0, len(store), every)):
            states, times = flat(seen, episode.frames), np.arange(len(episode))
            final = np.nan * states[:1]
            if episode.final is not None:
                final = flat(seen, mapped(lambda x: np.array([x]), episode.final))
            changes = np.diff(states, axis=0, append=final)
            actions, rewards = flat(self.spaces.action, episode.actions), episode.rewards[:, None]
            ended = episode.terminated & (times == times[-1])
            found.append((states, actions, changes, rewards, ended, times))
        chosen = (np.arange(len(store)) % every == 0).repeat(store.lengths)
        return Steps(*map(np.concatenate, zip(*found, strict=True))), np.flatnonzero(chosen)

    @property
    def training(self) -> Steps:
        return Steps(*(column[~self.held] for column in self.all))

    def period(self, times: np.ndarray) -> np.ndarray:
        return np.asarray((times * PERIODS / self._span).clip(max=PERIODS - 1), np.int64)

    def digest(self) -> str:
        """Return a hash of all that a simulator learns from."""
        rows = self.training
        learned = rows._replace(times=self.period(rows.times))
        parts = *learned, np.array(self.history.lookback)
        return hashlib.sha256(b"".join(x.tobytes() for x in parts)).hexdigest()

    def possible(self, states: np.ndarray) -> np.ndarray:
        """Return the nearest rows that are states of this task."""
        seen, found = self.spaces.observation, self._limits(states)
        for (path, part), (_, place) in zip(leaves(seen.nest), leaves(places(seen)), strict=True):
            largest = states[:, place].argmax(1)[:, None] == np.arange(width(part))
            if part.n:
                found[:, place] = largest
            elif part.fill:
                found[:, place] = flat(part, nested(part, found[:, place]))
            elif path == f"/{MASK}":  # some action is always allowed
                found[:, place] = np.maximum(found[:, place], largest)
        return found
