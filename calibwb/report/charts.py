"""The charts of the dashboard and the report. Their colors are legible on light and dark backgrounds."""

from collections.abc import Sequence
from typing import Any

import altair as alt
import numpy as np
import pandas as pd
from altair.utils.schemapi import disable_debug_mode

from calibwb.approval.gates.verdicts import GateResult
from calibwb.metrics.sqnr import MAX_SQNR_DB
from calibwb.metrics.value_formatting import is_percentage_metric
from calibwb.study.schema import LayerErrorMetrics, TuningHistory

# Otherwise Altair validates every part of a chart as it is built, which takes longer than drawing it.
disable_debug_mode()

BLUE = "#3b82c4"
ORANGE = "#e8833a"
GRAY = "#8a8f98"
GREEN = "#2e9e6b"
RED = "#d64550"
SOURCE_COLORS = {"rounding": BLUE, "clipping": RED, "weights": ORANGE}
_TEXT_GRAY = "#767c88"
_COST_AXES = {"bytes": ("added_bytes", "Growth of the bytes moved"), "macs": ("wide_macs", "MACs in a 16-bit type")}
# The padding, in pixels, keeps the first and the last point clear of the chart's edges, where a click would miss them.
_DEPTH_AXIS = alt.X(
    "depth:Q",
    title="Layer, from input to output",
    scale=alt.Scale(nice=False, zero=False, padding=12),
    axis=alt.Axis(format="d", tickMinStep=1),
)
_VERDICT_COLORS = {"pass": GREEN, "fail": RED, "inconclusive": ORANGE}
_HEIGHT = 310
_MAX_CHANNEL_POINTS = 4096
_MAX_SPARKLINE_POINTS = 2000
_LEGEND = alt.Legend(title=None, orient="top", symbolOpacity=1)
_SERIES_COLORS = {"History": GRAY, "Truth": GREEN, "FP32": BLUE, "INT8": ORANGE, "Cumulative": BLUE, "Isolated": ORANGE}


def _encode_series_color(*names: str) -> alt.Color:
    return alt.Color(
        "series:N", scale=alt.Scale(domain=names, range=[_SERIES_COLORS[name] for name in names]), legend=_LEGEND
    )


def build_layer_table(layers: Sequence[LayerErrorMetrics]) -> pd.DataFrame:
    """Return one row per layer, with its depth among `layers`."""
    frame = pd.DataFrame([vars(layer) for layer in layers]).drop(columns=["sources", "reads", "shape", "range"])
    return frame.assign(depth=frame.position.rank().astype(int))


def plot_shares(layers: Sequence[LayerErrorMetrics]) -> Any:
    """Plot each layer's share of the output error, split by source. A name has the chart's width, above its bar."""
    rows = [
        {"layer": layer.name, "source": source, "share": layer.share * part}
        for layer in layers
        for source, part in layer.sources.items()
    ]
    labels = [{"layer": layer.name, "label": f"{layer.share:.1%}  {layer.name}"} for layer in layers]
    y = alt.Y("layer:N", scale=alt.Scale(domain=[layer.name for layer in layers]), axis=None)
    bars = (
        alt.Chart(pd.DataFrame(rows))
        .mark_bar(size=10, yOffset=9)
        .encode(
            alt.X("share:Q", title="Share of the output error", axis=alt.Axis(format="%", tickCount=5, grid=False)),
            y,
            alt.Color(
                "source:N",
                scale=alt.Scale(domain=list(SOURCE_COLORS), range=list(SOURCE_COLORS.values())),
                legend=_LEGEND,
            ),
            tooltip=["layer", "source", alt.Tooltip("share:Q", format=".1%")],
        )
    )
    names = (
        alt.Chart(pd.DataFrame(labels))
        .mark_text(align="left", dy=-5, fontSize=12, color=_TEXT_GRAY)
        .encode(y, x=alt.value(0), text="label:N")
    )
    return (bars + names).properties(height=alt.Step(34))


