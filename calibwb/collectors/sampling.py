"""Draw the calibration and holdout samples from a data source."""

import logging
import math
import os
from collections import Counter, deque
from collections.abc import Container, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np

from calibwb.collectors.config import DEFAULT_SAMPLES, CollectConfig
from calibwb.collectors.dataset import DataSource, IndexedDataset, InvalidSampleError
from calibwb.collectors.input_adapter import check_equal_shapes
from calibwb.common import progress
from calibwb.common.errors import InputError
from calibwb.common.findings import Finding, create_finding
from calibwb.common.formatting import format_name_list
from calibwb.samples.sample_store import Sample, SampleStore

logger = logging.getLogger(__name__)

# Candidates drawn per requested item. They replace invalid items, and `sampling` selects among them.
_OVERSAMPLING_FACTOR = 8
_PREFETCH_COUNT = 16


class Sampler:
    """Draws valid samples, and records the items that it skipped or converted."""

    def __init__(self, source: DataSource, settings: CollectConfig, batch_size: int) -> None:
        self._source = source
        self._settings = settings
        self._batch_size = batch_size
        self._skip_reasons: dict[str, None] = {}
        self._note_counts: Counter[str] = Counter()
        self._preprocessing: dict[str, str] = {}
        self._leaked_origins: list[str] = []
        rng = np.random.default_rng(settings.seed)
        item_count = source.dataset.count
        calibration_count = (settings.samples or DEFAULT_SAMPLES) * batch_size
        holdout_count = (DEFAULT_SAMPLES if settings.holdout is None else settings.holdout) * batch_size
        if source.holdout:
            self._calibration_indices = _draw_candidate_indices(rng, item_count, calibration_count)
            self._holdout_indices = _draw_candidate_indices(rng, source.holdout.count, holdout_count)
        else:
            if calibration_count + holdout_count > item_count:
                holdout_count = _compute_holdout_count(item_count, calibration_count, holdout_count, settings)
                logger.info("The data has only %d items, of which %d are held out", item_count, holdout_count)
            total_count = calibration_count + holdout_count
            indices = _draw_candidate_indices(rng, item_count, total_count)
            split_index = max(holdout_count, len(indices) * holdout_count // total_count)
            self._holdout_indices, self._calibration_indices = np.split(indices, [split_index])
        self._calibration_count = calibration_count
        self._holdout_count = holdout_count

    def write_samples(self, calibration_directory: Path, holdout_directory: Path) -> tuple[SampleStore, SampleStore]:
        """Write both sets. An item that equals a calibration item is not held out."""
        calibration_ids: set[str] = set()
        calibration = SampleStore.write(calibration_directory, self.draw_calibration(calibration_ids))
        if not calibration_ids:
            reason = f" The first was {next(iter(self._skip_reasons))}." if self._skip_reasons else ""
            raise InputError(f"No usable calibration sample was found.{reason} Check `data`.")
        dataset = self._source.holdout or self._source.dataset
        items = self._load_valid_items(
            dataset, self._holdout_indices, "Collecting held-out samples", self._holdout_count, calibration_ids
        )
        holdout = SampleStore.write(holdout_directory, self._group_into_batches(sample for _, sample in items))
        logger.info("Stored %d calibration and %d holdout samples", len(calibration), len(holdout))
        return calibration, holdout

    def draw_calibration(self, item_ids: set[str]) -> Iterator[Sample]:
        """Yield the calibration samples, and add the id of each item in them to `item_ids`."""
        dataset = self._source.dataset
        indices = self._calibration_indices
        count = self._calibration_count
        if self._settings.sampling == "stratified":
            indices = _interleave_strata(dataset, indices)
        elif self._settings.sampling == "coverage" and len(indices) > count:
            indices = self._select_farthest_points(dataset, indices)

        def record_ids() -> Iterator[Sample]:
            for _, sample in self._load_valid_items(dataset, indices, "Collecting calibration samples", count):
                item_ids.add(sample.id)
                yield sample

        return self._group_into_batches(record_ids())

    def get_preprocessing(self) -> dict[str, str]:
        """Return the source's preprocessing, and that of the samples drawn so far."""
        return self._preprocessing | self._source.preprocessing

    def list_findings(self) -> list[Finding]:
        """Return the findings about converted, skipped and leaked items."""
        findings = [
            create_finding("note", "converted", "", f"{count} sample(s): {note}.")
            for note, count in self._note_counts.items()
        ]
        if reasons := list(self._skip_reasons):
            message = f"{len(reasons)} unusable item(s) were skipped: {format_name_list(reasons, 20)}."
            findings.append(create_finding("warning", "samples-skipped", "", message, "Repair or remove them."))
        if self._leaked_origins:
            message = (
                f"{len(self._leaked_origins)} held-out sample(s) equal calibration samples, and were left out: "
                f"{format_name_list(self._leaked_origins)}."
            )
            findings.append(create_finding("warning", "leakage", "", message, "Remove repeated samples from the data."))
        return findings

    def _load_valid_items(
        self,
        dataset: IndexedDataset,
        indices: np.ndarray,
        progress_title: str,
        max_count: int,
        excluded_ids: Container[str] = (),
    ) -> Iterator[tuple[int, Sample]]:
        if not max_count:
            return
        count = 0
        for index, sample in zip(indices, _load_items(dataset, indices), strict=False):
            if isinstance(sample, InvalidSampleError):
                self._skip_reasons[str(sample)] = None
            elif excluded_ids and sample.id in excluded_ids:
                self._leaked_origins.append(sample.origin)
            else:
                self._check_sample(sample)
                self._preprocessing = sample.preprocessing | self._preprocessing
                yield index, sample
                count += 1
                progress.report_progress(progress_title, count, min(max_count, len(indices)))
                if count == max_count:
                    return

    def _check_sample(self, sample: Sample) -> None:
        if sample.class_name is not None and sample.truth is None:
            raise InputError(
                f"{sample.origin}: its label '{sample.class_name[:80]}' is not a number. Give a class number."
            )
        audio_formats = {self._preprocessing.get("audio"), sample.preprocessing.get("audio")} - {None}
        if len(audio_formats) > 1:
            raise InputError(f"{sample.origin} differs from earlier samples in sample rate. Give `sample_rate`.")
        if self._source.model:
            for name, shape in self._source.model.shapes.items():
                check_equal_shapes(name, [("the first sample", shape), (sample.origin, sample.inputs[name].shape)])

    def _group_into_batches(self, samples: Iterable[Sample]) -> Iterator[Sample]:
        """Yield `samples` in batches of the model's fixed batch size."""
        batch_size = self._batch_size
        pending = iter(samples)
        for first in pending:
            items = [first]
            batch = first
            if batch_size > 1 and all(len(array) == 1 for array in first.inputs.values()):
                items += islice(pending, batch_size - 1)
                _check_batch_items(items, batch_size)
                batch = _concatenate_items(items, batch_size)
            elif batch_size > 1 and any(len(array) != batch_size for array in first.inputs.values()):
                _check_batch_items(items, batch_size)
            self._note_counts.update(note for item in items for note in set(item.notes))
            yield batch

    def _select_farthest_points(self, dataset: IndexedDataset, indices: np.ndarray) -> np.ndarray:
        """Return a subset of `indices` by farthest-point sampling on the items' standardized summary statistics."""
        items = self._load_valid_items(dataset, indices, "Computing sample statistics", len(indices))
        statistics_by_index = {index: _compute_summary_statistics(sample) for index, sample in items}
        if not statistics_by_index:
            return indices
        points = np.array(list(statistics_by_index.values()))
        points = (points - points.mean(axis=0)) / np.maximum(points.std(axis=0), 1e-12)
        selected = [int(np.linalg.norm(points, axis=1).argmax())]
        distances = np.full(len(points), np.inf)
        while len(selected) < min(self._calibration_count, len(points)):
            distances = np.minimum(distances, np.linalg.norm(points - points[selected[-1]], axis=1))
            distances[selected[-1]] = -1
            selected.append(int(distances.argmax()))
        return np.array(list(statistics_by_index))[selected]


def _concatenate_items(items: list[Sample], batch_size: int) -> Sample:
    """Return `items` as one batch. If they are fewer than `batch_size`, they repeat."""
    repeated = [items[index % len(items)] for index in range(batch_size)]
    inputs = {name: np.concatenate([item.inputs[name] for item in repeated]) for name in items[0].inputs}
    truths = [item.truth for item in repeated if item.truth is not None]
    truth = np.stack(truths) if len(truths) == batch_size else None
    return replace(items[0], inputs=inputs, truth=truth, filled=len(items) / batch_size)


def _check_batch_items(items: list[Sample], batch_size: int) -> None:
    if any(len(array) != 1 for item in items for array in item.inputs.values()):
        raise InputError(
            f"{items[0].origin}: the data mixes single samples with batches of {batch_size}. Give only one of the two."
        )
    if len({item.truth.shape for item in items if item.truth is not None}) > 1:
        raise InputError(f"{items[0].origin}: the labels of one batch differ in shape. Give labels of one shape.")


def _draw_candidate_indices(rng: np.random.Generator, item_count: int, requested_count: int) -> np.ndarray:
    return rng.choice(item_count, min(item_count, _OVERSAMPLING_FACTOR * requested_count), replace=False)


def _compute_holdout_count(item_count: int, calibration_count: int, holdout_count: int, settings: CollectConfig) -> int:
    """Return the holdout size if `item_count` is below the two counts' sum. An explicit count overrides a default."""
    if settings.samples and settings.holdout is None:
        return min(max(item_count - calibration_count, math.ceil(item_count / 5)), item_count - 1)
    if settings.holdout is not None and not settings.samples and holdout_count < item_count:
        return holdout_count
    return item_count * holdout_count // (calibration_count + holdout_count)


def _interleave_strata(dataset: IndexedDataset, indices: np.ndarray) -> np.ndarray:
    """Return `indices` in round-robin order of their strata, so that every stratum occurs before any repeats."""
    if dataset.strata is None:
        raise InputError("`sampling='stratified'` needs labels or several series. Give `labels`, or omit `sampling`.")
    counts: Counter[str] = Counter()
    ranks = []
    for stratum in map(str, dataset.strata(indices)):
        ranks.append(counts[stratum])
        counts[stratum] += 1
    return indices[np.argsort(ranks, kind="stable")]


def _compute_summary_statistics(sample: Sample) -> list[float]:
    """Return each input's mean and standard deviation, and its standardized minimum, maximum and total variation."""
    statistics: list[float] = []
    for array in sample.inputs.values():
        values = array.astype(np.float32).ravel()
        if len(values) > 1:
            mean = values.mean()
            std = values.std() + 1e-12
            deviations = np.array([values.min() - mean, values.max() - mean, np.abs(np.diff(values)).mean()])
            statistics += [mean, std, *deviations / std]
    return statistics or [0.0]


def _load_item(dataset: IndexedDataset, index: int) -> Sample | InvalidSampleError:
    try:
        sample = dataset.load(int(index))
    except InvalidSampleError as error:
        return error
    for name, array in sample.inputs.items():
        if not np.isfinite(array).all():
            return InvalidSampleError(f"{sample.origin}: '{name}' holds NaN or infinity")
    return sample


def _load_items(dataset: IndexedDataset, indices: np.ndarray) -> Iterator[Sample | InvalidSampleError]:
    """Yield the items at `indices` in order, prefetching them if `dataset.load_in_threads` is set."""
    if not dataset.load_in_threads:
        yield from (_load_item(dataset, index) for index in indices)
        return
    with ThreadPoolExecutor(os.cpu_count()) as executor:
        pending: deque[Future[Sample | InvalidSampleError]] = deque()
        for index in indices:
            pending.append(executor.submit(_load_item, dataset, index))
            if len(pending) > _PREFETCH_COUNT:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)
