"""calibwb capture: the intermediate tensors of any model in FP32, or of a study in FP32 and INT8."""

import json
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import numpy as np

from calibwb.analysis.session import open_session
from calibwb.common.atomic_io import ensure_empty_directory, write_directory_atomically
from calibwb.common.destinations import write_destination
from calibwb.common.errors import InputError
from calibwb.common.record import FrozenModel
from calibwb.engine.scheduler import ExecutionConfig
from calibwb.frontends.activation_capture import capture_module, capture_onnx
from calibwb.quantization.recipe import LayerOverride
from calibwb.quantization.simulator import FakeQuantModel
from calibwb.study.storage import Study

_MAX_CAPTURE_BYTES = 2**32
# One float32 value for each of the two models.
_BYTES_PER_ELEMENT = 8


@dataclass(frozen=True)
class CapturedNode:
    """One node's tensors. When they were streamed to disk, the lists are empty and `file` holds them."""

    op: str
    inputs: list[np.ndarray]
    outputs: list[np.ndarray]
    file: Path | None = None


class CaptureResult(FrozenModel):
    """`layers` maps each saved layer to its array's shape, whose first axis is the sample."""

    path: str
    layers: dict[str, list[int]]


def capture(
    model: Any, inputs: Any, *, only: str | Callable[[str, str], bool] = "*", out: str | Path | None = None
) -> dict[str, CapturedNode]:
    """Run `model` once, and capture each node's input and output tensors.

    Args:
        model: An nn.Module, an fx GraphModule, or the path of an ONNX file.
        inputs: The model's inputs.
        only: A glob pattern for the name or op of the nodes to capture, or a predicate of (name, op).
        out: A new or empty directory. If given, each node is written there as an .npz file and not kept in memory.

    Returns:
        The captured nodes by name, in execution order.

    Raises:
        InputError: If the model cannot run on `inputs`, or `out` is not empty.
    """
    nodes: dict[str, CapturedNode] = {}
    is_selected = only if callable(only) else lambda name, op: fnmatchcase(name, only) or fnmatchcase(op, only)
    with ExitStack() as stack:
        staging = stack.enter_context(write_directory_atomically(ensure_empty_directory(Path(out)))) if out else None

        def store_node(name: str, op: str, node_inputs: list[np.ndarray], node_outputs: list[np.ndarray]) -> None:
            if staging and out:
                file_name = f"{len(nodes):06}.npz"
                arrays = {f"input_{index}": array for index, array in enumerate(node_inputs)}
                arrays |= {f"output_{index}": array for index, array in enumerate(node_outputs)}
                np.savez(staging / file_name, allow_pickle=False, **arrays)
                nodes[name] = CapturedNode(op, [], [], Path(out) / file_name)
            else:
                nodes[name] = CapturedNode(op, node_inputs, node_outputs)

        if isinstance(model, str | Path):
            capture_onnx(Path(model), inputs, is_selected, store_node)
        else:
            capture_module(model, inputs, is_selected, store_node)
        if staging:
            index = {name: {"op": node.op, "file": node.file and node.file.name} for name, node in nodes.items()}
            (staging / "index.json").write_text(json.dumps(index, indent=1), encoding="utf-8")
    return nodes


def capture_study(
    study: str | Path,
    layers: Sequence[str],
    out: str | Path,
    *,
    run: str | None = None,
    samples: int = 8,
    overwrite: bool = False,
) -> CaptureResult:
    """Save the outputs of the matching layers for the first held-out samples, as "fp32/LAYER" and "int8/LAYER".

    Args:
        study: The study's directory.
        layers: Names or patterns of the layers to capture.
        out: The .npz file to write.
        run: The run to simulate. By default, the current run.
        samples: The maximum number of held-out samples.
        overwrite: Whether to replace an `out` that this function did not write, or that was edited since.

    Returns:
        The file's path and the shape of each layer's array.

    Raises:
        InputError: If a pattern matches no layer, the capture is empty or exceeds 4 GB, or `out` cannot be replaced.
    """
    opened_study = Study(study)
    stored_run = opened_study.load_run(run)
    session = open_session(opened_study, stored_run.record.profile, ExecutionConfig(), stored_run.graph)
    device_layers = [layer for layer in session.layers if layer.stage == "device"]
    names = {
        layer.output: layer.name
        for pattern in layers
        for layer in LayerOverride(layers=pattern).match_layers(device_layers)
    }
    sample_count = min(samples, len(opened_study.holdout))
    byte_count = _BYTES_PER_ELEMENT * sample_count * sum(map(session.graph.get_size, names))
    if byte_count <= 0:
        raise InputError("Nothing to capture. Give at least one name in `layers`, and a positive number of `samples`.")
    if byte_count > _MAX_CAPTURE_BYTES:
        raise InputError(
            f"{sample_count} samples of {len(names)} layers need {byte_count / 2**30:.1f} GB, over 4 GB. "
            "Reduce `samples` or `layers`."
        )
    simulation = FakeQuantModel(session.build_reference(), stored_run.plan, stored_run.adjusted)
    rows = [
        simulation.capture_tensors(opened_study.holdout.load([index]).inputs, names) for index in range(sample_count)
    ]
    arrays = {
        f"{precision}/{name}": np.concatenate([row[column][tensor] for row in rows])
        for column, precision in enumerate(("fp32", "int8"))
        for tensor, name in names.items()
    }
    with (
        write_destination(opened_study.validate_output_path(out), "capture", overwrite) as path,
        path.open("wb") as file,
    ):
        np.savez(
            file, allow_pickle=False, ids=[entry.id for entry in opened_study.holdout.entries[:sample_count]], **arrays
        )
    return CaptureResult(path=str(out), layers={name: list(arrays[f"fp32/{name}"].shape) for name in names.values()})
