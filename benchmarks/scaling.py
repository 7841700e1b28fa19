"""The growth of time and memory for ten times the samples, layers, classes or stream length."""

from collections.abc import Callable
from pathlib import Path

from cases import CASES, DATA_DIRECTORY, Case, Results, Tables
from process import format_cost, measure_function, require_success
from workloads import (
    CollectArguments,
    create_audio_workload,
    create_classifier_workload,
    create_deep_workload,
    create_empty_directory,
    scale_count,
)

_GROWTH = 10


def _create_forecaster_workload(_: Path, sample_count: int) -> CollectArguments:
    case = CASES["ttm"].prepare_files()
    return {"model": case.model, "data": DATA_DIRECTORY / case.data, "samples": sample_count, "holdout": sample_count}


# The description of what grows, its smaller size, and the function that creates a workload of a size.
_ROWS: dict[str, tuple[str, int, Callable[[Path, int], CollectArguments]]] = {
    "samples": ("Calibration and held-out samples, TTM-R2", 512, _create_forecaster_workload),
    "layers": ("Layers of 16 channels", 450, create_deep_workload),
    "classes": ("Classes of a linear classifier", 2000, create_classifier_workload),
    "stream": ("Seconds of held-out audio, Silero VAD", 360, create_audio_workload),
}
ROW_TITLES = list(_ROWS)


def _measure_size(create_workload: Callable[[Path, int], CollectArguments], size: int) -> Results:
    """Time `collect`, `analyze` and `signoff` without their imports, whose fixed cost would hide the growth."""
    directory = create_empty_directory("scaling")
    study = directory / "study"
    calls: dict[str, Results] = {
        "collect": create_workload(directory, size) | {"out": study, "target": "ort"},
        "analyze": {"study": study},
        "signoff": {"study": study},
    }
    return {name: require_success(measure_function(name, **arguments)) for name, arguments in calls.items()}


def measure_row(_case: Case, title: str) -> Results:
    _, base_size, create_workload = _ROWS[title]
    sizes = (scale_count(base_size), _GROWTH * scale_count(base_size))
    return {f"{size:,}": _measure_size(create_workload, size) for size in sizes}


def _build_row(description: str, result: Results) -> dict[str, str]:
    small, large = result.values()
    row = {"Grows": f"{description}: {' to '.join(result)}"}
    for name, cost in large.items():
        growth = f"{cost['job_seconds'] / small[name]['job_seconds']:.1f}x"
        memory_growth = f"{cost['megabytes'] / small[name]['megabytes']:.2f}x"
        row[f"`{name}`"] = f"{growth}, {memory_growth} ({format_cost(cost['job_seconds'], cost['megabytes'])})"
    return row


def build_tables(results: Results) -> Tables:
    rows = [
        _build_row(description, measured_rows[title])
        for measured_rows in results.values()
        for title, (description, _, _) in _ROWS.items()
        if title in measured_rows
    ]
    return {"scaling": rows}
