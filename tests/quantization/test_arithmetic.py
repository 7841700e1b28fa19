"""Scales, integers, ranges and accumulators, against vendors' printed numbers, ONNX Runtime and brute force."""

import numpy as np
import pytest
import torch
from builders import IMAGE, ModelBuilder, collect_study, create_runner, generate_normal_samples, save_two_conv_model
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy.signal import correlate

import calibwb
from calibwb.metrics.accumulator import Accumulator
from calibwb.metrics.histogram import EDGES
from calibwb.quantization import tensor_reducers
from calibwb.quantization.qparams import compute_encoding
from calibwb.quantization.range_estimators import compute_squared_error, estimate_mse_range, estimate_percentile_range
from calibwb.quantization.simulator import build_fake_quantizer
from calibwb.quantization.statistics import TensorStatistics
from calibwb.study.storage import Study

float_arrays = arrays(np.float32, st.integers(1, 200), elements=st.floats(-1e4, 1e4, width=32))
dtypes_and_symmetry = st.tuples(st.sampled_from(["int8", "uint8", "int16", "uint16"]), st.booleans())


def compute_histogram(x):
    return tensor_reducers.compute_histogram(torch.from_numpy(x))


def build_plan(model, data, target, **recipe):
    study = collect_study(model, data, data + 1e-3, target=target, name=target, overwrite=True)
    calibwb.analyze(study, **recipe)
    return Study(study).load_run().plan


def test_warboy_reproduces_its_compiler_log(tmp_path):
    input_max = 0.10867147147655487
    weight_abs_max = 0.004695233888924122
    output_max = 2.014754295349121
    net = ModelBuilder()
    y = net.Relu(
        net.Gemm(
            net.input((1, 1)),
            net.constant([[weight_abs_max]], "w"),
            net.constant([output_max - input_max * weight_abs_max], "b"),
        ),
        out="y",
    )
    plan = build_plan(net.save(tmp_path, y), np.linspace(0, input_max, 8, dtype=np.float32).reshape(8, 1, 1), "warboy")
    encodings = [plan.activations["x"], plan.activations["y"], plan.constants["w"], plan.constants["b"]]
    logged = [0.00042616263324139167, 0.00790099723666322, 0.0000369703455820797, 1.5755379825103333e-08]
    assert [encoding.scale.item() for encoding in encodings] == pytest.approx(logged, rel=2e-7)
    assert [encoding.zero.item() for encoding in encodings] == [-128, -128, 0, 0]


def test_qnn_reproduces_its_test_vector(tmp_path):
    net = ModelBuilder()
    vector = np.float32([-1.8, -1.0, 0, 0.5])
    data = np.stack([vector, vector[::-1]])[:, None]
    encoding = build_plan(net.save(tmp_path, net.dense(net.input((1, 4)), 4, 4)), data, "qnn").activations["x"]
    assert (round(float(encoding.scale), 6), -encoding.zero) == (0.009020, -200)
    assert encoding.bounds == pytest.approx((-1.803922, 0.496078), abs=1e-6)
    assert encoding.quantize(vector).tolist() == [0, 89, 200, 255]


@given(float_arrays, dtypes_and_symmetry, st.floats(0.1, 1.5))
def test_integers_equal_quantize_linear(x, kind, range_factor):
    encoding = compute_encoding(x.min() * range_factor, x.max() * range_factor, *kind)
    # Ties are where implementations differ.
    x = np.concatenate([x, (np.arange(-5, 5) + 0.5).astype(np.float32) * encoding.scale.astype(np.float32)])
    net = ModelBuilder(opset=21)
    model = net.model(
        net.QuantizeLinear(net.input(x.shape), encoding.scale, encoding.zero.astype(encoding.dtype), out="q")
    )
    assert np.array_equal(encoding.quantize(x), create_runner(model)({"x": x})["q"])


