"""Export a PyTorch model as a fixed-shape ONNX file."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from calibwb.collectors.config import CollectConfig
from calibwb.common import progress
from calibwb.common.atomic_io import create_sibling_temp_directory
from calibwb.common.destinations import write_destination
from calibwb.common.errors import InputError
from calibwb.common.findings import Finding, create_finding
from calibwb.common.record import FrozenModel
from calibwb.compatibility.legalization import convert_to_target_opset
from calibwb.frontends.module_loader import open_module, set_eval_mode
from calibwb.frontends.torch_export import export_module, generate_parity_cases
from calibwb.graph.equivalence import MODEL_TOLERANCE, check_equivalence
from calibwb.graph.io import write_model
from calibwb.graph.ort_runner import OrtGraphRunner
from calibwb.profiles.loader import load_profile


class ImportResult(FrozenModel):
    """`parity` is the largest error against PyTorch, relative to the largest output, over `cases` inputs."""

    path: str
    opset: int
    inputs: dict[str, list[int]]
    outputs: dict[str, list[int]]
    parity: float
    cases: int
    preprocessing: dict[str, str]
    findings: list[Finding]


def import_model(
    spec: Any,
    out: str | Path,
    example_inputs: Any = None,
    *,
    target: str = "aries",
    shape: Mapping[str, Sequence[int] | str] | None = None,
    overwrite: bool = False,
) -> ImportResult:
    """Export a PyTorch model as a fixed-shape ONNX file at the target's opset.

    The export is in eval mode, and leaves the module as it was. Nothing is written unless it agrees with PyTorch.

    Args:
        spec: An nn.Module, "file.py:factory", a .pt2 file or "hf:NAME".
        out: The .onnx file to write.
        example_inputs: A tensor, a sequence of tensors or a mapping by input name. By default, those of `spec`.
        target: A target's name, or the TOML file of a profile.
        shape: The shape of each input by name, for a model without example inputs.
        overwrite: Whether to replace an `out` that this function did not write, or that was edited since.

    Returns:
        The file's inputs, outputs and opset, and its error against PyTorch.

    Raises:
        InputError: The model cannot be loaded or exported, the export differs from PyTorch, or `out` is in use.
    """
    profile = load_profile(target)
    shapes = CollectConfig.parse({"shape": shape or {}}, "The settings").shape
    if Path(out).suffix.lower() != ".onnx":
        raise InputError(f"`out={str(out)!r}` is not an .onnx file. Give a name that ends in .onnx.")
    with create_sibling_temp_directory(Path(out)) as temp_directory:
        progress.report_progress("Loading the model")
        module = open_module(spec, example_inputs, shapes)
        was_training = any(submodule.training for submodule in module.model.modules())
        with set_eval_mode(module):
            cases = list(generate_parity_cases(module))
            progress.report_progress("Exporting to ONNX")
            graph = convert_to_target_opset(export_module(module, list(cases[0][1]), temp_directory), profile)
        progress.report_progress("Comparing with PyTorch")
        runner = OrtGraphRunner(graph)
        parity = check_equivalence(((expected, runner(inputs)) for inputs, expected in cases), MODEL_TOLERANCE)
        if not parity.is_equivalent:
            raise InputError(
                f"The export differs from PyTorch by {parity.error:.2g} of the largest output, so it was not written. "
                "Look for random ops, state kept between calls, or half precision in the module."
            )
        with write_destination(Path(out), "import", overwrite) as temp_path:
            write_model(graph, temp_path)
    mode_note = (
        "The module is in training mode; it was exported in eval mode, and left as it was."
        if was_training
        else "Exported in eval mode."
    )
    preprocessing = {}
    if module.model_spec and module.model_spec.preprocessing and str(spec).startswith("hf:"):
        preprocessing[module.model_spec.preprocessing] = str(spec).removeprefix("hf:")
    return ImportResult(
        path=str(out),
        opset=graph.opset,
        inputs={name: list(graph.get_shape(name)) for name in graph.inputs},
        outputs={name: list(graph.get_shape(name)) for name in graph.outputs},
        parity=parity.error,
        cases=len(cases),
        preprocessing=preprocessing,
        findings=[create_finding("note", "eval-mode", "", mode_note)],
    )
