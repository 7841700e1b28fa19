"""Tables that classify ONNX ops, and queries for their weights and channel axes."""

from dataclasses import dataclass

from calibwb.graph.ir import Graph, Node


def _parse_op_names(names: str) -> frozenset[str]:
    return frozenset(names.split())


# Every element appears once in the output.
REORDERING = _parse_op_names("Reshape Transpose Squeeze Unsqueeze Flatten Identity DepthToSpace SpaceToDepth")
# Outputs hold only values of the first input.
MOVEMENT = REORDERING | _parse_op_names("Slice Split Gather GatherElements GatherND Expand Tile")
SELECTING = MOVEMENT | _parse_op_names("MaxPool GlobalMaxPool")
ELEMENTWISE = _parse_op_names(
    "Abs Acos Acosh Add And Asin Asinh Atan Atanh Cast Ceil Celu Clip Cos Cosh Div Elu Equal Erf Exp Floor Gelu "
    "Greater GreaterOrEqual HardSigmoid HardSwish IsInf IsNaN LeakyRelu Less LessOrEqual Log Max Mean Min Mish Mod Mul "
    "Neg Not Or Pow PRelu Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Sub Sum Swish "
    "Tan Tanh ThresholdedRelu Where Xor"
)
REDUCTIONS = _parse_op_names(
    "ReduceMean ReduceSum ReduceMax ReduceMin ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceProd ReduceSumSquare"
)
POOLS = _parse_op_names("MaxPool AveragePool GlobalAveragePool GlobalMaxPool")
RECURRENT = _parse_op_names("LSTM GRU RNN")
NORMS = _parse_op_names(
    "LayerNormalization RMSNormalization BatchNormalization InstanceNormalization GroupNormalization"
)
CONVOLUTIONS = _parse_op_names("Conv ConvTranspose")
# Their first input has its channels on axis 1.
CHANNELS_FIRST = (
    CONVOLUTIONS | POOLS | _parse_op_names("BatchNormalization InstanceNormalization GroupNormalization LRN DeformConv")
)
RANDOM = _parse_op_names("RandomNormal RandomNormalLike RandomUniform RandomUniformLike Bernoulli Multinomial")
# The size of an output depends on the values of an input that is not in `STATIC_INPUT_INDICES`.
DATA_DEPENDENT_SHAPE = _parse_op_names("NonZero NonMaxSuppression Unique Compress")
# The ai.onnx.ml ops that transform raw features, whose scales differ too much to share one quantization range.
FEATURE_PREPROCESSING = _parse_op_names(
    "Scaler Normalizer Imputer Binarizer OneHotEncoder LabelEncoder FeatureVectorizer"
)
QUANTIZED = _parse_op_names(
    "QuantizeLinear DequantizeLinear DynamicQuantizeLinear QLinearConv QLinearMatMul ConvInteger MatMulInteger "
    "DynamicQuantizeLSTM DynamicQuantizeMatMul GatherBlockQuantized MatMulBnb4 MatMulFpQ4 MatMulInteger16 "
    "MatMulIntegerToFloat MatMulNBits QAttention QEmbedLayerNormalization QGemm QLinearAdd QLinearAveragePool "
    "QLinearConcat QLinearGlobalAveragePool QLinearLeakyRelu QLinearMul QLinearSigmoid QLinearSoftmax QLinearWhere QMoE"
)

# The inputs that parameterize an op (shapes, axes, bounds). They are never quantized.
STATIC_INPUT_INDICES: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(REDUCTIONS | _parse_op_names("Reshape Squeeze Unsqueeze Expand Tile Split"), (1,)),
    **dict.fromkeys(("TopK", "CumSum", "Trilu"), (1,)),
    "Slice": (1, 2, 3, 4),
    "Pad": (1, 2, 3),
    "Resize": (1, 2, 3),
    "Clip": (1, 2),
    "Range": (0, 1, 2),
    "OneHot": (1, 2),
    "NonMaxSuppression": (2, 3, 4),
}


@dataclass(frozen=True)
class WeightOperand:
    """A constant operand that a compiler quantizes. `axis` is its output channel axis, and `data` the other operand."""

    name: str
    axis: int | None
    data: str


def get_weight_operands(graph: Graph, node: Node) -> list[WeightOperand]:
    """Return the weights of a convolution, dense layer, recurrent layer or embedding."""
    first, second, third = (node.get_input(index) for index in range(3))
    candidates: list[WeightOperand] = []
    if node.domain:
        return []
    if node.op in CONVOLUTIONS or node.op == "DeformConv":
        candidates = [WeightOperand(second, int(node.op == "ConvTranspose"), first)]
    elif node.op in ("Gemm", "MatMul"):
        rank = len(graph.get_shape(second))
        # ONNX Runtime's integer MatMul takes per-column scales only for a matrix.
        axis = int(not node.attrs.get("transB")) if rank == 2 else None
        candidates = [WeightOperand(second, axis, first), WeightOperand(first, None, second)]
    elif node.op in RECURRENT:
        candidates = [WeightOperand(second, 1, first), WeightOperand(third, 1, first)]
    elif node.op == "Einsum":
        candidates = [WeightOperand(second, None, first), WeightOperand(first, None, second)]
    elif node.op == "Gather":
        candidates = [WeightOperand(first, None, second)]
    return [weight for weight in candidates if weight.name in graph.constants and graph.is_float(weight.name)]


def is_weighted(graph: Graph, node: Node) -> bool:
    """Return whether `node` applies learned parameters, and therefore runs on the device."""
    if node.op in NORMS:
        return node.get_input(1) in graph.constants
    if node.domain:
        return node.op not in FEATURE_PREPROCESSING
    return bool(get_weight_operands(graph, node) or node.subgraphs)


def get_input_channel_axis(graph: Graph, node: Node, name: str) -> int:
    """Return the axis of its input `name` that the weighted `node` treats as channels."""
    last_axis = max(len(graph.get_shape(name)) - 1, 0)
    if node.op in CHANNELS_FIRST:
        return 1
    if node.op == "MatMul" and name == node.get_input(1):
        return max(last_axis - 1, 0)
    return 0 if node.op == "Gemm" and node.attrs.get("transA") else last_axis


def infer_channel_axes(graph: Graph) -> dict[str, int]:
    """Return each tensor's channel axis: 1 if it is connected to a channels-first op, otherwise the last axis."""

    def preserves_axes(node: Node) -> bool:
        return node.op in ELEMENTWISE | REDUCTIONS or node.op in ("Concat", "Resize", "Pad", "Slice", "Split")

    anchors = [name for node in graph.nodes if node.op in CHANNELS_FIRST for name in (node.inputs[0], node.output)]
    connected_nodes = graph.find_downstream_nodes(anchors, preserves_axes) | graph.find_upstream_nodes(
        anchors, preserves_axes
    )
    channels_first = {*anchors, *(name for node in connected_nodes for name in (*node.outputs, *node.inputs[:1]))}
    ranks = {name: len(graph.get_shape(name)) for name in (*graph.inputs, *graph.producers)}
    return {name: 1 if name in channels_first and rank > 2 else rank - 1 for name, rank in ranks.items()}
