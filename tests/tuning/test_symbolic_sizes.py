"""The Q/DQ export of a rewritten model keeps the original's symbolic sizes, and its outputs at other sizes."""

from dataclasses import replace

import numpy as np
import pytest
from builders import ModelBuilder, collect_study, compute_sqnr, create_runner, generate_normal_samples
from memory_sessions import build_candidate

import calibwb
from calibwb.graph.io import write_model
from calibwb.graph.shape_nodes import has_valid_shape_nodes
from calibwb.quantization.qdq_export import restore_signature
from calibwb.tuning.channel_chains import ChannelSplit, apply_channel_splits, find_channel_chains
from calibwb.tuning.passes import residual_rotation
from calibwb.tuning.passes.stream_widening import widen_graph
from calibwb.tuning.passes.token_splitting import split_token_prefix

SAMPLE_SHAPE = (1, 6, 16)


def add_dense(net, x, **attrs):
    return net.Add(net.dense(x), net.weight(16), **attrs)


def add_norm(net, x):
    return net.LayerNormalization(x, 1 + net.weight(16), net.weight(16))


def save_dynamic_model(directory, outlier_gain=1):
    """Shape nodes expand a class token, slice the positions, and read the stream and an activation's input."""
    net = ModelBuilder()
    x = net.input(("batch", "tokens", 16))
    embedded = add_dense(net, x)
    embedded = net.Reshape(embedded, net.Shape(embedded))
    class_token = net.Expand(net.weight(1, 1, 16), net.Concat(net.Shape(x, end=1), [1, 1], axis=0))
    joined = net.Concat(class_token, embedded, axis=1)
    table = net.weight(1, 32, 16) + (outlier_gain - 1) * (np.arange(16) == 3)
    stream = net.Add(joined, net.Slice(table, [0], net.Shape(joined, start=1, end=2), [1]), name="stream")
    hidden = add_dense(net, add_norm(net, stream), name="hidden")
    update = net.Reshape(add_dense(net, net.Tanh(hidden)), net.Shape(hidden))
    y = add_dense(net, add_norm(net, net.Add(stream, update)))
    return net.save(directory, net.Reshape(y, net.Shape(stream)))


def rotate_stream(candidate):
    (rotated,) = residual_rotation.rotate_streams(candidate)
    return rotated.graph


def widen_stream(candidate):
    return widen_graph(candidate.graph, "stream", needs_adapter=True, copy_count=3)


def split_tokens(candidate):
    return split_token_prefix(candidate.graph, candidate.session.layers, {"stream", "hidden"}, 2)


def split_class_token(candidate):
    return split_token_prefix(candidate.graph, candidate.session.layers, {"stream", "hidden"}, 1)


def split_channels(candidate):
    (chain,) = find_channel_chains(candidate.graph)
    return apply_channel_splits(candidate.graph, [ChannelSplit(chain, np.split(np.arange(16), [5]), [1, 2])])


@pytest.mark.parametrize(
    "rewrites",
    [
        [rotate_stream],
        [widen_stream],
        [split_tokens],
        [split_class_token],
        [split_channels],
        [rotate_stream, widen_stream, split_class_token],
    ],
    ids=lambda rewrites: "-".join(rewrite.__name__ for rewrite in rewrites),
)
def test_rewritten_model_has_equal_outputs_at_other_sizes(tmp_path, rewrites):
    model = save_dynamic_model(tmp_path)
    candidate = build_candidate(model, generate_normal_samples(*SAMPLE_SHAPE, count=8))
    for rewrite in rewrites:
        candidate = replace(candidate, session=candidate.session.with_graph(rewrite(candidate)))
    assert has_valid_shape_nodes(candidate.graph)
    write_model(restore_signature(candidate.graph), tmp_path / "restored.onnx")
    sample = {"x": generate_normal_samples(3, 9, 16)[0]}
    (expected,) = create_runner(model)(sample).values()
    (actual,) = create_runner(tmp_path / "restored.onnx")(sample).values()
    assert compute_sqnr(expected, actual) > 90


@pytest.mark.parametrize("has_stale_shape_nodes", [False, True])
def test_export_of_a_rotated_class_token_keeps_the_accuracy(tmp_path, monkeypatch, has_stale_shape_nodes):
    if has_stale_shape_nodes:
        # Runs that calibwb 0.1.0 stored are in this state.
        monkeypatch.setattr(residual_rotation, "append_folded_products", lambda graph, _: graph)
    study = collect_study(save_dynamic_model(tmp_path, outlier_gain=8), generate_normal_samples(*SAMPLE_SHAPE))
    run = calibwb.tune(study, effort="fast")
    assert any(step.kept and step.name == "residual rotation" for step in run.tuning.steps)
    result = calibwb.export(study)
    assert result.unfused_db > run.error_db - 1
    assert [finding.code for finding in result.findings] == (["sizes-fixed"] if has_stale_shape_nodes else [])


def test_export_with_16_bit_tensors_keeps_the_batch_of_an_older_opset(tmp_path):
    net = ModelBuilder(opset=12)
    hidden = add_dense(net, net.input(("batch", 6, 16)))
    batch_size = net.Unsqueeze(net.Gather(net.Shape(hidden), 0), axes=[0])
    model = net.save(
        tmp_path,
        net.Reshape(net.Squeeze(net.Unsqueeze(hidden, axes=[1]), axes=[1]), net.Concat(batch_size, [96], axis=0)),
    )
    samples = generate_normal_samples(*SAMPLE_SHAPE)
    study = collect_study(model, samples)
    calibwb.analyze(study, activation_bits=16)
    batch = {"x": samples[:3, 0]}
    (expected,) = create_runner(model)(batch).values()
    (actual,) = create_runner(calibwb.export(study).path)(batch).values()
    assert compute_sqnr(expected, actual) > 40
