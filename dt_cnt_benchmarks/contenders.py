"""The Atari workloads that the benchmark times. Each is a function of no arguments, a `Work`."""

import base64
import itertools
import json
import subprocess
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn import functional as F

from dt_cnt.cnt.noise import Hint
from dt_cnt.data.store import Store
from dt_cnt.engine.loop import Loop
from dt_cnt.engine.runner import micro_batches
from dt_cnt.engine.trainer import Trainer, evaluating
from dt_cnt.envs.atari.emulator import AtariEnv
from dt_cnt.envs.spec import EnvOverrides
from dt_cnt.errors import UserError
from dt_cnt.evaluation import workers
from dt_cnt.evaluation.eval_config import eval_config_for
from dt_cnt.evaluation.policy import BatchedPolicy, rollout_generator
from dt_cnt.evaluation.rollout import ROUND_STEPS
from dt_cnt.runs import Run
from dt_cnt.settings.common import TrainSettings
from dt_cnt.training.trainer import RlTrainer
from dt_cnt_benchmarks.oracle import oracle_logits

Work = Callable[[], object]
Act = Callable[[np.ndarray, np.ndarray], list[int]]
GAMES, PLAY_STEPS = 10, ROUND_STEPS  # episodes, and steps of each, in one timed round
MATRIX_SIDE = 2048
PEER_STEPS = 20_000  # transitions that d3rlpy gets; more would not change its speed


def update(task: Trainer, settings: TrainSettings) -> Work:
    task.model.train()
    return Loop(task, Run("unused"), settings).update


def gather(task: RlTrainer) -> Work:
    updates = itertools.count(10**6)
    parts = micro_batches(task.loader.share, task.micro_batch)
    return lambda: list(task.loader.micro_batches(next(updates), parts))


def oracle_update(task: RlTrainer) -> Work:
    """An update of the reference model, on the same weights. Having no dropout favours it."""
    updates = itertools.count()

    def work() -> None:
        [(batch, hint, _)] = task.loader.micro_batches(next(updates), [slice(None)])
        hint = None if hint is None else Hint(*(part.to(task.device) for part in hint))
        with task.device:
            inputs: list[Any] = [*batch[:4], hint]
            logits = oracle_logits(task.model, *inputs)
        F.cross_entropy(logits[batch.mask], batch.actions[batch.mask]).backward()
        task.optimisers["model"].step()
        task.optimisers["model"].zero_grad()

    return work


def matrix_product(device: torch.device) -> Work:
    matrix = torch.ones(MATRIX_SIDE, MATRIX_SIDE, device=device)
    return lambda: matrix @ matrix


def play(store: Store, act: Act, games: Sequence[int] = range(GAMES)) -> Work:
    """Step emulators that were loaded beforehand. An episode that ends is restarted."""
    envs = [AtariEnv(store.game, store.protocol) for _ in games]
    frames = np.stack([env.reset(seed=1000 + i)[0] for i, env in zip(games, envs, strict=True)])
    rewards = np.zeros(len(games))

    def work() -> None:
        for _ in range(PLAY_STEPS):
            for i, action in enumerate(act(frames, rewards)):
                frames[i], rewards[i], terminated, truncated, _ = envs[i].step(action)
                if terminated or truncated:
                    frames[i] = envs[i].reset()[0]

    return work


@contextmanager
def our_play(task: RlTrainer, store: Store) -> Iterator[Work]:
    """Our rollouts, divided among processes as in `evaluation.rollout`, but without an end."""

    def endless(games: Sequence[int]) -> Iterator[None]:
        config = eval_config_for(task.agent.card, EnvOverrides())
        generators = list(map(rollout_generator, games))
        steps = play(
            store, BatchedPolicy(task.agent, config, [90] * len(games), generators).act, games
        )
        while True:
            with evaluating(task.model, task.device):
                steps()
            yield

    jobs = [endless(share) for share in workers.split(task.agent, range(GAMES))]
    with closing(workers.in_rounds(jobs)) as rounds:
        yield lambda: next(rounds)


class Peer:
    """One of d3rlpy's algorithms, running in another process. `ask` exchanges a line of JSON."""

    version = ""

    def __init__(self, process: "subprocess.Popen[str]", log: Path) -> None:
        self.process, self.log = process, log

    def ask(self, request: object) -> Any:
        assert self.process.stdin
        assert self.process.stdout
        with suppress(BrokenPipeError):
            print(json.dumps(request), file=self.process.stdin, flush=True)
        if answer := self.process.stdout.readline():
            return json.loads(answer)
        last = self.log.read_text(errors="replace").strip().rpartition("\n")[2]
        raise UserError(f"d3rlpy stopped: {last}. `make benchmark` installs version 2.8.1.")

    def act(self, frames: np.ndarray, rewards: np.ndarray) -> list[int]:
        steps = enumerate(zip(frames, rewards.tolist(), strict=True))
        return [self.ask([i, base64.b64encode(f.tobytes()).decode(), r]) for i, (f, r) in steps]


@contextmanager
def d3rlpy(python: Path, task: RlTrainer, store: Store, scratch: Path) -> Iterator[Peer]:
    count = min(int(np.searchsorted(store.episode_ends, PEER_STEPS)) + 1, len(store))
    steps, terminals = store.episode_ends[count - 1], np.zeros(len(store.actions))
    terminals[store.episode_ends - 1] = 1
    seen = np.concatenate([episode.frames for episode in itertools.islice(store, count)])
    kind = f"{task.settings.model.policy} on {'frames' if store.game else 'vectors'}"
    columns = store.actions, store.rewards, terminals
    np.savez(scratch / f"{kind}.npz", seen, *(column[:steps] for column in columns))
    shape = task.settings.model.model_dump() | {
        "kind": kind,
        "episodes": str(scratch / f"{kind}.npz"),
        "observation": task.spec.observation_shape,
        "quantiles": task.settings.algorithm_settings.get("quantiles"),
        "actions": task.spec.num_actions,
        "max_timestep": int(store.lengths.max()),
        "batch_size": task.settings.train.batch_size,
        "threads": torch.get_num_threads(),
        "device": f"{task.device.type}:{task.device.index or 0}",
    }
    command = [str(python.absolute()), "-P", str(Path(__file__).with_name("d3rlpy_peer.py"))]
    log, pipe = scratch / f"{kind}.log", subprocess.PIPE
    with log.open("w") as errors:
        process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=errors, text=True)
    try:
        peer = Peer(process, log)
        peer.version = peer.ask(shape)
        yield peer
    finally:
        process.kill()
        process.communicate()
