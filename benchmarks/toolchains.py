"""calibwb's prediction beside each vendor's simulator, on the unmodified compile.py of real models."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Self

from cases import CASES, DATA_DIRECTORY, ROOT, WORK_DIRECTORY, Results, Tables

import calibwb
from calibwb.study.schema import RunRecord

_RUNS: dict[str, Callable[[Path], RunRecord]] = {
    "min-max": calibwb.analyze,
    "`tune`": calibwb.tune,
    "`tune --budget 20%`": partial(calibwb.tune, budget="20%"),
}


@dataclass(frozen=True)
class ToolchainCase:
    """One model on one target. `model` is a key of `CASES`, "demo", or a file of the data directory's onnx/."""

    target: str
    model_title: str
    model: str
    data: Path
    settings: dict[str, Any] = field(default_factory=dict)
    run_names: tuple[str, ...] = tuple(_RUNS)

    @property
    def title(self) -> str:
        return f"{self.target}: {self.model_title}"

    @property
    def model_path(self) -> Path:
        if self.model in CASES:
            return CASES[self.model].model
        if self.model == "demo":
            return WORK_DIRECTORY / "demo" / "source" / "model.onnx"
        return DATA_DIRECTORY / "onnx" / f"{self.model}.onnx"

    def prepare_files(self) -> Self:
        calibwb.install_toolchain(self.target)
        if self.model_path.exists():
            return self
        if self.model == "demo":
            calibwb.demo(WORK_DIRECTORY / "demo", overwrite=True)
        else:
            CASES[self.model].prepare_files()
        return self


_IMAGES = DATA_DIRECTORY / "images"
_WINDOW_COUNTS = {"samples": 128, "holdout": 32}
_MODELS: dict[str, tuple[str, str, Path, dict[str, Any]]] = {
    "demo": ("Demo forecaster", "demo", ROOT / "data" / "synthetic.csv", _WINDOW_COUNTS),
    "mnist": ("MNIST", "mnist", _IMAGES, {"preset": "raw"}),
    "ultraface": ("UltraFace", "ultraface_rfb_320", _IMAGES, {"mean": 127, "std": 128}),
    "squeezenet": ("SqueezeNet", "squeezenet_fp16", _IMAGES, {"preset": "caffe"}),
    "yolox": ("YOLOX-nano", "yolox_nano", _IMAGES, {"preset": "yolox"}),
    "ttm": ("TTM-R2", "ttm", DATA_DIRECTORY / CASES["ttm"].data, _WINDOW_COUNTS),
    "minilm": ("MiniLM-L6", "minilm", DATA_DIRECTORY / CASES["minilm"].data, CASES["minilm"].settings),
}
# Each target's models and runs. LiteRT has no 16-bit type here, and the QNN emulator is slow on CNNs.
_TARGETS = {
    "rknn": (tuple(_MODELS), tuple(_RUNS)),
    "litert": (("demo", "mnist", "ultraface", "yolox"), ("min-max", "`tune`")),
    "qnn": (("demo", "mnist"), tuple(_RUNS)),
}
TOOLCHAIN_CASES = {
    f"{target}-{name}": ToolchainCase(target, *_MODELS[name], run_names)
    for target, (model_names, run_names) in _TARGETS.items()
    for name in model_names
}


def measure_run(study: Path, run: RunRecord) -> Results:
    calibwb.runs(study, use=run.name)
    result = calibwb.compile(study)
    assert result.device, "the target has no simulator"
    outputs = {
        predicted.name: {
            "plain": [predicted.sqnr_db, measured.sqnr_db],
            "centred": [predicted.centred_db, measured.centred_db],
        }
        for predicted, measured in zip(result.simulation.outputs, result.device.outputs, strict=True)
    }
    tool = f"{result.tool} {result.tool_version}"
    return {"tool": tool, "quantizers": run.quantizers, "wide": run.wide, "outputs": outputs}


def measure_case(case: ToolchainCase) -> Results:
    study = WORK_DIRECTORY / "toolchains" / f"{case.target}-{case.model}"
    shutil.rmtree(study, ignore_errors=True)
    settings: Results = {"samples": 16, "holdout": 16} | case.settings
    manifest = calibwb.collect(case.model_path, case.data, study, target=case.target, **settings)
    runs = {}
    for name in case.run_names:
        runs[name] = measure_run(study, _RUNS[name](study))
        print(case.title, name, runs[name], flush=True)
    return {"samples": f"{manifest.samples} + {manifest.holdout}", "runs": runs}


def build_tables(results: Results) -> Tables:
    rows = []
    for case in TOOLCHAIN_CASES.values():
        result = results.get(case.title)
        if result is None:
            continue
        output_names = list(result["runs"]["min-max"]["outputs"])
        for output_name in output_names:
            model = case.model_title if len(output_names) == 1 else f"{case.model_title}, {output_name}"
            cells = {
                name: "{:.1f} / {:.1f}".format(*run["outputs"][output_name]["centred"])
                for name, run in result["runs"].items()
            }
            row = {"Target": f"`{case.target}`", "Model": model, "Samples": result["samples"]}
            rows.append(row | dict.fromkeys(_RUNS, "-") | cells)
    return {"toolchains": rows}
