"""Split dense layers that exceed the target's on-chip memory."""

import math
from dataclasses import replace

import numpy as np

from calibwb.graph import op_traits
from calibwb.graph.cost_model import count_int8_bytes
from calibwb.graph.editor import GraphEditor
from calibwb.graph.ir import Graph, Node


def split_dense_layers(graph: Graph, max_bytes: int) -> Graph:
    """Replace each dense layer that needs over `max_bytes` by a sum of products over slices of its input features."""
    editor = GraphEditor(graph)
    for node in graph.nodes:
        if node.op not in ("Gemm", "MatMul") or node.attrs.get("transA"):
            continue
        weights = op_traits.get_weight_operands(graph, node)
        if not weights or weights[0].axis is None or count_int8_bytes(graph, node) <= max_bytes:
            continue
        input_axis = 1 - weights[0].axis
        block_count = math.ceil(count_int8_bytes(graph, node) / (0.9 * max_bytes))
        if block_count <= graph.get_shape(weights[0].name)[input_axis]:
            _split_layer(editor, node, weights[0], input_axis, block_count)
    return editor.build_graph() if editor.replaced_count else graph


def _split_layer(
    editor: GraphEditor, node: Node, weight: op_traits.WeightOperand, input_axis: int, block_count: int
) -> None:
    graph = editor.graph
    blocks = np.array_split(graph.constants[weight.name], block_count, input_axis)
    slices = tuple(editor.names.generate_name(f"{weight.data}_part") for _ in blocks)
    sizes = editor.add_constant("split", [block.shape[input_axis] for block in blocks], np.int64)
    attrs = {"axis": len(graph.get_shape(weight.data)) - 1}
    split = Node("Split", (weight.data, sizes), slices, attrs, editor.names.generate_name("Split"), scope=node.scope)
    partial_sum = ""
    for input_slice, block in zip(slices, blocks, strict=True):
        inputs = [input_slice, editor.add_constant(weight.name, np.ascontiguousarray(block))]
        if not partial_sum:
            # Only the first product adds the bias.
            inputs += node.inputs[2:]
        product = editor.add_node(node, node.op, inputs, **node.attrs)
        partial_sum = editor.add_node(node, "Add", [partial_sum, product]) if partial_sum else product
    editor.replace_node(node, split, replace(node, op="Identity", inputs=(partial_sum,), attrs={}))
