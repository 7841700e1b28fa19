"""The compatibility findings for compiler/model.onnx, and the cost of each op."""

from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import streamlit as st

from calibwb.profiles.schema import TargetProfile
from calibwb.study.storage import Study
from calibwb.ui import job_panel, session_state, widgets
from calibwb.workflows.check import CheckResult, check

_JOB_TITLE = "Check"
_COLUMNS: dict[str, Any] = {
    "op": "Op",
    "flops": st.column_config.NumberColumn("FLOPs", format="localized"),
    "parameters": st.column_config.NumberColumn("Parameters", format="localized"),
    "bytes": st.column_config.NumberColumn("INT8 bytes", format="localized"),
    "on_device": "On the NPU",
    # Last, because a long name would push the figures out of view.
    "layer": "Layer",
}


def show_page() -> None:
    st.title("Check")
    study = session_state.get_study()
    st.caption(
        widgets.escape_markdown(
            f"compiler/model.onnx against the rules of {study.manifest.profile.title}. No vendor compiler was run."
        )
    )
    if result := _get_result(study):
        _show_result(study, result)


def _get_result(study: Study) -> CheckResult | None:
    """Return the result for the model's file and the profile as they are now, or else start the job that gives it."""
    profile = study.manifest.profile
    model = study.paths.compiler / "model.onnx"
    key = repr((session_state.compute_change_key([model]), profile.model_dump_json()))
    job = job_panel.find_job(_JOB_TITLE)
    if job and job.is_active:
        st.info("Checking the model.")
        return None
    if job and job.state == "succeeded":
        checked_key, result = job.result
        if checked_key == key:
            return result
    elif job:
        st.warning("The last check did not finish.")
        if not st.button("Check again", type="primary"):
            return None
    job_panel.start_job(_JOB_TITLE, partial(_check_model, model, profile, key), describe=None, is_exclusive=False)


def _check_model(model: Path, profile: TargetProfile, key: str) -> tuple[str, CheckResult]:
    return key, check(model, target=profile)


def _show_result(study: Study, result: CheckResult) -> None:
    widgets.show_metrics(
        {
            "FLOPs per sample": f"{result.flops:,}",
            "Parameters": f"{result.parameters:,}",
            "CPU fallbacks": str(len(result.cuts)),
        }
    )
    widgets.show_findings(result.findings, "The model violates no known rule.")
    if study.manifest.fixes:
        st.subheader("Already rewritten for this target")
        st.markdown("\n".join(f"- {widgets.format_message(fix)}" for fix in study.manifest.fixes))
    st.subheader("Cost of each op")
    st.caption("A multiply-add counts as two FLOPs. These are operation counts, not the chip's latency.")
    costs = pd.DataFrame(map(vars, result.ops), columns=list(_COLUMNS)).sort_values("flops", ascending=False)
    widgets.show_table(costs, "ops", column_config=_COLUMNS)
