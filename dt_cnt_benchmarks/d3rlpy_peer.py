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


def _dataset(setup: dict[str, Any]) -> Any:
    from d3rlpy import dataset

    with np.load(setup["episodes"]) as data:
        observations, actions, rewards, terminals = (data[f"arr_{i}"] for i in range(4))
    if setup["kind"].endswith("vectors"):
        return dataset.MDPDataset(observations, actions, rewards, terminals)
    return dataset.MDPDataset(
        *(column[:, None] for column in (observations, actions, rewards)),
        terminals,
        trajectory_slicer=dataset.FrameStackTrajectorySlicer(4),
        transition_picker=dataset.FrameStackTransitionPicker(4),
        action_size=setup["actions"],
    )


def _config(setup: dict[str, Any]) -> Any:
    from d3rlpy import algos, models, optimizers, preprocessing

    filters, width = list(zip(setup["channels"], (8, 4, 3), (4, 2, 1), strict=True)), setup["width"]
    if setup["policy"] in ("iql", "td3bc"):
        layers = models.VectorEncoderFactory([width] * setup["layers"])
        sizes = {"actor_encoder_factory": layers, "critic_encoder_factory": layers}
        sizes |= {"value_encoder_factory": layers} if setup["policy"] == "iql" else {}
        scaler = preprocessing.StandardObservationScaler(
            np.zeros(size := setup["observation"]), np.ones(size)
        )
        kind = algos.IQLConfig if setup["policy"] == "iql" else algos.TD3PlusBCConfig
        return kind(batch_size=setup["batch_size"], observation_scaler=scaler, **sizes)
    if setup["policy"] == "cql":
        return algos.DiscreteCQLConfig(
            batch_size=setup["batch_size"],
            encoder_factory=models.PixelEncoderFactory(filters, width),
            q_func_factory=models.QRQFunctionFactory(n_quantiles=setup["quantiles"]),
            observation_scaler=preprocessing.PixelObservationScaler(),
            reward_scaler=preprocessing.ClipRewardScaler(-1.0, 1.0),
        )
    shared = {f"{name}_dropout": setup["dropout"] for name in ("attn", "resid", "embed")}
    shared |= {name: setup[name] for name in ("batch_size", "max_timestep")}
    shared |= {f"num_{name}": setup[name] for name in ("heads", "layers")}
    if setup["kind"].endswith("vectors"):
        return algos.DecisionTransformerConfig(
            **shared,
            context_size=setup["context"],
            encoder_factory=models.VectorEncoderFactory([width], exclude_last_activation=True),
            optim_factory=optimizers.AdamWFactory(weight_decay=1e-4, clip_grad_norm=0.25),
        )
    return algos.DiscreteDecisionTransformerConfig(
        **shared,
        context_size=setup["context"],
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

    setup = json.loads(input())
    torch.set_num_threads(setup["threads"])
    algorithm, dataset = _config(setup).create(setup["device"]), _dataset(setup)
    algorithm.create_impl(tuple(setup["observation"]), setup["actions"])
    sampler = d3rlpy.algos.SoftmaxTransformerActionSampler(1.0)
    players: dict[int, Any] = defaultdict(lambda: algorithm.as_stateful_wrapper(90, sampler))
    stacks: dict[int, Any] = defaultdict(lambda: deque(np.zeros((4, 84, 84), np.uint8), 4))
    answer = d3rlpy.__version__
    while True:
        print(json.dumps(answer), file=answers)
        if not (line := sys.stdin.readline()):
            return
        if (step := json.loads(line)) == "update":
            if setup["policy"] != "dt":
                batch = dataset.sample_transition_batch(setup["batch_size"])
            else:
                batch = dataset.sample_trajectory_batch(setup["batch_size"], setup["context"])
            answer = float(sum(algorithm.update(batch).values()))
        else:
            game, frame, reward = step
            stacks[game].append(np.frombuffer(base64.b64decode(frame), np.uint8).reshape(84, 84))
            answer = int(players[game].predict(np.stack(stacks[game]), reward))


if __name__ == "__main__":
    main()
