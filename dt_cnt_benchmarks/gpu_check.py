"""Trying and timing every CUDA setting. The frames are made up, which changes no time on a GPU."""

import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch

from dt_cnt import progress
from dt_cnt.config import Overlay
from dt_cnt.data.episode import Episode
from dt_cnt.data.recordings import write_store
from dt_cnt.data.store import Store
from dt_cnt.engine.devices import computing, describe_machine
from dt_cnt.engine.loop import Loop
from dt_cnt.progress import Progress
from dt_cnt.rl.atari import settings as atari
from dt_cnt.rl.environments import Game
from dt_cnt.rl.task import RlTask
from dt_cnt.runs import Run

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


def _store(path: Path) -> Store:
    rng, steps = np.random.default_rng(0), 500
    episodes = (
        Episode(
            rng.integers(256, size=(steps, 84, 84), dtype=np.uint8),
            rng.choice(4, steps, p=[0.7, 0.1, 0.1, 0.1]),  # something to learn
            rng.choice([0.0, 1.0], steps, p=[0.98, 0.02]),
        )
        for _ in range(4)
    )
    return write_store(path, episodes, game="Breakout")


def _measure(store: Store, preset: str, row: Overlay, device: torch.device) -> dict[str, Any]:
    settings = atari.resolve("Breakout", preset, row | {"cnt.method": "cnt", "train.steps": 1000})
    with computing(settings.train, device), progress.silenced():
        weights = []
        for _ in range(2):
            task = RlTask(settings, store, Game.of(store), Run("unused"), device)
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
        "settings": " ".join(f"{key}={str(value).lower()}" for key, value in row.items()),
        "loss": loss,
        "repeats_exactly": torch.equal(*weights),
        "milliseconds": statistics.median(milliseconds),
        "range": [min(milliseconds), max(milliseconds)],
    }


def gpu_check(device: torch.device, preset: str) -> dict[str, Any]:
    rows = []
    with tempfile.TemporaryDirectory() as folder, Progress("Checking", len(ROWS), "rows") as bar:
        store = _store(Path(folder) / "noise.h5")
        for row in ROWS:
            rows.append(_measure(store, preset, row, device))
            bar.advance()
    return describe_machine(device) | {"preset": preset, "rows": rows}


def format_check(figures: dict[str, Any]) -> str:
    lines = [
        f"{figures['hardware']['device']}, torch {figures['versions']['torch']}: CNT with the "
        f"{figures['preset']} preset",
        "",
        f"| settings | ms an update | range | loss over {COMPARED_UPDATES} | repeats exactly |",
        "|---|---|---|---|---|",
    ]
    for row in figures["rows"]:
        lines.append(
            f"| {row['settings'] or 'the defaults'} | {row['milliseconds']:.1f} | "
            f"{row['range'][0]:.1f} to {row['range'][1]:.1f} | {row['loss']:.4f} | "
            f"{'yes' if row['repeats_exactly'] else 'no'} |"
        )
    return "\n".join(lines)
