"""Turning named columns into episodes. Outside Atari, all formats but Minari are read this way."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import cache, partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from dt_cnt.data.column_use import ColumnUse
from dt_cnt.data.ends import EndMarkers, Ends, find_ends
from dt_cnt.data.episode import MAX_EPISODE_STEPS, Episode, check_length
from dt_cnt.data.formats import roles
from dt_cnt.data.formats.columns import Recording, side_by_side
from dt_cnt.data.formats.observed import ObservationReader
from dt_cnt.data.formats.rows import Rows
from dt_cnt.data.provenance import GymProvenance
from dt_cnt.data.source import Entries, Entry, ReadOptions, Shard, Source
from dt_cnt.data.spaces import MASK, Space, Spaces, leaves, mapped, space_sample

Opener = Callable[[], AbstractContextManager[Recording]]
ColumnGetter = Callable[[str], Any]
MAX_FLOAT_CHOICES = 32  # up to this many whole numbers are choices, even if written as 10.0


class StepReader:
    """Reads a recording's actions, rewards and episode ends now, and its observations on demand."""

    def __init__(self, recording: Recording, request: ReadOptions) -> None:
        self.recording, self.request, self.notices = recording, request, list(recording.notices)
        wanted = request.spaces.observation if request.spaces else None
        self.roles, task_keys = roles.assign(recording, dict(request.columns), wanted)
        self.rows = rows = Rows(recording, self.roles, dict(request.columns))
        self.observations = ObservationReader(rows, wanted, task_keys)
        pairs = zip(self.roles["observation"], self.roles["next_observation"], strict=False)
        self.next_columns = {k: x for k, x in pairs if k not in self.observations.choices}
        self.actions, self.action_space = self._actions()
        self.rewards = self.propensities = None
        for name in self.roles["reward"]:
            rewards = np.nan_to_num(rows.scalars(name, rows.final) * 1.0)
            self.rewards = rows.at_steps(rewards)
            again = rows.final & np.roll(rows.ended, 1) & (rewards != 0)
            rows.refuse(name, again, "follows its episode's end. Empty it, or move the end marker")
            self.notices += [] if self.rewards.any() else ["Every reward is zero."]
        for name in self.roles["propensity"]:
            self.propensities = (probs := rows.scalars(name, rows.final))[rows.steps]
            wrong = (probs <= 0) | ((probs > 1) & (self.action_space.n > 0))
            rows.refuse(name, wrong & ~rows.final, "is no probability of an action that was taken")
        self.ends = self._ends()
        self.notices += self.ends.notices

    def _actions(self) -> tuple[np.ndarray, Space]:
        """Return the actions and their space, which is inferred if no environment gives it."""
        rows, names, tabular = self.rows, self.roles["action"], self.recording.tabular
        if len(names) == 1 and self.recording.columns[names[0]].dtype == object:
            rows.refuse(names[0], (rows[names[0]] == "") & ~rows.final, "is missing")
            return rows.category(names[0], rows[names[0]], rows.steps)
        actions = side_by_side([rows.numeric(name, rows.final) for name in names])[rows.steps]
        if self.request.spaces:
            return actions, self.request.spaces.action
        chosen = set(names) & set(self.roles["choices"])
        if chosen and chosen != set(names):
            raise self.recording.error("choices= should name all of the action's columns, or none")
        for name in names if chosen else ():
            if (labels := rows.labels(name)) is not None:
                if names[1:]:
                    how = "Join the action's columns into one, or remove the zeros"
                    raise self.recording.error(f"{name} has labels with leading zeros. {how}")
                return rows.category(name, labels, rows.steps)
        what = f"The actions of {self.recording.where}"
        whole = tabular and actions.ndim == 1 and not (actions % 1).any()
        if chosen or (whole and (rows.final.any() or len(np.unique(actions)) <= MAX_FLOAT_CHOICES)):
            space = Space.of_choices(actions, what)
            return actions.astype(space.choices().dtype) if whole else actions, space
        actions = actions.astype(float) if tabular and actions.size > len(actions) else actions
        return actions, Space.of_steps(space_sample(actions), what, True)

    def _ends(self) -> Ends:
        recording, rows, count = self.recording, self.rows, len(self.actions)
        last = rows.at_steps(rows.last | rows.final)
        markers = {role: rows.at_steps(marked) for role, marked in rows.markers.items()}
        if rows.separate:
            return Ends(np.arange(1, count + 1), ~markers.get("truncated", np.zeros(count, bool)))
        flat, env = recording.lengths is None, self.request.env
        jump = self.observations.jumps(self.next_columns) if self.next_columns and flat else None
        named, flagged = last[:-1].any(), any(marked[:-1].any() for marked in markers.values())
        jumped = jump is not None and jump.any()
        if jump is not None and not jumped and (named or flagged):
            self.next_columns = {}  # with autoreset, they hold the next episode's first observation
        given = markers.get("terminated"), markers.get("done"), markers.get("truncated")
        if flat and not named and (flagged or jumped or not recording.tabular):
            return find_ends(EndMarkers(*given, None, jump), count, env, recording.where)
        for role, marked in markers.items() if recording.flags_cut else ():
            if (marked & ~last & np.roll(marked, -1)).any():
                continue  # a marker that stays true shows a goal, and ends no episode
            if recording.tabular and np.roll(last, -1)[marked & ~last].all():
                early = np.isin(np.arange(rows.count), rows.steps[marked & ~last])
                how = "ends an episode that has one more row. If that is no step, empty its action"
                rows.refuse(self.roles[role][0], early, how)
            last = last | marked
        ends = find_ends(EndMarkers(*given, last, jump), count, env, recording.where)
        if ends.shuffled and self.roles["episode"]:
            later = ", ".join(self.next_columns.values())
            how = "Observe or ignore it with --columns. For shuffled rows, ignore the episode"
            raise recording.error(f"{later} mostly differs from the next row's observation. {how}")
        may_terminate = bool(markers) or self.rewards is not None  # never for bare demonstrations
        return ends._replace(terminated=ends.terminated & may_terminate)

    def provenance(self) -> GymProvenance:
        reader, columns, notes = self.observations, self.recording.columns, list(self.notices)
        observation, declared = reader.space(reader.parts, reader.wanted), reader.wanted is not None
        spaces = Spaces(observation=observation, action=self.action_space, declared=declared)
        for name in self.roles["mask"][:1]:
            if not spaces.action.n or observation.parts.get(MASK, Space(kind="vector")).size < 2:
                raise self.recording.error(f"{name} is no mask of this task's choices. Pass mask=-")
        used = {role: names for role, names in self.roles.items() if names}
        taken = dict.fromkeys(name for names in used.values() for name in names)
        for name in taken:
            if count := reader.missing.get(name):
                notes.append(f"{name} has {count:,} missing values, and the policy sees which.")
            # Zarr leaves out a chunk of zeros, so a copy that lacks chunks looks the same.
            if hasattr(x := columns[name], "nchunks") and x.nchunks_initialized < x.nchunks:
                notes.append(f"{name} has chunks that are not stored, which are read as zeros.")
        for name in (name for name in self.recording.cameras if name in taken):
            (height, width, _), (new_height, new_width, _) = (
                columns[name].space.camera,
                columns[name].space.shape,
            )
            if (new_height, new_width) != (height, width):
                notes.append(f"{name} is shrunk from {width}x{height} to {new_width}x{new_height}.")
        left_out = tuple(name for name in columns if name not in taken)
        tasks = dict(self.recording.tasks) if "task" in taken else {}
        use = ColumnUse(
            roles=used, parts=dict(leaves(reader.parts)), left_out=left_out, tasks=tasks
        )
        return GymProvenance(
            source="other",
            spaces=spaces,
            env=self.request.env,
            has_rewards=self.rewards is not None,
            shuffled=self.ends.shuffled,
            columns=use,
            notes=tuple(notes),
        )

    def _episode(self, column: ColumnGetter, steps: slice, stop: int, terminated: bool) -> Episode:
        """Load `steps`, which are the episode that ends at `stop`, or a piece of it."""
        rows, reader, next_of = self.rows, self.observations, self.next_columns
        parts, read = reader.parts, partial(reader.read, column)
        after, is_end, final = rows.steps[steps.stop - 1] + 1, steps.stop == stop, None
        frames = mapped(partial(read, slice(rows.steps[steps.start], after)), parts)
        if after < rows.count and (rows.final[after] or not is_end):
            final = mapped(lambda names: read(slice(after, after + 1), names)[0], parts)
        elif next_of and not (reader.choices or self.roles["mask"]):
            last = slice(after - 1, after)
            later = mapped(lambda names: read(last, [next_of[x] for x in names]), parts)
            if not any(np.isnan(values).any() for _, values in leaves(later)):
                final = mapped(lambda values, like: values[0].astype(like.dtype), later, frames)
        rewards, probs = (x if x is None else x[steps] for x in (self.rewards, self.propensities))
        actions = self.actions[steps]
        return Episode(frames, actions, rewards, terminated and is_end, np.nan, final, probs)

    def entries(self, reopen: Opener) -> Entries:
        with ExitStack() as stack:
            file = cache(lambda: stack.enter_context(reopen()).columns)  # opened only if needed
            loaded = self.observations.loaded

            def load(*span: Any) -> list[Episode]:
                try:
                    return [self._episode(lambda x: (loaded if x in loaded else file())[x], *span)]
                except (OSError, RuntimeError, ValueError) as error:
                    raise self.recording.error(f"the observations are damaged: {error}") from None

            edges = pairwise([0, *self.ends.stops.tolist()])
            for (start, stop), terminated in zip(edges, self.ends.terminated.tolist(), strict=True):
                check_length(0 if self.recording.tabular else stop - start, self.recording.where)
                for first in range(start, stop, MAX_EPISODE_STEPS):
                    end = min(first + MAX_EPISODE_STEPS, stop)
                    yield Entry(end - first, partial(load, slice(first, end), stop, terminated))


def source_of(format: str, path: Path, reopen: Opener, request: ReadOptions) -> Source:
    with reopen() as recording:
        provenance = (steps := StepReader(recording, request)).provenance()
    return Source(format, provenance, [Shard(path, partial(steps.entries, reopen), True)])
