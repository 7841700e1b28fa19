"""Resolve the shapes and constant values of a model's inputs."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from calibwb.common.errors import InputError, make_unknown_name_error, wrap_as_input_error
from calibwb.common.findings import Finding, create_finding
from calibwb.common.formatting import format_shape
from calibwb.graph.ir import Arrays, Graph, Shape
from calibwb.graph.passes.constant_folding import get_declared_dims

MAX_SAMPLE_ELEMENTS = 2**28


def parse_constant_inputs(model: Graph, requested: Mapping[str, Any]) -> Arrays:
    """Convert the values of the `set` parameter to arrays with each input's dtype and shape."""
    values = {}
    for name, value in requested.items():
        if name not in model.inputs:
            raise make_unknown_name_error("model input", name, model.inputs)
        dims = [size if isinstance(size, int) else 1 for size in get_declared_dims(model, name) or []]
        with wrap_as_input_error(
            f"`set={{{name!r}: {value!r}}}` cannot be converted to {model.get_dtype(name)} {format_shape(dims)}",
            "Give a number.",
        ):
            parsed = np.asarray({"true": 1, "false": 0}.get(str(value).lower(), value), np.float64)
            values[name] = np.broadcast_to(parsed, dims).astype(model.get_dtype(name))
            if not np.allclose(values[name], parsed):
                raise ValueError("the conversion would change the value")
    return values


def resolve_input_dims(model: Graph, requested: Mapping[str, Sequence[int]]) -> dict[str, list[int | str] | None]:
    """Return each input's dimensions with the `requested` shapes applied. A symbol has one size across all inputs."""
    dims = {name: get_declared_dims(model, name) for name in model.inputs}
    symbols: dict[int | str, int] = {}
    for name, shape in requested.items():
        if name not in dims:
            raise make_unknown_name_error("model input", name, model.inputs)
        declared = dims[name]
        if not is_shape_compatible(declared, shape) or np.prod(shape, dtype=float) > MAX_SAMPLE_ELEMENTS:
            raise InputError(
                f"{format_shape_parameter(name, shape)} does not match the model's input "
                f"{format_shape(declared or '?')}. Change only the dynamic dimensions, "
                f"and keep an input under {MAX_SAMPLE_ELEMENTS:,} elements."
            )
        symbols.update((dim, size) for dim, size in zip(declared or (), shape, strict=False) if dim != "?")
        dims[name] = list(shape)
    return {name: shape and [symbols.get(dim, dim) for dim in shape] for name, shape in dims.items()}


def is_shape_compatible(dims: Sequence[int | str] | None, shape: Sequence[int]) -> bool:
    """Return whether `shape` matches the declared `dims`. None matches any shape."""
    if dims is None:
        return True
    return len(dims) == len(shape) and all(
        isinstance(dim, str) or dim == size for dim, size in zip(dims, shape, strict=True)
    )


def format_shape_parameter(name: str, dims: Sequence[int | str] | None) -> str:
    """Return a reference to the `shape` parameter for input `name`, with N for each dynamic dimension."""
    sizes = ["N" if isinstance(size, str) else str(size) for size in dims or "??"]
    if sizes[0] == "N":
        sizes[0] = "1"
    return f"`shape={{{name!r}: {','.join(sizes)!r}}}`"


def get_static_shape(name: str, dims: Sequence[int | str] | None) -> Shape:
    """Return `dims` with a dynamic batch size set to 1. Raise InputError if another dimension is dynamic."""
    if dims is None or any(isinstance(size, str) for size in dims[1:]):
        raise InputError(
            f"Input '{name}' has dynamic dimensions, {format_shape(dims or '?')}, and a compiler needs a static shape. "
            f"Pass {format_shape_parameter(name, dims)} with a number for each N."
        )
    return tuple(1 if isinstance(size, str) else size for size in dims)


def describe_fixed_shapes(model: Graph, shapes: dict[str, Shape]) -> list[Finding]:
    """Return a note for each ZipMap output that became a tensor, and for each input whose shape was made static."""
    message = "This ZipMap output became a float tensor with one column for each class, in the order of its labels."
    notes = [
        create_finding("note", "zipmap-removed", node.output, message) for node in model.nodes if node.op == "ZipMap"
    ]
    for name, shape in shapes.items():
        if model.types[name].shape is None:
            dims = get_declared_dims(model, name)
            message = f"The dynamic shape {format_shape(dims or '?')} was fixed to {format_shape(shape)}."
            fix = f"For another shape, pass {format_shape_parameter(name, dims)}."
            notes.append(create_finding("note", "shape-fixed", name, message, fix))
    return notes
