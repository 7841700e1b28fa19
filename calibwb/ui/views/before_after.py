"""The selected run beside an earlier one, as a section of Overview."""

from typing import Any

import altair as alt
import pandas as pd
import streamlit as st

from calibwb.analysis.run_diff import compute_run_diff
from calibwb.approval.device_comparison import OutputMetrics
from calibwb.common.errors import make_unknown_name_error
from calibwb.report import charts, formatting
from calibwb.study.schema import RunRecord
from calibwb.study.storage import StoredRun
from calibwb.ui import session_state, widgets

_PLOTTED_LAYER_COUNT = 5
_OTHER_LAYERS = "All other layers"
# Layers' names differ at their ends.
_LABEL_EXPRESSION = "length(datum.value) > 40 ? '…' + slice(datum.value, -39) : datum.value"


def show_comparison(run: StoredRun) -> None:
    """Compare `run` with the selection "before", by default the oldest run. The oldest run has no default."""
    names = run.study.list_run_names()
    requested = session_state.get_selection("before")
    before_name = names[0] if requested in ("", run.record.name) else requested
    if before_name == run.record.name:
        return
    st.subheader("Before and after")
    others = [name for name in names if name != run.record.name]
    selected = before_name if before_name in others else None
    st.selectbox("Before", others, width=320, **session_state.bind_selection("before", selected))
    if selected is None:
        widgets.show_error(str(make_unknown_name_error("run", before_name, others)))
        return
    before = session_state.get_run(before_name)
    st.markdown(widgets.escape_markdown(formatting.format_run_diff(compute_run_diff(before, run))))
    widgets.show_table(_format_rows(before.record, run.record), "before-and-after")
    widgets.show_chart(
        _plot_layer_errors(compute_layer_errors(before.record, run.record)),
        "The squared output error that each layer causes, as a part of the total before. Layers are matched by name.",
    )


def _format_rows(before: RunRecord, after: RunRecord) -> list[formatting.Row]:
    first, second = (OutputMetrics(outputs=record.outputs, metrics=record.metrics) for record in (before, after))
    rows = [list(row.values()) for row in formatting.format_prediction_rows(first, second, "After")]
    if before.profile.name != after.profile.name:
        rows.append(["Target", "-", before.profile.name, after.profile.name])
    rows.append(["Quantized activations", "-", str(before.quantizers), str(after.quantizers)])
    rows.append(["16-bit activations", "-", str(before.wide), str(after.wide)])
    return [dict(zip(("Figure", "FP32", "Before", "After"), row, strict=True)) for row in rows]


def compute_layer_errors(before: RunRecord, after: RunRecord) -> pd.DataFrame:
    """Return the error of the worst layers in each run, in units of the total squared error of `before`."""
    error_ratio = 10 ** ((before.error_db - after.error_db) / 10)
    errors = pd.DataFrame(
        {
            "Before": {layer.name: layer.share for layer in before.layers},
            "After": {layer.name: layer.share * error_ratio for layer in after.layers},
        }
    ).fillna(0)
    worst = errors.max(axis="columns").nlargest(_PLOTTED_LAYER_COUNT).index
    rest = errors.drop(index=worst).sum().to_frame(_OTHER_LAYERS).T
    return pd.concat([errors.loc[worst], rest])


def _plot_layer_errors(errors: pd.DataFrame) -> Any:
    runs = list(errors.columns)
    rows = errors.rename_axis("layer").reset_index().melt("layer", var_name="run", value_name="error")
    return (
        alt.Chart(rows, height=alt.Step(14))
        .mark_bar()
        .encode(
            alt.X("error:Q", title="Squared output error", axis=alt.Axis(format="%", tickCount=5)),
            alt.Y(
                "layer:N",
                sort=list(errors.index),
                title=None,
                axis=alt.Axis(labelLimit=330, labelExpr=_LABEL_EXPRESSION),
            ),
            alt.YOffset("run:N", sort=runs),
            alt.Color(
                "run:N",
                scale=alt.Scale(domain=runs, range=[charts.GRAY, charts.BLUE]),
                legend=alt.Legend(title=None, orient="top"),
            ),
            tooltip=["layer", "run", alt.Tooltip("error:Q", format=".1%")],
        )
    )
