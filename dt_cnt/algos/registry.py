"""The algorithms, by name. Flags, settings and reports read this, and so need no torch."""

from importlib import import_module
from typing import Any, NamedTuple


class Entry(NamedTuple):
    home: str  # its file here, and its class
    title: str  # in tables


ALGORITHMS = {
    "dt": Entry("imitation.Imitation", "DT"),
    "bc": Entry("imitation.Imitation", "BC"),
    "cql": Entry("cql.Cql", "CQL"),
    "iql": Entry("iql.Iql", "IQL"),
    "td3bc": Entry("td3bc.Td3Bc", "TD3+BC"),
    "fqi": Entry("fqi.Fqi", "FQI"),
    "critic": Entry("improving.Improving", "critic"),  # which --critic makes of dt or bc
}
TRANSFORMERS = "dt", "bc"  # these are known by their method of CNT
OWN = "algorithm"  # the section of an own algorithm's settings; the others have their names
SECTIONS = (*(name for name in ALGORITHMS if name not in TRANSFORMERS), OWN)


def section_of(policy: str) -> str:
    return policy if policy in ALGORITHMS else OWN


def title_of(policy: str) -> str:
    return ALGORITHMS[policy].title if policy in ALGORITHMS else policy.rpartition(":")[2]


def load(policy: str) -> Any:
    """Return the class of a stock algorithm."""
    file, _, name = ALGORITHMS[policy].home.partition(".")
    return getattr(import_module(f"dt_cnt.algos.{file}"), name)
