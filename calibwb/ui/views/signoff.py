"""The gates with their confidence intervals, the decisions, and the report."""

import threading
from functools import partial
from typing import Literal, get_args

import streamlit as st

import calibwb
from calibwb.approval.report import EvidenceSource, SignoffReport
from calibwb.common.errors import InputError
from calibwb.report import charts, formatting
from calibwb.report.standing import ReportStanding, check_standing, load_latest_report
from calibwb.study.paths import ReportPaths
from calibwb.study.storage import StoredRun, Study
from calibwb.ui import job_panel, session_state, widgets
from calibwb.ui.path_fields import expand_path
from calibwb.ui.standing import get_standing, show_standing

_VERDICT_COLOURS = {"pass": "green", "fail": "red", "inconclusive": "orange"}
_JOB_TITLE = "Sign-off"
# The second click of a double click runs in another thread, while the first one's decision is still being written.
_DECISION_LOCK = threading.Lock()


def show_page() -> None:
    st.title("Sign-off")
    run = session_state.get_run()
    standing = get_standing(run.study, run.record.name)
    _show_report_form(run, standing)
    if standing is None:
        return
    with st.container():
        show_standing(standing)
        _show_gates(standing.report, standing.is_up_to_date)
    st.subheader("Decisions")
    with st.container():
        widgets.show_table(formatting.format_decision_rows(standing.decisions, standing.is_up_to_date), "decisions")
    _show_decision_form(run, standing)
    if standing.is_up_to_date:
        _show_downloads(standing.paths)


def _show_report_form(run: StoredRun, standing: ReportStanding | None) -> None:
    report = standing.report if standing else None
    latest = load_latest_report(run.study, run.record.name)
    is_expanded = standing is None or not standing.is_up_to_date
    with st.expander("Write the report", expanded=is_expanded), st.form("report", border=False):
        left, right = st.columns(2)
        policy = left.text_input(
            "Policy file", latest.policy_file if latest else None, placeholder="The default policy"
        )
        sources = get_args(EvidenceSource)
        evidence = right.selectbox("Evidence", sources, index=sources.index(report.evidence) if report else 0)
        compiled = st.text_input(
            "Compiled file",
            report.compiled_file if report else None,
            placeholder="Optional: the compiler's output, which the report then hashes",
        )
        if st.form_submit_button("Evaluate this run", type="primary", disabled=job_panel.is_job_active(_JOB_TITLE)):
            write_report = partial(
                calibwb.signoff,
                run.study.path,
                policy=expand_path(policy or "") or None,
                run=run.record.name,
                evidence=evidence,
                compiled=expand_path(compiled or "") or None,
            )
            job_panel.start_job(
                _JOB_TITLE,
                write_report,
                describe=lambda written: f"The verdict on '{written.run}' is {written.verdict}.",
            )


def _show_gates(report: SignoffReport, is_up_to_date: bool) -> None:
    title = f"{report.verdict.capitalize()}: run '{report.run}', on {report.evidence} evidence"
    if is_up_to_date:
        widgets.show_alert(report.verdict, title, report.summary)
    else:
        widgets.show_alert("note", f"As of {report.created}. {title}", report.summary)
    subject = formatting.describe_subject(report)
    st.caption("  \n".join(f"**{heading}:** {widgets.escape_markdown(text)}" for heading, text in subject.items()))
    for gate, row in zip(report.gates, formatting.format_gate_rows(report.gates), strict=True):
        name_column, value_column, chart_column = st.columns([4, 3, 2], vertical_alignment="center")
        colour = _VERDICT_COLOURS[gate.verdict] if is_up_to_date else "gray"
        name_column.markdown(f":{colour}-badge[{gate.verdict}] {widgets.escape_markdown(gate.name)}")
        interval = "" if gate.low is None else f"  \n:gray[{row['95% interval']}, from {gate.blocks} blocks]"
        value_column.markdown(f"**{row['Measured'].strip()}**, must be {row['Limit']}{interval}")
        if gate.low is not None:
            chart_column.altair_chart(charts.plot_gate_interval(gate).properties(height=60), width="stretch")
        if gate.verdict != "pass" and gate.note:
            st.caption(widgets.format_message(gate.note))
    st.caption(
        "Each bar is a 95% confidence interval; a gate passes only if all of it meets the dashed limit. "
        f"{report.runs_scored} run(s) have been scored on this held-out set."
    )


def _show_decision_form(run: StoredRun, standing: ReportStanding) -> None:
    # The key changes after each of this reviewer's decisions, which clears the fields only after a successful one.
    decision_count = st.session_state.get("decision_count", 0)
    form_key = f"decision-{run.directory}-{decision_count}"
    is_current = run.record.name == run.study.current.run
    with st.form(form_key, enter_to_submit=False):
        left, right = st.columns([1, 2])
        left.text_input("Your name", key=f"{form_key}-name")
        right.text_input("Note", key=f"{form_key}-note")
        with st.container(horizontal=True, vertical_alignment="center"):
            submit = partial(_submit_decision, run.study, standing, form_key, decision_count)
            can_approve = standing.is_up_to_date and is_current
            st.form_submit_button(
                "Approve", type="primary", disabled=not can_approve, on_click=submit, args=["approved"]
            )
            st.form_submit_button("Reject", disabled=not standing.is_up_to_date, on_click=submit, args=["rejected"])
            if not is_current:
                st.caption("Only the current run can be approved.")
            elif not standing.is_up_to_date:
                st.caption("Evaluate this run again first.")
    if error := st.session_state.pop("decision_error", ""):
        with st.bottom:
            widgets.show_error(error)


def _submit_decision(
    study: Study,
    displayed: ReportStanding,
    form_key: str,
    decision_count: int,
    decision: Literal["approved", "rejected"],
) -> None:
    name = st.session_state[f"{form_key}-name"]
    note = st.session_state[f"{form_key}-note"]
    try:
        with _DECISION_LOCK:
            _record_decision_once(study, displayed, decision, name, note)
    except InputError as error:
        st.session_state.decision_error = str(error)
    else:
        # Both clicks of a double click set the same count, so the second does not clear the next form.
        st.session_state.decision_count = decision_count + 1


def _record_decision_once(
    study: Study, displayed: ReportStanding, decision: Literal["approved", "rejected"], name: str, note: str
) -> None:
    """Record the decision on the report `displayed`, unless it is the standing one. Raise InputError if replaced."""
    run_name = displayed.report.run
    standing = check_standing(study, run_name)
    if standing is None or standing.report.hashes != displayed.report.hashes:
        raise InputError("The report was replaced while you read it. Review this one, and decide again.")
    latest = standing.valid_decision
    if latest is None or (latest.decision, latest.name, latest.note) != (decision, name.strip(), note):
        calibwb.decide(study.path, decision, name, note, run=run_name)


def _show_downloads(paths: ReportPaths) -> None:
    media_types = {
        paths.html: "text/html",
        paths.json: "application/json",
        paths.junit: "application/xml",
        paths.summary: "text/markdown",
    }
    with st.container(horizontal=True):
        for path, media_type in media_types.items():
            if path.exists():
                st.download_button(
                    path.name, path.read_bytes, path.name, media_type, icon=":material/download:", on_click="ignore"
                )
