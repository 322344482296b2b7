"""Verifying a store: its structure, its fingerprint, and its episodes against the emulator."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from dt_cnt.data.atari.emulation import Emulation
from dt_cnt.data.episode import Episode
from dt_cnt.data.store import Store
from dt_cnt.envs.atari.builtin import RECIPE, Recorder
from dt_cnt.envs.atari.replayer import UNKNOWN, Replayer, ReplayResult
from dt_cnt.errors import UserError
from dt_cnt.progress import Progress

SHIFT_EVIDENCE = 100  # a shifted copy explains a mismatch if it replays this many steps further
STUCK_EVIDENCE = 10  # or if it needs this many fewer stuck frames: odds of a million to one
ANOTHER_GAME = 0.1  # a screen that differs in more than this share of pixels is from another game


def _check_contents(store: Store) -> Iterator[str]:
    try:
        store.check_values()
    except UserError as error:
        yield str(error)
    if store.rewards_clipped and np.abs(store.rewards).max() > 1:
        yield "The store says that its rewards are clipped, but some exceed 1."


def _shifted(episode: Episode, column: str, steps: int) -> Episode:
    moved: Any = np.roll(getattr(episode, column).astype(np.float64), steps)
    moved[0 if steps > 0 else -1] = UNKNOWN if column == "actions" else 0
    return replace(episode, **{column: moved})


def _early_actions(replayer: Replayer, episode: Episode, result: ReplayResult) -> dict[str, Any]:
    """Detect actions that are stored one step early, but still replay as sticky actions.

    This happens in Qbert, which ignores most actions. A delayed copy then needs far less sticking.
    """
    later = replayer.replay(_shifted(episode, "actions", 1), result.steps)
    if later.fault or result.stuck_frames - later.stuck_frames < STUCK_EVIDENCE:
        return {}
    detail = (
        f"the actions fit only if they stuck in {result.stuck_frames:,} emulator frames; "
        f"a step later, in {later.stuck_frames:,}"
    )
    cause = "the actions are stored one step early"
    return {"step": 0, "kind": "frame", "detail": detail, "cause": cause}


def _diagnose(replayer: Replayer, episode: Episode, stuck: ReplayResult) -> str:
    """Name the shift that would let the episode replay much further, if there is one."""
    goal = min(len(episode) - 1, stuck.steps + SHIFT_EVIDENCE)
    if goal > stuck.steps and stuck.fault != "first frame":
        columns = ("rewards", "actions") if stuck.fault == "reward" else ("actions",)
        for column, (steps, word) in product(columns, ((1, "early"), (-1, "late"))):
            if replayer.replay(_shifted(episode, column, steps), goal).steps == goal:
                return f"the {column} are stored one step {word}"
    return ""


def _judge(
    store: Store, replayer: Replayer, episode: Episode, result: ReplayResult
) -> tuple[bool, str]:
    """Return whether a replay that fell short proves a mismatch, and the likely cause."""
    if cause := _diagnose(replayer, episode, result):
        return True, cause
    if result.fault == "first frame":
        if replayer.distance_from_start(episode.frames[0]) > ANOTHER_GAME:
            return True, f"this is not {store.game}, or not as this emulator's ROM draws it"
        if store.source == "other":
            return False, "its recorder may have started games or made frames in another way"
    if result.certain or result.fault == "reward":
        return True, ""
    return False, f"the search gave up after {result.tries:,} tries"


def _repeat(store: Store, recorder: Recorder, count: int) -> int:
    """Rerun `count` episodes of built-in data. Return the first to differ, or `count`."""
    with Progress("Replaying", int(store.episode_ends[count - 1]), "steps") as progress:
        for index in range(count):
            episode, frame = store[index], recorder.start(index)
            terminated = truncated = False
            for step, action in enumerate(episode.actions.tolist()):
                if terminated or truncated or not np.array_equal(frame, episode.frames[step]):
                    return index
                frame, reward, terminated, truncated, _ = recorder.env.step(action)
                if reward != episode.rewards[step]:
                    return index
                progress.advance()
            if not (terminated or truncated) or terminated != episode.terminated:
                return index
    return count


def _replay(store: Store, episodes: int, max_steps: int) -> dict[str, Any]:
    chosen = np.linspace(0, len(store) - 1, min(episodes, len(store))).round().astype(int).tolist()
    format, seed, recipe = map(store.provenance.origin.get, ("format", "seed", "recipe"))
    is_builtin = format == "builtin" and store.protocol == Emulation()
    if is_builtin and isinstance(seed, int) and seed >= 0 and recipe == RECIPE:
        same = _repeat(store, Recorder(store.game, seed), chosen[-1] + 1)
        if same > chosen[-1]:
            return {"steps_verified": int(store.episode_ends[same - 1]), "episodes_verified": same}
        # Search the whole of the first episode that differs, to find the cause.
        report = _search(store, [same], int(store.lengths[same]))
        if "mismatch" in report or report["undecided"]:
            return report
    return _search(store, chosen, max_steps)


def _search(store: Store, chosen: list[int], max_steps: int) -> dict[str, Any]:
    replayer = Replayer(store.game, store.protocol, store.rewards_clipped)
    report: dict[str, Any] = {"steps_verified": 0, "episodes_verified": 0, "undecided": []}
    check_shift = True
    with Progress("Replaying", len(chosen), "episodes") as progress:
        for index in chosen:
            episode = store[index]
            # Steps without a reward cannot show that rewards are shifted.
            past_first_reward = int((episode.rewards != 0).argmax()) + 2
            result = replayer.replay(episode, max(max_steps, past_first_reward))
            if check_shift and result.fault is None and result.stuck_frames >= STUCK_EVIDENCE:
                if early := _early_actions(replayer, episode, result):
                    return report | {"mismatch": {"episode": index, **early}}
                check_shift = False  # a shift would affect every episode, so one check is enough
            report["steps_verified"] += result.steps
            report["episodes_verified"] += result.fault is None
            if result.fault is not None:
                proven, cause = _judge(store, replayer, episode, result)
                place: dict[str, Any] = {"episode": index, "step": result.steps}
                place |= {"kind": result.fault, "detail": result.detail, "cause": cause}
                if proven:
                    return report | {"mismatch": place}
                report["undecided"].append(place)
            progress.advance()
    return report


def verify(path: Path, episodes: int = 10, max_steps: int = 3000) -> dict[str, Any]:
    """Verify a store. Replay `episodes` evenly spaced episodes, each for `max_steps` or more.

    A built-in recording is instead rerun in full from its seed, up to the last of those episodes.
    """
    store = Store(path)
    problems = list(_check_contents(store))
    verdict: dict[str, Any] = {
        "file": str(path),
        "game": store.game,
        "steps": len(store.actions),
        "episodes": len(store),
        "problems": problems,
        "fingerprint_matches": store.read_fingerprint() == store.written_fingerprint,
        "unreplayable": store.provenance.unreplayable,
        "steps_verified": 0,
        "episodes_verified": 0,
        "mismatch": None,
        "undecided": [],
    }
    if not problems and not verdict["unreplayable"]:
        verdict |= _replay(store, episodes, max_steps)
    status = "not verifiable" if verdict["unreplayable"] or verdict["undecided"] else "passed"
    if problems or verdict["mismatch"] or not verdict["fingerprint_matches"]:
        status = "failed"
    return {"status": status, **verdict}


def format_verdict(verdict: dict[str, Any]) -> str:
    def where(place: dict[str, Any]) -> str:
        cause = f" Likely cause: {place['cause']}." if place["cause"] else ""
        return f"episode {place['episode']}, step {place['step']}: {place['detail']}.{cause}"

    lines = [f"{verdict['file']}: {verdict['status']}", *verdict["problems"]]
    changed = "The fingerprint does not match: the content changed after the store was written."
    lines.append("The fingerprint matches." if verdict["fingerprint_matches"] else changed)
    if verdict["unreplayable"]:
        lines.append(f"The emulator cannot replay this data: {verdict['unreplayable']}.")
    elif not verdict["problems"]:
        lines.append(
            f"The emulator reproduced {verdict['steps_verified']:,} of {verdict['steps']:,} steps "
            f"({verdict['steps_verified'] / verdict['steps']:.1%}), frames and rewards; "
            f"{verdict['episodes_verified']:,} of {verdict['episodes']:,} episodes replayed as far "
            "as asked."
        )
    if verdict["mismatch"]:
        lines.append(f"First mismatch at {where(verdict['mismatch'])}")
    lines += [f"Undecided at {where(place)}" for place in verdict["undecided"][:3]]
    return "\n".join(lines)
