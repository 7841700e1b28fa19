"""The reference, FP32 and INT8 transcripts of a speech recognition run."""

import streamlit as st

from calibwb.metrics.transcription.text import NORMALIZATION
from calibwb.report.transcripts import format_transcript_rows
from calibwb.study.storage import StoredRun
from calibwb.ui import widgets

_TEXT_COLUMNS = ("Reference", "FP32", "INT8")


def show_transcripts(run: StoredRun) -> None:
    """Show nothing unless the task of `run` is transcription."""
    rows = format_transcript_rows(run)
    if not rows:
        return
    changed_count = sum(row["FP32"] != row["INT8"] for row in rows)
    st.subheader(f"{changed_count} of {len(rows)} transcripts change")
    columns = {name: st.column_config.TextColumn(width=195) for name in _TEXT_COLUMNS}
    order = ["Added word errors", *(name for name in _TEXT_COLUMNS if name in rows[0]), "Sample"]
    widgets.show_table(rows, "transcripts", column_config=columns, column_order=order, row_height=110, height=480)
    st.caption(f"Worst first. Errors are counted after normalization: {NORMALIZATION}.")
