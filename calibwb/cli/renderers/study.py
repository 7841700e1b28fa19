"""Terminal text for the commands that create and export runs. Result types are imported for annotations only."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING

from calibwb.cli.console import MAX_TABLE_ROWS, ConsoleWriter
from calibwb.common.formatting import format_shape
from calibwb.report import formatting
from calibwb.report.formatting import format_decibels
from calibwb.report.precision_curve import format_curve_rows
from calibwb.study.paths import StudyPaths

if TYPE_CHECKING:
    from calibwb.study.schema import RunRecord, TuningHistory
    from calibwb.workflows.capture import CaptureResult
    from calibwb.workflows.demo import DemoResult
    from calibwb.workflows.export import ExportResult
    from calibwb.workflows.runs import RunList

_MAX_DIAGNOSES = 3


def write_run(console: ConsoleWriter, run: "RunRecord", study: str) -> None:
    # Imported here so that `--help` does not load the metrics.
    from calibwb.metrics.damage import describe_destruction

    if evidence := describe_destruction(run.outputs, run.metrics):
        console.write_line(f"Quantization destroys this model: {evidence}.", "bold red")
    wide_type = run.profile.wide_type or "16-bit"
    console.write_heading(
        f"Run '{run.name}', simulated for {run.profile.title}: {run.quantizers} activations quantized, "
        f"{run.wide} as {wide_type}"
    )
    if run.tuning:
        _write_tuning(console, run.tuning, wide_type)
    console.write_table(formatting.format_output_rows(run.outputs))
    console.write_table(formatting.format_metric_rows(run.metrics))
    _write_layers(console, run)
    for diagnosis in run.diagnoses[:_MAX_DIAGNOSES]:
        console.write_heading(formatting.format_diagnosis_title(diagnosis))
        console.write_line(f"{diagnosis.evidence} {formatting.describe_remedy(diagnosis)}", indent=2)
        if diagnosis.remedy:
            console.write_command(diagnosis.remedy)
    console.write_findings(run.findings)
    console.write_heading("Next")
    console.write_command(f"calibwb dashboard {shlex.quote(study)}")
    if not run.tuning:
        console.write_command(f"calibwb tune {shlex.quote(study)}")
    console.write_command(f"calibwb compile {shlex.quote(study)}   # needs the vendor's toolchain")
    console.write_command(f"calibwb signoff {shlex.quote(study)}")


def _write_tuning(console: ConsoleWriter, history: "TuningHistory", wide_type: str) -> None:
    console.write_table(formatting.format_pass_rows(history))
    console.write_table(format_curve_rows(history.curve, wide_type))
    if history.curve:
        console.write_line("On validation data, before weights and biases are tuned.", "dim")
    for reason in history.left_out:
        console.write_line(f"Skipped: {reason}.")


def _write_layers(console: ConsoleWriter, run: "RunRecord") -> None:
    console.write_table(
        {
            "Layer, worst first": layer.name,
            "Op": layer.op,
            "Share": f"{layer.share:.1%}",
            "Isolated": format_decibels(layer.isolated_db),
            "Cumulative": format_decibels(layer.cumulative_db),
            "Clipped": f"{layer.clipped:.2%}",
            "Weights": format_decibels(layer.weights_db),
        }
        for layer in run.layers[:MAX_TABLE_ROWS]
    )
    console.write_line(
        f"Of {len(run.layers)} layers; --json and the dashboard have all. "
        f"Weights cause {run.weights_share:.0%} of the error, activations {1 - run.weights_share:.0%}.",
        "dim",
    )


def write_runs(console: ConsoleWriter, result: "RunList", study: str) -> None:
    if not result.runs:
        console.write_line(f"There are no runs yet. Create one with: calibwb analyze {shlex.quote(study)}")
    console.write_table(formatting.format_run_rows(result.runs))
    if result.diff:
        console.write_heading(formatting.format_run_diff(result.diff))
        samples = result.diff.samples
        if len(samples) > MAX_TABLE_ROWS:
            samples = samples[: MAX_TABLE_ROWS // 2] + samples[-MAX_TABLE_ROWS // 2 :]
        console.write_table(
            {"Most changed samples": sample.origin, "Gain": f"{sample.gain_db:+.1f} dB"} for sample in samples
        )
    console.write_findings(result.findings)


def write_export(console: ConsoleWriter, result: "ExportResult", _: str) -> None:
    console.write_heading(f"Wrote {result.path}")
    if result.unfused_db is not None:
        console.write_line(
            f"In ONNX Runtime, on a few held-out samples: {format_decibels(result.unfused_db)} as written, "
            f"{format_decibels(result.fused_db)} with fused kernels."
        )
    console.write_findings(result.findings)


def write_capture(console: ConsoleWriter, result: "CaptureResult", _: str) -> None:
    console.write_heading(f"Wrote {result.path}, with fp32/LAYER and int8/LAYER for {len(result.layers)} layer(s)")
    layers = list(result.layers.items())[:MAX_TABLE_ROWS]
    console.write_table({"Layer": name, "Shape": format_shape(shape)} for name, shape in layers)


def write_demo(console: ConsoleWriter, result: "DemoResult", _: str) -> None:
    layout = result.collection.inputs[0]
    console.write_heading("1. collect: a small forecaster, trained just now on a synthetic series")
    console.write_line(
        f"The model takes {format_shape(layout.model_shape)}; the compiler's samples are derived to be "
        f"{format_shape(layout.sample_shape)}."
    )
    minmax_db = format_decibels(result.analysis.outputs[0].centred_db)
    console.write_heading(f"2. analyze: {minmax_db} centred SQNR in simulated INT8")
    console.write_table(
        {"Layer, worst first": layer.name, "Op": layer.op, "Share of the error": f"{layer.share:.1%}"}
        for layer in result.analysis.layers[:5]
    )
    console.write_heading(f"3. tune: {format_decibels(result.tuned.outputs[0].centred_db)}")
    passes = result.tuned.tuning.steps if result.tuned.tuning else []
    kept_names = ", ".join(tuning_pass.name for tuning_pass in passes if tuning_pass.kept)
    console.write_line(f"Kept: {kept_names or 'nothing'}.")
    console.write_heading(f"4. signoff: {result.review.verdict}")
    console.write_line(f"{result.review.summary} See {StudyPaths(Path(result.study)).report.html}")
    console.write_findings(finding for finding in result.collection.findings if finding.code == "study-backup")
    console.write_heading("Next")
    console.write_command(f"calibwb dashboard {shlex.quote(result.study)}")
