"""The statistics of a store that `prepare-data info` prints."""

from typing import Any

import numpy as np

from dt_cnt.data.column_use import ColumnUse
from dt_cnt.data.returns import reachable_returns
from dt_cnt.data.store import Store

SHOWN_ACTIONS = 18  # as many as an Atari game can have
QUANTILES = {"min": 0.0, "p10": 0.1, "median": 0.5, "p90": 0.9, "max": 1.0}


def _statistics(values: np.ndarray) -> dict[str, float]:
    # With "nearest", each quantile is a value that some episode really has.
    quantiles = {k: float(np.quantile(values, q, method="nearest")) for k, q in QUANTILES.items()}
    return quantiles | {"mean": float(values.mean()), "std": float(values.std())}


def _return_statistics(store: Store) -> dict[str, Any]:
    if not store.has_rewards:
        return {"returns": None, "by_origin": [], "target_returns": {}}
    env = store.provenance.env
    estimates = reachable_returns(store, env and env.episode_steps)
    reachable = _statistics(estimates[~np.isnan(estimates)])
    targets = {"typical": reachable["median"], "good": reachable["p90"], "best": reachable["max"]}
    origins = []
    for value in np.unique(store.origins[np.isfinite(store.origins)]).tolist():
        returns = store.returns[store.origins == value]
        origins.append({"value": value, "episodes": len(returns), "mean_return": returns.mean()})
    return {"returns": _statistics(store.returns), "by_origin": origins, "target_returns": targets}


def summarise(store: Store) -> dict[str, Any]:
    action, counts = store.spaces.action, np.zeros(0, np.intp)
    if action.n:
        counts = np.bincount(action.indices(store.actions), minlength=action.n)
    return {
        "file": str(store.path),
        **store.provenance.model_dump(mode="json", exclude={"notes"}),
        "title": store.provenance.title,
        "subject": store.provenance.subject,
        "observation": str(store.spaces.observation),
        "action": str(action),
        "differences": store.provenance.differences(),
        "fingerprint": store.fingerprint,
        "num_actions": store.num_actions,
        "transitions": len(store.actions),
        "episodes": len(store),
        "cut_episodes": int((~store.terminated).sum()),
        "lengths": _statistics(store.lengths),
        "action_frequencies": (counts / counts.sum()).tolist(),
        "action_names": [str(action.choice(index)) for index in range(action.n)],
        **_return_statistics(store),
    }


def _shares(names: list[str], shares: list[float]) -> str:
    """Format how often each action is taken. If there are many, show only the commonest."""
    taken = np.flatnonzero(shares)
    shown = np.sort(taken[np.argsort(-np.array(shares)[taken], kind="stable")[:SHOWN_ACTIONS]])
    more = f", and {len(taken) - len(shown):,} rarer ones" if len(taken) > len(shown) else ""
    never = f"; {len(names) - len(taken):,} more are never taken" if len(taken) < len(names) else ""
    return ", ".join(f"{names[i]}: {shares[i]:.1%}" for i in shown) + more + never


def format_summary(info: dict[str, Any]) -> str:
    atari, truncated = "game" in info, info["cut_episodes"]
    unit = "clipped" if info.get("rewards_clipped") else "raw"
    shares = _shares(info["action_names"], info["action_frequencies"])
    how = "cut at a step limit" if atari else "without a termination"
    title = f"{info['source']} data of {info['game']}" if atari else info["title"]
    size = f"{info['transitions']:,} transitions in {info['episodes']:,} episodes"
    size += f", {truncated:,} of them {how}" if truncated else ""
    header = " " * 16 + "".join(f"{name:>10}" for name in info["lengths"])
    lines = [f"{info['file']}: {title}", size, "", header]
    for label, row in (f"return ({unit})", info["returns"]), ("length", info["lengths"]):
        if row:
            lines.append(f"{label:<16}" + "".join(f"{round(x, 1):>10,g}" for x in row.values()))
    lines += ["", f"Observations: {info['observation']}", f"Actions: {shares or info['action']}"]
    if info.get("columns"):
        lines += ColumnUse(**info["columns"]).lines()
    if targets := ", ".join(f"{v:g} ({k})" for k, v in info["target_returns"].items()):
        lines.append(f"Target returns to try: {targets}")
    if origins := info["by_origin"]:
        shown = np.unique(np.linspace(0, len(origins) - 1, 8).round().astype(int))
        means = (f"{origins[i]['value']:g}: {origins[i]['mean_return']:,.1f}" for i in shown)
        lines.append(f"Mean return by {info['episode_origin'] or 'origin'}: {', '.join(means)}")
    lines.append("Origin: " + ", ".join(f"{key} {value}" for key, value in info["origin"].items()))
    label = "Differences from DQN replay" if atari else "Notes"
    lines.append(f"{label}: {'; '.join(x.rstrip('.') for x in info['differences']) or 'none'}")
    return "\n".join([*lines, f"Fingerprint: {info['fingerprint']}"])
