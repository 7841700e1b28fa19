"""Build the quantization plan: each activation's encoding, or the reason why it stays float."""

import logging
from collections.abc import Sequence

import numpy as np

from calibwb.common.errors import InputError
from calibwb.graph import op_traits
from calibwb.graph.fusion import INPUT_OP, FusedLayer
from calibwb.graph.ir import Graph
from calibwb.profiles.schema import TargetProfile
from calibwb.quantization import float_exclusions
from calibwb.quantization.constant_planner import ConstantPlanner, require_wide_type
from calibwb.quantization.islands import TensorEdges, find_islands, resolve_integer_widths
from calibwb.quantization.plan import QuantizationPlan
from calibwb.quantization.qparams import FLOAT16, Encoding, compute_encoding
from calibwb.quantization.range_estimators import RANGE_ESTIMATORS
from calibwb.quantization.recipe import LayerOverride, QuantizationRecipe
from calibwb.quantization.statistics import CalibrationStatistics, Range

logger = logging.getLogger(__name__)

# A 16-bit integer tensor gets this multiple of its calibrated range, so that later data does not saturate.
WIDE_HEADROOM = 4
_PRODUCT_OPS = op_traits.CONVOLUTIONS | op_traits.RECURRENT | {"Gemm", "MatMul", "Einsum", "DeformConv"}
_UNBOUNDED = (-np.inf, np.inf)
_NO_OVERRIDE = LayerOverride(layers="")


def is_quantization_passthrough(graph: Graph, layer: FusedLayer) -> bool:
    """Return whether `layer` only selects values of one activation and keeps its scale, and so adds no error."""
    selects_activation = layer.op in op_traits.SELECTING and layer.nodes[0].inputs[0] not in graph.constants
    return selects_activation and not layer.requantizes


def list_calibrated_tensors(graph: Graph, layers: Sequence[FusedLayer]) -> list[str]:
    """Return the tensors that may get a range of their own."""
    return [
        name
        for layer in layers
        if layer.stage == "device" and not is_quantization_passthrough(graph, layer)
        for name in layer.outputs
        if graph.is_float(name) and graph.get_size(name)
    ]


def build_plan(
    graph: Graph,
    layers: Sequence[FusedLayer],
    profile: TargetProfile,
    recipe: QuantizationRecipe,
    statistics: CalibrationStatistics,
) -> QuantizationPlan:
    """Return how the compiler of `profile` quantizes `graph` under `recipe`."""
    if recipe.activations == "channel" and "channel_activations" not in profile.takes:
        raise InputError(f"{profile.title} has no per-channel activations. Use `activations='tensor'`.")
    device_layers = [layer for layer in layers if layer.stage == "device"]
    planner = _ActivationPlanner(graph, device_layers, profile, recipe, statistics)
    plan = planner.plan_activations()
    constant_planner = ConstantPlanner(graph, profile, recipe, plan, planner.island_layers)
    for layer in device_layers:
        constant_planner.plan_layer(layer, planner.get_override(layer))
    operators = (layer for layer in device_layers if layer.op != INPUT_OP and not layer.nodes[0].subgraphs)
    if not plan.constants and not any(layer.output in plan.activations for layer in operators):
        raise InputError(
            "Nothing was quantized, so there is no error to measure. If the network is inside an If, make the "
            "input that decides it constant with `collect(set={'NAME': 'VALUE'})`; otherwise keep fewer layers "
            "float. Tree ensembles and SVMs have no integer form."
        )
    return plan


