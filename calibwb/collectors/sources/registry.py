"""Select the reader for `data` and `eval_data`, and label their samples alike."""

import logging
import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from calibwb.collectors.dataset import DataSource, IndexedDataset, RawSource, load_first_sample
from calibwb.collectors.detection_source import is_detection, open_detection_source
from calibwb.collectors.labels import ground_truth
from calibwb.collectors.labels.class_numbering import number_classes
from calibwb.collectors.preprocessing.pipeline import SamplePreprocessor
from calibwb.collectors.source_model import SourceModel
from calibwb.collectors.sources import files, huggingface, iterables
from calibwb.collectors.sources.tabular import is_table, open_table_dataset, open_table_source
from calibwb.collectors.speech.source import open_speech_source
from calibwb.common.errors import InputError
from calibwb.samples.sample_store import Sample

logger = logging.getLogger(__name__)

Predicate = Callable[[Any, SamplePreprocessor], bool]
Reader = Callable[[Any, SamplePreprocessor, Path], RawSource]


def _is_text_lines(path: Path, preprocessor: SamplePreprocessor) -> bool:
    return path.suffix.lower() == ".txt" and bool(preprocessor.settings.tokenizer)


def _open_table_rows(data: Any, preprocessor: SamplePreprocessor, temp_directory: Path) -> RawSource:
    return RawSource(open_table_dataset(data, preprocessor, temp_directory))


# The first reader whose predicate holds is used. A path reaches them as a Path.
READERS: list[tuple[Predicate, Reader]] = [
    (lambda data, _: huggingface.is_hub_dataset(data), huggingface.open_hub_dataset),
    (
        lambda data, preprocessor: isinstance(data, Path) and bool(preprocessor.settings.from_target),
        files.open_vendor_set,
    ),
    (is_table, _open_table_rows),
    (lambda data, _: not isinstance(data, Path), iterables.open_python_data),
    (_is_text_lines, iterables.open_text_lines),
    (lambda path, _: True, files.open_files),
]


def open_source(data: Any, eval_data: Any, preprocessor: SamplePreprocessor, temp_directory: Path) -> DataSource:
    """Return the candidates in `data` and, if given, the held-out ones in `eval_data`."""
    data = resolve_data_path(data)
    eval_data = resolve_data_path(eval_data)
    settings = preprocessor.settings
    if settings.task == "transcription":
        return open_speech_source(data, eval_data, preprocessor, temp_directory, _open_raw_source)
    is_holdout_table = is_table(data if eval_data is None else eval_data, preprocessor)
    if is_table(data, preprocessor) and is_holdout_table and not settings.from_target and not is_detection(settings):
        source = open_table_source(data, eval_data, preprocessor, temp_directory)
        return replace(source, model=_resolve_shapes(preprocessor.model, source.dataset))
    raw_sources = [_open_raw_source(data, preprocessor, temp_directory)]
    if eval_data is not None:
        eval_preprocessor = preprocessor
        if raw_sources[0].sample_rate and not settings.preprocessor:
            eval_settings = settings.replace(sample_rate=raw_sources[0].sample_rate)
            eval_preprocessor = SamplePreprocessor(preprocessor.model, eval_settings, preprocessor.transform)
        raw_sources.append(_open_raw_source(eval_data, eval_preprocessor, temp_directory))
    model = _resolve_shapes(preprocessor.model, raw_sources[0].dataset)
    if is_detection(settings):
        return open_detection_source(raw_sources, model, preprocessor)
    datasets = number_classes(raw_sources, model, settings)
    if settings.labels_file:
        # Labels listed in order can belong to only one source: the held-out one, where they count.
        datasets[-1] = _apply_labels_file(
            replace(raw_sources[-1], dataset=datasets[-1]), settings.labels_file, preprocessor, temp_directory
        )
    elif settings.labels and not is_holdout_table:
        _check_label_key(datasets[-1], settings.labels)
    return DataSource(
        datasets[0],
        None if eval_data is None else datasets[1],
        preprocessing=datasets[-1].preprocessing | datasets[0].preprocessing,
        findings=[item for dataset in datasets for item in dataset.findings],
        model=model,
    )


def resolve_data_path(data: Any) -> Any:
    """Return `data` as a Path if it names a file or directory, which must exist."""
    if not isinstance(data, str | Path) or str(data).startswith("hf://"):
        return data
    if not data or not os.path.exists(data):  # noqa: PTH110 (Path.exists raises for a name that is too long)
        raise InputError(f"The path {data} does not exist. Give a file, a directory or an hf:// data set.")
    return Path(data)


def _open_raw_source(data: Any, preprocessor: SamplePreprocessor, temp_directory: Path) -> RawSource:
    reader = next(reader for applies, reader in READERS if applies(data, preprocessor))
    logger.info("Reading the data with %s", reader.__name__)
    return reader(data, preprocessor, temp_directory)


def _resolve_shapes(model: SourceModel, dataset: IndexedDataset) -> SourceModel:
    """Fix dynamic dimensions to those of the first sample. The sampler refuses a sample that differs from it."""
    sample = None if model.is_static else load_first_sample(dataset)
    if sample is None:
        return model
    shapes = {name: array.shape for name, array in sample.inputs.items()}
    if model.batch_size > 1:
        shapes = {name: (model.batch_size, *shape[1:]) for name, shape in shapes.items()}
    logger.info("The first sample fixes the dynamic input shapes to %s", shapes)
    return model.with_shapes(shapes)


def _apply_labels_file(
    raw_source: RawSource, path: Path, preprocessor: SamplePreprocessor, temp_directory: Path
) -> IndexedDataset:
    dataset = raw_source.dataset
    item_indices = raw_source.item_indices
    if item_indices is None:
        return ground_truth.attach_label_file(dataset, path, raw_source.files, preprocessor, temp_directory)
    # The file has one label per item, so it labels a dataset of the items, which needs no inputs.
    unlabelled_items = IndexedDataset(raw_source.item_count, lambda _: Sample({}, ""))
    items = ground_truth.attach_label_file(unlabelled_items, path, raw_source.files, preprocessor, temp_directory)
    return replace(
        dataset, load=lambda index: replace(dataset.load(index), truth=items.load(item_indices[index]).truth)
    )


def _check_label_key(dataset: IndexedDataset, key: str) -> None:
    sample = load_first_sample(dataset)
    if sample and sample.preprocessing.get("labels") != key:
        raise InputError(
            f"`labels={key!r}` is neither an existing file nor a key of {sample.origin}, other than a model input. "
            "Give a table, a .npy file or a directory of masks, or the key that holds the labels."
        )
