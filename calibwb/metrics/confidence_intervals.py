"""95% confidence intervals from independent blocks of samples."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

MAX_BLOCK_COUNT = 64
# The 97.5% quantile of the standard normal distribution.
_NORMAL_QUANTILE = 1.959964


class ConfidenceInterval(NamedTuple):
    """An estimate and its bounds, which are infinite if there are too few blocks."""

    value: float
    low: float
    high: float
    blocks: int


def assign_blocks(ids: Sequence[str], times: Sequence[int | None], span: int | None) -> np.ndarray:
    """Return each sample's block index. Windows that start within `span` rows overlap, so they share a block."""
    if span is None:
        # Equal samples have equal ids, and so do not count as independent.
        return np.unique(ids, return_inverse=True)[1] % MAX_BLOCK_COUNT
    start_rows = np.array([time or 0 for time in times])
    start_rows -= start_rows.min()
    row_count = start_rows.max() + 1
    block_count = np.clip(round(row_count / span), 1, MAX_BLOCK_COUNT)
    return np.unique(start_rows * block_count // row_count, return_inverse=True)[1]


def sum_by_block(blocks: np.ndarray, *columns: np.ndarray) -> np.ndarray:
    """Return the sum of each of `columns` within each non-empty block, as [columns, blocks]."""
    return np.array([np.bincount(blocks, column)[np.unique(blocks)] for column in columns])


def compute_ratio_interval(
    numerators: np.ndarray, denominators: np.ndarray, transform: Callable[[np.ndarray], np.ndarray] = np.asarray
) -> ConfidenceInterval:
    """Return the interval of `transform(sum(numerators) / sum(denominators))`, by a jackknife over blocks.

    Errors are skewed, so a symmetric Student's t interval undercovers the long tail. That side is widened by the first
    Edgeworth term.
    """
    from scipy.special import stdtrit

    block_count = len(numerators)
    with np.errstate(all="ignore"):
        value = float(transform(numerators.sum() / denominators.sum()))
        leave_one_out = transform((numerators.sum() - numerators) / (denominators.sum() - denominators))
    if block_count < 3 or not np.isfinite(leave_one_out).all():
        return ConfidenceInterval(value, -math.inf, math.inf, block_count)
    deviations = leave_one_out.mean() - leave_one_out
    standard_error = math.sqrt((block_count - 1) * np.mean(deviations**2))
    t_quantile = float(stdtrit(block_count - 1, 0.975))
    skewness = np.mean(deviations**3) / np.mean(deviations**2) ** 1.5 if standard_error > 1e-30 else 0
    skew_correction = float(skewness) * (2 * t_quantile * t_quantile + 1) / (6 * math.sqrt(block_count))
    low = value - (t_quantile - min(skew_correction, 0)) * standard_error
    high = value + (t_quantile + max(skew_correction, 0)) * standard_error
    return ConfidenceInterval(value, low, high, block_count)


def compute_paired_proportion_interval(lost_count: int, gained_count: int, sample_count: int) -> ConfidenceInterval:
    """Return the loss of accuracy, as a fraction, from paired binary outcomes (Bonett and Price).

    Unlike a t interval, it has a nonzero width when `lost_count` and `gained_count` are 0.
    """
    lost_rate = (lost_count + 1) / (sample_count + 2)
    gained_rate = (gained_count + 1) / (sample_count + 2)
    centre = lost_rate - gained_rate
    half_width = _NORMAL_QUANTILE * math.sqrt((lost_rate + gained_rate - centre**2) / (sample_count + 2))
    value = (lost_count - gained_count) / sample_count
    return ConfidenceInterval(value, centre - half_width, centre + half_width, sample_count)


def compute_quantile_interval(values: np.ndarray, blocks: np.ndarray, level: float) -> ConfidenceInterval:
    """Return the `level` quantile of `values`, by inverting the interval of the fraction below it (Woodruff)."""
    value = float(np.quantile(values, level))
    fraction_below = compute_ratio_interval(*sum_by_block(blocks, values <= value, np.ones(len(values))))
    binomial_half_width = _NORMAL_QUANTILE * math.sqrt(level * (1 - level) / len(values))
    half_width = max(fraction_below.high - fraction_below.value, binomial_half_width)
    if not math.isfinite(half_width):
        return ConfidenceInterval(value, -math.inf, math.inf, fraction_below.blocks)
    low, high = np.quantile(values, np.clip([level - half_width, level + half_width], 0, 1))
    return ConfidenceInterval(value, float(low), float(high), fraction_below.blocks)


def compute_bootstrap_interval(
    compute_statistic: Callable[[np.ndarray], float],
    weights: np.ndarray,
    blocks: np.ndarray,
    replicate_count: int,
    resolution: float = 0.0,
) -> ConfidenceInterval:
    """Return the interval of `compute_statistic(weights)`, by a seeded bootstrap over blocks.

    The percentile interval undercovers with few blocks, and Student's t interval with a skewed statistic, so the
    result contains both.

    Args:
        compute_statistic: Takes one weight a sample. A replicate for which it is not finite is left out.
        weights: 1 for each sample that counts, and 0 for any other.
        blocks: Each sample's block index.
        replicate_count: The number of resamples.
        resolution: The change in the statistic from one more rare event. Resamples cannot show events that were not
            observed, so the variance includes two of each sign, as in the interval of Bonett and Price.
    """
    from scipy.special import ndtr, stdtrit

    value = float(compute_statistic(weights))
    used_blocks = np.unique(blocks[weights > 0])
    block_count = len(used_blocks)
    if block_count < 3:
        return ConfidenceInterval(value, -math.inf, math.inf, block_count)
    counts = np.zeros((replicate_count, blocks.max() + 1))
    probabilities = np.full(block_count, 1 / block_count)
    counts[:, used_blocks] = np.random.default_rng(0).multinomial(block_count, probabilities, replicate_count)
    replicates = np.array([compute_statistic(weights * row[blocks]) for row in counts], np.float64)
    replicates = replicates[np.isfinite(replicates)]
    if len(replicates) < replicate_count / 2:
        return ConfidenceInterval(value, -math.inf, math.inf, block_count)
    # The bootstrap's variance is too small by the factor (n - 1) / n.
    quantile = float(stdtrit(block_count - 1, 0.975)) * math.sqrt(block_count / (block_count - 1))
    half_width = quantile * math.sqrt(replicates.var(ddof=1) + 4 * resolution**2)
    low, high = np.quantile(replicates, ndtr([-quantile, quantile]))
    return ConfidenceInterval(
        value, min(float(low), value - half_width), max(float(high), value + half_width), block_count
    )
