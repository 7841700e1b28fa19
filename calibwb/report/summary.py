"""review/summary.md: a sign-off in a few lines of Markdown, for a pull request."""

import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from calibwb.approval.compilation_store import hash_holdout
from calibwb.approval.report import SignoffReport
from calibwb.approval.scheme import describe_scheme
from calibwb.common.atomic_io import write_text_atomically
from calibwb.common.formatting import format_name_list, replace_control_characters
from calibwb.common.hashing import hash_path, hash_text
from calibwb.common.parameters import format_for_cli
from calibwb.metrics.output_error import OutputErrorMetrics, TaskMetricResult
from calibwb.metrics.sqnr import MAX_SQNR_DB
from calibwb.metrics.tasks.registry import get_metric_specs
from calibwb.report import formatting
from calibwb.report.formatting import Row
from calibwb.report.standing import find_report
from calibwb.study.paths import ReportPaths
from calibwb.study.replacement import get_backup_path
from calibwb.study.storage import StoredRun, Study, read_record

logger = logging.getLogger(__name__)

_MAX_CAUSES = 3
_MAX_ROWS = 8
_MAX_TEXT_LENGTH = 500
# An underscore inside a word is no emphasis, and stays readable.
_MARKUP = re.compile(r"[\\`*\[\]<>|~&$#]|(?<![^\W_])_|_(?![^\W_])")
_EVIDENCE_TITLES = {"simulated": "simulated", "toolchain": "in the vendor's simulator", "device": "on a device"}


@dataclass(frozen=True)
class Baseline:
    """The figures of another study's current run. They are in memory, so that study may be replaced afterwards."""

    description: str
    outputs: list[OutputErrorMetrics]
    metrics: list[TaskMetricResult]
    model_sha256: str
    holdout_sha256: str


def load_run_report(run: StoredRun) -> SignoffReport | None:
    """Return the report of `run`, unless it has none or the report is that of an earlier run of the same name."""
    paths = find_report(run.study, run.record.name)
    report = read_record(paths.json, SignoffReport) if paths else None
    return report if report and report.hashes.get("plan") == hash_path(run.directory / "plan.json") else None


def load_baseline(path: str | Path) -> Baseline:
    """Return the figures in the report of the current run at `path`, or without one, the run's own."""
    study = Study(path)
    run = study.load_run()
    report = load_run_report(run)
    outcome = f"verdict {report.verdict}, {_EVIDENCE_TITLES[report.evidence]}" if report else "no verdict"
    figures = report or run.record
    return Baseline(
        f"{path}, run {run.record.name}, {run.record.profile.title}, {describe_scheme(run).name}, {outcome}",
        figures.outputs,
        figures.metrics,
        study.manifest.model_sha256,
        hash_holdout(study),
    )


def write_summary(report: SignoffReport, run: StoredRun, baseline: Baseline | None) -> None:
    """Replace the summary beside `report`. A file that calibwb did not write, or that was edited, is kept."""
    path = ReportPaths(run.study.path / report.directory).summary
    if path.exists() and not _is_unedited(path):
        logger.info("Keeping the edited summary as %s", path.rename(get_backup_path(path)))
    text = "\n\n".join(_list_blocks(report.format_messages(format_for_cli), run, baseline)) + "\n\n"
    write_text_atomically(path, text + _format_checksum(text))


def _format_checksum(text: str) -> str:
    return f"<!-- calibwb {hash_text(text)[:16]} -->\n"


def _is_unedited(path: Path) -> bool:
    *lines, checksum = path.read_text(encoding="utf-8", errors="replace").splitlines(keepends=True) or [""]
    return checksum == _format_checksum("".join(lines))


def _list_blocks(report: SignoffReport, run: StoredRun, baseline: Baseline | None) -> Iterator[str]:
    record = run.record
    manifest = run.study.manifest
    target = f"{record.profile.title} ({record.profile.chip})" if record.profile.chip else record.profile.title
    yield f"## calibwb: {report.verdict.upper()}"
    yield _escape_text(report.summary)
    yield _escape_text(
        f"{manifest.model} for {target}, run {report.run}: {describe_scheme(run).name}, "
        f"{record.quantizers} activations quantized. Measured on {report.samples} held-out samples, "
        f"{_EVIDENCE_TITLES[report.evidence]}."
    )
    yield _format_table(_list_figure_rows(report, baseline))
    if baseline:
        notes = [f"Baseline: {baseline.description}."]
        if baseline.model_sha256 != manifest.model_sha256:
            notes.append("It has another model file.")
        if baseline.holdout_sha256 != hash_holdout(run.study):
            notes.append("It has other held-out samples, so a change may come from the data.")
        yield _escape_text(" ".join(notes))
    if open_gates := [gate for gate in report.gates if gate.verdict != "pass"]:
        headings = ("Gate", "Result", "Measured", "95% interval", "Limit")
        yield "### Gates that do not pass"
        yield _format_table([{key: row[key] for key in headings} for row in formatting.format_gate_rows(open_gates)])
    yield "### Main causes"
    yield _format_list(_list_causes(run), _MAX_CAUSES)
    if findings := [item for item in report.findings if item.severity != "note"]:
        yield "### Findings"
        yield _format_list([f"{item.severity.capitalize()}, {item.title}: {item.message}" for item in findings])


