"""Which runs belong together, what to call them, and which to compare.

Runs that differ only in their seed are an *arm*. Arms that stand side by side are a *group*, which
is a row of the tables. A group has one task: the same data, scored in the same way.
"""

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

# What names a difference best comes first. The data's fingerprint comes last.
TELLING = ("source", "protocol", "preset", "model.name", "model.policy", "model.channels", "split")
OF_THE_GAME = ("game", "data", "target")
DRAWING = ("model.gaussian", "eval.sample_steps")  # an arm's kind names these
T = TypeVar("T")


@dataclass(eq=False)
class Arm:
    records: list[Record]  # by seed
    name: str = ""
    is_control: bool = False  # the user named it as that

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
        return self.settings.get("model.policy", "dt") in IMITATION

    @property
    def kind(self) -> str:
        """Return what to call it if it has no name."""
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
        """Return its settings without those of CNT, and of drawing continuous actions."""
        return {k: v for k, v in self.settings.items() if k[:4] != "cnt." and k not in DRAWING}

    @property
    def recipe(self) -> Overlay:
        """Return those of CNT. An own model's size, which differs between games, is not one."""
        return {k: v for k, v in self.settings.items() if k[:4] == "cnt." and k != "cnt.model"}

    @property
    def rank(self) -> tuple[int, bool, str]:
        """Return its place in a table."""
        return METHODS.index(self.method), self.name != self.method, self.name

    @property
    def scores(self) -> list[float]:
        return [record.score for record in self.records]


@dataclass(eq=False)
class Group:
    arms: list[Arm]
    name: str = ""
    names: list[str] = field(default_factory=list)  # those that all of its arms share

    @property
    def conditions(self) -> Overlay:
        """Return the task, and the settings in which the arms agree."""
        first, *rest = (arm.network for arm in self.arms)
        shared = {k: v for k, v in first.items() if all(other.get(k) == v for other in rest)}
        return self.arms[0].records[0].task | shared

    @property
    def game(self) -> str | None:
        """Return its game or its environment. A vision task has none."""
        task = self.arms[0].records[0].task
        return task.get("game") or task.get("env")

    @property
    def subject(self) -> str:
        return self.arms[0].records[0].subject

    @property
    def style(self) -> str:
        """Return the format of its scores."""
        small = "env" in self.conditions and all(abs(x) < 10 for a in self.arms for x in a.scores)
        return ",.1f" if self.game and not small else ".2f"


