"""Observation and action spaces, as plain data that can be stored. Gymnasium is not imported."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Annotated, Any, Literal, Self
from unicodedata import normalize

import numpy as np
from pydantic import Field, ValidationError, model_validator

from dt_cnt.data.atari.emulation import FRAME_SHAPE, FRAME_STACK
from dt_cnt.data.atari.games import NUM_ACTIONS
from dt_cnt.data.cameras import MAX_SIDE, Footage, shrink
from dt_cnt.errors import UserError
from dt_cnt.settings.common import Section

MAX_VALUES = 1 << 22  # in one observation: a 1080p picture has about half as many
MAX_CHOICES = 100_000
MAX_BOUNDED = 4096  # the bounds of an observation with more values than this are not stored
MASK = "action_mask"  # the key of a Dict observation that is 0 for each forbidden action
NO_VALUE = "None", "nan", "<NA>"  # how Python, NumPy and pandas print a missing value
Nest = Any  # an array or a tensor, or a dict of nests


def mapped(function: Callable[..., Any], nest: Nest, *others: Nest) -> Nest:
    """Map a function over the arrays of one or more nests that have the same structure."""
    if isinstance(nest, Mapping):
        return {key: mapped(function, nest[key], *(o[key] for o in others)) for key in nest}
    return function(nest, *others)


def leaves(nest: Nest, path: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each array with its path, such as "/arm/angles", in the order of the keys."""
    if isinstance(nest, Mapping):
        for key in sorted(nest):
            yield from leaves(nest[key], f"{path}/{key}")
    else:
        yield path, nest


def plain_spelling(name: str) -> str:
    """Return a form that is the same for names that differ only in case or in a full stop."""
    return normalize("NFKC", name).casefold().rstrip(".\0")


