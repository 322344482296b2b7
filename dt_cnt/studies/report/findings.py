"""The report's tables of scores."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from dt_cnt.data.atari.emulation import STEP_LIMIT
from dt_cnt.envs.atari import published
from dt_cnt.studies.report import stats
from dt_cnt.studies.report.pooling import Arm, Group, contrasts, suites
from dt_cnt.studies.report.records import Record
from dt_cnt.studies.report.tables import INTERVAL, Cell, Number, Score, Table, numbers
from dt_cnt.vision.settings import SHAPES

SUMMARY = ["seeds", "mean", "std", *INTERVAL]
SENSITIVITY = "noise sensitivity %"
UNIT = "Means and 95% Student's t intervals are over training seeds."


def _summary(scores: Sequence[float], style: str) -> list[Cell]:
    mean, low, high = stats.mean(scores)
    return [len(scores), *numbers([mean, stats.std(scores), low, high], style)]


def _sensitivity(arm: Arm) -> list[Cell]:
    values = [record.sensitivity for record in arm.records if record.sensitivity is not None]
    return numbers([stats.mean(values).value if values else None], ".2f")


def by_arm(groups: Sequence[Group]) -> Table:
    """Return the table for a paper: a row for each task, and a column for each arm."""
    caption = (
        "Mean and standard deviation over training seeds, of an agent's raw score or a classifier's"
        " accuracy in percent. Bold marks a row's highest mean, which may not be significant."
    )
    arms = sorted((arm for group in groups for arm in group.arms), key=lambda arm: arm.sort_key)
    names = list(dict.fromkeys(arm.name for arm in arms))
    table = Table("summary", "Summary", caption, ["task", "seeds", *names])
    for group in groups:
        means = {arm: stats.mean(arm.scores).value for arm in group.arms}
        best = max(means.values()) if len(means) > 1 else None
        cells = {
            arm.name: Score(mean, stats.std(arm.scores), group.style, mean == best)
            for arm, mean in means.items()
        }
        fewest, most = (f(len(arm.records) for arm in group.arms) for f in (min, max))
        seeds = str(most) if fewest == most else f"{fewest} to {most}"
        table.rows.append([group.name, seeds, *map(cells.get, names)])
    return table


def _published(group: Group, arm: Arm) -> float | None:
    """Return the published score, where the data and the protocol are the published ones."""
    c = group.conditions | arm.settings
    wanted = {"source": "dqn-replay", "protocol": "published", "sticky": 0, "max_steps": STEP_LIMIT}
    if any(c.get(key) != value for key, value in wanted.items()) or c["data.top_fraction"] < 1:
        return None
    if "model" in c or "parts" in c or c["model.policy"] not in published.SCORES:
        return None  # a user's model, a plugin or an algorithm that the paper did not run
    if c["model.policy"] == "dt" and c["target"] != published.TARGETS.get(group.subject):
        return None
    return published.SCORES[c["model.policy"]].get(group.subject)


def atari_scores(groups: Sequence[Group]) -> Table:
    caption = f"A run's score is its final model's mean raw score per episode. {UNIT}"
    columns = ["game", "data", "protocol", "target", "method", *SUMMARY, "human %", "published"]
    table = Table("atari", "Atari scores", caption, [*columns, SENSITIVITY])
    for group in (group for group in groups if "game" in group.conditions):
        c = group.conditions
        for arm in group.arms:
            target = Number(c["target"], ",g") if arm.settings["model.policy"] == "dt" else None
            human = published.human_normalised(group.subject, stats.mean(arm.scores).value)
            labels: list[Cell] = [group.name, c["source"], c["protocol"], target, arm.name]
            others = numbers([human, _published(group, arm)], ",.1f") + _sensitivity(arm)
            table.rows.append(labels + _summary(arm.scores, group.style) + others)
    if any(row[-2] for row in table.rows):
        table.caption += " Published scores are those of Chen et al. 2021, without CNT."
    return table


def gym_scores(groups: Sequence[Group]) -> Table:
    caption = f"The final model's mean score per episode, at each target return. {UNIT}"
    columns = ["environment", "data", "target", "method", *SUMMARY, "normalised", SENSITIVITY]
    table = Table("gym", "Gymnasium returns", caption, columns)
    for group in (group for group in groups if "env" in group.conditions):
        for target in dict.fromkeys(x for a in group.arms for r in a.records for x in r.by_target):
            labels: list[Cell] = [group.name, group.conditions["source"], *numbers([target], ",g")]
            for arm in group.arms:
                if scores := [r.by_target[target] for r in arm.records if target in r.by_target]:
                    scaled = [r.normalised[target] for r in arm.records if target in r.normalised]
                    mean = numbers([stats.mean(scaled).value if scaled else None], ".1f")
                    cells = _summary(scores, group.style) + mean + _sensitivity(arm)
                    table.rows.append([*labels, arm.name, *cells])
    return table


def estimates(groups: Sequence[Group]) -> Table:
    caption = (
        "Estimates and their intervals, averaged over an arm's runs. The runs share their logs, so "
        "more seeds do not narrow an interval. Other tables show only the variation between seeds."
    )
    table = Table("estimates", "Estimates from logs", caption, ["on", "method", "mean", *INTERVAL])
    for group in groups:
        for arm in (arm for arm in group.arms if all(None not in r.interval for r in arm.records)):
            means = np.array([(r.score, *r.interval) for r in arm.records], float).mean(0).tolist()
            table.rows.append([group.name, arm.name, *numbers(means, group.style)])
    return table


def vision_scores(groups: Sequence[Group]) -> Table:
    caption = f"The final model's accuracy in percent. No label is shown to the model. {UNIT}"
    columns = ["task", "split", "accuracy", "method", *SUMMARY, "question only"]
    table = Table("vision", "Vision accuracies", caption, [*columns, SENSITIVITY])
    for group in (group for group in groups if not group.game):
        labels: list[Cell] = [group.name, group.conditions["split"]]
        headline = "equal sides" if group.subject in SHAPES else "overall"
        for arm in group.arms:
            cells = [*_summary(arm.scores, ".2f"), None, *_sensitivity(arm)]
            table.rows.append([*labels, headline, arm.name, *cells])
        for part, (_, guess) in group.arms[0].records[0].breakdown.items():
            for arm in group.arms:
                scores = [r.breakdown[part][0] for r in arm.records if part in r.breakdown]
                cells = _summary(scores, ".2f") + numbers([guess, None], ".2f")
                label = "number of sides" if part == "sides" else part
                table.rows.append([*labels, label, arm.name, *cells])
    return table


def _aggregates(suite: list[Group], control: str | None) -> Iterator[list[Cell]]:
    """Yield each measure's name, seeds and estimate, for arms with several seeds in every game."""
    by_name: dict[str, tuple[list[Arm], int]] = {}
    for first in suite[0].arms:
        arms = [arm for group in suite for arm in group.arms if arm.name == first.name]
        seeds = min(len(arm.records) for arm in arms)
        recipes = {repr(arm.recipe) for arm in arms}
        if len(arms) == len(suite) and seeds > 1 and len(recipes) == 1:
            by_name[first.name] = arms, seeds
            games: list[Any] = [  # a suite has only games with a human score, so none is None
                [published.human_normalised(r.subject, r.score) for r in arm.records[:seeds]]
                for arm in arms
            ]
            yield [f"IQM of {first.name}", seeds, *numbers(stats.interquartile_mean(games), ",.1f")]
    for arm, rival in contrasts(suite[0], control):
        if arm.name in by_name and rival.name in by_name:
            (ours, one), (theirs, other) = by_name[arm.name], by_name[rival.name]
            scores = [(a.scores, b.scores) for a, b in zip(ours, theirs, strict=True)]
            chance = stats.probability_of_improvement(scores)
            yield [f"P({arm.name} beats {rival.name})", min(one, other), *numbers(chance, ".2f")]


