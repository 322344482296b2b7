"""The algorithms, by name. Flags, settings and reports read this, and so need no torch."""

from typing import NamedTuple


class Entry(NamedTuple):
    title: str  # in tables


ALGORITHMS = {
    "dt": Entry("DT"),
    "bc": Entry("BC"),
    "cql": Entry("CQL"),
    "iql": Entry("IQL"),
    "td3bc": Entry("TD3+BC"),
    "fqi": Entry("FQI"),
    "critic": Entry("critic"),  # which --critic makes of dt or bc
}
IMITATION = "dt", "bc"  # these are known by their method of CNT
OWN = "algorithm"  # the section of an own algorithm's settings; the others have their names
SECTIONS = (*(name for name in ALGORITHMS if name not in IMITATION), OWN)


def section_of(policy: str) -> str:
    return policy if policy in ALGORITHMS else OWN


def title_of(policy: str) -> str:
    return ALGORITHMS[policy].title if policy in ALGORITHMS else policy.rpartition(":")[2]
