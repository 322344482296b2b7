"""Loading pickles of plain data safely. No code runs: NumPy's classes are replaced by stand-ins."""

import io
import pickle
import re
from typing import Any

import numpy as np

from dt_cnt.errors import UserError

UNREAD = object()  # stands for an array of objects, such as infos


class _Record:
    """Records the arguments and state of a pickled object, without constructing it."""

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
    ("numpy.core.multiarray", "scalar"): lambda dtype, data: _from_buffer(data, dtype, (), "C"),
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


def _convert(value: Any, converted: dict[int, Any]) -> Any:
    """Turn records into arrays. A pickle may hold one list many times, so results are cached."""
    if isinstance(value, dict | list | tuple):
        if id(value) not in converted and isinstance(value, dict):
            converted[id(value)] = {_text(k): _convert(x, converted) for k, x in value.items()}
        elif id(value) not in converted:
            converted[id(value)] = [_convert(x, converted) for x in value]
        return converted[id(value)]
    if not isinstance(value, _Record):
        return _text(value)
    _, shape, dtype, fortran, data = value.state
    if not re.fullmatch(r"[biuf]\d", kind := _text(dtype.arguments[0])):
        return UNREAD
    array = np.frombuffer(data, ("<", ">")[_text(dtype.state[1]) == ">"] + kind)
    return array.reshape(shape, order="F" if fortran else "C")


def load(data: bytes, name: object, kind: type) -> Any:
    """Return a pickled dict or list, which may hold dicts, lists, text and numeric arrays."""
    try:
        content = _convert(_Unpickler(io.BytesIO(data), encoding="bytes").load(), {})
    except Exception as error:  # a damaged pickle can raise any
        raise UserError(f"{name} is damaged, or holds more than plain data: {error}.") from None
    if not isinstance(content, kind):
        raise UserError(f"{name} should hold a {kind.__name__}, not a {type(content).__name__}.")
    return content
