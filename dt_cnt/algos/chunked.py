"""Imitation in chunks: the next H actions at once, of which play carries out the first few.

A chunk overlaps the next step's, so an earlier step's chunk or hint would give the answer away.
Here a window's newest step alone has either, and its own action is blank. So no model can leak.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dt_cnt.algos import leaks, timescales
from dt_cnt.algos.actor import Actor, Filled, PlayOptions, State
from dt_cnt.algos.base import Loss, Losses
from dt_cnt.algos.dt import Dt
from dt_cnt.algos.window_actor import called
from dt_cnt.cnt.noise import Hint, retargeted
from dt_cnt.cnt.sampling import denoise
from dt_cnt.cnt.targets import Real
from dt_cnt.data.chunks import ChunkBatch, Chunks
from dt_cnt.data.spaces import MASK, Nest, leaves, mapped
from dt_cnt.data.store import Store
from dt_cnt.engine.loop import evaluating
from dt_cnt.models.mlp import LinearPrior, Mlp, fit_to_data
from dt_cnt.models.spec import Spec

Window = tuple[Tensor, Nest, Tensor, Tensor]  # a `ChunkBatch`'s first four fields
BLIND_SPREADS = 0.5  # how far the state may move while one plan is carried out


def planned(model: nn.Module, spec: Spec, window: Window, hint: Hint | None) -> Tensor:
    """Return outputs (B, H, ...) for the newest step, given its hint (B, 1, H * A)."""
    returns, states, actions, first_step = window
    places = torch.arange(context := returns.shape[1], device=returns.device)
    past = (first_step[:, None] + places >= 0) & (places < context - 1)
    actions = actions * (past.unsqueeze(-1) if spec.continuous else past)
    if hint is not None:
        hint = Hint(F.pad(hint.t, (context - 1, 0), value=1), F.pad(hint.y, (0, 0, context - 1, 0)))
    outputs = called(model, spec, returns, states, actions, first_step.clamp(min=0), hint=hint)
    return outputs[:, -1].unflatten(-1, (spec.model.chunk, -1))


def guessed(model: nn.Module, states: Nest) -> tuple[Tensor | float, Tensor | float]:
    """Return the origin and the unit of a model's chunk, among actions from -1 to 1."""
    guess = getattr(model, "guess", None)
    return (guess(states), guess.spread) if isinstance(guess, LinearPrior) else (0.0, 1.0)


