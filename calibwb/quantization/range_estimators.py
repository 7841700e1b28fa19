"""Range estimators. All read the same stored histogram, so changing the method needs no new pass over the data."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from calibwb.metrics import histogram
from calibwb.metrics.histogram import CENTRES, EDGES
from calibwb.quantization.dtypes import INT8
from calibwb.quantization.statistics import Range, TensorStatistics

# The candidate bounds of the MSE search, as fractions of the observed minimum and maximum.
_BOUND_FRACTIONS = np.concatenate([np.geomspace(1 / 256, 0.25, 32, endpoint=False), np.linspace(0.25, 1, 49)])
_KL_BIN_COUNT = 2048
_KL_SEARCH_STRIDE = 32


@dataclass(frozen=True)
class SaturationPenalty:
    """The weight of the saturation error relative to the rounding error.

    Attributes:
        factor: The constant weight.
        exponent: Saturating `x` at the bound `t` is also weighted by `(x / t) ** exponent`. An exponent of 2 models
            a normalization that divides by the saturated value.
    """

    factor: float = 1.0
    exponent: int = 0


NO_PENALTY = SaturationPenalty()


def estimate_percentile_range(tensor: TensorStatistics, symmetric: bool, percentile: float) -> Range:
    """Return the range that excludes the same fraction of each tail or, if `symmetric`, the largest magnitudes."""
    low, high = tensor.range
    excluded_count = tensor.counts.sum() * (1 - percentile / 100)
    if symmetric:
        negative_counts, positive_counts = np.split(tensor.counts, 2)
        tail_counts = np.cumsum(positive_counts[::-1] + negative_counts)
        threshold = EDGES[-1 - np.searchsorted(tail_counts, excluded_count, side="right")]
        return max(low, -threshold), min(high, threshold)
    low_bin_count = np.searchsorted(np.cumsum(tensor.counts), excluded_count / 2, side="right")
    high_bin_count = np.searchsorted(np.cumsum(tensor.counts[::-1]), excluded_count / 2, side="right")
    return max(low, EDGES[low_bin_count]), min(high, EDGES[-1 - high_bin_count])


def estimate_mse_range(tensor: TensorStatistics, symmetric: bool, penalty: SaturationPenalty = NO_PENALTY) -> Range:
    """Return the INT8 range with the least squared error. Of equal ones, return the widest."""
    low = min(tensor.range[0], 0)
    high = max(tensor.range[1], 0)
    if symmetric:
        thresholds = _BOUND_FRACTIONS * max(-low, high)
        lows = np.maximum(-thresholds, low)
        highs = np.minimum(thresholds, high)
    else:
        lows = (_BOUND_FRACTIONS * low)[:, None]
        highs = (_BOUND_FRACTIONS * high)[None, :]
    errors = compute_squared_error(tensor, lows, highs, symmetric, penalty)
    best_index = errors.size - 1 - np.argmin(errors.ravel()[::-1])
    lows, highs = np.broadcast_arrays(lows, highs)
    return float(lows.flat[best_index]), float(highs.flat[best_index])


def compute_squared_error(
    tensor: TensorStatistics,
    lows: np.ndarray,
    highs: np.ndarray,
    symmetric: bool,
    penalty: SaturationPenalty = NO_PENALTY,
) -> np.ndarray:
    """Return the summed squared error of the histogram in INT8, for each range of the broadcast `lows` and `highs`."""
    is_occupied = tensor.counts > 0
    values = np.clip(CENTRES[is_occupied], min(tensor.range[0], 0), max(tensor.range[1], 0))
    counts = tensor.counts[is_occupied].astype(np.float64)
    upper_error = _compute_saturation_error(values, counts, highs, penalty.exponent)
    lower_error = _compute_saturation_error(-values[::-1], counts[::-1], -lows, penalty.exponent)
    rounding_error = _compute_rounding_error(values, counts, INT8.compute_scale(lows, highs, symmetric))
    return np.asarray(penalty.factor * (upper_error + lower_error) + rounding_error)


def estimate_entropy_range(tensor: TensorStatistics) -> Range:
    """Return the range that minimizes the KL divergence between the saturated and the quantized distribution."""
    low, high = tensor.range
    level_count = INT8.level_count // 2 if low < 0 < high else INT8.level_count
    edges = np.linspace(0, max(-low, high), _KL_BIN_COUNT + 1)
    nonzero_counts = np.where(CENTRES == 0, 0, tensor.counts)
    counts = np.diff(histogram.count_below(nonzero_counts, edges) - histogram.count_below(nonzero_counts, -edges))
    if not counts.any():
        return low, high
    bin_counts = range(_KL_BIN_COUNT, level_count, -_KL_SEARCH_STRIDE)
    threshold = edges[min(bin_counts, key=lambda bin_count: _compute_kl_divergence(counts, bin_count, level_count))]
    return max(low, -threshold), min(high, threshold)


RANGE_ESTIMATORS: dict[str, Callable[[TensorStatistics, bool, float], Range]] = {
    "minmax": lambda tensor, symmetric, percentile: tensor.range,
    "percentile": estimate_percentile_range,
    "entropy": lambda tensor, symmetric, percentile: estimate_entropy_range(tensor),
    "mse": lambda tensor, symmetric, percentile: estimate_mse_range(tensor, symmetric),
}


def _compute_kl_divergence(counts: np.ndarray, bin_count: int, level_count: int) -> float:
    """Return KL(p || q) for `counts` saturated to `bin_count` bins (p) and merged into `level_count` levels (q)."""
    saturated = counts[:bin_count].copy()
    saturated[-1] += counts[bin_count:].sum()
    levels = np.arange(bin_count) * level_count // bin_count
    is_occupied = saturated > 0
    level_means = np.bincount(levels, counts[:bin_count]) / np.maximum(np.bincount(levels, is_occupied), 1)
    p = saturated[is_occupied] / counts.sum()
    q = np.maximum(level_means[levels][is_occupied] / counts.sum(), 1e-12)
    return float(np.sum(p * np.log(p / q)))


def _compute_rounding_error(values: np.ndarray, counts: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """Return the sum of `min(value**2, scale**2 / 12)` for each of `scales`: a small value rounds to zero."""
    order = np.argsort(np.abs(values))
    small_bin_counts = np.searchsorted(np.abs(values)[order], scales / 12**0.5)
    small_energy = _compute_prefix_sums((counts * values**2)[order])[small_bin_counts]
    large_counts = counts.sum() - _compute_prefix_sums(counts[order])[small_bin_counts]
    return np.asarray(small_energy + large_counts * scales**2 / 12)


def _compute_saturation_error(values: np.ndarray, counts: np.ndarray, bounds: np.ndarray, exponent: int) -> np.ndarray:
    """Return the sum of `(value - bound)**2 * (value / bound)**exponent` over the ascending `values` above a bound."""
    weights = counts * values**exponent
    tail_bin_counts = len(values) - np.searchsorted(values, bounds, side="right")
    total_weight, first_moment, second_moment = (
        _compute_prefix_sums((weights * values**power)[::-1])[tail_bin_counts] for power in range(3)
    )
    error = np.maximum(second_moment - 2 * bounds * first_moment + bounds**2 * total_weight, 0)
    return np.asarray(error / np.maximum(bounds**exponent, 1e-60))


def _compute_prefix_sums(values: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(values)])
