"""Preconditions for the measured errors to be valid. No policy disables these gates."""

from collections.abc import Iterator

import numpy as np

from calibwb.approval.evidence import Evidence
from calibwb.approval.gates.verdicts import GateResult, evaluate_count
from calibwb.common.formatting import format_name_list
from calibwb.metrics.scores import NON_FINITE_SUBSTITUTE
from calibwb.samples.leakage import measure_leakage

# Float32 results of equal inputs may differ by rounding between batch sizes.
LEAKAGE_GATE = "Held-out samples that copy calibration data"
_CONSTANT_TOLERANCE = 1e-6


def evaluate_validity_gates(evidence: Evidence) -> Iterator[GateResult]:
    scores = evidence.output_scores
    outputs = [name for name in evidence.outputs if name in evidence.input_dependent_tensors]
    float_outputs = list(filter(scores.has_float_errors, outputs))
    integer_outputs = [name for name in outputs if scores.get_agreement(name) is not None]

    non_finite = [f"'{name}' in {model}" for name in float_outputs if (model := _find_non_finite_model(evidence, name))]
    note = (
        f"NaN or infinity: {format_name_list(non_finite)}. For FP32, correct the model or its preprocessing; for INT8, "
        "leave the layers that overflow or divide by zero in float with `overrides`."
    )
    yield evaluate_count("Non-finite outputs", len(non_finite), "outputs", note)

    constant = _find_constant_outputs(evidence, float_outputs, integer_outputs)
    note = (
        f"The FP32 model returns the same {format_name_list(constant)} for every held-out sample, so its error is "
        "not measurable. Check the weights and the preprocessing, and hold out data that the model responds to."
    )
    yield evaluate_count("Constant FP32 outputs", len(constant), "outputs", note)

    unscored = [name for name in outputs if name not in (*float_outputs, *integer_outputs)]
    note = (
        f"Only tensors are compared, and not {format_name_list(unscored)}. Export the model with tensor outputs "
        "(no ZipMap)."
    )
    yield evaluate_count("Outputs without a gate", len(unscored), "outputs", note)
    yield _evaluate_leakage(evidence)


def _find_non_finite_model(evidence: Evidence, name: str) -> str | None:
    """Return "FP32" or "INT8" if that model's output `name` holds NaN or infinity."""
    scores = evidence.output_scores
    counts = scores.get_non_finite_counts(name)
    if counts is None:
        # A run without the counts has the kept outputs, and the error that a non-finite INT8 value left.
        pairs = scores.get_kept_outputs().values() if name == evidence.task.output else ()
        fp32_count = sum(int(np.count_nonzero(~np.isfinite(pair[0]))) for pair in pairs)
        counts = fp32_count, int(scores.get_max_error(name) > NON_FINITE_SUBSTITUTE / 2)
    fp32_count, int8_count = counts
    if fp32_count:
        return "FP32"
    return "INT8" if int8_count else None


def _find_constant_outputs(evidence: Evidence, float_outputs: list[str], integer_outputs: list[str]) -> list[str]:
    if len(evidence.distinct_indices) < 2:
        return []
    constant_floats = [name for name in float_outputs if _is_constant_float(evidence, name)]
    constant_integers = [name for name in integer_outputs if _is_constant_integer(evidence, name)]
    if len(constant_floats) + len(constant_integers) == len(float_outputs) + len(integer_outputs):
        return constant_floats + constant_integers
    # Beside outputs that vary, a constant integer is a count or a length.
    return constant_floats


def _is_constant_float(evidence: Evidence, name: str) -> bool:
    """Whether every sample has the same channel means, and the same energy around them."""
    sums = evidence.output_scores.get_channel_sums(name)
    tolerance = _CONSTANT_TOLERANCE**2 * sums.energy.sum()
    between_samples = sums.of_sample_means.sum() - np.vdot(sums.mean, sums.total.sum(axis=0))
    within_sample_norms = np.sqrt(evidence.output_scores.get_within_sample_energy(name))
    return bool(max(between_samples, within_sample_norms.var() * len(within_sample_norms)) <= tolerance)


def _is_constant_integer(evidence: Evidence, name: str) -> bool:
    scores = evidence.output_scores
    hashes = scores.get_fp32_hashes(name)
    if hashes is not None:
        return len(np.unique(hashes)) == 1
    pairs = scores.get_kept_outputs().values() if name == evidence.task.output else ()
    return len({pair[0].tobytes() for pair in pairs}) == 1


def _evaluate_leakage(evidence: Evidence) -> GateResult:
    study = evidence.study
    # Windows of one file are split by time, where a similar window is a repetition of the signal and no copy.
    is_split_by_time = evidence.task.span is not None and study.manifest.eval_data is None
    leakage = measure_leakage(study.calibration, study.holdout, evidence.task.time_axis, is_split_by_time)
    note = (
        f"{leakage.count} of {leakage.examined_count} examined held-out samples {leakage.relation} calibration "
        f"samples, such as {format_name_list(leakage.examples, 2)}. Split the data by recording, subject or "
        "time, and give the held-out part as `eval_data`."
    )
    return evaluate_count(LEAKAGE_GATE, leakage.count, "samples", note, leakage.limit)
