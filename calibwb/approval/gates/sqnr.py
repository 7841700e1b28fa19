"""Gates on the centred SQNR of each float output."""

from collections.abc import Iterator

import numpy as np

from calibwb.approval.evidence import Evidence
from calibwb.approval.gates.coverage import MetricCoverage
from calibwb.approval.gates.verdicts import GateResult, evaluate_interval, pass_on_estimate
from calibwb.approval.policy import SignoffPolicy
from calibwb.metrics.confidence_intervals import ConfidenceInterval, compute_quantile_interval, compute_ratio_interval
from calibwb.metrics.output_error import get_sample_signal_and_noise, get_signal_and_noise
from calibwb.metrics.sqnr import convert_to_decibels


def evaluate_sqnr_gates(evidence: Evidence, policy: SignoffPolicy, coverage: MetricCoverage) -> Iterator[GateResult]:
    for name in filter(evidence.output_scores.has_float_errors, evidence.outputs):
        if name in evidence.input_dependent_tensors:
            yield from _evaluate_output(evidence, policy, coverage, name)


def _evaluate_output(
    evidence: Evidence, policy: SignoffPolicy, coverage: MetricCoverage, name: str
) -> Iterator[GateResult]:
    scores = evidence.output_scores
    sample_count = len(evidence.entries)
    signal, noise = (sums[np.unique(evidence.blocks)] for sums in get_signal_and_noise(scores, evidence.task, name))
    if policy.min_centred_db is not None:
        interval = compute_ratio_interval(signal.sum(axis=1), noise.sum(axis=1), convert_to_decibels)
        gate_name = f"Centred SQNR of {name}"
        if name not in coverage.masks:
            yield evaluate_interval(gate_name, interval, "dB", policy.min_centred_db, False, sample_count)
        elif np.isfinite(coverage.min_db):
            note = "The task metric judges this output, whose signal only must not be lost"
            yield pass_on_estimate(
                evaluate_interval(gate_name, interval, "dB", coverage.min_db, False, sample_count, note)
            )
    varying_channels = np.flatnonzero(signal.any(axis=0))
    if policy.min_channel_db is not None and len(varying_channels):
        intervals = {
            index: compute_ratio_interval(signal[:, index], noise[:, index], convert_to_decibels)
            for index in varying_channels
        }
        # Every channel must pass, so each bound is the lowest of its kind.
        value, low, high, block_count = np.min(list(intervals.values()), axis=0)
        interval = ConfidenceInterval(value, low, high, int(block_count))
        note = f"channel {min(intervals, key=intervals.__getitem__)} of {signal.shape[1]}"
        gate_name = f"Worst channel of {name}"
        yield evaluate_interval(gate_name, interval, "dB", policy.min_channel_db, False, sample_count, note)
    if policy.min_worst_samples_db is not None:
        with np.errstate(all="ignore"):
            sample_db = convert_to_decibels(np.divide(*get_sample_signal_and_noise(scores, evidence.task, name)))
        interval = compute_quantile_interval(sample_db, evidence.blocks, policy.worst_share)
        gate_name = f"Worst {policy.worst_share:.0%} of samples of {name}"
        yield evaluate_interval(gate_name, interval, "dB", policy.min_worst_samples_db, False, sample_count)
