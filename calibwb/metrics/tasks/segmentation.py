"""Segmentation: a classification of each pixel, scored by intersection over union."""

from collections.abc import Iterable

import numpy as np

from calibwb.common.findings import Finding
from calibwb.graph import op_traits
from calibwb.graph.ir import Graph, Shape
from calibwb.metrics.scores import ClassCounts, OutputScores
from calibwb.metrics.tasks.base import MetricSpec, SampleView, TaskBatch, TaskSample, WeightedMetrics
from calibwb.metrics.tasks.classification import Classification


class Segmentation(Classification):
    metrics = {"miou": MetricSpec("mIoU", is_score=True), "image_miou": MetricSpec("mean IoU per image", is_score=True)}
    ignored_labels = (255,)

    @classmethod
    def supports_output(cls, graph: Graph, name: str) -> bool:
        shape = graph.get_shape(name)
        return len(shape) >= 3 and sum(size in _get_image_sides(graph) for size in shape) >= 2

    @classmethod
    def find_axis(cls, graph: Graph, name: str) -> int:
        shape = graph.get_shape(name)
        sides = _get_image_sides(graph)
        candidates = (0, 2) if len(shape) == 3 else (min(1, len(shape) - 1), len(shape) - 1)
        default = op_traits.infer_channel_axes(graph)[name]
        return next((axis for axis in candidates if shape[axis] not in sides), default)

    def has_other_channel_axes(self, shape: Shape) -> bool:
        return False

    def check_fp32_model(self, samples: Iterable[TaskSample]) -> list[Finding]:
        # Pixel accuracy mostly measures the background. Sign-off tests the masks' dependence on the images.
        return []

    def score_batch(self, batch: TaskBatch, scores: OutputScores) -> None:
        fp32 = self.predict(batch.fp32)
        int8 = self.predict(batch.int8)
        class_count = self.count_classes(batch.fp32)
        expected = fp32 if batch.truth is None else self.decode_truth(batch.truth, batch.fp32.shape[1:])
        overlaps = np.array([compute_intersection_and_union(side, expected, class_count) for side in (fp32, int8)])
        scores.add_overlaps(overlaps.sum(axis=1))
        scores.add_metric("image_miou", *compute_mean_iou(overlaps))
        scores.add_statistics("overlaps", batch.indices, list(map(_list_class_rows, overlaps.swapaxes(0, 1))))
        self.add_class_histograms(fp32, int8, class_count, scores)

    def prepare_weighted_metrics(self, scores: OutputScores) -> WeightedMetrics | None:
        statistics = scores.get_statistics("overlaps")
        if statistics is None:
            return None
        classes, *columns = statistics.rows.T

        def compute_metrics(weights: np.ndarray) -> dict[str, tuple[float, float]]:
            row_weights = weights[statistics.sample_indices]
            overlaps = np.array([np.bincount(classes, row_weights * column, minlength=1) for column in columns])
            fp32, int8 = compute_mean_iou(overlaps.reshape(2, 2, -1))
            return {"miou": (fp32, int8)}

        return compute_metrics

    def compute_dataset_metrics(self, scores: OutputScores) -> dict[str, np.ndarray]:
        overlaps = scores.get_overlaps()
        return {} if overlaps is None else {"miou": compute_mean_iou(overlaps)}

    def get_class_counts(self, scores: OutputScores) -> ClassCounts | None:
        counts = scores.get_class_counts()
        overlaps = scores.get_overlaps()
        if counts is not None or overlaps is None:
            return counts
        # A run without class histograms has the number of correct pixels, but not the number of samples, per class.
        fp32, int8 = overlaps[:, 0]
        return ClassCounts(np.arange(len(fp32)), fp32, int8, sample_count=fp32)

    def build_sample_view(self, sample: TaskSample, int8: np.ndarray, channel: int) -> SampleView:
        shape = np.delete(int8.shape[1:], self.task.axis) if int8.dtype.kind == "f" else np.array(int8.shape[1:])
        image_shape = shape[shape > 1]
        if len(image_shape) != 2:
            return super().build_sample_view(sample, int8, channel)
        classes = self.predict(np.concatenate([sample.fp32, int8])).reshape(2, *image_shape)
        fp32_image, int8_image = classes / max(classes.max(), 1)
        difference = (classes[0] != classes[1]).astype(float)
        images = {"FP32 classes": fp32_image, "INT8 classes": int8_image, "Where they differ": difference}
        return SampleView("The predicted class of each pixel.", images=images)


def _list_class_rows(overlaps: np.ndarray) -> np.ndarray:
    """Return a row of the index and both models' intersection and union for each class that occurs in one sample."""
    columns = overlaps.reshape(4, -1)
    classes = np.flatnonzero(columns.any(axis=0))
    return np.column_stack([classes, *columns[:, classes]])


def _get_image_sides(graph: Graph) -> set[int]:
    shapes = [graph.get_shape(name) for name in graph.inputs]
    return {size for shape in shapes if len(shape) == 4 for size in shape if size > 4}


def compute_intersection_and_union(predicted: np.ndarray, truth: np.ndarray, class_count: int) -> np.ndarray:
    """Return [samples, 2, classes] from classes of shape [samples, pixels]. Labels out of range are ignored."""
    rows = []
    for predicted_row, truth_row in zip(predicted, truth, strict=True):
        is_valid = (truth_row >= 0) & (truth_row < class_count)
        actual = predicted_row[is_valid]
        expected = truth_row[is_valid].astype(np.int64)
        intersection = np.bincount(expected[actual == expected], minlength=class_count)
        predicted_counts = np.bincount(actual[(actual >= 0) & (actual < class_count)], minlength=class_count)
        rows.append([intersection, predicted_counts + np.bincount(expected, minlength=class_count) - intersection])
    return np.array(rows)


def compute_mean_iou(overlaps: np.ndarray) -> np.ndarray:
    """Return the mean IoU of the classes that occur, from [..., 2, classes] of intersections and unions."""
    intersection = overlaps[..., 0, :]
    union = overlaps[..., 1, :]
    return (intersection / np.maximum(union, 1)).sum(axis=-1) / np.maximum((union > 0).sum(axis=-1), 1)
