"""Tune the model for several targets on the same samples, and compare them."""

from functools import partial
from pathlib import Path

import streamlit as st

import calibwb
from calibwb.profiles.schema import list_profile_names
from calibwb.report.standing import load_study_policy
from calibwb.study.storage import Study
from calibwb.ui import job_panel, session_state, widgets
from calibwb.ui.effort_fields import show_effort_fields
from calibwb.ui.path_fields import expand_path
from calibwb.workflows import sweep_tables
from calibwb.workflows.sweep_results import SweepResult, TargetResult, load_sweep

_JOB_TITLE = "Sweep"


def show_page() -> None:
    st.title("Sweep")
    study = session_state.get_study()
    st.caption("Each target is checked and tuned on the same samples. This study's runs and compiler/ do not change.")
    paths = study.paths
    change_key = session_state.compute_change_key([paths.sweep_record, paths.manifest, paths.model, paths.data])
    result = _load_sweep_cached(study.path, change_key)
    _show_form(study, [target.target for target in result.targets] if result else [study.manifest.profile.name])
    if result:
        _show_result(study, result)
    elif paths.sweep_record.exists():
        st.warning("The last sweep is out of date: the study's model or samples have changed since.")


@st.cache_resource(max_entries=8, show_spinner=False)
def _load_sweep_cached(path: Path, change_key: int) -> SweepResult | None:
    return load_sweep(Study(path))


def _show_form(study: Study, default_targets: list[str]) -> None:
    targets = st.multiselect(
        "Targets",
        sorted({*list_profile_names(), *default_targets}),
        default_targets,
        accept_new_options=True,
        help="You can also type a target with its chip, such as rknn:rk3576, or the path of a profile.",
    )
    budget = st.slider("Activations that may be 16-bit, where the target has such a type (%)", 0, 50)
    options = show_effort_fields("It applies to each target.")
    if job_panel.show_job_button("Start the sweep", _JOB_TITLE, disabled=not targets):
        specs = list(map(expand_path, targets))
        function = partial(calibwb.sweep, study.path, specs, budget=f"{budget}%" if budget else None, **options)
        job_panel.start_job(_JOB_TITLE, function, describe=_describe_result)


def _describe_result(result: SweepResult) -> str:
    return "; ".join(f"{target.target}: {target.verdict or 'not tuned'}" for target in result.targets) + "."


def _show_result(study: Study, result: SweepResult) -> None:
    st.subheader("Result")
    if result.policy != load_study_policy(study):
        message = "The study's policy differs from this sweep's. Another sweep applies it, and reuses the tuned runs."
        widgets.show_alert("warning", "These verdicts are by another policy", message)
    widgets.show_chart(
        sweep_tables.plot_targets(result),
        f"Simulated on the same {result.samples} held-out samples, at {result.created}.",
    )
    widgets.show_table(sweep_tables.format_target_rows(result), "targets")
    for target in result.targets:
        if target.error:
            widgets.show_alert("error", f"{target.target} was not tuned", target.error)
        else:
            _show_target(study, target)


def _show_target(study: Study, target: TargetResult) -> None:
    with st.expander(widgets.escape_markdown(f"{target.target}: {target.verdict} · {target.title}")):
        st.markdown(widgets.format_message(target.summary))
        widgets.show_findings(target.findings)
        label = widgets.escape_markdown(f"Open the study for {target.target}")
        session_state.show_page_link("overview", label, study=str(study.path / target.directory), run=target.run)
