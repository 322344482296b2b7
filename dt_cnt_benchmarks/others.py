"""The other RL workloads: vector observations, critics, denoising and the exported policy."""

import copy
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from dt_cnt.config import Overlay
from dt_cnt.data.recordings import write_store
from dt_cnt.data.store import Store
from dt_cnt.engine.trainer import evaluating
from dt_cnt.envs.gym.settings import GymSettings
from dt_cnt.envs.spec import EnvOverrides, GymEnvSpec
from dt_cnt.evaluation.eval_config import eval_config_for
from dt_cnt.evaluation.export import export_policy
from dt_cnt.evaluation.policy import BatchedPolicy, Policy, rollout_generator
from dt_cnt.runs import Run
from dt_cnt.runtime.devices import using_threads
from dt_cnt.training.resolver import apply_preset
from dt_cnt.training.trainer import RlTrainer
from dt_cnt_benchmarks.contenders import Work

REPEATS = 10  # calls in one timing, for a workload that is too short to time alone
OBSERVED, ACTED, EPISODE = 11, 3, 1000  # Hopper's observation size, action size and episode length
PUSH_T = 18, 2


def repeated(work: Work) -> Work:
    return lambda: [work() for _ in range(REPEATS)]


def vector_store(scratch: Path, observed: int = OBSERVED, acted: int = ACTED) -> Store:
    """Return a store of random vectors. Their values do not affect the timings."""
    rng = np.random.default_rng(0)
    shapes = (EPISODE, observed), (EPISODE, acted), EPISODE
    episodes = [tuple(rng.uniform(-1, 1, s).astype(np.float32) for s in shapes) for _ in range(20)]
    return write_store(scratch / f"vectors-{observed}.h5", episodes)


def vector_task(
    store: Store, chosen: Overlay, device: torch.device, preset: str = "paper"
) -> RlTrainer:
    settings, _ = apply_preset(GymSettings, preset, chosen | {"eval.episodes": 0})
    return RlTrainer(settings, store, GymEnvSpec(spaces=store.spaces), Run("unused"), device)


def deciding(task: RlTrainer, seen: np.ndarray, sample_steps: int = 1) -> Work:
    """Choose an action for each of `len(seen)` episodes, with full windows and no environment."""
    config = eval_config_for(task.agent.card, EnvOverrides(), sample_steps=sample_steps)
    generators = [rollout_generator(seed) for seed in range(len(seen))]
    histories = BatchedPolicy(task.agent, config, [90] * len(seen), generators)

    def steps(count: int) -> None:
        with evaluating(task.model, task.device):
            for _ in range(count):
                histories.act(seen, np.zeros(len(seen)))

    steps(task.settings.model.context)
    return lambda: steps(REPEATS)


def _session(task: RlTrainer, scratch: Path) -> tuple[Any, dict[str, np.ndarray]]:
    """Return the exported policy, and inputs for it."""
    import onnxruntime

    agent = replace(task.agent, model=copy.deepcopy(task.model).cpu(), device=torch.device("cpu"))
    export_policy(agent, eval_config_for(agent.card, EnvOverrides()), scratch / "policy.onnx")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Otherwise its threads would keep spinning while the next workload is timed.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(scratch / "policy.onnx", options)
    kind: Callable[[str], Any] = {"tensor(float)": "float32"}.get
    inputs = session.get_inputs()
    return session, {i.name: np.zeros(i.shape, kind(i.type) or i.type[7:-1]) for i in inputs}


def exported(task: RlTrainer, frame: np.ndarray, scratch: Path) -> Work:
    session, given = _session(task, scratch)
    return repeated(lambda: session.run(None, given | {"observation": frame}))


@using_threads(1)
def planning(scratch: Path, chosen: Overlay, onnx: bool) -> dict[str, Work]:
    """Time `act` for the demos preset on one core, with and without predicting a new chunk."""
    store = vector_store(scratch, *PUSH_T)
    task, seen = vector_task(store, chosen, torch.device("cpu"), "demos"), store[0].frames[0]
    task.model.eval()
    policy = Policy(task.agent, eval_config_for(task.agent.card, EnvOverrides()))
    policy.reset()
    policy.act(seen)

    @using_threads(1)
    def act(steps: int) -> None:
        assert policy._batch
        policy._batch.state["steps"] = torch.tensor([steps])
        policy.act(seen)

    works: dict[str, Work] = {}
    session, given = _session(task, scratch) if onnx else (None, {})
    for name, steps in ("plan", 0), ("act", 1):
        works[f"demos: {name} in torch"] = repeated(partial(act, steps))
        if session:
            inputs = given | {"past/steps": np.array([steps])}
            works[f"demos: {name} in onnxruntime"] = repeated(partial(session.run, None, inputs))
    return works
