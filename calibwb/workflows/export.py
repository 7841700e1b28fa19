"""calibwb export: a run as a Q/DQ model, as a vendor's ranges file, or as inputs for a real device."""

import json
import logging
import os
from pathlib import Path

import numpy as np

from calibwb.backends import encoding_writers
from calibwb.backends.artifact_hashes import hash_entry
from calibwb.backends.artifacts import build_partitioned_model, write_device_inputs
from calibwb.backends.layer_names import list_raised_layers
from calibwb.backends.registry import get_backend
from calibwb.common import progress
from calibwb.common.atomic_io import create_sibling_temp_directory, swap_directory
from calibwb.common.destinations import write_destination
from calibwb.common.errors import InputError, make_unknown_name_error, wrap_as_input_error
from calibwb.common.findings import Finding, create_finding
from calibwb.common.record import FrozenModel
from calibwb.graph.fusion import group_layers
from calibwb.graph.input_shapes import parse_constant_inputs
from calibwb.graph.io import write_model
from calibwb.graph.ir import Arrays, Graph
from calibwb.graph.ort_runner import OrtFileRunner, OrtGraphRunner
from calibwb.graph.shape_nodes import fix_symbolic_sizes, has_valid_shape_nodes, transfer_shape_nodes
from calibwb.metrics.sqnr import compute_sqnr_db
from calibwb.quantization.qdq_export import restore_signature
from calibwb.samples.stretches import list_result_outputs, list_stretches
from calibwb.study.storage import StoredRun, Study

logger = logging.getLogger(__name__)

_CHECKED_FRAME_COUNT = 256
_CHECKED_SAMPLE_COUNT = 8
_MAX_FUSED_LOSS_DB = 3
_AIMET_VERSIONS = ("0.6.1", "1.0.0")
_DEFAULT_TENSORRT_VERSION = "8600"
# The suffix of each format's default file name.
_SUFFIXES = {
    "qdq": ".onnx",
    "warboy-ranges": ".json",
    "aimet-encodings": ".json",
    "tensorrt-cache": ".cache",
    "ort-overrides": ".json",
    "precision-list": ".json",
    "device-inputs": "",
}


class ExportResult(FrozenModel):
    """`unfused_db` and `fused_db` are a Q/DQ model's SQNR in ONNX Runtime without and with graph optimizations."""

    path: str
    format: str
    run: str
    unfused_db: float | None = None
    fused_db: float | None = None
    findings: list[Finding] = []


def export(
    study: str | Path,
    out: str | Path | None = None,
    *,
    format: str = "qdq",
    run: str | None = None,
    version: str | None = None,
    overwrite: bool = False,
) -> ExportResult:
    """Write a run as a Q/DQ model or a vendor's ranges file, or write the held-out inputs for a device.

    Args:
        study: The study's directory.
        out: The file to write, or the directory for "device-inputs". By default, a path in STUDY/exports/.
        format: "qdq", "warboy-ranges", "aimet-encodings", "tensorrt-cache", "ort-overrides", "precision-list" or
            "device-inputs".
        run: The run to export. By default, the current run.
        version: The version of AIMET's encodings (0.6.1 or 1.0.0) or of TensorRT's calibration cache.
        overwrite: Whether to replace a file that no export wrote, or that was edited since.

    Returns:
        The written path and, for "qdq", the model's SQNR in ONNX Runtime on a few held-out samples.

    Raises:
        InputError: If `format`, `run` or `version` is unknown, or `out` is part of a study or cannot be replaced.
    """
    opened_study = Study(study)
    if format not in _SUFFIXES:
        raise make_unknown_name_error("format", format, _SUFFIXES)
    path = opened_study.validate_output_path(
        out or opened_study.paths.exports / f"{opened_study.load_run(run).directory.name}.{format}{_SUFFIXES[format]}"
    )
    if format == "device-inputs":
        findings = _export_device_inputs(opened_study, path, overwrite)
        return ExportResult(path=str(path), format=format, run=opened_study.current.run, findings=findings)
    stored_run = opened_study.load_run(run)
    result = ExportResult(path=str(path), format=format, run=stored_run.record.name)
    progress.report_progress("Exporting")
    if format == "qdq":
        backend = get_backend(stored_run.record.profile)
        model = backend.build_qdq_model(stored_run.float_model, stored_run.plan)
        if model.opset != stored_run.graph.opset and has_valid_shape_nodes(stored_run.float_model):
            model = transfer_shape_nodes(stored_run.float_model, model)
        if not has_valid_shape_nodes(model):
            model = fix_symbolic_sizes(model)
            message = "The model has the study's fixed input shapes, since this run's graph holds for no others."
            fix = "For other shapes, collect a study with `shape`."
            result = result.replace(findings=[create_finding("warning", "sizes-fixed", "", message, fix)])
        model = restore_signature(model)
        with write_destination(path, "export", overwrite) as temporary:
            write_model(model, temporary)
        return _add_runtime_check(result, stored_run, model)
    text = _format_text_export(stored_run, format, version)
    with write_destination(path, "export", overwrite) as temporary:
        temporary.write_text(text, encoding="utf-8")
    fix = ""
    if result.run != opened_study.current.run:
        fix = f"That file belongs to another run. Switch with `runs({str(study)!r}, use={result.run!r})`."
    note = create_finding("note", "pairs-with", "", "The names are those of compiler/model.onnx.", fix)
    return result.replace(findings=[note])


