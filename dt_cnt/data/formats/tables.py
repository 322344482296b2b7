"""Logs: a row for each step, in any order, with a column for each of its values."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import pairwise
from operator import itemgetter
from typing import Any
from unicodedata import normalize

import numpy as np

from dt_cnt.data.ends import Ends, Marks, find_ends, ran_out
from dt_cnt.data.episode import MAX_EPISODE_STEPS, Episode
from dt_cnt.data.formats import columns, roles
from dt_cnt.data.formats.arrays import jumps
from dt_cnt.data.formats.listed import Listed, source_of
from dt_cnt.data.source import Found, Request, Source
from dt_cnt.data.spaces import MASK, MAX_CHOICES, Nest, Space, Spaces, leaves, mapped, telling
from dt_cnt.errors import UserError

SUFFIXES = ".csv", ".tsv", ".parquet", ".jsonl", ".ndjson"
WORDS = {"true": 1, "yes": 1, "false": 0, "no": 0}  # for a flag


def _absent(values: np.ndarray) -> np.ndarray:
    gaps = values == "" if values.dtype == object else ~np.isfinite(values)
    return gaps.reshape(len(values), -1).any(1)


class Log:
    """A table's rows, put in order. `rows` numbers them as the user sees them."""

    def __init__(
        self,
        names: Sequence[str],
        column: Callable[[str], np.ndarray],
        rows: np.ndarray,
        request: Request,
        where: object,
        clocks: Sequence[str] = (),  # columns that hold a time of day, with no date
    ) -> None:
        self.names, self.rows, self.request, self.where = names, rows, request, where
        self.roles, self._column = roles.roles_of(names, request.columns, where), cache(column)
        if not len(rows):
            raise UserError(f"{where} has no rows.")
        self.order = np.arange(len(rows))
        episode = np.zeros(len(rows), np.int64)
        for name in self.roles["episode"]:
            if (ids := self.values(name)).dtype.kind == "f":
                self._refuse(
                    name, abs(ids) >= 2**53, "is too long a number. Put a letter before it"
                )
            _, first, episode = np.unique(ids, return_index=True, return_inverse=True)
            episode = first[episode] if ids.dtype == object else episode
        # A row that holds only an episode's final observation may have no time either.
        self.actionless = np.all([_absent(self._column(x)) for x in self.roles["action"]], axis=0)
        times = [self._times(name) for name in self.roles["time"]]
        if times and not self.roles["episode"] and self._restarts(times[0]):
            episode = np.append(0, (times[0][1:] == times[0][0]).cumsum())
        for name in set(self.roles["time"]) & set(clocks):  # sorting would break at midnight
            self.order = np.argsort(episode, kind="stable")
            falls = (np.diff(times[0][self.order]) < 0) & (np.diff(episode[self.order]) == 0)
            how = "is earlier in the day than its episode's row before. Add the dates"
            self._refuse(name, np.append(False, falls), how)
        self.order = np.lexsort([*times, episode])
        self.last = np.append(np.diff(episode[self.order]) != 0, True)
        for time in times:
            if (again := ((np.diff(time[self.order]) == 0) & ~self.last[:-1]).nonzero()[0]).size:
                first, second = self.rows[self.order[again[0] : again[0] + 2]]
                raise UserError(
                    f"In {where}, rows {first:,} and {second:,} have the same time in one episode. "
                    "If they are of two, pass --columns episode=NAME."
                )

    def _times(self, name: str) -> np.ndarray:
        values = self._column(name)
        untimed = _absent(values) & self.actionless
        self.order = (~untimed).nonzero()[0]
        self.numbers(name, "a number, or a date such as 2024-01-31 09:30")
        return np.where(untimed, np.inf, values) if untimed.any() else values

    @staticmethod
    def _restarts(time: np.ndarray) -> bool:
        """Say whether it counts each episode's steps, in order."""
        again = time[1:] == time[0]
        return bool(again.any() and ((np.diff(time) > 0) | again).all())

    def _refuse(self, name: str, bad: np.ndarray, how: str) -> None:
        if bad.any():
            row = self.order[bad].min()
            value = self._column(name)[row]
            shown = f" {value!r}" if isinstance(value, str) and value else ""
            raise UserError(f"In {self.where}, row {self.rows[row]:,} of {name}{shown} {how}.")

    def values(self, name: str) -> np.ndarray:
        values = self._column(name)[self.order]
        self._refuse(name, _absent(values), "is missing, or not finite")
        return values

    def numbers(self, name: str, what: str = "a number") -> np.ndarray:
        if (values := self.values(name)).dtype == object:
            self._refuse(name, self._no_number(values), f"is not {what}")
        return values

    @staticmethod
    def _no_number(text: np.ndarray) -> np.ndarray:
        def fails(word: str) -> bool:
            try:
                return not np.isfinite(float(word))
            except ValueError:
                return True

        return np.isin(text, [word for word in set(text) if fails(word)])

    def flags(self, role: str) -> np.ndarray | None:
        for name in self.roles[role]:
            if (values := self.values(name)).dtype == object:
                values = np.array([WORDS.get(word.lower(), -1) for word in values])
            self._refuse(name, ~np.isin(values, (0, 1)).ravel(), "is neither true nor false")
            return values.ravel() != 0
        return None

    def measured(self, name: str) -> tuple[np.ndarray, Space | None]:
        """Return numbers, or for text its places among the categories, and those."""
        from dt_cnt.data.formats.table_files import looks_numeric

        if (values := self.values(name)).dtype != object:
            return values, None
        composed = {word: normalize("NFC", word) for word in set(values)}  # é has two codes
        if any(word != same for word, same in composed.items()):
            values = np.array([composed[word] for word in values], object)
        words = sorted(set(composed.values()))
        if looks_numeric(np.array(words, object)).mean() >= 0.5:  # numbers, with a slip among them
            self.numbers(name, "a plain number")
        spelt: dict[str, str] = {}
        for word in words:
            first = spelt.setdefault(normalize("NFKC", word).casefold().rstrip(".\0"), word)
            if first != word:
                self._refuse(
                    name, values == word, f"looks like {first!r}. Spell them alike, or apart"
                )
        if len(words) > min(MAX_CHOICES, max(len(values) / 2, 10)):
            raise UserError(f"In {self.where}, {name} has too many different words for a category.")
        places = {word: place for place, word in enumerate(words)}
        found = np.fromiter(map(places.get, values), np.int64, len(values))
        return found, Space(kind="discrete", n=len(words), names=tuple(words))

    def _vector(self, names: Sequence[str]) -> np.ndarray:
        parts = [self.numbers(name) for name in names]
        return parts[0] if len(parts) == 1 else np.hstack([x.reshape(len(x), -1) for x in parts])

    def observations(self, later: Sequence[str] = ()) -> tuple[Nest, dict[str, Space]]:
        """Return a dict by the columns' names, or one array where the task has one.

        With `later`, the values are those of these columns.
        """
        names, wanted = self.roles["observation"], self.request.spaces
        whole = len(names) == 1 and self._column(names[0]).ndim > 1
        whole = whole and not self.roles["mask"]
        if whole if wanted is None else wanted.observation.kind != "dict":
            if self.roles["mask"]:
                raise UserError(f"{self.where} has a mask, and the task's observations have none.")
            return self._vector(later or names), {}
        found: dict[str, np.ndarray] = {}
        categories: dict[str, Space] = {}
        for name, column in zip(names, later or names, strict=True):
            key, (values, category) = name.replace("/", "."), self.measured(column)
            found[key] = values if category or wanted or values.ndim > 1 else values.astype(float)
            categories |= {key: category} if category else {}
        if self.roles["mask"] and not later:
            found[MASK] = self._vector(self.roles["mask"]).astype(float)
        return found, categories

    def actions(self) -> tuple[np.ndarray, Space | None]:
        if len(names := self.roles["action"]) > 1:
            return self._vector(names).astype(float), None
        values, category = self.measured(names[0])
        gaps = _absent(self._column(names[0])).any()  # which have made floats of whole numbers
        whole = values.dtype == bool or (gaps and (values == values.round()).all())
        return values.astype(np.int64) if whole else values, category

    def listed(self) -> Listed:
        seen, categories = self.observations()
        # An episode's last row may hold its final observation alone.
        only_final = self.actionless[self.order] & self.last
        only_final[1:] &= ~self.last[:-1]
        places, last = (~only_final).nonzero()[0], self.last | np.roll(only_final, -1)
        self.order, last = self.order[places], last[places]
        actions, action_space = self.actions()
        if self.roles["mask"] and ((actions % 1).any() or seen[MASK][0].size < 2):
            raise UserError(
                f"In {self.where}, {self.roles['mask'][0]} is no mask, which has a 0 or 1 for each "
                "of several choices. Rename it."
            )
        rewards = self._vector(self.roles["reward"]) if self.roles["reward"] else None
        spaces = self.request.spaces or self._spaces(seen, actions, categories, action_space)
        following, jump, later = None, None, roles.following(self.names)
        if not (categories or self.roles["mask"]) and set(self.roles["observation"]) <= set(later):
            following = self.observations([later[name] for name in self.roles["observation"]])[0]
            now = mapped(itemgetter(places), seen)
            jump = jumps(now, following, len(places), self.where)

        def episode(start: int, stop: int, terminated: bool) -> Episode:
            after, final = places[stop - 1] + 1, None
            if after < len(only_final) and (only_final[after] or not ends[stop - 1]):
                final = mapped(itemgetter(after), seen)
            elif following is not None:
                final = mapped(itemgetter(stop - 1), following)
            steps = mapped(itemgetter(slice(places[start], after)), seen), actions[start:stop]
            earned = None if rewards is None else rewards[start:stop]
            return Episode(*steps, earned, terminated and ends[stop - 1], final=final)

        stops, terminated, notices, shuffled = self._ends(last, jump)
        ends = np.isin(np.arange(1, len(last) + 1), stops)
        spans = [
            (first, min(first + MAX_EPISODE_STEPS, stop), over)
            for (start, stop), over in zip(pairwise([0, *stops.tolist()]), terminated, strict=True)
            for first in range(start, stop, MAX_EPISODE_STEPS)
        ]
        if unused := self.roles["unused"]:
            notices += (f"These columns are left out: {', '.join(unused)}. --columns chooses.",)
        if rewards is None:
            notices += ("No column is named as a reward, so the data has none.",)
        loads = [(stop - start, partial(episode, start, stop, over)) for start, stop, over in spans]
        return Listed(loads, spaces, rewards is not None, notices, shuffled)

    def _spaces(
        self, seen: Nest, actions: np.ndarray, categories: dict[str, Space], action: Space | None
    ) -> Spaces:
        found = Spaces.of_arrays(mapped(telling, seen), telling(actions), self.where)
        observation = found.observation.model_copy(
            update={"parts": found.observation.parts | categories}
        )
        return found.model_copy(
            update={"observation": observation, "action": action or found.action}
        )

    def _with_flagged(self, last: np.ndarray, flags: Sequence[np.ndarray | None]) -> np.ndarray:
        """Rows of one name may be several episodes, as when two logs were put into one file."""
        for role, flagged in zip(("terminated", "done", "truncated"), flags, strict=True):
            if flagged is None or (flagged & ~last & np.roll(flagged, -1)).any():
                continue  # one that stays true marks a goal
            if np.roll(last, -1)[flagged & ~last].all():
                how = "ends an episode that has one more row. If that is no step, empty its action"
                self._refuse(self.roles[role][0], flagged & ~last, how)
            last = last | flagged
        return last

    def _ends(self, last: np.ndarray, jump: np.ndarray | None) -> Ends:
        flags = self.flags("terminated"), self.flags("done"), self.flags("truncated")
        env, stops = self.request.env, last.nonzero()[0] + 1
        evidence = (marks[:-1].any() for marks in (*flags, jump) if marks is not None)
        if len(stops) == 1 and any(evidence):
            return find_ends(Marks(*flags, None, jump), len(last), env, self.where)
        if all(marks is None for marks in flags):
            last_only = Marks(done=last & (len(stops) > 1), last=last, jump=jump)
            ends = find_ends(last_only, len(last), env, self.where)
        else:
            marks = Marks(*flags, self._with_flagged(last, flags), jump)
            ends = find_ends(marks, len(last), env, self.where)
        if flags[0] is None and flags[2] is None:  # an end may then also mean that time ran out
            ends.terminated[ran_out(np.diff(ends.stops, prepend=0), env)] = False
        return ends


def of_table(table: Any, request: Request, where: object) -> Listed:
    """Take an Arrow table."""
    from dt_cnt.data.formats.table_files import as_array, tidied

    table, rows = tidied(table, where)

    def column(name: str) -> np.ndarray:
        return as_array(table[name], name, rows, where)

    clocks = [
        field.name for field in table.schema if str(field.type).startswith(("time32", "time64"))
    ]
    return Log(table.column_names, column, rows, request, where, clocks).listed()


def read(found: Found, request: Request) -> Source:
    """Read a table's file, or the arrays of an .npz or HDF5 file that --columns picks."""
    path = found.path
    if path.suffix.lower() in SUFFIXES:
        from dt_cnt.data.formats.table_files import read_table

        return source_of("table", path, of_table(read_table(path), request, path), request)
    with columns.opened(path) as file:
        arrays = {name[1:]: array for name, array in leaves(file) if array.shape}
        steps = max(map(len, arrays.values()), default=0)
        names = [name for name, array in arrays.items() if len(array) == steps]
        log = Log(names, lambda name: arrays[name][:], np.arange(steps) + 1, request, path)
        return source_of("table", path, log.listed(), request)
