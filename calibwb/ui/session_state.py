"""The selected study, run and layer. The URL holds them, so that links, reloads and Back restore a view."""

import os
import uuid
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import pandas as pd
import streamlit as st

from calibwb.report.charts import build_layer_table
from calibwb.study.paths import StudyPaths
from calibwb.study.storage import StoredRun, Study


def get_selection(key: str) -> str:
    """Return the selection `key` from the URL, or "" if it has none."""
    return st.query_params.get(key, "")


def navigate_to(page: str = "", **selections: str) -> None:
    """Apply `selections`, and switch to `page` if it is given, as one history entry on the next rerun.

    An empty value removes its selection. Another page keeps only the study and the run, and another study nothing.
    """
    st.session_state.destination = (page, selections)


def show_page_link(page: str, label: str | None = None, *, disabled: bool = False, **selections: str) -> None:
    """Show a link to `page` with the open study and run, and `selections`. `label` is Markdown."""
    query = {"study": st.session_state.study, "run": st.session_state.run} | selections
    query = {key: value for key, value in query.items() if value}
    st.page_link(st.session_state.pages[page], label=label, disabled=disabled, query_params=query)


def bind_selection(key: str, value: Any) -> dict[str, Any]:
    """Return the arguments of a widget that shows `value`, and stores a change as the selection `key`."""
    # A job's timer event in flight carries the browser's previous value, which Streamlit reports as a change.
    # So a value that does not come from the widget gets a new widget, and the previous one's events are ignored.
    widget_keys: dict[str, str] = st.session_state.setdefault("selection_widget_keys", {})
    if key not in widget_keys or st.session_state.get(widget_keys[key], value) != value:
        widget_keys[key] = f"selection-{key}-{uuid.uuid4().hex}"
    widget_key = widget_keys[key]
    st.session_state[widget_key] = value

    def store_selection() -> None:
        if widget_keys[key] != widget_key:
            return
        selected = st.session_state[widget_key]
        navigate_to(**{key: "" if selected is None else str(selected)})

    return {"key": widget_key, "on_change": store_selection}


def _get_modification_time(path: Path) -> int:
    return path.stat().st_mtime_ns if path.exists() else 0


@st.cache_resource(max_entries=4, show_spinner=False)
def _load_study(path: str, modification_time: int) -> Study:
    return Study(path)


@st.cache_resource(max_entries=8, show_spinner=False)
def _load_run(path: str, name: str, modification_time: int) -> tuple[StoredRun, pd.DataFrame]:
    run = get_study().load_run(name)
    return run, build_layer_table(run.record.layers)


def get_study() -> Study:
    path = st.session_state.study
    return _load_study(path, _get_modification_time(StudyPaths(Path(path)).manifest))


def get_run_and_layers(name: str = "") -> tuple[StoredRun, pd.DataFrame]:
    """Return the run `name`, or the selected one, and its layer table."""
    study = get_study()
    name = name or st.session_state.run
    return _load_run(st.session_state.study, name, _get_modification_time(study.get_run_directory(name)))


def get_run(name: str = "") -> StoredRun:
    return get_run_and_layers(name)[0]


def compute_files_key(study: Study) -> int:
    """Return a cache key that changes whenever a file that sign-off reads is written, added or removed."""
    paths = study.paths
    excluded = (paths.cache, paths.write_lock, paths.review_lock)
    return compute_change_key(entry for entry in paths.reserved if entry not in excluded)


def compute_change_key(paths: Iterable[Path]) -> int:
    """Return a key that changes whenever a file at or below one of `paths` is written, added or removed."""
    return hash(frozenset(item for path in paths for item in _list_change_times(str(path))))


def _list_change_times(path: str) -> Iterator[tuple[str, int]]:
    """Yield each file at or below `path` with its ctime. A running job may remove any of them meanwhile."""
    below = (f"{directory}/{name}" for directory, _, names in os.walk(path) for name in names)
    for file in (path, *below):
        with suppress(FileNotFoundError):
            yield file, os.stat(file).st_ctime_ns  # noqa: PTH116 - Path objects would double the time.
