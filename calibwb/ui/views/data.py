"""The layout of a real sample, sample previews, and the data audit."""

import numpy as np
import streamlit as st

from calibwb.common.formatting import format_shape
from calibwb.graph.ort_runner import OrtGraphRunner
from calibwb.graph.passes.partition import extract_stage
from calibwb.report import charts
from calibwb.report.sample_plots import convert_to_image
from calibwb.study.storage import Study
from calibwb.ui import previews, session_state, widgets

_MAX_HEATMAP_SIDE = 64


def show_page() -> None:
    st.title("Data")
    study = session_state.get_study()
    manifest = study.manifest
    calibration = f"{manifest.samples} calibration samples from {manifest.data}"
    holdout = f"{manifest.holdout} held-out samples from {manifest.eval_data or 'the same source'}"
    st.caption(widgets.escape_markdown(f"{calibration}, and {holdout}."))
    names = [layout.name for layout in manifest.inputs]
    _show_layout(study, names.index(st.selectbox("Input", names)) if len(names) > 1 else 0)
    st.subheader("Audit")
    widgets.show_findings(manifest.findings, "The audit has no findings.")
    st.subheader("Calibration samples")
    columns = [*st.columns(4), *st.columns(4)]
    for index, column in zip(study.calibration.select_subset(len(columns)), columns, strict=False):
        with column:
            previews.show_preview(manifest, study.calibration, index)
    rows = [{"Preprocessing": key, "Value": value} for key, value in manifest.preprocessing.items()]
    widgets.show_table(rows, "preprocessing")


@st.cache_resource(max_entries=8, show_spinner=False)
def _load_first_device_input(path: str, created: str, name: str) -> np.ndarray:
    """Return the device input `name` of the first calibration sample. `path` and `created` are the cache key."""
    study = session_state.get_study()
    sample = next(iter(study.calibration))
    return sample[name] if name in sample else OrtGraphRunner(extract_stage(study.graph, "pre"))(sample)[name]


def _show_layout(study: Study, input_index: int) -> None:
    layout = study.manifest.inputs[input_index]
    title = f"Layout: {format_shape(layout.model_shape)} is saved as {format_shape(layout.sample_shape)}"
    st.subheader(widgets.escape_markdown(title))
    st.markdown("\n".join(f"1. {widgets.format_message(line)}" for line in layout.derivation))
    array = _load_first_device_input(str(study.path), study.manifest.created, layout.name).astype(np.float32)
    left, right = st.columns(2)
    with left:
        if (image := convert_to_image(array, study.manifest)) is not None:
            st.image(image, "The first calibration sample, as the model receives it.", width=280)
        else:
            chart = charts.plot_sparkline(array.ravel(), axes=True)
            widgets.show_chart(chart, "The first calibration sample, in the model's own order.")
    with right:
        _show_saved_values(study.layouts[input_index].apply_permutation(array).squeeze())
    if layout.alternatives:
        alternatives = ", ".join(map(format_shape, layout.alternatives))
        st.caption(widgets.escape_markdown(f"Derived, not confirmed by the compiler. Also plausible: {alternatives}."))


def _show_saved_values(saved: np.ndarray) -> None:
    rows = saved.reshape(-1, saved.shape[-1] if saved.ndim else 1)[:_MAX_HEATMAP_SIDE, :_MAX_HEATMAP_SIDE]
    extent = "" if rows.size == saved.size else ", from the start of the file"
    # Mask values would otherwise take the whole colour scale.
    chart = charts.plot_heatmap(rows.clip(min=-1e4), "Last axis", "Other axes")
    widgets.show_chart(chart, f"The same values as saved{extent}. Each row runs along the last axis.")
