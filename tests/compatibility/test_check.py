"""Reported compiler failures: `check` names each cause, and `fix` writes an equivalent model without it."""

import numpy as np
import onnx
import pytest
from builders import (
    IMAGE,
    TOKENS,
    ModelBuilder,
    collect_study,
    create_runner,
    generate_normal_samples,
    get_finding_codes,
    make_value_info,
    run_cli,
)
from onnx import TensorProto
from onnxruntime.quantization import quantize_dynamic

import calibwb


def assert_fix_is_equivalent(model, sample, target="aries", **options):
    """Check and fix `model`. Return the original's finding codes and the op types of the rewritten model."""
    before = calibwb.check(model, target=target, **options)
    after = calibwb.check(model, target=target, fix=model.parent / "fixed.onnx", **options)
    onnx.checker.check_model(after.fixed, full_check=True)
    remaining = calibwb.check(after.fixed, target=target).findings
    assert not [finding for finding in remaining if finding.severity == "error" or finding.code == "constant-subgraph"]
    graph = onnx.load(after.fixed).graph
    feed = {
        value.name: np.asarray(
            sample[value.name], onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
        )
        for value in graph.input
    }
    actual = create_runner(after.fixed)(feed)
    for name, expected in create_runner(model)(sample).items():
        assert abs(actual[name] - expected).max() <= 1e-4 * abs(expected).max()
    assert all(finding.basis for finding in before.findings)
    return get_finding_codes(before), [node.op_type for node in graph.node]


def test_causal_mask_is_folded_and_nan_handling_removed(tmp_path):
    net = ModelBuilder()
    x = net.Where(net.IsNaN(net.input(TOKENS)), 0.0, "x")
    positions = net.Range(0, net.Gather(net.Shape(x), 1), 1)
    mask = net.Where(net.Less(net.Unsqueeze(positions, [1]), positions), np.finfo(np.float32).min, 0.0)
    scores = net.Add(net.MatMul(net.dense(x), net.Transpose(x, perm=[0, 2, 1])), mask)
    codes, ops = assert_fix_is_equivalent(
        net.save(tmp_path, net.dense(net.MatMul(net.Softmax(scores), x))), {"x": generate_normal_samples(*TOKENS)[0]}
    )
    assert {"constant-subgraph", "huge-mask", "unsupported-op"} <= codes and not {"Range", "Where", "IsNaN"} & set(ops)
    assert (
        min(onnx.numpy_helper.to_array(x).min() for x in onnx.load(tmp_path / "fixed.onnx").graph.initializer) >= -1e4
    )


@pytest.mark.parametrize("stride", [4, 8])
@pytest.mark.parametrize("constants", [{}, {"mask": True}])
def test_bool_masks_unfold_clamp_min_and_batchnorm_1d(tmp_path, stride, constants):
    net = ModelBuilder()
    x = net.Where(net.input((1, 32), "mask", bool), net.input((1, 32)), 0.0)
    x = net.Div(x, net.Clip(net.ReduceSum(net.Cast("mask", to=TensorProto.FLOAT)), 1.0))
    patches = net.Gather(net.Clip(x, -0.02), np.arange(8) + np.arange(0, 25, stride)[:, None], axis=1)
    patch_count = len(range(0, 25, stride))
    y = net.BatchNormalization(net.dense(patches, 8, 4), *(1 + abs(net.weight(patch_count)) for _ in range(4)))
    sample = {
        "x": generate_normal_samples(1, 32)[0],
        "mask": (generate_normal_samples(1, 32, seed=2)[0] > -1) | bool(constants),
    }
    codes, ops = assert_fix_is_equivalent(net.save(tmp_path, y), sample, set=constants)
    assert {"bool-input", "one-sided-clip", "batchnorm-1d", "gather-patching"} <= codes
    assert (
        not {"Gather", "BatchNormalization"} & set(ops)
        and ("Slice" in ops) == (stride == 4)
        and ("Where" in ops) != bool(constants)
    )


