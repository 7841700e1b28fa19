"""The host split of a model's output head."""

import runpy

import numpy as np
import pytest
from builders import ModelBuilder, collect_study, compute_outputs, compute_sqnr, generate_normal_samples
from detector_models import SIZE, save_yolov8, save_yolov8_with_nms

import calibwb

IMAGES = generate_normal_samples(3, SIZE, SIZE, count=24)
SAMPLES = [{"x": image[None]} for image in IMAGES[16:]]


@pytest.mark.parametrize(("host_split", "low_db", "high_db"), [("auto", 25, 60), ("off", -10, 10)])
def test_yolov8_scores_need_the_host_split(tmp_path, host_split, low_db, high_db):
    model = save_yolov8(tmp_path)
    study = collect_study(model, IMAGES[:16], IMAGES[16:], host_split=host_split)
    calibwb.analyze(study)
    calibwb.export(study, tmp_path / "qdq.onnx")
    expected, actual = (compute_outputs(path, SAMPLES)["output"][:, :, 4:] for path in (model, tmp_path / "qdq.onnx"))
    assert low_db <= compute_sqnr(expected, actual) <= high_db
    assert (study / "host" / "post.onnx").exists() == (host_split == "auto")


@pytest.mark.parametrize("save_model", [save_yolov8, save_yolov8_with_nms])
def test_infer_script_reproduces_the_model(tmp_path, save_model):
    model = save_model(tmp_path)
    study = collect_study(model, IMAGES[:16], IMAGES[16:], task="none")
    actual = runpy.run_path(str(study / "host" / "infer.py"))["predict"](SAMPLES[0])
    for name, expected in compute_outputs(model, SAMPLES[:1]).items():
        np.testing.assert_allclose(actual[name], expected[0], atol=1e-3)


@pytest.mark.parametrize(("gain", "expected_stages"), [(1.5, []), (50, ["post"])])
def test_concat_moves_only_if_ranges_differ(tmp_path, gain, expected_stages):
    net = ModelBuilder()
    x = net.input((1, 16))
    model = net.save(tmp_path, net.Concat(net.dense(x), net.MatMul(x, gain * net.weight(16, 16)), axis=1))
    manifest = calibwb.collect(model, generate_normal_samples(1, 16), tmp_path / "study", target="ort", task="none")
    assert manifest.host == expected_stages


def test_unequal_factors_on_a_sigmoid_run_on_the_host(tmp_path):
    net = ModelBuilder()
    model = net.save(tmp_path, net.Mul(net.Sigmoid(net.dense(net.input((1, 16)), outputs=5)), [640.0] * 4 + [1.0]))
    manifest = calibwb.collect(model, generate_normal_samples(1, 16), tmp_path / "study", target="ort", task="none")
    assert manifest.host == ["post"]


def test_anchor_decoding_of_ultraface_runs_on_the_host(shared, tmp_path):
    model = shared / "onnx" / "ultraface_rfb_320.onnx"
    options = {"preset": "symmetric", "samples": 2, "holdout": 2, "task": "none", "target": "ort"}
    assert calibwb.collect(model, shared / "images", tmp_path / "study", **options).host == ["post"]