@given(float_arrays, dtypes_and_symmetry, st.sampled_from(["even", "away"]))
def test_torch_and_numpy_fake_quantization_are_equal(x, kind, rounding):
    encoding = compute_encoding(x.min(), x.max(), *kind)
    expected = encoding.fake_quantize(x, rounding)
    assert np.array_equal(build_fake_quantizer(encoding, 1, rounding, "cpu")(torch.tensor(x)[None])[0], expected)
    assert np.abs(expected - x).max() <= 0.51 * encoding.scale
    assert encoding.fake_quantize(np.zeros(1, np.float32)) == 0


def test_litert_rounds_ties_away_from_zero():
    encoding = compute_encoding(-127, 127, "int8", True)
    assert encoding.quantize(np.float32([0.5, 1.5, 2.5, -2.5]), "away").tolist() == [1, 2, 3, -3]


@given(float_arrays, st.integers(0, 200))
def test_histograms_and_accumulators_merge_in_any_order(x, split_index):
    def accumulate(part):
        accumulator = Accumulator()
        for key, value in {
            "sum:counts": compute_histogram(part),
            "max:value": part.max(initial=-np.inf),
            "rows:x": part,
        }.items():
            accumulator.update(key, value)
        return accumulator

    expected = accumulate(x)
    merged = accumulate(x[split_index:]).merge(accumulate(x[:split_index]))
    assert np.array_equal(expected["sum:counts"], merged["sum:counts"])
    assert expected["max:value"] == merged["max:value"]
    assert sorted(merged["rows:x"]) == sorted(x)
    positive = x[x > 0]
    assert np.array_equal(compute_histogram(positive), np.histogram(positive, EDGES)[0])


@given(st.lists(st.integers(1, 9), min_size=2, max_size=5), st.randoms())
def test_channel_reductions_in_any_memory_order(shape, random):
    order = random.sample(range(len(shape)), len(shape))
    axis = random.randrange(len(shape) - 1)
    x = torch.from_numpy(generate_normal_samples(*shape, count=1)[0]).permute(order)
    reduced_axes = tuple(dim for dim in range(x.ndim) if dim != axis + 1)
    assert np.array_equal(tensor_reducers.reduce_per_channel(x, axis, torch.amin), x.numpy().min(reduced_axes))
    assert np.allclose(tensor_reducers.reduce_per_channel(x, axis, torch.sum), x.numpy().sum(reduced_axes), atol=1e-3)


@given(st.integers(0, 100), st.sampled_from([99, 99.9]))
def test_range_methods_match_brute_force(seed, percentile):
    x = np.random.default_rng(seed).standard_t(4, 20_000).astype(np.float32) + np.float32(seed % 3)
    statistics = TensorStatistics(compute_histogram(x), x.min(keepdims=True), x.max(keepdims=True))
    low, high = estimate_percentile_range(statistics, False, percentile)
    excluded_count = len(x) * (100 - percentile) / 200
    assert max((x < low).sum(), (x > high).sum()) <= excluded_count + 0.01
    assert min((x < 0.98 * low).sum(), (x > 0.98 * high).sum()) >= excluded_count - 0.01

    def compute_error(low, high):
        return np.square(compute_encoding(low, high, "int8", False).fake_quantize(x) - x).mean()

    grid = np.linspace(0.3, 1, 8)
    assert compute_error(*estimate_mse_range(statistics, False)) < 1.05 * min(
        compute_error(a * x.min(), b * x.max()) for a in grid for b in grid
    )


@pytest.mark.parametrize("bounds", [(-1.0, 1.5), (-3.0, 2.0), (-6.0, 6.0)])
def test_histogram_error_matches_fake_quantization(bounds):
    x = np.random.default_rng(0).standard_normal(50_000, np.float32)
    statistics = TensorStatistics(compute_histogram(x), x.min(keepdims=True), x.max(keepdims=True))
    expected = np.square(compute_encoding(*bounds, "int8", False).fake_quantize(x) - x).sum()
    assert compute_squared_error(statistics, *np.array(bounds), symmetric=False) == pytest.approx(expected, rel=0.05)


