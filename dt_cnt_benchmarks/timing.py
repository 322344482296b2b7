"""`dt-cnt benchmark`. The workloads are timed in turns, so a busy machine slows all alike."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from dt_cnt import config, progress
from dt_cnt.data.formats.dopamine_export import export_dopamine
from dt_cnt.data.importer import import_path
from dt_cnt.data.source import ReadOptions
from dt_cnt.data.store import Store
from dt_cnt.envs.atari.builtin import RECIPE
from dt_cnt.envs.atari.datasets import plan_data
from dt_cnt.envs.atari.settings import AtariSettings
from dt_cnt.envs.spec import AtariEnvSpec
from dt_cnt.errors import UserError
from dt_cnt.progress import Progress, say
from dt_cnt.runs import Run
from dt_cnt.runtime.devices import choose_device, computing, describe_machine, using_threads
from dt_cnt.settings.common import TrainSettings
from dt_cnt.training.resolver import apply_preset
from dt_cnt.training.trainer import RlTrainer
from dt_cnt_benchmarks import contenders, images, others
from dt_cnt_benchmarks.contenders import Work

IMPORT_STEPS = 20_000
# Each ratio is the first workload's time divided by the second's, within one round.
RATIOS = {
    "update, times as fast as d3rlpy": ("d3rlpy update", "CNT update"),
    "update, times as fast as the oracle": ("oracle update", "CNT update"),
    "play, times as fast as d3rlpy": ("d3rlpy play", "play"),
    "CNT's update over the baseline's": ("CNT update", "baseline update"),
    "the same for ResNet18": ("ResNet18 CNT update", "ResNet18 baseline update"),
    "ResNet9, times as fast as plain torch": ("plain ResNet9 update", "ResNet9 update"),
    "the same with CNT": ("plain ResNet9 CNT update", "ResNet9 CNT update"),
    "gathering over the update": ("gathering", "CNT update"),
    "on vectors, times as fast as d3rlpy": ("d3rlpy vector update", "vector update"),
    "CQL, times as fast as d3rlpy": ("d3rlpy CQL update", "CQL update"),
    "IQL, times as fast as d3rlpy": ("d3rlpy IQL update", "IQL update"),
    "TD3+BC, times as fast as d3rlpy": ("d3rlpy TD3+BC update", "TD3+BC update"),
    "10 sampling steps over 1, ten games": ("ten games, 10 sampling steps", "ten games, 1 step"),
    "10 sampling steps over 1, one game": ("one game, 10 sampling steps", "one game, 1 step"),
    "onnxruntime, times as fast as torch": ("torch's step", "onnxruntime's step"),
}


def _command(*arguments: object) -> float:
    """Run dt-cnt, and return its peak memory in GB."""
    command = [sys.executable, "-m", "dt_cnt", *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise UserError(f"dt-cnt {arguments[0]} failed, so it cannot be measured.")
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def _importing(store: Store, scratch: Path) -> tuple[Work, int]:
    sample = import_path(store.path, ReadOptions(), IMPORT_STEPS, out=scratch / "sample.h5")
    export_dopamine(sample, scratch / "dopamine")
    work = partial(import_path, scratch / "dopamine", ReadOptions(), out=scratch / "imported.h5")
    return work, len(sample.actions)


def _in_turns(works: dict[str, Work], rounds: int, device: torch.device) -> dict[str, list[float]]:
    """Return each workload's seconds in each round, after one warm-up round."""
    seconds: dict[str, list[float]] = {name: [] for name in works}
    with Progress("Timing", rounds + 1, "rounds") as bar:
        for number in range(rounds + 1):
            for name in list(works)[:: -1 if number % 2 else 1]:
                start = time.perf_counter()
                with progress.silenced():
                    works[name]()
                if device.type == "cuda":
                    torch.cuda.synchronize(device)
                if number:
                    seconds[name].append(time.perf_counter() - start)
            bar.advance()
    return seconds


def _summary(values: list[float]) -> dict[str, float]:
    return {"median": statistics.median(values), "min": min(values), "max": max(values)}


