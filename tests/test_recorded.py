"""Short runs of each task give the losses, weights and actions that a release gave.

`python -m tests.test_recorded` prints them. Record again only to correct a wrong result.
"""

import json
import tempfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import dt_cnt
from dt_cnt.cli.main import main
from dt_cnt.progress import silenced

RELEASED = Path(__file__).parent / "released"
BOTH = {"steps": 5, "batch_size": 4, "cnt.width": 4, "train.log_every": 1, "train.threads": 1}
BOTH["allow_unused"] = True
ATARI = BOTH | {"data": RELEASED / "v1/store.h5", "eval_episodes": 0, "model.context": 5}
ATARI |= {
    "encoder": "convolutions",
    "model.width": 16,
    "model.channels": [4, 4, 4],
    "optim.warmup_targets": 0,
}
QUICK = {"model.frames": "standardised", "optim.lr": 1.5e-3, "optim.weight_decay": 0.1}
QUICK |= {"model.layers": 2, "optim.name": "adamw", "cnt.level_power": 1}
QUICK |= {"eval.sharpen": 1, "eval.epsilon": 0}
ATARI["eval.temperature"] = 0.03  # so that actions follow the logits more than the draws
VISION = BOTH | {"channels": 2, "data.train_images": 20, "data.test_images": 8, "optim.lr": 0.003}
VIT = {"model": "vit", "model.width": 8, "model.hidden": 8, "model.dropout": 0.1}
DQN = {"channels": [16, 32, 32], "hidden": 8, "frames": "standardised", "lr": 2.5e-4}
DQN["epsilon_decay"] = 40_000
RUNS = {
    "atari cnt": ATARI | {"cnt": True, "preset": "paper", "data.kept_in": "disk"},
    "atari cnt-plus": ATARI | QUICK | {"method": "cnt-plus", "train.micro_batch": 3},
    "atari bc": ATARI | QUICK | {"policy": "bc", "model.frames": "scaled"},
    "vision cnt": VISION | {"cnt": True, "data.mixup": 1, "data.pad": 2, "data.flip": True},
    "vision vit": VISION | VIT | {"task": "sort-of-clevr", "method": "only-noise"},
    "collector": DQN | {"warmup": 1500, "capacity": 500, "horizon": 3, "target_period": 64},
}


def record(name, folder):
    if name == "collector":
        chosen = [f"{key}={value}" for key, value in RUNS[name].items()]
        command = "prepare-data collect --game=Breakout --steps=1600"
        main([*command.split(), f"--out={folder}/a.h5", "--set", *chosen])
        folder = folder / "a-replay"
    else:
        train = dt_cnt.train_atari if name.startswith("atari") else dt_cnt.train_vision
        train(RUNS[name] | {"out": folder})
    lines = (folder / "metrics.jsonl").read_text().splitlines()
    named = sorted(load_file(folder / "model.safetensors").items())
    weights = [w.flatten() for key, w in named if not key.endswith(("mean_frame", "mean", "std"))]
    found = {
        "losses": [json.loads(line)["loss"] for line in lines],
        "weights": [part.abs().mean().item() for part in torch.cat(weights).double().chunk(8)],
    }
    if name.startswith("atari"):
        policy, episode = dt_cnt.load_policy(folder), dt_cnt.open_store(ATARI["data"])[0]
        policy.reset(3, seed=0)
        steps = [*zip(episode.frames, episode.rewards, strict=True)] * 3
        found["actions"] = [policy.act(frame, reward) for frame, reward in steps]
    return found


@pytest.mark.parametrize("name", RUNS)
def test_a_short_run_is_as_recorded(name, tmp_path):
    expected = json.loads((RELEASED / "recorded.json").read_text())[name]
    found = record(name, tmp_path / "run")
    assert found == {key: pytest.approx(values, rel=2e-4) for key, values in expected.items()}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, silenced():
        print(json.dumps({name: record(name, Path(scratch, name)) for name in RUNS}))
