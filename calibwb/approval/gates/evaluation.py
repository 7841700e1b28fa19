"""Evaluate every gate of a policy, and combine their verdicts."""

from collections.abc import Iterator

from calibwb.approval.evidence import Evidence
from calibwb.approval.gates.coverage import MetricCoverage, find_coverage
from calibwb.approval.gates.labels import evaluate_label_gates
from calibwb.approval.gates.output_parts import evaluate_part_gates
from calibwb.approval.gates.sqnr import evaluate_sqnr_gates
from calibwb.approval.gates.task_metrics import evaluate_agreement_gates, evaluate_metric_gates, select_metric
from calibwb.approval.gates.validity import evaluate_validity_gates
from calibwb.approval.gates.verdicts import GateResult, Verdict, evaluate_count
from calibwb.approval.policy import SignoffPolicy
from calibwb.common.errors import InputError
from calibwb.common.formatting import format_name_list


def evaluate_gates(evidence: Evidence, policy: SignoffPolicy) -> list[GateResult]:
    """Return the result of every gate.

    Raises:
        InputError: If `policy` names a metric or slices that `evidence` lacks, or gates no measured quantity.
    """
    metric = select_metric(evidence, policy)
    coverage = find_coverage(evidence, policy, metric.name) if metric else MetricCoverage()
    sqnr_coverage = MetricCoverage() if policy.gates_all_sqnr else coverage
    measured = [
        *(evaluate_metric_gates(evidence, policy, metric) if metric else ()),
        *evaluate_agreement_gates(evidence, policy, coverage),
        *evaluate_sqnr_gates(evidence, policy, sqnr_coverage),
    ]
    validity = list(evaluate_validity_gates(evidence))
    if not measured and aggregate_verdicts(validity) == "pass":
        raise InputError("No gate of the policy applies to this model. Enable one, or analyze with your own `metric`.")
    return [
        *measured,
        *evaluate_part_gates(evidence, policy, sqnr_coverage),
        *evaluate_label_gates(evidence),
        *validity,
        *_evaluate_count_gates(evidence, policy),
    ]


def aggregate_verdicts(gates: list[GateResult]) -> Verdict:
    verdicts = {result.verdict for result in gates}
    if "fail" in verdicts:
        return "fail"
    return "inconclusive" if "inconclusive" in verdicts else "pass"


def _evaluate_count_gates(evidence: Evidence, policy: SignoffPolicy) -> Iterator[GateResult]:
    sample_count = len(evidence.distinct_indices)
    is_sufficient = sample_count >= policy.min_samples
    yield GateResult(
        name="Held-out samples",
        verdict="pass" if is_sufficient else "inconclusive",
        value=sample_count,
        unit="samples",
        limit=policy.min_samples,
        at_most=False,
        samples_needed=None if is_sufficient else policy.min_samples,
    )
    if not policy.allow_errors:
        codes = [item.code for item in evidence.findings if item.severity == "error"]
        yield evaluate_count("Open errors", len(codes), "findings", format_name_list(codes))
