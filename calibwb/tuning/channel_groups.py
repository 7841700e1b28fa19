"""Find the channels that can be rescaled or shifted together, with the transform folded into adjacent weights.

Every output channel of a weighted layer gets a label. Labels propagate through the ops that commute with the
transform and merge where tensors are added. A label that reaches any other op merges with `PINNED`, and is unchanged.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from calibwb.graph import op_traits
from calibwb.graph.fusion import INPUT_OP, FusedLayer, get_bias_name, group_layers
from calibwb.graph.ir import Graph, Node
from calibwb.graph.passes.canonicalize import reshape_for_broadcast
from calibwb.graph.passes.partition import propagate_indices

PINNED = 0
Transform = Literal["scale", "shift"]

# Ops that act on each channel independently and commute with the transform.
_COMMUTING_OPS: dict[Transform, frozenset[str]] = {
    "scale": op_traits.POOLS | {"Relu", "LeakyRelu", "PRelu", "Resize", "ReduceMean"},
    "shift": frozenset({"MaxPool", "GlobalMaxPool", "GlobalAveragePool", "Resize", "ReduceMean"}),
}


@dataclass(frozen=True)
class WeightedLayerChannels:
    """A layer's constants, and the labels of its output and input channels. A norm's weight is its gain."""

    weight: str
    bias: str
    out_axis: int
    in_axis: int | None
    outputs: np.ndarray
    inputs: np.ndarray | None


@dataclass(frozen=True)
class ChannelGroups:
    """Labels in `range(count)`. `tensors` has the labels of each tensor in which they vary only by channel.

    `keys` holds the labels of attention's keys, whose shift no weight has to undo.
    """

    count: int
    layers: list[WeightedLayerChannels]
    tensors: dict[str, np.ndarray]
    keys: np.ndarray


def find_channel_groups(graph: Graph, transform: Transform) -> ChannelGroups:
    """Return the groups of channels to which `transform` can be applied without changing the graph's outputs."""
    analyzer = _ChannelGroupAnalyzer(graph, transform)
    for layer in group_layers(graph):
        analyzer.visit_layer(layer)
    return analyzer.build_groups()


def get_norm_constants(graph: Graph, layer: FusedLayer) -> tuple[str, str] | None:
    """Return the names of the gain and the bias ('' if absent) of a LayerNorm or RMSNorm over the last axis."""
    shape = graph.get_shape(layer.output) if layer.op in ("LayerNorm", "RMSNorm") else ()
    if not shape or layer.nodes[0].attrs.get("axis", -1) not in (-1, len(shape) - 1):
        return None
    reductions = (node for node in layer.nodes if node.op in op_traits.REDUCTIONS)
    if any(graph.get_shape(node.output) != (*shape[:-1], 1) for node in reductions):
        return None
    vectors = [
        (node.op, name)
        for node in layer.nodes
        for name in node.inputs
        if name in graph.constants
        and graph.is_float(name)
        and graph.get_shape(name) == shape[-1:]
        and len(graph.consumers[name]) == 1
    ]
    if not vectors:
        return None
    first_op, gain = vectors[0]
    bias = vectors[1][1] if len(vectors) > 1 else ""
    return None if first_op == "Add" else (gain, bias)


def get_exclusive_weight(graph: Graph, layer: FusedLayer) -> op_traits.WeightOperand | None:
    """Return the weight of a dense layer or a Conv, if neither it nor its per-channel bias has another consumer."""
    node = layer.nodes[0]
    weights = op_traits.get_weight_operands(graph, node) if node.op in ("Conv", "Gemm", "MatMul") else []
    if not weights or weights[0].axis is None or node.attrs.get("transA") or len(graph.get_dynamic_inputs(node)) > 1:
        return None
    bias = get_bias_name(graph, layer)
    is_exclusive = all(len(graph.consumers[name]) == 1 for name in (weights[0].name, bias) if name)
    return weights[0] if is_exclusive and (bias or not node.get_input(2)) else None


