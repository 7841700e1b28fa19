"""Histograms of each tensor in the FP32 and the quantized model, for the report and the dashboard."""

from dataclasses import InitVar, dataclass

import numpy as np
from torch import Tensor

from calibwb.analysis.job_results import HistogramResult, TensorHistogram
from calibwb.engine.kernel_builder import Values
from calibwb.graph.ir import Graph
from calibwb.metrics.accumulator import Accumulator
from calibwb.quantization.simulator import FakeQuantModel
from calibwb.quantization.statistics import CalibrationStatistics, Range
from calibwb.quantization.tensor_reducers import subsample_strided
from calibwb.samples.sample_store import Batch

_BIN_COUNT = 64


@dataclass
class HistogramJob:
    """Count values in equal bins over the calibrated range plus a margin. The end bins include values outside."""

    simulation: FakeQuantModel
    statistics: InitVar[CalibrationStatistics]
    title: str = "Computing histograms"

    def __post_init__(self, statistics: CalibrationStatistics) -> None:
        self.spans = {}
        for name in self.simulation.plan.activations:
            low, high = statistics.get_range(name)
            margin = (high - low) / 16 + 1e-3 * max(-low, high) or 1
            self.spans[name] = low - margin, high + margin

    @property
    def graph(self) -> Graph:
        return self.simulation.reference.graph

    def measure(self, batch: Batch, accumulator: Accumulator) -> None:
        result = HistogramResult(accumulator)

        def record_layer(index: int, expected: Values, actual: Values) -> None:
            # The output of a host layer is also that of the device's input layer, which quantizes it.
            if self.simulation.reference.layers[index].stage != "device":
                return
            for name in filter(self.spans.__contains__, expected):
                span = self.spans[name]
                counts = np.array([_count_values(x[name], span) for x in (expected, actual)], np.float32)
                result.record_tensor(name, TensorHistogram(counts, np.array(span)))

        self.simulation.run_lockstep(batch.inputs, after_quantization=record_layer)


def _count_values(x: Tensor, span: Range) -> np.ndarray:
    """Return the count in each bin. NaN counts as 0. `Tensor.histc` takes several times as long."""
    values = subsample_strided(x)[0].cpu().numpy() if x.numel() else np.zeros(0)
    low, high = span
    clamped = np.minimum(np.maximum(np.where(np.isnan(values), 0, values), low), high)
    bin_indices = ((clamped - low) / ((high - low) / _BIN_COUNT)).astype(np.intp)
    return np.bincount(np.minimum(bin_indices, _BIN_COUNT - 1), minlength=_BIN_COUNT)
