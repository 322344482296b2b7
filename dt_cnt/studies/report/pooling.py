"""Grouping runs, naming the groups, and choosing which to compare.

Runs that differ only in their seed are an *arm*. Arms that can be compared form a *group*, which is
one row of the summary table. All arms of a group have the same data and the same evaluation.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

from dt_cnt.cnt.recipe import HINTED, METHODS
from dt_cnt.config import Overlay
from dt_cnt.envs.atari.published import RANDOM_AND_HUMAN
from dt_cnt.errors import UserError, suggestion
from dt_cnt.settings.algorithms import IMITATION, facts_of
from dt_cnt.studies.report.records import Record

# To tell arms or groups apart in a label, these keys are tried first.
SALIENT = ("source", "protocol", "preset", "model.name", "model.policy", "model.channels", "split")
PER_GAME = ("game", "data", "target")  # what may differ between the games of one suite
SAMPLING = ("model.gaussian", "eval.sample_steps")  # how continuous actions are sampled
VARIOUS = "various"  # stands for the value of a setting in which a group's own arms differ
NUMBER = re.compile(r"(\d+(?:\.\d+)?(?:e[-+]?\d+)?)")
T = TypeVar("T")


def _natural_order(name: str) -> list[str | float]:
    """Return a key that sorts the numbers in names by value, so that 3 comes before 10."""
    return [float(part) if i % 2 else part for i, part in enumerate(NUMBER.split(name))]


@dataclass(eq=False)
class Arm:
    records: list[Record]  # sorted by seed
    name: str = ""
    is_control: bool = False  # --control selects it

    @property
    def settings(self) -> Overlay:
        return self.records[0].settings

    @property
    def names(self) -> tuple[str, ...]:
        return self.records[0].names

    @property
    def method(self) -> str:
        return str(self.settings["cnt.method"])

    @property
    def imitates(self) -> bool:
        """Say whether it is trained by supervised learning alone. Vision runs have no policy."""
        return "model.policy" not in self.settings or self.settings["model.policy"] in IMITATION

    @property
    def kind(self) -> str:
        """Return the arm's default label, such as "cnt, Laplace", "IQL" or "10%BC"."""
        share, policy = self.settings.get("data.top_fraction", 1), self.settings.get("model.policy")
        parts = [] if self.imitates else [facts_of(str(policy)).title]
        clones = self.imitates and not facts_of(str(policy)).reads_target
        parts += [] if (parts or clones) and self.method == "baseline" else [self.method]
        if self.settings.get("cnt.noise") == "laplace":
            parts.append("Laplace")
        if self.settings.get("model.gaussian"):
            parts.append("Gaussian")
        if (steps := self.settings.get("eval.sample_steps") or 1) > 1:
            parts.append(f"{steps} steps")
        if clones:
            parts.append("BC" if share == 1 else f"{100 * share:g}%BC")
        elif share < 1:
            parts.append(f"best {100 * share:g}%")
        return ", ".join(parts)

    @property
    def network(self) -> Overlay:
        """Return the settings that a CNT arm must share with the baseline it is tested against."""
        return {k: v for k, v in self.settings.items() if k[:4] != "cnt." and k not in SAMPLING}

    @property
    def recipe(self) -> Overlay:
        """Return CNT's settings, without the size of a user's model, which differs by game."""
        return {k: v for k, v in self.settings.items() if k[:4] == "cnt." and k != "cnt.model"}

    @property
    def sort_key(self) -> tuple[int, bool, list[str | float]]:
        return METHODS.index(self.method), self.name != self.method, _natural_order(self.name)

    @property
    def scores(self) -> list[float]:
        return [record.score for record in self.records]


@dataclass(eq=False)
class Group:
    arms: list[Arm]
    name: str = ""
    names: list[str] = field(default_factory=list)  # the parts of --name that all its arms share

    @property
    def conditions(self) -> Overlay:
        """Return the task, and the settings in which the arms agree."""
        first, *rest = (arm.network for arm in self.arms)
        shared = {k: v for k, v in first.items() if all(other.get(k) == v for other in rest)}
        return self.arms[0].records[0].task | shared

    @property
    def game(self) -> str | None:
        """Return the Atari game or Gymnasium environment, or None for a vision task."""
        task = self.arms[0].records[0].task
        return task.get("game") or task.get("env")

    @property
    def subject(self) -> str:
        return self.arms[0].records[0].subject

    @property
    def style(self) -> str:
        """Return the format specification for the group's scores."""
        small = "env" in self.conditions and all(abs(x) < 10 for a in self.arms for x in a.scores)
        return ",.1f" if self.game and not small else ".2f"


