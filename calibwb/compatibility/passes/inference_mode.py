"""Convert a model that was exported in training mode to inference mode."""

from dataclasses import replace

from calibwb.graph.ir import Graph, Node
from calibwb.graph.pipeline import is_training


def convert_to_inference_mode(model: Graph) -> Graph:
    """Make BatchNorm use its running statistics, and disable Dropout. `model` needs no inferred types."""

    def convert_node(node: Node) -> Node:
        if not is_training(model, node):
            return node
        if node.op == "Dropout":
            return replace(node, inputs=node.inputs[:2])
        attrs = {key: value for key, value in node.attrs.items() if key != "training_mode"}
        return replace(node, outputs=node.outputs[:1], attrs=attrs)

    nodes = [convert_node(node) for node in model.nodes]
    return model if nodes == model.nodes else replace(model, nodes=nodes)
