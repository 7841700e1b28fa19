"""Predict the output error that rounding causes, for each channel and token, so that a rewrite needs no trial run.

Rounding with scale `s` adds noise of variance `s**2 / 12` to each value. The squared gradient at the value, its
sensitivity, converts that variance into an error of the objective.
"""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from calibwb.graph import op_traits
from calibwb.graph.fusion import FusedLayer
from calibwb.graph.ir import Graph
from calibwb.metrics.accumulator import Accumulator
from calibwb.quantization.dtypes import INT8
from calibwb.quantization.plan import QuantizationPlan
from calibwb.quantization.simulator import FloatModel
from calibwb.quantization.statistics import CalibrationStatistics
from calibwb.quantization.tensor_reducers import reduce_per_channel
from calibwb.samples.sample_store import Batch
from calibwb.tuning.objective import TuningObjective

# Weight rounding with compensation removes about this share of the noise of rounding to nearest.
_COMPENSATED_WEIGHT_NOISE = 0.5
# This quantile of the growth of the channels' extremes, from the job's samples to all, is the margin for unseen data.
_MARGIN_QUANTILE = 0.9


@dataclass(frozen=True)
class AxisProfile:
    """The extremes and the summed sensitivity of each slice of a tensor along one axis."""

    lows: np.ndarray
    highs: np.ndarray
    sensitivities: np.ndarray
    symmetric: bool

    def select(self, indices: np.ndarray | slice) -> "AxisProfile":
        return AxisProfile(self.lows[indices], self.highs[indices], self.sensitivities[indices], self.symmetric)

    def scale(self, gains: np.ndarray) -> "AxisProfile":
        """Return the profile after each slice is multiplied by its gain, and its consumers divide by it."""
        return AxisProfile(self.lows * gains, self.highs * gains, self.sensitivities / gains**2, self.symmetric)

    def compute_scales(self) -> np.ndarray:
        """Return the 8-bit scale that each slice would have alone."""
        return np.asarray(INT8.compute_scale(self.lows, self.highs, self.symmetric))

    def compute_scale(self) -> float:
        return float(INT8.compute_scale(self.lows.min(), self.highs.max(), self.symmetric))

    def estimate_noise(self) -> float:
        return self.compute_scale() ** 2 / 12 * float(self.sensitivities.sum())


