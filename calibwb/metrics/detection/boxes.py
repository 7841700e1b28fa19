"""Box arithmetic. A box is (x1, y1, x2, y2); a detection is a box followed by its score and class index."""

import numpy as np

SCORE = 4
CLASS = 5
DETECTION_SIZE = 6
MAX_DETECTIONS = 300
# Bounds the time of non-maximum suppression when quantization has raised every score.
_MAX_NMS_CANDIDATES = 5000
# The number of candidates that are compared at once. It divides `_MAX_NMS_CANDIDATES`.
_NMS_BLOCK_SIZE = 200


def convert_centres_to_corners(boxes: np.ndarray) -> np.ndarray:
    """Convert rows of (centre x, centre y, width, height)."""
    return np.hstack([boxes[:, :2] - boxes[:, 2:4] / 2, boxes[:, :2] + boxes[:, 2:4] / 2])


def compute_areas(boxes: np.ndarray) -> np.ndarray:
    return np.maximum(boxes[:, 2] - boxes[:, 0], 0) * np.maximum(boxes[:, 3] - boxes[:, 1], 0)


def compute_iou(first: np.ndarray, second: np.ndarray, is_crowd: np.ndarray | None = None) -> np.ndarray:
    """Return the intersection over union of each pair, as [len(first), len(second)].

    For the boxes of `second` that `is_crowd` marks, the union is the box of `first` alone, as in COCO.
    """
    widths = np.minimum(first[:, 2, None], second[:, 2]) - np.maximum(first[:, 0, None], second[:, 0])
    heights = np.minimum(first[:, 3, None], second[:, 3]) - np.maximum(first[:, 1, None], second[:, 1])
    intersection = np.maximum(widths, 0) * np.maximum(heights, 0)
    first_areas = compute_areas(first)[:, None]
    union = first_areas + compute_areas(second) - intersection
    if is_crowd is not None:
        union = np.where(is_crowd, first_areas, union)
    return intersection / np.maximum(union, 1e-12)


def select_detections(candidates: np.ndarray, score_threshold: float, nms_iou: float | None) -> np.ndarray:
    """Return the best finite candidates by descending score, after NMS within each class unless `nms_iou` is None."""
    candidates = candidates[np.isfinite(candidates).all(axis=1) & (candidates[:, SCORE] >= score_threshold)]
    candidates = candidates[np.argsort(-candidates[:, SCORE], kind="stable")]
    if nms_iou is None:
        return candidates[:MAX_DETECTIONS]
    selected = candidates[:0]
    for start in range(0, min(len(candidates), _MAX_NMS_CANDIDATES), _NMS_BLOCK_SIZE):
        block = candidates[start : start + _NMS_BLOCK_SIZE]
        block = block[~_find_overlaps(selected, block, nms_iou).any(axis=0)]
        overlaps = np.triu(_find_overlaps(block, block, nms_iou), 1)
        is_suppressed = np.zeros(len(block), bool)
        for index in np.flatnonzero(overlaps.any(axis=1)):
            if not is_suppressed[index]:
                is_suppressed |= overlaps[index]
        selected = np.concatenate([selected, block[~is_suppressed]])
        if len(selected) >= MAX_DETECTIONS:
            break
    return selected[:MAX_DETECTIONS]


def _find_overlaps(first: np.ndarray, second: np.ndarray, nms_iou: float) -> np.ndarray:
    """Return whether each pair of detections has the same class and an IoU above `nms_iou`."""
    return (first[:, CLASS, None] == second[:, CLASS]) & (compute_iou(first, second) > nms_iou)
