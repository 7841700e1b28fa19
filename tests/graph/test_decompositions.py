"""Decompositions of contrib and ai.onnx.ml ops, against ONNX Runtime's kernels for those ops."""

import numpy as np
import onnx
import onnxruntime
import pytest
from builders import (
    IMAGE,
    ModelBuilder,
    collect_study,
    compute_outputs,
    compute_sqnr,
    create_runner,
    generate_normal_samples,
    get_finding_codes,
    make_value_info,
)
from onnx import helper, numpy_helper

import calibwb
from calibwb.graph.io import read_model
from calibwb.graph.ort_runner import OrtGraphRunner
from calibwb.graph.passes.constant_folding import fold_constants
from calibwb.study.storage import Study

MICROSOFT, ML = "com.microsoft", "ai.onnx.ml"
GENERATOR = np.random.default_rng(0)


def generate_array(*shape):
    return GENERATOR.normal(size=shape).astype(np.float32)


def to_int32(values):
    return np.array(values, np.int32)


def save_model(path, nodes, inputs, constants, outputs, opset=17):
    """Save a model. `inputs` and `constants` map names to arrays."""
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
        for name, array in inputs.items()
    ]
    initializers = [numpy_helper.from_array(array, name) for name, array in constants.items()]
    graph = helper.make_graph(nodes, "g", declared, [onnx.ValueInfoProto(name=name) for name in outputs], initializers)
    opsets = [helper.make_opsetid(*entry) for entry in (("", opset), (MICROSOFT, 1), (ML, 1))]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), path)
    return path


def make_case(domain, op, arrays, variables=(0,), outputs=("y",), **attrs):
    return pytest.param(domain, op, arrays, variables, outputs, attrs, id=op)


