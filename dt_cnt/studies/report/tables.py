"""A report's table, written as Markdown, CSV or LaTeX, with its text escaped for each."""

import csv
import io
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

INTERVAL = ["95% low", "95% high"]
PAGE_ROWS = 45  # a LaTeX table cannot break across pages, so a longer one is split
RULES = r"\toprule", r"\midrule", r"\bottomrule"
_LATEX_NAMES = "backslash", "asciitilde", "asciicircum", "less", "greater", "bar"
_LATEX = str.maketrans(
    {char: "\\" + char for char in "&%$#_{}"}
    # In braces, these form no ligature and are not read as an option of the \\ before them.
    | {char: f"{{{char}}}" for char in "[]*-`'"}
    | {char: f"\\text{name}{{}}" for char, name in zip("\\~^<>|", _LATEX_NAMES, strict=True)}
)


class Number(NamedTuple):
    value: float
    style: str  # a format specification; CSV ignores it and has every digit


class Score(NamedTuple):
    mean: float
    std: float | None
    style: str
    best: bool  # the highest in its row, which is printed in bold


Cell = str | int | Number | Score | None


def numbers(values: Iterable[float | None], style: str) -> list[Cell]:
    return [None if value is None else Number(value, style) for value in values]


def is_best(cell: Cell) -> bool:
    return isinstance(cell, Score) and cell.best


def cell_text(cell: Cell) -> str:
    if isinstance(cell, Score):
        return " ± ".join(format(part, cell.style) for part in cell[:2] if part is not None)
    if isinstance(cell, Number):
        return format(cell.value, cell.style)
    text = "" if cell is None else str(cell)
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def markdown_text(cell: Cell) -> str:
    text = re.sub(r"[\\`*_\[\]<>|~&$#]", r"\\\g<0>", cell_text(cell))
    return f"**{text}**" if is_best(cell) else text


def _csv_cell(cell: Cell) -> object:
    if isinstance(cell, Number):
        return cell.value
    text = cell_text(cell)
    formula = isinstance(cell, str) and text.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{text}" if formula else text  # so that a spreadsheet does not run it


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
        rows = [map(_csv_cell, self.columns), *(map(_csv_cell, row) for row in self.rows)]
        csv.writer(text, lineterminator="\n").writerows(rows)
        return text.getvalue()

    def latex(self) -> str:
        def text(cell: Cell) -> str:
            if isinstance(cell, Number | Score):
                digits = cell_text(cell).replace("-", "$-$").replace("±", r"$\pm$")
                return rf"\textbf{{{digits}}}" if is_best(cell) else digits
            return cell_text(cell).translate(_LATEX)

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
