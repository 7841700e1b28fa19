"""Model patterns on which quantizers crash or silently produce wrong results."""

import numpy as np
import onnx
import pytest
from builders import (
    IMAGE,
    TOKENS,
    ModelBuilder,
    collect_study,
    compute_outputs,
    compute_sqnr,
    create_runner,
    generate_normal_samples,
    make_value_info,
    save_two_conv_model,
)
from onnx import TensorProto, numpy_helper

import calibwb
from calibwb.study.storage import Study


def assert_export_matches_simulation(model, arrays, options=None, **settings):
    """Analyze and export `model`, and validate the Q/DQ export. Return the run, its plan and the exported model."""
    arrays = arrays if isinstance(arrays, dict) else {"x": arrays}
    study = collect_study(model, arrays, samples=48, holdout=16, overwrite=True, **settings)
    run = calibwb.analyze(study, **options or {})
    path = calibwb.export(study, model.parent / "qdq.onnx").path
    onnx.checker.check_model(path, full_check=True)
    exported, original = onnx.load(path), onnx.load(model, load_external_data=False)
    weights = {item.name for item in original.graph.initializer}
    assert list(exported.graph.input) == [item for item in original.graph.input if item.name not in weights]
    assert list(exported.graph.output) == list(original.graph.output)
    initializers = {item.name: numpy_helper.to_array(item) for item in exported.graph.initializer}
    producers = {node.output[0]: node for node in exported.graph.node}
    for node in exported.graph.node:
        if node.op_type.endswith("uantizeLinear"):
            assert np.isfinite(initializers[node.input[1]]).all() and (initializers[node.input[1]] > 0).all()
        if node.op_type in ("Conv", "ConvTranspose", "Gemm", "MatMul"):
            assert node.input[1] not in initializers
            assert initializers.get(producers[node.input[1]].input[0], np.uint8(0)).dtype in (np.uint8, np.int16)
    samples = list(Study(study).holdout)
    expected = compute_outputs(model, samples)
    for fused in (False, True):
        actual = compute_outputs(path, samples, fused=fused)
        for output in run.outputs:
            assert compute_sqnr(expected[output.name], actual[output.name]) > 20
            assert compute_sqnr(expected[output.name], actual[output.name]) == pytest.approx(output.sqnr_db, abs=1)
    return run, Study(study).load_run().plan, exported


def add_attention(net, apply_mask):
    x = net.input(TOKENS)
    scores = net.Mul(net.MatMul(net.dense(x), net.Transpose(net.dense(x), perm=[0, 2, 1])), 0.25)
    return net.MatMul(net.Softmax(apply_mask(scores), axis=-1), net.dense(x))


@pytest.mark.parametrize("host_split", ["auto", "off"])
def test_additive_mask(tmp_path, host_split):
    net = ModelBuilder()
    bias = net.Mul(
        net.Sub(1.0, net.Cast(net.input((1, 1, 8), "mask", np.int64), to=TensorProto.FLOAT)), -3.4e38, out="bias"
    )
    model = net.save(tmp_path, add_attention(net, lambda scores: net.Add(scores, bias, out="masked")))
    mask = (np.arange(8) < np.random.default_rng(0).integers(3, 9, (64, 1, 1, 1))).astype(np.int64)
    run, plan, _ = assert_export_matches_simulation(
        model, {"x": generate_normal_samples(*TOKENS), "mask": mask}, host_split=host_split
    )
    assert {"bias", "masked"} <= plan.floats.keys()
    assert any(item.code == "left-float" and "mask" in item.message for item in run.findings)


def test_minus_infinity_mask(tmp_path):
    net = ModelBuilder()
    model = net.save(tmp_path, add_attention(net, lambda scores: net.Where(np.tri(8, dtype=bool), scores, -np.inf)))
    run, _, _ = assert_export_matches_simulation(model, generate_normal_samples(*TOKENS))
    assert all(np.isfinite([layer.share, layer.isolated_db, layer.cumulative_db]).all() for layer in run.layers)


