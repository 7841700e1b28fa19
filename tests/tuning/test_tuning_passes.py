"""Each tuning pass gains on a model with the fault that it targets, and keeps the FP32 outputs."""

import numpy as np
import pytest
from builders import (
    IMAGE,
    TOKENS,
    ModelBuilder,
    collect_study,
    compute_outputs,
    compute_sqnr,
    generate_normal_samples,
    save_two_conv_model,
)
from hypothesis import given
from hypothesis import strategies as st
from outlier_models import OUTLIER_GAINS, add_linear, save_outlier_model

import calibwb
from calibwb.analysis.evaluation import evaluate_recipe
from calibwb.analysis.session import open_session
from calibwb.engine.scheduler import ExecutionConfig
from calibwb.graph.ort_runner import OrtGraphRunner
from calibwb.quantization.recipe import QuantizationRecipe
from calibwb.study.storage import Study
from calibwb.tuning.candidate import Candidate
from calibwb.tuning.passes.bias_correction import correct_biases
from calibwb.tuning.passes.channel_scaling import rescale_channels
from calibwb.tuning.passes.channel_shifting import shift_channels
from calibwb.tuning.passes.cross_layer_equalization import equalize_layers
from calibwb.tuning.passes.gptq import round_weights
from calibwb.tuning.passes.gradient_weighted_ranges import choose_ranges
from calibwb.tuning.passes.residual_rotation import build_rotation_matrix, rotate_streams
from calibwb.tuning.residual_streams import find_rotatable_streams

W8A16_OVERRIDES = [{"layers": "*", "precision": 16}]


def build_candidate(model, samples, target="ort", **recipe):
    study = Study(collect_study(model, samples, target=target, samples=192, holdout=64))
    session = open_session(study, study.manifest.profile, ExecutionConfig())
    return Candidate(session, QuantizationRecipe.parse(recipe, "recipe"))


def measure_gain_db(tuning_pass, candidate):
    best = max(tuning_pass(candidate), key=Candidate.measure_validation_db)
    sample = candidate.session.calibration.load([0]).get_sample(0)
    (expected,) = OrtGraphRunner(candidate.graph)(sample).values()
    (actual,) = OrtGraphRunner(best.graph)(sample).values()
    assert compute_sqnr(expected, actual) > 80
    return best.measure_validation_db() - candidate.measure_validation_db()


def generate_tokens():
    return generate_normal_samples(*TOKENS, count=256)


def add_normalized_dense(net, x):
    normalized = net.LayerNormalization(x, 1 + net.weight(64), net.weight(64))
    return net.Add(net.dense(normalized, 64, 16), net.weight(16))


def test_channel_rescaling_gains_on_a_residual_stream(tmp_path):
    net = ModelBuilder()
    gains = OUTLIER_GAINS[:8, None, None, None]
    stream = net.Relu(net.conv(net.input(IMAGE), net.weight(8, 8, 3, 3) * gains))
    branch = net.Relu(net.conv(stream, net.weight(8, 8, 3, 3) / gains[:, 0]))
    stream = net.MaxPool(net.Add(stream, net.conv(branch, net.weight(8, 8, 3, 3) * gains)), kernel_shape=[2, 2])
    model = net.save(tmp_path, net.conv(stream, net.weight(8, 8, 3, 3) / gains[:, 0]))
    assert measure_gain_db(rescale_channels, build_candidate(model, generate_normal_samples(*IMAGE, count=256))) > 8


def test_cross_layer_equalization_gains_with_per_tensor_weights(tmp_path):
    candidate = build_candidate(save_outlier_model(tmp_path), generate_tokens(), "qnn")
    assert measure_gain_db(equalize_layers, candidate) > 8


def test_channel_shifting_gains_on_large_channel_means(tmp_path):
    net = ModelBuilder()
    offsets = 30 * np.sign(net.weight(16))
    weight = net.weight(16, 16)
    hidden = add_linear(net, net.input(TOKENS), bias=offsets)
    model = net.save(tmp_path, add_linear(net, hidden, weight, -offsets @ weight))
    assert measure_gain_db(shift_channels, build_candidate(model, generate_tokens())) > 8