TOKENS, VECTOR, ROWS = generate_array(2, 5, 8), generate_array(8), generate_array(3, 4)
CONV = [generate_array(1, 4, 6, 6), generate_array(4, 4, 3, 3), generate_array(4)]
QKV = [TOKENS, generate_array(8, 24), generate_array(24)]
SEPARATE_QKV = [TOKENS, generate_array(2, 6, 8), generate_array(2, 6, 12)]
TOKEN_IDS = to_int32(GENERATOR.integers(0, 9, (2, 5)))
PADDING = to_int32([[1, 1, 1, 0, 0], [1, 1, 1, 1, 1]])
EMBEDDING = [
    TOKEN_IDS,
    TOKEN_IDS % 2,
    generate_array(9, 8),
    generate_array(7, 8),
    generate_array(2, 8),
    VECTOR,
    generate_array(8),
]
LINEAR = {"coefficients": generate_array(12).tolist(), "intercepts": generate_array(3).tolist()}
BINARY = {"coefficients": generate_array(4).tolist(), "intercepts": [0.25]}
WITH_ZERO_ROW = np.vstack([ROWS, np.zeros((1, 4)), -abs(ROWS)]).astype(np.float32)
CASES = [
    make_case(MICROSOFT, "FusedConv", CONV, activation="Relu", strides=[2, 2]),
    make_case(MICROSOFT, "FusedConv", CONV[:2], activation="Clip", activation_params=[0.0, 2.0]),
    make_case(MICROSOFT, "FusedConv", CONV, activation="HardSigmoid", activation_params=[0.3, 0.4]),
    make_case(
        MICROSOFT,
        "FusedConv",
        [*CONV, generate_array(1, 4, 4, 4)],
        (0, 3),
        activation="LeakyRelu",
        activation_params=[0.2],
    ),
    make_case(
        MICROSOFT, "FusedGemm", [ROWS, generate_array(6, 4), generate_array(6)], activation="Relu", transB=1, alpha=0.5
    ),
    make_case(MICROSOFT, "FusedGemm", [ROWS, generate_array(4, 6)], activation="LeakyRelu", activation_alpha=0.3),
    make_case(MICROSOFT, "FusedMatMul", [TOKENS, generate_array(6, 8)], transB=1, alpha=0.5),
    make_case(MICROSOFT, "FusedMatMul", [TOKENS, generate_array(2, 5, 3)], (0, 1), transA=1, alpha=2.0),
    make_case(
        MICROSOFT,
        "FusedMatMul",
        [generate_array(5, 2, 3, 4), generate_array(6, 2, 3, 4)],
        (0, 1),
        transBatchA=1,
        transBatchB=1,
        transB=1,
    ),
    make_case(MICROSOFT, "Gelu", [TOKENS]),
    make_case(MICROSOFT, "BiasGelu", [TOKENS, VECTOR]),
    make_case(MICROSOFT, "FastGelu", [TOKENS, VECTOR]),
    make_case(MICROSOFT, "QuickGelu", [TOKENS]),
    make_case(MICROSOFT, "QuickGelu", [TOKENS], alpha=1.0),
    make_case(
        MICROSOFT,
        "SkipLayerNormalization",
        [TOKENS, generate_array(2, 5, 8), VECTOR, generate_array(8), generate_array(8)],
        (0, 1),
        ("y", "", "", "sum"),
        epsilon=0.1,
    ),
    make_case(
        MICROSOFT,
        "SkipSimplifiedLayerNormalization",
        [TOKENS, generate_array(2, 5, 8), VECTOR, generate_array(8)],
        (0, 1),
        ("y", "", "", "sum"),
        epsilon=0.1,
    ),
    make_case("", "SimplifiedLayerNormalization", [TOKENS, VECTOR], epsilon=0.1, axis=-1),
    make_case(
        MICROSOFT, "EmbedLayerNormalization", [*EMBEDDING, PADDING], (0, 1, 7), ("y", "count", "sum"), epsilon=0.1
    ),
    make_case(
        MICROSOFT,
        "EmbedLayerNormalization",
        [TOKEN_IDS, None, *EMBEDDING[2:4], None, *EMBEDDING[5:], None, TOKEN_IDS % 7],
        (0, 8),
        ("y", "count"),
        epsilon=0.1,
    ),
    make_case(MICROSOFT, "Attention", QKV, num_heads=2),
    make_case(MICROSOFT, "Attention", [*QKV, PADDING], (0, 3), num_heads=2, unidirectional=1, scale=0.2),
    make_case(MICROSOFT, "Attention", [*QKV, to_int32([3, 5])], (0, 3), num_heads=4),
    make_case(MICROSOFT, "Attention", [*QKV, to_int32([3, 5, 1, 2])], (0, 3), num_heads=2),
    make_case(
        MICROSOFT, "Attention", [*QKV, to_int32([np.tri(5)] * 2), None, generate_array(1, 2, 5, 5)], (0, 3), num_heads=2
    ),
    make_case(
        MICROSOFT,
        "Attention",
        [TOKENS, generate_array(8, 28), generate_array(28)],
        num_heads=2,
        qkv_hidden_sizes=[8, 8, 12],
    ),
    make_case(
        MICROSOFT,
        "Attention",
        [*QKV, None, generate_array(2, 2, 2, 3, 4)],
        (0, 4),
        ("y", "present"),
        num_heads=2,
        unidirectional=1,
    ),
    make_case(
        MICROSOFT,
        "MultiHeadAttention",
        [*SEPARATE_QKV, generate_array(28), to_int32([4, 6])],
        (0, 1, 2, 4),
        num_heads=2,
    ),
    make_case(
        MICROSOFT,
        "MultiHeadAttention",
        [TOKENS, generate_array(2, 2, 6, 4), generate_array(2, 2, 6, 4), generate_array(24)],
        (0, 1, 2),
        num_heads=2,
    ),
    make_case(
        MICROSOFT,
        "MultiHeadAttention",
        [
            TOKENS,
            generate_array(2, 5, 8),
            generate_array(2, 5, 8),
            None,
            None,
            None,
            generate_array(2, 2, 3, 4),
            generate_array(2, 2, 3, 4),
        ],
        (0, 1, 2, 6, 7),
        ("y", "key", "value"),
        num_heads=2,
        unidirectional=1,
    ),
    make_case(ML, "Scaler", [ROWS], offset=generate_array(4).tolist(), scale=generate_array(4).tolist()),
    make_case(ML, "Scaler", [TOKEN_IDS], offset=[1.5], scale=[2.0]),
    *(make_case(ML, "Normalizer", [WITH_ZERO_ROW], norm=norm) for norm in ("MAX", "L1", "L2")),
    make_case(
        ML,
        "Imputer",
        [np.where(ROWS > 0, ROWS, np.nan)],
        imputed_value_floats=generate_array(4).tolist(),
        replaced_value_float=np.nan,
    ),
    make_case(ML, "Imputer", [TOKEN_IDS.astype(np.int64) % 3], imputed_value_int64s=[7], replaced_value_int64=2),
    make_case(ML, "Binarizer", [ROWS], threshold=0.3),
    make_case(ML, "ArrayFeatureExtractor", [ROWS, np.array([[3], [0]])]),
    make_case(ML, "ArrayFeatureExtractor", [np.array([7, 8, 9]), np.array([[2], [0]])], (1,)),
    make_case(ML, "LinearRegressor", [ROWS], targets=3, **LINEAR),
    make_case(ML, "LinearRegressor", [ROWS], targets=3, post_transform="LOGISTIC", **LINEAR),
    make_case(ML, "LinearRegressor", [ROWS], post_transform="LOGISTIC", **BINARY),
    make_case(ML, "LinearRegressor", [ROWS[0]], coefficients=BINARY["coefficients"]),
    *(
        make_case(ML, "LinearClassifier", [ROWS], (0,), ("label", "y"), post_transform=transform, **attrs)
        for transform in ("NONE", "LOGISTIC", "SOFTMAX")
        for attrs in (LINEAR | {"classlabels_strings": ["c", "a", "b"]}, BINARY | {"classlabels_ints": [4, 9]})
    ),
]


