"""Detection studies from `collect` to `signoff`."""

import runpy
import sys

import numpy as np
import pytest
from builders import create_runner
from detector_models import SIZE, save_yolov8, save_yolov8_with_nms
from locations import ROOT
from PIL import Image

import calibwb
from calibwb.common.errors import InputError

DECODER_SOURCE = "def decode(outputs):\n    return outputs['detections']\n"


@pytest.fixture
def dataset(tmp_path):
    """Noise images, labelled with the detections of the model that has ONNX Runtime's NMS."""
    for name in ("images", "labels", "nms"):
        (tmp_path / name).mkdir()
    run_model = create_runner(save_yolov8_with_nms(tmp_path / "nms"))
    for index, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (20, SIZE, SIZE, 3), np.uint8)):
        Image.fromarray(pixels).save(tmp_path / "images" / f"{index}.png")
        detections = run_model({"x": (pixels.transpose(2, 0, 1)[None] / 127.5 - 1).astype(np.float32)})["detections"]
        boxes = detections[:, :4]
        objects = "".join(
            f"<object><name>{int(label)}</name><bndbox><xmin>{x1}</xmin><ymin>{y1}</ymin><xmax>{x2}</xmax>"
            f"<ymax>{y2}</ymax></bndbox></object>"
            for (x1, y1, x2, y2), label in zip(boxes, detections[:, 5], strict=True)
        )
        (tmp_path / "labels" / f"{index}.xml").write_text(f"<annotation>{objects}</annotation>")
    return tmp_path


def collect_detector(model, directory, **options):
    options = {"target": "ort", "task": "detection", "preset": "symmetric", "samples": 8, "holdout": 12} | options
    calibwb.collect(model, directory / "images", directory / "study", **options)
    return directory / "study"


def get_metric(record, name="map"):
    return next(metric for metric in record.metrics if metric.name == name)


@pytest.mark.parametrize("decoder", ["end-to-end", "decoder.py:decode"])
def test_in_graph_nms_is_scored_as_a_set(dataset, decoder, monkeypatch):
    monkeypatch.chdir(dataset)
    (dataset / "decoder.py").write_text(DECODER_SOURCE)
    study = collect_detector(dataset / "nms" / "model.onnx", dataset, decoder=decoder, labels=dataset / "labels")
    monkeypatch.chdir(dataset / "images")
    metric = get_metric(calibwb.analyze(study))
    assert metric.fp32 == pytest.approx(1)
    assert 0.6 < metric.int8 < 1


def test_image_without_detections_in_a_whole_graph(dataset):
    for index in range(6):
        Image.new("RGB", (SIZE, SIZE), (124 + index,) * 3).save(dataset / "images" / f"{index}.png")
    study = collect_detector(dataset / "nms" / "model.onnx", dataset, decoder="end-to-end", host_split="off")
    metric = get_metric(calibwb.analyze(study))
    assert metric.fp32 == pytest.approx(1)
    assert metric.int8 < 0.5, "One scale for boxes and scores rounds the scores to 0"


def test_unlabelled_study_fails_when_boxes_are_lost(dataset):
    study = collect_detector(save_yolov8(dataset), dataset, decoder="yolov8")
    baseline = get_metric(calibwb.analyze(study))
    degraded = get_metric(calibwb.analyze(study, overrides=["x=-60:60"]))
    assert baseline.fp32 == pytest.approx(1)
    assert degraded.int8 < baseline.int8 - 0.2
    report = calibwb.signoff(study)
    assert report.verdict == "fail"
    assert "data:image/jpeg" in (study / "review" / "report.html").read_text()


def test_compare_scores_the_head_inputs_from_a_device(dataset):
    study = collect_detector(save_yolov8(dataset), dataset, decoder="yolov8")
    calibwb.analyze(study)
    calibwb.export(study, dataset / "device", format="device-inputs")
    run_device = create_runner(study / "compiler" / "model.onnx")
    run_all = runpy.run_path(str(dataset / "device" / "run_device.py"))["main"]
    run_all(lambda arrays: [np.round(8 * output) / 8 for output in run_device({"x": arrays[0]}).values()])
    assert 0.7 < get_metric(calibwb.compare(study, dataset / "device" / "outputs").device).int8 < 1


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "needs `decoder`.* fit yolov8 or yolo11"),
        ({"decoder": "yolox"}, "requires an output of shape"),
        ({"decoder": "yolov9"}, "No decoder is called"),
        ({"decoder": "yolov8", "task": "none"}, "apply only to"),
        ({"decoder": "yolov8", "labels": "missing"}, "does not exist"),
    ],
)
def test_bad_settings_are_refused(dataset, options, expected):
    with pytest.raises(InputError, match=expected):
        collect_detector(save_yolov8(dataset), dataset, **options)
    assert not (dataset / "study").exists()


def test_wrong_class_order_is_refused(shared, tmp_path):
    for file in (shared / "detection" / "labels" / "train2017").iterdir():
        rows = [line.split(maxsplit=1) for line in file.read_text().splitlines()]
        (tmp_path / file.name).write_text("".join(f"{(int(label) + 1) % 80} {box}\n" for label, box in rows))
    images = shared / "detection" / "images" / "train2017"
    options = {"decoder": "yolox", "preset": "yolox", "labels": tmp_path}
    with pytest.raises(InputError, match="most often index 0 for 1"):
        calibwb.collect(shared / "onnx" / "yolox_nano.onnx", images, tmp_path / "study", **options)


@pytest.mark.slow
def test_example(shared, tmp_path, monkeypatch, capsys):
    data = shared / "detection"
    arguments = [shared / "onnx" / "yolox_nano.onnx", data / "images" / "val2017", data / "labels", 6]
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["detection.py", *map(str, arguments)])
    runpy.run_path(str(ROOT / "examples" / "detection.py"))
    output = capsys.readouterr().out
    assert float(output.split("mAP50-95: ")[1].split()[0]) > 0.2
    assert "verdict pass" not in output
