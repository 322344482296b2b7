"""Runs d3rlpy's fitted Q evaluation on policies' saved actions. It does not import dt_cnt."""

import json
import sys
from types import SimpleNamespace
from typing import Any

import torch
from d3rlpy import models, ope
from d3rlpy.torch_utility import TorchMiniBatch

# Its defaults update the target network too rarely for a short run. These give 100 updates of it.
UPDATES, TARGET_INTERVAL, BATCH, RATE, DISCOUNT, LAYERS = 3000, 30, 256, 1e-3, 0.99, [64, 64]


def value(case: dict[str, Any], policy: dict[str, torch.Tensor]) -> float:
    """Return the mean value of the first states, in the units of the scaled rewards."""
    torch.manual_seed(0)
    config = ope.FQEConfig(
        learning_rate=RATE,
        gamma=DISCOUNT,
        target_update_interval=TARGET_INTERVAL,
        encoder_factory=models.VectorEncoderFactory(LAYERS),
    )
    rows = torch.arange(BATCH)
    stand_in = SimpleNamespace(predict_best_action=lambda _: policy["next"][rows])
    fqe = (ope.DiscreteFQE if case["choices"] else ope.FQE)(SimpleNamespace(impl=stand_in), config)
    fqe.create_impl(case["states"].shape[1:], case["choices"] or case["actions"].shape[1])
    for update in range(UPDATES):
        rows = torch.randint(len(case["states"]), (BATCH,))
        names = "states", "actions", "rewards", "next_states", "terminated"
        states, actions, rewards, after, done = (case[name][rows] for name in names)
        ones = torch.ones_like(rewards)
        batch = TorchMiniBatch(states, actions, rewards, after, actions, ones, done, ones, "cpu:0")
        fqe.impl.update(batch, update)
    return float(fqe.impl.predict_value(case["starts"], policy["first"]).detach().mean())


if __name__ == "__main__":
    saved = torch.load(sys.argv[1])
    print(json.dumps([value(saved, policy) for policy in saved["policies"]]))
