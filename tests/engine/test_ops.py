"""The engine against ONNX's own node tests and ONNX Runtime."""

import warnings
from dataclasses import replace
from functools import cache

import numpy as np
import onnx
import pytest
import torch
from builders import (
    IMAGE,
    ModelBuilder,
    collect_study,
    compute_outputs,
    compute_sqnr,
    generate_normal_samples,
    get_finding_codes,
    needs_gpu,
    save_two_conv_model,
)
from onnx.backend.test.loader import load_model_tests
from onnx.reference import ReferenceEvaluator

import calibwb
from calibwb.engine.executor import GraphExecutor
from calibwb.engine.ops import OP_REGISTRY, elementwise
from calibwb.engine.tf32 import disable_tf32
from calibwb.graph import op_traits
from calibwb.graph.fusion import group_layers
from calibwb.graph.io import read_model
from calibwb.graph.passes.constant_folding import fold_constants
from calibwb.study.storage import Study

# Calibration works in float32, on tensors.
SUPPORTED_DTYPES = ("float32", "float16", "float64", "int64", "int32", "bool", "uint8", "int8")


def to_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


@cache
def load_node_cases():
    with warnings.catch_warnings(action="ignore"):
        cases = load_model_tests(kind="node")
    single_node_cases = [case for case in cases if len(case.model.graph.node) == 1 and "training" not in case.name]
    for case in single_node_cases:
        case.data_sets = [[list(map(to_array, arrays)) for arrays in case.data_sets[0]]]
    return [
        case
        for case in single_node_cases
        if all(str(getattr(x, "dtype", "")) in SUPPORTED_DTYPES for arrays in case.data_sets[0] for x in arrays)
    ]


def vary_sample(x):
    """Return other valid values for the input `x`: integers keep their set of values, as they may be indices."""
    if x.dtype.kind == "f":
        return np.asarray(np.roll(x, 1) * 0.75, x.dtype)
    return np.flip(x, 0).copy() if x.ndim else x


@pytest.mark.xdist_group("node cases")
@pytest.mark.parametrize("op", sorted(OP_REGISTRY))
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_onnx_node_cases(op, device, tmp_path):
    """Two different samples at once, with weights and static inputs constant as in real models."""
    torch_case_count = 0
    for case in (case for case in load_node_cases() if case.model.graph.node[0].op_type == op):
        onnx.save(case.model, tmp_path / "case.onnx")
        model = read_model(tmp_path / "case.onnx")
        inputs, expected = case.data_sets[0]
        values = {name: np.asarray(x, model.get_dtype(name)) for name, x in zip(model.inputs, inputs, strict=True)}
        if op == "LayerNormalization":
            # Its other outputs are for training.
            model = replace(model, nodes=[replace(model.nodes[0], outputs=("Y",))], outputs=["Y"])
        constant_names = [
            model.nodes[0].get_input(index)
            for index in (*op_traits.STATIC_INPUT_INDICES.get(op, ()), *OP_REGISTRY[op].weights)
        ]
        constants = {name: values.pop(name) for name in constant_names if name in values}
        graph = replace(model.with_constants(constants), inputs=list(values))
        executor = GraphExecutor(graph, group_layers(graph), device)
        feed = dict(zip(model.inputs, inputs, strict=True))
        feed |= {name: vary_sample(feed[name]) for name in values}
        second = {name: np.asarray(feed[name], x.dtype) for name, x in values.items()}
        try:
            actual = executor.run({name: np.stack([x, second[name]]) for name, x in values.items()})
        except calibwb.InputError:
            # The node fell back to ONNX Runtime, which does not support the newest opset.
            continue
        if executor.fallback_nodes:
            continue
        torch_case_count += 1
        with np.errstate(all="ignore"):
            second_expected = ReferenceEvaluator(case.model).run(None, feed)
        for name, *samples in zip(graph.outputs, expected, second_expected, strict=False):
            assert actual[name].dtype == graph.get_dtype(name), case.name
            np.testing.assert_allclose(actual[name], np.stack(samples), rtol=2e-3, atol=1e-5, err_msg=case.name)
    assert torch_case_count


