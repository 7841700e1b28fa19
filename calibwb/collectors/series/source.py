"""Build the calibration and held-out windows of a table of series."""

import logging
import math
from collections.abc import Sequence

from calibwb.collectors.config import CollectConfig
from calibwb.collectors.dataset import DataSource
from calibwb.collectors.series import axes
from calibwb.collectors.series.column_series import SeriesSet, read_column_series
from calibwb.collectors.series.overlap import OverlapIndex
from calibwb.collectors.series.row_series import read_row_series
from calibwb.collectors.series.sliding_windows import (
    Segment,
    WindowSampler,
    compute_split_steps,
    get_item_shape,
    split_by_time,
)
from calibwb.collectors.source_model import SourceModel
from calibwb.collectors.tables.orientation import find_series_orientation
from calibwb.collectors.tables.reader import TableReader
from calibwb.common.errors import InputError
from calibwb.common.findings import Finding, create_finding
from calibwb.common.formatting import format_name_list, format_shape

logger = logging.getLogger(__name__)


def open_series_source(
    table: TableReader, eval_table: TableReader | None, model: SourceModel, settings: CollectConfig
) -> DataSource:
    """Take calibration windows from the early steps, and held-out ones from the late steps or from `eval_table`."""
    time_axes = axes.find_time_axes(model, settings)
    settings = _apply_labels(table, model, settings, time_axes)
    for name in settings.columns:
        table.get_column(name)
    series_set = read_series(table, model, settings, list(time_axes.values()))
    layouts = [
        layout
        for axis in _match_time_axes(table, model, settings, time_axes, series_set)
        for layout in axes.list_layouts(model, settings, axis, series_set.channel_count)
    ]
    is_split = eval_table is None and settings.holdout != 0
    shortest = min((WindowSampler(model, item.time_axis, item.horizon) for item in layouts), key=lambda s: s.span)
    _check_inputs(model, shortest.length)
    layout = axes.select_layout(model, settings, layouts, _split_series(table, series_set, shortest, is_split)[0])
    sampler = WindowSampler(model, layout.time_axis, layout.horizon)
    calibration, holdout = _split_series(table, series_set, sampler, is_split)
    normalize, reason = axes.select_normalization(model, settings, layout, calibration)
    sampler = WindowSampler(model, layout.time_axis, layout.horizon, settings.stride, normalize)
    logger.info("Time axis %d, horizon %d. %s", layout.time_axis, layout.horizon, reason)
    findings = [
        *series_set.findings,
        create_finding(
            "note",
            "normalization",
            model.primary_input,
            reason,
            "To choose, use `normalize='window'` or `normalize='none'`.",
        ),
    ]
    if eval_table is not None:
        eval_set = read_series(eval_table, model, settings, [series_set.channel_count], series_set)
        findings += eval_set.findings
        holdout = _select_unshared_segments(eval_table, series_set, eval_set, sampler, findings)
    preprocessing = {
        "columns": ", ".join(series_set.value_columns),
        "window": f"{sampler.length} steps, then a future of {layout.horizon}",
        "split": _describe_split(series_set, sampler.span, is_split),
        "normalize": "window" if normalize else "none",
    }
    if series_set.id_columns:
        preprocessing["series"] = f"{len(series_set.series):,}, by {', '.join(series_set.id_columns)}"
    task = layout.task.replace(span=sampler.span, has_truth=bool(layout.horizon), time_axis=layout.time_axis)
    return DataSource(
        sampler.create_dataset(calibration), sampler.create_dataset(holdout), task, preprocessing, findings
    )


def read_series(
    table: TableReader,
    model: SourceModel,
    settings: CollectConfig,
    channels: Sequence[int],
    reference: SeriesSet | None = None,
) -> SeriesSet:
    if settings.columns and not table.find_column(settings.columns):
        raise InputError(
            f"{table} has none of `columns`; it has {format_name_list(table.names, 12)}. Use the names of `data`."
        )
    if find_series_orientation(table, model, settings) == "rows":
        return read_row_series(table, settings, channels, reference)
    return read_column_series(table, settings, 1 not in channels, reference)


def _apply_labels(
    table: TableReader, model: SourceModel, settings: CollectConfig, time_axes: dict[int, int]
) -> CollectConfig:
    """The truth of a window is its own future, so `labels` can only name the column of a univariate forecast."""
    if not settings.labels:
        return settings
    if not settings.labels_file and 1 in time_axes.values():
        column = table.get_column(settings.labels)
        is_forecast = all(layout.horizon for layout in axes.list_layouts(model, settings, min(time_axes), 1))
        is_only_series = [table.get_column(name) for name in settings.columns] == [column]
        value_columns = [name for name in (*table.numeric, *table.lists) if name == column]
        if is_forecast and value_columns and (is_only_series or (not settings.columns and _is_target_name(column))):
            return settings.replace(columns=[column])
    raise InputError(
        f"`labels={settings.labels!r}` cannot be used: {table} is read as series, and the truth of a window is its own "
        "future. Omit `labels` and choose the series with `columns`; add `rows='table'` if each row is one sample; or "
        "give labelled windows as .npz."
    )


