"""Tuned ranges as Clip nodes, judged by a min-max calibration in ONNX Runtime."""

import numpy as np
import onnx
import pytest
from builders import IMAGE, ModelBuilder, collect_study, compute_outputs, generate_normal_samples

import calibwb
from calibwb.backends.artifact_checks import check_artifacts
from calibwb.study.storage import Study

RANGES = {"plain": (-1.0, 1.25), "rectified": (0.0, 0.5), "unfused": (-0.1, 0.1)}


@pytest.mark.parametrize("zero_point", [False, True])
def test_min_max_calibration_of_the_clipped_model_finds_the_simulated_ranges(tmp_path, zero_point):
    net = ModelBuilder()
    x = net.input(IMAGE)
    branches = net.conv(x, name="plain"), net.Relu(net.conv(x), name="rectified"), net.Sin(x, name="unfused")
    model = net.save(tmp_path, net.conv(net.Mul(net.Mul(*branches[:2]), branches[2])))
    (tmp_path / "clip.toml").write_text('base = "aries"\nclip_ops = "Conv Linear Add"\n')
    (tmp_path / "recipe.toml").write_text("[ranges]\n" + "".join(f"{k} = {list(v)}\n" for k, v in RANGES.items()))
    study = collect_study(model, generate_normal_samples(*IMAGE), target=str(tmp_path / "clip.toml"), task="none")
    calibwb.analyze(study, recipe=tmp_path / "recipe.toml", zero_point=zero_point)
    run = Study(study).load_run()
    assert not check_artifacts(run)
    assert "model.clipped.onnx" in (study / "compiler" / "compile.py").read_text()

    clipped = onnx.load(study / "compiler" / "model.clipped.onnx")
    assert [node.output[0] for node in clipped.graph.node if node.op_type == "Clip"] == ["plain", "rectified"]
    clipped.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, RANGES))
    onnx.save(clipped, tmp_path / "probe.onnx")
    tensors = compute_outputs(tmp_path / "probe.onnx", list(Study(study).calibration))
    for name in RANGES:
        expected_scale = np.ptp(tensors[name]) / 255 if zero_point else np.abs(tensors[name]).max() / 127
        assert run.plan.activations[name].scale == pytest.approx(expected_scale, rel=1e-3)
