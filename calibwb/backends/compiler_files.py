"""The contents of STUDY/compiler/, written into any directory."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from calibwb.backends.base import Build
from calibwb.backends.delivered_run import DeliveredRun
from calibwb.backends.layer_names import LAYER_NAMES_FILE, format_layer_names, load_layer_names
from calibwb.backends.partitioned_model import PartitionedModel
from calibwb.backends.registry import get_backend
from calibwb.backends.script_templates import render_script
from calibwb.common import progress
from calibwb.graph.io import write_model
from calibwb.layout.inference import InputPermutation
from calibwb.quantization.recipe import QuantizationRecipe
from calibwb.samples.sample_store import SampleStore
from calibwb.study.storage import Study

COMPILE_SCRIPT = "compile.py"
MODEL_FILE = "model.onnx"


def arrange_samples(
    partitioned_model: PartitionedModel, layouts: list[InputPermutation], samples: SampleStore
) -> Iterator[list[np.ndarray]]:
    """Yield each sample as the device's inputs, in the compiler's layout."""
    for index, sample in enumerate(samples):
        progress.report_progress("Writing the compiler's files", index + 1, len(samples))
        inputs = partitioned_model.compute_device_inputs(sample)
        yield [layout.apply_permutation(inputs[layout.name]) for layout in layouts]


def write_sample_set(study: Study, partitioned_model: PartitionedModel, directory: Path) -> None:
    rows = arrange_samples(partitioned_model, study.layouts, study.calibration)
    backend = get_backend(study.manifest.profile)
    backend.write_samples(directory, partitioned_model.device.inputs, rows, len(study.calibration))


def write_device_model(study: Study, partitioned_model: PartitionedModel, directory: Path) -> None:
    write_model(get_backend(study.manifest.profile).rewrite_graph(partitioned_model.device), directory / MODEL_FILE)


def write_build_files(
    study: Study, partitioned_model: PartitionedModel, delivered: DeliveredRun | None, directory: Path
) -> None:
    """Write compile.py and, for a run, the ranges file and the layer names that it reads."""
    backend = get_backend(study.manifest.profile)
    graph = backend.rewrite_graph(partitioned_model.device)
    build = Build(graph, study.manifest.profile, QuantizationRecipe(), None, [], study.layouts)
    ranges_file = ""
    if delivered:
        delivery = delivered.delivery
        build = Build(graph, delivery.profile, delivery.recipe, delivered.plan, delivered.raised_layers, study.layouts)
        if ranges_file := backend.ranges_file:
            backend.write_ranges(directory / ranges_file, build, delivered.plan)
        if backend.needs_layer_names and build.raised_layers:
            given_names = load_layer_names(delivered.run)
            layer_names = {entry["layer"]: given_names.get(entry["layer"], []) for entry in build.raised_layers}
            (directory / LAYER_NAMES_FILE).write_text(format_layer_names(layer_names), encoding="utf-8")
    text = render_script(
        backend.name,
        inputs=[(item.name, item.dtype, item.model_shape, item.sample_shape) for item in study.manifest.inputs],
        recipe=build.recipe,
        raised=build.raised_layers,
        ranges_file=ranges_file,
        **backend.get_script_values(build),
    )
    (directory / COMPILE_SCRIPT).write_text(text, encoding="utf-8")
