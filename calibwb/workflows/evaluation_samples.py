"""Read new data into samples with the preprocessing that a study was collected with."""

import logging
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from calibwb.collectors.config import DEFAULT_SAMPLES, MAX_SAMPLES, CollectConfig
from calibwb.collectors.dataset import DataSource
from calibwb.collectors.preprocessing.pipeline import SamplePreprocessor
from calibwb.collectors.sampling import Sampler
from calibwb.collectors.series.column_series import TimeSeries
from calibwb.collectors.series.sliding_windows import WindowSampler
from calibwb.collectors.series.source import read_series
from calibwb.collectors.sources import tabular
from calibwb.collectors.sources.registry import open_source, resolve_data_path
from calibwb.collectors.stored_model import StoredModel
from calibwb.collectors.streams.evaluation_sampler import EvaluationStreamSampler
from calibwb.collectors.tables.reader import TableReader
from calibwb.collectors.task_inference import infer_task
from calibwb.common.errors import InputError
from calibwb.common.findings import Finding, create_finding
from calibwb.common.formatting import format_name_list
from calibwb.common.plugins import load_user_function
from calibwb.graph import cost_model
from calibwb.metrics.tasks import TaskSpec
from calibwb.samples.sample_store import Sample, SampleStore
from calibwb.study.paths import StudyPaths
from calibwb.study.storage import Study

logger = logging.getLogger(__name__)

_DEFAULT_WINDOWS = 512
_DEFAULT_FRAMES = 32768
# Other samples are read up to this count, this many input values and this many operations.
_MAX_DEFAULT_SAMPLES = 16384
_MAX_DEFAULT_VALUES = 2**25
_MAX_DEFAULT_FLOPS = 10**12
# The entries of the preprocessing that must not depend on the data.
_FROZEN_KEYS = ("resize", "color", "mean", "std", "audio")


@dataclass(frozen=True)
class ReadOptions:
    """The parameters of `evaluate` that concern the data."""

    labels: str | Path | None
    samples: int | None
    columns: Sequence[str] | str | None
    classes: Sequence[str] | str | None
    split: str | None
    transform: str | Callable[[Any], Any] | None


@dataclass(frozen=True)
class NewSamples:
    """The stored samples, and the study's task with `has_truth` set by their labels. Series have `columns`."""

    store: SampleStore
    task: TaskSpec
    findings: list[Finding]
    columns: Sequence[str] = ()


def read_new_samples(
    study: Study, model: StoredModel, data: Any, options: ReadOptions, paths: StudyPaths
) -> NewSamples:
    """Write the samples of `data` to `paths.holdout`. `paths.root` is a temporary directory."""
    data = resolve_data_path(data)
    preprocessor = SamplePreprocessor(model, _freeze_settings(study, options), _load_transform(study, options))
    task = study.manifest.task
    if task.span is None:
        if tabular.is_table(data, preprocessor) and "columns" in study.manifest.resolved_settings:
            table = tabular.open_table(data, None, preprocessor, paths.root)
            settings = _match_table_columns(study, table, preprocessor.settings, options)
            preprocessor = SamplePreprocessor(model, settings, preprocessor.transform)
        return _read_independent_samples(study, data, preprocessor, paths, bool(options.labels))
    if options.labels:
        raise InputError("The truth of a series is its own future, and a stream is scored against FP32. Omit `labels`.")
    if tabular.is_table(data, preprocessor) and not preprocessor.transform and not options.columns:
        columns = _match_series_columns(study, model, tabular.open_table(data, None, preprocessor, paths.root))
        preprocessor = SamplePreprocessor(model, preprocessor.settings.replace(columns=columns), None)
    if not study.manifest.settings.state:
        return _read_windows(study, data, preprocessor, paths)
    sampler = EvaluationStreamSampler(data, preprocessor, paths.root, options.samples or _DEFAULT_FRAMES)
    return NewSamples(sampler.write_frames(paths.holdout), task, sampler.list_findings(), preprocessor.settings.columns)


