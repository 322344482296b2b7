"""The figures: differences, trends, learning curves, returns by target, accuracy by noise level."""

import io
import textwrap
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from dt_cnt.cnt.recipe import METHODS
from dt_cnt.runs import score_name
from dt_cnt.studies.report.pooling import Arm, Group, group_by
from dt_cnt.studies.report.records import Record
from dt_cnt.studies.report.stats import Estimate
from dt_cnt.studies.report.tables import cell_text
from dt_cnt.studies.report.trends import Trend
from dt_cnt.studies.report.verdicts import Test

COLUMNS, PANELS = 3, 12  # the most that one picture has
LEGEND_WIDTH = 60  # characters
COLOURS = ("#0072B2", "#999999", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
STYLE = {
    "text.parse_math": False,
    "font.size": 9,
    "pdf.fonttype": 42,  # journals refuse Type 3
    "axes.spines.top": False,
    "axes.spines.right": False,
}
Curve = dict[float, float]
Panel = tuple[str, Callable[[Axes], None]]


class Picture(NamedTuple):
    name: str
    title: str
    caption: str
    png: bytes
    pdf: bytes


def _curves(arm: Arm, key: str, factor: float = 1) -> list[Curve]:
    lines = (record.metrics for record in arm.records)
    return [{line["update"]: factor * line[key] for line in run if key in line} for run in lines]


def _draw(axes: Axes, curves: list[Curve], label: str, colour: object, faint: bool = True) -> None:
    """Draw a faint line for each seed, and their mean at the x values that all of them have."""
    curves, values = list(filter(None, curves)), defaultdict(list)
    for curve in curves:
        if faint:
            xs, ys = zip(*sorted(curve.items()), strict=True)
            axes.plot(xs, ys, ".-", color=colour, alpha=0.25, lw=0.7, ms=3)
        for x, y in curve.items():
            values[x].append(y)
    if shared := sorted(x for x in values if len(values[x]) == len(curves)):
        means = [np.mean(values[x]) for x in shared]
        axes.plot(shared, means, ".-", color=colour, label=cell_text(label))


def _colours(arms: Iterable[Arm]) -> dict[str, str]:
    """Assign colours to arms. An arm that is named after a method always gets the same one."""
    names = list(dict.fromkeys([*METHODS, *(arm.name for arm in arms)]))
    return {name: COLOURS[place % len(COLOURS)] for place, name in enumerate(names)}


def _unit(group: Group) -> str:
    return "raw score" if group.game else "accuracy, %"


def _bars(estimates: Sequence[Estimate]) -> np.ndarray:
    """Return how far each interval reaches down and up (2, N)."""
    ends = np.array([(low, high) for _, low, high in estimates], float)  # None becomes NaN
    return np.asarray(np.abs(ends.T - [estimate.value for estimate in estimates]))


def _differences(tests: Sequence[Test]) -> Iterator[Panel]:
    def draw(members: list[Test], axes: Axes) -> None:
        colours = _colours(members[0].group.arms)
        for place, test in enumerate(members):
            gap, colour = test.result.difference, colours[test.arm.name]
            fill = colour if test.result.detected else "white"
            axes.errorbar(gap.value, -place, xerr=_bars([gap]), fmt="o", color=colour, mfc=fill)
        labels = [cell_text(f"{test.arm.name} vs {test.control.name}")[:60] for test in members]
        axes.set_yticks(range(0, -len(members), -1), labels, fontsize=7)
        axes.axvline(0, color="black", lw=0.7)
        axes.set(xlabel=f"difference in {_unit(members[0].group)}", ylim=(0.5 - len(members), 0.5))

    for members in group_by(tests, lambda test: test.group):
        yield members[0].group.name, partial(draw, members)


def _trends(trends: Iterable[Trend]) -> Iterator[Panel]:
    def draw(trend: Trend, gains: bool, axes: Axes) -> None:
        colours = _colours(trend.group.arms)
        for arm, line in trend.lines.items():
            points = {x: y for x, p in line.items() if (y := p.gain if gains else p.score)}
            if ys := list(points.values()):
                curve, colour = (list(points), [y.value for y in ys]), colours[arm.name]
                axes.errorbar(*curve, _bars(ys), fmt=".-", color=colour, label=cell_text(arm.name))
        xs = sorted({x for line in trend.lines.values() for x in line})
        if xs[0] > 0 and xs[-1] >= 4 * xs[0]:
            axes.set_xscale("log")
            axes.minorticks_off()
        axes.set_xticks(xs, [f"{x:,g}" for x in xs])
        axes.set(xlabel=trend.key, ylabel=_unit(trend.group))
        if gains and trend.reference:
            axes.axhline(0, color="black", lw=0.7)
            axes.set_ylabel(cell_text(f"gain over {trend.reference.name}"))

    for trend in trends:
        yield trend.group.name, partial(draw, trend, False)
        if any(point.gain for line in trend.lines.values() for point in line.values()):
            yield trend.group.name, partial(draw, trend, True)


def _unfinished(records: Iterable[Record]) -> Iterator[Panel]:
    def draw(members: list[Record], key: str, axes: Axes) -> None:
        for place, record in enumerate(members):
            curves = _curves(Arm([record]), key)
            _draw(axes, curves, record.run[-LEGEND_WIDTH:], COLOURS[place % len(COLOURS)], False)
        axes.set(xlabel="updates", ylabel=key)

    for members in group_by(records, lambda record: record.subject):
        for key in ("loss", "heldout_loss", "sample_accuracy"):
            if any(key in line for record in members for line in record.metrics):
                yield members[0].subject, partial(draw, members, key)


def _by_arm(
    group: Group, curves_of: Callable[[Arm], list[Curve]], x: str, y: str, axes: Axes
) -> None:
    colours = _colours(group.arms)
    for arm in group.arms:
        _draw(axes, curves_of(arm), arm.name, colours[arm.name])
    axes.set(xlabel=x, ylabel=y)


def _has_line(group: Group, curves_of: Callable[[Arm], list[Curve]]) -> bool:
    return any(len(curve) > 1 for arm in group.arms for curve in curves_of(arm))


def _scores(arm: Arm) -> list[Curve]:
    return _curves(arm, score_name(next(iter(arm.records[0].by_target), None)))


def _learning(groups: Iterable[Group]) -> Iterator[Panel]:
    for group in groups:
        measures: dict[str, Callable[[Arm], list[Curve]]]
        measures = {"accuracy, %": partial(_curves, key="sample_accuracy", factor=100)}
        if group.game:
            measures = {
                "held-out loss": partial(_curves, key="heldout_loss"),
                "score in training": _scores,
            }
        for label, curves_of in measures.items():
            if _has_line(group, curves_of):
                yield group.name, partial(_by_arm, group, curves_of, "updates", label)


def _targets(groups: Iterable[Group]) -> Iterator[Panel]:
    def curves_of(arm: Arm) -> list[Curve]:
        return [record.by_target for record in arm.records if None not in record.by_target]

    def draw(group: Group, axes: Axes) -> None:
        unit = group.conditions["target unit"]
        _by_arm(group, curves_of, f"target return, {unit}", "raw score", axes)
        if unit == "raw":
            targets = [x for arm in group.arms for curve in curves_of(arm) for x in curve]
            ends = [min(targets), max(targets)]
            axes.plot(ends, ends, "k:", lw=1, label="the target")

    return ((group.name, partial(draw, group)) for group in groups if _has_line(group, curves_of))


def _levels(groups: Iterable[Group]) -> Iterator[Panel]:
    def draw(arm: Arm, keys: list[str], axes: Axes) -> None:
        for key in keys:
            level = key.partition("@")[2]
            colour = mpl.colormaps["viridis"](0.9 - 0.8 * float(level))
            _draw(axes, _curves(arm, key, 100), f"hint at t = {level}", colour, faint=False)
        _draw(axes, _curves(arm, "sample_accuracy", 100), "no hint", "black", faint=False)
        axes.set(xlabel="updates", ylabel="accuracy, %")

    for group in groups:
        for arm in group.arms:
            names = {key for record in arm.records for line in record.metrics for key in line}
            if keys := sorted(key for key in names if key.startswith("hinted_accuracy@")):
                yield f"{group.name}: {arm.name}", partial(draw, arm, keys)


def _legend(axes: Axes) -> None:
    """Put the legend below the panel, where it covers no curve, in as many columns as fit."""
    if labels := axes.get_legend_handles_labels()[1]:
        columns = max(LEGEND_WIDTH // (max(map(len, labels)) + 8), 1)
        axes.legend(
            loc="upper center", bbox_to_anchor=(0.5, -0.2), ncols=columns, frameon=False, fontsize=7
        )


def _render(panels: Sequence[Panel]) -> tuple[bytes, bytes]:
    """Return a PNG and a PDF. Neither has a date, so equal results give equal files."""
    columns = 2 if len(panels) == 4 else min(len(panels), COLUMNS)
    rows, png, pdf = -(-len(panels) // columns), io.BytesIO(), io.BytesIO()
    with mpl.rc_context(STYLE):  # type: ignore[arg-type]
        figure = Figure((3.8 * columns, 3.3 * rows), layout="constrained")
        for place, (title, draw) in enumerate(panels, 1):
            axes = figure.add_subplot(rows, columns, place)
            draw(axes)
            axes.set_title(textwrap.fill(cell_text(title), 36, max_lines=4), fontsize=9)
            _legend(axes)
        figure.draw_without_rendering()
        figure.set_layout_engine("none")  # reuse the layout, which is slow to compute
        figure.savefig(png, format="png", dpi=110, bbox_inches="tight", metadata={"Software": None})
        figure.savefig(pdf, format="pdf", bbox_inches="tight", metadata={"CreationDate": None})
    return png.getvalue(), pdf.getvalue()


def draw_all(
    groups: Sequence[Group],
    tests: Sequence[Test],
    trends: Sequence[Trend],
    unfinished: Sequence[Record],
) -> Iterator[Picture]:
    seeds = "Faint lines are single seeds, and bold lines are their mean."
    learning = f"No label is shown to the model. Accuracy is on a sample of the test set. {seeds}"
    filled = "Bars are 95% intervals. A filled point is significant after Holm's correction."
    levels = (
        "Means over seeds, on a sample of the test set. A hint is made from the label, so only the "
        "black line is a real test accuracy."
    )
    kinds = [
        ("differences", "Differences", filled, _differences(tests)),
        ("by", "By setting", "Means and gains, with 95% intervals.", _trends(trends)),
        ("learning", "Learning curves", learning, _learning(groups)),
        ("targets", "Achieved against target return", f"Final models. {seeds}", _targets(groups)),
        ("noise-levels", "Accuracy by noise level", levels, _levels(groups)),
        ("unfinished", "Unfinished runs", "No table includes these runs.", _unfinished(unfinished)),
    ]
    for name, title, caption, lazy_panels in kinds:
        panels = list(lazy_panels)
        for page, first in enumerate(range(0, len(panels), PANELS), 1):
            files = _render(panels[first : first + PANELS])
            yield Picture(f"{name}-{page}" if first else name, title, caption, *files)