def test_rotation_gains_on_a_pre_norm_stream(tmp_path):
    net = ModelBuilder()
    stream = net.Add(net.dense(net.input(TOKENS), 16, 64), np.where(np.arange(64) == 3, 12.0, 0))
    branch = net.Add(net.dense(net.Tanh(add_normalized_dense(net, stream)), 16, 64), net.weight(64))
    model = net.save(tmp_path, add_normalized_dense(net, net.Add(stream, branch)))
    candidate = build_candidate(model, generate_tokens(), "aries", overrides=[{"layers": "x", "precision": 16}])
    assert measure_gain_db(rotate_streams, candidate) > 0.5


@pytest.mark.parametrize("patches_are_tokens", [True, False])
def test_rotation_of_image_patches_with_layer_scale(tmp_path, patches_are_tokens):
    net = ModelBuilder()
    patches = net.Reshape(net.Conv(net.input((1, 3, 16, 16)), net.weight(64, 3, 2, 2), strides=[2, 2]), [1, 64, 64])
    tokens = net.Transpose(patches, perm=[0, 2, 1]) if patches_are_tokens else patches
    stream = net.Add(tokens, np.where(np.arange(64) == 3, 30.0, 0))
    branch = net.Add(net.dense(net.Tanh(add_normalized_dense(net, stream)), 16, 64), net.weight(64))
    model = net.save(tmp_path, add_normalized_dense(net, net.Add(stream, net.Mul(branch, net.weight(64)))))
    candidate = build_candidate(model, generate_normal_samples(1, 3, 16, 16, count=128))
    if patches_are_tokens:
        assert measure_gain_db(rotate_streams, candidate) > 3
    else:
        assert not list(find_rotatable_streams(candidate.graph))


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_masked_scores_are_not_rotated(tmp_path):
    net = ModelBuilder()
    masked = net.Add(net.dense(net.input(TOKENS)), np.triu(np.full((8, 16), -3e38), 1))
    model = net.save(tmp_path, net.dense(net.Softmax(masked)))
    assert not list(rotate_streams(build_candidate(model, generate_tokens())))


def add_post_norm_blocks(net):
    """Two blocks whose norms feed the residual sums, after an embedding with an outlier channel."""
    outlier_offsets = np.where(np.arange(64) == 3, 60.0, 0)
    x = net.Gather(
        net.random.normal(size=(32, 64)) + outlier_offsets * (np.arange(32) % 4 == 0)[:, None],
        net.input((1, 8), dtype=np.int64),
    )
    x = net.Add(x, net.weight(8, 64))
    for block in ("first", "second"):
        x = net.LayerNormalization(x, np.where(outlier_offsets, 6, 1 + net.weight(64)), net.weight(64), out=block)
        x = net.Add(
            x, net.Add(net.dense(net.Tanh(net.Add(net.dense(x, 64, 16), net.weight(16))), 16, 64), net.weight(64))
        )
    return net.LayerNormalization(x, np.where(outlier_offsets, 0.1, 1), net.weight(64), out="y")


def test_adapters_make_post_norm_streams_rotatable(tmp_path):
    net = ModelBuilder()
    tokens = np.random.default_rng(0).integers(0, 32, (256, 1, 8))
    model = net.save(tmp_path, add_post_norm_blocks(net))
    study = collect_study(model, tokens, samples=128, holdout=128)
    without_adapters = calibwb.tune(study, add_layers=False, effort="fast")
    assert len(Study(study).load_run().graph.nodes) == len(Study(study).graph.nodes)
    run = calibwb.tune(study, overrides=["second=minmax"], effort="fast")
    step = next(step for step in run.tuning.steps if step.name == "rotation with added layers")
    assert step.kept
    assert "3 dense layers; adds 6 nodes" in step.detail
    assert run.quantizers == without_adapters.quantizers + 3
    assert run.error_db > without_adapters.error_db + 3
    assert {layer.name for layer in run.layers} > {layer.name for layer in without_adapters.layers}

    samples = list(Study(study).holdout)
    expected = compute_outputs(model, samples)["y"]
    rewritten = OrtGraphRunner(Study(study).load_run().graph)
    assert compute_sqnr(expected, np.stack([rewritten(sample)["y"] for sample in samples])) > 90
    assert compute_sqnr(expected, compute_outputs(study / "compiler" / "model.onnx", samples)["y"]) > 30
    exported = compute_sqnr(expected, compute_outputs(calibwb.export(study).path, samples)["y"])
    assert exported == pytest.approx(run.outputs[0].sqnr_db, abs=0.2)


