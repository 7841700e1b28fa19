"""Read a table whose rows are time steps: wide or long, in time order, with missing rows as gaps."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import combinations

import numpy as np

from calibwb.collectors.config import CollectConfig
from calibwb.collectors.tables import identifier_columns, time_index
from calibwb.collectors.tables.reader import CategoryEncoder, KeyReader, TableReader
from calibwb.common.errors import InputError
from calibwb.common.findings import Finding, create_finding
from calibwb.common.formatting import format_name_list
from calibwb.graph.ir import Arrays

SERIES_ID_NAMES = ("unique_id", "series_id", "item_id", "id", "series", "series_name")
CLASS_COLUMN_NAMES = ("label", "labels", "class", "truth")
# A larger share of missing rows is a calendar, such as weekends off, and not a fault.
_MAX_MISSING_SHARE = 0.1
_MAX_REPEATED_SHARE = 0.01
_MAX_ID_CANDIDATES = 8


@dataclass(frozen=True)
class TimeSeries:
    """`rows` lists the rows of `values` in time order, with -1 for a missing one. The series begins at step `start`.

    `times`, if the table has dates, has the time of each row of `values`.
    """

    name: str
    values: np.ndarray
    columns: list[int]
    rows: np.ndarray | range
    start: int = 0
    times: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.rows)

    def read_steps(self, first: int, count: int) -> np.ndarray:
        """Return [count, channels] values from step `first` of this series, with NaN in the gaps."""
        selected = self.rows[first : first + count]
        rows = np.arange(selected.start, selected.stop) if isinstance(selected, range) else selected
        block = self.values[rows[:, None], self.columns]
        return np.where((rows[:, None] >= 0) & np.isfinite(block), block, np.float32(np.nan))


@dataclass(frozen=True)
class SeriesSet:
    """The series of one table, and their columns. With `has_shared_time_index`, all split at one step."""

    series: list[TimeSeries]
    value_columns: list[str]
    time_columns: list[str] = field(default_factory=list)
    id_columns: list[str] = field(default_factory=list)
    has_shared_time_index: bool = True
    findings: list[Finding] = field(default_factory=list)

    @property
    def channel_count(self) -> int:
        return len(self.series[0].columns)

    @property
    def step_count(self) -> int:
        return max(series.start + len(series) for series in self.series)


def read_column_series(
    table: TableReader, settings: CollectConfig, multivariate: bool, reference: SeriesSet | None = None
) -> SeriesSet:
    """Read one series for each id: of all value columns if `multivariate`, and otherwise of each one.

    `reference` is the result for `data` when `table` is `eval_data`; its columns are then looked up by name.
    """
    time, id_columns = _resolve_key_columns(table, settings, reference)
    time_columns = time.columns if time else []
    names = _select_value_columns(table, settings, [*time_columns, *id_columns], multivariate)
    if reference:
        names = match_value_columns(table, reference, multivariate) or names
    candidates = id_columns or _find_id_candidates(table, [*time_columns, *settings.columns])
    category_encoders = {name: CategoryEncoder(name, _normalize_id) for name in candidates}
    keys: dict[str, KeyReader] = (
        {**category_encoders, time_columns[0]: time.read_times} if time else dict(category_encoders)
    )
    values, codes = table.spool_columns(names, keys, [*time_columns, *candidates])
    times = codes.pop(time_columns[0]) if time else None
    if times is not None and not np.isfinite(times).all():
        row = int(np.isfinite(times).argmin()) + 1
        raise InputError(f"{table}: data row {row} has no time in '{time_columns[0]}'. Fill it in or remove the row.")
    id_columns = id_columns or _select_id_columns(table, codes, times)
    filled_columns = [column for column in _find_filled_columns(values) if names[column] not in id_columns]
    if not filled_columns:
        raise InputError(f"{table} has no numbers in {format_name_list(names)}. Choose other `columns`.")
    groups = {"": np.arange(len(values), dtype=np.int32)}
    if id_columns:
        groups = _group_rows({name: category_encoders[name] for name in id_columns}, codes)
    dates = times if time and time.is_regular else None
    findings: dict[str, Finding] = {}
    series = []
    for key, rows, start in _sort_groups(table, groups, times, dates is not None, findings):
        if multivariate:
            series.append(TimeSeries(key, values, filled_columns, rows, start, dates))
            continue
        for index in filled_columns:
            name = key if key and len(filled_columns) == 1 else "/".join(filter(None, [key, names[index]]))
            series.append(TimeSeries(name, values, [index], rows, start, dates))
    value_columns = [names[column] for column in filled_columns]
    assigned_columns = {*value_columns, *time_columns, *id_columns}
    if (
        (unused := [name for name in table.names if name not in assigned_columns])
        and not settings.columns
        and not reference
    ):
        message = (
            f"These columns are text, empty, an index or a label, and so are no series: {format_name_list(unused, 12)}."
        )
        findings["columns-ignored"] = create_finding("note", "columns-ignored", table.path.name, message)
    return SeriesSet(series, value_columns, time_columns, id_columns, findings=list(findings.values()))


def _resolve_key_columns(
    table: TableReader, settings: CollectConfig, reference: SeriesSet | None
) -> tuple[time_index.TimeIndex | None, list[str]]:
    """Return the time index, and the id columns that `settings` or `reference` names."""
    time_column = settings.time_column
    id_columns = [table.get_column(settings.id_column)] if settings.id_column else []
    if reference:
        if len(reference.time_columns) == 1:
            time_column = time_column or table.find_column(reference.time_columns)
        id_columns = id_columns or [column for name in reference.id_columns if (column := table.find_column([name]))]
    time = time_index.find_time_index(table, time_column)
    if time and set(time.columns) & set(id_columns):
        raise InputError(f"{table}: '{id_columns[0]}' cannot be both time and id. Check `time_column` and `id_column`.")
    return time, id_columns


def _sort_groups(
    table: TableReader, groups: Arrays, times: np.ndarray | None, is_regular: bool, findings: dict[str, Finding]
) -> Iterator[tuple[str, np.ndarray, int]]:
    """Yield each group's id, its rows in time order, and the step of the whole table at which it starts."""
    if times is None:
        yield from ((key, rows, 0) for key, rows in groups.items())
        return
    distinct_times = np.unique(times) if len(groups) > 1 else np.empty(0)
    for key, rows in groups.items():
        start = int(np.searchsorted(distinct_times, times[rows].min()))
        yield key, _sort_by_time(table, rows, times[rows], is_regular, findings), start


