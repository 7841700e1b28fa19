"""Regression: each output value predicts one label value."""

import numpy as np

from calibwb.graph.ir import Arrays, Shape
from calibwb.metrics.scores import OutputScores
from calibwb.metrics.tasks.base import ChannelRole, MetricSpec, TaskBatch, TaskDefinition, add_metrics

# The pooled error does not respond to a target whose own error is below this fraction of the mean.
_MIN_RELATIVE_ERROR = 0.25


class Regression(TaskDefinition):
    metrics = {
        "mae": MetricSpec("MAE", is_score=False),
        "mse": MetricSpec("MSE", is_score=False),
        "mae_to_fp32": MetricSpec("MAE against FP32", is_score=False, is_gated=False),
    }
    uses_labels = True

    def get_channel_role(self, shape: Shape) -> ChannelRole:
        return "targets"

    @property
    def tests_label_dependence(self) -> bool:
        return self.task.has_truth

    def score_batch(self, batch: TaskBatch, scores: OutputScores) -> None:
        if batch.truth is None:
            errors = np.abs(self.predict(batch.int8).astype(np.float64) - self.predict(batch.fp32)).mean(axis=1)
            scores.add_metric("mae_to_fp32", np.zeros(len(errors)), errors)
            return
        fp32, int8 = (self.compute_errors(output, batch.truth, batch.frames) for output in (batch.fp32, batch.int8))
        add_metrics(scores, fp32, int8)
        scores.add_label_errors(self.compute_target_errors(batch.fp32, batch.truth, batch.frames))

    def compute_target_errors(self, output: np.ndarray, truth: np.ndarray, frames: np.ndarray) -> np.ndarray:
        """Return the absolute errors as [samples, targets]."""
        return np.abs(self.predict(output) - self.decode_truth(truth, output.shape[1:]))

    def find_covered_targets(self, scores: OutputScores) -> np.ndarray | None:
        errors = scores.get_label_errors()
        return None if errors is None else errors >= _MIN_RELATIVE_ERROR * errors.mean()

    def find_covered_elements(self, scores: OutputScores, metric: str, output: str, shape: Shape) -> np.ndarray:
        is_covered = self.find_covered_targets(scores)
        return np.zeros(shape, bool) if is_covered is None else is_covered.reshape(shape)

    def compute_errors(self, output: np.ndarray, truth: np.ndarray, frames: np.ndarray) -> Arrays:
        errors = self.compute_target_errors(output, truth, frames)
        return {"mae": errors.mean(axis=1), "mse": (errors**2).mean(axis=1)}
