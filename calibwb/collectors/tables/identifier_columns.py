"""Recognize the columns that identify or order rows, and so hold no feature, label or series."""

import re

import numpy as np

from calibwb.collectors.tables.reader import TableReader, to_floats

TIME_NAMES = ("timestamp", "datetime", "date", "time", "ds", "epoch", "time_idx", "step")
# Each part of a date, with a radix that exceeds its largest value.
CALENDAR_RADICES = {"year": 1, "month": 13, "day": 32, "hour": 25, "minute": 61, "second": 61}
_MIN_SERIAL_ROWS = 8
_COUNTER_NAME = re.compile(r"no\.?|nr\.?|index|idx|row|#|unnamed:? \d+|__index_level_\d__", re.I)
# These names may also be those of measurements, so the values must be unique and ordered too.
_TIME_ALIAS = re.compile(
    r"(t|ts|time|timestamp|epoch|unix|utc|elapsed)([ _(\[]*([mun]?s|secs?|seconds|time|timestamp|utc|unix)[)\]]?)?"
    r"|(created|updated|recorded|measured)[ _]?at",
    re.I,
)
# The years 1985 to 2065, in seconds.
_UNIX_TIME_RANGE = (0.5e9, 3e9)
_ID_NAME = re.compile(r"(?i:(.*[_ .-])?(id|key))|.*[a-z]I[dD]")


def has_id_name(name: str) -> bool:
    return bool(_ID_NAME.fullmatch(name.strip()))


def has_time_name(name: str) -> bool:
    return name.strip().casefold() in (*TIME_NAMES, *CALENDAR_RADICES)


def is_integer_column(table: TableReader, name: str) -> bool:
    values = to_floats(table.head[name])
    return bool((values == np.rint(values))[np.isfinite(values)].all())


def is_counter(table: TableReader, name: str) -> bool:
    """Return whether a numeric column changes by exactly 1, or by exactly -1, from row to row."""
    with np.errstate(all="ignore"):
        steps = np.diff(to_floats(table.head[name]))
    return len(steps) > 1 and abs(steps[0]) == 1 and bool((steps == steps[0]).all())


def is_serial_number(table: TableReader, name: str) -> bool:
    """Return whether a column holds strictly increasing integers, as the row numbers of a filtered table do."""
    if name not in table.numeric or len(table.head) < _MIN_SERIAL_ROWS:
        return False
    values = to_floats(table.head[name])
    return bool((values[1:] > values[:-1]).all()) and is_integer_column(table, name)


def is_step_number(table: TableReader, name: str) -> bool:
    """Return whether a numeric column numbers the steps of a long table, sorted by series or by step."""
    with np.errstate(all="ignore"):
        steps = np.diff(to_floats(table.head[name]))
    increments = np.flatnonzero(steps == 1)
    is_sorted_by_step = np.isin(steps, (0, 1)).all() and len(np.unique(np.diff(increments))) == 1
    return bool(is_sorted_by_step or 10 * len(increments) > 9 * len(steps))


def may_be_timestamp(table: TableReader, name: str) -> bool:
    """Return whether a column holds Unix times, or ordered values under a name such as `ts`.

    Such a column is not a series, but a model of table rows may take it as a feature.
    """
    if name not in table.numeric:
        return False
    values = to_floats(table.head[name])
    has_time_alias = bool(_TIME_ALIAS.fullmatch(name.strip()))
    return _is_unix_time(values) or (has_time_alias and _is_mostly_unique(values) and _is_monotonic(values))


def _is_mostly_unique(values: np.ndarray) -> bool:
    return 10 * len(np.unique(values)) > 9 * len(values)


def _is_monotonic(values: np.ndarray) -> bool:
    return bool((values[1:] >= values[:-1]).all() or (values[1:] <= values[:-1]).all())


def _is_unix_time(values: np.ndarray) -> bool:
    """Return whether `values` are seconds, or fractions of them, since 1970 at a mostly constant interval."""
    low, high = _UNIX_TIME_RANGE
    if not any(((low * unit < values) & (values < high * unit)).all() for unit in (1, 1e3, 1e6, 1e9)):
        return False
    steps = np.diff(values)
    steps = steps[steps != 0]
    return len(steps) >= _MIN_SERIAL_ROWS and bool(np.mean(steps == np.median(steps)) > 0.9)


def has_counter_name(table: TableReader, name: str) -> bool:
    """A column `NO` of fractions is a measurement, so the values must be integers too."""
    return bool(_COUNTER_NAME.fullmatch(name.strip())) and is_integer_column(table, name)


def find_row_identifiers(table: TableReader) -> list[str]:
    """Return the numeric columns whose name and values show a row id, a row counter or a timestamp."""
    identifiers = []
    for name in table.numeric:
        is_time = name.strip().casefold() in TIME_NAMES
        if has_counter_name(table, name):
            identifiers.append(name)
        elif is_time or (has_id_name(name) and is_integer_column(table, name)):
            values = to_floats(table.head[name])
            if _is_mostly_unique(values) and (_is_monotonic(values) or not is_time):
                identifiers.append(name)
    return identifiers


def find_leading_counter(table: TableReader) -> list[str]:
    """Return the first column if it counts the rows under any name, and is not the only numeric column."""
    first = table.names[0]
    return [first] if first in table.numeric and len(table.numeric) > 1 and is_counter(table, first) else []
