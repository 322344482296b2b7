"""What each column is for. One rule serves every format whose columns have names.

A column has a role if --columns gives it one, if the format's makers declare it, or if its name is
a plain one for that role. No other column is read. Where that could be a mistake, the reader asks.
"""

import re
import shlex
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from dt_cnt.data.formats.columns import Recording
from dt_cnt.data.spaces import Space

Roles = dict[str, tuple[str, ...]]
FLAGS = "terminated", "done", "truncated"
# These patterns match a name as `plain` spells it. The observation takes what the others leave.
PLAIN = {
    "episode": r"(episode|ep|traj|trajectory|session|rollout)_?(id|index|number|num|no)?|eps_id",
    "time": r"t|(time_?)?step(_id|_index|_number)?|time(stamp)?|date(time)?"
    r"|(transition|frame)_(number|index)",
    "action": r"act(ion)?s?(_?\d+|_id|_index)?",
    "mask": r"(action_)?mask(_?\d+)?",
    "propensity": r"propensity|action_prob|pscore",
    "reward": r"r|(next_)?rew(ard)?s?",
    "terminated": r"(next_)?terminated|terminations?",
    "done": r"(next_)?dones?|(is_)?terminals?",
    "truncated": r"(next_)?truncated|truncations?|timeouts?",
    "next_observation": r"(?!)",  # `following` finds these
    "observation": r"(obs|state|feature)s?(_\w+|\d+)?",
}
# A column whose name holds one of these may have a role that no plain name fills.
HINTS = {"episode": "episode|traj", "time": "^T$", "reward": "reward|^rew|^R$"}
HINTS |= {"done": r"(^|_)(done|terminated|terminal|truncated|timeout)"}
LATER = r"_(next|new|prime|after|tp1)(?![a-z])|(?<=^obs)_?2$|(?<=^state)_?2$"  # as in obs_x_tp1


def plain(name: str) -> str:
    """Return it in lower case, with underscores. One letter keeps its case: T is not t."""
    words = re.sub(r"[\W_]+", "_", name.lower() if len(name) > 1 else name).strip("_")
    return re.sub("observations?", "obs", words)


def following(names: Sequence[str]) -> dict[str, str]:
    """Return the column that holds each one's next value, as `next_obs` does for `obs`."""
    spelt = {plain(re.sub(r"^obs_next/|^new_obs$", "next_obs_", name)): name for name in names}
    forms = ((name, x) for name in names for x in (f"next_{plain(name)}", f"{plain(name)}_next"))
    return {name: spelt[form] for name, form in forms if form in spelt}


def has_rewards(found: Recording, given: Roles) -> bool:
    """Say whether `assign` will find a reward. This reads no values, and asks no question."""
    pattern = plain(found.layout.declared.get("reward", "")) or PLAIN["reward"]
    usual = (x for x in found.columns if not any(x in names for names in given.values()))
    named = any(re.fullmatch(pattern, plain(name)) for name in usual)
    return given["reward"] != ("-",) if "reward" in given else named


