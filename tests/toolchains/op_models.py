"""One small ONNX model for each op, to find out which ops a vendor's compiler builds.

Each model is Conv -> op -> Conv (or Mul), so that no compiler folds the op or treats it as an output
conversion. This module needs only numpy and onnx, so a vendor's Python can import it.
"""

import numpy as np
import onnx
import onnx.parser

INPUT_SHAPE = (1, 8, 8, 8)
DEFAULT_OPSET = 17
OPSETS = {"Mish": 18, "Gelu": 20}

_UNARY_OPS = """
Abs Asinh Atan Ceil Celu Cos Cosh Dropout Elu Erf Exp Floor Gelu HardSwish Hardmax Identity LeakyRelu
Mish Neg Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Tanh ThresholdedRelu
"""
_REDUCE_OPS = "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSumSquare"
_TO_FLOAT = "\nr = Cast<to=1>(t)"
_TO_SEQUENCE = "s = Reshape(a, sequence_shape)\n"
_FROM_SEQUENCE = "\nr = Reshape(t, shape)"

# Node text by op. It may read `a` and `b` (activations), `p` (an activation in 0..1) and the constants, and writes `r`.
OP_BODIES = {
    **{op: f"r = {op}(a)" for op in _UNARY_OPS.split()},
    **{op: f"r = {op}(p)" for op in ("Acos", "Asin", "Atanh", "Log", "Reciprocal", "Sqrt", "Tan")},
    **{op: f"r = {op}(a, p)" for op in ("Add", "Div", "MatMul", "Max", "Mean", "Min", "Mul", "Sub", "Sum")},
    **{op: f"r = {op}<axes=[2]>(p)" for op in _REDUCE_OPS.split()},
    **{op: f"r = {op}(a)" for op in ("Flatten", "GlobalAveragePool", "GlobalLpPool", "GlobalMaxPool")},
    **{op: f"r = {op}<kernel_shape=[2,2], strides=[2,2]>(a)" for op in ("AveragePool", "LpPool", "MaxPool")},
    **{op: f"r = {op}<axis=1>(a)" for op in ("LogSoftmax", "LpNormalization", "Softmax")},
    **{op: f"r = {op}<blocksize=2>(a)" for op in ("DepthToSpace", "SpaceToDepth")},
    **{op: f"t = {op}<axis=1>(a)" + _TO_FLOAT for op in ("ArgMax", "ArgMin")},
    **{op: f"t = {op}(a, b)" + _TO_FLOAT for op in ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")},
    **{op: f"t = {op}(a)" + _TO_FLOAT for op in ("IsInf", "IsNaN")},
    **{op: f"u = Less(a, b)\nv = Less(a, p)\nt = {op}(u, v)" + _TO_FLOAT for op in ("And", "Or", "Xor")},
    "Acosh": "t = Add(p, two)\nr = Acosh(t)",
    "BatchNormalization": "r = BatchNormalization(p, gain, gain, gain, gain)",
    "Cast": "t = Cast<to=6>(a)" + _TO_FLOAT,
    "Clip": "r = Clip(a, half, two)",
    "Concat": "r = Concat<axis=1>(a, b)",
    "Conv": "r = Conv(p, kernel)",
    "ConvTranspose": "r = ConvTranspose<strides=[2,2]>(p, kernel)",
    "CumSum": "r = CumSum(a, axis)",
    "Einsum": 'r = Einsum<equation="bcij,bcjk->bcik">(a, b)',
    "Expand": "t = ReduceMax<axes=[2]>(a)\nr = Expand(t, shape)",
    "GRU": _TO_SEQUENCE + "t = GRU<hidden_size=8, linear_before_reset=1>(s, gru, gru)" + _FROM_SEQUENCE,
    "Gather": "r = Gather<axis=2>(a, indices)",
    "GatherElements": "r = GatherElements<axis=3>(a, element_indices)",
    "GatherND": "r = GatherND(a, nd_indices)",
    "Gemm": "t = Flatten<axis=3>(a)\nr = Gemm(t, matrix, gain)",
    "GridSample": "t = Slice(p, zeros, twos, threes)\nr = GridSample(a, t)",
    "HardSigmoid": "r = HardSigmoid<alpha=0.2, beta=0.5>(a)",
    "InstanceNormalization": "r = InstanceNormalization<epsilon=0.00001>(a, gain, gain)",
    "LRN": "r = LRN<size=3>(a)",
    "LSTM": _TO_SEQUENCE + "t = LSTM<hidden_size=8>(s, lstm, lstm)" + _FROM_SEQUENCE,
    "LayerNormalization": "r = LayerNormalization<axis=-1, epsilon=0.00001>(a, gain, gain)",
    "MeanVarianceNormalization": "r = MeanVarianceNormalization<axes=[0,2,3]>(a)",
    "If": "t = ReduceMean<keepdims=0>(a)\nu = Less(t, half)\nr = If(u) <"
    "then_branch = on () => (float[1,8,8,8] v) {v = Relu(a)}, else_branch = off () => (float[1,8,8,8] w) {w = Neg(a)}>",
    "Loop": "t = Loop(axis, , a) <body = step (int64 i, bool c, float[1,8,8,8] u) => (bool d, float[1,8,8,8] v) "
    "{d = Identity(c)\nv = Sin(u)}>" + _FROM_SEQUENCE,
    "Scan": "t = Scan(a) <num_scan_inputs=1, scan_input_axes=[1], scan_output_axes=[1], "
    "body = step (float[1,8,8] u) => (float[1,8,8] v) {v = Sin(u)}>" + _FROM_SEQUENCE,
    "NonZero": "u = Less(a, b)\nt = NonZero(u)" + _TO_FLOAT,
    "Unique": "r = Unique(a)",
    "Compress": "t = ReduceMean<axes=[0,2,3], keepdims=0>(p)\nu = Less(t, half)\nr = Compress<axis=2>(a, u)",
    "NonMaxSuppression": "u = Reshape(p, box_shape)\nv = Reshape(p, score_shape)\nt = NonMaxSuppression(u, v, threes)"
    + _TO_FLOAT,
    "RoiAlign": "r = RoiAlign<output_height=2, output_width=2>(a, rois, zeros)",
    "MaxUnpool": "u, v = MaxPool<kernel_shape=[2,2], strides=[2,2]>(a)\n"
    "r = MaxUnpool<kernel_shape=[2,2], strides=[2,2]>(u, v)",
    "DFT": "t = Unsqueeze(a, fours)\nr = DFT<axis=3>(t)",
    "Det": "r = Det(a)",
    "Mod": "r = Mod<fmod=1>(a, two)",
    "Not": "u = Less(a, b)\nt = Not(u)" + _TO_FLOAT,
    "OneHot": "t = ArgMax<axis=1, keepdims=0>(a)\nr = OneHot<axis=1>(t, depth, off_on)",
    "PRelu": "r = PRelu(a, slopes)",
    "Pad": "r = Pad(a, pads)",
    "Pow": "r = Pow(a, two)",
    "RNN": _TO_SEQUENCE + "t = RNN<hidden_size=8>(s, rnn, rnn)" + _FROM_SEQUENCE,
    "ReduceSum": "r = ReduceSum(a, twos)",
    "Reshape": "r = Reshape(a, sequence_shape)",
    "Resize": 'r = Resize<mode="nearest">(a, , scales)',
    "ReverseSequence": "r = ReverseSequence<batch_axis=0, time_axis=1>(a, threes)",
    "ScatterElements": "r = ScatterElements<axis=3>(a, element_indices, b)",
    "ScatterND": "t = Slice(b, zeros, twos, ones)\nr = ScatterND(a, nd_indices, t)",
    "Slice": "r = Slice(a, zeros, twos, threes)",
    "Split": "u, v = Split<axis=1>(a)\nr = Mul(u, v)",
    "Squeeze": "r = Squeeze(a, zeros)",
    "Tile": "r = Tile(a, repeats)",
    "TopK": "r, t = TopK<axis=3>(a, threes)",
    "Transpose": "r = Transpose<perm=[0,2,3,1]>(a)",
    "Trilu": "r = Trilu(a)",
    "Unsqueeze": "r = Unsqueeze(a, zeros)",
    "Where": "t = Less(a, b)\nr = Where(t, a, p)",
}


def _generate_constants():
    generator = np.random.default_rng(0)
    weight_shapes = {
        **dict.fromkeys(("first", "second", "last"), (8, 8, 1, 1)),
        "kernel": (8, 8, 3, 3),
        "matrix": (8, 8),
        "slopes": (8, 1, 1),
        "rnn": (1, 8, 8),
        "gru": (1, 24, 8),
        "lstm": (1, 32, 8),
    }
    floats = {name: generator.normal(0, 0.3, shape) for name, shape in weight_shapes.items()}
    floats |= {"gain": generator.uniform(0.5, 1.5, 8), "half": 0.5, "two": 2, "off_on": [0, 1], "scales": [1, 1, 2, 2]}
    floats["rois"] = [[1, 1, 6, 6]]
    integers = {
        "axis": 3,
        "depth": 8,
        "zeros": [0],
        "ones": [1],
        "twos": [2],
        "threes": [3],
        "fours": [4],
        "box_shape": [1, 128, 4],
        "score_shape": [1, 4, 128],
        "shape": INPUT_SHAPE,
        "sequence_shape": [64, 1, 8],
        "indices": [3, 0, 5],
        "element_indices": generator.random(INPUT_SHAPE).argsort(),
        "nd_indices": [[[0, 1], [0, 4]]],
        "pads": [0, 0, 1, 1, 0, 0, 1, 1],
        "repeats": [1, 1, 2, 1],
    }
    constants = {name: np.asarray(value, np.float32) for name, value in floats.items()}
    return constants | {name: np.asarray(value, np.int64) for name, value in integers.items()}


def build_model(body, opset=DEFAULT_OPSET, **extra_constants):
    """Return the model with the node text `body` (see OP_BODIES), from input `x` to output `y`."""

    def assemble(last_node):
        graph = onnx.parser.parse_graph(
            f"probe (float{list(INPUT_SHAPE)} x) => (y) {{\n"
            f"a = Conv(x, first)\nb = Conv(x, second)\np = Sigmoid(b)\n{body}\n{last_node}\n}}"
        )
        used = {"y"}
        for index in reversed(range(len(graph.node))):
            if used.isdisjoint(graph.node[index].output):
                del graph.node[index]
            else:
                used.update(graph.node[index].input)
        constants = _generate_constants() | extra_constants
        graph.initializer.extend(
            onnx.numpy_helper.from_array(constants[name], name) for name in constants if name in used
        )
        model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", opset)], ir_version=9)
        return onnx.shape_inference.infer_shapes(model, strict_mode=True)

    model = assemble("y = Mul(r, half)")
    dims = [dim.dim_value for dim in model.graph.output[0].type.tensor_type.shape.dim]
    return assemble("y = Conv(r, last)") if len(dims) == len(INPUT_SHAPE) and dims[1] == INPUT_SHAPE[1] else model


def build_op_models(ops=None):
    """Return a model for each of `ops`, by default for every op in OP_BODIES."""
    return {op: build_model(OP_BODIES[op], OPSETS.get(op, DEFAULT_OPSET)) for op in sorted(ops or OP_BODIES)}