@given(st.sampled_from([4, 48, 192]), st.integers(0, 50))
def test_rotation_preserves_mean_and_norm_and_spreads_the_largest_channel(width, seed):
    channel_abs_max = np.random.default_rng(seed).exponential(size=width)
    matrix = build_rotation_matrix(channel_abs_max, seed)
    assert np.allclose(matrix @ matrix.T, np.eye(width), atol=1e-5)
    assert np.allclose(matrix.sum(axis=0), 1, atol=1e-4)
    assert np.abs(matrix[channel_abs_max.argmax()]).max() < 2 / width**0.5


def test_output_aware_ranges_saturate_a_channel_that_the_output_ignores(tmp_path):
    net = ModelBuilder()
    hidden = net.MatMul(net.input(TOKENS), net.weight(16, 16) * OUTLIER_GAINS)
    weight = np.where(OUTLIER_GAINS[:, None] == 1, ModelBuilder().weight(16, 16), 0)
    model = net.save(tmp_path, net.MatMul(hidden, weight))
    assert measure_gain_db(choose_ranges, build_candidate(model, generate_tokens())) > 12


@pytest.mark.parametrize("target", ["ort", "qnn", "hailo", "rknn"])
def test_gptq_gains_and_its_weights_lie_on_the_minmax_grid(tmp_path, target):
    # Isolate the weight error with W8A16. Imported ranges give the activations headroom.
    profile_path = tmp_path / "target.toml"
    profile_path.write_text(f'base = "{target}"\nwide_islands = false\nwide_weights = false\ntakes = ["ranges"]\n')
    samples = generate_normal_samples(*IMAGE, count=256).cumsum(axis=2).cumsum(axis=3)
    candidate = build_candidate(save_two_conv_model(tmp_path), samples, str(profile_path), overrides=W8A16_OVERRIDES)
    assert measure_gain_db(round_weights, candidate) > 2
    for weight in next(round_weights(candidate)).adjusted.values():
        rows = weight.reshape(1 if target == "qnn" else 8, -1)
        if target == "rknn":
            scale = np.ptp(rows, axis=1, keepdims=True) / 255
        else:
            scale = abs(rows).max(axis=1, keepdims=True) / 127
        assert abs(rows / scale - np.rint(rows / scale)).max() < 1e-3


def test_bias_correction_gains_on_inputs_with_a_large_mean(tmp_path):
    net = ModelBuilder()
    weight = ModelBuilder().weight(16, 16)
    model = net.save(tmp_path, add_linear(net, net.input(TOKENS), weight, -10 * weight.sum(axis=0)))
    candidate = build_candidate(model, 10 + generate_tokens(), overrides=W8A16_OVERRIDES)
    assert measure_gain_db(correct_biases, candidate) > 12


def test_isolated_error_excludes_bias_correction(tmp_path):
    net = ModelBuilder()
    first = net.MatMul(net.input(TOKENS), net.weight(16, 16), name="/first/MatMul")
    model = net.save(tmp_path, net.Add(net.dense(first), net.weight(16)))
    candidate = build_candidate(model, generate_tokens() + 3, overrides=[{"layers": "first", "range": (-3, 3)}])
    corrected = next(correct_biases(candidate))
    assert corrected.measure_validation_db() > candidate.measure_validation_db() + 3
    evaluation = evaluate_recipe(Study(tmp_path / "study"), candidate.session, candidate.recipe, corrected.adjusted)
    worst = evaluation.record.layers[0]
    assert worst.name == "first"
    assert worst.share > 0.9
