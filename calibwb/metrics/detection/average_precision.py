"""COCO's 101-point interpolated average precision from match rows, under any weights of the samples."""

import numpy as np

from calibwb.metrics.detection.boxes import CLASS, SCORE
from calibwb.metrics.detection.matching import IGNORED, MATCHED, REFERENCE, SIZES, SOURCE, THRESHOLD_BITS
from calibwb.metrics.scores import SampleStatistics

_RECALL_THRESHOLDS = np.linspace(0, 1, 101)


class AveragePrecision:
    """The ranked detections of `source`, FP32 or INT8, against the objects of one of `SIZES`.

    All precision-recall curves, one for each IoU threshold and class, are concatenated, so that an evaluation is a
    few array operations. A curve has a point at each true positive.

    Attributes:
        classes: The class indices that have objects, in ascending order.
    """

    def __init__(self, matches: SampleStatistics, source: int, size: str = "all") -> None:
        rows = matches.rows
        size_index = SIZES.index(size)
        is_object = (rows[:, SOURCE] == REFERENCE) & (rows[:, IGNORED + size_index] == 0)
        classes, self._object_classes = np.unique(rows[is_object, CLASS], return_inverse=True)
        self.classes = classes.astype(np.int64)
        self._object_samples = matches.sample_indices[is_object]

        order = np.flatnonzero((rows[:, SOURCE] == source) & np.isin(rows[:, CLASS], classes))
        order = order[np.lexsort([-rows[order, SCORE], rows[order, CLASS]])]
        self._samples = matches.sample_indices[order]
        detection_classes = np.searchsorted(classes, rows[order, CLASS])
        is_matched = (rows[order, MATCHED + size_index].astype(np.int64) & THRESHOLD_BITS[:, None]) > 0
        is_ignored = (rows[order, IGNORED + size_index].astype(np.int64) & THRESHOLD_BITS[:, None]) > 0

        thresholds, self._ranks = np.nonzero(is_matched & ~is_ignored)
        self._point_classes = detection_classes[self._ranks]
        self._curves = thresholds * len(classes) + self._point_classes
        self._curve_starts = np.searchsorted(self._curves, self._curves)
        self._class_starts = np.searchsorted(detection_classes, self._point_classes)
        ignored_keys = np.flatnonzero(is_ignored)
        self._ignored_ranks = ignored_keys % max(len(order), 1)
        self._ignored_starts = np.searchsorted(ignored_keys, thresholds * len(order) + self._class_starts)
        self._ignored_stops = np.searchsorted(ignored_keys, thresholds * len(order) + self._ranks)

    def count_objects(self, weights: np.ndarray) -> np.ndarray:
        return np.bincount(self._object_classes, weights[self._object_samples], len(self.classes))

    def compute_by_class(self, weights: np.ndarray) -> np.ndarray:
        """Return AP as [IoU thresholds, classes] if sample i occurs `weights[i]` times; NaN for an absent class."""
        object_counts = self.count_objects(weights)
        ranked_weights = weights[self._samples]
        all_sums = _compute_prefix_sums(ranked_weights)
        ignored_sums = _compute_prefix_sums(ranked_weights[self._ignored_ranks])
        true_sums = _compute_prefix_sums(ranked_weights[self._ranks])
        true_counts = true_sums[1:] - true_sums[self._curve_starts]
        detection_counts = all_sums[self._ranks + 1] - all_sums[self._class_starts]
        detection_counts -= ignored_sums[self._ignored_stops] - ignored_sums[self._ignored_starts]
        precision = true_counts / np.maximum(detection_counts, 1)
        # The offset of each curve keeps the running maximum from crossing into the preceding curve.
        envelope = np.maximum.accumulate((precision - 2 * self._curves)[::-1])[::-1] + 2 * self._curves
        recall = true_counts / np.maximum(object_counts[self._point_classes], 1)
        reached_counts = np.searchsorted(_RECALL_THRESHOLDS, recall, side="right")
        is_first = self._curve_starts == np.arange(len(recall))
        increments = np.where(is_first, reached_counts, np.diff(reached_counts, prepend=0))
        shape = (len(THRESHOLD_BITS), len(self.classes))
        sums = np.bincount(self._curves, envelope * increments, shape[0] * shape[1]).reshape(shape)
        return np.where(object_counts > 0, sums / len(_RECALL_THRESHOLDS), np.nan)

    def compute_map(self, weights: np.ndarray) -> tuple[float, float]:
        """Return mAP50-95 and mAP50, or NaN if no sample of positive weight has an object."""
        values = self.compute_by_class(weights)
        values = values[:, np.isfinite(values[0])]
        return (float(values.mean()), float(values[0].mean())) if values.size else (np.nan, np.nan)


def _compute_prefix_sums(values: np.ndarray) -> np.ndarray:
    return np.concatenate([[0.0], values.cumsum()])
