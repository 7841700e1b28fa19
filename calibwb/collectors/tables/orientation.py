"""Decide whether the rows of a table are samples, time steps or whole series."""

import math
from itertools import accumulate
from typing import Literal

import numpy as np

from calibwb.collectors.config import CollectConfig
from calibwb.collectors.preprocessing.pipeline import LABEL_NAMES, SamplePreprocessor
from calibwb.collectors.series import axes
from calibwb.collectors.series.column_series import CLASS_COLUMN_NAMES, TimeSeries, find_named_id_column
from calibwb.collectors.series.row_series import find_step_columns, pack_rows, select_list_columns
from calibwb.collectors.series.sliding_windows import get_item_shape
from calibwb.collectors.source_model import SourceModel
from calibwb.collectors.sources.media_columns import find_media_columns
from calibwb.collectors.tables import column_roles, identifier_columns, time_index
from calibwb.collectors.tables.csv_dialect import PACKED_COLUMN
from calibwb.collectors.tables.reader import TableReader, count_list_values, flatten_lists, to_floats
from calibwb.common.errors import InputError

_MIN_AUTOCORRELATION = 0.3
_MIN_WINDOW_LENGTH = 8
_MAX_PROBED_SERIES = 16
_MAX_PROBED_ROWS = 256
# A forecaster's MAE is below this share of the MAE of the window's mean.
_MAX_FORECAST_ERROR_RATIO = 0.9


def holds_samples(table: TableReader, preprocessor: SamplePreprocessor) -> bool:
    """Return whether each row is one sample. Raise InputError if the evidence supports both interpretations."""
    settings = preprocessor.settings
    model = preprocessor.model
    if settings.rows != "auto":
        return settings.rows == "table"
    if preprocessor.transform or settings.tokenizer or column_roles.has_integer_input(model):
        return True
    if _has_series_option(settings):
        return False
    if find_media_columns(table, preprocessor):
        return True
    if table.lists:
        return column_roles.has_input_columns(table, model) or not _has_series_in_lists(table, model, settings)
    if _has_step_columns(table, model):
        if table.find_column(LABEL_NAMES) or settings.labels:
            return True
        return not _has_series_in_lists(pack_rows(table), model, settings)
    if column_roles.has_input_columns(table, model) or column_roles.get_input_width(model) == 1:
        return True
    return not _has_series_in_columns(table, model, settings)


def find_series_orientation(
    table: TableReader, model: SourceModel, settings: CollectConfig
) -> Literal["columns", "rows"]:
    """Return whether each series is a column or a row of `table`."""
    if settings.series_in != "auto":
        return settings.series_in
    if table.lists:
        is_scalar = settings.columns and table.find_column(settings.columns) not in table.lists
        return "columns" if is_scalar else "rows"
    if settings.columns or settings.time_column or not _has_step_columns(table, model):
        return "columns"
    return "rows"


def _has_series_option(settings: CollectConfig) -> bool:
    has_axis = settings.time_axis is not None or settings.horizon_axis is not None
    has_window = settings.horizon or settings.series_in != "auto" or settings.task == "forecast"
    return bool(has_axis or has_window or (settings.time_column and not settings.labels))


def _has_series_in_columns(table: TableReader, model: SourceModel, settings: CollectConfig) -> bool:
    width = column_roles.get_input_width(model)
    has_label = bool(table.find_column(CLASS_COLUMN_NAMES))
    index_columns = time_index.find_index_columns(table)
    names = [table.get_column(name) for name in settings.columns] or list(table.numeric)
    names = [name for name in names if name in table.numeric and name not in index_columns]
    probes = [to_floats(table.head[name]) for name in names[:_MAX_PROBED_SERIES]]
    is_autocorrelated = _compute_autocorrelation(probes) > _MIN_AUTOCORRELATION
    if column_roles.fits_input(table, model, settings):
        may_be_series = is_autocorrelated and not has_label and not settings.labels and width >= _MIN_WINDOW_LENGTH
        if may_be_series and _can_forecast(model, settings, probes):
            raise InputError(
                f"{table} has one column for each of the model's {width} inputs, but the model also forecasts each "
                "column as a series. Add `rows='table'` or `rows='series'`."
            )
        return False
    shape = get_item_shape(model, model.primary_input)
    if max(shape) < width or len(names) == 1:
        return True
    has_times = bool(time_index.find_date_columns(table) or table.find_column(identifier_columns.TIME_NAMES))
    has_ids = bool(settings.id_column or find_named_id_column(table))
    if 2 * len(names) <= width:
        if has_times or len(shape) > 2:
            return True
        # A table whose text columns are yet to be one-hot encoded also has far fewer columns than the input.
        has_few_columns = 8 * len(names) <= width and not table.find_column(LABEL_NAMES) and (has_ids or not table.text)
        return not has_label and (is_autocorrelated or has_few_columns)
    if has_label:
        return False
    is_near_width = abs(len(names) - width) <= 2
    if has_times and has_ids and len(names) < width:
        return True
    if not is_near_width and (len(shape) > 2 or (has_times and width >= 2 * _MIN_WINDOW_LENGTH)):
        return True
    return is_autocorrelated and (len(shape) > 2 or _can_forecast(model, settings, probes))


