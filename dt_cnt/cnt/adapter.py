"""`add_cnt` conditions any network on noisy targets, and `fold` makes it a plain one again."""

import inspect
import warnings
from collections.abc import Iterable
from dataclasses import asdict
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves

from dt_cnt.cnt.embedding import embedding_for
from dt_cnt.cnt.noise import Hint, pure_noise, training_hint
from dt_cnt.cnt.norms import xavier_init
from dt_cnt.cnt.recipe import CNT_PLUS, METHODS, Method, Recipe
from dt_cnt.cnt.sites import Call, FixedAffine, Site, SiteSpec, copied
from dt_cnt.cnt.survey import Places, survey
from dt_cnt.cnt.targets import Real

GivenHint = tuple[Tensor | float, Tensor]
ROUNDING = 1e-3  # how far rounding may take a mixed or smoothed label outside [0, 1]
IGNORE_INDEX = -100  # the default of torch's cross_entropy
TOKENS = "Class indices for exactly num_targets tokens look multi-hot, so pass them one-hot."
IGNORED = (
    "No hint can be made from an ignore index such as -100. Leave those examples out, or give them "
    "soft labels of 1 / num_targets in every class. The loss can still ignore them."
)


def _slow_path(module: nn.Module, arguments: Any) -> None:
    """Do nothing. With any hook, nn.TransformerEncoderLayer does not bypass its norm layers."""


def _require(condition: Tensor, message: str) -> None:
    if torch.compiler.is_compiling():
        torch._assert_async(condition.all(), message)  # a branch on a value would break the graph
    elif not condition.all():
        raise ValueError(message)


def _tokens_to_hint(classes: Tensor, labelled: Tensor, inputs: list[Any]) -> Tensor:
    """Return a mask (B, T) of the tokens that get a hint. Attention shows it to other tokens too.

    If each token's class is the next input, as in a language model, that reveals nothing new and
    every token gets a hint. Otherwise, one random labelled token in each example gets one.
    """
    chosen = (torch.rand_like(labelled, dtype=torch.float32) * labelled).argmax(1, keepdim=True)
    hinted = torch.arange(labelled.shape[1], device=labelled.device) == chosen
    for x in inputs:
        if isinstance(x, Tensor) and x.shape == classes.shape and x.dtype == torch.int64:
            hinted = hinted | ((x[:, 1:] == classes[:, :-1]) | ~labelled[:, :-1]).all()
    return hinted & labelled


class Moments(nn.Module):
    """The running mean and std of the real-valued targets seen in training."""

    count: Tensor
    mean: Tensor
    variance: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        for name, shape in (("count", ()), ("mean", (size,)), ("variance", (size,))):
            self.register_buffer(name, torch.zeros(shape))

    @torch.no_grad()
    def add(self, rows: Tensor) -> None:
        variance, mean = torch.var_mean(rows.to(self.mean), 0, correction=0)
        weight = len(rows) / self.count.add_(len(rows))
        self.variance.lerp_(variance + (1 - weight) * (mean - self.mean).square(), weight)
        self.mean.lerp_(mean, weight)

    def forward(self) -> tuple[Tensor, Tensor]:
        return self.mean, self.variance.sqrt().where(self.variance > 0, 1)