class ChunkedBc(Dt):
    usual = Dt.presets
    # A window has one target, so with long ones a run of minutes sees too few to read a screen.
    presets = {
        "atari quick": {"model.context": 2, "train.batch_size": 48},
        "atari quick mlp": {
            "model.context": 1,  # it reads no past action
            "train.batch_size": 96,
            "optim.warmup_targets": 150_000,  # or most of its features die at the start
        },
    }

    @classmethod
    def infer_from_data(
        cls, settings: Any, store: Store, steps: int | None, chunk: int
    ) -> dict[str, Any]:
        """Play carries a plan out blind, so a task that moves fast needs a new one sooner."""
        blind = min(max(timescales.steps_to_move(store, BLIND_SPREADS), 1), -(-chunk // 2))
        return {"execute": timescales.steps_to_react(store, blind)}

    def __init__(self, spec: Spec, loss: Loss | None = None) -> None:
        super().__init__(spec, loss)
        self._stds: dict[tuple[str, torch.device], Tensor] = {}

    def _std(self, path: str, device: torch.device) -> Tensor:
        """Copy it to the device once, since a CUDA graph cannot copy from the host."""
        if (path, device) not in self._stds:
            self._stds[path, device] = self.spec.moments[path][1].nan_to_num(posinf=0).to(device)
        return self._stds[path, device]

    def build(self) -> nn.Module:
        model = Mlp(self.spec) if self.spec.model.name == "mlp" else super().build()
        if self.spec.model.guess and self.spec.continuous:
            model.guess = LinearPrior(self.spec)
        return model

    def fit(self, model: nn.Module, batches: Iterable[ChunkBatch]) -> None:
        fit_to_data(model, ((batch.states, batch.targets[:, 0]) for batch in batches))

    def batches(self, store: Store, episodes: Sequence[int], **options: Any) -> Chunks:
        self.require_episodes(store)
        return Chunks(store, self.spec.model.context, episodes, self.spec.model.chunk, **options)

    def jittered(self, states: Nest) -> Nest:
        """Move each window's vectors by noise of a random size, so that a policy which has strayed
        learns the way back. Some windows stay all but exact, which keeps it precise."""
        first = next(leaves(states))[1]
        sizes = 2 * self.spec.model.input_noise * torch.rand(len(first), device=first.device)
        return self.displaced(states, sizes)

    def displaced(self, states: Nest, size: Tensor) -> Nest:
        """Move each window's vectors by normal noise of `size` (B,) times their spreads."""
        spec = self.spec

        def moved(path: str, steps: Tensor) -> Tensor:
            if path not in spec.moments or path == f"/{MASK}":
                return steps
            noise = self._std(path, steps.device) * torch.randn_like(steps[:, :1])
            return steps + size.view(-1, *[1] * (steps.ndim - 1)) * noise

        return mapped(moved, spec.spaces.observation.paths(), states)

    def losses(self, phase: str, model: nn.Module, batch: Any, hint: Hint | None) -> Losses:
        if self.spec.model.input_noise:
            batch = batch._replace(states=self.jittered(batch.states))
        return super().losses(phase, model, batch, hint)

    def predict(self, model: nn.Module, batch: Any, hint: Hint | None) -> tuple[Tensor, Tensor]:
        """Return the likeliest chunks (B, 1, H, ...), and the losses (B, 1)."""
        spec, chunks = self.spec, batch.targets[:, 0]
        origin, unit = guessed(model, batch.states)
        left = (chunks - origin) / unit if spec.continuous else chunks
        if hint is not None and spec.continuous:
            hint = retargeted(hint, (left - chunks).flatten(1)[:, None], spec.cnt)
        outputs = planned(model, spec, batch[:4], hint)
        if spec.spaces.has_mask:  # a later step's is not known yet; play applies it when it comes
            first = spec.masked(outputs[:, :1], {MASK: batch.states[MASK][:, -1:]})
            outputs = torch.cat([first, outputs[:, 1:]], 1)
        losses = self.loss(outputs.flatten(0, 1), left.flatten(0, 1)).view(len(left), -1)
        chosen = spec.target.choose(outputs)
        chosen = origin + unit * chosen if spec.continuous else chosen
        return chosen[:, None], losses.mean(1, keepdim=True)

    def check(self, model: nn.Module, batch: Any) -> None:
        leaks.check_signature(model, self.spec.cnt)
        t = batch.mask.float()
        hint = Hint(t, t.new_zeros(*t.shape, self.spec.hint_size))
        with evaluating(model, batch.mask.device):
            self.predict(model, batch, hint if self.spec.cnt.conditional else None)

    def actor(self, model: nn.Module, options: PlayOptions) -> Actor:
        return ChunkActor(model, self.spec, options)


class ChunkActor(Actor):
    def __init__(self, model: nn.Module, spec: Spec, options: PlayOptions) -> None:
        super().__init__(model, spec, options)
        self.history = Filled(spec.model.context)

    def plan(self, window: Window, noise: Tensor) -> Tensor:
        """Return logits (games, H, n), or actions (games, H, A) in the model's units."""
        spec, options, kind = self.spec, self.options, self.spec.target
        origin, unit = guessed(self.model, window[1])

        def outputs(hint: Hint) -> Tensor:
            return planned(self.model, spec, window, hint if spec.cnt.conditional else None)

        if not isinstance(kind, Real) or options.sample_steps == 1:
            y = noise[:, :1] * (0 if options.folded else 1)
            found = outputs(Hint(torch.ones_like(y[..., 0]), y))
            if not isinstance(kind, Real):
                return found
            z = options.temperature * noise[:, 1].unflatten(-1, (spec.model.chunk, -1))
            return origin + unit * kind.draw(found, z)

        def clean(hint: Hint) -> Tensor:
            chunk = self.coder.decode(origin + unit * kind.choose(outputs(hint)))  # within bounds
            return ((self.coder.encode(chunk) - origin) / unit).flatten(1)[:, None]

        drawn = denoise(clean, noise[:, :1], options.sample_steps, spec.cnt)
        return origin + unit * drawn[:, 0].unflatten(-1, (spec.model.chunk, -1))

    def outputs(self, state: State, seen: Nest, target: Tensor, noise: Tensor) -> Tensor:
        spec, push = self.spec, self.history.push
        blank = target.new_zeros(len(target), spec.num_actions)
        window = (
            push(state, "returns", target),
            push(state, "states", seen),
            push(state, "actions", blank if spec.continuous else blank[:, 0].long()),
            state["steps"] - spec.model.context,
        )
        place = (state["steps"][:1] - 1) % self.options.execute  # games start together
        if torch.compiler.is_exporting():
            anew, kept = lambda: self.plan(window, noise).clone(), state["plan"].clone
            state["plan"] = torch.cond(place[0] == 0, anew, lambda: kept(), ())
        elif place == 0:
            state["plan"] = self.plan(window, noise)
        return state["plan"].index_select(1, place)[:, 0]
