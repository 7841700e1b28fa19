"""The stored settings of a detection task, and the decoding that they define."""

from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from calibwb.common.errors import InputError, wrap_as_input_error
from calibwb.common.formatting import format_shape
from calibwb.common.hashing import hash_path
from calibwb.common.plugins import load_user_function
from calibwb.common.record import FrozenModel
from calibwb.graph.ir import Arrays
from calibwb.metrics.detection.boxes import CLASS, DETECTION_SIZE, select_detections
from calibwb.metrics.detection.decoders import DECODERS, DecoderContext

DEFAULT_SCORE_THRESHOLD = 0.01
DEFAULT_NMS_IOU = 0.65
# Detections from this score on are drawn, and FP32's are the reference of a study without labels.
CONFIDENT_SCORE = 0.25


class DetectionSpec(FrozenModel):
    """How a model's outputs become detections in pixels of its input.

    Attributes:
        decoder: A key of `DECODERS`, or "file.py:function" with an absolute path.
        decoder_sha256: The hash of that file when the study was collected.
        input_size: The input image's width and height.
        batch_size: The number of images in one sample.
        roles: The output that has each role in a built-in decoder.
        is_normalized: Whether the decoder's boxes are fractions of `input_size`.
        nms_iou: The IoU above which a box suppresses another of its class, or None for no suppression.
        class_names: The name of each class index, if known.
    """

    decoder: str
    decoder_sha256: str = ""
    input_size: tuple[int, int]
    batch_size: int = 1
    roles: dict[str, str] = {}
    is_normalized: bool = False
    score_threshold: float = DEFAULT_SCORE_THRESHOLD
    nms_iou: float | None = None
    class_names: list[str] = []

    def get_class_name(self, index: int) -> str:
        return self.class_names[index] if 0 <= index < len(self.class_names) else str(index)

    def decode_sample(self, outputs: Arrays) -> list[np.ndarray]:
        """Return the detections of each image in one sample, as rows of x1, y1, x2, y2, score and class."""
        return [self.decode_image(image) for image in split_images(outputs, self.batch_size)]

    def decode_image(self, outputs: Arrays) -> np.ndarray:
        if self.decoder in DECODERS:
            candidates = DECODERS[self.decoder].decode(outputs, DecoderContext(self.input_size, self.roles))
            rows = np.column_stack([candidates.boxes, candidates.scores, candidates.classes]).astype(np.float64)
        else:
            rows = self._call_user_decoder(outputs)
        if self.is_normalized:
            rows[:, :4] *= np.tile(self.input_size, 2)
        rows[:, CLASS] = rows[:, CLASS].round()
        return select_detections(rows[rows[:, CLASS] >= 0], self.score_threshold, self.nms_iou)

    def _call_user_decoder(self, outputs: Arrays) -> np.ndarray:
        contract = "It takes one image's outputs by name, and returns rows of x1, y1, x2, y2, score and class."
        function = _load_decoder(self.decoder, self.decoder_sha256)
        with wrap_as_input_error(f"The decoder {self.decoder} failed", contract):
            rows = np.array(function({name: array.copy() for name, array in outputs.items()}), np.float64)
        if rows.size and (rows.ndim != 2 or rows.shape[1] != DETECTION_SIZE):
            raise InputError(f"The decoder {self.decoder} returned the shape {format_shape(rows.shape)}. {contract}")
        return rows.reshape(-1, DETECTION_SIZE)


def split_images(outputs: Arrays, batch_size: int) -> list[Arrays]:
    """Return the outputs of each image in a sample, with a batch axis of 1."""
    if batch_size == 1:
        return [outputs]
    return [{name: array[index : index + 1] for name, array in outputs.items()} for index in range(batch_size)]


@lru_cache(maxsize=4)
def _load_decoder(decoder: str, expected_sha256: str) -> Callable[..., Any]:
    path = Path(decoder.rpartition(":")[0])
    if not path.is_file() or hash_path(path) != expected_sha256:
        raise InputError(
            f"The decoder's file {path} is missing or has changed since the study was collected. "
            "Restore it, or collect the study again."
        )
    return load_user_function(decoder)
