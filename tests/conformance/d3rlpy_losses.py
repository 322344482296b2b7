"""d3rlpy's losses and gradients for a saved batch and weights. It imports nothing of ours."""

import sys

import torch
from d3rlpy import algos, models
from d3rlpy.torch_utility import TorchMiniBatch


def cql(case):
    count = case["quantiles"]
    head = models.QRQFunctionFactory(n_quantiles=count) if count > 1 else None
    impl = built(
        algos.DiscreteCQLConfig(
            alpha=4.0,
            encoder_factory=models.PixelEncoderFactory([(4, 8, 4), (4, 4, 2), (4, 3, 1)], 16),
            q_func_factory=head or models.MeanQFunctionFactory(),
        ),
        case,
    )
    batch = batch_of(case)
    return {"model": impl.compute_loss(batch, impl.compute_target(batch)).loss}, impl


def actor_and_critic(case):
    layers = models.VectorEncoderFactory([16, 16])
    sizes = {"actor_encoder_factory": layers, "critic_encoder_factory": layers}
    if case["policy"] == "iql":
        impl = built(algos.IQLConfig(**sizes, value_encoder_factory=layers), case)
    else:
        impl = built(algos.TD3PlusBCConfig(**sizes), case)
    batch = batch_of(case)
    torch.manual_seed(0)
    return {
        "critic": impl.compute_critic_loss(batch, impl.compute_target(batch)).critic_loss,
        "actor": impl.compute_actor_loss(batch, impl.policy(batch.observations)).actor_loss,
    }, impl


def built(config, case):
    algorithm = config.create("cpu:0")
    algorithm.create_impl(case["states"].shape[1:], case["size"])
    for name, weights in case["weights"].items():
        theirs = getattr(algorithm.impl.modules, name).parameters()
        for parameter, weight in zip(theirs, weights, strict=True):
            parameter.data.copy_(weight)
    return algorithm.impl


def batch_of(case):
    now, later, actions, rewards, over = (
        case[name].float() for name in ("states", "next_states", "actions", "rewards", "over")
    )
    ones = torch.ones_like(rewards)
    return TorchMiniBatch(now, actions, rewards, later, actions, ones, over, ones, "cpu:0")


case = torch.load(sys.argv[1])
losses, impl = (cql if case["policy"] == "cql" else actor_and_critic)(case)
found = {}
for phase, names in case["trained"].items():
    weights = [w for name in names for w in getattr(impl.modules, name).parameters()]
    found[phase] = losses[phase].detach(), list(torch.autograd.grad(losses[phase], weights))
torch.save(found, sys.argv[2])
