"""Jobs that score detections and streams, with calibwb or its baseline. This prints one JSON line."""

import json
import sys
import time

import numpy as np
from cases import Results
from workloads import FRAME_LENGTH, FRAME_STRIDE, SAMPLE_RATE

_CLASS_COUNT = 80
_MEAN_OBJECT_COUNT = 7
_DETECTION_COUNT = 100
_DETECTIONS_PER_OBJECT = 3

# One image's FP32 detections, INT8 detections and objects, as rows of (x1, y1, x2, y2, score, class).
Image = tuple[np.ndarray, np.ndarray, np.ndarray]


def generate_image(generator: np.random.Generator) -> Image:
    """Return about as many objects as a COCO image has. Each is detected several times, among false positives."""
    corners = generator.uniform(0, 400, (_DETECTION_COUNT, 2))
    boxes = np.hstack([corners, corners + np.exp(generator.uniform(2.3, 5.5, corners.shape))])
    classes = generator.choice(generator.integers(0, _CLASS_COUNT, 12), _DETECTION_COUNT)
    fp32 = np.column_stack([boxes, generator.uniform(0.01, 0.4, _DETECTION_COUNT), classes])
    objects = fp32[: generator.poisson(_MEAN_OBJECT_COUNT)].copy()
    copies = np.repeat(objects, _DETECTIONS_PER_OBJECT, axis=0)
    copies[:, :4] += generator.normal(0, 0.07, (len(copies), 4)) * np.tile(copies[:, 2:4] - copies[:, :2], 2)
    copies[:, 4] = generator.uniform(0.1, 1, len(copies))
    fp32[: len(copies)] = copies
    int8 = fp32 + generator.normal(0, 1, fp32.shape) * [0.7, 0.7, 0.7, 0.7, 0.002, 0]
    return fp32[np.argsort(-fp32[:, 4])], int8[np.argsort(-int8[:, 4])], objects


def generate_images(image_count: str) -> list[Image]:
    generator = np.random.default_rng(0)
    return [generate_image(generator) for _ in range(int(image_count))]


def compute_map_with_calibwb(image_count: str) -> Results:
    """Time the matching of both models' detections, and their mAP overall and by size."""
    from calibwb.metrics.accumulator import Accumulator
    from calibwb.metrics.detection import matching
    from calibwb.metrics.scores import OutputScores
    from calibwb.metrics.tasks import TaskSpec

    images = generate_images(image_count)
    start = time.perf_counter()
    scores = OutputScores(Accumulator())
    for index, (fp32, int8, objects) in enumerate(images):
        rows = matching.match_image(fp32, int8, matching.create_labels(objects[:, :4], objects[:, 5]))
        scores.add_indices(np.array([index]))
        scores.add_statistics("detections", np.array([index]), [rows.astype(np.float32)])
    metrics = TaskSpec(kind="detection").definition.compute_dataset_metrics(scores)
    return {"job_seconds": time.perf_counter() - start, "map": metrics["map"].tolist()}


def compute_map_with_pycocotools(image_count: str) -> Results:
    """Time `COCOeval` on both models' detections, without building its input."""
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    def create_dataset(rows_by_image: list[np.ndarray]) -> COCO:
        rows = [(index, *row) for index, image_rows in enumerate(rows_by_image) for row in image_rows.tolist()]
        dataset = COCO()
        dataset.dataset = {
            "images": [{"id": index} for index in range(len(rows_by_image))],
            "categories": [{"id": index} for index in range(_CLASS_COUNT)],
            "annotations": [
                {
                    "id": number,
                    "image_id": image_index,
                    "category_id": int(class_index),
                    "bbox": [x1, y1, x2 - x1, y2 - y1],
                    "area": (x2 - x1) * (y2 - y1),
                    "score": score,
                    "iscrowd": 0,
                }
                for number, (image_index, x1, y1, x2, y2, score, class_index) in enumerate(rows, start=1)
            ],
        }
        dataset.createIndex()
        return dataset

    *detections, objects = (create_dataset(list(column)) for column in zip(*generate_images(image_count), strict=True))
    start = time.perf_counter()
    values = []
    for dataset in detections:
        evaluator = COCOeval(objects, dataset, "bbox")
        evaluator.evaluate()
        evaluator.accumulate()
        evaluator.summarize()
        values.append(evaluator.stats[0])
    return {"job_seconds": time.perf_counter() - start, "map": values}


def score_stream_with_ort(fp32_path: str, qdq_path: str, recording_path: str) -> Results:
    """Run both Silero VAD files along the recording in default sessions, each on its own state."""
    import onnxruntime
    import soundfile

    values, _ = soundfile.read(recording_path, dtype="float32")
    frames = np.lib.stride_tricks.sliding_window_view(values, FRAME_LENGTH)[::FRAME_STRIDE, None]
    sample_rate = np.array(SAMPLE_RATE)
    probabilities = np.zeros((2, len(frames)))
    for model_index, path in enumerate((fp32_path, qdq_path)):
        session = onnxruntime.InferenceSession(path)
        state = np.zeros((2, 1, 128), np.float32)
        for index, frame in enumerate(frames):
            output, state = session.run(None, {"input": frame, "state": state, "sr": sample_rate})
            probabilities[model_index, index] = output.item()
    expected, actual = probabilities
    return {"sqnr_db": 10 * np.log10(np.square(expected).sum() / np.square(actual - expected).sum())}


if __name__ == "__main__":
    print("\n" + json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
