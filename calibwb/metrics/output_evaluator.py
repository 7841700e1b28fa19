"""Score a model's outputs against FP32 and the labels. A simulation and a real device go through the same code."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import xxhash

from calibwb.graph.ir import Arrays
from calibwb.graph.set_outputs import SetGroup
from calibwb.metrics.accumulator import Accumulator
from calibwb.metrics.output_parts import Grouping
from calibwb.metrics.scores import ChannelSums, OutputScores, SampleBlocks, replace_non_finite
from calibwb.metrics.set_matching import match_sets
from calibwb.metrics.tasks.base import DatasetMetric, SampleEntry, TaskBatch, UserMetric, sketch_positions
from calibwb.metrics.tasks.registry import TaskSpec
from calibwb.metrics.user_metric import score_user_metric, summarize_dataset_metric


@dataclass(frozen=True)
class OutputEvaluator:
    """Accumulates batches of outputs in `OutputScores`.

    Attributes:
        channel_axes: The channel axis of every output, by name.
        groupings: Further partitions of an output into channels, by name.
        blocks: Each sample's block index. Samples in one block may be dependent.
        stored_indices: The indices of the samples whose task output is stored.
        entries: The metadata of the scored samples, by index.
        set_groups: The outputs whose rows are matched before they are compared.
    """

    task: TaskSpec
    channel_axes: dict[str, int | None]
    groupings: dict[str, list[Grouping]]
    blocks: np.ndarray
    stored_indices: frozenset[int]
    metric: UserMetric | None = None
    entries: Sequence[SampleEntry] | Mapping[int, SampleEntry] = ()
    cache_directory: Path | None = None
    set_groups: Sequence[SetGroup] = ()

    @cached_property
    def _block_count(self) -> int:
        return int(self.blocks.max()) + 1

    def update(
        self,
        accumulator: Accumulator,
        indices: np.ndarray,
        reference: Arrays,
        actual: Arrays,
        truths: Sequence[np.ndarray | None],
        frames: np.ndarray,
    ) -> None:
        """Add the samples `indices`, with the FP32 outputs `reference` and the INT8 outputs `actual`."""
        scores = OutputScores(accumulator)
        scores.add_indices(indices)
        matched_fp32, matched_int8 = match_sets(self.set_groups, reference, actual)
        for name in self.channel_axes.keys() & reference.keys() & actual.keys():
            fp32 = matched_fp32.get(name, reference[name])
            int8 = matched_int8.get(name, actual[name])
            if fp32.dtype.kind == "f":
                self._score_float_output(scores, indices, name, fp32, int8)
            else:
                fractions = [_compute_agreement(*pair) for pair in zip(fp32, int8, strict=True)]
                hashes = [xxhash.xxh3_64_intdigest(sample.tobytes()) for sample in reference[name]]
                scores.add_agreement(name, fractions, hashes)
        if self.task.output in reference:
            labelled = [truth for truth in truths if truth is not None]
            is_stackable = len(labelled) == len(truths) and len({truth.shape for truth in labelled}) == 1
            # Labels refer to positions in the output, so only a comparison with FP32 uses the matched rows.
            is_matched = self.task.output in matched_int8 and not self.task.has_truth and bool(self.stored_indices)
            batch = TaskBatch(
                fp32=reference[self.task.output],
                int8=(matched_int8 if is_matched else actual)[self.task.output],
                truth=np.stack(labelled) if self.task.has_truth and is_stackable else None,
                frames=frames,
                indices=indices,
                fp32_outputs=reference,
                int8_outputs=actual,
                truths=truths,
                entries=[self.entries[index] for index in indices] if self.entries else [],
                cache_directory=self.cache_directory,
            )
            self._score_task_output(scores, indices, batch)
        if self.metric:
            score_user_metric(self.metric, scores, indices, reference, actual, truths)
            self.finalize(accumulator)

    def finalize(self, accumulator: Accumulator) -> None:
        """Compute a user's data-set metric once `accumulator` holds every sample. Call it after merging shards."""
        scores = OutputScores(accumulator)
        is_complete = scores.count_samples() == len(self.blocks)
        if is_complete and isinstance(self.metric, DatasetMetric) and scores.get_user_summary() is None:
            first_indices = np.unique(
                [self.entries[index].id for index in range(len(self.entries))], return_index=True
            )[1]
            is_distinct = np.isin(np.arange(len(self.blocks)), first_indices)
            scores.set_user_summary(summarize_dataset_metric(self.metric, scores, is_distinct, self.blocks))

    def _score_task_output(self, scores: OutputScores, indices: np.ndarray, batch: TaskBatch) -> None:
        definition = self.task.definition
        definition.score_batch(batch, scores)
        if self.stored_indices:
            is_stored = np.array([index in self.stored_indices for index in indices])
            scores.add_kept_outputs(indices[is_stored], batch.fp32[is_stored], batch.int8[is_stored])
        if definition.tests_label_dependence:
            scores.add_prediction_sketches(sketch_positions(definition.predict(batch.fp32)))

    def _score_float_output(
        self, scores: OutputScores, indices: np.ndarray, name: str, fp32: np.ndarray, int8: np.ndarray
    ) -> None:
        fp32_count, int8_count = (outputs.size - np.count_nonzero(np.isfinite(outputs)) for outputs in (fp32, int8))
        scores.add_non_finite_counts(name, int(fp32_count), int(int8_count))
        expected = fp32.astype(np.float64)
        actual = int8.astype(np.float64) if int8.shape == fp32.shape else np.zeros_like(expected)
        if fp32_count or int8_count:
            actual = np.where(np.isfinite(expected), replace_non_finite(actual), 0)
            expected = np.nan_to_num(expected, nan=0, posinf=0, neginf=0)
        error = actual - expected
        blocks = SampleBlocks(self.blocks[indices], self._block_count)
        by_sample = _sum_along_axis(expected, error, self.channel_axes[name])
        max_error = np.abs(error).max(initial=0)
        scores.add_float_errors(name, by_sample, blocks, float(np.vdot(expected, error)), max_error)
        for grouping in self.groupings.get(name, ()):
            scores.add_group_sums(name, grouping.name, _sum_by_grouping(expected, error, grouping), blocks)


