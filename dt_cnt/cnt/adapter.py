"""CNT for any network, and the way back to the plain one."""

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
from dt_cnt.cnt.sites import Call, FixedAffine, Site, copied
from dt_cnt.cnt.survey import Places, Target, survey
from dt_cnt.cnt.targets import Real

GivenHint = tuple[Tensor | float, Tensor]
ROUNDING = 1e-3  # by which a mixed or smoothed label may pass its range
IGNORE_INDEX = -100  # torch's own
TOKENS = "Classes for exactly num_targets tokens would look multi-hot, so pass those one-hot."
IGNORED = (
    "An ignore index such as -100 makes no hint: leave those examples out, or pass soft labels "
    "with 1 / num_targets all along their rows. The loss can still ignore them."
)


def _slow_path(module: nn.Module, arguments: Any) -> None:
    """A hook's presence keeps nn.TransformerEncoderLayer from bypassing its norm layers."""


def _require(holds: Tensor, message: str) -> None:
    if torch.compiler.is_compiling():
        torch._assert_async(holds.all(), message)  # a branch on a value would break the graph
    elif not holds.all():
        raise ValueError(message)


def _safely_hinted(classes: Tensor, known: Tensor, inputs: list[Any]) -> Tensor:
    """Mark the tokens (B, T) that get a hint. Tokens read each other's, and would lean on them.

    In a language model a token's class is the next input, which later tokens have anyway, so all
    get one. Anywhere else one token of each example does, which shows as much as a single label.
    """
    places = torch.arange(known.shape[1], device=known.device)
    hinted = places == (torch.rand_like(known, dtype=torch.float32) * known).argmax(1, True)
    for x in inputs:
        if isinstance(x, Tensor) and x.shape == classes.shape and x.dtype == torch.int64:
            hinted = hinted | ((x[:, 1:] == classes[:, :-1]) | ~known[:, :-1]).all()
    return hinted & known


class Moments(nn.Module):
    """The mean and spread of all real targets that training has shown so far."""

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
        share = len(rows) / self.count.add_(len(rows))
        self.variance.lerp_(variance + (1 - share) * (mean - self.mean).square(), share)
        self.mean.lerp_(mean, share)

    def forward(self) -> tuple[Tensor, Tensor]:
        return self.mean, self.variance.sqrt().where(self.variance > 0, 1)


