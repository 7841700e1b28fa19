"""The three errors along the model's depth, and one layer in detail."""

import pandas as pd
import streamlit as st

from calibwb.analysis.job_results import HistogramResult, SensitivityResult
from calibwb.common.errors import make_unknown_name_error
from calibwb.graph import op_traits
from calibwb.report import charts, formatting
from calibwb.study.schema import Diagnosis, LayerErrorMetrics
from calibwb.study.storage import StoredRun
from calibwb.ui import session_state, widgets

# The figures come first, so that no layer name pushes them out of a narrow window.
_COLUMNS = {
    "share": st.column_config.NumberColumn("Share", format="percent", alignment="left"),
    "isolated_db": st.column_config.NumberColumn("Isolated (dB)", format="%.1f", alignment="left"),
    "cumulative_db": st.column_config.NumberColumn("Cumulative (dB)", format="%.1f", alignment="left"),
    "clipped": st.column_config.NumberColumn("Clipped", format="percent", alignment="left"),
    "name": "Layer",
    "op": "Op",
    "precision": "Type",
}
_MAX_PLOTTED_LAYERS = 1500
_ALWAYS_PLOTTED_LAYERS = 200


def show_page() -> None:
    st.title("Layers")
    run, table = session_state.get_run_and_layers()
    search, op_filter = st.columns(2)
    text = session_state.get_selection("search")
    search.text_input("Search", placeholder="Part of a layer's name", **session_state.bind_selection("search", text))
    selected_ops = op_filter.multiselect("Ops", sorted(table.op.unique()), placeholder="All ops")
    by_name = {layer.name: layer for layer in run.record.layers}
    requested = session_state.get_selection("layer")
    is_unknown = bool(requested) and requested not in by_name
    with st.container():
        if is_unknown:
            widgets.show_error(str(make_unknown_name_error("layer", requested, by_name)))
    shown = table[table.name.str.contains(text.strip(), case=False, regex=False)]
    if selected_ops:
        shown = shown[shown.op.isin(selected_ops)]
    if shown.empty:
        st.info("No layer matches.")
        return
    name = requested or shown.name.iloc[0]
    _show_layer_overview(shown, name)
    if not is_unknown:
        _show_layer_detail(run, by_name[name])


def _subsample_layers(table: pd.DataFrame) -> pd.DataFrame:
    """Return the first rows of `table`, which have the largest shares, and a seeded sample of the rest."""
    if len(table) <= _MAX_PLOTTED_LAYERS:
        return table
    rest = table[_ALWAYS_PLOTTED_LAYERS:].sample(_MAX_PLOTTED_LAYERS - _ALWAYS_PLOTTED_LAYERS, random_state=0)
    return pd.concat([table[:_ALWAYS_PLOTTED_LAYERS], rest])


def _get_selector_key(selector: str, names: list[str], open_name: str) -> str:
    """Return a widget key that changes, and so clears the selection, once its rows or the open layer change.

    A click on a row or point that is still selected is no event. A click of the selector itself keeps the key.
    """
    state_key = f"{selector}-state"
    generation, shown_state = st.session_state.get(state_key, (0, None))
    state = (hash(tuple(names)), open_name)
    if shown_state != state:
        generation += 1
    st.session_state[state_key] = (generation, state)
    return f"{selector}-{generation}"


def _open_layer(selector: str, names: list[str], name: str) -> None:
    generation, _ = st.session_state[f"{selector}-state"]
    st.session_state[f"{selector}-state"] = (generation, (hash(tuple(names)), name))
    session_state.navigate_to(layer=name)


def _show_layer_overview(shown: pd.DataFrame, open_name: str) -> None:
    names = shown.name.tolist()
    chart_key = _get_selector_key("depth", names, open_name)
    table_key = _get_selector_key("table", names, open_name)

    def open_point() -> None:
        for point in st.session_state[chart_key].selection.picked:
            _open_layer("depth", names, point["name"])

    def open_cell() -> None:
        for row, _ in st.session_state[table_key].selection.cells:
            _open_layer("table", names, names[row])

    plotted = _subsample_layers(shown)
    left, right = st.columns(2)
    with left:
        widgets.show_chart(
            charts.plot_share_by_depth(plotted),
            "Each layer's share of the output error. Click a point to open it.",
            key=chart_key,
            on_select=open_point,
        )
    with right:
        widgets.show_chart(
            charts.plot_sqnr_by_depth(plotted),
            "Cumulative: distance from FP32 in the INT8 model. Isolated: what the layer adds alone.",
        )
    layers, modules = st.tabs(["Layers, worst first", "By module"])
    with layers:
        widgets.show_table(
            shown[list(_COLUMNS)],
            "layers",
            column_config=_COLUMNS,
            height=248,
            key=table_key,
            on_select=open_cell,
            selection_mode="single-cell",
        )
    with modules:
        depth = st.slider("Depth of the module path", 1, 8, 2)
        paths = shown.name.str.extract(rf"^([^./]*(?:[./][^./]+){{0,{depth - 1}}})", expand=False)
        by_module = shown.groupby(paths).agg(
            layers=("op", "size"), share=("share", "sum"), isolated_db=("isolated_db", "min")
        )
        titles = _COLUMNS | {
            "name": "Module",
            "layers": st.column_config.NumberColumn("Layers", alignment="left"),
            "isolated_db": st.column_config.NumberColumn("Worst isolated (dB)", format="%.1f", alignment="left"),
        }
        rows = by_module.sort_values("share", ascending=False).reset_index()
        widgets.show_table(rows[["share", "isolated_db", "layers", "name"]], "modules", column_config=titles)