@pytest.mark.parametrize(
    ("factor", "count", "bias_value"), [(1e-9, 4, 3), (0, 3, 1)], ids=["bias overflow", "zero channels"]
)
def test_bias_is_preserved_for_near_zero_weight_channels(tmp_path, factor, count, bias_value):
    net = ModelBuilder()
    weight, bias = net.weight(8, 8, 3, 3), net.weight(8)
    weight[:count] *= factor
    bias[:count] = bias_value
    model = net.save(tmp_path, net.conv(net.input(IMAGE), weight, bias, out="y"))
    _, _, exported = assert_export_matches_simulation(model, generate_normal_samples(*IMAGE))
    assert create_runner(exported)({"x": generate_normal_samples(*IMAGE)[0]})["y"][0, :count] == pytest.approx(
        bias_value, abs=0.05
    )


def test_dead_activation(tmp_path):
    net = ModelBuilder()
    dead = net.Relu(net.conv(net.input(IMAGE), bias=np.full(8, -50.0), name="side"))
    run, _, _ = assert_export_matches_simulation(
        net.save(tmp_path, net.Add(net.conv(dead), net.conv("x"))), generate_normal_samples(*IMAGE)
    )
    assert [item.where for item in run.findings if item.code == "dead-activation"] == ["side"]
    assert next(layer for layer in run.layers if layer.name == "side").max_error == 0


def test_nan_inside_the_model(tmp_path):
    net = ModelBuilder()
    root = net.Mul(net.Sqrt(net.input(IMAGE), name="root"), 2.0, name="doubled")
    run, plan, _ = assert_export_matches_simulation(
        net.save(tmp_path, net.conv(net.Where(net.IsNaN(root), -1.0, root))),
        generate_normal_samples(*IMAGE),
        options={"overrides": ["x=float"]},
    )
    assert {"root", "doubled"} <= plan.floats.keys()
    assert any("NaN" in item.message and "root" in item.message for item in run.findings)


def test_nan_inside_the_model_with_defaults(tmp_path):
    net = ModelBuilder()
    root = net.Mul(net.Sqrt(net.input(IMAGE)), 2.0)
    assert_export_matches_simulation(
        net.save(tmp_path, net.conv(net.Where(net.IsNaN(root), -1.0, root))), generate_normal_samples(*IMAGE)
    )


def test_epsilon_is_kept(tmp_path):
    net = ModelBuilder()
    x = net.dense(net.input(TOKENS))
    centered = net.Sub(x, net.ReduceMean(x, axes=[-1]))
    divisor = net.Sqrt(net.Add(net.ReduceMean(net.Pow(centered, 2.0), axes=[-1], out="variance"), 1e-5), out="divisor")
    data = generate_normal_samples(*TOKENS)
    data[:, :, 5:] = 0
    _, plan, _ = assert_export_matches_simulation(net.save(tmp_path, net.dense(net.Div(centered, divisor))), data)
    assert not {"variance", "divisor"} & plan.activations.keys()


def test_float16_model(tmp_path):
    net = ModelBuilder(dtype=np.float16)
    assert_export_matches_simulation(
        net.save(tmp_path, net.conv(net.Relu(net.conv(net.input(IMAGE))))),
        generate_normal_samples(*IMAGE).astype(np.float16),
    )


@pytest.mark.parametrize("method", ["minmax", "percentile", "entropy", "mse"])
def test_one_sided_range(tmp_path, method):
    assert_export_matches_simulation(
        save_two_conv_model(tmp_path), 0.5 - 3 * abs(generate_normal_samples(*IMAGE)), options={"method": method}
    )


@pytest.mark.parametrize("target", ["ort", "aries"])
def test_clamps_are_kept(tmp_path, target):
    net = ModelBuilder()
    shared = net.conv(net.input(IMAGE))
    clipped = net.conv(net.Clip(net.conv(net.Relu(shared)), 0.5, 2.0))
    assert_export_matches_simulation(
        net.save(tmp_path, net.Add(clipped, shared)), generate_normal_samples(*IMAGE), target=target
    )


def test_conv_transpose(tmp_path):
    net = ModelBuilder()
    first = net.ConvTranspose(net.input(IMAGE), net.constant(net.weight(8, 6, 1, 1), "w1"))
    second = net.ConvTranspose(
        first, net.constant(net.weight(6, 4, 2, 2), "w2"), net.constant(net.weight(8), "b"), group=2
    )
    _, plan, _ = assert_export_matches_simulation(net.save(tmp_path, second), generate_normal_samples(*IMAGE))
    assert [(plan.constants[name].axis, plan.constants[name].scale.size) for name in ("w1", "w2")] == [(1, 6), (1, 4)]
    assert plan.constants["b"].scale == pytest.approx(
        np.tile(plan.constants["w2"].scale, 2) * plan.activations[first].scale
    )


