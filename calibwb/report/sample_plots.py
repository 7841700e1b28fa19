"""Select and draw single held-out samples."""

from typing import Any

import numpy as np

from calibwb.metrics.output_error import get_sample_signal_and_noise
from calibwb.metrics.scores import OutputScores
from calibwb.metrics.sqnr import compute_sqnr_db
from calibwb.metrics.tasks.base import SampleView, TaskSample
from calibwb.report import charts
from calibwb.study.schema import StudyManifest
from calibwb.study.storage import StoredRun

_IMAGE_CHANNEL_COUNTS = (1, 3)
_MIN_IMAGE_SIDE = 8


def convert_to_image(array: np.ndarray, manifest: StudyManifest) -> np.ndarray | None:
    """Return an NCHW or NHWC input as an RGB or grey image, scaled to [0, 1]. Return None for any other input."""
    if array.ndim != 4:
        return None
    image = np.moveaxis(array[0], 0, -1) if array.shape[1] in _IMAGE_CHANNEL_COUNTS else array[0]
    if image.shape[-1] not in _IMAGE_CHANNEL_COUNTS or min(image.shape[:2]) < _MIN_IMAGE_SIDE:
        return None
    image = (image - image.min()) / (np.ptp(image) or 1)
    if manifest.preprocessing.get("color") == "bgr":
        image = image[..., ::-1]
    return np.asarray(image).squeeze()


def compute_sample_sqnr(run: StoredRun) -> np.ndarray:
    """Return each sample's centred SQNR on the main output, or its SQNR where the model's outputs are integers."""
    task = run.study.manifest.task
    scores = OutputScores(run.scores)
    name = task.output or run.record.outputs[0].name
    if scores.has_float_errors(name):
        return np.array(list(map(compute_sqnr_db, *get_sample_signal_and_noise(scores, task, name))))
    return np.array([compute_sqnr_db(1, error) for error in scores.get_probe_errors()])


def get_stored_outputs(run: StoredRun) -> dict[int, np.ndarray]:
    """Return the stored FP32 and INT8 outputs by sample index, in ascending order of SQNR."""
    outputs = OutputScores(run.scores).get_kept_outputs()
    sample_db = compute_sample_sqnr(run)
    return {index: outputs[index] for index in sorted(outputs, key=sample_db.__getitem__)}


def build_sample_view(run: StoredRun, index: int, pair: np.ndarray, channel: int = 0) -> SampleView:
    """Return the task's view of the held-out sample `index`, whose stacked FP32 and INT8 outputs are `pair`."""
    manifest = run.study.manifest
    batch = run.study.holdout.load([index])
    sample = TaskSample(batch.inputs[manifest.main_input], pair[:1], batch.frames, batch.truths[0])
    return manifest.task.definition.build_sample_view(sample, pair[1:], channel)


def draw_curves(view: SampleView) -> Any:
    return charts.plot_curves(view.curves, view.x_title, view.y_title)


def plot_output(run: StoredRun, index: int, pair: np.ndarray) -> Any:
    return draw_curves(build_sample_view(run, index, pair))
