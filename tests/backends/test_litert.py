"""The litert profile and compile.py, against onnx2tf, the TensorFlow Lite converter and LiteRT's interpreter."""

import numpy as np
import onnx
import pytest
from builders import compute_outputs, compute_sqnr, generate_normal_samples
from vendor_studies import (
    IMAGE_SHAPE,
    add_gelu,
    add_silu,
    assert_prediction_holds,
    create_analyzed_study,
    require_toolchain,
)

import calibwb
from calibwb.common.hashing import hash_path
from calibwb.study.storage import Study


def build_joined_branches(net):
    """Two Concats that a Resize connects, one of which also reads a tensor with a fixed range."""
    x = net.input(IMAGE_SHAPE)
    small = net.Relu(net.conv(x, strides=[2, 2]), name="small")
    wide = net.conv(x, 4 * net.weight(8, 8, 3, 3), strides=[2, 2], name="wide")
    gate = net.Sigmoid(net.conv(x), name="gate")
    first = net.Concat(small, wide, axis=1, name="first")
    upsampled = net.Resize(small, "", [1.0, 1, 2, 2], name="upsampled")
    second = net.Concat(upsampled, add_silu(net, net.conv(x), name="silu"), gate, axis=1, name="second")
    return [net.conv(first, net.weight(8, 16, 3, 3)), net.conv(second, net.weight(8, 24, 3, 3))]


def build_all_patterns(net):
    outputs = build_joined_branches(net)
    clipped = net.Clip(net.conv("x", 4 * net.weight(8, 8, 3, 3)), 0.0, 6.0)
    outputs.append(net.conv(net.HardSwish(net.conv(net.Relu(net.Add(clipped, "x"))))))
    outputs.append(net.conv(net.ConvTranspose("x", net.weight(8, 8, 2, 2), strides=[2, 2])))
    tokens = net.input((1, 12, 16), 'it\'s/"tokens":0')
    outputs.append(net.dense(add_gelu(net, net.dense(tokens, 16, 24)), 24, 16))
    normalized = net.LayerNormalization(net.dense(tokens), 1 + net.weight(16), net.weight(16))
    outputs.append(net.dense(normalized))
    # LiteRT runs this gain in place, as it does the gains of a channel split.
    outputs.append(net.conv(net.Mul(add_silu(net, net.conv("x")), 40.0)))
    return outputs


def test_the_last_concat_ties_a_shared_input_and_fixed_ranges_stay(tmp_path):
    activations = Study(create_analyzed_study(tmp_path, build_joined_branches, "litert")).load_run().plan.activations
    assert len({float(activations[name].scale) for name in ("small", "upsampled", "silu", "second")}) == 1
    assert activations["wide"].scale == activations["first"].scale > 2 * activations["second"].scale
    assert activations["gate"].scale == 1 / 256


@pytest.mark.parametrize("factor", [0.5, 0.6])
def test_a_gelu_formula_becomes_the_gelu_op(tmp_path, factor):
    study = create_analyzed_study(
        tmp_path, lambda net: [net.conv(add_gelu(net, net.conv(net.input(IMAGE_SHAPE)), factor))], "litert"
    )
    rewritten = study / "compiler" / "model.onnx"
    assert {node.op_type for node in onnx.load(rewritten).graph.node} & {"Gelu", "Erf"} == {"Gelu"}
    samples = [{"x": x} for x in generate_normal_samples(*IMAGE_SHAPE, count=2)]
    ((name, expected),) = compute_outputs(tmp_path / "model.onnx", samples).items()
    assert compute_sqnr(expected, compute_outputs(rewritten, samples)[name]) > 100
    assert not any("Erf" in item.message for item in calibwb.check(tmp_path / "model.onnx", target="litert").findings)


@pytest.mark.toolchain
def test_interpreter_confirms_the_prediction_of_each_pattern(tmp_path):
    require_toolchain("litert")
    study = create_analyzed_study(tmp_path / "with space", build_all_patterns, "litert")
    compiler_hash = hash_path(study / "compiler")
    result = calibwb.compile(study)
    assert_prediction_holds(result, tolerance_db=1)
    gaps = [layer.device_db - layer.simulated_db for layer in result.layers]
    assert len(gaps) > 15
    assert np.median(np.abs(gaps)) < 0.3
    assert hash_path(study / "compiler") == compiler_hash


@pytest.mark.toolchain
def test_an_op_without_a_kernel_fails_the_build_as_check_predicts(tmp_path):
    require_toolchain("litert")
    study = create_analyzed_study(
        tmp_path, lambda net: [net.conv(net.Atan(net.conv(net.input(IMAGE_SHAPE))))], "litert"
    )
    assert any("Atan" in item.message for item in calibwb.check(tmp_path / "model.onnx", target="litert").findings)
    with pytest.raises(calibwb.InputError, match="Atan"):
        calibwb.compile(study)
