"""The rows of named columns: their values, their order, and which of them are steps."""

from typing import Any
from unicodedata import normalize

import numpy as np

from dt_cnt.data.formats.columns import Recording
from dt_cnt.data.formats.roles import FLAGS, Roles
from dt_cnt.data.spaces import MAX_CHOICES, Space

TRUTH = {"true": 1, "yes": 1, "false": 0, "no": 0, "t": 1, "f": 0, "": 0}
NUMBER_SIGNS = str.maketrans("", "", "-+−()[]{}$€£.,' %")  # noqa: RUF001


def absent(values: np.ndarray) -> np.ndarray:
    gaps = values == "" if values.dtype == object else np.isnan(values)
    return gaps.reshape(len(values), -1).any(1)


class Rows:
    """Every array here is in time order, and `rows[name]` is a column in that order.

    `last` marks the last row of an episode's name or of a stretch of time. `final` marks the rows
    that are no steps: they have no action, but an episode's final observation and its outcome.
    """

    def __init__(self, found: Recording, roles: Roles, given: Roles) -> None:
        self.found, self.roles, self.given = found, roles, given
        self.separate = given.get("episode") == ("-",)  # each row is an episode
        self.order: Any = slice(None)
        shapes = {name: found.columns[name].shape for names in roles.values() for name in names}
        if len(counts := {shape[:1] for shape in shapes.values()}) > 1 or counts <= {(), (0,)}:
            raise found.error(f"these should be equally long, with a row for each step: {shapes}")
        [(self.count,)] = counts
        self.actionless = np.all([absent(self[x]) for x in roles["action"]], 0) & found.tabular
        self.flags = {role: self._flags(role) for role in FLAGS if roles[role]}
        lengths = [self.count] if found.lengths is None else found.lengths
        left = self.count - sum(lengths)
        if min(lengths, default=0) < 1 or left < 0 or (left and not found.unfinished):
            raise found.error(f"the episodes do not divide the {self.count:,} rows")
        self.last = np.isin(np.arange(self.count), np.cumsum(lengths) - 1)
        if roles["episode"] or roles["time"]:
            self._sort()
        if set(found.partitions) - set(roles["episode"]) and not (roles["time"] or self.separate):
            raise found.error("the folders have reordered the rows, so they need a time column")
        self.ended = np.any([self.last & False, *self.flags.values()], 0)
        first = np.roll(self.last | self.actionless, 1) | self.separate
        self.final = self.actionless & (self.last | self.ended | np.roll(self.ended, 1)) & ~first
        if self.final.any():  # a row of totals observes nothing
            self.final &= ~np.all([absent(self[name]) for name in roles["observation"]], 0)
        self.steps = np.flatnonzero(~self.final)
        for name in (x for x in roles["choices"] if self[x].ndim == 1 and self[x].dtype == float):
            if found.spelling and len(np.unique(found.spelling(name))) > len(np.unique(self[name])):
                raise found.error(f"{name} spells one choice in two ways, as 1.1 and 1.10 are")

    def __getitem__(self, name: str) -> np.ndarray:
        return np.asarray(self.found.columns[name][:][self.order])

    def at_steps(self, values: np.ndarray) -> np.ndarray:
        """Return those of the steps. A final row's reward or flag is added to the step before."""
        return np.where(np.roll(self.final, -1), values + np.roll(values, -1), values)[self.steps]

    def refuse(self, name: str, bad: np.ndarray, how: str) -> None:
        if bad.any():
            row = np.arange(self.count)[self.order][bad.reshape(len(bad), -1).any(1)].min()
            value, numbers = self.found.columns[name][row : row + 1][0], self.found.row_numbers
            shown = f" {value!r}" if isinstance(value, str) and value else ""
            row = row + 1 if numbers is None else numbers[row]
            raise self.found.error(f"row {row:,} of {name}{shown} {how}")

    def numeric(self, name: str, may_lack: Any, dates: bool = False, advice: str = "") -> Any:
        """Return a column of numbers, of which only those in the rows `may_lack` are NaN."""
        self.refuse(name, absent(values := self[name]) & np.logical_not(may_lack), "is missing")
        if values.dtype.kind in ("O" if dates else "OMm"):
            texts = set(values.astype(str)) - {""}
            odd = [x for x in texts if not x.lstrip("-").replace(".", "", 1).isdigit()] or [*texts]
            how = "is not a plain number" + ", or a date such as 2024-01-31 09:30" * dates
            self.refuse(name, np.isin(values.astype(str), odd), how + advice)
        self.refuse(name, np.isinf(values), "is infinite")
        return values

    def scalars(self, name: str, may_lack: Any = False, dates: bool = False) -> np.ndarray:
        values = self.numeric(name, may_lack, dates)
        self.refuse(name, np.full(self.count, values.size != self.count), "has several values")
        return values.ravel()

    def category(self, name: str, rows: Any) -> tuple[np.ndarray, Space]:
        """Return the place of those rows' text among their words, and those words."""
        texts = self[name]
        composed = {text: normalize("NFC", text) for text in set(texts[rows])}  # é has two codes
        words = sorted(set(composed.values()))
        numeric = [word.translate(NUMBER_SIGNS).isdigit() for word in words if word]
        if 2 * sum(numeric) >= len(numeric) and name not in self.roles["choices"]:
            self.numeric(name, True, advice=f". If it holds codes, pass --columns choices={name}")
        if alike := Space.spelt_alike(words):
            other = np.isin(texts, [text for text in composed if composed[text] == alike[1]])
            self.refuse(name, other, f"looks like {alike[0]!r}. Spell them alike, or apart")
        if len(words) > min(MAX_CHOICES, max(self.count / 2, 10)):
            raise self.found.error(f"{name} has too many words for a category. Pass ignore={name}")
        places = {word: place for place, word in enumerate(words)}
        found = np.fromiter((places[composed[text]] for text in texts[rows]), np.int64)
        return found, Space(kind="discrete", n=len(words), names=tuple(words))

    def _flags(self, role: str) -> np.ndarray:
        found = np.zeros(self.count, bool)
        for name in self.roles[role]:
            self.refuse(name, absent(values := self[name]) & ~self.actionless, "is missing")
            if values.dtype == object:
                values = np.array([TRUTH.get(word.lower(), -1) for word in values])
            wrong = ~np.isin(np.nan_to_num(values), (0, 1)) | (values.size != self.count)
            self.refuse(name, wrong, "is neither true nor false")
            found |= values.ravel() == 1
        return found

    def _sort(self) -> None:
        """Episodes go by their numbers, or else by the file. `007` and `7` are two episodes."""
        keys, names, spelling = [], self.roles["time"], self.found.spelling
        for name in self.roles["episode"]:
            self.refuse(name, absent(ids := self[name]), "is missing")
            keys += [] if ids.dtype == object else [self.scalars(name, dates=True)]
            keys += [spelling(name) if spelling else np.unique(ids, return_inverse=True)[1]]
        times = [self.scalars(name, self.actionless, dates=True) for name in names]
        order = self.order = np.lexsort([np.zeros(self.count, bool), *keys[::-1]])
        for key in keys:
            self.last[:-1] |= key[order][1:] != key[order][:-1]
        if times and not self._cut_where_time_restarts(time := times[0][order]):
            falls = np.append(False, (time[1:] < time[:-1]) & ~self.last[:-1])
            if time.dtype.kind == "m":  # sorting times of day would break at midnight
                self.refuse(names[0], falls, "is earlier in the day than the row before. Add dates")
            only_a_letter = names == ("t",) and "time" not in self.given
            if only_a_letter and time.dtype == float and (time % 1 > 0).any():
                self.refuse("t", falls, "falls. Pass --columns time=t if it is a time, or time=-")
            episodes = np.roll(self.last, 1).cumsum()
            order = self.order = order[np.lexsort([*(x[order] for x in times[::-1]), episodes])]
            again = np.all([x[order][1:] == x[order][:-1] for x in times], 0) & ~self.last[:-1]
            how = "repeats within an episode. Pass --columns episode=NAME, or else episode=-"
            self.refuse(names[0], np.append(False, again), how)
        self.actionless = self.actionless[order]
        self.flags = {role: flags[order] for role, flags in self.flags.items()}

    def _cut_where_time_restarts(self, time: np.ndarray) -> bool:
        """Say whether the rows are in order already, with a time that each episode starts anew."""
        falls = np.append((time[1:] <= time[:-1]) | np.isnan(time[:-1]), False) & ~self.last
        ended = np.any([self.actionless, *self.flags.values()], 0)[self.order]
        later = time[~np.roll(falls | self.last, 1) & ~np.isnan(time)]  # of no episode's first step
        early = time < later.min() if len(later) else time == time[0]
        to_start = np.roll(early, -1) & early[0] & (time.dtype.kind not in "Mm")  # dates never do
        restarts = falls.any() and (ended | to_start)[falls].all()
        certain = ended[falls].any() or (np.roll(time, -1) == time[0])[falls].all()
        if self.roles["episode"]:  # then two logs share their numbers, and flags end all of theirs
            episodes = np.roll(self.last, 1).cumsum()
            shared = self.last & np.isin(episodes, episodes[falls])
            restarts = restarts and to_start[falls].all() and ended[falls | shared].all()
        elif restarts and not certain:
            how = "goes back. If an episode starts there, add an episode column. Else sort the rows"
            self.refuse(self.roles["time"][0], np.roll(falls, 1), how)
        self.last |= falls & restarts
        return bool(restarts)
