"""Non-maximum suppression against ONNX Runtime's operator."""

import numpy as np
import pytest

from calibwb.graph.ir import Node
from calibwb.graph.ort_runner import run_node
from calibwb.metrics.detection.boxes import MAX_DETECTIONS, select_detections


@pytest.mark.parametrize(("candidate_count", "nms_iou"), [(1, 0.5), (700, 0.3), (2000, 0.65)])
def test_suppression_equals_onnx_runtime(candidate_count, nms_iou):
    rng = np.random.default_rng(0)
    corners = rng.uniform(0, 100, (candidate_count, 2))
    boxes = np.hstack([corners, corners + rng.uniform(20, 60, corners.shape)]).astype(np.float32)
    scores = np.linspace(1, 0.1, candidate_count, dtype=np.float32)
    classes = rng.integers(0, 3, candidate_count)
    inputs = {
        "boxes": boxes[None],
        "scores": np.where(np.arange(3)[:, None] == classes, scores, np.float32(0))[None],
        "max_count": np.array([candidate_count]),
        "iou": np.float32([nms_iou]),
        "min_score": np.float32([0.05]),
    }
    selected = run_node(Node("NonMaxSuppression", tuple(inputs), ("selected",)), inputs, {"": 13})["selected"]
    candidates = np.column_stack([boxes, scores, classes])
    expected = candidates[np.sort(selected[:, 2])[:MAX_DETECTIONS]]
    np.testing.assert_array_equal(select_detections(rng.permutation(candidates), 0.05, nms_iou), expected)