def test_oversized_dense_layer_is_split(tmp_path):
    net = ModelBuilder(opset=13)
    weight = net.random.standard_normal((320_000, 256), np.float32)
    model = net.save(tmp_path, net.Relu(net.Gemm(net.input(("batch", 320_000)), weight, net.weight(256), name="dense")))
    finding = next(item for item in calibwb.check(model, target="warboy").findings if item.code == "op-memory")
    # The compiler's own 82,241,024 bytes, and 256 for the output.
    assert (finding.severity, finding.where, finding.basis) == (
        "error",
        "dense",
        "reported",
    ) and "82,241,280" in finding.message
    assert assert_fix_is_equivalent(model, {"x": generate_normal_samples(1, 320_000, count=1)[0]}, "warboy")[0] == {
        "op-memory",
        "dynamic-shape",
    }
    assert not calibwb.check(tmp_path / "fixed.onnx", target="warboy").findings


def test_training_mode_and_rngd(tmp_path):
    net = ModelBuilder()
    statistics = [np.ones(8), np.zeros(8), np.full(8, 0.5), np.full(8, 2.0)]
    net.BatchNormalization(
        net.conv(net.input(IMAGE), name="conv"), *statistics, training_mode=1, out=["y", "mean", "var"], name="bn"
    )
    model = net.save(tmp_path, "y")
    result = calibwb.check(model, target="rngd")
    assert (
        get_finding_codes(result) == {"training-mode", "no-onnx-route"}
        and "unexpected end of file" in result.findings[0].message
    )
    assert [(item.layer, item.flops) for item in result.ops] == [("conv", 2 * 8 * 8 * 8 * 8 * 9), ("bn", 0)]
    assert not calibwb.check(model, fix=tmp_path / "fixed.onnx").findings
    reference = ModelBuilder()
    sample = {"x": generate_normal_samples(*IMAGE)[0]}
    expected = create_runner(
        reference.model(reference.BatchNormalization(reference.conv(reference.input(IMAGE)), *statistics, out="y"))
    )(sample)
    assert create_runner(tmp_path / "fixed.onnx")(sample)["y"] == pytest.approx(expected["y"], abs=1e-5)
    with pytest.raises(calibwb.InputError, match="training mode"):
        collect_study(model, generate_normal_samples(*IMAGE))


def test_downgrade_to_opset_13(tmp_path):
    net = ModelBuilder(opset=21)
    x = net.Gelu(
        net.LayerNormalization(net.dense(net.input(TOKENS)), net.weight(16), net.weight(16)), approximate="tanh"
    )
    first, second = net.Split(
        net.Reshape(net.HardSwish(x), [1, 16, 8], allowzero=1), axis=1, num_outputs=2, out=["a", "b"]
    )
    model = net.save(tmp_path, net.Add(net.Gelu(first), net.ReduceMax(second, [1])))
    assert "opset" in assert_fix_is_equivalent(model, {"x": generate_normal_samples(*TOKENS)[0]}, "warboy")[0]
    result = onnx.load(tmp_path / "fixed.onnx")
    assert (result.opset_import[0].version, result.ir_version) == (13, 7)


def test_cpu_segments_op_limits_and_exit_codes(tmp_path):
    net = ModelBuilder(opset=13)
    y = net.Abs(net.conv(net.input(IMAGE), name="first"), name="abs")
    model = net.save(
        tmp_path, net.conv(net.Conv(y, net.weight(8, 8, 1, 1), dilations=[13, 13], name="dilated"), name="last")
    )
    result = calibwb.check(model, target="warboy")
    assert get_finding_codes(result) == {"unsupported-op", "op-limit"}
    assert [(cut.after, cut.ops, cut.before) for cut in result.cuts] == [("first", ["Abs", "Conv"], "last")]
    assert [run_cli("check", model, "--target", target).returncode for target in ("warboy", "rngd", "nochip")] == [
        0,
        1,
        2,
    ]


def test_dynamic_dimensions_require_shape(tmp_path):
    net = ModelBuilder()
    model = net.save(tmp_path, net.conv(net.input(("n", 8, "h", "w"))))
    assert "`shape={'x': '1,8,N,N'}`" in calibwb.check(model).findings[0].fix
    assert (
        "dynamic-shape"
        in assert_fix_is_equivalent(model, {"x": generate_normal_samples(*IMAGE)[0]}, shape={"x": IMAGE})[0]
    )