def _freeze_settings(study: Study, options: ReadOptions) -> CollectConfig:
    """Return the study's settings, with those that `collect` inferred from its data made explicit."""
    manifest = study.manifest
    task = manifest.task
    values: dict[str, Any] = manifest.settings.model_dump() | manifest.resolved_settings
    values |= {"sampling": "random", "holdout": 0, "from_target": None, "samples": options.samples}
    values["rows"] = "table" if task.span is None else "series"
    if task.span is not None:
        # The columns are matched by name, since a set of univariate series may change.
        values["columns"] = []
        values["time_axis"] = task.time_axis
    if manifest.settings.labels != manifest.preprocessing.get("labels") or task.span is not None:
        # A file of labels belongs to the old samples.
        values["labels"] = None
    if task.detection:
        values |= {"decoder": task.detection.decoder, "classes": task.detection.class_names}
    if match := re.match(r"mono at (\d+) Hz", manifest.preprocessing.get("audio", "")):
        values["sample_rate"] = int(match[1])
    if match := re.search(r"every (\d+)", manifest.preprocessing.get("frames", "")):
        values["stride"] = int(match[1])
    for name in ("tokenizer", "preprocessor"):
        if values[name] and (path := _find_collected_path(study, values[name])):
            values[name] = str(path)
    given = {"labels": options.labels and str(options.labels), "columns": options.columns, "classes": options.classes}
    given["split"] = options.split
    return CollectConfig.parse(values | {name: value for name, value in given.items() if value}, "The settings")


def _find_collected_path(study: Study, name: str) -> Path | None:
    """`name` is relative to the working directory of `collect`, which is usually this one or contains the study."""
    candidates = (directory / name for directory in (Path(), *study.path.resolve().parents))
    return next(filter(Path.exists, candidates), None)


def _load_transform(study: Study, options: ReadOptions) -> Callable[[Any], Any] | None:
    if callable(options.transform):
        return options.transform
    if options.transform:
        return load_user_function(options.transform)
    spec = study.manifest.settings.transform or study.manifest.preprocessing.get("transform")
    if not spec:
        return None
    file, _, function = spec.rpartition(":")
    path = _find_collected_path(study, file) if file else None
    if path is None:
        raise InputError(f"The study was collected with the transform '{spec}', which is not here. Give `transform`.")
    return load_user_function(f"{path}:{function}")


def _match_table_columns(
    study: Study, table: TableReader, settings: CollectConfig, options: ReadOptions
) -> CollectConfig:
    """Return `settings` with the study's label columns, if `table` has them."""
    is_headerless = table.names == [str(number + 1) for number in range(len(table.names))]
    if is_headerless and len(table.names) == len(settings.columns) and not options.columns:
        # Without the label column, the features have other numbers.
        return settings.replace(columns=table.names, labels=options.labels and settings.labels)
    absent_names = [name for name in settings.columns if table.find_column([name]) is None]
    if absent_names and not options.columns:
        raise _make_missing_columns_error(table, absent_names)
    if options.labels:
        return settings
    text = study.manifest.preprocessing.get("labels", "")
    names = [text] if table.find_column([text]) else text.split(", ")
    return settings.replace(labels=",".join(names) if all(table.find_column([name]) for name in names) else None)


def _match_series_columns(study: Study, model: StoredModel, table: TableReader) -> list[str]:
    """Return the study's series columns in `table`. Univariate series are independent, so any may be absent."""
    text = study.manifest.preprocessing.get("columns", "")
    for name in table.names:
        # The names are joined by commas, and may contain commas.
        text = text.replace(name, name.replace(",", "\0"))
    names = [name.replace("\0", ",") for name in text.split(", ")]
    matches = {name: table.find_column([name]) for name in names}
    shape = model.shapes[model.primary_input]
    time_axis = study.manifest.task.time_axis
    channel_count = math.prod(shape) // (model.batch_size * (1 if time_axis is None else shape[time_axis]))
    absent_names = [name for name, column in matches.items() if column is None]
    # A single series is unambiguous under any name only in a table that has nothing else but its times.
    is_unambiguous = not text or (len(names) == 1 and len(table.names) <= 2)
    if absent_names and channel_count == len(names) and not is_unambiguous:
        raise _make_missing_columns_error(table, absent_names)
    return [column for column in matches.values() if column]


def _make_missing_columns_error(table: TableReader, absent_names: list[str]) -> InputError:
    return InputError(
        f"{table} lacks the study's column(s) {format_name_list(absent_names)}; it has "
        f"{format_name_list(table.names, 12)}. If they were renamed, give `columns` in the model's order."
    )


