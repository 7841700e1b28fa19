"""Python sequences, iterables and DataLoaders, and lines of text."""

import itertools
import uuid
from collections.abc import Callable, Iterable, Mapping, Sized
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from calibwb.collectors.config import DEFAULT_SAMPLES
from calibwb.collectors.dataset import IndexedDataset, InvalidSampleError, RawSource
from calibwb.collectors.input_adapter import check_equal_shapes
from calibwb.collectors.preprocessing.pipeline import SamplePreprocessor
from calibwb.common import progress
from calibwb.common.errors import InputError, wrap_as_input_error
from calibwb.common.findings import create_finding
from calibwb.samples.sample_store import Sample

# An iterable without a length may be infinite.
MAX_STREAM_ITEMS = 1_000_000
_MAX_CLASS_NAMES = 100_000
_READ_ERROR = ("Reading the data failed", "Give a path, or an iterable of samples that runs by itself.")


def open_python_data(data: Any, preprocessor: SamplePreprocessor, temp_directory: Path) -> RawSource:
    """Read an indexable `data` only where it is drawn. Read anything else once, to its end."""
    if isinstance(data, Mapping):
        return sample_stream([data], preprocessor, temp_directory)
    length = _get_length(data)
    if length and hasattr(data, "__getitem__") and not _is_iterable_dataset(data):

        def load_samples(index: int) -> list[Sample]:
            with wrap_as_input_error(f"Cannot read item {index} of the data", _READ_ERROR[1]):
                item = data[index]
            return preprocessor.preprocess_batch(item, f"item {index}")

        def load_sample(index: int) -> Sample:
            samples = load_samples(int(index))
            if len(samples) != 1:
                raise InputError(f"Item {index} holds {len(samples)} samples, but item 0 holds 1. Pass iter(data).")
            return samples[0]

        with suppress(InvalidSampleError):
            first_samples = load_samples(0)
            # Class names can be numbered only after a pass over all of them.
            if len(first_samples) == 1 and first_samples[0].class_name is None:
                return RawSource(IndexedDataset(length, load_sample))
        if not isinstance(data, Iterable):
            data = map(data.__getitem__, range(length))
    return sample_stream(data, preprocessor, temp_directory, MAX_STREAM_ITEMS if length is None else None)


def open_text_lines(path: Path, preprocessor: SamplePreprocessor, temp_directory: Path) -> RawSource:
    """Return a sample for each line of `path` that is not blank."""
    with (
        wrap_as_input_error(f"Cannot read {path} as text", "Save it in UTF-8, one sample per line."),
        path.open(encoding="utf-8-sig") as file,
    ):
        # Decode once first, so that an encoding error is reported as one.
        if not sum(1 for line in file if line.strip()):
            raise ValueError("it has no text")
        file.seek(0)
        return sample_stream(filter(None, map(str.strip, file)), preprocessor, temp_directory)


def sample_stream(
    items: Iterable[Any],
    preprocessor: SamplePreprocessor,
    temp_directory: Path,
    max_item_count: int | None = None,
    decode: Callable[[Any], Any] = lambda item: item,
) -> RawSource:
    """Draw uniformly from all `items`, or from the first `max_item_count`. Only drawn items are preprocessed."""
    reservoir = _Reservoir(preprocessor, temp_directory / uuid.uuid4().hex)
    class_names: set[str] = set()
    is_batched = True
    with wrap_as_input_error(*_READ_ERROR):
        iterator = iter(items)
        limit = max_item_count and max(max_item_count, reservoir.capacity)
        for index, item in enumerate(itertools.islice(iterator, limit)):
            progress.report_progress("Reading the data", index)
            if len(class_names) < _MAX_CLASS_NAMES and (name := _get_class_name(item, preprocessor)) is not None:
                class_names.add(name)
            if not is_batched and reservoir.skip_sample():
                continue
            try:
                samples: list[Sample] | list[InvalidSampleError] = preprocessor.preprocess_batch(
                    decode(item), f"item {index}"
                )
            except InvalidSampleError as error:
                samples = [InvalidSampleError(str(error))]
            is_batched = len(samples) != 1
            for sample in samples:
                reservoir.add_sample(sample)
        is_truncated = limit is not None and bool(list(itertools.islice(iterator, 1)))
    raw_source = reservoir.to_raw_source(class_names)
    if is_truncated:
        if reservoir.is_sorted_by_label():
            raise InputError(
                f"The data has no length and over {limit:,} items, and those are sorted by label, so a draw from them "
                "would miss classes. Give an iterable that has a length, which is read to its end, or shuffle it."
            )
        message = f"The data has no length, so the samples are drawn from its first {limit:,} items."
        raw_source.dataset.findings.append(
            create_finding("warning", "stream-truncated", "", message, "Give it a length, or shuffle it.")
        )
    return raw_source