def test_every_op_with_traits_has_a_kernel():
    classified = (
        op_traits.ELEMENTWISE
        | op_traits.REDUCTIONS
        | op_traits.SELECTING
        | op_traits.POOLS
        | op_traits.RECURRENT
        | op_traits.NORMS
    )
    assert classified | op_traits.CONVOLUTIONS <= OP_REGISTRY.keys()
    elementwise_kernels = {
        name
        for name, definition in OP_REGISTRY.items()
        if getattr(definition.function, "__module__", "") == elementwise.__name__
    }
    assert elementwise_kernels | elementwise._ATTRIBUTE_FREE_OPS.keys() == op_traits.ELEMENTWISE | {"Identity"}
    assert {name for name in OP_REGISTRY if name.startswith("Reduce")} == op_traits.REDUCTIONS


def test_tf32_settings_are_restored():
    torch.backends.cuda.matmul.allow_tf32 = True
    try:
        with disable_tf32():
            with disable_tf32():
                pass
            assert not torch.backends.cuda.matmul.allow_tf32 and not torch.backends.cudnn.allow_tf32
        assert torch.backends.cuda.matmul.allow_tf32 and torch.backends.cudnn.allow_tf32
    finally:
        torch.backends.cuda.matmul.allow_tf32 = False


def test_layer_before_an_unregistered_op_has_an_error_share(tmp_path):
    net = ModelBuilder()
    model = net.save(tmp_path, net.conv(net.Hardmax(net.conv(net.input(IMAGE), name="before"), axis=1)))
    assert "Hardmax" not in OP_REGISTRY
    layer = next(
        layer
        for layer in calibwb.analyze(collect_study(model, generate_normal_samples(*IMAGE))).layers
        if layer.name == "before"
    )
    assert layer.exact and layer.share > 0.2


def test_mismatched_kernel_falls_back_to_onnx_runtime(tmp_path, monkeypatch):
    net = ModelBuilder()
    model = net.save(tmp_path, net.conv(net.Tanh(net.conv(net.input(IMAGE)), name="tanh"), out="y"))
    study = collect_study(model, generate_normal_samples(*IMAGE))
    monkeypatch.setitem(OP_REGISTRY, "Tanh", replace(OP_REGISTRY["Tanh"], function=torch.sigmoid))
    run = calibwb.analyze(study)
    assert [finding.where for finding in run.findings if finding.code == "engine-fallback"] == ["tanh"]
    samples = list(Study(study).holdout)
    exported = calibwb.export(study).path
    assert compute_sqnr(compute_outputs(model, samples)["y"], compute_outputs(exported, samples)["y"]) == pytest.approx(
        run.outputs[0].sqnr_db, abs=0.1
    )


def test_no_ort_fallback_when_outputs_match(tmp_path):
    assert "engine-fallback" not in get_finding_codes(
        calibwb.analyze(collect_study(save_two_conv_model(tmp_path), generate_normal_samples(*IMAGE)))
    )


def test_decomposed_functions_are_fused_into_one_layer(tmp_path):
    net = ModelBuilder()
    x = net.Add(net.dense(net.input((1, 8, 16)), name="/block/up/MatMul"), net.weight(16))
    gelu = net.Mul(net.Mul(x, net.Add(net.Erf(net.Div(x, 2**0.5)), 1.0)), 0.5)
    norm = net.Mul(
        net.Div(gelu, net.Sqrt(net.Add(net.ReduceMean(net.Pow(gelu, 2.0), axes=[-1]), 1e-6))), net.weight(16)
    )
    layers = group_layers(fold_constants(read_model(net.save(tmp_path, net.Mul(norm, net.Sigmoid(norm))))))
    assert [layer.op for layer in layers] == ["Input", "Linear", "Gelu", "RMSNorm", "SiLU"]
    assert layers[1].name == "block.up"
