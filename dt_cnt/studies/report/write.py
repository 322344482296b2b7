"""Building a report: read the runs, group them, test them, and write the tables and figures."""

import base64
import re
from collections.abc import Sequence
from pathlib import Path

import jinja2

from dt_cnt.errors import UserError
from dt_cnt.files import atomic
from dt_cnt.studies.report import figures, findings, trends, verdicts
from dt_cnt.studies.report.pooling import align_targets, check_control, pool, without_repeats
from dt_cnt.studies.report.records import read_runs
from dt_cnt.studies.report.tables import Table, cell_text, is_best, markdown_text

FIGURE = re.compile(
    r"report-(scores|differences|by|learning|targets|noise-levels|held-out|unfinished)(-\d+)?\.p.."
)


def write_report(
    folders: Sequence[Path], out: Path, control: str | None = None, by: Sequence[str] = ()
) -> str:
    """Write files whose names start with `report`. Return the summary to print."""
    if out.exists() and not out.is_dir():
        raise UserError(f"--out {out} is a file. Name a folder.")
    loaded = read_runs(folders)
    if not loaded.records and not loaded.left_out:
        raise UserError(f"There is no run folder in {', '.join(map(str, folders))}.")
    records, repeats = without_repeats(align_targets(loaded.records))
    keys = [trends.setting_key(key, records) for key in by]
    groups = pool(records, control, keys)
    check_control(groups, control)
    by_setting = [t for key in dict.fromkeys(keys) for t in trends.trends(key, records, control)]
    tests = verdicts.run_tests(groups, control)
    verdict = verdicts.in_words(groups, tests, control)
    verdict += verdicts.unscored("Diverged runs", loaded.diverged)
    verdict += verdicts.unscored("Runs whose estimate was declined", loaded.declined)
    left_out = Table("left-out", "Left out", "No result includes these runs.", ["run", "reason"])
    left_out.rows += [list(row) for row in loaded.left_out + repeats]
    summary, runs = findings.by_arm(groups), findings.runs(groups)
    all_tables = [summary, findings.atari_scores(groups), findings.gym_scores(groups)]
    all_tables += [findings.estimates(groups), findings.vision_scores(groups)]
    all_tables += [verdicts.table(tests), findings.across_games(groups, control)]
    all_tables += [trends.table(by_setting), left_out]
    tables = [table for table in all_tables if table.rows]
    with_runs = [*tables, runs] if runs.rows else tables
    plots = figures.draw_all(groups, tests, by_setting, loaded.unfinished)
    pictures = [picture for plot in plots for picture in plot.pictures]

    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    page = jinja2.Environment(loader=loader, autoescape=True).get_template("page.html")
    context = {"verdict": verdict, "plots": plots, "tables": with_runs}
    markdown = [f"{markdown_text(finding)}\n" for finding in verdict]
    for plot in plots:
        markdown.append(f"## {plot.title}\n\n{plot.caption}\n")
        markdown += [f"![{plot.title}](report-{picture.name}.png)\n" for picture in plot.pictures]
    markdown += [table.markdown() for table in tables]
    helpers = {"cell_text": cell_text, "is_best": is_best, "base64": base64.b64encode}
    texts = {
        ".html": page.render(context, **helpers),
        ".md": "\n".join(markdown),
        ".tex": "\n".join(table.latex() for table in with_runs),
        "-summary.tex": summary.latex() if summary.rows else "",
    }
    files = {suffix: text.encode() for suffix, text in texts.items()}
    curves = findings.curves(groups, loaded.unfinished)
    # Empty tables are written too, to replace those of an earlier report.
    files |= {f"-{table.name}.csv": table.csv().encode() for table in [*all_tables, runs, curves]}
    files |= {f"-{picture.name}.png": picture.png for picture in pictures}
    files |= {f"-{picture.name}.pdf": picture.pdf for picture in pictures}
    for suffix, content in files.items():
        with atomic(out / f"report{suffix}") as temporary:
            temporary.write_bytes(content)
    for stale in out.iterdir():  # delete figures that only an earlier report had
        if FIGURE.fullmatch(stale.name) and stale.name.removeprefix("report") not in files:
            stale.unlink()
    notices = [f"Left out {cell_text(run)}: {cell_text(reason)}" for run, reason in left_out.rows]
    counted = len({record.run for record in records})
    wrote = f"Wrote {out / 'report.html'} with Markdown, LaTeX and CSV. Runs counted: {counted:,}."
    said = [" ".join(verdict), *map(verdicts.line, tests)]
    return "\n".join([*notices, *map(cell_text, said), wrote])
