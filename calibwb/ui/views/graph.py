"""The model's graph, coloured by each layer's share of the output error, in which modules expand and collapse."""

from collections.abc import Collection

import streamlit as st

from calibwb.common.errors import make_unknown_name_error
from calibwb.report.formatting import format_decibels, format_percentage
from calibwb.study.schema import LayerErrorMetrics
from calibwb.ui import module_graph, session_state, widgets
from calibwb.ui.module_graph import ModuleNode

_DEFAULT_ADDED_NODES = 15
# The selection "expanded" when no module is. Its absence selects the default modules.
_NO_MODULES = "none"
# A wide graph scrolls. Scaled to the page, its labels would be illegible.
_STYLE = """<style>
.st-key-model-graph [data-testid="stGraphVizChart"] { overflow-x: auto; }
.st-key-model-graph [data-testid="stGraphVizChart"] > svg { max-width: none; }
</style>"""
# st.graphviz_chart reports no clicks, so this script sends the id of the node or cluster that is activated.
_CLICK_SCRIPT = """
export default function ({ setTriggerValue }) {
  const selector = '.st-key-model-graph g.node, .st-key-model-graph g.cluster';
  const activate = (event) => {
    const element = event.target.closest(selector);
    if (element && (event.type === 'click' || event.key === 'Enter')) setTriggerValue('activated', element.id);
  };
  const makeFocusable = () => document.querySelectorAll(selector).forEach((element) => {
    if (element.hasAttribute('tabindex')) return;
    element.setAttribute('tabindex', '0');
    element.setAttribute('role', 'button');
    element.style.cursor = 'pointer';
  });
  // Each redraw removes the attributes that Graphviz did not write.
  const observer = new MutationObserver(makeFocusable);
  observer.observe(document.body, { childList: true, subtree: true, attributeFilter: ['tabindex'] });
  makeFocusable();
  const controller = new AbortController();
  for (const type of ['click', 'keydown']) document.addEventListener(type, activate, { signal: controller.signal });
  return () => { observer.disconnect(); controller.abort(); };
}
"""


def show_page() -> None:
    st.title("Graph")
    layers = session_state.get_run().record.layers
    root = module_graph.build_module_tree(layers)
    selection = session_state.get_selection("expanded")
    expanded = set(selection.split(",")) - {_NO_MODULES}
    layer_name = session_state.get_selection("layer")
    if not selection:
        expanded = module_graph.select_default_modules(root, _DEFAULT_ADDED_NODES)
        expanded |= module_graph.find_ancestors(root, layer_name)
    with st.container(horizontal=True, vertical_alignment="center"):
        worst = layers[0].name
        st.button("Show the worst layer", on_click=_expand, args=[module_graph.find_ancestors(root, worst), worst])
        st.button("Collapse all", on_click=_expand, args=[()])
        st.html(_format_legend(), width="content")
    st.caption("Click a module to expand or collapse it, and a layer to select it. Data-movement ops are not drawn.")
    st.html(_STYLE)
    with st.container(key="model-graph", horizontal_alignment="center"):
        st.graphviz_chart(module_graph.format_dot(root, expanded, layer_name), alt="The model's graph")
    if layer_name:
        with st.bottom:
            _show_selected_layer({layer.name: layer for layer in layers}, layer_name)

    def handle_activation() -> None:
        for node in root.walk_subtree():
            if node.id == st.session_state["graph-events"].activated:
                _activate_node(node, expanded)

    listener = st.components.v2.component("graph_events", js=_CLICK_SCRIPT)
    listener(key="graph-events", on_activated_change=handle_activation)


def _expand(module_ids: Collection[str], layer_name: str = "") -> None:
    session_state.navigate_to(expanded=",".join(sorted(module_ids)) or _NO_MODULES, layer=layer_name)


def _show_selected_layer(layers: dict[str, LayerErrorMetrics], name: str) -> None:
    if name not in layers:
        widgets.show_error(str(make_unknown_name_error("layer", name, layers)))
        return
    layer = layers[name]
    figures = (
        f"{format_percentage(layer.share)} of the error, isolated {format_decibels(layer.isolated_db)}, "
        f"cumulative {format_decibels(layer.cumulative_db)}, {layer.precision}"
    )
    with st.container(horizontal=True, vertical_alignment="center"):
        st.markdown(f"**{widgets.escape_markdown(name)}**: {widgets.escape_markdown(figures)}")
        session_state.show_page_link("layers", "Open this layer", layer=name)


def _activate_node(node: ModuleNode, expanded: set[str]) -> None:
    if not node.children:
        _expand(expanded, node.name)
    elif node.id in expanded:
        _expand(expanded - {descendant.id for descendant in node.walk_subtree()})
    else:
        _expand(expanded | {node.id})


def _format_legend() -> str:
    swatches = "".join(
        f'<span style="background:{color};color:#16181d;padding:0.2rem 0.6rem">{share:.0%}</span>'
        for share, color in module_graph.COLOR_STOPS.items()
    )
    return f'<div style="font-size:0.875rem;white-space:nowrap">Share of the error&ensp;{swatches}</div>'
