"""mAP against pycocotools' own evaluation, and the coverage of its interval."""

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from calibwb.metrics.confidence_intervals import compute_bootstrap_interval
from calibwb.metrics.detection import matching
from calibwb.metrics.detection.average_precision import AveragePrecision
from calibwb.metrics.detection.changes import compare_detections
from calibwb.metrics.scores import SampleStatistics
from calibwb.metrics.tasks.detection import Detection


def generate_image(rng):
    """Return FP32 detections, noisier INT8 detections and labels. Some images are empty, and some objects crowds."""
    count = rng.integers(0, 7)
    corners = rng.uniform(0, 200, (count + 3, 2))
    boxes = np.hstack([corners, corners + rng.uniform(10, 160, (count + 3, 1))])
    classes = rng.integers(0, 4, count + 3)
    labels = matching.create_labels(boxes[:count], classes[:count])
    labels[:, matching.LABEL_IS_CROWD] = rng.random(count) < 0.1
    scores = rng.random(count + 3) * np.where(np.arange(count + 3) < count, 1, 0.6)
    fp32 = np.column_stack([boxes + rng.normal(0, 2, boxes.shape), scores, classes])
    int8 = fp32 + rng.normal(0, 1, fp32.shape) * [1.5, 1.5, 1.5, 1.5, 0.05, 0]
    return *(rows[np.argsort(-rows[:, 4])] for rows in (fp32, int8)), labels


def stack_matches(images):
    return SampleStatistics(np.concatenate(images), np.repeat(np.arange(len(images)), list(map(len, images))))


def run_pycocotools(images):
    def convert_box(row):
        return [*row[:2], *(row[2:4] - row[:2])]

    truth = COCO()
    annotations = [
        {"image_id": index, "bbox": convert_box(row), "category_id": row[4], "iscrowd": int(row[5]), "area": row[6]}
        for index, (_, _, labels) in enumerate(images)
        for row in labels
    ]
    truth.dataset = {
        "images": [{"id": index} for index in range(len(images))],
        "categories": [{"id": index} for index in range(4)],
        "annotations": [item | {"id": index + 1} for index, item in enumerate(annotations)],
    }
    truth.createIndex()
    results = [
        {"image_id": index, "bbox": convert_box(row), "score": row[4], "category_id": row[5]}
        for index, (_, int8, _) in enumerate(images)
        for row in int8
    ]
    evaluator = COCOeval(truth, truth.loadRes(results), "bbox")
    evaluator.evaluate()
    evaluator.accumulate()
    evaluator.summarize()
    return evaluator


@pytest.mark.parametrize("is_resampled", [False, True])
def test_weighted_accumulation_equals_pycocotools(is_resampled):
    rng = np.random.default_rng(0)
    images = [generate_image(rng) for _ in range(40)]
    weights = rng.multinomial(40, np.full(40, 1 / 40)) if is_resampled else np.ones(40, int)
    expected = run_pycocotools([image for image, weight in zip(images, weights, strict=True) for _ in range(weight)])
    matches = stack_matches([matching.match_image(*image) for image in images])
    by_size = [AveragePrecision(matches, matching.INT8, size) for size in matching.SIZES]
    assert by_size[0].compute_map(weights) == pytest.approx(expected.stats[:2], abs=1e-9)
    assert [item.compute_map(weights)[0] for item in by_size[1:]] == pytest.approx(expected.stats[3:6], abs=1e-9)
    expected_by_class = expected.eval["precision"][:, :, :, 0, -1].mean(axis=1)
    np.testing.assert_allclose(by_size[0].compute_by_class(weights), expected_by_class, atol=1e-9)


def test_no_detections_give_zero_and_no_objects_give_nan():
    nothing = np.zeros((0, 6))
    labels = matching.create_labels(np.array([[0.0, 0, 9, 9]]), np.array([2]))
    matches = stack_matches([matching.match_image(nothing, nothing, rows) for rows in (labels, labels[:0])])
    precision = AveragePrecision(matches, matching.INT8)
    assert precision.compute_map(np.array([1, 1])) == (0, 0)
    assert np.isnan(precision.compute_map(np.array([0, 2]))).all()


def create_loss_function(images):
    fp32, int8 = (AveragePrecision(stack_matches(images), source) for source in (matching.FP32, matching.INT8))
    return lambda weights: fp32.compute_map(weights)[0] - int8.compute_map(weights)[0]


@pytest.mark.slow
def test_interval_covers_the_population_loss():
    rng = np.random.default_rng(1)
    population = [matching.match_image(*generate_image(rng)) for _ in range(1500)]
    true_loss = create_loss_function(population)(np.ones(len(population)))
    intervals = []
    for _ in range(100):
        compute_loss = create_loss_function([population[index] for index in rng.integers(0, len(population), 64)])
        replicate_count = Detection.bootstrap_replicates
        intervals.append(compute_bootstrap_interval(compute_loss, np.ones(64), np.arange(64), replicate_count))
    coverage = np.mean([interval.low <= true_loss <= interval.high for interval in intervals])
    print(f"coverage {coverage}")
    assert coverage >= 0.9
    assert np.median([interval.high - interval.low for interval in intervals]) < 2 * true_loss


def test_changes_distinguish_lost_new_and_moved_boxes():
    fp32 = np.array([[0, 0, 10, 10, 0.9, 0], [20, 0, 30, 10, 0.8, 0], [40, 0, 50, 10, 0.7, 1]])
    int8 = np.array([[0, 0, 10, 10, 0.9, 0], [22, 0, 32, 10, 0.8, 0], [40, 0, 50, 10, 0.7, 2], [0, 50, 9, 59, 0.1, 0]])
    changes = compare_detections(fp32, int8)
    first_columns = [rows[:, 0].tolist() for rows in (changes.unchanged, changes.moved, changes.lost, changes.new)]
    assert first_columns == [[0], [22], [40], [40]]


def generate_dense_image(rng):
    """Return boxes on a coarse grid: IoUs tie, areas lie on the size bounds, and one class has over 100 detections."""
    corners = rng.integers(0, 4, (12, 2)) * 16.0
    boxes = np.hstack([corners, corners + rng.choice([16, 32, 48, 96, 112], (12, 2))])
    labels = matching.create_labels(boxes, np.arange(12) % 4)
    labels[:, matching.LABEL_IS_CROWD] = rng.random(12) < 0.2
    detected_boxes = boxes[rng.integers(0, 12, 200)] + rng.integers(0, 2, (200, 4)) * 8
    classes = rng.choice(4, 200, p=[0.7, 0.1, 0.1, 0.1])
    detections = np.column_stack([detected_boxes, np.sort(rng.random(200))[::-1], classes])
    return detections, detections, labels


def test_matching_of_dense_detections_equals_pycocotools():
    rng = np.random.default_rng(0)
    images = [generate_dense_image(rng) for _ in range(12)]
    expected = run_pycocotools(images).eval["precision"][..., -1].mean(axis=1)
    matches = stack_matches([matching.match_image(*image) for image in images])
    for size_index, size in enumerate(matching.SIZES):
        precision = AveragePrecision(matches, matching.INT8, size)
        actual = precision.compute_by_class(np.ones(len(images)))
        np.testing.assert_allclose(actual, expected[:, precision.classes, size_index], atol=1e-9)
