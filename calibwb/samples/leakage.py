"""Find held-out samples that equal, nearly copy or overlap calibration samples.

A fixed number of held-out samples is compared with a stream of all calibration samples, so memory is constant and time
is linear in the sample count.
"""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice

import numpy as np

from calibwb.graph.ir import Arrays
from calibwb.samples.sample_store import SampleStore
from calibwb.samples.sketches import compute_sketches, hash_subsequences, is_image

logger = logging.getLogger(__name__)

_MAX_QUERY_COUNT = 512
_CHUNK_SIZE = 512
# A sample may have this many copies in the calibration set. The neighbours beyond give the data's dimension.
_MAX_COPY_COUNT = 8
_NEIGHBOUR_COUNT = 2 * _MAX_COPY_COUNT
# A near copy is closer than the next neighbour by one of these ratios. A ratio above the given bound also occurs in
# independent data of many small clusters, so it counts only beyond its rate within the calibration set.
_DISTANCE_RATIOS = (0.003, 0.03, 0.1, 0.25, 0.5, 0.7)
_MAX_ABSOLUTE_RATIO = 0.03
_MAX_ABSOLUTE_IMAGE_RATIO = 0.1
# Real data sets hold a few accidental duplicates.
_TOLERATED_FRACTION = 0.02
_FALSE_ALARM_RATE = 1e-4
_MAX_STANDARDIZED_FEATURES = 256
_MIN_CONTINUOUS_VALUES = 20


@dataclass(frozen=True)
class Leakage:
    """`count` of `examined_count` held-out samples have `relation` to calibration samples; up to `limit` is chance."""

    relation: str
    count: int
    limit: int
    examined_count: int
    examples: list[str]


@dataclass(frozen=True)
class _SampleRow:
    """One row of a sample's fixed batch, or the whole sample."""

    inputs: Arrays
    origin: str


def measure_leakage(
    calibration: SampleStore, holdout: SampleStore, time_axis: int | None, is_split_by_time: bool
) -> Leakage:
    """Return the kind of leakage that most exceeds its limit.

    Args:
        calibration: The calibration samples.
        holdout: The held-out samples.
        time_axis: The input axis of a window's time steps, or None if it is unknown.
        is_split_by_time: Whether the sets are known to cover disjoint time ranges, so that only equal samples count.
    """
    calibration_ids = {entry.id for entry in calibration.entries}
    equal = [entry.origin for entry in holdout.entries if entry.id in calibration_ids]
    results = [Leakage("equal", len(equal), 0, len(holdout), equal)]
    if not equal and not is_split_by_time:
        results += _find_near_copies(calibration, holdout)
        results.append(_find_overlaps(calibration, holdout, time_axis))
    for result in results:
        logger.debug(
            "%d held-out samples %s calibration samples (limit %d)", result.count, result.relation, result.limit
        )
    return max(results, key=lambda result: (result.count > result.limit, result.count - result.limit))


def _iterate_rows(samples: SampleStore, max_count: int | None = None) -> Iterator[_SampleRow]:
    """Yield the rows of `samples`, or `max_count` of them from a subset that depends only on the contents."""

    def split_sample(index: int) -> Iterator[_SampleRow]:
        inputs = samples.load([index]).get_sample(0)
        entry = samples.entries[index]
        batch_sizes = {len(array) if array.ndim > 1 else 1 for array in inputs.values()}
        if len(batch_sizes) > 1 or batch_sizes == {1}:
            yield _SampleRow(inputs, entry.origin)
            return
        for row_index in range(round(batch_sizes.pop() * entry.filled)):
            yield _SampleRow({name: array[row_index : row_index + 1] for name, array in inputs.items()}, entry.origin)

    indices = range(len(samples)) if max_count is None else samples.select_subset(max_count)
    return islice(chain.from_iterable(map(split_sample, indices)), max_count)


def _stack_sketches(rows: Iterable[_SampleRow]) -> tuple[list[np.ndarray], list[str]]:
    """Return one [rows, features] array for each kind of sketch, and the rows' origins."""
    sketches = []
    origins = []
    for row in rows:
        sketches.append(compute_sketches(row.inputs))
        origins.append(row.origin)
    return [np.array(kind) for kind in zip(*sketches, strict=True)], origins


