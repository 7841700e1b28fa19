"""Gates that fail when measured outputs contradict the evidence that a sign-off rests on."""

from collections.abc import Callable

from calibwb.approval.comparison_store import StoredComparison
from calibwb.approval.compilation_store import StoredCompilation
from calibwb.approval.device_comparison import OutputMetrics
from calibwb.approval.evidence import build_evidence
from calibwb.approval.gates.evaluation import evaluate_gates
from calibwb.approval.gates.verdicts import GateResult, evaluate_count
from calibwb.approval.policy import SignoffPolicy
from calibwb.common.errors import InputError
from calibwb.common.formatting import format_name_list
from calibwb.metrics.accumulator import Accumulator
from calibwb.study.storage import StoredRun

DEVICE_GATE = "Failed device comparisons"
TOOLCHAIN_GATE = "Failed toolchain comparisons"


def evaluate_device_contradiction(
    run: StoredRun, comparison: StoredComparison, policy: SignoffPolicy, gates: list[GateResult], is_evidence: bool
) -> list[GateResult]:
    """Return a failed gate if `comparison` failed or, unless it `is_evidence` itself, fails what `gates` do not."""
    record = comparison.record
    if not record.agrees:
        reason = record.explanation
    elif not is_evidence and (names := _list_new_failures(run, comparison.load_scores, record.device, policy, gates)):
        reason = f"The device outputs of this model fail: {format_name_list(names)}."
    else:
        return []
    note = f"{reason} Compare again, or withdraw the comparison with `compare(withdraw=REASON)`."
    return [evaluate_count(DEVICE_GATE, 1, "found", note)]


def evaluate_toolchain_contradiction(
    run: StoredRun, compilation: StoredCompilation, policy: SignoffPolicy, gates: list[GateResult], is_simulated: bool
) -> list[GateResult]:
    """Return a failed gate if `compilation` fails what `gates` do not, or contradicts evidence that `is_simulated`."""
    record = compilation.record
    if is_simulated and record.contradicts_simulation:
        reason = record.explanation
    elif record.device and (names := _list_new_failures(run, compilation.load_scores, record.device, policy, gates)):
        reason = f"The outputs of this model in {record.simulator} fail: {format_name_list(names)}."
    else:
        return []
    note = f"{reason} Sign off on those outputs with `evidence='toolchain'`, or on a device's."
    return [evaluate_count(TOOLCHAIN_GATE, 1, "found", note)]


def _list_new_failures(
    run: StoredRun,
    load_scores: Callable[[], Accumulator],
    measured: OutputMetrics,
    policy: SignoffPolicy,
    gates: list[GateResult],
) -> list[str]:
    """Return the names of the gates that the measured scores fail and `gates` do not."""
    evidence = build_evidence(run, load_scores(), [])
    if policy.metric and policy.metric not in {metric.name for metric in measured.metrics}:
        # The outputs were scored without the user's metric.
        policy = policy.replace(metric=None, max_metric_loss=None, max_slice_loss=None)
    try:
        failed_names = [gate.name for gate in evaluate_gates(evidence, policy) if gate.verdict == "fail"]
    except InputError:
        # No gate of the policy applies to these scores.
        return []
    known_failures = {gate.name for gate in gates if gate.verdict == "fail"}
    return [name for name in failed_names if name not in known_failures]
