"""Download compiler/, build it with the vendor's toolchain, and show the simulator beside the prediction."""

import io
import zipfile
from functools import partial
from pathlib import Path

import streamlit as st

import calibwb
from calibwb.approval.comparison_store import list_numbered_directories
from calibwb.approval.compilation import CompileResult
from calibwb.approval.compilation_store import StoredCompilation, hash_compiler_files, hash_holdout
from calibwb.backends.artifact_checks import check_artifacts
from calibwb.backends.artifact_hashes import list_files
from calibwb.backends.registry import get_backend
from calibwb.common.errors import InputError
from calibwb.common.findings import Finding
from calibwb.report import formatting
from calibwb.study.paths import CompilationPaths
from calibwb.study.storage import Study
from calibwb.toolchains.driver import load_driver
from calibwb.toolchains.installer import Toolchain
from calibwb.toolchains.recipe import load_recipe
from calibwb.ui import job_panel, session_state, widgets
from calibwb.ui.path_fields import expand_path, show_path_field

_COMPILE_JOB = "Compilation"
_INSTALL_JOB = "Installation"
_REWRITE_JOB = "Writing compiler/"
_LOG_TAIL_BYTES = 20_000


def show_page() -> None:
    st.title("Compile")
    study = session_state.get_study()
    _show_compiler_files(study)
    st.subheader("Build with the vendor's tools")
    _show_toolchain(study)
    if study.paths.failed_compile_log.exists() and not job_panel.is_job_active(_COMPILE_JOB):
        _show_log("The log of the last build, which did not finish", study.paths.failed_compile_log)
    directories = list_numbered_directories(study.paths.toolchain)
    numbers = [directory.name for directory in reversed(directories) if CompilationPaths(directory).record.exists()]
    if numbers:
        st.subheader("Result")
        number = st.selectbox("Compilation, latest first", numbers, width=320) if len(numbers) > 1 else numbers[0]
        _show_compilation(study, StoredCompilation.load(study.paths.toolchain / number))


def _check_files(path: Path) -> list[Finding]:
    study = Study(path)
    return check_artifacts(study.load_run()) if study.current.run else []


@st.cache_resource(max_entries=8, show_spinner=False)
def _check_files_cached(path: Path, files_key: int) -> list[Finding]:
    return _check_files(path)


def _has_changed_files(findings: list[Finding]) -> bool:
    return any(finding.code == "compiler-changed" for finding in findings)


def _show_compiler_files(study: Study) -> None:
    current = study.current.run
    source = f"the current run, '{current}'" if current else "the collected model, which has no run yet"
    st.markdown(widgets.escape_markdown(f"compiler/ is written from {source}."))
    if st.session_state.run not in ("", current):
        widgets.show_alert("warning", "This is not the selected run", "What if makes the selected run current.")
    findings = _check_files_cached(study.path, session_state.compute_files_key(study))
    widgets.show_findings(findings)
    if _has_changed_files(findings):
        if job_panel.show_job_button("Write compiler/ again", _REWRITE_JOB):
            job_panel.start_job(_REWRITE_JOB, partial(calibwb.runs, study.path, use=current))
        return
    with st.container(horizontal=True):
        for directory in filter(Path.is_dir, (study.paths.compiler, study.paths.host)):
            st.download_button(
                f"Download {directory.name}/",
                partial(_create_archive, directory, study.current.files),
                f"{study.path.name}-{directory.name}.zip",
                "application/zip",
                icon=":material/download:",
                on_click="ignore",
            )
    st.caption("compiler/compile.py needs only the vendor's tools. host/ has what runs before and after the NPU.")


