"""Estimate and measure a change of the recipe, tune, and compare runs."""

from functools import partial
from typing import get_args

import streamlit as st

import calibwb
from calibwb.analysis.gain_estimation import estimate_change_gain_db
from calibwb.analysis.run_diff import compute_run_diff, summarize_run
from calibwb.backends.delivery import resolve_delivery
from calibwb.common.errors import InputError
from calibwb.profiles.schema import Method
from calibwb.quantization.range_estimators import RANGE_ESTIMATORS
from calibwb.quantization.recipe import LayerOverride, QuantizationRecipe
from calibwb.report import formatting
from calibwb.study.storage import StoredRun
from calibwb.ui import job_panel, session_state, widgets
from calibwb.ui.views import tuning

_MEASUREMENT_TITLE = "Measurement"
_SWITCH_TITLE = "Switching the current run"


def show_page() -> None:
    st.title("What if")
    run = session_state.get_run()
    with st.container():
        _show_measurement(run)
        _show_switch_button(run)
    change_tab, tune_tab, compare_tab = st.tabs(["Change", "Tune", "Compare runs"])
    with change_tab:
        _show_change_tab(run)
        _show_remedies(run)
    with tune_tab:
        tuning.show_tuning(run)
    with compare_tab:
        _show_compare_tab(run)


def _show_measurement(run: StoredRun) -> None:
    """Show the estimate beside the measurement, if the URL names `run` as the one just measured, and its base."""
    base_name = session_state.get_selection("base")
    if session_state.get_selection("measured") != run.record.name or base_name not in run.study.list_run_names():
        return
    base = session_state.get_run(base_name)
    added_overrides = run.record.recipe.overrides[len(base.record.recipe.overrides) :]
    method = session_state.get_selection("method")
    estimate_db = estimate_change_gain_db(base, added_overrides, method if method in RANGE_ESTIMATORS else None)
    diff = compute_run_diff(base, run)
    widgets.show_metrics(
        {
            "SQNR before": formatting.format_decibels(base.record.error_db),
            "SQNR after": formatting.format_decibels(run.record.error_db),
            "Estimated gain": f"{estimate_db:+.1f} dB",
            "Measured gain": f"{diff.gain_db:+.1f} dB",
        }
    )
    st.caption(widgets.escape_markdown(formatting.format_run_diff(diff)))


def _show_switch_button(run: StoredRun) -> None:
    study = run.study
    name = run.record.name
    if name == study.current.run or run.record.profile != study.manifest.profile:
        return
    if job_panel.show_job_button("Make this run current", _SWITCH_TITLE, type="secondary"):
        job_panel.start_job(
            _SWITCH_TITLE,
            partial(calibwb.runs, study.path, use=name),
            describe=lambda result: " ".join(
                [f"compiler/ is now written from '{name}'.", *(finding.message for finding in result.findings)]
            ),
        )


def _show_change_tab(run: StoredRun) -> None:
    record = run.record
    by_name = {layer.name: layer for layer in record.layers}
    precisions = {"float": "Float"}
    if wide_type := record.profile.wide_type:
        precisions = {"16": f"{wide_type} output", "w16": f"{wide_type.removeprefix('u')} weights"} | precisions
    # The keys name the run, so that a change to one run is not carried over to the next.
    names = st.multiselect(
        "Layers to raise, worst first",
        list(by_name),
        format_func=lambda name: f"{by_name[name].share:.1%} · {name}",
        key=f"raised-{record.name}",
    )
    left, right = st.columns([3, 2])
    precision = left.radio("To", list(precisions), format_func=precisions.__getitem__, horizontal=True)
    method = right.selectbox(
        "Range method", get_args(Method), index=None, placeholder="As in this run", key=f"method-{record.name}"
    )
    overrides = [f"{layer}={precision}" for layer in names]
    recipe = QuantizationRecipe(overrides=[LayerOverride.from_text(text) for text in overrides])
    gain_db = estimate_change_gain_db(run, recipe.overrides, method)
    current, estimated = st.columns(2)
    current.metric("Plain output SQNR now", formatting.format_decibels(record.error_db), border=True, height="stretch")
    estimated.metric(
        "Estimated with the change",
        formatting.format_decibels(record.error_db + gain_db),
        f"{gain_db:+.1f} dB" if gain_db else None,
        border=True,
    )
    st.caption("The estimate is first order, from each layer's share, and can be several dB too high. Measure it.")
    with st.container():
        _show_undeliverable_settings(run, recipe.replace(method=method) if method else recipe)
    _show_measure_form(run, overrides, method)


def _show_undeliverable_settings(run: StoredRun, recipe: QuantizationRecipe) -> None:
    """Warn of the settings of `recipe` that the target's compile.py does not apply."""
    if dropped := resolve_delivery(recipe, run.record.profile).dropped:
        message = f"It does not apply {'; '.join(dropped)}. A run that depends on that fails sign-off."
        widgets.show_alert("warning", "compile.py cannot build this change", message)


def _show_measure_form(run: StoredRun, overrides: list[str], method: Method | None) -> None:
    run_names = run.study.list_run_names()
    default_name = run.study.find_unused_run_name("what-if")
    with st.container(horizontal=True, vertical_alignment="bottom"):
        # The key changes with each new run, which clears the field.
        name = st.text_input("Save as", key=f"save-as-{len(run_names)}", placeholder=default_name).strip()
        is_clicked = job_panel.show_job_button(
            "Measure and save", _MEASUREMENT_TITLE, disabled=not (overrides or method)
        )
    if is_clicked:
        with job_panel.catch_input_errors():
            if name and run.study.get_run_directory(name).exists():
                raise InputError(f"The run '{name}' already exists. Enter another name.")
            _start_measurement(run, name or default_name, overrides, method)


def _start_measurement(run: StoredRun, name: str, overrides: list[str], method: Method | None) -> None:
    base_name = run.record.name
    job_panel.start_job(
        _MEASUREMENT_TITLE,
        partial(calibwb.analyze, run.study.path, name=name, base=base_name, method=method, overrides=overrides),
        describe=lambda record: f"'{name}' gains {record.error_db - run.record.error_db:+.1f} dB over '{base_name}'.",
        select=lambda _: {"run": name, "measured": name, "base": base_name, "method": method or ""},
    )


def _show_remedies(run: StoredRun) -> None:
    diagnoses = [diagnosis for diagnosis in run.record.diagnoses if diagnosis.overrides]
    if diagnoses:
        st.subheader("Remedies")
    for diagnosis in diagnoses:
        widgets.show_diagnosis(diagnosis)
        key = f"apply-{diagnosis.cause}"
        if job_panel.show_job_button("Apply in a new run", _MEASUREMENT_TITLE, type="secondary", key=key):
            _start_measurement(run, run.study.find_unused_run_name("remedy"), diagnosis.overrides, None)


def _show_compare_tab(run: StoredRun) -> None:
    study = run.study
    names = study.list_run_names()
    summaries = [summarize_run(session_state.get_run(name).record, study.current.run) for name in names]
    widgets.show_table(formatting.format_run_rows(summaries), "runs")
    if others := [name for name in names if name != run.record.name]:
        diff = compute_run_diff(session_state.get_run(st.selectbox("Compare this run against", others)), run)
        st.markdown(widgets.escape_markdown(formatting.format_run_diff(diff)))
        rows = [{"Gain (dB)": round(sample.gain_db, 1), "Sample": sample.origin} for sample in diff.samples]
        widgets.show_table(rows, "difference", height=248)
