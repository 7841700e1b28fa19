"""Remove the nodes that a constant mask makes redundant."""

import numpy as np

from calibwb.graph.editor import GraphEditor
from calibwb.graph.ir import Graph, Node

_IDENTITY_ELEMENTS = {"Mul": 1, "Add": 0, "And": True, "Or": False}


def eliminate_no_ops(graph: Graph) -> Graph:
    """Remove each Where with a uniform constant condition, and each op with its identity element, such as `x * 1`."""
    editor = GraphEditor(graph)
    for node in graph.nodes:
        source = _find_passthrough_input(graph, node)
        if source in graph.constants:
            shape = editor.add_constant("shape", graph.get_shape(node.output), np.int64)
            editor.replace_op(node, "Expand", [source, shape])
        elif source and graph.get_shape(source) == graph.get_shape(node.output):
            editor.replace_op(node, "Identity", [source])
    return editor.build_graph() if editor.replaced_count else graph


def _find_passthrough_input(graph: Graph, node: Node) -> str:
    """Return the input that `node` only copies or broadcasts to its output, or ''."""
    if node.op == "Where" and (condition := graph.constants.get(node.inputs[0])) is not None:
        if condition.all():
            return node.inputs[1]
        if not condition.any():
            return node.inputs[2]
    if node.op in _IDENTITY_ELEMENTS:
        for source, operand in (node.inputs, node.inputs[::-1]):
            if operand in graph.constants and (graph.constants[operand] == _IDENTITY_ELEMENTS[node.op]).all():
                return source
    return ""