def _select_value_columns(
    table: TableReader, settings: CollectConfig, key_columns: Sequence[str], multivariate: bool
) -> list[str]:
    """Return `settings.columns`, or else the numeric columns that are no key, index or class label."""
    names = [table.get_column(name) for name in settings.columns if table.find_column([name])]
    for name in names:
        if name not in table.numeric and not table.is_boolean(name):
            choices = format_name_list(list(table.numeric), 12)
            raise InputError(f"{table}: '{name}' of `columns` does not hold numbers. Choose from: {choices}.")
    if names:
        return names
    excluded = {*key_columns, *time_index.find_index_columns(table)}
    names = [name for name in table.numeric if name not in excluded]
    if not names:
        raise InputError(
            f"{table} has no column of numbers among {format_name_list(table.names)}. Check its separator."
        )

    def is_measurement(name: str) -> bool:
        if name.strip().casefold() in CLASS_COLUMN_NAMES or (
            identifier_columns.has_id_name(name) and _is_categorical(table, name)
        ):
            return False
        # A multivariate model may take the hour or the day of the year as a channel.
        return multivariate or not identifier_columns.is_step_number(table, name)

    return list(filter(is_measurement, names)) or names


def match_value_columns(table: TableReader, reference: SeriesSet, multivariate: bool) -> list[str]:
    """Return the columns of `reference` in `table`. Univariate series are independent, so any may be absent."""
    matches = {name: table.find_column([name]) for name in reference.value_columns}
    if multivariate and (absent := [name for name, column in matches.items() if column is None]):
        raise InputError(
            f"`eval_data` {table} lacks the channel(s) {format_name_list(absent)} of `data`; it has "
            f"{format_name_list(table.names, 12)}. "
            "Give both files the same column names."
        )
    return [column for column in matches.values() if column]


def find_named_id_column(table: TableReader) -> str | None:
    name = table.find_column(SERIES_ID_NAMES)
    return name if name and _is_categorical(table, name) else None


def _is_categorical(table: TableReader, name: str) -> bool:
    if name not in table.text and not (name in table.numeric and identifier_columns.is_integer_column(table, name)):
        return False
    return bool(2 * len(table.head[name].unique()) <= len(table.head))


def _normalize_id(text: str) -> str:
    return text.strip().casefold()


def _find_id_candidates(table: TableReader, excluded: Sequence[str]) -> list[str]:
    """Return the columns that may tell series apart: those named as ids, then text, then integers."""
    named = [
        name
        for name in table.names
        if name.strip().casefold() in SERIES_ID_NAMES or identifier_columns.has_id_name(name)
    ]
    excluded_columns = {table.find_column([name]) for name in excluded}
    names = dict.fromkeys([*named, *table.text, *list(table.numeric)[:_MAX_ID_CANDIDATES]])
    candidates = [name for name in names if name not in excluded_columns and _is_categorical(table, name)]
    return candidates[:_MAX_ID_CANDIDATES]


