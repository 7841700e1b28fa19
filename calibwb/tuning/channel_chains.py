"""Find the chains of per-channel layers that can be split into channel groups, and split them.

A chain starts at a dense layer or an ungrouped Conv, and continues through activations and depthwise convolutions.
Each group gets a copy of the chain, and so its own scales. A scalar gain then brings it to the magnitude of the
others, a Concat joins the groups, and the chain's consumers undo the gains and the order in their weights.
A depthwise consumer undoes only the gains, and passes the order on, through a squeeze-and-excitation block too.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from calibwb.graph import op_traits
from calibwb.graph.editor import GraphEditor
from calibwb.graph.fusion import FusedLayer, get_bias_name, group_layers
from calibwb.graph.ir import Graph, Node
from calibwb.graph.passes.canonicalize import reshape_for_broadcast
from calibwb.graph.shape_nodes import redirect_shape_nodes
from calibwb.tuning.channel_groups import get_exclusive_weight
from calibwb.tuning.layer_copies import copy_layer

# Channel rescaling folds any gain through these, so a chain of them alone needs no split.
_HOMOGENEOUS_OPS = ("Conv", "Linear", "Relu", "LeakyRelu")
_CHANNELWISE_OPS = op_traits.POOLS | {"Resize"}


@dataclass(frozen=True)
class ChainConsumer:
    """A constant of `node` whose entries, along `axis` and from index `offset` on, follow a chain's channels."""

    node: Node
    constant: str
    axis: int
    offset: int
    undoes_gains: bool


@dataclass(frozen=True)
class ChannelChain:
    """`layers` are not fused. `axis` is the channel axis of their outputs."""

    layers: tuple[FusedLayer, ...]
    axis: int
    consumers: tuple[ChainConsumer, ...]

    @property
    def output(self) -> str:
        return self.layers[-1].output


@dataclass(frozen=True)
class ChannelSplit:
    """The channel indices of each group of `chain`, and the gain that each gets before the Concat."""

    chain: ChannelChain
    groups: list[np.ndarray]
    gains: list[float]


def find_channel_chains(graph: Graph, excluded_nodes: Collection[Node] = ()) -> Iterator[ChannelChain]:
    """Yield the longest chain from each weighted layer that has one."""
    layers = [layer for layer in group_layers(graph) if layer.stage == "device"]
    finder = _ChainFinder(graph, layers, excluded_nodes)
    for layer in layers:
        if chain := finder.find_chain(layer):
            yield chain


def apply_channel_splits(graph: Graph, splits: Sequence[ChannelSplit]) -> Graph:
    """Return the graph with every split applied. Its outputs are equal up to float rounding."""
    editor = GraphEditor(graph)
    # A consumer may start another chain, whose copies must take the updated weight.
    for split in splits:
        _update_consumers(editor, split)
    substitutes: dict[str, str] = {}
    for split in splits:
        substitutes |= _split_chain(editor, split)
    return redirect_shape_nodes(graph, editor.build_graph(), substitutes)


def _update_consumers(editor: GraphEditor, split: ChannelSplit) -> None:
    order = np.concatenate(split.groups)
    gains = np.repeat(np.array(split.gains, np.float32), list(map(len, split.groups)))
    for consumer in split.chain.consumers:
        array = editor.constants[consumer.constant].copy()
        entries = np.moveaxis(array, consumer.axis, 0)[consumer.offset : consumer.offset + len(order)]
        entries[:] = entries[order]
        if consumer.undoes_gains:
            entries /= reshape_for_broadcast(gains, 0, array.ndim)
        editor.constants[consumer.constant] = array


