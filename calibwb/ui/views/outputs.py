"""FP32 and INT8 outputs side by side, worst samples first."""

import math

import numpy as np
import pandas as pd
import streamlit as st

from calibwb.metrics.scores import OutputScores
from calibwb.metrics.tasks.base import SampleView
from calibwb.report import detection_plots, formatting, sample_plots
from calibwb.study.storage import StoredRun
from calibwb.ui import previews, session_state, widgets
from calibwb.ui.views import streams, transcripts

_FLIPS_PER_PAGE = 12
# A curve of fewer values shows less than a table of them.
_MAX_TABULATED_VALUES = 4
_MAX_CHANGED_IMAGES = 9


def show_page() -> None:
    st.title("Outputs")
    run = session_state.get_run()
    with st.container(horizontal=True, gap="medium"):
        with st.container(width=560):
            widgets.show_table(formatting.format_output_rows(run.record.outputs), "outputs")
        with st.container(width=400):
            widgets.show_table(formatting.format_metric_rows(run.record.metrics), "metrics")
    st.caption(formatting.SQNR_EXPLANATION)
    transcripts.show_transcripts(run)
    if run.study.manifest.settings.state:
        streams.show_closed_loop(run)
    elif (labels := OutputScores(run.scores).get_predicted_classes()) is not None:
        _show_class_flips(run, labels)
    sample_db = sample_plots.compute_sample_sqnr(run)
    entries = run.study.holdout.entries
    if run.study.manifest.task.detection:
        _show_detections(run)
    elif stored_outputs := sample_plots.get_stored_outputs(run):
        _show_sample(run, stored_outputs, sample_db)
    st.subheader("All held-out samples, worst first")
    rows = pd.DataFrame({"Centred SQNR (dB)": sample_db.round(1), "Sample": [entry.origin for entry in entries]})
    widgets.show_table(rows.sort_values("Centred SQNR (dB)"), "samples", height=248)


def _show_detections(run: StoredRun) -> None:
    st.subheader("Images with the most changed boxes")
    images = detection_plots.draw_changed_images(run, _MAX_CHANGED_IMAGES)
    st.caption(detection_plots.LEGEND if images else "INT8 loses, adds and moves no confident box.")
    columns = [column for _ in range(0, len(images), 3) for column in st.columns(3)]
    for item, column in zip(images, columns, strict=False):
        column.image(item.image, width="stretch")
        column.caption(
            f"**{item.summary}**  \n{widgets.escape_markdown(previews.shorten_origin(run.study.manifest, item.origin))}"
        )
    if class_rows := detection_plots.format_class_rows(run):
        st.subheader("AP50-95 by class, largest loss first")
        widgets.show_table(pd.DataFrame(class_rows), "classes", height=318)


def _show_class_flips(run: StoredRun, labels: np.ndarray) -> None:
    holdout = run.study.holdout
    flipped = np.flatnonzero(labels[:, 0] != labels[:, 1]).tolist()
    st.subheader(f"{len(flipped)} of {len(labels)} samples change class")
    page_number = 1
    if len(flipped) > _FLIPS_PER_PAGE:
        page_number = st.pagination(math.ceil(len(flipped) / _FLIPS_PER_PAGE), key=f"flips-{run.record.name}")
    shown = flipped[(page_number - 1) * _FLIPS_PER_PAGE : page_number * _FLIPS_PER_PAGE]
    columns = [column for _ in range(0, len(shown), 4) for column in st.columns(4)]
    task = run.study.manifest.task
    for index, truth, column in zip(shown, holdout.load_ground_truth(shown), columns, strict=False):
        with column.container(border=True):
            previews.show_preview(run.study.manifest, holdout, index)
            truth_line = ""
            if truth is not None and task.has_truth:
                classes = task.definition.decode_truth(truth[None], run.study.graph.get_shape(task.output))
                truth_line = f"  \nTruth {classes[0, 0]:g}"
            st.markdown(f"FP32&nbsp;**{labels[index, 0]}** · INT8&nbsp;**{labels[index, 1]}**{truth_line}")


def _show_sample(run: StoredRun, stored_outputs: dict[int, np.ndarray], sample_db: np.ndarray) -> None:
    task = run.study.manifest.task
    st.subheader("One sample")
    index = _select_sample(run, list(stored_outputs), sample_db)
    if index is None:
        return
    pair = stored_outputs[index]
    channel_count = 1 if task.channel_axis is None else pair.shape[task.channel_axis + 1]
    channel = st.slider("Channel", 0, channel_count - 1) if channel_count > 1 else 0
    view = sample_plots.build_sample_view(run, index, pair, channel)
    if view.images:
        for column, (title, image) in zip(st.columns(len(view.images)), view.images.items(), strict=True):
            column.image(image, title, width="stretch")
        st.caption(view.caption)
    elif len(view.curves["FP32"][1]) <= _MAX_TABULATED_VALUES:
        _show_output_values(view)
    else:
        widgets.show_chart(sample_plots.draw_curves(view), view.caption)


def _select_sample(run: StoredRun, indices: list[int], sample_db: np.ndarray) -> int | None:
    """Show the selector of `indices`, and return the one in the URL or else the first. An unknown one is an error."""
    entries = run.study.holdout.entries
    requested = session_state.get_selection("sample") or str(indices[0])
    index = next((index for index in indices if str(index) == requested), None)
    st.selectbox(
        "Sample, worst first",
        indices,
        format_func=lambda index: (
            f"{formatting.format_decibels(sample_db[index])} · no. {index} · "
            f"{previews.shorten_origin(run.study.manifest, entries[index].origin)}"
        ),
        **session_state.bind_selection("sample", index),
    )
    if index is None:
        widgets.show_error(f"The run stores no output of the held-out sample '{requested}'. Choose one from the list.")
    return index


def _show_output_values(view: SampleView) -> None:
    rows = [
        {"Model": name} | {f"Value {index}": f"{value:.6g}" for index, value in enumerate(values)}
        for name, (start, values) in view.curves.items()
        # A forecast's history starts before 0, and is no output.
        if start == 0
    ]
    widgets.show_table(rows, "sample")