def _read_windows(study: Study, data: Any, preprocessor: SamplePreprocessor, paths: StudyPaths) -> NewSamples:
    """Windows cover every step, and reach the last one. Those whose future is not complete yet have no truth."""
    manifest = study.manifest
    task = manifest.task
    model = preprocessor.model
    settings = preprocessor.settings
    assert task.span is not None and task.time_axis is not None
    if not tabular.is_table(data, preprocessor):
        raise InputError("The study's samples are windows of series. Give `data` as a table file or a DataFrame.")
    length = model.shapes[model.primary_input][task.time_axis]
    channel_count = math.prod(model.shapes[model.primary_input]) // (length * model.batch_size)
    table = tabular.open_table(data, None, preprocessor, paths.root)
    for name in settings.columns:
        table.get_column(name)
    series_set = read_series(table, model, settings, [channel_count])
    if series_set.channel_count != channel_count:
        raise InputError(
            f"{table} has numbers in {series_set.channel_count} channel(s), and the model takes {channel_count}. "
            "Choose them with `columns`, in the model's order."
        )
    is_normalized = manifest.preprocessing.get("normalize") == "window"
    sampler = WindowSampler(model, task.time_axis, task.span - length, normalize=is_normalized)
    windows = _select_windows(series_set.series, length, settings)
    if not windows:
        raise InputError(
            f"The longest series of {table} has {max(map(len, series_set.series)):,} steps, and the model reads "
            f"{length:,}. Include the rows before this period."
        )

    def load_window(index: int) -> Sample:
        series, first_step = windows[index]
        if first_step + sampler.span <= len(series):
            return sampler.cut_window(series, first_step)
        truth = np.full((sampler.horizon, channel_count), np.nan, np.float32)
        return replace(context_sampler.cut_window(series, first_step), truth=truth)

    context_sampler = replace(sampler, horizon=0)
    dataset = replace(sampler.create_dataset([]), count=len(windows), load=load_window)
    store, findings = _write_samples(
        DataSource(dataset), settings.replace(samples=len(windows)), model.batch_size, paths
    )
    has_truth = task.has_truth and any(first_step + sampler.span <= len(series) for series, first_step in windows)
    if task.has_truth and not has_truth:
        message = f"No series has the {sampler.span:,} steps of a window and its future, so INT8 is compared with FP32."
        findings.append(create_finding("note", "no-labels", "", message))
    return NewSamples(
        store, task.replace(has_truth=has_truth), [*series_set.findings, *findings], series_set.value_columns
    )


