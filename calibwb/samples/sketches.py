"""Sketches and hashes of a sample that are robust to noise, re-encoding, shifts and per-window normalization."""

from functools import cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from calibwb.graph.ir import Arrays

_SKETCH_SIZE = 256
_MIN_IMAGE_SIDE = 16
_THUMBNAIL_SIDE = 16
_SPECTRUM_SIDE = 64
_SPECTRUM_FREQUENCY_COUNT = 12

_SUBSEQUENCE_LENGTH = 12
_MIN_SERIES_LENGTH = 16
_MAX_HASHED_CHANNELS = 4
_MAX_HASHED_STEPS = 4096
_HASHED_ROW_COUNT = 24
_QUERY_SUBSEQUENCE_COUNT = 8
_HASH_RESOLUTION = 256
_MIN_DISTINCT_STEPS = 8
_MAX_RANK_TEST_ROWS = 256


def is_image(array: np.ndarray) -> bool:
    """Whether `array` is [1, channels, height, width], [1, height, width, channels] or a square [1, side, side]."""
    if array.ndim == 3:
        return array.shape[1] == array.shape[2] >= _MIN_IMAGE_SIDE
    return array.ndim == 4 and min(_move_channels_first(array).shape[1:]) >= _MIN_IMAGE_SIDE


def _move_channels_first(image: np.ndarray) -> np.ndarray:
    if image.ndim == 3:
        return image
    return image[0] if image.shape[1] <= image.shape[3] else np.moveaxis(image[0], -1, 0)


def compute_sketches(inputs: Arrays) -> list[np.ndarray]:
    """Return short vectors whose distances are small for near copies: one of all values, or two of an image."""
    image = next(filter(is_image, inputs.values()), None)
    if image is None:
        return [_project_values(np.concatenate([_encode_values(array) for array in inputs.values()]))]
    gray = _average_blocks(_move_channels_first(image).mean(axis=0, dtype=np.float32), _SPECTRUM_SIDE)
    return [_average_blocks(gray, _THUMBNAIL_SIDE).ravel().astype(np.float64), _compute_spectrum(gray)]


def _encode_values(array: np.ndarray) -> np.ndarray:
    values = array.ravel().astype(np.float64)
    if array.dtype.kind in "iu" and array.dtype.itemsize >= 4:
        # Token ids have no order: neighbouring ids become unrelated values.
        return np.sin(values * 12.9898) * 43758.5453 % 1
    return np.nan_to_num(values, posinf=0, neginf=0)


@cache
def _get_random_signs(size: int) -> np.ndarray:
    return np.random.default_rng(0).choice(np.array([-1, 1], np.int8), size)


def _project_values(values: np.ndarray) -> np.ndarray:
    """Return a count sketch, which preserves Euclidean distances on average."""
    if len(values) <= _SKETCH_SIZE:
        return values
    signed = np.pad(values * _get_random_signs(len(values)), (0, -len(values) % _SKETCH_SIZE))
    return signed.reshape(-1, _SKETCH_SIZE).sum(axis=0)


def _average_blocks(image: np.ndarray, max_side: int) -> np.ndarray:
    for _ in range(2):
        edges = np.linspace(0, len(image), min(len(image), max_side) + 1).astype(np.int64)
        image = (np.add.reduceat(image, edges[:-1]) / np.diff(edges)[:, None]).T
    return image


def _compute_spectrum(image: np.ndarray) -> np.ndarray:
    """Return the square roots of the low-frequency magnitudes, which are nearly invariant to a shift."""
    count = _SPECTRUM_FREQUENCY_COUNT
    magnitudes = np.abs(np.fft.rfft2(image - image.mean()))[np.arange(-count, count), :count]
    return np.sqrt(magnitudes).ravel().astype(np.float64)


def hash_subsequences(inputs: Arrays, time_axis: int | None, is_query: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return the hashes and offsets of standardized subsequences of the float inputs and images.

    Every offset is hashed, unless `is_query`: then a few are, including both ends, one of which lies in any overlapping
    window. A query leaves out periodic and noise-free series, where independent windows match as well.
    """
    hashes = [np.empty(0, np.int64)]
    offsets = [np.empty(0, np.int64)]
    for series in (series for array in inputs.values() for series in _list_series(array, time_axis)):
        subsequences = sliding_window_view(series.astype(np.float64), _SUBSEQUENCE_LENGTH)
        series_hashes = _hash_rows(subsequences)
        selected = _select_query_offsets(subsequences, series_hashes) if is_query else np.arange(len(subsequences))
        hashes.append(series_hashes[selected])
        offsets.append(selected)
    return np.concatenate(hashes), np.concatenate(offsets)


def _list_series(array: np.ndarray, time_axis: int | None) -> list[np.ndarray]:
    """Return the first few channels along each axis of `array` that may be time, or an image's central rows."""
    if array.ndim == 4 and is_image(array):
        # Two crops of one image share runs of pixels, at another offset in the flattened rows.
        channel = _move_channels_first(array)[0]
        start = max(len(channel) - _HASHED_ROW_COUNT, 0) // 2
        return [channel[start : start + _HASHED_ROW_COUNT].ravel()]
    if array.dtype.kind != "f":
        return []
    series = []
    for axis, length in enumerate(array.shape):
        if length >= _MIN_SERIES_LENGTH and time_axis in (None, axis):
            channel_count = max(min(_MAX_HASHED_CHANNELS, _MAX_HASHED_STEPS // length), 1)
            series += list(np.moveaxis(array, axis, -1).reshape(-1, length)[:channel_count])
    return series


def _hash_rows(subsequences: np.ndarray) -> np.ndarray:
    relative = subsequences - subsequences[:, :1]
    scale = np.abs(relative).max(axis=1, keepdims=True)
    codes = np.rint(relative * (_HASH_RESOLUTION / np.maximum(scale, 1e-30))).astype(np.int64)
    return codes @ _get_hash_multipliers()


@cache
def _get_hash_multipliers() -> np.ndarray:
    return np.random.default_rng(0).integers(2**62, size=_SUBSEQUENCE_LENGTH)


def _select_query_offsets(subsequences: np.ndarray, hashes: np.ndarray) -> np.ndarray:
    offsets = np.unique(np.linspace(0, len(subsequences) - 1, _QUERY_SUBSEQUENCE_COUNT).astype(np.int64))
    # A sum of a few sinusoids and a trend obeys a linear recurrence, so its subsequences have low rank.
    rows = subsequences[:: max(len(subsequences) // _MAX_RANK_TEST_ROWS, 1)]
    singular_values = np.linalg.svd(rows - rows.mean(), compute_uv=False)
    if singular_values[-1] <= 1e-4 * singular_values[0]:
        return offsets[:0]
    # A subsequence of few distinct steps, such as a spike or a sawtooth, recurs by chance.
    steps = np.diff(subsequences[offsets], axis=1)
    codes = np.rint(steps * (_HASH_RESOLUTION / np.maximum(np.abs(steps).max(axis=1, keepdims=True), 1e-30)))
    distinct_counts = 1 + np.count_nonzero(np.diff(np.sort(codes, axis=1), axis=1), axis=1)
    offsets = offsets[distinct_counts >= _MIN_DISTINCT_STEPS]
    is_periodic = np.count_nonzero(np.isin(hashes, hashes[offsets])) > len(offsets)
    return offsets[:0] if is_periodic else offsets
