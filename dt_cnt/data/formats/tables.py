"""Reading tables as columns: CSV, Parquet, JSON lines, or a table in memory."""

import csv as plain_csv
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
from pyarrow import compute, csv, json, parquet

from dt_cnt.data.formats.columns import Columns, Layout, Recording, by_number
from dt_cnt.data.source import DataLocation, ReadOptions
from dt_cnt.data.store import MAX_STEPS
from dt_cnt.errors import UserError
from dt_cnt.runtime import limits

MEMORY_FACTOR = 8  # reading a file takes up to this many times its size in memory
MISSING = r"(?i)^(nan?|#?n/a|null|none|<na>)$"  # only among numbers. In text, these are words
AMBIGUOUS = r"^[-+]?[1-9]\d{0,2}[.,]\d{3}$"  # 1.250 may mean one and a quarter, or 1250


def _matches(text: Any, pattern: str) -> Any:
    return compute.match_substring_regex(text, pattern)


def _csv(path: Path) -> tuple[pa.Table, str]:
    """Read every cell as text. Also return the decimal mark: "?" if probably ".", "" if unknown."""
    with path.open(encoding="utf-8-sig") as file:
        header = file.readline(1 << 16)
    delimiter = max(",;\t|", key=header.count)
    if header.strip() and (delimiter not in header or header.startswith("sep=")):
        raise UserError(f"The first line of {path} should name its columns: {header[:60]!r}.")
    as_text = dict.fromkeys(next(plain_csv.reader([header], delimiter=delimiter), ()), pa.string())
    parsing = csv.ParseOptions(delimiter=delimiter, newlines_in_values=True)
    parsing.invalid_row_handler = lambda row: "error" if row.text.strip() else "skip"
    cells = csv.ConvertOptions(column_types=as_text, null_values=[""], strings_can_be_null=True)
    table = csv.read_csv(path, parse_options=parsing, convert_options=cells)

    def shows(mark: str) -> bool:
        texts = (compute.utf8_trim_whitespace(x.cast(pa.string())) for x in table.columns)
        decimal = rf"^[-+]?\d*\{mark}\d+([eE][-+]?\d+)?$"
        decimals = (compute.and_not(_matches(x, decimal), _matches(x, AMBIGUOUS)) for x in texts)
        return any(compute.any(x).as_py() for x in decimals)

    if delimiter != "," and shows(","):  # as spreadsheets save it in much of Europe
        return table, "" if shows(".") else ","
    return table, "." if delimiter == "," else "?" if delimiter != ";" or shows(".") else ""


def _json(path: Path) -> tuple[pa.Table, str]:
    """Read JSON lines. Python's NaN is not valid JSON, so outside strings it becomes null."""
    if b"NaN" in (data := path.read_bytes()):
        data = re.sub(rb'("(?:[^"\\]|\\.)*")|NaN', lambda match: match[1] or b"null", data)
    return json.read_json(pa.BufferReader(data)), "."


def _partition(file: Path, folder: Path) -> dict[str, str]:
    return dict(re.findall(r"([^/=]+)=([^/]*)/", file.relative_to(folder).as_posix()))


def read_parquet(files: list[Path], folder: Path, columns: list[str] | None = None) -> pa.Table:
    """Join the files in the order of their numbers. A folder named KEY=VALUE adds a column."""
    parts: list[pa.Table] = []
    for path in sorted(files, key=by_number):
        try:
            file = parquet.ParquetFile(path)
            if file.metadata.num_rows + sum(len(x) for x in parts) > MAX_STEPS:
                raise UserError(f"{path} is over the limit of {MAX_STEPS:,} rows.")
            part = file.read(columns)
        except (pa.ArrowException, OSError) as error:
            cause = "Is it a Git LFS pointer?" if path.stat().st_size < 200 else error
            raise UserError(f"Cannot read {path}. {cause}") from None
        for key, value in _partition(path, folder).items():
            if key not in part.column_names:
                text = unquote(value).replace("__HIVE_DEFAULT_PARTITION__", "")
                part = part.append_column(key, pa.repeat(text, len(part)))
        if parts and set(part.column_names) != set(parts[0].column_names):
            raise UserError(f"{path} has other columns than the files before it.")
        parts.append(part)
    return pa.concat_tables(parts, promote_options="permissive")


