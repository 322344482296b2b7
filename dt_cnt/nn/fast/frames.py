"""DQN's convolutions, computed only where the picture has changed.

Most of an Atari screen stands still. An output whose receptive field holds the same bytes as in
the stack before has the same value, so on the CPU each layer computes the changed outputs alone,
as one matrix product, and points at them from everywhere else. Outputs and gradients are those of
the ordinary convolutions.
"""

from functools import partial, reduce

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from dt_cnt.nn.encoders import FrameEncoder
from dt_cnt.nn.fast import gathered, linear, trials
from dt_cnt.nn.fast.tracing import eager_cpu, in_bf16

MIN_STACKS = 16  # with fewer, finding the changes costs more than it saves
MAX_CHANGED = 0.4  # and likewise when more than this share of the first layer's outputs changed
PART = 256  # stacks that are then convolved at a time, which takes less memory than all at once


def _changed_cells(states: np.ndarray) -> np.ndarray:
    """Mark the 4x4 cells (21, 21, B * K) in which each stack differs from the one before."""
    words = states.view(np.uint32)  # (B, K, 4, 84, 21): four pixels each
    differs = np.ones((*words.shape[:2], *words.shape[3:]), bool)
    differs[:, 1:] = (words[:, 1:] != words[:, :-1]).any(axis=2)
    differs[1:, 0] = (words[1:, 0] != words[:-1, -1]).any(axis=1)
    by_place = np.ascontiguousarray(differs.reshape(-1, 21, 4, 21).transpose(2, 1, 3, 0))
    return np.asarray(by_place.any(axis=0))


def _spread(changed: np.ndarray, kernel: int, stride: int) -> np.ndarray:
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


def _where_changed(encoder: FrameEncoder, stacks: np.ndarray) -> Tensor | None:
    kernel = encoder.first_kernel()
    places = _padded_places if linear.WORTHWHILE or in_bf16() else np.nonzero
    changed = _spread(_changed_cells(stacks), 2, 1)  # (20, 20, N): a patch is 2x2 cells
    row, column, stack = places(changed)
    if len(stack) > MAX_CHANGED * changed.size:
        return None
    patches = sliding_window_view(stacks, (8, 8), axis=(3, 4))[:, :, :, ::4, ::4]
    window, step = np.divmod(stack, stacks.shape[1])
    lines = patches.view(np.uint64)[window, step, :, row, column]  # eight pixels each
    pixels = torch.from_numpy(np.ascontiguousarray(lines).view(np.uint8)).flatten(2)  # (U, 4, 64)
    cells = torch.from_numpy(row * 20 + column)
    means = _patches(encoder.mean_frame) if encoder.standardise else None
    spreads = None if encoder.spread_frame is None else _patches(encoder.spread_frame)

    def scaled(pixels: Tensor, chosen: Tensor) -> Tensor:
        x = pixels.index_select(0, chosen).to(kernel.dtype)
        if means is not None:
            x -= means.index_select(0, cells[chosen])
        if spreads is not None:
            x /= spreads.index_select(0, cells[chosen])
        return x.flatten(1)

    every = torch.arange(len(pixels))
    x = gathered.layer(pixels, every, kernel.flatten(1), encoder.conv1.bias, scaled).relu_()

    for conv in (encoder.conv2, encoder.conv3):
        size, stride = conv.kernel_size[0], conv.stride[0]
        fields = sliding_window_view(_sources(changed), (size, size), axis=(0, 1))
        changed = _spread(changed, size, stride)
        inputs = torch.from_numpy(fields[::stride, ::stride][places(changed)]).flatten(1)
        weight = conv.weight.permute(0, 2, 3, 1).flatten(1)
        x = gathered.layer(x, inputs, weight, conv.bias).relu_()
    return x.index_select(0, torch.from_numpy(_sources(changed).transpose(2, 0, 1).ravel()))


def convolve(encoder: FrameEncoder, stacks: Tensor) -> Tensor:
    """Stands in for the encoder's own method."""
    usable = eager_cpu(stacks) and stacks.dtype == torch.uint8 and stacks.stride(-1) == 1
    hooked = any(map(trials.hooked, encoder.children()))
    moments = encoder.mean_frame, encoder.spread_frame
    learned = any(f is not None and f.requires_grad for f in moments)
    plain = partial(type(encoder).convolve, encoder)
    if not usable or hooked or learned or stacks.shape[0] * stacks.shape[1] < MIN_STACKS:
        return plain(stacks)
    if (x := _where_changed(encoder, stacks.numpy())) is not None:
        return x
    parts = stacks.split(max(PART // stacks.shape[1], 1))
    return plain(stacks) if len(parts) == 1 else torch.cat(list(map(plain, parts)))


def _close(fast: list[Tensor], plain: list[Tensor]) -> bool:
    """Compare feature maps (..., C), and then gradients.

    Flat maps, as behind dead units, would match any edit. Rounding may put a unit on the other side
    of its ReLU, which moves the gradients by a few percent.
    """
    rows = plain[0].flatten(0, -2)
    error = (fast[0].flatten() - rows.flatten()).norm()
    rest = ((a - b).norm() <= 0.1 * b.norm() for a, b in zip(fast[1:], plain[1:], strict=True))
    return bool(error < min(1e-4 * rows.norm(), 1e-2 * (rows - rows[0]).norm())) and all(rest)


def agrees(encoder: FrameEncoder) -> bool:
    """Say whether this file computes what the encoder does. After an edit to it, it may not."""
    pixels = np.random.default_rng(0).integers(256, size=(1, 1, 4, 84, 84), dtype=np.uint8)
    ways = lambda one, stacks: _where_changed(one, stacks.numpy()), type(encoder).convolve
    stacks = torch.from_numpy(pixels.repeat(4, axis=1))
    return encoder.mean_frame.is_cpu and all(
        trials.agree(*ways, encoder, stacks, close=_close, redraw=False, training=training)
        for training in (True, False)
    )
