"""Fold a BatchNormalization into the Gemm that follows it."""

from dataclasses import replace

import numpy as np

from calibwb.graph.editor import GraphEditor
from calibwb.graph.ir import Graph
from calibwb.graph.passes.canonicalize import get_batchnorm_affine


def fold_batchnorm_forward(graph: Graph) -> Graph:
    """Return the canonical `graph` without the device's BatchNormalization nodes that only a Gemm reads."""
    editor = GraphEditor(graph)
    for node in graph.nodes:
        affine = get_batchnorm_affine(graph, node) if node.stage == "device" else None
        gemm = graph.get_sole_consumer(node.output) if affine else None
        if not affine or not gemm or gemm.op != "Gemm" or gemm.attrs.get("transA"):
            continue
        if graph.get_dynamic_inputs(gemm) != [node.output] or gemm.inputs[0] != node.output:
            continue
        scale, shift = affine
        weight_name = gemm.inputs[1]
        weight = graph.constants[weight_name]
        if gemm.attrs.get("transB"):
            editor.constants[weight_name] = (weight * scale).astype(weight.dtype)
            shifted_bias = weight @ shift
        else:
            editor.constants[weight_name] = (weight * scale[:, None]).astype(weight.dtype)
            shifted_bias = shift @ weight
        bias = np.add(graph.constants.get(gemm.get_input(2), 0.0), shifted_bias)
        bias_name = editor.add_constant(f"{weight_name}_bias", bias, weight.dtype)
        editor.replace_node(gemm, replace(gemm, inputs=(node.inputs[0], weight_name, bias_name)))
    return editor.build_graph() if editor.replaced_count else graph
