"""The table of decoders, each of which converts one image's model outputs to candidate detections."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from calibwb.graph.ir import Arrays
from calibwb.metrics.detection.boxes import convert_centres_to_corners

# (width, height)
Size = tuple[int, int]

_YOLOX_STRIDES = ((8, 16, 32), (8, 16, 32, 64))
_SOFTMAX_TOLERANCE = 0.02
_HIGH_SCORE = 0.5
_NEGLIGIBLE_SCORE = 0.05


class DecoderMismatchError(Exception):
    """The outputs do not have the decoder's format. The message says what the decoder requires."""


@dataclass(frozen=True)
class DecoderContext:
    """What a decoder needs besides the outputs.

    Attributes:
        input_size: The size of the model's input image.
        roles: The result of the decoder's `find_roles`, so that INT8 outputs are read as the FP32 ones were.
    """

    input_size: Size
    roles: dict[str, str]


@dataclass(frozen=True)
class Candidates:
    """Boxes as corners, with a score and a class each. `class_count` is None if the outputs do not show it."""

    boxes: np.ndarray
    scores: np.ndarray
    classes: np.ndarray
    class_count: int | None = None

    @classmethod
    def from_class_scores(cls, boxes: np.ndarray, class_scores: np.ndarray) -> "Candidates":
        """Give each box its best class."""
        return cls(boxes, class_scores.max(axis=1), class_scores.argmax(axis=1), class_scores.shape[1])


@dataclass(frozen=True)
class Decoder:
    """A format of detector outputs.

    Attributes:
        find_roles: Takes the FP32 outputs of a few images and the input size. Returns the output's name for each role
            that `decode` reads, or raises DecoderMismatchError.
        decode: Returns the candidates of one image, in pixels of the input or in fractions of it.
        needs_nms: Whether the candidates overlap, so that non-maximum suppression must follow.
    """

    find_roles: Callable[[list[Arrays], Size], dict[str, str]]
    decode: Callable[[Arrays, DecoderContext], Candidates]
    needs_nms: bool


def _require(condition: object, requirement: str) -> None:
    if not condition:
        raise DecoderMismatchError(requirement)


def _as_rows(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1, array.shape[-1])


def _stack_rows(images: list[Arrays], name: str) -> np.ndarray:
    return np.concatenate([_as_rows(outputs[name]) for outputs in images])


def _is_probability(values: np.ndarray) -> bool:
    return bool(((values >= -1e-3) & (values <= 1 + 1e-3)).all())


def _is_integral(values: np.ndarray) -> bool:
    return bool((values == np.round(values)).all())


def _find_prediction_output(images: list[Arrays], layout: str) -> str:
    names = [name for name, array in images[0].items() if array.ndim == 3 and min(array.shape[1:]) > 4]
    _require(len(names) == 1, f"one output of shape {layout}")
    return names[0]


# YOLOX, YOLOv5 and YOLOv8: one output with a row or column for each anchor


