"""Read JSON Lines, or a JSON document, as Arrow record batches."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from calibwb.collectors.tables.text_files import MISSING_VALUES, open_text, parse_numbers
from calibwb.collectors.tables.totals import is_summary_label
from calibwb.common.errors import InputError, summarize_exception, wrap_as_input_error

MAX_DOCUMENT_CHARACTERS = 2**28
_BLOCK_CHARACTERS = 2**20
_DOCUMENT_BLOCK_ROWS = 4096
# The name under which Arrow stores an unnamed pandas index.
_INDEX_COLUMN = "__index_level_0__"

Row = dict[str, Any]


class JsonReader:
    """The columns and their types are those of the first block of rows."""

    def __init__(self, path: Path, may_be_document: bool) -> None:
        self._path = path
        self.totals_row_count = 0
        self._is_document = may_be_document and not _is_json_lines(path)
        rows = next(self._read_blocks(), [])
        names = dict.fromkeys(name for row in rows for name in row)
        self.schema = pa.schema((name, _infer_type([row.get(name) for row in rows])) for name in names)

    def read_batches(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        first = self.schema.field(0)
        self.totals_row_count = 0
        for rows in self._read_blocks():
            if pa.types.is_floating(first.type):
                row_count = len(rows)
                rows = [row for row in rows if not is_summary_label(row.get(first.name))]
                self.totals_row_count += row_count - len(rows)
            arrays = []
            for name in columns:
                with wrap_as_input_error(
                    f"{self._path}: cannot read the key '{name}'", "Give it one type of value in all rows."
                ):
                    arrays.append(_convert_values([row.get(name) for row in rows], self.schema.field(name).type))
            yield pa.record_batch(arrays, names=list(columns))

    def _read_blocks(self) -> Iterator[list[Row]]:
        with open_text(self._path) as file:
            if self._is_document:
                yield from self._split_document(file.read(MAX_DOCUMENT_CHARACTERS))
                return
            line_count = 0
            while lines := file.readlines(_BLOCK_CHARACTERS):
                numbered = enumerate(lines, start=line_count + 1)
                if rows := [self._parse_line(line, number) for number, line in numbered if line.strip()]:
                    yield rows
                line_count += len(lines)

    def _split_document(self, text: str) -> Iterator[list[Row]]:
        if len(text) == MAX_DOCUMENT_CHARACTERS:
            raise InputError(f"{self._path} is one JSON value of over 256 MB. Save it as JSON Lines.")
        rows = _list_document_rows(json.loads(text))
        for start in range(0, len(rows), _DOCUMENT_BLOCK_ROWS):
            yield [_to_row(row) for row in rows[start : start + _DOCUMENT_BLOCK_ROWS]]

    def _parse_line(self, line: str, number: int) -> Row:
        try:
            return _to_row(json.loads(line))
        except ValueError as error:
            raise InputError(
                f"{self._path}: line {number} is not valid JSON ({summarize_exception(error)}). Write one "
                "JSON object a line."
            ) from error


def _is_json_lines(path: Path) -> bool:
    """Return whether a .json file holds JSON Lines, as the files of GluonTS do."""
    with open_text(path) as file:
        lines = (line.strip() for line in file if line.strip())
        first = next(lines, "")
        return first[:1] + first[-1:] in ("{}", "[]") and next(lines, None) is not None


def _list_document_rows(document: Any) -> list[Any]:
    """Return the rows of an array, or of an object in one of the orientations of `pandas.DataFrame.to_json`."""
    if isinstance(document, list) and all(isinstance(row, dict | list) for row in document):
        return document
    if not isinstance(document, dict) or not document:
        return [document]
    if {"columns", "data"} <= document.keys():
        rows = [dict(zip(map(str, document["columns"]), values, strict=True)) for values in document["data"]]
        keys = document.get("index", range(len(rows)))
        return [{_INDEX_COLUMN: key} | row for key, row in zip(keys, rows, strict=True)]
    if {"schema", "data"} <= document.keys():
        return list(document["data"])
    if not all(isinstance(value, dict) for value in document.values()):
        return [document]
    # Of the two levels of keys, the index is the one that holds numbers or dates.
    inner_keys = next(iter(document.values()))
    if all(key[:1].isdigit() for key in inner_keys):
        return [{_INDEX_COLUMN: key} | {name: cells.get(key) for name, cells in document.items()} for key in inner_keys]
    if all(key[:1].isdigit() for key in document):
        return [{_INDEX_COLUMN: key} | row for key, row in document.items()]
    return [document]


def _to_row(value: Any) -> Row:
    return value if isinstance(value, dict) else {"values": value}


def _is_number(value: Any) -> bool:
    if isinstance(value, str):
        try:
            float(value)
        except ValueError:
            return False
        return True
    return isinstance(value, int | float) and not isinstance(value, bool)


def _infer_type(values: list[Any]) -> pa.DataType:
    """Return the type of most of `values`."""
    present = [value for value in values if not (value is None or (isinstance(value, str) and value in MISSING_VALUES))]
    if not present or 2 * sum(map(_is_number, present)) > len(present):
        return pa.float64()
    python_type = Counter(map(type, present)).most_common(1)[0][0]
    typical: list[Any] = [value for value in present if type(value) is python_type]
    if python_type is list:
        return pa.list_(_infer_type([item for value in typical[:16] for item in value[:256]]))
    return pa.infer_type(typical)


def _convert_values(values: list[Any], expected: pa.DataType) -> pa.Array:
    """Convert one column of a block. Integers remain integers, since a transform may index with them."""
    if pa.types.is_string(expected):
        return pa.array([value if value is None else str(value) for value in values], expected)
    if pa.types.is_floating(expected):
        return _convert_numbers(values)
    if not pa.types.is_list(expected):
        return pa.array(values, expected)
    lists: list[Any] = [[] if value is None else value for value in values]
    for value in lists:
        if not isinstance(value, list):
            raise ValueError(f"expected a list, got {value!r}")
    offsets = np.cumsum([0, *map(len, lists)])
    items = _convert_values([item for value in lists for item in value], expected.value_type)
    return pa.ListArray.from_arrays(offsets, items, mask=pa.array([value is None for value in values], pa.bool_()))


def _convert_numbers(values: list[Any]) -> pa.Array:
    python_types = set(map(type, values)) - {type(None)}
    if python_types == {int}:
        return pa.array(values, pa.int64())
    if python_types <= {int, float}:
        return pa.array(np.array(values, np.float64), from_pandas=True)
    return parse_numbers(pa.array([value if value is None else str(value) for value in values], pa.string()))
