"""Terminal text for run, evaluate and sweep. Each function imports what only its command needs."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING

from calibwb.cli.console import MAX_TABLE_ROWS, STYLES, ConsoleWriter
from calibwb.cli.renderers.approval import write_report
from calibwb.report import formatting
from calibwb.study.paths import EvaluationPaths, StudyPaths

if TYPE_CHECKING:
    from calibwb.approval.report import SignoffReport
    from calibwb.workflows.evaluation_history import EvaluationReport
    from calibwb.workflows.sweep_results import SweepResult

_MAX_LAYER_ROWS = 5


def write_pipeline(console: ConsoleWriter, report: "SignoffReport", config_path: str) -> None:
    from calibwb.workflows.run_config import read_config
    from calibwb.workflows.run_state import load_state

    paths = StudyPaths(Path(config_path).parent / read_config(Path(config_path)).out)
    state = load_state(paths)
    steps = ["collect", "tune", *(["compile"] if state and state.compile_key else []), "signoff"]
    executed_steps = state.executed_steps if state else []
    console.write_line("; ".join(f"{step}: {'ran' if step in executed_steps else 'skipped'}" for step in steps), "dim")
    console.write_table(formatting.format_metric_rows(report.metrics))
    write_report(console, report, str(paths.root))
    console.write_findings(finding for finding in report.findings if finding.code == "backed-up")


def write_evaluation(console: ConsoleWriter, report: "EvaluationReport", study: str) -> None:
    from calibwb.study.storage import Study
    from calibwb.workflows import evaluation_tables as tables
    from calibwb.workflows.evaluation_history import list_evaluations

    heading = f"{report.verdict.upper()}: run '{report.run}' on {report.samples:,} samples of {report.data}, simulated"
    console.write_heading(heading, STYLES[report.verdict])
    console.write_line(report.summary)
    console.write_table(tables.format_figure_rows(report))
    console.write_table(formatting.format_gate_rows([gate for gate in report.gates if gate.verdict != "pass"]))
    console.write_table(tables.format_input_rows(report)[:MAX_TABLE_ROWS])
    console.write_table(tables.format_layer_rows(report)[:_MAX_LAYER_ROWS])
    console.write_line("Each pair is the study's value, then the new one. --json has every channel and layer.", "dim")
    console.write_findings(report.findings)
    if report.number > 1:
        console.write_table(tables.format_history_rows(list_evaluations(Study(study))[-MAX_TABLE_ROWS:]))
    record_path = EvaluationPaths(StudyPaths(Path(study)).evaluations / str(report.number)).record
    console.write_heading(f"Record: {record_path}")


def write_sweep(console: ConsoleWriter, result: "SweepResult", study: str) -> None:
    from calibwb.workflows.sweep_tables import format_target_rows

    console.write_heading(f"{len(result.targets)} target(s), simulated on the same {result.samples:,} held-out samples")
    console.write_table(format_target_rows(result))
    for target in result.targets:
        console.write_heading(f"{target.target}: {target.title}", STYLES[target.verdict or "error"])
        console.write_line(f"Not tuned: {target.error}" if target.error else target.summary, indent=2)
        if target.error:
            continue
        tool = target.profile.measured_with
        console.write_line(f"Profile measured with {tool}." if tool else "No rule was measured with a tool.", indent=2)
        for finding in target.findings:
            if finding.severity != "warning":
                console.write_line(f"{finding.severity}: {finding.title}: {finding.message}", indent=2)
        if codes := [finding.code for finding in target.findings if finding.severity == "warning"]:
            console.write_line(f"Warnings: {', '.join(dict.fromkeys(codes))}.", indent=2)
        console.write_command(f"calibwb dashboard {shlex.quote(str(Path(study, target.directory)))}")
    console.write_heading(f"Chart: {Path(study, result.chart)}")
