"""From the user's settings to a run's settings: choose the algorithm, then its preset file."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from dt_cnt import config
from dt_cnt.algos.registry import algorithm_class, validated_settings
from dt_cnt.config import Overlay
from dt_cnt.data import environment
from dt_cnt.envs.family import Family, S
from dt_cnt.errors import UserError
from dt_cnt.settings import algorithms
from dt_cnt.settings.layers import PRESETS, Origins, Resolved, apply_layers
from dt_cnt.settings.rl import RlSettings

# FQI has none of these, so a user who sets one for a table of logs must want the transformer.
NOT_FOR_FQI = (
    *("model.", "cnt.", "loss.", "data.top_fraction", "train.init_from", "eval.targets"),
    *("eval.target_quantile", "eval.expected_target", "eval.clamp_target", "eval.sharpen"),
    *("eval.sample_steps", "eval.execute"),
)


def resolve(family: Family[S], overlays: list[Overlay]) -> Resolved[S]:
    """Find the data, since it decides the default preset and policy, and then apply the preset."""
    data = family.find(config.merged(overlays, None))
    user = config.merged(overlays, data.preset)
    found = data.location | {"preset": data.preset}
    user |= {key: value for key, value in found.items() if key in user}  # such as an absolute path
    if "model.policy" in user:
        policy = config.build_some(family.schema, user, ["model.policy"]).model.policy
        require_actions(policy, family.continuous)
        if not data.has_rewards:
            require_rewards(policy, data.location["data.path"])
    from_data = data.location | data.defaults
    settings, origins = apply_preset(
        family.schema, data.preset, user, from_data, data.is_logs, data.has_cameras
    )
    return Resolved(settings, _folder_title(data.title, settings), {*user, *data.location}, origins)


def apply_preset(
    schema: type[S],
    preset: str,
    user: Overlay,
    from_data: Mapping[str, Any] = {},
    is_logs: bool = False,
    has_cameras: bool = False,
) -> tuple[S, Origins]:
    """Return the settings that the three layers give, and the layer that set each."""
    is_logs = is_logs and preset == "quick"
    policy = user.get("model.policy") or default_policy(user, preset, is_logs)
    defaults = {**from_data, "preset": preset, "model.policy": policy}
    subject = (defaults | user).get("game" if schema.family == "atari" else "env")
    if is_logs and policy in ("dt", "chunked-dt") and "eval.target_quantile" not in user:
        subject = "table-of-logs"
    if has_cameras and preset == "demos":
        subject = "cameras"
    file = preset_file(schema.family, policy, preset, user.get("model.name"), subject)

    algorithm, additions = algorithm_class(policy), {}
    if ":" in policy:  # a plugin's `presets` lie on top of the file
        for group in ("all", preset, schema.family, f"{schema.family} {preset}"):
            values, where = algorithm.presets.get(group, {}), f" in the presets of {policy}"
            additions[f"{policy}, {group}"] = schema.normalise(values, where)
    if preset == "demos" and ":" in str(user.get("model.name")):
        additions["for a plugin model"] = {"model.guess": False}  # only built-in models have one
    settings, origins = apply_layers(schema, file, user, defaults, additions)

    # Write out the algorithm's settings, so that a saved run keeps them if a default changes.
    validated = validated_settings(algorithm, policy, settings.algorithm_settings)
    if section := TypeAdapter(algorithm.Settings).dump_python(validated, mode="json"):
        settings = settings.model_copy(update={algorithms.section_of(policy): section})
    return settings, origins


def default_policy(user: Overlay, preset: str, is_logs: bool) -> str:
    """Return the algorithm of a run that has no --policy."""
    if preset == "demos":
        return "chunked-bc"
    if user.get("model.chunk", 1) != 1 or user.get("model.name") == "mlp":
        return "chunked-dt"
    wants_transformer = any(key.startswith(NOT_FOR_FQI) for key in user.keys() - {"model.width"})
    return "fqi" if is_logs and not wants_transformer else "dt"


def preset_file(
    family: str, policy: str, preset: str, model: str | None, subject: str | None
) -> Path:
    """Return the most specific file, presets/FAMILY/ALGORITHM-PRESET[-SUBJECT].toml.

    The subject is a game, or an environment with or without its version. BC takes DT's files, and
    so do the chunked algorithms where they have none of their own.
    """
    if policy in ("chunked-dt", "chunked-bc"):
        prefixes = [f"chunked-{model}", "chunked", "dt"]
    else:
        prefixes = ["plugin" if ":" in policy else "dt" if policy == "bc" else policy]
    subjects = (subject, environment.without_version(subject)) if subject else ()
    suffixes = [*(f"-{name.replace('/', '-')}" for name in subjects), ""]
    files = {file.stem: file for file in (PRESETS / family).glob("*.toml")}
    for name in (f"{prefix}-{preset}{suffix}" for prefix in prefixes for suffix in suffixes):
        if name in files:
            return files[name]
    advice = "chunked-bc or chunked-dt" if preset == "demos" else "another --policy"
    if any(f"{prefix}-quick" in files for prefix in prefixes):
        advice += ", or --preset quick"
    raise UserError(f"--policy {policy} has no {preset} preset in train-{family}. Use {advice}.")


def _folder_title(subject: str, settings: RlSettings) -> str:
    policy, method = settings.model.policy, settings.cnt.method
    if settings.model.algorithm.imitates:
        return f"{subject}-{method}"
    title = f"{subject}-{policy.rpartition(':')[2]}"
    return f"{title}-{method}" if settings.cnt.conditional else title


def require_support(settings: RlSettings, has_model_object: bool) -> None:
    """Refuse CNT, or a model of the user's, for an algorithm that cannot take it."""
    algorithm = algorithm_class(policy := settings.model.policy)
    if settings.cnt.conditional and not algorithm.takes_hints:
        raise UserError(f"--policy {policy} has no CNT.")
    if (has_model_object or "model.name" in settings.plugins()) and not algorithm.takes_models:
        raise UserError(f"--policy {policy} takes --encoder, but not --model.")


def require_actions(policy: str, continuous: bool | None) -> None:
    supported = algorithm_class(policy).actions
    if continuous is not None and ("continuous" if continuous else "discrete") not in supported:
        raise UserError(f"--policy {policy} needs {supported[0]} actions.")


def require_rewards(policy: str, where: object) -> None:
    """Call this for data that has no rewards."""
    if algorithm_class(policy).needs_rewards:
        raise UserError(
            f"--policy {policy} needs rewards, and {where} has none. "
            "--policy bc and chunked-bc do not."
        )
