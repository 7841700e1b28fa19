"""Test whether labels belong to predictions: by a seeded permutation test, their numbering and their units."""

import math
from typing import NamedTuple

import numpy as np

_PERMUTATION_COUNT = 4000
_MAX_COMPARISONS = 5e7
_MIN_RENUMBERED_SAMPLES = 10
_MIN_SLOPE_SAMPLES = 30
_MAX_SLOPE = 3
_SLOPE_STANDARD_ERRORS = 4
_MIN_RESCALED_CORRELATION = 0.7
# The conventional labels of positions that no class applies to.
_IGNORED_LABELS = (-100, -1, 255)


class ChanceResult(NamedTuple):
    """`score`, and the scores that 0.05% and 5% of random pairings of the same labels exceed."""

    score: float
    significant_score: float
    suggestive_score: float


def compare_with_chance(predicted: np.ndarray, truth: np.ndarray, are_classes: bool) -> ChanceResult:
    """Compare the accuracy, or the mean rank correlation, of two [samples, positions] arrays with chance.

    A missing label is NaN.
    """
    if are_classes:
        sample_count = math.isqrt(int(_MAX_COMPARISONS / truth.shape[1]))
        truth = truth[:sample_count]
        matches = np.array([(truth == row).sum(axis=1) for row in predicted[:sample_count]], np.float32)
        similarity = matches / max(int(np.isfinite(truth).sum()), 1)
    else:
        similarity = _normalize_ranks(predicted) @ _normalize_ranks(truth).T / truth.shape[1]
    rows = np.arange(len(truth))
    score = float(similarity[rows, rows].sum(dtype=np.float64))
    if (truth == truth[0]).all():
        # Shuffling equal labels changes nothing. Accuracy must then exceed 50%, and a correlation is undefined.
        threshold = 0.5 if are_classes else -1.0
        return ChanceResult(score, threshold, threshold)
    random = np.random.default_rng(0)
    shuffled = [similarity[rows, random.permutation(rows)].sum(dtype=np.float64) for _ in range(_PERMUTATION_COUNT)]
    significant, suggestive = np.quantile(shuffled, [0.9995, 0.95], method="higher") + 1e-6
    return ChanceResult(score, float(significant), float(suggestive))


def compute_rank_correlation(predicted: np.ndarray, truth: np.ndarray) -> float:
    """Return Spearman's correlation of two vectors."""
    return float(np.vdot(_normalize_ranks(predicted[:, None]), _normalize_ranks(truth[:, None])))


def _normalize_ranks(values: np.ndarray) -> np.ndarray:
    """Return each column's ranks with zero mean and unit norm. Ties share a rank, and NaN becomes 0."""
    ranks = np.zeros(values.shape, np.float32)
    for index, column in enumerate(values.T):
        is_known = np.isfinite(column)
        known = column[is_known]
        ascending = np.sort(known)
        ranks[is_known, index] = (
            np.searchsorted(ascending, known, "left") + np.searchsorted(ascending, known, "right") - len(known)
        )
    return ranks / np.maximum(np.linalg.norm(ranks, axis=0), 1)


def find_rescaled_targets(predicted: np.ndarray, truth: np.ndarray) -> dict[int, float]:
    """Return the slope of `truth` on `predicted` for each column where it shows that the two have different units.

    The slope is near 1 for a fitted model. A noisy model has a smaller one, but then also a low correlation.
    """
    slopes = {}
    for index, (predictions, labels) in enumerate(zip(predicted.T, truth.T, strict=True)):
        is_known = np.isfinite(predictions) & np.isfinite(labels)
        count = np.count_nonzero(is_known)
        if count < _MIN_SLOPE_SAMPLES:
            continue
        (prediction_variance, covariance), (_, label_variance) = np.cov(predictions[is_known], labels[is_known])
        if covariance <= 0:
            continue
        slope = covariance / prediction_variance
        correlation = covariance / math.sqrt(prediction_variance * label_variance)
        margin = _SLOPE_STANDARD_ERRORS * slope / correlation * math.sqrt(max(1 - correlation**2, 0) / (count - 2))
        is_too_small = slope + margin < 1 / _MAX_SLOPE and correlation > _MIN_RESCALED_CORRELATION
        if slope - margin > _MAX_SLOPE or is_too_small:
            slopes[index] = float(slope)
    return slopes


def find_renumbered_classes(predicted: np.ndarray, truth: np.ndarray) -> list[tuple[float, float]]:
    """Return (label, class) pairs where the model predicts that class for that label, and seldom for any other.

    A weak model that merges a label into another class also predicts that class for its own label.
    """
    is_known = np.isfinite(truth)
    rows = np.nonzero(is_known)[0]
    classes = predicted[is_known]
    labels = truth[is_known]
    pairs = []
    for label in np.unique(labels):
        has_label = labels == label
        if len(np.unique(rows[has_label])) < _MIN_RENUMBERED_SAMPLES:
            continue
        values, counts = np.unique(classes[has_label], return_counts=True)
        majority = values[counts.argmax()]
        is_consistent = counts.max() >= 0.8 * max(has_label.sum(), np.count_nonzero(classes == majority))
        own_predictions = classes[labels == majority]
        is_own_label_missed = len(own_predictions) == 0 or np.mean(own_predictions == majority) < 0.2
        if majority != label and is_consistent and is_own_label_missed and label not in _IGNORED_LABELS:
            pairs.append((float(label), float(majority)))
    return pairs
