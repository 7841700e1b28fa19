"""The fields for the `effort` and `time_limit` of `tune`."""

from typing import Any

import streamlit as st

from calibwb.tuning.effort import EFFORTS

_EFFORT_HELP = "fast neither splits layers nor trains, default does both, and max trains far longer."


def show_effort_fields(time_limit_help: str | None = None) -> dict[str, Any]:
    """Show the fields, and return them as arguments of `tune` or `sweep`."""
    effort = st.radio("Effort", list(EFFORTS), index=1, horizontal=True, help=_EFFORT_HELP)
    time_limit = st.text_input("Time limit", placeholder="None, or such as 10m", help=time_limit_help)
    return {"effort": effort, "time_limit": time_limit.strip() or None}
