"""Testing arms against their controls, and saying what was found."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from dt_cnt.studies.report import stats
from dt_cnt.studies.report.pooling import Arm, Group, contrasts, split
from dt_cnt.studies.report.records import Record
from dt_cnt.studies.report.stats import Comparison
from dt_cnt.studies.report.tables import INTERVAL, Cell, Table, numbers


class Test(NamedTuple):
    group: Group
    arm: Arm
    control: Arm
    found: Comparison

    @property
    def claim(self) -> str:
        return f"{self.arm.name} is {'better' if self.found.difference.value > 0 else 'worse'}"


def run_tests(groups: Sequence[Group], control: str | None) -> list[Test]:
    pairs = [(group, *pair) for group in groups for pair in contrasts(group, control)]
    found = stats.compare([(arm.scores, other.scores) for _, arm, other in pairs])
    return [Test(*pair, one) for pair, one in zip(pairs, found, strict=True)]


def _verdict(test: Test) -> str:
    if test.found.detected:
        return f"{test.claim} than {test.control.name}"
    if test.found.p is not None:
        hopeless = f", nor with {stats.MAX_SEEDS:,} seeds at this size"
        _, low, high = test.found.difference
        corrected = " after Holm's correction" if low and high and low * high > 0 else ""
        return f"no detectable difference{corrected}{'' if test.found.seeds_needed else hopeless}"
    few = min(len(test.arm.records), len(test.control.records)) < 2
    return "too few seeds to test" if few else "no spread between seeds to test against"


def _ruled_out(test: Test) -> str | None:
    """Say how large a difference the interval excludes, where none was detected."""
    _, low, high = test.found.difference
    if test.found.detected or low is None or high is None:
        return None
    ends = {"gain": high, "loss": -low}
    return " or ".join(f"a {way} over {x:{test.group.style}}" for way, x in ends.items() if x > 0)


def line(test: Test) -> str:
    gap, low, high = (x if x is None else format(x, f"+{test.group.style}") for x in test.found[0])
    interval = f" (95% interval {low} to {high})" if low else ""
    pair = f"{test.arm.name} minus {test.control.name}"
    return f"  {test.group.name}: {pair} is {gap}{interval}; {_verdict(test)}"


def table(tests: Sequence[Test]) -> Table:
    caption = (
        "An arm minus its control, by Welch's t. The p value has Holm's correction for all the "
        "tests in this table; the interval has none. Seeds needed is a rough guide: with that many "
        "for each arm, this table would find a difference of this size four times in five."
    )
    columns = ["on", "method", "against", "difference", *INTERVAL, "p", "verdict", "seeds needed"]
    made = Table("comparisons", "Comparisons", caption, [*columns, "rules out"])
    for test in tests:
        group, arm, control, found = test
        figures = numbers(found.difference, f"+{group.style}") + numbers([found.p], ".2g")
        words: list[Cell] = [_verdict(test), None if found.detected else found.seeds_needed]
        made.rows.append([group.name, arm.name, control.name, *figures, *words, _ruled_out(test)])
    return made


def in_words(groups: Sequence[Group], tests: Sequence[Test], control: str | None) -> str:
    tested = [test for test in tests if test.found.p is not None]
    detected = [test for test in tested if test.found.detected]
    said = []
    for same in split(detected, lambda test: (test.group, test.claim)):
        controls = " and ".join(test.control.name for test in same)
        said.append(f"On {same[0].group.name}, {same[0].claim} than {controls}.")
    if not tested:
        said.append(
            "Nothing could be tested: that takes two seeds each of an arm and its control, "
            "with scores that vary."
        )
        if control is None:
            said.append("To compare arms other than CNT and its controls, pass --control.")
    if rest := len(tested) - len(detected):
        where = f"{rest} of the {len(tested)} comparisons" if tested[1:] else "the one comparison"
        said.append(
            f"There is no detectable difference in {where}. That does not show that the arms are "
            "equal: each interval says how large a difference is ruled out."
        )
    lacking = [group.name for group in groups if not any(arm.is_control for arm in group.arms)]
    if control is not None and lacking:
        said.append(f"There is no {control} to test against on {'; '.join(lacking)}.")
    return " ".join(said)


def unscored(what: str, records: Sequence[Record]) -> str:
    """Warn of runs without a score: the seeds that are left are no fair sample of their arm."""
    arms = Counter(", ".join(dict.fromkeys([r.subject, *r.names, Arm([r]).kind])) for r in records)
    listed = "; ".join(f"{count:,} of {arm}" for arm, count in sorted(arms.items()))
    return f" {what} count in no mean, which flatters their arms: {listed}." if arms else ""