def test_gemm_attributes(tmp_path):
    net = ModelBuilder()
    first = net.Gemm(net.input((1, 16)), net.constant(net.weight(48, 16), "w1"), transB=1, alpha=2.0)
    second = net.Gemm(first, net.constant(net.weight(48, 40), "w2"), 4 + net.weight(40), beta=0.25)
    _, plan, _ = assert_export_matches_simulation(net.save(tmp_path, second), generate_normal_samples(1, 16))
    assert (plan.constants["w1"].axis, plan.constants["w2"].axis) == (0, 1)


def test_gemm_bias_shapes(tmp_path):
    net = ModelBuilder()
    first = net.Gemm(net.input((1, 16)), net.weight(16, 12), net.weight(1, 12))
    assert_export_matches_simulation(
        net.save(tmp_path, net.Gemm(first, net.weight(12, 12), 0.5)), generate_normal_samples(1, 16)
    )


def test_rank_3_weight(tmp_path):
    net = ModelBuilder()
    assert_export_matches_simulation(
        net.save(tmp_path, net.MatMul(net.input((1, 4, 8, 16)), net.weight(4, 16, 6))),
        generate_normal_samples(1, 4, 8, 16),
    )


def test_shared_bias(tmp_path):
    net = ModelBuilder()
    weight, bias = net.constant(net.weight(8, 8, 3, 3)), net.constant(net.weight(8))
    x = net.input(IMAGE)
    model = net.save(tmp_path, net.conv(x, weight, bias), net.conv(net.Mul(x, 0.1), weight, bias))
    _, plan, _ = assert_export_matches_simulation(model, generate_normal_samples(*IMAGE))
    large_scale, small_scale = (encoding.scale for encoding in plan.constants.values() if encoding.dtype == "int32")
    assert small_scale == pytest.approx(0.1 * large_scale, rel=0.01)


def test_tied_weight(tmp_path):
    net = ModelBuilder()
    weight = net.constant(net.weight(16, 12))
    _, plan, _ = assert_export_matches_simulation(
        net.save(tmp_path, net.Gemm(net.Gemm(net.input((1, 16)), weight), weight, transB=1)),
        generate_normal_samples(1, 16),
    )
    assert sorted(encoding.axis for encoding in plan.constants.values()) == [0, 1]


def test_generated_names_do_not_collide(tmp_path):
    net = ModelBuilder()
    y = net.MatMul(net.input(TOKENS), net.constant(net.weight(16, 16), "w"), out="x_scale")
    y = net.MatMul(net.Tanh(y, out="x_zero_point"), net.constant(net.weight(16, 16), "w_scale"), out="w_quantized")
    run, _, _ = assert_export_matches_simulation(net.save(tmp_path, net.Tanh(y)), generate_normal_samples(*TOKENS))
    assert len({layer.name for layer in run.layers}) == len(run.layers) == 5


def test_weights_in_constant_and_cast_nodes(tmp_path):
    net = ModelBuilder()
    weight, bias = (
        net.Constant(value=numpy_helper.from_array(x.astype(np.float32)))
        for x in (net.weight(8, 8, 3, 3), net.weight(8))
    )
    net.constants.append(numpy_helper.from_array(net.weight(8, 8, 3, 3).astype(np.float16), "half"))
    model = net.save(
        tmp_path, net.conv(net.conv(net.input(IMAGE), weight, bias), net.Cast("half", to=TensorProto.FLOAT))
    )
    _, plan, _ = assert_export_matches_simulation(model, generate_normal_samples(*IMAGE))
    assert [encoding.scale.size for encoding in plan.constants.values() if encoding.dtype == "int8"] == [8, 8]


def test_initializers_as_inputs(tmp_path):
    net = ModelBuilder()
    y = net.conv("x")
    net.inputs = [make_value_info(item.name, np.float32, item.dims) for item in net.constants]
    net.input(IMAGE)
    assert_export_matches_simulation(net.save(tmp_path, y), generate_normal_samples(*IMAGE))


def test_opset_9(tmp_path):
    net = ModelBuilder(opset=9)
    larger = net.Upsample(net.Relu(net.conv(net.input(IMAGE))), [1.0, 1, 2, 2], mode="linear")
    assert (
        assert_export_matches_simulation(net.save(tmp_path, net.conv(larger)), generate_normal_samples(*IMAGE))[2]
        .opset_import[0]
        .version
        >= 13
    )