def summarise(seconds: dict[str, list[float]], imported: int) -> dict[str, Any]:
    played = contenders.GAMES * contenders.PLAY_STEPS
    amounts = {
        "play": ("play, steps a second", played),
        "d3rlpy play": ("d3rlpy's play, steps a second", played),
        "import": ("import, steps a second", imported),
        "matrix product": ("matrix product, GFLOP/s", 2 * contenders.MATRIX_SIDE**3 / 1e9),
    }
    return {
        "seconds": {name: _summary(s) for name, s in seconds.items() if name not in amounts},
        "rates": {
            label: _summary([amount / s for s in seconds[name]])
            for name, (label, amount) in amounts.items()
            if name in seconds
        },
        "ratios": {
            label: _summary([x / y for x, y in zip(seconds[a], seconds[b], strict=True)])
            for label, (a, b) in RATIOS.items()
            if a in seconds and b in seconds
        },
    }


@dataclass
class Bench:
    """What the workloads share. `python` is an interpreter that has d3rlpy, or None."""

    store: Store
    chosen: config.Overlay  # changes to the `paper` presets
    python: Path | None
    device: torch.device
    scratch: Path
    stack: ExitStack
    versions: dict[str, str]
    notes: list[str]

    def task(self, **changes: str) -> RlTrainer:
        chosen = self.chosen | AtariSettings.normalise(changes)
        settings, _ = apply_preset(AtariSettings, "paper", chosen | {"game": self.store.game})
        return RlTrainer(
            settings, self.store, AtariEnvSpec.of(self.store), Run(self.scratch), self.device
        )

    def peer(self, task: RlTrainer, store: Store) -> contenders.Peer:
        assert self.python
        peer = self.stack.enter_context(contenders.d3rlpy(self.python, task, store, self.scratch))
        self.versions["d3rlpy"] = peer.version
        return peer


def _atari(bench: Bench) -> dict[str, Work]:
    ours, plain, device = bench.task(method="cnt"), bench.task(method="baseline"), bench.device
    train, resnet18 = ours.settings.train, partial(images.paper_task, images.RESNET18)
    works: dict[str, Work] = {
        "CNT update": contenders.update(ours, train),
        "baseline update": contenders.update(plain, train),
        "gathering": contenders.gather(ours),
        "play": bench.stack.enter_context(contenders.our_play(ours, bench.store)),
        "ResNet18 CNT update": images.our_update(resnet18("cnt", train, device)),
        "ResNet18 baseline update": images.our_update(resnet18("baseline", train, device)),
        "matrix product": contenders.matrix_product(device),
        "--help": partial(_command, "train-atari", "--help"),
    }
    if bench.python:
        peer = bench.peer(ours, bench.store)
        works["d3rlpy update"] = partial(peer.ask, "update")
        works["d3rlpy play"] = contenders.play(bench.store, peer.act)
    return works | {"oracle update": contenders.oracle_update(ours)}


def _others(bench: Bench) -> dict[str, Work]:
    """Return workloads that each do their work `others.REPEATS` times."""
    vectors, works = others.vector_store(bench.scratch), {}

    def on_vectors(key: str, value: str) -> RlTrainer:
        return others.vector_task(vectors, bench.chosen | {key: value}, bench.device)

    cnt = on_vectors("cnt.method", "cnt")
    updates = {
        "vector update": (on_vectors("cnt.method", "baseline"), vectors),
        "CQL update": (bench.task(method="baseline", policy="cql"), bench.store),
        "IQL update": (on_vectors("model.policy", "iql"), vectors),
        "TD3+BC update": (on_vectors("model.policy", "td3bc"), vectors),
    }
    for name, (task, store) in updates.items():
        works[name] = others.repeated(contenders.update(task, task.settings.train))
        if bench.python:
            works[f"d3rlpy {name}"] = others.repeated(
                partial(bench.peer(task, store).ask, "update")
            )
    for name, games in ("ten games", 10), ("one game", 1):
        works[f"{name}, 1 step"] = others.deciding(cnt, vectors[0].frames[:games])
        works[f"{name}, 10 sampling steps"] = others.deciding(cnt, vectors[0].frames[:games], 10)
    ours, frames = bench.task(method="cnt"), bench.store[0].frames[:1]
    works["torch's step"] = others.deciding(ours, frames)
    if onnx := all(map(find_spec, ("onnx", "onnxscript", "onnxruntime"))):
        works["onnxruntime's step"] = others.exported(ours, frames[0], bench.scratch)
    else:
        bench.notes.append("The exported policy was not timed: it needs the onnx extra.")
    return works | others.planning(bench.scratch, bench.chosen, onnx)


