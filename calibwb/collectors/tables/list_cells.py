"""Read text cells such as "[1.5, 2, 3]" as lists of numbers, which is how a CSV file stores a list column."""

import logging
from collections.abc import Iterator, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from calibwb.collectors.tables.reader import TableReader
from calibwb.collectors.tables.text_files import parse_numbers

logger = logging.getLogger(__name__)

_LIST_PATTERN = r"(?i)^\s*\[\s*(([-+]?\.?\d|nan|null|none)[^\[\]]*)?\]\s*$"
_LIST_TYPE = pa.list_(pa.float64())


class _ListCellReader:
    def __init__(self, table: TableReader, list_columns: list[str]) -> None:
        self._table = table
        self._list_columns = list_columns
        self.schema = pa.schema(
            field.with_type(_LIST_TYPE) if field.name in list_columns else field for field in table.reader.schema
        )

    def read_batches(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        for batch in self._table.read_batches(columns):
            arrays = [_parse_lists(batch[name]) if name in self._list_columns else batch[name] for name in columns]
            yield pa.record_batch(arrays, names=list(columns))


def convert_list_cells(table: TableReader) -> TableReader:
    """Return a view of `table` in which each text column of bracketed numbers is a list column."""
    list_columns = [
        name for name in table.text if pc.all(pc.match_substring_regex(table.head[name], _LIST_PATTERN)).as_py()
    ]
    if not list_columns:
        return table
    logger.info("Reading the text columns %s of %s as lists of numbers", list_columns, table)
    return TableReader(table.path, table.temp_directory, table.sheet, _ListCellReader(table, list_columns))


def _parse_lists(cells: pa.Array) -> pa.Array:
    """Parse items that are separated by commas, as Python prints them, or by whitespace, as NumPy does."""
    items = pc.split_pattern_regex(pc.utf8_trim(cells.fill_null(""), "[] \t\r\n"), r"\s*,\s*|\s+")
    return pa.ListArray.from_arrays(items.offsets, parse_numbers(items.values), mask=cells.is_null())
