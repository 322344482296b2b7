"""Collecting: train a DQN, or go on with one, then sample a store from its whole replay."""

from functools import partial
from pathlib import Path

import torch

from dt_cnt import config
from dt_cnt.config import Overlay
from dt_cnt.data.formats.stores import store_entries
from dt_cnt.data.provenance import AtariProvenance
from dt_cnt.data.sampler import sample
from dt_cnt.data.source import Entries, ReadOptions, Shard
from dt_cnt.data.store import Store, open_store
from dt_cnt.data.writer import check_overwrite, save_episodes
from dt_cnt.engine.loop import Loop
from dt_cnt.envs.atari.datasets import collected_path
from dt_cnt.errors import UserError
from dt_cnt.progress import duration, say
from dt_cnt.runs import Run
from dt_cnt.runtime.devices import choose_device, describe_machine, using_threads
from dt_cnt.settings.common import TrainSettings
from dt_cnt.training.collector.settings import PRESETS, DqnSettings
from dt_cnt.training.collector.trainer import DqnTrainer

MAX_BLOCK_STEPS = 10_000  # between checkpoints, which write the finished games to the log
DEFAULT_STEPS = 300_000  # that train-atari collects for a game that has no data
STEPS_PER_SECOND = 400  # of the quick preset on two cores, to say how long that takes


def _entries(blocks: list[Path]) -> Entries:
    for block in blocks:
        yield from store_entries(open_store(block), ReadOptions())


def _settings(run: Run, game: str, preset: str | None, chosen: Overlay) -> DqnSettings:
    chosen = {"fast" if key == "train.fast" else key: value for key, value in chosen.items()}
    config.check_names(chosen, config.setting_names(DqnSettings))
    if not run.config.exists():
        return config.build(DqnSettings, PRESETS[preset or "dopamine"] | chosen)
    saved = Run.read(run.config)
    if (saved.get("task"), saved.get("game")) != ("dqn", game):
        raise UserError(f"{run.folder} does not hold a DQN for {game}. Choose another --out.")
    if preset not in (None, saved["preset"]):
        chosen = DqnSettings(**PRESETS[str(preset)]).model_dump() | chosen
    return config.resumed(DqnSettings, saved["settings"], chosen, run.folder, frozenset({"fast"}))


def _check_overwrite(out: Path, provenance: AtariProvenance, run: Run) -> None:
    """Refuse to replace a store, unless the run still has the log that it was sampled from."""
    earlier = check_overwrite(out, provenance, ignoring=("steps", "transitions"))
    can_continue = run.result.exists() and run.checkpoint.exists()
    logged_steps = Run.read(run.result)["steps"] if can_continue else 0
    if earlier is not None and (steps := earlier.provenance.origin.get("steps", 1)) > logged_steps:
        raise UserError(
            f"{out} was sampled from {steps:,} steps of a DQN that {run.folder} does not hold, so "
            "it could not be made again. Choose another --out, or pass --overwrite."
        )


def collect(
    out: Path,
    game: str,
    steps: int,
    transitions: int,
    preset: str | None = None,
    chosen: Overlay | None = None,
    device_name: str = "auto",
    overwrite: bool = False,
) -> Store:
    """A larger `steps` goes on from where an earlier call with the same `out` ended."""
    run, device = Run(out.with_name(f"{out.stem}-replay")), choose_device(device_name)
    run.check_usable()
    settings = _settings(run, game, preset, chosen or {})
    departures = ", ".join(f"{key}={value}" for key, value in settings.departures().items())
    provenance = AtariProvenance(
        game=game,
        source="collected",
        rewards_clipped=True,
        origin={
            "format": "collect",
            "settings": settings.model_dump(mode="json", exclude={"fast"}),
        },
        episode_origin="checkpoint",
        notes=(f"the DQN departs from Dopamine's settings: {departures}",) if departures else (),
    )
    if not overwrite:
        _check_overwrite(out, provenance, run)
    say(f"DQN on {game} for {steps:,} steps, on {device}. Its replay goes to {run.folder}.")
    say(f"Departures from Dopamine's settings: {departures or 'none'}.")
    with run.claimed():
        if _settings(run, game, preset, chosen or {}) != settings:
            raise UserError(f"Another DQN has been started in {run.folder}. Choose another --out.")
        task = DqnTrainer(provenance, settings, steps, run.folder / "log", device)
        if not run.config.exists():
            about = {"task": "dqn", "game": game, "preset": preset or "dopamine"}
            run.write(
                run.config, about | {"settings": settings.model_dump()} | describe_machine(device)
            )
        every = max(min(steps // 50, MAX_BLOCK_STEPS), 1000) // settings.update_period or 1
        intervals = dict.fromkeys(("log_every", "validate_every", "checkpoint_every"), every)
        loop = config.build(TrainSettings, intervals | {"batch_size": settings.batch_size})
        # With `overlap` the emulators have a core of their own, which the updates leave to them.
        with using_threads(max(torch.get_num_threads() - settings.overlap, 1)):
            result = run.write(run.result, Loop(task, run, loop, auxiliary=True).train())
        if not task.blocks:
            raise UserError(f"No game ended within {steps:,} steps. Raise --steps.")
        say(
            f"After {task.steps:,} steps and {duration(result['training_seconds'])}, the last "
            f"{len(task.scores)} games average {task.validate()['score_of_last_100']:.1f} in raw "
            "score. The store keeps rewards clipped to -1 and 1, as DQN replay does."
        )
        origin = provenance.origin | {"steps": task.steps, "transitions": transitions}
        replay = Shard(run.folder, partial(_entries, task.block_paths()), random_access=True)
        episodes = sample([replay], game, transitions, settings.seed)
        return save_episodes(
            out, episodes, provenance.model_copy(update={"origin": origin}), "Sampling"
        )


def collect_default_data(game: str) -> Store:
    say(
        f"There is no data for {game}, so a DQN will collect some first, once. That takes about "
        f"{duration(DEFAULT_STEPS / STEPS_PER_SECOND)} on two cores, and the same command resumes "
        "it. For better data, run `dt-cnt prepare-data collect` with more --steps."
    )
    return collect(collected_path(game), game, DEFAULT_STEPS, DEFAULT_STEPS, "quick")
