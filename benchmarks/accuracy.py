"""Every tool's quantized model on the same held-out samples: Q/DQ files in ONNX Runtime, and RKNN in its simulator."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np
from cases import DATA_DIRECTORY, DEVELOPMENT_CASES, RECOVERY_CASES, Case, Results, Tables
from process import measure_cli, measure_command, measure_peer_job
from qdq_scoring import count_quantizers, run_model_file, score_outputs, summarize_scores

import calibwb
from calibwb.graph.io import write_model
from calibwb.graph.ir import Arrays
from calibwb.graph.ort_runner import OrtGraphRunner
from calibwb.graph.passes.constant_folding import fold_constants
from calibwb.graph.passes.partition import extract_stage
from calibwb.graph.passes.version_conversion import convert_opset
from calibwb.study.storage import Study
from calibwb.tuning.layer_copies import count_graph_flops

_PEER_TIMEOUT_SECONDS = 1800
_STOP_REASONS = {"crash": "crashes", "time": f"stopped at {_PEER_TIMEOUT_SECONDS} s", "memory": "out of memory"}
# The first opset with a scale for each channel.
_MIN_PEER_OPSET = 13
# Steps for each layer. The defaults are 10,000 in AIMET, and 1,000 (AdaRound) and 3,000 (AdaQuant) in Quark.
_ITERATION_COUNT = 100
_MMSE_SAMPLE_COUNT = 16
_ALL_SAMPLES = 10**6

PEER_JOBS: dict[str, tuple[object, ...]] = {
    "ORT min-max": ("quantize_with_ort",),
    "ORT percentile": ("quantize_with_ort", "Percentile"),
    "AIMET min-max": ("quantize_with_aimet",),
    "AIMET sequential MSE": ("quantize_with_aimet", "seq_mse"),
    "AIMET AdaRound": ("quantize_with_aimet_adaround", _ITERATION_COUNT),
    "Quark AdaRound": ("quantize_with_quark", "AdaRound", _ITERATION_COUNT),
    "Quark AdaQuant": ("quantize_with_quark", "AdaQuant", _ITERATION_COUNT),
    "NNCF with bias correction": ("quantize_with_nncf",),
    "*Fewer tensors:* NNCF with SmoothQuant": ("quantize_with_nncf", "transformer"),
}
CALIBWB_COMMANDS = {
    "calibwb min-max": ("analyze",),
    "calibwb tune --effort fast": ("tune", "--effort", "fast"),
    "calibwb tune": ("tune",),
    "calibwb tune --budget 10%": ("tune", "--budget", "10%"),
    "*Fewer tensors:* calibwb tune --placement weighted": ("tune", "--placement", "weighted"),
}
RKNN_JOBS: dict[str, tuple[object, ...]] = {
    "RKNN normal": ("normal", _ALL_SAMPLES),
    "RKNN mmse": ("mmse", _MMSE_SAMPLE_COUNT),
    "RKNN auto_hybrid": ("normal", _ALL_SAMPLES, "auto_hybrid"),
}
CALIBWB_RKNN_COMMANDS = {
    "calibwb tune --effort fast for RKNN": ("--effort", "fast"),
    "calibwb tune for RKNN": (),
    "calibwb tune --budget 10% for RKNN": ("--budget", "10%"),
}
_QDQ_TITLES = sorted((*PEER_JOBS, *CALIBWB_COMMANDS), key=lambda title: title.startswith("*"))
_RKNN_TITLES = [*RKNN_JOBS, *CALIBWB_RKNN_COMMANDS]
ROW_TITLES = [*_QDQ_TITLES, *_RKNN_TITLES]


def prepare_device_files(case: Case, study: Study) -> Path:
    """Return a directory with the part of the model that calibwb quantizes, and with its input samples."""
    directory = case.directory / "device"
    if not (directory / "model.onnx").exists():
        directory.mkdir(exist_ok=True)
        graph = extract_stage(study.graph, "device")
        run_host = OrtGraphRunner(extract_stage(study.graph, "pre"))
        for split, samples in (("calibration", study.calibration), ("holdout", study.holdout)):
            rows = [sample | run_host(sample) for sample in samples]
            stacks = {name: np.stack([row[name] for row in rows]) for name in graph.inputs}
            np.savez(directory / f"{split}.npz", allow_pickle=False, **stacks)
        write_model(fold_constants(convert_opset(graph, max(graph.opset, _MIN_PEER_OPSET))), directory / "model.onnx")
    return directory


def append_host_outputs(study: Study, device_outputs: Iterable[Arrays]) -> Iterator[Arrays]:
    """Yield each held-out sample's `device_outputs` together with what the host computes from them in FP32."""
    run_pre = OrtGraphRunner(extract_stage(study.graph, "pre"))
    run_post = OrtGraphRunner(extract_stage(study.graph, "post"))
    for sample, outputs in zip(study.holdout, device_outputs, strict=True):
        values = sample | run_pre(sample) | outputs
        yield values | run_post(values)


def _measure_peer(case: Case, study: Study, job: str, *arguments: object) -> Results:
    """The development models are given whole. Of the others, a peer gets the part that calibwb quantizes."""
    is_whole = case in DEVELOPMENT_CASES.values()
    directory = case.directory if is_whole else prepare_device_files(case, study)
    path = directory / "peer.onnx"
    path.unlink(missing_ok=True)
    cost = measure_peer_job(job, directory, *arguments, timeout=_PEER_TIMEOUT_SECONDS)
    if cost["stopped"]:
        return cost
    if is_whole:
        outputs = run_model_file(path, study.holdout)
    else:
        stacks = dict(np.load(directory / "holdout.npz"))
        samples = (dict(zip(stacks, row, strict=True)) for row in zip(*stacks.values(), strict=True))
        outputs = append_host_outputs(study, run_model_file(path, samples))
    return cost | score_outputs(study, outputs) | {"quantizers": count_quantizers(path)}


