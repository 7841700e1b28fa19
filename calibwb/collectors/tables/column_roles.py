"""Decide which columns of a table of samples are the model's features and which are its labels."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from calibwb.collectors.config import CollectConfig
from calibwb.collectors.labels.ground_truth import ClassIndex, get_class_count
from calibwb.collectors.preprocessing.pipeline import LABEL_NAMES, SamplePreprocessor
from calibwb.collectors.series.sliding_windows import get_item_shape
from calibwb.collectors.source_model import SourceModel
from calibwb.collectors.tables import identifier_columns
from calibwb.collectors.tables.reader import CategoryEncoder, TableReader
from calibwb.common.errors import InputError
from calibwb.common.formatting import format_name_list

logger = logging.getLogger(__name__)

_TRIAL_ROWS = 96
_MAX_TRIAL_COLUMNS = 32
# The skill (1 for a perfect prediction, 0 for a constant one) from which the FP32 model predicts a column.
_MIN_SKILL = 0.4


@dataclass(frozen=True)
class ColumnRoles:
    """The feature columns in the model's order, and the label columns, of which there may be none."""

    features: list[str]
    labels: list[str]


def get_input_width(model: SourceModel) -> int:
    return math.prod(get_item_shape(model, model.primary_input))


def has_integer_input(model: SourceModel) -> bool:
    return model.original_graph.get_dtype(model.primary_input) in (np.int32, np.int64)


def has_input_columns(table: TableReader, model: SourceModel) -> bool:
    """Return whether the column named after the primary input holds one whole sample in each row."""
    name = model.primary_input
    if name not in table.names:
        return False
    if name not in table.numeric and name not in table.lists:
        return name not in table.temporal
    if name in table.lists and (not model.is_static or has_integer_input(model)):
        return True
    return table.count_values(name) == get_input_width(model)


def find_label_columns(table: TableReader, settings: CollectConfig) -> list[str]:
    """Return the columns that `labels` names, or else the one with a conventional name."""
    if settings.labels and not settings.labels_file:
        names = [settings.labels] if table.find_column([settings.labels]) else settings.labels.split(",")
        return [table.get_column(name) for name in names]
    features = {table.find_column([name]) for name in settings.columns}
    # Beside x and z, y is a coordinate.
    is_coordinate = table.find_column(["x"]) in table.numeric and table.find_column(["z"]) in table.numeric
    named = (table.find_column([name]) for name in LABEL_NAMES if name != "y" or not is_coordinate)
    return [name for name in named if name and name not in features][:1]


def fits_input(table: TableReader, model: SourceModel, settings: CollectConfig) -> bool:
    """Return whether a row has the model's input width, with at most one spare column."""
    width = get_input_width(model)
    if settings.columns:
        return _count_values(table, [table.get_column(name) for name in settings.columns]) == width
    # The label column may be in `eval_data` alone.
    has_labels = not settings.labels or settings.labels_file or table.find_column(settings.labels.split(","))
    labels = find_label_columns(table, settings) if has_labels else []
    candidates = [name for name in _find_candidates(table, settings, width) if name not in labels]
    if any(table.count_values(name) == width for name in table.lists):
        return True
    counts = (_count_values(table, names) for names in (candidates, _remove_metadata(table, candidates)))
    return any(count - width in (0, 1) for count in counts)


def assign_roles(table: TableReader, preprocessor: SamplePreprocessor, labels: list[str]) -> ColumnRoles:
    """Return the roles that names, shapes and FP32 outputs support, given the `labels` known by name."""
    settings = preprocessor.settings
    model = preprocessor.model
    if other_inputs := [name for name in model.dims if name != model.primary_input]:
        advice = model.get_missing_input_advice(other_inputs[0])
        raise InputError(f"{table} has no column for the model's input '{other_inputs[0]}'. {advice}")
    width = get_input_width(model)
    if settings.columns:
        features = [table.get_column(name) for name in settings.columns]
        for name in features:
            if name not in table.numeric and name not in table.lists and not table.is_boolean(name):
                raise InputError(f"{table}: '{name}' of `columns` does not hold numbers. Encode it, or leave it out.")
        if _count_values(table, features) != width:
            raise _create_width_error(table, features, width)
        return ColumnRoles(features, labels)
    is_explicit = bool(settings.labels and not settings.labels_file)
    all_candidates = _find_candidates(table, settings, width)
    vectors = [name for name in table.lists if table.count_values(name) == width]
    if len(vectors) == 1 and not is_explicit:
        labels = [name for name in labels if name not in vectors]
    candidates = [name for name in all_candidates if name not in labels]
    vectors = [name for name in vectors if name not in labels]
    subsets = [candidates, _remove_metadata(table, candidates), *([vectors] if len(vectors) == 1 else [])]
    options = [ColumnRoles(names, labels) for names in subsets if _count_values(table, names) == width][:1]
    if not is_explicit:
        alternatives = _list_alternatives(table, preprocessor, all_candidates, options)
        if alternatives and (roles := _select_by_evidence(table, preprocessor, options, alternatives)):
            return roles
    if not options:
        raise _create_width_error(table, candidates, width)
    return options[0]


