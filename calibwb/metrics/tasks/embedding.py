"""Embedding: only the direction of the output vector matters."""

import numpy as np

from calibwb.graph.ir import Shape
from calibwb.metrics.scores import OutputScores
from calibwb.metrics.tasks.base import ChannelRole, MetricSpec, TaskBatch, TaskDefinition

_NEIGHBOUR_COUNT = 10


class Embedding(TaskDefinition):
    metrics = {
        "cosine": MetricSpec("cosine to FP32", is_score=True),
        "neighbour_recall": MetricSpec(f"recall of FP32's {_NEIGHBOUR_COUNT} nearest neighbours", is_score=True),
    }

    def get_channel_role(self, shape: Shape) -> ChannelRole:
        return "joint"

    def score_batch(self, batch: TaskBatch, scores: OutputScores) -> None:
        fp32 = normalize_rows(batch.fp32)
        scores.add_metric("cosine", (fp32 * fp32).sum(axis=1), (normalize_rows(batch.int8) * fp32).sum(axis=1))

    def compute_dataset_metrics(self, scores: OutputScores) -> dict[str, np.ndarray]:
        pairs = np.array(list(scores.get_kept_outputs().values()))
        if len(pairs) < 3:
            return {}
        fp32 = _find_nearest_neighbours(pairs[:, 0])
        int8 = _find_nearest_neighbours(pairs[:, 1])
        return {"neighbour_recall": np.array([1, (fp32[:, :, None] == int8[:, None, :]).any(axis=2).mean()])}


def normalize_rows(output: np.ndarray) -> np.ndarray:
    rows = output.reshape(len(output), -1).astype(np.float64)
    return rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-30)


def _find_nearest_neighbours(output: np.ndarray) -> np.ndarray:
    rows = normalize_rows(output)
    similarity = rows @ rows.T
    np.fill_diagonal(similarity, -np.inf)
    return np.argsort(-similarity, axis=1)[:, : min(_NEIGHBOUR_COUNT, len(rows) - 1)]
