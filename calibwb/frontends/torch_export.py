"""Export a module to ONNX, and generate the inputs on which the result is compared with PyTorch."""

import logging
import warnings
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from calibwb.common.errors import InputError, wrap_as_input_error
from calibwb.frontends.module_loader import ExportWrapper
from calibwb.graph.io import read_model
from calibwb.graph.ir import Arrays, Graph
from calibwb.graph.passes.constant_folding import fold_constants
from calibwb.graph.pipeline import is_training

# The oldest opset that the dynamo exporter writes by itself.
_OPSET = 18


def export_module(module: ExportWrapper, outputs: list[str], temp_directory: Path) -> Graph:
    """Return the graph of `module` at fixed shapes, with its constants folded."""
    # Some model packages set the root logger to INFO, at which the exporter logs hundreds of lines.
    for name in ("torch.onnx", "onnx_ir", "onnxscript"):
        logging.getLogger(name).setLevel(logging.ERROR)
    path = temp_directory / "exported.onnx"
    example = tuple(tensor.clone() for tensor in module.inputs.values())
    with (
        warnings.catch_warnings(action="ignore"),
        wrap_as_input_error("PyTorch cannot export the module", "Remove control flow that depends on values."),
    ):
        try:
            torch.onnx.export(
                module,
                example,
                path,
                input_names=list(module.inputs),
                output_names=outputs,
                opset_version=_OPSET,
                dynamo=True,
                external_data=True,
                verbose=False,
            )
        except torch.onnx.OnnxExporterError as error:
            # The exporter's message is generic advice; its cause names the failure.
            raise error.__cause__ or error from None
    model = read_model(path)
    if any(is_training(model, node) for node in model.nodes):
        raise InputError("The program was exported in training mode. Call model.eval() before torch.export.export.")
    nodes = [replace(node, scope=node.scope.partition(".")[2]) for node in model.nodes]
    return fold_constants(replace(model, nodes=nodes))


def generate_parity_cases(module: ExportWrapper) -> Iterator[tuple[Arrays, Arrays]]:
    """Yield inputs and PyTorch's outputs: the example, then perturbations that expose value-dependent control flow."""
    rng = np.random.default_rng(0)
    for scale in (0, 1, -2):
        inputs = {
            name: _perturb_example(name, tensor.detach().cpu().numpy(), scale, rng)
            for name, tensor in module.inputs.items()
        }
        with (
            torch.no_grad(),
            wrap_as_input_error("The module fails on its inputs", "Check the example inputs or `shape`."),
        ):
            outputs = module.compute_named_outputs(
                *(torch.tensor(inputs[name], device=x.device) for name, x in module.inputs.items())
            )
        if not outputs:
            raise InputError("The module returns no tensor. Wrap it in one that does.")
        yield inputs, {name: tensor.cpu().numpy() for name, tensor in outputs.items()}


def _perturb_example(name: str, example: np.ndarray, scale: float, rng: np.random.Generator) -> np.ndarray:
    if not scale:
        return example
    if "mask" in name or example.dtype.kind == "b":
        return np.where(rng.random(example.shape) < 0.9, example, np.zeros_like(example))
    if example.dtype.kind != "f":
        return rng.permutation(example.ravel()).reshape(example.shape)
    return np.asarray(scale * (example + rng.normal(0.5, example.std() or 1, example.shape)), example.dtype)
