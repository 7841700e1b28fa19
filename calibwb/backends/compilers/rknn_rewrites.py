"""Rewrite GELU and RMSNorm into the node patterns that RKNN fuses. It quantizes every node of any other pattern."""

from dataclasses import replace

import numpy as np

from calibwb.graph.editor import GraphEditor
from calibwb.graph.fusion import OpPattern, group_layers
from calibwb.graph.ir import Graph, Node

# ONNX's defaults for the attributes whose absence makes RKNN 2.3.2 raise KeyError.
_REQUIRED_ATTRIBUTES: dict[str, dict[str, float]] = {
    "LayerNormalization": {"axis": -1, "epsilon": 1e-5},
    "HardSigmoid": {"alpha": 0.2, "beta": 0.5},
}


def rewrite_fusable_patterns(graph: Graph) -> Graph:
    """Return an FP32-equal graph with each composite op in the pattern that RKNN fuses into one operator."""
    editor = GraphEditor(graph)
    for layer in group_layers(graph):
        part = layer.parts[0]
        if part.op == "Gelu" and len(part.nodes) > 1:
            _rewrite_gelu(editor, part, layer.inputs[0])
        elif part.op == "RMSNorm" and len(part.nodes) > 1:
            _rewrite_rms_norm(editor, part, layer.inputs[0])
    for node in graph.nodes:
        defaults = _REQUIRED_ATTRIBUTES.get(node.op, {})
        if not node.attrs.keys() >= defaults.keys():
            editor.replace_node(node, replace(node, attrs=defaults | node.attrs))
    return editor.build_graph() if editor.replaced_count else graph


def _get_scalar_factor(graph: Graph, node: Node) -> float | None:
    """Return c if `node` is a product with the scalar c, or a division by 1/c."""
    for index, name in enumerate(node.inputs):
        if name in graph.constants and graph.get_size(name) == 1:
            value = float(graph.constants[name].item())
            if node.op == "Mul":
                return value
            if node.op == "Div" and index == 1 and value:
                return 1 / value
    return None


def _rewrite_gelu(editor: GraphEditor, part: OpPattern, source: str) -> None:
    """Write x * (1 + erf(x / sqrt(2))) * 0.5 in exactly that order."""
    graph = editor.graph
    if sorted(node.op for node in part.nodes if node.op not in ("Mul", "Div")) != ["Add", "Erf"]:
        return
    erf = next(node for node in part.nodes if node.op == "Erf")
    scaling = graph.producers.get(erf.inputs[0])
    add = graph.get_sole_consumer(erf.output)
    if scaling not in part.nodes or add is None or add.op != "Add" or graph.get_dynamic_inputs(scaling) != [source]:
        return
    products = [node for node in part.nodes if node not in (scaling, erf, add)]
    factors = [_get_scalar_factor(graph, node) for node in products]
    operands = [name for node in products for name in graph.get_dynamic_inputs(node)]
    offsets = [float(graph.constants[name].item()) for name in add.inputs if name in graph.constants]
    is_gelu = (
        offsets == [1.0]
        and np.isclose(_get_scalar_factor(graph, scaling) or 0, np.sqrt(0.5))
        and sorted(factor or 0 for factor in factors) == [0, 0.5]
        and all(node.op == "Mul" for node, factor in zip(products, factors, strict=True) if factor is None)
        and sorted(operands) == sorted([source, add.output, products[0].output])
    )
    if not is_gelu:
        return
    last = part.nodes[-1]
    one, half, sqrt_two = (editor.add_constant("gelu_constant", value, np.float32) for value in (1, 0.5, np.sqrt(2)))
    scaled = editor.add_node(last, "Div", [source, sqrt_two])
    gate = editor.add_node(last, "Add", [editor.add_node(last, "Erf", [scaled]), one])
    editor.replace_op(last, "Mul", [editor.add_node(last, "Mul", [source, gate]), half])


def _rewrite_rms_norm(editor: GraphEditor, part: OpPattern, source: str) -> None:
    """Write the normalization as x * (1 / sqrt(...)), with a Div for the reciprocal."""
    graph = editor.graph
    for node in part.nodes:
        divisor = graph.producers.get(node.inputs[-1])
        if node.op not in ("Div", "Reciprocal") or divisor is None or divisor.op != "Sqrt":
            continue
        operands = [editor.add_constant("one", 1, np.float32), divisor.output]
        if node.op == "Reciprocal":
            editor.replace_op(node, "Div", operands)
        elif node.inputs[0] == source:
            editor.replace_op(node, "Mul", [source, editor.add_node(node, "Div", operands)])
