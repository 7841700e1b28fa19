"""Open a study, run the demo, or create a study."""

import tomllib
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import streamlit as st

import calibwb
from calibwb.collectors.config import DEFAULT_SAMPLES
from calibwb.collectors.preprocessing.image import PRESETS
from calibwb.common.errors import InputError, wrap_as_input_error
from calibwb.profiles.schema import list_profile_names
from calibwb.study.paths import StudyPaths
from calibwb.study.replacement import check_study_destination
from calibwb.study.storage import Study
from calibwb.ui import job_panel, recent_studies, session_state, widgets
from calibwb.ui.path_fields import expand_path, require_path, resolve_path, show_path_field

_OUT_LABEL = "New study's directory"
_OPTIONAL_FIELDS = ("eval-data", "labels", "columns", "preset", "decoder", "tokenizer", "chip", "toml")
# The settings of `collect` that may be a path.
_PATH_SETTINGS = ("eval_data", "config", "labels", "transform", "target", "decoder", "preprocessor", "tokenizer")


def show_page() -> None:
    st.title("Start")
    left, right = st.columns([3, 2], gap="medium")
    with left, job_panel.catch_input_errors():
        _show_create_form()
    with right:
        with job_panel.catch_input_errors():
            _show_open_form()
        _show_recent_studies()
        with job_panel.catch_input_errors():
            _show_demo()


def _open_study(path: str | Path) -> None:
    session_state.navigate_to("overview", study=resolve_path(str(Study(path).path)), run="")
    st.rerun()


def _select_overview(_: object) -> dict[str, str]:
    return {"page": "overview", "run": ""}


def _show_open_form() -> None:
    st.subheader("Open a study")
    path = show_path_field("Study directory", "open-path", allows_upload=False)
    if st.button("Open the study"):
        _open_study(require_path(path, "Study directory"))


def _show_recent_studies() -> None:
    paths = recent_studies.list_recent_studies()
    if paths:
        st.subheader("Recent studies")
    for path in paths:
        with st.container(gap=None):
            session_state.show_page_link("overview", widgets.escape_markdown(path.name), study=str(path), run="")
            st.caption(widgets.escape_markdown(str(path.parent)))


def _show_demo() -> None:
    st.subheader("The demo")
    st.caption("Trains a small forecaster on a synthetic series, and runs every step in demo-study. No download.")
    if not st.button("Run the demo"):
        return
    # Imported on demand, because the demo's model imports the PyTorch exporter.
    from calibwb.workflows.demo import is_demo_study, resume_demo

    candidates = (Path("demo-study" if number == 1 else f"demo-study-{number}").absolute() for number in count(1))
    out = next(path for path in candidates if not path.exists() or is_demo_study(path))
    if StudyPaths(out).report.json.exists():
        _open_study(out)
    job_panel.start_job("The demo", partial(resume_demo, out), select=_select_overview, study=str(out))


def _make_field_options(name: str) -> dict[str, Any]:
    """Return the arguments with which the form's widget `name` keeps its value across page changes."""
    return {"key": f"collect-{name}", "persist_state": "session"}


def _show_create_form() -> None:
    st.subheader("Create a study")
    model = show_path_field("Model", "collect-model", "model.onnx or hf:NAME")
    data = show_path_field("Data", "collect-data", "series.csv, a directory of images, samples.npz")
    out = st.text_input(_OUT_LABEL, "my-study", **_make_field_options("out"))
    settings: dict[str, Any] = {}
    with st.container(horizontal=True):
        settings["target"] = st.selectbox("Target", list_profile_names(), **_make_field_options("target"))
        for name, label in (("samples", "Calibration samples"), ("holdout", "Held-out samples")):
            settings[name] = st.number_input(
                label, 1, value=None, placeholder=str(DEFAULT_SAMPLES), **_make_field_options(name)
            )
    # These fields keep their text across pages, and those of an earlier study must not apply unseen.
    is_filled = any(st.session_state.get(f"collect-{name}") for name in _OPTIONAL_FIELDS)
    with st.expander("Labels, columns, images, text and other settings", expanded=is_filled):
        settings |= _show_optional_fields()
        toml_text = st.text_area(
            "Any other setting, as TOML", placeholder='layout = "1,8,64"', **_make_field_options("toml")
        )
    settings["overwrite"] = st.checkbox("Replace a study in that directory", key="collect-overwrite")
    if not st.button("Collect and analyze", type="primary"):
        return
    sources = {"model": require_path(model, "Model"), "data": require_path(data, "Data")}
    out = resolve_path(require_path(out, _OUT_LABEL))
    settings = _merge_settings(settings, toml_text)
    check_study_destination(Path(out), settings["overwrite"])
    function = partial(_collect_and_analyze, settings | sources | {"out": out})
    job_panel.start_job("Collection", function, select=_select_overview, study=out)


def _show_optional_fields() -> dict[str, str | None]:
    texts = {
        "eval_data": show_path_field("Held-out data", "collect-eval-data", "By default, a part of the data"),
        "labels": show_path_field("Labels", "collect-labels", "A file, a directory, or a column's name"),
        "columns": st.text_input("Columns", placeholder="All numeric ones", **_make_field_options("columns")),
        "preset": st.selectbox("Image preset", list(PRESETS), index=None, **_make_field_options("preset")) or "",
        "decoder": st.text_input(
            "Decoder", placeholder="For a detector, such as yolox", **_make_field_options("decoder")
        ),
        "tokenizer": st.text_input(
            "Tokenizer", placeholder="A hub name or a directory", **_make_field_options("tokenizer")
        ),
        "chip": st.text_input(
            "Chip", placeholder="The target's default, or such as rk3576", **_make_field_options("chip")
        ),
    }
    return {name: text.strip() or None for name, text in texts.items()}


def _merge_settings(fields: dict[str, Any], toml_text: str) -> dict[str, Any]:
    """Return the values of the `fields`, overridden by `toml_text`, with the paths among them expanded."""
    with wrap_as_input_error("The other settings are not TOML", "Write one name = value per line."):
        overrides = tomllib.loads(toml_text)
    if repeated := sorted(overrides.keys() & {"model", "data", "out"}):
        raise InputError(f"The other settings contain '{repeated[0]}'. Enter it in the field `{repeated[0]}`.")
    settings = fields | overrides
    paths = {name: settings[name] for name in _PATH_SETTINGS if isinstance(settings.get(name), str)}
    return settings | {name: expand_path(text) for name, text in paths.items()}


def _collect_and_analyze(arguments: dict[str, Any]) -> None:
    calibwb.collect(**arguments)
    calibwb.analyze(arguments["out"])
