"""From named columns to episodes. Outside Atari, every format but Minari is read through this."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import cache, partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from dt_cnt.data.column_use import ColumnUse
from dt_cnt.data.ends import Ends, Marks, find_ends
from dt_cnt.data.episode import MAX_EPISODE_STEPS, Episode, check_length
from dt_cnt.data.formats import roles
from dt_cnt.data.formats.columns import Recording, joined
from dt_cnt.data.formats.observed import Observed
from dt_cnt.data.formats.rows import Rows
from dt_cnt.data.provenance import GymProvenance
from dt_cnt.data.source import Entries, Entry, Request, Shard, Source
from dt_cnt.data.spaces import MASK, Space, Spaces, leaves, mapped, telling

Opener = Callable[[], AbstractContextManager[Recording]]
Get = Callable[[str], Any]  # returns the column of a name
FEW = 32  # at most so many whole numbers are choices even if they are written as 10.0


class Steps:
    """A recording's actions, rewards and episodes. Its observations are read on demand."""

    def __init__(self, found: Recording, request: Request) -> None:
        self.found, self.request, self.notices = found, request, list(found.notices)
        wanted = request.spaces.observation if request.spaces else None
        self.roles, task_keys = roles.assign(found, dict(request.columns), wanted)
        self.rows = rows = Rows(found, self.roles, dict(request.columns))
        self.seen = Observed(rows, wanted, task_keys)
        pairs = zip(self.roles["observation"], self.roles["next_observation"], strict=False)
        self.later = {now: later for now, later in pairs if now not in self.seen.choices}
        self.actions, self.action_space = self._actions()
        self.rewards = self.propensities = None
        for name in self.roles["reward"]:
            rewards = np.nan_to_num(rows.scalars(name, rows.final) * 1.0)
            self.rewards = rows.at_steps(rewards)
            again = rows.final & np.roll(rows.ended, 1) & (rewards != 0)
            rows.refuse(name, again, "follows its episode's end. Empty it, or move the end flag")
            self.notices += [] if self.rewards.any() else ["Every reward is zero."]
        for name in self.roles["propensity"]:
            self.propensities = (chances := rows.scalars(name, rows.final))[rows.steps]
            wrong = (chances <= 0) | ((chances > 1) & (self.action_space.n > 0))
            rows.refuse(name, wrong & ~rows.final, "is no probability of an action that was taken")
        self.ends = self._ends()
        self.notices += self.ends.notices

    def _actions(self) -> tuple[np.ndarray, Space]:
        rows, names, tabular = self.rows, self.roles["action"], self.found.tabular
        if len(names) == 1 and self.found.columns[names[0]].dtype == object:
            rows.refuse(names[0], (rows[names[0]] == "") & ~rows.final, "is missing")
            return rows.category(names[0], rows.steps)
        actions = joined([rows.numeric(name, rows.final) for name in names])[rows.steps]
        if self.request.spaces:
            return actions, self.request.spaces.action
        chosen, what = set(names) & set(self.roles["choices"]), f"The actions of {self.found.where}"
        if chosen and chosen != set(names):
            raise self.found.error("choices= should name all of the action's columns, or none")
        whole = tabular and actions.ndim == 1 and not (actions % 1).any()
        if chosen or (whole and (rows.final.any() or len(np.unique(actions)) <= FEW)):
            space = Space.of_choices(actions, what)
            return actions.astype(space.choices().dtype) if whole else actions, space
        actions = actions.astype(float) if tabular and actions.size > len(actions) else actions
        return actions, Space.of_steps(telling(actions), what, True)

    def _ends(self) -> Ends:
        found, rows, count = self.found, self.rows, len(self.actions)
        last = rows.at_steps(rows.last | rows.final)
        flags = {role: rows.at_steps(marks) for role, marks in rows.flags.items()}
        if rows.separate:
            return Ends(np.arange(1, count + 1), ~flags.get("truncated", np.zeros(count, bool)))
        jump = self.seen.jumps(self.later) if self.later and found.lengths is None else None
        named, flagged = last[:-1].any(), any(marks[:-1].any() for marks in flags.values())
        jumped = jump is not None and jump.any()
        if jump is not None and not jumped and (named or flagged):
            self.later = {}  # behind an autoreset, the next value is the next episode's first
        said = flags.get("terminated"), flags.get("done"), flags.get("truncated")
        if found.lengths is None and not named and (flagged or jumped or not found.tabular):
            return find_ends(Marks(*said, None, jump), count, self.request.env, found.where)
        for role, marks in flags.items() if found.flags_cut else ():
            if (marks & ~last & np.roll(marks, -1)).any():
                continue  # a flag that stays true marks a goal
            if found.tabular and np.roll(last, -1)[marks & ~last].all():
                early = np.isin(np.arange(rows.count), rows.steps[marks & ~last])
                how = "ends an episode that has one more row. If that is no step, empty its action"
                rows.refuse(self.roles[role][0], early, how)
            last = last | marks
        ends = find_ends(Marks(*said, last, jump), count, self.request.env, found.where)
        if ends.shuffled and self.roles["episode"]:
            later = ", ".join(self.later.values())
            how = "Observe or ignore it with --columns. For shuffled rows, ignore the episode"
            raise found.error(f"{later} is mostly not what the episode's next row observes. {how}")
        matters = bool(flags) or self.rewards is not None  # else no termination is inferred
        return ends._replace(terminated=ends.terminated & matters)

    def provenance(self) -> GymProvenance:
        seen, columns, notes = self.seen, self.found.columns, list(self.notices)
        observation, declared = seen.space(seen.parts, seen.wanted), seen.wanted is not None
        spaces = Spaces(observation=observation, action=self.action_space, declared=declared)
        for name in self.roles["mask"][:1]:
            if not spaces.action.n or observation.parts.get(MASK, Space(kind="vector")).size < 2:
                raise self.found.error(f"{name} is no mask of this task's choices. Pass mask=-")
        used = {role: names for role, names in self.roles.items() if names}
        taken = dict.fromkeys(name for names in used.values() for name in names)
        for name in taken:
            if count := seen.missing.get(name):
                notes.append(f"{name} has {count:,} missing values, and the policy sees which.")
            # Zarr leaves out a chunk of zeros, so a copy that lacks chunks looks the same.
            if hasattr(x := columns[name], "nchunks") and x.nchunks_initialized < x.nchunks:
                notes.append(f"{name} has chunks that are not stored, which are read as zeros.")
        left_out = tuple(name for name in columns if name not in taken)
        return GymProvenance(
            source="other",
            spaces=spaces,
            env=self.request.env,
            has_rewards=self.rewards is not None,
            shuffled=self.ends.shuffled,
            columns=ColumnUse(roles=used, parts=dict(leaves(seen.parts)), left_out=left_out),
            notes=tuple(notes),
        )

    def _episode(self, column: Get, steps: slice, stop: int, over: bool) -> Episode:
        """The `steps` are a whole episode that ends at `stop`, or a piece of a very long one."""
        rows, parts, read = self.rows, self.seen.parts, partial(self.seen.read, column)
        after, whole, final = rows.steps[steps.stop - 1] + 1, steps.stop == stop, None
        seen = mapped(partial(read, slice(rows.steps[steps.start], after)), parts)
        if after < rows.count and (rows.final[after] or not whole):
            final = mapped(lambda names: read(slice(after, after + 1), names)[0], parts)
        elif self.later and not (self.seen.choices or self.roles["mask"]):
            last = slice(after - 1, after)
            later = mapped(lambda names: read(last, [self.later[x] for x in names]), parts)
            if not any(np.isnan(values).any() for _, values in leaves(later)):
                final = mapped(lambda values, like: values[0].astype(like.dtype), later, seen)
        rewards, chances = (x if x is None else x[steps] for x in (self.rewards, self.propensities))
        return Episode(seen, self.actions[steps], rewards, over and whole, np.nan, final, chances)

    def entries(self, reopen: Opener) -> Entries:
        with ExitStack() as stack:
            file, held = cache(lambda: stack.enter_context(reopen()).columns), self.seen.held

            def load(*span: Any) -> list[Episode]:
                try:
                    return [self._episode(lambda x: (held if x in held else file())[x], *span)]
                except (OSError, RuntimeError, ValueError) as error:
                    raise self.found.error(f"the observations are damaged: {error}") from None

            edges = pairwise([0, *self.ends.stops.tolist()])
            for (start, stop), over in zip(edges, self.ends.terminated.tolist(), strict=True):
                check_length(0 if self.found.tabular else stop - start, self.found.where)
                for first in range(start, stop, MAX_EPISODE_STEPS):
                    end = min(first + MAX_EPISODE_STEPS, stop)
                    yield Entry(end - first, partial(load, slice(first, end), stop, over))


def source_of(format: str, path: Path, opened: Opener, request: Request) -> Source:
    with opened() as found:
        about = (steps := Steps(found, request)).provenance()
    return Source(format, about, [Shard(path, partial(steps.entries, opened), True)])
