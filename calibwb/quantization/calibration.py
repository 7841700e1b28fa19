"""Calibration: one FP32 pass that collects the statistics of every range estimator."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from calibwb.graph import op_traits
from calibwb.graph.ir import Graph
from calibwb.metrics.accumulator import Accumulator
from calibwb.quantization.planner import list_calibrated_tensors
from calibwb.quantization.simulator import FloatModel
from calibwb.quantization.statistics import CalibrationStatistics
from calibwb.quantization.tensor_reducers import count_occupied_bins, reduce_per_channel, subsample_strided
from calibwb.samples.sample_store import Batch


@dataclass
class CalibrationJob:
    """Record each tensor's histogram and per-channel minimum and maximum, and each probe's energy."""

    reference: FloatModel
    title: str = "Calibrating"

    @property
    def graph(self) -> Graph:
        return self.reference.graph

    @cached_property
    def channel_axes(self) -> dict[str, int]:
        axes = op_traits.infer_channel_axes(self.graph)
        return {name: axes[name] for name in list_calibrated_tensors(self.graph, self.reference.layers)}

    def measure(self, batch: Batch, accumulator: Accumulator) -> None:
        statistics = CalibrationStatistics(accumulator)
        valid_fractions = [entry.filled for entry in batch.entries]

        def record_tensor(name: str, x: Any) -> Any:
            if name in self.channel_axes and x.numel():
                lows = reduce_per_channel(x, self.channel_axes[name], torch.amin).cpu().numpy()
                highs = reduce_per_channel(x, self.channel_axes[name], torch.amax).cpu().numpy()
                statistics.record_tensor(name, _count_values(x, valid_fractions), lows, highs)
            return x

        executor = self.reference.executor
        with torch.inference_mode():
            outputs = executor.run_layers(executor.load_inputs(batch.inputs), hook=record_tensor)
            energies = {
                name: float(outputs[name].nan_to_num(0, 0, 0).double().square().sum()) for name in self.reference.probes
            }
        statistics.record_outputs(energies, len(batch.entries))


def _count_values(x: Tensor, valid_fractions: list[float]) -> np.ndarray:
    """Return the histogram of `x` as two rows: bin indices and counts."""
    if min(valid_fractions) < 1:
        return np.array(count_occupied_bins(_remove_padding(x, valid_fractions)))
    values, stride = subsample_strided(x)
    bin_indices, counts = count_occupied_bins(values)
    return np.array([bin_indices, counts * stride])


def _remove_padding(x: Tensor, valid_fractions: list[float]) -> Tensor:
    """Return the flat values without the repeated rows that pad a fixed-size batch, which would bias a histogram."""
    pairs = zip(x, valid_fractions, strict=True)
    return torch.cat([sample.reshape(-1)[: round(sample.numel() * fraction)] for sample, fraction in pairs])