def _cast(text: Any, mark: str) -> Any:
    """Parse a text column as numbers, booleans, dates or lists. If none fits, leave it as text."""
    known, date = compute.if_else(_matches(text, MISSING), None, text), pa.timestamp("ns")
    replaced = partial(compute.replace_substring_regex, known)
    attempts = {  # each is tried only if the first values look like its pattern
        r"^-?\d+$": lambda: known.cast(pa.int64()),
        r"\d|(?i)inf": lambda: (known if mark == "." else replaced(",", ".")).cast(pa.float64()),
        r"(?i)true|false": lambda: known.cast(pa.bool_()),
        r"^\d{4}[-/]": lambda: replaced(r"^(\d{4})/(\d\d)/", r"\1-\2-").cast(date),
        r"^\d{4}-": lambda: replaced(" UTC$", "Z").cast(pa.timestamp("ns", "UTC")),
        r"^\d\d:": lambda: replaced("^", "1970-01-01 ").cast(date).view(pa.duration("ns")),
        r"^[[({].*[])}]$": lambda: _lists(replaced(r"^.\s*|\s*.$", "")),
    }
    for pattern, attempt in attempts.items():
        if compute.all(_matches(known[:100], pattern), min_count=0).as_py():
            with suppress(pa.ArrowInvalid):
                return attempt()
    return text


def _lists(text: Any) -> Any:
    """Split lists at commas, or else at spaces. `1,5 2,5` has both, and fails to parse."""
    separator = r"\s*,\s*" if compute.any(_matches(text, ",")).as_py() else r"\s+"
    return compute.split_pattern_regex(text, separator).cast(pa.list_(pa.float64()))


def _from_text(text: Any, mark: str, refuse: Callable[[int, str], UserError]) -> Any:
    text = compute.utf8_trim_whitespace(text)
    values = _cast(text := compute.if_else(compute.equal(text, ""), None, text), mark)
    if pa.types.is_floating(values.type) and mark != ".":
        whole = compute.sum(_matches(text, r"^-?\d+$")).as_py()
        # A column that holds only values such as 950 and 1.250 is probably of counts.
        counts = whole and compute.all(_matches(text, rf"^-?\d+$|{AMBIGUOUS}")).as_py()
        signs = {",": ".", "?": ".," if counts else ","}.get(mark, ".,")
        row = compute.index(_matches(text, AMBIGUOUS.replace(".,", signs)), True).as_py()
        if row >= 0:
            advice = "Save it without those, and with commas between the columns"
            raise refuse(row, f"is {text[row]}, which may have a thousands separator. {advice}")
    if values.type not in (pa.int64(), pa.float64()):
        return values
    codes = _matches(text, r"^0\d+$" if values.type == pa.int64() else r"^\d{16,}$")
    merged = compute.any(codes).as_py() and len(values.unique()) < len(text.unique())
    return text if merged else values  # 007 and 7 stay apart, and so do numbers of 20 digits


