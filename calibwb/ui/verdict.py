"""A run's verdict on the study's files as they are now, and the reasons for it."""

from dataclasses import dataclass

import streamlit as st

from calibwb.approval import report
from calibwb.approval.gates.evaluation import aggregate_verdicts
from calibwb.approval.gates.labels import evaluate_fp32_gates
from calibwb.approval.gates.validity import evaluate_validity_gates
from calibwb.approval.gates.verdicts import GateResult, Verdict
from calibwb.approval.policy import SignoffPolicy
from calibwb.common.errors import InputError
from calibwb.common.findings import Finding
from calibwb.report.standing import load_latest_report
from calibwb.study.storage import StoredRun, Study
from calibwb.ui import session_state


@dataclass(frozen=True)
class RunVerdict:
    """`input_failures` are the failed `gates` that concern the data, the labels or the FP32 model, not quantization."""

    policy: SignoffPolicy
    source: report.EvidenceSource
    gates: list[GateResult]
    input_failures: list[GateResult]
    findings: list[Finding]

    @property
    def verdict(self) -> Verdict:
        return aggregate_verdicts(self.gates)


def get_verdict(run: StoredRun) -> RunVerdict:
    """Evaluate `run` under the latest report's policy and evidence. Files are hashed again after any is written."""
    study = run.study
    latest = load_latest_report(study, run.record.name)
    policy = latest.policy if latest else SignoffPolicy()
    source = latest.evidence if latest else "simulated"
    cache_key = repr((session_state.compute_files_key(study), run.directory, policy))
    try:
        return _evaluate_run(cache_key, source, run, policy)
    except InputError:
        if source == "simulated":
            raise
        # The latest report's outputs belong to another compiled model, or were withdrawn.
        return _evaluate_run(cache_key, "simulated", run, policy)


@st.cache_resource(max_entries=16, show_spinner=False)
def _evaluate_run(cache_key: str, source: report.EvidenceSource, _run: StoredRun, _policy: SignoffPolicy) -> RunVerdict:
    """`cache_key` identifies the files, `_run` and `_policy`."""
    # A new object, because `_run` holds the contents of the files as they were when it first read them.
    run = Study(_run.study.path).load_run(_run.directory.name)
    evidence, gates = report.evaluate_run(run, _policy, source)
    input_failures = []
    if aggregate_verdicts(gates) == "fail":
        input_gates = [*evaluate_fp32_gates(evidence), *evaluate_validity_gates(evidence)]
        input_failures = [gate for gate in input_gates if gate.verdict == "fail"]
    return RunVerdict(_policy, source, gates, input_failures, evidence.findings)
