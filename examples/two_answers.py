"""A regression with two answers. Squared error gives their mean; `sample` gives either."""

import torch
from torch import Tensor, nn

import dt_cnt


def answers(x: Tensor) -> Tensor:
    """Seven times in ten the answer is 10 + x, and otherwise 4 - x."""
    return torch.where(torch.rand_like(x) < 0.7, 10 + x, 4 - x)


def train(steps: int = 2000) -> nn.Module:
    net = nn.Sequential(nn.Linear(1, 64), nn.LayerNorm(64), nn.GELU())
    net.extend([nn.Linear(64, 64), nn.LayerNorm(64), nn.GELU(), nn.Linear(64, 1)])
    model = dt_cnt.add_cnt(net, num_targets=1, targets="real", scale=0.2, width=32)
    optimiser = torch.optim.Adam(model.parameters(), 1e-2)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    for _ in range(steps):
        x = torch.rand(256, 1)
        y = answers(x)
        (model(x, target=y) - y).square().mean().backward()
        optimiser.step()
        optimiser.zero_grad()
        schedule.step()
    return model


if __name__ == "__main__":
    trained, x = train(), torch.full((10, 1), 0.5)
    for steps in (1, 20):
        print(steps, "steps:", dt_cnt.sample(trained, x, steps=steps).flatten().round(decimals=1))
