"""Terminal text for comparisons and sign-off. Result types are imported for annotations only."""

from pathlib import Path
from typing import TYPE_CHECKING

from calibwb.cli.console import STYLES, ConsoleWriter
from calibwb.report import formatting
from calibwb.report.formatting import format_decibels
from calibwb.study.paths import ReportPaths

if TYPE_CHECKING:
    from calibwb.approval.device_comparison import DeviceComparison
    from calibwb.approval.report import SignoffReport
    from calibwb.workflows.signoff import VerificationResult


def write_comparison(console: ConsoleWriter, comparison: "DeviceComparison", _: str) -> None:
    if comparison.withdrawal:
        console.write_heading(f"The comparison of run '{comparison.run}' is withdrawn: {comparison.withdrawal.reason}")
        return
    console.write_heading(comparison.explanation, "green" if comparison.agrees else "red")
    source = "the model" if comparison.stage == "final" else "the device"
    console.write_line(f"{comparison.samples} samples, read as {source}'s own outputs.")
    console.write_table(formatting.format_prediction_rows(comparison.simulation, comparison.device, "Device"))
    console.write_table(
        {
            "Dumped layer": layer.name,
            "Simulation": format_decibels(layer.simulated_db),
            "Device": format_decibels(layer.device_db),
        }
        for layer in comparison.layers
    )
    console.write_findings(comparison.findings)


def write_report(console: ConsoleWriter, report: "SignoffReport", study: str) -> None:
    console.write_heading(
        f"{report.verdict.upper()}: run '{report.run}', on {report.evidence} evidence", STYLES[report.verdict]
    )
    console.write_line(report.summary)
    for heading, text in formatting.describe_subject(report).items():
        console.write_line(f"{heading}: {text}", indent=2)
    console.write_table(formatting.format_gate_rows(report.gates))
    console.write_line(f"{report.runs_scored} run(s) have been scored on this held-out set.", "dim")
    console.write_table(formatting.format_decision_rows(report.decisions))
    console.write_findings(finding for finding in report.findings if finding.severity != "note")
    console.write_heading(
        f"Report: {ReportPaths(Path(study, report.directory)).html}, with report.json, junit.xml and summary.md"
    )


def write_verification(console: ConsoleWriter, result: "VerificationResult", _: str) -> None:
    if result.intact:
        console.write_heading("Nothing has changed since the report.", "green")
    else:
        console.write_heading("The study no longer matches the report.", "red")
    console.write_list(result.changes)
    console.write_table(formatting.format_decision_rows(result.decisions, result.intact))
