"""`dt-cnt runs`: a table with one line for each run under a folder."""

from pathlib import Path
from typing import Any

from dt_cnt.errors import UserError
from dt_cnt.runs import Run
from dt_cnt.settings.algorithms import IMITATION
from dt_cnt.studies.report.records import find_sources
from dt_cnt.studies.report.tables import cell_text
from dt_cnt.studies.results import read_folder

COLUMNS = "run", "task", "on", "model", "method", "seed", "progress", "score"


def _row(run: Run) -> dict[str, Any]:
    """Describe a run. Only RL runs have a policy, and the DQN collector has no `model` or `cnt`."""
    entry = read_folder(run)
    saved, result, metrics = entry["config"], entry["result"] or {}, entry["metrics"]
    settings, model = saved["settings"], saved["settings"].get("model", {})
    update = (result or (metrics[-1] if metrics else {})).get("update", 0)
    reports = [*result.get("estimates", ()), *entry["evals"]]
    estimates = [x for x in reports if "estimate" in x and x["update"] == update]
    estimate: dict[str, Any] = max(estimates, key=lambda x: x["simulator"], default={})
    rollouts = (x for x in [result, *entry["evals"]] if "targets" in x and x["update"] == update)
    evaluation = next(rollouts, None)
    imitates = "policy" not in model or model["policy"] in IMITATION
    named_by_policy = model.get("name", "transformer") == "transformer" or not imitates
    method, path = settings.get("cnt", {}).get("method"), settings.get("data", {}).get("path")
    return {
        "name": settings.get("name"),
        "task": saved["task"],
        "on": saved.get("game")
        or next(filter(None, map(settings.get, ("game", "env", "task"))), Path(path or "").name),
        "model": saved.get("model") or model.get("policy" if named_by_policy else "name", "dqn"),
        "method": method if imitates or method != "baseline" else None,
        "seed": settings.get("train", settings)["seed"],
        "update": update,
        "updates": saved.get("updates", update),
        "finished": entry["result"] is not None,
        "diverged": run.diverged.exists(),
        "score": evaluation["targets"][0]["mean"] if evaluation else result.get("accuracy"),
        **{key: estimate.get(key) for key in ("estimate", "low", "high")},
        "kept": run.kept_updates(),
    }


def list_runs(top: Path) -> list[dict[str, Any]]:
    """Return a row for each run. The row of an unreadable run has only "run" and "error"."""
    rows = []
    for folder in filter(Path.is_dir, find_sources(top, set())):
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
        table.append([cell_text(cells[name]) for name in COLUMNS])
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ["  ".join(map(str.ljust, cells, widths)).rstrip() for cells in table]
    lines += [cell_text(f"{row['run']}: {row['error']}") for row in rows if "error" in row]
    return "\n".join(lines)
