"""The table and the chart of a sweep, for the terminal and the dashboard."""

from typing import Any, get_args

from calibwb.common.findings import Basis
from calibwb.common.formatting import format_name_list
from calibwb.metrics.output_error import OutputErrorMetrics
from calibwb.report.formatting import Row, format_metric_value
from calibwb.report.summary import describe_output
from calibwb.workflows.sweep_results import ProfileEvidence, SweepResult, TargetResult


def format_target_rows(result: SweepResult) -> list[Row]:
    """Return one row for each target that was tuned. The metric's heading has its FP32 value."""
    rows = []
    for target in result.targets:
        if target.scheme is None:
            continue
        row = {"Target": target.target, "Verdict": target.verdict}
        for metric in target.metrics[:1]:
            heading = f"{metric.title} (FP32 {_format_fp32_value(result)})"
            row[heading] = format_metric_value(metric.name, metric.int8)
        output = _select_output(target)
        row["Centred SQNR" if output.agreement is None else "Equal to FP32"] = describe_output(output)[1]
        row["Scheme"] = f"{target.scheme.name}, {target.scheme.activations}"
        row["Quantizers"] = f"{target.quantizers} ({target.wide} wide)" if target.wide else str(target.quantizers)
        row["CPU fallbacks"] = _describe_cuts(target)
        row["Profile rules"] = _describe_evidence(target.profile)
        rows.append(row)
    return rows


def _format_fp32_value(result: SweepResult) -> str:
    """The targets' FP32 values differ by rounding, so the first one stands for all."""
    metric = next(target.metrics[0] for target in result.targets if target.metrics)
    return format_metric_value(metric.name, metric.fp32)


def _select_output(target: TargetResult) -> OutputErrorMetrics:
    """Return the first float output, or else the first."""
    return next((output for output in target.outputs if output.centred_db is not None), target.outputs[0])


def _describe_cuts(target: TargetResult) -> str:
    ops = list(dict.fromkeys(op for cut in target.cuts for op in cut.ops))
    if target.cuts:
        return f"{len(target.cuts)} ({format_name_list(ops)})"
    return "none" if target.profile.lists_operators else "unknown"


def _describe_evidence(evidence: ProfileEvidence) -> str:
    counts = evidence.rule_counts
    return ", ".join(f"{counts[basis]} {basis}" for basis in get_args(Basis) if counts.get(basis))


def plot_targets(result: SweepResult) -> Any:
    """Plot each target's fidelity to FP32 as a bar in the color of its verdict, labelled with its task metric."""
    # The chart libraries take a second to load, and the terminal's table does not need them.
    import altair as alt
    import pandas as pd

    from calibwb.report.charts import GRAY, GREEN, ORANGE, RED

    rows = []
    title = "Centred SQNR (dB)"
    for target in result.targets:
        if target.scheme is None:
            continue
        output = _select_output(target)
        labels = [describe_output(output)[1]]
        labels += [f"{item.title} {format_metric_value(item.name, item.int8)}" for item in target.metrics[:1]]
        value = output.centred_db
        if value is None:
            title = "Equal to FP32 (%)"
            value = 100 * (output.agreement or 0)
        name = f"{target.target} ({target.scheme.name})"
        rows.append({"target": name, "value": value, "verdict": target.verdict, "label": ", ".join(labels)})
    frame = pd.DataFrame(rows)
    base = alt.Chart(frame.assign(end=frame.value.clip(lower=0)), height=alt.Step(30)).encode(
        y=alt.Y("target:N", sort=list(frame.target), title=None, axis=alt.Axis(labelLimit=240))
    )
    colors = alt.Scale(domain=["pass", "inconclusive", "fail"], range=[GREEN, ORANGE, RED])
    bars = base.mark_bar().encode(
        x=alt.X("value:Q", title=title, axis=alt.Axis(grid=False, tickCount=5)),
        color=alt.Color("verdict:N", scale=colors, legend=alt.Legend(title=None, orient="top")),
    )
    return bars + base.mark_text(align="left", dx=5, color=GRAY).encode(x=alt.X("end:Q", title=title), text="label:N")
