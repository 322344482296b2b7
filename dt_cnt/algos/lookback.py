"""Forward selection of history features: keep those that help to predict held-out steps."""

import hashlib
import json
import math
from collections.abc import Iterator
from contextlib import suppress
from itertools import compress

import torch
from torch import Tensor
from torch.nn import functional as F

from dt_cnt.algos import ensembles
from dt_cnt.algos.history import HistoryFeatures, Lookback
from dt_cnt.data import units
from dt_cnt.data.step_table import StepTable, StepWindows
from dt_cnt.data.store import Store
from dt_cnt.errors import UserError
from dt_cnt.files import CACHE, write_json
from dt_cnt.progress import say
from dt_cnt.runtime.seeds import seeded

ACTION_LAGS, OBSERVATION_LAGS = (2, 4, 8, 16), (1, 3, 8)
VERSION = 1  # Raise this when the search changes, so that cached results are not reused.
MAX_ADDED_FEATURES, MAX_STEPS = 256, 100_000
ROUNDS, UPDATES, WIDTH, ROWS, MIN_ROWS = 4, 300, 32, 20_000, 100
LARGER = 4  # A candidate must also beat a baseline with this many times the width and updates.
# A fall in an outcome's squared error is significant if it exceeds this many standard errors, this
# share of the baseline's error, and this share of the outcome's variance.
STANDARD_ERRORS, OF_ERROR, OF_VARIANCE = 3.5, 0.01, 0.003
NEAR_BEST = 0.85  # The smallest candidate with at least this share of the best gain is chosen.


def _extensions(current: Lookback, longest: int) -> Iterator[Lookback]:
    for name, lags in ("past_actions", ACTION_LAGS), ("past_observations", OBSERVATION_LAGS):
        for lag in sorted({min(lag, longest - 1) for lag in lags}):
            if lag > getattr(current, name):
                yield Lookback._make((current._asdict() | {name: lag}).values())
    for name in ("totals", "products", "first_observation", "time"):
        if not getattr(current, name):
            yield current._replace(**{name: True})


def _outcomes(table: StepTable) -> Tensor:
    """Return each step's state change, reward and termination, standardised. NaN is unknown."""
    outcomes = torch.cat([table.changes, table.rewards[:, None], table.terminated[:, None]], 1)
    outcomes = outcomes - outcomes.nanmean(0)
    return outcomes / outcomes.square().nanmean(0).sqrt().clamp(min=1e-12)


def _errors(table: StepTable, candidates: list[Lookback], rows: Tensor, factor: int = 1) -> Tensor:
    """Fit a model for each candidate. Return held-out squared errors (candidates, N, outcomes)."""
    (mean, std), inputs = units.moments(table.actions), []
    for lookback in candidates:
        history = HistoryFeatures(lookback, table.states.shape[1], table.actions.shape[1])
        features = history.table(table.states, table.actions, table.times, fit=True)[rows]
        inputs.append(torch.cat([(table.actions[rows] - mean) / std, features], 1))
    size = max(x.shape[1] for x in inputs)  # Zero padding lets all candidates train as an ensemble.
    x = torch.stack([F.pad(one, (0, size - one.shape[1])) for one in inputs], 1)
    outcomes, held_out = _outcomes(table)[rows], ensembles.holdout_mask(table.times, 4)[rows]
    known, outcomes = ~outcomes.isnan() & outcomes.nan_to_num().any(0), outcomes.nan_to_num()
    model = ensembles.Ensemble(len(candidates), size, outcomes.shape[1], factor * WIDTH)

    def errors(batch: Tensor) -> Tensor:
        predicted = model(x.index_select(0, batch).transpose(0, 1))
        return (predicted - outcomes[batch]).square() * known[batch]

    ensembles.fit(model, lambda batch: errors(batch).sum(-1), held_out, factor * UPDATES)
    with torch.no_grad():
        return errors(held_out.nonzero()[:, 0])


def _gains(errors: Tensor, baseline: Tensor) -> Tensor:
    """Return each candidate's significant relative falls in error, summed over the outcomes."""
    falls, error = baseline - errors, baseline.mean(0)
    gain, sem = falls.mean(1), falls.std(1) / len(baseline) ** 0.5
    significant = gain > (STANDARD_ERRORS * sem).maximum((OF_ERROR * error).clamp(min=OF_VARIANCE))
    return (gain / error).where(significant, 0).sum(1)


def _search(table: StepTable) -> Lookback:
    """Add the part of the history that helps most, until none helps."""
    chosen, longest = Lookback(), int(table.times.max()) + 1
    sizes = table.states.shape[1], table.actions.shape[1]
    max_size = sizes[0] + MAX_ADDED_FEATURES
    with seeded(torch.device("cpu"), "lookback"):
        rows = torch.randperm(len(table.times))[:ROWS]
        for _ in range(ROUNDS):
            options = [x for x in _extensions(chosen, longest) if x.size(*sizes) <= max_size]
            if not options:
                break
            errors = _errors(table, [chosen, *options], rows)
            if not _gains(errors[1:], errors[0]).any():
                break
            # History also helps a model that is merely too small, as in locomotion. A larger model
            # closes that gap, but it cannot recover what the observation lacks.
            [larger] = _errors(table, [chosen], rows, LARGER)
            baseline = larger.where(larger.mean(0) <= errors[0].mean(0), errors[0])
            if not (gains := _gains(errors[1:], baseline)).any():
                break
            good = compress(options, gains >= NEAR_BEST * gains.max())
            chosen = min(good, key=lambda lookback: lookback.size(*sizes))
    return chosen


def needed(store: Store) -> Lookback:
    """Return the history that these logs need. It is cached, so policies and simulators agree."""
    if store.lengths.max() == 1 or store.steps < MIN_ROWS:
        return Lookback()
    episodes = range(0, len(store), math.ceil(store.steps / MAX_STEPS))
    table = StepWindows(store, episodes, 1, spaces=units.fitted(store, store.spaces, None)).table()
    digest = hashlib.sha256(b"".join(column.numpy().tobytes() for column in table)).hexdigest()
    path = CACHE / f"lookback-v{VERSION}-{digest[:12]}.json"
    with suppress(OSError, ValueError, KeyError, TypeError):
        return Lookback(**json.loads(path.read_text())["lookback"])
    chosen = _search(table)
    say(f"History that helps to predict held-out episodes: {chosen}.")
    with suppress(UserError, OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_json(path, {"lookback": chosen._asdict()})
    return chosen
