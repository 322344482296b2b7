"""DQN's convolutions, computed only where the picture has changed.

Most of an Atari screen stands still. An output whose receptive field holds the same bytes as in
the stack before has the same value, so on the CPU each layer computes the changed outputs alone,
as one matrix product, and points at them from everywhere else. Outputs and gradients are those of
the ordinary convolutions.
"""

from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor, nn

from dt_cnt.models.fast import gathered, linear
from dt_cnt.models.fast.tracing import eager_cpu, in_bf16

MIN_STACKS = 16  # with fewer, finding the changes costs more than it saves
MAX_CHANGED = 0.4  # and likewise when more than this share of the first layer's outputs changed


def _changed_cells(states: np.ndarray) -> np.ndarray:
    """Mark the 4x4 cells (21, 21, B * K) in which each stack differs from the one before."""
    words = states.view(np.uint32)  # (B, K, 4, 84, 21): four pixels each
    differs = np.ones((*words.shape[:2], *words.shape[3:]), bool)
    differs[:, 1:] = (words[:, 1:] != words[:, :-1]).any(axis=2)
    differs[1:, 0] = (words[1:, 0] != words[:-1, -1]).any(axis=1)
    by_place = np.ascontiguousarray(differs.reshape(-1, 21, 4, 21).transpose(2, 1, 3, 0))
    return np.asarray(by_place.any(axis=0))


def _affected(changed: np.ndarray, kernel: int, stride: int) -> np.ndarray:
    """Mark the outputs of a convolution that see a changed input."""
    reach = len(changed) - kernel + 1
    rows = reduce(np.logical_or, (changed[i : i + reach : stride] for i in range(kernel)))
    return reduce(np.logical_or, (rows[:, i : i + reach : stride] for i in range(kernel)))


def _padded_places(changed: np.ndarray) -> tuple[np.ndarray, ...]:
    """List the changed outputs, padded to few different lengths: oneDNN compiles for each."""
    return tuple(np.pad(axis, (0, -len(axis) % 512)) for axis in changed.nonzero())


def _sources(changed: np.ndarray) -> np.ndarray:
    """Number the changed outputs, and give every other the number of the last change before it."""
    return changed.cumsum().reshape(changed.shape) - 1


def _patches(frame: Tensor) -> Tensor:
    """Return a copy of what the first layer's outputs see of one frame, as (400, 1, 64)."""
    return frame.unfold(0, 8, 4).unfold(1, 8, 4).reshape(-1, 1, 64)


def _applies(stacks: Tensor, convs: Sequence[nn.Conv2d], *frames: Tensor | None) -> bool:
    plain = all(
        type(conv) is nn.Conv2d
        and (conv.padding, conv.dilation, conv.groups) == ((0, 0), (1, 1), 1)
        and len({*conv.kernel_size}) == len({*conv.stride}) == 1
        and not (conv._forward_hooks or conv._forward_pre_hooks)
        for conv in convs
    )
    fixed = not any(frame is not None and frame.requires_grad for frame in frames)
    pixels = eager_cpu(stacks) and stacks.dtype == torch.uint8 and stacks.stride(-1) == 1
    first = convs[0].kernel_size, convs[0].stride
    return pixels and plain and fixed and first == ((8, 8), (4, 4))


def convolve(
    stacks: Tensor,
    mean: Tensor | None,
    std: Tensor | None,
    first_kernel: Tensor,
    convs: Sequence[nn.Conv2d],
    activation: Callable[[Tensor], Tensor],
) -> Tensor | None:
    """Apply the layers to (stacks - mean) / std. Return None where that is no quicker here.

    Stacks (B, K, 4, 84, 84) give rows (B * K * height * width, channels).
    """
    if not _applies(stacks, convs, mean, std) or stacks.shape[0] * stacks.shape[1] < MIN_STACKS:
        return None
    places = _padded_places if linear.WORTHWHILE or in_bf16() else np.nonzero
    changed = _affected(_changed_cells(stacks.numpy()), 2, 1)  # (20, 20, N): a patch is 2x2 cells
    row, column, stack = places(changed)
    if len(stack) > MAX_CHANGED * changed.size:
        return None
    patches = sliding_window_view(stacks.numpy(), (8, 8), axis=(3, 4))[:, :, :, ::4, ::4]
    window, step = np.divmod(stack, stacks.shape[1])
    lines = patches.view(np.uint64)[window, step, :, row, column]  # eight pixels each
    pixels = torch.from_numpy(np.ascontiguousarray(lines).view(np.uint8)).flatten(2)  # (U, 4, 64)
    cells = torch.from_numpy(row * 20 + column)
    means, stds = (None if frame is None else _patches(frame) for frame in (mean, std))

    def scaled(pixels: Tensor, chosen: Tensor) -> Tensor:
        x = pixels.index_select(0, chosen).to(first_kernel.dtype)
        if means is not None:
            x -= means.index_select(0, cells[chosen])
        if stds is not None:
            x /= stds.index_select(0, cells[chosen])
        return x.flatten(1)

    every = torch.arange(len(pixels))
    x = activation(gathered.layer(pixels, every, first_kernel.flatten(1), convs[0].bias, scaled))
    for conv in convs[1:]:
        size, stride = conv.kernel_size[0], conv.stride[0]
        fields = sliding_window_view(_sources(changed), (size, size), axis=(0, 1))
        changed = _affected(changed, size, stride)
        inputs = torch.from_numpy(fields[::stride, ::stride][places(changed)]).flatten(1)
        weight = conv.weight.permute(0, 2, 3, 1).flatten(1)
        x = activation(gathered.layer(x, inputs, weight, conv.bias))
    return x.index_select(0, torch.from_numpy(_sources(changed).transpose(2, 0, 1).ravel()))
