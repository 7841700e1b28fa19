"""Rewrite clamps that have only one bound."""

import numpy as np

from calibwb.graph.editor import GraphEditor
from calibwb.graph.ir import Graph, Node

_FLOAT32_MAX = float(np.finfo(np.float32).max)


def get_one_sided_bounds(graph: Graph, node: Node) -> tuple[str, float, float] | None:
    """Return `(input, minimum, maximum)` for a Clip with one bound, or a Max or Min with a scalar; otherwise None."""
    sources = graph.get_dynamic_inputs(node)
    bounds = [name for name in node.inputs if name in graph.constants]
    if node.op not in ("Clip", "Max", "Min") or len(sources) != 1 or len(bounds) != 1 or graph.get_size(bounds[0]) != 1:
        return None
    if not graph.is_float(node.output) or graph.get_shape(sources[0]) != graph.get_shape(node.output):
        return None
    if node.op == "Clip" and sources[0] != node.inputs[0]:
        return None
    value = graph.constants[bounds[0]].item()
    is_lower_bound = node.op == "Max" or (node.op == "Clip" and bool(node.get_input(1)))
    return (sources[0], value, _FLOAT32_MAX) if is_lower_bound else (sources[0], -_FLOAT32_MAX, value)


def complete_clip_bounds(graph: Graph) -> Graph:
    """Replace each one-sided Clip, Max and Min by a Relu or by a Clip with both bounds."""
    editor = GraphEditor(graph)
    for node in graph.nodes:
        if clamp := get_one_sided_bounds(graph, node):
            source, *bounds = clamp
            if bounds[0] == 0:
                editor.replace_op(node, "Relu", [source])
            else:
                editor.replace_op(
                    node, "Clip", [source, *(editor.add_constant("bound", bound, np.float32) for bound in bounds)]
                )
    return editor.build_graph() if editor.replaced_count else graph