def plot_share_by_depth(frame: pd.DataFrame) -> Any:
    """Plot the share of error by depth. A click selects a layer in the selection 'picked'."""
    selection = alt.selection_point(name="picked", fields=["name"], nearest=True)
    return (
        alt.Chart(frame[["depth", "share", "name", "op"]], height=_HEIGHT)
        .mark_circle(size=55, color=RED)
        .encode(
            _DEPTH_AXIS,
            alt.Y("share:Q", title="Share of error", scale=alt.Scale(padding=12), axis=alt.Axis(format="%")),
            tooltip=["name", "op", alt.Tooltip("share:Q", format=".1%")],
        )
        .add_params(selection)
    )


def plot_sqnr_by_depth(frame: pd.DataFrame) -> Any:
    named = frame.rename(columns={"cumulative_db": "Cumulative", "isolated_db": "Isolated"})
    rows = named.melt(["depth", "name"], ["Cumulative", "Isolated"], "series", "dB")
    return (
        alt.Chart(rows[rows.dB < MAX_SQNR_DB], height=_HEIGHT)
        .mark_circle(size=22, opacity=0.8)
        .encode(
            _DEPTH_AXIS,
            alt.Y("dB:Q", title="SQNR (dB)", scale=alt.Scale(zero=False)),
            _encode_series_color("Cumulative", "Isolated"),
            tooltip=["name", "series", alt.Tooltip("dB:Q", format=".1f")],
        )
    )


def plot_histogram(counts: np.ndarray, span: np.ndarray, limits: tuple[float, float] | None) -> Any:
    """Plot FP32 and INT8 `counts` on a symlog axis, with dashed lines at the quantization range `limits`."""
    edges = np.linspace(span[0], span[1], counts.shape[1] + 1)
    centers = (edges[1:] + edges[:-1]) / 2
    rows = pd.concat(
        pd.DataFrame({"value": centers, "count": row, "series": name})
        for name, row in zip(("FP32", "INT8"), counts, strict=True)
    )
    decades = [0, *(10**power for power in range(1, len(str(int(counts.max())))))]
    lines = (
        alt.Chart(rows, height=_HEIGHT)
        .mark_line(interpolate="step", opacity=0.85)
        .encode(
            alt.X("value:Q", title="Value", scale=alt.Scale(domain=list(span), nice=False)),
            alt.Y("count:Q", title="Count", scale=alt.Scale(type="symlog"), axis=alt.Axis(values=decades)),
            _encode_series_color("FP32", "INT8"),
        )
    )
    bounds = pd.DataFrame({"value": [end for end in limits or () if span[0] <= end <= span[1]]})
    return lines + alt.Chart(bounds).mark_rule(color=RED, strokeDash=[5, 4], size=2).encode(x="value:Q")


def plot_channel_sqnr(energies: np.ndarray, title: str) -> Any:
    """Plot each channel's SQNR. `energies` holds signal and noise, as [2, channels]."""
    channels = np.flatnonzero((energies > 0).all(axis=0) & np.isfinite(energies).all(axis=0))
    rows = pd.DataFrame({"channel": channels, "dB": 10 * np.log10(energies[0, channels] / energies[1, channels])})
    x = alt.X(
        "channel:Q", title=title, scale=alt.Scale(nice=False, padding=6), axis=alt.Axis(format="d", tickMinStep=1)
    )
    y = alt.Y("dB:Q", title="SQNR (dB)", scale=alt.Scale(zero=False))
    return (
        alt.Chart(rows.nsmallest(_MAX_CHANNEL_POINTS, "dB"), height=_HEIGHT)
        .mark_circle(size=22, color=BLUE)
        .encode(x, y, tooltip=["channel", alt.Tooltip("dB:Q", format=".1f")])
    )


def plot_curves(series: dict[str, tuple[int, np.ndarray]], x_title: str, y_title: str) -> Any:
    """Plot one line per entry of `series`, which maps a name to (first x, values)."""
    rows = pd.concat(
        pd.DataFrame({"x": start + np.arange(len(y)), "y": y, "series": name}) for name, (start, y) in series.items()
    )
    x = alt.X("x:Q", title=x_title, scale=alt.Scale(nice=False))
    y = alt.Y("y:Q", title=y_title, scale=alt.Scale(zero=False))
    dashed = alt.condition(alt.datum.series == "INT8", alt.value([5, 2]), alt.value([1, 0]))
    return (
        alt.Chart(rows, height=_HEIGHT)
        .mark_line(strokeWidth=1.8)
        .encode(x, y, _encode_series_color(*series), strokeDash=dashed)
    )


