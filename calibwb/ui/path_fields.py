"""A text field for a path, with a dialog that chooses a file on the server or uploads one."""

import heapq
import os
from collections import Counter
from pathlib import Path

import streamlit as st

from calibwb.common.errors import InputError
from calibwb.ui import uploads, widgets

_MAX_LISTED_ENTRIES = 100


def expand_path(text: str) -> str:
    """Return `text` without surrounding spaces, and with a leading ~ as the home directory."""
    return os.path.expanduser(text.strip())  # noqa: PTH111 - Path would also normalize an hf:// address.


def resolve_path(text: str) -> str:
    """Return the absolute path by which the URL and the jobs identify the study at `text`."""
    return os.path.abspath(expand_path(text))  # noqa: PTH100 - Path.resolve would replace symbolic links.


def require_path(text: str, label: str) -> str:
    """Return `expand_path(text)`, or raise InputError if the field `label` is empty or names an unknown user."""
    path = expand_path(text)
    if not path:
        raise InputError(f"The field '{label}' is empty. Enter a path.")
    if path.startswith("~") and not os.path.lexists(path):
        raise InputError(f"'{path}' in the field '{label}' names no user's home directory. Did you mean ~/{path[1:]}?")
    return path


def show_path_field(label: str, key: str, placeholder: str = "", *, allows_upload: bool = True) -> str:
    """Show the field and its Browse button, and return its text. The text persists across page changes."""
    if (selected_path := st.session_state.pop(f"selected-{key}", None)) is not None:
        st.session_state[key] = selected_path
    with st.container(horizontal=True, vertical_alignment="bottom", wrap=False):
        text = st.text_input(label, key=key, placeholder=placeholder, persist_state="session")
        if st.button("Browse", f"browse-{key}", icon=":material/folder_open:"):
            _set_directory(_find_start_directory(text))
            st.dialog(f"Choose: {label}", width="medium")(_show_dialog)(key, allows_upload)
    return text


def _find_start_directory(text: str) -> Path:
    path = Path(resolve_path(text))
    return next(directory for directory in (path, *path.parents) if os.path.isdir(directory))  # noqa: PTH112


def _set_directory(directory: Path) -> None:
    st.session_state.browsed_directory = str(directory)
    st.session_state.browse_filter = ""


def _select_path(key: str, path: Path) -> None:
    st.session_state[f"selected-{key}"] = str(path)
    st.rerun()


def _show_dialog(key: str, allows_upload: bool) -> None:
    try:
        if not allows_upload:
            _show_file_browser(key)
            return
        browse_tab, upload_tab = st.tabs(["On the server", "Upload"])
        with upload_tab:
            _show_uploader(key)
        with browse_tab:
            _show_file_browser(key)
    except (InputError, OSError) as error:
        widgets.show_error(str(error))


def _show_file_browser(key: str) -> None:
    with st.container(horizontal=True, vertical_alignment="bottom"):
        directory = Path(resolve_path(st.text_input("Directory", key="browsed_directory")))
        name_filter = st.text_input("Filter", key="browse_filter", width=160).strip().casefold()
        st.button("Up", icon=":material/arrow_upward:", on_click=_set_directory, args=[directory.parent])
    with os.scandir(directory) as scan:
        matches = (entry for entry in scan if entry.name[0] != "." and name_filter in entry.name.casefold())
        # A name that is not valid UTF-8 cannot be sent to the browser.
        printable = (entry for entry in matches if entry.name.isprintable())
        entries = heapq.nsmallest(_MAX_LISTED_ENTRIES + 1, printable, lambda entry: (not entry.is_dir(), entry.name))
    with st.container(height=300, gap=None):
        for entry in entries[:_MAX_LISTED_ENTRIES]:
            label = widgets.escape_markdown(entry.name)
            path = Path(entry.path)
            if entry.is_dir():
                st.button(
                    label, entry.path, type="tertiary", icon=":material/folder:", on_click=_set_directory, args=[path]
                )
            elif st.button(label, entry.path, type="tertiary", icon=":material/draft:"):
                _select_path(key, path)
    if len(entries) > _MAX_LISTED_ENTRIES:
        st.caption(f"Only the first {_MAX_LISTED_ENTRIES} entries are listed. Use the filter to find another.")
    if st.button("Choose this directory"):
        _select_path(key, directory)


def _show_uploader(key: str) -> None:
    is_directory = st.toggle("A whole directory")
    files = st.file_uploader("Files", accept_multiple_files="directory" if is_directory else True) or []
    st.caption(f"They are saved under {uploads.UPLOAD_DIRECTORY}/ in the server's working directory.")
    if not st.button("Use these files", type="primary", disabled=not files):
        return
    name, count = Counter(file.name for file in files).most_common(1)[0]
    if count > 1:
        raise InputError(f"{count} uploaded files are named '{name}'. Keep one, or upload their whole directory.")
    _select_path(key, uploads.store_uploads({file.name: file for file in files}))
