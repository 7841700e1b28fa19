"""Infer the dialect of a CSV or TSV file from its first lines, and read it as Arrow record batches."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import dropwhile, islice, pairwise
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from calibwb.collectors.tables.text_files import MISSING_VALUES, open_text, parse_numbers
from calibwb.collectors.tables.totals import is_summary_label
from calibwb.common.errors import InputError, wrap_as_input_error

PACKED_COLUMN = "values"
_HEAD_CHARACTERS = 2**18
_MIN_HEAD_LINES = 12
_BLOCK_BYTES = 2**22
_PACKED_BLOCK_CELLS = 2**18
_MIN_RAGGED_WIDTH = 8
# Wider than what parses, so that "$1,200" is refused by name instead of its column being dropped as text.
_NUMBER = re.compile(
    r"[-+\u2212($€£]*\s?(\d[\d,' \u00a0]*(\.\d*)?|[.,]\d+|\d[\d.]*,\d+|inf|infinity)(e[-+]?\d+)?\s?[-%)€]?", re.I
)
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+")

# The number of a row's last line, and its cells.
Row = tuple[int, list[str]]


@dataclass(frozen=True)
class CsvDialect:
    """`skip_lines` counts the lines above the data. Without a header, the columns are named 1, 2, 3 and so on.

    The rows of a ragged file differ in length. Its `names` cover only the leading text cells and the first number.
    """

    separator: str
    decimal_mark: str
    skip_lines: int
    names: list[str]
    numeric: list[bool]
    multiline: bool = False
    is_ragged: bool = False


class DelimitedReader:
    """Reads one Arrow column for each column of the file. Totals rows that do not parse are skipped and counted."""

    def __init__(self, path: Path, dialect: CsvDialect) -> None:
        self.path = path
        self.dialect = dialect
        self.totals_row_count = 0
        types = (pa.float64() if numeric else pa.string() for numeric in dialect.numeric)
        self.schema = pa.schema(zip(dialect.names, types, strict=True))

    def read_batches(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        """`columns` must begin with the first column of the file."""
        dialect = self.dialect
        self.totals_row_count = 0
        batches = pyarrow.csv.open_csv(
            self.path,
            pyarrow.csv.ReadOptions(column_names=dialect.names, skip_rows=dialect.skip_lines, block_size=_BLOCK_BYTES),
            pyarrow.csv.ParseOptions(
                delimiter=dialect.separator,
                newlines_in_values=dialect.multiline,
                invalid_row_handler=self._handle_invalid_row,
            ),
            pyarrow.csv.ConvertOptions(
                # The first column is read as text, since a totals row has its label there.
                column_types=self.schema.set(0, pa.field(dialect.names[0], pa.string())),
                include_columns=columns,
                null_values=sorted(MISSING_VALUES),
                decimal_point=dialect.decimal_mark,
            ),
        )
        for batch in batches:
            if dialect.numeric[0]:
                batch = self._parse_first_column(batch)
            yield pa.record_batch(
                [_convert_blanks_to_null(column) for column in batch.columns], names=batch.schema.names
            )

    def _handle_invalid_row(self, row: pyarrow.csv.InvalidRow) -> str:
        cells = [cell.strip(' \t"') for cell in row.text.split(self.dialect.separator)]
        self.totals_row_count += int(is_summary_label(cells[0]))
        return "skip" if not any(cells) or is_summary_label(cells[0]) else "error"

    def _parse_first_column(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        words = batch.column(0).filter(pc.match_substring_regex(batch.column(0), r"\pL\pL")).unique()
        if labels := [word for word in words.to_pylist() if is_summary_label(word)]:
            is_total = pc.is_in(batch.column(0), pa.array(labels))
            self.totals_row_count += is_total.true_count
            batch = batch.filter(pc.invert(is_total))
        return batch.set_column(0, batch.schema.names[0], parse_numbers(batch.column(0), self.dialect.decimal_mark))


class PackedDelimitedReader:
    """Reads the first `key_count` cells of each row as text, and any number of further cells as one list."""

    def __init__(self, path: Path, dialect: CsvDialect, key_count: int) -> None:
        self._path = path
        self._dialect = dialect
        self._key_count = key_count
        keys = [(name, pa.string()) for name in dialect.names[:key_count]]
        self.schema = pa.schema([*keys, (PACKED_COLUMN, pa.large_list(pa.float64()))])

    def read_batches(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        with open_text(self._path) as file:
            rows: list[list[str]] = []
            cell_count = 0
            for cells in csv.reader(islice(file, self._dialect.skip_lines, None), delimiter=self._dialect.separator):
                while cells and not cells[-1].strip():
                    cells.pop()
                if len(cells) > self._key_count:
                    rows.append(cells)
                    cell_count += len(cells)
                if cell_count > _PACKED_BLOCK_CELLS:
                    yield self._build_batch(rows).select(columns)
                    rows = []
                    cell_count = 0
            if rows:
                yield self._build_batch(rows).select(columns)

    def _build_batch(self, rows: list[list[str]]) -> pa.RecordBatch:
        keys = [pa.array([cells[index].strip() for cells in rows]) for index in range(self._key_count)]
        texts = pa.array([cells[self._key_count :] for cells in rows], pa.large_list(pa.string()))
        values = pa.LargeListArray.from_arrays(texts.offsets, parse_numbers(texts.values, self._dialect.decimal_mark))
        return pa.record_batch([*keys, values], schema=self.schema)


def infer_dialect(path: Path, display_name: str) -> CsvDialect:
    with wrap_as_input_error(f"Cannot read {display_name} as text", "Save it as CSV in UTF-8."):
        with open_text(path) as file:
            head = file.read(_HEAD_CHARACTERS)
            for _ in range(max(_MIN_HEAD_LINES - head.count("\n"), 1)):
                head += file.readline(_BLOCK_BYTES)
        # On a tie the comma loses, since it may be a decimal mark.
        parsed = {separator: _parse_rows(head, separator) for separator in "\t;|,"}
    for separator, rows in parsed.items():
        if dialect := _infer_ragged_dialect(rows, separator, display_name):
            return dialect
    separator = max(parsed, key=lambda candidate: _compute_regularity(parsed[candidate]))
    rows = parsed[separator]
    if not rows:
        raise InputError(f"{display_name} holds no rows. Give a file with data.")
    width = _get_usual_width(rows)
    full_rows = [(line, cells) for line, cells in rows if len(cells) == width]
    late_rows = full_rows[max(len(full_rows) // 3, 1) :] or full_rows
    numeric = [_is_numeric([cells[column] for _, cells in late_rows]) for column in range(width)]
    header, skip_lines = _find_header(full_rows, numeric)
    if not header:
        skip_lines = max((line for line, _ in rows if line < full_rows[0][0]), default=0)
    numbers = [cell for line, cells in full_rows if line > skip_lines for cell in _select_numbers(cells, numeric)]
    is_titled_pair = separator == "," and width == 2 and skip_lines and not header
    if is_titled_pair and all(cell.lstrip("-").isdigit() for cell in numbers):
        raise InputError(f"{display_name}: the comma may be a separator or a decimal mark. Use decimal points.")
    decimal_mark = _infer_decimal_mark(numbers, display_name)
    return CsvDialect(separator, decimal_mark, skip_lines, _make_names(header, width), numeric, multiline='"' in head)


def _find_header(rows: list[Row], numeric: list[bool]) -> tuple[list[str], int]:
    """Return the cells of the header, if there is one, and the last line of the header and of the units below it."""
    first_data = 1
    if any(numeric):
        first_data = next((index for index, (_, cells) in enumerate(rows) if _is_data_row(cells, numeric)), 1)
    above = [row for row in rows[:first_data] if any(cell not in MISSING_VALUES for cell in row[1])]
    if not above:
        return [], 0
    # The fullest row is the header; a title has one cell, and units stand below the names.
    header_line, header = max(above[::-1] if len(numeric) == 1 else above, key=lambda row: sum(map(bool, row[1])))
    return header, max([header_line, *(line for line, cells in above if _select_numbers(cells, numeric))])


def _is_data_row(cells: list[str], numeric: list[bool]) -> bool:
    filled = _select_numbers(cells, numeric)
    if len(cells) > 2 and [cell for cell in cells if cell] == [str(index) for index in range(len(filled))]:
        return False
    if _is_step_header(cells):
        return False
    # A row that begins with a date is data, whatever its numbers look like.
    starts_with_date = cells[0][:1].isdigit() and not (numeric[0] and filled)
    return starts_with_date or 2 * sum(bool(_NUMBER.fullmatch(cell)) for cell in filled) >= len(filled) > 0


def _is_step_header(cells: list[str]) -> bool:
    """Return whether `cells` are the names of key columns followed by step numbers or years."""
    steps = list(dropwhile(lambda cell: not any(map(str.isdigit, cell)), cells))
    return _MIN_RAGGED_WIDTH <= len(steps) < len(cells) and _is_sequence(steps)


def _is_sequence(cells: list[str]) -> bool:
    """Return whether `cells` are consecutive integers."""
    if not all(cell.isdecimal() and len(cell) < 10 for cell in cells):
        return False
    return all(int(second) - int(first) == 1 for first, second in pairwise(cells))


def _infer_ragged_dialect(rows: list[Row], separator: str, display_name: str) -> CsvDialect | None:
    """Return a dialect if the rows are lists of numbers of different lengths, after any leading text cells."""
    wide_rows = [(line, cells) for line, cells in rows if len(cells) >= _MIN_RAGGED_WIDTH]
    if len({len(cells) for _, cells in wide_rows}) < 2 or 2 * len(wide_rows) < len(rows):
        return None
    data_rows = [row for row in wide_rows if _is_numeric(row[1])]
    if len(data_rows) > 1 and _is_step_header(data_rows[0][1]):
        del data_rows[0]
    widths = Counter(len(cells) for _, cells in data_rows)
    if len(widths) < 2:
        return None
    leading = ([cells[column] for _, cells in data_rows] for column in range(_MIN_RAGGED_WIDTH))
    key_count = next((index for index, cells in enumerate(leading) if _is_numeric(cells)), 0)
    # One row of another length among many is a damaged row of a regular table.
    odd_count = len(data_rows) - max(widths.values())
    if 10 * odd_count < len(data_rows):
        return None
    first_cells = [cells[0] for _, cells in data_rows]
    if key_count and all(cell[:1].isdigit() for cell in first_cells):
        return None
    if not key_count and _is_sequence(first_cells):
        key_count = 1
    first_line = next(line for line, cells in rows if len(cells) > key_count + 1 and _is_numeric(cells[key_count:]))
    if first_line < data_rows[0][0] and _is_step_header(dict(rows)[first_line]):
        first_line += 1
    numbers = [cell for _, cells in data_rows for cell in cells[key_count:]]
    decimal_mark = _infer_decimal_mark(numbers, display_name)
    numeric = [index == key_count for index in range(key_count + 1)]
    return CsvDialect(separator, decimal_mark, first_line - 1, _make_names([], key_count + 1), numeric, is_ragged=True)


def _infer_decimal_mark(numbers: list[str], display_name: str) -> str:
    with_commas = [cell for cell in numbers if "," in cell]
    if with_commas and all(_THOUSANDS.fullmatch(cell) for cell in with_commas):
        raise InputError(
            f"{display_name}: the comma in '{with_commas[0]}' may mark thousands or decimals. "
            "Save the numbers with a decimal point and no thousands separator."
        )
    return "," if with_commas and not any("." in cell for cell in numbers) else "."


def _convert_blanks_to_null(column: pa.Array) -> pa.Array:
    if not pa.types.is_string(column.type):
        return column
    return pc.if_else(pc.equal(pc.utf8_trim_whitespace(column), ""), None, column)


def _select_numbers(cells: list[str], numeric: list[bool]) -> list[str]:
    return [cell for cell, is_number in zip(cells, numeric, strict=True) if is_number and cell not in MISSING_VALUES]


def _parse_rows(head: str, separator: str) -> list[Row]:
    """Return the non-empty rows, or none if a cell exceeds the size limit, as under a wrong `separator`."""
    reader = csv.reader(io.StringIO(head), delimiter=separator)
    try:
        rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
    except csv.Error:
        return []
    return [(line, cells) for line, cells in rows if any(cells)]


def _get_usual_width(rows: list[Row]) -> int:
    return Counter(len(cells) for _, cells in reversed(rows)).most_common(1)[0][0] if rows else 0


def _compute_regularity(rows: list[Row]) -> float:
    width = _get_usual_width(rows)
    return sum(len(cells) == width for _, cells in rows) / len(rows) if width > 1 else 0


def _is_numeric(cells: list[str]) -> bool:
    filled = [cell for cell in cells if cell not in MISSING_VALUES]
    return 2 * sum(bool(_NUMBER.fullmatch(cell)) for cell in filled) > len(filled) or not filled


def _make_names(header: list[str], width: int) -> list[str]:
    if not header:
        return [str(number) for number in range(1, width + 1)]
    names: dict[str, None] = {}
    for number, cell in enumerate(header, start=1):
        name = cell or f"unnamed {number}"
        while name in names:
            name = f"{name} ({number})"
        names[name] = None
    return list(names)
