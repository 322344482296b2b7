"""`--video --inspect`: what is drawn is what the agent did, and where it looked."""

import av
import numpy as np
import pytest
import torch
from torch import nn

import dt_cnt
from dt_cnt.agent import load_agent
from dt_cnt.evaluation import attention, inspection, rollout, video
from dt_cnt.evaluation.eval_config import env_overrides, eval_config_for
from tests.helpers import TINY


def filmed(run, steps):
    agent = load_agent(run, torch.device("cpu"))
    config = eval_config_for(agent.card, env_overrides("data", max_steps=steps))
    return agent, config, rollout.roll_out(agent, config, [3], [5])[1][0]


def test_the_bars_are_the_policys_probabilities_under_the_same_screen(trained):
    agent, config, game = filmed(trained, 4)
    policy, env = dt_cnt.load_policy(trained), dt_cnt.make_env(trained)
    policy.reset(5, seed=3)
    frame, reward = env.reset(seed=3)[0], 0
    for picture, _, _ in list(video.replay(config, game, agent))[:-1]:
        frame, reward, *_ = env.step(action := policy.act(frame, reward))
        tops = picture[210 :: inspection.ROW_HEIGHT]  # a bar's first line has no text on it
        assert tops.any(2).sum(1) == pytest.approx(158 * policy.probabilities, abs=1.5)
        assert tops[:, 0].tolist().index([0x20, 0x80, 0x20]) == action


def test_saliency_lies_on_the_pixels_that_the_policy_reads(trained):
    class ReadsOnePatch(nn.Module):
        def forward(self, states):
            return states[..., -1, 60:64, 20:24].flatten(-2) / 255

    agent, config, game = filmed(trained, 2)
    agent.model.encoder = ReadsOnePatch()
    looking = attention.attention_of(agent, config, game)
    for _ in range(2):
        [seen] = looking.look(
            np.random.default_rng(0).integers(256, size=(84, 84), dtype=np.uint8), 0.0, 1
        )
        assert seen.heat[60:64, 20:24].max() == 1
        assert seen.heat[:50].max() == seen.heat[:, 35:].max() == 0


def test_the_object_encoders_film_has_its_objects(store_path, cli, refused):
    dt_cnt.train_atari(TINY | {"data": store_path, "encoder": "objects", "out": "run"})
    agent, config, game = filmed("run", 2)
    frame = agent.model.encoder.finder.median.byte().numpy().copy()
    frame[40:43, 10:13] ^= 128
    [seen] = attention.attention_of(agent, config, game).look(frame, 0.0, 0)
    assert seen.objects.round().tolist() == seen.anchors.round().tolist() == [[41, 11]]
    assert seen.heat[41, 11] == 1

    assert "Pass --video" in refused("eval-rollout", "run", "--inspect")
    assert (
        cli("eval-rollout", "run", "--seeds=1", "--max-steps=3", "--video=a.mp4", "--inspect")[0]
        == 0
    )
    with av.open("a.mp4") as container:
        assert [(x.height, x.width) for x in container.decode()] == [(2 * (238 + 44), 320)] * 4
