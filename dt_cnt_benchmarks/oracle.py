"""The oracle: a plain, slow Decision Transformer that the real one is tested and timed against.

It is written from the method's description, and reads the real model's weights by name.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F


def oracle_logits(
    model: Any,
    returns: Tensor,
    states: Tensor,
    actions: Tensor,
    first_step: Tensor,
    hint: Any = None,
) -> Tensor:
    weights = dict(model.named_parameters()) | dict(model.named_buffers())
    windows = [
        _one_window(
            weights,
            model.settings,
            returns[b],
            states[b],
            actions[b],
            first_step[b],
            None if hint is None else (hint[0][b], hint[1][b]),
        )
        for b in range(len(actions))
    ]
    return torch.stack(windows)


def _one_window(
    w: dict[str, Tensor],
    settings: Any,
    returns: Tensor,
    states: Tensor,
    actions: Tensor,
    first_step: Tensor,
    hint: Any,
) -> Tensor:
    def linear(name: str, x: Tensor) -> Tensor:
        return x @ w[f"{name}.weight"].T + w.get(f"{name}.bias", 0)

    def mlp(name: str, x: Tensor) -> Tensor:
        return F.mish(linear(f"{name}.2", F.mish(linear(f"{name}.0", x))))

    x = states.float()
    if settings.frames == "scaled":
        x = x / 255
    else:
        x = (x - w["encoder.mean_frame"]) / w.get("encoder.spread_frame", 32)
    for layer, stride in [("conv1", 4), ("conv2", 2), ("conv3", 1)]:
        x = F.relu(F.conv2d(x, w[f"encoder.{layer}.weight"], w[f"encoder.{layer}.bias"], stride))
    state_features = linear("encoder.linear", x.permute(0, 2, 3, 1).flatten(1))

    tokens: list[Tensor] = []
    steps: list[int] = []
    state_positions = []
    for k in range(len(actions)):
        if settings.policy == "dt":
            r = returns[k].item()
            r = math.copysign(math.log(1 + abs(r)), r) if settings.returns == "log" else r
            tokens.append(linear("return_layer", torch.tensor([r])))
        state_positions.append(len(tokens))
        tokens += [state_features[k], w["action_table"][actions[k]]]
        steps += [k] * (len(tokens) - len(steps))
    time = w["times"][min(int(first_step), len(w["times"]) - 1)]
    x = torch.stack(tokens).tanh() + w["slots"][: len(tokens)] + time

    if hint is not None:
        angles = 2 * math.pi * (999 * hint[0]).log()[:, None] * w["hint_embedding.frequencies"]
        level = mlp("hint_embedding.level", torch.cat([angles.sin(), angles.cos()], 1))
        e = torch.cat([level, mlp("hint_embedding.target", hint[1])], 1)[steps]

    def norm(name: str, x: Tensor) -> Tensor:
        x = (x - x.mean(1, True)) / (x.var(1, correction=0, keepdim=True) + 1e-5).sqrt()
        scale, shift = w[f"{name}.weight"], w[f"{name}.bias"]
        if hint is not None:
            w_scale, w_shift = w[f"{name}.modulation.weight"].chunk(2)
            scale, shift = scale + e @ w_scale.T, shift + e @ w_shift.T
        return x * scale + shift

    future = torch.ones(len(x), len(x)).triu(1).bool()
    for block in (f"transformer.blocks.{i}" for i in range(settings.layers)):
        h = norm(f"{block}.attention_norm", x)
        parts = linear(f"{block}.query", h), *linear(f"{block}.key_value", h).chunk(2, 1)
        heads = [
            (q @ k.T / math.sqrt(q.shape[1])).masked_fill(future, -math.inf).softmax(1) @ v
            for q, k, v in zip(*(part.chunk(settings.heads, 1) for part in parts), strict=True)
        ]
        x = x + linear(f"{block}.attention_out", torch.cat(heads, 1))
        h = linear(f"{block}.mlp_in", norm(f"{block}.mlp_norm", x))
        x = x + linear(f"{block}.mlp_out", F.gelu(h))
    return linear("head", norm("transformer.norm", x))[state_positions]
