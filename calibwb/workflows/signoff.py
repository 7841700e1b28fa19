"""calibwb signoff: the verdict and its report, reviewers' decisions, and the verification of both."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal, get_args

from calibwb.approval.approval_log import (
    ApprovalRecord,
    append_decision,
    read_decisions,
    select_decisions,
)
from calibwb.approval.policy import load_policy
from calibwb.approval.report import EvidenceSource, SignoffReport, create_report
from calibwb.common.atomic_io import recover_interrupted_swap, remove_stale_temp_directories
from calibwb.common.errors import InputError
from calibwb.common.record import FrozenModel, Message, format_utc_timestamp
from calibwb.report.standing import (
    check_standing,
    compute_current_hashes,
    find_report,
    find_report_changes,
    is_from_other_release,
)
from calibwb.report.storage import write_report
from calibwb.report.summary import load_baseline, write_summary
from calibwb.study.paths import ReportPaths
from calibwb.study.storage import Study, acquire_lock, read_record

_REVIEWER_TIMEOUT_SECONDS = 120
_WRITER_TIMEOUT_SECONDS = 60


class VerificationResult(FrozenModel):
    """`changes` says what differs from the record; `intact` is true if it is empty."""

    intact: bool
    changes: list[Message]
    decisions: list[ApprovalRecord]


def signoff(
    study: str | Path,
    *,
    policy: str | Path | None = None,
    run: str | None = None,
    evidence: EvidenceSource = "simulated",
    compiled: str | Path | None = None,
    baseline: str | Path | None = None,
) -> SignoffReport:
    """Evaluate a run against a policy, and write report.html, report.json, junit.xml and summary.md to STUDY/review/.

    Args:
        study: The study's directory.
        policy: A TOML file of limits. The default is the task's own policy.
        run: The run to evaluate. The report of one that is not current goes to STUDY/review/runs/RUN/.
        evidence: Whose outputs are gated: calibwb's simulation, a vendor's simulator after `compile`, or a device
            after `compare`.
        compiled: A compiled file whose hash the report should cover.
        baseline: A study with which summary.md compares the run.

    Returns:
        The verdict, its gates, and the hashes of all that it covers.

    Raises:
        InputError: If the policy is invalid, or the study has no such evidence for the run's model.
    """
    if evidence not in get_args(EvidenceSource):
        raise InputError(f"`evidence={evidence!r}` is not known. Use simulated, toolchain or device.")
    if compiled and not Path(compiled).is_file():
        raise InputError(f"The compiled file {compiled} does not exist. Correct `compiled`.")
    policy_file, compiled_file = (str(Path(path).resolve()) if path else None for path in (policy, compiled))
    baseline_figures = load_baseline(baseline) if baseline else None
    with _open_locked(study) as opened_study:
        stored_run = opened_study.load_run(run)
        loaded_policy = load_policy(policy, opened_study.manifest.task)
        report = create_report(stored_run, loaded_policy, evidence, policy_file, compiled_file)
        report = write_report(report, stored_run)
        write_summary(report, stored_run, baseline_figures)
    return report


def decide(
    study: str | Path, decision: Literal["approved", "rejected"], name: str, note: str = "", *, run: str | None = None
) -> SignoffReport:
    """Record a decision on the latest report of the current run, or of `run`.

    Args:
        study: The study's directory.
        decision: 'approved' or 'rejected'. Only the current run can be approved.
        name: The reviewer's name.
        note: A comment. Approving a run that did not pass requires one.
        run: The run whose report is decided on.

    Returns:
        The report, with the new decision.

    Raises:
        InputError: If there is no report, it is out of date, or the run cannot be approved.
    """
    if not name.strip():
        raise InputError("A decision needs the reviewer's name. Give one that is not empty.")
    with _open_locked(study) as opened_study:
        paths = _require_report(opened_study, run)
        record = read_record(paths.json, SignoffReport)
        hashes = compute_current_hashes(opened_study, record, record.policy_file, record.compiled_file)
        if changes := find_report_changes(opened_study, paths, record, hashes):
            raise InputError(f"The report is out of date: {changes[0]} Run `signoff(STUDY)` again, and review it.")
        if decision == "approved" and record.run != opened_study.current.run:
            raise InputError(
                f"compiler/ is not written from the run '{record.run}'. "
                f"Switch with `runs({str(opened_study.path)!r}, use={record.run!r})`, and sign off again."
            )
        if is_from_other_release(record):
            record = _renew_report(opened_study, record)
        if decision == "approved" and record.verdict != "pass" and not note.strip():
            raise InputError(f"The verdict is '{record.verdict}'. To approve it regardless, give the reason as `note`.")
        values = {
            "decision": decision,
            "name": name.strip(),
            "time": format_utc_timestamp(),
            "note": note,
            "verdict": record.verdict,
            "covers": record.hashes,
        }
        append_decision(opened_study.paths.approvals, ApprovalRecord.parse(values, "The decision"))
        decisions = select_decisions(read_decisions(opened_study.paths.approvals), record.run, record.hashes)
        return write_report(record.replace(decisions=decisions), opened_study.load_run(record.run))


def verify(
    study: str | Path, *, policy: str | Path | None = None, compiled: str | Path | None = None, run: str | None = None
) -> VerificationResult:
    """Check the latest report of the current run, or of `run`, and its decisions against the files as they are now.

    Args:
        study: The study's directory.
        policy: The policy file, if it has moved since the report.
        compiled: The compiled file, if it has moved since the report.
        run: The run whose report is checked.

    Returns:
        Whether the record is intact, each change, and the decisions with their staleness.

    Raises:
        InputError: If there is no report.
    """
    if policy:
        load_policy(policy)
    with _open_locked(study, read_only=True) as opened_study:
        _require_report(opened_study, run)
        standing = check_standing(opened_study, run, policy, compiled)
    assert standing
    changes = list(standing.changes)
    decisions = standing.decisions
    if decisions and decisions[-1].stale:
        latest = decisions[-1]
        changes.append(f"The latest decision, by {latest.name}, is stale: {', '.join(latest.stale)} changed after it.")
    return VerificationResult(intact=not changes, changes=changes, decisions=decisions)


@contextmanager
def _open_locked(path: str | Path, read_only: bool = False) -> Iterator[Study]:
    """Open a study that no other command changes meanwhile. Reviewers queue on their own lock before the writers'."""
    paths = Study(path).paths
    with (
        acquire_lock(paths.review_lock, _REVIEWER_TIMEOUT_SECONDS, read_only),
        acquire_lock(paths.write_lock, _WRITER_TIMEOUT_SECONDS, read_only),
    ):
        recover_interrupted_swap(paths.review)
        if not read_only:
            remove_stale_temp_directories(paths.root)
            remove_stale_temp_directories(paths.experiment_reviews)
        # The study may have been replaced while this command waited.
        yield Study(path)


def _require_report(study: Study, run_name: str | None) -> ReportPaths:
    paths = find_report(study, run_name)
    if paths is None and run_name:
        advice = f"Run `signoff({str(study.path)!r}, run={run_name!r})`."
        raise InputError(f"The run '{run_name}' has no report yet. {advice}")
    if paths is None:
        raise InputError(f"{study.path} has no report yet. Run `signoff({str(study.path)!r})`.")
    return paths


def _renew_report(study: Study, record: SignoffReport) -> SignoffReport:
    """Evaluate the run of `record` by this release's gates, so that no new decision rests on an outdated verdict."""
    run = study.load_run(record.run)
    renewed = create_report(
        run, record.policy, record.evidence, record.policy_file, record.compiled_file, record.toolchain
    )
    if renewed.verdict != record.verdict:
        raise InputError(
            f"The report is out of date: another release gave '{record.verdict}', and this one '{renewed.verdict}'. "
            "Run `signoff(STUDY)` again, and review it."
        )
    return renewed
