"""Putting a report together, and writing its files."""

import base64
from collections.abc import Sequence
from pathlib import Path

import jinja2

from dt_cnt.errors import UserError
from dt_cnt.experiments.report import figures, findings
from dt_cnt.experiments.report.pooling import pool
from dt_cnt.experiments.report.records import read_runs
from dt_cnt.experiments.report.tables import Table, markdown_text, shown
from dt_cnt.files import atomic


def write_report(folders: Sequence[Path], out: Path) -> str:
    """Write files whose names start with `report`. Return what to tell the user."""
    if out.exists() and not out.is_dir():
        raise UserError(f"--out {out} is a file. Name a folder.")
    records, unusable = read_runs(folders)
    if not records and not unusable:
        raise UserError(f"There is no run folder in {', '.join(map(str, folders))}.")
    groups, repeats = pool(records)
    left_out = Table("left-out", "Left out", "These runs count nowhere.", ["run", "reason"])
    left_out.rows += [list(row) for row in unusable + repeats]
    comparisons, verdict = findings.comparisons(groups)
    scores = findings.atari_scores(groups), findings.vision_scores(groups)
    every = [*scores, comparisons, findings.across_games(groups), left_out]
    tables, runs = [table for table in every if table.rows], findings.runs(groups)
    pictures = list(figures.draw_all(groups))

    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    page = jinja2.Environment(loader=loader, autoescape=True).get_template("page.html")
    parts = {"verdict": verdict, "tables": tables, "pictures": pictures, "runs": runs}
    markdown = [f"{markdown_text(verdict)}\n", *(table.markdown() for table in tables)]
    markdown += [
        f"## {p.title}\n\n{p.caption}\n\n![{p.title}](report-{p.name}.png)\n" for p in pictures
    ]
    texts = {
        ".html": page.render(parts, shown=shown, base64=base64.b64encode),
        ".md": "\n".join(markdown),
        ".tex": "\n".join(table.latex() for table in [*tables, runs] if table.rows),
    }
    files = {suffix: text.encode() for suffix, text in texts.items()}
    # Empty tables too, so that none is left from an earlier report.
    files |= {f"-{table.name}.csv": table.csv().encode() for table in [*every, runs]}
    files |= {f"-{picture.name}.png": picture.png for picture in pictures}
    for suffix, content in files.items():
        with atomic(out / f"report{suffix}") as temporary:
            temporary.write_bytes(content)
    notices = [f"Left out {shown(run)}: {shown(reason)}" for run, reason in left_out.rows]
    counted = len({record.run for record in records}) - len(repeats)
    wrote = f"Wrote {out / 'report.html'} with Markdown, LaTeX and CSV. Runs counted: {counted:,}."
    return "\n".join([*notices, shown(verdict), wrote])
