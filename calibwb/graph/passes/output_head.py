"""Assign the weight-free end of a model, such as a detector's box decoding, to the host."""

import logging
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from calibwb.graph import op_traits
from calibwb.graph.ir import Arrays, Graph, Node
from calibwb.graph.ort_runner import OrtGraphRunner

logger = logging.getLogger(__name__)

# Beyond this ratio, the narrowest input of a Concat loses over two bits in the range that it shares with the others.
_MAX_CONCAT_RANGE_RATIO = 4
_MIN_ANCHOR_COUNT = 64
_MIN_BIN_COUNT = 4
_ARITHMETIC_OPS = frozenset({"Add", "Sub", "Mul", "Div"})
_FIELD_SELECTION_OPS = frozenset({"Slice", "Split", "Gather"})
_DECODING_OPS = (
    op_traits.MOVEMENT
    | _ARITHMETIC_OPS
    | {"Concat", "Sigmoid", "Softmax", "Exp", "Pow", "Neg", "Cast", "ReduceMax", "ReduceSum", "ArgMax", "TopK"}
    | {"Greater", "GreaterOrEqual", "Less", "Where", "NonZero", "ScatterND"}
)


def split_output_head(graph: Graph, samples: Iterable[Arrays]) -> Graph:
    """Return `graph` with its output head in the stage "post", or unchanged if it has no such head.

    A head follows the last learned weights, and has a Concat whose inputs differ in range on the calibration
    `samples`, arithmetic with a table of anchors, unequal factors on a Sigmoid, or non-maximum suppression.
    """
    learned = {node for node in graph.nodes if op_traits.is_weighted(graph, node) and not _is_bin_average(graph, node)}
    tail = graph.find_downstream_nodes(name for node in learned for name in node.outputs) - learned
    tail -= graph.find_upstream_nodes(name for node in learned for name in node.dependencies)
    tail = {node for node in tail if node.stage == "device"}
    roots = {node for node in tail if node.op == "NonMaxSuppression" or _applies_anchors(graph, node, tail)}
    roots |= {node for node in tail if _scales_sigmoid_unequally(graph, node, tail)}
    roots |= _find_unequal_concats(graph, tail, samples)
    if not roots:
        return graph

    def is_decoding(node: Node) -> bool:
        is_decoding_op = node.op in _DECODING_OPS or _is_bin_average(graph, node)
        return node in tail and is_decoding_op and not _is_bias(graph, node)

    head = roots | graph.find_downstream_nodes(name for node in roots for name in node.outputs)
    head |= graph.find_upstream_nodes((name for node in head & tail for name in node.dependencies), is_decoding)
    head |= graph.find_downstream_nodes(name for node in head for name in node.outputs)
    logger.info("Assigned the %d nodes of the output head to the host", len(head))
    return replace(graph, nodes=[replace(node, stage="post") if node in head else node for node in graph.nodes])


def _is_bin_average(graph: Graph, node: Node) -> bool:
    """Return whether `node` weights a Softmax's bins by their indices, as distribution focal loss (DFL) heads do."""
    weights = op_traits.get_weight_operands(graph, node)
    if len(weights) != 1 or node.op not in ("Conv", "MatMul", "Gemm"):
        return False
    values = graph.constants[weights[0].name]
    is_vector = values.size == max(values.shape, default=0) >= _MIN_BIN_COUNT
    return is_vector and np.array_equal(values.ravel(), np.arange(values.size))


def _is_bias(graph: Graph, node: Node) -> bool:
    inputs = graph.get_dynamic_inputs(node)
    producer = graph.producers.get(inputs[0]) if node.op == "Add" and len(inputs) == 1 else None
    return producer is not None and op_traits.is_weighted(graph, producer) and not _is_bin_average(graph, producer)


def _applies_anchors(graph: Graph, node: Node, tail: set[Node]) -> bool:
    """Return whether `node` combines box coordinates, sliced from an image model's output, with anchor values."""
    if node.op not in _ARITHMETIC_OPS or not any(len(graph.get_shape(name)) == 4 for name in graph.inputs):
        return False
    has_table = any(name in graph.constants and graph.get_size(name) >= _MIN_ANCHOR_COUNT for name in node.inputs)
    has_coordinates = not {2, 4}.isdisjoint(graph.get_shape(node.output)[1:])
    if not (has_table and has_coordinates):
        return False
    return any(other.op in _FIELD_SELECTION_OPS for other in graph.find_upstream_nodes(node.inputs, tail.__contains__))


def _scales_sigmoid_unequally(graph: Graph, node: Node, tail: set[Node]) -> bool:
    """Return whether `node` converts some fields of a Sigmoid to other units, such as pixels."""
    factors = [np.abs(graph.constants[name]) for name in node.inputs if name in graph.constants]
    if node.op != "Mul" or not factors or not factors[0].size:
        return False
    has_sigmoid = any(other.op == "Sigmoid" for other in graph.find_upstream_nodes(node.inputs, tail.__contains__))
    return has_sigmoid and bool(factors[0].max() > _MAX_CONCAT_RANGE_RATIO * factors[0].min() > 0)


def _find_unequal_concats(graph: Graph, tail: set[Node], samples: Iterable[Arrays]) -> set[Node]:
    concats = [
        node
        for node in graph.nodes
        if node in tail and node.op == "Concat" and graph.is_float(node.output)
        if len(graph.get_dynamic_inputs(node)) > 1
    ]
    if not concats:
        return set()
    names = list(dict.fromkeys(name for node in concats for name in graph.get_dynamic_inputs(node)))
    ranges = _measure_ranges(graph, names, samples)

    def has_unequal_ranges(node: Node) -> bool:
        lows, highs = np.array([ranges[name] for name in graph.get_dynamic_inputs(node)]).T
        widths = highs - lows
        return bool(highs.max() - lows.min() > _MAX_CONCAT_RANGE_RATIO * widths[widths > 0].min(initial=np.inf))

    return set(filter(has_unequal_ranges, concats))


def _measure_ranges(graph: Graph, names: list[str], samples: Iterable[Arrays]) -> dict[str, tuple[float, float]]:
    """Return the finite minimum and maximum of each tensor in `names`. Like a quantization range, they include 0."""
    ranges = dict.fromkeys(names, (0.0, 0.0))
    runner = OrtGraphRunner(graph.extract_subgraph(graph.inputs, [name for name in names if name not in graph.inputs]))
    for sample in samples:
        tensors = sample | runner(sample)
        for name, (low, high) in ranges.items():
            values = tensors[name][np.isfinite(tensors[name])]
            ranges[name] = float(values.min(initial=low)), float(values.max(initial=high))
    return ranges