class _ActivationPlanner:
    def __init__(
        self,
        graph: Graph,
        layers: list[FusedLayer],
        profile: TargetProfile,
        recipe: QuantizationRecipe,
        statistics: CalibrationStatistics,
    ) -> None:
        self.graph = graph
        self.layers = layers
        self.profile = profile
        self.recipe = recipe
        self.statistics = statistics
        self.plan = QuantizationPlan(rounding=profile.rounding)
        self.overrides = recipe.resolve_overrides(layers)
        if profile.wide_weights:
            self.overrides = {name: _widen_output_and_weights(override) for name, override in self.overrides.items()}
        self.float_reasons = float_exclusions.find_float_exclusions(graph, statistics)
        self.channel_axes = op_traits.infer_channel_axes(graph) if recipe.activations == "channel" else {}
        self.symmetric = profile.symmetric_activations if recipe.zero_point is None else not recipe.zero_point
        passthrough_layers = {layer for layer in layers if is_quantization_passthrough(graph, layer)}
        self.edges = TensorEdges(graph, layers, passthrough_layers)
        if profile.wide_weights_need_wide_activations:
            self._widen_around_wide_weights()
        self.island_layers: set[FusedLayer] = set()
        # With the placement "weighted" only these tensors are quantized. None stands for all tensors.
        self.placed_tensors: set[str] | None = None
        if (recipe.placement or profile.placement) == "weighted":
            self.placed_tensors = _find_product_operands(graph)

    def plan_activations(self) -> QuantizationPlan:
        for layer in self.layers:
            for name in filter(self.graph.is_float, layer.outputs):
                self._plan_tensor(layer, name)
        if self.profile.widening_ops:
            self._resolve_integer_widths()
        if self.profile.tied_scale:
            self._tie_scales()
        if self.profile.wide_islands and self.placed_tensors is None:
            self._widen_islands()
        for layer in reversed(self.layers):
            if layer.op in self.profile.narrowing_ops:
                self._narrow_inputs(layer)
        return self.plan

    def get_override(self, layer: FusedLayer) -> LayerOverride:
        return self.overrides.get(layer.name) or _NO_OVERRIDE

    def _widen_around_wide_weights(self) -> None:
        """Request 16 bits for the inputs and the output of each layer that has 16-bit weights."""
        for layer in self.layers:
            has_weights = any(op_traits.get_weight_operands(self.graph, node) for node in layer.nodes)
            if not (has_weights and self.get_override(layer).weight_bits):
                continue
            producers = (self.edges.producers.get(self.edges.get_origin(name)) for name in layer.inputs)
            for widened in (layer, *filter(None, producers)):
                if self.get_override(widened).precision != "float":
                    self.overrides[widened.name] = self.get_override(widened).replace(precision=16)

    def _plan_tensor(self, layer: FusedLayer, name: str) -> None:
        plan = self.plan
        override = self.get_override(layer)
        source = layer.nodes[0].get_input(0)
        if is_quantization_passthrough(self.graph, layer):
            if (origin := plan.moved.get(source, source)) in plan.activations:
                plan.moved[name] = origin
        elif override.precision == "float":
            plan.floats[name] = float_exclusions.OVERRIDDEN
        elif name in self.float_reasons:
            plan.floats[name] = self.float_reasons[name]
        elif not self.statistics.has_tensor(name):
            plan.floats[name] = float_exclusions.UNSIZED
        elif self.placed_tensors is not None and name not in self.placed_tensors:
            plan.floats[name] = float_exclusions.UNPLACED
        elif layer.op in self.profile.float_ops or self._is_float_output(layer, name):
            plan.activations[name] = FLOAT16
        elif self._shares_input_scale(layer) and (input_encoding := plan.get_encoding(source)):
            plan.activations[name] = input_encoding
        else:
            plan.activations[name] = self._compute_encoding(layer, name, override)

    def _shares_input_scale(self, layer: FusedLayer) -> bool:
        return layer.op in self.profile.shared_scale and self.get_override(layer) is _NO_OVERRIDE

    def _is_float_output(self, layer: FusedLayer, name: str) -> bool:
        return layer.op in self.profile.float_output_ops and not self.edges.consumers[name]

    def _get_sole_consumer(self, name: str) -> FusedLayer | None:
        consumers = self.edges.consumers[name]
        return consumers[0] if len(consumers) == 1 and name not in self.edges.device_outputs else None

    def _get_input_bounds(self, name: str) -> Range:
        """Return the interval outside which the sole consumer of tensor `name` saturates."""
        consumer = self._get_sole_consumer(name)
        return self.profile.input_bounds.get(consumer.parts[0].op, _UNBOUNDED) if consumer else _UNBOUNDED

    def _find_explicit_range(self, layer: FusedLayer, name: str, override: LayerOverride) -> Range | None:
        """Return the range that the override, the recipe or the profile sets, in that order of priority."""
        if override.range or override.method:
            return override.range
        if override.precision != 16 and name in self.recipe.ranges and not self.profile.clip_ops:
            return self.recipe.ranges[name]
        return self.profile.fixed_ranges.get(layer.parts[-1].op)

    def _compute_encoding(self, layer: FusedLayer, name: str, override: LayerOverride) -> Encoding:
        is_wide = override.precision == 16
        dtype = require_wide_type(self.profile, layer) if is_wide else self.profile.activation_type
        if explicit_range := self._find_explicit_range(layer, name, override):
            return compute_encoding(*explicit_range, dtype, self.symmetric)
        observed = self.statistics.get_tensor(name)
        # A compiler that imports no ranges calibrates a 16-bit tensor like any other.
        has_headroom = is_wide and "ranges" in self.profile.takes
        method = override.method or ("minmax" if has_headroom else self.recipe.method)
        low, high = RANGE_ESTIMATORS[method](observed, self.symmetric, self.recipe.percentile)
        if is_wide:
            headroom = WIDE_HEADROOM if has_headroom else 1
            symmetric = self.symmetric or self.profile.symmetric_wide
            return compute_encoding(low * headroom, high * headroom, dtype, symmetric)
        low, high = np.clip((low, high), *self._get_input_bounds(name)).tolist()
        if self.profile.can_fuse_clip(layer.op) and name in self.recipe.ranges:
            # A Clip node carries the tuned range to the compiler, so it can only narrow the calibrated range.
            low, high = np.clip((low, high), *self.recipe.ranges[name]).tolist()
        if self.channel_axes and observed.lows.size > 1 and name not in self.graph.outputs:
            lows = np.maximum(observed.lows, low)
            highs = np.minimum(observed.highs, high)
            return compute_encoding(lows, highs, dtype, self.symmetric, self.channel_axes[name])
        return compute_encoding(low, high, dtype, self.symmetric)

    def _resolve_integer_widths(self) -> None:
        """Change widths until the compiler computes and reads every 16-bit integer tensor at 16 bits."""
        activations = self.plan.activations
        requested = {name: encoding.bits for name, encoding in activations.items() if encoding.is_integer}
        for name, bits in resolve_integer_widths(self.edges, requested, self.profile.widening_ops).items():
            if bits != requested[name]:
                logger.debug("%s needs %d bits for '%s'", self.profile.name, bits, name)
                producer = self.edges.producers[name]
                override = self.get_override(producer).replace(precision=bits)
                activations[name] = self._compute_encoding(producer, name, override)

    def _widen_islands(self) -> None:
        """Give float16 to the tensors and weights that the compiler widens along with the requested tensors."""
        plan = self.plan
        requested = [name for name, encoding in plan.activations.items() if not encoding.is_integer]
        # A mask that enters the device needs no island, because 8 bits represent its two values.
        requested += [
            name
            for name, reason in plan.floats.items()
            if self.edges.producers[name].op != INPUT_OP or reason != float_exclusions.MASK
        ]
        islands = find_islands(self.graph, self.edges, requested, self.profile.compound_ops)
        plan.activations.update({name: FLOAT16 for name in plan.activations if name in islands.tensors})
        self.island_layers = islands.layers

    def _narrow_inputs(self, layer: FusedLayer) -> None:
        """Intersect the range of each 8-bit tensor that only `layer` reads with the range of its output."""
        activations = self.plan.activations
        if not self._is_per_tensor_8_bit(layer.output):
            return
        for name in map(self.edges.get_origin, layer.inputs):
            if self._is_per_tensor_8_bit(name) and self._get_sole_consumer(name):
                encoding = activations[name]
                low, high = np.clip(encoding.range, *activations[layer.output].range)
                activations[name] = compute_encoding(low, high, encoding.dtype, encoding.symmetric)

    def _is_per_tensor_8_bit(self, name: str) -> bool:
        encoding = self.plan.activations.get(name)
        return encoding is not None and encoding.is_8_bit and encoding.is_per_tensor

    def _tie_scales(self) -> None:
        """Give the inputs of each `tied_scale` op the range of its output, from the last op to the first.

        The range also reaches the tensors that `shared_scale` ops connect to an input. An input that has a fixed
        range, or that a later op has already tied, keeps its range, and the compiler requantizes it for the op.
        """
        activations = self.plan.activations
        # Each tensor that keeps the scale of another, mapped to the tensor that has the range.
        owners: dict[str, str] = {}
        for layer in filter(self._shares_input_scale, self.layers):
            source = self.edges.get_origin(layer.nodes[0].get_input(0))
            if self._is_per_tensor_8_bit(source) and self._is_per_tensor_8_bit(layer.output):
                owners[layer.output] = owners.get(source, source)
        tied: set[str] = set()
        for layer in reversed(self.layers):
            if layer.op not in self.profile.tied_scale or not self._is_per_tensor_8_bit(layer.output):
                continue
            sources = (owners.get(name, name) for name in map(self.edges.get_origin, layer.inputs))
            names = [
                name
                for name in sources
                if self._is_per_tensor_8_bit(name)
                and name not in tied
                and self.edges.producers[name].parts[-1].op not in self.profile.fixed_ranges
            ]
            names.append(layer.output)
            if layer.output in tied:
                encoding = activations[layer.output]
            else:
                lows, highs = zip(*(activations[name].range for name in names), strict=True)
                encoding = compute_encoding(min(lows), max(highs), self.profile.activation_type, self.symmetric)
            activations.update(dict.fromkeys(names, encoding))
            tied.update(names)
        activations.update({name: activations[owner] for name, owner in owners.items()})


def _find_product_operands(graph: Graph) -> set[str]:
    """Return the operands of convolutions and matrix products, and the tensors from which they are selected."""
    operands = [name for node in graph.nodes if node.op in _PRODUCT_OPS for name in node.inputs[:2]]
    selecting_nodes = graph.find_upstream_nodes(operands, lambda node: node.op in op_traits.SELECTING)
    return {*operands, *(node.inputs[0] for node in selecting_nodes)}


def _widen_output_and_weights(override: LayerOverride) -> LayerOverride:
    """Return `override` with 16 bits for both the output and the weights, if it asks for either."""
    if override.precision != "float" and 16 in (override.precision, override.weight_bits):
        return override.replace(precision=16, weight_bits=16)
    return override
