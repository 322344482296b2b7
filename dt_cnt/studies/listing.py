"""A line for each run under a folder."""

from pathlib import Path
from typing import Any

from dt_cnt.errors import UserError
from dt_cnt.runs import Run
from dt_cnt.settings.algorithms import IMITATION
from dt_cnt.studies.report.records import places
from dt_cnt.studies.report.tables import shown

COLUMNS = "run", "task", "on", "model", "method", "seed", "progress", "score"


def _row(run: Run) -> dict[str, Any]:
    saved = Run.read(run.config)
    settings, result = saved["settings"], Run.read(run.result) if run.result.exists() else None
    lines, model = run.read_metrics(), settings.get("model", {})
    update = (result or (lines[-1] if lines else {})).get("update", 0)
    later = [Run.read(path) for path in sorted(run.evals.glob("[!.]*.json"))]
    estimates = [e for e in [*(result or {}).get("estimates", ()), *later] if "estimate" in e]
    estimates.sort(key=lambda e: -e.get("simulator", 1))
    estimate = next((e for e in estimates if e["update"] == update), {})
    played = next(
        (e for e in [result or {}, *later] if "targets" in e and e["update"] == update), {}
    )
    imitates = model.get("policy", "dt") in IMITATION
    stock = model.get("name", "transformer") == "transformer" or not imitates
    method, path = settings.get("cnt", {}).get("method"), settings.get("data", {}).get("path")
    return {
        "name": settings.get("name"),
        "task": saved["task"],
        "on": saved.get("game")
        or next(filter(None, map(settings.get, ("game", "env", "task"))), Path(path or "").name),
        "model": saved.get("model") or model.get("policy" if stock else "name", "dqn"),
        "method": method if imitates or method != "baseline" else None,
        "seed": settings.get("train", settings)["seed"],
        "update": update,
        "updates": saved.get("updates", update),
        "finished": result is not None,
        "diverged": run.diverged.exists(),
        "score": played["targets"][0]["mean"] if played else (result or {}).get("accuracy"),
        **{key: estimate.get(key) for key in ("estimate", "low", "high")},
        "kept": run.kept_updates(),
    }


def list_runs(top: Path) -> list[dict[str, Any]]:
    """A run that cannot be read has only "run" and "error"."""
    rows = []
    for folder in (place for place in places(top, set()) if place.is_dir()):
        try:
            rows.append({"run": str(folder), **_row(Run(folder))})
        except UserError as error:
            rows.append({"run": str(folder), "error": str(error)})
        except (LookupError, TypeError, AttributeError):
            rows.append({"run": str(folder), "error": "Its JSON is damaged."})
    return rows


def format_runs(rows: list[dict[str, Any]]) -> str:
    table = [list(COLUMNS)]
    for row in (row for row in rows if "error" not in row):
        cells = row | {"progress": f"{row['update']:,} of {row['updates']:,}"}
        if row["finished"]:
            cells["progress"] = f"{row['update']:,}, finished"
        elif row["diverged"]:
            cells["progress"] += ", diverged"
        if row["score"] is not None:
            cells["score"] = format(row["score"], ".2%" if row["task"] == "vision" else ",.1f")
        elif row["estimate"] is not None:
            cells["score"] = "{estimate:,.1f}, estimated ({low:,.1f} to {high:,.1f})".format(**row)
        table.append([shown(cells[name]) for name in COLUMNS])
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ["  ".join(map(str.ljust, cells, widths)).rstrip() for cells in table]
    lines += [shown(f"{row['run']}: {row['error']}") for row in rows if "error" in row]
    return "\n".join(lines)
