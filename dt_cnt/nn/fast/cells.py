"""DQN's first convolution on a GPU, over cells of 4x4 pixels.

An 8x8 kernel of stride 4 on four frames is a 2x2 kernel of stride 1 on cells of 64 values. Four
channels leave a GPU's matrix units almost idle, and 64 fill them.
"""

import copy
from contextlib import suppress

import torch
from torch import Tensor
from torch.nn import functional as F

from dt_cnt.nn.encoders import FrameEncoder
from dt_cnt.nn.fast.tracing import same_maps

MIN_STACKS = 64  # with fewer, the calls cost more than the convolution


def _cells(frames: Tensor, across: int = 4) -> Tensor:
    """Cut (..., 4, H, W) into (..., H / 4, W / across, 16 * across)."""
    cut = frames.unflatten(-1, (-1, across)).unflatten(-3, (-1, 4))
    return cut.movedim((-4, -2), (-5, -4)).flatten(-3)


def _in_words(stacks: Tensor) -> bool:
    """Say whether four pixels can be moved as one word."""
    *steps, across = stacks.storage_offset(), *stacks.stride()
    return stacks.dtype == torch.uint8 and across == 1 and not any(step % 4 for step in steps)


def _by_cells(encoder: FrameEncoder, stacks: Tensor) -> Tensor:
    if not torch.compiler.is_compiling() and _in_words(stacks):
        x = _cells(stacks.view(torch.int32), 1).contiguous().view(torch.uint8)
    else:
        x = _cells(stacks)
    if encoder.standardise:
        x = x - _cells(encoder.mean_frame.expand(4, -1, -1))
    if encoder.spread_frame is not None:
        x = x / _cells(encoder.spread_frame.expand(4, -1, -1))
    kernel = _cells(encoder.first_kernel()).permute(0, 3, 1, 2)
    cast = torch.is_autocast_enabled(x.device.type)
    x = x.to(torch.get_autocast_dtype(x.device.type) if cast else kernel.dtype)
    x = F.conv2d(x.flatten(0, 1).permute(0, 3, 1, 2), kernel, encoder.conv1.bias).relu_()
    return encoder.conv3(encoder.conv2(x).relu_()).relu_().permute(0, 2, 3, 1)


def convolve(encoder: FrameEncoder, stacks: Tensor) -> Tensor:
    """Stands in for the encoder's own method."""
    hooked = encoder.conv1._forward_hooks or encoder.conv1._forward_pre_hooks
    if not hooked and stacks.is_cuda and stacks.shape[0] * stacks.shape[1] >= MIN_STACKS:
        return _by_cells(encoder, stacks)
    return type(encoder).convolve(encoder, stacks)


@torch.no_grad()
def agrees(encoder: FrameEncoder) -> bool:
    """Say whether this file computes what the encoder does. After an edit to it, it may not."""
    draws = torch.Generator().manual_seed(0)
    stacks = torch.randint(256, (1, 2, 4, 84, 84), generator=draws, dtype=torch.uint8)
    with suppress(RuntimeError, ValueError, IndexError, AttributeError):  # other layers or shapes
        trial = copy.deepcopy(encoder).cpu()  # where float32 is never rounded to TF32
        with torch.random.fork_rng([]):
            plain, fast = type(trial).convolve(trial, stacks), _by_cells(trial, stacks)
        return same_maps(fast, plain)
    return False