class Space(Section):
    """One space. An "image" is a uint8 Box that is shaped like a picture, a "vector" any other."""

    kind: Literal["vector", "image", "discrete", "dict"]
    shape: tuple[Annotated[int, Field(ge=1)], ...] = ()
    n: int = Field(default=0, ge=0, le=MAX_CHOICES)  # the number of choices; 0 unless discrete
    start: int = 0  # the choices are start, start + 1, ..., unless a field below lists them
    names: tuple[str, ...] = ()  # choices that are words. A step may give a word or its index
    # For a MultiDiscrete or MultiBinary action: each component's (minimum, number of values).
    # A choice is the index of a combination, with the last component changing fastest.
    factors: tuple[tuple[int, int], ...] = ()
    # Choices that are non-consecutive numbers, such as prices, in rising order. A store holds the
    # numbers themselves. None stands for a missing value.
    values: tuple[int | float | None, ...] = ()
    # Choices that are each several numbers. A store holds indices into this list.
    combinations: tuple[tuple[int | float, ...], ...] = ()
    gaps: bool = False  # whether a value may be missing: NaN among numbers, and "" among words
    # For a vector with gaps: the flattened values that a model reads in place of missing ones. An
    # indicator (1 if missing) for each value is then concatenated along the last axis.
    fill: tuple[float, ...] = ()
    low: tuple[float | None, ...] = ()  # a vector's flattened bounds. None is unbounded
    high: tuple[float | None, ...] = ()
    # A flattened offset, subtracted in float64 from values too large for float32 to resolve.
    origin: tuple[float, ...] = ()
    # For an image from a camera: the shape (H, W, 3) of its frames, which are shrunk to `shape`.
    camera: tuple[Annotated[int, Field(ge=1, le=MAX_SIDE)], ...] = ()
    parts: dict[str, "Space"] = {}  # the entries of a Dict

    @model_validator(mode="after")
    def _validate(self) -> Self:
        if self.size > MAX_VALUES:
            raise ValueError(f"its shape {self.shape} has over {MAX_VALUES:,} values")
        if self.camera and not (self.kind == "image" and self.camera[2:] == self.shape[2:] == (3,)):
            raise ValueError("a camera's frames should be RGB images")
        if any("/" in key or key in ("", ".") for key in self.parts):
            raise ValueError("a key of a Dict is empty, or has a slash")
        return self

    @classmethod
    def build(cls, what: str, **fields: Any) -> "Space":
        """Construct a space. If it is invalid, raise a UserError that starts with `what`."""
        try:
            return cls(**fields)
        except ValidationError as error:
            raise UserError(f"{what} cannot be used: {error.errors()[0]['msg']}.") from None

    @classmethod
    def of_steps(cls, nest: Nest, what: str, action: bool) -> "Space":
        """Infer a space from steps (T, ...), for data that no environment describes."""
        if isinstance(nest, Mapping) and nest and not action:
            parts = {key: cls.of_steps(nest[key], what, False) for key in sorted(nest)}
            return cls.build(what, kind="dict", parts=parts)
        steps = np.asarray(nest)
        if steps.dtype.kind not in "biuf" or not steps.size or not steps.ndim:
            raise UserError(f"{what} should be an array of numbers, with a row for each step.")
        whole, shape = steps.dtype.kind != "f", steps.shape[1:]
        if whole and action and shape in ((), (1,)):
            return cls.of_choices(steps, what)
        if whole and not shape:
            start = int(steps.min())
            return cls.build(what, kind="discrete", n=int(steps.max()) + 1 - start, start=start)
        if not action:
            return _box(shape or (1,), steps.dtype, what)
        if whole:
            raise UserError(
                f"{what} are several whole numbers a step. Save them as floats, or say that they "
                "are choices, with --columns choices=NAME."
            )
        unbounded = (None,) * math.prod(shape)
        return cls.build(what, kind="vector", shape=shape or (1,), low=unbounded, high=unbounded)

    @classmethod
    def of_choices(cls, steps: np.ndarray, what: str) -> "Space":
        """Return a discrete space of the numbers, or rows of numbers, that occur in the steps."""
        is_vector = steps.size > len(steps)
        rows = steps.reshape(len(steps), -1)
        distinct = np.unique(rows, axis=0) if is_vector else np.unique(rows)
        if len(distinct) > MAX_CHOICES:
            raise UserError(f"{what} has {len(distinct):,} choices; the limit is {MAX_CHOICES:,}.")
        whole = not (distinct % 1).any() and np.abs(distinct).max() < 2.0**63
        listed = (distinct.astype(np.int64) if whole else _as_written(distinct)).tolist()
        if is_vector:
            return cls(kind="discrete", n=len(listed), combinations=tuple(map(tuple, listed)))
        if whole and listed[-1] - listed[0] + 1 == len(listed):
            return cls(kind="discrete", n=len(listed), start=listed[0])
        values = tuple(None if math.isnan(value) else value for value in listed)
        return cls(kind="discrete", n=len(values), values=values)

    @staticmethod
    def find_near_duplicate(names: Iterable[str]) -> tuple[str, str] | None:
        """Return two names that probably mean one thing, such as `Day` and `day`."""
        first: dict[str, str] = {}
        for name in names:
            other = first.setdefault(plain_spelling(name), name)
            if other != name:
                return other, name
        return None

    @property
    def model_shape(self) -> tuple[int, ...]:
        """The shape of one step as a model reads it."""
        return (*self.shape[:-1], 2 * math.prod(self.shape[-1:])) if self.fill else self.shape

    @property
    def given_shape(self) -> tuple[int, ...]:
        """The shape of one step as an environment or a user gives it."""
        return self.camera or self.shape

    @property
    def has_camera(self) -> bool:
        return any(part.camera for _, part in leaves(self.nest))

    def with_cameras_of(self, other: "Space") -> "Space":
        """Return an environment's space, with its images shrunk as they are in the data's."""
        if not self.parts:
            return other if other.camera else self
        parts = {key: part.with_cameras_of(other.parts[key]) for key, part in self.parts.items()}
        return self.model_copy(update={"parts": parts})

    def shrunk(self, steps: Any, library: Any = np) -> Any:
        """Shrink a camera's frames (T, H, W, 3). Return any other steps as they are."""
        full_size = self.camera and steps.shape[1:] == self.camera and steps.dtype == library.uint8
        return shrink(steps, self.shape[:2], library) if full_size else steps

    @property
    def size(self) -> int:
        return self.n or math.prod(self.shape)

    @property
    def nest(self) -> Nest:
        """This space, or for a Dict the nest of its entries' spaces."""
        return {k: part.nest for k, part in self.parts.items()} if self.kind == "dict" else self

    def paths(self, path: str = "") -> Nest:
        """Return a nest with this space's structure, of each entry's path, as in `leaves`."""
        if self.kind != "dict":
            return path
        return {key: part.paths(f"{path}/{key}") for key, part in self.parts.items()}

    def __str__(self) -> str:
        if self.kind == "dict":
            return f"Dict({', '.join(f'{key}: {part}' for key, part in self.parts.items())})"
        if self.factors:
            return f"MultiDiscrete({[size for _, size in self.factors]})"
        if listed := self.values or self.combinations:
            return f"Choices({', '.join(map(str, listed[:10]))}{', ...' * (self.n > 10)})"
        start = f", start={self.start}" if self.start else ""
        return f"Discrete({self.n}{start})" if self.n else f"{self.kind} {self.given_shape}"

    def _word_indices(self, words: np.ndarray, what: str) -> np.ndarray:
        index_of = {normalize("NFC", name): index for index, name in enumerate(self.names)}
        try:
            texts = (x if isinstance(x, str) or str(x) not in NO_VALUE else "" for x in words.flat)
            indices = [index_of[normalize("NFC", str(text).strip())] for text in texts]
            return np.array(indices).reshape(words.shape)
        except KeyError as error:
            word = error if error.args[0] else "a missing value"
            known = f"It has {', '.join(self.names[:20])}."
            raise UserError(f"{what} include {word}, which the data lacks. {known}") from None

    def _combination_indices(self, steps: np.ndarray, what: str) -> np.ndarray:
        if self.combinations:
            index_of = {numbers: index for index, numbers in enumerate(self.combinations)}
            indices = np.array([index_of.get(tuple(x), -1) for x in _as_written(steps).tolist()])
            if (indices < 0).any():
                raise UserError(f"{what} include {steps[indices < 0][0]}, which is not in {self}.")
            return indices
        least, sizes = np.transpose(self.factors)
        if (wrong := ((steps < least) | (steps >= least + sizes) | (steps % 1 != 0)).any(1)).any():
            raise UserError(f"{what} include {steps[wrong][0]}, which is not in {self}.")
        return np.asarray(np.ravel_multi_index(tuple((steps - least).astype(np.int64).T), sizes))

    def choice(self, index: int) -> Any:
        """Return the choice with this index, in the form that the environment takes."""
        if self.factors:
            least, sizes = np.transpose(self.factors)
            return least + np.unravel_index(index, sizes)
        if self.combinations:
            return np.array(self.combinations[index])
        listed = self.names or self.values
        return listed[index] if listed else self.start + index

    def choices(self) -> np.ndarray:
        """Return every choice, in order, as the data gives it."""
        listed = self.names or self.values or self.combinations
        return _as_array(listed) if listed else self.start + np.arange(self.n)

    def indices(self, steps: np.ndarray) -> np.ndarray:
        """Convert stored discrete values to indices from 0."""
        return np.searchsorted(self.choices(), steps) if self.values else steps - self.start

    def stored(self, indices: np.ndarray) -> np.ndarray:
        """Convert indices from 0 to the values that a store holds. This inverts `indices`."""
        return self.choices()[indices] if self.values else indices + self.start

    def checked(self, nest: Nest, what: str) -> Nest:
        """Validate steps (T, ...) and return them as a store holds them. `what` starts errors."""
        if self.kind == "dict" or isinstance(nest, Mapping):
            if not isinstance(nest, Mapping) or set(nest) != set(self.parts):
                found = f"the keys {sorted(nest)}" if isinstance(nest, Mapping) else "no keys"
                raise UserError(f"{what} have {found}, but should be {self}.")
            return {k: part.checked(nest[k], f"{what} {k!r}") for k, part in self.parts.items()}
        if isinstance(nest, Footage) and nest.shape[1:] == self.shape:
            return nest
        try:
            steps = self.shrunk(np.asarray(nest))
        except ValueError:
            raise UserError(f"{what} do not have the same shape at every step.") from None
        if self.names and (steps.dtype.kind in "UO" or (steps != steps).any()):
            steps = self._word_indices(steps, what)
        elif steps.dtype == object:
            with suppress(TypeError, ValueError):
                steps = np.where(np.isin(steps.astype(str), NO_VALUE), np.nan, steps).astype(float)
        if self.gaps and steps.ndim == 1 and steps.dtype.kind == "f" and np.isnan(steps).all():
            steps = np.full((len(steps), *self.shape), np.nan)  # a whole list is missing
        width = len(self.combinations[0] if self.combinations else self.factors)
        if width and steps.shape[1:] == (width,) and steps.dtype.kind in "biuf":
            steps = self._combination_indices(steps, what)
        # Leading axes of size 1 are optional: a scalar, or a vector environment of size 1.
        if steps.ndim and _squeezed(steps.shape[1:]) == _squeezed(self.shape):
            steps = steps.reshape(len(steps), *self.shape)
        if self.camera and steps.dtype != np.uint8:
            raise UserError(f"{what} are {steps.dtype}, but should be uint8, as an {self}.")
        if steps.dtype.kind not in "biuf" or not steps.ndim or steps.shape[1:] != self.shape:
            raise UserError(f"{what} are {steps.dtype} {steps.shape[1:]}, but should be {self}.")
        if self.kind == "image" and steps.dtype != np.uint8:
            raise UserError(f"{what} are {steps.dtype}, but an image should be uint8.")
        if steps.dtype.kind == "f" and not (finite := np.abs(steps) < np.float32(1e30)).all():
            for step, *_ in np.argwhere(~finite & ~(np.isnan(steps) & self.gaps))[:1]:
                raise UserError(f"{what} are missing, NaN or infinite at step {step:,}.")
        if self.values:
            steps, choices = _as_written(steps), self.choices()
            nearest = choices[self.indices(steps).clip(max=self.n - 1)]
            if (wrong := steps[(nearest != steps) & ~np.isnan(steps)]).size:
                raise UserError(f"{what} include {wrong[0]}, which is not in {self}.")
            return np.asarray(nearest)
        if self.n:
            outside = (steps != steps.astype(np.int64)) | (steps < self.start)
            if (wrong := steps[outside | (steps >= self.start + self.n)]).size:
                raise UserError(f"{what} include {wrong[0]}, which is not in {self}.")
            return steps.astype(np.int64)
        return np.ascontiguousarray(steps, steps.dtype.newbyteorder("="))


