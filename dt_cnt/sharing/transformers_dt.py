"""Reading a `DecisionTransformerModel` of `transformers` as the weights of ours (algos/dt.py).

The two networks compute the same functions, but keep some constants in different places. Each of
those is folded into a neighbouring weight here, so our model needs no code for them.
"""

import math
import re
from pathlib import Path
from typing import Literal

import safetensors.torch
import torch
from pydantic import BaseModel, Field, ValidationError
from torch import Tensor

from dt_cnt.algos.dt import RETURN_SCALE
from dt_cnt.config import Overlay
from dt_cnt.data.episode import MAX_EPISODE_STEPS
from dt_cnt.errors import UserError
from dt_cnt.files import read_json

CONFIG_FILE, WEIGHT_FILES = "config.json", ("model.safetensors", "pytorch_model.bin")
# These have no effect on an action: two other heads, word embeddings, and stored causal masks.
UNUSED = re.compile(r"predict_(state|return)\..*|encoder\.wte\..*|.*\.attn\.(masked_)?bias")
Weights = dict[str, Tensor]


class Config(BaseModel):
    """The keys of config.json that affect an action, with the defaults of `transformers`.

    A `Literal` lists the values that our transformer can reproduce.
    """

    state_dim: int = 17
    act_dim: int = 4
    hidden_size: int = Field(default=128, ge=1)
    n_layer: int = 3
    n_head: int = 1
    n_inner: int | None = None
    max_ep_len: int = Field(default=4096, ge=1, le=MAX_EPISODE_STEPS)
    max_length: int | None = None  # the context length, in the published evaluation loop
    action_tanh: bool = True
    activation_function: Literal["relu", "gelu", "mish"] = "relu"
    resid_pdrop: float = 0.1
    layer_norm_epsilon: float = 1e-5
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False
    add_cross_attention: Literal[False] = False

    def settings(self) -> Overlay:
        """Return our settings for the same network."""
        return {
            "model.policy": "dt",
            "model.width": self.hidden_size,
            "model.layers": self.n_layer,
            "model.heads": self.n_head,
            "model.activation": self.activation_function,
            "model.dropout": self.resid_pdrop,
            "model.squash": self.action_tanh,
            "model.tokens": "mujoco",
            "model.clock": "table",
            "model.returns": "thousands",
        }


def read_config(path: Path, source: object) -> Config:
    content = read_json(path)
    if content.get("model_type") != "decision_transformer":
        raise UserError(
            f"{source} is no DecisionTransformerModel of transformers: the model_type in its "
            f"{CONFIG_FILE} is {content.get('model_type')!r}."
        )

    def refusal(key: object, reason: str) -> UserError:
        return UserError(
            f"Cannot reproduce {source}: its {key} is {content[str(key)]!r}, {reason}."
        )

    if content.get("auto_map"):
        raise refusal("auto_map", "so it has code of its own, which is never run")
    try:
        config = Config.model_validate(content)
    except ValidationError as error:
        first = error.errors()[0]
        raise refusal(first["loc"][0], first["msg"].replace("Input", "and it", 1)) from None
    if config.n_inner not in (None, 4 * config.hidden_size):
        raise refusal("n_inner", "and it should be 4 times hidden_size")
    if config.layer_norm_epsilon != 1e-5:
        raise refusal("layer_norm_epsilon", "and it should be 1e-05")
    return config


def read_weights(path: Path) -> Weights:
    """Read tensors only. torch refuses a pickle that refers to any function or class but theirs."""
    try:
        if path.suffix == ".safetensors":
            found = safetensors.torch.load_file(path)
        else:
            found = torch.load(path, map_location="cpu", weights_only=True)
        weights = {name: x.float() for name, x in found.items() if not UNUSED.fullmatch(name)}
    except Exception:  # a damaged pickle raises errors of any type
        raise UserError(
            f"{path} is damaged, or holds more than tensors. If it is a small text file from a "
            "clone, run `git lfs pull`."
        ) from None
    if not all(x.isfinite().all() for x in weights.values()):
        raise UserError(f"{path} has NaN or infinite weights.")
    return weights


def _block(theirs: Weights, config: Config, layer: int) -> Weights:
    def take(name: str) -> Tensor:
        return theirs.pop(f"encoder.h.{layer}.{name}").t()  # GPT-2 stores (inputs, outputs)

    # We always divide attention's logits by the root of a head's size, and by nothing else.
    query_scale = 1 if config.scale_attn_weights else math.sqrt(config.hidden_size / config.n_head)
    query_scale /= layer + 1 if config.scale_attn_by_inverse_layer_idx else 1
    ours: Weights = {}
    for kind in ("weight", "bias"):
        query, key, value = take(f"attn.c_attn.{kind}").chunk(3)
        ours |= {
            f"attention_norm.{kind}": take(f"ln_1.{kind}"),
            f"query.{kind}": query * query_scale,
            f"key_value.{kind}": torch.cat([key, value]),
            f"attention_out.{kind}": take(f"attn.c_proj.{kind}"),
            f"mlp_norm.{kind}": take(f"ln_2.{kind}"),
            f"mlp_in.{kind}": take(f"mlp.c_fc.{kind}"),
            f"mlp_out.{kind}": take(f"mlp.c_proj.{kind}"),
        }
    return {f"transformer.blocks.{layer}.{name}": x for name, x in ours.items()}


def _convert(theirs: Weights, config: Config, return_scale: float) -> Weights:
    """Take the weights out of `theirs`, and return them under our names."""
    # Our action token has no bias. Theirs moves into the time embedding, which is added to all
    # three tokens of a step, so it is subtracted from the biases of the other two.
    take, action_bias = theirs.pop, theirs.pop("embed_action.bias")
    ours = {
        "times": take("embed_timestep.weight") + action_bias,
        "action_table": take("embed_action.weight").t(),
        "encoder.linear.weight": take("embed_state.weight"),
        "encoder.linear.bias": take("embed_state.bias") - action_bias,
        "return_layer.weight": take("embed_return.weight") * (RETURN_SCALE / return_scale),
        "return_layer.bias": take("embed_return.bias") - action_bias,
        "token_norm.weight": take("embed_ln.weight"),
        # Their GPT-2 then adds its embedding of position 0 to every token.
        "token_norm.bias": take("embed_ln.bias") + take("encoder.wpe.weight")[0],
        "transformer.norm.weight": take("encoder.ln_f.weight"),
        "transformer.norm.bias": take("encoder.ln_f.bias"),
        "head.weight": take("predict_action.0.weight"),
        "head.bias": take("predict_action.0.bias"),
    }
    for layer in range(config.n_layer):
        ours |= _block(theirs, config, layer)
    return ours


def converted(path: Path, config: Config, return_scale: float) -> Weights:
    """Return our model's weights, except for the mean and std of the states."""
    theirs = read_weights(path)
    try:
        ours = _convert(theirs, config, return_scale)
    except KeyError as missing:
        raise UserError(f"{path} is no DecisionTransformerModel: it lacks {missing}.") from None
    except (RuntimeError, ValueError, IndexError):
        raise UserError(f"{path} is damaged: its weights' shapes do not fit together.") from None
    if theirs:
        raise UserError(
            f"Cannot reproduce {path}: it has {next(iter(theirs))!r}, which a "
            f"DecisionTransformerModel with its {CONFIG_FILE} does not."
        )
    return ours
