"""Testing arms against their controls, and stating the results in words."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from dt_cnt.studies.report import stats
from dt_cnt.studies.report.pooling import Arm, Group, contrasts, group_by
from dt_cnt.studies.report.records import Record
from dt_cnt.studies.report.stats import Comparison
from dt_cnt.studies.report.tables import INTERVAL, Cell, Table, numbers


class Test(NamedTuple):
    group: Group
    arm: Arm
    control: Arm
    result: Comparison

    @property
    def claim(self) -> str:
        return f"{self.arm.name} is {'better' if self.result.difference.value > 0 else 'worse'}"


def run_tests(groups: Sequence[Group], control: str | None) -> list[Test]:
    pairs = [(group, *pair) for group in groups for pair in contrasts(group, control)]
    results = stats.compare([(arm.scores, other.scores) for _, arm, other in pairs])
    return [Test(*pair, result) for pair, result in zip(pairs, results, strict=True)]


def _verdict(test: Test) -> str:
    if test.result.detected:
        return f"{test.claim} than {test.control.name}"
    if test.result.p is not None:
        hopeless = f", and {stats.MAX_SEEDS:,} seeds would not detect one this small"
        _, low, high = test.result.difference
        corrected = " after Holm's correction" if low and high and low * high > 0 else ""
        return f"no detectable difference{corrected}{'' if test.result.seeds_needed else hopeless}"
    few = min(len(test.arm.records), len(test.control.records)) < 2
    return "too few seeds to test" if few else "cannot be tested: no score varies between seeds"


def _ruled_out(test: Test) -> str | None:
    """Say how large a difference the interval excludes, where none was detected."""
    _, low, high = test.result.difference
    if test.result.detected or low is None or high is None:
        return None
    ends = {"gain": high, "loss": -low}
    return " or ".join(f"a {way} over {x:{test.group.style}}" for way, x in ends.items() if x > 0)


def line(test: Test) -> str:
    gap, low, high = (x if x is None else format(x, f"+{test.group.style}") for x in test.result[0])
    interval = f" (95% interval {low} to {high})" if low else ""
    pair = f"{test.arm.name} minus {test.control.name}"
    return f"  {test.group.name}: {pair} is {gap}{interval}; {_verdict(test)}"


def table(tests: Sequence[Test]) -> Table:
    caption = (
        "Each row is an arm's mean minus its control's, with Welch's t-test. The p value has "
        "Holm's correction for all tests in this table; the interval does not. Seeds needed is "
        "roughly how many seeds per arm give an 80% chance of detecting a difference of this size."
    )
    columns = ["on", "method", "against", "difference", *INTERVAL, "p", "verdict", "seeds needed"]
    rows = []
    for test in tests:
        group, arm, control, result = test
        figures = numbers(result.difference, f"+{group.style}") + numbers([result.p], ".2g")
        words: list[Cell] = [_verdict(test), None if result.detected else result.seeds_needed]
        rows.append([group.name, arm.name, control.name, *figures, *words, _ruled_out(test)])
    return Table("comparisons", "Comparisons", caption, [*columns, "rules out"], rows)


def in_words(groups: Sequence[Group], tests: Sequence[Test], control: str | None) -> list[str]:
    """Return the findings that open a report."""
    tested = [test for test in tests if test.result.p is not None]
    detected = [test for test in tested if test.result.detected]
    sentences = []
    for same in group_by(detected, lambda test: (test.group, test.claim)):
        controls = " and ".join(test.control.name for test in same)
        sentences.append(f"On {same[0].group.name}, {same[0].claim} than {controls}.")
    if not tested:
        sentences.append(
            "Nothing could be tested. A test needs two seeds each of an arm and its control, "
            "with scores that vary."
        )
        if control is None:
            sentences.append("To compare arms other than CNT and its controls, pass --control.")
    if rest := len(tested) - len(detected):
        where = f"{rest} of the {len(tested)} comparisons" if tested[1:] else "the one comparison"
        sentences.append(
            f"There is no detectable difference in {where}. That does not show that the arms are "
            "equal: each interval says how large a difference is ruled out."
        )
    lacking = [group.name for group in groups if not any(arm.is_control for arm in group.arms)]
    if control is not None and lacking:
        sentences.append(f"There is no {control} to test against on {'; '.join(lacking)}.")
    return sentences


def unscored(what: str, records: Sequence[Record]) -> list[str]:
    """Warn about runs without a score, since the remaining seeds are a biased sample of an arm."""
    arms = Counter(", ".join(dict.fromkeys([r.subject, *r.names, Arm([r]).kind])) for r in records)
    listed = "; ".join(f"{count:,} of {arm}" for arm, count in sorted(arms.items()))
    return [f"{what} count in no mean, which flatters their arms: {listed}."] if arms else []
