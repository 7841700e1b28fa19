"""Dense layers that let a stream be rotated where a norm's output is itself the residual, as in BERT.

An adapter starts as the identity, between a norm and those of its consumers that are not dense layers. Every consumer
of the norm is then a dense layer, into whose weights a rotation can be folded. Its layer is named `NORM.bridge`.
"""

from collections.abc import Collection
from dataclasses import replace

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from calibwb.graph.editor import GraphEditor, rename_tensors
from calibwb.graph.fusion import FusedLayer, group_layers
from calibwb.graph.ir import Graph, Node
from calibwb.tuning.channel_groups import get_exclusive_weight, get_norm_constants


def insert_adapters(graph: Graph, norm_outputs: Collection[str] | None = None) -> tuple[Graph, dict[str, str]]:
    """Insert an adapter after each norm that needs one, or only after those whose output is in `norm_outputs`.

    Return the new graph, and each adapter's weight name by the name of its output.
    """
    layers = group_layers(graph)
    dense_nodes = {
        layer.nodes[0]
        for layer in layers
        if layer.op == "Linear" and layer.stage == "device" and get_exclusive_weight(graph, layer)
    }
    norms = [
        layer
        for layer in layers
        if layer.stage == "device"
        and get_norm_constants(graph, layer)
        and (norm_outputs is None or layer.output in norm_outputs)
        and (layer.output in graph.outputs or not dense_nodes.issuperset(graph.consumers[layer.output]))
    ]
    if not norms:
        return graph, {}
    editor = GraphEditor(graph)
    # The adapter's output takes the name of the norm's, which may be a graph output.
    renamed = {norm.output: editor.names.generate_name(f"{norm.output}_normed") for norm in norms}
    for node in dense_nodes:
        editor.replace_node(node, rename_tensors(node, renamed))
    weights = {
        norm.output: _insert_adapter(editor, norm, renamed[norm.output], graph.get_shape(norm.output)[-1])
        for norm in norms
    }
    return editor.build_graph(), weights


def _insert_adapter(editor: GraphEditor, norm: FusedLayer, input_name: str, width: int) -> str:
    """Rename the output of `norm` to `input_name`, append an adapter, and return the name of its weight."""
    weight, adapter_nodes = create_adapter(editor, input_name, norm.output, width, norm.name)
    last_node = norm.nodes[-1]
    renamed_node = replace(last_node, outputs=(input_name,), name=last_node.name or last_node.output)
    editor.replace_node(last_node, renamed_node, *adapter_nodes)
    return weight


def create_adapter(editor: GraphEditor, source: str, output: str, width: int, label: str) -> tuple[str, list[Node]]:
    """Return the weight's name and the nodes of an identity layer named `label.bridge`."""
    weight = editor.add_constant(f"{output}_bridge", _make_identity_view(width), np.float32)
    bias = editor.add_constant(f"{output}_bridge_bias", np.zeros(width), np.float32)
    product = editor.names.generate_name(f"{output}_bridge_product")
    # A separate scope keeps the names of the other layers unchanged.
    return weight, [
        Node(op, inputs, (name,), name=editor.names.generate_name(f"{op}_{name}"), scope=f"{label}.bridge")
        for op, inputs, name in (("MatMul", (source, weight), product), ("Add", (product, bias), output))
    ]


def _make_identity_view(width: int) -> np.ndarray:
    """Return a read-only identity matrix in O(width) memory, since the adapter may be discarded."""
    impulse = np.zeros(2 * width - 1, np.float32)
    impulse[width - 1] = 1
    return sliding_window_view(impulse, width)[::-1]
