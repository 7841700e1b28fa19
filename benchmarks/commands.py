"""Every command's time and memory, through the command line and through Python."""

import json
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from cases import DATA_DIRECTORY, Case, Results, Tables
from process import build_cli_arguments, format_cost, measure_cli, measure_function

import calibwb
from calibwb.study.storage import Study

# A function's name, and its parameters that are CLI arguments and CLI options.
Call = tuple[str, dict[str, Any], dict[str, Any]]


def list_calls(case: Case, sample_count: int, study: Path, scratch: Path) -> dict[str, Call]:
    settings = case.collect_settings | {"samples": sample_count, "holdout": sample_count, "target": "aries"}
    capture_options = {"layers": ["*.1*"], "samples": 2, "out": scratch / "layers.npz"}
    return {
        "import": ("import_model", {"spec": f"hf:{case.source}"}, {"out": scratch / "model.onnx"}),
        "check": ("check", {"model": case.model}, {}),
        "check --fix": ("check", {"model": case.model}, {"fix": scratch / "fixed.onnx"}),
        "collect": ("collect", {"model": case.model}, {"data": DATA_DIRECTORY / case.data, "out": study, **settings}),
        "audit": ("audit", {"model": study / "compiler" / "model.onnx", "path": study / "compiler" / "calib"}, {}),
        "analyze": ("analyze", {"study": study}, {}),
        "tune": ("tune", {"study": study}, {}),
        "runs": ("runs", {"study": study}, {}),
        "export": ("export", {"study": study}, {"out": scratch / "qdq.onnx"}),
        "capture": ("capture_study", {"study": study}, capture_options),
        "compare": ("compare", {"study": study}, {"device_outputs": scratch / "outputs.npy"}),
        "signoff": ("signoff", {"study": study}, {}),
        "run, unchanged": ("run", {"config": complete_pipeline(case, settings)}, {}),
        "evaluate": ("evaluate", {"study": study}, {"data": DATA_DIRECTORY / case.data, "samples": sample_count}),
    }


def complete_pipeline(case: Case, settings: dict[str, Any]) -> Path:
    """Write a calibwb.toml with the `collect` options `settings`, run it once, and return its path."""
    paths = {"model": case.model, "data": DATA_DIRECTORY / case.data, "out": "pipeline"}
    path_lines, option_lines = (
        "".join(f"{key} = {json.dumps(value, default=str)}\n" for key, value in table.items())
        for table in (paths, settings)
    )
    config = case.directory / "calibwb.toml"
    config.write_text(f"{path_lines}[collect]\n{option_lines}[tune]\neffort = 'fast'\n")
    calibwb.run(config)
    return config


def measure_call(interface: str, call: Call) -> Results:
    name, arguments, options = call
    if interface == "python":
        return measure_function(name, **arguments, **options)
    return measure_cli(*build_cli_arguments(name, list(arguments.values()), options))


def measure_case(case: Case) -> Results:
    # Fewer samples than in the other suites, since every command runs twice.
    sample_count = 16 if case.data == "images" else 256
    study = case.directory / "commands"
    scratch = case.directory / "scratch"
    results: Results = {}
    for interface in ("cli", "python"):
        for directory in (study, scratch):
            shutil.rmtree(directory, ignore_errors=True)
        for title, call in list_calls(case, sample_count, study, scratch).items():
            if title == "compare":
                session = onnxruntime.InferenceSession(scratch / "qdq.onnx")
                np.save(scratch / "outputs.npy", [session.run(None, sample)[0] for sample in Study(study).holdout])
            cost = measure_call(interface, call)
            assert not cost["stopped"], cost
            results.setdefault(title, {})[interface] = cost
    return {"samples": f"{sample_count} + {sample_count}", "commands": results}


def build_tables(results: Results) -> Tables:
    rows: dict[str, dict[str, str]] = {}
    for model, result in results.items():
        for title, costs in result["commands"].items():
            row = rows.setdefault(title, {"Command": f"`{title}`"})
            row[f"{model} ({result['samples']}), CLI"] = format_cost(costs["cli"]["seconds"], costs["cli"]["megabytes"])
            row[f"{model}, Python"] = format_cost(costs["python"]["job_seconds"], costs["python"]["megabytes"])
    return {"commands": list(rows.values())}
