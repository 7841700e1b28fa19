"""Match one image's detections to its objects by the rules of `COCOeval` in pycocotools."""

import numpy as np

from calibwb.metrics.detection.boxes import CLASS, compute_areas, compute_iou

SIZES = ("all", "small", "medium", "large")
# The inclusive bounds of each size's area, in pixels of the original image.
_MIN_AREAS = np.array([0, 0, 32**2, 96**2])
_MAX_AREAS = np.array([1e10, 32**2, 96**2, 1e10])
_IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
THRESHOLD_BITS = 1 << np.arange(len(_IOU_THRESHOLDS))
_ALL_THRESHOLDS = int(THRESHOLD_BITS.sum())
# Each size and IoU threshold is matched independently. A mask has one bit for each such combination.
_SIZE_SHIFTS = len(_IOU_THRESHOLDS) * np.arange(len(SIZES))
_LOWEST_SIZE_BITS = 1 << _SIZE_SHIFTS
_MAX_DETECTIONS_PER_CLASS = 100

# The columns of an image's labels, after the box in pixels of the input. A row of class -1 is padding.
LABEL_CLASS = 4
LABEL_IS_CROWD = 5
# The object's area in pixels of the original image, and the number of those pixels per pixel of the input.
LABEL_AREA = 6
LABEL_AREA_SCALE = 7
LABEL_SIZE = 8

# The columns of a match row, after those of a detection. `MATCHED` and `IGNORED` each begin one column for each of
# `SIZES`, which holds a bit for each IoU threshold. The row of a reference object uses only `IGNORED`.
# `IMAGE` is the image's index within its sample.
SOURCE = 6
IMAGE = 7
MATCHED = 8
IGNORED = 12
MATCH_SIZE = 16

# The values of `SOURCE`.
FP32 = 0
INT8 = 1
REFERENCE = 2


def create_labels(boxes: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Return label rows for `boxes`, with areas in pixels of the input."""
    return np.column_stack([boxes, classes, np.zeros(len(boxes)), compute_areas(boxes), np.ones(len(boxes))])


def match_image(fp32: np.ndarray, int8: np.ndarray, labels: np.ndarray, image_index: int = 0) -> np.ndarray:
    """Return the match rows of both models' detections, which are in descending order of score, and of the objects."""
    area_scale = float(labels[0, LABEL_AREA_SCALE]) if len(labels) else 1.0
    objects = labels[labels[:, LABEL_CLASS] >= 0].astype(np.float64)
    object_rows = np.zeros((len(objects), MATCH_SIZE))
    object_rows[:, :4] = objects[:, :4]
    object_rows[:, CLASS] = objects[:, LABEL_CLASS]
    object_rows[:, SOURCE] = REFERENCE
    is_ignored = _is_outside_sizes(objects[:, LABEL_AREA]) | (objects[:, LABEL_IS_CROWD, None] > 0)
    object_rows[:, IGNORED:] = is_ignored
    fp32_rows = _match_detections(fp32, FP32, objects, is_ignored, area_scale)
    int8_rows = _match_detections(int8, INT8, objects, is_ignored, area_scale)
    rows = np.concatenate([fp32_rows, int8_rows, object_rows])
    rows[:, IMAGE] = image_index
    return rows


def _is_outside_sizes(areas: np.ndarray) -> np.ndarray:
    """Return whether each area is outside each of `SIZES`, as [areas, sizes]."""
    return (areas[:, None] < _MIN_AREAS) | (areas[:, None] > _MAX_AREAS)


def _match_detections(
    detections: np.ndarray, source: int, objects: np.ndarray, is_ignored: np.ndarray, area_scale: float
) -> np.ndarray:
    """Return the match rows of `detections`. `is_ignored` is [objects, sizes]."""
    rows = np.zeros((len(detections), MATCH_SIZE))
    rows[:, :SOURCE] = detections
    rows[:, SOURCE] = source
    classes = rows[:, CLASS].astype(np.int64)
    is_evaluated = _rank_within_class(classes) < _MAX_DETECTIONS_PER_CLASS
    is_crowd = objects[:, LABEL_IS_CROWD] > 0
    is_comparable = (classes[:, None] == objects[:, LABEL_CLASS].astype(np.int64)) & is_evaluated[:, None]
    ious = np.where(is_comparable, compute_iou(rows, objects, is_crowd), 0)
    regular, ignored = _assign_objects(ious, is_ignored, is_crowd)[..., None] >> _SIZE_SHIFTS & _ALL_THRESHOLDS
    matched = regular | ignored
    # An unmatched detection is ignored at sizes other than its own, and at all sizes beyond the limit of its class.
    is_exempt = _is_outside_sizes(compute_areas(detections) * area_scale) | ~is_evaluated[:, None]
    rows[:, MATCHED:IGNORED] = matched
    rows[:, IGNORED:] = np.where(is_exempt, ignored | (_ALL_THRESHOLDS & ~matched), ignored)
    return rows


def _rank_within_class(classes: np.ndarray) -> np.ndarray:
    """Return the number of earlier entries of the same class."""
    order = np.argsort(classes, kind="stable")
    ranks = np.empty(len(classes), np.int64)
    ranks[order] = np.arange(len(classes)) - np.searchsorted(classes[order], classes[order])
    return ranks


def _assign_objects(ious: np.ndarray, is_ignored: np.ndarray, is_crowd: np.ndarray) -> np.ndarray:
    """Return the masks of each detection's matches to regular and to ignored objects, as [2, detections].

    In order, each detection takes the available object of the highest IoU, and the last of equal ones. It takes an
    ignored object only if it finds no regular one. A crowd remains available.
    """
    detection_indices, object_indices = np.nonzero(ious >= _IOU_THRESHOLDS[0])
    pair_ious = ious[detection_indices, object_indices]
    threshold_masks = (1 << np.searchsorted(_IOU_THRESHOLDS, pair_ious, side="right")) - 1
    # Each pair is a candidate twice: of kind 0 at the sizes where its object is regular, and of kind 1 at the others.
    size_bits = np.array([~is_ignored, is_ignored]) @ _LOWEST_SIZE_BITS
    pair_masks = size_bits[:, object_indices] * threshold_masks
    kinds, pairs = np.nonzero(pair_masks)
    order = np.lexsort([-object_indices[pairs], -pair_ious[pairs], kinds, detection_indices[pairs]])
    candidates = np.column_stack([detection_indices[pairs], object_indices[pairs], kinds, pair_masks[kinds, pairs]])

    matches = np.zeros((2, len(ious)), np.int64)
    detection_masks = [0] * len(ious)
    object_masks = [0] * len(is_crowd)
    for detection_index, object_index, kind, mask in candidates[order].tolist():
        if available := mask & ~detection_masks[detection_index] & ~object_masks[object_index]:
            matches[kind, detection_index] |= available
            detection_masks[detection_index] |= available
            if not is_crowd[object_index]:
                object_masks[object_index] |= available
    return matches