def test_opset_11_softmax_semantics_are_preserved(tmp_path):
    net = ModelBuilder(opset=11)
    model = net.save(tmp_path, net.Softmax(net.dense(net.dense(net.input((1, 2, 16))), 16, 4), axis=1, out="y"))
    exported = assert_export_matches_simulation(model, generate_normal_samples(1, 2, 16))[2]
    assert create_runner(exported)({"x": generate_normal_samples(1, 2, 16)[0]})["y"].sum() == pytest.approx(1, abs=0.02)


def test_if(tmp_path):
    net = ModelBuilder()
    branches = {}
    outer = net.Relu(net.conv(net.input(IMAGE)))
    weight = net.constant(net.weight(8, 8, 3, 3))
    for branch, factor in (("then", 1.0), ("else", -0.5)):
        body = ModelBuilder(prefix=branch)
        branches[f"{branch}_branch"] = body.graph(
            [make_value_info(body.Mul(body.conv(outer, weight, name=f"{branch}_conv"), factor), np.float32, IMAGE)]
        )
    data = generate_normal_samples(*IMAGE) + np.tile([1, -1], 32).reshape(-1, 1, 1, 1, 1).astype(np.float32) / 2
    model = net.save(tmp_path, net.If(net.Greater(net.ReduceMean("x", keepdims=0), 0.0), **branches))
    run, _, _ = assert_export_matches_simulation(model, data)
    assert any("then_conv" in item.message and "else_conv" in item.message for item in run.findings)
    assert all(layer.share > 0 for layer in run.layers if layer.op.startswith("Conv"))


def test_loop(tmp_path):
    net, body = ModelBuilder(), ModelBuilder(prefix="body")
    body.input((), "step", np.int64)
    body.input((), "condition", bool)
    body.input(TOKENS, "carried")
    results = [
        make_value_info(body.Identity("condition"), bool, ()),
        make_value_info(body.Add(body.dense("carried"), "outer"), np.float32, TOKENS),
    ]
    start = net.dense(net.input(TOKENS))
    net.Relu(net.dense("x"), out="outer")
    model = net.model(net.Loop(3, True, start, body=body.graph(results), out="y"))
    model.graph.output[0].CopyFrom(make_value_info("y", np.float32, TOKENS))
    onnx.save(model, tmp_path / "model.onnx")
    assert_export_matches_simulation(tmp_path / "model.onnx", generate_normal_samples(*TOKENS))


def test_resize_scales_are_not_quantized(tmp_path):
    net = ModelBuilder()
    y = net.conv(net.input(IMAGE))
    sizes = net.Cast(net.Shape(y, start=2), to=TensorProto.FLOAT)
    scales = net.Concat([1.0, 1.0], net.Div([16.0, 16.0], sizes), axis=0)
    model = net.model(net.conv(net.Resize(y, np.zeros(0), scales), out="y"))
    model.graph.output[0].CopyFrom(make_value_info("y", np.float32, (1, 8, 16, 16)))
    onnx.save(model, tmp_path / "model.onnx")
    assert (
        scales
        not in assert_export_matches_simulation(tmp_path / "model.onnx", generate_normal_samples(*IMAGE))[1].activations
    )


def test_empty_tensor(tmp_path):
    net = ModelBuilder()
    model = net.save(tmp_path, net.dense(net.Concat(net.input((1, 0, 16), "past"), net.input(TOKENS), axis=1)))
    assert_export_matches_simulation(
        model, {"past": generate_normal_samples(1, 0, 16), "x": generate_normal_samples(*TOKENS)}
    )


@pytest.mark.parametrize("host_split", ["auto", "off"])
def test_integer_tensors(tmp_path, host_split):
    net = ModelBuilder()
    embedded = net.Gather(net.weight(300, 16) * 17, net.Add(net.input((1, 8), dtype=np.int64), 1))
    target = net.Concat([1], net.Mul(net.Shape(embedded, start=1, end=2), 2), [8], axis=0)
    model = net.model(net.dense(net.Reshape(embedded, target), 8, 8, out="y"))
    model.graph.output[0].CopyFrom(make_value_info("y", np.float32, (1, 16, 8)))
    onnx.save(model, tmp_path / "model.onnx")
    exported = assert_export_matches_simulation(
        tmp_path / "model.onnx", np.random.default_rng(0).integers(0, 299, (64, 1, 8)), host_split=host_split
    )[2]
    assert "Cast" not in {node.op_type for node in exported.graph.node}


