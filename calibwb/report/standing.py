"""The standing of a stored verdict: whether its report and its decisions still describe the study's files."""

from dataclasses import dataclass
from pathlib import Path

from calibwb import __version__
from calibwb.approval.approval_log import ApprovalRecord, find_hash_chain_violations, read_decisions, select_decisions
from calibwb.approval.contradictions import DEVICE_GATE, TOOLCHAIN_GATE
from calibwb.approval.gates.verdicts import GateResult
from calibwb.approval.hashes import EXPERIMENT, Hashes, compute_hashes, find_changed_keys, hash_scored_plans
from calibwb.approval.policy import SignoffPolicy, load_policy
from calibwb.approval.report import REPORT_FORMAT, SignoffReport, evaluate_run
from calibwb.common.errors import InputError
from calibwb.report.storage import find_report_edits
from calibwb.study.paths import ReportPaths
from calibwb.study.storage import Study, read_record


@dataclass(frozen=True)
class ReportStanding:
    """A stored report, the `changes` since it was written, and its `decisions`, oldest first, with their staleness."""

    report: SignoffReport
    paths: ReportPaths
    changes: list[str]
    decisions: list[ApprovalRecord]

    @property
    def is_up_to_date(self) -> bool:
        return not self.changes

    @property
    def valid_decision(self) -> ApprovalRecord | None:
        """The latest decision, unless it is stale or the report is out of date."""
        if self.changes or not self.decisions or self.decisions[-1].stale:
            return None
        return self.decisions[-1]


def check_standing(
    study: Study, run_name: str | None, policy_file: str | Path | None = None, compiled: str | Path | None = None
) -> ReportStanding | None:
    """Hash the files, and return the standing of the latest report of `run_name`, or None if it has no report.

    `policy_file` and `compiled` replace the report's paths of those files. No lock is taken, so a command that is
    writing the study does not block the check; what it has written so far counts as a change.
    """
    paths = find_report(study, run_name)
    if paths is None:
        return None
    record = read_record(paths.json, SignoffReport)
    hashes = compute_current_hashes(study, record, policy_file or record.policy_file, compiled or record.compiled_file)
    decisions = select_decisions(read_decisions(study.paths.approvals), record.run, hashes)
    return ReportStanding(record, paths, find_report_changes(study, paths, record, hashes), decisions)


def find_report(study: Study, run_name: str | None) -> ReportPaths | None:
    """Return the paths of the latest report of `run_name`. Without a name, return those of the study's own report."""
    candidates = [study.paths.report]
    if run_name and run_name != study.current.run:
        candidates.insert(0, study.paths.get_experiment_report(study.get_run_directory(run_name).name))
    for paths in candidates:
        if paths.json.exists() and (not run_name or read_record(paths.json, SignoffReport).run == run_name):
            return paths
    return None


def load_latest_report(study: Study, run_name: str | None) -> SignoffReport | None:
    """Return the report of `run_name`, or else the study's own, whose policy also applies to a run without one."""
    paths = find_report(study, run_name) or find_report(study, None)
    return read_record(paths.json, SignoffReport) if paths else None


def load_study_policy(study: Study) -> SignoffPolicy:
    """Return the policy of the latest report, or else the task's."""
    report = load_latest_report(study, None)
    return report.policy if report else load_policy(None, study.manifest.task)


def is_from_other_release(record: SignoffReport) -> bool:
    return record.format != REPORT_FORMAT or record.versions.get("calibwb") != __version__


def compute_current_hashes(
    study: Study, record: SignoffReport, policy_file: str | Path | None, compiled: str | Path | None
) -> Hashes:
    """Return the hashes that `record` covers, computed from the files as they are now."""
    hashes = compute_hashes(
        study,
        record.run,
        record.policy,
        is_experiment=EXPERIMENT in record.hashes,
        source=record.evidence,
        toolchain=record.toolchain,
        compiled=str(compiled) if compiled else None,
    )
    # The record holds the policy itself, so its file may be absent.
    if policy_file and Path(policy_file).exists():
        try:
            policy = load_policy(policy_file, study.manifest.task)
            if record.format == 1:
                # Format 1 did not record whether the file stated the default limit.
                policy = policy.replace(is_default_db_stated=False)
            if policy != record.policy:
                hashes["policy"] = "changed"
        except InputError:
            hashes["policy"] = "unreadable"
    return hashes


def find_report_changes(study: Study, paths: ReportPaths, record: SignoffReport, hashes: Hashes) -> list[str]:
    """Return one message for each difference between `record` and the study, whose current hashes are `hashes`."""
    changes = [f"'{key}' has changed since the report." for key in find_changed_keys(record.hashes, hashes)]
    if record.scored_sha256 and hash_scored_plans(study, record.runs_scored) != record.scored_sha256:
        changes.append("scored.txt no longer lists the runs that the report counts.")
    changes += find_report_edits(study, paths)
    # An experiment's findings depend on which run is current, which its report does not cover.
    if not changes and not is_from_other_release(record) and EXPERIMENT not in hashes:
        changes += _find_gate_changes(study, record)
    log = read_decisions(study.paths.approvals)
    changes += [
        f"The decision of {item.name} at {item.time} was altered, or one before it removed."
        for item in find_hash_chain_violations(log)
    ]
    if not {item.seal for item in record.decisions} <= {item.seal for item in log}:
        changes.append("A decision that the report lists is no longer in the log.")
    return changes


def _find_gate_changes(study: Study, record: SignoffReport) -> list[str]:
    _, gates = evaluate_run(study.load_run(record.run), record.policy, record.evidence, toolchain=record.toolchain)
    if _list_gate_values(gates) == _list_gate_values(record.gates):
        return []
    new_names = {DEVICE_GATE, TOOLCHAIN_GATE} - {gate.name for gate in record.gates}
    contradictions = [f"Later outputs contradict the report. {gate.note}" for gate in gates if gate.name in new_names]
    return contradictions or ["report.json does not state what the evidence gives."]


def _list_gate_values(gates: list[GateResult]) -> list[tuple[str, float]]:
    return [(gate.verdict, round(gate.value, 6)) for gate in gates]
