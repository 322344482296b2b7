"""The figures: learning curves, achieved against target return, accuracy by noise level."""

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

from dt_cnt.experiments.report.pooling import METHODS, Arm, Group
from dt_cnt.experiments.report.tables import shown

COLUMNS, PANELS = 3, 12  # of one picture
LEGEND_WIDTH = 60  # characters
COLOURS = ("#0072B2", "#999999", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
STYLE = {
    "text.parse_math": False,
    "font.size": 9,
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


def _curves(arm: Arm, key: str, factor: float = 1) -> list[Curve]:
    lines = (record.metrics for record in arm.records)
    return [{line["update"]: factor * line[key] for line in run if key in line} for run in lines]


def _draw(axes: Axes, curves: list[Curve], label: str, colour: object, faint: bool = True) -> None:
    """Draw each seed faintly, and their mean where all that have a curve have a value."""
    curves, values = list(filter(None, curves)), defaultdict(list)
    for curve in curves:
        if faint:
            axes.plot(
                *zip(*sorted(curve.items()), strict=True),
                ".-",
                color=colour,
                alpha=0.25,
                lw=0.7,
                ms=3,
            )
        for x, y in curve.items():
            values[x].append(y)
    if shared := sorted(x for x in values if len(values[x]) == len(curves)):
        means = [np.mean(values[x]) for x in shared]
        axes.plot(shared, means, ".-", color=colour, label=shown(label))


def _by_arm(group: Group, of: Callable[[Arm], list[Curve]], x: str, y: str, axes: Axes) -> None:
    others = iter(range(len(METHODS), 10**6))
    for arm in group.arms:  # a plain method has the same colour everywhere
        number = METHODS.index(arm.name) if arm.name in METHODS else next(others)
        _draw(axes, of(arm), arm.name, COLOURS[number % len(COLOURS)])
    axes.set(xlabel=x, ylabel=y)


def _has_line(group: Group, of: Callable[[Arm], list[Curve]]) -> bool:
    return any(len(curve) > 1 for arm in group.arms for curve in of(arm))


def _learning(groups: Iterable[Group]) -> Iterator[Panel]:
    for group in groups:
        measures = {"accuracy, %": partial(_curves, key="sample_accuracy", factor=100)}
        if group.game:
            measures = {
                "held-out loss": partial(_curves, key="heldout_loss"),
                "score in training": partial(_curves, key=f"score@{group.conditions['target']:g}"),
            }
        for label, of in measures.items():
            if _has_line(group, of):
                yield group.name, partial(_by_arm, group, of, "updates", label)


def _targets(groups: Iterable[Group]) -> Iterator[Panel]:
    def of(arm: Arm) -> list[Curve]:
        return [record.by_target for record in arm.records]

    def draw(group: Group, axes: Axes) -> None:
        unit = group.conditions["target unit"]
        _by_arm(group, of, f"target return, {unit}", "raw score", axes)
        if unit == "raw":
            ends = [f(x for arm in group.arms for c in of(arm) for x in c) for f in (min, max)]
            axes.plot(ends, ends, "k:", lw=1, label="the target")

    return ((group.name, partial(draw, group)) for group in groups if _has_line(group, of))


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
    """Put it below the panel, where it covers no curve, in as many columns as fit."""
    if labels := axes.get_legend_handles_labels()[1]:
        columns = max(LEGEND_WIDTH // (max(map(len, labels)) + 8), 1)
        axes.legend(
            loc="upper center", bbox_to_anchor=(0.5, -0.2), ncols=columns, frameon=False, fontsize=7
        )


def _png(panels: Sequence[Panel]) -> bytes:
    columns = 2 if len(panels) == 4 else min(len(panels), COLUMNS)
    rows, file = -(-len(panels) // columns), io.BytesIO()
    with mpl.rc_context(STYLE):  # type: ignore[arg-type]
        figure = Figure((3.8 * columns, 3.3 * rows), layout="constrained")
        for place, (title, draw) in enumerate(panels, 1):
            axes = figure.add_subplot(rows, columns, place)
            draw(axes)
            axes.set_title(textwrap.fill(shown(title), 44, max_lines=4), fontsize=9)
            _legend(axes)
        figure.savefig(file, format="png", dpi=110, metadata={"Software": None})
    return file.getvalue()


def draw_all(groups: Sequence[Group]) -> Iterator[Picture]:
    seeds = "Faint lines are seeds, and bold ones their mean."
    measured = "Measured with no hint. Accuracy is on a sample, so it can differ from the table's."
    kinds = [
        ("learning", "Learning curves", f"{measured} {seeds}", _learning),
        ("targets", "Achieved against target return", f"The final models. {seeds}", _targets),
        (
            "noise-levels",
            "Accuracy by noise level",
            "Means over seeds, on a sample of the test set. A hint is made from the label, so only "
            "the black line is a result.",
            _levels,
        ),
    ]
    for name, title, caption, find in kinds:
        panels = list(find(groups))
        for page, first in enumerate(range(0, len(panels), PANELS), 1):
            png = _png(panels[first : first + PANELS])
            yield Picture(f"{name}-{page}" if first else name, title, caption, png)
