"""Read a table with one series in each row: list columns (Chronos, GluonTS) or an id followed by values (M4)."""

import re
from collections.abc import Iterator, Sequence
from itertools import groupby

import numpy as np
import pyarrow as pa

from calibwb.collectors.config import CollectConfig
from calibwb.collectors.series.column_series import SERIES_ID_NAMES, SeriesSet, TimeSeries, match_value_columns
from calibwb.collectors.tables import identifier_columns, time_index
from calibwb.collectors.tables.csv_dialect import PACKED_COLUMN, DelimitedReader, PackedDelimitedReader
from calibwb.collectors.tables.reader import TableReader, count_list_values, flatten_lists, map_matrix, to_floats
from calibwb.common.errors import InputError, wrap_as_input_error
from calibwb.common.formatting import format_name_list

_NUMBERED_NAME = re.compile(r"(\D*)\d+")


class _PackedReader:
    """Reads `value_columns` of a table as one list column."""

    def __init__(self, table: TableReader, key_columns: list[str], value_columns: list[str]) -> None:
        self._table = table
        self._key_columns = key_columns
        self._value_columns = value_columns
        keys = [(name, pa.string()) for name in key_columns]
        self.schema = pa.schema([*keys, (PACKED_COLUMN, pa.list_(pa.float64(), len(value_columns)))])

    def read_batches(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        for batch in self._table.read_batches([*self._key_columns, *self._value_columns]):
            matrix = np.stack([to_floats(batch[name]) for name in self._value_columns], axis=1)
            keys = [batch[name].cast(pa.string()) for name in self._key_columns]
            values = pa.FixedSizeListArray.from_arrays(pa.array(matrix.ravel()), matrix.shape[1])
            yield pa.record_batch([*keys, values], schema=self.schema).select(columns)


def find_step_columns(table: TableReader) -> list[str]:
    """Return the longest run of numeric columns named by dates, or by one prefix with numbers, such as d_1, d_2."""

    def get_name_pattern(name: str) -> tuple[str, ...] | None:
        if time_index.is_date_text(name):
            return ()
        match = _NUMBERED_NAME.fullmatch(name)
        return match.groups() if match else None

    runs = (list(names) for pattern, names in groupby(table.numeric, get_name_pattern) if pattern is not None)
    return max(runs, key=len, default=[])


def pack_rows(table: TableReader) -> TableReader:
    """Return a view of `table` in which the columns of the time steps form one list column."""
    if table.lists:
        return table
    value_columns = [name for name in table.numeric if not identifier_columns.has_id_name(name)]
    step_columns = find_step_columns(table)
    if 2 * len(step_columns) > len(value_columns):
        value_columns = step_columns
    if not value_columns:
        raise InputError(
            f"{table} has no column of numbers among {format_name_list(table.names)}. Check its separator."
        )
    if value_columns[0] == table.names[0] and identifier_columns.find_leading_counter(table):
        del value_columns[0]
    key_count = table.names.index(value_columns[0]) if value_columns else 0
    if isinstance(table.reader, DelimitedReader) and table.names[key_count:] == value_columns:
        reader = PackedDelimitedReader(table.reader.path, table.reader.dialect, key_count)
        return TableReader(table.path, table.temp_directory, table.sheet, reader)
    key_columns = [name for name in table.names[:key_count] if table.is_scalar(name)]
    return TableReader(table.path, table.temp_directory, table.sheet, _PackedReader(table, key_columns, value_columns))


def select_list_columns(table: TableReader, settings: CollectConfig) -> list[str]:
    """Return `settings.columns`, or else `target`, or else the lists of numbers that are not times."""
    if names := [column for name in settings.columns if (column := table.find_column([name]))]:
        return names
    time_column = table.find_column([settings.time_column]) if settings.time_column else None
    names = [name for name in table.lists if name != time_column and not identifier_columns.has_time_name(name)]
    target = table.find_column(["target"])
    return [target] if target and target in names else names


def read_row_series(
    table: TableReader, settings: CollectConfig, channel_counts: Sequence[int], reference: SeriesSet | None = None
) -> SeriesSet:
    """Read one series per row, for a model that takes one of `channel_counts`. One channel makes a series of each."""
    table = pack_rows(table)
    multivariate = 1 not in channel_counts
    names = select_list_columns(table, settings)
    if reference and reference.value_columns != [PACKED_COLUMN]:
        names = match_value_columns(table, reference, multivariate and len(reference.value_columns) > 1) or names
    if not names or any(name not in table.lists for name in names):
        raise InputError(
            f"{table}: expected `columns` with a list of numbers a row, among {format_name_list(table.names, 12)}."
        )
    id_column = table.get_column(settings.id_column) if settings.id_column else table.find_column(SERIES_ID_NAMES)
    id_column = id_column or next((name for name in table.text if name == table.names[0] != "start"), None)
    path = table.create_temp_path()
    extents: list[tuple[str, range]] = []
    step_count = 0
    channel_count = None
    with path.open("wb") as file:
        for batch in table.read_batches([*names, *filter(None, [id_column])]):
            for row in range(len(batch)):
                origin = f"{table}, data row {len(extents) + 1}"
                with wrap_as_input_error(
                    f"Cannot read {origin}", "Give lists of numbers, of one length in all channels."
                ):
                    series_id = batch[id_column][row].as_py() if id_column else None
                    steps = _read_row([batch[name].slice(row, 1) for name in names], channel_counts)
                if len(steps):
                    channel_count = channel_count or steps.shape[1]
                    if steps.shape[1] != channel_count:
                        raise InputError(f"{origin} has {steps.shape[1]} channels, but others have {channel_count}.")
                    file.write(steps.tobytes())
                name = f"row {len(extents) + 1}" if series_id is None else str(series_id)
                extents.append((name, range(step_count, step_count + len(steps))))
                step_count += len(steps)
    if channel_count is None:
        raise InputError(f"{table} has no numbers in {format_name_list(names)}. Choose other `columns`.")
    values = map_matrix(path, step_count, channel_count)
    channels = list(range(channel_count))
    if multivariate or channel_count == 1:
        series = [TimeSeries(name, values, channels, rows) for name, rows in extents]
    else:
        suffixes = names if len(names) == channel_count else [str(channel) for channel in channels]
        series = [
            TimeSeries(f"{name}/{suffix}", values, [channel], rows)
            for name, rows in extents
            for channel, suffix in enumerate(suffixes)
        ]
    return SeriesSet(series, names, id_columns=[id_column] if id_column else [], has_shared_time_index=False)


def _read_row(cells: list[pa.Array], channel_counts: Sequence[int]) -> np.ndarray:
    """Return the float32 [steps, channels] in one row's `cells`, without leading and trailing gaps."""
    blocks = []
    for cell in cells:
        block = flatten_lists(cell)[:, None]
        inner = cell.flatten()
        if block.size and pa.types.is_nested(inner.type):
            lengths = count_list_values(inner)
            if lengths.min() != lengths.max():
                raise ValueError(f"the inner lists have {lengths.min()} to {lengths.max()} values")
            block = block.reshape(len(inner), -1)
            # GluonTS stores [channels, steps]. The model's channel count, or else the shorter axis, tells which it is.
            is_channel_axis = [(size in channel_counts, -size) for size in block.shape]
            if is_channel_axis[0] >= is_channel_axis[1]:
                block = block.T
        blocks.append(block)
    with np.errstate(over="ignore"):
        steps = np.concatenate(blocks, axis=1).astype(np.float32)
    observed = np.flatnonzero(np.isfinite(steps).any(axis=1))
    return steps[observed[0] : observed[-1] + 1] if len(observed) else steps[:0]
