"""The confident FP32 boxes that INT8 loses or moves, and those that it adds."""

from dataclasses import dataclass

import numpy as np

from calibwb.metrics.detection.boxes import CLASS, SCORE, compute_iou
from calibwb.metrics.detection.spec import CONFIDENT_SCORE

_MIN_MATCH_IOU = 0.5
_MIN_UNMOVED_IOU = 0.85


@dataclass(frozen=True)
class BoxChanges:
    """Detections of one image. `lost` holds FP32's boxes, and the other fields INT8's."""

    unchanged: np.ndarray
    moved: np.ndarray
    lost: np.ndarray
    new: np.ndarray

    @property
    def change_count(self) -> int:
        return len(self.moved) + len(self.lost) + len(self.new)


def compare_detections(fp32: np.ndarray, int8: np.ndarray) -> BoxChanges:
    """Match the detections from `CONFIDENT_SCORE` on, greedily in the order of `fp32`, within each class."""
    fp32 = fp32[fp32[:, SCORE] >= CONFIDENT_SCORE]
    int8 = int8[int8[:, SCORE] >= CONFIDENT_SCORE]
    overlaps = np.where(fp32[:, None, CLASS] == int8[:, CLASS], compute_iou(fp32, int8), 0)
    is_lost = np.ones(len(fp32), bool)
    match_iou = np.zeros(len(int8))
    for index, row in enumerate(overlaps):
        available = np.where(match_iou == 0, row, 0)
        if available.max(initial=0) >= _MIN_MATCH_IOU:
            match_iou[available.argmax()] = available.max()
            is_lost[index] = False
    is_moved = (match_iou > 0) & (match_iou < _MIN_UNMOVED_IOU)
    return BoxChanges(int8[match_iou >= _MIN_UNMOVED_IOU], int8[is_moved], fp32[is_lost], int8[match_iou == 0])
