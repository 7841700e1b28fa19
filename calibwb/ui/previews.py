"""Show a sample as an image, a text or a curve."""

from pathlib import Path

import streamlit as st

from calibwb.metrics import tasks
from calibwb.report import charts
from calibwb.report.sample_plots import convert_to_image
from calibwb.samples.sample_store import SampleStore
from calibwb.study.schema import StudyManifest
from calibwb.ui import widgets


def show_preview(manifest: StudyManifest, samples: SampleStore, index: int) -> None:
    batch = samples.load([index])
    array = batch.inputs[manifest.main_input]
    origin = batch.entries[0].origin
    if "tokenizer" in manifest.preprocessing:
        st.text(origin)
        return
    if (image := convert_to_image(array[0], manifest)) is not None:
        st.image(image, width="stretch")
    elif manifest.task.span is None or manifest.settings.state:
        st.altair_chart(charts.plot_sparkline(array.ravel()), width="stretch")
    else:
        first_channel = tasks.arrange_history(manifest.task, array, batch.frames)[0, :, 0]
        st.altair_chart(charts.plot_sparkline(first_channel), width="stretch")
    st.caption(widgets.escape_markdown(shorten_origin(manifest, origin)))


def shorten_origin(manifest: StudyManifest, origin: str) -> str:
    """Return `origin` without the directories above its source. A column name after them may contain a slash."""
    for source in filter(None, (manifest.eval_data, manifest.data)):
        if origin.startswith(source) and Path(source).parent.name:
            return origin.removeprefix(f"{Path(source).parent}/")
    return origin
