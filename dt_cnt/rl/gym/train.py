"""Any Gymnasium task as a kind of run: its presets and its data."""

from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from dt_cnt import config
from dt_cnt.config import Overlay
from dt_cnt.data.gym.discover import locate
from dt_cnt.data.store import Store, open_store
from dt_cnt.engine import launch
from dt_cnt.errors import UserError
from dt_cnt.progress import say
from dt_cnt.rl import task
from dt_cnt.rl.gym import datasets
from dt_cnt.rl.gym import settings as gym
from dt_cnt.rl.gym.datasets import BUILTIN
from dt_cnt.rl.gym.settings import GymSettings
from dt_cnt.rl.settings import check_play

Experiment = launch.Experiment[GymSettings]


def _resolve(overlays: list[Overlay]) -> tuple[GymSettings, str, Iterable[str]]:
    chosen = config.merged(overlays, None)
    first = gym.build({k: chosen[k] for k in ("env", "preset", "data.path") if k in chosen})
    env, path, preset = first.env, first.data.path, first.preset or "quick"
    if path is not None and not path.strip():
        raise UserError("--data is empty. Give a path, a Minari id, or `builtin`.")
    if path in (None, BUILTIN):
        if env is None:
            raise UserError("Name an environment, as in --env CartPole-v1, or pass --data.")
        from dt_cnt.envs.gym.builtin import recording
        from dt_cnt.envs.gym.make import described

        recording(env := described(env, None).id)
        path = BUILTIN
    else:
        path, env = str(locate(str(path))), env or datasets.named_env(str(path))
    chosen = config.merged(overlays, preset) | {"data.path": path}
    title = (env or Path(path).stem).rpartition(":")[2].rpartition("/")[2]
    return gym.resolve(env, preset, chosen), title, ["env", *chosen]


def _check(settings: GymSettings, model: nn.Module | None) -> None:
    task.check(settings, model)
    if settings.eval.protocol != "data":
        raise UserError("eval.protocol is for Atari.")


def _store(experiment: Experiment, env: str | None) -> Store:
    data, saved = experiment.settings.data, experiment.saved
    path = data.path or BUILTIN
    # The store that it recorded or imported outlives its source.
    unmoved = saved and saved["settings"]["data"]["path"] == path
    if saved and unmoved and not Path(path).exists() and Path(saved["data"]["store"]).is_file():
        return open_store(saved["data"]["store"])
    return datasets.prepare(path, env, data.transitions, data.seed)


def _load(experiment: Experiment) -> launch.Data:
    settings, named = experiment.settings, "env" in experiment.given
    if ":" in (settings.env or "") and not named and settings.eval.episodes:
        raise UserError(f"A file never causes an import. Pass --env {settings.env} yourself.")
    env = settings.env if named or ":" not in (settings.env or "") else None
    store = _store(experiment, env)
    say(f"{store.path}: {store!r}")
    about = datasets.environment(store, env, named, settings.eval.episodes > 0)
    action = about["env_spaces"].action
    check_play(settings.eval, settings.model, settings.cnt, action.kind == "vector")
    if settings.model.squash and action.kind == "vector" and None in (*action.low, *action.high):
        raise UserError("model.squash needs bounded actions. Pass --env, or set it to false.")
    make = partial(task.RlTask, settings, store, about=about, env=env if named else None)
    return launch.Data(task.facts(store), {"env": settings.env}, make)


KIND = launch.Kind(
    "gym",
    GymSettings,
    gym.ALIASES,
    _resolve,
    _check,
    lambda s: repr((s.env, s.data, s.model, s.eval, s.cnt)),
    lambda one: f"{one.settings.env or 'an unnamed task'} ({one.settings.data.path})",
    _load,
)


def train_gym(
    config: Mapping[str, Any] | str | Path, model: nn.Module | None = None
) -> dict[str, Any]:
    """Do what `dt-cnt train-gym` does. The arguments and the result are as `train_atari`'s."""
    if isinstance(config, str | Path):
        return launch.train(KIND, [gym.read_config(Path(config))], model)
    return launch.train(KIND, [gym.normalise(config)], model)
