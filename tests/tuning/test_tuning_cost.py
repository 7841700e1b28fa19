"""The work of each tuning pass grows no faster than the model. Operations are counted, not timed."""

import math
import pkgutil
import tracemalloc

import numpy as np
import pytest
from builders import TOKENS, ModelBuilder, generate_normal_samples
from memory_sessions import build_candidate

from calibwb.graph.fusion import group_layers
from calibwb.study.fingerprints import compute_fingerprint
from calibwb.tuning.budget import Budget
from calibwb.tuning.channel_groups import _ChannelGroupAnalyzer
from calibwb.tuning.passes.gptq import round_weights
from calibwb.tuning.passes.mixed_precision import assign_mixed_precision
from calibwb.tuning.passes.residual_rotation import BlockRotation, rotate_streams, rotate_with_adapters
from calibwb.tuning.residual_streams import find_rotatable_streams


@pytest.fixture
def record_calls(monkeypatch):
    """Wrap the function with a dotted name, and return the list that collects its calls' arguments."""

    def wrap_function(name):
        calls = []
        original = pkgutil.resolve_name(name)
        monkeypatch.setattr(name, lambda *arguments: calls.append(arguments) or original(*arguments))
        return calls

    return wrap_function


def build_residual_candidate(directory, depth):
    net = ModelBuilder()
    stream = net.dense(net.input(TOKENS))
    for _ in range(depth):
        stream = net.Add(stream, net.dense(net.Tanh(net.dense(stream))))
    return build_candidate(net.save(directory, net.dense(stream)), generate_normal_samples(*TOKENS, count=8))


def test_wide_stream_that_is_not_rotatable_gets_no_square_matrix(tmp_path):
    net = ModelBuilder()
    width = 4096
    x = net.input(TOKENS)
    normalized = net.LayerNormalization(
        net.Add(net.dense(x, 16, width), net.Tanh(net.dense(x, 16, width))), 1 + net.weight(width)
    )
    candidate = build_candidate(net.save(tmp_path, net.Tanh(normalized)), generate_normal_samples(*TOKENS, count=8))
    candidate.session.calibrate_fit()
    tracemalloc.start()
    try:
        assert not [*rotate_streams(candidate), *rotate_with_adapters(candidate)]
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < width**2


def test_wide_stream_is_rotated_in_blocks(tmp_path, monkeypatch, record_calls):
    monkeypatch.setattr("calibwb.tuning.passes.residual_rotation._MAX_BLOCK_WIDTH", 32)
    factorizations = record_calls("calibwb.tuning.passes.residual_rotation.build_rotation_matrix")
    net = ModelBuilder()
    stream = net.Add(net.dense(net.input(TOKENS), 16, 100), np.where(np.arange(100) == 3, 30.0, 0))
    model = net.save(
        tmp_path, net.dense(net.LayerNormalization(net.Add(stream, net.dense("x", 16, 100)), 1 + net.weight(100)), 100)
    )
    candidate = build_candidate(model, generate_normal_samples(*TOKENS))
    # A pass yields a rewrite only if ONNX Runtime finds its FP32 outputs unchanged.
    (rotated,) = rotate_streams(candidate)
    assert [len(channel_abs_max) for channel_abs_max, _ in factorizations] == [25] * 4
    assert rotated.measure_validation_db() > candidate.measure_validation_db() + 3


def test_block_rotation_separates_adjacent_outliers(monkeypatch):
    monkeypatch.setattr("calibwb.tuning.passes.residual_rotation._MAX_BLOCK_WIDTH", 64)
    token = np.where(np.arange(256) < 4, 100.0, 0)
    assert np.abs(BlockRotation(token, 0).apply(token, -1)).max() < 20


def test_stream_analysis_is_linear_in_depth(tmp_path, record_calls):
    visits = record_calls("calibwb.tuning.residual_streams._StreamAnalyzer._get_data_inputs")
    counts = []
    for depth in (8, 32):
        graph = build_residual_candidate(tmp_path, depth).graph
        visits.clear()
        (stream,) = find_rotatable_streams(graph)
        assert len(stream.tensors) == 2 * depth + 1
        counts.append(len(visits))
    assert counts[1] <= 4 * counts[0]


def test_gradient_pass_count_of_weight_rounding_is_independent_of_depth(tmp_path, monkeypatch, record_calls):
    monkeypatch.setattr("calibwb.tuning.passes.gptq._MIN_CHUNK_ELEMENTS", 4 * 16**2)
    gradient_passes = record_calls("calibwb.tuning.objective.compute_probe_gradients")
    counts = []
    for depth in (2, 16):
        gradient_passes.clear()
        (rounded,) = round_weights(build_residual_candidate(tmp_path, depth))
        assert len(rounded.adjusted) == 2 * depth + 2
        counts.append(len(gradient_passes))
    assert counts[0] == counts[1]


def test_budget_search_builds_logarithmically_many_plans(tmp_path, record_calls):
    net = ModelBuilder()
    x = net.input(TOKENS)
    for _ in range(48):
        x = net.Tanh(x)
    candidate = build_candidate(net.save(tmp_path, net.dense(x)), generate_normal_samples(*TOKENS, count=8))
    # Every Tanh shares the input's scale, so raising one layer raises all that follow it.
    candidate.session.profile = candidate.session.profile.replace(shared_scale=["Tanh"])
    plans = record_calls("calibwb.analysis.session.build_plan")
    _, curve = assign_mixed_precision(candidate, Budget(0.9))
    assert max(point.budget for point in curve) <= 0.9
    assert len(plans) <= 5 * math.log2(48)


def test_each_array_is_hashed_once(record_calls):
    hashes = record_calls("xxhash.xxh3_64_hexdigest")
    weights = {"first": np.zeros(4), "second": np.ones(4)}
    assert compute_fingerprint(weights) == compute_fingerprint(dict(weights))
    assert len(hashes) == 2
    hashes.clear()
    # A freed array's id is reused by the next one.
    fingerprints = set()
    for value in range(20):
        fingerprints.add(compute_fingerprint({"weight": np.full(4, value)}))
        hashes.clear()
    assert len(fingerprints) == 20


def test_channel_groups_store_pairs_by_channel_and_not_by_element(tmp_path):
    net = ModelBuilder()
    shape = (1, 8, 32, 32)
    model = net.save(tmp_path, net.Tanh(net.Flatten(net.conv(net.input(shape)))))
    graph = build_candidate(model, generate_normal_samples(*shape, count=8)).graph
    analyzer = _ChannelGroupAnalyzer(graph, "scale")
    for layer in group_layers(graph):
        analyzer.visit_layer(layer)
    assert 8 <= sum(pairs.shape[1] for pairs in analyzer.merged_pairs) < 32