def split(things: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    by_key = defaultdict(list)
    for thing in things:
        by_key[key(thing)].append(thing)
    return list(by_key.values())


def _key(overlay: Overlay, without: Collection[str] = ()) -> str:
    return repr(sorted(item for item in overlay.items() if item[0] not in without))


def _telling_keys(overlays: Sequence[Overlay], first: Sequence[str] = ()) -> list[str]:
    """Return few keys whose values tell the overlays apart as well as all would."""
    keys = {key for overlay in overlays for key in overlay}
    kept: list[str] = []
    for key in dict.fromkeys([*first, *TELLING, *sorted(keys - {"data"}), "data"]):
        before, after = (
            {repr([overlay.get(k) for k in some]) for overlay in overlays}
            for some in (kept, [*kept, key])
        )
        if len(after) > len(before):
            kept.append(key)
    return kept


def _assignment(key: str, value: object) -> str:
    if isinstance(value, float) and float(f"{value:g}") == value:
        value = f"{value:g}"
    return f"{key}={str(value)[:8] if key == 'data' else value}"


def _name_all(
    things: Sequence[Arm | Group], overlays: Sequence[Overlay], first: Sequence[str]
) -> None:
    """Add to equal names the values that tell them apart."""
    for alike in split(zip(things, overlays, strict=True), lambda pair: pair[0].name):
        if keys := _telling_keys([overlay for _, overlay in alike], first):
            for thing, overlay in alike:
                thing.name += f" ({', '.join(_assignment(k, overlay.get(k)) for k in keys)})"


def without_repeats(records: Iterable[Record]) -> tuple[list[Record], list[tuple[str, str]]]:
    """Return the records, and each run that only repeats another, with the reason."""
    alike = split(records, lambda r: (_key(r.task), _key(r.settings), r.names, r.seed))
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
    """Return the arms that the user means. A name of their own outranks a method's."""
    matching = [arm for arm in arms if control is not None and _matches(arm, control)]
    return [arm for arm in matching if control in arm.names] or matching


def _groups(arms: list[Arm], control: str | None, first: Sequence[str]) -> Iterator[Group]:
    """Divide one task's arms, so that no name or method stands twice in a group.

    With a control, divide them only so that each group has one of it.
    """
    if controls := _controls(arms, control):
        for arm in controls:
            arm.is_control = True
        # `optim.lr=0.1` is a control for each method; `cnt` is one for each network alone.
        overlays = [arm.settings if "=" in str(control) else arm.network for arm in controls]
        axes = _telling_keys(overlays, [*first, "cnt.method"])
    else:
        # A name that covers several methods is a regime's, and no arm's.
        kinds = {n: {a.kind for a in arms if n in a.names} for arm in arms for n in arm.names}
        alike = split(arms, lambda a: (a.kind, *(n for n in a.names if len(kinds[n]) == 1)))
        axes = [key for same in alike for key in _telling_keys([a.network for a in same], first)]
    return map(Group, split(arms, lambda arm: repr([arm.settings.get(key) for key in axes])))


def _name_arms(group: Group, first: Sequence[str]) -> None:
    arms = group.arms
    if len(arms) > 1:
        group.names = [name for name in arms[0].names if all(name in a.names for a in arms)]
    for arm in arms:
        own = [name for name in arm.names if name not in group.names]
        peers = [a for a in arms if own and all(name in a.names for name in own)]
        arm.name = ", ".join(own if len({a.kind for a in peers}) == 1 else [*own, arm.kind])
    _name_all(arms, [arm.settings for arm in arms], first)
    # A bare method must not hide that its arm was trained in another way than its neighbours.
    bare = [arm for arm in arms if arm.name == arm.kind and arm.imitates]
    shown = ("model.policy", "data.top_fraction")
    overlays = [{k: v for k, v in arm.network.items() if k not in shown} for arm in bare]
    if keys := _telling_keys(overlays, first):
        for arm in bare:
            arm.name += f" ({', '.join(_assignment(k, arm.settings.get(k)) for k in keys)})"
    arms.sort(key=lambda arm: arm.rank)


def beside_targets(records: Sequence[Record]) -> list[Record]:
    """Let a run that takes no target return stand with those that were asked for the most."""
    found = []
    for alike in split(records, lambda r: _key(r.task, ["target"])):
        targets = [r.task["target"] for r in alike if r.task.get("target") is not None]
        for record in alike:
            joins = targets and record.task["target"] is None
            found.append(
                replace(record, task=record.task | {"target": max(targets)}) if joins else record
            )
    return found


def pool(
    records: Iterable[Record], control: str | None = None, first: Sequence[str] = ()
) -> list[Group]:
    """Arrange the records. To name a difference, the settings in `first` are tried first."""
    groups: list[Group] = []
    for task in split(sorted(records, key=lambda r: r.seed), lambda r: _key(r.task)):
        arms = [Arm(same) for same in split(task, lambda r: (_key(r.settings), r.names))]
        groups += _groups(arms, control, first)
    for group in groups:
        _name_arms(group, first)
        names = ", ".join(name for name in group.names if name != group.subject)
        group.name = f"{group.subject}: {names}" if names else group.subject
    _name_all(groups, [group.conditions for group in groups], first)
    return sorted(groups, key=lambda group: (not group.game, group.name))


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

    Without one, pair each CNT arm with the baseline and with the only-noise arm of its network.
    """
    if control is not None:
        for named in (arm for arm in group.arms if arm.is_control):
            yield from ((arm, named) for arm in group.arms if arm is not named)
        return
    for arm in (arm for arm in group.arms if arm.method in HINTED):
        peers = [other for other in group.arms if other.network == arm.network]
        yield from ((arm, other) for other in peers if other.method == "baseline")
        peers = [other for other in peers if other.method == "only-noise"]
        for key in ("cnt.width", "cnt.features"):  # it must have as many parameters
            peers = [other for other in peers if other.settings[key] == arm.settings[key]]
        for key in sorted(arm.settings, key=lambda key: key != "cnt.noise"):  # and is the nearest
            peers = [p for p in peers if p.settings.get(key) == arm.settings[key]] or peers
        yield from ((arm, other) for other in peers)


def suites(groups: Sequence[Group]) -> list[list[Group]]:
    """Return the sets of games with human scores whose settings are equal, or were asked for alike.

    Games were asked for alike if all that differs came from their presets and their own files.
    """

    def asked(group: Group) -> str:
        first = group.arms[0].records[0]
        chosen = {"preset", *first.chosen, *first.task}
        return _key({k: v for k, v in group.conditions.items() if k in chosen}, OF_THE_GAME)

    games = [group for group in groups if group.game in RANDOM_AND_HUMAN]
    alike = split(games, asked) + split(games, lambda g: _key(g.conditions, OF_THE_GAME))
    found = {
        frozenset(suite): suite
        for suite in alike
        if len({group.game for group in suite}) == len(suite) > 1
    }
    return [suite for members, suite in found.items() if not any(members < m for m in found)]
