"""The verdict and its reasons, FP32 against INT8, the main causes of error, and the next step."""

import streamlit as st

from calibwb.approval.policy import SignoffPolicy
from calibwb.approval.report import summarize_gates
from calibwb.common.errors import InputError
from calibwb.report import charts, formatting
from calibwb.study.schema import RunRecord
from calibwb.study.storage import StoredRun
from calibwb.ui import session_state, widgets
from calibwb.ui.standing import get_standing, show_standing
from calibwb.ui.verdict import RunVerdict, get_verdict
from calibwb.ui.views import before_after


def show_page() -> None:
    st.title("Overview")
    run = session_state.get_run()
    record = run.record
    try:
        _show_verdict(run, get_verdict(run))
    except InputError as error:
        widgets.show_alert("error", "No verdict", str(error))
    widgets.show_metrics(_format_metrics(record))
    st.caption(f"Simulated on {run.study.manifest.holdout} held-out samples. {formatting.SQNR_EXPLANATION}")
    before_after.show_comparison(run)

    st.subheader("Where the error comes from")
    widgets.show_chart(
        charts.plot_shares(record.layers[:8]),
        f"Each layer's share of the output's squared error. Weights cause {record.weights_share:.0%} of it in all.",
    )
    for diagnosis in record.diagnoses[:3]:
        widgets.show_diagnosis(diagnosis)


def _format_metrics(record: RunRecord) -> dict[str, str]:
    output = record.outputs[0]
    if output.agreement is None:
        metrics = {
            "Centred SQNR": formatting.format_decibels(output.centred_db),
            "Plain SQNR": formatting.format_decibels(output.sqnr_db),
        }
    else:
        metrics = {
            "Outputs equal to FP32": formatting.format_percentage(output.agreement),
            "SQNR before the labels": formatting.format_decibels(record.error_db),
        }
    for metric in record.metrics[:1]:
        # FP32 always agrees with itself.
        if metric.name != "agreement":
            metrics[f"FP32 {metric.title}"] = formatting.format_metric_value(metric.name, metric.fp32)
        metrics[f"INT8 {metric.title}"] = formatting.format_metric_value(metric.name, metric.int8)
    return metrics


def _show_verdict(run: StoredRun, result: RunVerdict) -> None:
    manifest = run.study.manifest
    policy_name = "default" if result.policy == SignoffPolicy() else "latest report's"
    # The summary names the first failures only, so those that explain the others come first.
    gates = sorted(result.gates, key=lambda gate: gate not in result.input_failures)
    widgets.show_alert(
        result.verdict,
        f"{result.verdict.capitalize()}, by the {policy_name} policy, on {result.source} evidence",
        summarize_gates(gates, manifest.holdout, manifest.task.span is not None),
    )
    if standing := get_standing(run.study, run.record.name):
        show_standing(standing)
    errors = [finding for finding in result.findings if finding.severity == "error"]
    widgets.show_findings(errors)
    if warnings := [finding for finding in result.findings if finding.severity == "warning"]:
        label = "1 warning" if len(warnings) == 1 else f"{len(warnings)} warnings"
        with st.expander(f":orange[{label}]", expanded=bool(result.input_failures)):
            widgets.show_findings(warnings)
    with st.container(horizontal=True, vertical_alignment="center"):
        _show_next_step(run, result, has_errors=bool(errors))


def _show_next_step(run: StoredRun, result: RunVerdict, has_errors: bool) -> None:
    if result.verdict == "pass":
        st.markdown("**Next:**", width="content")
        session_state.show_page_link("sign-off", "Review and sign off")
    elif result.input_failures:
        st.markdown(
            "**Next:** correct the data, its preprocessing or its labels, and collect again. Tuning cannot help."
        )
        session_state.show_page_link("data", "Inspect the samples")
    elif has_errors:
        st.markdown("**Next:** resolve the errors above. Tuning does not remove them.")
    elif result.verdict == "inconclusive":
        st.markdown("**Next:** collect again with more held-out data, or reduce the error.", width="content")
        session_state.show_page_link("what-if", "Tune, or try a change")
    else:
        st.markdown("**Next:**", width="content")
        label = "Raise the precision of the worst layers" if run.record.tuning else "Tune, or try a change"
        session_state.show_page_link("what-if", label)
