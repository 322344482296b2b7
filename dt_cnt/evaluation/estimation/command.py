"""The `dt-cnt estimate` command, and the estimate that ends training without an environment."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from dt_cnt import hub
from dt_cnt.agent import Agent, Factory, load_agent
from dt_cnt.data.holdout import held_out_steps
from dt_cnt.data.joining import copied_episodes, joined
from dt_cnt.data.source import NamedColumns
from dt_cnt.data.store import Store, open_store
from dt_cnt.envs.gym import datasets
from dt_cnt.errors import UserError
from dt_cnt.evaluation.estimation.estimator import Estimator
from dt_cnt.evaluation.estimation.logs import NoEstimateError
from dt_cnt.evaluation.eval_config import env_overrides, eval_config_for
from dt_cnt.evaluation.rollout import save_report
from dt_cnt.progress import say
from dt_cnt.runs import Run, model_file, run_of
from dt_cnt.settings.rl import DataSettings

Paths = str | Path | Sequence[str | Path]


def _paths(paths: Paths) -> list[Path]:
    return [Path(p).expanduser() for p in ([paths] if isinstance(paths, str | Path) else paths)]


def _config(file: Path) -> dict[str, Any] | None:
    """Return the saved config of the run that holds this model file, if there is one."""
    return Run.read(run.config) if (run := run_of(file)) else None


def _unseen_steps(saved: dict[str, Any] | None, store: Store) -> np.ndarray:
    """Mark the steps that the run did not train on. After --top-fraction they are biased."""
    if saved is None or saved["data"]["fingerprint"] != store.fingerprint:
        # Other logs may still hold the run's episodes, as when rows were appended to its file.
        if saved is None or not (own := Path(saved["data"]["store"])).is_file():
            return np.ones(store.steps, bool)
        return ~copied_episodes(store, open_store(own)).repeat(store.lengths)
    data = DataSettings.model_validate(saved["settings"]["data"])
    if data.top_fraction < 1:
        return np.zeros(store.steps, bool)
    return held_out_steps(store, data, saved["settings"]["train"]["seed"])


def _data_seed(saved: dict[str, Any] | None) -> int:
    return saved["settings"]["data"]["seed"] if saved else 0


def _reports(
    estimator: Estimator, agent: Agent, targets: Sequence[float], saved: dict[str, Any] | None
) -> list[dict[str, Any]]:
    config = eval_config_for(agent.card, env_overrides("data"))
    asked: Sequence[float | None] = targets or [config.default_target]
    if not agent.card.model.algorithm.reads_target:
        asked = [None]
    unseen = _unseen_steps(saved, estimator.logs.store)
    return [estimator.report(agent, config, target, unseen) for target in asked]


def _store(files: list[Path], data: list[Path], columns: NamedColumns) -> Store:
    """Open the logs. A new file of the same format is read with the first run's settings."""
    saved = list(filter(None, map(_config, files)))
    if data:
        asked = datasets.EnvOptions(columns=columns)
        if saved and Path((own := saved[0]["settings"])["data"]["path"]).suffix == data[0].suffix:
            env = None if ":" in (own["env"] or "") else own["env"]  # never import a saved name
            asked = datasets.EnvOptions(
                env, own.get("env_args", {}), columns or own["data"].get("columns", ())
            )
        stores = [datasets.prepare(str(path), asked, None, 0) for path in data]
        return joined(stores) if data[1:] else stores[0]
    if columns:
        raise UserError("--columns needs --data.")
    if len(saved) < len(files) or not Path(saved[0]["data"]["store"]).is_file():
        raise UserError("The logs that it was trained on were not found. Name them with --data.")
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

    `runs` are run folders or model files. Estimates are saved in each run's `evals` folder.
    """
    targets = np.atleast_1d(np.asarray(target_return, float)).tolist()
    if not (named := _paths(runs)) or not all(map(math.isfinite, targets)):
        raise UserError("An estimate needs at least one run, and finite target returns.")
    agents: dict[Path, Agent] = {}
    for path in named:
        agents[path] = agent = load_agent(path, torch.device("cpu"), model, encoder, None, policy)
        if agent.card.task == "atari":
            raise UserError(f"{path} reads images, which an estimate cannot simulate.")
        for update in Run(path).kept_updates() if kept else ():
            if update != agent.card.update:
                file = Run(path).kept(update)
                agents[file] = load_agent(file, agent.device, model, encoder, None, policy)
    limits = {env_overrides("data", max_steps=max_steps).max_steps}
    if max_steps is None:
        limits = {agent.card.environment.episode_steps for agent in agents.values()}
    if len(limits) > 1:
        raise UserError("These runs' episodes have different time limits. Pass --max-steps.")
    store = _store(list(map(model_file, agents)), _paths(data), columns)
    saved = {path: _config(model_file(path)) for path in agents}
    estimator, policies = Estimator(store, limits.pop(), _data_seed(saved[named[0]])), []
    for path, agent in agents.items():
        for report in _reports(estimator, agent, targets, saved[path]):
            save_report(model_file(path), report, "estimate")
            policies.append({"run": hub.source_name(path), "rank": None, **report})
    known = (report for report in policies if not report["declined"])
    for rank, report in enumerate(sorted(known, key=lambda report: -report["estimate"]), 1):
        report["rank"] = rank
    about = {"data_return": estimator.logs.mean_return, "steps": estimator.logs.steps}
    return about | {"simulator_errors": estimator.errors, "policies": policies}


def during_training(agent: Agent, run: Run, store: Store) -> list[dict[str, Any]]:
    """Print and return the estimates at the run's target returns, if its logs allow any."""
    saved = Run.read(run.config)
    try:
        estimator = Estimator(store, None, _data_seed(saved))
    except NoEstimateError as reason:
        say(str(reason))
        return []
    reports = _reports(estimator, agent, agent.card.eval.targets, saved)
    say(format_estimates([{"run": str(run.folder), **report} for report in reports]))
    return reports


def format_estimates(policies: list[dict[str, Any]]) -> str:
    first = policies[0]
    lines = [
        "These are estimates from simulators that were learned from the logs, not real scores.",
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