def _sum_along_axis(expected: np.ndarray, error: np.ndarray, axis: int | None) -> ChannelSums:
    def move_channels_last(array: np.ndarray) -> np.ndarray:
        array = array[..., None] if axis is None else np.moveaxis(array, axis + 1, -1)
        return array.reshape(len(array), array[0].size // array.shape[-1], array.shape[-1])

    expected = move_channels_last(expected)
    error = move_channels_last(error)
    count = expected.shape[1]
    total = expected.sum(axis=1)
    centred = expected - total[:, None] / max(count, 1)
    return ChannelSums(
        noise=np.einsum("spc,spc->sc", error, error),
        within_sample=np.einsum("spc,spc->sc", centred, centred),
        total=total,
        of_sample_means=total**2 / max(count, 1),
        count=np.full(total.shape, float(count)),
    )


def _sum_by_grouping(expected: np.ndarray, error: np.ndarray, grouping: Grouping) -> ChannelSums:
    channels = grouping.channels.ravel().astype(np.intp)
    sample_count = len(expected)
    bin_indices = (np.arange(sample_count)[:, None] * grouping.channel_count + channels).ravel()

    def sum_channels(array: np.ndarray) -> np.ndarray:
        return np.bincount(bin_indices, array.ravel(), sample_count * grouping.channel_count).reshape(sample_count, -1)

    count = np.bincount(channels, minlength=grouping.channel_count)
    total = sum_channels(expected)
    of_sample_means = total**2 / count
    return ChannelSums(
        noise=sum_channels(error**2),
        within_sample=sum_channels(expected**2) - of_sample_means,
        total=total,
        of_sample_means=of_sample_means,
        count=np.broadcast_to(count, total.shape),
    )


def _compute_agreement(expected: np.ndarray, actual: np.ndarray) -> float:
    if expected.shape != actual.shape:
        return 0.0
    return float(1 - np.count_nonzero(expected != actual) / max(expected.size, 1))
