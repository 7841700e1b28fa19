"""The qnn profile and its 16-bit layers, against Qualcomm's HTP emulator."""

import json

import pytest
from vendor_studies import (
    IMAGE_SHAPE,
    add_gelu,
    add_silu,
    assert_prediction_holds,
    create_analyzed_study,
    require_toolchain,
)

import calibwb
from calibwb.study.storage import Study


def build_branches(net):
    """One output for each kind of layer, so that a layer that runs at the wrong width shows in its own output."""
    x = net.input(IMAGE_SHAPE)
    residual = net.Add(net.LeakyRelu(net.conv(x, name="left"), name="leaky"), net.conv(x, name="right"), name="sum")
    gelu = add_gelu(net, net.conv(x))
    silu = add_silu(net, net.conv(x), name="silu")
    product = net.MatMul(net.conv(x, name="query"), net.Transpose(net.conv(x, name="key"), perm=[0, 1, 3, 2]))
    clipped = net.Clip(net.conv(x), -1.0, 1.0)
    hard_swish = net.HardSwish(net.conv(net.Clip(net.conv(x), 0.0, 6.0)))
    return [net.conv(branch) for branch in (residual, gelu, silu, product, clipped, hard_swish)]


def list_16_bit_tensors(study):
    encodings = json.loads((study / "compiler" / "encodings.json").read_text())["activation_encodings"]
    planned = Study(study).load_run().plan.activations
    return {name for name in planned if encodings[name][0]["bitwidth"] == 16}


@pytest.mark.parametrize(
    ("layer", "expected_tensors"),
    [
        ("right", {"right"}),
        ("leaky", {"leaky", "left"}),
        ("sum", {"sum", "right"}),
        ("key", set()),
    ],
)
def test_a_16_bit_layer_widens_the_fewest_inputs(tmp_path, layer, expected_tensors):
    study = create_analyzed_study(tmp_path, build_branches, "qnn", overrides=[f"{layer}=16"])
    assert list_16_bit_tensors(study) == expected_tensors


@pytest.mark.parametrize(("overrides", "has_16_bit_weights"), [(["sum=16"], False), (["right=w16"], True)])
def test_restricted_steps_need_16_bit_symmetric_weights(tmp_path, overrides, has_16_bit_weights):
    study = create_analyzed_study(tmp_path, build_branches, "qnn", overrides=overrides)
    script = (study / "compiler" / "compile.py").read_text()
    assert ('"--restrict_quantization_steps"' in script) == has_16_bit_weights
    assert ('"--param_quantizer_schema", "symmetric"' in script) == has_16_bit_weights


@pytest.mark.toolchain
@pytest.mark.parametrize(
    "overrides", [[], ["sum=16", "silu=16", "key=16", "query=16"], ["leaky=16"], ["right=w16"]], ids=str
)
def test_emulator_confirms_the_prediction(tmp_path, overrides):
    require_toolchain("qnn")
    result = calibwb.compile(create_analyzed_study(tmp_path, build_branches, "qnn", overrides=overrides))
    assert_prediction_holds(result, tolerance_db=1)
    assert len(result.layers) > 10


@pytest.mark.toolchain
def test_an_op_without_a_kernel_never_runs_on_the_cpu(tmp_path):
    require_toolchain("qnn")
    study = create_analyzed_study(tmp_path, lambda net: [net.conv(net.Erf(net.conv(net.input(IMAGE_SHAPE))))], "qnn")
    assert any("Erf" in item.message for item in calibwb.check(tmp_path / "model.onnx", target="qnn").findings)
    with pytest.raises(calibwb.InputError, match="HTP emulator cannot run"):
        calibwb.compile(study)
