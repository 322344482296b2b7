"""Exporting one step of a policy as an ONNX graph, which runs without torch."""

import json
import logging
import warnings
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from dt_cnt.agent import Agent, Card
from dt_cnt.algos.actor import Actor, State
from dt_cnt.algos.dt import DecisionTransformer
from dt_cnt.cnt.norms import fold_norms
from dt_cnt.cnt.recipe import Recipe
from dt_cnt.data.spaces import Nest, Space, leaves, mapped
from dt_cnt.data.units import in_model_form
from dt_cnt.errors import UserError
from dt_cnt.evaluation.eval_config import EvalConfig
from dt_cnt.files import atomic

ONNX_VERSION = 1  # the version of our metadata and input names
TYPES = {"vector": torch.float32, "image": torch.uint8, "discrete": torch.int64}


class Step(nn.Module):
    """The actor for one episode, with flat named tensors as inputs. Its state starts as zeros."""

    def __init__(self, actor: Actor) -> None:
        super().__init__()
        self.actor, spec = actor, actor.spec
        self.observation, action = spec.spaces.observation, spec.spaces.action
        observed = leaves(self.observation.nest, "observation")
        self.example = {name: _zeros(space) for name, space in observed}  # the graph's inputs
        self.example |= {"reward": torch.zeros(()), "target": torch.zeros(())}
        self.example["last_action"] = _zeros(action)
        if spec.model.gaussian or actor.options.sample_steps > 1:
            self.example["noise"] = torch.zeros(spec.hint_size)
        start = {"remaining": torch.zeros(1, dtype=torch.float64), "steps": torch.zeros(1).long()}
        with torch.no_grad():
            _, state = self._step(self.example, start)  # to learn the state's names and shapes
        self.state_layout = mapped(lambda _: "", state)
        self.example |= {name: torch.zeros_like(past) for name, past in leaves(state, "past")}

    def _step(self, named: dict[str, Tensor], state: State) -> tuple[Tensor, State]:
        spec, action = self.actor.spec, self.actor.spec.spaces.action

        def counted_from_zero(name: str, space: Space) -> Tensor:
            x = named[name] - space.start if space.start else named[name]
            return in_model_form(space, space.shrunk(x.unsqueeze(0), torch))

        names = self.observation.paths("observation")
        observation = mapped(counted_from_zero, names, self.observation.nest)
        last = counted_from_zero("last_action", action)
        last = last.reshape(1, -1) if spec.continuous else last.clamp(0, action.n - 1)
        remaining = torch.where(state["steps"] == 0, named["target"].double(), state["remaining"])
        noise = named.get("noise", torch.zeros(spec.hint_size)).expand(1, 2, -1)
        reward = named["reward"].double()[None]
        return self.actor(state | {"remaining": remaining}, observation, reward, last, noise)

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        named = dict(zip(self.example, inputs, strict=True))
        outputs, state = self._step(named, _unflatten(self.state_layout, named, "past"))
        action = self.actor.spec.spaces.action
        result = outputs[0] if action.n else outputs.reshape(action.shape)
        if action.origin:  # an offset that float32 would round
            origin = torch.tensor(action.origin, dtype=torch.float64).reshape(action.shape)
            result = result.double() + origin
        return result, *(past for _, past in leaves(state))


def _zeros(space: Space) -> Tensor:
    dtype = torch.float64 if space.origin else TYPES[space.kind]
    return torch.full(space.given_shape, space.start, dtype=dtype)


def _unflatten(nest: Nest, named: dict[str, Tensor], path: str) -> Nest:
    if isinstance(nest, dict):
        return {key: _unflatten(inner, named, f"{path}/{key}") for key, inner in nest.items()}
    return named[path]


def _folded(agent: Agent, config: EvalConfig) -> Actor:
    """Return an actor whose hint is fixed at y = 0. The built-in GPT folds it into its norms."""
    card, model, algorithm = agent.card, agent.model, agent.algorithm
    foldable = agent.built_in and card.cnt.conditional and config.options.sample_steps == 1
    if foldable and isinstance(model, DecisionTransformer) and model.hint_embedding:
        fold_norms(model, model.hint_embedding(torch.ones(()), torch.zeros(model.hint_size)))
        model.hint_embedding = None
        algorithm = card.model_copy(update={"cnt": Recipe()}).make_algorithm()
    return algorithm.actor(model, replace(config.options, folded=True))


def check_path(out: Path) -> None:
    if out.suffix.lower() != ".onnx" or out.is_dir():
        raise UserError(f"--out takes a file that ends in .onnx, not {out}.")
    if not (find_spec("onnx") and find_spec("onnxscript")):
        raise UserError("Exporting needs more packages: pip install onnx onnxscript onnxruntime.")


def _metadata(card: Card, config: EvalConfig) -> dict[str, Any]:
    """Return what a program needs to know to run the graph. docs/export.md lists the keys."""
    action = card.spaces.action
    spaces = [*leaves(card.spaces.observation.nest, "observation"), ("action", action)]
    categories = {name: space.names or space.values or space.combinations for name, space in spaces}
    columns = card.columns.parts if card.columns else {}
    return {
        "format_version": ONNX_VERSION,
        "default_target": config.default_target,
        **{"game": "", "env": None, "update": card.update},
        **config.environment.model_dump(mode="json", include={"game", "env"}),
        "protocol": config.overrides.protocol,
        "first_action": action.start,
        "factors": action.factors,
        "categories": {name: choices for name, choices in categories.items() if choices},
        "may_be_missing": [name for name, space in spaces if space.gaps],
        "columns": {f"observation{path}": names for path, names in columns.items()},
    }


def export_policy(agent: Agent, config: EvalConfig, out: Path) -> None:
    """Write the ONNX file. The agent's model is folded in place, so do not use it afterwards."""
    step = Step(_folded(agent, config)).eval()
    pasts = [name for name in step.example if name.startswith("past/")]
    first = "action" if step.actor.spec.continuous else "probabilities"
    names: dict[str, Any] = {"input_names": list(step.example)}
    names["output_names"] = [first, *(name.replace("past", "next", 1) for name in pasts)]
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            inputs = tuple(step.example.values())
            program = torch.onnx.export(step, inputs, dynamo=True, verbose=False, **names)
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().splitlines()[0]
        raise UserError(f"torch cannot export this model to ONNX: {cause}") from error
    assert program is not None
    program.model.metadata_props["dt_cnt"] = json.dumps(_metadata(agent.card, config))
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # they hold stack traces, with this machine's paths
    with atomic(out) as temporary:
        temporary.write_bytes(program.model_proto.SerializeToString())
