"""`check` against RKNN's compiler, on a sample of the op models. `pytest -m toolchain` runs it."""

import json
import subprocess
from pathlib import Path

import onnx
import pytest
from op_models import build_model, build_op_models

import calibwb
from calibwb.profiles.loader import load_profile
from calibwb.toolchains.installer import Toolchain
from calibwb.toolchains.recipe import load_recipe

TOOLCHAIN = Toolchain(load_recipe("rknn"))
pytestmark = [
    pytest.mark.toolchain,
    pytest.mark.xdist_group("rknn"),
    pytest.mark.skipif(not TOOLCHAIN.is_installed, reason="the rknn toolchain is not installed"),
]

# Listed by Rockchip; unlisted but lowered to listed ops; assigned to the CPU; rejected.
OPS = ["Softmax", "Abs", "Neg", "CumSum", "Einsum", "Reciprocal", "Atan", "TopK", "Loop", "NonZero"]
ATTRIBUTE_BODIES = {
    "cubic-resize": 'r = Resize<mode="cubic">(a, , scales)',
    "large-stride": "r = Conv<strides=[8,8], pads=[2,2,2,2]>(p, kernel)",
    "large-pool": "r = MaxPool<kernel_shape=[13,13], pads=[6,6,6,6]>(a)",
}


@pytest.fixture(scope="module")
def probed_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("ops")
    models = build_op_models(OPS) | {name: build_model(body) for name, body in ATTRIBUTE_BODIES.items()}
    for name, model in models.items():
        onnx.save(model, directory / f"{name}.onnx")
    command = [TOOLCHAIN.python, Path(__file__).with_name("rknn_op_probe.py"), "rk3588", *directory.glob("*.onnx")]
    subprocess.run(command, env=TOOLCHAIN.build_environment(), check=True, capture_output=True)
    return directory


@pytest.mark.parametrize("name", [*OPS, *ATTRIBUTE_BODIES])
def test_check_predicts_the_build(probed_directory, name):
    measured = json.loads((probed_directory / f"{name}.onnx.rk3588.json").read_text())
    findings = calibwb.check(probed_directory / f"{name}.onnx", target="rknn").findings
    severities = {finding.severity for finding in findings if finding.code in ("unsupported-op", "op-limit")}
    if not measured["builds"]:
        assert "error" in severities
    elif all(map(load_profile("rknn").supports_op, measured["cpu_ops"])):
        assert not severities
    else:
        assert severities == {"warning"}
