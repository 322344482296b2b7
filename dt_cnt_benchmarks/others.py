"""The contenders beyond Atari's transformer: vectors, critics, sampling and the exported policy."""

import copy
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from dt_cnt.config import Overlay
from dt_cnt.data.recordings import write_store
from dt_cnt.data.store import Store
from dt_cnt.engine.loop import evaluating
from dt_cnt.rl.environments import Changes, GymTask
from dt_cnt.rl.export import export_policy
from dt_cnt.rl.gym import settings as gym
from dt_cnt.rl.policy import Histories, play_generator
from dt_cnt.rl.rules import rules_for
from dt_cnt.rl.task import RlTask
from dt_cnt.runs import Run
from dt_cnt_benchmarks.contenders import Work

REPEATS = 10  # of a piece of work that is too short to time once
OBSERVED, ACTED, EPISODE = 11, 3, 1000  # Hopper's sizes


def repeated(work: Work) -> Work:
    return lambda: [work() for _ in range(REPEATS)]


def vector_store(scratch: Path) -> Store:
    """Random numbers, which change no time."""
    rng = np.random.default_rng(0)
    shapes = (EPISODE, OBSERVED), (EPISODE, ACTED), EPISODE
    episodes = [tuple(rng.uniform(-1, 1, s).astype(np.float32) for s in shapes) for _ in range(20)]
    return write_store(scratch / "vectors.h5", episodes)


def vector_task(store: Store, chosen: Overlay, device: torch.device) -> RlTask:
    settings = gym.resolve(None, "paper", chosen)
    return RlTask(settings, store, GymTask(spaces=store.spaces), Run("unused"), device)


def deciding(task: RlTask, seen: np.ndarray, sample_steps: int = 1) -> Work:
    """A step of play for `len(seen)` games, with full windows and no environment."""
    rules, games = (
        rules_for(task.agent.card, Changes(), sample_steps=sample_steps),
        range(len(seen)),
    )
    histories = Histories(task.agent, rules, [90] * len(seen), list(map(play_generator, games)))

    def steps(count: int) -> None:
        with evaluating(task.model, task.device):
            for _ in range(count):
                histories.act(seen, np.zeros(len(seen)))

    steps(task.settings.model.context)
    return lambda: steps(REPEATS)


def exported(task: RlTask, frame: np.ndarray, scratch: Path) -> Work:
    import onnxruntime

    agent = replace(task.agent, model=copy.deepcopy(task.model).cpu(), device=torch.device("cpu"))
    export_policy(agent, rules_for(agent.card, Changes()), scratch / "policy.onnx")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Or its threads would go on spinning while the next contender is timed.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(scratch / "policy.onnx", options)
    kind: Callable[[str], Any] = {"tensor(float)": "float32"}.get
    given = {i.name: np.zeros(i.shape, kind(i.type) or i.type[7:-1]) for i in session.get_inputs()}
    given["observation"] = frame
    return repeated(lambda: session.run(None, given))
