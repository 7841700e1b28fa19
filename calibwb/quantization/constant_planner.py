"""Add the encodings of weights, biases and other constants to a plan whose activations are final."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from calibwb.common.errors import InputError
from calibwb.graph import op_traits
from calibwb.graph.fusion import FusedLayer, get_bias_name
from calibwb.graph.ir import Graph, Node
from calibwb.profiles.schema import TargetProfile
from calibwb.quantization.dtypes import get_dtype
from calibwb.quantization.plan import QuantizationPlan
from calibwb.quantization.qparams import FLOAT16, Encoding, compute_encoding, compute_min_max
from calibwb.quantization.recipe import LayerOverride, QuantizationRecipe

# Half of the int32 range. The other half is for the products that the accumulator adds to the bias.
_BIAS_LIMIT = 2**30
_CONSTANT_OPERAND_OPS = ("Add", "Sub", "Mul", "Concat", "Max", "Min")


def require_wide_type(profile: TargetProfile, layer: FusedLayer) -> str:
    """Return the 16-bit type of `profile`, or raise InputError for `layer` if it has none."""
    if not profile.wide_type:
        raise InputError(f"{profile.title} has no 16-bit type for '{layer.name}'. Use float, or another target.")
    return profile.wide_type


@dataclass(frozen=True)
class ConstantPlanner:
    """Fills `plan.constants`. The weights of `island_layers` are float16."""

    graph: Graph
    profile: TargetProfile
    recipe: QuantizationRecipe
    plan: QuantizationPlan
    island_layers: set[FusedLayer]

    @property
    def quantizes_all_tensors(self) -> bool:
        return (self.recipe.placement or self.profile.placement) == "all"

    def plan_layer(self, layer: FusedLayer, override: LayerOverride) -> None:
        if override.precision == "float":
            return
        for node in layer.nodes:
            self._plan_weights(layer, node, override)
        output_encoding = self.plan.activations.get(layer.output)
        if not output_encoding or layer in self.island_layers:
            return
        first_op = layer.parts[0].op
        has_narrow_operands = first_op in _CONSTANT_OPERAND_OPS and first_op not in self.profile.wide_operand_ops
        if has_narrow_operands and self.quantizes_all_tensors:
            self._plan_operands(layer.nodes[0].inputs, output_encoding)
        if layer.op in self.profile.quantized_parameter_ops:
            self._plan_operands([name for node in layer.nodes for name in node.inputs], output_encoding)

    def _plan_weights(self, layer: FusedLayer, node: Node, override: LayerOverride) -> None:
        profile = self.profile
        if node.op == "Gather" and (not self.quantizes_all_tensors or node.op in profile.wide_operand_ops):
            return
        recipe = self.recipe
        is_per_channel = recipe.weights == "channel" if recipe.weights else node.op in profile.per_channel_weights
        for weight in op_traits.get_weight_operands(self.graph, node):
            array = self.graph.constants[weight.name]
            if not array.size:
                continue
            axis = weight.axis if is_per_channel else None
            low, high = compute_min_max(array, axis)
            if not np.isfinite([low, high]).all():
                continue
            if layer in self.island_layers:
                encoding = FLOAT16
            elif override.weight_bits:
                signed_type = require_wide_type(profile, layer).removeprefix("u")
                headroom = get_dtype("int16").symmetric_limit / profile.wide_weight_limit
                encoding = compute_encoding(low * headroom, high * headroom, signed_type, True, axis)
            else:
                encoding = compute_encoding(low, high, "int8", profile.symmetric_weights, axis, recipe.weight_bits)
            self.plan.constants[weight.name] = encoding
            if node is layer.nodes[0] and profile.bias_bits and (bias_name := get_bias_name(self.graph, layer)):
                self._plan_bias(bias_name, weight)

    def _plan_bias(self, name: str, weight: op_traits.WeightOperand) -> None:
        """Give the bias the scale input_scale * weight_scale, raising weight_scale where int32 would overflow."""
        bias = self.graph.constants[name]
        input_encoding = self.plan.get_encoding(weight.data)
        weight_encoding = self.plan.constants[weight.name]
        if not input_encoding or not input_encoding.is_per_tensor:
            return
        if not (input_encoding.is_integer and weight_encoding.is_integer and np.isfinite(bias).all()):
            return
        # A grouped ConvTranspose repeats its scales for each group.
        largest_bias = np.abs(bias).reshape(-1, weight_encoding.scale.size).max(axis=0)
        minimum_scale = largest_bias / (input_encoding.scale * _BIAS_LIMIT)
        weight_scale = np.maximum(weight_encoding.scale, minimum_scale.reshape(weight_encoding.scale.shape))
        self.plan.constants[weight.name] = replace(weight_encoding, scale=np.asarray(weight_scale))
        bias_scale = np.asarray(np.float32(input_encoding.scale) * weight_scale.astype(np.float32), np.float64)
        axis = None
        if weight_encoding.axis is not None:
            bias_scale = np.tile(bias_scale, bias.size // weight_scale.size)
            axis = int(np.argmax(bias.shape))
        self.plan.constants[name] = Encoding("int32", bias_scale, np.zeros(bias_scale.shape, int), axis, True)

    def _plan_operands(self, names: Sequence[str], output_encoding: Encoding) -> None:
        """Give each float constant among `names`, except scalars, its own range in the dtype of `output_encoding`."""
        for name in names:
            array = self.graph.constants.get(name)
            if array is not None and array.dtype.kind == "f" and array.size > 1 and np.isfinite(array).all():
                self.plan.constants[name] = compute_encoding(
                    array.min(), array.max(), output_encoding.dtype, output_encoding.symmetric
                )
