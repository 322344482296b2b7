"""`dt-cnt import-policy`: making a run folder of a model that `transformers` saved."""

import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from dt_cnt import hub
from dt_cnt.agent import Card
from dt_cnt.data.environment import without_module
from dt_cnt.engine import checkpoints
from dt_cnt.envs.gym.make import described, make, spaces_of
from dt_cnt.envs.gym.settings import GymSettings
from dt_cnt.envs.spec import GymEnvSpec
from dt_cnt.errors import UserError
from dt_cnt.files import atomic_folder
from dt_cnt.runs import Run, find_file
from dt_cnt.settings.rl import EvalSettings
from dt_cnt.sharing import transformers_dt
from dt_cnt.sharing.transformers_dt import CONFIG_FILE, WEIGHT_FILES, Config, Weights
from dt_cnt.training.resolver import apply_preset

CONTEXT = 20  # the Decision Transformer paper's, for MuJoCo


def _require_file(source: str, *names: str) -> Path:
    if (path := find_file(source, *names)) is None:
        raise UserError(f"{source} has no {' or '.join(names)}, as save_pretrained writes.")
    return path


def _environment(name: str, arguments: Mapping[str, Any], config: Config) -> GymEnvSpec:
    with make(env := described(name, None, arguments), may_import=True) as made:
        spaces = spaces_of(made)
    for what, size in {"observation": config.state_dim, "action": config.act_dim}.items():
        if (space := getattr(spaces, what)).kind != "vector" or space.size != size:
            raise UserError(
                f"The model's {what}s are vectors of size {size}, but those of {name} are {space}. "
                "Name the task that it was trained for, with --env and --env-args."
            )
    # The published evaluation loop clips no action, and feeds each back to the model as it is.
    unbounded = (None,) * config.act_dim
    action = spaces.action.model_copy(update={"low": unbounded, "high": unbounded})
    return GymEnvSpec(env=env, spaces=spaces.model_copy(update={"action": action}))


def _state_statistics(path: Path, environment: GymEnvSpec) -> Weights:
    space = environment.spaces.observation
    try:
        with np.load(path, allow_pickle=False) as file:
            mean, std = (file[name].astype(np.float32).ravel() for name in ("mean", "std"))
    except (KeyError, ValueError, TypeError, EOFError, zipfile.BadZipFile):
        raise UserError(
            f"{path} should hold the arrays `mean` and `std`. Write it with "
            "numpy.savez(FILE, mean=..., std=...)."
        ) from None
    if not mean.size == std.size == space.size:
        raise UserError(
            f"{path} has {mean.size} means and {std.size} stds, but a state has {space.size}."
        )
    if not (np.isfinite([mean, std]).all() and (std > 0).all()):
        raise UserError(
            f"The values in {path} must be finite, and each std above 0. Give those that the model "
            "was trained with; the Decision Transformer's code adds 1e-6 to each std."
        )
    statistics = {"encoder.standardise.mean": mean, "encoder.standardise.std": std}
    return {name: torch.tensor(x).view(space.model_shape) for name, x in statistics.items()}


def _write_run(
    run: Run, card: Card, settings: GymSettings, model: torch.nn.Module, source: str
) -> None:
    """Write a finished run of no updates. It has no "hardware", so training never resumes it."""
    checkpoints.save_model(run.model, model, card.model_dump(mode="json"))
    # Its data is unknown, so the weights stand for it. A report then pools no two imports.
    data = {"store": "", "fingerprint": checkpoints.checksum(model.state_dict(), "")}
    about = {"task": "gym", "imported": source, "chosen": [], "updates": 0}
    about |= {"data": data | {"source": card.source}, "settings": settings.model_dump(mode="json")}
    run.write(run.config, about)
    run.write(run.result, {"env": settings.env, "update": 0})


def import_policy(
    source: str,
    *,
    env: str,
    env_args: Mapping[str, Any],
    state_stats: Path,
    return_scale: float,
    context: int | None,
    target_return: float | None,
    out: Path,
) -> Card:
    """Write the run folder `out`, and return its model's card. The keywords are the flags."""
    if not (hub.is_remote(source) or Path(source).expanduser().is_dir()):
        if not hub.NAME.fullmatch(source) or Path(source).exists():
            raise UserError(f"{source} is neither a folder nor a USER/NAME on the Hub.")
        source = f"hf://{source}"
    Run(out).check_usable()
    with atomic_folder(out) as folder:
        config = transformers_dt.read_config(_require_file(source, CONFIG_FILE), source)
        environment = _environment(env, env_args, config)
        weights = _state_statistics(state_stats, environment)

        assert environment.env
        given = config.settings() | {"model.context": context or config.max_length or CONTEXT}
        given |= {"env": without_module(environment.env.id), "env_args": dict(env_args)}
        settings, _ = apply_preset(GymSettings, "paper", given | {"data.path": ""})
        if target_return is None:  # the preset has the paper's target returns for its three tasks
            if not settings.eval.targets:
                raise UserError(
                    f"The model does not say what return to ask for in {env}. Pass "
                    "--target-return, such as the best return in its training data."
                )
            target_return = settings.eval.targets[0]
        card = Card(
            task="gym",
            environment=environment,
            custom_model=False,
            model=settings.model,
            cnt=settings.cnt,
            eval=EvalSettings(protocol="data"),
            source="other",
            max_timestep=config.max_ep_len - 1,
            default_target=target_return,
            action_range=((0.0,) * config.act_dim, (1.0,) * config.act_dim),  # outputs are actions
        )

        path = _require_file(source, *WEIGHT_FILES)
        weights |= transformers_dt.converted(path, config, return_scale)
        model = checkpoints.restore(card.make_algorithm().build, weights, path, torch.device("cpu"))
        _write_run(Run(folder), card, settings, model, source)
    return card
