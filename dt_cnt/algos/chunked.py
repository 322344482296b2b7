"""Action-chunking imitation: predict the next H actions at once, and carry out the first few.

One step's chunk overlaps the next step's, so an earlier step's chunk or hint would give the answer
away. Only the newest step of a window therefore has a target and a hint, and its own action is
zeroed in the input. No model can then see its target except through the hint.

Shapes: B is the batch size, H the chunk's length and A the number of actions.
"""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dt_cnt.algos import leaks, timescales
from dt_cnt.algos.actor import Actor, ActorOptions, State
from dt_cnt.algos.base import Algorithm, Loss, Losses
from dt_cnt.algos.contract import call_model, require_episodes
from dt_cnt.algos.dt import DecisionTransformer
from dt_cnt.cnt.noise import Hint, retargeted
from dt_cnt.data.chunks import ChunkBatch, Chunks
from dt_cnt.data.spaces import MASK, Nest, leaves, mapped
from dt_cnt.data.store import Store
from dt_cnt.engine.trainer import evaluating
from dt_cnt.models.keypoints import take_redrawing_loss
from dt_cnt.models.mlp import LinearPrior, Mlp, fit_to_data
from dt_cnt.models.spec import Spec

Window = tuple[Tensor, Nest, Tensor, Tensor]  # returns-to-go, states, actions and first step
MAX_OPEN_LOOP_STDS = 0.5  # how far the state may move while one chunk is carried out


def chunk_outputs(model: nn.Module, spec: Spec, window: Window, hint: Hint | None) -> Tensor:
    """Return the outputs (B, H, ...) of the newest step, given its hint (B, 1, H * A)."""
    returns, states, actions, first_step = window
    positions = torch.arange(context := returns.shape[1], device=returns.device)
    is_past = (first_step[:, None] + positions >= 0) & (positions < context - 1)
    actions = actions * (is_past.unsqueeze(-1) if spec.continuous else is_past)
    if hint is not None:  # earlier steps get an empty hint
        hint = Hint(F.pad(hint.t, (context - 1, 0), value=1), F.pad(hint.y, (0, 0, context - 1, 0)))
    outputs = call_model(model, spec, returns, states, actions, first_step.clamp(min=0), hint=hint)
    return outputs[:, -1].unflatten(-1, (spec.model.chunk, -1))


def prior_of(model: nn.Module, states: Nest) -> tuple[Tensor | float, Tensor | float]:
    """Return the mean and std of the model's linear prior. A chunk is mean + std * output."""
    prior = getattr(model, "guess", None)
    return (prior(states), prior.spread) if isinstance(prior, LinearPrior) else (0.0, 1.0)