def group_by(things: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    by_key = defaultdict(list)
    for thing in things:
        by_key[key(thing)].append(thing)
    return list(by_key.values())


def _key(overlay: Overlay, without: Collection[str] = ()) -> str:
    return repr(sorted(item for item in overlay.items() if item[0] not in without))


def _distinguishing_keys(overlays: Sequence[Overlay], first: Sequence[str] = ()) -> list[str]:
    """Greedily pick a few keys that tell the overlays apart.

    The data's hash, and then keys that have no one value, say little and so are tried last.
    """
    keys = {key for overlay in overlays for key in overlay}
    picked: list[str] = []
    candidates = dict.fromkeys([*first, *SALIENT, *sorted(keys - {"data"}), "data"])
    for key in sorted(candidates, key=lambda k: any(o.get(k) == VARIOUS for o in overlays)):
        before, after = (
            {repr([overlay.get(k) for k in some]) for overlay in overlays}
            for some in (picked, [*picked, key])
        )
        if len(after) > len(before):
            picked.append(key)
    return picked


def _assignment(key: str, value: object) -> str:
    if isinstance(value, float) and float(f"{value:g}") == value:
        value = f"{value:g}"
    return f"{key}={str(value)[:8] if key == 'data' else value}"


def _disambiguate(
    things: Sequence[Arm | Group], overlays: Sequence[Overlay], first: Sequence[str]
) -> None:
    """Where names are equal, append the settings that differ, as in "cnt (optim.lr=0.01)"."""
    for alike in group_by(zip(things, overlays, strict=True), lambda pair: pair[0].name):
        if keys := _distinguishing_keys([overlay for _, overlay in alike], first):
            for thing, overlay in alike:
                thing.name += f" ({', '.join(_assignment(k, overlay.get(k)) for k in keys)})"


def without_repeats(records: Iterable[Record]) -> tuple[list[Record], list[tuple[str, str]]]:
    """Drop each run that repeats another's settings and seed. Also return those, with reasons."""
    alike = group_by(records, lambda r: (_key(r.task), _key(r.settings), r.names, r.seed))
    repeats = {
        other.run: f"the same settings and seed as {first.run}"
        for first, *others in alike
        for other in others
    }
    return [first for first, *_ in alike], list(repeats.items())


def _matches(arm: Arm, control: str) -> bool:
    """Say whether the arm has that name, that method, or that setting as in `optim.lr=0.1`."""
    if control in (*arm.names, ", ".join(arm.names)):
        return True
    if control == arm.kind or (control == "%BC" and arm.kind.endswith(control)):
        return True
    key, _, value = (part.strip() for part in control.partition("="))
    if key not in arm.settings:
        return False
    try:
        return bool(float(value) == arm.settings[key])
    except ValueError:
        return value.lower() == str(arm.settings[key]).lower()


def _controls(arms: list[Arm], control: str | None) -> list[Arm]:
    """Return the arms that --control selects. A match by --name takes precedence over others."""
    matching = [arm for arm in arms if control is not None and _matches(arm, control)]
    return [arm for arm in matching if control in arm.names] or matching


def _groups(arms: list[Arm], control: str | None, first: Sequence[str]) -> Iterator[Group]:
    """Group one task's arms. A group has each label once, or with --control, one control."""
    if controls := _controls(arms, control):
        for arm in controls:
            arm.is_control = True
        # `optim.lr=0.1` gives each method its own group, and `cnt` gives each network one.
        overlays = [arm.settings if "=" in str(control) else arm.network for arm in controls]
        axes = _distinguishing_keys(overlays, [*first, "cnt.method"])
    else:
        # A name that several methods share labels a group, not an arm.
        kinds = {n: {a.kind for a in arms if n in a.names} for arm in arms for n in arm.names}
        alike = group_by(arms, lambda a: (a.kind, *(n for n in a.names if len(kinds[n]) == 1)))
        networks = ([arm.network for arm in same] for same in alike)
        axes = [key for overlays in networks for key in _distinguishing_keys(overlays, first)]
    return map(Group, group_by(arms, lambda arm: repr([arm.settings.get(key) for key in axes])))


def _name_arms(group: Group, first: Sequence[str]) -> None:
    arms = group.arms
    if len(arms) > 1:
        group.names = [name for name in arms[0].names if all(name in a.names for a in arms)]
    for arm in arms:
        unshared = [name for name in arm.names if name not in group.names]
        peers = [a for a in arms if unshared and all(name in a.names for name in unshared)]
        name_is_enough = len({a.kind for a in peers}) == 1
        arm.name = ", ".join(unshared if name_is_enough else [*unshared, arm.kind])
    _disambiguate(arms, [arm.settings for arm in arms], first)
    # An arm that is labelled only by its method must still show where its other settings differ.
    bare = [arm for arm in arms if arm.name == arm.kind and arm.imitates]
    in_label = ("model.policy", "data.top_fraction")
    overlays = [{k: v for k, v in arm.network.items() if k not in in_label} for arm in bare]
    if keys := _distinguishing_keys(overlays, first):
        for arm in bare:
            arm.name += f" ({', '.join(_assignment(k, arm.settings.get(k)) for k in keys)})"
    arms.sort(key=lambda arm: arm.sort_key)


def align_targets(records: Sequence[Record]) -> list[Record]:
    """Give a run that takes no target return its task's highest one, so that it can be compared."""
    aligned = []
    for alike in group_by(records, lambda r: _key(r.task, ["target"])):
        targets = [r.task["target"] for r in alike if r.task.get("target") is not None]
        for record in alike:
            if targets and record.task["target"] is None:
                record = replace(record, task=record.task | {"target": max(targets)})
            aligned.append(record)
    return aligned


def pool(
    records: Iterable[Record], control: str | None = None, first: Sequence[str] = ()
) -> list[Group]:
    """Sort records into labelled arms and groups. Labels prefer the settings in `first`."""
    groups: list[Group] = []
    for task in group_by(sorted(records, key=lambda r: r.seed), lambda r: _key(r.task)):
        arms = [Arm(same) for same in group_by(task, lambda r: (_key(r.settings), r.names))]
        groups += _groups(arms, control, first)
    for group in groups:
        _name_arms(group, first)
        names = ", ".join(name for name in group.names if name != group.subject)
        group.name = f"{group.subject}: {names}" if names else group.subject
    overlays = [dict.fromkeys(g.arms[0].network, VARIOUS) | g.conditions for g in groups]
    _disambiguate(groups, overlays, first)
    return sorted(groups, key=lambda group: (not group.game, _natural_order(group.name)))


def check_control(groups: Sequence[Group], control: str | None) -> None:
    """Refuse a control that names no arm, or several in one group."""
    if control is None or not groups:
        return
    if not any(arm.is_control for group in groups for arm in group.arms):
        arms = [arm for group in groups for arm in group.arms]
        known = sorted({name for arm in arms for name in arm.names or [arm.kind]})
        raise UserError(
            f"--control {control} names no arm.{suggestion(control, known)} Give one of "
            f"{'; '.join(known[:20])}; or a setting, such as optim.lr=0.1."
        )
    for group in groups:
        if len(named := [arm.name for arm in group.arms if arm.is_control]) > 1:
            raise UserError(
                f"--control {control} fits several arms of {group.name}: {'; '.join(named)}. "
                "Name one by a setting, such as cnt.width=16, or give it a --name."
            )


def contrasts(group: Group, control: str | None = None) -> Iterator[tuple[Arm, Arm]]:
    """Pair every other arm with the control.

    Without a control, pair each CNT arm with the baseline and only-noise arms of the same network.
    """
    if control is not None:
        for named in (arm for arm in group.arms if arm.is_control):
            yield from ((arm, named) for arm in group.arms if arm is not named)
        return
    for arm in (arm for arm in group.arms if arm.method in HINTED):
        peers = [other for other in group.arms if other.network == arm.network]
        yield from ((arm, other) for other in peers if other.method == "baseline")
        peers = [other for other in peers if other.method == "only-noise"]
        for key in ("cnt.width", "cnt.features"):  # the control needs as many parameters
            peers = [other for other in peers if other.settings[key] == arm.settings[key]]
        for key in sorted(arm.settings, key=lambda key: key != "cnt.noise"):  # the closest match
            peers = [p for p in peers if p.settings.get(key) == arm.settings[key]] or peers
        yield from ((arm, other) for other in peers)


def suites(groups: Sequence[Group]) -> list[list[Group]]:
    """Return the sets of Atari games whose human-normalised scores may be aggregated.

    Their settings must be equal, or differ only by their presets and the games' config files.
    """

    def user_settings(group: Group) -> str:
        first = group.arms[0].records[0]
        chosen = {"preset", *first.chosen, *first.task}
        return _key({k: v for k, v in group.conditions.items() if k in chosen}, PER_GAME)

    games = [group for group in groups if group.game in RANDOM_AND_HUMAN]
    alike = group_by(games, user_settings) + group_by(games, lambda g: _key(g.conditions, PER_GAME))
    unique = {
        frozenset(suite): suite
        for suite in alike
        if len({group.game for group in suite}) == len(suite) > 1
    }
    return [suite for members, suite in unique.items() if not any(members < m for m in unique)]