def _create_width_error(table: TableReader, names: Sequence[str], width: int) -> InputError:
    return InputError(
        f"The model takes {width} values per row, and {table} has {_count_values(table, names)} in its columns of "
        f"numbers ({format_name_list(names, 8) or 'none'}). Name the label column with `labels`, or the "
        "inputs with `columns`; "
        "or add `rows='series'` if the table holds series."
    )


def _count_values(table: TableReader, names: Sequence[str]) -> int:
    return sum(table.count_values(name) or 0 for name in names)


def _find_candidates(table: TableReader, settings: CollectConfig, width: int) -> list[str]:
    """Return the columns of numbers that are neither empty nor row identifiers."""
    excluded = set(identifier_columns.find_row_identifiers(table))
    excluded.update(table.get_column(name) for name in (settings.id_column, settings.time_column) if name)
    names = [
        name
        for name in table.names
        if (name in table.numeric or table.is_boolean(name) or (name in table.lists and table.count_values(name)))
        and name not in excluded
        and table.head[name].null_count < len(table.head)
    ]
    if _count_values(table, names) > width:
        counters = identifier_columns.find_leading_counter(table)
        return [name for name in names if name not in counters]
    return names


def _remove_metadata(table: TableReader, names: Sequence[str]) -> list[str]:
    """Remove serial numbers and the columns named as ids, times or labels. A model may take them all the same."""

    def is_metadata(name: str) -> bool:
        is_named = (
            identifier_columns.has_id_name(name)
            or identifier_columns.has_time_name(name)
            or name.casefold() in LABEL_NAMES[:4]
        )
        return (
            is_named
            or identifier_columns.is_serial_number(table, name)
            or identifier_columns.may_be_timestamp(table, name)
        )

    return [name for name in names if not is_metadata(name)]


def _list_alternatives(
    table: TableReader, preprocessor: SamplePreprocessor, candidates: list[str], options: list[ColumnRoles]
) -> list[ColumnRoles]:
    """Return every way in which the spare columns of `candidates`, or a text column, may be the labels."""
    width = get_input_width(preprocessor.model)
    alternatives = []
    for names in dict.fromkeys(map(tuple, (candidates, _remove_metadata(table, candidates)))):
        spare_count = _count_values(table, names) - width
        scalars = [name for name in names if name not in table.lists]
        label_sets = []
        if spare_count == 1:
            tried = scalars if len(scalars) <= _MAX_TRIAL_COLUMNS else [scalars[0], scalars[-1]]
            label_sets = [[name] for name in tried]
        elif 1 < spare_count <= len(scalars):
            label_sets = [scalars[:spare_count], scalars[-spare_count:]]
        alternatives += [ColumnRoles([name for name in names if name not in item], item) for item in label_sets]
    if options and not options[0].labels:
        texts = [name for name in table.text if 2 * len(table.head[name].unique()) <= len(table.head)]
        features = options[0].features
        alternatives += [ColumnRoles(features, [name]) for name in texts[-_MAX_TRIAL_COLUMNS:] if name not in features]
    return [roles for index, roles in enumerate(alternatives) if roles not in (*options, *alternatives[:index])]


def _select_by_evidence(
    table: TableReader, preprocessor: SamplePreprocessor, options: list[ColumnRoles], alternatives: list[ColumnRoles]
) -> ColumnRoles | None:
    """Return the roles whose labels the FP32 model predicts, or whose label alone holds its class indices."""
    named = [roles for roles in options if roles.labels]
    if any(name not in table.numeric for roles in named for name in roles.labels):
        return None
    trial = _LabelTrial(table, preprocessor, [*named, *alternatives])
    if named and trial.compute_skill(named[0]) >= _MIN_SKILL:
        return named[0]
    skills = [trial.compute_skill(roles) for roles in alternatives]
    logger.debug(
        "FP32 skill by label columns: %s",
        [(item.labels, skill) for item, skill in zip(alternatives, skills, strict=True)],
    )
    best, second = sorted([*skills, 0], reverse=True)[:2]
    if best >= _MIN_SKILL and (second < _MIN_SKILL / 2 or 2 * (1 - best) < 1 - second):
        return alternatives[skills.index(best)]
    if options:
        return None
    ends = [roles for roles in (alternatives[0], alternatives[-1]) if trial.has_class_indices(roles.labels)]
    return ends[0] if len(ends) == 1 else None