def test_ops_that_abort_the_build_are_errors_despite_cpu_fallback(tmp_path):
    net = ModelBuilder()
    resized = net.Resize(net.input(IMAGE), "", [1.0, 1.0, 2.0, 2.0], mode="cubic", name="cubic")
    model = net.save(tmp_path, net.NonZero(net.Tan(resized, name="tan"), name="nonzero"))
    severities = {finding.where: finding.severity for finding in calibwb.check(model, target="rknn").findings}
    assert severities == {"cubic": "error", "tan": "warning", "nonzero": "error"}


def test_erf_is_supported_only_inside_a_gelu(tmp_path):
    net = ModelBuilder()
    x = net.dense(net.input(TOKENS))
    gelu = net.Mul(net.Mul(x, net.Add(net.Erf(net.Div(x, 2**0.5)), 1.0)), 0.5)
    result = calibwb.check(net.save(tmp_path, net.Erf(net.dense(gelu), name="lone_erf")), target="qnn")
    assert [finding.where for finding in result.findings if finding.code == "unsupported-op"] == ["lone_erf"]
    assert [cost.layer for cost in result.ops if not cost.on_device] == ["lone_erf"]


def add_svm(net, x):
    attrs = {"coefficients": net.weight(16).tolist(), "rho": [0.0], "kernel_params": [0.0] * 3}
    return net.SVMRegressor(x, domain="ai.onnx.ml", **attrs)


def add_contrib_trilu(net, x):
    return net.Trilu(x, domain="com.microsoft")


def add_contrib_gelu(net, x):
    return net.Gelu(x, domain="com.microsoft")


@pytest.mark.parametrize("add_node", [add_svm, add_contrib_trilu, add_contrib_gelu])
def test_ops_of_other_domains_are_supported_only_by_onnx_runtime(tmp_path, add_node):
    net = ModelBuilder()
    model = net.save_with_domains(tmp_path, add_node(net, net.input((4, 16))), (4, None))
    assert not calibwb.check(model, target="ort").findings
    findings = calibwb.check(model, target="tensorrt").findings
    assert [(finding.code, finding.severity) for finding in findings] == [("unsupported-op", "warning")]


def test_weights_in_attributes_are_counted(tmp_path):
    net = ModelBuilder()
    result = calibwb.check(net.save_with_domains(tmp_path, add_svm(net, net.input((4, 16))), (4, 1)))
    assert (result.flops, result.parameters) == (2 * 4 * 16, 16 + 1)


def test_dynamically_quantized_lstm_is_detected(tmp_path):
    net = ModelBuilder()
    output = net.LSTM(net.input((8, 1, 16)), net.weight(1, 64, 16), net.weight(1, 64, 16), hidden_size=16)
    model = tmp_path / "quantized.onnx"
    quantize_dynamic(net.save(tmp_path, output), model)
    assert [node.op_type for node in onnx.load(model).graph.node] == ["DynamicQuantizeLSTM"]
    assert "already-quantized" in get_finding_codes(calibwb.check(model, target="ort"))
    with pytest.raises(calibwb.InputError, match="already quantized"):
        collect_study(model, generate_normal_samples(8, 1, 16))


def test_non_equivalent_rewrite_is_not_written(tmp_path, monkeypatch):
    net = ModelBuilder()
    model = net.model(net.Clip(net.input((1, 4)), 0.5, out="y"))
    model.graph.output[0].CopyFrom(make_value_info("y", np.float32, (1, 4)))
    onnx.save(model, tmp_path / "model.onnx")
    monkeypatch.setattr("calibwb.compatibility.passes.one_sided_clip._FLOAT32_MAX", 1.0)
    with pytest.raises(calibwb.InputError, match="not written"):
        calibwb.check(tmp_path / "model.onnx", fix=tmp_path / "fixed.onnx")
    assert not (tmp_path / "fixed.onnx").exists()
