"""Shortcuts for play, where the weights stand still and a window moves on by one step.

They go on a twin of the model, which has its classes, weights and hooks. So the model's own code
runs, with any edit, and only single layers and calls are done another way.
"""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dt_cnt.cnt.embedding import HintEmbedding
from dt_cnt.cnt.norms import ConditionalLayerNorm, Modulation
from dt_cnt.nn.fast import affines, attention, branch, layer_norm, linear, mish
from dt_cnt.nn.transformer import Block

Step = Callable[..., Tensor | None]  # a shortcut gives None where it does not apply
# Below these sizes, a shortcut costs what it saves.
MIN_PRODUCTS, MIN_KEYS, MIN_HINTS = 5_000_000, 32, 60
KEY_MULTIPLE = 16  # attention is a quarter faster on whole vectors of keys
WINDOWS = 4  # that a table of scales and shifts has room for
FOR_TRAINING = affines.forward, affines.look_up, branch.forward, layer_norm.forward, mish.forward


def _twin(module: nn.Module) -> nn.Module:
    twin = copy.copy(module)
    if getattr(module.forward, "func", None) in FOR_TRAINING:
        del twin.forward
    twin._modules = {name: inner and _twin(inner) for name, inner in module._modules.items()}
    return twin


def _longer(x: Tensor, more: int) -> Tensor:
    """Lengthen (B, H, T, D) by whatever follows in memory, or else by zeros."""
    shape = (*x.shape[:2], x.shape[2] + more, x.shape[3])
    last = x.storage_offset() + sum((n - 1) * s for n, s in zip(shape, x.stride(), strict=True))
    if last * x.element_size() < x.untyped_storage().nbytes():
        return x.as_strided(shape, x.stride())
    return F.pad(x, (0, 0, 0, more))


