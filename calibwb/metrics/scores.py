"""Typed access to the output scores in an `Accumulator`. The keys and columns here are the format of scores.npz."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from calibwb.common.record import FrozenModel
from calibwb.metrics.accumulator import Accumulator

# The value that stands for a non-finite INT8 output or metric, so that sums stay finite.
NON_FINITE_SUBSTITUTE = 1e30


@dataclass(frozen=True)
class SampleBlocks:
    """The block index of each sample of a batch, and the block count of the whole data set."""

    indices: np.ndarray
    count: int


@dataclass(frozen=True)
class ChannelSums:
    """Sums over the samples of each block, each of shape [blocks, channels].

    `within_sample` is the FP32 energy around each sample's own mean, and `of_sample_means` the energy of those means.
    """

    noise: np.ndarray
    within_sample: np.ndarray
    total: np.ndarray
    of_sample_means: np.ndarray
    count: np.ndarray

    @classmethod
    def from_array(cls, array: np.ndarray) -> "ChannelSums":
        return cls(*array.transpose(1, 0, 2))

    def to_array(self) -> np.ndarray:
        return np.stack([self.noise, self.within_sample, self.total, self.of_sample_means, self.count], axis=1)

    @property
    def energy(self) -> np.ndarray:
        return self.within_sample + self.of_sample_means

    @property
    def mean(self) -> np.ndarray:
        """Each channel's FP32 mean over all samples."""
        return self.total.sum(axis=0) / np.maximum(self.count.sum(axis=0), 1)

    @property
    def centred_signal(self) -> np.ndarray:
        """The FP32 energy around `mean`."""
        return np.maximum(self.energy - 2 * self.mean * self.total + self.count * self.mean**2, 0)


@dataclass(frozen=True)
class ClassCounts:
    """Per class in `classes`: the predictions of each model, and the samples in which FP32 predicts it."""

    classes: np.ndarray
    fp32: np.ndarray
    int8: np.ndarray
    sample_count: np.ndarray


@dataclass(frozen=True)
class SampleStatistics:
    """Any number of `rows` a sample, in sample order. `sample_indices` holds the held-out index of each row."""

    rows: np.ndarray
    sample_indices: np.ndarray

    def compute_weighted_sum(self, sample_weights: np.ndarray) -> np.ndarray:
        """Return the sum of `rows`, each multiplied by the weight of its sample."""
        return np.tensordot(sample_weights[self.sample_indices], self.rows, axes=1)

    def repeat_rows(self, sample_weights: np.ndarray) -> np.ndarray:
        """Return `rows`, each as many times as the whole-number weight of its sample."""
        return np.repeat(self.rows, sample_weights[self.sample_indices].astype(np.intp), axis=0)

    def get_sample(self, index: int) -> np.ndarray:
        start, stop = np.searchsorted(self.sample_indices, [index, index + 1])
        return self.rows[start:stop]


class UserMetricSummary(FrozenModel):
    """A user's data-set metric. `bounds` is the interval of `loss`, in `unit`; `outputs` are those that it judges."""

    name: str
    title: str
    fp32: float
    int8: float
    loss: float
    bounds: tuple[float, float] | None
    block_count: int
    unit: str
    outputs: list[str]


