"""Single jobs beside their baselines: RKNN's analysis, the first release, pycocotools and an ONNX Runtime loop."""

import compileall
import io
import os
import subprocess
import sys
import tarfile
from collections.abc import Callable
from pathlib import Path
from statistics import median

import numpy as np
from accuracy import prepare_device_files
from cases import DATA_DIRECTORY, RECOVERY_CASES, ROOT, WORK_DIRECTORY, Case, Results, Tables
from dashboard_latency import time_page_changes
from process import build_cli_arguments, measure_cli, measure_command, require_success
from workloads import DEEP_LAYER_COUNT, create_audio_workload, create_deep_workload, create_empty_directory, scale_count

import calibwb
from calibwb.study.storage import Study

_RELEASE_COMMIT = "7630a12"
_RKNN_IMAGE_COUNT = 2
_MAP_IMAGE_COUNT = 5000
_AUDIO_SECONDS = 3600

# The title of each comparison, with calibwb's and the baseline's result. Their `seconds` are compared.
Comparisons = dict[str, tuple[Results, Results]]


def _measure_script(python: str | Path, name: str, *arguments: object) -> Results:
    return require_success(measure_command(python, Path(__file__).with_name(name), *arguments))


def _extract_release() -> Path:
    """Return a directory with the package of `_RELEASE_COMMIT`."""
    directory = WORK_DIRECTORY / "release"
    if not directory.exists():
        archive = subprocess.check_output(["git", "-C", ROOT, "archive", _RELEASE_COMMIT, "calibwb"])
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(directory, filter="data")
    return directory


def _analyze_deep_model(package_root: Path) -> tuple[Path, Results]:
    """Return a study of the deep model and the cost of its `analyze`, with the package in `package_root`."""
    compileall.compile_dir(package_root / "calibwb", quiet=1)
    directory = create_empty_directory("deep" if package_root == ROOT else "deep-release")
    study = directory / "study"
    arguments = create_deep_workload(directory, DEEP_LAYER_COUNT) | {"out": study, "target": "ort"}
    # -P keeps the package in the working directory from taking priority.
    command = ("env", f"PYTHONPATH={package_root}", sys.executable, "-P", "-m", "calibwb")
    require_success(measure_command(*command, *build_cli_arguments("collect", [arguments.pop("model")], arguments)))
    return study, require_success(measure_command(*command, "analyze", study))


def compare_rknn_analysis() -> Comparisons:
    """calibwb's time is that of the whole process, calibration included, divided by the held-out count."""
    case = RECOVERY_CASES["yolox"].prepare_files()
    study = create_empty_directory("rknn-analysis") / "study"
    counts = {"samples": scale_count(case.samples), "holdout": scale_count(case.holdout)}
    settings: Results = case.collect_settings | counts | {"target": "rknn"}
    manifest = calibwb.collect(case.model, DATA_DIRECTORY / case.data, study, **settings)
    own = require_success(measure_cli("analyze", study))
    directory = prepare_device_files(case, Study(case.directory / "study"))
    python = calibwb.install_toolchain("rknn").python
    peer = _measure_script(python, "rknn_analysis_job.py", directory, scale_count(_RKNN_IMAGE_COUNT))
    title = f"`analyze`, YOLOX-nano, for each of {manifest.holdout} held-out images; RKNN's `accuracy_analysis`"
    return {title: (own | {"seconds": own["seconds"] / manifest.holdout}, peer | {"seconds": peer["per_image"]})}


def compare_deep_analysis() -> Comparisons:
    _, own = _analyze_deep_model(ROOT)
    _, release = _analyze_deep_model(_extract_release())
    return {f"`analyze`, {DEEP_LAYER_COUNT:,} small layers, 32 + 32; release 0.1.0": (own, release)}


def compare_page_changes() -> Comparisons:
    def measure_pages(package_root: Path) -> Results:
        study, _ = _analyze_deep_model(package_root)
        page_seconds = time_page_changes(study, os.environ | {"PYTHONPATH": str(package_root)})
        return {"seconds": median(page_seconds.values()), "pages": page_seconds}

    title = f"Changing the dashboard's page, {DEEP_LAYER_COUNT:,} layers, median; release 0.1.0"
    return {title: (measure_pages(ROOT), measure_pages(_extract_release()))}


def compare_map() -> Comparisons:
    image_count = scale_count(_MAP_IMAGE_COUNT)
    jobs = ("compute_map_with_calibwb", "compute_map_with_pycocotools")
    runs = [_measure_script(sys.executable, "scoring_jobs.py", job, image_count) for job in jobs]
    own, peer = (run | {"seconds": run["job_seconds"]} for run in runs)
    # calibwb stores scores as float32, which can reorder nearly equal ones.
    np.testing.assert_allclose(own["map"], peer["map"], atol=1e-5)
    return {f"mAP of two models on {image_count:,} generated images; pycocotools": (own, peer)}


def compare_closed_loop() -> Comparisons:
    """`collect` stores the FP32 states, and `analyze` runs both models on them, so both totals are reported."""
    duration_seconds = scale_count(_AUDIO_SECONDS)
    directory = create_empty_directory("closed-loop")
    study = directory / "study"
    arguments = create_audio_workload(directory, duration_seconds) | {"out": study, "target": "ort"}
    model = arguments.pop("model")
    collect = require_success(measure_cli(*build_cli_arguments("collect", [model], arguments)))
    analyze = require_success(measure_cli("analyze", study))
    calibwb.export(study, directory / "qdq.onnx")
    paths = (model, directory / "qdq.onnx", arguments["eval_data"])
    peer = _measure_script(sys.executable, "scoring_jobs.py", "score_stream_with_ort", *paths)
    workload = f"Silero VAD in closed loop on {duration_seconds:,} s of audio; an ONNX Runtime loop over FP32 and Q/DQ"
    total = {key: collect[key] + analyze[key] for key in ("seconds", "cpu_seconds")}
    return {f"`analyze`, {workload}": (analyze, peer), "`collect` + `analyze`, the same": (total, peer)}


_ROWS: dict[str, Callable[[], Comparisons]] = {
    "rknn-analysis": compare_rknn_analysis,
    "deep-analyze": compare_deep_analysis,
    "page-change": compare_page_changes,
    "map": compare_map,
    "closed-loop": compare_closed_loop,
}
ROW_TITLES = list(_ROWS)


def measure_row(_case: Case, title: str) -> Results:
    return _ROWS[title]()


def build_tables(results: Results) -> Tables:
    rows = [
        {
            "Job; baseline": title,
            "calibwb": f"{own['seconds']:.2f} s",
            "Baseline": f"{baseline['seconds']:.2f} s",
            "Ratio": f"{baseline['seconds'] / own['seconds']:.1f}x",
        }
        for measured_rows in results.values()
        for row_title in ROW_TITLES
        for title, (own, baseline) in measured_rows.get(row_title, {}).items()
    ]
    return {"ratios": rows}
