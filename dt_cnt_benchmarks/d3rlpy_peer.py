"""d3rlpy's side of the benchmark. It runs in d3rlpy's environment, and imports nothing of ours.

It answers each line of JSON on standard input with one on standard output.
"""

import base64
import json
import os
import sys
from collections import defaultdict, deque
from typing import Any

import numpy as np


def _learner(shape: dict[str, Any]) -> tuple[Any, Any]:
    import d3rlpy

    with np.load(shape["episodes"]) as data:
        dataset = d3rlpy.dataset.MDPDataset(
            *(data[name][:, None] for name in ("frames", "actions", "rewards")),
            data["terminals"],
            trajectory_slicer=d3rlpy.dataset.FrameStackTrajectorySlicer(4),
            action_size=shape["actions"],
        )
    filters = list(zip(shape["channels"], (8, 4, 3), (4, 2, 1), strict=True))
    algorithm = d3rlpy.algos.DiscreteDecisionTransformerConfig(
        batch_size=shape["batch_size"],
        context_size=shape["context"],
        max_timestep=shape["max_timestep"],
        num_heads=shape["heads"],
        num_layers=shape["layers"],
        attn_dropout=shape["dropout"],
        resid_dropout=shape["dropout"],
        embed_dropout=shape["dropout"],
        encoder_factory=d3rlpy.models.PixelEncoderFactory(
            filters, feature_size=shape["width"], exclude_last_activation=True
        ),
        optim_factory=d3rlpy.optimizers.GPTAdamWFactory(
            betas=(0.9, 0.95), weight_decay=0.1, clip_grad_norm=1.0
        ),
        observation_scaler=d3rlpy.preprocessing.PixelObservationScaler(),
    ).create(shape["device"])
    algorithm.create_impl((4, 84, 84), shape["actions"])
    return algorithm, dataset


def main() -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # d3rlpy logs to standard output
    import d3rlpy
    import torch

    shape = json.loads(input())
    torch.set_num_threads(shape["threads"])
    algorithm, dataset = _learner(shape)
    sampler = d3rlpy.algos.SoftmaxTransformerActionSampler(1.0)
    players: dict[int, Any] = defaultdict(lambda: algorithm.as_stateful_wrapper(90, sampler))
    stacks: dict[int, Any] = defaultdict(lambda: deque(np.zeros((4, 84, 84), np.uint8), 4))
    answer = d3rlpy.__version__
    while True:
        print(json.dumps(answer), file=answers)
        if not (line := sys.stdin.readline()):
            return
        if (step := json.loads(line)) == "update":
            batch = dataset.sample_trajectory_batch(shape["batch_size"], shape["context"])
            answer = float(algorithm.update(batch)["loss"])
        else:
            game, frame, reward = step
            stacks[game].append(np.frombuffer(base64.b64decode(frame), np.uint8).reshape(84, 84))
            answer = int(players[game].predict(np.stack(stacks[game]), reward))


if __name__ == "__main__":
    main()