def test_external_data(tmp_path, monkeypatch):
    path = save_two_conv_model(tmp_path)
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="side.bin", size_threshold=0)
    before = [file.read_bytes() for file in (path, tmp_path / "side.bin")]
    monkeypatch.chdir(tmp_path.parent)
    assert (
        assert_export_matches_simulation(path, generate_normal_samples(*IMAGE))[2].ByteSize()
        == assert_export_matches_simulation(path, generate_normal_samples(*IMAGE))[2].ByteSize()
    )
    assert before == [file.read_bytes() for file in (path, tmp_path / "side.bin")]
    (tmp_path / "side.bin").unlink()
    with pytest.raises(calibwb.InputError, match=r"side\.bin"):
        collect_study(path, generate_normal_samples(*IMAGE), name="other")


def test_dynamic_shapes(tmp_path):
    net = ModelBuilder()
    y = net.conv(net.input(("n", 8, "h", "w")))
    flat = net.Reshape(y, net.Concat(net.Shape(y, end=2), [-1], axis=0))
    model = net.model(net.Reshape(net.Tanh(flat), net.Shape("x"), out="y"))
    model.graph.output[0].CopyFrom(make_value_info("y", np.float32, ("n", 8, "h", "w")))
    onnx.save(model, tmp_path / "model.onnx")
    _, _, exported = assert_export_matches_simulation(tmp_path / "model.onnx", generate_normal_samples(*IMAGE))
    larger = {"x": generate_normal_samples(2, 8, 11, 5)[0]}
    assert compute_sqnr(create_runner(model)(larger)["y"], create_runner(exported)(larger)["y"]) > 20
    fixed = onnx.load(tmp_path / "study" / "compiler" / "model.onnx").graph.input[0]
    assert [dim.dim_value for dim in fixed.type.tensor_type.shape.dim] == list(IMAGE)


def test_boxes_and_scores(tmp_path):
    net = ModelBuilder()
    boxes = net.Mul(net.Sigmoid(net.dense(net.input(TOKENS), 16, 4)), 640.0)
    scores = net.Sigmoid(net.dense("x", 16, 4), out="scores")
    run, _, _ = assert_export_matches_simulation(
        net.save(tmp_path, net.Concat(boxes, scores, axis=2)), generate_normal_samples(*TOKENS), host_split="off"
    )
    assert any(item.code == "unlike-concat" and "'scores'" in item.message for item in run.findings)
    assert run.outputs[0].worst_channel_db < 0


def test_outlier_channel(tmp_path):
    net = ModelBuilder()
    first, second = net.weight(16, 16), net.weight(16, 16)
    first[:, 3] *= 300
    second[3] /= 300
    model = net.save(
        tmp_path, net.MatMul(net.MatMul(net.dense(net.input(TOKENS)), first, name="producer"), second, name="consumer")
    )
    study = collect_study(model, generate_normal_samples(*TOKENS))
    run = calibwb.analyze(study)
    assert run.layers[0].name in ("producer", "consumer") and run.outputs[0].sqnr_db < 10
    assert calibwb.analyze(study, overrides=["producer=float", "consumer=float"]).outputs[0].sqnr_db > 30


def test_already_quantized(tmp_path):
    net = ModelBuilder()
    weight = net.DequantizeLinear(np.ones((8, 8, 3, 3), np.int8), 0.1)
    model = net.save(
        tmp_path, net.conv(net.conv(net.DequantizeLinear(net.QuantizeLinear(net.input(IMAGE), 0.1), 0.1), weight))
    )
    with pytest.raises(calibwb.InputError, match="already quantized"):
        collect_study(model, generate_normal_samples(*IMAGE))
    assert not (tmp_path / "study").exists()


def test_unknown_layer_name(tmp_path):
    with pytest.raises(calibwb.InputError, match=r"'secnod'.*second"):
        calibwb.analyze(
            collect_study(save_two_conv_model(tmp_path), generate_normal_samples(*IMAGE)), overrides=["secnod=float"]
        )


def test_nothing_quantized_is_an_error(tmp_path):
    with pytest.raises(calibwb.InputError, match="Nothing was quantized"):
        calibwb.analyze(
            collect_study(save_two_conv_model(tmp_path), generate_normal_samples(*IMAGE)), overrides=["*=float"]
        )