@dataclass
class NoiseProfileJob:
    """Record the sensitivity, energy and extremes of each channel, and of each token where channels are last."""

    reference: FloatModel
    objective: TuningObjective
    title: str = "Measuring each channel's sensitivity"
    gradients = True

    @property
    def graph(self) -> Graph:
        return self.reference.graph

    @cached_property
    def channel_axes(self) -> dict[str, int]:
        return op_traits.infer_channel_axes(self.graph)

    def measure(self, batch: Batch, accumulator: Accumulator) -> None:
        layers = (layer for layer in self.reference.layers if layer.stage == "device")
        names = [name for layer in layers for name in layer.outputs if self.graph.get_shape(name)]
        _, tensors, gradients = self.objective.compute_gradients(self.reference, batch, names)
        for name, tensor in tensors.items():
            x = tensor.detach()
            # Zero is always representable.
            squares = gradients.pop(name).square().mul_(x != 0).nan_to_num_(0, 0)
            axis = self.channel_axes[name]
            energies = reduce_per_channel(x.square(), axis, torch.sum) / (x.numel() // len(x) // x.shape[axis + 1])
            accumulator.update(f"sum:energies:{name}", energies.double().cpu().numpy())
            _record_axis(accumulator, f"channels:{name}", x, squares, axis)
            if x.ndim > 2 and axis == x.ndim - 2:
                _record_axis(accumulator, f"tokens:{name}", x, squares, axis - 1)
        accumulator.update("sum:samples", len(batch.indices))


def _record_axis(accumulator: Accumulator, key: str, x: Tensor, squares: Tensor, axis: int) -> None:
    accumulator.update(f"sum:{key}", reduce_per_channel(squares, axis, torch.sum).double().cpu().numpy())
    accumulator.update(f"min:{key}", reduce_per_channel(x, axis, torch.amin).clamp(max=0).double().cpu().numpy())
    accumulator.update(f"max:{key}", reduce_per_channel(x, axis, torch.amax).clamp(min=0).double().cpu().numpy())


@dataclass(frozen=True)
class NoiseModel:
    """The result of a `NoiseProfileJob` on some of the samples of `statistics`, for the tensors that `plan` rounds.

    The values of each of `tied_tensors` are rounded again to the same integers, so its noise counts only there.
    """

    graph: Graph
    plan: QuantizationPlan
    statistics: CalibrationStatistics
    accumulator: Accumulator
    tied_tensors: Collection[str]

    def get_channels(self, name: str, margin_quantile: float = _MARGIN_QUANTILE) -> AxisProfile | None:
        """Return the profile of a per-tensor 8-bit activation, with a margin for unseen data, or None for any other."""
        subset = self._get_profile("channels", name)
        if subset is None:
            return None
        tensor = self.statistics.get_tensor(name)
        lows = _add_margin(-subset.lows, np.maximum(-tensor.lows, 0), margin_quantile)
        highs = _add_margin(subset.highs, np.maximum(tensor.highs, 0), margin_quantile)
        return AxisProfile(-lows, highs, subset.sensitivities, subset.symmetric)

    def get_tokens(self, name: str) -> AxisProfile | None:
        """Return the profile along the second last axis of a per-tensor 8-bit activation whose channels are last."""
        return self._get_profile("tokens", name)

    def get_energies(self, name: str) -> np.ndarray | None:
        """Return each channel's mean square."""
        energies = self.accumulator.arrays.get(f"sum:energies:{name}")
        return None if energies is None else np.nan_to_num(energies / self.accumulator["sum:samples"], posinf=0)

    def get_weight_profile(self, layer: FusedLayer) -> "WeightProfile | None":
        """Return the profile of an ungrouped layer with per-channel 8-bit weights, or None for any other layer."""
        node = layer.nodes[0]
        weights = op_traits.get_weight_operands(self.graph, node) if node.op in ("Conv", "Gemm", "MatMul") else []
        encoding = self.plan.constants.get(weights[0].name) if weights else None
        if not encoding or not encoding.is_8_bit or encoding.axis is None or node.attrs.get("group", 1) > 1:
            return None
        rows = np.moveaxis(self.graph.constants[weights[0].name], encoding.axis, 0)
        energies = self.get_energies(weights[0].data)
        sensitivities = self.accumulator.arrays.get(f"sum:channels:{layer.output}")
        if energies is None or sensitivities is None or rows.shape[:2] != (len(sensitivities), len(energies)):
            return None
        return WeightProfile.from_rows(rows, encoding.scale, sensitivities, energies)

    def estimate_tensor_noise(self, name: str) -> float:
        channels = None if name in self.tied_tensors else self.get_channels(name)
        return channels.estimate_noise() if channels else 0

    @cached_property
    def activation_noise(self) -> float:
        return sum(map(self.estimate_tensor_noise, self.plan.activations))

    def _get_profile(self, axis_name: str, name: str) -> AxisProfile | None:
        encoding = self.plan.activations.get(name)
        key = f"{axis_name}:{name}"
        if not encoding or not encoding.is_8_bit or not encoding.is_per_tensor or f"sum:{key}" not in self.accumulator:
            return None
        lows, highs, sensitivities = (self.accumulator[f"{reduction}:{key}"] for reduction in ("min", "max", "sum"))
        return AxisProfile(lows, highs, sensitivities, encoding.symmetric)


@dataclass(frozen=True)
class WeightProfile:
    """A sample of a layer's output channels, from which the noise of its weights is estimated.

    Attributes:
        magnitudes: The largest weight magnitude for each sampled output channel and each input channel.
        factors: Converts each sampled channel's squared largest weight, times the input's energy, into noise.
        energies: Each input channel's mean square.
    """

    magnitudes: np.ndarray
    factors: np.ndarray
    energies: np.ndarray

    _MAX_ROWS = 64

    @classmethod
    def from_rows(
        cls, rows: np.ndarray, scales: np.ndarray, sensitivities: np.ndarray, energies: np.ndarray
    ) -> "WeightProfile":
        """Sample `rows`, of shape [outputs, inputs, kernel...], at even quantiles of their cumulative noise."""
        noise = scales**2 / 12 * sensitivities * rows[0, 0].size * (1 - _COMPENSATED_WEIGHT_NOISE)
        quantiles = (np.arange(cls._MAX_ROWS) + 0.5) / cls._MAX_ROWS * noise.sum()
        indices, counts = np.unique(np.searchsorted(np.cumsum(noise), quantiles), return_counts=True)
        magnitudes = np.abs(rows[indices]).reshape(len(indices), len(energies), -1).max(axis=2).astype(np.float64)
        factors = noise.sum() * counts / cls._MAX_ROWS / np.maximum(magnitudes.max(axis=1) ** 2, 1e-60)
        return cls(magnitudes, factors, energies)

    def estimate_noise(self, input_gains: np.ndarray) -> float:
        """Return the noise after each input channel is multiplied by its gain, and its weights are divided by it."""
        largest_weights = (self.magnitudes / input_gains).max(axis=1)
        return float(self.factors @ largest_weights**2 * (self.energies @ input_gains**2))


def _add_margin(subset_maxima: np.ndarray, maxima: np.ndarray, quantile: float) -> np.ndarray:
    """Raise each maximum by the growth of the channels in its half by magnitude, but not beyond the largest."""
    growth = np.maximum(maxima - subset_maxima, 0)
    is_small = maxima <= np.median(maxima)
    margin = np.quantile(growth, quantile)
    small_margin = min(np.quantile(growth[is_small], quantile), margin)
    return np.asarray(np.minimum(maxima + np.where(is_small, small_margin, margin), maxima.max()), float)
