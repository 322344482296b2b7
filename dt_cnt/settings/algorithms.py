"""The names that --policy takes, and the facts that settings and reports need about each.

algos/registry.py maps the same names to classes. This table is apart because it needs no torch.
"""

from typing import NamedTuple


class AlgorithmFacts(NamedTuple):
    title: str  # its name in tables
    imitates: bool = False  # it only predicts the data's actions, and has no critic
    reads_target: bool = False  # its policy is conditioned on a target return
    chunked: bool = False  # it predicts a chunk of actions, for the newest step of a window only


ALGORITHMS = {
    "dt": AlgorithmFacts("DT", imitates=True, reads_target=True),
    "bc": AlgorithmFacts("BC", imitates=True),
    "chunked-dt": AlgorithmFacts("chunked DT", imitates=True, reads_target=True, chunked=True),
    "chunked-bc": AlgorithmFacts("chunked BC", imitates=True, chunked=True),
    "critic": AlgorithmFacts("critic", chunked=True),
    "dqn": AlgorithmFacts("DQN"),
    "cql": AlgorithmFacts("CQL"),
    "iql": AlgorithmFacts("IQL"),
    "td3bc": AlgorithmFacts("TD3+BC"),
    "fqi": AlgorithmFacts("FQI"),
}
# Runs of these algorithms are labelled by their CNT method, such as "baseline" or "cnt".
IMITATION = tuple(name for name, facts in ALGORITHMS.items() if facts.imitates)
# Each other algorithm has a section of settings under its name. A plugin's is `algorithm`.
PLUGIN_SECTION = "algorithm"
SECTIONS = (*(name for name in ALGORITHMS if name not in IMITATION), PLUGIN_SECTION)


def facts_of(policy: str) -> AlgorithmFacts:
    """Take a built-in name, or a plugin's MODULE:CLASS, which is offered the target return."""
    return ALGORITHMS.get(policy) or AlgorithmFacts(policy.rpartition(":")[2], reads_target=True)


def section_of(policy: str) -> str:
    return policy if policy in ALGORITHMS else PLUGIN_SECTION
