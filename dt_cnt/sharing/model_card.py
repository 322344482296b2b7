"""The README.md of a model on the Hub: what it is, its scores, its data and its command."""

import json
import shlex
from pathlib import Path
from typing import Any

import jinja2
from huggingface_hub import EvalResult, ModelCardData

import dt_cnt
from dt_cnt import config, tasks
from dt_cnt.agent import Card
from dt_cnt.data.environment import without_module
from dt_cnt.envs.spec import AtariEnvSpec
from dt_cnt.settings.common import PLUGIN_FLAGS
from dt_cnt.studies.report.tables import Cell, Table, cell_text, markdown_text, numbers
from dt_cnt.studies.results import Entry

TASK = "reinforcement-learning"  # the Hub's name for it
FLAGS = "preset", "game", "env", "policy", "method", "init_from", "steps", "seed"
SOURCES = {
    "dqn-replay": "the DQN replay data",
    "collected": "episodes of a DQN that dt-cnt trained",
    "scripted": "episodes of dt-cnt's scripted player",
    "other": "data that its author supplied",
}
Report = dict[str, Any]  # what `evaluate` returns


def _subject(card: Card) -> str | None:
    if isinstance(card.environment, AtariEnvSpec):
        return card.environment.game
    return card.environment.env.id if card.environment.env else None


def _command(saved: dict[str, Any]) -> str:
    """Return the command that repeats a run, from the settings that its user chose."""
    values, aliases = config.flatten(saved["settings"]), tasks.TASKS[saved["task"]].aliases
    words = ["dt-cnt", f"train-{saved['task']}"]
    words += ["--data", values["data.path"], *values["data.more"]]
    chosen = {key: values[key] for key in (*saved["chosen"], "train.init_from") if key in values}
    for flag in FLAGS:
        if (value := chosen.pop(aliases.get(flag, flag), None)) is not None:
            words += [f"--{flag.replace('_', '-')}", str(value)]
    rest = [f"{key}={'none' if x is None else json.dumps(x)}" for key, x in chosen.items()]
    rest += ["allow_unused=true"] if values.get("allow_unused") else []
    return shlex.join([*words, "--set", *rest] if rest else words)


def _own_code(card: Card) -> dict[str, str]:
    """Return the flags with which a reader must name the author's code, and their values."""
    values = config.flatten({"model": card.model.model_dump()}) | {"env": _subject(card)}
    values |= {"model.name": "MODULE:FACTORY"} if card.custom_model else {}
    flags = PLUGIN_FLAGS | {"env": "--env"}
    return {flag: str(values[key]) for key, flag in flags.items() if ":" in str(values.get(key))}


def _rollout_table(report: Report) -> Table:
    seeds, score = report["seeds"], "highest reward" if report["scored_by"] == "max" else "return"
    caption = f"An episode's score is its {score}. The seeds are {seeds[0]} to {seeds[-1]}."
    caption += f" The protocol is `{report['protocol']}`." if "game" in report else ""
    columns = ["target return", "episodes", "mean", "std", "cut short by a step limit"]
    table = Table("scores", "Scores", caption, columns)
    for row in report["targets"]:
        scores = numbers([row["mean"], row["std"]], ",.2f")
        target = numbers([row["target_return"]], ",g")
        table.rows.append([*target, len(seeds), *scores, sum(row["cut"]) or None])
    return table


def _estimate_table(estimates: list[Report]) -> Table:
    caption = "These are estimates from the logs, with their intervals, and not real scores."
    keys = "target_return", "estimate", "low", "high", "data_return"
    columns = ["target return", "estimate", "low", "high", "the logs' own return"]
    rows: list[list[Cell]] = [numbers([one[key] for key in keys], ",.4g") for one in estimates]
    return Table("scores", "Scores", caption, columns, rows)


def _scores(report: Report | None, entry: Entry | None) -> Table | None:
    """Prefer rollouts: those just played, then those that the run recorded."""
    result = entry["result"] if entry else {}
    recorded = [result, *result.get("estimates", ()), *(entry["evals"] if entry else ())]
    final = [one for one in recorded if one.get("update") == result.get("update")]
    if report := report or next((one for one in final if "targets" in one), None):
        return _rollout_table(report)
    # As in a report, only the first estimate at each target return counts.
    estimates = {x["target_return"]: x for x in reversed(final) if x.get("low") is not None}
    return _estimate_table(list(estimates.values())) if estimates else None


def _front_matter(card: Card, title: str, report: Report | None) -> str:
    """Return the YAML from which the Hub takes a model's tags and results."""
    subject = without_module(_subject(card) or "logs")
    results = None
    if report:
        score = "{mean:.2f} +/- {std:.2f}".format(
            **report["targets"][0]
        )  # as its leaderboards read
        results = [EvalResult(TASK, subject, subject, "mean_reward", score)]
    tags = [TASK, "offline-reinforcement-learning", subject]
    data = ModelCardData(
        library_name="dt-cnt", pipeline_tag=TASK, tags=tags, model_name=title, eval_results=results
    )
    return data.to_yaml()


def render(
    card: Card, entry: Entry | None, report: Report | None, film: str | None, repo: str
) -> str:
    """`card` and `entry` must be the public ones. `entry` is None for a model without its run."""
    method = f" with {card.cnt.method}" if card.cnt.conditional else ""
    title = f"{card.model.algorithm.title}{method} for {_subject(card) or 'logged data'}"
    saved, own_code = entry["config"] if entry else {}, _own_code(card)
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    templates = jinja2.Environment(loader=loader, trim_blocks=True, keep_trailing_newline=True)
    templates.filters |= {"text": markdown_text, "code": cell_text}
    return templates.get_template("model_card.md").render(
        front_matter=_front_matter(card, title, report),
        title=title,
        version=dt_cnt.__version__,
        card=card,
        has_env=_subject(card) is not None,
        scores=_scores(report, entry),
        film=film,
        source=SOURCES[card.source],
        saved=saved,
        command=_command(saved) if saved and "imported" not in saved else None,
        repo=repo,
        flags=shlex.join(word for pair in own_code.items() for word in pair),
        keywords="".join(f", {k[2:]}={v!r}" for k, v in own_code.items() if k != "--env"),
    )