def assign(found: Recording, given: Roles, wanted: Space | None) -> tuple[Roles, dict[str, str]]:
    """Return each role's columns, and the key that `wanted`, the task's space, has for a column."""
    names, layout = list(found.columns), found.layout
    if not found.tabular:  # only in a table does a name alone order the rows, or make a mask
        layout = layout._replace(
            declared={"episode": "", "time": "", "mask": "", **layout.declared}
        )
        found = found._replace(layout=layout)
    if found.lengths is not None and {"episode", "time"} & set(given):
        raise found.error("the episodes are given, so --columns takes no episode or time")
    spelt = {name.removeprefix(layout.prefix): name for name in names} | {x: x for x in names}
    keys = list(wanted.parts if wanted else ())
    task_keys = {spelt[x]: k for k in keys for x in (layout.synonyms.get(k), k) if x in spelt}
    implied = {"observation": tuple(task_keys)} if keys and len(task_keys) == len(keys) else {}
    given = implied | given | ({"time": ("-",)} if given.get("episode") == ("-",) else {})
    reserved = [spelt[x] for role in PLAIN for x in set(given.get(role, ())) if x in spelt]
    if twice := [name for name in reserved if reserved.count(name) > 1]:
        raise found.error(f"--columns gives {twice[0]} two roles")

    def picked(role: str, among: Sequence[str]) -> tuple[str, ...]:
        chosen: list[str] = []
        for pattern in (pattern for pattern in given.get(role, ()) if pattern != "-"):
            fitting = {name for short, name in spelt.items() if fnmatchcase(short, pattern)}
            more = [spelt[pattern]] if pattern in spelt else [x for x in among if x in fitting]
            if not more:
                raise found.error(f"there is no column {pattern}. It has {found.listing()}")
            chosen += more
        return tuple(dict.fromkeys(chosen))

    later, roles = following(names), {"choices": picked("choices", names)}
    ignored = picked("ignore", names)
    free = [name for name in names if name not in (*reserved, *ignored, *later.values())]
    for role, pattern in PLAIN.items():
        if role in given:
            roles[role] = picked(role, free)
        elif role in layout.declared:
            roles[role] = tuple(name for name in free if re.fullmatch(layout.declared[role], name))
        else:
            roles[role] = tuple(name for name in free if re.fullmatch(pattern, plain(name)))
        free = [name for name in free if name not in roles[role]]
    seen = roles["observation"]
    if wanted and not (keys or found.tabular or "observation" in given) and seen[1:]:
        alike = [name for name in seen if found.columns[name].shape[1:] == wanted.shape]
        roles["observation"] = seen = tuple(alike) if len(alike) == 1 else ()  # the task's Box
    unnamed = [name for name in seen if name not in reserved]
    if set(seen) <= set(later) and "next_observation" not in given:
        roles["next_observation"] = tuple(later[name] for name in seen)
    elif not {"observation", "next_observation"} & set(given):  # obs_price_next may be a forecast
        unnamed += [later[x] for x in seen if x in later and later[x] not in {*reserved, *ignored}]
    _ask_if_in_doubt(found, given, roles, free, unnamed)
    if stray := [name for name in roles["choices"] if name not in (*seen, *roles["action"])]:
        raise found.error(f"choices= names {stray[0]}, which is neither observed nor the action")
    if len(roles["next_observation"]) not in (0, len(seen)):
        raise found.error(f"next_observation= needs a column for each of {', '.join(seen)}")
    return roles, task_keys


def _ask_if_in_doubt(
    found: Recording, given: Roles, roles: Roles, free: list[str], unnamed: list[str]
) -> None:
    """`free` have no role, and `unnamed` are observed without the user having named them."""
    doubts: list[str] = []
    doubtful: list[str] = []
    line, layout = dict(given), found.layout  # the --columns that the message offers

    def doubt(names: Iterable[str], role: str, what: str = "") -> None:
        if new := [name for name in names if name not in doubtful]:
            doubts.append(f"{', '.join(new)} may hold {what or f'the {role}'} (say {role}=NAME)")
            doubtful.extend(new)

    unsettled = [role for role in PLAIN if role not in given and role not in layout.declared]
    for role in (role for role in PLAIN if roles[role][1:] and "observation" not in role):
        numbered = role in ("action", "mask") and all(plain(x)[-1].isdigit() for x in roles[role])
        if role in ("reward", "propensity") or (role in unsettled and not numbered):
            doubts.append(f"each of {', '.join(roles[role])} may hold the {role}")
            line[role] = roles[role] if role in ("episode", "time", *FLAGS) else ("NAME",)
    for role in (role for role in ("action", "observation") if not roles[role]):
        doubts.append(f"it is not clear which columns hold the {role}")
        line[role] = (free.pop(),) if len(free) == 1 and roles["reward"] else ("NAME",)
    alike = [name for name in free if re.match("act(ion)?s?_", plain(name))]
    if alike and "action" in unsettled:
        doubt(alike, "action", "a part of the action")
        line.setdefault("action", roles["action"])
    present = set(map(plain, found.columns))
    ahead = (x for x in unnamed if re.sub(LATER, "", plain(x), count=1) in present - {plain(x)})
    doubt(ahead, "observation", "the next step's value, or else an ordinary one")
    empty = {x for x in unsettled if not any(roles[y] for y in (FLAGS if x in FLAGS else [x]))}
    for role in (role for role in HINTS if role in empty):
        doubt((name for name in free if re.search(HINTS[role], plain(name))), role)
    if "observation" not in given:  # whoever names the observation has looked at every column
        doubt((name for name in free if re.fullmatch(layout.unknown, name)), "observation")
        doubt(free if found.tabular and "reward" in empty else (), "reward")
        doubt(free if {"episode", "time", "done"} <= empty else (), "episode")
    if doubts:
        how = "Put your columns in place of NAME, with commas between several"
        if not any("NAME" in names for names in line.values()):
            how, line["ignore"] = (
                "This uses nothing doubtful",
                (*given.get("ignore", ()), *doubtful),
            )
        texts = {role: ",".join(x.replace(",", "?") for x in names) for role, names in line.items()}
        flag = "--columns " + shlex.join(f"{role}={text}" for role, text in texts.items() if text)
        raise found.error(f"{'; '.join(doubts)}. It has {found.listing()}. {how}: {flag}", end="")