def _split_chain(editor: GraphEditor, split: ChannelSplit) -> dict[str, str]:
    """Return the last group's copy of each tensor. The first group keeps the names of the layers."""
    chain = split.chain
    graph = editor.graph
    last_node = chain.layers[-1].nodes[-1]
    scope = f"{last_node.label}.groups"
    nodes: list[Node] = []
    parts = []
    for index, (channels, gain) in enumerate(zip(split.groups, split.gains, strict=True)):
        renamed: dict[str, str] = {}
        for layer in chain.layers:
            constants = _select_channels(editor, layer, channels)
            copies = copy_layer(editor, layer, renamed, constants, f"group{index}" if index else "")
            if layer is not chain.layers[0] and layer.op == "Conv":
                copies = [replace(node, attrs=node.attrs | {"group": len(channels)}) for node in copies]
            nodes += copies
        part = renamed[chain.output]
        if gain != 1:
            factor = editor.add_constant(f"{part}_gain", gain, graph.get_dtype(chain.output))
            scaled = editor.names.generate_name(f"{part}_scaled")
            nodes.append(Node("Mul", (part, factor), (scaled,), name=f"Mul_{scaled}", scope=f"{scope}.gain{index}"))
            part = scaled
        parts.append(part)
    concat_name = editor.names.generate_name(f"Concat_{chain.output}")
    nodes.append(Node("Concat", tuple(parts), (chain.output,), {"axis": chain.axis}, concat_name, scope=scope))
    for layer in chain.layers:
        for node in layer.nodes:
            editor.replace_node(node)
    editor.replace_node(last_node, *nodes)
    return renamed


def _select_channels(editor: GraphEditor, layer: FusedLayer, channels: np.ndarray) -> dict[str, np.ndarray]:
    """Return the weight and the bias of `layer` for its output `channels`, or nothing for an activation."""
    weight = get_exclusive_weight(editor.graph, layer)
    if weight is None:
        return {}
    constants = {weight.name: editor.constants[weight.name].take(channels, weight.axis)}
    if bias := get_bias_name(editor.graph, layer):
        constants[bias] = editor.constants[bias].take(channels, -1)
    return constants


def _keeps_channels(graph: Graph, layer: FusedLayer, name: str) -> bool:
    """Return whether `layer` pools or resizes each channel of tensor `name` on its own."""
    is_unary = layer.inputs == (name,) and len(layer.outputs) == 1
    return layer.op in _CHANNELWISE_OPS and is_unary and graph.get_shape(layer.output)[:2] == graph.get_shape(name)[:2]


