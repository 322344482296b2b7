"""The figures: scores, their differences and trends, learning curves, and a few diagnostics."""

import io
import itertools
import math
import textwrap
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from dt_cnt.cnt.recipe import METHODS
from dt_cnt.runs import score_name
from dt_cnt.studies.report import stats
from dt_cnt.studies.report.pooling import Arm, Group, group_by
from dt_cnt.studies.report.records import ESTIMATED, Record
from dt_cnt.studies.report.stats import Estimate
from dt_cnt.studies.report.tables import cell_text
from dt_cnt.studies.report.trends import Trend
from dt_cnt.studies.report.verdicts import Test

COLUMNS, PANELS = 3, 12  # the most that one picture has
LEGEND_WIDTH = 60  # characters
BELOW_PANEL = 0.5, -0.2  # where a legend covers no curve
COLOURS = ("#0072B2", "#999999", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
STYLE = {
    "text.parse_math": False,
    "font.size": 9,
    "legend.frameon": False,
    "pdf.fonttype": 42,  # journals refuse Type 3
    "axes.spines.top": False,
    "axes.spines.right": False,
}
Curve = dict[float, float]


class Picture(NamedTuple):
    name: str  # of its files
    png: bytes
    pdf: bytes


class Plot(NamedTuple):
    """One kind of figure. It takes several pictures if it has many panels."""

    title: str
    caption: str
    pictures: list[Picture]


def _new_panel(pages: list[Figure], title: str) -> Axes:
    """Add a panel to the last page, or to a new one if that is full. `_render` arranges them."""
    if not pages or len(pages[-1].axes) == PANELS:
        pages.append(Figure(layout="constrained"))
    axes = pages[-1].add_subplot()
    axes.set_title(textwrap.fill(cell_text(title), 36, max_lines=4), fontsize=9, weight="bold")
    return axes


def _curves(records: Iterable[Record], key: str, factor: float = 1) -> list[Curve]:
    """Return a metric as a function of the update, for each run that logged it."""
    runs = ([line for line in record.metrics if key in line] for record in records)
    return [{line["update"]: factor * line[key] for line in lines} for lines in runs if lines]


def _draw(axes: Axes, curves: list[Curve], label: str, colour: object, faint: bool = True) -> None:
    """Draw a faint line for each seed, and their mean at the x values that all of them have."""
    if faint:
        for curve in curves:
            xs, ys = zip(*sorted(curve.items()), strict=True)
            axes.plot(xs, ys, ".-", color=colour, alpha=0.25, lw=0.7, ms=3)
    if curves and (shared := sorted(set(curves[0]).intersection(*curves))):
        means = [np.mean([curve[x] for curve in curves]) for x in shared]
        axes.plot(shared, means, ".-", color=colour, label=cell_text(label))


def _colours(arms: Iterable[Arm]) -> dict[str, str]:
    """Assign colours to arms. An arm that is named after a method always gets the same one."""
    names = list(dict.fromkeys([*METHODS, *(arm.name for arm in arms)]))
    return {name: COLOURS[place % len(COLOURS)] for place, name in enumerate(names)}


def _unit(group: Group) -> str:
    if not group.game:
        return "accuracy, %"
    return "estimated score" if group.game.endswith(ESTIMATED) else "raw score"


def _bars(estimates: Sequence[Estimate]) -> np.ndarray:
    """Return how far each interval reaches down and up (2, N)."""
    ends = np.array([(low, high) for _, low, high in estimates], float)  # None becomes NaN
    return np.asarray(np.abs(ends.T - [estimate.value for estimate in estimates]))


def _name_rows(axes: Axes, names: Sequence[str]) -> None:
    """Label the rows at y = 0, -1, -2, ..."""
    labels = [textwrap.fill(cell_text(name), 24, max_lines=3) for name in names]
    axes.set_yticks(range(0, -len(names), -1), labels, fontsize=7)
    axes.set_ylim(0.5 - len(names), 0.5)
    axes.locator_params(axis="x", nbins=4)


def _scores(pages: list[Figure], groups: Iterable[Group]) -> None:
    for group in groups:
        axes, colours = _new_panel(pages, group.name), _colours(group.arms)
        for place, arm in enumerate(group.arms):
            mean, colour = stats.mean(arm.scores), colours[arm.name]
            if (count := len(arm.scores)) > 1:
                axes.plot(arm.scores, [-place - 0.15] * count, ".", color=colour, alpha=0.4)
            axes.errorbar(mean.value, -place, xerr=_bars([mean]), fmt="o", color=colour)
        _name_rows(axes, [arm.name for arm in group.arms])
        axes.set_xlabel(_unit(group))


def _differences(pages: list[Figure], tests: Sequence[Test]) -> None:
    for members in group_by(tests, lambda test: test.group):
        group = members[0].group
        axes, colours = _new_panel(pages, group.name), _colours(group.arms)
        for place, test in enumerate(members):
            gap, colour = test.result.difference, colours[test.arm.name]
            fill = colour if test.result.detected else "white"
            axes.errorbar(gap.value, -place, xerr=_bars([gap]), fmt="o", color=colour, mfc=fill)
        _name_rows(axes, [f"{test.arm.name} vs {test.control.name}" for test in members])
        axes.axvline(0, color="black", lw=0.7)
        axes.set_xlabel(f"difference in {_unit(group)}")


def _trend(pages: list[Figure], trend: Trend, gains: bool) -> Axes:
    axes, colours = _new_panel(pages, trend.group.name), _colours(trend.group.arms)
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
    return axes


def _trends(pages: list[Figure], trends: Iterable[Trend]) -> None:
    for trend in trends:
        _trend(pages, trend, gains=False)
        if trend.reference and any(p.gain for line in trend.lines.values() for p in line.values()):
            axes = _trend(pages, trend, gains=True)
            axes.axhline(0, color="black", lw=0.7)
            axes.set_ylabel(cell_text(f"gain over {trend.reference.name}"))


def _unfinished(pages: list[Figure], records: Iterable[Record]) -> None:
    for members in group_by(records, lambda record: record.subject):
        for key in ("loss", "heldout_loss", "sample_accuracy"):
            if _curves(members, key):
                axes = _new_panel(pages, members[0].subject)
                for record, colour in zip(members, itertools.cycle(COLOURS)):
                    _draw(axes, _curves([record], key), record.run[-LEGEND_WIDTH:], colour, False)
                axes.set(xlabel="updates", ylabel=key)


def _has_line(curves: dict[Arm, list[Curve]]) -> bool:
    return any(len(curve) > 1 for seeds in curves.values() for curve in seeds)


def _by_arm(
    pages: list[Figure], group: Group, curves: dict[Arm, list[Curve]], x: str, y: str
) -> Axes | None:
    """Add a panel with each arm's curves, unless none of them has two points."""
    if not _has_line(curves):
        return None
    axes, colours = _new_panel(pages, group.name), _colours(group.arms)
    for arm, seeds in curves.items():
        _draw(axes, seeds, arm.name, colours[arm.name])
    axes.set(xlabel=x, ylabel=y)
    return axes


def _score_curves(group: Group) -> dict[Arm, list[Curve]]:
    """Return each run's score during training: its accuracy, its return or its estimated return."""
    curves = {}
    for arm in group.arms:
        if not group.game:
            curves[arm] = _curves(arm.records, "sample_accuracy", 100)
        elif group.game.endswith(ESTIMATED):
            curves[arm] = _curves(arm.records, "estimate")
        else:
            first_target = next(iter(arm.records[0].by_target), None)
            curves[arm] = _curves(arm.records, score_name(first_target))
    return curves


def _learning(pages: list[Figure], groups: Iterable[Group]) -> None:
    for group in groups:
        _by_arm(pages, group, _score_curves(group), "updates", _unit(group))


def _held_out(pages: list[Figure], groups: Iterable[Group]) -> None:
    for group in (group for group in groups if not _has_line(_score_curves(group))):
        losses = {arm: _curves(arm.records, "heldout_loss") for arm in group.arms}
        _by_arm(pages, group, losses, "updates", "held-out loss")


def _targets(pages: list[Figure], groups: Iterable[Group]) -> None:
    for group in (group for group in groups if group.game):
        unit = group.conditions.get("target unit", "raw")  # estimates count raw rewards
        runs = {arm: [record.by_target for record in arm.records] for arm in group.arms}
        curves = {arm: [curve for curve in runs[arm] if None not in curve] for arm in runs}
        axes = _by_arm(pages, group, curves, f"target return, {unit}", _unit(group))
        if axes and unit == "raw":
            targets = [x for seeds in curves.values() for curve in seeds for x in curve]
            ends = [min(targets), max(targets)]
            axes.plot(ends, ends, "k:", lw=1, label="the target")


def _levels(pages: list[Figure], groups: Iterable[Group]) -> None:
    for title, arm in ((f"{g.name}: {arm.name}", arm) for g in groups for arm in g.arms):
        names = {key for record in arm.records for line in record.metrics for key in line}
        if keys := sorted(key for key in names if key.startswith("hinted_accuracy@")):
            axes = _new_panel(pages, title)
            for key in keys:
                level = key.partition("@")[2]
                colour = mpl.colormaps["viridis"](0.9 - 0.8 * float(level))
                _draw(axes, _curves(arm.records, key, 100), f"hint at t = {level}", colour, False)
            _draw(axes, _curves(arm.records, "sample_accuracy", 100), "no hint", "black", False)
            axes.set(xlabel="updates", ylabel="accuracy, %")


def _render(page: Figure) -> tuple[bytes, bytes]:
    """Return a PNG and a PDF. Neither has a date, so equal results give equal files."""
    columns = 2 if len(page.axes) == 4 else min(len(page.axes), COLUMNS)
    rows, png, pdf = math.ceil(len(page.axes) / columns), io.BytesIO(), io.BytesIO()
    labelled_rows = max(len(axes.get_yticks()) for axes in page.axes)
    page.set_size_inches(3.8 * columns, max(3.3, 0.3 * labelled_rows) * rows)
    grid = page.add_gridspec(rows, columns, hspace=0.06)
    for place, axes in enumerate(page.axes):
        axes.set_subplotspec(grid[place])
        if labels := axes.get_legend_handles_labels()[1]:
            fitting = max(LEGEND_WIDTH // (max(map(len, labels)) + 8), 1)
            axes.legend(loc="upper center", bbox_to_anchor=BELOW_PANEL, ncols=fitting, fontsize=7)
    page.draw_without_rendering()
    page.set_layout_engine("none")  # reuse the layout, which is slow to compute
    page.savefig(png, format="png", dpi=110, bbox_inches="tight", metadata={"Software": None})
    page.savefig(pdf, format="pdf", bbox_inches="tight", metadata={"CreationDate": None})
    return png.getvalue(), pdf.getvalue()


@mpl.rc_context(STYLE)  # type: ignore[arg-type]
def draw_all(
    groups: list[Group], tests: list[Test], trends: list[Trend], unfinished: list[Record]
) -> list[Plot]:
    seeds = "Faint lines are single seeds, and bold lines are their mean."
    scores = (
        "Final models. Small points are single seeds, and bars are 95% intervals of their mean."
    )
    learning = f"The score during training. An accuracy is on a sample of the test set. {seeds}"
    held_out = (
        "These runs were scored only at their end, and held-out loss is a poor guide to the score. "
        f"To get a curve of the score, train with --eval-every N. {seeds}"
    )
    filled = "Bars are 95% intervals. A filled point is significant after Holm's correction."
    levels = (
        "Means over seeds, on a sample of the test set. A hint is made from the label, so only the "
        "black line is a real test accuracy."
    )
    kinds: list[tuple[str, str, str, Callable[..., None], Any]] = [
        ("scores", "Scores", scores, _scores, groups),
        ("differences", "Differences", filled, _differences, tests),
        ("by", "By setting", "Means and gains, with 95% intervals.", _trends, trends),
        ("learning", "Learning curves", learning, _learning, groups),
        ("targets", "Achieved against target return", f"Final models. {seeds}", _targets, groups),
        ("noise-levels", "Accuracy by noise level", levels, _levels, groups),
        ("held-out", "Held-out loss", held_out, _held_out, groups),
        ("unfinished", "Unfinished runs", "No table includes these runs.", _unfinished, unfinished),
    ]
    plots = []
    for name, title, caption, draw, data in kinds:
        pages: list[Figure] = []
        draw(pages, data)
        pictures = [
            Picture(f"{name}-{number}" if number > 1 else name, *_render(page))
            for number, page in enumerate(pages, 1)
        ]
        plots += [Plot(title, caption, pictures)] if pictures else []
    return plots
