"""Tables in which each row is one sample: numbers, text or named inputs, with labels."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from calibwb.collectors.dataset import IndexedDataset
from calibwb.collectors.labels import ground_truth
from calibwb.collectors.preprocessing.pipeline import LABEL_NAMES, TEXT_NAMES, SamplePreprocessor, TextPair
from calibwb.collectors.series.sliding_windows import get_item_shape
from calibwb.collectors.sources import media_columns
from calibwb.collectors.tables import column_roles
from calibwb.collectors.tables.column_roles import ColumnRoles
from calibwb.collectors.tables.reader import CategoryEncoder, TableReader
from calibwb.common.errors import InputError, wrap_as_input_error
from calibwb.common.formatting import format_name_list, format_shape
from calibwb.samples.sample_store import Sample

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _RawLabels:
    """`values` has one entry per row: a number, a vector, or an index into `names`."""

    source: str
    values: np.ndarray
    names: list[str] | None = None


def create_row_datasets(tables: Sequence[TableReader], preprocessor: SamplePreprocessor) -> list[IndexedDataset]:
    """Return one dataset for each table. The first table decides the columns; all of them share one class index."""
    settings = preprocessor.settings
    data_table = tables[0]
    is_label_elsewhere = settings.labels and not data_table.find_column([settings.labels]) and len(tables) > 1
    is_eval_only = is_label_elsewhere and tables[-1].find_column([settings.labels or ""])
    label_columns = [] if is_eval_only else column_roles.find_label_columns(data_table, settings)
    has_named_inputs = column_roles.has_input_columns(data_table, preprocessor.model) and not settings.columns
    if media := media_columns.find_media_columns(data_table, preprocessor):
        roles = ColumnRoles(media, label_columns)
        create_dataset = _create_media_dataset
    elif preprocessor.transform or has_named_inputs:
        label_columns = [name for name in label_columns if name not in preprocessor.model.dims or settings.labels]
        roles = ColumnRoles([name for name in data_table.names if name not in label_columns], label_columns)
        create_dataset = _create_record_dataset
    elif _is_text_input(data_table, preprocessor):
        roles = ColumnRoles(_find_text_columns(data_table, preprocessor, label_columns), label_columns)
        create_dataset = _create_text_dataset
    else:
        roles = column_roles.assign_roles(data_table, preprocessor, label_columns)
        create_dataset = _create_feature_dataset
    logger.info("Input columns: %s; label columns: %s", format_name_list(roles.features, 12), roles.labels)
    datasets = []
    raw_labels = []
    for table in tables:
        table_roles = roles if table is data_table else _match_roles(table, roles, preprocessor)
        dataset, table_labels = create_dataset(table, table_roles, preprocessor)
        dataset.preprocessing["columns"] = format_name_list(table_roles.features, 12)
        if create_dataset in (_create_feature_dataset, _create_text_dataset):
            dataset.resolved_settings["columns"] = table_roles.features
        if table_labels and not np.isfinite(table_labels.values).any():
            if settings.labels:
                raise InputError(f"{table_labels.source} is empty. Choose other `labels`, or omit the option.")
            table_labels = None
        if table_labels:
            dataset.preprocessing["labels"] = ", ".join(table_roles.labels)
            _check_label_shape(table_labels, preprocessor)
        datasets.append(dataset)
        raw_labels.append(table_labels)
    return _attach_labels(datasets, raw_labels, preprocessor)


def _is_text_input(table: TableReader, preprocessor: SamplePreprocessor) -> bool:
    if preprocessor.settings.tokenizer:
        return True
    model = preprocessor.model
    if not column_roles.has_integer_input(model):
        return False
    return not model.is_static or not column_roles.fits_input(table, model, preprocessor.settings)


def _find_text_columns(table: TableReader, preprocessor: SamplePreprocessor, label_columns: list[str]) -> list[str]:
    """Return one column of text, or the two of a pair that `columns` names."""
    if len(preprocessor.settings.columns) > 2:
        raise InputError(f"`columns` names {len(preprocessor.settings.columns)} columns. Give one of text, or a pair.")
    if preprocessor.settings.columns:
        return [table.get_column(name) for name in preprocessor.settings.columns]
    named = table.find_column(TEXT_NAMES)
    if named and named not in label_columns:
        return [named]
    lengths = {
        name: np.mean([len(text or "") for text in table.head[name].to_pylist()])
        for name in table.text
        if name not in label_columns
    }
    if not lengths:
        raise InputError(f"{table} has no column of text. Choose one with `columns`, or give token ids as .npz.")
    candidates = [name for name, length in lengths.items() if 2 * length >= max(lengths.values())]
    if len(candidates) > 1:
        raise InputError(
            f"{table} has several columns of text ({format_name_list(candidates)}). Choose with `columns`."
        )
    return candidates


def _match_roles(table: TableReader, roles: ColumnRoles, preprocessor: SamplePreprocessor) -> ColumnRoles:
    """Return `roles`, which are those of `data`, in the column names of the `eval_data` table."""
    matches = {name: table.find_column([name]) for name in roles.features}
    absent = [name for name, column in matches.items() if column is None]
    takes_records = preprocessor.transform or preprocessor.model.primary_input in roles.features
    takes_records = takes_records and not media_columns.find_media_columns(table, preprocessor)
    if absent and not takes_records:
        raise InputError(
            f"`eval_data` {table} lacks the column(s) {format_name_list(absent)} of `data`; it has "
            f"{format_name_list(table.names, 12)}. "
            "Give both files the same column names."
        )
    feature_columns = [column for column in matches.values() if column]
    label_columns = [column for name in roles.labels if (column := table.find_column([name]))]
    if preprocessor.settings.labels or not label_columns or len(label_columns) < len(roles.labels):
        label_columns = column_roles.find_label_columns(table, preprocessor.settings)
        label_columns = [name for name in label_columns if name not in feature_columns or preprocessor.settings.labels]
    if takes_records:
        feature_columns = [name for name in table.names if name not in label_columns]
    return ColumnRoles(feature_columns, label_columns)


def _create_feature_dataset(
    table: TableReader, roles: ColumnRoles, preprocessor: SamplePreprocessor
) -> tuple[IndexedDataset, _RawLabels | None]:
    model = preprocessor.model
    width = column_roles.get_input_width(model)
    values, raw_labels = _spool_rows(table, roles.features, roles.labels, preprocessor)
    if values.shape[1] != width:
        raise InputError(
            f"{table} has {values.shape[1]} values per row in {format_name_list(roles.features)}; expected {width}."
        )
    item_shape = get_item_shape(model, model.primary_input)
    shape = item_shape[1:] if model.batch_size > 1 else item_shape

    def load_row(row: int) -> Sample:
        return preprocessor.preprocess_item(values[row].reshape(shape), f"{table}, data row {row + 1}")

    return IndexedDataset(len(values), load_row), raw_labels


def _create_text_dataset(
    table: TableReader, roles: ColumnRoles, preprocessor: SamplePreprocessor
) -> tuple[IndexedDataset, _RawLabels | None]:
    store = _RowStore(table, roles.features + roles.labels)

    def load_row(row: int) -> Sample:
        record = store.read_row(row)
        texts = [str(record[name] or "").strip() for name in roles.features]
        return preprocessor.preprocess_item(
            TextPair(*texts) if len(texts) == 2 else texts[0], f"{table}, data row {row + 1}"
        )

    return IndexedDataset(store.row_count, load_row), _read_labels(table, roles, preprocessor)


def _create_media_dataset(
    table: TableReader, roles: ColumnRoles, preprocessor: SamplePreprocessor
) -> tuple[IndexedDataset, _RawLabels | None]:
    store = _RowStore(table, roles.features + roles.labels)

    def load_row(row: int) -> Sample:
        origin = f"{table}, data row {row + 1}"
        record = store.read_row(row)
        values = [media_columns.open_media_cell(record[name], table.path.parent, origin) for name in roles.features]
        item = values[0] if len(values) == 1 else dict(zip(preprocessor.model.dims, values, strict=True))
        return preprocessor.preprocess_item(item, origin)

    return IndexedDataset(store.row_count, load_row), _read_labels(table, roles, preprocessor)


def _create_record_dataset(
    table: TableReader, roles: ColumnRoles, preprocessor: SamplePreprocessor
) -> tuple[IndexedDataset, _RawLabels | None]:
    """Read rows as dicts: for a transform, or with a key for each of the model's inputs."""
    store = _RowStore(table, roles.features + roles.labels)
    model = preprocessor.model

    def load_row(row: int) -> Sample:
        origin = f"{table}, data row {row + 1}"
        record = {name: value for name, value in store.read_row(row).items() if name not in roles.labels}
        if preprocessor.transform:
            return preprocessor.preprocess_item(record, origin)
        record = {name: value for name, value in record.items() if name in model.dims or name not in LABEL_NAMES}
        for name in model.dims:
            if name in table.numeric or name in table.lists:
                with wrap_as_input_error(f"{origin}: cannot read '{name}'", "Give numbers, in lists of equal length."):
                    array = np.array(record[name], np.float64)
                shape = get_item_shape(model, name) if model.is_static else array.shape
                record[name] = (array.reshape(shape) if array.size == math.prod(shape) else array).tolist()
        return preprocessor.preprocess_item(record, origin)

    return IndexedDataset(store.row_count, load_row), _read_labels(table, roles, preprocessor)


