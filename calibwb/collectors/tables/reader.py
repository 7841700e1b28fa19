"""CSV, TSV, Parquet, JSON and xlsx files as one kind of streamed table."""

import logging
import unicodedata
import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from calibwb.collectors.tables import csv_dialect, shards, workbooks
from calibwb.collectors.tables.json_tables import JsonReader
from calibwb.collectors.tables.totals import TotalsFilter
from calibwb.common.errors import InputError, make_unknown_name_error, wrap_as_input_error
from calibwb.graph.ir import Arrays

logger = logging.getLogger(__name__)

_HEAD_ROWS = 4096
_BATCH_VALUES = 2**20

KeyReader = Callable[[pa.RecordBatch], np.ndarray]


class BatchReader(Protocol):
    schema: pa.Schema

    def read_batches(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]: ...


class TableReader:
    """A table that is read in batches, any number of times.

    `names` are all columns. `numeric`, `text`, `temporal` and `lists` (of numbers) are those of each type.
    """

    def __init__(
        self, path: Path, temp_directory: Path, sheet: workbooks.Sheet | None = None, reader: BatchReader | None = None
    ) -> None:
        self.path = path
        self.temp_directory = temp_directory
        self.sheet = sheet
        self.totals_row_count = 0
        with wrap_as_input_error(
            f"Cannot read {self}", "Check that it is complete and of the type that its name says."
        ):
            self.reader = reader or self._open_reader()
            self.names: list[str] = self.reader.schema.names
        if not self.names:
            raise InputError(f"{self} has no columns. Give a file with data.")
        name, count = Counter(self.names).most_common(1)[0]
        if count > 1:
            raise InputError(f"{self} has {count} columns named '{name}'. Rename them.")
        self._types = {field.name: _get_plain_type(field.type) for field in self.reader.schema}
        self._names_by_key = {_normalize_column_name(name): name for name in self.names}
        self.numeric = self._select_columns(_is_number_type)
        self.text = self._select_columns(pa.types.is_string)
        self.temporal = self._select_columns(lambda kind: pa.types.is_timestamp(kind) or pa.types.is_date(kind))
        self.lists = self._select_columns(_is_number_list_type)

    def __str__(self) -> str:
        return f"{self.path} (sheet '{self.sheet.name}')" if self.sheet else str(self.path)

    def get_column(self, name: str) -> str:
        """Return the column called `name` in any letter case, or raise InputError."""
        column = self.find_column([name])
        if column is None:
            raise InputError(f"{self}: {make_unknown_name_error('column', name, self.names)}")
        return column

    def find_column(self, candidates: Iterable[str]) -> str | None:
        """Return the first of `candidates` that is a column, in the table's own spelling."""
        for name in candidates:
            if name in self._types:
                return name
            if column := self._names_by_key.get(_normalize_column_name(name)):
                return column
        return None

    def is_scalar(self, name: str) -> bool:
        return not pa.types.is_nested(self._types[name])

    def is_boolean(self, name: str) -> bool:
        if name not in self.text:
            return pa.types.is_boolean(self._types[name])
        words = {word.strip().casefold() for word in self.head[name].drop_null().unique()[:8].to_pylist()}
        return bool(words) and words <= {"true", "false"}

    def read_batches(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        """Yield the first column and `columns` in row order, without empty rows and totals rows."""
        columns = list(dict.fromkeys([self.names[0], *columns]))
        totals = TotalsFilter()
        row_count = 0
        advice = "Correct that row: each needs every column, and a number column only plain numbers or gaps."
        with wrap_as_input_error(f"Cannot read {self}", advice):
            batches = map(_normalize_batch, self.reader.read_batches(columns))
            for batch in totals.filter_batches(batches, [name for name in columns if name in self.numeric]):
                row_count += len(batch)
                yield batch
        if not row_count:
            raise InputError(f"{self} holds no rows of data. Give a file with data.")
        self.totals_row_count = totals.removed_count
        if isinstance(self.reader, csv_dialect.DelimitedReader | JsonReader):
            self.totals_row_count += self.reader.totals_row_count

    @cached_property
    def head(self) -> pa.RecordBatch:
        """The first rows of every column."""
        return next(self.read_batches(self.names)).slice(0, _HEAD_ROWS)

    def count_values(self, name: str) -> int | None:
        """Return the number of values in each cell of a column, or None if that varies within `head`."""
        if name not in self.lists:
            return 1
        counts = np.unique(count_list_values(self.head[name].drop_null()))
        return int(counts[0]) if len(counts) == 1 else None

    def create_temp_path(self) -> Path:
        return self.temp_directory / uuid.uuid4().hex

    def spool_columns(
        self, columns: Sequence[str], keys: Mapping[str, KeyReader], key_columns: Sequence[str]
    ) -> tuple[np.ndarray, Arrays]:
        """Read the table once. Return `columns` as a memory-mapped float32 matrix, and the result of each of `keys`.

        A list column takes `count_values` columns of the matrix. The readers in `keys` may use `key_columns`.
        """
        widths = {name: self.count_values(name) or 0 for name in columns}
        path = self.create_temp_path()
        row_count = 0
        blocks: dict[str, list[np.ndarray]] = {key: [] for key in keys}
        with path.open("wb") as file:
            for batch in self.read_batches([*columns, *key_columns]):
                matrix = np.empty((len(batch), sum(widths[name] for name in columns)), np.float32)
                start = 0
                for name in columns:
                    with (
                        wrap_as_input_error(f"{self}: cannot read '{name}'", "Correct that column."),
                        np.errstate(over="ignore"),
                    ):
                        matrix[:, start : start + widths[name]] = to_matrix(batch[name], widths[name])
                    start += widths[name]
                file.write(matrix.data)
                row_count += len(batch)
                with wrap_as_input_error(
                    f"{self}: cannot read {', '.join(key_columns)}", "Give plain text or numbers there."
                ):
                    for key, read_key in keys.items():
                        blocks[key].append(read_key(batch))
        return map_matrix(path, row_count, matrix.shape[1]), {key: np.concatenate(blocks[key]) for key in keys}

    def _select_columns(self, has_type: Callable[[pa.DataType], bool]) -> dict[str, None]:
        """Return an ordered set, since a table may have thousands of columns."""
        return {name: None for name, kind in self._types.items() if has_type(kind)}

    def _open_reader(self) -> BatchReader:
        if self.path.is_dir():
            return _ShardReader([TableReader(path, self.temp_directory) for path in shards.list_shards(self.path)])
        suffix = Path(self.path.name.lower().removesuffix(".gz")).suffix
        if suffix == ".parquet":
            return _ParquetReader(self.path)
        if suffix in (".json", ".jsonl", ".ndjson"):
            return JsonReader(self.path, may_be_document=suffix == ".json")
        if suffix == ".xlsx" and self.sheet is None:
            self.sheet = workbooks.select_data_sheet(
                self.path, workbooks.convert_sheets(self.path, self.temp_directory)
            )
        text_path = self.sheet.text_path if self.sheet else self.path
        dialect = csv_dialect.infer_dialect(text_path, str(self))
        logger.debug("%s: separator %r, data from line %d", self, dialect.separator, dialect.skip_lines + 1)
        if dialect.is_ragged:
            return csv_dialect.PackedDelimitedReader(text_path, dialect, len(dialect.names) - 1)
        return csv_dialect.DelimitedReader(text_path, dialect)


class CategoryEncoder:
    """A KeyReader that numbers the distinct values of a column in order of appearance. `codes` is the mapping."""

    def __init__(self, column: str, normalize: Callable[[str], str] = str.strip) -> None:
        self._column = column
        self._normalize = normalize
        self.codes: dict[str, int] = {}

    def __call__(self, batch: pa.RecordBatch) -> np.ndarray:
        encoded = pc.cast(batch[self._column], pa.string()).fill_null("").dictionary_encode()
        words = map(self._normalize, encoded.dictionary.to_pylist())
        codes = [self.codes.setdefault(word, len(self.codes)) for word in words]
        return np.array(codes, np.int32)[np.asarray(encoded.indices)]


class DataFrameReader:
    """Reads a pandas DataFrame. An index other than the default one becomes a column."""

    def __init__(self, frame: Any) -> None:
        with wrap_as_input_error("Cannot read the DataFrame", "Give each column a distinct name and one type."):
            self._table = pa.Table.from_pandas(frame.rename(columns=str))
        self.schema = self._table.schema

    def read_batches(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        yield from self._table.select(columns).to_batches(max(_BATCH_VALUES // len(columns), _HEAD_ROWS))


class _ShardReader:
    """Reads `tables` of equal columns one after another."""

    def __init__(self, tables: Sequence[TableReader]) -> None:
        self._tables = tables
        self.schema = tables[0].reader.schema
        for table in tables:
            if set(table.names) != set(tables[0].names):
                raise InputError(f"{table} and {tables[0]} differ in their columns. Give one of the files.")

    def read_batches(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        for table in self._tables:
            yield from table.reader.read_batches(columns)


class _ParquetReader:
    def __init__(self, path: Path) -> None:
        from pyarrow import parquet

        self._path = path
        with parquet.ParquetFile(path) as file:
            self.schema = file.schema_arrow

    def read_batches(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        from pyarrow import parquet

        with parquet.ParquetFile(self._path, buffer_size=2**20, pre_buffer=False) as file:
            for index in range(file.metadata.num_row_groups):
                group = file.metadata.row_group(index)
                value_count = sum(group.column(column).num_values for column in range(group.num_columns))
                batch_size = max(_BATCH_VALUES * group.num_rows // max(value_count, 1), 1)
                for batch in file.iter_batches(batch_size, row_groups=[index], columns=columns):
                    batch.validate(full=True)
                    yield batch.select(columns)


def to_floats(column: pa.Array) -> np.ndarray:
    """Return a column of numbers or booleans as float64, with NaN for nulls."""
    if pa.types.is_string(column.type):
        column = pc.cast(pc.utf8_trim_whitespace(column), pa.bool_())
    return np.asarray(pc.cast(column, pa.float64(), safe=False).to_numpy(zero_copy_only=False))


def to_matrix(column: pa.Array, width: int) -> np.ndarray:
    """Return [rows, width] values of a scalar or list column. A null list gives NaN."""
    if not _is_list_type(column.type):
        return to_floats(column)[:, None]
    counts = count_list_values(column.drop_null())
    if (counts != width).any():
        raise ValueError(f"expected {width} values in each row, got {counts[counts != width][0]}")
    matrix = np.full((len(column), width), np.nan)
    matrix[np.asarray(column.is_valid())] = flatten_lists(column).reshape(len(counts), width)
    return matrix


def flatten_lists(column: pa.Array) -> np.ndarray:
    return to_floats(pc.list_flatten(column, recursive=True))


def count_list_values(column: pa.Array) -> np.ndarray:
    """Return the number of values in each list of `column`, at any depth."""
    lengths = np.asarray(pc.list_value_length(column).fill_null(0), np.int64)
    if not _is_list_type(column.type.value_type):
        return lengths
    inner_ends = np.concatenate([[0], np.cumsum(count_list_values(column.flatten()))])
    return np.diff(inner_ends[np.cumsum(lengths)], prepend=0)


def map_matrix(path: Path, row_count: int, column_count: int) -> np.ndarray:
    if not row_count * column_count:
        return np.empty((row_count, column_count), np.float32)
    return np.memmap(path, np.float32, "r", shape=(row_count, column_count)).view(np.ndarray)


def _normalize_column_name(name: str) -> str:
    return unicodedata.normalize("NFKC", name).strip().casefold()


def _normalize_batch(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Cast each column to its plain type, and remove the rows in which every column is null."""
    arrays = [column.cast(_get_plain_type(column.type)) for column in batch.columns]
    batch = pa.record_batch(arrays, names=batch.schema.names)
    if batch.num_columns > 1 and all(column.null_count for column in batch.columns):
        return batch.filter(np.any([np.asarray(column.is_valid()) for column in batch.columns], axis=0))
    return batch


def _get_plain_type(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_dictionary(kind):
        return _get_plain_type(kind.value_type)
    if pa.types.is_large_string(kind) or pa.types.is_string_view(kind) or pa.types.is_time(kind):
        return pa.string()
    return kind


def _is_number_type(kind: pa.DataType) -> bool:
    return bool(pa.types.is_floating(kind) or pa.types.is_integer(kind) or pa.types.is_decimal(kind))


def _is_list_type(kind: pa.DataType) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


def _is_number_list_type(kind: pa.DataType) -> bool:
    return _is_list_type(kind) and (_is_number_type(kind.value_type) or _is_number_list_type(kind.value_type))
