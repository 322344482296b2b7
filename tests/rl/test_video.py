import json
from pathlib import Path

import av
import numpy as np
import pytest
import torch
from PIL import Image, ImageSequence

from dt_cnt.agent import load_agent
from dt_cnt.evaluation import rollout, video
from dt_cnt.evaluation.eval_config import env_overrides, eval_config_for


@pytest.mark.parametrize("protocol", ["data", "published"])
def test_the_gif_shows_the_game_that_was_scored_in_its_own_colours(protocol, trained):
    agent = load_agent(trained, torch.device("cpu"))
    config = eval_config_for(agent.card, env_overrides(protocol))
    games = (rollout.roll_out(agent, config, [seed], [50])[1][0] for seed in range(1000, 1020))
    game = next(game for game in games if game.score)
    screens, scores, remaining = zip(*video.replay(config, game), strict=True)
    assert (len(screens), scores[-1]) == (game.steps + 1, game.score)
    assert np.add(scores, remaining).tolist() == [50] * len(screens)
    video.write_video(Path("a.gif"), config, [game])
    with Image.open("a.gif") as gif:
        frames = np.stack([frame.convert("RGB") for frame in ImageSequence.Iterator(gif)])
    np.testing.assert_array_equal(frames[:, video.CAPTION_HEIGHT :], screens)
    assert len(np.unique(frames[:, : video.CAPTION_HEIGHT], axis=0)) == len(set(scores))


def test_an_mp4_has_a_panel_for_each_target(trained, cli):
    flags = "--seeds=2", "--max-steps=30", "--json", "--video=films/a:b.MP4"
    code, out, _ = cli(
        "eval-rollout", trained / "model.safetensors", *flags, "--target-return", 9, 2
    )
    with av.open("films/a:b.MP4") as container:
        frames = np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode()])
    assert (code, json.loads(out)["targets"][0]["steps"]) == (0, [30, 30])
    assert frames.shape == (31, 2 * 238, 2 * 324, 3)
    assert np.ptp(frames, axis=-1).max() > 100


def test_another_format_is_refused_before_playing(trained, refused):
    assert ".mp4 or .gif" in refused("eval-rollout", trained, "--video=a.avi")
