"""CNT for any network, and the way back to the plain one."""

import copy
import warnings
from collections.abc import Iterable
from functools import partial
from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dt_cnt.cnt.embedding import HintEmbedding
from dt_cnt.cnt.noise import Hint, Noise, pure_noise, training_hint
from dt_cnt.cnt.norms import xavier_init
from dt_cnt.cnt.sites import Call, FixedAffine, Site
from dt_cnt.cnt.survey import Places, Target, survey

GivenHint = tuple[Tensor | float, Tensor]


def _slow_path(module: nn.Module, arguments: Any) -> None:
    """A hook's presence keeps nn.TransformerEncoderLayer from bypassing its norm layers."""


class CntModel(nn.Module):
    """A network whose layers are scaled and shifted by a hint. `add_cnt` makes one."""

    def __init__(
        self,
        net: nn.Module,
        targets: list[Target],
        num_targets: int,
        method: Literal["cnt", "only-noise"],
        noise: Noise,
        width: int,
    ) -> None:
        super().__init__()
        self.net, self.num_targets, self.method, self.noise = net, num_targets, method, noise
        self.training = net.training
        like = next((p for p in net.parameters() if p.is_floating_point()), torch.zeros(()))
        self.embedding = HintEmbedding(num_targets, width).to(like)
        self._call = Call()
        self._sites = [Site(*target, self.embedding.size, self._call) for target in targets]
        self.sites = nn.ModuleList(self._sites).to(like)
        for site in self._sites:
            layer = net.get_submodule(site.name)
            run = site.run_norm if site.channel_axis is None else site.run_place
            layer.forward = partial(run, layer)
        self._hooks, self._nested = [], []
        for name, module in net.named_modules():
            if isinstance(module, nn.TransformerEncoderLayer):
                self._hooks.append(module.register_forward_pre_hook(_slow_path))
            if isinstance(module, nn.TransformerEncoder) and module.use_nested_tensor:
                module.use_nested_tensor = False
                self._nested.append(name)

    def _soft(self, target: Tensor) -> Tensor:
        size, checking = self.num_targets, not torch.compiler.is_compiling()
        if target.ndim == 1 and size > 1 and not target.is_floating_point():
            if checking and not ((target >= 0) & (target < size)).all():
                raise ValueError(f"class indices must lie between 0 and {size - 1}")
            return F.one_hot(target.long(), size).float()
        soft = target.unsqueeze(1) if target.ndim == 1 else target
        if soft.ndim != 2 or soft.shape[1] != size:
            raise ValueError(
                f"target must be class indices (B,) or soft labels (B, {size}), not "
                f"{target.dtype} {tuple(target.shape)}"
            )
        return soft.float()

    def checked(self, hint: GivenHint) -> Hint:
        """Return a hint as t (B,) and y (B, D). One t, or one y, serves every example."""
        device = self.embedding.frequencies.device
        t, y = (torch.as_tensor(part, device=device) for part in hint)
        t, y = t.reshape(-1), torch.atleast_2d(y)
        if y.shape[1:] != (self.num_targets,) or (len(t) != len(y) and 1 not in (len(t), len(y))):
            raise ValueError(
                f"a hint is t (B,) and y (B, {self.num_targets}), not {tuple(t.shape)} and "
                f"{tuple(y.shape)}"
            )
        count = max(len(t), len(y))
        return Hint(t.expand(count), y.expand(count, -1))

    def _embed(self, hint: Hint | None, batch: int) -> Tensor:
        device = self.embedding.frequencies.device
        t, y = hint or pure_noise((batch, self.num_targets), self.noise, device=device)
        return self.embedding(t.to(device), y.to(device))

    def forward(
        self, *args: Any, target: Tensor | None = None, hint: GivenHint | None = None, **kwargs: Any
    ) -> Any:
        """Call the network. In evaluation mode `target` is never read."""
        shown = None if hint is None else self.checked(hint)
        if self.training and shown is None:
            if target is not None:
                shown = training_hint(self._soft(target), self.method, self.noise)
            elif self.method == "cnt" and torch.is_grad_enabled():
                warnings.warn("Training without target= shows pure noise, not CNT.", stacklevel=2)
        if not torch.compiler.is_compiling():
            for site in self._sites:
                if "forward" not in vars(self.net.get_submodule(site.name)):
                    raise RuntimeError(f"Layer {site.name!r} was replaced after add_cnt.")
        self._call.embed = partial(self._embed, shown)
        try:
            return self.net(*args, **kwargs)
        finally:
            self._call.embed = self._call.e = None

    @torch.no_grad()
    def folded(self, hint: Hint) -> nn.Module:
        model = copy.deepcopy(self)
        net, e = model.net, model._embed(hint, 1)
        places: dict[nn.Module, nn.Module] = {}
        for site in model._sites:
            layer = net.get_submodule(site.name)
            del layer.forward
            if site.channel_axis is None:
                old = dict(layer.named_parameters(recurse=False))
                terms = site.terms(e, old["weight"], old.get("bias"))
                for key, term in zip(("weight", "bias"), terms, strict=True):
                    if term is not None:
                        new = nn.Parameter(term[0].to(old[key]), old[key].requires_grad)
                        setattr(layer, key, new)
            else:
                scale, shift = site.modulation(e[0], None, None)
                places[layer] = nn.Sequential(layer, FixedAffine(scale, shift, site.channel_axis))
                places[layer].training = layer.training
        for hook in model._hooks:
            hook.remove()
        for name in model._nested:
            net.get_submodule(name).use_nested_tensor = True  # type: ignore[assignment]
        # A layer may be registered under several names. Children go before their parents.
        for name, layer in reversed(list(net.named_modules(remove_duplicate=False))):
            if layer in places:
                net.set_submodule(name, places[layer])
        return net


