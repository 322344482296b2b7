"""The settings of offline RL. The defaults are Atari's `paper` preset."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, field_validator

from dt_cnt import config
from dt_cnt.cnt.recipe import MAX_SAMPLE_STEPS, Recipe
from dt_cnt.errors import UserError
from dt_cnt.settings import algorithms
from dt_cnt.settings.common import (
    CAMERA_SIZE,
    Args,
    Fraction,
    LossSettings,
    RunSettings,
    Section,
    Seed,
    builtin_or_plugin,
)
from dt_cnt.settings.conditions import OnlyIf
from dt_cnt.settings.model import ATARI, GYM, READS_TARGET, ModelSettings

MAX_TRANSITIONS = 100_000_000
MAX_GAMES = 10_000
SAMPLE_STEPS = 10
ProtocolName = Literal["data", "published"]


BUILTIN_OPTIMISER = OnlyIf("the optimiser is a built-in one", lambda s, _: ":" not in s.optim.name)
HAS_CRITIC = OnlyIf("the algorithm has a critic", lambda s, _: not s.model.algorithm.imitates)
HAS_TARGET = OnlyIf(READS_TARGET.description, lambda s, _: s.model.algorithm.reads_target)
HAS_ACTION_LOSS = OnlyIf(
    "the algorithm has a loss on the data's actions, unlike `dqn`, `iql`, `td3bc` and `fqi`",
    lambda s, _: s.model.policy not in ("dqn", "iql", "td3bc", "fqi"),
)
IMPORTS_CAMERAS = OnlyIf(
    "the data is a LeRobot folder with cameras", lambda _, data: data.get("imports_cameras", True)
)


class DataSettings(Section):
    # The data: `builtin`, a store, or anything that `prepare-data import` reads. If unset, it is
    # the game's DQN replay under `./data`, or else a store that was collected there, or else
    # `builtin`. For a game that has no built-in data, a DQN then collects some.
    path: str | None = None
    # Further paths, whose episodes are added to those of `data.path`. `--data A B` sets both.
    more: tuple[str, ...] = ()
    # The number of steps to record, or to sample from the data in whole episodes. If unset, all of
    # the data is used, but for Atari data that is not yet a store, which gives 500,000 steps.
    # Built-in data has a size for each environment, and on Atari for each preset.
    transitions: int | None = Field(default=None, ge=1, le=MAX_TRANSITIONS)
    # The seed that records or samples the data, and that chooses the held-out episodes.
    seed: Seed = 0
    # The version of Atari's built-in data. A new run takes the newest; a saved run keeps its own.
    recording: Annotated[int, ATARI] = Field(default=1, ge=1, le=2)
    # The fraction of the data's steps to train on, from the episodes with the highest returns.
    top_fraction: float = Field(default=1.0, gt=0, le=1)
    # The number of episodes to train on, chosen by `train.seed`. All others are held out. If unset,
    # `data.holdout` decides.
    episodes: int | None = Field(default=None, ge=1)
    # What the data's columns hold, each as ROLE=NAMES, such as `action=price`.
    columns: Annotated[tuple[str, ...], GYM] = ()
    # The number of pixels that the longer side of each camera's frames is shrunk to, on import.
    camera_size: Annotated[int, GYM, IMPORTS_CAMERAS] = Field(default=CAMERA_SIZE, ge=8, le=1024)
    # Whether the whole numbers between the logged discrete actions are actions too, where the data
    # has no environment to list them.
    unlogged_actions: Annotated[bool, GYM] = False
    # The fraction of the episodes that is held out for validation.
    holdout: float = Field(default=0.02, ge=0, le=0.5)
    # Whether to hold out the last steps of data that is a single episode. `data.holdout` is then a
    # fraction of its steps.
    stretch: bool = True
    # Whether rewards of an unusual size or offset are rescaled, and isolated outliers are clipped.
    normalise_rewards: Annotated[bool, HAS_CRITIC] = False
    # Where the observations are kept in training. `auto` takes the GPU, or else main memory, if
    # they need less than half of it, and otherwise reads them from disk.
    kept_in: Literal["auto", "memory", "disk", "device"] = "auto"
    # Whether a thread gathers the next batch during an update. A GPU that does not hold the data
    # always has this.
    prefetch: bool = False


class OptimSettings(Section):
    # The optimiser. `muon` trains the hidden weight matrices with Muon, and the rest with AdamW.
    name: Annotated[str, builtin_or_plugin("adamw", "muon")] = "adamw"
    args: Args = {}  # The keyword arguments for a plugin optimiser.
    lr: float = Field(default=6e-4, gt=0)  # The peak learning rate.
    # AdamW's decay rates for its running means of the gradient and of its square.
    betas: Annotated[tuple[Fraction, Fraction], BUILTIN_OPTIMISER] = (0.9, 0.95)
    # The constant in AdamW's denominator.
    eps: Annotated[float, BUILTIN_OPTIMISER] = Field(default=1e-8, gt=0)
    # The decoupled weight decay on the weights of linear and convolutional layers.
    weight_decay: Annotated[float, BUILTIN_OPTIMISER] = Field(default=0.1, ge=0)
    # The largest norm of the gradient. If unset, gradients are not clipped.
    grad_clip: float | None = Field(default=1.0, gt=0)
    # The length of the learning rate's linear warm-up, in steps of data. An update counts as
    # `train.batch_size` times `model.context` steps.
    warmup_targets: int = Field(default=10_240, ge=0)
    # Where the learning rate's cosine decay would reach zero, as a multiple of the run's length.
    decay_span: float = Field(default=1.2, gt=0)
    # The lowest learning rate after the warm-up, as a fraction of `optim.lr`. 1 keeps it constant.
    floor: float = Field(default=0.1, ge=0, le=1)


class EvalSettings(Section):
    # The number of episodes in an evaluation, for each target return. 0 skips evaluation.
    episodes: int = Field(default=10, ge=0, le=MAX_GAMES)
    # The number of updates between evaluations. If unset, the run is evaluated five times where
    # [that is cheap](studies.md#learning-curves), and otherwise only at its end.
    every: int | None = Field(default=None, ge=1)
    # The environment's seed in the first evaluation episode. Each later episode adds 1.
    first_seed: Seed = 0
    # The target returns to evaluate at. If there are none, the default target return is used.
    targets: Annotated[tuple[float, ...], HAS_TARGET] = ()
    # The evaluation protocol on Atari. `data` sets the emulator as it was for the data, and
    # `published` follows the Decision Transformer's code. Other tasks have only `data`.
    protocol: ProtocolName = "published"
    # The number of steps after which an evaluation episode is truncated. If unset, the environment
    # or the protocol decides.
    max_steps: int | None = Field(default=None, ge=1)
    # The quantile of the data's returns that becomes the default target return. 1 is the best one.
    target_quantile: Annotated[float, HAS_TARGET] = Field(default=1.0, ge=0, le=1)
    # Whether the default target return is instead a high return that the logged actions explain.
    # This suits logs, whose best returns are mostly luck.
    expected_target: Annotated[bool, HAS_TARGET] = False
    # Whether the return-to-go in a rollout is kept at or above the lowest one in the data.
    clamp_target: Annotated[bool, HAS_TARGET] = False
    # The temperature at which actions are sampled. 0 is greedy.
    temperature: float = Field(default=1.0, ge=0)
    # A factor on the logits of discrete actions at the default target return. The factor falls
    # linearly to 1 at the data's lowest return-to-go.
    sharpen: float = Field(default=1.0, ge=1, le=1000)
    # The probability of taking a uniformly random discrete action.
    epsilon: float = Field(default=0.0, ge=0, le=1)
    # The number of denoising steps that sample a continuous action with CNT. If unset, it is 1 for
    # a model that cannot denoise, and otherwise 10 or the algorithm's own choice.
    sample_steps: int | None = Field(default=1, ge=1, le=MAX_SAMPLE_STEPS)
    # The number of a chunk's actions that are carried out before the next chunk is predicted. If
    # unset, it is half of the chunk, or fewer where the data's state changes quickly.
    execute: int | None = Field(default=None, ge=1)
    # Whether an episode's score is the sum of its rewards, or the largest of them.
    score: Literal["sum", "max"] = "sum"
    device: str | None = None  # The device to evaluate on. If unset, it is the training device.

    @field_validator("targets", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        return [value] if isinstance(value, int | float) else value


def _policy_has(section: str) -> OnlyIf:
    policy = "a plugin" if section == algorithms.PLUGIN_SECTION else f"`{section}`"
    return OnlyIf(
        f"the policy is {policy}", lambda s, _: algorithms.section_of(s.model.policy) == section
    )


class RlSettings(RunSettings):
    """Beside these sections, an algorithm may have one that its own `Settings` class defines."""

    aliases = RunSettings.aliases | {
        "data": "data.path",
        "transitions": "data.transitions",
        "data_seed": "data.seed",
        "top_fraction": "data.top_fraction",
        "policy": "model.policy",
        "encoder": "model.encoder",
        "chunk": "model.chunk",
        "execute": "eval.execute",
        "score": "eval.score",
        "columns": "data.columns",
        "camera_size": "data.camera_size",
        "train_episodes": "data.episodes",
        "sample_steps": "eval.sample_steps",
        "eval_episodes": "eval.episodes",
        "eval_every": "eval.every",
        "eval_targets": "eval.targets",
    }
    model_config = ConfigDict(extra="allow")
    open_sections = {section: _policy_has(section) for section in algorithms.SECTIONS}
    __pydantic_extra__: dict[str, Args]

    loss: Annotated[LossSettings, HAS_ACTION_LOSS] = LossSettings()
    data: DataSettings = DataSettings()
    model: ModelSettings = ModelSettings()
    optim: OptimSettings = OptimSettings()
    eval: EvalSettings = EvalSettings()

    @classmethod
    def normalise(cls, given: Mapping[str, Any], where: str = "") -> config.Overlay:
        """Here `data` may also be a list of paths."""
        flat = config.flatten(given)
        if flat.get("data") is not None:
            paths = flat["data"] if isinstance(flat["data"], list | tuple) else [flat["data"]]
            flat |= {"data": next(iter(paths), ""), "data.more": list(map(str, paths[1:]))}
        return super().normalise(flat, where)

    @property
    def algorithm_settings(self) -> Args:
        """The section of the run's algorithm, such as `cql`."""
        return self.__pydantic_extra__.get(algorithms.section_of(self.model.policy), {})