@dataclass(frozen=True)
class OutputScores:
    """A getter returns None for an array that the run did not record. Rows are in sample order."""

    accumulator: Accumulator

    def _get_array(self, key: str) -> np.ndarray | None:
        return self.accumulator.arrays.get(key)

    def _get_rows(self, name: str) -> np.ndarray | None:
        return self.accumulator.get_rows(name) if f"rows:{name}" in self.accumulator else None

    def add_indices(self, indices: np.ndarray) -> None:
        self.accumulator.update("rows:index", indices)

    def count_samples(self) -> int:
        return len(self.accumulator["rows:index"])

    def get_indices(self) -> np.ndarray:
        return self.accumulator.get_rows("index")

    def create_unit_weights(self) -> np.ndarray:
        """Return a weight for each held-out index: 1 for a scored sample, and 0 for any other."""
        return np.bincount(self.get_indices()).astype(np.float64)

    def get_probe_errors(self) -> np.ndarray:
        """Return each sample's squared error over all outputs, which only a simulation records."""
        return self.accumulator.get_rows("error")

    # Float outputs

    def add_float_errors(
        self, output: str, by_sample: ChannelSums, blocks: SampleBlocks, cross: float, max_error: float
    ) -> None:
        self.accumulator.add_at(f"sum:blocks:{output}", blocks.indices, by_sample.to_array(), blocks.count)
        self.accumulator.update(f"sum:cross:{output}", cross)
        self.accumulator.update(f"max:miss:{output}", max_error)
        columns = [by_sample.noise.sum(axis=1), by_sample.within_sample.sum(axis=1)]
        self.accumulator.update(f"rows:noise:{output}", np.stack(columns, axis=1))

    def has_float_errors(self, output: str) -> bool:
        return f"sum:blocks:{output}" in self.accumulator

    def get_channel_sums(self, output: str) -> ChannelSums:
        return ChannelSums.from_array(self.accumulator[f"sum:blocks:{output}"])

    def get_cross_product(self, output: str) -> float:
        """Return the sum of FP32 value times error."""
        return float(self.accumulator[f"sum:cross:{output}"])

    def get_max_error(self, output: str) -> float:
        return float(self.accumulator[f"max:miss:{output}"])

    def get_sample_noise(self, output: str) -> np.ndarray:
        return self.accumulator.get_rows(f"noise:{output}")[:, 0]

    def get_within_sample_energy(self, output: str) -> np.ndarray:
        return self.accumulator.get_rows(f"noise:{output}")[:, 1]

    def add_group_sums(self, output: str, grouping: str, by_sample: ChannelSums, blocks: SampleBlocks) -> None:
        self.accumulator.add_at(f"sum:groups-{grouping}:{output}", blocks.indices, by_sample.to_array(), blocks.count)

    def get_group_sums(self, output: str, grouping: str) -> ChannelSums | None:
        array = self._get_array(f"sum:groups-{grouping}:{output}")
        return None if array is None else ChannelSums.from_array(array)

    def add_non_finite_counts(self, output: str, fp32_count: int, int8_count: int) -> None:
        self.accumulator.update(f"sum:non-finite:{output}", [fp32_count, int8_count])

    def get_non_finite_counts(self, output: str) -> tuple[int, int] | None:
        """Return the number of NaN or infinite values in FP32 and in INT8."""
        counts = self._get_array(f"sum:non-finite:{output}")
        return None if counts is None else (int(counts[0]), int(counts[1]))

    # Integer outputs

    def add_agreement(self, output: str, equal_fractions: list[float], fp32_hashes: list[int]) -> None:
        self.accumulator.update(f"rows:same:{output}", equal_fractions)
        self.accumulator.update(f"rows:hash:{output}", np.array(fp32_hashes, np.uint64))

    def get_agreement(self, output: str) -> np.ndarray | None:
        """Return the fraction of each sample's values that equal FP32's."""
        return self._get_rows(f"same:{output}")

    def get_fp32_hashes(self, output: str) -> np.ndarray | None:
        return self._get_rows(f"hash:{output}")

    # The task's output

    def add_metric(self, metric: str, fp32: np.ndarray, int8: np.ndarray) -> None:
        self.accumulator.update(f"rows:metric:{metric}", np.stack([fp32, int8], axis=1).astype(np.float64))

    def get_metric(self, metric: str) -> np.ndarray | None:
        """Return [samples, 2] of FP32's and INT8's values."""
        return self._get_rows(f"metric:{metric}")

    def add_statistics(self, name: str, indices: np.ndarray, samples: Sequence[np.ndarray]) -> None:
        """Add one array for each sample of `indices`. The arrays may differ in the length of their first axis only."""
        self.accumulator.update(f"rows:statistics:{name}", np.concatenate(samples))
        sample_indices = np.repeat(indices, [len(rows) for rows in samples]).astype(np.int32)
        self.accumulator.update(f"rows:statistics-index:{name}", sample_indices)

    def get_statistics(self, name: str) -> SampleStatistics | None:
        sample_indices = self._get_array(f"rows:statistics-index:{name}")
        if sample_indices is None:
            return None
        order = np.argsort(sample_indices, kind="stable")
        return SampleStatistics(self.accumulator[f"rows:statistics:{name}"][order], sample_indices[order])

    def set_user_summary(self, summary: UserMetricSummary) -> None:
        """Store `summary`, which does not merge: the accumulator must hold every sample."""
        self.accumulator.arrays["final:user-metric"] = np.array(summary.model_dump_json())

    def get_user_summary(self) -> UserMetricSummary | None:
        text = self._get_array("final:user-metric")
        return None if text is None else UserMetricSummary.model_validate_json(text.item())

    def add_label_errors(self, errors: np.ndarray) -> None:
        """Add FP32's absolute errors against the labels, as [samples, ...]. NaN counts as 0."""
        self.accumulator.update("sum:label-errors", np.nansum(errors, axis=0, dtype=np.float64))

    def get_label_errors(self) -> np.ndarray | None:
        return self._get_array("sum:label-errors")

    def add_kept_outputs(self, indices: np.ndarray, fp32: np.ndarray, int8: np.ndarray) -> None:
        self.accumulator.update("rows:kept", indices)
        self.accumulator.update("rows:kept-outputs", np.stack([fp32, int8], axis=1))

    def get_kept_outputs(self) -> dict[int, np.ndarray]:
        """Return the stacked FP32 and INT8 outputs of the stored samples, by sample index."""
        if "rows:kept" not in self.accumulator:
            return {}
        return dict(zip(self.accumulator["rows:kept"].tolist(), self.accumulator["rows:kept-outputs"], strict=True))

    def add_prediction_sketches(self, sketches: np.ndarray) -> None:
        self.accumulator.update("rows:prediction-sketch", sketches.astype(np.float32))

    def get_prediction_sketches(self) -> np.ndarray | None:
        """Return [samples, positions] of FP32's predictions at a fixed subset of positions."""
        return self._get_rows("prediction-sketch")

    def add_predicted_classes(self, fp32: np.ndarray, int8: np.ndarray) -> None:
        self.accumulator.update("rows:labels", np.stack([fp32, int8], axis=1))

    def get_predicted_classes(self) -> np.ndarray | None:
        """Return [samples, 2] of FP32's and INT8's class at the first position."""
        return self._get_rows("labels")

    def add_class_histograms(self, fp32: np.ndarray, int8: np.ndarray) -> None:
        """Add the number of positions of each class, given as [samples, classes]."""
        self.accumulator.update("sum:classes", np.stack([fp32.sum(axis=0), int8.sum(axis=0), (fp32 > 0).sum(axis=0)]))

    def get_class_counts(self) -> ClassCounts | None:
        counts = self._get_array("sum:classes")
        return None if counts is None else ClassCounts(np.arange(counts.shape[1]), *counts)

    def add_overlaps(self, overlaps: np.ndarray) -> None:
        self.accumulator.update("sum:overlaps", overlaps)

    def get_overlaps(self) -> np.ndarray | None:
        """Return [FP32 and INT8, intersection and union, classes], in pixels."""
        return self._get_array("sum:overlaps")


def filter_finite_rows(rows: np.ndarray) -> np.ndarray:
    """Keep the metric rows where FP32 has a value. A value that only INT8 lacks becomes a very large one."""
    return replace_non_finite(rows[np.isfinite(rows[:, 0])])


def replace_non_finite(array: np.ndarray) -> np.ndarray:
    return np.nan_to_num(array, nan=NON_FINITE_SUBSTITUTE, posinf=NON_FINITE_SUBSTITUTE, neginf=-NON_FINITE_SUBSTITUTE)
