"""The dashboard: the page navigation, and the sidebar that selects the run."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Literal, NamedTuple

import streamlit as st

import calibwb
from calibwb.common.errors import InputError, make_unknown_name_error
from calibwb.study.storage import Study
from calibwb.ui import job_panel, recent_studies, session_state, widgets
from calibwb.ui.path_fields import resolve_path
from calibwb.ui.server import disable_address_lookups
from calibwb.ui.views import (
    check,
    compilation,
    data,
    evaluation,
    graph,
    layers,
    outputs,
    overview,
    signoff,
    start,
    sweep,
    what_if,
)


class PageSpec(NamedTuple):
    """A page, and what must be open before `show_page` is called."""

    title: str
    icon: str
    show_page: Callable[[], None]
    requires: Literal["nothing", "study", "run"]


PAGES = {
    "overview": PageSpec("Overview", "dashboard", overview.show_page, "run"),
    "data": PageSpec("Data", "database", data.show_page, "study"),
    "layers": PageSpec("Layers", "layers", layers.show_page, "run"),
    "graph": PageSpec("Graph", "account_tree", graph.show_page, "run"),
    "outputs": PageSpec("Outputs", "show_chart", outputs.show_page, "run"),
    "what-if": PageSpec("What if", "tune", what_if.show_page, "run"),
    "check": PageSpec("Check", "rule", check.show_page, "study"),
    "compile": PageSpec("Compile", "memory", compilation.show_page, "study"),
    "sign-off": PageSpec("Sign-off", "approval", signoff.show_page, "run"),
    "evaluate": PageSpec("Evaluate", "monitoring", evaluation.show_page, "run"),
    "sweep": PageSpec("Sweep", "compare_arrows", sweep.show_page, "study"),
    "start": PageSpec("Start", "add_circle", start.show_page, "nothing"),
}
_SHARED_SELECTIONS = ("study", "run")
# Streamlit's margins take a fifth of a window of 1024 pixels. The job bar must leave most of the page visible.
_STYLE = """<style>
[data-testid="stMainBlockContainer"] { padding: 3.5rem min(3vw, 5rem) 4rem; }
[data-testid="stBottomBlockContainer"] {
  padding: 0.75rem min(3vw, 5rem); max-height: 40vh; overflow-y: auto; border-top: 1px solid #8a8f9866;
}
</style>"""


def main() -> None:
    disable_address_lookups()
    # Without an icon of its own, the tab shows the page's, which the browser would fetch from the web.
    st.set_page_config(page_title="calibwb", page_icon="📐", layout="wide", initial_sidebar_state=240)
    st.html(_STYLE)
    pages = {
        path: st.Page(partial(_show_page, path), title=spec.title, icon=f":material/{spec.icon}:", url_path=path)
        for path, spec in PAGES.items()
    }
    # Streamlit's own menu drops the query parameters, which would add a second history entry to restore them.
    page = st.navigation(list(pages.values()), position="hidden")
    st.session_state.pages = pages
    st.session_state.page = page.url_path or next(iter(PAGES))
    _apply_destination()
    page.run()


def _get_study_path() -> str:
    path = session_state.get_selection("study") or (sys.argv[1] if len(sys.argv) > 1 else "")
    return resolve_path(path) if path else ""


def _apply_destination() -> None:
    """Write the page and the selections of the latest `navigate_to` to the URL."""
    if "destination" not in st.session_state:
        return
    page, selections = st.session_state.pop("destination")
    is_same_page = page in ("", st.session_state.page)
    query = st.query_params.to_dict()
    if selections.get("study", _get_study_path()) != _get_study_path():
        query = {}
    elif not is_same_page:
        query = {key: st.session_state[key] for key in _SHARED_SELECTIONS}
    query = {key: value for key, value in (query | selections).items() if value}
    if not is_same_page:
        st.switch_page(st.session_state.pages[page], query_params=query)
    st.query_params.from_dict(query)


def _show_page(path: str) -> None:
    st.session_state.study = _get_study_path()
    st.session_state.run = ""
    study = None
    study_error = ""
    try:
        if st.session_state.study:
            study = session_state.get_study()
            _show_run_selector(study)
            _record_visit(study)
    except (InputError, OSError) as error:
        study = None
        study_error = str(error)
    if study is None:
        path = st.session_state.page = "start"
    for link_path, spec in PAGES.items():
        with st.sidebar:
            session_state.show_page_link(link_path, disabled=study is None and spec.requires != "nothing")
    job_panel.show_jobs()
    if study_error:
        widgets.show_error(study_error)
    try:
        if study and PAGES[path].requires == "run" and st.session_state.run not in study.list_run_names():
            _show_missing_run(study, PAGES[path].title)
        else:
            PAGES[path].show_page()
    except InputError as error:
        widgets.show_error(str(error))


def _record_visit(study: Study) -> None:
    if st.session_state.get("recorded_study") != study.path:
        st.session_state.recorded_study = study.path
        recent_studies.add_recent_study(study.path)


def _show_run_selector(study: Study) -> None:
    st.sidebar.caption(widgets.escape_markdown(f"{study.path.name} · {study.manifest.profile.title}"))
    names = study.list_run_names()
    if not names:
        return
    current = study.current.run
    name = session_state.get_selection("run") or (current if current in names else names[-1])
    st.session_state.run = name
    st.sidebar.selectbox("Run", names, **session_state.bind_selection("run", name if name in names else None))
    if name == current:
        st.sidebar.caption("This is the current run: compiler/ is written from it.")
    elif name in names:
        st.sidebar.caption("An experiment: compiler/ is not written from it.")


def _show_missing_run(study: Study, title: str) -> None:
    st.title(title)
    if names := study.list_run_names():
        widgets.show_error(str(make_unknown_name_error("run", st.session_state.run, names)))
        st.button("Show the current run", type="primary", on_click=session_state.navigate_to, kwargs={"run": ""})
        return
    st.info("This study has not been analyzed yet.")
    if job_panel.show_job_button("Analyze", "Analysis"):
        job_panel.start_job("Analysis", partial(calibwb.analyze, study.path), select=lambda run: {"run": run.name})