def add_cnt(
    net: nn.Module,
    num_targets: int,
    *,
    places: Places = (),
    skip: Iterable[str] = (),
    sequence_first: Iterable[str] = (),
    method: Literal["cnt", "only-noise"] = "cnt",
    noise: Noise = "gaussian",
    width: int = 64,
    init: Literal["zero", "xavier"] = "zero",
) -> CntModel:
    """Return a copy of `net` whose norm layers are conditioned on a noisy target.

    Call it as `model(x, target=labels)` in training and `model(x)` in evaluation. The layers named
    in `places` get a scale and shift after them; those in `skip` are left alone; those in
    `sequence_first` take (T, B, C). Names are those of `net.named_modules()`.
    """
    if not isinstance(net, nn.Module):
        raise ValueError(f"net must be a torch.nn.Module, not {type(net).__name__}")
    for name, size in (("num_targets", num_targets), ("width", width)):
        if not 1 <= size <= 1_000_000:
            raise ValueError(f"{name} must be from 1 to 1,000,000, not {size}")
    for name, value, allowed in (
        ("method", method, ("cnt", "only-noise")),
        ("noise", noise, get_args(Noise)),
        ("init", init, ("zero", "xavier")),
    ):
        if value not in allowed:
            raise ValueError(f"{name} must be one of {allowed}, not {value!r}")
    targets = survey(net, places, skip, sequence_first)
    model = CntModel(copy.deepcopy(net), targets, num_targets, method, noise, width)
    if init == "xavier":
        xavier_init(model)
    return model


def fold(
    model: nn.Module, hint: GivenHint | None = None, *, generator: torch.Generator | None = None
) -> nn.Module:
    """Return the original architecture, with the conditioning on one hint in its weights.

    Without a hint, that is one draw of pure noise.
    """
    model = getattr(model, "_orig_mod", model)  # of torch.compile
    if not isinstance(model, CntModel):
        raise ValueError(f"fold takes a model that add_cnt made, not {type(model).__name__}")
    shown = model.checked(hint or pure_noise((1, model.num_targets), model.noise, generator))
    if not ((shown.t == shown.t[0]).all() and (shown.y == shown.y[0]).all()):
        raise ValueError(f"fold takes one hint, not {len(shown.t)} different ones")
    return model.folded(Hint(shown.t[:1], shown.y[:1]))
