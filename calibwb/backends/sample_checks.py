"""Check that a saved sample has the shape, element order and dtype that a compiler expects."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from calibwb.backends.registry import get_backend
from calibwb.common.formatting import format_shape
from calibwb.layout.inference import InputPermutation, reshape_or_transpose
from calibwb.profiles.schema import TargetProfile

# Real data has a lower total variation in its true element order than in a permuted one.
_MAX_VARIATION_RATIO = 0.8
_MAX_CHANNEL_COUNT = 8


class FormatFault(NamedTuple):
    """A finding code and its message. `is_model_order` says that the sample has the model's element order."""

    code: str
    message: str
    is_model_order: bool


def find_format_faults(
    layout: InputPermutation, saved: np.ndarray, dtype: np.dtype, profile: TargetProfile
) -> Iterator[FormatFault]:
    """Yield each difference between `saved` and what the compiler of `profile` expects for an input of `dtype`."""
    expected_shape = format_shape(layout.sample_shape)
    expectation = f"{profile.name} expects {expected_shape}"
    backend = get_backend(profile)
    expected_dtype = backend.sample_dtype or dtype.name
    has_model_shape = tuple(layout.model_shape) in (saved.shape, (1, *saved.shape))
    has_valid_shape = saved.shape == layout.order.shape or (
        layout.accepts_shape(saved)
        and profile.layout != "folded"
        and (backend.has_raw_samples or saved.ndim != 1 or layout.order.ndim < 3)
    )
    if saved.size != layout.order.size:
        message = (
            f"hold {saved.size:,} {saved.dtype} values, but {expectation}, which is {layout.order.size:,} of float32"
        )
        yield FormatFault("wrong-size", message, False)
    elif not has_valid_shape:
        message = f"have shape {format_shape(saved.shape)}, but they must be {expected_shape} for {profile.name}"
        yield FormatFault("wrong-shape", message, has_model_shape)
    elif layout.permuted and _is_in_model_order(layout, saved):
        message = f"seem to be in the model's element order, but {expectation} transposed, not reshaped"
        yield FormatFault("wrong-order", message, True)
    if saved.dtype.name not in (expected_dtype, *backend.extra_sample_dtypes):
        message = f"are {saved.dtype}, but the compiler takes {expected_dtype} that is already preprocessed"
        yield FormatFault("wrong-dtype", message, has_model_shape and not has_valid_shape)


def restore_sample(layout: InputPermutation, saved: np.ndarray) -> np.ndarray:
    """Return `saved` in the model's input layout, or unchanged if it has another number of elements."""
    if saved.size != layout.order.size:
        return np.asarray(saved)
    if layout.accepts_shape(saved):
        return layout.invert_permutation(saved)
    return reshape_or_transpose(np.asarray(saved), tuple(layout.model_shape))


def _is_in_model_order(layout: InputPermutation, saved: np.ndarray) -> bool:
    reshaped_variation = _compute_total_variation(saved.reshape(layout.model_shape))
    return reshaped_variation < _MAX_VARIATION_RATIO * _compute_total_variation(layout.invert_permutation(saved))


def _compute_total_variation(array: np.ndarray) -> float:
    """Return the mean absolute difference of adjacent elements, over the axes that are too long to be channels."""
    axes = [axis for axis, size in enumerate(array.shape) if size > _MAX_CHANNEL_COUNT]
    variations = [np.abs(np.diff(array.astype(np.float32), axis=axis)).mean() for axis in axes]
    return float(np.mean(variations)) if variations else 0
