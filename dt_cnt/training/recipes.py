"""From an algorithm's name to its class, its presets and its own settings."""

from collections.abc import Iterable
from typing import TypeVar

from pydantic import TypeAdapter

from dt_cnt import config
from dt_cnt.algos.registry import algorithm_class, own_settings
from dt_cnt.config import Overlay
from dt_cnt.errors import UserError
from dt_cnt.settings import algorithms
from dt_cnt.settings.rl import ALIASES, RlSettings

S = TypeVar("S", bound=RlSettings)
# These choose the algorithm, and so the presets.
FIRST = "model.policy", "model.name", "model.chunk"


def resolve(
    schema: type[S], task: str, preset: str, tuned: Iterable[Overlay], chosen: Overlay
) -> S:
    """Apply the algorithm's preset, what is `tuned` for the task, the method, and the `chosen`."""
    if preset == "demos":
        chosen = {"model.policy": "chunked-bc"} | chosen
    elif chosen.get("model.chunk", 1) != 1 or chosen.get("model.name") == "mlp":
        chosen = {"model.policy": "chunked-dt"} | chosen
    first = config.build(schema, {key: chosen[key] for key in FIRST if key in chosen}, ALIASES)
    kind = algorithm_class(policy := first.model.policy)
    groups = "all", preset, task, f"{task} {preset}", f"{task} {preset} {first.model.name}"
    recipe = [
        config.normalise(schema, presets.get(group, {}), ALIASES, f" in the presets of {policy}")
        for presets in (kind.usual, kind.presets)
        for group in groups
    ]
    if preset == "demos" and policy not in ("chunked-bc", "chunked-dt"):
        raise UserError(f"--policy {policy} has no demos preset. Use chunked-bc or chunked-dt.")
    if "model.name" in chosen and chosen["model.name"] not in ("mlp", "transformer"):
        recipe.append({"model.guess": False})  # which only a stock model has
    overlays = [*recipe, *tuned, config.method_overlay(chosen), chosen, {"preset": preset}]
    values = config.merged(config.for_policy(overlays), preset)
    if policy not in algorithms.IMITATION:  # a run keeps all of them, whatever the defaults become
        own = own_settings(kind, policy, config.build(schema, values, ALIASES).of_algorithm)
        whole = TypeAdapter(kind.Settings).dump_python(own, mode="json")
        values |= config.flatten({algorithms.section_of(policy): whole})
    return config.build(schema, values, ALIASES)


def require_rewards(policy: str, where: object) -> None:
    """Call it for data that has none."""
    if algorithm_class(policy).needs_rewards:
        raise UserError(
            f"--policy {policy} needs rewards, and {where} has none. "
            "--policy bc and chunked-bc do not."
        )


def title(subject: str, settings: RlSettings) -> str:
    """Return the start of a run folder's name."""
    policy, method = settings.model.policy, settings.cnt.method
    if policy in algorithms.IMITATION:
        return f"{subject}-{method}"
    return (
        f"{subject}-{policy.rpartition(':')[2]}{f'-{method}' if settings.cnt.conditional else ''}"
    )


def method_name(settings: RlSettings) -> str:
    """Say what is trained. Only the transformer without CNT is called the baseline."""
    policy, method = settings.model.policy, f"method {settings.cnt.method}"
    if policy in algorithms.IMITATION:
        return method
    return f"policy {policy}; {method}" if settings.cnt.conditional else f"policy {policy}"


def check(settings: RlSettings, own_model: bool, continuous: bool | None = None) -> None:
    """Refuse what the algorithm cannot do."""
    kind = algorithm_class(policy := settings.model.policy)
    if settings.cnt.conditional and not kind.takes_hints:
        raise UserError(f"--policy {policy} has no CNT.")
    if (own_model or "model.name" in settings.plugins()) and not kind.takes_models:
        raise UserError(f"--policy {policy} takes --encoder, but not --model.")
    if continuous is not None and ("continuous" if continuous else "discrete") not in kind.actions:
        raise UserError(f"--policy {policy} needs {kind.actions[0]} actions.")
