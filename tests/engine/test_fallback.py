"""Nodes that run in ONNX Runtime: shapes, gradients, kernel errors, and weights that stay float."""

import logging
from dataclasses import replace

import numpy as np
import pytest
import torch
from builders import (
    IMAGE,
    TOKENS,
    ModelBuilder,
    collect_study,
    compute_outputs,
    compute_sqnr,
    generate_normal_samples,
    get_finding_codes,
    make_value_info,
)
from torch.nn import functional

import calibwb
from calibwb.common.errors import wrap_as_input_error
from calibwb.engine.executor import GraphExecutor
from calibwb.engine.ops import OP_REGISTRY
from calibwb.graph.equivalence import MODEL_TOLERANCE, check_equivalence
from calibwb.graph.fusion import group_layers
from calibwb.graph.io import read_model
from calibwb.graph.ir import Graph
from calibwb.graph.passes.constant_folding import fold_constants
from calibwb.study.storage import Study


def compute_lrn_gradients(directory, shape):
    """Return the engine's gradient through an LRN node, and PyTorch's, for two samples."""
    net = ModelBuilder()
    graph = fold_constants(read_model(net.save(directory, net.LRN(net.input(shape), size=3, alpha=0.5, out="y"))))
    executor = GraphExecutor(graph, group_layers(graph))
    x = torch.from_numpy(generate_normal_samples(*shape, count=2)).requires_grad_()
    channel_gains = torch.logspace(-1, 1, shape[1]).reshape(-1, 1, 1)
    cotangent = torch.from_numpy(generate_normal_samples(*shape, count=2, seed=2)) * channel_gains
    outputs = executor.run_layers(dict.fromkeys(executor.load_inputs({"x": x.detach().numpy()}), x))
    assert executor.fallback_nodes
    expected = functional.local_response_norm(x[:, 0], 3, alpha=0.5)[:, None]
    return [torch.autograd.grad(y, x, cotangent)[0].numpy() for y in (outputs["y"], expected)]


def test_gradient_of_a_small_input_matches_pytorch(tmp_path):
    actual, expected = compute_lrn_gradients(tmp_path, (1, 8, 4, 4))
    assert compute_sqnr(expected, actual) > 40


def test_gradient_of_a_large_input_has_each_channels_energy(tmp_path):
    actual, expected = (np.square(x).sum((0, 1, 3, 4)) for x in compute_lrn_gradients(tmp_path, (1, 4, 16, 16)))
    np.testing.assert_allclose(actual, expected, rtol=0.4)


def test_budget_reaches_a_layer_before_a_fallback_node(tmp_path):
    net = ModelBuilder()
    outlier = net.Abs(net.Add(net.dense(net.input(TOKENS)), np.r_[150.0, np.zeros(15)]), name="outlier")
    weight = net.weight(16, 16)
    weight[0] = 0
    y = net.MeanVarianceNormalization(net.MatMul(outlier, weight), axes=[2])
    model = net.save(tmp_path, net.dense(net.dense(net.dense(net.dense(y))), out="y"))
    study = collect_study(model, generate_normal_samples(*TOKENS))
    assert "MeanVarianceNormalization" not in OP_REGISTRY
    calibwb.tune(study, budget=0.3)
    samples = list(Study(study).holdout)
    assert (
        compute_sqnr(compute_outputs(model, samples)["y"], compute_outputs(calibwb.export(study).path, samples)["y"])
        > 25
    )


def add_svm(net, x):
    coefficients = net.weight(16).tolist()
    return net.SVMRegressor(
        x, domain="ai.onnx.ml", coefficients=coefficients, rho=[0.0], kernel_params=[0.0] * 3, name="model"
    )


def add_loop(net, x):
    body = ModelBuilder(prefix="body")
    body.input((), "step", np.int64)
    body.input((), "condition", bool)
    body.input((1, 16), "carried")
    weight = body.Transpose(body.Gather(net.constant(net.weight(2, 16, 16)), "step"))
    results = [
        make_value_info(body.Identity("condition"), bool, ()),
        make_value_info(body.MatMul("carried", weight), np.float32, None),
    ]
    return net.Loop(2, True, x, body=body.graph(results), name="model")


def add_einsum(net, x):
    return net.Einsum(x, x, net.weight(16, 16), equation="bi,bi,ij->bj", name="model")


