"""Signal-to-noise ratios in dB, always finite."""

import math

import numpy as np

MAX_SQNR_DB = 200.0


def compute_sqnr_db(signal: float, noise: float) -> float:
    """Return 10 log10(`signal` / `noise`), clamped to `MAX_SQNR_DB`, which an exact result has."""
    if noise <= 0:
        return MAX_SQNR_DB
    if signal <= 0 or not math.isfinite(noise):
        return -MAX_SQNR_DB
    return max(min(10 * math.log10(signal / noise), MAX_SQNR_DB), -MAX_SQNR_DB)


def convert_to_decibels(ratio: np.ndarray) -> np.ndarray:
    """Convert signal-to-noise ratios to dB. 0 / 0 is an exact result."""
    return np.asarray(np.clip(10 * np.log10(np.nan_to_num(ratio, nan=np.inf)), -MAX_SQNR_DB, MAX_SQNR_DB))


def estimate_gain_db(removed: float, explained: float) -> float:
    """Return the SQNR gain from removing the share `removed` of the output error. A negative share adds error.

    `explained` is the sum of the layers' estimated errors over the measured error. Its difference from 1 is attributed
    to the largest shares, so the remaining error approaches its own estimate as `removed` approaches 1.
    """
    if removed < 0:
        return compute_sqnr_db(1, 1 - removed)
    return max(compute_sqnr_db(1, max(1 - removed, 1e-12) * max(explained, 1e-3) ** removed), 0)
