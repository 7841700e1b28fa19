"""Rewrite the Gather nodes that extract patches."""

import numpy as np

from calibwb.graph.editor import GraphEditor
from calibwb.graph.ir import Graph, Node

_MAX_PATCHES = 512


def is_patch_gather(graph: Graph, node: Node) -> bool:
    """Return whether `node` is a Gather of contiguous index ranges, which `Tensor.unfold` exports."""
    indices = graph.constants.get(node.get_input(1)) if node.op == "Gather" else None
    if indices is None or indices.ndim != 2 or indices.shape[1] < 2 or len(indices) > _MAX_PATCHES:
        return False
    return bool(indices.min() >= 0 and (np.diff(indices) == 1).all())


def replace_patch_gathers(graph: Graph) -> Graph:
    """Replace each patch Gather by a Reshape, preceded by Slice and Concat unless the patches tile the axis."""
    editor = GraphEditor(graph)
    for node in filter(lambda node: is_patch_gather(graph, node), graph.nodes):
        source = node.inputs[0]
        indices = graph.constants[node.inputs[1]]
        axis = node.attrs.get("axis", 0) % len(graph.get_shape(source))
        index_ranges = indices.reshape(1, -1) if (np.diff(indices.ravel()) == 1).all() else indices
        if index_ranges.shape != (1, graph.get_shape(source)[axis]):
            bounds = [
                [editor.add_constant("bound", [value], np.int64) for value in (row[0], row[-1] + 1, axis)]
                for row in index_ranges
            ]
            slices = [editor.add_node(node, "Slice", [source, *bound]) for bound in bounds]
            source = editor.add_node(node, "Concat", slices, axis=axis) if len(slices) > 1 else slices[0]
        editor.replace_op(
            node, "Reshape", [source, editor.add_constant("shape", graph.get_shape(node.output), np.int64)]
        )
    return editor.build_graph() if editor.replaced_count else graph
