"""Find the residual streams that can be rotated, and the weight updates that each needs. No weight is computed here."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from calibwb.graph import op_traits
from calibwb.graph.fusion import FusedLayer, get_bias_name, group_layers
from calibwb.graph.ir import Graph, Node
from calibwb.graph.passes.canonicalize import reshape_for_broadcast
from calibwb.graph.passes.partition import propagate_indices
from calibwb.tuning.channel_groups import get_exclusive_weight, get_norm_constants


@dataclass(frozen=True)
class ConstantUpdate:
    """Multiply the constant `name` along `axis` by the constant `gain`, if given, and then by the rotation.

    For a dense layer after a normalization, `shift` is the normalization's bias, which is first folded into `bias`.
    """

    name: str
    axis: int
    gain: str = ""
    shift: str = ""
    bias: str = ""
    is_consumer: bool = False


@dataclass(frozen=True)
class ResidualStream:
    """The tensors of one rotatable stream, whose last axis has `width` channels, and the updates that rotate it."""

    tensors: list[str]
    width: int
    updates: list[ConstantUpdate]
    folded_gains: list[str]
    folded_shifts: list[str]


class _NotRotatableError(Exception):
    """The stream reaches an op whose result a rotation would change."""


def find_rotatable_streams(graph: Graph) -> Iterator[ResidualStream]:
    """Yield the rotatable streams in execution order. Each tensor is visited once.

    A stream contains a sum, or is the input of a norm, as where a block normalizes its update before adding it.
    """
    layers = group_layers(graph)
    analyzer = _StreamAnalyzer(graph, layers)
    visited: set[str] = set()
    for layer in layers:
        if layer.op not in ("Add", "LayerNorm", "RMSNorm") or not layer.inputs:
            continue
        start = layer.output if layer.op == "Add" else layer.inputs[0]
        if start in visited or graph.get_size(start) <= 1:
            continue
        tensors = analyzer.collect_tensors(start)
        visited.update(tensors)
        try:
            yield analyzer.plan_rotation(tensors)
        except _NotRotatableError:
            continue


class _StreamAnalyzer:
    def __init__(self, graph: Graph, layers: list[FusedLayer]) -> None:
        self.graph = graph
        self.outputs = set(graph.outputs)
        self.producers = {name: layer for layer in layers for name in layer.outputs}
        self.consumers = defaultdict(list)
        for layer in layers:
            for name in layer.inputs:
                self.consumers[name].append(layer)
        self.tokenwise = {layer for layer in layers if self._is_tokenwise(layer)}

    def collect_tensors(self, start: str) -> list[str]:
        """Return the tensors that tokenwise layers connect to `start`."""
        tensors = [start]
        known = {start}
        expanded: set[FusedLayer] = set()
        for name in tensors:
            producers = [self.producers[name]] if name in self.producers else []
            for layer in (*producers, *self.consumers[name]):
                if layer not in self.tokenwise or layer in expanded:
                    continue
                expanded.add(layer)
                for neighbor in (*self._get_data_inputs(layer), layer.output):
                    if neighbor not in known and neighbor not in self.graph.constants:
                        known.add(neighbor)
                        tensors.append(neighbor)
        return tensors

    def plan_rotation(self, tensors: list[str]) -> ResidualStream:
        """Return the stream of `tensors`, or raise `_NotRotatableError`."""
        # Each adjacent layer, with whether it consumes the stream. One layer can both consume and produce it.
        adjacent: dict[tuple[FusedLayer, bool], None] = {}
        for name in tensors:
            if name in self.outputs or name not in self.producers:
                raise _NotRotatableError
            adjacent[self.producers[name], False] = None
            for consumer in self.consumers[name]:
                adjacent[consumer, consumer not in self.tokenwise] = None
        stream = ResidualStream(tensors, self.graph.get_shape(tensors[0])[-1], [], [], [])
        for layer, is_consumer in adjacent:
            if layer in self.tokenwise:
                constants = (name for name in self._get_data_inputs(layer) if name in self.graph.constants)
                stream.updates.extend(ConstantUpdate(name, -1) for name in constants)
            elif is_consumer and (norm := get_norm_constants(self.graph, layer)):
                self._plan_norm_folding(layer, *norm, stream)
            elif is_consumer:
                stream.updates.append(ConstantUpdate(*self._get_dense_input_axis(layer), is_consumer=True))
            elif table := self._find_embedding_table(layer):
                stream.updates.append(ConstantUpdate(table, -1))
            else:
                self._plan_producer(layer, stream)
        return stream

    def _get_data_inputs(self, layer: FusedLayer) -> tuple[str, ...]:
        node = layer.nodes[0]
        return node.inputs if node.op in ("Add", "Concat") else tuple(self.graph.get_dynamic_inputs(node))

    def _is_tokenwise(self, layer: FusedLayer) -> bool:
        """Whether a layer only adds, selects or reorders whole tokens, or multiplies them by a scalar."""
        if layer.stage != "device" or len(layer.nodes) != 1 or len(layer.outputs) > 1:
            return False
        graph = self.graph
        node = layer.nodes[0]
        data_inputs = self._get_data_inputs(layer)
        if len({graph.get_shape(name)[-1:] for name in (*data_inputs, layer.output)}) > 1:
            return False
        if layer.op == "Mul":
            return len(layer.inputs) == 1 and any(graph.get_size(name) == 1 for name in node.inputs)
        if layer.op == "Transpose":
            return bool(node.attrs.get("perm", [0])[-1] == len(graph.get_shape(layer.output)) - 1)
        return layer.op in ("Add", "Concat") or (layer.op in op_traits.MOVEMENT and data_inputs == node.inputs[:1])

    def _get_dense_input_axis(self, layer: FusedLayer) -> tuple[str, int]:
        """Return a dense layer's weight name, and the weight's axis that is contracted with the stream."""
        weight = get_exclusive_weight(self.graph, layer) if layer.op == "Linear" and layer.stage == "device" else None
        if not weight or weight.axis is None:
            raise _NotRotatableError
        return weight.name, 1 - weight.axis

    def _plan_producer(self, layer: FusedLayer, stream: ResidualStream) -> None:
        """Add the weights that produce the stream, through a gain (LayerScale) or a reordering (image patches)."""
        graph = self.graph
        stream_shape = graph.get_shape(layer.output)
        gain = self._find_channel_gain(layer) if layer.op == "Mul" else ""
        if gain:
            stream.folded_gains.append(gain)
            layer = self._get_exclusive_producer(layer)
        reorderings: list[Node] = []
        while layer.op in op_traits.REORDERING:
            reorderings.append(layer.nodes[0])
            layer = self._get_exclusive_producer(layer)
        weight = (
            get_exclusive_weight(graph, layer) if layer.op in ("Linear", "Conv") and layer.stage == "device" else None
        )
        if not weight or weight.axis is None or layer.nodes[0].attrs.get("group", 1) > 1:
            raise _NotRotatableError
        shape = graph.get_shape(layer.output)
        channel_count = graph.get_shape(weight.name)[weight.axis]
        channels = reshape_for_broadcast(np.arange(channel_count), 1 if layer.op == "Conv" else -1, len(shape))
        for node in reversed(reorderings):
            channels = propagate_indices(graph, node, {node.inputs[0]: np.broadcast_to(channels, shape)})[node.output]
            shape = channels.shape
        if shape != stream_shape or (channels != np.arange(stream.width)).any():
            raise _NotRotatableError
        stream.updates.append(ConstantUpdate(weight.name, weight.axis, gain))
        if bias := get_bias_name(graph, layer):
            stream.updates.append(ConstantUpdate(bias, -1, gain))

    def _find_channel_gain(self, layer: FusedLayer) -> str:
        """Return the constant of a Mul that has one value for each channel and no other consumer, or ''."""
        graph = self.graph
        width = graph.get_shape(layer.output)[-1]
        exclusive = (
            name for name in layer.nodes[0].inputs if name in graph.constants and graph.get_sole_consumer(name)
        )
        return next(
            (name for name in exclusive if graph.get_shape(name)[-1:] == (graph.get_size(name),) == (width,)), ""
        )

    def _get_exclusive_producer(self, layer: FusedLayer) -> FusedLayer:
        """Return the producer of the only input of `layer`, which must have no other consumer."""
        name = layer.inputs[0] if len(layer.inputs) == len(layer.nodes) == 1 and layer.stage == "device" else ""
        if name not in self.producers or not self.graph.get_sole_consumer(name):
            raise _NotRotatableError
        return self.producers[name]

    def _find_embedding_table(self, layer: FusedLayer) -> str:
        """Return the table of an embedding, if it has no other consumer, or ''."""
        graph = self.graph
        node = layer.nodes[0]
        gathers_rows = layer.op == "Gather" and layer.stage == "device" and not node.attrs.get("axis")
        name = node.inputs[0] if gathers_rows and op_traits.get_weight_operands(graph, node) else ""
        return name if name and len(graph.get_shape(name)) == 2 and graph.get_sole_consumer(name) else ""

    def _plan_norm_folding(self, norm: FusedLayer, gain: str, shift: str, stream: ResidualStream) -> None:
        """Add the dense layers that consume `norm`, with its `gain` and `shift` folded into them."""
        if shift:
            stream.folded_shifts.append(shift)
        if shift and not self.graph.constants[shift].any():
            shift = ""
        pending = [norm.output]
        for name in pending:
            if name in self.outputs:
                raise _NotRotatableError
            for layer in self.consumers[name]:
                if layer.op in op_traits.MOVEMENT and layer in self.tokenwise:
                    pending.append(layer.output)
                    continue
                weight, axis = self._get_dense_input_axis(layer)
                bias = get_bias_name(self.graph, layer)
                if shift and not bias:
                    raise _NotRotatableError
                stream.updates.append(ConstantUpdate(weight, axis, gain, shift, bias, is_consumer=True))
        stream.folded_gains.append(gain)
