"""A mixed-precision budget, and what 16-bit activations and weights cost in each of its units."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import fsum
from typing import Self, cast, get_args

from calibwb.common.errors import wrap_as_input_error
from calibwb.graph import op_traits
from calibwb.graph.cost_model import count_flops
from calibwb.graph.fusion import INPUT_OP, FusedLayer
from calibwb.graph.ir import Graph
from calibwb.profiles.schema import TargetProfile
from calibwb.quantization.islands import TensorEdges
from calibwb.quantization.plan import QuantizationPlan
from calibwb.quantization.planner import is_quantization_passthrough
from calibwb.study.schema import BudgetUnit

_FLOAT_BYTES = 4


def parse_fraction(text: str) -> float:
    """Return the value of "10%" or "0.1". Raises ValueError for other text."""
    text = text.strip()
    return float(text.removesuffix("%")) / 100 if text.endswith("%") else float(text)


@dataclass(frozen=True)
class Budget:
    """The fraction of the model's total in `unit` that 16-bit tensors may cost."""

    fraction: float = 0
    unit: BudgetUnit = "activations"

    @classmethod
    def parse(cls, budget: str | float) -> Self:
        """Parse 0.1, "10%" or "UNIT:10%". Raises InputError for anything else."""
        advice = "Write it as 10% or 0.1 of the activations, or as bytes:10%, macs:10% or tensors:10%."
        with wrap_as_input_error(f"`budget={budget!r}` is not understood", advice):
            unit, _, amount = str(budget).lower().rpartition(":")
            unit = unit.strip() or "activations"
            if unit not in get_args(BudgetUnit):
                raise ValueError(f"'{unit}' is no unit")
            fraction = parse_fraction(amount)
            if not 0 <= fraction <= 1:
                raise ValueError("it lies outside 0% to 100%")
        return cls(fraction, cast(BudgetUnit, unit))

    @property
    def covers_weights(self) -> bool:
        return self.unit != "activations"


class PrecisionCostModel:
    """The cost of widening tensors that have 8 bits in `baseline`. A tensor is an activation or a weight, by name.

    Each layer reads its inputs and constants once and writes its outputs once; a layer that only rearranges values
    moves no bytes. A layer's MACs are 16-bit if one of its operands is.
    """

    def __init__(
        self, graph: Graph, layers: Sequence[FusedLayer], profile: TargetProfile, baseline: QuantizationPlan
    ) -> None:
        device_layers = [layer for layer in layers if layer.stage == "device"]
        moving_layers = {layer for layer in device_layers if is_quantization_passthrough(graph, layer)}
        self.edges = TensorEdges(graph, device_layers, moving_layers)
        self.layer_weights: dict[FusedLayer, list[str]] = {}
        self._moved_values: dict[str, int] = {}
        self._layer_macs: dict[str, int] = {}
        # For each tensor, the names of the layers whose MACs are 16-bit if the tensor is.
        self._widened_layers: dict[str, list[str]] = {}
        for layer in device_layers:
            if layer not in moving_layers and layer.op != INPUT_OP:
                self._add_layer(graph, profile, layer)
        self.activations = {name for name, encoding in baseline.activations.items() if encoding.bits <= 8}
        weight_names = {name for names in self.layer_weights.values() for name in names}
        self.weights = {name for name in weight_names & baseline.constants.keys() if baseline.constants[name].bits <= 8}
        self._baseline_wide_layers = self._find_widened_layers(find_16_bit_tensors(baseline))
        encodings = baseline.activations | baseline.constants
        moved_bytes = sum(
            count * (max(encodings[name].bits // 8, 1) if name in encodings else _FLOAT_BYTES)
            for name, count in self._moved_values.items()
        )
        self.totals: dict[BudgetUnit, int] = {
            "activations": len(self.activations),
            "tensors": len(self.activations) + len(self.weights),
            "bytes": moved_bytes,
            "macs": sum(self._layer_macs.values()),
        }

    def _add_layer(self, graph: Graph, profile: TargetProfile, layer: FusedLayer) -> None:
        operands = (weight for node in layer.nodes for weight in op_traits.get_weight_operands(graph, node))
        self.layer_weights[layer] = [weight.name for weight in operands]
        constants = [name for node in layer.nodes for name in node.inputs if name in graph.constants]
        for name in filter(graph.is_float, dict.fromkeys([*layer.inputs, *constants, *layer.outputs])):
            is_table = layer.op == "Gather" and name in constants
            origin = self.edges.get_origin(name)
            value_count = graph.get_size(layer.output if is_table else name)
            self._moved_values[origin] = self._moved_values.get(origin, 0) + value_count
        self._layer_macs[layer.name] = sum(count_flops(graph, node) for node in layer.nodes) // 2
        products = (node for node in layer.nodes if count_flops(graph, node))
        names = [self.edges.get_origin(name) for node in products for name in node.inputs[:2]]
        names += self.layer_weights[layer]
        if layer.parts[0].op in profile.widening_ops:
            names += layer.outputs
        for name in names:
            self._widened_layers.setdefault(name, []).append(layer.name)

    def _find_widened_layers(self, tensors: Iterable[str]) -> set[str]:
        return {layer for name in tensors for layer in self._widened_layers.get(name, ())}

    def itemize_cost(self, tensors: Iterable[str], unit: BudgetUnit) -> dict[str, float]:
        """Return the fractions that 16 bits for `tensors` cost, by tensor or layer. Each key is paid for once."""
        names = [name for name in tensors if name in self.activations or name in self.weights]
        if unit == "macs":
            layers = self._find_widened_layers(names) - self._baseline_wide_layers
            amounts = {layer: self._layer_macs[layer] for layer in layers}
        elif unit == "bytes":
            amounts = {name: self._moved_values.get(name, 0) for name in names}
        else:
            amounts = {name: 1 for name in names if unit == "tensors" or name in self.activations}
        return {key: amount / max(self.totals[unit], 1) for key, amount in amounts.items()}

    def compute_cost(self, tensors: Iterable[str], unit: BudgetUnit) -> float:
        """Return the fraction of the total in `unit` that 16 bits for `tensors` cost."""
        return fsum(self.itemize_cost(tensors, unit).values())


def find_16_bit_tensors(plan: QuantizationPlan) -> set[str]:
    return {name for name, encoding in (plan.activations | plan.constants).items() if encoding.is_16_bit}
