"""Offline RL as a task for engine/life_cycle.py. Atari and Gymnasium differ only in their data."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from dt_cnt.data.spaces import leaves
from dt_cnt.engine import life_cycle
from dt_cnt.engine.experiment import Data, Experiment, TaskSpec
from dt_cnt.envs.atari.datasets import AtariFamily
from dt_cnt.envs.family import Family, S
from dt_cnt.envs.gym.datasets import GymFamily
from dt_cnt.envs.spec import GymEnvSpec
from dt_cnt.settings.conditions import refuse_unused
from dt_cnt.settings.rl import RlSettings, resolve_eval
from dt_cnt.training import resolver, trainer
from dt_cnt.training.preparation import in_model_units


def _task_spec(family: Family[S]) -> TaskSpec[S]:
    is_atari = family.schema.family == "atari"
    return TaskSpec(
        schema=family.schema,
        resolve=partial(resolver.resolve, family),
        check=partial(_check, family),
        data_key=family.data_key,
        data_name=family.data_name,
        load=partial(_load, family),
        task_modules=family.env_modules,
        method_name=_method_name,
        subject="game" if is_atari else "env",
        named_by_data=("game",) if is_atari else (),
    )


def _check(family: Family[S], settings: S, model: nn.Module | None) -> None:
    """Refuse what can be refused before the data is read."""
    resolver.require_support(settings, model is not None)
    trainer.check(settings, model)
    family.check(settings)


def _load(family: Family[S], experiment: Experiment[S]) -> Data:
    """Open the data, check the settings against it, and say how to build the trainer."""
    settings = experiment.settings
    store, env_spec, facts, headline, named_env = family.load(experiment)
    if not store.has_rewards:
        resolver.require_rewards(settings.model.policy, store.path)
    inherited = experiment.about.get("init_from", {}).get("units", {})
    if isinstance(env_spec, GymEnvSpec):
        env_spec = in_model_units(store, env_spec, settings, inherited)
    continuous = env_spec.spaces.action.kind == "vector"
    resolver.require_actions(settings.model.policy, continuous)
    resolve_eval(settings.eval, settings.model, settings.cnt, continuous)
    images = any(part.kind == "image" for _, part in leaves(env_spec.spaces.observation.nest))
    imports_cameras = store.provenance.origin.get("camera_size") == settings.data.camera_size
    traits = {"continuous": continuous, "images": images, "imports_cameras": imports_cameras}
    refuse_unused(settings, experiment.origins, traits)
    make_trainer = partial(
        trainer.RlTrainer, settings, store, env_spec, env=named_env, inherited=inherited
    )
    return Data(trainer.facts(store) | facts, headline, make_trainer)


def _method_name(settings: RlSettings) -> str:
    """Say what is trained. Only imitation without CNT is called the baseline."""
    policy, method = settings.model.policy, f"method {settings.cnt.method}"
    if settings.model.algorithm.imitates:
        return method
    return f"policy {policy}; {method}" if settings.cnt.conditional else f"policy {policy}"


def _collect(game: str) -> None:
    # This imports the emulator, which training on a store does without.
    from dt_cnt.training.collector.run import collect_default_data

    collect_default_data(game)


ATARI_TASK = _task_spec(AtariFamily(_collect))
GYM_TASK = _task_spec(GymFamily())


def train_atari(
    config: Mapping[str, Any] | str | Path, model: nn.Module | None = None
) -> dict[str, Any]:
    """Do what `dt-cnt train-atari` does. Return result.json, with the run's folder under "run".

    `config` is a TOML file, or a mapping of flag names (`batch_size`, `out`, `dry_run`), dotted
    settings (`optim.lr`) or whole sections. `model` replaces the Decision Transformer: it is called
    as `model(returns_to_go, states, actions, first_step)`, with `hint=(t, y)` unless the method is
    `baseline`, and returns logits (B, K, actions).
    """
    return life_cycle.train(ATARI_TASK, [ATARI_TASK.schema.read(config)], model)


def train_gym(
    config: Mapping[str, Any] | str | Path, model: nn.Module | None = None
) -> dict[str, Any]:
    """Do what `dt-cnt train-gym` does. The arguments and the result are as in `train_atari`."""
    return life_cycle.train(GYM_TASK, [GYM_TASK.schema.read(config)], model)