class _LabelTrial:
    """Scores the FP32 model against candidate labels, on rows spread over the table, which may be sorted by class."""

    def __init__(self, table: TableReader, preprocessor: SamplePreprocessor, candidates: Sequence[ColumnRoles]) -> None:
        self._preprocessor = preprocessor
        self._class_count = get_class_count(preprocessor.model, preprocessor.settings)
        used = dict.fromkeys(name for roles in candidates for name in (*roles.features, *roles.labels))
        category_encoders = {
            name: CategoryEncoder(name) for name in used if name in table.text and not table.is_boolean(name)
        }
        numeric = [name for name in used if name not in category_encoders]
        values, codes = table.spool_columns(numeric, category_encoders, list(category_encoders))
        ends = np.cumsum([table.count_values(name) or 0 for name in numeric])
        self._columns = dict(zip(numeric, np.split(values, ends[:-1], axis=1), strict=True))
        for name, category_encoder in category_encoders.items():
            self._columns[name] = self._encode_classes(list(category_encoder.codes))[codes[name], None]
        self._rows = np.sort(np.random.default_rng(0).choice(len(values), min(_TRIAL_ROWS, len(values)), replace=False))

    def has_class_indices(self, labels: list[str]) -> bool:
        if len(labels) != 1 or self._class_count is None or (self._class_count < 3 and self._get_output_size() == 1):
            return False
        return np.array_equal(np.unique(self._columns[labels[0]]), np.arange(self._class_count))

    def compute_skill(self, roles: ColumnRoles) -> float:
        if len(roles.labels) > 1 and len(roles.labels) != self._get_output_size():
            return 0.0
        inputs, truths = (self._read_rows(names) for names in (roles.features, roles.labels))
        is_complete = np.isfinite(inputs).all(axis=1) & np.isfinite(truths).all(axis=1)
        if is_complete.sum() < 4:
            return 0.0
        try:
            outputs = np.array([self._run_model(row) for row in inputs[is_complete]])
        except InputError:
            # A wrong choice of features may hold values that the model rejects, such as fractions for an index.
            return 0.0
        with np.errstate(all="ignore"):
            return float(np.nan_to_num(_compute_skill(outputs, truths[is_complete].astype(np.float64))))

    def _get_output_size(self) -> int:
        graph = self._preprocessor.model.graph
        return math.prod(graph.types[graph.outputs[0]].shape or ()) // self._preprocessor.model.batch_size

    def _encode_classes(self, names: list[str]) -> np.ndarray:
        try:
            return ClassIndex.from_labels(names, "", self._class_count, self._preprocessor.settings.classes).encode(
                names, ""
            )
        except InputError:
            return np.full(len(names), np.nan, np.float32)

    def _read_rows(self, names: list[str]) -> np.ndarray:
        return np.concatenate([self._columns[name][self._rows] for name in names], axis=1)

    def _run_model(self, row: np.ndarray) -> np.ndarray:
        model = self._preprocessor.model
        shape = get_item_shape(model, model.primary_input)
        inputs = self._preprocessor.preprocess_item(
            row.reshape(shape[1:] if model.batch_size > 1 else shape), "a row"
        ).inputs
        if model.batch_size > 1:
            inputs = {name: np.repeat(array, model.batch_size, axis=0) for name, array in inputs.items()}
        output = np.ravel(model.run(inputs)[model.graph.outputs[0]])
        if output.dtype.kind not in "fiub" or not output.size:
            raise InputError("The model's first output holds no numbers.")
        return output[: max(output.size // model.batch_size, 1)]


def _compute_skill(outputs: np.ndarray, truths: np.ndarray) -> float:
    """Return R squared, or the share of the majority class's errors that the model avoids, whichever applies."""
    classes, indices, counts = np.unique(truths[:, 0], return_inverse=True, return_counts=True)
    matches = []
    skills = [0.0]
    if outputs.shape == truths.shape:
        skills.append(1 - np.mean((outputs - truths) ** 2) / truths.var(axis=0).mean())
    if truths.shape[1] == 1 and outputs.shape[1] > 1:
        matches.append(outputs.argmax(axis=1) == truths[:, 0])
        if len(classes) == outputs.shape[1]:
            matches.append(outputs.argmax(axis=1) == indices)
    elif outputs.shape == truths.shape == (len(truths), 1):
        matches.append(outputs == truths)
        if len(classes) == 2:
            matches += [(outputs[:, 0] > threshold) == indices for threshold in (0, 0.5)]
    majority = counts.max() / counts.sum()
    if majority < 1:
        skills += [(match.mean() - majority) / (1 - majority) for match in matches]
    return float(np.nanmax(skills))
