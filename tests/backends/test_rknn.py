"""The rknn profile and compile.py against RKNN's own compiler and simulator, where they are installed."""

import json
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
from builders import IMAGE, ModelBuilder, collect_study, compute_outputs, compute_sqnr, generate_normal_samples

import calibwb
from calibwb.graph.fusion import group_layers
from calibwb.profiles.loader import load_profile
from calibwb.quantization.simulator import FakeQuantModel, FloatModel
from calibwb.study.storage import Study
from calibwb.toolchains.installer import Toolchain
from calibwb.toolchains.recipe import load_recipe

TOOLCHAIN = Toolchain(load_recipe("rknn"))
needs_rknn = pytest.mark.skipif(not TOOLCHAIN.is_installed, reason="the rknn toolchain is not installed")
pytestmark = pytest.mark.xdist_group("rknn")


def add_gelu(net, x):
    """The pattern of torch.onnx.export, which RKNN does not fuse."""
    return net.Mul(x, net.Mul(0.5, net.Add(net.Erf(net.Div(x, 2**0.5)), 1.0)))


def build_cnn(net):
    stem = net.conv(net.input(IMAGE), name="stem")
    stem = net.Mul(stem, net.Sigmoid(stem))
    depthwise = net.conv(stem, net.weight(8, 1, 3, 3), group=8, name="depthwise")
    branch = net.Relu(net.conv(net.Mul(depthwise, net.Sigmoid(depthwise)), name="branch"))
    residual = net.Add(net.conv(net.Add(branch, stem, name="sum"), name="project"), stem)
    pooled = net.MaxPool(residual, kernel_shape=[2, 2], strides=[2, 2])
    joined = net.Concat(net.Resize(pooled, "", [1.0, 1, 2, 2]), stem, axis=1, name="joined")
    return net.conv(joined, net.weight(8, 16, 3, 3), name="head")


def build_transformer(net):
    x = net.LayerNormalization(net.input(IMAGE), 1 + net.weight(8), net.weight(8), name="norm")
    query, key, value = (net.dense(x, 8, 8, name=name) for name in ("query", "key", "value"))
    scores = net.Mul(net.MatMul(query, net.Transpose(key, perm=[0, 1, 3, 2])), 0.35)
    attended = net.MatMul(net.Softmax(scores, name="softmax"), value, name="attended")
    return net.dense(add_gelu(net, net.dense(attended, 8, 16, name="up")), 16, 8, name="down")


def build_equal_extremes(net):
    """Two tensors that saturate at the same extremes, so that only the tie-break tells them apart."""
    x = net.input(IMAGE)
    left, right = (net.Clip(net.conv(x, name=name), -1.0, 1.0) for name in ("left", "right"))
    return net.Mul(net.conv(left), right)


def build_rms_norm(net):
    x = net.conv(net.input(IMAGE))
    root = net.Sqrt(net.Add(net.ReduceMean(net.Pow(x, 2.0), axes=[-1]), 1e-5))
    return net.conv(net.Mul(net.Div(x, root), 1 + net.weight(8)))


def build_squeeze_excitation(net):
    x = net.HardSwish(net.conv(net.input(IMAGE)))
    pooled = net.AveragePool(x, kernel_shape=[4, 4], strides=[4, 4])
    squeezed = net.Conv(net.GlobalAveragePool(pooled), net.weight(8, 8, 1, 1))
    return net.conv(net.Mul(x, net.HardSigmoid(squeezed)))


def build_unfusable_attention(net):
    """A bias that is an activation makes RKNN's attention fusion raise an error."""
    x = net.input(IMAGE)
    query, key, value, bias = (net.conv(x, net.weight(8, 8, 1, 1)) for _ in range(4))
    scores = net.Add(net.MatMul(query, net.Transpose(key, perm=[0, 1, 3, 2])), net.Sigmoid(bias))
    return net.conv(net.MatMul(net.Softmax(scores), value))


def build_residual_chain(net):
    """Small updates, so that the stream's tensors have nearly equal extremes and `tune` reassociates them."""
    stream = net.conv(net.input(IMAGE))
    for _ in range(6):
        stream = net.Add(stream, net.Mul(net.Tanh(net.conv(stream)), 0.05))
    return stream


