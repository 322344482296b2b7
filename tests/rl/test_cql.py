from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import dt_cnt
from dt_cnt.data.transitions import Transitions
from tests.data.writers import stacks
from tests.helpers import TINY, make_episodes
from tests.studies.fakes import table
from tests.tasks import atari_task


@given(
    st.lists(st.tuples(st.integers(1, 6), st.booleans()), min_size=1, max_size=3),
    st.integers(1, 3),
    st.integers(1, 4),
)
def test_transitions_equal_a_plain_walk_through_each_episode(tmp_path_factory, kinds, run, horizon):
    made = zip(make_episodes([length for length, _ in kinds]), kinds, strict=True)
    episodes = [replace(e, rewards=3 * e.rewards, terminated=over) for e, (_, over) in made]
    store = dt_cnt.write_store(tmp_path_factory.mktemp("x") / "x.h5", episodes, game="Pong")
    found = Transitions(store, run, list(range(len(store))), horizon, 0.5, True)
    rows = zip(*found.gather(range(len(found))), strict=True)
    for e, first in [(one, step) for one in episodes for step in range(len(one))]:
        states, actions, rewards, discounts, mask = next(rows)
        for k, t in enumerate(range(first, first + run)):
            assert mask[k] == (t < len(e))
            if mask[k]:
                ahead = e.rewards[t : t + horizon]
                assert rewards[k] == sum(min(r, 1) * 0.5**i for i, r in enumerate(ahead))
                over = e.terminated and t + horizon >= len(e)
                assert (actions[k], discounts[k]) == (
                    e.actions[t],
                    0 if over else 0.5 ** len(ahead),
                )
                np.testing.assert_array_equal(states[k], stacks(e.frames)[t])
            if t + horizon < len(e):
                np.testing.assert_array_equal(states[k + horizon], stacks(e.frames)[t + horizon])


def shaken(store_path, quantiles, **more):
    chosen = {"policy": "cql", "model.layers": 1, "model.frames": "scaled", "cql.alpha": 4}
    chosen["data.holdout"] = 0
    task = atari_task(dt_cnt.open_store(store_path), chosen | {"cql.quantiles": quantiles} | more)
    torch.manual_seed(0)
    with torch.no_grad():
        for parameter in task.model.parameters():
            parameter += 0.2 * torch.randn_like(parameter)
    return task, task.windows.gather([0, 7, 29, 31, 40, 48, 60, 123])


@pytest.mark.parametrize("quantiles", [1, 3])
def test_the_loss_is_that_of_the_papers_written_out(quantiles, store_path):
    task, batch = shaken(store_path, quantiles, **{"cql.horizon": 2})
    found = sum(task.algorithm.losses("model", task.model, batch, None).values())
    online, target = (
        net(batch.walk).unflatten(-1, (4, -1)).detach().double().numpy()
        for net in (task.model.online, task.model.target)
    )
    for b, k in batch.mask.nonzero().tolist():
        values, action = online[b, k], batch.actions[b, k]
        later = target[b, k + 2, online[b, k + 2].mean(1).argmax()]
        error = 0
        for goal in batch.rewards[b, k].item() + batch.discounts[b, k].item() * later:
            for i, value in enumerate(values[action]):
                gap = goal - value
                huber = gap**2 / 2 if abs(gap) < 1 else abs(gap) - 0.5
                weight = abs((i + 0.5) / quantiles - (gap < 0)) if quantiles > 1 else 1
                error += weight * huber / quantiles
        penalty = np.log(np.exp(values.mean(1)).sum()) - values[action].mean()
        assert found[b, k].item() == pytest.approx(error + 4 * penalty, rel=1e-4)


def test_it_resumes_across_a_copy_of_the_target_and_stands_beside_the_others(store_path, cli):
    chosen = TINY | {"data": store_path, "eval_episodes": 1, "eval.max_steps": 5}
    cql = {"policy": "cql", "cql.target_period": 4, "keep_every": 4}
    for more in ({}, {"policy": "bc"}, {"policy": "bc", "top_fraction": 0.5}, cql):
        run = dt_cnt.train_atari(chosen | more)["run"]
    copied, final = (dt_cnt.load_policy(run, update=n).model for n in (4, 6))
    torch.testing.assert_close(final.target.state_dict(), copied.online.state_dict())
    assert cli("report", "runs")[0] == 0
    [row] = table("summary")
    assert set(row) == {"task", "seeds", "baseline", "BC", "50%BC", "CQL"}
