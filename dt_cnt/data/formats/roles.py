"""What each column is for. One rule serves every format whose columns have names.

A column has a role if --columns gives it one, if the format's makers declare it, or if its name is
a plain one for that role. No other column is read. Where that could be a mistake, the reader asks.
"""

import re
import shlex
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from dt_cnt.data.formats.columns import Recording, by_number
from dt_cnt.data.spaces import Space

Names = list[str]
Roles = dict[str, tuple[str, ...]]
FLAGS = "terminated", "done", "truncated"
# These patterns match a name as `plain` spells it. The observation takes what the others leave.
PLAIN = {
    "episode": r"(episode|ep|traj|trajectory|session|rollout)_?(id|index|number|num|no)?|eps_id",
    "time": r"t|(time_?)?step(_id|_index|_number)?|time(_?stamp)?|date(_?time)?"
    r"|(transition|frame)_(number|index)",
    "action": r"act(ion)?s?(_?\d+|_id|_index)?",
    "mask": r"(action_)?mask(_?\d+)?",
    "propensity": r"propensity|action_prob|pscore",
    "reward": r"r|(next_)?rew(ard)?s?",
    "terminated": r"(next_)?terminated|terminations?",
    "done": r"(next_)?dones?|(is_)?terminals?",
    "truncated": r"(next_)?truncated|truncations?|timeouts?",
    "observation": r"(obs|state|feature)s?(_\w+|\d+)?",
}
# A column whose name holds one of these may have that role.
HINTS = {"episode": "episode|traj", "time": "^T$", "reward": "reward|^rew|^R$"}
HINTS |= {"done": r"(^|_)(done|terminated|terminal|truncated|timeout|is_last)"}
# Of two names that differ only in these words, the one with a LATER word may be the next value.
LATER = r"_(next|new|prime|after|tp1)(?![a-z])|(?<=^obs)_?2$|(?<=^state)_?2$"
EARLIER = r"_(before|old|prev|current|t)(?![a-z\d])"


def plain(name: str) -> str:
    """Return it in lower case, with underscores. One letter keeps its case: T is not t."""
    name = re.sub(r"['_]$", "_prime", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name))
    words = re.sub(r"[\W_]+", "_", name.lower().replace("t+1", "tp1") if name[1:] else name)
    return re.sub("observations?", "obs", words.strip("_"))


def following(names: Sequence[str]) -> dict[str, str]:
    """Return the column that holds each one's next value, as `next_obs` does for `obs`."""
    spelt = {plain(re.sub(r"^obs_next/|^new_obs$", "next.obs.", name)): name for name in names}
    forms = ((name, x) for name in names for x in (f"next_{plain(name)}", f"{plain(name)}_next"))
    return {name: spelt[form] for name, form in forms if form in spelt}


def _plain_role(name: str) -> str | None:
    return next((role for role in PLAIN if re.fullmatch(PLAIN[role], plain(name))), None)


def has_rewards(found: Recording, given: Roles) -> bool:
    """Say whether `assign` will find a reward. This reads no values, and asks no question."""
    usual = (_plain_role(x) for x in found.columns if not any(x in xs for xs in given.values()))
    return given["reward"] != ("-",) if "reward" in given else "reward" in usual


