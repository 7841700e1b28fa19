"""The rewrites that split or widen layers gain on models with their outliers, and keep the FP32 outputs."""

from dataclasses import replace

import numpy as np
import pytest
from backends.vendor_studies import assert_prediction_holds, require_toolchain
from builders import IMAGE, ModelBuilder, collect_study, compute_outputs, compute_sqnr, generate_normal_samples
from hypothesis import given
from hypothesis import strategies as st
from memory_sessions import build_candidate
from outlier_models import OUTLIER_GAINS

import calibwb
from calibwb.graph.ort_runner import OrtGraphRunner
from calibwb.quantization.recipe import LayerOverride, QuantizationRecipe
from calibwb.study.storage import Study
from calibwb.tuning.channel_chains import ChannelSplit, apply_channel_splits, find_channel_chains
from calibwb.tuning.effort import SearchSettings
from calibwb.tuning.layer_copies import count_graph_flops
from calibwb.tuning.passes.channel_shifting import centre_keys
from calibwb.tuning.passes.channel_splitting import split_channels
from calibwb.tuning.passes.residual_rotation import rotate_with_adapters
from calibwb.tuning.passes.stream_widening import widen_graph, widen_stream
from calibwb.tuning.passes.token_splitting import split_tokens

CHANNEL_GAINS = np.array([1, 60, 1, 1, 40, 1, 1, 1.0])[:, None, None, None]
SEQUENCE = (1, 12, 16)


def build_range_candidate(model, samples):
    return replace(build_candidate(model, samples), settings=SearchSettings(imports_ranges=True))


def assert_equal_outputs(original, rewritten, sample):
    (expected,) = OrtGraphRunner(original)({"x": sample}).values()
    (actual,) = OrtGraphRunner(rewritten)({"x": sample}).values()
    assert compute_sqnr(expected, actual) > 90


def apply_pass(tuning_pass, candidate):
    """Return the pass's candidate and its gain in dB."""
    (rewritten,) = tuning_pass(candidate)
    assert_equal_outputs(candidate.graph, rewritten.graph, candidate.session.calibration.samples[-1])
    return rewritten, rewritten.measure_validation_db() - candidate.measure_validation_db()


def add_silu(net, x):
    return net.Mul(x, net.Sigmoid(x))


def save_silu_model(directory):
    """Two outlier channels pass SiLU and a depthwise Conv, and reach their consumer through a pool and a Concat."""
    net = ModelBuilder()
    x = net.input(IMAGE)
    hidden = add_silu(net, net.conv(x, net.weight(8, 8, 3, 3) * CHANNEL_GAINS, name="stem"))
    hidden = add_silu(net, net.conv(hidden, net.weight(8, 1, 3, 3) / CHANNEL_GAINS, group=8, name="depthwise"))
    pooled = net.MaxPool(hidden, kernel_shape=[3, 3], pads=[1] * 4)
    return net.save(directory, net.conv(net.Concat(x, hidden, pooled, axis=1), net.weight(8, 24, 3, 3)))


def test_channel_splitting_gains_through_silu_and_a_depthwise_conv(tmp_path):
    candidate = build_range_candidate(save_silu_model(tmp_path), generate_normal_samples(*IMAGE))
    rewritten, gain_db = apply_pass(split_channels, candidate)
    assert gain_db > 12
    assert count_graph_flops(rewritten.graph) == count_graph_flops(candidate.graph)
    assert f"adds {len(rewritten.graph.nodes) - len(candidate.graph.nodes)} nodes, 0% to the FLOPs" in rewritten.detail
    assert {"stem", "depthwise"} <= {layer.name for layer in rewritten.session.layers}


@pytest.fixture(scope="module")
def silu_graph(tmp_path_factory):
    return build_candidate(save_silu_model(tmp_path_factory.mktemp("silu")), generate_normal_samples(*IMAGE)).graph


@given(st.permutations(range(8)), st.sets(st.integers(1, 7), min_size=1, max_size=3), st.floats(0.1, 30))
def test_any_grouping_keeps_the_outputs(silu_graph, order, cuts, gain):
    (chain,) = find_channel_chains(silu_graph)
    groups = np.split(np.array(order), sorted(cuts))
    split = ChannelSplit(chain, groups, [gain**index for index in range(len(groups))])
    assert_equal_outputs(silu_graph, apply_channel_splits(silu_graph, [split]), generate_normal_samples(*IMAGE)[0])