def _describe_run(path: Path) -> Results:
    """Return the current run's added FLOPs, and the gain of each tuning pass that applied."""
    study = Study(path)
    run = study.load_run()
    steps = (step for step in (run.record.tuning.steps if run.record.tuning else ()) if step.noise_db is not None)
    return {
        "added_flops": count_graph_flops(run.graph) / count_graph_flops(study.graph) - 1,
        "passes": {step.name: {"kept": step.kept, "gain_db": round(step.gain_db, 2)} for step in steps},
    }


def _measure_calibwb(case: Case, command: str, *arguments: str) -> Results:
    study = Study(case.copy_study("tuned"))
    path = case.directory / "calibwb.onnx"
    cost = measure_cli(command, study.path, *arguments)
    if cost["stopped"]:
        return cost
    calibwb.export(study.path, path, overwrite=True)
    cost |= _describe_run(study.path)
    return cost | score_outputs(study, run_model_file(path, study.holdout)) | {"quantizers": count_quantizers(path)}


def _measure_rknn(case: Case, study: Study, *arguments: object) -> Results:
    directory = prepare_device_files(case, study)
    python = calibwb.install_toolchain("rknn").python
    script = Path(__file__).with_name("rknn_jobs.py")
    result = measure_command(python, script, directory, *arguments, timeout=_PEER_TIMEOUT_SECONDS)
    if result["stopped"]:
        return result
    graph = extract_stage(study.graph, "device")

    def load_outputs(index: int) -> Arrays:
        arrays = np.load(directory / "outputs" / f"{index}.npz").values()
        return {name: array.reshape(graph.get_shape(name)) for name, array in zip(graph.outputs, arrays, strict=True)}

    return result | score_outputs(study, append_host_outputs(study, map(load_outputs, range(len(study.holdout)))))


def _measure_calibwb_for_rknn(case: Case, *arguments: str) -> Results:
    path = case.directory / "rknn"
    calibwb.install_toolchain("rknn")
    settings: Results = case.collect_settings | {"target": "rknn"}
    calibwb.collect(case.model, DATA_DIRECTORY / case.data, path, overwrite=True, **settings)
    cost = measure_cli("tune", path, *arguments)
    if cost["stopped"]:
        return cost
    cost |= _describe_run(path)
    run = Study(path).load_run().record
    device = calibwb.compile(path).device
    assert device, "RKNN has a simulator"
    return cost | summarize_scores(device.outputs, device.metrics) | {"quantizers": run.quantizers, "wide": run.wide}


def measure_row(case: Case, title: str) -> Results:
    """Return the result of the row `title`, one of `ROW_TITLES`."""
    study = Study(case.directory / "study")
    if title in PEER_JOBS:
        job, *arguments = PEER_JOBS[title]
        result = _measure_peer(case, study, str(job), *arguments)
    elif title in CALIBWB_COMMANDS:
        result = _measure_calibwb(case, *CALIBWB_COMMANDS[title])
    elif title in RKNN_JOBS:
        result = _measure_rknn(case, study, *RKNN_JOBS[title])
    else:
        result = _measure_calibwb_for_rknn(case, *CALIBWB_RKNN_COMMANDS[title])
    print(case.title, title, result, flush=True)
    return result


def measure_case(case: Case) -> Results:
    return {title: measure_row(case, title) for title in ROW_TITLES}


def format_sqnr(run: Results) -> str:
    wide = f", {run['wide']} in float16" if run.get("wide") else ""
    return f"{run['sqnr']:.1f} / {run['centred']:.1f} ({run['quantizers']}{wide})"


def _format_metric(run: Results) -> str:
    return f"{run['metric']['int8']:.4g}"


def _format_cpu_time(run: Results) -> str:
    return f"{run['cpu_seconds']:.0f} s, {run['megabytes'] / 1024:.1f} GB" if "cpu_seconds" in run else "not timed"


def _build_rows(results: Results, format_cell: Callable[[Results], str], titles: Iterable[str]) -> list[dict[str, str]]:
    def format_run(run: Results | None) -> str:
        return _STOP_REASONS.get(run["stopped"]) or format_cell(run) if run else "not run"

    measured = (title for title in titles if any(title in runs for runs in results.values()))
    return [{"": title} | {model: format_run(runs.get(title)) for model, runs in results.items()} for title in measured]


def _build_metric_rows(results: Results) -> list[dict[str, str]]:
    metrics = {model: run["metric"] for model, runs in results.items() for run in runs.values() if run.get("metric")}
    fp32_row = {"": "FP32"} | {model: f"{metric['title']} {metric['fp32']:.4g}" for model, metric in metrics.items()}
    return [fp32_row, *_build_rows({model: results[model] for model in metrics}, _format_metric, ROW_TITLES)]


def build_tables(results: Results) -> Tables:
    development, recovery = (
        {case.title: results.get(case.title, {}) for case in cases.values()}
        for cases in (DEVELOPMENT_CASES, RECOVERY_CASES)
    )
    rknn = {model: runs for model, runs in (development | recovery).items() if not runs.keys().isdisjoint(_RKNN_TITLES)}
    return {
        "accuracy": _build_rows(development, format_sqnr, _QDQ_TITLES),
        "recovery-accuracy": _build_rows(recovery, format_sqnr, _QDQ_TITLES),
        "rknn-accuracy": _build_rows(rknn, format_sqnr, _RKNN_TITLES),
        "metrics": _build_metric_rows(development | recovery),
        "quantization-time": _build_rows(development | recovery, _format_cpu_time, ROW_TITLES),
    }
