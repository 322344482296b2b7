"""One step of play as an ONNX graph, which needs no torch to run."""

import json
import logging
import warnings
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from dt_cnt.agent import Agent
from dt_cnt.algos.actor import Actor, State
from dt_cnt.algos.dt import DecisionTransformer
from dt_cnt.cnt.norms import fold_norms
from dt_cnt.cnt.recipe import Recipe
from dt_cnt.data.spaces import Nest, Space, leaves, mapped
from dt_cnt.data.units import in_model_form
from dt_cnt.errors import UserError
from dt_cnt.evaluation.eval_config import EvalConfig
from dt_cnt.files import atomic

ONNX_VERSION = 1  # of the metadata and the inputs' names
TYPES = {"vector": torch.float32, "image": torch.uint8, "discrete": torch.int64}


class Step(nn.Module):
    """The actor for one game, with flat inputs. Its state starts as zeros."""

    def __init__(self, actor: Actor) -> None:
        super().__init__()
        self.actor, spec = actor, actor.spec
        self.observation, action = spec.spaces.observation, spec.spaces.action
        parts = leaves(self.observation.nest, "observation")
        self.example = {name: _zeros(space) for name, space in parts}
        self.example |= {"reward": torch.zeros(()), "target": torch.zeros(())}
        self.example["last_action"] = _zeros(action)
        if spec.model.gaussian or actor.options.sample_steps > 1:
            self.example["noise"] = torch.zeros(spec.hint_size)
        start = {"remaining": torch.zeros(1, dtype=torch.float64), "steps": torch.zeros(1).long()}
        with torch.no_grad():
            _, state = self._step(self.example, start)
        self.paths = mapped(lambda _: "", state)
        self.example |= {name: torch.zeros_like(past) for name, past in leaves(state, "past")}

    def _step(self, given: dict[str, Tensor], state: State) -> tuple[Tensor, State]:
        spec, action = self.actor.spec, self.actor.spec.spaces.action

        def counted_from_zero(name: str, space: Space) -> Tensor:
            x = given[name] - space.start if space.start else given[name]
            return in_model_form(space, x.unsqueeze(0))

        names = self.observation.paths("observation")
        seen = mapped(counted_from_zero, names, self.observation.nest)
        last = counted_from_zero("last_action", action)
        last = last.reshape(1, -1) if spec.continuous else last.clamp(0, action.n - 1)
        remaining = torch.where(state["steps"] == 0, given["target"].double(), state["remaining"])
        noise = given.get("noise", torch.zeros(spec.hint_size)).expand(1, 2, -1)
        reward = given["reward"].double()[None]
        return self.actor(state | {"remaining": remaining}, seen, reward, last, noise)

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        given = dict(zip(self.example, inputs, strict=True))
        found, state = self._step(given, _filled(self.paths, given, "past"))
        action = self.actor.spec.spaces.action
        first = found[0] if action.n else found.reshape(action.shape)
        first = first.double() + _origin(action) if action.origin else first
        return first, *(past for _, past in leaves(state))


def _zeros(space: Space) -> Tensor:
    kind = torch.float64 if space.origin else TYPES[space.kind]
    return torch.full(space.shape, space.start, dtype=kind)


def _origin(space: Space) -> Tensor:
    return torch.tensor(space.origin, dtype=torch.float64).reshape(space.shape)


def _filled(nest: Nest, given: dict[str, Tensor], path: str) -> Nest:
    if isinstance(nest, dict):
        return {key: _filled(inner, given, f"{path}/{key}") for key, inner in nest.items()}
    return given[path]


def _folded(agent: Agent, rules: EvalConfig) -> Actor:
    """Fix the hint at zero. The stock model's norms take it in; elsewhere it is a constant."""
    card, model, algorithm = agent.card, agent.model, agent.algorithm
    stock = agent.stock and isinstance(model, DecisionTransformer)
    if stock and card.cnt.conditional and rules.options.sample_steps == 1:
        assert isinstance(model, DecisionTransformer) and model.hint_embedding  # noqa: PT018
        fold_norms(model, model.hint_embedding(torch.ones(()), torch.zeros(model.hint_size)))
        model.hint_embedding = None
        algorithm = card.model_copy(update={"cnt": Recipe()}).make_algorithm()
    return algorithm.actor(model, replace(rules.options, folded=True))


def check_path(out: Path) -> None:
    if out.suffix.lower() != ".onnx" or out.is_dir():
        raise UserError(f"--out takes a file that ends in .onnx, not {out}.")
    if not (find_spec("onnx") and find_spec("onnxscript")):
        raise UserError("Exporting needs more packages: pip install onnx onnxscript onnxruntime.")


def export_policy(agent: Agent, rules: EvalConfig, out: Path) -> None:
    """This changes the agent's model."""
    step = Step(_folded(agent, rules)).eval()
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
    about: dict[str, Any] = {"format_version": ONNX_VERSION, "default_target": rules.default_target}
    about |= {"game": "", "env": None, "update": agent.card.update}
    about |= rules.environment.model_dump(mode="json", include={"game", "env"})
    about |= {"protocol": rules.asked.protocol, "first_action": agent.card.spaces.action.start}
    spaces = agent.card.spaces
    named = [*leaves(spaces.observation.nest, "observation"), ("action", spaces.action)]
    about["factors"] = spaces.action.factors
    listed = {name: space.names or space.values or space.combinations for name, space in named}
    about["categories"] = {name: choices for name, choices in listed.items() if choices}
    about["may_be_missing"] = [name for name, space in named if space.gaps]
    about["columns"] = (
        {f"observation{k}": x for k, x in agent.card.columns.parts.items()}
        if agent.card.columns
        else {}
    )
    program.model.metadata_props["dt_cnt"] = json.dumps(about)
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    with atomic(out) as temporary:
        temporary.write_bytes(program.model_proto.SerializeToString())