class _NeighbourSearch:
    """The distances from held-out and from calibration queries to their nearest calibration samples."""

    def __init__(self, holdout: np.ndarray, calibration: np.ndarray, is_table: bool) -> None:
        deviation = calibration.std(axis=0)
        self._mean = calibration.mean(axis=0)
        self._weights = np.divide(1, deviation, out=np.zeros_like(deviation), where=deviation > 0) if is_table else 1
        self._holdout_count = len(holdout)
        self._queries = self._standardize(np.concatenate([holdout, calibration]))
        self._distances = np.full((len(self._queries), _NEIGHBOUR_COUNT + 1), np.inf)
        value_counts = np.array([len(np.unique(column)) for column in calibration.T])
        self._continuous_count = int(np.count_nonzero(value_counts >= min(_MIN_CONTINUOUS_VALUES, len(calibration))))
        self._has_categories = is_table and self._continuous_count < np.count_nonzero(value_counts > 1)

    def _standardize(self, sketches: np.ndarray) -> np.ndarray:
        return (sketches - self._mean) * self._weights

    def update(self, sketches: np.ndarray) -> None:
        from scipy.spatial.distance import cdist

        distances = np.concatenate([self._distances, cdist(self._queries, self._standardize(sketches))], axis=1)
        self._distances = np.sort(distances, axis=1)[:, : _NEIGHBOUR_COUNT + 1]

    def count_near_copies(self, origins: list[str], max_absolute_ratio: float) -> Iterator[Leakage]:
        from scipy.special import betaincinv

        holdout_ratios = _compute_gap_ratios(self._distances[: self._holdout_count])
        # A calibration query is its own nearest neighbour.
        control_distances = self._distances[self._holdout_count :, 1:]
        control_ratios = _compute_gap_ratios(control_distances)
        dimension = max(min(0.75 * _estimate_dimension(control_distances), self._continuous_count), 1)
        for ratio in _DISTANCE_RATIOS:
            # Independent points in D dimensions have a ratio below r with probability r ** D. The factor allows for
            # uneven density, and for the wide gaps between categories.
            rate = min(ratio * (4 if self._has_categories else 1.3), 1) ** dimension
            if ratio > max_absolute_ratio:
                count = np.count_nonzero(control_ratios < ratio)
                rate = max(rate, betaincinv(count + 1, max(len(control_ratios) - count, 1e-3), 0.999))
            examples = [origins[index] for index in np.flatnonzero(holdout_ratios < ratio)]
            yield Leakage("nearly copy", len(examples), _compute_limit(len(origins), rate), len(origins), examples)


def _compute_gap_ratios(distances: np.ndarray) -> np.ndarray:
    """Return, for each row of ascending neighbour distances, the smallest ratio of one to the next."""
    nearer = distances[:, :_MAX_COPY_COUNT]
    farther = distances[:, 1 : _MAX_COPY_COUNT + 1]
    return np.divide(nearer, farther, out=np.ones_like(nearer), where=np.isfinite(farther) & (farther > 0)).min(axis=1)


def _estimate_dimension(distances: np.ndarray) -> float:
    """Estimate the intrinsic dimension from the growth of the distance between the 8th and the 16th neighbour."""
    with np.errstate(all="ignore"):
        growth = np.log2(distances[:, _NEIGHBOUR_COUNT - 1] / distances[:, _MAX_COPY_COUNT - 1])
    growth = growth[np.isfinite(growth)]
    return 1 / max(float(np.median(growth)), 1e-3) if len(growth) else 1


def _compute_limit(examined_count: int, chance_rate: float) -> int:
    """Return the largest count that `chance_rate` and the tolerated fraction explain."""
    from scipy.special import bdtrc

    tail = bdtrc(np.arange(examined_count + 1), examined_count, chance_rate)
    return min(int(np.argmax(tail < _FALSE_ALARM_RATE) + _TOLERATED_FRACTION * examined_count), examined_count)


def _find_near_copies(calibration: SampleStore, holdout: SampleStore) -> Iterator[Leakage]:
    inputs = next(_iterate_rows(calibration, 1)).inputs
    has_image = any(map(is_image, inputs.values()))
    is_table = not has_image and sum(array.size for array in inputs.values()) <= _MAX_STANDARDIZED_FEATURES
    queries, origins = _stack_sketches(_iterate_rows(holdout, _MAX_QUERY_COUNT))
    controls, _ = _stack_sketches(_iterate_rows(calibration, _MAX_QUERY_COUNT))
    searches = [_NeighbourSearch(*pair, is_table) for pair in zip(queries, controls, strict=True)]
    # Fewer controls than the maximum are the whole calibration set.
    is_complete = len(controls[0]) < _MAX_QUERY_COUNT
    for chunk in [controls] if is_complete else _iterate_sketch_chunks(calibration):
        for search, sketches in zip(searches, chunk, strict=True):
            search.update(sketches)
    for search in searches:
        yield from search.count_near_copies(origins, _MAX_ABSOLUTE_IMAGE_RATIO if has_image else _MAX_ABSOLUTE_RATIO)


def _iterate_sketch_chunks(samples: SampleStore) -> Iterator[list[np.ndarray]]:
    rows = _iterate_rows(samples)
    while chunk := _stack_sketches(islice(rows, _CHUNK_SIZE))[0]:
        yield chunk


def _find_overlaps(calibration: SampleStore, holdout: SampleStore, time_axis: int | None) -> Leakage:
    """Count the held-out windows that share a subsequence with a calibration window, at another offset."""
    origins: list[str] = []
    query_parts = [np.empty((0, 3), np.int64)]
    for row in _iterate_rows(holdout, _MAX_QUERY_COUNT):
        hashes, offsets = hash_subsequences(row.inputs, time_axis, is_query=True)
        query_parts.append(np.stack([hashes, offsets, np.full(len(hashes), len(origins))], axis=1))
        origins.append(row.origin)
    queries = np.concatenate(query_parts)
    query_hashes, query_offsets, query_rows = queries[np.argsort(queries[:, 0])].T
    overlaps = np.zeros(len(origins), bool)
    for row in _iterate_rows(calibration) if len(queries) else ():
        hashes, offsets = hash_subsequences(row.inputs, time_axis, is_query=False)
        starts = np.searchsorted(query_hashes, hashes, "left")
        stops = np.searchsorted(query_hashes, hashes, "right")
        for index in np.flatnonzero(stops > starts):
            matches = slice(starts[index], stops[index])
            overlaps[query_rows[matches][query_offsets[matches] != offsets[index]]] = True
    examples = [origins[index] for index in np.flatnonzero(overlaps)]
    return Leakage("overlap", len(examples), _compute_limit(len(origins), 0), len(origins), examples)
