"""Each decoder recovers one known detection from outputs in its format, and refuses the other formats."""

import numpy as np
import pytest

from calibwb.metrics.detection.decoders import DECODERS, DecoderMismatchError
from calibwb.metrics.detection.spec import DetectionSpec

INPUT_SIZE = (96, 64)
ANCHOR_COUNT = 96 + 24 + 6
CORNERS = np.array([24.0, 8, 56, 24])
CENTRE_AND_SIZE = np.array([40.0, 16, 32, 16])
EXPECTED = [*CORNERS, 0.72, 1]
SCALE = np.tile(INPUT_SIZE, 2)


def create_table(background, row, index=0):
    table = np.tile(np.array(background, float), (1, ANCHOR_COUNT, 1))
    table[0, index] = row
    return table


def compute_logit(probability):
    return np.log(probability / (1 - probability))


# The cell in row 1 and column 2 of the grid with stride 16.
YOLOX = create_table([0.5, 0.5, -1, -1, 0, 0, 0, 0], [0.5, 0, np.log(2), 0, 0.9, 0.1, 0.8, 0], index=96 + 6 + 2)
YOLOV5 = create_table([90, 60, 4, 4, 0, 0, 0, 0], [*CENTRE_AND_SIZE, 0.9, 0.1, 0.8, 0])
YOLOV5[0, 1] = [41, 16, 32, 16, 0.5, 0, 0.8, 0]
YOLOV8 = create_table([90, 60, 4, 4, 0, 0, 0], [*CENTRE_AND_SIZE, 0.1, 0.72, 0]).transpose(0, 2, 1)
TRANSPOSED_YOLOV8 = YOLOV8.transpose(0, 2, 1).copy()
TRANSPOSED_YOLOV8[0, 1] = [90, 60, 4, 4, 0.6, 0.01, 0]
DETR_BOXES = create_table([0.5] * 4, CENTRE_AND_SIZE / SCALE)
FORMATS = [
    ("yolox", {"y": YOLOX}, False),
    ("yolov5", {"y": YOLOV5}, False),
    ("yolov8", {"y": YOLOV8}, False),
    ("ssd", {"s": create_table([1, 0, 0], [0.2, 0.08, 0.72]), "b": create_table([0, 0, 1, 1], CORNERS / SCALE)}, True),
    ("ssd", {"s": create_table([0, 0], [0.1, 0.72]), "b": create_table([0, 0, 9, 9], CORNERS)}, False),
    ("detr", {"l": create_table([-9, -9, 9], np.log([0.08, 0.72, 0.2])), "b": DETR_BOXES}, True),
    ("rt-detr", {"l": create_table([-9, -9], [-9, compute_logit(0.72)]), "b": DETR_BOXES}, True),
    ("end-to-end", {"y": create_table([0] * 6, EXPECTED)}, False),
    ("end-to-end", {"y": np.array([[0, *CORNERS, 1, 0.72]])}, False),
    ("end-to-end", {"d": np.array([[[*CORNERS, 0.72]]]), "c": np.array([[1]])}, False),
    (
        "end-to-end",
        {
            "n": np.array([[1]]),
            "b": create_table([0, 0, 9, 9], CORNERS),
            "s": create_table([0.5], [0.72])[..., 0],
            "c": create_table([0], [1])[..., 0],
        },
        False,
    ),
]


@pytest.mark.parametrize(("name", "outputs", "is_normalized"), FORMATS)
def test_decoder_recovers_the_detection(name, outputs, is_normalized):
    decoder = DECODERS[name]
    spec = DetectionSpec(
        decoder=name,
        input_size=INPUT_SIZE,
        roles=decoder.find_roles([outputs], INPUT_SIZE),
        is_normalized=is_normalized,
        nms_iou=0.65 if decoder.needs_nms else None,
    )
    np.testing.assert_allclose(spec.decode_image(outputs), [EXPECTED])


@pytest.mark.parametrize(("name", "outputs", "_"), FORMATS)
def test_other_decoders_refuse_the_format(name, outputs, _):
    equivalent = {name, "yolo11"} if name == "yolov8" else {name}
    for other in DECODERS.keys() - equivalent:
        with pytest.raises(DecoderMismatchError):
            DECODERS[other].find_roles([outputs], INPUT_SIZE)


def test_transposed_yolov8_is_not_read_as_yolov5():
    outputs = {"y": TRANSPOSED_YOLOV8}
    roles = DECODERS["yolov8"].find_roles([outputs], INPUT_SIZE)
    spec = DetectionSpec(decoder="yolov8", input_size=INPUT_SIZE, roles=roles)
    np.testing.assert_allclose(spec.decode_image(outputs), [EXPECTED, [88, 58, 92, 62, 0.6, 0]])
    with pytest.raises(DecoderMismatchError, match="objectness in column 4"):
        DECODERS["yolov5"].find_roles([outputs], INPUT_SIZE)


def test_final_detections_of_class_0_are_not_read_as_yolov8():
    outputs = {"y": create_table([0] * 6, [*CORNERS, 0.72, 0])}
    with pytest.raises(DecoderMismatchError):
        DECODERS["yolov8"].find_roles([outputs], INPUT_SIZE)
