"""Convert a graph to another opset."""

import logging
from dataclasses import replace

import onnx.version_converter

from calibwb.common.errors import wrap_as_input_error
from calibwb.graph import serde
from calibwb.graph.ir import Graph, Node

logger = logging.getLogger(__name__)


# Upsample and the first Resize sampled this way; from opset 11 the defaults differ.
_LEGACY_RESIZE_ATTRIBUTES = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}


def convert_opset(graph: Graph, version: int) -> Graph:
    """Convert `graph` to opset `version` with ONNX's converter. `fold_constants` infers the types of new tensors."""
    if graph.opset == version:
        return graph
    logger.info("Converting from opset %d to %d", graph.opset, version)
    model, weights = serde.serialize_with_weight_inputs(graph)
    with wrap_as_input_error(
        f"Cannot convert the model from opset {graph.opset} to {version}", "Export it at that opset."
    ):
        converted = serde.deserialize_graph(onnx.version_converter.convert_version(model, version), weights)

    def restore_attributes(node: Node) -> Node:
        if node.op == "Resize" and graph.opset < 11:
            node = replace(node, attrs=node.attrs | _LEGACY_RESIZE_ATTRIBUTES)
        original = graph.producers.get(node.output)
        return replace(node, scope=original.scope, stage=original.stage) if original else node

    nodes = [restore_attributes(node) for node in converted.nodes]
    types = converted.types | graph.types
    return replace(graph, nodes=nodes, constants=converted.constants, types=types, opsets=converted.opsets)