class _RowStore:
    """Random access to the rows of a table, through one memory-mapped Arrow file for each batch."""

    def __init__(self, table: TableReader, columns: Sequence[str]) -> None:
        self._table = table
        self._paths: list[Path] = []
        self._starts = [0]
        for batch in table.read_batches(columns):
            self._paths.append(table.create_temp_path())
            with pa.ipc.new_file(self._paths[-1], batch.schema) as writer:
                writer.write_batch(batch)
            self._starts.append(self._starts[-1] + len(batch))
        self.row_count = self._starts[-1]

    def read_row(self, row: int) -> dict[str, Any]:
        index = int(np.searchsorted(self._starts, row, side="right")) - 1
        with (
            wrap_as_input_error(f"Cannot read {self._table}, data row {row + 1}", "Correct that row."),
            pa.memory_map(str(self._paths[index])) as file,
        ):
            return dict(pa.ipc.open_file(file).get_batch(0).slice(row - self._starts[index], 1).to_pylist()[0])


def _read_labels(table: TableReader, roles: ColumnRoles, preprocessor: SamplePreprocessor) -> _RawLabels | None:
    return _spool_rows(table, [], roles.labels, preprocessor, roles.features)[1] if roles.labels else None


def _spool_rows(
    table: TableReader,
    feature_columns: list[str],
    label_columns: list[str],
    preprocessor: SamplePreprocessor,
    context: Sequence[str] = (),
) -> tuple[np.ndarray, _RawLabels | None]:
    """Return the feature matrix and the labels. Passes that read the same `context` lose the same totals rows."""
    if preprocessor.settings.labels_file or not label_columns:
        return table.spool_columns(feature_columns, {}, [*label_columns, *context])[0], None
    source = f"{table}, column '{', '.join(label_columns)}'"
    if len(label_columns) == 1 and label_columns[0] in table.text:
        category_encoder = CategoryEncoder(label_columns[0])
        values, codes = table.spool_columns(feature_columns, {"label": category_encoder}, [*label_columns, *context])
        return values, _RawLabels(source, codes["label"], list(category_encoder.codes))
    for name in label_columns:
        if (
            name not in table.numeric
            and not table.is_boolean(name)
            and not (name in table.lists and table.count_values(name))
        ):
            raise InputError(f"{source}: expected class names, numbers or lists of one length. Choose other `labels`.")
    values, _ = table.spool_columns([*feature_columns, *label_columns], {}, context)
    label_width = sum(table.count_values(name) or 0 for name in label_columns)
    label_values = values[:, -1] if label_width == 1 else values[:, -label_width:]
    return values[:, :-label_width], _RawLabels(source, label_values)


