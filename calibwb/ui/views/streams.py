"""The part of the Outputs page that shows a streaming model in closed loop."""

import streamlit as st

from calibwb.report import stream_plots
from calibwb.study.storage import StoredRun
from calibwb.ui import widgets


def show_closed_loop(run: StoredRun) -> None:
    for item in stream_plots.build_stream_charts(run):
        st.subheader(item.title)
        widgets.show_chart(item.chart, item.caption)
    if (flips := stream_plots.list_flipped_decisions(run)) is not None:
        widgets.show_table(flips, "flipped-decisions", height=248)