@pytest.mark.parametrize("kind", ["conv", "dense"])
def test_simulation_is_within_one_level_of_integer_inference(tmp_path, kind):
    net = ModelBuilder()
    shape = IMAGE if kind == "conv" else (1, 16)
    y = net.input(shape)
    for n in range(3):
        weight = net.constant(net.weight(8, 8, 3, 3) if kind == "conv" else net.weight(16, 16), f"w{n}")
        y = net.Relu(
            (net.conv if kind == "conv" else net.Gemm)(
                y, weight, net.constant(net.weight(shape[1]), f"b{n}"), name=f"layer{n}"
            ),
            out=f"y{n}",
        )
    study = collect_study(net.save(tmp_path, y), generate_normal_samples(*shape))
    calibwb.analyze(study)
    saved = np.load(calibwb.capture_study(study, ["*"], tmp_path / "tensors.npz").path)
    plan = Study(study).load_run().plan
    constants = Study(study).graph.constants
    for n, (source, input_name) in enumerate([("x", "x"), ("layer0", "y0"), ("layer1", "y1")]):
        input_encoding = plan.activations[input_name]
        output_encoding = plan.activations[f"y{n}"]
        weights = plan.constants[f"w{n}"]
        w = weights.quantize(constants[f"w{n}"]).astype(np.int32)
        b = plan.constants[f"b{n}"].quantize(constants[f"b{n}"])
        for x, simulated in zip(saved[f"int8/{source}"], saved[f"int8/layer{n}"], strict=True):
            q = input_encoding.quantize(x).astype(np.int32) - input_encoding.zero
            if kind == "conv":
                padded = np.pad(q[0], [(0, 0), (1, 1), (1, 1)])
                sums = np.stack([correlate(padded, kernel, "valid", "direct")[0] for kernel in w], axis=-1)
            else:
                sums = q[0] @ w
            multiplier = np.rint(input_encoding.scale * weights.scale / output_encoding.scale * 2**31).astype(np.int64)
            integers = np.clip(
                (((sums + b) * multiplier + 2**30) >> 31) + output_encoding.zero, output_encoding.zero, 127
            )
            assert np.abs(np.moveaxis(integers, -1, 0) - output_encoding.quantize(simulated)[0]).max() <= 1


def test_each_profile_has_its_own_arithmetic(tmp_path):
    net = ModelBuilder()
    y = net.Concat(
        net.Relu(net.conv(net.input(IMAGE), net.constant(net.weight(8, 8, 3, 3), "w")), out="relu"),
        net.conv("x", out="side"),
        axis=1,
    )
    model = net.save(tmp_path, net.Sigmoid(y, out="y"))
    plans = {
        target: build_plan(model, generate_normal_samples(*IMAGE, count=8), target)
        for target in ("aries", "rknn", "qnn", "hailo", "tensorrt", "litert")
    }
    assert plans["aries"].activations["relu"].zero == 0
    assert plans["hailo"].activations["relu"].dtype == "uint8"
    assert plans["rknn"].constants["w"].zero.any()
    assert plans["qnn"].constants["w"].axis is None
    assert list(plans["tensorrt"].activations) == ["x"]
    assert len(plans["tensorrt"].constants) == 2
    litert = plans["litert"].activations
    assert (litert["y"].scale, litert["y"].zero) == (1 / 256, -128)
    assert litert["relu"].scale == litert["side"].scale


def test_custom_profile_is_stored_in_the_study(tmp_path):
    (tmp_path / "chip.toml").write_text('base = "ort"\nactivation_type = "uint8"\nper_channel_weights = []\n')
    study = collect_study(
        save_two_conv_model(tmp_path), generate_normal_samples(*IMAGE), target=str(tmp_path / "chip.toml")
    )
    (tmp_path / "chip.toml").unlink()
    assert {layer.precision for layer in calibwb.analyze(study).layers} == {"uint8"}


def test_rngd_error_names_the_check_command(tmp_path):
    with pytest.raises(calibwb.InputError, match=r"no ONNX INT8 route.*check"):
        collect_study(save_two_conv_model(tmp_path), generate_normal_samples(*IMAGE), target="rngd")
