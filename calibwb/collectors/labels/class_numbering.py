"""Number the class names of `data` and `eval_data` with one index."""

from collections.abc import Sequence
from dataclasses import replace

from calibwb.collectors.config import CollectConfig
from calibwb.collectors.dataset import IndexedDataset, RawSource
from calibwb.collectors.labels.ground_truth import ClassIndex, get_class_count, normalize_class_name
from calibwb.collectors.source_model import SourceModel
from calibwb.common.errors import InputError
from calibwb.common.findings import create_finding
from calibwb.common.formatting import format_name_list
from calibwb.samples.sample_store import Sample

_SOURCE_PARAMETERS = ("`data`", "`eval_data`")


def number_classes(
    raw_sources: Sequence[RawSource], model: SourceModel, settings: CollectConfig
) -> list[IndexedDataset]:
    """Return the datasets of `raw_sources`, with each `Sample.class_name` replaced by its class index.

    Names that do not match the model's classes raise InputError if an option asks for labels. Otherwise they only
    stratify, since a directory's name need not be a label.
    """
    names = sorted({name for raw_source in raw_sources for name in raw_source.class_names})
    unlabelled_datasets = [_remove_class_names(raw_source.dataset) for raw_source in raw_sources]
    # A labels file replaces the names of the held-out source, and may number the classes differently.
    if not names or (settings.labels_file and not settings.classes):
        return unlabelled_datasets
    if len(names) == 1 and not _requires_labels(settings):
        return unlabelled_datasets
    if index := _find_eval_only_index(raw_sources, model, settings):
        return [unlabelled_datasets[0], _encode_class_names(raw_sources[1], index, _SOURCE_PARAMETERS[1])]
    try:
        index = _create_class_index(raw_sources, model, settings)
    except InputError:
        if _requires_labels(settings):
            raise
        message = (
            f"The {len(names)} class or directory names ({format_name_list(names)}) are not as many as the "
            "model's classes, "
            "so they are not labels."
        )
        advice = "List the model's classes in order with `classes`, or give labels with `labels=FILE`."
        unlabelled_datasets[0].findings.append(create_finding("note", "folders-not-labels", "", message, advice))
        return unlabelled_datasets
    return [
        _encode_class_names(raw_source, index, source)
        for raw_source, source in zip(raw_sources, _SOURCE_PARAMETERS, strict=False)
    ]


def _requires_labels(settings: CollectConfig) -> bool:
    return bool(settings.classes or settings.labels or settings.task == "classification")


def _find_eval_only_index(
    raw_sources: Sequence[RawSource], model: SourceModel, settings: CollectConfig
) -> ClassIndex | None:
    """Return the classes of `eval_data` if the names of `data`, such as cameras or dates, are none of them."""
    if len(raw_sources) == 1 or not raw_sources[1].class_names:
        return None
    try:
        index = _create_class_index(raw_sources[1:], model, settings)
    except InputError:
        return None
    data_keys = set(map(normalize_class_name, raw_sources[0].class_names))
    is_complete = get_class_count(model, settings.replace(task=None)) == len(index.names)
    return index if is_complete and data_keys.isdisjoint(map(normalize_class_name, index.names)) else None


def _create_class_index(raw_sources: Sequence[RawSource], model: SourceModel, settings: CollectConfig) -> ClassIndex:
    """Take the classes of the first source if it has all of the model's, and else those of all `raw_sources`."""
    class_count = get_class_count(model, settings)
    if settings.classes:
        return ClassIndex.from_labels((), "The data", class_count, settings.classes)
    candidate_counts = _list_class_counts(model, settings)
    first = next(raw_source for raw_source in raw_sources if raw_source.class_names)
    if first.has_class_order and (class_count is None or len(first.class_names) == class_count):
        return ClassIndex(tuple(first.class_names))
    all_names = [name for raw_source in raw_sources for name in raw_source.class_names]
    for names in (first.class_names, all_names):
        name_count = len(set(map(normalize_class_name, names)))
        if name_count in candidate_counts:
            return ClassIndex.from_labels(names, "The data", name_count)
    # Numbers need not cover the classes. Names must, unless an option asks for them and the model shows no count.
    if class_count is None and not _requires_labels(settings):
        class_count = 0
    return ClassIndex.from_labels(all_names, "The data", class_count)


def _list_class_counts(model: SourceModel, settings: CollectConfig) -> list[int]:
    """Return the model's class count, or the size of each float output if several could hold class scores."""
    if class_count := get_class_count(model, settings.replace(task=None)):
        return [class_count]
    graph = model.graph
    outputs = (name for name in graph.outputs if graph.types[name].shape is not None and graph.is_float(name))
    return [graph.get_size(name) // model.batch_size for name in outputs]


def _encode_class_names(raw_source: RawSource, index: ClassIndex, source: str) -> IndexedDataset:
    dataset = raw_source.dataset
    if not raw_source.class_names:
        return dataset
    # Raise for an unknown name whether or not a sample with it is drawn.
    index.encode(raw_source.class_names, source)

    def load_sample(sample_index: int) -> Sample:
        sample = dataset.load(sample_index)
        if sample.class_name is None:
            return sample
        return replace(sample, truth=index.encode([sample.class_name], source).reshape(()), class_name=None)

    description = (
        f"the classes {format_name_list(index.names, 12)}, numbered from 0" if index.names else "names that are numbers"
    )
    dataset.resolved_settings["classes"] = list(index.names)
    return replace(dataset, load=load_sample, preprocessing=dataset.preprocessing | {"labels": description})


def _remove_class_names(dataset: IndexedDataset) -> IndexedDataset:
    return replace(dataset, load=lambda index: replace(dataset.load(index), class_name=None))
