"""The sign-off record: a verdict, what it rests on, and the hashes of all that it covers."""

import platform
from importlib.metadata import version

from calibwb import __version__
from calibwb.approval.approval_log import ApprovalRecord, read_decisions, select_decisions
from calibwb.approval.comparison_store import StoredComparison, find_comparison
from calibwb.approval.compilation import BELOW_PREDICTION, UNQUANTIZED, ToolchainEvidence
from calibwb.approval.compilation_store import StoredCompilation, find_compilation, require_compilation
from calibwb.approval.contradictions import evaluate_device_contradiction, evaluate_toolchain_contradiction
from calibwb.approval.evidence import Evidence, build_evidence
from calibwb.approval.gates.evaluation import aggregate_verdicts, evaluate_gates
from calibwb.approval.gates.verdicts import GateResult, Verdict, evaluate_count
from calibwb.approval.hashes import EvidenceSource as EvidenceSource
from calibwb.approval.hashes import compute_hashes, hash_scored_plans
from calibwb.approval.policy import SignoffPolicy
from calibwb.approval.scheme import Scheme, describe_scheme
from calibwb.backends.artifact_checks import check_artifacts
from calibwb.backends.delivered_run import NOT_DELIVERABLE, DeliveredRun
from calibwb.common.errors import InputError
from calibwb.common.findings import Finding, create_finding
from calibwb.common.formatting import format_name_list
from calibwb.common.record import FrozenModel, Message, format_utc_timestamp
from calibwb.graph.fusion import group_layers
from calibwb.metrics.accumulator import Accumulator
from calibwb.metrics.output_error import (
    OutputErrorMetrics,
    TaskMetricResult,
    compute_output_errors,
    compute_task_metrics,
)
from calibwb.quantization.float_weights import FLOAT_WEIGHTS, find_float_weights
from calibwb.study.schema import StudyManifest
from calibwb.study.storage import StoredRun

REPORT_FORMAT = 2

# These findings say that the simulation does not describe the compiled model. Its measured outputs do.
_SIMULATION_CODES = (NOT_DELIVERABLE, FLOAT_WEIGHTS)
_ARTIFACT_CODES = (*_SIMULATION_CODES, "compiler-changed", UNQUANTIZED)


class SignoffReport(FrozenModel):
    """`runs_scored` counts the different plans that have been measured on this held-out set.

    `directory` is where the report is, relative to the study. The defaults describe a format-1 report.
    """

    verdict: Verdict
    summary: Message
    run: str
    evidence: EvidenceSource
    created: str
    samples: int
    runs_scored: int
    gates: list[GateResult]
    outputs: list[OutputErrorMetrics]
    metrics: list[TaskMetricResult]
    findings: list[Finding]
    policy: SignoffPolicy
    policy_file: str | None
    compiled_file: str | None
    hashes: dict[str, str]
    versions: dict[str, str]
    decisions: list[ApprovalRecord]
    report_sha256: str = ""
    format: int = 1
    directory: str = "review"
    holdout_source: str = ""
    scheme: Scheme | None = None
    scored_sha256: str = ""
    junit_sha256: str = ""
    toolchain: ToolchainEvidence | None = None


def create_report(
    run: StoredRun,
    policy: SignoffPolicy,
    source: EvidenceSource,
    policy_file: str | None,
    compiled: str | None,
    toolchain: ToolchainEvidence | None = None,
) -> SignoffReport:
    """Evaluate `run`, and return the record with the study's current hashes. `toolchain` is as in `evaluate_run`."""
    study = run.study
    name = run.directory.name
    if source == "toolchain" and toolchain is None:
        toolchain = require_compilation(run).describe_evidence(study)
    evidence, gates = evaluate_run(run, policy, source, toolchain=toolchain)
    is_experiment = name != study.current.run
    hashes = compute_hashes(
        study, name, policy, is_experiment=is_experiment, source=source, compiled=compiled, toolchain=toolchain
    )
    report = study.paths.get_experiment_report(name) if is_experiment else study.paths.report
    plan_count = len(study.read_plan_hashes())
    return SignoffReport(
        verdict=aggregate_verdicts(gates),
        summary=summarize_gates(gates, len(evidence.entries), evidence.task.span is not None),
        run=name,
        evidence=source,
        created=format_utc_timestamp(),
        samples=len(evidence.entries),
        runs_scored=plan_count,
        gates=gates,
        outputs=compute_output_errors(evidence.scores, evidence.task, evidence.outputs),
        metrics=compute_task_metrics(evidence.scores, evidence.task),
        findings=evidence.findings,
        policy=policy,
        policy_file=policy_file,
        compiled_file=compiled,
        hashes=hashes,
        versions={"calibwb": __version__, "python": platform.python_version()}
        | {package: version(package) for package in ("torch", "onnx", "onnxruntime", "numpy")},
        decisions=select_decisions(read_decisions(study.paths.approvals), name, hashes),
        format=REPORT_FORMAT,
        directory=report.root.relative_to(study.path).as_posix(),
        holdout_source=_describe_holdout_source(study.manifest),
        scheme=describe_scheme(run),
        scored_sha256=hash_scored_plans(study, plan_count),
        toolchain=toolchain,
    )


