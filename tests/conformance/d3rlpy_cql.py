"""Print d3rlpy's discrete CQL loss for each saved batch and weights. It imports nothing of ours."""

import json
import sys

import d3rlpy
import torch
from d3rlpy.torch_utility import TorchMiniBatch


def loss(case):
    count, models = case["quantiles"], d3rlpy.models
    algorithm = d3rlpy.algos.DiscreteCQLConfig(
        alpha=4.0,
        encoder_factory=models.PixelEncoderFactory([(4, 8, 4), (4, 4, 2), (4, 3, 1)], 16),
        q_func_factory=models.QRQFunctionFactory(n_quantiles=count)
        if count > 1
        else models.MeanQFunctionFactory(),
    ).create("cpu:0")
    algorithm.create_impl((4, 84, 84), 4)
    impl = algorithm.impl
    for name, theirs in ("online", impl.modules.q_funcs), ("target", impl.modules.targ_q_funcs):
        ours = [
            w for key, w in case["weights"].items() if key.startswith(name) and w.shape != (84, 84)
        ]
        ours[6] = (
            ours[6].view(16, 7, 7, 4).permute(0, 3, 1, 2).flatten(1)
        )  # it flattens channels first
        for parameter, weight in zip(theirs.parameters(), ours, strict=True):
            parameter.data.copy_(weight)
    now, later = (case["states"][:, step] / 255 for step in (0, 1))
    actions, ones = case["actions"].float(), torch.ones_like(case["rewards"])
    over = (case["discounts"] == 0).float()
    batch = TorchMiniBatch(now, actions, case["rewards"], later, actions, ones, over, ones, "cpu:0")
    return impl.compute_loss(batch, impl.compute_target(batch)).loss.item()


print(json.dumps([loss(case) for case in torch.load(sys.argv[1])]))
