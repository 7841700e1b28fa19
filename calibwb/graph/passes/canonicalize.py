"""Convert weighted layers to the canonical form that compilers quantize."""

from dataclasses import replace

import numpy as np

from calibwb.graph import op_traits
from calibwb.graph.editor import GraphEditor
from calibwb.graph.ir import Graph, Node


def canonicalize_graph(graph: Graph, fold_batchnorm: bool = True) -> Graph:
    """Duplicate shared constants, fold Gemm's alpha and beta, and fold bias and BatchNorm nodes into weights."""
    graph = _fold_gemm_coefficients(duplicate_shared_constants(graph))
    while (folded := _fold_affine(graph, fold_batchnorm)) is not graph:
        graph = folded
    return graph


def duplicate_shared_constants(graph: Graph) -> Graph:
    """Give each consumer of a shared float constant its own copy, because each may need a different scale."""
    editor = GraphEditor(graph)
    shape_dependent = {name for node in graph.folded_shape_nodes for name in node.outputs}
    claimed = {name for node in graph.folded_shape_nodes for name in node.dependencies}
    claimed.update(name for node in graph.nodes if node.subgraphs for name in node.dependencies)
    for node in graph.nodes:
        updated = node
        for index, name in enumerate(node.inputs):
            if (
                name in graph.constants
                and name not in shape_dependent
                and graph.is_float(name)
                and graph.get_shape(name)
            ):
                if name in claimed:
                    updated = updated.with_input(index, editor.add_constant(name, graph.constants[name]))
                claimed.add(name)
        editor.replace_node(node, updated)
    return editor.build_graph()


def get_per_channel_constant(graph: Graph, name: str, tensor: str, axis: int) -> np.ndarray | None:
    """Return constant `name` as one value per channel of `tensor`, or None if it varies along another axis."""
    shape = graph.get_shape(tensor)
    value = graph.constants.get(name)
    if value is None or not shape or value.ndim > len(shape):
        return None
    padded = (1,) * (len(shape) - value.ndim) + value.shape
    if value.size != padded[axis] or value.size not in (1, shape[axis]):
        return None
    return np.broadcast_to(value.reshape(-1), shape[axis])


def reshape_for_broadcast(vector: np.ndarray, axis: int, rank: int) -> np.ndarray:
    """Reshape `vector` to broadcast along `axis` of a tensor of `rank` dimensions."""
    return vector.reshape([-1 if index == axis % rank else 1 for index in range(rank)])


def get_batchnorm_affine(graph: Graph, node: Node) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the per-channel scale and bias of an inference-mode BatchNormalization, or None for other nodes."""
    if node.op != "BatchNormalization" or node.attrs.get("training_mode") or len(graph.get_dynamic_inputs(node)) > 1:
        return None
    gamma, beta, mean, variance = (graph.constants[name].astype(np.float64) for name in node.inputs[1:5])
    scale = gamma / np.sqrt(variance + node.attrs.get("epsilon", 1e-5))
    return scale, beta - mean * scale


def _fold_gemm_coefficients(graph: Graph) -> Graph:
    editor = GraphEditor(graph)
    for node in graph.nodes:
        if node.op != "Gemm" or graph.get_dynamic_inputs(node) != [node.inputs[0]]:
            continue
        attrs = dict(node.attrs)
        weight, bias = node.inputs[1], node.get_input(2)
        if (alpha := attrs.pop("alpha", 1.0)) != 1:
            editor.constants[weight] = graph.constants[weight] * np.float32(alpha)
        beta = np.float32(attrs.pop("beta", 1.0))
        updated = replace(node, attrs=attrs)
        if bias:
            vector = get_per_channel_constant(graph, bias, node.output, 1)
            value = (graph.constants[bias] if vector is None else vector) * beta
            updated = updated.with_input(2, editor.add_constant(bias, value) if not graph.get_shape(bias) else bias)
            editor.constants[updated.inputs[2]] = value
        editor.replace_node(node, updated)
    return editor.build_graph()


def _fold_affine(graph: Graph, fold_batchnorm: bool) -> Graph:
    """Fold one following BatchNormalization or per-channel Add into each convolution and Gemm."""
    editor = GraphEditor(graph)
    shape_tensors = {name for node in graph.folded_shape_nodes for name in (*node.dependencies, *node.outputs)}
    for node in graph.nodes:
        consumer = graph.get_sole_consumer(node.output)
        if not consumer or node.output in shape_tensors or graph.get_dynamic_inputs(node) != [node.get_input(0)]:
            continue
        is_grouped_transpose = node.op == "ConvTranspose" and node.attrs.get("group", 1) != 1
        has_matrix_bias = node.get_input(2) and len(graph.get_shape(node.get_input(2))) > 1
        if node.op not in (*op_traits.CONVOLUTIONS, "Gemm") or is_grouped_transpose or has_matrix_bias:
            continue
        affine = get_batchnorm_affine(graph, consumer) if fold_batchnorm else None
        addend = next((name for name in consumer.inputs if name != node.output), "")
        if consumer.op == "Add" and addend not in shape_tensors:
            shift = get_per_channel_constant(graph, addend, node.output, 1)
            affine = None if shift is None else (np.ones(shift.size), shift)
        if affine:
            scale, shift = affine
            weight = op_traits.get_weight_operands(graph, node)[0]
            array = graph.constants[weight.name]
            scaled = array * reshape_for_broadcast(scale, weight.axis or 0, array.ndim)
            editor.constants[weight.name] = scaled.astype(np.float32)
            bias = graph.constants.get(node.get_input(2), 0.0) * scale + shift
            folded = node.with_input(2, editor.add_constant(f"{weight.name}_bias", bias, np.float32))
            editor.replace_node(node, replace(folded, outputs=(consumer.output,)))
            editor.replace_node(consumer)
    return editor.build_graph() if editor.replaced_count else graph
