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


def _dataset(shape: dict[str, Any]) -> Any:
    from d3rlpy import dataset

    with np.load(shape["episodes"]) as data:
        seen, actions, rewards, terminals = (data[f"arr_{i}"] for i in range(4))
    if shape["kind"].endswith("vectors"):
        return dataset.MDPDataset(seen, actions, rewards, terminals)
    return dataset.MDPDataset(
        *(column[:, None] for column in (seen, actions, rewards)),
        terminals,
        trajectory_slicer=dataset.FrameStackTrajectorySlicer(4),
        transition_picker=dataset.FrameStackTransitionPicker(4),
        action_size=shape["actions"],
    )


def _config(shape: dict[str, Any]) -> Any:
    from d3rlpy import algos, models, optimizers, preprocessing

    filters, width = list(zip(shape["channels"], (8, 4, 3), (4, 2, 1), strict=True)), shape["width"]
    if shape["policy"] in ("iql", "td3bc"):
        layers = models.VectorEncoderFactory([width] * shape["layers"])
        sizes = {"actor_encoder_factory": layers, "critic_encoder_factory": layers}
        sizes |= {"value_encoder_factory": layers} if shape["policy"] == "iql" else {}
        scaler = preprocessing.StandardObservationScaler(
            np.zeros(size := shape["observation"]), np.ones(size)
        )
        kind = algos.IQLConfig if shape["policy"] == "iql" else algos.TD3PlusBCConfig
        return kind(batch_size=shape["batch_size"], observation_scaler=scaler, **sizes)
    if shape["policy"] == "cql":
        return algos.DiscreteCQLConfig(
            batch_size=shape["batch_size"],
            encoder_factory=models.PixelEncoderFactory(filters, width),
            q_func_factory=models.QRQFunctionFactory(n_quantiles=shape["quantiles"]),
            observation_scaler=preprocessing.PixelObservationScaler(),
            reward_scaler=preprocessing.ClipRewardScaler(-1.0, 1.0),
        )
    shared = {f"{name}_dropout": shape["dropout"] for name in ("attn", "resid", "embed")}
    shared |= {name: shape[name] for name in ("batch_size", "max_timestep")}
    shared |= {f"num_{name}": shape[name] for name in ("heads", "layers")}
    if shape["kind"].endswith("vectors"):
        return algos.DecisionTransformerConfig(
            **shared,
            context_size=shape["context"],
            encoder_factory=models.VectorEncoderFactory([width], exclude_last_activation=True),
            optim_factory=optimizers.AdamWFactory(weight_decay=1e-4, clip_grad_norm=0.25),
        )
    return algos.DiscreteDecisionTransformerConfig(
        **shared,
        context_size=shape["context"],
        encoder_factory=models.PixelEncoderFactory(filters, width, exclude_last_activation=True),
        optim_factory=optimizers.GPTAdamWFactory(
            betas=(0.9, 0.95), weight_decay=0.1, clip_grad_norm=1.0
        ),
        observation_scaler=preprocessing.PixelObservationScaler(),
    )


def main() -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # d3rlpy logs to standard output
    import d3rlpy
    import torch

    shape = json.loads(input())
    torch.set_num_threads(shape["threads"])
    algorithm, dataset = _config(shape).create(shape["device"]), _dataset(shape)
    algorithm.create_impl(tuple(shape["observation"]), shape["actions"])
    sampler = d3rlpy.algos.SoftmaxTransformerActionSampler(1.0)
    players: dict[int, Any] = defaultdict(lambda: algorithm.as_stateful_wrapper(90, sampler))
    stacks: dict[int, Any] = defaultdict(lambda: deque(np.zeros((4, 84, 84), np.uint8), 4))
    answer = d3rlpy.__version__
    while True:
        print(json.dumps(answer), file=answers)
        if not (line := sys.stdin.readline()):
            return
        if (step := json.loads(line)) == "update":
            if shape["policy"] != "dt":
                batch = dataset.sample_transition_batch(shape["batch_size"])
            else:
                batch = dataset.sample_trajectory_batch(shape["batch_size"], shape["context"])
            answer = float(sum(algorithm.update(batch).values()))
        else:
            game, frame, reward = step
            stacks[game].append(np.frombuffer(base64.b64decode(frame), np.uint8).reshape(84, 84))
            answer = int(players[game].predict(np.stack(stacks[game]), reward))


if __name__ == "__main__":
    main()
