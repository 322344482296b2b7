"""`dt-cnt estimate`, and the estimate with which training ends where there is no environment."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from dt_cnt.agent import Agent, Factory, load_agent
from dt_cnt.data.holdout import held_out_steps
from dt_cnt.data.joining import joined
from dt_cnt.data.source import NamedColumns
from dt_cnt.data.store import Store, open_store
from dt_cnt.envs.gym import datasets
from dt_cnt.errors import UserError
from dt_cnt.evaluation.estimation.estimator import Estimator
from dt_cnt.evaluation.estimation.logs import CannotKnowError
from dt_cnt.evaluation.eval_config import changes, eval_config_for
from dt_cnt.evaluation.rollout import keep_report
from dt_cnt.progress import say
from dt_cnt.runs import Run, model_file, run_of
from dt_cnt.settings.rl import DataSettings

Paths = str | Path | Sequence[str | Path]


def _listed(paths: Paths) -> list[Path]:
    return [Path(p).expanduser() for p in ([paths] if isinstance(paths, str | Path) else paths)]


def _config(file: Path) -> dict[str, Any] | None:
    """Return that of the run which a model file is in."""
    return Run.read(run.config) if (run := run_of(file)) else None


def _unseen(saved: dict[str, Any] | None, store: Store) -> np.ndarray:
    """Mark the steps that a run has not learned from, and that were not picked by their return."""
    if saved is None or saved["data"]["fingerprint"] != store.fingerprint:
        return np.ones(store.steps, bool)
    data = DataSettings.model_validate(saved["settings"]["data"])
    if data.top_fraction < 1:
        return np.zeros(store.steps, bool)
    return held_out_steps(store, data, saved["settings"]["train"]["seed"])


def _data_seed(saved: dict[str, Any] | None) -> int:
    return saved["settings"]["data"]["seed"] if saved else 0


def _reports(
    estimator: Estimator, agent: Agent, targets: Sequence[float], saved: dict[str, Any] | None
) -> list[dict[str, Any]]:
    rules = eval_config_for(agent.card, changes("data"))
    asked: Sequence[float | None] = targets or [rules.default_target]
    if not agent.card.model.algorithm.reads_target:
        asked = [None]
    unseen = _unseen(saved, estimator.logs.store)
    return [estimator.of(agent, rules, target, unseen) for target in asked]


def _store(files: list[Path], data: list[Path], columns: NamedColumns) -> Store:
    """Other logs are read as the first run's were, if they are files of the same kind."""
    saved = list(filter(None, map(_config, files)))
    if data:
        asked = datasets.Asked(columns=columns)
        if saved and Path((own := saved[0]["settings"])["data"]["path"]).suffix == data[0].suffix:
            env = None if ":" in (own["env"] or "") else own["env"]  # a file never causes an import
            asked = datasets.Asked(
                env, own.get("env_args", {}), columns or own["data"].get("columns", ())
            )
        stores = [datasets.prepare(str(path), asked, None, 0) for path in data]
        return joined(stores) if data[1:] else stores[0]
    if columns:
        raise UserError("--columns needs --data.")
    if len(saved) < len(files) or not Path(saved[0]["data"]["store"]).is_file():
        raise UserError("The logs that it was trained on are not at hand. Name them with --data.")
    if len({one["data"]["fingerprint"] for one in saved}) > 1:
        raise UserError("These runs were trained on different logs. Name one set with --data.")
    return open_store(saved[0]["data"]["store"])


def estimate(
    runs: Paths,
    *,
    data: Paths = (),
    columns: NamedColumns = (),
    target_return: float | Sequence[float] = (),
    max_steps: int | None = None,
    kept: bool = False,
    model: Factory | None = None,
    encoder: Factory | None = None,
    policy: Factory | None = None,
) -> dict[str, Any]:
    """Return what `estimate --json` prints. The keywords are its flags.

    `runs` are run folders or model files. A run keeps its estimates in its `evals`.
    """
    targets = np.atleast_1d(np.asarray(target_return, float)).tolist()
    if not (named := _listed(runs)) or not all(map(math.isfinite, targets)):
        raise UserError("An estimate takes at least one run, and finite targets.")
    agents: dict[Path, Agent] = {}
    for path in named:
        agents[path] = agent = load_agent(path, torch.device("cpu"), model, encoder, None, policy)
        if agent.card.task == "atari":
            raise UserError(f"{path} plays from images, which an estimate cannot simulate.")
        for update in Run(path).kept_updates() if kept else ():
            if update != agent.card.update:
                file = Run(path).kept(update)
                agents[file] = load_agent(file, agent.device, model, encoder, None, policy)
    limits = {changes("data", max_steps=max_steps).max_steps}
    if max_steps is None:
        limits = {agent.card.environment.episode_steps for agent in agents.values()}
    if len(limits) > 1:
        raise UserError("These runs' episodes have different time limits. Pass --max-steps.")
    store = _store(list(map(model_file, agents)), _listed(data), columns)
    saved = {path: _config(model_file(path)) for path in agents}
    estimator, policies = Estimator(store, limits.pop(), _data_seed(saved[named[0]])), []
    for path, agent in agents.items():
        for report in _reports(estimator, agent, targets, saved[path]):
            keep_report(model_file(path), report, "estimate")
            policies.append({"run": str(path), "rank": None, **report})
    known = (report for report in policies if not report["declined"])
    for rank, report in enumerate(sorted(known, key=lambda report: -report["estimate"]), 1):
        report["rank"] = rank
    about = {"data_return": estimator.logs.mean_return, "steps": estimator.logs.steps}
    return about | {"simulator_errors": estimator.errors, "policies": policies}


def during_training(agent: Agent, run: Run, store: Store) -> list[dict[str, Any]]:
    """Print and return the estimates at the run's targets, if its logs allow any."""
    saved = Run.read(run.config)
    try:
        estimator = Estimator(store, None, _data_seed(saved))
    except CannotKnowError as reason:
        say(str(reason))
        return []
    reports = _reports(estimator, agent, agent.card.eval.targets, saved)
    say(format_estimates([{"run": str(run.folder), **report} for report in reports]))
    return reports


def format_estimates(policies: list[dict[str, Any]]) -> str:
    first = policies[0]
    lines = [
        "Estimates, from simulators that were learned from the logs. They are not scores.",
        f"The logs themselves earn {first['data_return']:.4g} in up to {first['steps']:,} steps.",
        f"{'estimate':>9} {'interval':>22} {'target':>9}  policy",
    ]
    for one in sorted(policies, key=lambda one: one.get("rank") or math.inf):
        target = "-" if one["target_return"] is None else f"{one['target_return']:.4g}"
        if one["declined"]:
            lines.append(f"{'none':>9} {'':>22} {target:>9}  {one['run']}: {one['declined']}")
        else:
            span = f"{one['low']:.4g} to {one['high']:.4g}"
            lines.append(f"{one['estimate']:>9.4g} {span:>22} {target:>9}  {one['run']}")
    lows = [one["low"] for one in policies if not one["declined"]]
    if lows and max(lows) <= first["data_return"]:
        lines.append(
            "No policy here is detectably better than the logs. Try --policy fqi if you have not. "
            "Otherwise log more episodes, try other actions, or add columns that rewards depend on."
        )
    return "\n".join(lines)