@pytest.mark.parametrize(("add_model", "width"), [(add_svm, 1), (add_loop, 16), (add_einsum, 16)])
def test_float_weights_fail_signoff_unless_overridden(tmp_path, add_model, width):
    net = ModelBuilder()
    output = net.dense(add_model(net, net.dense(net.input((1, 16)))), width, 4, out="y")
    study = collect_study(net.save_with_domains(tmp_path, output, (1, 4)), generate_normal_samples(1, 16), task="none")
    assert Study(study).graph.get_shape("y") == (1, 4)
    run = calibwb.analyze(study)
    assert [(finding.severity, finding.where) for finding in run.findings if finding.code == "float-weights"] == [
        ("error", "model")
    ]
    assert run.error_db == pytest.approx(run.outputs[0].sqnr_db, abs=0.1)
    assert calibwb.signoff(study).verdict == "fail"
    assert "float-weights" not in get_finding_codes(calibwb.analyze(study, overrides=["model=float"]))


def test_norm_parameters_are_not_float_weights(tmp_path):
    net = ModelBuilder()
    y = net.LayerNormalization(net.dense(net.input(TOKENS)), net.weight(16), net.weight(16))
    assert "float-weights" not in get_finding_codes(
        calibwb.analyze(collect_study(net.save(tmp_path, y), generate_normal_samples(*TOKENS)))
    )


def test_weights_after_a_data_dependent_shape_are_probed(tmp_path):
    net = ModelBuilder()
    is_selected = net.Greater(net.ReduceMax(net.input((8, 16)), axes=[1], keepdims=0), -9.0)
    output = net.dense(net.Compress("x", is_selected, axis=0), out="y")
    study = collect_study(
        net.save_with_domains(tmp_path, output, (None, 16)),
        generate_normal_samples(8, 16),
        task="none",
        host_split="off",
    )
    assert Study(study).graph.types["y"].shape is None
    run = calibwb.analyze(study)
    model = tmp_path / "model.onnx"
    samples = list(Study(study).holdout)
    exported = compute_sqnr(
        compute_outputs(model, samples)["y"], compute_outputs(calibwb.export(study).path, samples)["y"]
    )
    assert run.error_db == pytest.approx(exported, abs=0.1)


def test_kernel_exception_is_logged_and_reported(tmp_path, monkeypatch, caplog):
    net = ModelBuilder()
    study = collect_study(
        net.save(tmp_path, net.Tanh(net.conv(net.input(IMAGE)), name="tanh")), generate_normal_samples(*IMAGE)
    )
    expected = calibwb.analyze(study).outputs[0].sqnr_db
    monkeypatch.setitem(OP_REGISTRY, "Tanh", replace(OP_REGISTRY["Tanh"], function=lambda x: x[99, 99]))
    run = calibwb.analyze(study, name="again")
    [finding] = [finding for finding in run.findings if finding.code == "kernel-error"]
    assert finding.where == "tanh" and "IndexError" in finding.message
    assert [record.name for record in caplog.records if "tanh" in record.message] == ["calibwb.engine.kernel_builder"]
    assert run.outputs[0].sqnr_db == pytest.approx(expected, abs=0.1)


def test_own_programming_error_is_logged_as_a_warning(caplog):
    with pytest.raises(calibwb.InputError), wrap_as_input_error("Cannot parse", "Check it."):
        int("text")
    assert not caplog.records
    with pytest.raises(calibwb.InputError), wrap_as_input_error("Cannot parse", "Check it."):
        Graph([], [], [], {}, {}, {}).get_type("missing")
    [record] = caplog.records
    assert record.levelno == logging.WARNING and "ir.py" in record.message


@pytest.mark.parametrize(("dtype", "is_equivalent"), [(np.float32, False), (np.float16, True)])
def test_only_a_float16_file_gets_the_float16_tolerance(tmp_path, dtype, is_equivalent):
    net = ModelBuilder(dtype=dtype)
    model = read_model(net.save(tmp_path, net.MatMul(net.input(TOKENS), np.ones((16, 16)))))
    pair = {"y": np.ones(4)}, {"y": np.full(4, 1.005)}
    assert check_equivalence([pair], MODEL_TOLERANCE, model).is_equivalent == is_equivalent


def test_weights_of_a_standard_fallback_op_are_quantized_and_counted(tmp_path):
    net = ModelBuilder(opset=19)
    offsets = net.conv(net.input(IMAGE), net.weight(18, 8, 3, 3), net.weight(18))
    y = net.DeformConv("x", net.weight(8, 8, 3, 3), offsets, pads=[1] * 4, name="deform")
    model = net.save(tmp_path, net.conv(y, out="y"))
    assert [cost.flops for cost in calibwb.check(model).ops if cost.layer == "deform"] == [2 * 512 * 72]
    study = collect_study(model, generate_normal_samples(*IMAGE, count=32), task="none", holdout=4)
    run = calibwb.analyze(study)
    assert next(layer for layer in run.layers if layer.name == "deform").weights_db > 30
    samples = list(Study(study).holdout)
    exported = compute_sqnr(
        compute_outputs(model, samples)["y"], compute_outputs(calibwb.export(study).path, samples)["y"]
    )
    assert run.outputs[0].sqnr_db == pytest.approx(exported, abs=0.5)