CASES = {
    "cnn-minmax": (build_cnn, {}),
    "cnn-mse": (build_cnn, {"method": "mse"}),
    "cnn-ranges": (build_cnn, {"overrides": ["stem=-0.2:1", "joined=-1:1.5"]}),
    "cnn-float16": (build_cnn, {"overrides": ["depthwise=16", "branch=16"]}),
    "cnn-float": (build_cnn, {"overrides": ["stem=float"]}),
    "transformer-minmax": (build_transformer, {}),
    "transformer-float16": (build_transformer, {"overrides": ["softmax=16", "up=16"]}),
    "equal-extremes": (build_equal_extremes, {"overrides": ["right=-0.25:0.5"]}),
    "squeeze-excitation": (build_squeeze_excitation, {}),
    "unfusable-attention": (build_unfusable_attention, {}),
    "rms-norm": (build_rms_norm, {}),
    **{f"cnn-{chip}": (build_cnn, {"chip": chip}) for chip in load_profile("rknn").chips[1:]},
    "cnn-float-rv1106": (build_cnn, {"chip": "rv1106", "overrides": ["stem=float"]}),
}


def create_study(directory, build_net, chip=None, **choices):
    net = ModelBuilder()
    model = net.save(directory, build_net(net))
    study = collect_study(
        model,
        generate_normal_samples(*IMAGE, count=8),
        eval_arrays=generate_normal_samples(*IMAGE, count=4, seed=2),
        target="rknn",
        chip=chip,
    )
    calibwb.analyze(study, **choices)
    return study


def run_in_toolchain(*arguments, **options):
    command = [TOOLCHAIN.python, *arguments]
    environment = TOOLCHAIN.build_environment()
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=False, **options)


@pytest.fixture(scope="module")
def simulated_studies(tmp_path_factory):
    """One study a case, with the simulator's outputs in outputs.npz. One vendor process builds them all."""
    studies = {}
    for name, (build_net, choices) in CASES.items():
        studies[name] = create_study(tmp_path_factory.mktemp(f"{name} with spaces"), build_net, **choices)
        np.savez(studies[name] / "inputs.npz", *Study(studies[name]).holdout.load(range(4)).inputs.values())
    result = run_in_toolchain(Path(__file__).with_name("rknn_driver.py"), *studies.values())
    assert result.returncode == 0, result.stderr[-2000:]
    return studies


@pytest.mark.toolchain
@needs_rknn
@pytest.mark.parametrize("name", CASES)
def test_simulation_reproduces_rknn_simulator(simulated_studies, name):
    study = Study(simulated_studies[name])
    run = study.load_run()
    inputs = study.holdout.load(range(4)).inputs
    reference = FloatModel(run.graph, group_layers(run.graph, run.record.profile.fusions))
    output = run.graph.outputs[0]
    predicted = FakeQuantModel(reference, run.plan).run(inputs)[output]
    measured = np.load(study.path / "outputs.npz")["arr_0"]
    fp32 = compute_outputs(study.path.parent / "model.onnx", [{"x": x} for x in inputs["x"]])[output]
    assert compute_sqnr(fp32, measured) == pytest.approx(compute_sqnr(fp32, predicted), abs=0.3)
    # Two independent roundings of equal strength would be 3 dB further apart than either is from FP32.
    assert compute_sqnr(measured, predicted) > compute_sqnr(fp32, predicted) + 3


@pytest.mark.toolchain
@needs_rknn
def test_compile_script_writes_a_model_or_names_the_unmatched_tensor(tmp_path):
    compiler_directory = create_study(tmp_path, build_cnn, overrides=["head=-1:1"]) / "compiler"
    assert run_in_toolchain(compiler_directory / "compile.py", cwd=tmp_path).returncode == 0
    assert (tmp_path / "model.rknn").read_bytes().startswith(b"RKNN")

    # RKNN drops a node that no output needs, so nothing matches its tensor.
    (tmp_path / "model.rknn").unlink()
    model = onnx.load(compiler_directory / "model.onnx")
    model.graph.node.append(onnx.helper.make_node("Exp", ["x"], ["unused"]))
    onnx.save(model, compiler_directory / "model.onnx")
    encodings = json.loads((compiler_directory / "encodings.json").read_text())
    encodings["ranges"]["unused"] = [0, 1]
    (compiler_directory / "encodings.json").write_text(json.dumps(encodings))
    result = run_in_toolchain(compiler_directory / "compile.py", cwd=tmp_path)
    assert result.returncode == 1 and "calibrated extremes of unused" in result.stderr
    assert not (tmp_path / "model.rknn").exists()


