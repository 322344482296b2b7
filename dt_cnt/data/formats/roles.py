"""What each column of a table is for: as --columns says, or else by its usual names."""

import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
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
LATER = re.compile(r"(?<![a-z\d])(next|new|prime|after|tp1)(?![a-z])")  # as in obs_next
SEVERAL = "observation", "action", "mask"  # the other roles have one column


def plain(name: str) -> str:
    return re.sub(r"[\W_]+", "_", name.lower()).strip("_")


def following(names: Iterable[str]) -> dict[str, str]:
    """Return the column that holds each one's value at the next step, where there is such."""
    by_plain = {plain(name): name for name in names}
    pairs = ((plain(LATER.sub("", short, 1)), short) for short in by_plain if LATER.search(short))
    return {by_plain[now]: by_plain[later] for now, later in pairs if now in by_plain}


def is_flag(name: str) -> bool:
    ends = "terminated", "done", "truncated"
    return any(re.fullmatch(USUAL[role], plain(name)) for role in ends)


def _in_doubt(role: str, columns: Sequence[str], others: Sequence[str]) -> list[str]:
    """Return `action` if such as `action_cost` would join it, and `obs` if `obs2` would."""
    suffix = r"_?\w+" if role == "action" else r"_?\d+"
    bare = [name for name in (*columns, *others) if plain(name).isalpha()]
    return [x for x in bare if any(re.fullmatch(plain(x) + suffix, plain(y)) for y in columns)]


def _named(names: Sequence[str], patterns: Sequence[str], where: object) -> tuple[str, ...]:
    found: list[str] = []
    later = set(following(names).values())
    present = [name for name in names if name not in later]
    for pattern in patterns:
        fitting = [pattern] if pattern in names else [n for n in present if fnmatchcase(n, pattern)]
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
    later = set(following(names).values())  # a policy that read these would see the future
    free = [name for name in free if name not in later]
    for role, pattern in USUAL.items():
        if role not in roles:
            roles[role] = tuple(name for name in free if re.fullmatch(pattern, plain(name)))
            free = [name for name in free if name not in roles[role]]
            if bare := role in SEVERAL and _in_doubt(role, roles[role], free):
                raise _unclear(role, bare[:1], names, where)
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