def _has_step_columns(table: TableReader, model: SourceModel) -> bool:
    """Return whether the numeric columns of `table` are the consecutive steps of a univariate series."""
    shape = get_item_shape(model, model.primary_input)
    length = max(shape, default=1)
    if length != math.prod(shape) or len(table.numeric) <= length + 2:
        return False
    if len(find_step_columns(table)) <= length:
        return False
    packed = pack_rows(table)
    dates = time_index.find_date_columns(packed)
    ids = [name for name in packed.text if name not in dates and name in table.text]
    if packed.names[0] in dates or (not ids and (dates or table.find_column(identifier_columns.TIME_NAMES))):
        return False
    if ids and len(packed.head[ids[0]].unique()) < len(packed.head):
        return False
    row_counts = accumulate(map(len, packed.read_batches([])))
    if time_index.is_date_text(table.names[-1]) or not any(count > length for count in row_counts):
        return True
    cells = packed.head[PACKED_COLUMN]
    rows = [flatten_lists(cells.slice(row, 1)) for row in range(min(len(cells), _MAX_PROBED_ROWS))]
    column_count = min(_MAX_PROBED_SERIES, *map(len, rows))
    along_rows = _compute_autocorrelation(rows[:_MAX_PROBED_SERIES])
    along_columns = _compute_autocorrelation(list(np.array([row[:column_count] for row in rows]).T))
    if abs(along_rows - along_columns) > _MIN_AUTOCORRELATION:
        return along_rows > along_columns
    if ids:
        return True
    if max(along_rows, along_columns) > _MIN_AUTOCORRELATION:
        raise InputError(
            f"{table} has no dates and no ids, and both its rows and its columns vary as series do. "
            "Add `series_in='columns'` or `series_in='rows'`, or `rows='table'`."
        )
    return False


def _has_series_in_lists(table: TableReader, model: SourceModel, settings: CollectConfig) -> bool:
    names = [name for name in select_list_columns(table, settings) if name in table.lists]
    if column_roles.fits_input(table, model, settings):
        return False
    if not names:
        return bool(time_index.find_date_columns(table))
    count = table.count_values(names[0])
    # Rows of about the input's width are samples, some of which lack a cell.
    if count_list_values(table.head[names[0]]).max() <= column_roles.get_input_width(model) + 2 and count is None:
        return False
    if count is None or len(model.shapes[model.primary_input]) > 2 or table.find_column(["start", "timestamp"]):
        return True
    if table.find_column(CLASS_COLUMN_NAMES):
        return False
    cells = table.head[names[0]][:_MAX_PROBED_SERIES]
    probes = [flatten_lists(cells.slice(row, 1)) for row in range(len(cells))]
    return count >= 4 * column_roles.get_input_width(model) or _compute_autocorrelation(probes) > _MIN_AUTOCORRELATION


def _compute_autocorrelation(probes: list[np.ndarray]) -> float:
    """Return the median lag-1 autocorrelation of the `probes` that vary."""
    correlations = []
    for probe in probes:
        values = probe[np.abs(probe) < np.finfo(np.float32).max]
        if len(values) >= _MIN_WINDOW_LENGTH and values.var() > 0:
            correlations.append(1 - np.mean(np.diff(values) ** 2) / (2 * values.var()))
    return float(np.median(correlations)) if correlations else 0.0


def _can_forecast(model: SourceModel, settings: CollectConfig, probes: list[np.ndarray]) -> bool:
    """Return whether the FP32 model, given windows of the early steps of `probes`, beats the window's mean."""
    time_axes = axes.find_time_axes(model, settings)
    if 1 not in time_axes.values() or len(model.shapes) > 1:
        return False
    with np.errstate(over="ignore"):
        series = [TimeSeries("", probe.astype(np.float32)[:, None], [0], range(len(probe))) for probe in probes]
    segments = [(item, range(len(item) * 3 // 5)) for item in series]
    for layout in axes.list_layouts(model, settings, min(time_axes), 1):
        for normalize in (False, True) if layout.horizon else ():
            trial = axes.run_trial(model, layout, layout.horizon, normalize, segments)
            if trial.error < _MAX_FORECAST_ERROR_RATIO * trial.naive_error:
                return True
    return False
