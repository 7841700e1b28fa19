"""Write a report's three files, and detect later edits to them.

report.json holds the hashes of report.html and junit.xml, and report.html holds the hash of report.json's other fields.
"""

import json
import logging
from collections.abc import Iterator
from typing import Any

from markupsafe import escape

from calibwb.approval.hashes import hash_policy
from calibwb.approval.report import SignoffReport
from calibwb.common import progress
from calibwb.common.atomic_io import link_or_copy, write_directory_atomically
from calibwb.common.errors import InputError
from calibwb.common.hashing import hash_path, hash_text
from calibwb.report import formatting
from calibwb.study.paths import ReportPaths
from calibwb.study.replacement import get_backup_path
from calibwb.study.storage import StoredRun, Study, read_record, write_record

logger = logging.getLogger(__name__)

_RECORD_HASH_TAG = '<meta name="calibwb-record"'


def write_report(record: SignoffReport, run: StoredRun) -> SignoffReport:
    """Replace the report in `record.directory` atomically, keeping other files, and return the stored record."""
    # The chart libraries take a second to load, and only this step needs them.
    from calibwb.report.document import render_html, render_junit

    progress.report_progress("Writing the report")
    paths = ReportPaths(run.study.path / record.directory)
    with write_directory_atomically(paths.root, [file.name for file in paths.files]) as directory:
        staged = ReportPaths(directory)
        staged.junit.write_text(render_junit(record), encoding="utf-8")
        record = record.replace(junit_sha256=hash_path(staged.junit))
        record_hash = _hash_record(json.loads(record.model_dump_json()))
        staged.html.write_text(render_html(record, run, record_hash), encoding="utf-8")
        record = record.replace(report_sha256=hash_path(staged.html))
        write_record(staged.json, record)
        for name in _list_edited_files(paths):
            backup = get_backup_path(paths.root / name)
            logger.info("Keeping the edited %s as %s", name, backup)
            link_or_copy(paths.root / name, directory / backup.name)
    return record


def find_report_edits(study: Study, paths: ReportPaths) -> list[str]:
    """Return one message for each file of the report at `paths` that is not as it was written."""
    record = read_record(paths.json, SignoffReport)
    edited_names = _list_edited_files(paths) + [file.name for file in paths.files if not file.exists()]
    if record.format == 1 and study.stored_format > 1:
        edited_names.append(paths.json.name)
    return [f"{name} is not the file that was written." for name in dict.fromkeys(edited_names)]


def _list_edited_files(paths: ReportPaths) -> list[str]:
    """Return the names of the existing report files that calibwb did not write, or that were edited since."""
    try:
        record = read_record(paths.json, SignoffReport)
    except InputError:
        return [file.name for file in paths.files if file.exists()]
    contents = {file: file.read_text(encoding="utf-8", errors="replace") for file in paths.files if file.is_file()}
    is_intact = {paths.html: paths.html in contents and hash_path(paths.html) == record.report_sha256}
    page = contents.get(paths.html, "")
    if record.format > 1 or _RECORD_HASH_TAG in page:
        record_hash = _hash_record(json.loads(contents[paths.json]))
        is_intact[paths.json] = not is_intact[paths.html] or f'{_RECORD_HASH_TAG} content="{record_hash}">' in page
        is_intact[paths.junit] = paths.junit in contents and hash_path(paths.junit) == record.junit_sha256
    else:
        is_intact[paths.json] = not is_intact[paths.html] or _matches_format_1_page(record, page)
        is_intact[paths.junit] = _matches_format_1_junit(record, contents.get(paths.junit, ""))
    return [file.name for file in paths.files if file.exists() and not is_intact[file]]


def _hash_record(values: dict[str, Any]) -> str:
    """Hash the parsed JSON and not a `SignoffReport`, whose fields may change in later releases."""
    return hash_text(json.dumps(values | {"report_sha256": ""}, sort_keys=True))


def _matches_format_1_page(record: SignoffReport, page: str) -> bool:
    """A format-1 page has no hash of the record, and later gates differ from its own, so compare what it displays."""
    position = 0
    for text in _list_format_1_page_texts(record):
        position = page.find(text, position)
        if position < 0:
            return False
        position += len(text)
    open_count = sum(item.severity != "note" for item in record.findings)
    return (
        hash_policy(record.policy) == record.hashes.get("policy")
        and page.count('<td style="width: 165px">') == len(record.gates)
        and page.count("</strong> <code>") == open_count
        and page.count("</td><td><code>") == len(record.hashes) + 1
    )


def _list_format_1_page_texts(record: SignoffReport) -> Iterator[str]:
    """Yield the HTML fragments that release 0.1.0 rendered from `record`, in the page's order."""
    yield f"run {escape(record.run)} · "
    yield f"{escape(record.created)}</p>"
    yield f'<div class="verdict {record.verdict}">'
    yield f"<p>{escape(record.summary)}</p>"
    yield "<strong>from a device</strong>" if record.evidence == "device" else "<strong>simulated</strong>"
    for row in formatting.format_gate_rows(record.gates):
        yield f'<td>{escape(row["Gate"])}<div class="quiet">{escape(row["Note"])}</div>'
        yield f"<strong>{row['Result']}</strong>"
        yield from (f">{escape(row[key])}</td>" for key in ("Measured", "95% interval", "Limit", "Blocks"))
    yield f" {record.runs_scored} run"
    yield f"these {record.samples} held-out"
    for decision in record.decisions:
        yield f"{decision.decision.capitalize()}</strong> by {escape(decision.name)}, {escape(decision.time)}"
    for output, row in zip(record.outputs, formatting.format_output_rows(record.outputs), strict=True):
        if output.agreement is not None:
            row["Equal to FP32"] = f"{output.agreement:.1%}"
        yield from (f"<td>{escape(cell)}</td>" for cell in row.values())
    for metric in record.metrics:
        yield from (f"<td>{escape(cell)}</td>" for cell in (metric.title, f"{metric.fp32:.4g}", f"{metric.int8:.4g}"))
    for item in record.findings:
        if item.severity != "note":
            yield f'class="{item.severity}">{item.severity.capitalize()}</strong> <code>{escape(item.code)}</code>'
    yield from (f"{escape(part)}</td><td><code>{part_hash}<" for part, part_hash in record.hashes.items())


def _matches_format_1_junit(record: SignoffReport, text: str) -> bool:
    verdicts = [gate.verdict for gate in record.gates]
    failure_count = verdicts.count("fail")
    error_count = verdicts.count("inconclusive")
    return (
        f'tests="{len(verdicts)}" failures="{failure_count}" errors="{error_count}"' in text
        and (text.count("<failure "), text.count("<error ")) == (failure_count, error_count)
        and text.endswith("</testsuite>")
    )