def test_channels_are_split_before_a_squeeze_and_excitation_block(tmp_path):
    net = ModelBuilder()
    hidden = add_silu(net, net.conv(net.input(IMAGE), net.weight(8, 8, 3, 3) * CHANNEL_GAINS))
    hidden = net.conv(hidden, net.weight(8, 1, 3, 3) / CHANNEL_GAINS, group=8)
    hidden = add_silu(net, hidden)
    squeezed = net.Relu(net.conv(net.GlobalAveragePool(hidden)))
    excited = net.Mul(net.Sigmoid(net.conv(squeezed)), hidden)
    candidate = build_range_candidate(net.save(tmp_path, net.conv(excited)), generate_normal_samples(*IMAGE))
    assert apply_pass(split_channels, candidate)[1] > 12


def test_target_that_limits_concat_gets_no_split(tmp_path):
    assert not list(
        split_channels(build_candidate(save_silu_model(tmp_path), generate_normal_samples(*IMAGE), "warboy"))
    )


def test_overridden_layer_is_not_split(tmp_path):
    candidate = build_range_candidate(save_silu_model(tmp_path), generate_normal_samples(*IMAGE))
    recipe = QuantizationRecipe(overrides=[LayerOverride.from_text("stem=float")])
    assert not list(split_channels(replace(candidate, recipe=recipe)))


def test_split_model_reaches_onnx_runtime_unless_layers_are_fixed(tmp_path):
    study = collect_study(save_silu_model(tmp_path), generate_normal_samples(*IMAGE, count=96))
    unsplit = calibwb.tune(study, add_layers=False)
    assert len(Study(study).load_run().graph.nodes) == len(Study(study).graph.nodes)
    split = calibwb.tune(study)
    calibwb.export(study, tmp_path / "qdq.onnx")
    samples = list(Study(study).holdout)
    (expected,) = compute_outputs(tmp_path / "model.onnx", samples).values()
    (actual,) = compute_outputs(tmp_path / "qdq.onnx", samples).values()
    assert compute_sqnr(expected, actual) == pytest.approx(split.error_db, abs=0.3)
    assert split.error_db > unsplit.error_db + 6


def add_norm(net, x):
    return net.LayerNormalization(x, 1 + net.weight(16), net.weight(16))


def add_dense(net, x):
    return net.Add(net.dense(x), net.weight(16))


def test_token_splitting_gains_on_a_large_first_token(tmp_path):
    net = ModelBuilder()
    positions = net.weight(*SEQUENCE[1:]) * np.where(np.arange(12) == 0, 300, 1)[:, None]
    stream = net.Add(add_dense(net, net.input(SEQUENCE)), positions)
    stream = net.Add(stream, add_dense(net, add_norm(net, stream)))
    model = net.save(tmp_path, net.Softmax(add_dense(net, add_norm(net, stream)), axis=1))
    candidate = build_range_candidate(model, generate_normal_samples(*SEQUENCE))
    rewritten, gain_db = apply_pass(split_tokens, candidate)
    assert gain_db > 10
    assert rewritten.detail.startswith("1 token(s)")
    assert count_graph_flops(rewritten.graph) == count_graph_flops(candidate.graph)


def test_update_is_rotated_before_its_own_norm(tmp_path):
    net = ModelBuilder()
    stream = add_dense(net, net.input(SEQUENCE))
    update = net.MatMul(net.Tanh(add_dense(net, add_norm(net, stream))), net.weight(16, 16) * OUTLIER_GAINS)
    model = net.save(tmp_path, add_dense(net, add_norm(net, net.Add(stream, add_norm(net, update)))))
    candidate = build_candidate(model, generate_normal_samples(*SEQUENCE))
    rewritten, _ = apply_pass(rotate_with_adapters, candidate)
    assert rewritten.detail.startswith("2 stream(s), 1 dense layers")
    before, after = (item.session.calibrate().get_range(update)[1] for item in (candidate, rewritten))
    assert after < before / 2


def save_class_token_model(directory):
    net = ModelBuilder()
    joined = net.Concat(300 * net.weight(1, 1, 16), add_dense(net, net.input(SEQUENCE)), axis=1)
    stream = net.Add(joined, net.weight(13, 16))
    mixed = net.Softmax(add_dense(net, add_norm(net, stream)), axis=1)
    return net.save(directory, add_dense(net, add_norm(net, net.Add(stream, add_dense(net, mixed)))))


def test_token_splitting_folds_a_constant_class_token(tmp_path):
    candidate = build_range_candidate(save_class_token_model(tmp_path), generate_normal_samples(*SEQUENCE))
    rewritten, gain_db = apply_pass(split_tokens, candidate)
    assert gain_db > 15
    assert all(map(rewritten.graph.get_dynamic_inputs, rewritten.graph.nodes))


@pytest.mark.toolchain
def test_split_class_token_builds_in_rknn(tmp_path):
    require_toolchain("rknn")
    samples = generate_normal_samples(*SEQUENCE)
    study = collect_study(save_class_token_model(tmp_path), samples, target="rknn", holdout=16)
    assert any(step.kept and step.name == "token splitting" for step in calibwb.tune(study).tuning.steps)
    assert_prediction_holds(calibwb.compile(study), tolerance_db=1)