def across_games(groups: Sequence[Group], control: str | None) -> Table:
    caption = (
        "IQM is the interquartile mean of human-normalised scores. It takes from each game the "
        "number of seeds shown, which is the fewest that any game has. P is the probability of "
        "improvement in a random game, over all seeds. The intervals come from a stratified "
        "bootstrap, which is far too narrow with few seeds, so no verdict rests on them."
    )
    columns = ["games", "data", "protocol", "measure", "seeds", "value", *INTERVAL]
    table = Table("across-games", "Across games", caption, [*columns, "games differ in"])
    for suite in suites(groups):
        c = suite[0].conditions
        labels: list[Cell] = ["; ".join(group.name for group in suite), c["source"], c["protocol"]]
        networks = [group.arms[0].network for group in suite]
        differ = ", ".join(k for k in networks[0] if len({repr(n.get(k)) for n in networks}) > 1)
        table.rows += [[*labels, *cells, differ or None] for cells in _aggregates(suite, control)]
    return table


def runs(groups: Sequence[Group]) -> Table:
    columns = ["run", "on", "method", "seed", "score", "estimate's low", "estimate's high"]
    table = Table("runs", "Runs", "The score of every run in the tables above.", columns)
    for group in groups:
        for arm in group.arms:
            for record in arm.records:
                scores = numbers([record.score, *record.interval], group.style)
                table.rows.append([record.run, group.name, arm.name, record.seed, *scores])
    return table


def curves(groups: Sequence[Group], unfinished: Sequence[Record]) -> Table:
    """Return one row for every logged metric value. This table is written only as CSV."""
    columns = ["run", "on", "method", "seed", "finished", "update", "measure", "value"]
    table = Table("curves", "Curves", "", columns)
    labelled = [(r, g.name, arm.name, "yes") for g in groups for arm in g.arms for r in arm.records]
    labelled += [(r, r.subject, ", ".join(r.names) or Arm([r]).kind, "no") for r in unfinished]
    for record, on, arm, finished in labelled:
        table.rows += [
            [record.run, on, arm, record.seed, finished, line["update"], key, Number(value, "g")]
            for line in record.metrics
            for key, value in line.items()
            if key not in ("update", "format_version")
        ]
    return table