def _vision(train: TrainSettings, device: torch.device) -> dict[str, Work]:
    """Return workloads that each do their work `others.REPEATS` times."""
    works = {}
    for method, name in ("baseline", "ResNet9 update"), ("cnt", "ResNet9 CNT update"):
        task = images.paper_task(images.NARROW_RESNET9, method, train, device)
        works[name] = others.repeated(images.our_update(task))
        works[f"plain {name}"] = others.repeated(images.plain_update(task))
    return works


def _per_repeat(seconds: dict[str, list[float]]) -> dict[str, list[float]]:
    return {name: [s / others.REPEATS for s in each] for name, each in seconds.items()}


def benchmark(
    game: str | None,
    data: str,
    assignments: list[str],
    rounds: int,
    python: Path | None,
    only: str | None = None,
) -> dict[str, Any]:
    """Time the `paper` presets, changed by the `assignments`."""
    chosen = config.merged(
        (AtariSettings.normalise(config.parse_assignment(a)) for a in assignments), None
    )
    plan = plan_data(game, data)
    user = {"data.recording": RECIPE} | chosen | {"game": plan.game}
    settings, _ = apply_preset(AtariSettings, "paper", user)
    device, store = choose_device(settings.train.device), plan.prepare(settings.data)
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        stack.enter_context(using_threads(settings.train.threads or torch.get_num_threads()))
        stack.enter_context(computing(settings.train, device))
        say("Measuring the memory of a short run.")  # first: a child's peak includes our own
        short = "--cnt", "--preset=paper", "--steps=2", "--eval-episodes=0", "--set", *assignments
        peak = _command("train-atari", "--data", store.path, "--out", scratch / "run", *short)

        about, imported = describe_machine(device), 0
        seconds: dict[str, list[float]] = {}
        notes = ["d3rlpy was not timed: `make benchmark` installs it, or pass --d3rlpy."]
        chosen.pop("game", None)
        bench = Bench(store, chosen, python, device, scratch, stack, about["versions"], [])
        if only in (None, "atari"):
            with progress.silenced():
                importing, imported = _importing(store, scratch)
            seconds |= _in_turns(_atari(bench) | {"import": importing}, rounds, device)
        if only in (None, "others"):
            seconds |= _per_repeat(_in_turns(_others(bench), 3 * rounds, device))
        if only in (None, "vision"):
            seconds |= _per_repeat(_in_turns(_vision(settings.train, device), rounds, device))
    about |= {"data": repr(store), "rounds": rounds, "peak_gb": peak}
    return about | {"notes": bench.notes + ([] if python else notes)} | summarise(seconds, imported)


def format_figures(figures: dict[str, Any]) -> str:
    hardware = figures["hardware"]
    lines = [
        f"{hardware['cpu']}, {hardware['threads']} threads, on {hardware['device']}; "
        f"{figures['data']}"
    ]
    for part in ("seconds", "rates", "ratios"):
        lines += ["", f"{part:<38}{'median':>10}{'min':>10}{'max':>10}"]
        for name, values in figures[part].items():
            cells = (f"{x:>10,.0f}" if x >= 100 else f"{x:>10.3g}" for x in values.values())
            lines.append(f"{name:<38}{''.join(cells)}")
    lines += ["", f"A run on this data peaks at {figures['peak_gb']:.2f} GB.", *figures["notes"]]
    return "\n".join(lines)
