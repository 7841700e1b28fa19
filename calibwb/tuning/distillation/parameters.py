"""The constants that distillation trains, each as its initial value plus a change in units that suit it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from calibwb.graph import op_traits
from calibwb.graph.fusion import FusedLayer, get_bias_name
from calibwb.graph.ir import Arrays, Graph
from calibwb.graph.passes.canonicalize import reshape_for_broadcast
from calibwb.quantization.dtypes import INT8
from calibwb.quantization.qparams import compute_min_max
from calibwb.quantization.statistics import CalibrationStatistics, TensorStatistics
from calibwb.tuning.channel_groups import get_norm_constants

# A bias or a gain changes every position in the same direction, so its unit is a fraction of a rounding.
_BIAS_UNIT = 0.1
_GAIN_UNIT = 0.3


@dataclass(frozen=True)
class TrainedConstant:
    """The constant `name` is `initial + unit * change`, where `change` is trained.

    Adam moves every change at about the same rate, so `unit` is the amount that matters as much as one rounding.
    """

    name: str
    initial: np.ndarray
    unit: np.ndarray


def list_trained_constants(
    graph: Graph, layers: Sequence[FusedLayer], statistics: CalibrationStatistics
) -> Iterator[TrainedConstant]:
    """Yield the device's weights, biases and norm gains that have one consumer, in execution order."""
    constants = graph.constants
    for layer in layers:
        if layer.stage != "device" or layer.op == "Gather" or not statistics.has_tensor(layer.output):
            continue
        gain, bias = get_norm_constants(graph, layer) or ("", get_bias_name(graph, layer))
        weights = op_traits.get_weight_operands(graph, layer.nodes[0])
        units = {weight.name: _compute_weight_unit(constants[weight.name], weight.axis) for weight in weights}
        if gain:
            units[gain] = _GAIN_UNIT * constants[gain] / INT8.symmetric_limit
        if bias:
            units[bias] = _compute_bias_unit(constants[bias], statistics.get_tensor(layer.output))
        for name, unit in units.items():
            if len(graph.consumers[name]) == 1 and constants[name].dtype == np.float32 and np.isfinite(unit).all():
                yield TrainedConstant(name, constants[name], unit)


def _compute_weight_unit(weight: np.ndarray, axis: int | None) -> np.ndarray:
    """Return each output channel's scale, divided by the root of its input count."""
    if not weight.size:
        return np.zeros(())
    low, high = compute_min_max(weight, axis)
    scales = INT8.compute_scale(low, high, symmetric=True)
    units = np.asarray(scales * (scales.size / weight.size) ** 0.5)
    return units if axis is None else reshape_for_broadcast(units, axis, weight.ndim)


def _compute_bias_unit(bias: np.ndarray, output: TensorStatistics) -> np.ndarray:
    scales = INT8.compute_scale(output.lows, output.highs)
    return np.asarray(_BIAS_UNIT * (scales.reshape(bias.shape) if scales.size == bias.size else np.median(scales)))


class ConstantParameters:
    """The trained changes of some constants, and the tensors through which an executor reads their values."""

    def __init__(self, constants: Sequence[TrainedConstant], device: str) -> None:
        self._names = [constant.name for constant in constants]
        self._initial = [torch.from_numpy(constant.initial).to(device) for constant in constants]
        self._units = [torch.from_numpy(np.asarray(constant.unit, np.float32)).to(device) for constant in constants]
        self.changes = [torch.zeros(constant.initial.shape, device=device) for constant in constants]
        self.tensors = {
            name: initial.clone().requires_grad_() for name, initial in zip(self._names, self._initial, strict=True)
        }

    def pass_gradients_to_changes(self) -> None:
        for change, unit, tensor in zip(self.changes, self._units, self.tensors.values(), strict=True):
            if tensor.grad is not None:
                change.grad = tensor.grad.mul_(unit).contiguous()
                tensor.grad = None

    def set_changes(self, rate: float) -> None:
        """Set each change to `rate` times the sign of its gradient. A rate of 0 also drops the gradients."""
        for change in self.changes:
            if change.grad is not None:
                torch.mul(change.grad.sign().nan_to_num_(0), rate, out=change)
                change.grad = change.grad if rate else None
        self.update_tensors()

    @torch.no_grad()
    def update_tensors(self) -> None:
        for initial, unit, change, tensor in zip(
            self._initial, self._units, self.changes, self.tensors.values(), strict=True
        ):
            torch.addcmul(initial, unit, change, out=tensor)

    def get_arrays(self) -> Arrays:
        return {name: tensor.detach().cpu().numpy().copy() for name, tensor in self.tensors.items()}
