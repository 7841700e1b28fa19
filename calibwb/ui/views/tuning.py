"""The Tune tab of the What if page: the options of `tune`, and the passes of a tuned run."""

from functools import partial
from typing import Any

import streamlit as st

import calibwb
from calibwb.report import charts, formatting
from calibwb.report.precision_curve import format_curve_rows
from calibwb.study.schema import RunRecord, TuningHistory
from calibwb.study.storage import StoredRun
from calibwb.ui import job_panel, widgets
from calibwb.ui.effort_fields import show_effort_fields

_JOB_TITLE = "Tuning"
_BUDGET_UNITS = {
    "activations": "of the activations",
    "tensors": "of the activations and weights",
    "bytes": "more bytes moved",
    "macs": "of the MACs",
}


def show_tuning(run: StoredRun) -> None:
    study = run.study
    options: dict[str, Any] = {}
    if wide_type := study.manifest.profile.wide_type:
        options |= _show_precision_fields(wide_type)
    options["add_layers"] = st.checkbox("Add, split or widen layers where that gains", value=True)
    options |= show_effort_fields()
    if job_panel.show_job_button("Start tuning", _JOB_TITLE):
        job_panel.start_job(
            _JOB_TITLE,
            partial(calibwb.tune, study.path, **options),
            describe=lambda record: f"'{record.name}' has an SQNR of {formatting.format_decibels(record.error_db)}.",
            select=lambda record: {"run": record.name},
        )
    if run.record.tuning is None:
        return
    if run.record.name != study.current.run:
        message = (
            f"This run is not current; '{study.current.run}' is. Tuning keeps a current run that is better on "
            "validation data. To switch, press 'Make this run current'."
        )
        st.info(widgets.escape_markdown(message))
    _show_history(run.record, run.record.tuning)


def _show_precision_fields(wide_type: str) -> dict[str, Any]:
    """Show the mixed-precision fields, and return them as arguments of `tune`."""
    if st.checkbox(f"Make every activation {wide_type} (W8A16)"):
        return {"activation_bits": 16}
    budget_column, unit_column, goal_column = st.columns(3)
    percentage = budget_column.number_input(f"Budget for {wide_type} (%)", 0, 100, step=5)
    unit = unit_column.selectbox("Budget unit", list(_BUDGET_UNITS), format_func=_BUDGET_UNITS.__getitem__)
    goal = goal_column.text_input("Goal", placeholder="30 (dB), or top1:0.5%").strip()
    return {"budget": f"{unit}:{percentage}%" if percentage else None, "goal": goal or None}


def _show_history(record: RunRecord, tuning: TuningHistory) -> None:
    st.subheader("The gain of each pass")
    widgets.show_table(formatting.format_pass_rows(tuning), "steps")
    for reason in tuning.left_out:
        st.caption(widgets.format_message(f"Skipped: {reason}."))
    if not tuning.curve:
        return
    st.subheader("What another budget would give")
    curve_charts = charts.plot_budget_curves(tuning)
    for column, chart in zip(st.columns(len(curve_charts)), curve_charts, strict=True):
        column.altair_chart(chart, width="stretch")
    st.caption(formatting.CURVE_EXPLANATION)
    widgets.show_table(format_curve_rows(tuning.curve, record.profile.wide_type or "16-bit"), "budgets")