def assert_decomposition_matches(directory, domain, op, arrays, variables, outputs, attrs, opset):
    names = ["" if array is None else f"input{index}" for index, array in enumerate(arrays)]
    inputs = {names[index]: arrays[index] for index in variables}
    constants = {name: array for name, array in zip(names, arrays, strict=True) if name and name not in inputs}
    node = helper.make_node(op, names, outputs, domain=domain, **attrs)
    path = save_model(directory / "model.onnx", [node], inputs, constants, filter(None, outputs), opset)
    graph = fold_constants(read_model(path))
    assert graph.opsets == {"": opset}
    assert all(onnx.defs.has(node.op, opset) and node.op != "Attention" for node in graph.nodes)
    actual = OrtGraphRunner(graph)(inputs)
    for name, expected in create_runner(path)(inputs).items():
        assert (graph.get_shape(name), graph.get_dtype(name)) == (expected.shape, expected.dtype)
        if expected.dtype.kind == "f":
            np.testing.assert_allclose(actual[name], expected, rtol=1e-4, atol=1e-4)
        else:
            np.testing.assert_array_equal(actual[name], expected)


@pytest.mark.parametrize("opset", [13, 23])
@pytest.mark.parametrize(("domain", "op", "arrays", "variables", "outputs", "attrs"), CASES)
def test_decomposition_matches_onnx_runtime(tmp_path, domain, op, arrays, variables, outputs, attrs, opset):
    assert_decomposition_matches(tmp_path, domain, op, arrays, variables, outputs, attrs, opset)


@pytest.mark.parametrize("attrs", [{}, {"is_causal": 1, "scale": 0.3}])
def test_standard_attention_is_expanded(tmp_path, attrs):
    arrays = [generate_array(1, 4, 5, 6), generate_array(1, 2, 5, 6), generate_array(1, 2, 5, 6)]
    assert_decomposition_matches(tmp_path, "", "Attention", arrays, (0, 1, 2), ("y",), attrs, 23)


def save_optimized_model(directory, level):
    net = ModelBuilder()
    path = net.save(directory, net.Relu(net.conv(net.Relu(net.conv(net.input(IMAGE), name="first")), name="second")))
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.graph_optimization_level = level
    options.optimized_model_filepath = str(directory / "optimized.onnx")
    onnxruntime.InferenceSession(str(path), options)
    return path, directory / "optimized.onnx"


def test_optimized_model_has_the_figures_of_its_original(tmp_path):
    original, optimized = save_optimized_model(tmp_path, onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED)
    assert {node.op_type for node in onnx.load(optimized).graph.node} == {"FusedConv"}
    expected, actual = (
        calibwb.analyze(collect_study(path, generate_normal_samples(*IMAGE), name=path.stem))
        for path in (original, optimized)
    )
    assert actual.outputs[0].sqnr_db == pytest.approx(expected.outputs[0].sqnr_db)
    assert sum(layer.weights_db is not None for layer in actual.layers) == 2

    result = calibwb.check(optimized, target="aries")
    assert result.flops == calibwb.check(original, target="aries").flops > 0
    assert "unsupported-op" in get_finding_codes(result)
    assert "unsupported-op" not in get_finding_codes(
        calibwb.check(optimized, target="aries", fix=tmp_path / "fixed.onnx")
    )
    assert [entry.domain for entry in onnx.load(tmp_path / "fixed.onnx").opset_import] == [""]


def test_cpu_specific_weight_layout_is_refused(tmp_path):
    _, optimized = save_optimized_model(tmp_path, onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL)
    if all(node.domain != "com.microsoft.nchwc" for node in onnx.load(optimized).graph.node):
        pytest.skip("ONNX Runtime has no NCHWc kernels for this CPU")
    with pytest.raises(calibwb.InputError, match="ORT_ENABLE_EXTENDED"):
        collect_study(optimized, generate_normal_samples(*IMAGE))


