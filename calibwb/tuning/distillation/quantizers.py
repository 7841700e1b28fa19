"""Activation quantizers with gradients: straight through the rounding, and to the bounds of the range."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from calibwb.quantization.qparams import Encoding
from calibwb.quantization.simulator import FakeQuantModel
from calibwb.quantization.statistics import Range
from calibwb.quantization.tensor_reducers import flatten_in_memory_order
from calibwb.tuning.range_ties import RangeTie

# The gradient of a derived bound is shared among a batch's extremes in proportion to this power of their magnitude.
_EXTREME_SHARPNESS = 8


class _RoundToRange(torch.autograd.Function):
    """Per-tensor fake quantization to [low, high], with the gradients of LSQ (Esser et al., 2020)."""

    @staticmethod
    def forward(context: Any, x: Tensor, bounds: Tensor, bound_values: Range, encoding: Encoding) -> Tensor:
        """`bound_values` repeats `bounds`, because reading a GPU's tensor waits for all its kernels."""
        quant_dtype = encoding.quant_dtype
        min_integer, max_integer = encoding.limits
        low, high = bound_values
        scale = max(float(quant_dtype.compute_scale(low, high, encoding.symmetric)), 1e-30)
        zero_point = quant_dtype.symmetric_zero_point if encoding.symmetric else round(min_integer - low / scale)
        context.limits = min_integer - zero_point, max_integer - zero_point
        ratio = x * (1 / scale)
        integers = ratio.round().clamp_(*context.limits)
        # Rounding errors, in units of the scale. Beyond 0.5 a value is saturated.
        context.errors = torch.sub(integers, ratio, out=ratio)
        return integers.mul_(scale)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, Tensor, None, None]:
        errors = context.errors
        (gradient,) = gradients
        flat_errors = flatten_in_memory_order(errors)
        flat_gradient = flatten_in_memory_order(gradient, errors)
        min_integer, max_integer = context.limits
        saturation = torch.zeros(2, device=errors.device)
        if errors.numel() and (errors.is_cuda or max(map(abs, flat_errors.aminmax())) > 0.5):
            gradient = torch.ops.aten.hardtanh_backward(gradient, errors, -0.5001, 0.5001)
            inside = flatten_in_memory_order(gradient, errors)
            outside = flat_gradient - inside
            total = outside.sum()
            difference = outside.dot(flat_errors.sign())
            saturation = torch.stack([total + difference, total - difference]) / 2
            flat_gradient = inside
        rounding = flat_gradient.dot(flat_errors) / (max_integer - min_integer)
        return gradient, saturation + torch.stack([-rounding, rounding]), None, None


class TrainableQuantizers:
    """The quantizers of `simulation`. The per-tensor 8-bit ones in `names` have bounds with gradients.

    With `learns_ranges`, each such bound is its initial value times the exponential of a parameter. Otherwise the
    compiler derives it from the tensor's extremes, so its gradient passes to the extremes of each batch.
    """

    def __init__(
        self,
        simulation: FakeQuantModel,
        names: list[str],
        ties: dict[str, RangeTie],
        learns_ranges: bool,
    ) -> None:
        plan = simulation.plan
        device = simulation.reference.device
        self._plan = plan
        self._fixed = simulation.quantizers
        self._learns_ranges = learns_ranges
        self._names = names
        rows = {name: row for row, name in enumerate(names)}
        self._rows = {name: (row, 1.0) for name, row in rows.items()}
        self._rows |= {name: (rows[tie.root], tie.gain) for name, tie in ties.items() if tie.root in rows}
        ranges = np.array([plan.activations[name].range for name in names], np.float32).reshape(-1, 2)
        self._initial_bounds = torch.from_numpy(ranges).to(device)
        self.log_factors = torch.zeros_like(self._initial_bounds, requires_grad=learns_ranges)
        self._is_symmetric = torch.tensor([plan.activations[name].symmetric for name in names], device=device).bool()
        self._bounds: tuple[Tensor, ...] = ()
        self._bound_values: list[list[float]] = []

    def _compute_bounds(self) -> Tensor:
        symmetric_factors = self.log_factors.mean(1, keepdim=True)
        return (
            self._initial_bounds * torch.where(self._is_symmetric[:, None], symmetric_factors, self.log_factors).exp()
        )

    def start_step(self) -> None:
        bounds = self._compute_bounds()
        self._bounds = bounds.unbind()
        self._bound_values = bounds.tolist()

    def get_ranges(self) -> dict[str, Range]:
        return {
            name: (low, high) for name, (low, high) in zip(self._names, self._compute_bounds().tolist(), strict=True)
        }

    def fake_quantize(self, name: str, x: Any) -> Any:
        if name in self._rows:
            row, gain = self._rows[name]
            encoding = self._plan.activations[name]
            bounds = self._bounds[row] if gain == 1 else self._bounds[row] / gain
            if not self._learns_ranges and x.requires_grad and x.numel():
                bounds = _attach_to_extremes(bounds, x, encoding.symmetric)
            low, high = self._bound_values[row]
            return _RoundToRange.apply(x, bounds, (low / gain, high / gain), encoding)
        if name not in self._fixed:
            return x
        quantized = self._fixed[name](x.detach())
        return x + (quantized - x.detach()) if x.requires_grad else quantized


def _attach_to_extremes(bounds: Tensor, x: Tensor, symmetric: bool) -> Tensor:
    """Return `bounds`, with a gradient to each sample's minimum and maximum."""
    rows = x.reshape(len(x), -1)
    with torch.no_grad():
        indices = torch.stack([rows.argmin(1), rows.argmax(1)], 1)
    extremes = rows.gather(1, indices)
    shares = (extremes.detach() / bounds).nan_to_num(0, 0, 0).clamp(0, 2) ** _EXTREME_SHARPNESS
    totals = shares.sum() if symmetric else shares.sum(0)
    surrogate = ((extremes - extremes.detach()) * shares).sum(0) / totals.clamp(min=1e-30)
    return bounds + (surrogate - surrogate.flip(0) if symmetric else surrogate)
