"""Find the columns that order a table's rows in time, and read them as numbers."""

import re
import warnings
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from calibwb.collectors.tables import identifier_columns
from calibwb.collectors.tables.reader import KeyReader, TableReader, to_floats
from calibwb.common.errors import InputError, wrap_as_input_error

_CLOCK = re.compile(r"\d{1,2}:\d\d(:\d\d(\.\d+)?)?\s?([ap]m)?", re.I)
_DATE = re.compile(
    r"\d{1,4}[-/. ]+(\d{1,2}|q[1-4]|[a-z]{3,}[-/,. ]+\d\d)|([a-z]{3,9}[-,. ]+){1,2}\d{1,2}[-,. ]+(\d\d|[a-z]{3})"
    r"|(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*[-,. ]+\d{4}",
    re.I,
)


@dataclass(frozen=True)
class TimeIndex:
    """`read_times` gives each row's time. Only dates, for which `is_regular` holds, show where rows are missing."""

    columns: list[str]
    read_times: KeyReader
    is_regular: bool = True


def is_date_text(text: str) -> bool:
    return bool(_DATE.match(text)) and not _CLOCK.fullmatch(text)


def find_date_columns(table: TableReader) -> list[str]:
    return [*table.temporal, *(name for name in table.text if is_date_text(_get_first_text(table, name)))]


def find_index_columns(table: TableReader) -> list[str]:
    """Return the numeric columns that count rows or state the time, and so are no series."""
    named = [name for name in table.numeric if identifier_columns.has_time_name(name)]
    named += [name for name in table.numeric if identifier_columns.may_be_timestamp(table, name)]
    return list(
        dict.fromkeys(
            [*named, *identifier_columns.find_row_identifiers(table), *identifier_columns.find_leading_counter(table)]
        )
    )


def find_time_index(table: TableReader, time_column: str | None) -> TimeIndex | None:
    """Return the time index of `time_column`, or else of the dates, the date parts or the counter in `table`."""
    if time_column:
        return _build_time_index(table, table.get_column(time_column))
    if dates := find_date_columns(table):
        named = table.find_column(identifier_columns.TIME_NAMES)
        return _build_time_index(table, named if named and named in dates else dates[0])
    parts = {table.find_column([part]) or "": radix for part, radix in identifier_columns.CALENDAR_RADICES.items()}
    parts = {name: radix for name, radix in parts.items() if name in table.numeric}
    if len(parts) >= 3:
        return TimeIndex(list(parts), lambda batch: _combine_date_parts(batch, parts), is_regular=False)
    # An id that does not count the rows says nothing of their order.
    for name in find_index_columns(table):
        if name not in parts and (
            not identifier_columns.has_id_name(name) or identifier_columns.is_counter(table, name)
        ):
            return _build_time_index(table, name)
    return None


def _build_time_index(table: TableReader, column: str) -> TimeIndex:
    if column in table.numeric:
        return TimeIndex([column], lambda batch: to_floats(batch[column]), is_regular=False)
    if column not in table.text and column not in table.temporal:
        raise InputError(f"{table}: '{column}' holds neither dates nor numbers. Choose another `time_column`.")
    names = [column]
    if ":" not in _get_first_text(table, column):
        names += [name for name in table.text if _CLOCK.fullmatch(_get_first_text(table, name))][:1]
    with wrap_as_input_error(f"{table}: '{column}' holds no dates that can be read", "Choose one with `time_column`."):
        read_dates = _select_date_reader(table.head, names)

    def read_times(batch: pa.RecordBatch) -> np.ndarray:
        with wrap_as_input_error(f"{table}: a date in '{column}' is unreadable", "Write all dates in one format."):
            return read_dates(batch)

    return TimeIndex(names, read_times)


def _get_first_text(table: TableReader, name: str) -> str:
    with wrap_as_input_error(f"{table}: cannot read '{name}'", "Correct that column."):
        values = pc.cast(table.head[name].drop_null()[:1], pa.string()).to_pylist()
    return values[0].strip() if values else ""


def _combine_date_parts(batch: pa.RecordBatch, radices: dict[str, int]) -> np.ndarray:
    times = np.zeros(len(batch))
    for name, radix in radices.items():
        times = times * radix + to_floats(batch[name])
    return times


def _select_date_reader(head: pa.RecordBatch, names: list[str]) -> KeyReader:
    """Return a reader of the date, and optionally the clock time, in the columns `names`, as microseconds."""

    def join_columns(batch: pa.RecordBatch) -> pa.Array:
        if len(names) == 1:
            return batch[names[0]]
        return pc.binary_join_element_wise(*(pc.cast(batch[name], pa.string()) for name in names), " ")

    def read_iso_dates(batch: pa.RecordBatch) -> np.ndarray:
        return to_floats(pc.cast(join_columns(batch), pa.timestamp("us"), safe=False).cast(pa.int64()))

    def create_reader(date_format: str, day_first: bool) -> KeyReader:
        def read_dates(batch: pa.RecordBatch) -> np.ndarray:
            texts = pc.utf8_trim_whitespace(join_columns(batch)).to_pandas()
            times = pandas.to_datetime(texts, format=date_format, dayfirst=day_first, utc=True)
            return to_floats(pa.array(times.dt.as_unit("us")).cast(pa.int64()))

        return read_dates

    with suppress(pa.ArrowInvalid):
        read_iso_dates(head)
        return read_iso_dates
    import pandas

    first = str(join_columns(head).drop_null()[0]).strip()
    largest_steps: dict[KeyReader, float] = {}
    with warnings.catch_warnings(action="ignore"):
        guess_format = pandas.tseries.api.guess_datetime_format
        guesses = [(guess_format(first, dayfirst=day_first) or "mixed", day_first) for day_first in (False, True)]
        for date_format, day_first in [*guesses, ("mixed", False), ("mixed", True)]:
            reader = create_reader(date_format, day_first)
            with suppress(ValueError, TypeError, OverflowError):
                largest_steps[reader] = np.nanmax(np.diff(np.unique(reader(head))), initial=0)
    if not largest_steps:
        raise ValueError(f"no one format fits '{first}' and the rows below it")
    # Swapping day and month scatters the dates, so the correct format has the smallest steps.
    return min(largest_steps, key=largest_steps.__getitem__)
