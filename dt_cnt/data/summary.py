"""What `info` says about a store."""

from typing import Any

import numpy as np

from dt_cnt.data.column_use import ColumnUse
from dt_cnt.data.returns import returns_in_play
from dt_cnt.data.store import Store

SHOWN_ACTIONS = 18  # as many as an Atari game can have
QUANTILES = {"min": 0.0, "p10": 0.1, "median": 0.5, "p90": 0.9, "max": 1.0}


def _spread(values: np.ndarray) -> dict[str, float]:
    # "nearest" keeps each figure one that some episode really has.
    found = {k: float(np.quantile(values, q, method="nearest")) for k, q in QUANTILES.items()}
    return found | {"mean": float(values.mean()), "std": float(values.std())}


def _of_returns(store: Store) -> dict[str, Any]:
    if not store.has_rewards:
        return {"returns": None, "by_origin": [], "target_returns": {}}
    env = getattr(store.provenance, "env", None)
    in_play = returns_in_play(store, env and env.episode_steps)
    reachable = _spread(in_play[~np.isnan(in_play)])
    targets = {"typical": reachable["median"], "good": reachable["p90"], "best": reachable["max"]}
    origins = [
        {
            "value": value,
            "episodes": int((store.origins == value).sum()),
            "mean_return": store.returns[store.origins == value].mean(),
        }
        for value in np.unique(store.origins[np.isfinite(store.origins)]).tolist()
    ]
    return {"returns": _spread(store.returns), "by_origin": origins, "target_returns": targets}


def summarise(store: Store) -> dict[str, Any]:
    action = store.spaces.action
    counts = (
        np.bincount(action.indices(store.actions), minlength=action.n) if action.n else np.zeros(0)
    )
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
        "lengths": _spread(store.lengths),
        "action_frequencies": (counts / counts.sum()).tolist(),
        "action_names": [str(action.choice(index)) for index in range(action.n)],
        **_of_returns(store),
    }


def _shares(names: list[str], shares: list[float]) -> str:
    """List the choices that the data takes. Of many, list the commonest."""
    taken = np.flatnonzero(shares)
    shown = np.sort(taken[np.argsort(-np.array(shares)[taken], kind="stable")[:SHOWN_ACTIONS]])
    more = f", and {len(taken) - len(shown):,} rarer ones" if len(taken) > len(shown) else ""
    never = f"; {len(names) - len(taken):,} more are never taken" if len(taken) < len(names) else ""
    return ", ".join(f"{names[i]}: {shares[i]:.1%}" for i in shown) + more + never


def format_summary(s: dict[str, Any]) -> str:
    unit = "clipped" if s.get("rewards_clipped") else "raw"
    shares = _shares(s["action_names"], s["action_frequencies"])
    cut = "cut at a step limit" if "game" in s else "without a termination"
    title = f"{s['source']} data of {s['game']}" if "game" in s else s["title"]
    lines = [
        f"{s['file']}: {title}",
        f"{s['transitions']:,} transitions in {s['episodes']:,} episodes"
        + (f", {s['cut_episodes']:,} of them {cut}" if s["cut_episodes"] else ""),
        "",
        " " * 16 + "".join(f"{name:>10}" for name in s["lengths"]),
        *(
            f"{label:<16}" + "".join(f"{round(value, 1):>10,g}" for value in s[key].values())
            for label, key in ((f"return ({unit})", "returns"), ("length", "lengths"))
            if s[key]
        ),
        "",
        f"Observations: {s['observation']}",
        f"Actions: {shares or s['action']}",
    ]
    if s.get("columns"):
        lines += ColumnUse(**s["columns"]).lines()
    if targets := ", ".join(f"{v:g} ({k})" for k, v in s["target_returns"].items()):
        lines.append(f"Target returns to try: {targets}")
    if s["by_origin"]:
        shown = np.unique(np.linspace(0, len(s["by_origin"]) - 1, 8).round().astype(int))
        rows = (s["by_origin"][i] for i in shown)
        means = ", ".join(f"{row['value']:g}: {row['mean_return']:,.1f}" for row in rows)
        lines.append(f"Mean return by {s['episode_origin'] or 'origin'}: {means}")
    lines.append("Origin: " + ", ".join(f"{key} {value}" for key, value in s["origin"].items()))
    label = "Differences from DQN replay" if "game" in s else "Notes"
    lines.append(f"{label}: {'; '.join(x.rstrip('.') for x in s['differences']) or 'none'}")
    lines.append(f"Fingerprint: {s['fingerprint']}")
    return "\n".join(lines)
