"""`dt-cnt report --by`: the score as a function of a numeric setting."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from dt_cnt import config, tasks
from dt_cnt.errors import UserError
from dt_cnt.studies.report import stats
from dt_cnt.studies.report.pooling import Arm, Group, group_by, pool
from dt_cnt.studies.report.records import Record
from dt_cnt.studies.report.stats import Estimate
from dt_cnt.studies.report.tables import INTERVAL, Cell, Number, Table, numbers

FOLLOW_THE_DATA = ("data", "target")  # these task entries change with the amount of data


class TrendPoint(NamedTuple):
    seeds: int
    score: Estimate
    gain: Estimate | None  # over the reference arm, at the same value of the setting


class Trend(NamedTuple):
    key: str
    group: Group
    reference: Arm | None  # the control, or else the baseline
    lines: dict[Arm, dict[float, TrendPoint]]


def setting_key(given: str, records: Sequence[Record]) -> str:
    """Return the dotted key of a setting or a flag."""
    aliases = {k: v for task in tasks.TASKS for k, v in tasks.TASKS[task].aliases.items()}
    key = given.removeprefix("--").replace("-", "_")
    known = {name for record in records for name in (*record.settings, *record.task)}
    if known:
        config.check_names([aliases.get(key, key)], sorted(known), " for --by")
    return aliases.get(key, key)


def _without(key: str, records: Sequence[Record]) -> Iterator[Record]:
    """Move the setting into `sizes`, and drop any name that belongs to just one of its values."""
    valued = []
    for record in records:
        value = (record.settings | record.task).get(key)
        value = record.sizes.get(key) if value is None else value
        if isinstance(value, int | float):
            valued.append((record, float(value)))
    names = {name for record, _ in valued for name in record.names}
    shared_names = {name for name in names if len({x for r, x in valued if name in r.names}) > 1}
    for record, x in valued:
        ignored = (key, *FOLLOW_THE_DATA) if key in record.task else (key,)
        task = {k: "any" if k in ignored else v for k, v in record.task.items()}
        settings = {k: v for k, v in record.settings.items() if k != key}
        its_names = tuple(name for name in record.names if name in shared_names)
        yield replace(record, task=task, settings=settings, names=its_names, sizes={key: x})


def trends(key: str, records: Sequence[Record], control: str | None) -> list[Trend]:
    def scores(arm: Arm) -> dict[float, list[float]]:
        alike = group_by(arm.records, lambda record: record.sizes[key])
        return {same[0].sizes[key]: [record.score for record in same] for same in alike}

    results = []
    for group in pool(_without(key, records), control):
        controls = [arm for arm in group.arms if arm.is_control]
        baselines = [arm for arm in group.arms if arm.kind == "baseline"]
        reference = next(iter(controls or baselines[: len(baselines) == 1]), None)
        against = scores(reference) if reference else {}
        lines: dict[Arm, dict[float, TrendPoint]] = {arm: {} for arm in group.arms}
        for arm in group.arms:
            for x, sample in sorted(scores(arm).items()):
                paired = arm is not reference and x in against
                gain = stats.welch(sample, against[x])[0] if paired else None
                lines[arm][x] = TrendPoint(len(sample), stats.mean(sample), gain)
        if any(len(line) > 1 for line in lines.values()):
            results.append(Trend(key, group, reference, lines))
    if records and not results:
        raise UserError(f"--by {key}: no arm was run with two numeric values of that setting.")
    return results


def table(results: Sequence[Trend]) -> Table:
    caption = "Gain is the difference from the control or baseline, with Welch's 95% interval."
    columns = ["on", "setting", "value", "method", "seeds", "mean", *INTERVAL]
    rows = []
    for trend in results:
        style = trend.group.style
        for arm, line in trend.lines.items():
            for x, point in line.items():
                labels: list[Cell] = [trend.group.name, trend.key, Number(x, ",g"), arm.name]
                gain = numbers(point.gain or [None] * 3, f"+{style}")
                rows.append([*labels, point.seeds, *numbers(point.score, style), *gain])
    return Table("by", "By setting", caption, [*columns, "gain", "gain low", "gain high"], rows)