def _is_target_name(column: str) -> bool:
    return column.strip().casefold() in ("y", "target", "value", "values")


def _match_time_axes(
    table: TableReader, model: SourceModel, settings: CollectConfig, time_axes: dict[int, int], series_set: SeriesSet
) -> list[int]:
    """Return the axes of `time_axes` that leave as many channels as the data has."""
    matching = [axis for axis, count in time_axes.items() if count == series_set.channel_count]
    output = model.graph.outputs[0]
    output_shape = model.graph.types[output].shape or ()
    # A forecast of [1,4,12] from [1,8,12] shows that there are 12 channels, even if the table has 8 columns.
    repeated_counts = [count for count in time_axes.values() if count in output_shape]
    if len(output_shape) > 2 and repeated_counts and series_set.channel_count not in repeated_counts:
        matching = matching if settings.time_axis is not None else []
    if matching:
        return matching
    shape = model.shapes[model.primary_input]
    expected = " or ".join(map(str, sorted(set(repeated_counts or time_axes.values()))))
    raise InputError(
        f"The input '{model.primary_input}' {format_shape(shape)} takes {expected} channel(s), and {table} has "
        f"{series_set.channel_count} with numbers ({format_name_list(series_set.value_columns, 12)}). Choose them with "
        "`columns`, in the model's order; or set `time_axis`; or add `rows='table'` if each row is one sample."
    )


def _check_inputs(model: SourceModel, length: int) -> None:
    window_size = math.prod(get_item_shape(model, model.primary_input))
    for name in model.shapes:
        is_window_mask = model.is_mask(name) and math.prod(get_item_shape(model, name)) in (window_size, length)
        if name != model.primary_input and not is_window_mask:
            raise InputError(f"A series gives nothing for the input '{name}'. {model.get_missing_input_advice(name)}")


def _split_series(
    table: TableReader, series_set: SeriesSet, sampler: WindowSampler, is_split: bool
) -> tuple[list[Segment], list[Segment]]:
    calibration: list[Segment] = [(series, range(len(series))) for series in series_set.series]
    holdout: list[Segment] = []
    if is_split:
        calibration, holdout = split_by_time(series_set, sampler.span)
    if not sampler.create_dataset(calibration).count or (is_split and not holdout):
        raise InputError(
            f"The longest series of {table} has {max(map(len, series_set.series)):,} rows of data. One window takes "
            f"{sampler.span:,} ({sampler.length} and a future of {sampler.horizon}), and calibration and held-out "
            f"windows need {2 * sampler.span:,} so as not to overlap. Give a longer series."
        )
    return calibration, holdout


def _select_unshared_segments(
    eval_table: TableReader, series_set: SeriesSet, eval_set: SeriesSet, sampler: WindowSampler, findings: list[Finding]
) -> list[Segment]:
    """Return the parts of `eval_set` that do not occur in `series_set`."""
    if eval_set.channel_count != series_set.channel_count:
        raise InputError(
            f"`eval_data` {eval_table} has numbers in {eval_set.channel_count} channel(s), but `data` has "
            f"{series_set.channel_count}. Give both files the same channels."
        )
    index = OverlapIndex(series_set.series)
    segments = [(series, steps) for series in eval_set.series for steps in index.find_unshared_ranges(series)]
    shared_count = sum(map(len, eval_set.series)) - sum(len(steps) for _, steps in segments)
    if not sampler.create_dataset(segments).count:
        if max(map(len, eval_set.series)) < sampler.span:
            raise InputError(f"`eval_data` {eval_table} has no series of {sampler.span:,} steps. Give a longer one.")
        raise InputError(
            f"{eval_table} shares {shared_count:,} steps with the calibration data, so it is not held out: no window "
            f"of {sampler.span:,} steps remains. Give later rows only, or omit `eval_data` to split one file by time."
        )
    if shared_count:
        message = f"{shared_count:,} step(s) also occur in `data`, so no held-out window contains them."
        findings.append(create_finding("note", "rows-shared", eval_table.path.name, message))
    return segments


def _describe_split(series_set: SeriesSet, span: int, is_split: bool) -> str:
    step_count = series_set.step_count
    if not is_split:
        return f"calibration from steps 0 to {step_count}"
    if not series_set.has_shared_time_index:
        return "calibration from the first 60% of each series, held-out from the last 30%; short series go whole"
    calibration_end, holdout_start = compute_split_steps(step_count, span)
    return f"calibration from steps 0 to {calibration_end}, held-out from {holdout_start} to {step_count}"
