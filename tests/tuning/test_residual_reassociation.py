"""Reassociated residual additions, and the budget of a target that forces tensors to float16."""

import numpy as np
import pytest
from builders import ModelBuilder, collect_study, compute_outputs, compute_sqnr

import calibwb
from calibwb.study.storage import Study

SHAPE = (1, 8, 16)


def create_study(directory, net, output, target="rknn"):
    model = net.save(directory, output)
    samples = np.random.default_rng(0).uniform(-2, 2, (32, *SHAPE)).astype(np.float32)
    return collect_study(model, samples, target=target, task="none")


def create_residual_study(directory, update_gain, target="rknn"):
    net = ModelBuilder()
    stream = net.input(SHAPE)
    for index in range(8):
        update = net.Mul(net.Sin(net.dense(stream)), update_gain)
        stream = net.Add(stream, update, name=f"block{index}")
        if index == 3:
            stream = net.Reshape(net.Transpose(stream, perm=[0, 2, 1]), list(SHAPE))
    return create_study(directory, net, stream, target)


def get_reassociation_step(run):
    return next((step for step in run.tuning.steps if step.name == "residual reassociation"), None)


def test_small_updates_are_summed_apart_and_fp32_is_unchanged(tmp_path):
    study = create_residual_study(tmp_path, update_gain=0.03)
    step = get_reassociation_step(calibwb.tune(study, overrides=["block5=minmax"], effort="fast"))
    # Nine roundings at the stream's scale become two, which is at most 6.5 dB.
    assert step.kept and step.gain_db > 3
    assert step.detail == "adds 7 elementwise additions"
    samples = list(Study(study).holdout)
    ((name, expected),) = compute_outputs(tmp_path / "model.onnx", samples).items()
    assert compute_sqnr(expected, compute_outputs(study / "compiler" / "model.onnx", samples)[name]) > 100


@pytest.mark.parametrize(
    ("update_gain", "target", "add_layers"), [(8.0, "rknn", True), (0.1, "rknn", False), (0.1, "hailo", True)]
)
def test_additions_keep_their_order(tmp_path, update_gain, target, add_layers):
    study = create_residual_study(tmp_path, update_gain, target)
    step = get_reassociation_step(calibwb.tune(study, add_layers=add_layers, effort="fast"))
    assert step is None or not step.kept


def test_forced_float16_tensors_leave_the_budget_to_other_layers(tmp_path):
    net = ModelBuilder()
    x = net.input(SHAPE)
    scores = net.MatMul(net.dense(x), net.Transpose(net.dense(x), perm=[0, 2, 1]))
    masked = net.Add(net.Mul(scores, 0.25), np.where(np.tri(8), 0, -1e4))
    hidden = net.MatMul(net.Softmax(masked, axis=-1), net.dense(x))
    for _ in range(3):
        hidden = net.Sin(net.dense(hidden))
    study = create_study(tmp_path, net, hidden)
    baseline = calibwb.analyze(study)
    allowed_count = int(0.2 * (baseline.quantizers - baseline.wide))
    assert baseline.wide >= allowed_count > 0
    assert 0 < calibwb.tune(study, budget="20%").wide - baseline.wide <= allowed_count