def _select_id_columns(table: TableReader, codes: Arrays, times: np.ndarray | None) -> list[str]:
    """Return the fewest of the candidate columns in `codes` under which no series repeats a time."""
    named = find_named_id_column(table)
    default = [named] if named and named in codes else []
    if times is None:
        return default or [name for name in codes if name in table.text and _is_partition(codes[name])][:1]
    if not codes or (times[1:] > times[:-1]).all():
        return default
    _, time_codes, counts = np.unique(times, return_inverse=True, return_counts=True)
    max_repeated = max(_MAX_REPEATED_SHARE * len(times), 2)
    if len(times) - len(counts) <= max_repeated:
        return default
    for names in (names for count in (1, 2, 3) for names in combinations(codes, count)):
        group_codes = _combine_codes([codes[name] for name in names])
        # A measurement also separates the rows of one time, but into more groups than one time has rows.
        is_key = all(name in table.text or name == named or identifier_columns.has_id_name(name) for name in names)
        if not is_key and (group_codes.max() >= counts.max() or not _is_partition(group_codes)):
            continue
        if len(times) - len(np.unique(group_codes * len(counts) + time_codes)) <= max_repeated:
            return sorted(names, key=table.names.index)
    return default


def _is_partition(codes: np.ndarray) -> bool:
    """Return whether each of several codes forms one run of rows, or all of them alternate in a fixed order."""
    count = int(codes.max()) + 1
    return count > 1 and bool(np.count_nonzero(np.diff(codes)) == count - 1 or (codes[count:] == codes[:-count]).all())


def _combine_codes(codes: Sequence[np.ndarray]) -> np.ndarray:
    combined = codes[0].astype(np.int64)
    for column in codes[1:]:
        combined = np.unique(combined * (int(column.max()) + 1) + column, return_inverse=True)[1]
    return combined


def _group_rows(category_encoders: dict[str, CategoryEncoder], codes: Arrays) -> dict[str, np.ndarray]:
    """Return the row indices of each series, sorted by its id."""
    group_codes = _combine_codes([codes[name] for name in category_encoders])
    groups = np.split(np.argsort(group_codes, kind="stable"), np.cumsum(np.bincount(group_codes))[:-1])
    words = {name: list(category_encoder.codes) for name, category_encoder in category_encoders.items()}
    by_id = {"/".join(words[name][codes[name][rows[0]]] for name in words): rows for rows in groups}
    return {key: by_id[key] for key in sorted(by_id)}


def _sort_by_time(
    table: TableReader, rows: np.ndarray, times: np.ndarray, is_regular: bool, findings: dict[str, Finding]
) -> np.ndarray:
    """Return `rows` in time order, without repeated times and with -1 for each missing step."""

    def add_note(code: str, message: str) -> None:
        findings[code] = create_finding("note", code, table.path.name, message)

    steps = np.diff(times)
    if (steps <= 0).any():
        if (steps < 0).any():
            add_note("rows-sorted", "The rows were not oldest first, so they were sorted by time.")
        times, first_indices = np.unique(times, return_index=True)
        repeated_count = len(rows) - len(first_indices)
        if repeated_count > max(_MAX_REPEATED_SHARE * len(rows), 2):
            raise InputError(
                f"{table}: {repeated_count:,} rows repeat an earlier row's time. If the file holds several series, "
                "name the column that tells them apart with `id_column`; otherwise choose a finer `time_column`."
            )
        if repeated_count:
            add_note("rows-repeated", f"{repeated_count} row(s) repeat an earlier time and were left out.")
        rows = rows[first_indices]
        steps = np.diff(times)
    if not is_regular or not len(steps) or steps.min() == steps.max():
        return rows
    indices = np.concatenate([[0], np.cumsum(np.maximum(np.rint(steps / np.median(steps)), 1))]).astype(np.int64)
    missing_count = int(indices[-1]) + 1 - len(rows)
    if not 0 < missing_count <= _MAX_MISSING_SHARE * len(rows):
        return rows
    add_note("rows-missing", f"{missing_count:,} time step(s) have no row, and count as gaps.")
    filled = np.full(indices[-1] + 1, -1)
    filled[indices] = rows
    return filled


def _find_filled_columns(values: np.ndarray) -> list[int]:
    is_filled = np.zeros(values.shape[1], bool)
    block_rows = 1 + 2**20 // values.shape[1]
    for start in range(0, len(values), block_rows):
        is_filled |= np.isfinite(values[start : start + block_rows]).any(axis=0)
        if is_filled.all():
            break
    return np.flatnonzero(is_filled).tolist()
