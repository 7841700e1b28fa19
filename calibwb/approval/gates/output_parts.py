"""Gates on the parts and channels of an output, whose error a larger part would hide in the output's SQNR."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from calibwb.analysis.scoring import get_channel_axes, list_groupings, trace_outputs
from calibwb.approval.evidence import Evidence
from calibwb.approval.gates.coverage import LOST_SIGNAL_DB, MetricCoverage
from calibwb.approval.gates.verdicts import GateResult, evaluate_interval, pass_on_estimate
from calibwb.approval.policy import SignoffPolicy
from calibwb.metrics.confidence_intervals import ConfidenceInterval, compute_ratio_interval
from calibwb.metrics.output_error import get_signal_and_noise
from calibwb.metrics.output_parts import (
    MAX_HEAD_CHANNELS,
    SOURCE_GROUPING,
    ChannelTraits,
    Grouping,
    OutputStructure,
    format_slice,
)
from calibwb.metrics.scores import ChannelSums
from calibwb.metrics.sqnr import convert_to_decibels
from calibwb.metrics.tasks.base import ChannelRole

_FIX = "Return it as a separate output, or set the last layers to int16 or float with `overrides`."
# Channels differ in variance even in a good model, so one channel may lie this far below min_centred_db.
_HEAD_MARGIN_DB = 5
_VECTOR_MARGIN_DB = 10
# A probability with a smaller RMS is a class that does not occur, and rounding it to zero changes no decision.
_MIN_HEAD_PROBABILITY = 0.01
_MIN_VECTOR_PROBABILITY = 0.1
# A centred signal below this fraction of the energy is float32 rounding of a constant.
_CONSTANT_TOLERANCE = 1e-11
_MIN_ACTIVE_BLOCKS = 3
_MIN_SCALE_GROUP_FRACTION = 0.02
_MAX_INTERVAL_COUNT = 32


@dataclass(frozen=True)
class _Channels:
    """The channels of one grouping. `signal` and `noise` are [blocks, channels].

    `coverage` is the fraction of each channel's elements that the gated metric judges.
    """

    grouping: Grouping
    traits: ChannelTraits
    sums: ChannelSums
    signal: np.ndarray
    noise: np.ndarray
    coverage: np.ndarray

    @property
    def is_varying(self) -> np.ndarray:
        has_signal = self.signal.sum(axis=0) > _CONSTANT_TOLERANCE * self.sums.energy.sum(axis=0)
        return has_signal & ~self.traits.is_constant


@dataclass(frozen=True)
class _Candidate:
    """The channels `indices` of `channels`, measured together against `limit`."""

    channels: _Channels
    indices: np.ndarray
    limit: float

    def compute_interval(self) -> ConfidenceInterval:
        signal, noise = (sums[:, self.indices].sum(axis=1) for sums in (self.channels.signal, self.channels.noise))
        return compute_ratio_interval(signal, noise, convert_to_decibels)

    def format_slice(self) -> str:
        return format_slice(np.isin(self.channels.grouping.channels, self.indices))


def evaluate_part_gates(evidence: Evidence, policy: SignoffPolicy, coverage: MetricCoverage) -> Iterator[GateResult]:
    """Yield at most one gate an output for its worst part, and one for its worst channel."""
    if policy.min_centred_db is None:
        return
    graph = evidence.study.graph
    channel_axes = get_channel_axes(graph, evidence.task)
    for name, structure in trace_outputs(graph).items():
        if name not in evidence.outputs:
            continue
        if not evidence.output_scores.has_float_errors(name):
            continue
        channel_groups = _load_channels(evidence, name, structure, channel_axes[name], coverage.masks.get(name))
        if structure.has_parts:
            # A run without sums by source has only those along the channel axis.
            channels = next(
                (group for group in channel_groups if group.grouping.name == SOURCE_GROUPING), channel_groups[0]
            )
            yield from _evaluate_parts(evidence, name, structure, channels, policy.min_centred_db)
        definition = evidence.task.get_definition(name)
        role = definition.get_channel_role(structure.origins.shape)
        if evidence.is_task_assumed:
            role = "unknown"
        if role == "joint" and name in coverage.masks:
            continue
        if not definition.has_other_channel_axes(structure.origins.shape):
            channel_groups = channel_groups[:1]
        yield from _evaluate_channels(evidence, name, channel_groups, role, policy.min_centred_db, coverage.min_db)


def _load_channels(
    evidence: Evidence, name: str, structure: OutputStructure, axis: int | None, is_covered: np.ndarray | None
) -> list[_Channels]:
    """Return the groupings of the output `name` that the run has scored, the one along `axis` first."""
    scores = evidence.output_scores
    grouping = Grouping.from_axis(structure.origins.shape, axis)
    signal, noise = get_signal_and_noise(scores, evidence.task, name)
    candidates = [(grouping, scores.get_channel_sums(name), signal, noise)]
    for grouping in list_groupings(structure, evidence.task, name, axis):
        if sums := scores.get_group_sums(name, grouping.name):
            candidates.append((grouping, sums, sums.centred_signal, sums.noise))
    blocks = np.unique(evidence.blocks)
    return [
        _Channels(
            grouping,
            structure.get_traits(grouping),
            sums,
            signal[blocks],
            noise[blocks],
            _compute_coverage(grouping, is_covered),
        )
        for grouping, sums, signal, noise in candidates
        if signal.shape[1] == grouping.channel_count
    ]


def _compute_coverage(grouping: Grouping, is_covered: np.ndarray | None) -> np.ndarray:
    if is_covered is None:
        return np.zeros(grouping.channel_count)
    channels = grouping.channels.ravel()
    return np.bincount(channels, is_covered.ravel()) / np.bincount(channels)


def _evaluate_parts(
    evidence: Evidence, name: str, structure: OutputStructure, channels: _Channels, limit: float
) -> Iterator[GateResult]:
    is_covered = np.isin(channels.traits.parts, channels.traits.parts[channels.coverage > 0])
    parts = np.where(channels.is_varying & ~is_covered, channels.traits.parts, -1)
    candidates = [_Candidate(channels, np.flatnonzero(parts == part), limit) for part in np.unique(parts[parts >= 0])]
    if not candidates:
        return
    worst, result = _find_worst(evidence, f"Worst part of {name}", candidates, limit)
    part_name = structure.part_names[parts[worst.indices[0]]]
    yield _add_note(result, f"'{part_name}' at {worst.format_slice()}")


def _evaluate_channels(
    evidence: Evidence,
    name: str,
    channel_groups: list[_Channels],
    role: ChannelRole,
    output_limit: float,
    covered_limit: float,
) -> Iterator[GateResult]:
    candidates = []
    for channels in channel_groups:
        if channels.grouping.channel_count == 1:
            continue
        limits = _compute_limits(channels, role, output_limit)
        limits = np.where(channels.coverage > 0.5, np.minimum(limits, covered_limit), limits)
        with np.errstate(all="ignore"):
            excess = convert_to_decibels(channels.signal.sum(axis=0) / channels.noise.sum(axis=0)) - limits
        gated = np.flatnonzero(np.isfinite(limits))
        for index in gated[np.argsort(excess[gated])[:_MAX_INTERVAL_COUNT]]:
            candidates.append(_Candidate(channels, np.array([index]), float(limits[index])))
    if not candidates:
        return
    gate_name = f"Worst target of {name}" if role == "targets" else f"Least accurate channel of {name}"
    worst, result = _find_worst(evidence, gate_name, candidates, output_limit)
    yield _add_note(result, worst.format_slice())


def _compute_limits(channels: _Channels, role: ChannelRole, output_limit: float) -> np.ndarray:
    """Return the SQNR in dB that each channel must reach, which is minus infinity for an exempt one."""
    limits = np.full(channels.grouping.channel_count, -np.inf)
    counts = channels.sums.count.sum(axis=0)
    variance = channels.signal.sum(axis=0) / counts
    rms = np.sqrt(channels.sums.energy.sum(axis=0) / counts)
    active_block_counts = np.count_nonzero(channels.sums.energy, axis=0)
    is_measurable = channels.is_varying & (active_block_counts >= min(_MIN_ACTIVE_BLOCKS, len(channels.signal)))
    for part in np.unique(channels.traits.parts[is_measurable]):
        is_in_part = channels.traits.parts == part
        is_head = is_in_part.sum() <= MAX_HEAD_CHANNELS
        is_gated = is_in_part & is_measurable
        if role == "targets":
            limits[is_gated] = output_limit if is_head else output_limit - _HEAD_MARGIN_DB
            continue
        min_probability = _MIN_VECTOR_PROBABILITY
        if role == "joint":
            # The task metric covers the accuracy of class scores and embeddings.
            limit = min(output_limit, LOST_SIGNAL_DB)
            is_gated[is_gated] = ~_is_low_variance(variance[is_gated])
        elif is_head:
            limit = output_limit - _HEAD_MARGIN_DB
            min_probability = _MIN_HEAD_PROBABILITY
        else:
            limit = output_limit - _VECTOR_MARGIN_DB
            is_gated[is_gated] = ~_find_low_variance_tail(variance[is_gated])
        is_gated &= ~channels.traits.is_probability | (rms >= min_probability)
        limits[is_gated] = limit
    return limits


def _is_low_variance(variance: np.ndarray) -> np.ndarray:
    return variance < np.median(variance) / 10 ** (_VECTOR_MARGIN_DB / 10)


def _find_low_variance_tail(variance: np.ndarray) -> np.ndarray:
    """Mark the features of a long vector that carry little of its signal.

    Many channels that lie 20 dB below all the others are quantities in another unit, and are not marked.
    """
    is_low = _is_low_variance(variance)
    ascending = np.sort(variance)
    gap_indices = np.flatnonzero(ascending[1:] > 100 * ascending[:-1])
    if len(gap_indices) and gap_indices[-1] + 1 >= _MIN_SCALE_GROUP_FRACTION * len(variance):
        is_low &= variance > ascending[gap_indices[-1]]
    return is_low


def _find_worst(
    evidence: Evidence, gate_name: str, candidates: list[_Candidate], output_limit: float
) -> tuple[_Candidate, GateResult]:
    def evaluate_candidate(candidate: _Candidate) -> tuple[_Candidate, GateResult]:
        interval = candidate.compute_interval()
        result = evaluate_interval(gate_name, interval, "dB", candidate.limit, False, len(evidence.entries))
        return candidate, pass_on_estimate(result) if candidate.limit < output_limit else result

    def rank_result(pair: tuple[_Candidate, GateResult]) -> tuple[int, float]:
        result = pair[1]
        return ("fail", "inconclusive", "pass").index(result.verdict), result.value - result.limit

    return min(map(evaluate_candidate, candidates), key=rank_result)


def _add_note(result: GateResult, location: str) -> GateResult:
    return result.replace(note=f"{location}. {_FIX}" if result.verdict == "fail" else location)
