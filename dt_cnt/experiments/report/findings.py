"""What the runs show, as tables and in plain words."""

from collections.abc import Iterator, Sequence

from dt_cnt.atari import published
from dt_cnt.data.protocol import STEP_LIMIT
from dt_cnt.experiments.report import stats
from dt_cnt.experiments.report.pooling import Arm, Group, contrasts, suites
from dt_cnt.experiments.report.stats import Comparison, Estimate
from dt_cnt.experiments.report.tables import Cell, Number, Table

INTERVAL = ["95% low", "95% high"]
SUMMARY = ["seeds", "mean", "std", *INTERVAL]
UNIT = "The unit is the training seed, and the interval is Student's."


def _numbers(values: Sequence[float | None], style: str) -> list[Cell]:
    return [None if value is None else Number(value, style) for value in values]


def _style(group: Group) -> str:
    return ",.1f" if group.game else ".2f"


def _summary(scores: Sequence[float], style: str) -> list[Cell]:
    mean, low, high = stats.mean(scores)
    return [len(scores), *_numbers([mean, stats.deviation(scores), low, high], style)]


def _published(group: Group) -> float | None:
    """Return the published score, where the data and the protocol are the published ones."""
    c = group.conditions
    wanted = {"source": "dqn-replay", "protocol": "published", "sticky": 0, "max_steps": STEP_LIMIT}
    if any(c[key] != value for key, value in wanted.items()) or c["data.top_fraction"] < 1:
        return None
    if c["model.policy"] == "dt" and c["target"] != published.TARGETS.get(group.subject):
        return None
    return published.SCORES[c["model.policy"]].get(group.subject)


def atari_scores(groups: Sequence[Group]) -> Table:
    caption = f"A run's score is its final model's mean raw score over the games played. {UNIT}"
    columns = ["game", "data", "protocol", "target", "method", *SUMMARY, "human %", "published"]
    table = Table("atari", "Atari scores", caption, columns)
    for group in (group for group in groups if group.game):
        c = group.conditions
        target = Number(c["target"], ",g") if c["model.policy"] == "dt" else None
        for arm in group.arms:
            human = published.human_normalised(group.subject, stats.mean(arm.scores).value)
            about: list[Cell] = [group.name, c["source"], c["protocol"], target, arm.name]
            others = _numbers([human, _published(group)], ",.1f")
            table.rows.append(about + _summary(arm.scores, _style(group)) + others)
    if any(row[-1] for row in table.rows):
        table.caption += " Published scores are those of Chen et al. 2021, without CNT."
    return table


def vision_scores(groups: Sequence[Group]) -> Table:
    caption = f"The final model's accuracy in percent, with no hint. {UNIT}"
    columns = ["task", "split", "accuracy", "method", *SUMMARY, "question only"]
    table = Table("vision", "Vision accuracies", caption, columns)
    for group in (group for group in groups if not group.game):
        about: list[Cell] = [group.name, group.conditions["split"]]
        headline = "equal sides" if group.subject == "shapes" else "overall"
        for arm in group.arms:
            table.rows.append([*about, headline, arm.name, *_summary(arm.scores, ".2f"), None])
        for part, (_, guess) in group.arms[0].records[0].parts.items():
            for arm in group.arms:
                scores = [r.parts[part][0] for r in arm.records if part in r.parts]
                cells = _summary(scores, ".2f") + _numbers([guess], ".2f")
                label = "number of sides" if part == "sides" else part
                table.rows.append([*about, label, arm.name, *cells])
    return table


def _verdict(found: Comparison, arm: Arm, control: Arm) -> str:
    if found.detected:
        return f"CNT is {'better' if found.difference.value > 0 else 'worse'}"
    if found.p is not None:
        return "no detectable difference"
    few = min(len(arm.records), len(control.records)) < 2
    return "too few seeds to test" if few else "no spread between seeds to test against"