def save_deep_stream_model(directory):
    """The first block's update is far larger than the embedding, so only the stream's start is sensitive."""
    net = ModelBuilder()
    stream = net.Add(add_dense(net, net.Sinh(net.input(SEQUENCE))), net.weight(*SEQUENCE[1:]) / 100)
    for gain in (200, *[1] * 24):
        stream = net.Add(stream, net.MatMul(net.Tanh(add_dense(net, add_norm(net, stream))), net.weight(16, 16) * gain))
    return net.save(directory, add_dense(net, add_norm(net, stream)))


@pytest.mark.parametrize("copy_count", [2, 5])
def test_widened_stream_keeps_the_outputs(tmp_path, copy_count):
    samples = generate_normal_samples(*SEQUENCE)
    graph = build_candidate(save_deep_stream_model(tmp_path), samples).graph
    end = [node.inputs[0] for node in graph.nodes if node.op == "LayerNormalization"][1]
    widened = widen_graph(graph, end, needs_adapter=True, copy_count=copy_count)
    assert widened.get_shape(end) == (1, 12, 16 * copy_count)
    assert_equal_outputs(graph, widened, samples[0])


def test_stream_widening_gains_where_outlier_tokens_move(tmp_path):
    net = ModelBuilder()
    x = net.input(SEQUENCE)
    # The rare values above 2 make a few tokens of each sample far larger than the others.
    stream = net.Add(net.dense(x), net.MatMul(net.Relu(net.Sub(x, 2.0)), net.weight(16, 16) * 60))
    hidden = add_dense(net, add_norm(net, stream))
    model = net.save(tmp_path, net.MatMul(net.MatMul(hidden, net.weight(16, 256)), net.weight(256, 16)))
    candidate = build_range_candidate(model, generate_normal_samples(*SEQUENCE))
    rewritten, gain_db = apply_pass(widen_stream, candidate)
    assert gain_db > 3
    assert 1 < count_graph_flops(rewritten.graph) / count_graph_flops(candidate.graph) <= 1.3


@pytest.mark.parametrize("scales_keys", [False, True])
def test_key_centring_removes_the_offset_of_the_scores(tmp_path, scales_keys):
    net = ModelBuilder()
    x = net.input(SEQUENCE)
    keys = net.Transpose(net.Add(net.dense(x), 100 * net.weight(16)), perm=[0, 2, 1])
    scores = net.MatMul(add_dense(net, x), net.Mul(keys, 0.5) if scales_keys else keys)
    model = net.save(tmp_path, net.MatMul(net.Softmax(net.Mul(scores, 0.25), axis=-1), add_dense(net, x)))
    assert apply_pass(centre_keys, build_candidate(model, generate_normal_samples(*SEQUENCE)))[1] > 10


def test_keys_keep_their_offset_unless_a_softmax_follows(tmp_path):
    net = ModelBuilder()
    x = net.input(SEQUENCE)
    keys = net.Transpose(net.Add(net.dense(x), 100 * net.weight(16)), perm=[0, 2, 1])
    model = net.save(tmp_path, net.Softmax(net.MatMul(add_dense(net, x), keys), axis=1))
    assert not list(centre_keys(build_candidate(model, generate_normal_samples(*SEQUENCE))))


def test_average_of_a_whole_image_gets_its_own_scale(tmp_path):
    net = ModelBuilder()
    pooled = net.AveragePool(net.conv(net.input(IMAGE), bias=np.zeros(8)), kernel_shape=[8, 8])
    model = net.save(tmp_path, net.conv(pooled, bias=np.zeros(8)))
    steps = calibwb.tune(collect_study(model, generate_normal_samples(*IMAGE)), effort="fast").tuning.steps
    assert next(step for step in steps if step.name == "global pooling").gain_db > 8


def test_tied_ranges_round_a_concat_and_a_gain_once(tmp_path):
    net = ModelBuilder()
    x = net.input(IMAGE)
    joined = net.Concat(net.Mul(net.conv(x, name="scaled"), 0.7), net.conv(x), axis=1, name="joined")
    candidate = build_range_candidate(net.save(tmp_path, joined), generate_normal_samples(*IMAGE))
    inputs = candidate.session.calibration.load([0]).inputs
    _, tensors = candidate.build_simulation().capture_tensors(inputs, ["scaled", "joined"])
    np.testing.assert_allclose(0.7 * tensors["scaled"], tensors["joined"][:, :, :8], atol=1e-5)
    untied = replace(candidate, settings=SearchSettings())
    assert candidate.measure_validation_db() > untied.measure_validation_db() + 0.3