def evaluate_run(
    run: StoredRun,
    policy: SignoffPolicy,
    source: EvidenceSource,
    check_files: bool = True,
    toolchain: ToolchainEvidence | None = None,
) -> tuple[Evidence, list[GateResult]]:
    """Return the evidence on `run` from `source`, and its gates. Measured outputs that contradict it add a gate.

    Without `check_files`, compiler/ and host/ are not hashed. `toolchain` selects the compilation that is toolchain
    evidence; the default is the latest.
    """
    comparison = find_comparison(run)
    device_findings = _list_device_findings(comparison)
    if comparison and comparison.record.withdrawal:
        comparison = None
    latest_compilation = None if source == "device" else find_compilation(run)
    compilation = latest_compilation
    if source == "toolchain":
        compilation = require_compilation(run, toolchain.directory if toolchain else None)
        scores = compilation.load_scores()
        is_model_measured = compilation.record.simulated_artifact
    else:
        scores = _load_device_scores(run, comparison) if source == "device" else run.scores
        is_model_measured = source == "device"
    findings = _collect_findings(run, is_model_measured, check_files)
    findings += [*device_findings, *_list_toolchain_findings(compilation)]
    evidence = build_evidence(run, scores, findings)
    gates = evaluate_gates(evidence, policy)
    if latest_compilation:
        gates = evaluate_toolchain_contradiction(run, latest_compilation, policy, gates, source == "simulated") + gates
    if comparison:
        gates = evaluate_device_contradiction(run, comparison, policy, gates, source == "device") + gates
    # `allow_errors` waives findings about the evaluated model, not the fact that another model would be compiled.
    codes = [item.code for item in findings if item.severity == "error" and item.code in _ARTIFACT_CODES]
    if policy.allow_errors and codes:
        gate = evaluate_count("Differences from the compiled model", len(codes), "findings", format_name_list(codes))
        gates = [gate, *gates]
    return evidence, gates


def summarize_gates(gates: list[GateResult], sample_count: int, is_series: bool) -> str:
    """Return the reason for the verdict of `gates` in a few sentences."""
    verdict = aggregate_verdicts(gates)
    deciding_gates = [gate for gate in gates if gate.verdict == verdict]
    if verdict == "pass":
        return f"All {len(gates)} gates pass on {sample_count} held-out samples."
    if verdict == "fail":
        reasons = (
            f"{gate.name}: {gate.value:.3g} {gate.unit}, against a limit of {gate.limit:g}{_format_note(gate)}"
            for gate in deciding_gates[:3]
        )
        return f"{len(deciding_gates)} of {len(gates)} gates fail. {'. '.join(reasons)}."
    names = (gate.name if gate.samples_needed else gate.name + _format_note(gate) for gate in deciding_gates[:3])
    summary = f"The data cannot settle: {', '.join(names)}."
    needed_count = max(gate.samples_needed or 0 for gate in deciding_gates)
    if not needed_count:
        return summary
    if is_series and any(gate.blocks for gate in deciding_gates):
        ratio = needed_count / sample_count
        return f"{summary} That would take a held-out stretch of time about {ratio:.1f} times as long."
    return f"{summary} That would take about {needed_count:,} held-out samples, in place of {sample_count}."


def _format_note(gate: GateResult) -> str:
    return f" ({gate.note.rstrip('.')})" if gate.note else ""


def _collect_findings(run: StoredRun, is_model_measured: bool, check_files: bool) -> list[Finding]:
    # Release 0.1.0 stored delivery findings in the run; `check_artifacts` supersedes them.
    run_findings = (item for item in run.record.findings if item.code != NOT_DELIVERABLE)
    findings = [*run.study.manifest.findings, *run_findings]
    findings += check_artifacts(run) if check_files else DeliveredRun(run).check_delivery()
    # Runs of release 0.1.0 were not checked for float weights.
    if run.study.stored_format == 1 and all(item.code != FLOAT_WEIGHTS for item in findings):
        findings += find_float_weights(run.graph, group_layers(run.graph, run.record.profile.fusions), run.plan)
    severity = "warning" if is_model_measured else "error"
    return [item.replace(severity=severity) if item.code in _SIMULATION_CODES else item for item in findings]


def _list_device_findings(comparison: StoredComparison | None) -> list[Finding]:
    if comparison is None:
        return []
    record = comparison.record
    if record.withdrawal is None:
        return record.findings
    message = (
        f"This comparison was withdrawn at {record.withdrawal.time}: {record.explanation} "
        f"Reason: {record.withdrawal.reason}"
    )
    return [create_finding("warning", "device-withdrawn", "device", message)]


def _list_toolchain_findings(compilation: StoredCompilation | None) -> list[Finding]:
    """A wrong prediction has its own gate on simulated evidence, and is no fault of the simulator's outputs."""
    findings = compilation.record.findings if compilation else []
    return [
        item.replace(severity="warning") if item.code == BELOW_PREDICTION else item
        for item in findings
        if item.code != NOT_DELIVERABLE
    ]


def _load_device_scores(run: StoredRun, comparison: StoredComparison | None) -> Accumulator:
    if comparison is None:
        raise InputError(
            f"{run.study.path} holds no device outputs of the model that the run '{run.directory.name}' compiles to. "
            "Run that model on the device, and read its outputs in with `compare(STUDY)`."
        )
    return comparison.load_scores()


def _describe_holdout_source(manifest: StudyManifest) -> str:
    if manifest.eval_data:
        return f"{manifest.eval_data}, given as evaluation data"
    return f"{manifest.data}, split from the calibration samples"
