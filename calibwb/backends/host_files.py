"""STUDY/host/: the stages that run off the device, and the script that chains them with it."""

from pathlib import Path
from typing import Any

import numpy as np

from calibwb.backends.partitioned_model import PartitionedModel, add_window_scaler
from calibwb.backends.script_templates import render_script
from calibwb.graph.io import write_model
from calibwb.graph.ir import Arrays, Graph
from calibwb.graph.ort_runner import OrtGraphRunner
from calibwb.graph.passes.partition import extract_stage
from calibwb.study.storage import Study

EXAMPLE_FILE = "example.npz"
HOST_SCRIPT = "infer.py"


def write_host_files(study: Study, partitioned_model: PartitionedModel, directory: Path) -> None:
    """Write pre.onnx and post.onnx where they exist, the layout, an example with its outputs, and infer.py."""
    model = _build_host_model(study, partitioned_model)
    example = _load_example(study, model)
    expected = OrtGraphRunner(model)(example)
    inputs = [example[name] for name in model.inputs]
    np.savez(directory / EXAMPLE_FILE, *inputs, *(expected[name] for name in _list_outputs(model)))
    for stage in study.manifest.host:
        write_model(extract_stage(model, stage), directory / f"{stage}.onnx")
    np.savez_compressed(directory / "layout.npz", *(layout.order for layout in study.layouts))
    (directory / HOST_SCRIPT).write_text(render_host_script(study, partitioned_model), encoding="utf-8")


def render_host_script(study: Study, partitioned_model: PartitionedModel, fill_gaps: bool = True) -> str:
    """Return infer.py. It rejects NaN if masks were frozen, and otherwise, with `fill_gaps`, fills a series' gaps."""
    manifest = study.manifest
    model = _build_host_model(study, partitioned_model)
    host_names = dict(zip(study.graph.inputs, model.inputs, strict=True))
    nan_indices = {host_names[name]: indices for name, indices in _find_frozen_nan_indices(study).items()}
    state = manifest.settings.state
    series: dict[str, Any] = {}
    if fill_gaps and manifest.task.span is not None and not nan_indices and not state:
        masks = [name for name in study.graph.inputs if name != manifest.main_input]
        series = {"input": host_names[manifest.main_input], "time_axis": manifest.task.time_axis or 0, "masks": masks}
    return render_script(
        "infer",
        inputs=model.inputs,
        outputs=_list_outputs(model),
        device_inputs=[(item.name, item.dtype, item.model_shape) for item in manifest.inputs],
        nan_indices=nan_indices,
        series=series,
        state=state,
        state_types=[(name, model.get_dtype(name).name, list(model.get_shape(name))) for name in state.values()],
    )


def list_absent_stage_files(study: Study) -> list[str]:
    """Return the stage files that must not exist in host/, because infer.py runs any that does."""
    return [f"{stage}.onnx" for stage in ("pre", "post") if stage not in study.manifest.host]


def _find_frozen_nan_indices(study: Study) -> dict[str, list[int]]:
    """Return, for each float input that a frozen mask was derived from, the flat indices of NaN in calibration."""
    if not study.frozen:
        return {}
    read_names = {name for node in study.graph.find_upstream_nodes(list(study.frozen)) for name in node.dependencies}
    sample = study.calibration.load([0]).get_sample(0)
    return {
        name: np.flatnonzero(np.isnan(sample[name])).tolist()
        for name in study.graph.inputs
        if name in read_names and study.graph.is_float(name)
    }


def _is_normalized(study: Study) -> bool:
    return study.manifest.preprocessing.get("normalize") == "window"


def _build_host_model(study: Study, partitioned_model: PartitionedModel) -> Graph:
    """Return the model as the application sees it."""
    if _is_normalized(study):
        return add_window_scaler(partitioned_model.full_graph, study.manifest.main_input, study.manifest.task)
    return partitioned_model.full_graph


def _list_outputs(model: Graph) -> list[str]:
    return [name for name in model.outputs if name not in model.constants and model.get_dtype(name).kind != "O"]


def _load_example(study: Study, model: Graph) -> Arrays:
    """Return the first calibration sample as an input of `model`."""
    batch = study.calibration.load([0])
    example: Arrays = batch.get_sample(0)
    if not _is_normalized(study):
        return example
    main_input = study.manifest.main_input
    time_axis = study.manifest.task.time_axis or 0
    window = np.moveaxis(example[main_input], time_axis, 0)
    mean, deviation = (
        part.reshape(window.shape[1:]) if part.size == window[0].size else part[0] for part in batch.frames[0, :2]
    )
    example[main_input] = np.moveaxis(window * deviation + mean, 0, time_axis).astype(np.float32)
    return dict(zip(model.inputs, (example[name] for name in study.graph.inputs), strict=True))