class ChunkedDt(Algorithm):
    """--policy chunked-dt: chunks of actions, conditioned on the return-to-go."""

    takes_hints = takes_models = True

    def __init__(self, spec: Spec, loss: Loss | None = None) -> None:
        super().__init__(spec, loss)
        self._stds: dict[tuple[str, torch.device], Tensor] = {}

    @classmethod
    def infer_from_data(
        cls, settings: Any, store: Store, steps: int | None, chunk: int
    ) -> dict[str, Any]:
        """A chunk runs open-loop, so carry out less of it where the state changes fast."""
        steps_to_move = max(timescales.steps_to_move(store, MAX_OPEN_LOOP_STDS), 1)
        return {"execute": timescales.steps_to_react(store, min(steps_to_move, -(-chunk // 2)))}

    def build(self) -> nn.Module:
        spec = self.spec
        model = Mlp(spec) if spec.model.name == "mlp" else DecisionTransformer(spec)
        if spec.model.guess and spec.continuous:
            model.guess = LinearPrior(spec)
        return model

    def fit(self, model: nn.Module, batches: Iterable[ChunkBatch]) -> None:
        fit_to_data(model, ((batch.states, batch.targets[:, 0]) for batch in batches))

    def batches(self, store: Store, episodes: Sequence[int], **options: Any) -> Chunks:
        require_episodes(store)
        return Chunks(store, self.spec.model.context, episodes, self.spec.model.chunk, **options)

    def losses(self, phase: str, model: nn.Module, batch: Any, hint: Hint | None) -> Losses:
        if self.spec.model.input_noise:
            batch = batch._replace(states=self.jittered(batch.states))
        losses = {"loss": self.predict(model, batch, hint)[1]}
        if self.spec.model.keypoints and (redrawing := take_redrawing_loss(model)) is not None:
            losses["redrawing"] = redrawing[:, None]
        return losses

    def predict(self, model: nn.Module, batch: Any, hint: Hint | None) -> tuple[Tensor, Tensor]:
        """Return the likeliest chunks (B, 1, H, ...) and the losses (B, 1)."""
        spec, chunks = self.spec, batch.targets[:, 0]
        mean, std = prior_of(model, batch.states)
        targets = (chunks - mean) / std if spec.continuous else chunks  # what the prior leaves
        if hint is not None and spec.continuous:
            hint = retargeted(hint, (targets - chunks).flatten(1)[:, None], spec.cnt)
        outputs = chunk_outputs(model, spec, batch[:4], hint)
        if (
            spec.spaces.has_mask
        ):  # only the first action's mask is known; the actor applies the rest
            first = spec.masked(outputs[:, :1], {MASK: batch.states[MASK][:, -1:]})
            outputs = torch.cat([first, outputs[:, 1:]], 1)
        losses = self.loss(outputs.flatten(0, 1), targets.flatten(0, 1)).view(len(targets), -1)
        likeliest = spec.target.choose(outputs)
        likeliest = mean + std * likeliest if spec.continuous else likeliest
        return likeliest[:, None], losses.mean(1, keepdim=True)

    def held_out(self, model: nn.Module, batch: Any, hint: Hint | None) -> tuple[Tensor, Tensor]:
        return self.predict(model, batch, hint)

    def jittered(self, states: Nest) -> Nest:
        """Add noise to the states, so that the policy learns to recover when it leaves the data.

        Each window draws its own noise scale. Some stay almost exact, which keeps actions precise.
        """
        first = next(leaves(states))[1]
        scales = 2 * self.spec.model.input_noise * torch.rand(len(first), device=first.device)
        return self.displaced(states, scales)

    def displaced(self, states: Nest, scales: Tensor) -> Nest:
        """Move each window's vectors by Gaussian noise of `scales` (B,) standard deviations."""

        def moved(path: str, steps: Tensor) -> Tensor:
            if path not in self.spec.moments or path == f"/{MASK}":
                return steps
            noise = self._std(path, steps.device) * torch.randn_like(steps[:, :1])
            return steps + scales.view(-1, *[1] * (steps.ndim - 1)) * noise

        return mapped(moved, self.spec.spaces.observation.paths(), states)

    def _std(self, path: str, device: torch.device) -> Tensor:
        """Copy a std to the device only once, since a CUDA graph cannot copy from the host."""
        if (path, device) not in self._stds:
            self._stds[path, device] = self.spec.moments[path][1].nan_to_num(posinf=0).to(device)
        return self._stds[path, device]

    def check(self, model: nn.Module, batch: Any) -> None:
        leaks.check_signature(model, self.spec.cnt)
        t = batch.mask.float()
        hint = Hint(t, t.new_zeros(*t.shape, self.spec.hint_size))
        with evaluating(model, batch.mask.device):
            self.predict(model, batch, hint if self.spec.cnt.conditional else None)

    def actor(self, model: nn.Module, options: ActorOptions) -> Actor:
        return ChunkActor(model, self.spec, options)


class ChunkedBc(ChunkedDt):
    """--policy chunked-bc: the same without the return-to-go, for demonstrations."""

    needs_rewards = False


class ChunkActor(Actor):
    """Predicts a chunk every `execute` steps, and carries out its actions in between."""

    def plan(self, window: Window, noise: Tensor) -> Tensor:
        """Return the next chunk (N, H, A): logits, or continuous actions in the model's units."""
        predict = partial(chunk_outputs, self.model, self.spec, window)
        return self.draw(predict, noise, *prior_of(self.model, window[1]))

    def outputs(self, state: State, observation: Nest, target: Tensor, noise: Tensor) -> Tensor:
        window = (
            self.remember(state, "returns", target),
            self.remember(state, "states", observation),
            self.remember(state, "actions", self.placeholder_action(target)),
            state["steps"] - self.spec.model.context,
        )
        position = (state["steps"][:1] - 1) % self.options.execute  # episodes start together
        if torch.compiler.is_exporting():
            new, old = lambda: self.plan(window, noise).clone(), state["plan"].clone
            state["plan"] = torch.cond(position[0] == 0, new, lambda: old(), ())
        elif position == 0:
            state["plan"] = self.plan(window, noise)
        return state["plan"].index_select(1, position)[:, 0]
