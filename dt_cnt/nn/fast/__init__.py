"""Every accelerator. The plain models know none, and `train.fast=false` leaves them out.

They follow edits to the model: most replace single calls or layers, and the others are checked.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from dt_cnt.cnt.embedding import HintEmbedding
from dt_cnt.cnt.norms import ConditionalBatchNorm, ConditionalLayerNorm, Modulation
from dt_cnt.nn.encoders import FrameEncoder
from dt_cnt.nn.fast import affines, branch, dropout, frames, layer_norm, linear, memory, mish, norms
from dt_cnt.nn.fast.tracing import eager_cpu, in_bf16
from dt_cnt.nn.transformer import Block, Transformer

LARGE_MODULATION = 1 << 16  # weights: with fewer, oneDNN has nothing to gain


class _Replacing(TorchFunctionMode):
    def __init__(self, replacements: dict[Any, Callable[..., Tensor]]) -> None:
        super().__init__()
        self.replacements = replacements

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.replacements.get(func, func)(*args, **kwargs or {})


def _attend_in_float32(q: Tensor, k: Tensor, v: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """In bf16, the fused kernel's backward pass takes ten times as long at our sizes."""
    with torch.autocast("cpu", enabled=False):
        return F.scaled_dot_product_attention(q.float(), k.float(), v.float(), *args, **kwargs)


def _forward(module: nn.Module, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    replacements: dict[Any, Callable[..., Tensor]] = {}
    if eager_cpu(x) and linear.WORTHWHILE:
        replacements[F.linear] = linear.linear
    if eager_cpu(x) and in_bf16():
        replacements[F.scaled_dot_product_attention] = _attend_in_float32
    if eager_cpu(x) and module.training and isinstance(module, Block) and module.dropout:
        replacements |= {F.dropout: dropout.dropout, F.scaled_dot_product_attention: dropout.attend}
    if not replacements:
        return type(module).forward(module, x, *args, **kwargs)
    with _Replacing(replacements):
        return type(module).forward(module, x, *args, **kwargs)


def accelerated(model: nn.Module) -> bool:
    """Say whether its transformer has been through `accelerate`, and no other `forward` was set."""
    blocks = [module for module in model.modules() if isinstance(module, Block)]
    return bool(blocks) and all(getattr(b.forward, "func", None) is _forward for b in blocks)


def _share_product(transformer: Transformer) -> None:
    every = [module for module in transformer.modules() if type(module) is ConditionalLayerNorm]
    if shared := [norm for norm in every if affines.agrees(norm)]:
        vars(transformer)["forward"] = partial(affines.forward, transformer, shared)
    for modulation in filter(None, (norm.modulation for norm in shared)):
        vars(modulation)["forward"] = partial(affines.look_up, modulation)
    for norm in filter(layer_norm.agrees, shared):
        vars(norm)["forward"] = partial(layer_norm.forward, norm)


def accelerate(model: nn.Module) -> None:
    """Speed up the model's transformers, encoders, hint embedding, norms and Mish, in place."""
    memory.keep_freed()
    for module in model.modules():
        ours = type(module).__module__.startswith("dt_cnt.")
        if ours and vars(module).get("activation") is F.mish:
            vars(module)["activation"] = mish.mish
        if isinstance(module, Block):
            vars(module)["forward"] = partial(_forward, module)
        elif type(module) is Transformer and "forward" not in vars(module):
            _share_product(module)
        elif isinstance(module, FrameEncoder) and frames.agrees(module):
            vars(module)["convolve"] = partial(frames.convolve, module)
            vars(module.linear)["forward"] = partial(_forward, module.linear)
        elif type(module) is ConditionalBatchNorm and norms.agrees(module):
            vars(module)["forward"] = partial(norms.forward, module)
        elif isinstance(module, HintEmbedding):
            for part in (part for part in module.children() if type(part) is nn.Sequential):
                vars(part).setdefault("forward", partial(branch.forward, part))
        elif type(module) is nn.Mish:
            vars(module).setdefault("forward", partial(mish.forward, module))
        elif type(module) is Modulation and module.weight.numel() >= LARGE_MODULATION:
            vars(module).setdefault("forward", partial(_forward, module))
