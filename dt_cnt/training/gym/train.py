"""Any Gymnasium task as a kind of run: its presets and its data."""

from collections.abc import Iterable, Mapping
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from torch import nn

from dt_cnt import config
from dt_cnt.config import Overlay
from dt_cnt.data.discover import locate
from dt_cnt.data.joining import joined
from dt_cnt.data.store import Store, open_store
from dt_cnt.engine import experiment as experiments
from dt_cnt.engine import life_cycle
from dt_cnt.envs.gym import datasets
from dt_cnt.envs.gym.datasets import BUILTIN
from dt_cnt.errors import NoTaskError, UserError
from dt_cnt.progress import say
from dt_cnt.settings.rl import resolve_eval
from dt_cnt.training import recipes, trainer
from dt_cnt.training.gym import settings as gym
from dt_cnt.training.gym.settings import GymSettings
from dt_cnt.training.preparation import in_model_units

Experiment = experiments.Experiment[GymSettings]
FIRST = "env", "preset", "data.path", "data.columns", "model.policy"  # these choose the preset


def _resolve(overlays: list[Overlay]) -> tuple[GymSettings, str, Iterable[str]]:
    chosen = config.merged(overlays, None)
    first = gym.build({k: chosen[k] for k in FIRST if k in chosen})
    env, path, rewarded, table = first.env, first.data.path, True, False
    if path is not None and not path.strip():
        raise UserError("--data is empty. Give a path, a Minari id, or `builtin`.")
    if path is None or path == BUILTIN:
        if env is None:
            raise NoTaskError("Name an environment, as in --env CartPole-v1, or pass --data.")
        from dt_cnt.envs.gym.builtin import recording
        from dt_cnt.envs.gym.make import described

        recording(env := described(env).id)
        path = BUILTIN
    else:
        found = locate(path, datasets.GYM)
        named, rewarded, table = datasets.preview(found, first.data.columns)
        path, env = str(found.path.resolve()), env or named
    if not rewarded and "model.policy" in chosen:
        recipes.require_rewards(first.model.policy, path)
    copies = not rewarded and chosen.get("model.policy", "chunked-bc") == "chunked-bc"
    preset = first.preset or ("demos" if copies else "quick")
    chosen = config.merged(overlays, preset) | {"data.path": path}
    if more := chosen.get("data.more"):
        chosen["data.more"] = [str(locate(one, datasets.GYM).path.resolve()) for one in more]
    logs = table and rewarded and env is None and preset == "quick"
    settings = gym.resolve(env, preset, (gym.for_logs(chosen) if logs else {}) | chosen)
    subject = (env or Path(path).stem).rpartition(":")[2].rpartition("/")[2]
    return settings, recipes.title(subject, settings), ["env", *chosen]


def _check(settings: GymSettings, model: nn.Module | None) -> None:
    trainer.check(settings, model)
    if settings.eval.protocol != "data":
        raise UserError("eval.protocol is for Atari.")


def _own_modules(settings: GymSettings, given: Iterable[str]) -> list[str] | None:
    """Return None where only a file names the module, which therefore is not looked at."""
    if settings.env is None or (":" in settings.env and "env" not in given):
        return None
    if not find_spec("gymnasium"):  # training alone does not need it
        return None
    from dt_cnt.envs.gym.make import own_modules

    return own_modules(settings.env)


def _asked(experiment: Experiment) -> datasets.Asked:
    """A saved run's --env still counts, unless it would import a module."""
    settings, saved = experiment.settings, experiment.saved
    imports, again = ":" in (settings.env or ""), "env" in experiment.given
    if imports and not again and settings.eval.episodes:
        raise UserError(f"A file never causes an import. Pass --env {settings.env} yourself.")
    once = saved and not imports and "env" in saved.get("given", ["env"])
    return datasets.Asked(
        settings.env if again or once else None, settings.env_args, settings.data.columns
    )


def _resolved(*paths: str | None) -> list[Path]:
    return [Path(path or BUILTIN).expanduser().resolve() for path in paths]


def _untouched_since(store: Path, sources: list[Path]) -> bool:
    files = (file for source in sources for file in (source, *source.rglob("*")))
    return all(file.exists() and file.stat().st_ctime < store.stat().st_mtime for file in files)


def _store(experiment: Experiment, asked: datasets.Asked) -> Store:
    data, saved = experiment.settings.data, experiment.saved
    path = data.path or BUILTIN
    # The store that it recorded or imported outlives its source. An unfinished run also keeps its
    # store while the sources are untouched, even if today's reader would read them another way.
    if saved and (store := Path(saved["data"]["store"])).is_file():
        was = saved["settings"]["data"]
        before, now = _resolved(was["path"], *was.get("more", ())), _resolved(path, *data.more)
        gone = was["path"] == path and not Path(path).exists()
        if gone or (not experiment.finished and before == now and _untouched_since(store, now)):
            return open_store(store)
    stores = [
        datasets.prepare(one, asked, data.transitions, data.seed) for one in (path, *data.more)
    ]
    return joined(stores) if data.more else stores[0]


def _load(experiment: Experiment) -> experiments.Data:
    settings, asked = experiment.settings, _asked(experiment)
    store = _store(experiment, asked)
    say("\n".join([f"{store.path}: {store!r}", *store.provenance.reading()]))
    if not store.has_rewards:
        recipes.require_rewards(settings.model.policy, store.path)
    inherited = experiment.about.get("init_from", {}).get("units", {})
    played = datasets.environment(store, asked, settings.eval.episodes > 0)
    played = in_model_units(store, played, settings, inherited)
    recipes.check(settings, False, continuous := played.spaces.action.kind == "vector")
    resolve_eval(settings.eval, settings.model, settings.cnt, continuous)
    make = partial(trainer.RlTrainer, settings, store, played, env=asked.env, inherited=inherited)
    facts = trainer.facts(store) | {"recorded_as": datasets.labels(store)}
    if columns := store.provenance.columns:
        facts["columns"] = columns.model_dump(mode="json") | {"notes": store.provenance.notes}
    return experiments.Data(facts, {"env": settings.env}, make)


TASK_SPEC = experiments.TaskSpec(
    "gym",
    GymSettings,
    gym.ALIASES,
    _resolve,
    _check,
    lambda s: repr((s.env, s.env_args, s.data, s.model, s.eval, s.cnt)),
    lambda one: f"{one.settings.env or 'logs'} ({one.settings.data.path})",
    _load,
    _own_modules,
    recipes.method_name,
)


def train_gym(
    config: Mapping[str, Any] | str | Path, model: nn.Module | None = None
) -> dict[str, Any]:
    """Do what `dt-cnt train-gym` does. The arguments and the result are as `train_atari`'s."""
    if isinstance(config, str | Path):
        return life_cycle.train(TASK_SPEC, [gym.read_config(Path(config))], model)
    return life_cycle.train(TASK_SPEC, [gym.normalise(config)], model)
