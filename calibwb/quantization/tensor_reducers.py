"""Reduce a batch to sums, minima, maxima and histograms, reading it in memory order."""

import math
from collections.abc import Callable
from itertools import count

import numpy as np
import torch
from torch import Tensor

from calibwb.metrics import histogram as bins

_MIN_HISTOGRAM_VALUES = 2**15
# Torch reduces over rows 40 times as fast once they fill its vector registers.
_VECTORIZED_ROW_LENGTH = 256
# Up to this many elements, the fixed cost of a reduction exceeds its cost for the elements.
_MAX_SMALL_TENSOR_SIZE = 2**12


def flatten_in_memory_order(x: Tensor, like: Tensor | None = None) -> Tensor:
    """Return all elements in the memory order of `like`, or of `x` itself, which needs no copy."""
    template = x if like is None else like
    return x.reshape(-1) if template.is_contiguous() else x.permute(_get_memory_order(template)).reshape(-1)


def reduce_per_channel(x: Tensor, axis: int, reduce: Callable[..., Tensor]) -> Tensor:
    """Apply `reduce` to each channel. `axis` excludes the sample axis, and is -1 for a scalar."""
    if axis < 0:
        return reduce(x.reshape(-1, 1), 0)
    if x.numel() <= _MAX_SMALL_TENSOR_SIZE:
        return reduce(x, [dim for dim in range(x.ndim) if dim != axis + 1])
    order = _get_memory_order(x)
    row_count = math.prod(x.shape[dim] for dim in order[: order.index(axis + 1)])
    merged_row_count = math.gcd(row_count, 1 << (_VECTORIZED_ROW_LENGTH * row_count // x.numel()).bit_length())
    partial = reduce(x.permute(order).reshape(row_count // merged_row_count, -1), 0)
    return reduce(partial.view(merged_row_count, x.shape[axis + 1], -1), (0, 2))


def compute_sample_means(x: Tensor) -> Tensor:
    """Return each sample's mean, clamped above zero and shaped to broadcast against `x`."""
    return x.reshape(len(x), -1).mean(1).clamp(min=1e-30).reshape(-1, *[1] * (x.ndim - 1))


def subsample_strided(x: Tensor) -> tuple[Tensor, int]:
    """Return strided values of each sample, and the stride, which is coprime to the size to cover every channel."""
    size = x.numel() // x.shape[0]
    if size < 2 * _MIN_HISTOGRAM_VALUES:
        return flatten_in_memory_order(x), 1
    stride = next(n for n in count(size // _MIN_HISTOGRAM_VALUES) if math.gcd(n, size) == 1)
    # The memory layout of images is channels-last.
    rows = x.movedim(2, -1) if x.ndim == 5 else x
    return rows.reshape(len(x), -1)[:, ::stride].reshape(-1), stride


def compute_histogram(values: Tensor, weights: Tensor | None = None) -> np.ndarray:
    """Return the count, or the summed weight, of flat float32 `values` in each bin of `histogram.EDGES`."""
    bin_indices, counts = count_occupied_bins(values, weights)
    return np.bincount(bin_indices, counts, bins.BIN_COUNT).astype(counts.dtype, copy=False)


def count_occupied_bins(values: Tensor, weights: Tensor | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Return `compute_histogram` in sparse form: bin indices, which may repeat, and the counts to add to them."""
    if weights is None and values.is_cpu and values.numel() <= _MAX_SMALL_TENSOR_SIZE:
        # Sorting few codes is faster than scanning a count for every code.
        occupied_codes, counts = np.unique(values.numpy().view(np.uint32) >> bins.SHIFT, return_counts=True)
        return bins.BIN_BY_CODE[occupied_codes], counts
    codes = (values.view(torch.int32) >> bins.SHIFT).bitwise_and_(bins.CODES - 1)
    counts = torch.bincount(codes, None if weights is None else weights.double()).cpu().numpy()
    occupied_codes = np.flatnonzero(counts != 0)
    return bins.BIN_BY_CODE[occupied_codes], counts[occupied_codes]


def _get_memory_order(x: Tensor) -> list[int]:
    return sorted(range(x.ndim), key=x.stride, reverse=True)