class CntModel(nn.Module):
    """What `add_cnt` returns: the user's network, a hint embedding, and a `Site` for each layer."""

    def __init__(
        self, net: nn.Module, sites: list[SiteSpec], num_targets: int, recipe: Recipe, real: bool
    ) -> None:
        super().__init__()
        self.net, self.num_targets, self.recipe = net, num_targets, recipe
        self.method, self.noise = recipe.method, recipe.noise
        # Progress is a tensor, because torch.compile would recompile for each value of a float.
        self._progress, self._progress_set = torch.zeros((), device="cpu"), False
        self.training = net.training
        like = next((p for p in net.parameters() if p.is_floating_point()), torch.zeros(()))
        self.embedding = embedding_for(recipe, num_targets).to(like)
        self.moments = Moments(num_targets).to(like.device) if real else None
        self._call = Call()
        self._sites = [Site(spec, self.embedding.size, self._call) for spec in sites]
        self.sites = nn.ModuleList(self._sites).to(like)
        for site in self._sites:
            site.attach(net.get_submodule(site.name))
        self._hooks, self._nested = [], []  # the fast paths turned off below; `fold` restores them
        for name, module in net.named_modules():
            if isinstance(module, nn.TransformerEncoderLayer):
                self._hooks.append(module.register_forward_pre_hook(_slow_path))
            if isinstance(module, nn.TransformerEncoder) and module.use_nested_tensor:
                module.use_nested_tensor = False
                self._nested.append(name)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Add the attributes that are missing from a model pickled by an earlier release."""
        super().__setstate__(state)
        if "moments" not in state and "moments" not in self._modules:
            self.moments = None
        if "recipe" not in state:
            self.recipe = Recipe(self.method, self.noise, width=self.embedding.size // 2)
            self._progress, self._progress_set = torch.zeros(()), False

    def add_module(self, name: str, module: nn.Module | None) -> None:
        """Condition the new layers after convert_sync_batchnorm, which calls this at its end."""
        super().add_module(name, module)
        for site in self._sites:
            if type(layer := self.net.get_submodule(site.name)) is nn.SyncBatchNorm:
                site.attach(layer)

    def _check_layers(self) -> None:
        if getattr(self, "_is_replica", False):  # its sites would use the original's weights
            raise RuntimeError(
                "nn.DataParallel cannot copy a CNT model. Use DistributedDataParallel."
            )
        for site in self._sites:
            site.check(self.net.get_submodule(site.name))

    def set_progress(self, fraction: float) -> None:
        """Set the fraction of training that is done, from 0 to 1. Annealing needs it."""
        if not 0 <= fraction <= 1:
            raise ValueError(f"set_progress takes a fraction from 0 to 1, not {fraction}")
        self._progress.fill_(fraction)
        self._progress_set = True

    def _soft_labels(self, target: Tensor) -> Tensor:
        size = self.num_targets
        if target.ndim == 1 and size > 1 and not target.is_floating_point():
            inside = (target >= 0) & (target < size)
            _require(inside, f"class indices must lie between 0 and {size - 1}. {IGNORED}")
            return F.one_hot(target.long(), size).float()
        soft = target.unsqueeze(1) if target.ndim == 1 else target
        if soft.ndim not in (2, 3) or soft.shape[-1] != size:
            raise ValueError(
                f"target must be class indices (B,) or soft labels (B, {size}), or either for each "
                f"token, not {target.dtype} {tuple(target.shape)}"
            )
        inside = (soft >= -ROUNDING) & (soft <= 1 + ROUNDING)
        _require(inside, f"soft and multi-hot labels must lie between 0 and 1. {IGNORED} {TOKENS}")
        return soft.float()

    def _real_hint(self, target: Tensor) -> Hint | None:
        size, y = self.num_targets, target.unsqueeze(1) if target.ndim == 1 else target
        if y.ndim not in (2, 3) or y.shape[-1] != size:
            raise ValueError(f"target must be (B, {size}) or (B, T, {size}), not {tuple(y.shape)}")
        _require(y.isfinite(), "real targets must be finite")
        assert self.moments is not None
        self.moments.add(y.flatten(0, -2))
        (mean, std), recipe = self.moments(), Real(size).coded(self.recipe)
        # An example's tokens share one noise level, as they do in `sample`.
        return training_hint((y - mean).float() / std, recipe, self._progress, one_level=True)

    def _class_hint(self, target: Tensor, inputs: list[Any]) -> Hint | None:
        if target.ndim != 2 or target.is_floating_point() or target.shape[1] == self.num_targets:
            soft = self._soft_labels(target)
            labelled = torch.ones_like(soft[..., 0], dtype=torch.bool)
        else:  # a class for each token
            labelled = target != IGNORE_INDEX
            soft = self._soft_labels(target.where(labelled, 0).flatten()).unflatten(0, target.shape)
        hint = training_hint(soft, self.recipe, self._progress)
        if hint is None or soft.ndim == 2:
            return hint
        hinted = _tokens_to_hint(soft.argmax(-1), labelled, inputs)
        noise_only = pure_noise(soft.shape, self.noise, device=soft.device)
        return Hint(hint.t.where(hinted, 1), hint.y.where(hinted.unsqueeze(-1), noise_only.y))

    def _require_multi_hot(self, target: Tensor, outputs: Any) -> None:
        """Accept integer targets (B, num_targets) as multi-hot only if an output has that shape."""
        integer = not (target.is_floating_point() or target.dtype == torch.bool or self.moments)
        if integer and target.shape[1:] == (self.num_targets,) != (1,):
            shapes = [x.shape for x in tree_leaves(outputs) if isinstance(x, Tensor)]
            if target.shape not in shapes:
                raise ValueError(f"The target is ambiguous. {TOKENS} Pass multi-hot as floats.")

    def checked(self, hint: GivenHint) -> Hint:
        """Check a user's hint, and broadcast it to t (B,) and y (B, D), or (B, T) and (B, T, D)."""
        device = self.embedding.frequencies.device
        t, y = (torch.as_tensor(part, device=device) for part in hint)
        _require((t >= 0) & (t <= 1), "a hint's noise levels t must lie between 0 and 1")
        if y.ndim == 3 and y.shape[2] == self.num_targets and t.shape in ((), y.shape[:2]):
            return Hint(t.expand(y.shape[:2]), y)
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
        """Call the network with `hint`, a noisy `target` (only in training), or else pure noise."""
        used_hint = None if hint is None else self.checked(hint)
        needs_target = self.recipe.hinted and torch.is_grad_enabled() and used_hint is None
        if self.training and used_hint is None and target is not None:
            if self.recipe.anneal and self.recipe.hinted and not self._progress_set:
                raise RuntimeError(
                    "This recipe anneals its hints. Call model.set_progress(step / steps) before "
                    "each update, or pass anneal=0 to add_cnt."
                )
            real, inputs = self.moments is not None, [*args, *kwargs.values()]
            used_hint = self._real_hint(target) if real else self._class_hint(target, inputs)
        elif needs_target and self.training:
            warnings.warn("Training without target= gives the network only noise.", stacklevel=2)
        elif needs_target and target is not None and not torch.compiler.is_compiling():
            warnings.warn("In evaluation mode target= is not read, so CNT is off.", stacklevel=2)
        self._check_layers()
        self._call.embed = partial(self._embed, used_hint)
        try:
            outputs = self.net(*args, **kwargs)
        finally:
            self._call.embed = self._call.e = None
        if self.training and hint is None and target is not None:
            self._require_multi_hot(target, outputs)
        return outputs

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        """Call the network's own `generate`. Each of its forward passes gets new pure noise."""
        self._check_layers()
        self._call.embed = partial(self._embed, None)
        hook = self.net.register_forward_pre_hook(lambda *_: setattr(self._call, "e", None))
        try:
            return self.net.generate(*args, **kwargs)  # type: ignore[operator]
        finally:
            hook.remove()
            self._call.embed = self._call.e = None

    @torch.no_grad()
    def folded(self, hint: Hint) -> nn.Module:
        """Return a copy of the user's network with this hint's scales and shifts in its weights."""
        self._check_layers()
        model = copied(self)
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
        # A layer may be registered under several names. Replace children before their parents.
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
    method: Method = "cnt",
    targets: Literal["classes", "real"] = "classes",
    **settings: Any,
) -> CntModel:
    """Return a copy of `net` whose norm layers are conditioned on a noisy target.

    Call it as `model(x, target=labels)` in training and `model(x)` in evaluation. The layers named
    in `places` get a scale and shift after them; those in `skip` are left alone; those in
    `sequence_first` take (T, B, C). Names are those of `net.named_modules()`. `settings` are a
    run's `cnt.*` settings, such as `noise`, `width` or `gate`. With `targets="real"` a target is
    any vector, and `sample` can draw from the model.
    """
    if not isinstance(net, nn.Module):
        raise ValueError(f"net must be a torch.nn.Module, not {type(net).__name__}")
    if not 1 <= num_targets <= 1_000_000:
        raise ValueError(f"num_targets must be from 1 to 1,000,000, not {num_targets}")
    if method not in METHODS[1:]:
        raise ValueError(f"method must be one of {METHODS[1:]}, not {method!r}")
    if targets not in ("classes", "real"):
        raise ValueError(f"targets must be 'classes' or 'real', not {targets!r}")
    recipe = Recipe(method, **(CNT_PLUS | settings if method == "cnt-plus" else settings))
    sites = survey(net, places, skip, sequence_first)
    norms = [site for site in sites if site.channel_axis is None]
    chosen = [norms[index] for index in recipe.conditioned(len(norms))] if norms else []
    chosen += sites[len(norms) :]  # the named places
    model = CntModel(copied(net), chosen, num_targets, recipe, real=targets == "real")
    if recipe.init == "xavier":
        xavier_init(model)
    return model


def with_recipe(net: nn.Module, num_targets: int, recipe: Recipe) -> nn.Module:
    """Apply `add_cnt`, unless the method is the baseline or `net` already takes `hint=`."""
    parameters = inspect.signature(getattr(net, "_orig_mod", net).forward).parameters
    if not recipe.conditional or "hint" in parameters:
        return net
    return add_cnt(net, num_targets, **asdict(recipe))


def fold(
    model: nn.Module, hint: GivenHint | None = None, *, generator: torch.Generator | None = None
) -> nn.Module:
    """Return the original network, with one hint (by default, pure noise) folded into its norms."""
    model = getattr(model, "_orig_mod", model)  # undo torch.compile
    if not isinstance(model, CntModel):
        raise ValueError(f"fold takes a model that add_cnt made, not {type(model).__name__}")
    t, y = model.checked(hint or pure_noise((1, model.num_targets), model.noise, generator))
    if t.ndim > 1 or not ((t == t[0]).all() and (y == y[0]).all()):
        raise ValueError(f"fold takes one hint, not {len(t)} different ones")
    return model.folded(Hint(t[:1], y[:1]))
