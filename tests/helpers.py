import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file

from dt_cnt.data.episode import Episode

ROOT = Path(__file__).parents[1]
TINY = {
    "allow_unused": True,  # every algorithm is given these, and most ignore some of them
    "steps": 6,
    "batch_size": 4,
    "eval_episodes": 0,
    "encoder": "convolutions",
    "model.context": 5,
    "model.layers": 2,
    "model.heads": 2,
    "model.width": 16,
    "model.channels": [4, 4, 4],
    "model.dropout": 0.1,
    "model.timesteps": True,
    "optim.warmup_targets": 0,
    "cnt.width": 8,
    "eval.sharpen": 1,  # so that play's probabilities are the model's own
    "eval.epsilon": 0,
}


def as_flags(settings):
    return [f"--set={key}={str(value).lower()}" for key, value in settings.items()]


def make_episodes(lengths, seed=0, num_actions=4):
    """Episodes of a still background with a moving square. The first reward is 0, as in games."""
    rng = np.random.default_rng(seed)
    background = np.repeat(rng.integers(1, 200, (84, 1), np.uint8), 84, axis=1)
    episodes = []
    for length in lengths:
        frames = np.tile(background, (length, 1, 1))
        for frame, (row, column) in zip(frames, rng.integers(0, 82, (length, 2)), strict=True):
            frame[row : row + 3, column : column + 3] = rng.integers(200, 256)
        rewards = rng.choice([0, 0, 1], length).astype(np.float32)
        rewards[0] = 0
        episodes.append(Episode(frames, rng.integers(num_actions, size=length), rewards))
    return episodes


def assert_same_episodes(found, expected):
    found, expected = list(found), list(expected)
    assert [len(e) for e in found] == [len(e) for e in expected]
    for one, other in zip(found, expected, strict=True):
        np.testing.assert_array_equal(one.frames, other.frames)
        np.testing.assert_array_equal(one.actions, other.actions)
        np.testing.assert_array_equal(one.rewards, other.rewards)
        assert one.terminated == other.terminated


def start_script(name, *arguments):
    command = [sys.executable, ROOT / "scripts" / name, *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def wait_until(condition, process):
    """Poll until the condition holds, and fail if the process ends first."""
    while not condition():
        try:
            process.wait(0.02)
        except subprocess.TimeoutExpired:
            continue
        raise AssertionError(f"the process ended early: {process.communicate()}")


def assert_same_run(one, other):
    weights = [load_file(Path(folder, "model.safetensors")) for folder in (one, other)]
    torch.testing.assert_close(*weights, atol=0, rtol=0)
    assert Path(one, "metrics.jsonl").read_text() == Path(other, "metrics.jsonl").read_text()


def lines(folder):
    path = Path(folder, "metrics.jsonl")
    return path.read_text().count("\n") if path.exists() else 0
