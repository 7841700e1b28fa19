"""The result of calibration: each tensor's histogram and per-channel range, and each output's energy."""

from dataclasses import dataclass

import numpy as np

from calibwb.metrics.accumulator import Accumulator, expand_sparse
from calibwb.metrics.histogram import BIN_COUNT

Range = tuple[float, float]

# A tensor occupies few of the bins, so its counts are sparse. A stored run has them as a dense vector.
_SPARSE_COUNTS = "sparse:counts:"
_DENSE_COUNTS = "sum:counts:"
_LOWS = "min:low:"
_HIGHS = "max:high:"
_ENERGY = "sum:energy:"
_SAMPLE_COUNT = "sum:samples"


@dataclass(frozen=True)
class TensorStatistics:
    """One tensor's counts in the bins of `histogram.EDGES`, and each channel's minimum and maximum."""

    counts: np.ndarray
    lows: np.ndarray
    highs: np.ndarray

    @property
    def range(self) -> Range:
        return float(self.lows.min()), float(self.highs.max())

    @property
    def channel_abs_max(self) -> np.ndarray:
        return np.asarray(np.maximum(-self.lows, self.highs))


@dataclass(frozen=True)
class CalibrationStatistics:
    """Typed access to the accumulator of a `CalibrationJob`."""

    accumulator: Accumulator

    def record_tensor(self, name: str, sparse_counts: np.ndarray, lows: np.ndarray, highs: np.ndarray) -> None:
        """Add a batch. The two rows of `sparse_counts` are bin indices and counts."""
        self.accumulator.update(_LOWS + name, lows)
        self.accumulator.update(_HIGHS + name, highs)
        self.accumulator.update(_SPARSE_COUNTS + name, sparse_counts)

    def record_outputs(self, energies: dict[str, float], sample_count: int) -> None:
        """Add each output's sum of squares over a batch of `sample_count` samples."""
        for name, energy in energies.items():
            self.accumulator.update(_ENERGY + name, energy)
        self.accumulator.update(_SAMPLE_COUNT, sample_count)

    def has_tensor(self, name: str) -> bool:
        return _LOWS + name in self.accumulator

    def get_tensor(self, name: str) -> TensorStatistics:
        counts = self.accumulator.arrays.get(_DENSE_COUNTS + name)
        if counts is None:
            counts = expand_sparse(self.accumulator[_SPARSE_COUNTS + name], BIN_COUNT)
        return TensorStatistics(counts, self.accumulator[_LOWS + name], self.accumulator[_HIGHS + name])

    def get_range(self, name: str) -> Range:
        """Return `get_tensor(name).range`, without expanding the histogram."""
        return float(self.accumulator[_LOWS + name].min()), float(self.accumulator[_HIGHS + name].max())

    def export_tensor(self, name: str) -> Accumulator:
        """Return the entries of the tensor `name` as a run stores them, with dense counts."""
        entries = self.accumulator.select_tensor(name)
        if _SPARSE_COUNTS + name in entries:
            entries.update(_DENSE_COUNTS + name, expand_sparse(entries.arrays.pop(_SPARSE_COUNTS + name), BIN_COUNT))
        return entries

    def list_tensors(self) -> list[str]:
        return [key.removeprefix(_LOWS) for key in self.accumulator.arrays if key.startswith(_LOWS)]

    def get_mean_energy(self, output: str) -> float:
        """Return the mean over the samples of an output's sum of squares."""
        return float(self.accumulator[_ENERGY + output] / self.accumulator[_SAMPLE_COUNT])

    def merge(self, other: "CalibrationStatistics") -> "CalibrationStatistics":
        """Return the statistics of both sets of samples. Neither operand changes."""
        return CalibrationStatistics(Accumulator(dict(self.accumulator.arrays)).merge(other.accumulator))
