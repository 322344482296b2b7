"""Assigning a role, such as action or reward, to each column. docs/columns.md has the rules.

A role comes from --columns, from the format's conventions, or from a standard name for that role.
Other columns are not read. If that might be a mistake, the import stops and asks the user.
"""

import re
import shlex
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from dt_cnt.data.formats.columns import Recording, by_number
from dt_cnt.data.spaces import Space

Names = list[str]
Roles = dict[str, tuple[str, ...]]
MARKERS = "terminated", "done", "truncated"  # the roles that mark the end of an episode
# Regexes for `normalised` names. Roles are filled in this order, so the observation comes last.
STANDARD_NAMES = {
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
# If an unused column's name matches one of these, the user is asked whether it has that role.
SUGGESTIVE = {"episode": "episode|traj", "time": "^T$", "reward": "reward|^rew|^R$"}
SUGGESTIVE |= {"done": r"(^|_)(done|terminated|terminal|truncated|timeout|is_last)"}
# If two names differ only in these words, the one with a LATER word may hold the next value.
LATER = r"_(next|new|prime|after|tp1)(?![a-z])|(?<=^obs)_?2$|(?<=^state)_?2$"
EARLIER = r"_(before|old|prev|current|t)(?![a-z\d])"


def normalised(name: str) -> str:
    """Return a name in snake_case, with "observation" as "obs". A single letter keeps its case."""
    name = re.sub(r"['_]$", "_prime", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name))
    words = re.sub(r"[\W_]+", "_", name.lower().replace("t+1", "tp1") if name[1:] else name)
    return re.sub("observations?", "obs", words.strip("_"))


def _next_value_columns(names: Sequence[str]) -> dict[str, str]:
    """Map each column to the one that holds its next value, such as `obs` to `next_obs`."""
    by_name = {normalised(re.sub(r"^obs_next/|^new_obs$", "next.obs.", x)): x for x in names}
    forms = ((x, form.format(normalised(x))) for x in names for form in ("next_{}", "{}_next"))
    return {name: by_name[form] for name, form in forms if form in by_name}


def _role_by_name(name: str) -> str | None:
    name = normalised(name)
    return next((role for role, regex in STANDARD_NAMES.items() if re.fullmatch(regex, name)), None)


def has_rewards(recording: Recording, given: Roles) -> bool:
    """Return whether `assign` will find a reward. This reads no values and raises no error."""
    roles = (_role_by_name(x) for x in recording.columns if all(x not in v for v in given.values()))
    return given["reward"] != ("-",) if "reward" in given else "reward" in roles


def observes_camera(recording: Recording, given: Roles) -> bool:
    """Return whether the observation has a camera, unless an environment chooses the columns."""
    observed = assign(recording, given, None)[0]["observation"] if recording.cameras else ()
    return any(name in recording.cameras for name in observed)


def assign(
    recording: Recording, given: Roles, wanted: Space | None
) -> tuple[Roles, dict[str, str]]:
    """Return each role's columns, and each column's key in `wanted`, the environment's Dict."""
    names, layout = list(recording.columns), recording.layout
    declared = {} if recording.tabular else {"time": "", "mask": "action_mask"}
    declared |= dict(layout.declared) | ({} if recording.lengths is None else {"episode": ""})
    if recording.lengths is not None and {"episode", "time"} & set(given):
        raise recording.error("the episodes are given, so --columns takes no episode or time")
    by_name = {name.removeprefix(layout.prefix): name for name in names} | {x: x for x in names}
    keys = list(wanted.parts if wanted else ())
    task_keys = {by_name[x]: k for k in keys for x in (layout.synonyms.get(k), k) if x in by_name}
    implied = {"observation": tuple(task_keys)} if keys and len(task_keys) == len(keys) else {}
    given = implied | given | ({"time": ("-",)} if given.get("episode") == ("-",) else {})
    patterns = (x for role in STANDARD_NAMES for x in set(given.get(role, ())))
    reserved = [by_name[x] for x in patterns if x in by_name]  # the columns named in full
    if twice := [name for name in reserved if reserved.count(name) > 1]:
        raise recording.error(f"--columns gives {twice[0]} two roles")

    def picked(role: str, among: Sequence[str]) -> tuple[str, ...]:
        """Return the columns that --columns gives a role. Wildcards match only `among`."""
        chosen: list[str] = []
        for pattern in (pattern for pattern in given.get(role, ()) if pattern != "-"):
            fitting = {name for short, name in by_name.items() if fnmatchcase(short, pattern)}
            more = [by_name[pattern]] if pattern in by_name else [x for x in among if x in fitting]
            if not more and role != "ignore":  # of several sources, one may lack what is ignored
                raise recording.error(f"there is no column {pattern}. It has {recording.listing()}")
            chosen += _in_order(more)
        return tuple(dict.fromkeys(chosen))

    ignored, roles = picked("ignore", names), {"choices": picked("choices", names)}
    later = {k: x for k, x in _next_value_columns(names).items() if x not in (*ignored, *reserved)}
    unused = [name for name in names if name not in (*reserved, *ignored, *later.values())]
    for role in STANDARD_NAMES:
        if role in given:  # a wildcard skips the standard names of other roles
            roles[role] = picked(role, [x for x in unused if _role_by_name(x) in (role, None)])
        elif role in declared:
            roles[role] = tuple(name for name in unused if re.fullmatch(declared[role], name))
        else:
            roles[role] = _in_order([name for name in unused if _role_by_name(name) == role])
        unused = [name for name in unused if name not in roles[role]]
    observed = roles["observation"]
    if wanted and not (keys or recording.tabular or "observation" in given) and observed[1:]:
        alike = [name for name in observed if _fits_box(recording, name, wanted)]
        roles["observation"] = observed = tuple(alike) if len(alike) == 1 else ()  # fits the Box
    unnamed = [name for name in observed if name not in reserved]
    partners = [later[name] for name in observed if name in later]
    if len(partners) < len(observed) and "observation" not in given:
        unnamed += partners  # a lone obs_price_next may be a forecast, and not a next value
    inferred = [role for role in STANDARD_NAMES if role not in given and role not in declared]
    _ask_if_in_doubt(recording, given, roles, inferred, unused, unnamed)
    if extra := [name for name in roles["choices"] if name not in (*observed, *roles["action"])]:
        raise recording.error(f"{extra[0]} is in choices=, but is neither observed nor the action")
    for name in recording.cameras:
        if any(name in roles[role] for role in roles if role != "observation"):
            raise recording.error(f"{name} is a camera, so it can only be observed")
    roles["next_observation"] = tuple(partners) if len(partners) == len(observed) else ()
    return roles, task_keys


