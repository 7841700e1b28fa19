"""`compile` with the vendors' own toolchains, where they are installed."""

from pathlib import Path

import pytest

import calibwb
from calibwb.common.hashing import hash_path

pytestmark = pytest.mark.toolchain


@pytest.fixture
def compile_target(create_study, tmp_path):
    def compile_study(target):
        if not any(item.installed for item in calibwb.list_toolchains().toolchains if item.target == target):
            pytest.skip(f"the {target} toolchain is not installed; run: calibwb toolchain install {target}")
        study = create_study(tmp_path / "with space", target)
        return study, calibwb.compile(study)

    return compile_study


@pytest.mark.parametrize("target", ["rknn", "qnn", "litert"])
def test_simulator_confirms_the_prediction(compile_target, target):
    study, result = compile_target(target)
    assert result.agrees
    assert result.device.outputs[0].centred_db == pytest.approx(result.simulation.outputs[0].centred_db, abs=1)
    assert hash_path(Path(result.artifact)) == result.artifact_sha256
    assert result.simulated_artifact == (target != "qnn") == (not result.not_run)
    assert result.layers
    assert [layer.device_db for layer in result.layers] == pytest.approx(
        [layer.simulated_db for layer in result.layers], abs=1
    )
    report = calibwb.signoff(study, evidence="toolchain")
    assert (report.verdict, report.outputs) == ("pass", result.device.outputs)
    assert report.toolchain.tool_version in {item.version for item in calibwb.list_toolchains().toolchains}
    assert calibwb.verify(study).intact


def test_furiosa_build_is_partial(compile_target):
    _, result = compile_target("warboy")
    assert result.agrees is None and Path(result.artifact).name == "quantized.onnx"
    assert "furiosa-compiler is not on PATH" in result.not_run[0]
