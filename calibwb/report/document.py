"""Render a sign-off report as a self-contained HTML page and as JUnit XML."""

import base64
import io
import re
from typing import Any

import jinja2
import vl_convert
from PIL import Image

from calibwb.approval.report import SignoffReport
from calibwb.common.parameters import format_for_cli
from calibwb.report import charts, detection_plots, formatting, sample_plots, stream_plots
from calibwb.report.transcripts import format_transcript_rows
from calibwb.study.storage import StoredRun

_MAX_CHANGED_IMAGES = 6
_MAX_CHART_LAYERS = 8
_MAX_TRANSCRIPTS = 5
_WIDE_WIDTH = 660
_NARROW_WIDTH = 290
# Fonts with the metrics that vl-convert lays text out with. A wider fallback would clip the axis labels.
_CHART_FONT = "Liberation Sans, Arial, Helvetica, sans-serif"
# The characters that XML 1.0 or HTML forbids, even as character references.
_FORBIDDEN_CHARACTERS = re.compile("[\\x00-\\x08\\x0b\\x0c\\x0e-\\x1f\\x7f-\\x9f\\ud800-\\udfff\\ufffe\\uffff]")

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("calibwb.report"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def render_html(report: SignoffReport, run: StoredRun, record_hash: str) -> str:
    """Return the page, which embeds `record_hash` so that an edit of report.json can be detected."""
    report = report.format_messages(format_for_cli)
    gate_charts = [
        "" if gate.low is None else _render_chart(charts.plot_gate_interval(gate), 150) for gate in report.gates
    ]
    changed_images = detection_plots.draw_changed_images(run, _MAX_CHANGED_IMAGES)
    tuning = run.record.tuning
    budget_charts = charts.plot_budget_curves(tuning) if tuning and tuning.curve else []
    return _render_template(
        "report.html",
        record_hash=record_hash,
        report=report,
        run=run.record.format_messages(format_for_cli),
        study=run.study.manifest,
        formatting=formatting,
        gates=zip(formatting.format_gate_rows(report.gates), gate_charts, strict=True),
        layers=run.record.layers[:_MAX_CHART_LAYERS],
        source_colors=charts.SOURCE_COLORS,
        budget_charts=[_render_chart(chart, _NARROW_WIDTH) for chart in budget_charts],
        changed_images=[(_encode_jpeg(item.image), item) for item in changed_images],
        box_legend=detection_plots.LEGEND,
        class_rows=detection_plots.format_class_rows(run),
        worst_sample=_render_worst_sample(run),
        transcripts=format_transcript_rows(run)[:_MAX_TRANSCRIPTS],
        stream_charts=[(item, _render_widths(item.chart)) for item in stream_plots.build_stream_charts(run)],
    )


def render_junit(report: SignoffReport) -> str:
    """Return the XML. An inconclusive gate is an error and not a skip, so that CI does not count it as a pass."""
    report = report.format_messages(format_for_cli)
    return _render_template("junit.xml", report=report, rows=formatting.format_gate_rows(report.gates))


def _render_worst_sample(run: StoredRun) -> tuple[str, str] | None:
    outputs = sample_plots.get_stored_outputs(run) if run.study.manifest.task.definition.is_sample_view_reported else {}
    if not outputs:
        return None
    index = next(iter(outputs))
    return _render_widths(sample_plots.plot_output(run, index, outputs[index]).properties(height=170))


def _render_widths(chart: Any) -> tuple[str, str]:
    """Return `chart` for a wide screen and for a phone, on which the wide one's text would be too small to read."""
    return _render_chart(chart, _WIDE_WIDTH), _render_chart(chart, _NARROW_WIDTH)


def _encode_jpeg(image: Image.Image) -> str:
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=85)
    return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()


def _render_template(name: str, **values: Any) -> str:
    return _escape_forbidden_characters(_TEMPLATES.get_template(name).render(values))


def _escape_forbidden_characters(value: Any) -> Any:
    """Replace each forbidden character by its Python escape, in a string or throughout a JSON value."""
    if isinstance(value, dict):
        return {_escape_forbidden_characters(key): _escape_forbidden_characters(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_escape_forbidden_characters, value))
    if isinstance(value, str):
        return _FORBIDDEN_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], value)
    return value


def render_svg(chart: Any, width: int) -> str:
    """Return `chart` as SVG text, with a plot area of `width` pixels."""
    specification = chart.properties(width=width).configure(font=_CHART_FONT).configure_view(stroke=None).to_dict()
    return vl_convert.vegalite_to_svg(_escape_forbidden_characters(specification), allowed_base_urls=[])


def _render_chart(chart: Any, width: int) -> str:
    """Return `chart` as an SVG data URI, in which no layer name is interpreted as the page's markup."""
    return "data:image/svg+xml;base64," + base64.b64encode(render_svg(chart, width).encode()).decode()
