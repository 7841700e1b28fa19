"""Convert bool inputs, for compilers that accept only float ones."""

import numpy as np

from calibwb.graph.editor import GraphEditor, rename_tensors
from calibwb.graph.ir import Graph, TensorType


def convert_masks_to_float(graph: Graph) -> Graph:
    """Replace each bool input by a float32 input of 0 and 1 with the same name."""
    editor = GraphEditor(graph)
    bool_names = {}
    for name in graph.inputs:
        if graph.get_dtype(name).kind == "b" and name not in graph.outputs:
            editor.types[name] = TensorType.from_dtype(np.dtype(np.float32), graph.get_shape(name))
            bool_names[name] = editor.add_node(None, "Greater", [name, editor.add_constant("half", 0.5, np.float32)])
    for node in graph.nodes:
        if not (node.op == "Cast" and graph.is_float(node.output)):
            editor.replace_node(node, rename_tensors(node, bool_names))
    return editor.build_graph() if bool_names else graph
