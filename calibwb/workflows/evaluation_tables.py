"""The table rows of an evaluation, for the terminal and the dashboard."""

from collections.abc import Sequence
from pathlib import PurePath

from calibwb.report.formatting import Row, format_decibels, format_metric_value
from calibwb.report.summary import describe_output
from calibwb.workflows.evaluation_history import EvaluationReport


def format_figure_rows(report: EvaluationReport) -> list[Row]:
    """Return each metric and output on the new data, beside its value on the held-out samples."""
    signed_metrics = {metric.name: metric for metric in report.signed.metrics}
    rows = []
    for metric in report.metrics:
        signed = signed_metrics.get(metric.name)
        signed_values = (signed.fp32, signed.int8) if signed else (None, None)
        values = (*signed_values, metric.fp32, metric.int8)
        cells = ["-" if value is None else format_metric_value(metric.name, value) for value in values]
        rows.append([metric.title, *cells])
    for signed_output, output in zip(report.signed.outputs, report.outputs, strict=True):
        title, value = describe_output(output)
        rows.append([title, "-", describe_output(signed_output)[1], "-", value])
    headings = ("Figure", "Signed FP32", "Signed INT8", "New FP32", "New INT8")
    return [dict(zip(headings, row, strict=True)) for row in rows]


def format_input_rows(report: EvaluationReport) -> list[Row]:
    return [
        {
            "Input channel": item.channel,
            "Drift": ", ".join(change.kind for change in item.changes) or "none",
            "Mean": f"{item.reference.level:.4g} to {item.new.level:.4g}",
            "Standard deviation": f"{item.reference.spread:.3g} to {item.new.spread:.3g}",
            "Noise": f"{item.reference.noise:.3g} to {item.new.noise:.3g}" if item.reference.noise else "-",
        }
        for item in report.inputs
    ]


def format_layer_rows(report: EvaluationReport) -> list[Row]:
    return [
        {
            "Layer": layer.name,
            "Saturated": f"{layer.signed_saturated:.2%} to {layer.saturated:.2%}",
            "RMS ratio": f"{layer.rms_ratio:.3g}",
            "Cumulative SQNR": " to ".join(map(format_decibels, [layer.signed_cumulative_db, layer.cumulative_db])),
        }
        for layer in report.layers
    ]


def format_history_rows(reports: Sequence[EvaluationReport]) -> list[Row]:
    return [
        {
            "No.": report.number,
            "Date": report.created.partition(" ")[0],
            "Data": PurePath(report.data).name or report.data,
            "Run": report.run,
            "Fidelity": describe_output(report.outputs[0])[1],
            "Drift": ", ".join(dict.fromkeys(change.kind for item in report.inputs for change in item.changes))
            or "none",
            "Verdict": report.verdict,
            "Recalibrate": "yes" if report.recalibrate else "no",
        }
        for report in reports
    ]