def test_pipeline_scales_on_the_host_and_returns_a_tensor_of_scores(tmp_path):
    scales = np.logspace(-2, 3, 4)
    nodes = [
        helper.make_node("Scaler", ["x"], ["scaled"], domain=ML, offset=3 * scales, scale=1 / scales),
        helper.make_node(
            "LinearClassifier", ["scaled"], ["label", "scores"], domain=ML, classlabels_ints=[5, 6, 7], **LINEAR
        ),
        helper.make_node("ZipMap", ["scores"], ["maps"], domain=ML, classlabels_int64s=[5, 6, 7]),
    ]
    model = onnx.load(save_model(tmp_path / "model.onnx", nodes, {"x": ROWS[:1]}, {}, ["label", "maps"]))
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch"
    onnx.save(onnx.shape_inference.infer_shapes(model), tmp_path / "model.onnx")
    study = collect_study(
        tmp_path / "model.onnx", ((generate_normal_samples(1, 4, count=128) + 3) * scales).astype(np.float32)
    )
    assert "zipmap-removed" in get_finding_codes(Study(study).manifest)
    assert Study(study).manifest.host == ["pre", "post"]
    run = calibwb.analyze(study)
    assert sum(layer.share for layer in run.layers) > 0.5

    batch = [{"x": np.concatenate([sample["x"] for sample in Study(study).holdout])}]
    maps = create_runner(tmp_path / "model.onnx")(batch[0])["maps"]
    expected = [[row[label] for label in (5, 6, 7)] for row in maps]
    assert compute_sqnr(expected, compute_outputs(calibwb.export(study).path, batch)["maps"][0]) > 25


def test_scaler_in_standard_ops_runs_on_the_host(tmp_path):
    net = ModelBuilder()
    scales = np.logspace(-2, 3, 16)
    model = net.save(tmp_path, net.dense(net.Add(net.Mul(net.input((1, 16)), 1 / scales), np.full(16, -3.0))))
    study = collect_study(model, ((generate_normal_samples(1, 16) + 3) * scales).astype(np.float32), task="none")
    assert Study(study).manifest.host == ["pre"]
    assert calibwb.analyze(study).outputs[0].sqnr_db > 25


@pytest.mark.parametrize(("split", "attrs"), [([], {"keepdims": 0}), ([], {}), ([3], {}), ([[2, 6]], {})])
def test_sequences_of_known_elements_become_tensor_ops(tmp_path, split, attrs):
    net = ModelBuilder()
    sequence = net.SplitToSequence(net.input(TOKENS.shape), *split, axis=-1, **attrs)
    last = net.SequenceAt(sequence, -1, out="last")
    stacked = net.ConcatFromSequence(net.SequenceConstruct(last, net.Neg(last)), axis=-1, new_axis=1, out="stacked")
    path = net.save(tmp_path, last, stacked, net.SequenceAt(net.SequenceConstruct("x", "x"), 1, out="copy"))
    graph = fold_constants(read_model(path))
    assert not any("Sequence" in node.op for node in graph.nodes)
    actual = OrtGraphRunner(graph)({"x": TOKENS})
    for name, expected in create_runner(path)({"x": TOKENS}).items():
        assert graph.get_shape(name) == expected.shape
        np.testing.assert_array_equal(actual[name], expected)


@pytest.mark.parametrize("opset", [11, 17])
def test_fused_encoder_is_tuned_and_exported_with_symbolic_sizes(tmp_path, opset):
    net = ModelBuilder(opset)
    ids, mask = (net.input(("batch", "length"), name, np.int32) for name in ("ids", "mask"))
    gamma, beta = np.ones(16), np.zeros(16)
    tables = net.weight(9, 16), net.weight(12, 16)
    x, lengths = net.EmbedLayerNormalization(
        ids, "", *tables, "", gamma, beta, mask, domain=MICROSOFT, out=["embedded", "lengths"]
    )
    attended = net.Attention(x, net.weight(16, 48), net.weight(48), lengths, domain=MICROSOFT, num_heads=2)
    x = net.SkipLayerNormalization(net.dense(attended), x, gamma, beta, net.weight(16), domain=MICROSOFT, epsilon=1e-5)
    x = net.LayerNormalization(net.BiasGelu(net.dense(x), net.weight(16), domain=MICROSOFT), gamma, beta, out="y")
    graph = net.graph([make_value_info(x, np.float32, ("batch", "length", 16))])
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid(MICROSOFT, 1)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), tmp_path / "model.onnx")

    def generate_tokens(count, length):
        is_token = np.arange(length) < GENERATOR.integers(2, length + 1, (count, 1))
        return {"ids": to_int32(GENERATOR.integers(0, 9, (count, length))), "mask": to_int32(is_token)}

    study = collect_study(tmp_path / "model.onnx", generate_tokens(64, 8), task="none")
    run = calibwb.tune(study)
    assert "float-weights" not in get_finding_codes(run)
    assert sum(layer.op == "Linear" and layer.weights_db is not None for layer in run.layers) == 5
    larger = generate_tokens(3, 11)
    assert (
        compute_sqnr(
            create_runner(tmp_path / "model.onnx")(larger)["y"], create_runner(calibwb.export(study).path)(larger)["y"]
        )
        > 20
    )
