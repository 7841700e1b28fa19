"""The standing of a run's report, which every page checks before it shows a stored verdict or a decision."""

from pathlib import Path

import streamlit as st

from calibwb.approval.report import SignoffReport
from calibwb.report.standing import ReportStanding, check_standing, find_report
from calibwb.study.storage import Study, read_record
from calibwb.ui import session_state, widgets


def get_standing(study: Study, run_name: str) -> ReportStanding | None:
    """Return `check_standing` of the run. The files are hashed again only after one of them has been written."""
    paths = find_report(study, run_name)
    if paths is None:
        return None
    report = read_record(paths.json, SignoffReport)
    external_files = [Path(name) for name in (report.policy_file, report.compiled_file) if name]
    change_times = [file.stat().st_ctime_ns if file.exists() else None for file in external_files]
    return _check_standing_cached(
        repr((study.path, session_state.compute_files_key(study), change_times)), run_name, study
    )


@st.cache_resource(max_entries=16, show_spinner=False)
def _check_standing_cached(cache_key: str, run_name: str, _study: Study) -> ReportStanding | None:
    return check_standing(_study, run_name)


def show_standing(standing: ReportStanding) -> None:
    """Show that the report is out of date, or else its latest decision. Show nothing for an undecided report."""
    if not standing.is_up_to_date:
        message = " ".join(standing.changes)
        if standing.decisions:
            message += f" The decision by {standing.decisions[-1].name} no longer stands."
        widgets.show_alert("error", "The study no longer matches this report", message)
    elif decision := standing.valid_decision:
        severity = "pass" if decision.decision == "approved" else "fail"
        widgets.show_alert(severity, f"{decision.decision.capitalize()} by {decision.name}", f"{decision.time}.")
    elif standing.decisions:
        latest = standing.decisions[-1]
        message = f"{', '.join(latest.stale)} changed after it. This report needs a new decision."
        widgets.show_alert("warning", f"The decision by {latest.name} is stale", message)
