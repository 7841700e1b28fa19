"""FLOP, parameter and memory counts. Only convolutions and matrix products have FLOPs; a multiply-add is two."""

import math

from calibwb.graph import op_traits
from calibwb.graph.ir import Graph, Node

_ATTENTION_OPS = ("Attention", "MultiHeadAttention", "GroupQueryAttention")
# The ai.onnx.ml ops that multiply each input row by weights that are stored in attributes.
_LINEAR_MODEL_OPS = ("LinearClassifier", "LinearRegressor", "SVMClassifier", "SVMRegressor")
_WEIGHT_ATTRIBUTES = ("coefficients", "support_vectors")
_PARAMETER_ATTRIBUTES = (*_WEIGHT_ATTRIBUTES, "intercepts", "rho", "nodes_values", "class_weights", "target_weights")


def count_flops(graph: Graph, node: Node) -> int:
    """Return the FLOPs of a convolution, matrix product, recurrent layer or attention node, and 0 for other ops."""
    if node.op in ("Conv", "DeformConv"):
        return 2 * graph.get_size(node.output) * math.prod(graph.get_shape(node.inputs[1])[1:])
    if node.op == "ConvTranspose":
        return 2 * graph.get_size(node.inputs[0]) * math.prod(graph.get_shape(node.inputs[1])[1:])
    if node.op in _LINEAR_MODEL_OPS:
        row_count = math.prod(graph.get_shape(node.inputs[0])[:-1])
        return 2 * row_count * sum(len(node.attrs.get(key, ())) for key in _WEIGHT_ATTRIBUTES)
    if node.op in ("MatMul", "Gemm", "CDist"):
        shape = graph.get_shape(node.inputs[0]) or (1,)
        inner_size = shape[0] if node.attrs.get("transA") else shape[-1]
        return 2 * graph.get_size(node.output) * inner_size
    if node.op in op_traits.RECURRENT:
        step_count = math.prod(graph.get_shape(node.inputs[0])[:2])
        return 2 * step_count * (graph.get_size(node.inputs[1]) + graph.get_size(node.inputs[2]))
    if node.op == "Einsum" and len(node.inputs) > 1:
        terms = node.attrs["equation"].replace(" ", "").partition("->")[0].split(",")
        sizes: dict[str, int] = {}
        for term, name in zip(terms, node.inputs, strict=True):
            leading, _, trailing = term.partition("...")
            shape = graph.get_shape(name)
            sizes.update(zip(leading, shape, strict=False))
            sizes.update(zip(trailing[::-1], shape[::-1], strict=False))
        return 2 * math.prod(sizes.values())
    if node.op in _ATTENTION_OPS and len(graph.get_shape(node.output)) == 3:
        return _count_attention_flops(graph, node)
    return 0


def _count_attention_flops(graph: Graph, node: Node) -> int:
    """Count both products of an attention node that was not decomposed, and its projections if it has any."""
    batch_size, query_count, hidden_size = graph.get_shape(node.output)
    present = graph.get_shape(node.outputs[1]) if any(node.outputs[1:2]) else ()
    key_count = present[-2] if len(present) > 1 else query_count
    has_projections = node.op == "Attention" and node.domain
    weight_count = graph.get_size(node.inputs[1]) if has_projections else 0
    return 2 * batch_size * query_count * (2 * key_count * hidden_size + weight_count)


def count_parameters(graph: Graph, node: Node) -> int:
    """Return the element count of the node's non-scalar float constants, and of its ai.onnx.ml model attributes."""
    sizes = (graph.get_size(name) for name in node.inputs if name in graph.constants and graph.is_float(name))
    return sum(size for size in sizes if size > 1) + sum(len(node.attrs.get(key, ())) for key in _PARAMETER_ATTRIBUTES)


def count_int8_bytes(graph: Graph, node: Node) -> int:
    """Return the working memory of `node`: one byte per input, weight and output element, and four per bias element."""
    bias = node.get_input(2) if node.op in (*op_traits.CONVOLUTIONS, "Gemm") else ""
    names = [name for name in (*node.inputs, *node.outputs) if name and graph.is_float(name)]
    return sum(graph.get_size(name) * (4 if name == bias else 1) for name in names)
