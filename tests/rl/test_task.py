import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from dt_cnt import open_store, write_store
from dt_cnt.data.holdout import split_episodes
from dt_cnt.settings import rl
from tests.helpers import make_episodes
from tests.tasks import atari_task, loss_of


def test_micro_batches_give_the_same_gradients(store_path):
    def gradients(size):
        changes = {"cnt": True, "cnt.init": "xavier", "model.dropout": 0, "batch_size": 124}
        task = atari_task(open_store(store_path), changes | {"train.micro_batch": size})
        for losses in task.losses(3, "model"):
            losses["loss"].backward()
        return [parameter.grad for parameter in task.model.parameters()]

    assert_close(gradients(5), gradients(124), atol=1e-6, rtol=1e-4)


def test_padding_takes_no_part_in_attention_or_the_loss():
    store = write_store("x.h5", make_episodes([2]), game="Breakout")
    task = atari_task(store, {"model.dropout": 0})
    returns, states, actions, first_step, _ = task.windows.gather([0])
    unpadded = task.model(returns[:, :2], states[:, :2], actions[:, :2], first_step)
    assert_close(loss_of(task, 0), F.cross_entropy(unpadded[0], actions[0, :2]))


class Copier(nn.Module):
    """Predicts whatever its hint says."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.tensor(3.0))
        self.seen = []

    def forward(self, returns_to_go, states, actions, first_step, hint):
        self.seen.append((hint, actions))
        return self.gain * hint.y


@pytest.mark.parametrize(("method", "agreement"), [("cnt", 1), ("only-noise", 0.25)])
def test_only_training_with_cnt_sees_the_answer(method, agreement):
    store = write_store("x.h5", make_episodes([600] * 2), game="Breakout")
    task = atari_task(store, {"method": method, "batch_size": 500}, Copier())
    task.model.seen.clear()  # the task has tried it once
    list(task.losses(0, "model"))
    t, y, actions = (torch.cat(x) for x in zip(*((*h, a) for h, a in task.model.seen), strict=True))
    clear = (t < 0.05) | (t == 1)
    assert (y.argmax(-1) == actions)[clear].float().mean() == pytest.approx(agreement, abs=0.04)
    assert task.validate()["heldout_accuracy"] == pytest.approx(0.25, abs=0.06)


def test_a_model_with_batchnorm_is_never_micro_batched(store_path):
    model = Copier()
    model.norm = nn.BatchNorm1d(3)
    task = atari_task(open_store(store_path), {"cnt": True, "train.micro_batch": 1}, model)
    assert len(list(task.losses(0, "model"))) == 1


def test_held_out_episodes_are_whole_and_the_top_fraction_takes_the_best():
    frames = np.zeros((2, 84, 84), np.uint8)
    scores = [3, 9, 1, 7, 5, 0, 8, 2, 6, 4]
    store = write_store("x.h5", [(frames, [0, 0], [0, s]) for s in scores], game="Pong")
    assert split_episodes(store, store.returns, rl.DataSettings(top_fraction=0.3, holdout=0)) == (
        [1, 3, 6],
        [],
    )
    for seed in range(10):
        trained, held = split_episodes(
            store, store.returns, rl.DataSettings(holdout=0.2, seed=seed)
        )
        assert sorted(trained + held) == list(range(10))
        assert len(held) == 2
        assert 1 in trained