def _create_yolox_grid(input_size: Size, anchor_count: int) -> np.ndarray:
    """Return each anchor's column, row and stride."""
    for strides in _YOLOX_STRIDES:
        levels = []
        for stride in strides:
            rows, columns = np.indices((input_size[1] // stride, input_size[0] // stride))
            levels.append(np.column_stack([columns.ravel(), rows.ravel(), np.full(rows.size, stride)]))
        if sum(map(len, levels)) == anchor_count:
            return np.concatenate(levels)
    raise DecoderMismatchError("one row for each cell of the grids with strides 8, 16 and 32")


def _find_objectness_output(images: list[Arrays]) -> str:
    layout = "[1, anchors, 5 + classes]"
    name = _find_prediction_output(images, layout)
    _, anchor_count, field_count = images[0][name].shape
    _require(anchor_count > field_count > 5, f"an output of shape {layout}")
    scores = _stack_rows(images, name)[:, 4:]
    has_class_indices = _is_integral(scores[:, 1:]) and scores[:, 1:].min() == 0
    _require(_is_probability(scores) and not has_class_indices, "objectness and class scores from 0 to 1")
    return name


def _lacks_objectness(rows: np.ndarray) -> bool:
    """Return whether column 4 is a class score: most anchors in which it is high have no other class."""
    best_class_scores = rows[rows[:, 4] >= _HIGH_SCORE, 5:].max(axis=1)
    return bool(best_class_scores.size and np.median(best_class_scores) < _NEGLIGIBLE_SCORE)


def _find_yolox_roles(images: list[Arrays], input_size: Size) -> dict[str, str]:
    name = _find_objectness_output(images)
    _create_yolox_grid(input_size, images[0][name].shape[1])
    # An offset within a cell is near 0, and a logarithm of a size in cells is small; a pixel coordinate is neither.
    regressions = _stack_rows(images, name)[:, :4]
    is_undecoded = regressions.min() < 0 and np.median(regressions[:, :2]) < 2 and regressions[:, 2:].max() < 20
    _require(is_undecoded, "boxes as grid offsets and logarithms of sizes, not decoded ones")
    return {"predictions": name}


def _decode_yolox(outputs: Arrays, context: DecoderContext) -> Candidates:
    rows = _as_rows(outputs[context.roles["predictions"]])
    grid = _create_yolox_grid(context.input_size, len(rows))
    with np.errstate(over="ignore", invalid="ignore"):
        boxes = convert_centres_to_corners(np.hstack([rows[:, :2] + grid[:, :2], np.exp(rows[:, 2:4])]) * grid[:, 2:])
    return Candidates.from_class_scores(boxes, rows[:, 4:5] * rows[:, 5:])


def _require_decoded_boxes(rows: np.ndarray, input_size: Size) -> None:
    centre_limit = 2 if np.median(rows[:, :4]) <= 1 else max(input_size)
    _require(
        rows[:, 2:4].min() >= 0 and np.ptp(rows[:, :2]) > centre_limit / 4,
        "decoded boxes as centre x, centre y, width and height",
    )


def _find_yolov5_roles(images: list[Arrays], input_size: Size) -> dict[str, str]:
    name = _find_objectness_output(images)
    rows = _stack_rows(images, name)
    _require_decoded_boxes(rows, input_size)
    _require(not _lacks_objectness(rows), "objectness in column 4, not the score of the first class")
    return {"predictions": name}


def _decode_yolov5(outputs: Arrays, context: DecoderContext) -> Candidates:
    rows = _as_rows(outputs[context.roles["predictions"]])
    return Candidates.from_class_scores(convert_centres_to_corners(rows), rows[:, 4:5] * rows[:, 5:])


def _find_yolov8_roles(images: list[Arrays], input_size: Size) -> dict[str, str]:
    layout = "[1, 4 + classes, anchors]"
    name = _find_prediction_output(images, layout)
    _, field_count, anchor_count = images[0][name].shape
    if anchor_count > field_count:
        role = "predictions"
        rows = np.concatenate([outputs[name][0].T for outputs in images])
    else:
        # Only the values distinguish a transposed output from YOLOv5's, and from rows with a class index.
        role = "transposed_predictions"
        rows = _stack_rows(images, name)
        is_transposed = rows.shape[1] > 5 and not _is_integral(rows[:, 5:]) and _lacks_objectness(rows)
        _require(is_transposed, f"an output of shape {layout}, or its transpose, without objectness")
    _require(_is_probability(rows[:, 4:]), "class scores from 0 to 1 after the box, and no masks or keypoints")
    _require_decoded_boxes(rows, input_size)
    return {role: name}


def _decode_yolov8(outputs: Arrays, context: DecoderContext) -> Candidates:
    if "predictions" in context.roles:
        rows = _as_rows(outputs[context.roles["predictions"]]).T
    else:
        rows = _as_rows(outputs[context.roles["transposed_predictions"]])
    return Candidates.from_class_scores(convert_centres_to_corners(rows), rows[:, 4:])


# SSD and DETR: one output of boxes and one of class scores


def _find_box_and_score_roles(images: list[Arrays]) -> dict[str, str]:
    shapes = {name: array.shape for name, array in images[0].items() if array.ndim == 3}
    pairs = [
        {"boxes": boxes, "scores": scores}
        for boxes in shapes
        for scores in shapes
        if boxes != scores and shapes[boxes][2] == 4 and shapes[boxes][1] == shapes[scores][1]
    ]
    if len(pairs) > 1:
        pairs = [pair for pair in pairs if "box" in pair["boxes"].lower() and "hidden" not in pair["scores"].lower()]
    _require(len(pairs) == 1, "one output of boxes [1, N, 4] and one of class scores [1, N, classes]")
    return pairs[0]


def _require_corners(boxes: np.ndarray) -> None:
    is_ordered = (boxes[:, 2:4] >= boxes[:, :2]).all(axis=1)
    _require(is_ordered.sum() >= 0.95 * len(boxes), "decoded boxes as x1, y1, x2, y2")


def _find_ssd_roles(images: list[Arrays], input_size: Size) -> dict[str, str]:
    roles = _find_box_and_score_roles(images)
    scores = _stack_rows(images, roles["scores"])
    _require(_is_probability(scores), "class scores from 0 to 1")
    _require_corners(_stack_rows(images, roles["boxes"]))
    if scores.shape[1] > 1 and np.allclose(scores.sum(axis=1), 1, atol=_SOFTMAX_TOLERANCE):
        return {"boxes": roles["boxes"], "scores_with_background": roles["scores"]}
    return roles


def _decode_ssd(outputs: Arrays, context: DecoderContext) -> Candidates:
    roles = context.roles
    if "scores" in roles:
        scores = _as_rows(outputs[roles["scores"]])
    else:
        scores = _as_rows(outputs[roles["scores_with_background"]])[:, 1:]
    return Candidates.from_class_scores(_as_rows(outputs[roles["boxes"]]), scores)


def _find_query_roles(images: list[Arrays]) -> dict[str, str]:
    roles = _find_box_and_score_roles(images)
    _require(_is_probability(_stack_rows(images, roles["boxes"])), "boxes as centres and sizes from 0 to 1")
    _require(not _is_probability(_stack_rows(images, roles["scores"])), "class logits, not probabilities")
    return roles


def _find_detr_roles(images: list[Arrays], input_size: Size) -> dict[str, str]:
    """Most queries find no object: DETR's last logit is then the largest, and all of RT-DETR's are negative."""
    roles = _find_query_roles(images)
    logits = _stack_rows(images, roles["scores"])
    is_sigmoid_background = (logits.max(axis=1) < 0) & (logits.argmax(axis=1) < logits.shape[1] - 1)
    has_no_object_class = logits.shape[1] > 1 and is_sigmoid_background.mean() <= 0.5
    _require(has_no_object_class, 'softmax logits whose last is "no object"')
    return roles


def _find_rt_detr_roles(images: list[Arrays], input_size: Size) -> dict[str, str]:
    roles = _find_query_roles(images)
    logits = _stack_rows(images, roles["scores"])
    is_softmax_background = (logits[:, -1] > 0) & (logits.argmax(axis=1) == logits.shape[1] - 1)
    has_no_object_class = logits.shape[1] > 1 and is_softmax_background.mean() > 0.5
    _require(not has_no_object_class, 'sigmoid logits, without a last class of "no object"')
    return roles


def _decode_detr(outputs: Arrays, context: DecoderContext) -> Candidates:
    """The last logit is that of "no object"."""
    logits = _as_rows(outputs[context.roles["scores"]])
    exponentials = np.exp(logits - logits.max(axis=1, keepdims=True))
    probabilities = exponentials / exponentials.sum(axis=1, keepdims=True)
    boxes = convert_centres_to_corners(_as_rows(outputs[context.roles["boxes"]]))
    return Candidates.from_class_scores(boxes, probabilities[:, :-1])


def _decode_rt_detr(outputs: Arrays, context: DecoderContext) -> Candidates:
    """Every pair of a query and a class is a candidate, with the sigmoid of its logit as the score."""
    logits = _as_rows(outputs[context.roles["scores"]])
    boxes = convert_centres_to_corners(_as_rows(outputs[context.roles["boxes"]]))
    queries, classes = np.indices(logits.shape).reshape(2, -1)
    return Candidates(boxes[queries], (1 + np.tanh(logits.ravel() / 2)) / 2, classes, logits.shape[1])


# Final detections, after NMS or TopK in the graph


def _find_end_to_end_roles(images: list[Arrays], input_size: Size) -> dict[str, str]:
    tables = {name: array.shape[-1] for name, array in images[0].items() if array.ndim in (2, 3)}
    if len(images[0]) == 1 and set(tables.values()) & {6, 7}:
        (name,) = tables
        rows = _stack_rows(images, name)
        if tables[name] == 7:
            _require(_is_integral(rows[:, [0, 5]]), "rows of batch index, x1, y1, x2, y2, class, score")
            roles = {"indexed_rows": name}
        else:
            _require(_is_integral(rows[:, 5]), "rows of x1, y1, x2, y2, score, class")
            roles = {"rows": name}
    else:
        roles = _find_separate_roles(images)
    for outputs in images:
        candidates = _decode_end_to_end(outputs, DecoderContext(input_size, roles))
        _require(_is_probability(candidates.scores), "scores from 0 to 1")
        _require_corners(candidates.boxes)
    return roles


def _find_separate_roles(images: list[Arrays]) -> dict[str, str]:
    requirement = "rows [N, 6] or [N, 7], or outputs of boxes [N, 4], scores [N] and classes [N]"
    box_names = [
        name
        for name in images[0]
        if all(outputs[name].ndim > 1 and outputs[name].shape[-1] in (4, 5) for outputs in images)
    ]
    _require(box_names, requirement)
    box_name = max(box_names, key=lambda name: sum(outputs[name].size for outputs in images))
    roles = {"boxes": box_name}
    for name in images[0].keys() - {box_name}:
        values = np.concatenate([outputs[name].ravel() for outputs in images])
        if all(outputs[name].size == len(_as_rows(outputs[box_name])) for outputs in images):
            is_class = values.dtype.kind in "iu" or (values.size > 0 and _is_integral(values))
            role = "classes" if is_class else "scores"
        elif values.size == len(images) and _is_integral(values):
            role = "count"
        else:
            continue
        _require(role not in roles, requirement)
        roles[role] = name
    _require(("scores" in roles) == (images[0][box_name].shape[-1] == 4), requirement)
    return roles


def _decode_end_to_end(outputs: Arrays, context: DecoderContext) -> Candidates:
    arrays = {role: outputs[name] for role, name in context.roles.items()}
    if "rows" in arrays:
        rows = _as_rows(arrays["rows"])
        return Candidates(rows[:, :4], rows[:, 4], rows[:, 5])
    if "indexed_rows" in arrays:
        rows = _as_rows(arrays["indexed_rows"])
        return Candidates(rows[:, 1:5], rows[:, 6], rows[:, 5])
    boxes = _as_rows(arrays["boxes"])
    scores = arrays["scores"].ravel() if "scores" in arrays else boxes[:, 4]
    classes = arrays["classes"].ravel() if "classes" in arrays else np.zeros(len(boxes))
    count = round(arrays["count"].item()) if "count" in arrays else len(boxes)
    return Candidates(boxes[:count, :4], scores[:count], classes[:count])


_YOLOV8 = Decoder(_find_yolov8_roles, _decode_yolov8, needs_nms=True)

DECODERS = {
    "yolox": Decoder(_find_yolox_roles, _decode_yolox, needs_nms=True),
    "yolov5": Decoder(_find_yolov5_roles, _decode_yolov5, needs_nms=True),
    "yolov8": _YOLOV8,
    "yolo11": _YOLOV8,
    "end-to-end": Decoder(_find_end_to_end_roles, _decode_end_to_end, needs_nms=False),
    "ssd": Decoder(_find_ssd_roles, _decode_ssd, needs_nms=True),
    "detr": Decoder(_find_detr_roles, _decode_detr, needs_nms=False),
    "rt-detr": Decoder(_find_rt_detr_roles, _decode_rt_detr, needs_nms=False),
}