def _show_layer_detail(run: StoredRun, layer: LayerErrorMetrics) -> None:
    st.subheader(widgets.escape_markdown(layer.name), anchor=False)
    range_text = f", range {layer.range[0]:.4g} to {layer.range[1]:.4g}" if layer.range else ""
    st.caption(
        widgets.escape_markdown(
            f"{layer.op}, shape {layer.shape}, {layer.precision}{range_text}. Cosine to FP32 {layer.cosine:.5f}, "
            f"largest error {layer.max_error:.3g}."
        )
    )
    metrics = {
        "Share": f"{layer.share:.1%}",
        "Isolated": formatting.format_decibels(layer.isolated_db),
        "Cumulative": formatting.format_decibels(layer.cumulative_db),
        "Clipped": f"{layer.clipped:.2%}",
        "Weights": formatting.format_decibels(layer.weights_db),
    }
    widgets.show_metrics(metrics)
    if layer.share:
        sources = sorted(layer.sources.items(), key=lambda item: -item[1])
        st.markdown(f"Its error comes from {', '.join(f'{source} ({part:.0%})' for source, part in sources)}.")
    for diagnosis in run.record.diagnoses:
        if layer.name in diagnosis.layers:
            widgets.show_diagnosis(diagnosis.replace(evidence=_get_layer_evidence(diagnosis, layer.name)))
    _show_charts(run, layer)
    _show_neighbours(run, layer)
    session_state.show_page_link("graph", "Show in the graph", layer=layer.name)


def _get_layer_evidence(diagnosis: Diagnosis, name: str) -> str:
    """A run of release 0.1.0 has evidence only for a diagnosis's first layer. That of a scaler concerns them all."""
    is_shared = name == diagnosis.layers[0] or diagnosis.cause == "scaler-on-device"
    return diagnosis.layer_evidence.get(name, diagnosis.evidence if is_shared else "")


def _show_neighbours(run: StoredRun, layer: LayerErrorMetrics) -> None:
    consumers = [other.name for other in run.record.layers if layer.name in other.reads]
    neighbours = {"Producers": layer.reads, "Consumers": consumers}
    for column, (title, names) in zip(st.columns(2), neighbours.items(), strict=True):
        column.caption(title if names else f"No {title.lower()}")
        for name in names[:8]:
            column.button(
                widgets.escape_markdown(name),
                f"{title}-{name}",
                type="tertiary",
                icon=":material/arrow_forward:",
                on_click=session_state.navigate_to,
                kwargs={"layer": name},
            )


def _show_charts(run: StoredRun, layer: LayerErrorMetrics) -> None:
    details = run.load_layer_details(layer.tensor)
    sensitivity = SensitivityResult(details)
    panels = []
    if histogram := HistogramResult(details).get_tensor(layer.tensor):
        caption = "Its values in both models, on a few held-out samples. Dashed: the limits of the quantized range."
        panels.append((charts.plot_histogram(histogram.counts, histogram.span, layer.range), caption))
    if (energies := sensitivity.get_channel_energies(layer.tensor)) is not None:
        # The last axis of a tensor that no convolution reads may hold features, time steps or pixel columns.
        is_channels_first = layer.op in op_traits.CHANNELS_FIRST or layer.shape[-1:] != [energies.shape[1]]
        axis_title = "Channel" if is_channels_first else "Index on the last axis"
        caption = "The isolated SQNR at each index. Under one scale, low magnitudes have the lowest."
        panels.append((charts.plot_channel_sqnr(energies, title=axis_title), caption))
    if (energies := sensitivity.get_weight_energies(layer.tensor)) is not None:
        caption = "The SQNR of each channel's quantized weights."
        panels.append((charts.plot_channel_sqnr(energies, title="Output channel"), caption))
    for column, (chart, caption) in zip(st.columns(max(len(panels), 1)), panels, strict=False):
        with column:
            widgets.show_chart(chart, caption)