def resolve_eval(
    evaluation: EvalSettings,
    model: ModelSettings,
    cnt: Recipe,
    continuous: bool,
    inferred: Mapping[str, Any] = {},
) -> EvalSettings:
    """Fill in `sample_steps` and `execute`, and refuse settings that the model cannot follow.

    `inferred` holds the values that the algorithm has inferred from the data.
    """
    why_no_sampling = "its head is Gaussian" if model.gaussian else cnt.cannot_sample()
    can_sample = continuous and not why_no_sampling
    default_steps = inferred.get("sample_steps", SAMPLE_STEPS) if can_sample else 1
    steps = evaluation.sample_steps or default_steps
    execute = evaluation.execute or inferred.get("execute", math.ceil(model.chunk / 2))
    if continuous and (evaluation.epsilon or evaluation.sharpen != 1):
        raise UserError("eval.epsilon and eval.sharpen need discrete actions.")
    if not continuous and (model.gaussian or steps > 1):
        raise UserError("--sample-steps and model.gaussian need continuous actions.")
    if steps > 1 and why_no_sampling:
        raise UserError(f"This model cannot take --sample-steps: {why_no_sampling}.")
    if execute > model.chunk > 0:
        raise UserError(f"--execute {execute} is more than the model's --chunk of {model.chunk}.")
    return evaluation.model_copy(update={"sample_steps": steps, "execute": execute})
