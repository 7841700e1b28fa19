"""Elements that several pages show. A user's text passes through `escape_markdown` or a table, never as markup."""

import html
import json
import re
from collections.abc import Sequence
from typing import Any

import pandas as pd
import streamlit as st

from calibwb.common.findings import Finding
from calibwb.common.parameters import ParameterReference, replace_references
from calibwb.report import formatting
from calibwb.study.schema import Diagnosis

_MAX_STATIC_ROWS = 40
_TABLE_STYLE = """<style>
.static-table { overflow-x: auto; }
.static-table table { width: 100%; border-collapse: collapse; font-size: 0.875rem; font-variant-numeric: tabular-nums; }
.static-table th, .static-table td { padding: 0.4em 0.9em 0.4em 0; border-bottom: 1px solid #80808040; }
.static-table th { text-align: left; font-weight: 400; opacity: 0.7; vertical-align: bottom; }
.static-table .short { white-space: nowrap; }
.static-table .long { overflow-wrap: anywhere; min-width: 7em; }
</style>"""
_ALERTS = {
    "error": st.error,
    "fail": st.error,
    "warning": st.warning,
    "inconclusive": st.warning,
    "note": st.info,
    "pass": st.success,
}
# The labels of the fields that set a parameter. Any other parameter is named as in the Start page's TOML field.
_FIELD_LABELS = {
    "model": "Model",
    "data": "Data",
    "out": "New study's directory",
    "target": "Target",
    "samples": "Calibration samples",
    "holdout": "Held-out samples",
    "columns": "Columns",
    "labels": "Labels",
    "preset": "Image preset",
    "tokenizer": "Tokenizer",
    "chip": "Chip",
    "method": "Range method",
    "policy": "Policy file",
    "evidence": "Evidence",
    "compiled": "Compiled file",
    "note": "Note",
    "eval_data": "Held-out data",
    "decoder": "Decoder",
    "overwrite": "Replace a study in that directory",
    "python": "Python of the toolchain",
    "targets": "Targets",
    "goal": "Goal",
    "effort": "Effort",
    "time_limit": "Time limit",
}
_PAGE_FIELD_LABELS = {"evaluate": {"samples": "Samples", "data": "New data"}}
# The buttons that call a public function.
_BUTTON_LABELS = {
    "collect": "Collect and analyze",
    "tune": "Start tuning",
    "signoff": "Evaluate this run",
    "compile": "Compile",
    "install_toolchain": "Install the toolchain",
    "evaluate": "Evaluate",
    "sweep": "Start the sweep",
}


def escape_markdown(text: str) -> str:
    """Return `text` so that Markdown shows it literally. A word joiner prevents automatic links and emoji codes."""
    single_line = " ".join(text.split())
    unlinked = re.sub(r"(:|@|www)(?=\S)", "\\1\u2060", single_line)
    return re.sub(r"([!-/:-@\[-`{-~])", r"\\\1", unlinked)


def format_message(message: str) -> str:
    """Return a library message as Markdown, with its parameter references as the dashboard's fields and buttons."""
    return escape_markdown(replace_references(message, _format_reference))


def _format_reference(reference: ParameterReference) -> str:
    if reference.function == "runs" and "use" in reference.keywords:
        return f"“Make this run current” (What if) for the run {reference.keywords['use']}"
    settings = ", ".join(_format_setting(name, value) for name, value in reference.keywords.items())
    if not reference.function:
        return settings
    action = f"“{_BUTTON_LABELS[reference.function]}”" if reference.function in _BUTTON_LABELS else reference.function
    return f"{action} with {settings}" if settings else action


def _format_setting(name: str, value: Any) -> str:
    labels = _FIELD_LABELS | _PAGE_FIELD_LABELS.get(st.session_state.get("page", ""), {})
    label = f"“{labels[name]}”" if name in labels else name
    if value is None:
        return label
    if isinstance(value, dict):
        return ", ".join(_format_setting(f"{name}.{json.dumps(key)}", item) for key, item in value.items())
    return f"{label} = {json.dumps(value, ensure_ascii=False, default=str)}"


def show_error(message: str) -> None:
    st.error(format_message(message))


def show_alert(severity_or_verdict: str, title: str, message: str) -> None:
    _ALERTS[severity_or_verdict](f"**{escape_markdown(title)}**  \n{format_message(message)}")


def show_findings(findings: Sequence[Finding], empty_message: str = "") -> None:
    for finding in findings:
        show_alert(finding.severity, finding.title, f"{finding.message} {finding.fix}")
    if not findings and empty_message:
        st.success(empty_message)


def show_metrics(metrics: dict[str, str]) -> None:
    """Show each label and value of `metrics` as a card as wide as its text, in a row that wraps."""
    with st.container(horizontal=True, gap="xsmall"):
        for label, value in metrics.items():
            st.metric(label, value, border=True, width="content")


def show_chart(chart: Any, caption: str, **options: Any) -> None:
    st.altair_chart(chart, width="stretch", **options)
    st.caption(caption)


def format_csv(table: pd.DataFrame) -> str:
    """Return `table` as CSV in which a spreadsheet interprets no text as a formula."""
    return str(table.map(_escape_formula).rename(columns=_escape_formula).to_csv(index=False))


def _escape_formula(cell: Any) -> Any:
    if not isinstance(cell, str) or not re.match(r"\s*[=+@-]|[\t\r]", cell):
        return cell
    is_signed_number = re.fullmatch(r"[+-][\d.]*( \w+| %)?", cell)
    return cell if is_signed_number else f"'{cell}"


def _format_html_table(table: pd.DataFrame) -> str:
    headings = "".join(f"<th>{html.escape(str(column))}</th>" for column in table.columns)
    rows = "".join(f"<tr>{''.join(map(_format_html_cell, row))}</tr>" for row in table.itertuples(index=False))
    return f'{_TABLE_STYLE}<div class="static-table"><table><tr>{headings}</tr>{rows}</table></div>'


def _format_html_cell(cell: Any) -> str:
    text = "" if pd.isna(cell) else str(cell)
    return f'<td class="{"short" if formatting.is_short_cell(text) else "long"}">{html.escape(text)}</td>'


def show_table(rows: Sequence[dict[str, Any]] | pd.DataFrame, name: str, **options: Any) -> None:
    """Show `rows` with a button that downloads them as `name`.csv.

    A short table wraps its text, so that every column is in view. A long one, or one with `options` of `st.dataframe`,
    scrolls instead, and should have its figures in the first columns.
    """
    table = pd.DataFrame(rows)
    if table.empty:
        return
    if options or len(table) > _MAX_STATIC_ROWS:
        # A heading is at the left of its column, so a number at the right would seem to belong to the next one.
        aligned = {name: st.column_config.NumberColumn(alignment="left") for name in table.select_dtypes("number")}
        options["column_config"] = aligned | options.get("column_config", {})
        st.dataframe(table, hide_index=True, **options)
    else:
        st.html(_format_html_table(table))
    st.download_button(
        "CSV",
        lambda: format_csv(table),
        f"{name}.csv",
        "text/csv",
        key=f"csv-{name}",
        icon=":material/download:",
        type="tertiary",
        on_click="ignore",
    )


def show_diagnosis(diagnosis: Diagnosis) -> None:
    title = escape_markdown(formatting.format_diagnosis_title(diagnosis))
    st.markdown(f"**{title}**  \n{format_message(f'{diagnosis.evidence} {formatting.describe_remedy(diagnosis)}')}")
    if diagnosis.remedy:
        st.code(diagnosis.remedy, language=None, wrap_lines=True)
