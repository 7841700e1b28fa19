"""Format results as text and table rows for the terminal, the dashboard and the report."""

from typing import Any

from calibwb.analysis.run_diff import RunDiff, RunSummary
from calibwb.approval.approval_log import ApprovalRecord
from calibwb.approval.device_comparison import OutputMetrics
from calibwb.approval.gates.verdicts import GateResult
from calibwb.approval.report import SignoffReport
from calibwb.metrics.output_error import OutputErrorMetrics, TaskMetricResult
from calibwb.metrics.sqnr import MAX_SQNR_DB
from calibwb.metrics.value_formatting import format_metric_value as format_metric_value
from calibwb.metrics.value_formatting import format_percentage as format_percentage
from calibwb.study.schema import Cause, Diagnosis, TuningHistory

Row = dict[str, Any]

_CAUSE_TITLES: dict[Cause, str] = {
    "clipping": "clipping",
    "rounding": "rounding",
    "outlier-channels": "outlier channels",
    "weights": "weight quantization",
    "shifted-mean": "a shifted mean",
    "unlike-concat": "mismatched ranges at a Concat",
    "scaler-on-device": "a scaler on the device",
    "drift": "drift from the calibration data",
}
_MAX_UNWRAPPED_LENGTH = 12
CURVE_EXPLANATION = (
    "On the validation part of the calibration data, before weights and biases are tuned, so the run itself is usually "
    "better. The orange point was chosen, and a dashed line is FP32."
)
SQNR_EXPLANATION = (
    "SQNR is the signal-to-quantization-noise ratio in dB: higher is better, and 20 dB is an error of 10%. "
    "Centred SQNR excludes the mean from the signal."
)


def format_decibels(value: float | None) -> str:
    if value is None:
        return "-"
    return "exact" if value >= MAX_SQNR_DB else f"{value:.1f} dB"


def is_short_cell(cell: object) -> bool:
    """Return whether a table shows `cell` on one line. Figures are short; names and sentences wrap."""
    return len(str(cell)) <= _MAX_UNWRAPPED_LENGTH


def describe_remedy(diagnosis: Diagnosis) -> str:
    """Return the sentence that introduces `diagnosis.remedy`, or that says why it is empty."""
    if not diagnosis.remedy:
        return diagnosis.no_remedy_reason
    if not diagnosis.measured_samples:
        return "An earlier release proposed this remedy without measuring its gain."
    return (
        f"The remedy should gain {diagnosis.expected_gain_db:.1f} ± {diagnosis.standard_error_db:.1f} dB, "
        f"as measured on {diagnosis.measured_samples} calibration samples."
    )


def format_diagnosis_title(diagnosis: Diagnosis) -> str:
    count = len(diagnosis.layers)
    noun = "layer" if count == 1 else "layers"
    return f"{diagnosis.share:.0%} of the error: {_CAUSE_TITLES[diagnosis.cause]}, in {count} {noun}"


def format_output_rows(outputs: list[OutputErrorMetrics]) -> list[Row]:
    has_agreement = any(output.agreement is not None for output in outputs)
    rows = []
    for output in outputs:
        row = {
            "Output": output.name,
            "SQNR": format_decibels(output.sqnr_db),
            "Centred": format_decibels(output.centred_db),
            "Worst channel": format_decibels(output.worst_channel_db),
        }
        if has_agreement:
            row["Equal to FP32"] = "-" if output.agreement is None else format_percentage(output.agreement)
        rows.append(row)
    return rows


def format_metric_rows(metrics: list[TaskMetricResult]) -> list[Row]:
    return [
        {
            "Metric": metric.title,
            "FP32": format_metric_value(metric.name, metric.fp32),
            "INT8": format_metric_value(metric.name, metric.int8),
        }
        for metric in metrics
    ]


def format_pass_rows(tuning: TuningHistory) -> list[Row]:
    rows = [("min-max", "", "-", format_decibels(tuning.start_db), "")]
    rows += [
        (
            step.name,
            "yes" if step.kept else "no",
            f"{step.gain_db:+.2f} dB" if step.noise_db is None else f"{step.gain_db:+.2f} ± {step.noise_db:.2f} dB",
            format_decibels(step.validation_db),
            step.detail,
        )
        for step in tuning.steps
    ]
    return [dict(zip(("Step", "Kept", "Gain", "On validation data", "Detail"), row, strict=True)) for row in rows]