def assign(found: Recording, given: Roles, wanted: Space | None) -> tuple[Roles, dict[str, str]]:
    """Return each role's columns, and the key that `wanted`, the task's space, has for a column."""
    names, layout = list(found.columns), found.layout
    declared = {} if found.tabular else {"time": "", "mask": "action_mask"}
    declared |= dict(layout.declared) | ({} if found.lengths is None else {"episode": ""})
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
            if not more and role != "ignore":  # of several sources, one may lack what is ignored
                raise found.error(f"there is no column {pattern}. It has {found.listing()}")
            chosen += _in_order(more)
        return tuple(dict.fromkeys(chosen))

    ignored, roles = picked("ignore", names), {"choices": picked("choices", names)}
    later = {k: x for k, x in following(names).items() if x not in (*ignored, *reserved)}
    free = [name for name in names if name not in (*reserved, *ignored, *later.values())]
    for role in PLAIN:
        if role in given:  # a wildcard passes over the plain names of other roles
            roles[role] = picked(role, [x for x in free if _plain_role(x) in (role, None)])
        elif role in declared:
            roles[role] = tuple(name for name in free if re.fullmatch(declared[role], name))
        else:
            roles[role] = _in_order([name for name in free if _plain_role(name) == role])
        free = [name for name in free if name not in roles[role]]
    seen = roles["observation"]
    if wanted and not (keys or found.tabular or "observation" in given) and seen[1:]:
        alike = [name for name in seen if found.columns[name].shape[1:] == wanted.shape]
        roles["observation"] = seen = tuple(alike) if len(alike) == 1 else ()  # the task's Box
    unnamed = [name for name in seen if name not in reserved]
    partners = [later[name] for name in seen if name in later]
    if len(partners) < len(seen) and "observation" not in given:
        unnamed += partners  # by itself, obs_price_next may be a forecast
    unsettled = [role for role in PLAIN if role not in given and role not in declared]
    _ask_if_in_doubt(found, given, roles, unsettled, free, unnamed)
    if stray := [name for name in roles["choices"] if name not in (*seen, *roles["action"])]:
        raise found.error(f"choices= names {stray[0]}, which is neither observed nor the action")
    return roles | {"next_observation": tuple(partners) * (len(partners) == len(seen))}, task_keys


def _in_order(names: Sequence[str]) -> tuple[str, ...]:
    """Names that differ only in a number go by that, as `mask_2` before `mask_10`."""
    numbered = len({re.sub(r"\d+", "0", name) for name in names}) == 1
    return tuple(sorted(names, key=by_number) if numbered else names)


def _ask_if_in_doubt(
    found: Recording, given: Roles, roles: Roles, unsettled: Names, free: Names, unnamed: Names
) -> None:
    """Only plain names fill the `unsettled` roles. The columns `free` have no role, and those
    `unnamed` are observed without the user having named them."""
    doubts: list[str] = []
    doubtful: list[str] = []
    line = dict(given)  # the --columns that the message offers

    def doubt(names: Iterable[str], role: str, what: str = "") -> None:
        if new := [name for name in names if name not in doubtful]:
            doubts.append(f"{', '.join(new)} may hold {what or f'the {role}'} (say {role}=NAME)")
            doubtful.extend(new)

    for role in (role for role in PLAIN if roles[role][1:] and role != "observation"):
        numbered = role in ("action", "mask") and all(plain(x)[-1].isdigit() for x in roles[role])
        if role in ("reward", "propensity") or (role in unsettled and not numbered):
            doubts.append(f"each of {', '.join(roles[role])} may have the role {role}")
            together = tuple(sorted(roles[role], key=lambda name: plain(name) != "date"))
            line[role] = together if role in ("episode", "time", *FLAGS) else ("NAME",)
    for role in (role for role in ("action", "observation") if not roles[role]):
        doubts.append(f"it is not clear which columns hold the {role}")
        line[role] = ("NAME",)
    if "action" in unsettled:
        alike = [name for name in free if re.match("act(ion)?s?_", plain(name))]
        doubt(alike, "action", "a part of the action")
        line = {"action": roles["action"] if alike else ()} | line
    stems = {x: re.sub(EARLIER, "", plain(x)) for x in found.columns}
    ahead = (x for x in unnamed if re.sub(LATER, "", plain(x)) in {*stems.values()} - {stems[x]})
    doubt(ahead, "observation", "the next step's value, or else an ordinary one")
    for role in (x for x in HINTS if x in unsettled and (x == "done" or not roles[x])):
        doubt((name for name in free if re.search(HINTS[role], plain(name))), role)
    if "observation" not in given:  # whoever names the observation has looked at every column
        doubt((name for name in free if re.fullmatch(found.layout.unknown, name)), "observation")
        for role, others in ("reward", ()), ("episode", FLAGS):
            if found.tabular and role in unsettled and not any(roles[x] for x in (role, *others)):
                doubt(free, role)
    if doubts:
        how = "Put your columns in place of NAME, with commas between several"
        if not any("NAME" in names for names in line.values()):
            how, line["ignore"] = "This uses nothing doubtful", (*line.get("ignore", ()), *doubtful)
        texts = {role: ",".join(x.replace(",", "?") for x in names) for role, names in line.items()}
        flag = "--columns " + shlex.join(f"{role}={text}" for role, text in texts.items() if text)
        raise found.error(f"{'; '.join(doubts)}. It has {found.listing()}. {how}: {flag}", end="")