class _ChainFinder:
    def __init__(self, graph: Graph, layers: list[FusedLayer], excluded_nodes: Collection[Node]) -> None:
        self.graph = graph
        self.excluded_nodes = excluded_nodes
        self.outputs = set(graph.outputs)
        self.layers_by_node = {node: layer for layer in layers for node in layer.nodes}

    def find_chain(self, first: FusedLayer) -> ChannelChain | None:
        graph = self.graph
        if not self._is_dense(first) or first.nodes[0] in self.excluded_nodes:
            return None
        axis = 1 if first.op == "Conv" else len(graph.get_shape(first.output)) - 1
        if not graph.get_shape(first.output) or graph.get_shape(first.output)[axis] < 2:
            return None
        layers = [first]
        chain = None
        while (layer := self._get_next_layer(layers[-1].output, axis)) is not None:
            layers.append(layer)
            consumers = self._find_consumers(layer.output, axis, 0, has_gains=True)
            if consumers and any(item.op not in _HOMOGENEOUS_OPS for item in layers):
                chain = ChannelChain(tuple(layers), axis, tuple(consumers))
        return chain

    def _is_dense(self, layer: FusedLayer) -> bool:
        return bool(get_exclusive_weight(self.graph, layer)) and layer.nodes[0].attrs.get("group", 1) == 1

    def _list_consumers(self, name: str) -> list[FusedLayer]:
        """Return the layers that read tensor `name`, or none if the host reads it too."""
        layers = list(dict.fromkeys(self.layers_by_node.get(node) for node in self.graph.consumers[name]))
        device_layers = [layer for layer in layers if layer is not None]
        return device_layers if name not in self.outputs and len(device_layers) == len(layers) else []

    def _get_next_layer(self, name: str, axis: int) -> FusedLayer | None:
        """Return the only consumer of tensor `name`, if it is an activation or a depthwise Conv."""
        consumers = self._list_consumers(name)
        if len(consumers) != 1 or consumers[0].nodes[0] in self.excluded_nodes:
            return None
        (layer,) = consumers
        return layer if self._is_depthwise(layer, axis) or _is_activation(self.graph, layer) else None

    def _is_depthwise(self, layer: FusedLayer, axis: int) -> bool:
        if layer.op != "Conv" or axis != 1 or not get_exclusive_weight(self.graph, layer):
            return False
        group_count = layer.nodes[0].attrs.get("group", 1)
        return bool(group_count > 1 and self.graph.get_shape(layer.nodes[0].inputs[1])[:2] == (group_count, 1))

    def _find_consumers(self, name: str, axis: int, offset: int, has_gains: bool) -> list[ChainConsumer] | None:
        """Return the constants that follow the channels of tensor `name`, or None if any other op depends on them."""
        found: list[ChainConsumer] = []
        for layer in self._list_consumers(name):
            consumers = self._follow_layer(layer, name, axis, offset, has_gains)
            if not consumers:
                return None
            found += consumers
        return found

    def _follow_layer(
        self, layer: FusedLayer, name: str, axis: int, offset: int, has_gains: bool
    ) -> list[ChainConsumer] | None:
        graph = self.graph
        node = layer.nodes[0]
        if self._is_dense(layer) and op_traits.get_input_channel_axis(graph, node, name) == axis:
            weight = op_traits.get_weight_operands(graph, node)[0]
            return [ChainConsumer(node, weight.name, 1 - (weight.axis or 0), offset, has_gains)]
        own: list[ChainConsumer] | None = None
        if self._is_depthwise(layer, axis):
            own = self._list_output_constants(layer, offset, has_gains)
            has_gains = False
        elif layer.op == "Concat" and node.attrs["axis"] % len(graph.get_shape(name)) == axis:
            own = [] if node.inputs.count(name) == 1 else None
            offset += sum(graph.get_shape(item)[axis] for item in node.inputs[: node.inputs.index(name)])
        elif (axis == 1 and _keeps_channels(graph, layer, name)) or (not has_gains and _is_activation(graph, layer)):
            own = []
        elif layer.op == "Mul" and len(layer.inputs) == 2 and axis == 1:
            own = self._find_gate_constants(layer.inputs[1 - layer.inputs.index(name)], name, offset)
        downstream = None if own is None else self._find_consumers(layer.output, axis, offset, has_gains)
        return [*own, *downstream] if own is not None and downstream else None

    def _list_output_constants(self, layer: FusedLayer, offset: int, undoes_gains: bool) -> list[ChainConsumer]:
        """Return the weight and the bias of a Conv, along their output channels."""
        node = layer.nodes[0]
        constants = [ChainConsumer(node, node.inputs[1], 0, offset, undoes_gains)]
        if bias := get_bias_name(self.graph, layer):
            constants.append(ChainConsumer(node, bias, 0, offset, undoes_gains=False))
        return constants

    def _find_gate_constants(self, gate: str, gated: str, offset: int) -> list[ChainConsumer] | None:
        """Return the constants of the Conv that computes one value of `gate` for each channel of `gated`."""
        graph = self.graph
        shape = graph.get_shape(gated)
        if graph.get_shape(gate) != (*shape[:2], *[1] * (len(shape) - 2)) or graph.get_shape(gate) == shape:
            return None
        while gate in graph.producers and len(self._list_consumers(gate)) == 1:
            layer = self.layers_by_node.get(graph.producers[gate])
            if layer and layer.op == "Conv" and self._is_dense(layer):
                return self._list_output_constants(layer, offset, undoes_gains=False)
            if not layer or not _is_activation(graph, layer):
                break
            (gate,) = layer.inputs
        return None


def _is_activation(graph: Graph, layer: FusedLayer) -> bool:
    """Return whether `layer` applies the same function to each element of one tensor."""
    constants = [name for node in layer.nodes for name in node.inputs if name in graph.constants]
    return (
        len(layer.inputs) == 1
        and all(node.op in op_traits.ELEMENTWISE and not node.domain for node in layer.nodes)
        and all(graph.get_size(name) == 1 for name in constants)
        and graph.get_shape(layer.output) == graph.get_shape(layer.inputs[0])
        and graph.is_float(layer.output)
    )