def comparisons(groups: Sequence[Group]) -> tuple[Table, str]:
    """Return the table, and its verdict in a few sentences."""
    caption = (
        "CNT minus its control, by Welch's t. The p value has Holm's correction for all the tests "
        "in this table; the interval has none. Seeds needed is a rough guide: with that many for "
        "each method, this table would find a difference of this size four times in five."
    )
    columns = ["on", "method", "against", "difference", *INTERVAL, "p", "verdict", "seeds needed"]
    table = Table("comparisons", "Does CNT help?", caption, columns)
    pairs = [(group, *pair) for group in groups for pair in contrasts(group)]
    found = stats.compare([(arm.scores, control.scores) for _, arm, control in pairs])
    claims: dict[str, list[str]] = {}  # the controls that each holds against
    for (group, arm, control), one in zip(pairs, found, strict=True):
        verdict, needed = _verdict(one, arm, control), None
        if one.detected:
            way = "better" if one.difference.value > 0 else "worse"
            claims.setdefault(f"On {group.name}, {arm.name} is {way}", []).append(control.name)
        elif one.p is not None:
            needed = one.seeds_needed
            verdict += "" if needed else f", nor with {stats.MAX_SEEDS:,} seeds at this size"
        numbers = _numbers(one.difference, "+" + _style(group)) + _numbers([one.p], ".2g")
        table.rows.append([group.name, arm.name, control.name, *numbers, verdict, needed])
    tested = sum(one.p is not None for one in found)
    if not tested:
        return table, "Nothing could be tested: that takes two seeds each of CNT and of a control."
    said = [f"{claim} than {' and '.join(controls)}." for claim, controls in claims.items()]
    if rest := tested - sum(one.detected for one in found):
        where = f"{rest} of the {tested} comparisons" if tested > 1 else "the one comparison"
        said.append(
            f"There is no detectable difference in {where} of CNT with a control. "
            "That does not show that the methods are equal."
        )
    return table, " ".join(said)


def _normalised(group: Group, arm: Arm, seeds: int) -> list[float]:
    random, human = published.RANDOM_AND_HUMAN[group.subject]
    return [100 * (score - random) / (human - random) for score in arm.scores[:seeds]]


def _aggregates(suite: list[Group]) -> Iterator[tuple[str, int, Estimate, str]]:
    """Yield the measures of each method that has at least two seeds in every game."""
    by_name: dict[str, tuple[list[Arm], int]] = {}
    for first in suite[0].arms:
        arms = [arm for group in suite for arm in group.arms if arm.settings == first.settings]
        seeds = min(len(arm.records) for arm in arms)
        if len(arms) == len(suite) and seeds > 1:
            by_name[first.name] = arms, seeds
            games = [_normalised(*pair, seeds) for pair in zip(suite, arms, strict=True)]
            yield f"IQM of {first.name}", seeds, stats.interquartile_mean(games), ",.1f"
    for arm, control in contrasts(suite[0]):
        if arm.name in by_name and control.name in by_name:
            (ours, one), (theirs, other) = by_name[arm.name], by_name[control.name]
            scores = [(a.scores, b.scores) for a, b in zip(ours, theirs, strict=True)]
            chance = stats.probability_of_improvement(scores)
            yield f"P({arm.name} beats {control.name})", min(one, other), chance, ".2f"


def across_games(groups: Sequence[Group]) -> Table:
    caption = (
        "Seeds is the fewest that a game has. IQM is the interquartile mean of human-normalised "
        "scores, over that many from each game. P is the probability of improvement in a random "
        "game, over all seeds. The intervals come from a stratified bootstrap, which is far too "
        "narrow with few seeds, so no verdict rests on them."
    )
    columns = ["games", "data", "protocol", "measure", "seeds", "value", *INTERVAL]
    table = Table("across-games", "Across games", caption, columns)
    for suite in suites(groups):
        c = suite[0].conditions
        about: list[Cell] = ["; ".join(group.name for group in suite), c["source"], c["protocol"]]
        for measure, seeds, estimate, style in _aggregates(suite):
            table.rows.append([*about, measure, seeds, *_numbers(estimate, style)])
    return table


def runs(groups: Sequence[Group]) -> Table:
    table = Table("runs", "Runs", "Every score above.", ["run", "on", "method", "seed", "score"])
    for group in groups:
        for arm in group.arms:
            table.rows += [
                [r.run, group.name, arm.name, r.seed, Number(r.score, _style(group))]
                for r in arm.records
            ]
    return table
