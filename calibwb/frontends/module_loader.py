"""Load a PyTorch model from its specification, and wrap it so that it takes and returns only tensors."""

import inspect
import math
import os
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.utils import _pytree

from calibwb.common.errors import InputError, make_unknown_name_error, wrap_as_input_error
from calibwb.common.plugins import load_user_function
from calibwb.frontends import huggingface
from calibwb.graph.input_shapes import MAX_SAMPLE_ELEMENTS


class ExportWrapper(nn.Module):
    """`model` as a function of positional tensors. `inputs` are its example, by name."""

    def __init__(
        self,
        model: nn.Module,
        inputs: dict[str, Tensor],
        uses_keywords: bool,
        model_spec: huggingface.HubModelSpec | None,
    ) -> None:
        super().__init__()
        self.model = model
        self.inputs = inputs
        self.uses_keywords = uses_keywords
        self.model_spec = model_spec
        self.hub_config = huggingface.get_model_config(model)
        self.call_options = model_spec.call_options(inputs) if model_spec else {}

    def compute_named_outputs(self, *tensors: Tensor) -> dict[str, Tensor]:
        keyword_inputs = dict(zip(self.inputs, tensors, strict=True))
        result = self.model(**keyword_inputs, **self.call_options) if self.uses_keywords else self.model(*tensors)
        if isinstance(result, Mapping):
            output_names = (
                huggingface.select_outputs(self.hub_config, self.model_spec, result)
                if self.model_spec
                else list(result)
            )
            if output_names and all(isinstance(result[name], Tensor) for name in output_names):
                return {name: result[name] for name in output_names}
        outputs = flatten_tensors(result)
        return {"output" if len(outputs) == 1 else f"output_{index}": tensor for index, tensor in enumerate(outputs)}

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.compute_named_outputs(*tensors).values())


def flatten_tensors(value: Any) -> list[Tensor]:
    return [leaf for leaf in _pytree.tree_leaves(value) if isinstance(leaf, Tensor)]


@contextmanager
def set_eval_mode(model: nn.Module) -> Iterator[None]:
    """Put `model` in eval mode, and restore each submodule's mode on exit."""
    modes = {module: module.training for module in model.modules()}
    try:
        # Set directly, since an exported program's module refuses eval().
        for module in modes:
            module.training = False
        yield
    finally:
        for module, training in modes.items():
            module.training = training


def open_module(spec: Any, example: Any, shapes: Mapping[str, Sequence[int]]) -> ExportWrapper:
    """Load `spec`: a module, `file.py:factory`, a .pt2 file or `hf:NAME`. A factory may return (module, example)."""
    model, saved_example = _load_module(spec) if isinstance(spec, str | Path) else (spec, None)
    if not isinstance(model, nn.Module):
        raise InputError(f"{spec} gives a {type(model).__name__}. Give an nn.Module, or (module, example inputs).")
    example = saved_example if example is None else example
    config = huggingface.get_model_config(model)
    model_spec = huggingface.find_model_spec(config)
    if model_spec and model_spec.submodule:
        model = _find_submodule(model, model_spec.submodule)
    if example is None:
        if (
            isinstance(spec, str)
            and spec.startswith("hf:")
            and config.get("main_input_name") == "pixel_values"
            and not shapes
        ):
            config["processor_image_size"] = huggingface.get_processor_image_size(_get_hub_name(spec), config)
        return ExportWrapper(model, _create_example(config, model_spec, shapes), bool(model_spec), model_spec)
    if isinstance(example, Mapping):
        return ExportWrapper(model, {name: torch.as_tensor(value) for name, value in example.items()}, True, model_spec)
    tensors = [torch.as_tensor(value) for value in (example if isinstance(example, tuple | list) else [example])]
    parameter_names = [
        name
        for name, item in inspect.signature(model.forward).parameters.items()
        if item.kind == item.POSITIONAL_OR_KEYWORD
    ]
    names = (
        parameter_names if len(parameter_names) >= len(tensors) else [f"input_{index}" for index in range(len(tensors))]
    )
    return ExportWrapper(
        model, dict(zip(names, tensors, strict=False)), bool(model_spec) and names is parameter_names, model_spec
    )


def _find_submodule(model: nn.Module, name: str) -> nn.Module:
    """Return the first submodule called `name` at any depth, or `model` if it has none, as an encoder does."""
    return next((module for path, module in model.named_modules() if path.rpartition(".")[2] == name), model)


def _create_example(
    config: huggingface.Config, model_spec: huggingface.HubModelSpec | None, shapes: Mapping[str, Sequence[int]]
) -> dict[str, Tensor]:
    with wrap_as_input_error("Cannot read the input shapes from the model's config", "Give example inputs."):
        defaults = model_spec.shapes(config) if model_spec else {}
    optional_names = ["token_type_ids"] if config.get("type_vocab_size") else []
    if unknown := [name for name in shapes if defaults and name not in (*defaults, *optional_names)]:
        raise make_unknown_name_error("model input", unknown[0], [*defaults, *optional_names])
    # A mask follows the shape given for its values.
    given_shape = next(iter(shapes.values()), None)
    sizes = {name: given_shape or shape for name, shape in defaults.items()} | dict(shapes)
    if not sizes:
        name = config.get("main_input_name") or "NAME"
        raise InputError(
            f"The module needs example inputs. Return (module, inputs), or add `shape={{{name!r}: '1,...'}}`"
        )
    if oversized := [name for name, shape in sizes.items() if math.prod(shape) > MAX_SAMPLE_ELEMENTS]:
        raise InputError(
            f"The input '{oversized[0]}' has over {MAX_SAMPLE_ELEMENTS:,} elements. Use a smaller `shape`."
        )
    return {name: huggingface.create_example_input(name, tuple(shape), config) for name, shape in sizes.items()}


def _get_hub_name(spec: str | Path) -> str:
    return str(spec).removeprefix("hf:").removeprefix("//")


def _load_module(spec: str | Path) -> tuple[Any, Any]:
    """Return the module of `spec`, and its example inputs or None."""
    if str(spec).startswith("hf:"):
        return huggingface.load_from_hub(_get_hub_name(spec)), None
    if Path(spec).suffix.lower() == ".pt2":
        return _load_exported_program(Path(spec))
    if ".py:" not in str(spec):
        raise InputError(
            f"'{spec}' is none of file.py:factory, a .pt2 file and hf:NAME. Checkpoints are pickles and are not read: "
            "load yours in a factory."
        )
    factory = load_user_function(str(spec))
    with wrap_as_input_error(
        f"{spec} failed", "It takes no arguments, and returns a module or (module, example inputs)."
    ):
        result = factory()
    return result if isinstance(result, tuple) and len(result) == 2 else (result, None)


def _load_exported_program(path: Path) -> tuple[nn.Module, Any]:
    with wrap_as_input_error(
        f"Cannot read {path}", "Save it again with torch.export.save, with tensors as its only constants."
    ):
        with zipfile.ZipFile(path) as archive:
            if any("_obj_" in name or "aotinductor" in name for name in archive.namelist()):
                raise ValueError("it holds pickled objects or compiled code")
        with patch.dict(os.environ, TORCH_FORCE_WEIGHTS_ONLY_LOAD="1"):
            program = torch.export.load(path)
        positional, keyword_inputs = program.example_inputs
        return torch.export.unflatten(program), keyword_inputs or positional
