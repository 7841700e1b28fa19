"""Histograms whose bins do not depend on the data, so that any two can be added.

A value's bin is the sign, the exponent and the first six mantissa bits of its float32 form: bins are
at most 1.6% wide, from 2**-32 to 2**32 on each side of zero. The two middle bins hold all smaller magnitudes.
"""

import numpy as np

# A value's code is its float32 bit pattern, shifted right by SHIFT.
SHIFT = 17
CODES = 1 << (32 - SHIFT)
_EXPONENT_BIAS = 127
_MANTISSA_BITS = 6
_FIRST_CODE = (_EXPONENT_BIAS - 32) << _MANTISSA_BITS
_LAST_CODE = (_EXPONENT_BIAS + 32) << _MANTISSA_BITS
_BINS_PER_SIGN = _LAST_CODE - _FIRST_CODE

_POSITIVE_EDGES = (
    (np.arange(_FIRST_CODE + 1, _LAST_CODE + 1, dtype=np.uint32) << SHIFT).view(np.float32).astype(np.float64)
)
EDGES = np.concatenate([-_POSITIVE_EDGES[::-1], [0], _POSITIVE_EDGES])
CENTRES = (EDGES[1:] + EDGES[:-1]) / 2
CENTRES[_BINS_PER_SIGN - 1 : _BINS_PER_SIGN + 1] = 0
BIN_COUNT = len(CENTRES)
_magnitude_bins = np.clip(np.arange(CODES // 2) - _FIRST_CODE, 0, _BINS_PER_SIGN - 1)
BIN_BY_CODE = np.concatenate([_BINS_PER_SIGN + _magnitude_bins, _BINS_PER_SIGN - 1 - _magnitude_bins])


def count_below(counts: np.ndarray, values: np.ndarray | list[float]) -> np.ndarray:
    """Return the cumulative count at each of `values`, assuming a uniform distribution within a bin."""
    return np.interp(values, EDGES, np.concatenate([[0], np.cumsum(counts)]))


def compute_fraction_outside(counts: np.ndarray, low: float, high: float) -> float:
    """Return the fraction of `counts` in bins that lie entirely outside [`low`, `high`]."""
    below_count = min(int(EDGES[1:].searchsorted(min(low, 0))), _BINS_PER_SIGN - 1)
    first_above = max(int(EDGES[:-1].searchsorted(max(high, 0), side="right")), _BINS_PER_SIGN + 1)
    return float((counts[:below_count].sum() + counts[first_above:].sum()) / max(counts.sum(), 1))
