"""Reading CIFAR's pickles. They may name numpy's classes, but get inert stand-ins for them."""

import io
import pickle
from typing import Any

import numpy as np

from dt_cnt.errors import UserError


class _Record:
    """Keeps what a pickle says about an object, and acts on none of it."""

    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


def _from_buffer(data: Any, dtype: Any, shape: Any, order: Any) -> _Record:
    record = _Record()
    record.state = 1, shape, dtype, order == "F", data
    return record


_STAND_INS = {
    ("numpy", "ndarray"): _Record,
    ("numpy", "dtype"): _Record,
    ("numpy.core.multiarray", "_reconstruct"): _Record,
    ("numpy.core.numeric", "_frombuffer"): _from_buffer,
    ("_codecs", "encode"): lambda text, codec: str.encode(text, "latin-1"),  # Python 3's bytes
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        key = module.replace("._core", ".core"), name
        if key not in _STAND_INS:
            raise pickle.UnpicklingError(f"it asks for {f'{module}.{name}'[:80]!r}")
        return _STAND_INS[key]


def _text(value: Any) -> Any:
    return value.decode("latin-1") if isinstance(value, bytes) else value


def _plain(value: Any) -> Any:
    if not isinstance(value, _Record):
        return list(map(_text, value)) if isinstance(value, list) else value
    _, shape, dtype, fortran, data = value.state
    kind = _text(dtype.arguments[0])
    if kind not in ("u1", "i4", "i8"):
        raise ValueError(f"it has an array of type {kind!r}")
    array = np.frombuffer(data, ("<", ">")[_text(dtype.state[1]) == ">"] + kind)
    return array.reshape(shape, order="F" if fortran else "C")


def load(data: bytes, name: object) -> dict[str, Any]:
    """Return a pickled dictionary of lists and arrays of whole numbers."""
    try:
        content = _Unpickler(io.BytesIO(data), encoding="bytes").load()
        return {_text(key): _plain(value) for key, value in content.items()}
    except Exception as error:  # a damaged pickle can raise any
        raise UserError(f"{name} is damaged, or not a CIFAR pickle: {error}.") from None