def _create_archive(directory: Path, displayed_hashes: dict[str, str]) -> bytes:
    """Return a study's `directory` as a zip file, if it is still what the page showed."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, compresslevel=1, strict_timestamps=False) as archive:
        for file in list_files(directory):
            # A symbolic link must not export a file from outside the directory.
            if file.resolve().is_relative_to(directory.resolve()):
                archive.write(file, file.relative_to(directory.parent))
    if Study(directory.parent).current.files != displayed_hashes or _has_changed_files(_check_files(directory.parent)):
        raise InputError(f"{directory} has changed since the page was drawn. Reload the page.")
    return buffer.getvalue()


def _show_toolchain(study: Study) -> None:
    driver = load_driver(get_backend(study.manifest.profile).name)
    toolchain = Toolchain(load_recipe(driver.recipe)) if driver.recipe else None
    is_available = driver.uses_own_python or (toolchain is not None and toolchain.is_installed)
    if is_available:
        st.markdown(f"{driver.tool} is installed.")
    elif toolchain:
        recipe = toolchain.recipe
        text = f"{recipe.title} {recipe.version} is not installed, and takes {recipe.size_gb:g} GB."
        st.markdown(widgets.escape_markdown(f"{text} Licence: {recipe.licence}"))
        if job_panel.show_job_button("Install the toolchain", _INSTALL_JOB, type="secondary"):
            job_panel.start_job(_INSTALL_JOB, partial(calibwb.install_toolchain, recipe.name))
    else:
        st.markdown(f"calibwb cannot install {driver.tool}. Install it as its vendor describes, and enter its Python.")
    placeholder = "Optional: another environment's interpreter" if is_available else "venv/bin/python"
    python = expand_path(show_path_field("Python of the toolchain", "compile-python", placeholder, allows_upload=False))
    if not study.current.run:
        st.caption("Analyze the study on Overview first.")
    if job_panel.show_job_button("Compile", _COMPILE_JOB, disabled=not study.current.run):
        function = partial(calibwb.compile, study.path, python=python or None)
        job_panel.start_job(_COMPILE_JOB, function, describe=lambda record: record.explanation)


def _find_staleness(study: Study, compilation: StoredCompilation) -> str:
    """Return why `compilation` does not describe compiler/ as it is now, or ""."""
    record = compilation.record
    if record.compiler_sha256 != hash_compiler_files(study) or record.holdout_sha256 != hash_holdout(study):
        return f"It was built from the run '{record.run}', and compiler/ has been rewritten since. Compile again."
    if _has_changed_files(_check_files_cached(study.path, session_state.compute_files_key(study))):
        return "The study's files have been edited since it was built."
    try:
        compilation.check_artifact()
    except InputError as error:
        return str(error)
    return ""


def _show_compilation(study: Study, compilation: StoredCompilation) -> None:
    record = compilation.record
    title = f"Run '{record.run}', with {record.tool} {record.tool_version}"
    if staleness := _find_staleness(study, compilation):
        widgets.show_alert("warning", "This compilation is out of date", staleness)
        widgets.show_alert("note", title, record.explanation)
    else:
        widgets.show_alert({True: "pass", False: "fail", None: "note"}[record.agrees], title, record.explanation)
    if record.device:
        rows = formatting.format_prediction_rows(record.simulation, record.device, record.simulator)
        widgets.show_table(rows, "prediction")
        st.caption(f"On {record.samples} held-out samples. A simulator is not a chip.")
    widgets.show_findings([finding for finding in record.findings if finding.message not in record.explanation])
    _show_layers(record)
    if not staleness:
        with st.container(horizontal=True, vertical_alignment="center"):
            for name in record.artifact_files:
                read_artifact = (compilation.paths.artifacts / name).read_bytes
                label = widgets.escape_markdown(name)
                st.download_button(label, read_artifact, name, icon=":material/download:", on_click="ignore")
            if record.device:
                session_state.show_page_link(
                    "sign-off", "Sign off, with the evidence “toolchain”", run=study.current.run
                )
        st.caption(widgets.escape_markdown(f"{record.artifact}: SHA-256 {record.artifact_sha256}"))
    if compilation.paths.log.exists():
        _show_log("The toolchain's log", compilation.paths.log)


def _show_layers(record: CompileResult) -> None:
    rows = [
        {
            "Layer, largest difference first": layer.name,
            "Simulation (dB)": round(layer.simulated_db, 1),
            f"{record.simulator} (dB)": round(layer.device_db, 1),
        }
        for layer in sorted(record.layers, key=lambda layer: -abs(layer.device_db - layer.simulated_db))
    ]
    if rows:
        widgets.show_table(rows, "toolchain-layers", height=248)
        st.caption("Plain SQNR on the first two held-out samples only, so it differs from the output's above.")


def _show_log(label: str, path: Path) -> None:
    with st.expander(label), path.open("rb") as file:
        file.seek(max(path.stat().st_size - _LOG_TAIL_BYTES, 0))
        st.code(file.read().decode(errors="replace"), language=None, height=320)
        st.download_button("Whole log", path.read_bytes, path.name, key=f"log-{path}", on_click="ignore")
