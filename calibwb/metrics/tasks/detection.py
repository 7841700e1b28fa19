"""Object detection, scored by COCO's mean average precision."""

import numpy as np

from calibwb.graph.ir import Arrays
from calibwb.metrics.detection import matching
from calibwb.metrics.detection.average_precision import AveragePrecision
from calibwb.metrics.detection.boxes import CLASS, SCORE
from calibwb.metrics.detection.error_weights import compute_image_error_weights
from calibwb.metrics.detection.spec import CONFIDENT_SCORE, DetectionSpec, split_images
from calibwb.metrics.scores import OutputScores, SampleStatistics
from calibwb.metrics.tasks.base import MetricSpec, TaskBatch, TaskDefinition, WeightedMetrics

_STATISTICS_NAME = "detections"
_MODELS = (matching.FP32, matching.INT8)


class Detection(TaskDefinition):
    metrics = {
        "map": MetricSpec("mAP50-95", is_score=True, fp32_limit=0.02),
        "map50": MetricSpec("mAP50", is_score=True),
        "map_small": MetricSpec("mAP of small objects", is_score=True, is_gated=False),
        "map_medium": MetricSpec("mAP of medium objects", is_score=True, is_gated=False),
        "map_large": MetricSpec("mAP of large objects", is_score=True, is_gated=False),
    }
    uses_labels = True
    bootstrap_replicates = 200

    @property
    def spec(self) -> DetectionSpec:
        assert self.task.detection
        return self.task.detection

    @property
    def covered_outputs(self) -> tuple[str, ...]:
        return tuple(self.spec.roles.values())

    def compute_error_weights(self, outputs: Arrays, output_weights: dict[str, float]) -> Arrays:
        if not output_weights.keys() >= set(self.covered_outputs):
            return {}
        covered = {name: outputs[name] for name in self.covered_outputs}
        images = [
            compute_image_error_weights(self.spec, image) for image in split_images(covered, self.spec.batch_size)
        ]
        return {name: np.concatenate([image[name] for image in images]) for name in images[0]}

    def score_batch(self, batch: TaskBatch, scores: OutputScores) -> None:
        samples = [self._match_sample(batch, row) for row in range(len(batch.indices))]
        scores.add_statistics(_STATISTICS_NAME, batch.indices, samples)

    def _match_sample(self, batch: TaskBatch, row: int) -> np.ndarray:
        def decode_outputs(outputs: Arrays) -> list[np.ndarray]:
            return self.spec.decode_sample({name: array[row] for name, array in outputs.items()})

        fp32 = decode_outputs(batch.fp32_outputs)
        int8 = decode_outputs(batch.int8_outputs)
        truth = batch.truths[row]
        if self.task.has_truth and truth is not None:
            labels = list(truth.reshape(len(fp32), -1, matching.LABEL_SIZE))
        else:
            confident = (detections[detections[:, SCORE] >= CONFIDENT_SCORE] for detections in fp32)
            labels = [matching.create_labels(detections[:, :4], detections[:, CLASS]) for detections in confident]
        # The images that fill up the last fixed-size batch are repetitions.
        image_count = round(len(fp32) * batch.entries[row].filled) if batch.entries else len(fp32)
        images = [matching.match_image(fp32[index], int8[index], labels[index], index) for index in range(image_count)]
        return np.concatenate(images).astype(np.float32)

    def prepare_weighted_metrics(self, scores: OutputScores) -> WeightedMetrics | None:
        matches = get_matches(scores)
        if matches is None:
            return None
        fp32, int8 = (AveragePrecision(matches, source) for source in _MODELS)

        def compute_metrics(weights: np.ndarray) -> dict[str, tuple[float, float]]:
            overall, at_iou_50 = zip(fp32.compute_map(weights), int8.compute_map(weights), strict=True)
            return {"map": overall, "map50": at_iou_50}

        return compute_metrics

    def compute_dataset_metrics(self, scores: OutputScores) -> dict[str, np.ndarray]:
        metrics = super().compute_dataset_metrics(scores)
        if (matches := get_matches(scores)) is not None:
            weights = scores.create_unit_weights()
            for size in matching.SIZES[1:]:
                values = [AveragePrecision(matches, source, size).compute_map(weights)[0] for source in _MODELS]
                if np.isfinite(values).all():
                    metrics[f"map_{size}"] = np.array(values)
        return metrics


def get_matches(scores: OutputScores) -> SampleStatistics | None:
    """Return the match rows of a run, or None if its task is not detection."""
    return scores.get_statistics(_STATISTICS_NAME)
