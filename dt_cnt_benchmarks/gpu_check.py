"""`dt-cnt gpu-check`: running and timing every CUDA setting and every algorithm.

The data is random, because on a GPU the time of an update does not depend on the data's values.
"""

import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from dt_cnt import progress
from dt_cnt.algos.history import Lookback
from dt_cnt.config import Overlay
from dt_cnt.data.episode import Episode
from dt_cnt.data.recordings import write_store
from dt_cnt.data.store import Store, open_store
from dt_cnt.engine.loop import Loop
from dt_cnt.envs.atari.settings import AtariSettings
from dt_cnt.envs.gym.settings import GymSettings
from dt_cnt.envs.spec import AtariEnvSpec, GymEnvSpec
from dt_cnt.progress import Progress
from dt_cnt.runs import Run
from dt_cnt.runtime.devices import computing, describe_machine
from dt_cnt.training.resolver import apply_preset
from dt_cnt.training.trainer import RlTrainer

ROWS: list[Overlay] = [
    {},
    {"data.kept_in": "memory"},
    {"train.tf32": "none"},
    {"train.tf32": "all"},
    {"train.deterministic": True},
    {"train.bf16": True},
    {"train.cuda_graphs": True},
    {"train.cuda_graphs": True, "train.deterministic": True},
    {"train.cuda_graphs": True, "train.bf16": True},
    {"train.compile": True, "train.bf16": True},
    {"train.compile": True, "train.cuda_graphs": True, "train.bf16": True},
]
COMPARED_UPDATES, ROUNDS, ROUND_UPDATES = 5, 5, 20


class Case(NamedTuple):
    data: Literal["frames", "choices", "vectors"]  # Atari, or vectors with either kind of action
    chosen: Overlay
    graphs: bool = True  # whether to try CUDA graphs, which need a single optimiser


NO_SEARCH = {f"fqi.{name}": 1 for name in Lookback._fields}
ALGORITHMS = {
    "dt": Case("frames", {"cnt": True}),
    "dt, continuous": Case("vectors", {"policy": "dt", "cnt": True}),
    "bc": Case("choices", {"policy": "bc"}),
    "chunked-dt": Case("frames", {"chunk": 4, "cnt": True}),
    "chunked-bc": Case("vectors", {"preset": "demos"}),
    "dqn": Case("frames", {"policy": "dqn"}),
    "cql": Case("frames", {"policy": "cql"}),
    "iql": Case("choices", {"policy": "iql"}, graphs=False),
    "td3bc": Case("vectors", {"policy": "td3bc"}, graphs=False),
    "fqi": Case("choices", {"policy": "fqi"} | NO_SEARCH),
    "fqi, continuous": Case("vectors", {"policy": "fqi"} | NO_SEARCH, graphs=False),
    "critic": Case("vectors", {"policy": "critic", "cnt": True}, graphs=False),
}


def _store(path: Path) -> Store:
    """Open or make a small random store. The file's stem is a `Case.data`."""
    if path.exists():
        return open_store(path)
    rng, steps = np.random.default_rng(0), 100
    if path.stem != "frames":
        states = rng.normal(size=(4, steps, 3)).cumsum(1)
        actions = np.tanh(states[..., :2]) if path.stem == "vectors" else 1 * (states[..., 0] > 0)
        return write_store(path, list(zip(states, actions, states[..., 2], strict=True)))
    episodes = (
        Episode(
            rng.integers(256, size=(steps, 84, 84), dtype=np.uint8),
            rng.choice(4, steps, p=[0.7, 0.1, 0.1, 0.1]),  # something to learn
            rng.choice([0.0, 1.0], steps, p=[0.98, 0.02]),
        )
        for _ in range(4)
    )
    return write_store(path, episodes, game="Breakout")


def made_up_task(folder: Path, algorithm: str, changes: Overlay, device: torch.device) -> RlTrainer:
    """Return a trainer for one of `ALGORITHMS`, with random data that is kept in `folder`."""
    case = ALGORITHMS[algorithm]
    store, chosen = _store(folder / f"{case.data}.h5"), {"steps": 1000} | case.chosen | changes
    preset = str(chosen.pop("preset", "quick"))
    if case.data == "frames":
        user = AtariSettings.normalise(chosen | {"game": "Breakout"})
        on_atari, _ = apply_preset(AtariSettings, preset, user)
        return RlTrainer(on_atari, store, AtariEnvSpec.of(store), Run("unused"), device)
    settings, _ = apply_preset(
        GymSettings, preset, GymSettings.normalise(chosen | {"eval_episodes": 0})
    )
    return RlTrainer(settings, store, GymEnvSpec(spaces=store.spaces), Run("unused"), device)


def _measure(make: Callable[[], RlTrainer], device: torch.device) -> dict[str, Any]:
    with progress.silenced(), computing((settings := make().settings).train, device):
        weights = []
        for _ in range(2):
            task = make()
            loop = Loop(task, Run("unused"), settings.train)
            for _ in range(COMPARED_UPDATES):
                loop.update()
            weights.append(torch.cat([p.detach().flatten() for p in task.model.parameters()]))
        loss, milliseconds = loop.mean_losses()["loss"], []
        for _ in range(ROUNDS):
            start = time.perf_counter()
            for _ in range(ROUND_UPDATES):
                loop.update()
            torch.cuda.synchronize(device)
            milliseconds.append(1000 * (time.perf_counter() - start) / ROUND_UPDATES)
    return {
        "loss": loss,
        "repeats_exactly": torch.equal(*weights),
        "milliseconds": statistics.median(milliseconds),
        "range": [min(milliseconds), max(milliseconds)],
    }


def gpu_check(device: torch.device, preset: str) -> dict[str, Any]:
    """Run the Decision Transformer's `preset` with each setting, and the others' quick presets."""
    rows, cases = [], [("dt", row) for row in ROWS]
    for name, case in ALGORITHMS.items():
        if name != "dt":
            cases += [(name, {}), (name, {"train.cuda_graphs": True})][: 1 + case.graphs]
    with tempfile.TemporaryDirectory() as folder, Progress("Checking", len(cases), "rows") as bar:
        for name, row in cases:
            changes = row | ({"preset": preset} if name == "dt" else {})
            measured = _measure(partial(made_up_task, Path(folder), name, changes, device), device)
            label = " ".join(f"{key}={str(value).lower()}" for key, value in row.items())
            rows.append({"algorithm": name, "settings": label} | measured)
            bar.advance()
    return describe_machine(device) | {"preset": preset, "rows": rows}


def format_check(figures: dict[str, Any]) -> str:
    lines = [
        f"{figures['hardware']['device']}, torch {figures['versions']['torch']}: dt has the "
        f"{figures['preset']} preset",
        "",
        f"| algorithm | settings | ms per update | range | loss over {COMPARED_UPDATES} | "
        "repeats exactly |",
        "|---|---|---|---|---|---|",
    ]
    for row in figures["rows"]:
        lines.append(
            f"| {row['algorithm']} | {row['settings'] or 'the defaults'} | "
            f"{row['milliseconds']:.1f} | "
            f"{row['range'][0]:.1f} to {row['range'][1]:.1f} | {row['loss']:.4f} | "
            f"{'yes' if row['repeats_exactly'] else 'no'} |"
        )
    return "\n".join(lines)