def attend(q: Tensor, k: Tensor, v: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Use the compiled kernel, or else add keys after the last query's, which are hidden."""
    if kwargs.get("is_causal") and k.ndim == 4 and (keys := k.shape[2]) == q.shape[2] >= MIN_KEYS:
        usual = len(kwargs) == 1 and len(args) == 2 and args[0] is None and not args[1]
        if usual and (out := attention.causal(q, k, v)) is not None:
            return out
        k, v = _longer(k, -keys % KEY_MULTIPLE), _longer(v, -keys % KEY_MULTIPLE)
    return F.scaled_dot_product_attention(q, k, v, *args, **kwargs)


def _by_columns(weight: Tensor) -> Tensor:
    return weight.t().contiguous().t()


class _Linear:
    """A layer with its weight laid out as the matrix product reads it fastest."""

    def __init__(self, layer: nn.Linear, spare_rows: int) -> None:
        self.weight, self.bias, self.spare_rows = _by_columns(layer.weight), layer.bias, spare_rows
        self.packed: Tensor | None = None
        self.least = MIN_PRODUCTS / len(self.weight)

    def __call__(self, x: Tensor) -> Tensor:
        special = self.spare_rows or linear.WORTHWHILE
        if not special or x.numel() < self.least or self.bias is None:
            return F.linear(x, self.weight, self.bias)
        rows = x.flatten(0, -2)
        if linear.WORTHWHILE:  # with the operators that torch.compile uses for frozen layers
            dnn = torch.ops.mkldnn
            if self.packed is None:
                self.packed = dnn._reorder_linear_weight(self.weight.contiguous(), rows.shape[0])
            return dnn._linear_pointwise(x, self.packed, self.bias, "none", [], "")
        room = x.new_empty(rows.shape[0] + self.spare_rows, self.weight.shape[0])
        out, spare = room.split_with_sizes([rows.shape[0], self.spare_rows])
        spare.zero_()  # so that `attend` need not copy
        return torch.addmm(self.bias, rows, self.weight.t(), out=out).view(*x.shape[:-1], -1)


class _Checked:
    """A shortcut for a method. Its first answer is compared, since an edit may have changed that.

    A hook on one of the layers that it passes over turns it off.
    """

    def __init__(self, own: Step, short: Step, passed: list[nn.Module]) -> None:
        self.own, self.short = own, short
        self.hooks = [hooks for m in passed for hooks in (m._forward_hooks, m._forward_pre_hooks)]
        self.agrees: bool | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor | None:
        off = self.agrees is False or kwargs or any(self.hooks)
        out = None if off else self.short(*args)
        if out is not None and self.agrees:
            return out
        own = self.own(*args, **kwargs)
        if out is not None and own is not None:
            self.agrees = own.shape == out.shape and torch.allclose(own, out, atol=1e-5)
        return own


def _has_the_usual_mlp(block: Block) -> bool:
    first, second = (getattr(block, name, None) for name in ("mlp_in", "mlp_out"))
    if not (isinstance(first, nn.Linear) and isinstance(second, nn.Linear)):
        return False
    unchanged = type(block).mlp is Block.mlp and "mlp" not in vars(block)
    return unchanged and block.activation is F.gelu and first.out_features == second.in_features


def _mlp_in_place(first: Step, second: Step, x: Tensor) -> Tensor | None:
    return second(torch.ops.aten.gelu_.default(first(x)))


class _Affines:
    """Every norm's scales and shifts for a window. A step's stay the same while it is in there."""

    def __init__(self, norms: list[ConditionalLayerNorm]) -> None:
        self.modulations = [norm.modulation for norm in norms if norm.modulation]
        terms: list[Tensor] = [term for norm in norms for term in (norm.weight, norm.bias)]
        self.weight = _by_columns(torch.cat([one.weight for one in self.modulations]))
        self.bias, self.sizes = torch.cat(terms), [len(term) for term in terms]
        self.ones = [torch.ones_like(norm.weight) for norm in norms]
        self.hint: tuple[Tensor, ...] = ()  # of the last window
        self.window = self.table = self.e = self.weight
        self.parts: tuple[Tensor, ...] = ()
        self.end = 0

    def _of_window(self, module: HintEmbedding, t: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        steps, pairs = t.shape[1], zip(self.hint, (t, y), strict=False)
        moved = self.hint and all(old[:, 1 - steps :].equal(new[:, :-1]) for old, new in pairs)
        if moved and self.end < self.table.shape[1]:
            new = HintEmbedding.forward(module, t[:, -1:], y[:, -1:])
            self.window = torch.cat([self.window[:, 1 - steps :], new], 1)
        else:
            self.window = new = HintEmbedding.forward(module, t, y)
            self.end, shape = 0, (len(t), WINDOWS * steps, len(self.bias))
            if self.table.shape != shape:
                self.table = new.new_empty(shape)
        self.table[:, self.end : self.end + new.shape[1]] = F.linear(new, self.weight, self.bias)
        self.hint, self.end = (t, y), self.end + new.shape[1]
        return self.window, self.table[:, self.end - steps : self.end]

    def embed(self, module: HintEmbedding, t: Tensor, y: Tensor) -> Tensor:
        if t.ndim != 2:
            return HintEmbedding.forward(module, t, y)
        if t.numel() >= MIN_HINTS and t.shape[1] > 1:
            self.e, table = self._of_window(module, t, y)
        else:
            self.e = HintEmbedding.forward(module, t, y)
            table = F.linear(self.e, self.weight, self.bias)
        self.parts = table.unsqueeze(2).split_with_sizes(self.sizes, -1)
        return self.e

    def normalise(self, index: int, x: Tensor, e: Tensor | None = None) -> Tensor | None:
        if e is not self.e:
            return None
        (scale, shift), ones = self.parts[2 * index : 2 * index + 2], self.ones[index]
        out = torch.layer_norm(x, ones.shape, ones)
        runs = out.view(*scale.shape[:2], -1, *ones.shape)
        torch.addcmul(shift, runs, scale, out=runs)
        return out


def _plain(kind: type, within: list[Any]) -> list[Any]:
    found = (module for part in within for module in part.modules())
    return [one for one in found if type(one) is kind and "forward" not in vars(one)]


class Shortcuts:
    """`model` is the twin. Call `refresh` before each step, and use it without gradients."""

    def __init__(self, model: nn.Module) -> None:
        self.model, self._weights = _twin(model).eval(), list(model.parameters())
        self._versions: list[int] = []
        blocks = [module for module in self.model.modules() if isinstance(module, Block)]
        for block in blocks:
            del block.forward  # the accelerators of training
            vars(block).update(block.named_children())  # found sooner than by `__getattr__`
            if block.attend is F.scaled_dot_product_attention:
                vars(block)["attend"] = attend

        whole = [one for one in _plain(Modulation, [self.model]) if not one.unread]
        norms = _plain(ConditionalLayerNorm, [self.model])
        self._norms = [norm for norm in norms if norm.modulation in whole]
        self._embeddings = _plain(HintEmbedding, [self.model])
        self._layers = _plain(nn.Linear, blocks)
        self._keys = [getattr(block, "key_value", None) for block in blocks]
        self._blocks = [block for block in blocks if _has_the_usual_mlp(block)]

    @torch.no_grad()
    def refresh(self) -> None:
        """Start again from the weights, if they have been trained since."""
        versions = [0 if w.is_inference() else w._version for w in self._weights]
        if versions == self._versions:
            return
        self._versions = versions
        for layer in self._layers:
            layer.forward = _Linear(layer, KEY_MULTIPLE * (layer in self._keys))
        for block in self._blocks:
            short = partial(_mlp_in_place, block.mlp_in.forward, block.mlp_out.forward)
            own = partial(Block.mlp, block)
            vars(block)["mlp"] = _Checked(own, short, [block.mlp_in, block.mlp_out])
        if self._norms:
            kept = _Affines(self._norms)
            for embedding in self._embeddings:
                embedding.forward = partial(kept.embed, embedding)
            for index, norm in enumerate(self._norms):
                own, short = partial(type(norm).forward, norm), partial(kept.normalise, index)
                norm.forward = _Checked(own, short, [norm.modulation])
