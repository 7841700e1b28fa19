"""Small detectors with the output heads of real ones."""

import numpy as np
from builders import ModelBuilder

SIZE = 64
STRIDES = (8, 16)
CLASS_COUNT = 3
BIN_COUNT = 16


def add_yolov8_head(net):
    """Add a backbone and the head that Ultralytics exports. Return the output, of shape [1, 4 + classes, anchors]."""
    x = net.input((1, 3, SIZE, SIZE))
    levels = []
    for stride in STRIDES:
        features = net.Relu(net.Conv(x, net.weight(16, 3, stride, stride), strides=[stride, stride]))
        bins = net.Conv(features, 3 * net.weight(4 * BIN_COUNT, 16, 1, 1))
        logits = net.Conv(features, 2 * net.weight(CLASS_COUNT, 16, 1, 1), np.full(CLASS_COUNT, -2.0))
        levels.append(net.Reshape(net.Concat(bins, logits, axis=1), [1, 4 * BIN_COUNT + CLASS_COUNT, -1]))
    bins, logits = net.Split(net.Concat(*levels, axis=2), [4 * BIN_COUNT, CLASS_COUNT], axis=1, out=["bins", "logits"])
    probabilities = net.Softmax(net.Transpose(net.Reshape(bins, [1, 4, BIN_COUNT, -1]), perm=[0, 2, 1, 3]), axis=1)
    distances = net.Conv(probabilities, np.arange(float(BIN_COUNT)).reshape(1, -1, 1, 1))
    before, after = net.Split(net.Reshape(distances, [1, 4, -1]), [2, 2], axis=1, out=["before", "after"])
    grids = [np.indices((SIZE // stride,) * 2)[::-1].reshape(1, 2, -1) + 0.5 for stride in STRIDES]
    strides = np.concatenate([np.full(grid.shape[2], float(s)) for grid, s in zip(grids, STRIDES, strict=True)])
    anchors = np.concatenate(grids, axis=2)
    first, second = net.Sub(anchors, before), net.Add(anchors, after)
    boxes = net.Mul(net.Concat(net.Div(net.Add(first, second), 2.0), net.Sub(second, first), axis=1), strides)
    return net.Concat(boxes, net.Sigmoid(logits), axis=1, out="output")


def save_yolov8(directory):
    net = ModelBuilder()
    return net.save(directory, add_yolov8_head(net))


def save_yolov8_with_nms(directory):
    """Save a detector whose output has a data-dependent number of rows: x1, y1, x2, y2, score, class."""
    net = ModelBuilder()
    boxes, scores = net.Split(add_yolov8_head(net), [4, CLASS_COUNT], axis=1, out=["boxes", "scores"])
    centres, sizes = net.Split(net.Transpose(boxes, perm=[0, 2, 1]), [2, 2], axis=2, out=["centres", "sizes"])
    half_sizes = net.Div(sizes, 2.0)
    corners = net.Concat(net.Sub(centres, half_sizes), net.Add(centres, half_sizes), axis=2)
    selected = net.NonMaxSuppression(corners, scores, [20], [0.65], [0.3])
    selected_boxes = net.GatherND(corners, net.Gather(selected, [0, 2], axis=1))
    selected_scores = net.Unsqueeze(net.GatherND(scores, selected), [1])
    classes = net.Cast(net.Gather(selected, [1], axis=1), to=1)
    return net.save(directory, net.Concat(selected_boxes, selected_scores, classes, axis=1, out="detections"))