@lru_cache(maxsize=64)
def _as_array(choices: tuple[Any, ...]) -> np.ndarray:
    return np.array([math.nan if choice is None else choice for choice in choices])


def _as_written(numbers: np.ndarray) -> np.ndarray:
    """Widen float32 through its decimal form, so that 9.99 stays 9.99 and not 9.98999977."""
    return numbers.astype(str).astype(float) if numbers.dtype == np.float32 else numbers


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return _squeezed(shape[1:]) if shape[:1] == (1,) else shape


def _box(shape: tuple[int, ...], dtype: np.dtype[Any], what: str) -> Space:
    image = dtype == np.uint8 and (len(shape) == 2 or (len(shape) == 3 and min(shape[::2]) <= 4))
    return Space.build(what, kind="image" if image else "vector", shape=shape)


def _from_gymnasium(space: Any, what: str, action: bool) -> Space:
    kinds = {kind.__name__ for kind in type(space).__mro__}
    if "Discrete" in kinds:
        return Space.build(what, kind="discrete", n=int(space.n), start=int(space.start))
    if "Box" in kinds and (not action or space.dtype.kind == "f"):
        box = _box(space.shape, space.dtype, what)
        if not action and (box.kind == "image" or box.size > MAX_BOUNDED):
            return box
        ends = (end.astype(float).ravel().tolist() for end in (space.low, space.high))
        low, high = ([x if abs(x) < 1e30 else None for x in end] for end in ends)
        return Space.build(what, kind="vector", shape=space.shape, low=low, high=high)
    if action and kinds & {"MultiDiscrete", "MultiBinary"} and len(space.shape) == 1:
        sizes = np.broadcast_to(getattr(space, "nvec", 2), space.shape).tolist()
        least = np.broadcast_to(getattr(space, "start", 0), space.shape).tolist()
        if (count := math.prod(sizes)) > MAX_CHOICES:
            raise UserError(f"{what} have {count:,} combinations; the limit is {MAX_CHOICES:,}.")
        factors = list(zip(least, sizes, strict=True))
        return Space.build(what, kind="discrete", n=count, factors=factors)
    if "MultiBinary" in kinds and not action:
        return Space.build(what, kind="vector", shape=space.shape)
    if "Dict" in kinds and not action and space.spaces:
        parts = {k: _from_gymnasium(space[k], what, False) for k in sorted(space.spaces)}
        return Space.build(what, kind="dict", parts=parts)
    usable = "Box, Discrete, MultiBinary, or a Dict of those"
    if action:
        usable = "Discrete, a flat MultiDiscrete or MultiBinary, or a Box of floats"
    raise UserError(f"{what} include {str(space)[:80]}, and must be {usable}.")