def _format_text_export(run: StoredRun, export_format: str, version: str | None) -> str:
    if export_format == "precision-list":
        layers = group_layers(run.graph, run.record.profile.fusions)
        return json.dumps(list_raised_layers(run.graph, layers, run.record.recipe, run.plan), indent=1)
    if export_format == "aimet-encodings" and version not in (None, *_AIMET_VERSIONS):
        raise InputError(f"AIMET encodings have no `version={version!r}`. Use {' or '.join(_AIMET_VERSIONS)}.")
    partitioned_model = build_partitioned_model(run.study, run.float_model)
    graph = partitioned_model.device
    match export_format:
        case "warboy-ranges":
            ranges = encoding_writers.measure_unplanned_ranges(partitioned_model, run.plan, run.study.calibration)
            return encoding_writers.format_warboy_ranges(graph, run.plan, ranges)
        case "aimet-encodings":
            return encoding_writers.format_aimet_encodings(graph, run.plan, version or _AIMET_VERSIONS[0])
        case "tensorrt-cache":
            return encoding_writers.format_tensorrt_cache(graph, run.plan, version or _DEFAULT_TENSORRT_VERSION)
        case _:
            return encoding_writers.format_ort_overrides(graph, run.plan)


def _export_device_inputs(study: Study, path: Path, overwrite: bool) -> list[Finding]:
    """Write inputs/ and run_device.py into `path`. Its other entries, such as the device's outputs, are not touched."""
    if path.is_file():
        raise InputError(f"The destination {path} is a file. Give the path of a directory.")
    inputs = path / "inputs"
    script = path / "run_device.py"
    with create_sibling_temp_directory(inputs if path.is_dir() else path) as staging:
        write_device_inputs(study, staging)
        changed = [entry for entry in (inputs, script) if hash_entry(entry) != hash_entry(staging / entry.name)]
        conflicts = [] if overwrite else list(filter(os.path.lexists, changed))
        if conflicts and inputs in changed:
            raise InputError(
                f"{conflicts[0]} already exists and differs from this export. "
                "Choose another `out`, or set `overwrite=True` to replace it."
            )
        path.mkdir(exist_ok=True)
        if inputs in changed:
            (staging / inputs.name).rename(staging / "new")
            swap_directory(staging, inputs)
        if conflicts:
            # The user is meant to fill in the script, and the inputs that it reads are unchanged.
            message = "It differs from the generated script, and is kept."
            return [create_finding("note", "script-kept", str(script), message, "Replace it with `overwrite=True`.")]
        os.replace(staging / script.name, script)
    return []


def _add_runtime_check(result: ExportResult, run: StoredRun, model: Graph) -> ExportResult:
    """Return `result` with the file's SQNR without and with graph optimizations, whose fused kernels may saturate."""
    progress.report_progress("Running the export in ONNX Runtime")
    holdout = run.study.holdout
    graph = run.study.graph
    state = run.study.manifest.settings.state
    indices = (
        list_stretches(holdout)[0][:_CHECKED_FRAME_COUNT] if state else holdout.select_subset(_CHECKED_SAMPLE_COUNT)
    )
    samples = [holdout.load([index]).get_sample(0) for index in indices]
    unused_inputs = parse_constant_inputs(model, {name: 0 for name in model.inputs if name not in graph.inputs})
    output_names = [
        name for name in list_result_outputs(graph.outputs, state) if graph.is_float(name) and graph.get_shape(name)
    ]
    expected = list(map(OrtGraphRunner(graph), samples))

    def measure_sqnr(fused: bool) -> float | None:
        context = f"{result.path} was written, but ONNX Runtime cannot run it"
        with wrap_as_input_error(context, "Try it with graph optimizations off."):
            runner = OrtFileRunner(Path(result.path), fused)
            actual = []
            own_state: Arrays = {}
            for sample in samples:
                actual.append(runner(sample | unused_inputs | own_state))
                own_state = {name: actual[-1][output] for output, name in state.items()}
        return _compute_output_sqnr(expected, actual, output_names)

    unfused_db = measure_sqnr(fused=False)
    fused_db = measure_sqnr(fused=True)
    logger.info("The export has an SQNR of %s dB unfused and %s dB fused", unfused_db, fused_db)
    findings = list(result.findings)
    if unfused_db is not None and fused_db is not None and fused_db < unfused_db - _MAX_FUSED_LOSS_DB:
        message = (
            f"On this processor, ONNX Runtime's fused kernels give {fused_db:.1f} dB, "
            f"against {unfused_db:.1f} dB as written."
        )
        fix = "Disable graph optimizations. With int8 weights, session.x64quantprecision=1 is enough."
        findings.append(create_finding("warning", "fused-gap", "", message, fix))
    return result.replace(unfused_db=unfused_db, fused_db=fused_db, findings=findings)


def _compute_output_sqnr(expected: list[Arrays], actual: list[Arrays], output_names: list[str]) -> float | None:
    if not expected or not output_names:
        return None
    signal = 0.0
    noise = 0.0
    for expected_outputs, actual_outputs in zip(expected, actual, strict=True):
        for name in output_names:
            signal += np.nansum(np.square(expected_outputs[name], dtype=np.float64))
            noise += np.nansum(np.square(actual_outputs[name] - expected_outputs[name], dtype=np.float64))
    return compute_sqnr_db(signal, noise)
