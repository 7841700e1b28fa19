"""A detector's AP by class, and the held-out images in which INT8 changes the most boxes."""

import heapq
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageDraw

from calibwb.metrics.detection import matching
from calibwb.metrics.detection.average_precision import AveragePrecision
from calibwb.metrics.detection.boxes import CLASS, SCORE
from calibwb.metrics.detection.changes import BoxChanges, compare_detections
from calibwb.metrics.detection.spec import CONFIDENT_SCORE, DetectionSpec
from calibwb.metrics.scores import OutputScores
from calibwb.metrics.tasks.detection import get_matches
from calibwb.report.sample_plots import convert_to_image
from calibwb.study.storage import StoredRun

LEGEND = (
    f"Boxes with a score of at least {CONFIDENT_SCORE}, as simulated. Red: lost in INT8. Blue: new in INT8. "
    "Yellow: moved. White: unchanged."
)
_DRAWN_WIDTH = 480


@dataclass(frozen=True)
class ChangedImage:
    image: Image.Image
    origin: str
    summary: str


def format_class_rows(run: StoredRun) -> list[dict[str, str | int | float]]:
    """Return each class's AP50-95 in points, those that lose the most first. Empty for another task."""
    scores = OutputScores(run.scores)
    spec = run.study.manifest.task.detection
    matches = get_matches(scores)
    if spec is None or matches is None:
        return []
    weights = scores.create_unit_weights()
    models = [AveragePrecision(matches, source) for source in (matching.FP32, matching.INT8)]
    fp32, int8 = (100 * model.compute_by_class(weights).mean(axis=0) for model in models)
    object_counts = models[0].count_objects(weights)
    return [
        {
            "Class": spec.get_class_name(models[0].classes[index]),
            "Objects": int(object_counts[index]),
            "FP32 AP (%)": round(float(fp32[index]), 1),
            "INT8 AP (%)": round(float(int8[index]), 1),
            "Loss (points)": round(float(fp32[index] - int8[index]), 1),
        }
        for index in np.argsort(int8 - fp32, kind="stable")
    ]


def draw_changed_images(run: StoredRun, count: int) -> list[ChangedImage]:
    """Return up to `count` images, by descending number of lost, new and moved boxes. Empty for another task."""
    manifest = run.study.manifest
    spec = manifest.task.detection
    matches = get_matches(OutputScores(run.scores))
    if spec is None or matches is None:
        return []

    def compare_image(sample_index: int, image_index: int) -> BoxChanges:
        rows = matches.get_sample(sample_index)
        rows = rows[rows[:, matching.IMAGE] == image_index]
        return compare_detections(*(rows[rows[:, matching.SOURCE] == side] for side in (matching.FP32, matching.INT8)))

    keys = ((int(index), image) for index in np.unique(matches.sample_indices) for image in range(spec.batch_size))
    images = []
    for sample_index, image_index in heapq.nlargest(count, keys, key=lambda key: compare_image(*key).change_count):
        changes = compare_image(sample_index, image_index)
        batch = run.study.holdout.load([sample_index])
        inputs = batch.inputs[manifest.main_input][0]
        pixels = convert_to_image(inputs.reshape(-1, *inputs.shape[-3:])[image_index : image_index + 1], manifest)
        if changes.change_count and pixels is not None:
            summary = f"{len(changes.lost)} lost, {len(changes.new)} new, {len(changes.moved)} moved"
            origin = batch.entries[0].origin + (f", image {image_index} of its batch" if image_index else "")
            images.append(ChangedImage(_draw_boxes(pixels, changes, spec), origin, summary))
    return images


def _draw_boxes(pixels: np.ndarray, changes: BoxChanges, spec: DetectionSpec) -> Image.Image:
    scale = _DRAWN_WIDTH / pixels.shape[1]
    image = Image.fromarray((255 * pixels).astype(np.uint8)).convert("RGB")
    image = image.resize((_DRAWN_WIDTH, max(round(scale * pixels.shape[0]), 1)))
    canvas = ImageDraw.Draw(image)

    def scale_box(detection: np.ndarray) -> list[float]:
        corners = (scale * detection[:4].reshape(2, 2)).clip(0, np.array(image.size) - 1)
        return list(map(float, np.sort(corners, axis=0).ravel()))

    for detection in changes.unchanged:
        canvas.rectangle(scale_box(detection), outline="white")
    for color, detections in (("#ffd43b", changes.moved), ("#4dabf7", changes.new), ("#ff5252", changes.lost)):
        for detection in detections:
            box = scale_box(detection)
            text = f"{spec.get_class_name(int(detection[CLASS]))} {detection[SCORE]:.2f}".replace("\n", " ")
            position = (box[0] + 1, max(box[1] - 13, 0))
            canvas.rectangle(box, outline=color, width=2)
            canvas.rectangle(canvas.textbbox(position, text, font_size=12), fill=color)
            canvas.text(position, text, fill="black", font_size=12)
    return image
