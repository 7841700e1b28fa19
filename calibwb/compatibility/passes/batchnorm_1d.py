"""Decompose the BatchNorm1d nodes that could not be folded into weights."""

import numpy as np

from calibwb.graph.editor import GraphEditor
from calibwb.graph.ir import Graph, Node
from calibwb.graph.passes.canonicalize import get_batchnorm_affine, reshape_for_broadcast


def is_batchnorm_1d(graph: Graph, node: Node) -> bool:
    return node.op == "BatchNormalization" and len(graph.get_shape(node.output)) < 4


def decompose_batchnorm_1d(graph: Graph) -> Graph:
    """Replace each BatchNormalization of rank 2 or 3 by Mul and Add."""
    editor = GraphEditor(graph)
    for node in graph.nodes:
        if is_batchnorm_1d(graph, node) and (affine := get_batchnorm_affine(graph, node)):
            rank = len(graph.get_shape(node.output))
            scale, bias = (
                editor.add_constant(node.inputs[1], reshape_for_broadcast(part, 1, rank), np.float32) for part in affine
            )
            editor.replace_op(node, "Add", [editor.add_node(node, "Mul", [node.inputs[0], scale]), bias])
    return editor.build_graph() if editor.replaced_count else graph
