"""Convert a model to the static-shape, canonical graph that calibration and analysis use."""

import logging

from calibwb.common.errors import InputError
from calibwb.graph import op_traits
from calibwb.graph.decompositions import needs_decomposition
from calibwb.graph.ir import Arrays, Graph, Node, Shape
from calibwb.graph.passes.canonicalize import canonicalize_graph
from calibwb.graph.passes.constant_folding import fold_constants
from calibwb.graph.passes.version_conversion import convert_opset

logger = logging.getLogger(__name__)


# The first opset with per-channel QuantizeLinear.
MIN_OPSET = 13
_NCHWC_DOMAIN = "com.microsoft.nchwc"


def prepare_graph(model: Graph, shapes: dict[str, Shape], values: Arrays, fold_batchnorm: bool = True) -> Graph:
    """Return `model` at opset 13 or later with static `shapes`, the inputs in `values` constant, and canonicalized."""
    if quantized := next((node for node in model.nodes if node.op in op_traits.QUANTIZED), None):
        raise InputError(
            f"The model is already quantized ('{quantized.label}' is a {quantized.op}), "
            "so it is not an FP32 reference. Give the float model that it was made from."
        )
    if training := next((node for node in model.nodes if is_training(model, node)), None):
        raise InputError(
            f"The model was exported in training mode ('{training.label}' is a training {training.op}). "
            "Export it after model.eval(), or convert it with `check(MODEL, fix=OUT)`."
        )
    if nchwc_node := next((node for node in model.nodes if node.domain == _NCHWC_DOMAIN), None):
        raise InputError(
            f"ONNX Runtime rearranged this model's weights for one CPU ('{nchwc_node.label}' is a {_NCHWC_DOMAIN} op). "
            "Give the original model, or save it with graph_optimization_level ORT_ENABLE_EXTENDED or lower."
        )
    model = convert_opset(model, max(model.opset, MIN_OPSET))
    graph = canonicalize_graph(fold_constants(model, shapes, values), fold_batchnorm)
    logger.info("Prepared the graph for input shapes %s: %d nodes from %d", shapes, len(graph.nodes), len(model.nodes))
    return graph


def find_decomposable_nodes(model: Graph) -> list[Node]:
    """Return the nodes of a user's model whose ops `fold_constants` decomposes."""
    return [node for node in model.nodes if needs_decomposition(node, max(model.opset, MIN_OPSET))]


def describe_decompositions(model: Graph) -> list[str]:
    """Return a sentence that names the ops of `model` that `fold_constants` decomposes, if there are any."""
    names = sorted({node.op for node in find_decomposable_nodes(model)})
    return (
        [f"{', '.join(names)} nodes were decomposed into standard ops where they have an equivalent."] if names else []
    )


def is_training(graph: Graph, node: Node) -> bool:
    """Return whether `node` is a BatchNormalization or Dropout in training mode."""
    if node.op == "BatchNormalization":
        return bool(node.attrs.get("training_mode") or any(node.outputs[1:]))
    if node.op != "Dropout" or not node.get_input(2):
        return False
    producer = graph.producers.get(node.inputs[2])
    if producer and producer.op == "Constant":
        return any(producer.attrs["value"].raw_data) or any(producer.attrs["value"].int32_data)
    return bool(graph.constants.get(node.inputs[2], False))
