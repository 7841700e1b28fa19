"""How much an error in each element of a detector's outputs changes its detections."""

import numpy as np

from calibwb.graph.ir import Arrays
from calibwb.metrics.detection.decoders import DECODERS, Candidates, DecoderContext
from calibwb.metrics.detection.spec import CONFIDENT_SCORE, DetectionSpec

_BOX_FIELD_COUNT = 4
_FINITE_DIFFERENCE_STEP = 1e-3
# The largest squared slope of the sigmoid and of the softmax.
_LOGIT_WEIGHT = 1 / 16
# The weight of a background query's logits, which can become a false positive.
_BACKGROUND_WEIGHT = 0.01


def compute_image_error_weights(spec: DetectionSpec, outputs: Arrays) -> Arrays:
    """Return weights under which a squared error is in units of scores, and of fractions of a detection's size.

    The result is empty for a user's decoder and for final detections, whose rows have no fixed anchors.
    """
    roles = spec.roles
    box_name = roles.get("predictions") or roles.get("transposed_predictions") or roles.get("boxes")
    if spec.decoder not in DECODERS or spec.decoder == "end-to-end" or box_name is None:
        return {}
    decoder = DECODERS[spec.decoder]
    context = DecoderContext(spec.input_size, roles)
    candidates = decoder.decode(outputs, context)
    has_anchor_columns = "predictions" in roles and decoder is DECODERS["yolov8"]

    def view_rows(array: np.ndarray) -> np.ndarray:
        rows = array.reshape(-1, array.shape[-1])
        return rows.T if has_anchor_columns else rows

    weights = {name: np.ones(outputs[name].shape, np.float32) for name in roles.values()}
    box_weights = view_rows(weights[box_name])
    anchor_count = len(box_weights)
    importance = np.minimum(candidates.scores.reshape(anchor_count, -1).max(axis=1) / CONFIDENT_SCORE, 1) ** 2
    for field in range(_BOX_FIELD_COUNT):
        shifted = outputs[box_name].astype(np.float64, order="C")
        view_rows(shifted)[:, field] += _FINITE_DIFFERENCE_STEP
        slopes = _compute_relative_slopes(candidates, decoder.decode(outputs | {box_name: shifted}, context))
        box_weights[:, field] = importance * slopes.reshape(anchor_count, -1)[:, 0]
    if spec.decoder in ("yolox", "yolov5"):
        # A class score counts only through its product with the objectness.
        box_weights[:, _BOX_FIELD_COUNT + 1 :] = view_rows(outputs[box_name])[:, _BOX_FIELD_COUNT, None] ** 2
    if spec.decoder in ("detr", "rt-detr"):
        view_rows(weights[roles["scores"]])[:] = _LOGIT_WEIGHT * (importance[:, None] + _BACKGROUND_WEIGHT)
    # A crowded image must not outweigh all others.
    return {name: np.nan_to_num(array / (1 + importance.sum()), posinf=0) for name, array in weights.items()}


def _compute_relative_slopes(original: Candidates, shifted: Candidates) -> np.ndarray:
    """Return each box's summed squared corner displacement per step, in units of its width and height."""
    with np.errstate(all="ignore"):
        sizes = original.boxes[:, 2:] - original.boxes[:, :2]
        sizes = np.maximum(sizes, np.nanmedian(sizes) / 10)
        displacements = (shifted.boxes - original.boxes) / np.tile(sizes, 2) / _FINITE_DIFFERENCE_STEP
        return np.asarray(np.square(displacements).sum(axis=1))
