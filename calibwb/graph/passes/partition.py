"""Assign a model's weight-free pre- and postprocessing to the host, where it is not quantized."""

import logging
from dataclasses import replace

import numpy as np

from calibwb.graph import op_traits, ort_runner
from calibwb.graph.editor import NameGenerator, rename_tensors
from calibwb.graph.ir import Arrays, Graph, Node, Stage

logger = logging.getLogger(__name__)


# Beyond this ratio, the smallest feature loses over three bits in a range that it shares with the largest.
_MAX_FEATURE_SCALE_RATIO = 8
_CLASSIFIER_HEAD_OPS = ("Softmax", "Sigmoid", "ArgMax", "Greater")


def partition_graph(graph: Graph) -> Graph:
    """Set each node's `stage`. Return `graph` unchanged if it has no pre- or postprocessing for the host."""
    weighted = {node for node in graph.nodes if op_traits.is_weighted(graph, node)}
    weight_dependent = weighted | graph.find_downstream_nodes(name for node in weighted for name in node.outputs)
    prefix = set(graph.nodes) - weight_dependent
    has_statistic = any(node.op in op_traits.REDUCTIONS for node in prefix)
    has_integers = any(graph.get_size(name) > 1 and not graph.is_float(name) for name in graph.inputs)
    has_preprocessing = any(_is_feature_preprocessing(graph, node) for node in prefix)
    if not weighted or not (has_statistic or has_integers or has_preprocessing):
        return graph

    weight_ancestors = weighted | graph.find_upstream_nodes(name for node in weighted for name in node.dependencies)
    statistics = [node.output for node in prefix if node.op in op_traits.REDUCTIONS]
    statistics += [
        name for node in graph.find_downstream_nodes(statistics, prefix.__contains__) for name in node.outputs
    ]
    suffix = graph.find_downstream_nodes(
        statistics, lambda node: node in weight_dependent and node not in weight_ancestors
    )
    if has_preprocessing:
        # Such a pipeline needs host code anyway, and its classifier head ends in a lookup of labels, often strings.
        heads = {node for node in weight_dependent - weight_ancestors if node.op in _CLASSIFIER_HEAD_OPS}
        suffix |= heads | graph.find_downstream_nodes(node.output for node in heads)
    for node in reversed(graph.nodes):
        feeds_only_device = all(
            consumer not in prefix and consumer not in suffix for consumer in graph.consumers[node.output]
        )
        if (
            node in prefix
            and feeds_only_device
            and node.output not in graph.outputs
            and _is_element_permutation(graph, node)
        ):
            prefix.remove(node)
    stages: dict[Node, Stage] = {**dict.fromkeys(prefix, "pre"), **dict.fromkeys(suffix, "post")}
    staged = replace(graph, nodes=[replace(node, stage=stages.get(node, "device")) for node in graph.nodes])
    logger.info("Assigned %d preprocessing and %d postprocessing nodes to the host", len(prefix), len(suffix))
    return _rename_boundary_tensors(staged)


def _is_feature_preprocessing(graph: Graph, node: Node) -> bool:
    """Return whether `node` is an ai.onnx.ml preprocessing op, or rescales table columns of very different scales."""
    if (node.source_op or node.op) in op_traits.FEATURE_PREPROCESSING:
        return True
    if node.op not in ("Mul", "Div") or node.inputs[1] not in graph.constants or len(graph.get_shape(node.output)) != 2:
        return False
    neighbors = [graph.producers.get(node.inputs[0]), graph.get_sole_consumer(node.output)]
    has_offset = any(
        other and other.op in ("Add", "Sub") and len(graph.get_dynamic_inputs(other)) == 1 for other in neighbors
    )
    factors = np.abs(graph.constants[node.inputs[1]])
    return has_offset and bool(factors.size) and bool(factors.max() > _MAX_FEATURE_SCALE_RATIO * factors.min())


def _rename_boundary_tensors(graph: Graph) -> Graph:
    """Rename each partition-boundary tensor to `<name>_scaled` after the graph input or output of equal size."""
    device_graph = extract_stage(graph, "device")
    generator = NameGenerator(graph)
    names: dict[str, str] = {}
    for boundary, external in ((device_graph.inputs, graph.inputs), (device_graph.outputs, graph.outputs)):
        for name in filter(graph.is_float, external):
            matches = [
                tensor
                for tensor in boundary
                if graph.get_size(tensor) == graph.get_size(name) and tensor not in (*external, *names)
            ]
            if len(matches) == 1:
                names[matches[0]] = generator.generate_name(f"{name}_scaled")
    return replace(
        graph,
        nodes=[rename_tensors(node, names) for node in graph.nodes],
        folded_shape_nodes=[rename_tensors(node, names) for node in graph.folded_shape_nodes],
        types={names.get(name, name): tensor_type for name, tensor_type in graph.types.items()},
    )


def extract_stage(graph: Graph, stage: Stage) -> Graph:
    """Return the nodes of `stage` as a separate graph, which may be empty."""
    nodes = [node for node in graph.nodes if node.stage == stage]
    produced = [name for node in nodes for name in node.outputs if name]
    consumed = {name for node in nodes for name in graph.get_dynamic_inputs(node)}.difference(produced)
    inputs = [name for name in (*graph.inputs, *graph.producers) if name in consumed]
    boundary_outputs = [name for name in produced if any(consumer.stage != stage for consumer in graph.consumers[name])]
    graph_outputs = [name for name in graph.outputs if name in produced]
    return replace(graph, folded_shape_nodes=[]).extract_subgraph(
        inputs, list(dict.fromkeys(graph_outputs + boundary_outputs))
    )


def has_input_normalization(graph: Graph) -> bool:
    """Return whether a Scaler op or a reduction precedes the model's first weights."""
    reachable = graph.find_downstream_nodes(graph.inputs, lambda node: not op_traits.is_weighted(graph, node))
    weighted = [name for node in graph.nodes if op_traits.is_weighted(graph, node) for name in node.outputs]
    prefix = reachable - graph.find_downstream_nodes(weighted)
    return any(node.op in op_traits.REDUCTIONS or node.source_op == "Scaler" for node in prefix)


def find_nan_masks(graph: Graph) -> list[str]:
    """Return the device inputs that the host computes only from IsNaN outputs."""
    derived: set[str] = set()
    for node in graph.nodes:
        if node.stage == "pre" and (node.op == "IsNaN" or derived.issuperset(graph.get_dynamic_inputs(node))):
            derived.update(node.outputs)
    return [
        name
        for name in graph.producers
        if name in derived and any(consumer.stage == "device" for consumer in graph.consumers[name])
    ]


def propagate_indices(graph: Graph, node: Node, indices: Arrays) -> Arrays:
    """Run the data-movement `node` on arrays of element `indices`, which gives the source of each output element."""
    return ort_runner.run_node(node, graph.constants | indices, graph.opsets)


def is_permutation(indices: np.ndarray, size: int) -> bool:
    return indices.size == size and bool((np.bincount(indices.ravel(), minlength=size) == 1).all())


def _is_element_permutation(graph: Graph, node: Node) -> bool:
    source = node.get_input(0)
    if node.op not in op_traits.MOVEMENT or graph.get_dynamic_inputs(node) != [source] or not graph.is_float(source):
        return False
    if node.op in op_traits.REORDERING:
        return True
    indices = np.arange(graph.get_size(source)).reshape(graph.get_shape(source))
    return is_permutation(propagate_indices(graph, node, {source: indices})[node.output], indices.size)
