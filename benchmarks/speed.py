"""calibwb's time and memory beside its peers', on equal samples."""

import shutil
from pathlib import Path
from statistics import median

from cases import Case, Results, Tables
from process import format_cost, measure_calibwb_job, measure_cli, measure_function, measure_peer_job
from workloads import create_empty_directory

from calibwb.graph.io import read_model, write_model
from calibwb.graph.passes.version_conversion import convert_opset
from calibwb.graph.pipeline import MIN_OPSET

# AIMET's sensitivity analysis runs in full on the smallest model. On the others it would take hours.
_FULL_SENSITIVITY_MODEL = "TTM-R2"
_SAMPLED_LAYER_COUNT = 4
_ROUND_COUNT = 3


def measure_collect_and_analyze(case: Case, holdout_name: str, holdout_count: int) -> Results:
    study = case.directory / "timed"
    shutil.rmtree(study, ignore_errors=True)
    data = ("--data", case.directory / "calibration.npz", "--eval-data", case.directory / f"{holdout_name}.npz")
    counts = ("--samples", case.samples, "--holdout", holdout_count)
    steps = [
        measure_cli("collect", case.model, *data, *counts, "--target", "ort", "--out", study),
        measure_cli("analyze", study),
    ]
    assert not any(step["stopped"] for step in steps), steps
    return {
        "samples": f"{case.samples} + {holdout_count}",
        "seconds": sum(step["seconds"] for step in steps),
        "cpu_seconds": sum(step["cpu_seconds"] for step in steps),
        "megabytes": max(step["megabytes"] for step in steps),
        "stopped": "",
    }


def measure_analyze_and_fp32(case: Case, study: Path) -> Results:
    """Return the seconds per held-out sample of both, measured back to back because the machine's speed drifts."""
    fp32_seconds = measure_peer_job("time_ort_fp32", case.directory)["per_sample"]
    return {"floor": fp32_seconds, "analyze": measure_function("analyze", study=study)["job_seconds"] / case.holdout}


def _measure_debugging(case: Case) -> Results:
    return {
        "ours_debugged": measure_collect_and_analyze(case, "debugged", case.debug_count),
        "ort_debug": measure_peer_job("debug_with_ort", _prepare_peer_directory(case)),
    }


def _measure_sensitivity(case: Case) -> Results:
    layer_count = 10**6 if case.title == _FULL_SENSITIVITY_MODEL else _SAMPLED_LAYER_COUNT
    return {
        "ours": measure_collect_and_analyze(case, "holdout", case.holdout),
        "aimet_sensitivity": measure_peer_job("run_aimet_sensitivity", _prepare_peer_directory(case), layer_count),
    }


def _measure_passes(case: Case) -> Results:
    directory = _prepare_peer_directory(case)
    return {
        "passes": measure_calibwb_job("time_passes", case.copy_study("timed")),
        "ort_percentile": measure_peer_job("quantize_with_ort", directory, "Percentile"),
        "aimet_pass": measure_peer_job("quantize_with_aimet", directory),
        "rounds": [measure_analyze_and_fp32(case, case.copy_study("timed")) for _ in range(_ROUND_COUNT)],
        "again": measure_analyze_and_fp32(case, case.directory / "timed"),
    }


def _prepare_peer_directory(case: Case) -> Path:
    """Return the directory of the model and its samples. The peers need opset 13 for a scale for each channel."""
    model = read_model(case.model)
    if model.opset >= MIN_OPSET:
        return case.directory
    directory = create_empty_directory(f"{case.directory.name}-peer")
    write_model(convert_opset(model, MIN_OPSET), directory / "model.onnx")
    for path in case.directory.glob("*.npz"):
        (directory / path.name).symlink_to(path.absolute())
    return directory


def format_run(run: Results) -> str:
    if run["stopped"] == "crash":
        return "crashes"
    prefix = "over " if run["stopped"] else ""
    return prefix + format_cost(run["seconds"], run["megabytes"])


def format_ratio(run: Results, key: str, baseline: float) -> str:
    if run["stopped"] == "crash" or key not in run:
        return "-"
    prefix = "over " if run["stopped"] else ""
    return f"{prefix}{run[key] / baseline:.1f}x"


def build_debugging_row(result: Results) -> dict[str, str]:
    own_run = result["ours_debugged"]
    return {
        "Samples": own_run["samples"],
        "collect + analyze": format_run(own_run),
        "ORT quantize + debug": format_run(result["ort_debug"]),
        "ORT's time": format_ratio(result["ort_debug"], "seconds", own_run["seconds"]),
        "ORT's memory": format_ratio(result["ort_debug"], "megabytes", own_run["megabytes"]),
    }


def build_sensitivity_row(result: Results) -> dict[str, str]:
    own_run = result["ours"]
    aimet_run = result["aimet_sensitivity"]
    skipped_seconds = aimet_run.get("skipped_seconds", 0)
    aimet_run = aimet_run | {"seconds": aimet_run["seconds"] + skipped_seconds}
    prefix = "about " if skipped_seconds else ""
    return {
        "Samples": own_run["samples"],
        "collect + analyze": format_run(own_run),
        "AIMET calibration + sensitivity": prefix + format_run(aimet_run),
        "AIMET's time": prefix + format_ratio(aimet_run, "seconds", own_run["seconds"]),
    }


def build_passes_row(result: Results) -> dict[str, str]:
    calibration_seconds = result["passes"]["calibration"]
    sample_seconds = result["passes"]["per_sample"]
    ratios = [timing["analyze"] / timing["floor"] for timing in result["rounds"]]
    return {
        "Histogram calibration": f"{calibration_seconds:.1f} s",
        "ORT percentile's time": format_ratio(result["ort_percentile"], "job_seconds", calibration_seconds),
        "Simulated pass": f"{1000 * sample_seconds:.2f} ms",
        "AIMET QuantSim's time": format_ratio(result["aimet_pass"], "per_sample", sample_seconds),
        "ORT FP32 pass": f"{1000 * median(timing['floor'] for timing in result['rounds']):.2f} ms",
        "First analyze, in FP32 passes": f"{median(ratios):.1f} ({min(ratios):.1f} to {max(ratios):.1f})",
        "A later one": f"{result['again']['analyze'] / result['again']['floor']:.1f}",
    }


# Each row's table in the manual, its measurement and its formatter.
_ROWS = {
    "ort-debug": ("speed", _measure_debugging, build_debugging_row),
    "aimet-sensitivity": ("sensitivity", _measure_sensitivity, build_sensitivity_row),
    "passes": ("passes", _measure_passes, build_passes_row),
}
ROW_TITLES = list(_ROWS)


def measure_row(case: Case, title: str) -> Results:
    _, measure, _ = _ROWS[title]
    return measure(case)


def build_tables(results: Results) -> Tables:
    return {
        marker: [{"Model": model} | build_row(rows[title]) for model, rows in results.items() if title in rows]
        for title, (marker, _, build_row) in _ROWS.items()
    }