def space_sample(*arrays: Any) -> np.ndarray:
    """Return enough rows to infer a space from: all of them if discrete, and else the first."""
    first = np.asarray(arrays[0][:1])
    if first.dtype.kind in "biu" and first.shape[1:] in ((), (1,)):
        return np.concatenate([np.ravel(a[:]) for a in arrays]).reshape(-1, *first.shape[1:])
    return first


class Spaces(Section):
    observation: Space
    action: Space
    stack: int = Field(default=1, ge=1, le=FRAME_STACK)  # how many observations make one state
    declared: bool = True  # False if inferred from the data, which may lack some valid actions

    @property
    def has_mask(self) -> bool:
        mask = self.observation.parts.get(MASK)
        return bool(self.action.n and mask and mask.shape == (self.action.n,))

    @classmethod
    def of_game(cls, game: str) -> "Spaces":
        frame, choice = Space(kind="image", shape=FRAME_SHAPE), NUM_ACTIONS[game]
        return cls(observation=frame, action=Space(kind="discrete", n=choice), stack=FRAME_STACK)

    @classmethod
    def of_gymnasium(cls, observations: Any, actions: Any, where: object) -> "Spaces":
        return cls(
            observation=_from_gymnasium(observations, f"The observations of {where}", False),
            action=_from_gymnasium(actions, f"The actions of {where}", True),
        )
