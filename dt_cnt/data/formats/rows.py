"""Validating the values in named columns, and sorting their rows by episode and time."""

import re
from typing import Any
from unicodedata import normalize

import numpy as np

from dt_cnt.data.formats.columns import Recording
from dt_cnt.data.formats.roles import MARKERS, Roles
from dt_cnt.data.spaces import MAX_CHOICES, Space

TRUTH = {"true": 1, "yes": 1, "false": 0, "no": 0, "t": 1, "f": 0, "": 0}
NUMBER_SIGNS = str.maketrans("", "", "-+−()[]{}$€£.,' %")  # noqa: RUF001


def is_missing(values: np.ndarray) -> np.ndarray:
    gaps = values == "" if values.dtype == object else np.isnan(values)
    return gaps.reshape(len(values), -1).any(1)


class Rows:
    """A recording's rows. Every array here is in time order, and so is the column `rows[name]`.

    `last` marks where the episode's name changes or its time restarts. `final` marks a row that
    is not a step: it has no action, and holds an episode's final observation and its outcome.
    """

    def __init__(self, recording: Recording, roles: Roles, given: Roles) -> None:
        self.recording, self.roles, self.given = recording, roles, given
        self.separate = given.get("episode") == ("-",)  # each row is an episode
        self.order: Any = slice(None)
        shapes = {name: recording.columns[name].shape for names in roles.values() for name in names}
        if len(counts := {shape[:1] for shape in shapes.values()}) > 1 or counts <= {(), (0,)}:
            raise recording.error(f"these should be equally long, one row per step: {shapes}")
        [(self.count,)] = counts
        self.actionless = self._all_missing("action") & recording.tabular
        self.markers = {role: self._read_markers(role) for role in MARKERS if roles[role]}
        lengths = [self.count] if recording.lengths is None else recording.lengths
        left = self.count - sum(lengths)
        if min(lengths, default=0) < 1 or left < 0 or (left and not recording.unfinished):
            raise recording.error(f"the episodes do not divide the {self.count:,} rows")
        self.last = np.isin(np.arange(self.count), np.cumsum(lengths) - 1)
        if roles["episode"] or roles["time"]:
            self._sort()
        reordered = set(recording.partitions) - set(roles["episode"])
        if reordered and not (roles["time"] or self.separate):
            raise recording.error("the folders have reordered the rows, so they need a time column")
        self.ended = np.any([self.last & False, *self.markers.values()], 0)
        first = np.roll(self.last | self.actionless, 1) | self.separate
        self.final = self.actionless & (self.last | self.ended | np.roll(self.ended, 1)) & ~first
        if self.final.any():  # a row of totals has no observation, so it is not a final row
            self.final &= ~self._all_missing("observation")
        self.steps = np.flatnonzero(~self.final)
        if roles["episode"]:
            self._cut_where_names_are_reused()
        if len(roles["episode"]) == 1 and not roles["time"] and "time" not in given:
            self._refuse_reused_names(*roles["episode"])
        for name in (x for x in roles["choices"] if self[x].ndim == 1 and self[x].dtype == float):
            spellings = recording.spelling(name)[1] if recording.spelling else ()
            if len(spellings) > len(np.unique(self[name])):
                raise recording.error(f"{name} spells one choice in two ways, as 1.1 and 1.10 are")

    def __getitem__(self, name: str) -> np.ndarray:
        return np.asarray(self.recording.columns[name][:][self.order])

    def _all_missing(self, role: str) -> Any:
        return np.all([is_missing(self[name]) for name in self.roles[role]], 0)

    def at_steps(self, values: np.ndarray) -> np.ndarray:
        """Drop the final rows, after adding each one's reward or marker to the step before it."""
        return np.where(np.roll(self.final, -1), values + np.roll(values, -1), values)[self.steps]

    def refuse(self, name: str, bad: np.ndarray, how: str) -> None:
        """If any row is `bad`, raise an error that names the first one, as the file numbers it."""
        if bad.any():
            row = np.arange(self.count)[self.order][bad.reshape(len(bad), -1).any(1)].min()
            value = self.recording.columns[name][row : row + 1][0]
            shown = f" {value!r}" if isinstance(value, str) and value else ""
            row = row + 1 if self.recording.row_numbers is None else self.recording.row_numbers[row]
            raise self.recording.error(f"row {row:,} of {name}{shown} {how}")

    def numeric(self, name: str, optional: Any, dates: bool = False, advice: str = "") -> Any:
        """Return a numeric column. A value may be missing only in rows where `optional` is true."""
        self.refuse(name, is_missing(values := self[name]) & np.logical_not(optional), "is missing")
        if values.dtype.kind in ("O" if dates else "OMm"):
            texts = set(values.astype(str)) - {""}
            odd = [x for x in texts if not x.lstrip("-").replace(".", "", 1).isdigit()] or [*texts]
            how = "is not a plain number" + ", or a date such as 2024-01-31 09:30" * dates
            self.refuse(name, np.isin(values.astype(str), odd), how + advice)
        self.refuse(name, np.isinf(values), "is infinite")
        return values

    def scalars(self, name: str, optional: Any = False, dates: bool = False) -> np.ndarray:
        values = self.numeric(name, optional, dates)
        self.refuse(name, np.full(self.count, values.size != self.count), "has several values")
        return values.ravel()

    def labels(self, name: str) -> np.ndarray | None:
        """Return a numeric column as text, if it has a label with leading zeros, such as 007."""
        if not self.recording.spelling:
            return None
        codes, texts = self.recording.spelling(name)
        padded = any(re.fullmatch(r"0\d+", text) for text in texts)
        return np.array(texts, object)[codes][self.order] if padded else None

    def category(self, name: str, texts: np.ndarray, rows: Any) -> tuple[np.ndarray, Space]:
        """Return a text column's `rows` as indices into its sorted words, and the words' space."""
        composed = {text: normalize("NFC", text) for text in set(texts[rows])}  # é has two codes
        words = sorted(set(composed.values()))
        numeric = [word.translate(NUMBER_SIGNS).isdigit() for word in words if word]
        if 2 * sum(numeric) >= len(numeric) and name not in self.roles["choices"]:
            self.numeric(name, True, advice=f". If it holds codes, pass --columns choices={name}")
        if alike := Space.find_near_duplicate(words):
            other = np.isin(texts, [text for text in composed if composed[text] == alike[1]])
            self.refuse(name, other, f"looks like {alike[0]!r}. Spell them alike, or apart")
        if len(words) > min(MAX_CHOICES, max(self.count / 2, 10)):
            raise self.recording.error(f"{name} has too many distinct words. Pass ignore={name}")
        index_of = {word: index for index, word in enumerate(words)}
        indices = np.fromiter((index_of[composed[text]] for text in texts[rows]), np.int64)
        return indices, Space(kind="discrete", n=len(words), names=tuple(words))

    def _read_markers(self, role: str) -> np.ndarray:
        marked = np.zeros(self.count, bool)
        for name in self.roles[role]:
            self.refuse(name, is_missing(values := self[name]) & ~self.actionless, "is missing")
            if values.dtype == object:
                values = np.array([TRUTH.get(word.lower(), -1) for word in values])
            wrong = ~np.isin(np.nan_to_num(values), (0, 1)) | (values.size != self.count)
            self.refuse(name, wrong, "is neither true nor false")
            marked |= values.ravel() == 1
        return marked

    def _cut_where_names_are_reused(self) -> None:
        """If a name only ever returns after its episode has ended, it starts another episode."""
        returns_later = np.append(np.diff(self.order) != 1, False) & ~self.last
        final_row_follows = np.roll(self.final, -1)
        if ((self.ended | self.final) & ~final_row_follows)[returns_later].all():
            self.last |= returns_later

    def _refuse_reused_names(self, name: str) -> None:
        """Without times or ends, interleaved episodes look just like numbers that restart."""
        if not (self.ended.any() or self.final.any() or self.roles["next_observation"]):
            resumed = np.append(False, (np.diff(self.order) != 1) & ~self.last[:-1])
            how = (
                "returns to an earlier episode. If the numbers restart, such as for each user, "
                f"name every column that identifies an episode: --columns episode=USER,{name}. "
                "If the episodes are interleaved, each in time order, pass --columns time=-"
            )
            self.refuse(name, resumed, how)

    def _sort(self) -> None:
        """Order episodes by number, or else by first appearance, and then their rows by time."""
        keys, names, spelling = [], self.roles["time"], self.recording.spelling
        for name in self.roles["episode"]:
            self.refuse(name, is_missing(ids := self[name]), "is missing")
            keys += [] if ids.dtype == object else [self.scalars(name, dates=True)]
            keys += [spelling(name)[0] if spelling else np.unique(ids, return_inverse=True)[1]]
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
        self.markers = {role: flags[order] for role, flags in self.markers.items()}

    def _cut_where_time_restarts(self, time: np.ndarray) -> bool:
        """Split at restarts of the time, if the rows are already in order. Return whether so."""
        falls = np.append((time[1:] <= time[:-1]) | np.isnan(time[:-1]), False) & ~self.last
        ended = np.any([self.actionless, *self.markers.values()], 0)[self.order]
        later = time[~np.roll(falls | self.last, 1) & ~np.isnan(time)]  # all but first steps
        early = time < later.min() if len(later) else time == time[0]
        to_start = np.roll(early, -1) & early[0] & (time.dtype.kind not in "Mm")  # never for dates
        restarts = falls.any() and (ended | to_start)[falls].all()
        certain = ended[falls].any() or (np.roll(time, -1) == time[0])[falls].all()
        if self.roles["episode"]:  # two logs may share episode numbers, if markers end all of them
            episodes = np.roll(self.last, 1).cumsum()
            shared = self.last & np.isin(episodes, episodes[falls])
            restarts = restarts and to_start[falls].all() and ended[falls | shared].all()
        elif restarts and not certain:
            how = "goes back. If an episode starts there, add an episode column. Else sort the rows"
            self.refuse(self.roles["time"][0], np.roll(falls, 1), how)
        self.last |= falls & restarts
        return bool(restarts)
