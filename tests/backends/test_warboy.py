"""The warboy profile's ranges, against Furiosa's own calibrator."""

import json
import subprocess

import onnx
import pytest
from vendor_studies import IMAGE_SHAPE, create_analyzed_study, require_toolchain

import calibwb

CALIBRATE = """
import json, pathlib, numpy, onnx
from furiosa.optimizer import optimize_model
from furiosa.quantizer import CalibrationMethod, Calibrator

calibrator = Calibrator(optimize_model(onnx.load("model.onnx")), CalibrationMethod.MIN_MAX_ASYM)
calibrator.collect_data([numpy.load(path)] for path in pathlib.Path("calib").iterdir())
print(json.dumps(calibrator.compute_range()))
"""


def build_sliced_model(net):
    x = net.input(IMAGE_SHAPE)
    joined = net.Concat(net.Relu(net.conv(x)), net.conv(x, 4 * net.weight(8, 8, 3, 3)), axis=2)
    top = net.Slice(joined, [0], [6], [2], name="top")
    return [net.conv(net.Softmax(top, axis=1, name="softmax")), net.conv(net.Sigmoid(joined, name="sigmoid"))]


def read_ranges(study):
    return json.loads((study / "compiler" / "ranges.json").read_text())


@pytest.mark.toolchain
def test_calibrator_agrees_on_every_range(tmp_path):
    toolchain = require_toolchain("warboy")
    study = create_analyzed_study(tmp_path, build_sliced_model, "warboy")
    command = [toolchain.python, "-c", CALIBRATE]
    output = subprocess.check_output(command, cwd=study / "compiler", env=toolchain.build_environment(), text=True)
    calibrated = json.loads(next(line for line in output.splitlines() if line.startswith("{")))
    planned_widths = {name: high - low for name, (low, high) in read_ranges(study).items()}
    calibrated_widths = {name: max(calibrated[name][1], 0) - min(calibrated[name][0], 0) for name in planned_widths}
    assert {"top", "softmax", "sigmoid"} <= planned_widths.keys()
    assert planned_widths == pytest.approx(calibrated_widths, rel=1e-3)


@pytest.mark.toolchain
def test_quantized_model_holds_an_overridden_range(tmp_path):
    require_toolchain("warboy")
    study = create_analyzed_study(tmp_path, build_sliced_model, "warboy", overrides=["top=0:1.59375"])
    (calibration,) = onnx.load(calibwb.compile(study).artifact).metadata_props
    assert "top:\n  - 0.0\n  - 1.59375\n" in calibration.value