def format_gate_rows(gates: list[GateResult]) -> list[Row]:
    return [
        {
            "Gate": gate.name,
            "Result": gate.verdict,
            "Measured": f"{_format_gate_value(gate, gate.value)} {gate.unit}",
            "95% interval": "-"
            if gate.low is None or gate.high is None
            else f"{_format_gate_value(gate, gate.low)} to {_format_gate_value(gate, gate.high)}",
            "Limit": f"at {'most' if gate.at_most else 'least'} {gate.limit:g}",
            "Blocks": str(gate.blocks or "-"),
            "Note": gate.note,
        }
        for gate in gates
    ]


def _format_gate_value(gate: GateResult, value: float) -> str:
    if gate.blocks is None:
        return f"{value:.0f}"
    return f"{value:.1f}" if gate.unit == "dB" else f"{value:.2f}"


def describe_subject(report: SignoffReport) -> dict[str, str]:
    """Return the evaluated data and scheme, by heading. A format-1 report does not record it."""
    if (scheme := report.scheme) is None:
        return {}
    layers_by_precision: dict[str, list[str]] = {}
    for item in scheme.raised_layers:
        weights = f", {item.weight_bits}-bit weights" if item.weight_bits else ""
        layers_by_precision.setdefault(f"output {item.output}{weights}", []).append(item.layer)
    raised = [f"{', '.join(layers)} ({precision})" for precision, layers in layers_by_precision.items()]
    subject = {
        "Held-out source": report.holdout_source,
        "Scheme": f"{scheme.name}; weights {scheme.weights}; activations {scheme.activations}; {scheme.method} ranges",
        "Raised layers": "; ".join(raised) or "none",
        "Inferred rules": ", ".join(scheme.inferred_rules) or "none",
    }
    if scheme.chip:
        subject["Chip"] = scheme.chip
    if toolchain := report.toolchain:
        if toolchain.artifact:
            subject["Compiled file"] = f"{toolchain.artifact} (SHA-256 {toolchain.artifact_sha256})"
        if toolchain.not_run:
            subject["Not run"] = " ".join(toolchain.not_run)
    return subject


def format_decision_rows(decisions: list[ApprovalRecord], is_report_up_to_date: bool = True) -> list[Row]:
    return [
        {
            "Decision": item.decision,
            "By": item.name,
            "Time": item.time,
            "Stands": _describe_decision_standing(item, decisions[index + 1 :], is_report_up_to_date),
            "Note": item.note,
        }
        for index, item in enumerate(decisions)
    ]


def _describe_decision_standing(
    item: ApprovalRecord, later_decisions: list[ApprovalRecord], is_report_up_to_date: bool
) -> str:
    if item.stale:
        return f"stale ({', '.join(item.stale)})"
    if any(other.decision != item.decision for other in later_decisions):
        return "superseded"
    return "yes" if is_report_up_to_date else "no: the record has changed"


def format_prediction_rows(simulation: OutputMetrics, device: OutputMetrics, device_title: str) -> list[Row]:
    """Return the figures of `simulation` beside those of `device`, whose column is headed `device_title`."""
    rows = []
    for simulated, measured in zip(simulation.outputs, device.outputs, strict=True):
        quantity = "centred SQNR" if simulated.agreement is None else "equal to FP32"
        rows.append([f"{simulated.name}: {quantity}", "-", _format_fidelity(simulated), _format_fidelity(measured)])
    simulated_metrics = {metric.name: format_metric_value(metric.name, metric.int8) for metric in simulation.metrics}
    for metric in device.metrics:
        fp32, int8 = (format_metric_value(metric.name, value) for value in (metric.fp32, metric.int8))
        rows.append([metric.title, fp32, simulated_metrics.get(metric.name, "-"), int8])
    return [dict(zip(("Figure", "FP32", "Simulation", device_title), row, strict=True)) for row in rows]


def _format_fidelity(output: OutputErrorMetrics) -> str:
    return format_decibels(output.centred_db) if output.agreement is None else format_percentage(output.agreement)


def format_run_rows(runs: list[RunSummary]) -> list[Row]:
    return [
        {
            "Run": run.name,
            "Current": "yes" if run.current else "",
            "Target": run.target,
            "Method": run.method,
            "16-bit activations": f"{run.wide} of {run.quantizers}",
            "SQNR": format_decibels(run.outputs[0].sqnr_db),
            "Centred": format_decibels(run.outputs[0].centred_db),
            "Task metric": "".join(
                f"{metric.title} {format_metric_value(metric.name, metric.int8)}" for metric in run.metrics[:1]
            ),
        }
        for run in runs
    ]


def format_run_diff(diff: RunDiff) -> str:
    interval = " (95% interval {:+.1f} to {:+.1f})".format(*diff.interval_db) if diff.interval_db else ""
    return (
        f"'{diff.second}' against '{diff.first}': {diff.gain_db:+.1f} dB{interval}; better on {diff.better} samples, "
        f"worse on {diff.worse}."
    )