class _ChannelGroupAnalyzer:
    def __init__(self, graph: Graph, transform: Transform) -> None:
        self.graph = graph
        self.transform = transform
        self.labels: dict[str, np.ndarray] = {}
        self.merged_pairs: list[np.ndarray] = [np.full((2, 1), PINNED)]
        self.layers: list[WeightedLayerChannels] = []
        self.label_count = 1
        self.key_labels: set[int] = set()

    def visit_layer(self, layer: FusedLayer) -> None:
        """Label the output of `layer`, and pin the labels of each input that it neither absorbs nor propagates."""
        free_inputs: Sequence[str] = []
        if layer.stage == "device" and layer.op != INPUT_OP and self.graph.get_size(layer.output) > 1:
            absorbed_inputs = self._visit_weighted_layer(layer)
            if absorbed_inputs is None and self.transform == "shift" and self._ignores_key_shift(layer.nodes[0]):
                absorbed_inputs = layer.inputs[-1:]
                self.key_labels.update(self._get_labels(layer.inputs[-1]).ravel().tolist())
            free_inputs = self._propagate_labels(layer) if absorbed_inputs is None else absorbed_inputs
        for name in layer.inputs:
            if name not in free_inputs:
                self._merge_labels(self._get_labels(name), PINNED)

    def build_groups(self) -> ChannelGroups:
        for name in self.graph.outputs:
            self._merge_labels(self._get_labels(name), PINNED)
        first, second = np.concatenate(self.merged_pairs, axis=1)
        adjacency = coo_array((np.ones(len(first)), (first, second)), (self.label_count, self.label_count))
        group_count, groups = connected_components(adjacency, directed=False)
        layers = [
            replace(layer, outputs=groups[layer.outputs], inputs=None if layer.inputs is None else groups[layer.inputs])
            for layer in self.layers
        ]
        axes = op_traits.infer_channel_axes(self.graph)
        channel_labels = {name: self._get_axis_labels(name, axes[name]) for name in self.labels}
        tensors = {name: groups[labels] for name, labels in channel_labels.items() if labels is not None}
        return ChannelGroups(group_count, layers, tensors, groups[sorted(self.key_labels)])

    def _get_labels(self, name: str) -> np.ndarray:
        """Return a tensor's labels, with length 1 along every axis on which they do not vary."""
        return self.labels.get(name, np.full([1] * len(self.graph.get_shape(name)), PINNED))

    def _get_axis_labels(self, name: str, axis: int) -> np.ndarray | None:
        """Return the labels along `axis`, or None unless they vary along exactly that axis."""
        labels = self._get_labels(name)
        is_vector = labels.ndim and labels.size == labels.shape[axis] == self.graph.get_shape(name)[axis]
        return labels.ravel() if is_vector else None

    def _broadcast_labels(self, name: str) -> np.ndarray:
        return np.broadcast_to(self._get_labels(name), self.graph.get_shape(name)).astype(np.int32)

    def _merge_labels(self, first: np.ndarray, second: np.ndarray | int) -> None:
        """Record that the labels must change together. Labels can vary by element, so only distinct pairs are kept."""
        codes = np.unique(first.astype(np.int64) * self.label_count + second)
        self.merged_pairs.append(np.stack(np.divmod(codes, self.label_count)))

    def _visit_weighted_layer(self, layer: FusedLayer) -> Sequence[str] | None:
        """Return the inputs whose transform the weight absorbs, or None if `layer` has no exclusive weight."""
        graph = self.graph
        node = layer.nodes[0]
        channel_axis = 1 if node.op == "Conv" else -1
        if norm := get_norm_constants(graph, layer):
            weight_name, bias = norm
            out_axis = 0
            inputs = None
        elif weight := get_exclusive_weight(graph, layer):
            weight_name = weight.name
            bias = get_bias_name(graph, layer)
            out_axis = weight.axis or 0
            inputs = self._get_axis_labels(weight.data, channel_axis)
        else:
            return None
        outputs = self.label_count + np.arange(graph.get_shape(weight_name)[out_axis])
        self.label_count += len(outputs)
        self.labels[layer.output] = reshape_for_broadcast(outputs, channel_axis, len(graph.get_shape(layer.output)))
        if self.transform == "shift" and not bias:
            self._merge_labels(outputs, PINNED)
        if inputs is None or not self._can_absorb_transform(node, bias, len(outputs)):
            self.layers.append(WeightedLayerChannels(weight_name, bias, out_axis, None, outputs, None))
            return []
        in_axis = 0 if node.attrs.get("group", 1) > 1 else 1 - out_axis
        self.layers.append(WeightedLayerChannels(weight_name, bias, out_axis, in_axis, outputs, inputs))
        return node.inputs[:1]

    def _ignores_key_shift(self, node: Node) -> bool:
        """Return whether `node` only reads attention's keys, whose shift adds a constant to each Softmax row."""
        graph = self.graph
        keys = (graph.get_dynamic_inputs(node) or [""])[-1]
        if keys not in self.labels or self.labels[keys].shape[-1] != 1:
            return False
        scaled_keys = keys
        is_scalar_product = node.op == "Mul" and any(graph.get_size(name) == 1 for name in node.inputs)
        if is_scalar_product and (product := graph.get_sole_consumer(node.output)):
            scaled_keys = node.output
            node = product
        if node.op != "MatMul" or node.inputs[0] == scaled_keys or node.inputs[1] != scaled_keys:
            return False
        scores = node.output
        while (consumer := graph.get_sole_consumer(scores)) and consumer.inputs.count(scores) == 1:
            if consumer.op == "Softmax":
                return consumer.attrs.get("axis", -1) in (-1, len(graph.get_shape(scores)) - 1)
            other_sizes = [graph.get_size(name) for name in consumer.inputs if name != scores]
            is_scaling = consumer.op == "Mul" or (consumer.op == "Div" and consumer.inputs[0] == scores)
            if consumer.op != "Add" and not (is_scaling and other_sizes == [1]):
                return False
            scores = consumer.output
        return False

    def _can_absorb_transform(self, node: Node, bias: str, output_count: int) -> bool:
        """Return whether the constants of a weighted node can undo the transform of its input channels."""
        group_count = node.attrs.get("group", 1)
        if self.transform == "scale":
            return bool(group_count == 1 or group_count == output_count == self.graph.get_shape(node.inputs[0])[1])
        # Zero padding would not be shifted.
        is_padded = any(node.attrs.get("pads", ())) or "SAME" in node.attrs.get("auto_pad", "")
        return bool(bias and group_count == 1 and not is_padded)

    def _propagate_labels(self, layer: FusedLayer) -> Sequence[str]:
        """Label the output of a layer without weights, and return the inputs whose labels it propagates."""
        node = layer.nodes[0]
        labelled_inputs = [name for name in node.inputs if name in self.labels]
        if len(layer.nodes) > 1 or not labelled_inputs or any(node.outputs[1:]):
            return []
        labels, sources = self._compute_output_labels(node, labelled_inputs)
        if labels is None:
            return []
        missing_axis_count = len(self.graph.get_shape(node.output)) - labels.ndim
        self.labels[node.output] = labels.reshape((1,) * missing_axis_count + labels.shape)
        return sources

    def _compute_output_labels(self, node: Node, labelled_inputs: list[str]) -> tuple[np.ndarray | None, Sequence[str]]:
        """Return the output's labels, or None if `node` does not commute with the transform, and their sources."""
        graph = self.graph
        is_scale = self.transform == "scale"
        is_binary = len(set(node.inputs)) == 2
        source = labelled_inputs[0]
        if is_scale and node.op in ("Add", "Sub"):
            first, second = map(self._get_labels, node.inputs)
            self._merge_labels(first, second)
            return np.broadcast_arrays(first, second)[0], node.inputs
        if is_binary and node.op == ("Mul" if is_scale else "Add"):
            return self._get_labels(source), [source]
        if is_scale and is_binary and node.op == "MatMul" and node.inputs[1] in labelled_inputs:
            labels = self._get_labels(node.inputs[1])
            is_per_column = labels.ndim > 1 and labels.shape[-2] == 1
            return labels if is_per_column else None, [node.inputs[1]]
        if node.op in op_traits.MOVEMENT and graph.get_dynamic_inputs(node) == [node.inputs[0]]:
            labels = propagate_indices(graph, node, {source: self._broadcast_labels(source)})[node.output]
            return _collapse_constant_axes(labels), labelled_inputs
        if node.op == "Concat" and not any(name in graph.constants for name in node.inputs):
            labels = np.concatenate([self._broadcast_labels(name) for name in node.inputs], node.attrs["axis"])
            return _collapse_constant_axes(labels), labelled_inputs
        if node.op in _COMMUTING_OPS[self.transform] and labelled_inputs == [node.inputs[0]]:
            return self._get_labels(source) if self._preserves_labelled_axes(node) else None, labelled_inputs
        return None, []

    def _preserves_labelled_axes(self, node: Node) -> bool:
        """Return whether each axis along which the input's labels vary keeps its size and is not pooled."""
        input_shape = self.graph.get_shape(node.inputs[0])
        output_shape = self.graph.get_shape(node.output)
        axes = [axis for axis, size in enumerate(self._get_labels(node.inputs[0]).shape) if size > 1]
        if len(input_shape) != len(output_shape) or any(input_shape[axis] != output_shape[axis] for axis in axes):
            return False
        return node.op not in op_traits.POOLS or all(axis <= 1 for axis in axes)


def _collapse_constant_axes(labels: np.ndarray) -> np.ndarray:
    """Return `labels` with length 1 along every axis on which they do not vary."""
    for axis in range(labels.ndim):
        first = labels.take([0], axis)
        if (labels == first).all():
            labels = first
    return labels
