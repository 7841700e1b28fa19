"""Evaluate the current run on new data, and show the history of evaluations."""

from functools import partial
from typing import Any

import altair as alt
import pandas as pd
import streamlit as st

import calibwb
from calibwb.common.errors import make_unknown_name_error
from calibwb.common.hashing import hash_path
from calibwb.report import charts
from calibwb.study.storage import Study
from calibwb.ui import job_panel, session_state, widgets
from calibwb.ui.path_fields import expand_path, require_path, show_path_field
from calibwb.workflows import evaluation_tables
from calibwb.workflows.evaluation_history import EvaluationReport, list_evaluations

_JOB_TITLE = "Evaluation"


def show_page() -> None:
    st.title("Evaluate")
    study = session_state.get_study()
    st.caption(
        widgets.escape_markdown(
            f"The current run, '{study.current.run}', on new data, with its preprocessing and ranges frozen. "
            "compiler/ and the approvals do not change."
        )
    )
    with job_panel.catch_input_errors():
        _show_form(study)
    reports = {str(report.number): report for report in reversed(list_evaluations(study))}
    if not reports:
        return
    st.subheader("Result")
    number = session_state.get_selection("evaluation") or next(iter(reports))
    st.selectbox(
        "Evaluation, latest first",
        list(reports),
        format_func=lambda key: f"{key} · {reports[key].created} · {reports[key].data}",
        **session_state.bind_selection("evaluation", number if number in reports else None),
    )
    if number not in reports:
        raise make_unknown_name_error("evaluation", number, reports)
    _show_report(study, reports[number])
    _show_history(list(reversed(reports.values())))


def _show_form(study: Study) -> None:
    data = show_path_field("New data", "evaluate-data", "A file or directory of the same kind as the study's")
    # These fields keep their text across pages, and last month's labels must not apply unseen.
    is_filled = any(map(st.session_state.get, ["evaluate-labels", "evaluate-policy"]))
    with st.expander("Labels, columns, policy and functions", expanded=is_filled):
        texts = {
            "labels": show_path_field("Labels", "evaluate-labels", "By default, as in the study"),
            "columns": st.text_input("Columns", placeholder="If they have other names than in the study"),
            "policy": show_path_field("Policy file", "evaluate-policy", "By default, that of the latest report"),
            "transform": st.text_input("Transform", placeholder="file.py:function, if the study's has moved"),
            "metric": st.text_input("Metric", placeholder="file.py:function, if the run has a custom metric"),
        }
        samples = st.number_input("Samples", 1, value=None, placeholder="Automatic")
    if job_panel.show_job_button("Evaluate", _JOB_TITLE):
        options: dict[str, Any] = {name: expand_path(text) or None for name, text in texts.items()}
        job_panel.start_job(
            _JOB_TITLE,
            partial(calibwb.evaluate, study.path, require_path(data, "New data"), samples=samples, **options),
            describe=_format_conclusion,
            select=lambda report: {"evaluation": str(report.number)},
        )


def _format_conclusion(report: EvaluationReport) -> str:
    advice = "Recalibrate." if report.recalibrate else "Recalibration is not indicated."
    return f"{report.verdict.capitalize()}, on {report.samples} new samples. {advice}"


def _is_of_current_run(study: Study, report: EvaluationReport) -> bool:
    if report.run != study.current.run:
        return False
    return report.plan_sha256 == hash_path(study.get_run_directory(report.run) / "plan.json")


def _show_report(study: Study, report: EvaluationReport) -> None:
    if _is_of_current_run(study, report):
        severity = "warning" if report.verdict == "pass" and report.recalibrate else report.verdict
        widgets.show_alert(severity, _format_conclusion(report), report.summary)
    else:
        message = f"It measured the run '{report.run}' as it was at {report.created}. Evaluate again."
        widgets.show_alert("warning", "This evaluation is not of the current run", message)
        widgets.show_alert("note", _format_conclusion(report), report.summary)
    widgets.show_table(evaluation_tables.format_figure_rows(report), "figures")
    widgets.show_findings(report.findings)
    inputs_tab, layers_tab = st.tabs(["Drift of the inputs", "Saturation of the layers"])
    with inputs_tab:
        widgets.show_table(evaluation_tables.format_input_rows(report), "input-drift")
        st.caption("Each pair runs from the study's samples to the new data.")
    with layers_tab:
        widgets.show_table(evaluation_tables.format_layer_rows(report), "layer-drift")
        st.caption("Each pair runs from the held-out samples to the new data. Saturated values lie outside the range.")


def _show_history(reports: list[EvaluationReport]) -> None:
    if len(reports) < 2:
        return
    st.subheader("History")
    widgets.show_chart(
        _plot_history(reports), "The first output on each evaluation's data, and on the held-out samples."
    )
    widgets.show_table(evaluation_tables.format_history_rows(reports), "evaluations")


def _plot_history(reports: list[EvaluationReport]) -> Any:
    is_label = reports[-1].outputs[0].agreement is not None
    rows = [
        {"evaluation": report.number, "data": name, "value": output.agreement if is_label else output.centred_db}
        for report in reports
        for name, output in (("Held-out", report.signed.outputs[0]), ("New", report.outputs[0]))
    ]
    axis = alt.Axis(title="Equal to FP32", format="%") if is_label else alt.Axis(title="Centred SQNR (dB)")
    colors = alt.Scale(domain=["Held-out", "New"], range=[charts.GRAY, charts.BLUE])
    return (
        alt.Chart(pd.DataFrame(rows), height=260)
        .mark_line(point=True)
        .encode(
            alt.X("evaluation:O", title="Evaluation", axis=alt.Axis(labelAngle=0)),
            alt.Y("value:Q", axis=axis, scale=alt.Scale(zero=False)),
            alt.Color("data:N", scale=colors, legend=alt.Legend(title=None, orient="top")),
            tooltip=["evaluation", "data", alt.Tooltip("value:Q", format=".3~f")],
        )
    )
