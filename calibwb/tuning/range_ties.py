"""Tie the ranges on both sides of a Concat or of a scalar gain, so that the second rounding changes no value."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from calibwb.graph import op_traits
from calibwb.graph.fusion import FusedLayer
from calibwb.graph.ir import Graph
from calibwb.quantization.plan import QuantizationPlan
from calibwb.quantization.statistics import Range


@dataclass(frozen=True)
class RangeTie:
    """A tensor's values reach the tensor `root` multiplied by `gain`, and have no other use."""

    root: str
    gain: float


def find_range_ties(graph: Graph, layers: Sequence[FusedLayer], plan: QuantizationPlan) -> dict[str, RangeTie]:
    """Return the tie of each per-tensor 8-bit activation that has one. No root is tied itself."""

    def is_tunable(name: str) -> bool:
        encoding = plan.activations.get(name)
        return encoding is not None and encoding.is_8_bit and encoding.is_per_tensor

    ties: dict[str, RangeTie] = {}
    for layer in reversed(layers):
        if layer.stage == "device" and is_tunable(layer.output):
            output_tie = ties.get(layer.output, RangeTie(layer.output, 1))
            for name, gain in _list_scaled_inputs(graph, layer):
                if is_tunable(name):
                    ties[name] = RangeTie(output_tie.root, output_tie.gain * gain)
    return ties


def compute_tied_ranges(ties: dict[str, RangeTie], plan: QuantizationPlan) -> dict[str, Range]:
    """Return the range of each tied tensor that gives it the integers of its root in `plan`."""
    ranges = {}
    for name, tie in ties.items():
        low, high = plan.activations[tie.root].range
        ranges[name] = float(low) / tie.gain, float(high) / tie.gain
    return ranges


def _list_scaled_inputs(graph: Graph, layer: FusedLayer) -> Iterator[tuple[str, float]]:
    """Yield each tensor that `layer` alone reads and only multiplies by a positive scalar, with that scalar."""
    gain = _get_scalar_gain(graph, layer)
    if gain is None or gain <= 0:
        return
    for name in layer.inputs:
        origin = name
        while graph.get_sole_consumer(origin):
            producer = graph.producers.get(origin)
            if producer is None or producer.op not in op_traits.REORDERING or producer.stage != "device":
                yield origin, gain
                break
            origin = producer.inputs[0]


def _get_scalar_gain(graph: Graph, layer: FusedLayer) -> float | None:
    """Return the factor of a Concat, of a product with a uniform constant or of a sum with zeros; otherwise None."""
    node = layer.nodes[0]
    if layer.op == "Concat":
        return 1
    constants = [name for name in node.inputs if name in graph.constants]
    if layer.op not in ("Add", "Mul", "Div") or not constants or not graph.get_size(constants[0]):
        return None
    value = float(graph.constants[constants[0]].min())
    if value != graph.constants[constants[0]].max():
        return None
    if layer.op == "Add":
        return None if value else 1
    if layer.op == "Div":
        return 1 / value if value and constants[0] == node.inputs[1] else None
    return value
