"""Typed access to the accumulators of the error jobs. The keys and column orders here are those of a stored run."""

import math
from dataclasses import dataclass, replace

import numpy as np

from calibwb.metrics.accumulator import Accumulator
from calibwb.metrics.sqnr import compute_sqnr_db
from calibwb.quantization.statistics import Range


@dataclass(frozen=True)
class CumulativeLayerError:
    """Sums over one layer's FP32 output `x` and its `error` in the quantized model: x*x, x*error and error*error."""

    signal: float
    cross: float
    noise: float
    max_error: float


@dataclass(frozen=True)
class CumulativeErrorResult:
    """The result of a `CumulativeErrorJob`. Its accumulator also holds the output scores."""

    accumulator: Accumulator

    def record_outputs(self, signal: float, sample_errors: np.ndarray) -> None:
        self.accumulator.update("sum:signal", signal)
        self.accumulator.update("rows:error", sample_errors)

    def record_layers(self, signal: np.ndarray, cross: np.ndarray, noise: np.ndarray, max_error: np.ndarray) -> None:
        """Add a batch. Each argument has one value for each layer."""
        self.accumulator.update("sum:cumulative", np.stack([signal, cross, noise], axis=1).astype(np.float64))
        self.accumulator.update("max:cumulative", max_error)

    def get_sample_errors(self) -> np.ndarray:
        """Return each sample's weighted squared output error, in sample order."""
        return self.accumulator.get_rows("error")

    def compute_output_sqnr_db(self) -> float:
        return compute_sqnr_db(float(self.accumulator["sum:signal"]), self.get_sample_errors().sum())

    def get_layer(self, index: int) -> CumulativeLayerError:
        """Return the sums of the layer at `index`, with 0 for any that is not finite."""
        values = [*self.accumulator["sum:cumulative"][index].tolist(), self.accumulator["max:cumulative"][index].item()]
        return CumulativeLayerError(*(value if math.isfinite(value) else 0.0 for value in values))


@dataclass(frozen=True)
class ErrorContributions:
    """The squared output error that each layer causes in `total`, and through each of its three sources."""

    total: np.ndarray
    weights: np.ndarray
    rounding: np.ndarray
    clipping: np.ndarray

    @classmethod
    def from_matrix(cls, matrix: np.ndarray) -> "ErrorContributions":
        return cls(*matrix.T)

    @property
    def activations(self) -> np.ndarray:
        return np.asarray(self.rounding + self.clipping)

    def to_matrix(self) -> np.ndarray:
        """Return the stored form, with one row for each layer."""
        return np.stack([self.total, self.weights, self.rounding, self.clipping], axis=1)

    def divide_by(self, divisor: float) -> "ErrorContributions":
        return self.from_matrix(self.to_matrix() / divisor)

    def get_sources(self, index: int) -> dict[str, float]:
        return {"weights": self.weights[index], "rounding": self.rounding[index], "clipping": self.clipping[index]}

    def replace_totals(self, totals: dict[int, float]) -> "ErrorContributions":
        """Return a copy with measured `totals` by layer index. Each layer's largest source takes the difference."""
        sources = np.stack([self.weights, self.rounding, self.clipping])
        total = self.total.copy()
        for index, measured in totals.items():
            total[index] = measured
            column = sources[:, index]
            largest = column.argmax()
            if column.any():
                column[largest] = max(column[largest] + measured - column.sum(), column[largest] / 4)
        weights, rounding, clipping = sources
        return replace(self, total=total, weights=weights, rounding=rounding, clipping=clipping)


@dataclass(frozen=True)
class SensitivityResult:
    """The result of a `SensitivityJob`. Channel energies have shape [2, channels]: the signal's, then the error's."""

    accumulator: Accumulator

    def record_layers(
        self,
        contributions: ErrorContributions,
        clipped_counts: np.ndarray,
        value_counts: np.ndarray,
        upstream_of_fallback: list[bool],
    ) -> None:
        """Add a batch. Each argument has one value for each layer."""
        self.accumulator.update("max:blind", upstream_of_fallback)
        self.accumulator.update("sum:shares", contributions.to_matrix())
        self.accumulator.update("sum:clipped", np.stack([clipped_counts, value_counts], axis=1))

    def record_tensor(self, name: str, channel_energies: np.ndarray, observed: Range) -> None:
        low, high = observed
        self.accumulator.update(f"sum:channels:{name}", channel_energies)
        self.accumulator.update(f"max:reach:{name}", [-low, high])

    def record_weight_energies(self, name: str, channel_energies: np.ndarray) -> None:
        """Add the energies of the weights of the layer whose output is `name`."""
        self.accumulator.update(f"sum:weights:{name}", channel_energies)

    def get_contributions(self) -> ErrorContributions:
        """Return the first-order estimates, summed over the samples."""
        return ErrorContributions.from_matrix(self.accumulator["sum:shares"])

    def is_upstream_of_fallback(self, index: int) -> bool:
        """Whether the layer's gradient crosses a node that runs in ONNX Runtime, and so is approximate or missing."""
        return bool(self.accumulator["max:blind"][index])

    def get_clipped_fraction(self, index: int) -> float:
        clipped_count, value_count = self.accumulator["sum:clipped"][index]
        return float(clipped_count / max(value_count, 1))

    def get_observed_range(self, name: str) -> Range:
        negated_low, high = self.accumulator[f"max:reach:{name}"]
        return -negated_low, high

    def get_channel_energies(self, name: str) -> np.ndarray | None:
        return self.accumulator.arrays.get(f"sum:channels:{name}")

    def get_weight_energies(self, name: str) -> np.ndarray | None:
        return self.accumulator.arrays.get(f"sum:weights:{name}")


@dataclass(frozen=True)
class AblationResult:
    """The result of a `SingleLayerAblationJob`."""

    accumulator: Accumulator

    def record_errors(self, errors: np.ndarray) -> None:
        self.accumulator.update("sum:exact", errors)

    def get_errors(self) -> np.ndarray:
        """Return the output error with each layer alone quantized, summed over the samples; 0 if not measured."""
        return self.accumulator["sum:exact"]


@dataclass(frozen=True)
class TensorHistogram:
    """Equal bins over `span`. `counts` has shape [2, bins]: the FP32 model's, then the quantized model's."""

    counts: np.ndarray
    span: np.ndarray


@dataclass(frozen=True)
class HistogramResult:
    """The result of a `HistogramJob`."""

    accumulator: Accumulator

    def record_tensor(self, name: str, histogram: TensorHistogram) -> None:
        self.accumulator.update(f"sum:histogram:{name}", histogram.counts)
        self.accumulator.update(f"max:span:{name}", histogram.span)

    def get_tensor(self, name: str) -> TensorHistogram | None:
        if f"sum:histogram:{name}" not in self.accumulator:
            return None
        return TensorHistogram(self.accumulator[f"sum:histogram:{name}"], self.accumulator[f"max:span:{name}"])