def _select_windows(all_series: list[TimeSeries], length: int, settings: CollectConfig) -> list[tuple[TimeSeries, int]]:
    """Return evenly spaced windows of each series. Without `settings.samples`, they leave out no step."""
    usable_series = [series for series in all_series if len(series) >= length]
    starts = [range(0, len(series) - length + 1, settings.stride) for series in usable_series]
    fraction = min((settings.samples or _DEFAULT_WINDOWS) / max(sum(map(len, starts)), 1), 1)
    windows = []
    for series, options in zip(usable_series, starts, strict=True):
        count = math.ceil(fraction * len(options))
        if not settings.samples:
            count = min(max(count, math.ceil(len(series) / length) + 1), len(options))
        positions = np.linspace(len(options) - 1, 0, count).round().astype(int)
        windows += [(series, options[position]) for position in positions[::-1]]
    count = min(settings.samples or MAX_SAMPLES, len(windows))
    return [windows[index * len(windows) // count] for index in range(count)]


def _read_independent_samples(
    study: Study, data: Any, preprocessor: SamplePreprocessor, paths: StudyPaths, labels_are_given: bool
) -> NewSamples:
    model = preprocessor.model
    settings = preprocessor.settings
    task = study.manifest.task
    findings = []
    try:
        source = open_source(data, None, preprocessor, paths.root)
        may_have_labels = True
    except InputError as error:
        if labels_are_given or not (settings.labels or settings.classes or settings.task == "classification"):
            raise
        if not isinstance(data, Path | str) and not hasattr(data, "__len__"):
            raise
        logger.info("Reading the data without labels, after: %s", error)
        unlabelled_settings = settings.replace(labels=None, classes=[], task="none" if settings.classes else None)
        source = open_source(
            data, None, SamplePreprocessor(model, unlabelled_settings, preprocessor.transform), paths.root
        )
        may_have_labels = False
        # A table keeps `labels` only if it has that column. Other data may simply have no labels.
        has_label_column = settings.labels and tabular.is_table(data, preprocessor)
        message = f"The labels were not read: {error}"
        findings.append(create_finding("warning" if has_label_column else "note", "labels-unread", "", message))
    if source.dataset.count < 1:
        raise InputError("`data` has no samples. Give a source that is not empty.")
    sample_count = settings.samples or _choose_sample_count(study)
    store, sampler_findings = _write_samples(
        source, settings.replace(samples=sample_count), model.batch_size, paths, study
    )
    findings += [*source.findings, *sampler_findings]
    if source.dataset.count > sample_count * model.batch_size:
        message = f"A random {sample_count * model.batch_size:,} of the {source.dataset.count:,} items were evaluated."
        findings.append(create_finding("note", "samples-drawn", "", message, "For more, raise `samples`."))

    has_labels = may_have_labels and not source.task and any(entry.truth for entry in store.entries)
    if source.task and source.task.has_truth:
        return NewSamples(store, task.replace(has_truth=True), findings)
    if labels_are_given and not task.has_truth:
        labelled_task, task_findings = infer_task(model.graph, model.run, settings, store, store)
        return NewSamples(store, labelled_task, findings + task_findings)
    if task.has_truth and has_labels:
        _check_label_sizes(study, store)
    elif task.has_truth:
        message = "The data has no labels, so INT8 is compared with FP32 only."
        findings.append(create_finding("note", "no-labels", "", message, "If there are any, give `labels`."))
    return NewSamples(store, task.replace(has_truth=task.has_truth and has_labels), findings)


def _choose_sample_count(study: Study) -> int:
    graph = study.graph
    flops = sum(cost_model.count_flops(graph, node) for node in graph.nodes)
    value_count = sum(map(graph.get_size, graph.inputs))
    affordable_count = min(_MAX_DEFAULT_FLOPS // max(flops, 1), _MAX_DEFAULT_VALUES // max(value_count, 1))
    return max(min(affordable_count, _MAX_DEFAULT_SAMPLES), DEFAULT_SAMPLES, study.manifest.holdout)


def _write_samples(
    source: DataSource, settings: CollectConfig, batch_size: int, paths: StudyPaths, study: Study | None = None
) -> tuple[SampleStore, list[Finding]]:
    """With `study`, raise InputError unless the samples had its preprocessing."""
    sampler = Sampler(source, settings, batch_size)
    store = SampleStore.write(paths.holdout, sampler.draw_calibration(set()))
    if not len(store):
        reasons = " ".join(finding.message for finding in sampler.list_findings())
        raise InputError(f"`data` has no usable sample. {reasons}")
    if study:
        _check_preprocessing(study, sampler.get_preprocessing(), settings)
    return store, sampler.list_findings()


def _check_preprocessing(study: Study, actual: dict[str, str], settings: CollectConfig) -> None:
    expected = study.manifest.preprocessing
    # A study of an earlier release has only a description of the columns and classes that it inferred.
    inferred_keys = [key for key in ("columns", "classes") if not getattr(settings, key)]
    for key in (*_FROZEN_KEYS, *inferred_keys):
        if key in expected and key in actual and expected[key] != actual[key] and "transform" not in expected:
            advice = f"Give the study's with `{key}`." if key in inferred_keys else "Give data of the same kind."
            raise InputError(
                f"The data was read with {key} {actual[key]}, and the study with {expected[key]}. {advice}"
            )


def _check_label_sizes(study: Study, store: SampleStore) -> None:
    expected_size = next(math.prod(entry.truth[1]) for entry in study.holdout.entries if entry.truth)
    for entry in store.entries:
        size = math.prod(entry.truth[1]) if entry.truth else 0
        if size != expected_size:
            raise InputError(
                f"{entry.origin} has {size} label value(s), and the study's samples have {expected_size}. "
                "Label every sample in that way, or none."
            )