class _Reservoir:
    """Reservoir sampling (Algorithm R), with the inputs and truths of the drawn samples on disk."""

    def __init__(self, preprocessor: SamplePreprocessor, directory: Path) -> None:
        settings = preprocessor.settings
        holdout_count = DEFAULT_SAMPLES if settings.holdout is None else settings.holdout
        self.capacity = 2 * ((settings.samples or DEFAULT_SAMPLES) + holdout_count) * preprocessor.model.batch_size
        self._model = preprocessor.model
        self._directory = directory
        self._random = np.random.default_rng(settings.seed)
        self._sample_count = 0
        self._next_slot = 0
        self._first_shapes: dict[str, tuple[str, tuple[int, ...]]] = {}
        self._samples: dict[int, Sample | InvalidSampleError] = {}
        self._positions: dict[int, int] = {}
        self._labels: dict[int, str] = {}
        directory.mkdir()

    def skip_sample(self) -> bool:
        """Pass over the stream's next sample if it is not drawn, and return whether that was so."""
        if self._next_slot < self.capacity:
            return False
        self._advance()
        return True

    def add_sample(self, sample: Sample | InvalidSampleError) -> None:
        """Store the stream's next sample if it is drawn."""
        slot = self._next_slot
        if slot < self.capacity:
            self._positions[slot] = self._sample_count
            self._labels[slot] = _get_label_text(sample)
            self._samples[slot] = sample if isinstance(sample, InvalidSampleError) else self._save_arrays(slot, sample)
        self._advance()

    def is_sorted_by_label(self) -> bool:
        """Whether, in stream order, the drawn samples repeat their labels and each label forms a single run."""
        labels = [self._labels[slot] for slot in sorted(self._positions, key=self._positions.__getitem__)]
        runs = [label for label, _ in itertools.groupby(filter(None, labels))]
        return 0 < len(runs) == len(set(runs)) <= len(labels) / 4

    def to_raw_source(self, class_names: set[str]) -> RawSource:
        labels = np.array(list(self._labels.values()))
        samples = [sample for sample in self._samples.values() if isinstance(sample, Sample)]
        drawn_names = {sample.class_name for sample in samples if sample.class_name is not None}
        has_labels = any(self._labels.values())
        return RawSource(
            IndexedDataset(len(self._samples), self._load_sample, strata=labels.__getitem__ if has_labels else None),
            item_count=self._sample_count,
            item_indices=np.array(list(self._positions.values()), np.int64),
            class_names=sorted(class_names | drawn_names) if drawn_names else (),
        )

    def _advance(self) -> None:
        self._sample_count += 1
        count = self._sample_count
        self._next_slot = count if count < self.capacity else int(self._random.integers(count + 1))

    def _save_arrays(self, slot: int, sample: Sample) -> Sample:
        for name, array in sample.inputs.items() if not self._model.is_static else ():
            first = self._first_shapes.setdefault(name, (sample.origin, array.shape))
            check_equal_shapes(name, [first, (sample.origin, array.shape)])
        truths = [] if sample.truth is None else [sample.truth]
        np.savez(self._directory / f"{slot}.npz", *sample.inputs.values(), *truths)
        return replace(sample, inputs={}, truth=None)

    def _load_sample(self, slot: int) -> Sample:
        sample = self._samples[slot]
        if isinstance(sample, InvalidSampleError):
            raise sample
        with np.load(self._directory / f"{slot}.npz") as saved:
            arrays = iter(list(saved.values()))
        inputs = {name: next(arrays) for name in self._model.dims}
        return replace(sample, inputs=inputs, truth=next(arrays, None))


def _get_length(data: Any) -> int | None:
    # A DataLoader over a data set without a length raises TypeError.
    with wrap_as_input_error(*_READ_ERROR), suppress(TypeError, NotImplementedError):
        return len(data) if isinstance(data, Sized) else None
    return None


def _is_iterable_dataset(data: Any) -> bool:
    """PyTorch's IterableDataset inherits a `__getitem__` that only raises."""
    return any(base.__name__ == "IterableDataset" for base in type(data).__mro__)


def _get_class_name(item: Any, preprocessor: SamplePreprocessor) -> str | None:
    label = None
    if isinstance(item, Mapping):
        key = preprocessor.find_label_key(list(item))
        label = None if key is None else item[key]
    elif isinstance(item, tuple | list) and len(item) > 1:
        label = item[-1]
    return label if isinstance(label, str) else None


def _get_label_text(sample: Sample | InvalidSampleError) -> str:
    if isinstance(sample, InvalidSampleError):
        return ""
    if sample.truth is not None and sample.truth.size == 1:
        return str(sample.truth.item())
    return sample.class_name or ""
