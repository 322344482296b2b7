"""How much history the logs need: a part is read if it helps to predict held-out outcomes."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import suppress

import torch
from torch import Tensor
from torch.nn import functional as F

from dt_cnt.algos import ensembles
from dt_cnt.algos.history import HistoryFeatures, Lookback
from dt_cnt.data import units
from dt_cnt.data.step_table import Steps, StepTable
from dt_cnt.data.store import Store
from dt_cnt.errors import UserError
from dt_cnt.files import CACHE, write_json
from dt_cnt.progress import say
from dt_cnt.runtime.seeds import seeded

ACTION_LAGS, OBSERVATION_LAGS = (2, 4, 8, 16), (1, 3, 8)
VERSION = 1  # of how it is chosen: another's cache is not used
MAX_ADDED, MAX_STEPS = 256, 100_000  # features; steps that are read
ROUNDS, UPDATES, WIDTH, ROWS, MIN_ROWS = 4, 300, 32, 20_000, 100
LARGER = 4  # times the width and the updates, for the model that a part must also beat
# A part helps an outcome if its error falls by so many standard errors, and by these shares of the
# error that was left and of the outcome's variance.
STANDARD_ERRORS, OF_ERROR, OF_VARIANCE = 3.5, 0.01, 0.003
NEARLY = 0.85  # of the largest gain, for which a smaller part is preferred


def _extensions(now: Lookback, longest: int) -> Iterator[Lookback]:
    for name, lags in ("past_actions", ACTION_LAGS), ("past_observations", OBSERVATION_LAGS):
        for lag in sorted({min(lag, longest - 1) for lag in lags}):
            if lag > getattr(now, name):
                yield Lookback._make((now._asdict() | {name: lag}).values())
    for name in ("totals", "products", "first_observation", "time"):
        if not getattr(now, name):
            yield now._replace(**{name: True})


def _outcomes(table: StepTable) -> Tensor:
    """Return each step's change of state, reward and end, standardised. NaN is unknown."""
    outcomes = torch.cat([table.changes, table.rewards[:, None], table.ended[:, None]], 1)
    outcomes = outcomes - outcomes.nanmean(0)
    return outcomes / outcomes.square().nanmean(0).sqrt().clamp(min=1e-12)


def _errors(table: StepTable, candidates: list[Lookback], rows: Tensor, factor: int = 1) -> Tensor:
    """Return the squared errors (candidates, N, outcomes) of a model for each, held out."""
    (mean, std), inputs = units.moments(table.actions), []
    for lookback in candidates:
        features = HistoryFeatures(lookback, table.states.shape[1], table.actions.shape[1])
        read = features.table(table.states, table.actions, table.times, fit=True)[rows]
        inputs.append(torch.cat([(table.actions[rows] - mean) / std, read], 1))
    size = max(x.shape[1] for x in inputs)
    x = torch.stack([F.pad(one, (0, size - one.shape[1])) for one in inputs], 1)
    outcomes, held = _outcomes(table)[rows], ensembles.some_episodes(table.times, 4)[rows]
    known, outcomes = ~outcomes.isnan() & outcomes.nan_to_num().any(0), outcomes.nan_to_num()
    model = ensembles.Ensemble(len(candidates), size, outcomes.shape[1], factor * WIDTH)

    def errors(some: Tensor) -> Tensor:
        return (model(x.index_select(0, some).transpose(0, 1)) - outcomes[some]).square() * known[
            some
        ]

    ensembles.fit(model, lambda some: errors(some).sum(-1), held, factor * UPDATES)
    with torch.no_grad():
        return errors(held.nonzero()[:, 0])


def _gains(errors: Tensor, without: Tensor) -> Tensor:
    """Return by what share each candidate clearly lowers the errors, summed over the outcomes."""
    falls, left = without - errors, without.mean(0)
    gain, noise = falls.mean(1), falls.std(1) / len(without) ** 0.5
    clear = (gain > STANDARD_ERRORS * noise) & (gain > (OF_ERROR * left).clamp(min=OF_VARIANCE))
    return (gain / left).where(clear, 0).sum(1)


def _searched(table: StepTable) -> Lookback:
    """Add the part that helps most, until none does."""
    found, longest = Lookback(), int(table.times.max()) + 1
    sizes = table.states.shape[1], table.actions.shape[1]
    with seeded(torch.device("cpu"), "lookback"):
        rows = torch.randperm(len(table.times))[:ROWS]
        for _ in range(ROUNDS):
            more = [
                x for x in _extensions(found, longest) if x.size(*sizes) <= sizes[0] + MAX_ADDED
            ]
            if not more:
                break
            errors = _errors(table, [found, *more], rows)
            if not _gains(errors[1:], errors[0]).any():
                break
            # History also helps a model that is just too small for the task, as in locomotion. A
            # larger model makes that up, but nothing makes up for what the observation lacks.
            [larger] = _errors(table, [found], rows, LARGER)
            without = larger.where(larger.mean(0) <= errors[0].mean(0), errors[0])
            if not (gains := _gains(errors[1:], without)).any():
                break
            good = (x for x, gain in zip(more, gains, strict=True) if gain >= NEARLY * gains.max())
            found = min(good, key=lambda lookback: lookback.size(*sizes))
    return found


def needed(store: Store) -> Lookback:
    """Search once for each set of logs, so that its policies and its simulators agree."""
    if store.lengths.max() == 1 or store.steps < MIN_ROWS:
        return Lookback()
    episodes = range(0, len(store), -(-store.steps // MAX_STEPS))
    table = Steps(store, episodes, 1, spaces=units.fitted(store, store.spaces, None)).table()
    digest = hashlib.sha256(b"".join(column.numpy().tobytes() for column in table)).hexdigest()
    path = CACHE / f"lookback-v{VERSION}-{digest[:12]}.json"
    with suppress(OSError, ValueError, KeyError, TypeError):
        return Lookback(**json.loads(path.read_text())["lookback"])
    found = _searched(table)
    say(f"What helps to predict held-out episodes, beside the observation: {found}.")
    with suppress(UserError, OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_json(path, {"lookback": found._asdict()})
    return found
