"""Putting a report together, and writing its files."""

import base64
import re
from collections.abc import Sequence
from pathlib import Path

import jinja2

from dt_cnt.errors import UserError
from dt_cnt.files import atomic
from dt_cnt.studies.report import figures, findings, trends, verdicts
from dt_cnt.studies.report.pooling import beside_targets, check_control, pool, without_repeats
from dt_cnt.studies.report.records import read_runs
from dt_cnt.studies.report.tables import Table, is_best, markdown_text, shown

FIGURE = re.compile(r"report-(differences|by|learning|targets|noise-levels|unfinished)(-\d+)?\.p..")


def write_report(
    folders: Sequence[Path], out: Path, control: str | None = None, by: Sequence[str] = ()
) -> str:
    """Write files whose names start with `report`. Return what to tell the user."""
    if out.exists() and not out.is_dir():
        raise UserError(f"--out {out} is a file. Name a folder.")
    found = read_runs(folders)
    if not found.records and not found.left_out:
        raise UserError(f"There is no run folder in {', '.join(map(str, folders))}.")
    records, repeats = without_repeats(beside_targets(found.records))
    keys = [trends.setting(key, records) for key in by]
    groups = pool(records, control, keys)
    check_control(groups, control)
    lines = [trend for key in dict.fromkeys(keys) for trend in trends.trends(key, records, control)]
    tests = verdicts.run_tests(groups, control)
    verdict = verdicts.in_words(groups, tests, control) + verdicts.unscored(
        "Diverged runs", found.diverged
    )
    verdict += verdicts.unscored("Runs whose estimate was declined", found.declined)
    left_out = Table("left-out", "Left out", "These runs count nowhere.", ["run", "reason"])
    left_out.rows += [list(row) for row in found.left_out + repeats]
    summary, runs = findings.by_arm(groups), findings.runs(groups)
    every = [summary, findings.atari_scores(groups), findings.gym_scores(groups)]
    every += [findings.estimates(groups), findings.vision_scores(groups)]
    every += [verdicts.table(tests), findings.across_games(groups, control)]
    every += [trends.table(lines), left_out]
    tables = [table for table in every if table.rows]
    pictures = list(figures.draw_all(groups, tests, lines, found.unfinished))

    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    page = jinja2.Environment(loader=loader, autoescape=True).get_template("page.html")
    parts = {"verdict": verdict, "tables": tables, "pictures": pictures, "runs": runs}
    markdown = [f"{markdown_text(verdict)}\n", *(table.markdown() for table in tables)]
    markdown += [
        f"## {p.title}\n\n{p.caption}\n\n![{p.title}](report-{p.name}.png)\n" for p in pictures
    ]
    texts = {
        ".html": page.render(parts, shown=shown, is_best=is_best, base64=base64.b64encode),
        ".md": "\n".join(markdown),
        ".tex": "\n".join(table.latex() for table in [*tables, runs] if table.rows),
        "-summary.tex": summary.latex() if summary.rows else "",
    }
    files = {suffix: text.encode() for suffix, text in texts.items()}
    # Empty tables too, so that none is left from an earlier report.
    curves = findings.curves(groups, found.unfinished)
    files |= {f"-{table.name}.csv": table.csv().encode() for table in [*every, runs, curves]}
    files |= {f"-{picture.name}.png": picture.png for picture in pictures}
    files |= {f"-{picture.name}.pdf": picture.pdf for picture in pictures}
    for suffix, content in files.items():
        with atomic(out / f"report{suffix}") as temporary:
            temporary.write_bytes(content)
    for stale in out.iterdir():  # an earlier report's figure would pass for this one's
        if FIGURE.fullmatch(stale.name) and stale.name.removeprefix("report") not in files:
            stale.unlink()
    notices = [f"Left out {shown(run)}: {shown(reason)}" for run, reason in left_out.rows]
    counted = len({record.run for record in records})
    wrote = f"Wrote {out / 'report.html'} with Markdown, LaTeX and CSV. Runs counted: {counted:,}."
    return "\n".join([*notices, shown(verdict), *map(shown, map(verdicts.line, tests)), wrote])
