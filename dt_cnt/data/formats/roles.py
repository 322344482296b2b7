"""What each column of a table is for: as --columns says, or else by its usual names."""

import re
import shlex
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

from dt_cnt.errors import UserError

Roles = dict[str, tuple[str, ...]]
# Each matches a name in lower case, with an underscore for every run of other signs.
USUAL = {
    "episode": r"(episode|eps?|traj|trajectory|session|rollout)_?(id|index|number|num|no)?",
    "time": r"t|(time_?)?step(_id|_index|_number)?|time(stamp)?|date(time)?"
    r"|(transition|frame)_(number|index)",
    "action": r"a(_?\d+)?|act(ion)?s?(_?\d+|_(?!.*(prob|mask|logp|logit))\w+)?",
    "mask": r"(action_)?mask(_?\d+)?",
    "reward": r"r|rew(ard)?s?",
    "terminated": r"terminated|terminations?",
    "done": r"dones?|(is_)?terminals?",
    "truncated": r"truncated|truncations?|timeouts?",
    "observation": r"[so]_?\d+|(obs|observation|state|feature)s?(_\w+|\d+)?",
}
SEVERAL = "observation", "action", "mask"  # the other roles have one column


def plain(name: str) -> str:
    return re.sub(r"[\W_]+", "_", name.lower()).strip("_")


def _named(names: Sequence[str], patterns: Sequence[str], where: object) -> tuple[str, ...]:
    found: list[str] = []
    for pattern in patterns:
        fitting = [pattern] if pattern in names else [n for n in names if fnmatchcase(n, pattern)]
        if not fitting:
            raise UserError(f"{where} has no column {pattern}. It has {', '.join(names)}.")
        found += fitting
    return tuple(dict.fromkeys(found))


def _unclear(role: str, choices: Sequence[str], names: Sequence[str], where: object) -> UserError:
    flag = shlex.quote(f"{role}={','.join(choices) or 'NAME'}")
    return UserError(
        f"It is not clear which of the columns of {where} hold the {role}. It has "
        f"{', '.join(names)}. Say which, as in --columns {flag}"
    )


def roles_of(names: Sequence[str], given: Mapping[str, Sequence[str]], where: object) -> Roles:
    roles = {role: _named(names, patterns, where) for role, patterns in given.items()}
    for name in names:
        if len(twice := [role for role, columns in roles.items() if name in columns]) > 1:
            raise UserError(f"--columns gives {name} two roles: {' and '.join(twice)}.")
    free = [name for name in names if not any(name in columns for columns in roles.values())]
    for role, pattern in USUAL.items():
        if role not in roles:
            roles[role] = tuple(name for name in free if re.fullmatch(pattern, plain(name)))
            free = [name for name in free if name not in roles[role]]
    free = [name for name in free if not plain(name).startswith(("next_", "unnamed"))]
    for role, columns in roles.items():
        if len(columns) > 1 and role not in SEVERAL:
            raise _unclear(role, columns[:1], names, where)
    if not roles["action"]:
        raise _unclear("action", free[-1:], names, where)
    if not roles["reward"] and (alike := [name for name in free if "reward" in name.lower()]):
        raise _unclear("reward", alike[:1], names, where)
    if not roles["observation"]:
        raise _unclear("observation", free, names, where)
    return roles | {"unused": tuple(free)}
