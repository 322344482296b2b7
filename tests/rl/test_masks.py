"""A forbidden action has probability zero."""

import numpy as np
import onnxruntime
import pyarrow as pa
import pytest
import torch

import dt_cnt
from examples.play_onnx import TYPES
from tests.gym import SHORT

CHOSEN = SHORT | {"data": "x.h5", "out": "run", "eval.epsilon": 0.5, "eval.temperature": 1}


def write(actions, masks, **more):
    columns = {"episode": np.arange(len(actions)) // 2, "state": np.arange(len(actions)) % 2}
    columns |= {"action": actions, "mask": masks, "reward": np.zeros(len(actions))}
    dt_cnt.write_store("x.h5", pa.table(columns | more))


@pytest.mark.parametrize(
    "kind", [{}, {"chunk": 2}, {"policy": "cql"}, {"policy": "iql"}, {"critic": True}], ids=str
)
def test_with_one_action_allowed_there_is_nothing_to_learn_or_to_draw(kind):
    write([1] * 20, [[0, 1, 0, 0]] * 20)
    result = dt_cnt.train_gym(CHOSEN | kind)
    names = "conservative_loss", "cloning_loss", "actor_loss", "loss"
    loss = next(result[name] for name in names if name in result)
    assert loss == pytest.approx(np.log(4) / 2 if "chunk" in kind else 0, abs=0.1)
    policy = dt_cnt.load_policy("run")
    policy.reset(seed=0)
    assert {policy.act({"state": 0}, mask=[1, 0, 0, 0]) for _ in range(20)} == {0}
    policy.act({"state": 0, "action_mask": [0, 0, 1, 1]})
    assert policy.probabilities[:2].tolist() == [0, 0]


def test_a_critic_does_not_count_on_a_reward_that_is_forbidden_where_it_is_going():
    """Action 1 pays 1 wherever it is allowed, and after state 0 it never is."""
    seen = [([0.0, 1.0], [[1, 0], [1, 0]]), ([1.0], [[1, 1]])]
    steps = [([0, 0], [0, 0]), ([1], [1])]
    episodes = [
        ({"state": np.array(states), "action_mask": np.array(masks, float)}, *taken, True)
        for (states, masks), taken in zip(seen, steps, strict=True)
    ]
    dt_cnt.write_store("x.h5", episodes * 8)
    chosen = {"policy": "cql", "cql.alpha": 0, "cql.target_period": 10, "optim.lr": 0.02}
    dt_cnt.train_gym(CHOSEN | chosen | {"steps": 120, "batch_size": 16, "model.context": 1})
    first = {"state": torch.zeros(1), "action_mask": torch.tensor([1.0, 0])}
    assert dt_cnt.load_policy("run").model(first)[0].item() == pytest.approx(0, abs=0.05)


def test_the_export_has_the_mask_as_an_input(cli):
    write([1, 2] * 5, [[0, 1, 1]] * 10)
    dt_cnt.train_gym(CHOSEN | {"policy": "iql"})
    assert cli("export-policy", "run")[0] == 0
    session = onnxruntime.InferenceSession("run/model.onnx")
    given = {i.name: np.zeros(i.shape, TYPES[i.type[7:-1]]) for i in session.get_inputs()}
    given["observation/action_mask"][...] = 1, 0, 0
    assert session.run(None, given)[0].tolist() == [1, 0, 0]


def test_any_discrete_policy_takes_a_mask_in_play(trained):
    policy, frame = dt_cnt.load_policy(trained), np.zeros((84, 84), np.uint8)
    policy.reset(seed=0)
    assert {policy.act(frame, mask=[0, 0, 1, 0]) for _ in range(20)} == {2}
    assert len({policy.act(frame) for _ in range(20)}) > 1
    with pytest.raises(dt_cnt.UserError, match="one 1 at least"):
        policy.act(frame, mask=[0, 0, 0, 0])


def test_data_that_breaks_its_own_mask_is_refused():
    write([1, 0], [[0, 1]] * 2)
    with pytest.raises(dt_cnt.UserError, match=r"Step 1 .* its mask forbids"):
        dt_cnt.train_gym(CHOSEN)
