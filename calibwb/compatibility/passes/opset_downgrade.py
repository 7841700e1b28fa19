"""Decompose unsupported ops, and convert a graph to an older opset. ONNX's version converter fails below opset 17."""

import logging
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import onnx

from calibwb.graph import op_traits
from calibwb.graph.decompositions import DECOMPOSITIONS, decompose_node
from calibwb.graph.decompositions.builder import AXES_INPUT_OPSET
from calibwb.graph.editor import GraphEditor
from calibwb.graph.ir import Graph, Node

logger = logging.getLogger(__name__)


def decompose_ops(graph: Graph, is_unsupported: Callable[[str], bool]) -> Graph:
    """Replace each standard op for which `is_unsupported` holds by its decomposition, if it has one."""
    editor = GraphEditor(graph)
    for node in graph.nodes:
        if node.domain or ("", node.op) not in DECOMPOSITIONS or not is_unsupported(node.op):
            continue
        if graph.is_float(node.output) and (decomposition := decompose_node(graph, node, editor.names)):
            editor.constants.update(decomposition.constants)
            editor.replace_node(node, *decomposition.nodes)
    return editor.build_graph() if editor.replaced_count else graph


def downgrade_opset(graph: Graph, version: int) -> Graph:
    """Convert `graph` to the older opset `version` (13 or later). Return it unchanged if a node cannot be converted."""
    decomposed = decompose_ops(graph, lambda op: not onnx.defs.has(op, version))
    editor = GraphEditor(decomposed)
    for node in decomposed.nodes:
        downgraded = node if node.domain else _downgrade_node(editor, node, version)
        if downgraded is None:
            logger.info(
                "The opset stays %d: '%s' (%s) has no form at opset %d", graph.opset, node.label, node.op, version
            )
            return graph
        editor.replace_node(node, downgraded)
    return editor.build_graph(opsets=decomposed.opsets | {"": version})


def _downgrade_node(editor: GraphEditor, node: Node, version: int) -> Node | None:
    graph = editor.graph
    if node.subgraphs or not onnx.defs.has(node.op, version):
        return None
    target_schema, source_schema = (onnx.defs.get_schema(node.op, opset) for opset in (version, graph.opset))
    attrs = dict(node.attrs)
    if node.op.startswith("Reduce") and "axes" in target_schema.attributes and node.get_input(1) in graph.constants:
        attrs["axes"] = graph.constants[node.inputs[1]].tolist()
        node = replace(node, inputs=node.inputs[:1])
    elif node.op == "Reshape" and graph.get_size(node.output) and attrs.pop("allowzero", 0):
        node = node.with_input(1, editor.add_constant("shape", graph.get_shape(node.output), np.int64))
    elif node.op == "Split" and version < AXES_INPUT_OPSET and attrs.pop("num_outputs", 0):
        sizes = [graph.get_shape(name)[attrs.get("axis", 0)] for name in node.outputs]
        node = node.with_input(1, editor.add_constant("split", sizes, np.int64))
    elif node.op in op_traits.POOLS and set(attrs.get("dilations", ())) == {1}:
        del attrs["dilations"]
    for key in attrs.keys() - target_schema.attributes.keys():
        default = onnx.helper.get_attribute_value(source_schema.attributes[key].default_value)
        if attrs.pop(key) != (default.decode() if isinstance(default, bytes) else default):
            return None
    if any(node.inputs[target_schema.max_input :]):
        return None
    return replace(node, inputs=node.inputs[: target_schema.max_input], attrs=attrs)