def _check_label_shape(raw_labels: _RawLabels, preprocessor: SamplePreprocessor) -> None:
    """A vector of labels must have a value for each element of an output, or for each along all axes but one."""
    if raw_labels.values.ndim == 1 or preprocessor.settings.task == "none" or not preprocessor.model.is_static:
        return
    graph = preprocessor.model.graph
    shapes = [graph.types[name].shape or () for name in graph.outputs]
    sizes = {math.prod(shape) // size for shape in shapes for size in (1, *shape) if size}
    if raw_labels.values.shape[1] * preprocessor.model.batch_size not in sizes:
        raise InputError(
            f"{raw_labels.source} has {raw_labels.values.shape[1]} values per row, which fit no output of the model "
            f"({format_name_list([format_shape(shape) for shape in shapes])}). Choose other `labels`, or add "
            "`task='none'`."
        )


def _attach_labels(
    datasets: list[IndexedDataset], raw_labels: list[_RawLabels | None], preprocessor: SamplePreprocessor
) -> list[IndexedDataset]:
    class_count = ground_truth.get_class_count(preprocessor.model, preprocessor.settings)
    named = [
        item and _convert_to_names(item, max(class_count or 0, len(preprocessor.settings.classes)))
        for item in raw_labels
    ]
    present = [item for item in named if item]
    # Numbers are values, not class names, if any table has too many of them.
    if not preprocessor.settings.classes and any(item.names is None for item in present):
        named = raw_labels
        present = [item for item in raw_labels if item]
        class_count = None
    if not present:
        return datasets
    names = [name for item in present for name in item.names or ()]
    class_index = ground_truth.ClassIndex.from_labels(
        names, present[0].source, class_count, preprocessor.settings.classes
    )
    labelled = []
    for dataset, item in zip(datasets, named, strict=True):
        if item and item.names is not None:
            dataset = ground_truth.attach_truths(dataset, class_index.encode(item.names, item.source)[item.values])
        elif item and class_index.names:
            raise InputError(
                f"{item.source} holds numbers that are not the classes {format_name_list(class_index.names, 8)}."
            )
        elif item:
            dataset = ground_truth.attach_truths(dataset, item.values)
        if item and class_index.names:
            dataset.preprocessing["classes"] = format_name_list(class_index.names, 12)
            dataset.resolved_settings["classes"] = list(class_index.names)
        labelled.append(dataset)
    return labelled


def _convert_to_names(raw_labels: _RawLabels, class_count: int) -> _RawLabels:
    """Return numeric labels as class names, if they have at most `class_count` distinct values."""
    if raw_labels.names is not None or raw_labels.values.ndim > 1:
        return raw_labels
    distinct, codes = np.unique(raw_labels.values, return_inverse=True)
    if np.isfinite(distinct).sum() > class_count:
        return raw_labels
    return replace(raw_labels, values=codes, names=[str(value) for value in distinct])
