"""The Atari task as a kind of run: its presets and its data."""

from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from dt_cnt import config
from dt_cnt.config import Overlay
from dt_cnt.data.store import Store, open_store
from dt_cnt.engine import experiment as experiments
from dt_cnt.engine import identity, life_cycle
from dt_cnt.envs.atari.builtin import RECIPE
from dt_cnt.envs.atari.datasets import BUILTIN, builtin_path, plan_data
from dt_cnt.envs.spec import AtariEnvSpec
from dt_cnt.errors import MissingDataError, UserError
from dt_cnt.progress import say
from dt_cnt.settings.rl import resolve_eval
from dt_cnt.training import recipes, trainer
from dt_cnt.training.atari import settings as atari
from dt_cnt.training.atari.settings import AtariSettings

Experiment = experiments.Experiment[AtariSettings]


def _resolve(overlays: list[Overlay]) -> tuple[AtariSettings, str, Iterable[str]]:
    chosen = config.merged(overlays, None)
    first = atari.build({k: chosen[k] for k in ("game", "preset", "data.path") if k in chosen})
    plan = plan_data(first.game, first.data.path)
    preset = first.preset or ("paper" if plan.source == "dqn-replay" else "quick")
    chosen = config.merged(overlays, preset) | {"data.path": plan.path}
    builtin = {"data.transitions": atari.BUILTIN_TRANSITIONS[preset], "data.recording": RECIPE}
    settings = atari.resolve(
        plan.game, preset, builtin | chosen if plan.path == BUILTIN else chosen
    )
    return settings, recipes.title(plan.game, settings), ["game", *chosen]


def _check(settings: AtariSettings, model: nn.Module | None) -> None:
    trainer.check(settings, model)
    if settings.data.more or settings.data.columns:
        raise UserError("data.more and data.columns are for train-gym.")
    recipes.check(settings, False, continuous=False)
    resolve_eval(settings.eval, settings.model, settings.cnt, continuous=False)


def _data_name(experiment: Experiment) -> str:
    settings, saved = experiment.settings, experiment.saved
    source = (
        saved["data"]["source"] if saved else plan_data(settings.game, settings.data.path).source
    )
    return f"{source} {settings.game} ({settings.data.path})"


def _store(experiment: Experiment) -> Store:
    settings, saved = experiment.settings, experiment.saved
    path = settings.data.path or BUILTIN
    if saved is None:
        return plan_data(settings.game, path).prepare(settings.data)
    if path == BUILTIN or not Path(path).expanduser().exists():
        # The store that it recorded or imported outlives its source.
        unmoved = saved["settings"]["data"]["path"] in (path, str(Path(path).resolve()))
        if unmoved and Path(saved["data"]["store"]).is_file():
            return open_store(saved["data"]["store"])
        if path != BUILTIN and not unmoved:
            raise UserError(f"{path} does not exist.")
        recorded = path == BUILTIN and builtin_path(str(settings.game), settings.data).exists()
        if path != BUILTIN or (experiment.finished and unmoved and not recorded):
            raise MissingDataError(f"{path} does not exist.")
    try:
        plan = plan_data(settings.game, path)
    except UserError as error:
        raise identity.other_data(experiment.run.folder, error) from None
    return plan.prepare(settings.data)


def _load(experiment: Experiment) -> experiments.Data:
    store = _store(experiment)
    if store.game != experiment.settings.game and not experiment.saved:
        raise UserError(
            f"{store.path} holds {store.game}, not {experiment.settings.game}. Move it."
        )
    say(f"{store.path}: {store!r}")
    game = AtariEnvSpec.of(store)
    facts = trainer.facts(store) | {"recorded_as": game.model_dump()}
    make = partial(trainer.RlTrainer, experiment.settings, store, game)
    return experiments.Data(facts, {"game": store.game}, make)


TASK_SPEC = experiments.TaskSpec(
    "atari",
    AtariSettings,
    atari.ALIASES,
    _resolve,
    _check,
    lambda s: (s.game, s.data.path, s.data.transitions, s.data.seed, s.data.recording),
    _data_name,
    _load,
    method_name=recipes.method_name,
)


def train_atari(
    config: Mapping[str, Any] | str | Path, model: nn.Module | None = None
) -> dict[str, Any]:
    """Do what `dt-cnt train-atari` does. Return result.json, with the run's folder under "run".

    `config` is a TOML file, or a mapping of flag names (`batch_size`, `out`), dotted settings
    (`optim.lr`) or whole sections. `model` replaces the Decision Transformer: it is called as
    `model(returns_to_go, states, actions, first_step)`, with `hint=(t, y)` unless the method is
    `baseline`, and returns logits (B, K, actions).
    """
    if isinstance(config, str | Path):
        return life_cycle.train(TASK_SPEC, [atari.read_config(Path(config))], model)
    return life_cycle.train(TASK_SPEC, [atari.normalise(config)], model)
