"""A table's columns as arrays, from CSV, Parquet or JSON lines, or from a table in memory."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import compute, csv, json, parquet

from dt_cnt.data.store import MAX_STEPS
from dt_cnt.engine import limits
from dt_cnt.errors import UserError

GROWTH = 8  # of a file's bytes, while it is read
NUMBER = r"^[-+−(]?[$€£]?[\d.,' ]*\d([eE][-+]?\d+)?[%)]?$"  # noqa: RUF001


def _csv(path: Path) -> pa.Table:
    with path.open(encoding="utf-8-sig") as file:
        header, rows = file.readline(1 << 20), file.read(1 << 16)
    delimiter = max(",;\t|", key=header.count)
    if header.strip() and (delimiter not in header or header.startswith("sep=")):
        raise UserError(f"The first line of {path} should name its columns: {header[:60]!r}.")
    comma = delimiter == ";" and re.search(r"\d,\d", rows)  # as spreadsheets save it in Europe
    return csv.read_csv(
        path,
        parse_options=csv.ParseOptions(
            delimiter=delimiter,
            newlines_in_values=True,
            invalid_row_handler=lambda row: "error" if row.text.strip() else "skip",
        ),
        convert_options=csv.ConvertOptions(
            null_values=[""], strings_can_be_null=True, decimal_point="," if comma else "."
        ),
    )


READERS = {
    **dict.fromkeys((".csv", ".tsv"), _csv),
    **dict.fromkeys((".jsonl", ".ndjson"), json.read_json),
    ".parquet": lambda path: parquet.ParquetFile(path).read(),
}


def read_table(path: Path) -> pa.Table:
    if GROWTH * path.stat().st_size > limits.memory():
        raise UserError(f"{path} is over the limit of 1/{GROWTH} of this machine's memory.")
    try:
        if path.suffix.lower() == ".parquet" and parquet.read_metadata(path).num_rows > MAX_STEPS:
            raise UserError(f"{path} is over the limit of {MAX_STEPS:,} rows.")
        return READERS[path.suffix.lower()](path)
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except pa.ArrowException as error:
        raise UserError(f"Cannot read {path}: {' '.join(str(error).split())[:300]}") from None


def _plain(kind: pa.DataType) -> pa.DataType:
    """Polars hands text over as views, of which Arrow cannot pick rows."""
    if pa.types.is_dictionary(kind):
        return pa.dictionary(kind.index_type, _plain(kind.value_type))
    return pa.large_string() if kind == pa.string_view() else kind


def tidied(table: pa.Table, where: object) -> tuple[pa.Table, np.ndarray]:
    """Return it without empty rows and nameless columns, and the numbers of its rows."""
    while any(pa.types.is_struct(kind) for kind in table.schema.types):
        table = table.flatten()
    names = [name.strip() for name in table.column_names]
    if twice := [name for name in names if name and names.count(name) > 1]:
        raise UserError(f"{where} has two columns named {twice[0]}.")
    table = table.rename_columns(names).select([i for i, name in enumerate(names) if name])
    table = table.cast(pa.schema(field.with_type(_plain(field.type)) for field in table.schema))
    filled = np.zeros(len(table), bool)
    for column in table.columns:
        filled |= column.is_valid().to_numpy(zero_copy_only=False)
    return table if filled.all() else table.filter(filled), filled.nonzero()[0] + 1


def _cast(text: Any) -> Any:
    """Return text as the numbers, flags, dates or lists that all of it spells, or else as it is."""
    dates = compute.replace_substring_regex(text, r"^(\d{4})/(\d\d)/", r"\1-\2-")
    for kind in (pa.int64(), pa.float64(), pa.bool_(), pa.timestamp("ns")):
        try:
            return dates.cast(kind)
        except pa.ArrowInvalid:
            continue
    if compute.all(compute.match_substring_regex(text, r"^\[[-+\d.eE,\s]+\]$")).as_py():
        inner = compute.replace_substring_regex(compute.utf8_trim(text, "[] "), r"[,\s]+", " ")
        return compute.split_pattern(inner, " ").cast(pa.list_(pa.float64()))
    return text


def as_array(column: Any, name: str, rows: np.ndarray, where: object) -> np.ndarray:
    """Return numbers, in which a missing one is NaN, or text, in which it is ""."""
    values = column.combine_chunks()
    if pa.types.is_dictionary(values.type):
        values = values.dictionary_decode()
    if values.type in (pa.string(), pa.large_string()):
        text = compute.utf8_trim_whitespace(values.cast(pa.large_string()))
        values = _cast(compute.if_else(compute.equal(text, ""), None, text))
    if pa.types.is_large_string(values.type):
        return values.fill_null("").to_numpy(zero_copy_only=False)
    if pa.types.is_temporal(values.type):
        values = values.view(pa.int64() if values.type.bit_width == 64 else pa.int32())
    shape: tuple[int, ...] = ()
    present, values = values.is_valid().to_numpy(zero_copy_only=False), values.drop_null()
    while hasattr(values.type, "value_type"):
        sizes = compute.list_value_length(values).to_numpy(zero_copy_only=False)
        if (other := (sizes != sizes[:1]).nonzero()[0]).size:
            row = rows[present][other[0] * present.sum() // len(sizes)]
            raise UserError(f"In {where}, row {row:,} of {name} has another length than the first.")
        shape, values = (*shape, int(sizes.max(initial=0))), values.flatten()
    if pa.types.is_decimal(values.type) or pa.types.is_null(values.type):
        values = values.cast(pa.float64())
    found = values.to_numpy(zero_copy_only=False)
    if found.dtype.kind not in "biuf":
        raise UserError(f"In {where}, {name} holds {values.type}, and neither numbers nor text.")
    found = found.reshape(present.sum(), *shape)
    if present.all():
        return found
    whole = np.full((len(present), *shape), np.nan)
    whole[present] = found
    return whole


def looks_numeric(text: np.ndarray) -> np.ndarray:
    return compute.match_substring_regex(pa.array(text), NUMBER).to_numpy(zero_copy_only=False)