def _as_array(table: pa.Table, mark: str, rows: np.ndarray, where: object, name: str) -> Any:
    """Return a column as a NumPy array. A missing number is NaN, and missing text is ""."""

    def refuse(row: int, how: str) -> UserError:
        return UserError(f"In {where}, row {rows[row]:,} of {name} {how}.")

    values = table[name].combine_chunks()
    shape, values = getattr(values.type, "shape", None), getattr(values, "storage", values)
    if values.type in (pa.string(), pa.large_string()):
        values = _from_text(values.cast(pa.large_string()), mark, refuse)
    if pa.types.is_large_string(values.type):
        words = values.fill_null("").dictionary_encode()
        return np.array(words.dictionary.to_pylist(), object)[words.indices.to_numpy()]
    if pa.types.is_time(values.type):
        values = values.cast(pa.time64("ns")).view(pa.duration("ns"))
    if pa.types.is_temporal(values.type):
        return values.to_numpy(zero_copy_only=False)
    present, values, sizes = np.flatnonzero(values.is_valid()), values.drop_null(), []
    while hasattr(values.type, "value_type"):
        lengths = np.asarray(compute.list_value_length(values))
        for other in np.flatnonzero(lengths != lengths[:1])[:1]:
            raise refuse(present[other * len(present) // len(lengths)], "has another length")
        sizes.append(int(lengths.max(initial=0)))
        values = values.flatten()
    if pa.types.is_decimal(values.type) or pa.types.is_null(values.type):
        values = values.cast(pa.string()).cast(pa.float64())  # the float that is nearest to 19.99
    if (array := np.asarray(values)).dtype.kind not in "biuf":
        raise refuse(present[0], f"is {table[name].type}. --columns ignore=NAME leaves it out")
    array = array.reshape(len(present), *(shape or sizes))
    if len(present) == len(rows):
        return array
    if array.dtype == np.int64 and len(np.unique(array * 1.0)) < len(np.unique(array)):
        raise refuse(present[0], "is too long a number for a column with gaps. Save it as text")
    with_gaps = np.full((len(rows), *array.shape[1:]), np.nan)
    with_gaps[present] = array
    return with_gaps


def _decoded(column: Any) -> Any:
    """Decode categorical columns, and Polars' string views, which Arrow cannot filter."""
    kind = column.type.value_type if pa.types.is_dictionary(column.type) else column.type
    kind = pa.large_string() if kind == pa.string_view() else kind
    if pa.types.is_dictionary(column.type):
        column = column.cast(pa.dictionary(column.type.index_type, kind))
    return column.cast(kind)


def recording_of(table: pa.Table, where: object, mark: str = ".") -> Recording:
    """Flatten structs into columns. Drop empty rows, and unnamed columns that are not dates."""
    while any(pa.types.is_struct(kind) for kind in table.schema.types):
        table = table.flatten()
    names = [re.sub(r"Unnamed: \d+|__index_level_\d+__", "", x).strip() for x in table.column_names]
    dated = map(pa.types.is_timestamp, table.schema.types)
    names = [name or "datetime" * is_date for name, is_date in zip(names, dated, strict=True)]
    if twice := [name for name in names if name and names.count(name) > 1]:
        raise UserError(f"{where} has two columns named {twice[0]}.")
    table = pa.table({name: _decoded(table[place]) for place, name in enumerate(names) if name})
    filled = np.zeros(len(table), bool)
    for column in table.columns:
        filled |= np.asarray(column.is_valid())
    if not filled.any():
        raise UserError(f"{where} has no rows.")
    table, rows = table if filled.all() else table.filter(filled), filled.nonzero()[0] + 1

    def spelling(name: str) -> tuple[np.ndarray, list[str]]:
        ids = table[name].combine_chunks()
        ids = ids.flatten() if pa.types.is_nested(ids.type) else ids
        if pa.types.is_floating(ids.type) and compute.max(compute.abs(ids)).as_py() >= 2**53:
            raise UserError(f"In {where}, the numbers in {name} are too long. Save them as text.")
        text = compute.utf8_trim_whitespace(ids.cast(pa.large_string()))
        encoded = text.fill_null("").dictionary_encode()
        return np.asarray(encoded.indices), encoded.dictionary.to_pylist()

    columns = Columns(table.column_names, partial(_as_array, table, mark, rows, where))
    return Recording(where, columns, Layout(), True, None, False, True, rows, spelling)


@contextmanager
def recording(location: DataLocation, request: ReadOptions) -> Iterator[Recording]:
    path, files = location.path, list(location.files.values()) or [location.path]
    if MEMORY_FACTOR * sum(file.stat().st_size for file in files) > limits.memory():
        raise UserError(f"{path} is over the limit of 1/{MEMORY_FACTOR} of this machine's memory.")
    try:
        if files[0].suffix.lower() == ".parquet":
            table, mark = read_parquet(files, path if location.files else path.parent), "."
        else:
            table, mark = (_csv if path.suffix.lower() in (".csv", ".tsv") else _json)(path)
        yield recording_of(table, path, mark)._replace(partitions=[*_partition(files[0], path)])
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except pa.ArrowException as error:
        raise UserError(f"Cannot read {path}: {' '.join(str(error).split())[:300]}") from None
