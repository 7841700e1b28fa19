"""16-bit islands: the further tensors that a compiler needs at 16 bits before it computes one tensor at 16 bits.

Some compilers set the precision of whole operators. A tensor then avoids 8-bit rounding only if its producer and its
consumers run in float16. Such an operator has float16 weights, and float16 tensors towards any float16 neighbour.
Other compilers run an operator at the width of its inputs, so a 16-bit integer output needs a 16-bit input.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from calibwb.graph.fusion import INPUT_OP, FusedLayer, group_layers
from calibwb.graph.ir import Graph


@dataclass(frozen=True)
class Islands:
    """The layers that run in float16, and the tensors that pass between them without rounding to 8 bits."""

    layers: set[FusedLayer]
    tensors: set[str]


class TensorEdges:
    """Each tensor's producer and consumers among the layers that compute, skipping those that only move data.

    Args:
        layers: The device's layers, in execution order.
        moving_layers: Those of `layers` whose outputs hold only values of their first input.
    """

    def __init__(self, graph: Graph, layers: Sequence[FusedLayer], moving_layers: set[FusedLayer]) -> None:
        self.origins: dict[str, str] = {}
        self.producers: dict[str, FusedLayer] = {}
        self.consumers: dict[str, list[FusedLayer]] = defaultdict(list)
        for layer in layers:
            if layer in moving_layers:
                self.origins.update(dict.fromkeys(layer.outputs, self.get_origin(layer.nodes[0].get_input(0))))
                continue
            self.producers.update(dict.fromkeys(filter(graph.is_float, layer.outputs), layer))
            if layer.op != INPUT_OP:
                for name in dict.fromkeys(map(self.get_origin, layer.inputs)):
                    self.consumers[name].append(layer)
        host_inputs = (name for node in graph.nodes if node.stage == "post" for name in node.dependencies)
        self.device_outputs = set(map(self.get_origin, (*graph.outputs, *host_inputs)))

    def get_origin(self, name: str) -> str:
        return self.origins.get(name, name)


def find_islands(graph: Graph, edges: TensorEdges, wide_tensors: Iterable[str], compound_ops: Sequence[str]) -> Islands:
    """Return the smallest islands in which no tensor of `wide_tensors` is rounded to 8 bits.

    A tensor has one format for all its consumers. So where a float16 producer has one float16 consumer, the other
    consumers join the island too.
    """
    islands = Islands(set(), set())
    compound_tensors = _find_compound_tensors(graph, edges, compound_ops)
    pending = list(wide_tensors)
    while pending:
        name = pending.pop()
        if name in islands.tensors:
            continue
        islands.tensors.add(name)
        for layer in (edges.producers[name], *edges.consumers[name]):
            if layer not in islands.layers:
                islands.layers.add(layer)
                pending += compound_tensors.get(layer, [])
                adjacent = map(edges.get_origin, (*layer.inputs, *layer.outputs))
                pending += [tensor for tensor in adjacent if _is_inside(tensor, edges, islands)]
    return islands


def resolve_integer_widths(edges: TensorEdges, bits: Mapping[str, int], widening_ops: Sequence[str]) -> dict[str, int]:
    """Return widths with which each 16-bit tensor is computed and read at 16 bits.

    A layer that starts with one of `widening_ops` converts its 8-bit inputs. Any other layer needs one 16-bit input,
    and gets the one that widens the fewest tensors. A product of two activations reads its second operand at 8 bits,
    so that tensor keeps 8 bits, as does any tensor that could be widened only through it.

    Args:
        bits: The requested width of each integer activation, in execution order.
    """

    def list_sources(name: str) -> list[str]:
        producer = edges.producers[name]
        if producer.op == INPUT_OP or producer.parts[0].op in widening_ops:
            return []
        return [source for source in map(edges.get_origin, producer.inputs) if source in bits]

    second_operands = {
        edges.get_origin(layer.nodes[0].inputs[1]) for layer in edges.producers.values() if layer.op == "MatMul"
    }
    # The number of further tensors that 16 bits for a tensor would widen.
    costs: dict[str, float] = {}
    for name, width in bits.items():
        source_cost = min((costs[source] for source in list_sources(name)), default=0)
        if name in second_operands or math.isinf(source_cost):
            costs[name] = math.inf
        else:
            costs[name] = 0 if width == 16 else 1 + source_cost
    wide = {name for name, cost in costs.items() if cost == 0}
    for name in reversed(costs):
        sources = list_sources(name)
        if name in wide and sources and wide.isdisjoint(sources):
            wide.add(min(sources, key=costs.__getitem__))
    return {name: 16 if name in wide else 8 for name in bits}


def _is_inside(name: str, edges: TensorEdges, islands: Islands) -> bool:
    """Whether tensor `name` has a float source and a float destination. The host counts as either."""
    producer = edges.producers.get(name)
    if producer is None:
        return False
    has_wide_consumer = not islands.layers.isdisjoint(edges.consumers[name])
    if producer.op == INPUT_OP:
        return has_wide_consumer
    return producer in islands.layers and (has_wide_consumer or name in edges.device_outputs)


def _find_compound_tensors(
    graph: Graph, edges: TensorEdges, compound_ops: Sequence[str]
) -> dict[FusedLayer, list[str]]:
    """Map each layer of a compound operator to the tensors inside that operator."""
    tensors_by_layer = {}
    for compound in group_layers(graph, compound_ops) if compound_ops else ():
        outputs = [name for node in compound.nodes for name in node.outputs if name in edges.producers]
        inner_tensors = [name for name in outputs if name not in compound.outputs]
        tensors_by_layer.update({edges.producers[name]: inner_tensors for name in outputs})
    return tensors_by_layer
