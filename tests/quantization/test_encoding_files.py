"""The ranges and encodings files that vendors' compilers import."""

import json
import struct

import onnx
import pytest
from builders import (
    IMAGE,
    ModelBuilder,
    collect_study,
    generate_normal_samples,
)

import calibwb


@pytest.fixture
def export_text(tmp_path):
    """A function that returns the exported file of a Conv and Relu whose input has the range [-1.8, 0.5]."""
    net = ModelBuilder()
    inner = net.conv(net.input(IMAGE), net.constant(net.weight(8, 8, 3, 3), "w"), out="inner")
    model = net.save(tmp_path, net.Relu(inner, out="y"))
    samples = generate_normal_samples(*IMAGE).clip(-1.8, 0.5)

    def export_file(target, file_format, **options):
        study = collect_study(model, samples, target=target)
        calibwb.analyze(study, weights="channel")
        calibwb.export(study, tmp_path / "exported", format=file_format, **options)
        return (tmp_path / "exported").read_text()

    return export_file


def test_warboy_ranges(export_text):
    ranges = json.loads(export_text("warboy", "warboy-ranges"))
    assert ranges.keys() == {"x", "inner", "y"}
    assert ranges["x"] == pytest.approx([-1.8, 0.5], abs=0.01)
    assert ranges["inner"][0] < 0


def test_aimet_encodings_keyed_by_tensor(export_text):
    encodings = json.loads(export_text("qnn", "aimet-encodings"))
    assert encodings["activation_encodings"]["x"] == [
        {
            "dtype": "int",
            "bitwidth": 8,
            "is_symmetric": "False",
            "offset": -200,
            "min": pytest.approx(-1.803922, abs=1e-6),
            "max": pytest.approx(0.496078, abs=1e-6),
            "scale": pytest.approx(0.00901961, abs=1e-6),
        }
    ]
    channels = encodings["param_encodings"]["w"]
    assert [(channel["offset"], channel["is_symmetric"]) for channel in channels] == [(-128, "True")] * 8


def test_aimet_encodings_version_1(export_text):
    (weight,) = json.loads(export_text("qnn", "aimet-encodings", version="1.0.0"))["param_encodings"]
    assert (weight["enc_type"], weight["is_sym"], weight["offset"]) == ("PER_CHANNEL", True, [-128] * 8)


def test_tensorrt_calibration_cache(export_text, tmp_path):
    header, line = export_text("tensorrt", "tensorrt-cache", version="100300").splitlines()
    assert header == "TRT-100300-EntropyCalibration2"
    (scale,) = struct.unpack(">f", bytes.fromhex(line.removeprefix("x: ")))
    assert scale == pytest.approx(1.8 / 127)
    onnx.checker.check_model(tmp_path / "study" / "compiler" / "model.qdq.onnx", full_check=True)


def test_aimet_encodings_have_the_fields_that_aimet_writes(export_text, shared):
    actual = json.loads(export_text("qnn", "aimet-encodings", version="1.0.0"))
    expected = json.loads((shared / "calibfiles" / "aimet_v1.encodings").read_text())

    def get_field_types(entry):
        return {key: type(value) for key, value in entry.items()}

    for group in ("activation_encodings", "param_encodings"):
        assert get_field_types(actual[group][0]) == get_field_types(expected[group][0])
