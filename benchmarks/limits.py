"""Large files, large models, clusters, and the dashboard on a large study."""

import sys
import timeit
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow
import pyarrow.csv
from cases import CASES, DATA_DIRECTORY, TIMESFM, WORK_DIRECTORY, Case, Results, Tables
from dashboard_latency import measure_dashboard
from PIL import Image
from process import format_cost, measure_calibwb_job, measure_cli, measure_command, measure_function, measure_peer_job

_STUDY = WORK_DIRECTORY / "limit"
_CSV_ROW_COUNT = 7_200_000

# Each job's title and its formatted result.
Rows = Iterator[tuple[str, str]]


def format_total_cost(*costs: Results) -> str:
    assert not any(cost["stopped"] for cost in costs), costs
    return format_cost(sum(cost["seconds"] for cost in costs), max(cost["megabytes"] for cost in costs))


def measure_collect(model: Path, data: Path, *options: str) -> Results:
    return measure_cli("collect", model, "--data", data, "--out", _STUDY, "--overwrite", *options)


def measure_collect_and_analyze(case: Case, sample_count: int) -> str:
    counts = (f"--samples={sample_count}", f"--holdout={sample_count}")
    collect_cost = measure_collect(case.model, DATA_DIRECTORY / case.data, *counts)
    return format_total_cost(collect_cost, measure_cli("analyze", _STUDY))


def measure_large_csv(ttm: Case) -> Rows:
    path = WORK_DIRECTORY / "large.csv"
    if not path.exists():
        rng = np.random.default_rng(0)
        dates = pd.date_range("2000-01-01", periods=_CSV_ROW_COUNT, freq="min", unit="s")
        columns = {f"sensor{index}": rng.normal(size=_CSV_ROW_COUNT).cumsum() for index in range(7)}
        pyarrow.csv.write_csv(pyarrow.table({"date": dates, **columns}), path)
    read_csv = f"import pyarrow.csv; [len(batch) for batch in pyarrow.csv.open_csv({str(path)!r})]"
    baseline = measure_command(sys.executable, "-c", read_csv)
    cost = measure_collect(ttm.model, path, "--samples=512", "--holdout=512")
    yield (
        f"`collect`, 1,024 windows from a {path.stat().st_size / 1e9:.1f} GB CSV",
        f"{format_total_cost(cost)}; one pyarrow pass takes {baseline['seconds']:.1f} s",
    )
    yield "`collect`, TTM-R2 on ETTh1", format_total_cost(measure_collect(ttm.model, DATA_DIRECTORY / ttm.data))


def read_images_with_pillow() -> None:
    mean = np.array([0.485, 0.456, 0.406], np.float32)
    std = np.array([0.229, 0.224, 0.225], np.float32)
    for path in sorted((DATA_DIRECTORY / "images").iterdir()):
        image = Image.open(path).convert("RGB")
        width, height = (round(side * 256 / min(image.size)) for side in image.size)
        left = (width - 224) // 2
        top = (height - 224) // 2
        image = image.resize((width, height), Image.Resampling.BILINEAR).crop((left, top, left + 224, top + 224))
        ((np.asarray(image, np.float32) / 255 - mean) / std).transpose(2, 0, 1).copy()


def measure_image_reading(_: Case) -> Rows:
    model = CASES["resnet"].prepare_files().model
    seconds = measure_calibwb_job("time_image_reading", model, DATA_DIRECTORY / "images")["job_seconds"]
    baseline_seconds = min(timeit.repeat(read_images_with_pillow, number=1, repeat=5))
    yield "Reading 300 photos", f"{seconds:.2f} s; a plain Pillow loop takes {baseline_seconds / seconds:.1f}x as long"


def measure_large_model(_: Case) -> Rows:
    yield "`check`, TimesFM 2.5", format_total_cost(measure_cli("check", TIMESFM.prepare_files().model))
    yield "`collect` + `analyze`, TimesFM 2.5, 64 + 64", measure_collect_and_analyze(TIMESFM, 64)


def measure_cluster_capacity(ttm: Case) -> Rows:
    for case in (ttm, CASES["resnet"]):
        shard = measure_calibwb_job("time_shard", case.copy_study("timed"))
        yield (
            f"One shard of {shard['samples']} {case.title} samples",
            f"{shard['work']:.1f} s on one core and {1000 * shard['client']:.0f} ms on the client, "
            f"which could feed about {shard['work'] / shard['client']:.0f} cores",
        )


def measure_aimet_import(ttm: Case) -> Rows:
    measure_collect(ttm.model, DATA_DIRECTORY / ttm.data, "--target=qnn", "--host-split=off")
    measure_cli("analyze", _STUDY)
    path = WORK_DIRECTORY / "calibwb.encodings"
    for version in ("0.6.1", "1.0.0"):
        measure_function("export", study=_STUDY, out=path, format="aimet-encodings", version=version, overwrite=True)
        result = measure_peer_job("load_aimet_encodings", ttm.directory, _STUDY / "compiler" / "model.onnx", path)
        yield (
            f"AIMET loading TTM-R2's encodings, {version}",
            result.get("error")
            or f"{result['loaded']} of its activation quantizers take our scale, and {result['differing']} differ",
        )


def measure_help(_: Case) -> Rows:
    yield "`calibwb --help`", f"{min(measure_cli('--help')['seconds'] for _ in range(3)):.2f} s"


JOBS = [
    measure_help,
    measure_large_csv,
    measure_image_reading,
    measure_large_model,
    measure_cluster_capacity,
    measure_aimet_import,
    measure_dashboard,
]


def measure_case(case: Case) -> Results:
    return dict(row for job in JOBS for row in job(case))


def build_tables(results: Results) -> Tables:
    return {"limits": [{"Job": job, "Measured": text} for rows in results.values() for job, text in rows.items()]}
