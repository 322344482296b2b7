"""Which runs belong together, what to call them, and which to compare."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from dt_cnt.atari.published import RANDOM_AND_HUMAN
from dt_cnt.atari.settings import resolve
from dt_cnt.config import Layer, flatten
from dt_cnt.experiments.report.records import Record

METHODS = ("baseline", "only-noise", "cnt")
# What names a difference best comes first. The data's fingerprint comes last.
TELLING = ("source", "protocol", "preset", "model.name", "model.policy", "model.channels", "split")
OF_THE_GAME = ("game", "data", "target")


@dataclass
class Arm:
    """The runs of one method, by seed."""

    settings: Layer
    name: str = ""
    records: list[Record] = field(default_factory=list)

    @property
    def method(self) -> str:
        return str(self.settings["cnt.method"])

    @property
    def scores(self) -> list[float]:
        return [record.score for record in self.records]


@dataclass
class Group:
    """Runs that differ only in their method and their seed."""

    conditions: Layer
    name: str = ""
    arms: list[Arm] = field(default_factory=list)

    @property
    def game(self) -> str | None:
        return self.conditions.get("game")

    @property
    def subject(self) -> str:
        return str(self.game or self.conditions["task"])


def _key(layer: Layer, without: Sequence[str] = ()) -> str:
    return repr(sorted(item for item in layer.items() if item[0] not in without))


def _distinctions(layers: Sequence[Layer]) -> list[str]:
    """Describe each layer by as few of its values as tell them all apart."""
    keys = {key for layer in layers for key in layer}
    order = [key for key in TELLING if key in keys] + sorted(keys - {*TELLING, "data"}) + ["data"]
    names: list[list[str]] = [[] for _ in layers]
    for key in order:
        values = [layer.get(key) for layer in layers]
        if len({repr(pair) for pair in zip(names, values, strict=True)}) > len(
            set(map(repr, names))
        ):
            for name, value in zip(names, values, strict=True):
                shown = (
                    f"{value:g}"
                    if isinstance(value, float) and float(f"{value:g}") == value
                    else value
                )
                name.append(f"{key}={str(value)[:8] if key == 'data' else shown}")
    return [", ".join(name) for name in names]


def _name_all(
    things: Sequence[Arm | Group], titles: Sequence[str], layers: Sequence[Layer]
) -> None:
    for title in set(titles):
        alike = [i for i, other in enumerate(titles) if other == title]
        for i, detail in zip(alike, _distinctions([layers[i] for i in alike]), strict=True):
            things[i].name = f"{title} ({detail})" if detail else title


def pool(records: Sequence[Record]) -> tuple[list[Group], list[tuple[str, str]]]:
    """Return the groups, and each run that only repeats another, with the reason."""
    groups: dict[str, Group] = {}
    repeats = []
    for record in sorted(records, key=lambda record: record.seed):
        group = groups.setdefault(_key(record.conditions), Group(record.conditions))
        if not any(arm.settings == record.arm for arm in group.arms):
            group.arms.append(Arm(record.arm))
        [arm] = [arm for arm in group.arms if arm.settings == record.arm]
        if arm.records and arm.records[-1].seed == record.seed:
            repeats.append((record.run, f"the same settings and seed as {arm.records[-1].run}"))
        else:
            arm.records.append(record)
    found = list(groups.values())
    _name_all(found, [group.subject for group in found], [group.conditions for group in found])
    for group in found:
        arms = group.arms
        titles = [a.method + ", Laplace" * (a.settings.get("cnt.noise") == "laplace") for a in arms]
        _name_all(arms, titles, [arm.settings for arm in arms])
        arms.sort(key=lambda arm: (METHODS.index(arm.method), arm.name))
    return sorted(found, key=lambda group: (not group.game, group.name)), list(
        dict.fromkeys(repeats)
    )


def contrasts(group: Group) -> Iterator[tuple[Arm, Arm]]:
    """Pair each CNT arm with the baseline, and with the only-noise arm of the same size."""
    for arm in (arm for arm in group.arms if arm.method == "cnt"):
        yield from ((arm, other) for other in group.arms if other.method == "baseline")
        free = "cnt.method", "cnt.noise"
        controls = [
            other
            for other in group.arms
            if other.method == "only-noise"
            and _key(other.settings, free) == _key(arm.settings, free)
        ]
        same = [c for c in controls if c.settings["cnt.noise"] == arm.settings["cnt.noise"]]
        yield from ((arm, other) for other in same or controls)


def _untuned(group: Group) -> Layer:
    """Return the conditions, with "usual" for those that the preset and the game's file give."""
    c = group.conditions
    usual = flatten(resolve(c["game"], c["preset"], {}).model_dump(exclude={"preset"}))
    return c | {key: "usual" for key in c if key in usual and c[key] == usual[key]}


def suites(groups: Sequence[Group]) -> list[list[Group]]:
    """Return the sets of games that have human scores, and equal or usual settings."""
    alike = defaultdict(list)
    for group in (group for group in groups if group.game in RANDOM_AND_HUMAN):
        alike["usual", _key(_untuned(group), OF_THE_GAME)].append(group)
        alike["same", _key(group.conditions, OF_THE_GAME)].append(group)
    found = {
        frozenset(map(id, suite)): suite
        for suite in alike.values()
        if len({group.game for group in suite}) == len(suite) > 1
    }
    return [suite for ids, suite in found.items() if not any(ids < other for other in found)]