@pytest.mark.toolchain
@needs_rknn
def test_reassociated_run_gains_in_rknn_simulator(tmp_path):
    study = create_study(tmp_path, build_residual_chain)
    baseline_db = calibwb.compile(study).device.outputs[0].sqnr_db
    run = calibwb.tune(study)
    measured_db = calibwb.compile(study).device.outputs[0].sqnr_db
    assert any(step.kept for step in run.tuning.steps if step.name == "residual reassociation")
    assert measured_db == pytest.approx(run.outputs[0].sqnr_db, abs=0.5)
    assert measured_db > baseline_db + 1


def test_float16_tensor_widens_its_producer_and_consumers(tmp_path):
    def build_chain(net):
        x = net.input(IMAGE)
        for index in range(5):
            x = net.Sin(net.conv(x, net.constant(net.weight(8, 8, 3, 3), f"w{index}"), name=f"conv{index}"))
        return x

    plan = Study(create_study(tmp_path, build_chain, overrides=["conv1=16", "conv2=16"])).load_run().plan
    float16_tensors = [name for name, encoding in plan.activations.items() if not encoding.is_integer]
    # The Sin after conv1 consumes a float16 tensor and feeds a float16 layer, so its output is not rounded either.
    assert float16_tensors == ["conv1", "t3", "conv2"]
    assert [plan.constants[f"w{index}"].bits for index in range(5)] == [8, 16, 16, 8, 8]


@pytest.mark.parametrize("build_net", [build_transformer, build_rms_norm])
def test_rewritten_model_equals_the_original_in_fp32(tmp_path, build_net):
    rewritten = create_study(tmp_path, build_net) / "compiler" / "model.onnx"
    samples = [{"x": x} for x in generate_normal_samples(*IMAGE, count=2)]
    ((name, expected),) = compute_outputs(tmp_path / "model.onnx", samples).items()
    assert compute_sqnr(expected, compute_outputs(rewritten, samples)[name]) > 100


@pytest.mark.toolchain
@needs_rknn
def test_unused_embedding_row_does_not_widen_the_scale(tmp_path):
    net = ModelBuilder()
    table = net.weight(400, 32)
    table[-1] *= 5
    model = net.save(tmp_path, net.dense(net.Gather(table, net.input([1, 16], dtype=np.int64)), 32, 32))
    token_ids = np.random.default_rng(0).integers(0, 399, (24, 16))
    study = collect_study(model, token_ids[:16], token_ids[16:], target="rknn", task="none")
    calibwb.analyze(study)
    result = calibwb.compile(study)
    assert result.device.outputs[0].centred_db == pytest.approx(result.simulation.outputs[0].centred_db, abs=0.1)


@pytest.mark.parametrize("transposed", [0, 1])
def test_batchnorm_before_gemm_is_folded(tmp_path, transposed):
    net = ModelBuilder()
    hidden = net.Relu(net.Gemm(net.input([1, 12]), net.weight(12, 16)))
    normalized = net.BatchNormalization(hidden, net.weight(16), net.weight(16), net.weight(16), 1 + net.weight(16) ** 2)
    model = net.save(tmp_path, net.Gemm(normalized, net.weight(16, 16), net.weight(16), transB=transposed))
    samples = np.random.default_rng(0).normal(size=(16, 12)).astype(np.float32)
    compiled_model = collect_study(model, samples, target="rknn") / "compiler" / "model.onnx"
    assert "BatchNormalization" not in {node.op_type for node in onnx.load(compiled_model).graph.node}
    inputs = [{"x": sample[None]} for sample in samples]
    (expected,) = compute_outputs(model, inputs).values()
    (actual,) = compute_outputs(compiled_model, inputs).values()
    np.testing.assert_allclose(actual, expected, atol=1e-5)
