"""A custom metric for a detector with outputs `scores` [1,N,2] and `boxes` [1,N,4] as corners.

calibwb analyze STUDY --metric examples/detection_metric.py:matched_detections
"""

import numpy as np

SCORE_THRESHOLD = 0.5
IOU_THRESHOLD = 0.5

Outputs = dict[str, np.ndarray]


def matched_detections(outputs: Outputs, truth: np.ndarray | None, fp32_outputs: Outputs) -> float:
    """Return the F1 score of one image's detections against `truth` or, without it, against FP32's detections."""
    actual = decode_boxes(outputs)
    expected = decode_boxes(fp32_outputs) if truth is None else list(truth.reshape(-1, 4))
    match_count = sum(any(compute_iou(box, other) > IOU_THRESHOLD for other in actual) for box in expected)
    box_count = len(actual) + len(expected)
    return 2 * min(match_count, len(actual)) / box_count if box_count else 1.0


def decode_boxes(outputs: Outputs) -> list[np.ndarray]:
    """Return the boxes above SCORE_THRESHOLD, after non-maximum suppression."""
    scores = outputs["scores"][0, :, 1]
    boxes = outputs["boxes"][0]
    selected: list[np.ndarray] = []
    for index in np.argsort(-scores)[: np.count_nonzero(scores > SCORE_THRESHOLD)]:
        if all(compute_iou(boxes[index], box) <= IOU_THRESHOLD for box in selected):
            selected.append(boxes[index])
    return selected


def compute_iou(first: np.ndarray, second: np.ndarray) -> float:
    intersection = (np.minimum(first[2:], second[2:]) - np.maximum(first[:2], second[:2])).clip(0).prod()
    return intersection / ((first[2:] - first[:2]).prod() + (second[2:] - second[:2]).prod() - intersection)