def _list_causes(run: StoredRun) -> list[str]:
    causes = [
        f"{formatting.format_diagnosis_title(diagnosis)}: {format_name_list(diagnosis.layers, 3)}."
        for diagnosis in run.record.diagnoses
    ]
    layers = [f"{layer.share:.0%} of the error: {layer.name} ({layer.op})." for layer in run.record.layers]
    return (causes or layers or ["No layer is quantized."])[:_MAX_CAUSES]


def _list_figure_rows(report: SignoffReport, baseline: Baseline | None) -> list[Row]:
    baseline_metrics = {metric.name: metric for metric in baseline.metrics} if baseline else {}
    baseline_outputs = {output.name: output for output in baseline.outputs} if baseline else {}
    rows = []
    for metric in report.metrics:
        old_metric = baseline_metrics.get(metric.name)
        rows.append(
            {
                "Figure": metric.title,
                "FP32": formatting.format_metric_value(metric.name, metric.fp32),
                "INT8": formatting.format_metric_value(metric.name, metric.int8),
                "Baseline INT8": formatting.format_metric_value(metric.name, old_metric.int8) if old_metric else "-",
                "Change": _format_metric_change(old_metric, metric) if old_metric else "-",
            }
        )
    for output in report.outputs:
        old_output = baseline_outputs.get(output.name)
        title, value = describe_output(output)
        rows.append(
            {
                "Figure": title,
                "FP32": "-",
                "INT8": value,
                "Baseline INT8": describe_output(old_output)[1] if old_output else "-",
                "Change": _format_output_change(old_output, output) if old_output else "-",
            }
        )
    return rows if baseline else [{key: row[key] for key in ("Figure", "FP32", "INT8")} for row in rows]


def describe_output(output: OutputErrorMetrics) -> tuple[str, str]:
    """Return the title and the value of the figure by which `output` is compared with FP32."""
    if output.agreement is None:
        return f"{output.name}: centred SQNR", formatting.format_decibels(output.centred_db)
    return f"{output.name}: equal to FP32", formatting.format_percentage(output.agreement)


def _format_metric_change(old: TaskMetricResult, new: TaskMetricResult) -> str:
    spec = get_metric_specs().get(new.name)
    change = new.int8 - old.int8
    if not change:
        return "none"
    is_percentage = formatting.format_metric_value(new.name, new.int8).endswith("%")
    text = f"{100 * change:+.2f} points" if is_percentage else f"{change:+.3g}"
    if spec is None:
        return text
    return f"{text}, {'worse' if spec.compute_loss(old.int8, new.int8) > 0 else 'better'}"


def _format_output_change(old: OutputErrorMetrics, new: OutputErrorMetrics) -> str:
    if old.agreement is not None and new.agreement is not None:
        return f"{100 * (new.agreement - old.agreement):+.2f} points"
    if old.centred_db is None or new.centred_db is None or max(old.centred_db, new.centred_db) >= MAX_SQNR_DB:
        return "-"
    return f"{new.centred_db - old.centred_db:+.1f} dB"


def _escape_text(text: str) -> str:
    if len(text) > _MAX_TEXT_LENGTH:
        text = text[:_MAX_TEXT_LENGTH] + "..."
    return _MARKUP.sub(r"\\\g<0>", replace_control_characters(text))


def _format_list(items: list[str], max_count: int = _MAX_ROWS) -> str:
    lines = [f"- {_escape_text(item)}" for item in items[:max_count]]
    return "\n".join(lines) + _describe_omitted(len(items) - max_count)


def _format_table(rows: list[Row]) -> str:
    lines = [list(rows[0]), ["---"] * len(rows[0]), *(map(_escape_text, row.values()) for row in rows[:_MAX_ROWS])]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines) + _describe_omitted(len(rows) - _MAX_ROWS)


def _describe_omitted(count: int) -> str:
    return f"\n\nreport.html has {count} more." if count > 0 else ""