def _fits_box(recording: Recording, name: str, box: Space) -> bool:
    if name in recording.cameras:
        return box.kind == "image" and recording.columns[name].space.camera == box.shape
    return bool(recording.columns[name].shape[1:] == box.shape)


def _in_order(names: Sequence[str]) -> tuple[str, ...]:
    """Sort names that differ only in a number by that number: `mask_2` comes before `mask_10`."""
    numbered = len({re.sub(r"\d+", "0", name) for name in names}) == 1
    return tuple(sorted(names, key=by_number) if numbered else names)


def _ask_if_in_doubt(
    recording: Recording, given: Roles, roles: Roles, inferred: Names, unused: Names, unnamed: Names
) -> None:
    """Raise an error that offers a --columns line, if a role may be wrong. The `inferred` roles
    came from standard names, and the `unnamed` columns are observed without the user's say-so."""
    doubts: list[str] = []
    doubtful: list[str] = []
    offer = dict(given)  # the --columns that the message suggests

    def doubt(names: Iterable[str], role: str, what: str = "") -> None:
        if new := [name for name in names if name not in doubtful]:
            doubts.append(f"{', '.join(new)} may hold {what or f'the {role}'} (pass {role}=NAME)")
            doubtful.extend(new)

    for role in (role for role in STANDARD_NAMES if roles[role][1:] and role != "observation"):
        numbered = all(normalised(name)[-1:].isdigit() for name in roles[role])
        is_vector = numbered and role in ("action", "mask")
        if role in ("reward", "propensity") or (role in inferred and not is_vector):
            doubts.append(f"each of {', '.join(roles[role])} may have the role {role}")
            together = tuple(sorted(roles[role], key=lambda name: normalised(name) != "date"))
            offer[role] = together if role in ("episode", "time", *MARKERS) else ("NAME",)
    for role in (role for role in ("action", "observation") if not roles[role]):
        doubts.append(f"it is not clear which columns hold the {role}")
        offer[role] = ("NAME",)
    if "action" in inferred:
        alike = [name for name in unused if re.match("act(ion)?s?_", normalised(name))]
        doubt(alike, "action", "a part of the action")
        offer = {"action": roles["action"] if alike else ()} | offer
    stems = {x: re.sub(EARLIER, "", normalised(x)) for x in recording.columns}
    earlier = {x: re.sub(LATER, "", normalised(x)) for x in unnamed}
    ahead = (x for x in unnamed if earlier[x] in {*stems.values()} - {stems[x]})
    doubt(ahead, "observation", "the next step's value, or else an ordinary one")
    for role in (x for x in SUGGESTIVE if x in inferred and (x == "done" or not roles[x])):
        doubt((name for name in unused if re.search(SUGGESTIVE[role], normalised(name))), role)
    if "observation" not in given:  # a user who names the observation has looked at every column
        doubt((x for x in unused if re.fullmatch(recording.layout.unknown, x)), "observation")
        for role, *others in ("reward",), ("episode", *MARKERS):
            lacking = role in inferred and not any(roles[x] for x in (role, *others))
            if recording.tabular and lacking:
                doubt(unused, role)
    if doubts:
        how = "Put your columns in place of NAME, with commas between several"
        if not any("NAME" in names for names in offer.values()):
            how = "To leave the doubtful columns out, pass"
            offer["ignore"] = (*offer.get("ignore", ()), *doubtful)
        texts = {role: ",".join(x.replace(",", "?") for x in offer[role]) for role in offer}
        flag = "--columns " + shlex.join(f"{role}={text}" for role, text in texts.items() if text)
        message = f"{'; '.join(doubts)}. It has {recording.listing()}. {how}: {flag}"
        raise recording.error(message, end="")