def plot_sparkline(values: np.ndarray, axes: bool = False) -> Any:
    positions = np.arange(0, len(values), max(len(values) // _MAX_SPARKLINE_POINTS, 1))
    x = alt.X("x:Q", title="Element", scale=alt.Scale(nice=False), axis=alt.Axis() if axes else None)
    y = alt.Y("y:Q", title="Value" if axes else None, scale=alt.Scale(zero=False))
    rows = pd.DataFrame({"x": positions, "y": values[positions].astype(float).clip(min=-1e30)})
    return alt.Chart(rows, height=_HEIGHT if axes else 140).mark_line(color=BLUE, strokeWidth=1.2).encode(x, y)


def plot_heatmap(rows: np.ndarray, x_title: str, y_title: str) -> Any:
    """Plot the matrix `rows` as a heatmap."""
    y, x = np.indices(rows.shape).reshape(2, -1)
    ticks = alt.Axis(labelOverlap=True, labelAngle=0, ticks=False)
    return (
        alt.Chart(pd.DataFrame({"row": y, "column": x, "value": rows.ravel()}), height=_HEIGHT)
        .mark_rect()
        .encode(
            alt.X("column:O", title=x_title, axis=ticks),
            alt.Y("row:O", title=y_title, axis=ticks),
            alt.Color("value:Q", scale=alt.Scale(scheme="viridis"), title=None),
            tooltip=["row", "column", "value"],
        )
    )


def plot_budget_curves(tuning: TuningHistory) -> list[Any]:
    """Plot the SQNR, and the main task metric if there is one, against the cost in the unit of the budget."""
    cost_field, cost_title = _COST_AXES.get(tuning.budget_unit, ("budget", "Activations in a 16-bit type"))
    points = tuning.curve
    rows = pd.DataFrame(
        {
            "cost": [getattr(point, cost_field) for point in points],
            "selected": [point.selected for point in points],
            "value": [point.validation_db for point in points],
        }
    )
    curves = [_plot_cost_curve(rows, cost_title, "SQNR (dB)", "~g")]
    if all(point.metrics for point in points):
        metric = points[0].metrics[0]
        rows = rows.assign(value=[point.metrics[0].int8 for point in points])
        number_format = "~%" if is_percentage_metric(metric.name) else "~g"
        curve = _plot_cost_curve(rows, cost_title, metric.title, number_format)
        rule = alt.Chart(pd.DataFrame({"value": [metric.fp32]})).mark_rule(color=GRAY, strokeDash=[4, 3])
        curves.append(curve + rule.encode(y="value:Q"))
    return curves


def _plot_cost_curve(rows: pd.DataFrame, cost_title: str, value_title: str, number_format: str) -> Any:
    base = alt.Chart(rows).encode(
        alt.X("cost:Q", title=cost_title, axis=alt.Axis(format="%", tickCount=5)),
        alt.Y("value:Q", title=value_title, scale=alt.Scale(zero=False), axis=alt.Axis(format=number_format)),
    )
    selected = base.mark_circle(size=140, color=ORANGE, opacity=1).transform_filter(alt.datum.selected)
    return (base.mark_line(color=BLUE) + base.mark_circle(color=BLUE, opacity=1) + selected).properties(height=240)


def plot_gate_interval(gate: GateResult) -> Any:
    """Plot the confidence interval as a bar around the estimate, and the limit as a dashed line."""
    base = alt.Chart(pd.DataFrame([vars(gate)]), height=26)
    color = _VERDICT_COLORS[gate.verdict]
    axis = alt.X("low:Q", title=None, scale=alt.Scale(zero=False, padding=20), axis=alt.Axis(tickCount=3, grid=False))
    bar = base.mark_rule(size=8, color=color, opacity=0.45).encode(axis, x2="high:Q")
    point = base.mark_circle(size=110, color=color, opacity=1).encode(x="value:Q")
    return bar + point + base.mark_rule(strokeDash=[4, 3], size=2, color=GRAY).encode(x="limit:Q")
