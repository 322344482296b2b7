"""The settings of offline RL. The defaults are Atari's `paper` preset."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, field_validator

from dt_cnt.cnt.recipe import MAX_SAMPLE_STEPS, Recipe
from dt_cnt.errors import UserError
from dt_cnt.settings import algorithms
from dt_cnt.settings.common import (
    COMMON_ALIASES,
    Args,
    Fraction,
    RunSettings,
    Section,
    Seed,
    stock_or_own,
)
from dt_cnt.settings.model import ModelSettings

MAX_TRANSITIONS = 100_000_000
MAX_GAMES = 10_000
SAMPLE_STEPS = 10
ProtocolName = Literal["data", "published"]


class DataSettings(Section):
    path: str | None = None  # "builtin", a store, or anything that `import` reads
    more: tuple[str, ...] = ()  # further such paths, outside Atari
    transitions: int | None = Field(default=None, ge=1, le=MAX_TRANSITIONS)
    seed: Seed = 0
    recording: int = Field(default=1, ge=1, le=2)  # which of Atari's built-in ones a run was given
    top_fraction: float = Field(default=1.0, gt=0, le=1)  # of the steps, from the best episodes
    # Episodes to train on, which the training seed draws. All others are held out.
    episodes: int | None = Field(default=None, ge=1)
    columns: tuple[str, ...] = ()  # ROLE=NAMES
    # With no environment, the whole numbers between the logged actions are choices too.
    unlogged_actions: bool = False
    holdout: float = Field(default=0.02, ge=0, le=0.5)  # of the episodes
    stretch: bool = True  # of a single episode, hold out that share of its last steps
    normalise_rewards: bool = False  # for a critic: see data/rewards.py
    # The observations. auto: on the GPU, or else in memory, if they take under half.
    kept_in: Literal["auto", "memory", "disk", "device"] = "auto"
    prefetch: bool = False  # gather the next batch in a thread, as a GPU always does


class OptimSettings(Section):
    name: Annotated[str, stock_or_own("adamw", "muon")] = "adamw"
    args: Args = {}
    lr: float = Field(default=6e-4, gt=0)
    betas: tuple[Fraction, Fraction] = (0.9, 0.95)
    eps: float = Field(default=1e-8, gt=0)
    weight_decay: float = Field(default=0.1, ge=0)
    grad_clip: float | None = Field(default=1.0, gt=0)
    warmup_targets: int = Field(default=10_240, ge=0)  # predictions, whatever the batch size
    decay_span: float = Field(default=1.2, gt=0)  # length of the cosine, as a multiple of the run's
    floor: float = Field(default=0.1, ge=0, le=1)  # lowest rate, as a share of lr


class EvalSettings(Section):
    episodes: int = Field(default=10, ge=0, le=MAX_GAMES)
    every: int | None = Field(default=None, ge=1)  # updates; unset, only at the end
    first_seed: Seed = 0
    targets: tuple[float, ...] = ()  # empty: the protocol's default
    protocol: ProtocolName = "published"
    max_steps: int | None = Field(default=None, ge=1)
    target_quantile: float = Field(default=1.0, ge=0, le=1)  # of the data's returns: the default
    expected_target: bool = False  # in its place, a high return that is no luck: for logs
    clamp_target: bool = False  # keep the remaining target at or above the lowest in the data
    temperature: float = Field(default=1.0, ge=0)  # 0 is greedy
    # Divides the temperature of a choice at the default target, and less at lower ones.
    sharpen: float = Field(default=1.0, ge=1, le=1000)
    epsilon: float = Field(default=0.0, ge=0, le=1)  # chance of a random discrete action
    # Of denoising an action. Unset: 1 for a model that cannot, else 10 or the algorithm's choice.
    sample_steps: int | None = Field(default=1, ge=1, le=MAX_SAMPLE_STEPS)
    execute: int | None = Field(default=None, ge=1)  # of a chunk; unset, half, or fewer by the data
    score: Literal["sum", "max"] = "sum"  # of an episode's rewards
    device: str | None = None  # to play on; unset, that of training

    @field_validator("targets", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        return [value] if isinstance(value, int | float) else value


class RlSettings(RunSettings):
    model_config = ConfigDict(extra="allow")
    open_sections = algorithms.SECTIONS  # each algorithm checks its own
    __pydantic_extra__: dict[str, Args]

    data: DataSettings = DataSettings()
    model: ModelSettings = ModelSettings()
    optim: OptimSettings = OptimSettings()
    eval: EvalSettings = EvalSettings()

    @property
    def of_algorithm(self) -> Args:
        return self.__pydantic_extra__.get(algorithms.section_of(self.model.policy), {})


def resolve_eval(
    play: EvalSettings,
    model: ModelSettings,
    cnt: Recipe,
    continuous: bool,
    suited: Mapping[str, Any] = {},
) -> EvalSettings:
    """Fill in what was left to suit the model, and refuse settings that do not.

    `suited` is what the algorithm has taken from the data.
    """
    reason = "its head is Gaussian" if model.gaussian else cnt.cannot_sample()
    usual = suited.get("sample_steps", SAMPLE_STEPS)
    steps = play.sample_steps or (usual if continuous and not reason else 1)
    execute = play.execute or suited.get("execute", -(-model.chunk // 2))
    if continuous and (play.epsilon or play.sharpen != 1):
        raise UserError("eval.epsilon and eval.sharpen need discrete actions.")
    if not continuous and (model.gaussian or steps > 1):
        raise UserError("--sample-steps and model.gaussian need continuous actions.")
    if steps > 1 and reason:
        raise UserError(f"This model cannot take --sample-steps: {reason}.")
    if execute > model.chunk > 0:
        raise UserError(f"--execute {execute} is more than the model's --chunk of {model.chunk}.")
    return play.model_copy(update={"sample_steps": steps, "execute": execute})


ALIASES = COMMON_ALIASES | {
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
    "train_episodes": "data.episodes",
    "sample_steps": "eval.sample_steps",
    "eval_episodes": "eval.episodes",
    "eval_every": "eval.every",
    "eval_targets": "eval.targets",
}