class CntModel(nn.Module):
    """A network whose layers are scaled and shifted by a hint. `add_cnt` makes one."""

    def __init__(
        self, net: nn.Module, targets: list[Target], num_targets: int, recipe: Recipe, real: bool
    ) -> None:
        super().__init__()
        self.net, self.num_targets, self.recipe = net, num_targets, recipe
        self.method, self.noise = recipe.method, recipe.noise
        # A tensor, since torch.compile would compile again for each value of a float.
        self._progress, self._progress_set = torch.zeros((), device="cpu"), False
        self.training = net.training
        like = next((p for p in net.parameters() if p.is_floating_point()), torch.zeros(()))
        self.embedding = embedding_for(recipe, num_targets).to(like)
        self.moments = Moments(num_targets).to(like.device) if real else None
        self._call = Call()
        self._sites = [Site(*target, self.embedding.size, self._call) for target in targets]
        self.sites = nn.ModuleList(self._sites).to(like)
        for site in self._sites:
            site.attach(net.get_submodule(site.name))
        self._hooks, self._nested = [], []
        for name, module in net.named_modules():
            if isinstance(module, nn.TransformerEncoderLayer):
                self._hooks.append(module.register_forward_pre_hook(_slow_path))
            if isinstance(module, nn.TransformerEncoder) and module.use_nested_tensor:
                module.use_nested_tensor = False
                self._nested.append(name)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Give a model that an earlier release pickled what it lacks."""
        super().__setstate__(state)
        if "moments" not in state and "moments" not in self._modules:
            self.moments = None
        if "recipe" not in state:
            self.recipe = Recipe(self.method, self.noise, width=self.embedding.size // 2)
            self._progress, self._progress_set = torch.zeros(()), False

    def add_module(self, name: str, module: nn.Module | None) -> None:
        """convert_sync_batchnorm calls this once it has replaced the layers. Condition the new."""
        super().add_module(name, module)
        for site in self._sites:
            if type(layer := self.net.get_submodule(site.name)) is nn.SyncBatchNorm:
                site.attach(layer)

    def _check_layers(self) -> None:
        if getattr(self, "_is_replica", False):  # its layers would run the original's weights
            raise RuntimeError(
                "nn.DataParallel cannot copy a CNT model. Use DistributedDataParallel."
            )
        for site in self._sites:
            site.check(self.net.get_submodule(site.name))

    def set_progress(self, fraction: float) -> None:
        """Say what share of training is done, from 0 to 1. A recipe that anneals needs it."""
        if not 0 <= fraction <= 1:
            raise ValueError(f"set_progress takes a fraction from 0 to 1, not {fraction}")
        self._progress.fill_(fraction)
        self._progress_set = True

    def _soft(self, target: Tensor) -> Tensor:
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
        # An example's tokens share their level, as they do when they are sampled.
        return training_hint((y - mean).float() / std, recipe, self._progress, one_level=True)

    def _class_hint(self, target: Tensor, inputs: list[Any]) -> Hint | None:
        if target.ndim != 2 or target.is_floating_point() or target.shape[1] == self.num_targets:
            soft = self._soft(target)
            known = torch.ones_like(soft[..., 0], dtype=torch.bool)
        else:  # a class for each token
            known = target != IGNORE_INDEX
            soft = self._soft(target.where(known, 0).flatten()).unflatten(0, target.shape)
        hint = training_hint(soft, self.recipe, self._progress)
        if hint is None or soft.ndim == 2:
            return hint
        hinted = _safely_hinted(soft.argmax(-1), known, inputs)
        blank = pure_noise(soft.shape, self.noise, device=soft.device)
        return Hint(hint.t.where(hinted, 1), hint.y.where(hinted.unsqueeze(-1), blank.y))

    def _require_multi_hot(self, target: Tensor, outputs: Any) -> None:
        """Whole numbers (B, num_targets) are multi-hot only if the network predicts that shape."""
        whole = not (target.is_floating_point() or target.dtype == torch.bool or self.moments)
        if whole and target.shape[1:] == (self.num_targets,) != (1,):
            shapes = [x.shape for x in tree_leaves(outputs) if isinstance(x, Tensor)]
            if target.shape not in shapes:
                raise ValueError(
                    f"The target is ambiguous. {TOKENS} Pass multi-hot ones as floats."
                )

    def checked(self, hint: GivenHint) -> Hint:
        """Return a hint as t (B,) and y (B, D), or (B, T) and (B, T, D). One may serve all."""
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
        """Call the network. In evaluation mode `target` is never read."""
        shown = None if hint is None else self.checked(hint)
        learning = self.recipe.hinted and torch.is_grad_enabled() and shown is None
        if self.training and shown is None and target is not None:
            if self.recipe.anneal and self.recipe.hinted and not self._progress_set:
                raise RuntimeError(
                    "This recipe anneals its hints. Call model.set_progress(step / steps) before "
                    "each update, or pass anneal=0 to add_cnt."
                )
            real, inputs = self.moments is not None, [*args, *kwargs.values()]
            shown = self._real_hint(target) if real else self._class_hint(target, inputs)
        elif learning and self.training:
            warnings.warn("Training without target= shows pure noise, not CNT.", stacklevel=2)
        elif learning and target is not None and not torch.compiler.is_compiling():
            warnings.warn("In evaluation mode target= is not read, so CNT is off.", stacklevel=2)
        self._check_layers()
        self._call.embed = partial(self._embed, shown)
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
    found = survey(net, places, skip, sequence_first)
    norms = [target for target in found if target.channel_axis is None]
    chosen = [norms[place] for place in recipe.conditioned(len(norms))] if norms else []
    model = CntModel(
        copied(net), chosen + found[len(norms) :], num_targets, recipe, targets == "real"
    )
    if recipe.init == "xavier":
        xavier_init(model)
    return model


def with_recipe(net: nn.Module, num_targets: int, recipe: Recipe) -> nn.Module:
    """Return a module that takes `hint=`, if the recipe gives one: `net` itself if it does."""
    parameters = inspect.signature(getattr(net, "_orig_mod", net).forward).parameters
    if not recipe.conditional or "hint" in parameters:
        return net
    return add_cnt(net, num_targets, **asdict(recipe))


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
    if shown.t.ndim > 1 or not ((shown.t == shown.t[0]).all() and (shown.y == shown.y[0]).all()):
        raise ValueError(f"fold takes one hint, not {len(shown.t)} different ones")
    return model.folded(Hint(shown.t[:1], shown.y[:1]))
