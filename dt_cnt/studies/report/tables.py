"""A table, and its Markdown, CSV and LaTeX. In each, text stays text."""

import csv
import io
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

INTERVAL = ["95% low", "95% high"]
PAGE_ROWS = 45  # of a LaTeX table, which cannot break across pages
RULES = r"\toprule", r"\midrule", r"\bottomrule"
_LATEX = str.maketrans(
    {char: "\\" + char for char in "&%$#_{}"}
    | {char: f"{{{char}}}" for char in "[]*-`'"}  # no option of the \\ before, and no ligature
    | {
        char: f"\\text{name}{{}}"
        for char, name in {
            "\\": "backslash",
            "~": "asciitilde",
            "^": "asciicircum",
            "<": "less",
            ">": "greater",
            "|": "bar",
        }.items()
    }
)


class Number(NamedTuple):
    value: float
    style: str  # how people see it; CSV has every digit


class Score(NamedTuple):
    mean: float
    deviation: float | None
    style: str
    best: bool  # of its row, and so in bold


Cell = str | int | Number | Score | None


def numbers(values: Iterable[float | None], style: str) -> list[Cell]:
    return [None if value is None else Number(value, style) for value in values]


def is_best(cell: Cell) -> bool:
    return isinstance(cell, Score) and cell.best


def shown(cell: Cell) -> str:
    if isinstance(cell, Score):
        return " ± ".join(format(part, cell.style) for part in cell[:2] if part is not None)
    if isinstance(cell, Number):
        return format(cell.value, cell.style)
    text = "" if cell is None else str(cell)
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def markdown_text(cell: Cell) -> str:
    text = re.sub(r"[\\`*_\[\]<>|~&$#]", r"\\\g<0>", shown(cell))
    return f"**{text}**" if is_best(cell) else text


def _csv_cell(cell: Cell) -> object:
    if isinstance(cell, Number):
        return cell.value
    text = shown(cell)
    formula = isinstance(cell, str) and text.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{text}" if formula else text


@dataclass
class Table:
    name: str  # of its CSV file
    title: str
    caption: str
    columns: list[str]
    rows: list[list[Cell]] = field(default_factory=list)

    def visible(self) -> list[tuple[str, bool, list[Cell]]]:
        """Return each column that is not empty: its name, whether it has numbers, its cells."""
        return [
            (name, not any(isinstance(cell, str) for cell in cells), cells)
            for name, *cells in zip(self.columns, *self.rows, strict=True)
            if any(cell is not None for cell in cells)
        ]

    def markdown(self) -> str:
        columns = [
            [markdown_text(name), "---:" if numeric else "---", *map(markdown_text, cells)]
            for name, numeric, cells in self.visible()
        ]
        lines = [f"| {' | '.join(row)} |" for row in zip(*columns, strict=True)]
        return "\n".join([f"## {self.title}", "", self.caption, "", *lines, ""])

    def csv(self) -> str:
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerows(
            [map(_csv_cell, self.columns), *(map(_csv_cell, row) for row in self.rows)]
        )
        return text.getvalue()

    def latex(self) -> str:
        def text(cell: Cell) -> str:
            if isinstance(cell, Number | Score):
                digits = shown(cell).replace("-", "$-$").replace("±", r"$\pm$")
                return rf"\textbf{{{digits}}}" if is_best(cell) else digits
            return shown(cell).translate(_LATEX)

        visible = self.visible()
        columns = [[text(name), *map(text, cells)] for name, _, cells in visible]
        head, *rows = (" & ".join(row) + r" \\" for row in zip(*columns, strict=True))
        title = text(self.title)
        caption = f"{title}{'.' if title[-1].isalnum() else ''} {text(self.caption)}"
        alignment = "".join("r" if numeric else "l" for _, numeric, _ in visible)
        lines = []
        for first in range(0, len(rows), PAGE_ROWS):
            if first:
                lines.append(r"\clearpage")  # LaTeX holds only so many unplaced tables
                caption = f"{title}, continued"
            lines += [
                r"\begin{table}[htbp]\centering\footnotesize",
                r"\providecommand{\resizebox}[3]{#3}% graphicx shrinks a wide table to fit",
                *(rf"\providecommand{{{rule}}}{{\hline}}% without booktabs" for rule in RULES),
                rf"\caption{{{caption}}}\smallskip",
                r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
                rf"\begin{{tabular}}{{{alignment}}}",
                *(RULES[0], head, RULES[1], *rows[first : first + PAGE_ROWS], RULES[2]),
                r"\end{tabular}}",
                "\\end{table}\n",
            ]
        return "\n".join(lines)
