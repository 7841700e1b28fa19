"""Dense layers and convolutions in integers, for inputs that are already quantized.

The int32 accumulation is exact, as on an NPU, and takes a quarter of the time of the same product in floats.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from calibwb.engine.kernel_builder import Kernel, Values
from calibwb.engine.ops.sliding_window import get_window_geometry, to_channels_last
from calibwb.graph import op_traits
from calibwb.graph.fusion import FusedLayer, get_bias_name
from calibwb.graph.ir import Graph

# Quantizing an input pays off only if each element meets this many weights, in dot products of this length.
_MIN_WEIGHTS_PER_INPUT = 256
_MIN_REDUCTION_SIZE = 32
# A longer dot product could overflow int32.
_MAX_REDUCTION_SIZE = 2**16
# The trailing arguments of oneDNN's ops: output scale, zero point and dtype, and no fused post-op.
_FLOAT_OUTPUT_ARGUMENTS = 1.0, 0, torch.float32, "none", list[float](), ""


@dataclass(frozen=True)
class Int8KernelParams:
    """An input is `scale * (q - zero_point)` with q in uint8. A weight is an int8 times its channel's scale."""

    scale: float
    zero_point: int
    weight_scales: np.ndarray

    def quantize_input(self, x: Tensor) -> Tensor:
        """Return the uint8 codes of `x`, which must already be fake-quantized with these parameters."""
        return torch.add(torch.tensor(self.zero_point + 0.5), x, alpha=1 / self.scale).to(torch.uint8)


def has_exact_int8_products() -> bool:
    """Return whether the CPU has VNNI. Without it, x86 adds pairs of int8 products in int16, which saturates."""
    capabilities = torch.cpu.get_capabilities()
    return torch.backends.mkldnn.is_available() and any(map(capabilities.get, ("avx512_vnni", "avx_vnni")))


def build_int8_kernel(
    graph: Graph, layer: FusedLayer, weight: op_traits.WeightOperand, params: Int8KernelParams
) -> Kernel | None:
    """Return an integer kernel for the layer's first pattern, or None if it is unsupported or too small to gain."""
    node = layer.nodes[0]
    output = layer.parts[0].nodes[-1].output
    bias_name = get_bias_name(graph, layer)
    if weight.axis is None or (node.get_input(2) and not bias_name) or not graph.get_shape(weight.data):
        return None
    weights = torch.from_numpy(graph.constants[weight.name]).movedim(weight.axis, 0)
    weights_per_input = len(weights) * math.prod(weights.shape[2:]) // node.attrs.get("group", 1)
    if (
        weights_per_input < _MIN_WEIGHTS_PER_INPUT
        or not _MIN_REDUCTION_SIZE <= weights[0].numel() <= _MAX_REDUCTION_SIZE
    ):
        return None
    bias = torch.from_numpy(graph.constants[bias_name]).reshape(-1).expand(len(weights)) if bias_name else None
    has_default_attrs = not node.attrs.get("transA") and node.attrs.get("alpha", 1) == node.attrs.get("beta", 1) == 1
    if layer.parts[0].op == "Linear" and has_default_attrs:
        compute_output = _PackedInt8Op(weights, bias, params).run_linear
    elif node.op == "Conv" and weights.ndim == 4:
        strides, dilations, pads_begin, pads_end = get_window_geometry(
            graph.get_shape(weight.data), weights.shape[2:], node.attrs
        )
        if pads_begin != pads_end:
            return None
        compute_output = _PackedInt8Op(
            weights, bias, params, (strides, pads_begin, dilations, node.attrs.get("group", 1))
        ).run_conv
    else:
        return None

    def run_kernel(values: Values) -> None:
        values[output] = compute_output(params.quantize_input(values[weight.data]))

    return run_kernel


class _PackedInt8Op:
    """A oneDNN integer op. Its weights are packed on first use, which spreads the packing over the worker threads."""

    def __init__(
        self, weights: Tensor, bias: Tensor | None, params: Int8KernelParams, geometry: tuple[Any, ...] = ()
    ) -> None:
        self._weights = weights
        self._input_qparams = params.scale, params.zero_point
        self._geometry = geometry
        self._weight_scales = (
            torch.from_numpy(params.weight_scales.astype(np.float32)).expand(len(weights)).contiguous()
        )
        zero_points = torch.zeros(len(weights), dtype=torch.int64)
        self._weight_arguments = self._weight_scales, zero_points, None if bias is None else bias.contiguous()
        self._packed: Tensor | None = None

    def _quantize_weights(self) -> Tensor:
        scales = self._weight_scales.reshape(-1, *[1] * (self._weights.ndim - 1))
        return (self._weights / scales).round_().to(torch.int8).contiguous()

    def run_linear(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, x.shape[-1]).contiguous()
        if self._packed is None:
            self._packed = torch.ops.onednn.qlinear_prepack(self._quantize_weights(), rows.shape)
        y = torch.ops.onednn.qlinear_pointwise(
            rows, *self._input_qparams, self._packed, *self._weight_arguments, *_FLOAT_OUTPUT_ARGUMENTS
        )
        return y.view(*x.shape[:-1], -1)

    def run_conv(self, x: Tensor) -> Tensor:
        images = to_channels_last(x.flatten(0, 1))
        if self._packed is None:
            self._packed = torch.ops.onednn.qconv_prepack(
                self._quantize_weights(), self._weight_scales, *self._input_qparams, *self._geometry, images.shape
            )
        y = torch.ops.onednn.qconv_pointwise(
            images,
            *self._input_qparams,
            self._packed,
            *self._weight_arguments,
            *self._geometry,
            *_FLOAT_OUTPUT_ARGUMENTS,
        )
        return y.unflatten(0, x.shape[:2])
