"""Gate a run on new samples, describe their drift, and decide whether to recalibrate."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from calibwb.analysis.drift.records import DriftKind, InputDrift, LayerDrift
from calibwb.approval.evidence import Evidence
from calibwb.approval.gates.evaluation import aggregate_verdicts, evaluate_gates
from calibwb.approval.gates.validity import LEAKAGE_GATE
from calibwb.approval.gates.verdicts import GateResult, Verdict, evaluate_count, evaluate_interval
from calibwb.approval.policy import SignoffPolicy
from calibwb.approval.report import evaluate_run
from calibwb.common.errors import InputError
from calibwb.common.findings import Finding, create_finding
from calibwb.common.formatting import format_name_list
from calibwb.metrics.confidence_intervals import ConfidenceInterval
from calibwb.metrics.output_error import OutputErrorMetrics
from calibwb.metrics.scores import OutputScores
from calibwb.metrics.tasks.registry import CUSTOM_METRIC
from calibwb.study.storage import StoredRun

# Twice the error's energy, relative to the signal's.
_MAX_SQNR_DROP_DB = 3
# A layer saturates if its fraction exceeds this multiple of the held-out one by this margin.
_SATURATION_RATIO = 3
_SATURATION_MARGIN = 0.002
_MAX_DESCRIBED_CHANNELS = 3

_RECALIBRATION_FIX = "If the change is real, `collect(MODEL, data=SRC, out=STUDY)` on data that includes it."
_DRIFT_TEXTS: dict[DriftKind, tuple[str, str]] = {
    "unit": ("A changed unit or gain", "Convert the data to the study's unit."),
    "noise": ("A changed noise level", "Check the sensor, and any filter or compression before the model."),
    "amplitude": ("A changed amplitude", ""),
    "level": ("A shifted level", ""),
    "spike": ("A spike", "If it is a fault, remove or clip such values before the model."),
    "vocabulary": ("A changed vocabulary", ""),
}


@dataclass(frozen=True)
class Decision:
    verdict: Verdict
    recalibrate: bool
    summary: str


@dataclass(frozen=True)
class GateComparison:
    """The gates on the new and on the held-out samples, and notes about those that were left out or changed."""

    new: list[GateResult]
    signed: list[GateResult]
    findings: list[Finding]


def evaluate_new_gates(
    run: StoredRun, new: Evidence, comparable: Evidence | None, policy: SignoffPolicy, data_findings: list[Finding]
) -> GateComparison:
    """Apply `policy` to `new`. `comparable` is the holdout scored without what `new` lacks, if it lacks anything.

    The sign-off has established the result, so a gate that the interval cannot settle passes on its estimate.

    Raises:
        InputError: If `policy` applies neither to `new` nor to the held-out samples.
    """
    policy = policy.replace(allow_errors=True)
    gates, new_error = _evaluate_supported_gates(partial(evaluate_gates, new), policy)
    signed_gates, signed_error = _evaluate_supported_gates(
        lambda limits: evaluate_run(run, limits, "simulated", check_files=False)[1], policy
    )
    if new_error and signed_error:
        raise new_error
    findings = []
    if new_error:
        findings.append(
            create_finding("note", "gate-skipped", "", f"The default gates apply to this data. {new_error}")
        )
    unresolved_gates = _list_unmeasured_failures(signed_gates, gates)
    unresolved_gates += _require_readable_labels(data_findings)
    if comparable:
        is_accepted = aggregate_verdicts(signed_gates) != "fail"
        signed_gates, _ = _evaluate_supported_gates(partial(evaluate_gates, comparable), policy)
        if is_accepted:
            gates = [_widen_limit(gate, signed_gates, len(new.entries)) for gate in gates]
            signed_gates = []
    if any(gate.name == LEAKAGE_GATE and gate.verdict == "fail" for gate in gates):
        message = "The data includes calibration samples, on which the error is lower than on new ones."
        findings.append(create_finding("note", "not-new", "", message))
        unresolved_gates += _require_unseen_samples(new, policy)
    gates = [_resolve_by_estimate(gate) for gate in gates if gate.name != LEAKAGE_GATE]
    return GateComparison([*gates, *unresolved_gates, *_require_custom_metric(run, new)], signed_gates, findings)


def _evaluate_supported_gates(
    apply_policy: Callable[[SignoffPolicy], list[GateResult]], policy: SignoffPolicy
) -> tuple[list[GateResult], InputError | None]:
    """Return the gates of `policy`, or if it does not apply, the default gates and the reason."""
    try:
        return apply_policy(policy), None
    except InputError as error:
        min_centred_db = SignoffPolicy().min_centred_db if policy.min_centred_db is None else policy.min_centred_db
        return apply_policy(policy.replace(metric=None, max_slice_loss=None, min_centred_db=min_centred_db)), error


def _list_unmeasured_failures(signed_gates: list[GateResult], new_gates: list[GateResult]) -> list[GateResult]:
    """Return as inconclusive the failed gates that new data cannot measure, such as a failed device comparison."""
    measured_names = {gate.name for gate in new_gates}
    note = "This fails in the run's sign-off, and the new data does not measure it."
    return [
        gate.replace(verdict="inconclusive", note=note)
        for gate in signed_gates
        if gate.verdict == "fail" and gate.name not in measured_names
    ]


def _require_readable_labels(findings: list[Finding]) -> list[GateResult]:
    """Return an inconclusive gate if the data has a label column that could not be read."""
    note = "Correct the label column, or remove it to compare with FP32 only."
    unread = (item for item in findings if item.code == "labels-unread" and item.severity == "warning")
    return [evaluate_count("Unread label columns", 1, "columns", note).replace(verdict="inconclusive") for _ in unread]


def _require_unseen_samples(new: Evidence, policy: SignoffPolicy) -> list[GateResult]:
    """Return an inconclusive gate if the samples reach `policy.min_samples` only with calibration samples."""
    unseen_count = len({entry.id for entry in new.entries} - {entry.id for entry in new.study.calibration.entries})
    if not unseen_count < policy.min_samples <= len(new.distinct_indices):
        return []
    gate = GateResult(
        name="Samples not used in calibration",
        verdict="inconclusive",
        value=unseen_count,
        unit="samples",
        limit=policy.min_samples,
        at_most=False,
        samples_needed=policy.min_samples,
    )
    return [gate]


def has_custom_metric(scores: OutputScores) -> bool:
    return scores.get_user_summary() is not None or scores.get_metric(CUSTOM_METRIC) is not None


def _require_custom_metric(run: StoredRun, new: Evidence) -> list[GateResult]:
    """Return an inconclusive gate if the run has a custom metric that was omitted, although the labels were not."""
    lacks_labels = run.study.manifest.task.has_truth and not new.task.has_truth
    if lacks_labels or has_custom_metric(new.output_scores) or not has_custom_metric(OutputScores(run.scores)):
        return []
    note = "The run was scored with a custom metric, which is not stored. Give it as `metric`."
    return [evaluate_count("Unmeasured custom metrics", 1, "metrics", note).replace(verdict="inconclusive")]


def _widen_limit(gate: GateResult, holdout_gates: list[GateResult], sample_count: int) -> GateResult:
    """A run that was accepted on its labels may differ more from FP32. Only a further loss then counts against it."""
    holdout = next((item for item in holdout_gates if item.name == gate.name and item.verdict != "pass"), None)
    if holdout is None or gate.blocks is None or gate.verdict == "pass":
        return gate
    if gate.at_most:
        limit = (holdout.value if holdout.high is None else holdout.high) + gate.limit
    else:
        limit = min((holdout.value if holdout.low is None else holdout.low) - _MAX_SQNR_DROP_DB, gate.limit)
    low = -math.inf if gate.low is None else gate.low
    high = math.inf if gate.high is None else gate.high
    interval = ConfidenceInterval(gate.value, low, high, gate.blocks)
    note = f"The limit is relative to the held-out samples, which give {holdout.value:.3g}"
    return evaluate_interval(gate.name, interval, gate.unit, round(limit, 2), gate.at_most, sample_count, note)


def _resolve_by_estimate(gate: GateResult) -> GateResult:
    if gate.verdict != "inconclusive" or gate.blocks is None or gate.samples_needed is None:
        return gate
    meets_limit = gate.value <= gate.limit if gate.at_most else gate.value >= gate.limit
    return gate.replace(verdict="pass", samples_needed=None) if meets_limit else gate


def describe_drift(inputs: list[InputDrift], layers: list[LayerDrift]) -> Iterator[Finding]:
    """Yield one warning for each kind of drift, and one for saturation."""
    for kind, (title, fix) in _DRIFT_TEXTS.items():
        changes = [(item.channel, change) for item in inputs for change in item.changes if change.kind == kind]
        if not changes:
            continue
        sentences = [f"{title} in {channel}: {change.evidence}." for channel, change in changes]
        message = " ".join(sentences[:_MAX_DESCRIBED_CHANNELS])
        if others := [channel for channel, _ in changes[_MAX_DESCRIBED_CHANNELS:]]:
            message += f" Also in {format_name_list(others)}."
        yield create_finding("warning", f"drift-{kind}", changes[0][0], message, fix)
    saturated = [
        item for item in layers if item.saturated > _SATURATION_RATIO * item.signed_saturated + _SATURATION_MARGIN
    ]
    if saturated:
        worst = saturated[0]
        message = (
            f"{len(saturated)} of {len(layers)} layers saturate more than on the held-out samples: "
            f"{format_name_list([layer.name for layer in saturated])}. In the worst, {worst.saturated:.1%} of the "
            f"values are out of range, against {worst.signed_saturated:.1%}."
        )
        yield create_finding("warning", "saturation", worst.name, message, _RECALIBRATION_FIX)


def compute_sqnr_drop(signed: list[OutputErrorMetrics], new: list[OutputErrorMetrics], evidence: Evidence) -> float:
    """Return the largest decrease in the SQNR of `evidence.outputs`, in dB. One sample has no centred SQNR."""
    if len(evidence.distinct_indices) < 2:
        return 0

    def select_sqnr(output: OutputErrorMetrics) -> float | None:
        # The centred SQNR of class scores falls with the number of classes in the data, at an equal error.
        is_class_scores = evidence.task.kind == "classification" and output.name == evidence.task.output
        return output.sqnr_db if is_class_scores else output.centred_db

    outputs = ((old, item) for old, item in zip(signed, new, strict=True) if item.name in evidence.outputs)
    pairs = ((select_sqnr(old), select_sqnr(item)) for old, item in outputs)
    return max((old - value for old, value in pairs if old is not None and value is not None), default=0)


def decide_recalibration(comparison: GateComparison, sqnr_drop: float, drift: list[Finding]) -> Decision:
    """Recalibration helps if the quantization error has grown, and the inputs or the activations have moved."""
    gates = comparison.new
    failed_before = {gate.name for gate in comparison.signed if gate.verdict == "fail"}
    failed = [gate.name for gate in gates if gate.verdict == "fail"]
    new_failures = [name for name in failed if name not in failed_before]
    losses = []
    if sqnr_drop > _MAX_SQNR_DROP_DB:
        losses.append(f"the SQNR is {sqnr_drop:.1f} dB lower than on the held-out samples")
    if new_failures:
        losses.append(f"{len(new_failures)} gate(s) now fail ({format_name_list(new_failures)})")
    loss = " and ".join(losses)
    causes = format_name_list([finding.code.removeprefix("drift-") for finding in drift], len(drift))
    if losses and drift:
        return Decision("fail", True, f"Correct the data or recalibrate: it has changed ({causes}), and {loss}.")
    verdict = aggregate_verdicts(gates)
    if losses:
        summary = f"No drift was found, so recalibrating is unlikely to help, but {loss}."
    elif drift:
        summary = f"The data has changed ({causes}), but the quantization error has not grown."
    else:
        summary = "The data has not drifted, and the quantization error has not grown."
    if verdict == "pass":
        summary += " Keep the calibration."
    if old_failures := [name for name in failed if name in failed_before]:
        summary += f" These gates also fail on the held-out samples: {format_name_list(old_failures)}."
    if verdict == "inconclusive":
        unsettled = [gate for gate in gates if gate.verdict == "inconclusive"]
        if names := [gate.name for gate in unsettled if gate.samples_needed]:
            summary += f" More data is needed to settle: {format_name_list(names)}."
        summary += "".join(f" {gate.name}: {gate.note}" for gate in unsettled if not gate.samples_needed)
    return Decision(verdict, False, summary)
