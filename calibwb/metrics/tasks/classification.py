"""Classification: the largest score along the class axis, or a single score against a threshold."""

from collections.abc import Iterable
from itertools import islice

import numpy as np

from calibwb.common.findings import Finding, Severity, create_finding
from calibwb.graph.ir import Arrays, Graph, Shape
from calibwb.metrics.output_parts import get_axis_indices
from calibwb.metrics.scores import ClassCounts, OutputScores
from calibwb.metrics.tasks.base import (
    ChannelRole,
    MetricSpec,
    TaskBatch,
    TaskDefinition,
    TaskSample,
    add_metrics,
    list_non_singleton_axes,
)

LABELS_FIX = (
    "Check that the labels belong to these samples and use the model's class numbering, and check the preprocessing; "
    "for a model that does not predict these labels, set `task='embedding'` or `task='none'`."
)
_INTEGER_OUTPUT_CLASS_COUNT = 255
# Below this slope, the rounding of float32 probabilities would decide the weights.
_MIN_SLOPE = 1e-5
_MIN_CHECKED_SAMPLES = 16
_MAX_CHECKED_SAMPLES = 128
# `collect` reports an error only if its samples rule out an accuracy this far above chance.
_WEAK_MODEL_MARGIN = 0.1


class Classification(TaskDefinition):
    metrics = {
        "top1": MetricSpec("top-1 accuracy", is_score=True, is_binary=True),
        "top5": MetricSpec("top-5 accuracy", is_score=True, is_binary=True),
        "agreement": MetricSpec("labels equal to FP32's", is_score=True, is_binary=True),
    }
    uses_labels = True
    predicts_classes = True

    @classmethod
    def supports_output(cls, graph: Graph, name: str) -> bool:
        return len(list_non_singleton_axes(graph.get_shape(name))) <= 1

    def compute_error_weights(self, outputs: Arrays, output_weights: dict[str, float]) -> Arrays:
        """Half of the weight is uniform, for the SQNR gate. The rest follows each probability's slope, p * (1 - p)."""
        name = self.task.output
        if name not in output_weights or not outputs[name].ndim:
            return {}
        logits = outputs[name]
        is_probability = logits.min() >= 0 and logits.max() <= 1
        if is_probability or logits.shape[self.task.axis] == 1 or not np.isfinite(logits).all():
            return {}
        exponentials = np.exp(logits - logits.max(self.task.axis, keepdims=True))
        probabilities = exponentials / exponentials.sum(self.task.axis, keepdims=True)
        slopes = probabilities * (1 - probabilities) + _MIN_SLOPE
        return {name: output_weights[name] * (1 + slopes / slopes.mean()) / 2}

    def get_channel_axis(self, shape: Shape, default: int | None) -> int | None:
        return self.task.axis % len(shape) if shape else default

    def get_channel_role(self, shape: Shape) -> ChannelRole:
        return "joint" if shape and shape[self.task.axis] > 1 else "unknown"

    def count_classes(self, output: np.ndarray) -> int:
        return max(output.shape[1:][self.task.axis], 2) if output.dtype.kind == "f" else _INTEGER_OUTPUT_CLASS_COUNT

    def _get_batch_axis(self, output: np.ndarray) -> int:
        """Return the class axis of stacked outputs."""
        return self.task.axis % (output.ndim - 1) + 1

    def predict(self, output: np.ndarray) -> np.ndarray:
        if output.dtype.kind == "f":
            axis = self._get_batch_axis(output)
            output = output > self.task.threshold if output.shape[axis] == 1 else output.argmax(axis)
        return output.reshape(len(output), -1).astype(np.int64)

    def decode_truth(self, truth: np.ndarray, output_shape: Shape) -> np.ndarray:
        if self.task.label_encoding == "one-hot":
            vectors = truth.reshape(len(truth), *output_shape)
            axis = self._get_batch_axis(vectors)
            return np.where(vectors.max(axis) > 0, vectors.argmax(axis), np.nan).reshape(len(truth), -1)
        labels = truth.reshape(len(truth), -1)
        if self.task.label_encoding == "sign":
            return (labels + 1) / 2
        return labels - self.task.label_offset

    @property
    def tests_label_dependence(self) -> bool:
        return self.task.has_truth

    def compute_accuracies(self, output: np.ndarray, truth: np.ndarray) -> Arrays:
        """Return each sample's accuracies, which are NaN where a label is missing."""
        classes = self.decode_truth(truth, output.shape[1:])
        is_labelled = np.isfinite(classes).all(axis=1)
        accuracies = {"top1": (self.predict(output) == classes).mean(axis=1)}
        if output.dtype.kind == "f" and self.count_classes(output) > 5:
            class_scores = np.moveaxis(output, self._get_batch_axis(output), -1).reshape(*classes.shape, -1)
            top_classes = np.argpartition(-class_scores, 5, axis=-1)[..., :5]
            accuracies["top5"] = (top_classes == classes[..., None]).any(axis=-1).mean(axis=1)
        return {name: np.where(is_labelled, accuracy, np.nan) for name, accuracy in accuracies.items()}

    def score_batch(self, batch: TaskBatch, scores: OutputScores) -> None:
        fp32 = self.predict(batch.fp32)
        int8 = self.predict(batch.int8)
        scores.add_predicted_classes(fp32[:, 0], int8[:, 0])
        scores.add_metric("agreement", np.ones(len(fp32)), (int8 == fp32).mean(axis=1))
        if self.task.axis == 0 and batch.fp32.shape[1] == 1 and fp32.shape[1] > 1:
            # A multi-label output: each position is a class of its own, predicted or not.
            scores.add_class_histograms(fp32, int8)
        elif fp32.shape[1] > 1:
            self.add_class_histograms(fp32, int8, self.count_classes(batch.fp32), scores)
        if batch.truth is not None:
            add_metrics(scores, *(self.compute_accuracies(output, batch.truth) for output in (batch.fp32, batch.int8)))

    def add_class_histograms(self, fp32: np.ndarray, int8: np.ndarray, class_count: int, scores: OutputScores) -> None:
        def count_positions(classes: np.ndarray) -> np.ndarray:
            rows = (row[(row >= 0) & (row < class_count)] for row in classes)
            return np.array([np.bincount(row, minlength=class_count) for row in rows])

        scores.add_class_histograms(count_positions(fp32), count_positions(int8))

    def get_class_counts(self, scores: OutputScores) -> ClassCounts | None:
        counts = scores.get_class_counts()
        predicted = scores.get_predicted_classes()
        if counts is not None or predicted is None:
            return counts
        classes, indices = np.unique(predicted, return_inverse=True)
        fp32, int8 = (np.bincount(column, minlength=len(classes)) for column in indices.reshape(-1, 2).T)
        return ClassCounts(classes, fp32, int8, sample_count=fp32)

    def find_covered_elements(self, scores: OutputScores, metric: str, output: str, shape: Shape) -> np.ndarray:
        counts = self.get_class_counts(scores)
        if counts is None or not scores.has_float_errors(output) or shape[self.task.axis] == 1:
            return np.ones(shape, bool)
        # A part of the output that never holds the largest value may be another quantity, such as a box.
        return np.isin(get_axis_indices(shape, self.task.axis), counts.classes[counts.fp32 > 0])

    def check_fp32_model(self, samples: Iterable[TaskSample]) -> list[Finding]:
        from scipy.special import bdtr

        accuracies: list[float] = []
        chance = 0.5
        for sample in islice(samples, _MAX_CHECKED_SAMPLES):
            if sample.fp32.dtype.kind != "f":
                return []
            chance = 1 / self.count_classes(sample.fp32)
            accuracy = self.compute_accuracies(sample.fp32, np.array([sample.truth]))["top1"][0]
            if np.isfinite(accuracy):
                accuracies.append(accuracy)
            if sum(accuracies) > chance * max(len(accuracies), 2 * _MIN_CHECKED_SAMPLES):
                return []
        if len(accuracies) < _MIN_CHECKED_SAMPLES or np.mean(accuracies) > chance:
            return []
        is_significant = bdtr(round(sum(accuracies)), len(accuracies), chance + _WEAK_MODEL_MARGIN) < 1e-3
        severity: Severity = "error" if is_significant else "warning"
        message = f"The FP32 accuracy is {np.mean(accuracies):.0%} on {len(accuracies)} samples, no better than chance."
        return [create_finding(severity, "fp32-at-chance", self.task.output, message, LABELS_FIX)]
