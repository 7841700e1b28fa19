"""LiteRT through onnx2tf: min-max calibration, with no option for any recipe field."""

from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from calibwb.backends.base import NOT_FORWARDED, Backend, Build
from calibwb.backends.calibration_writers import SampleRows, get_stack_names, write_stacks
from calibwb.backends.compilers.gelu_rewrite import replace_gelu_formulas
from calibwb.graph.editor import GraphEditor
from calibwb.graph.ir import Graph
from calibwb.layout.inference import InputPermutation


class LiteRtBackend(Backend):
    name = "litert"
    recipe_routes: ClassVar = {
        "method": NOT_FORWARDED,
        "percentile": NOT_FORWARDED,
        "weights": NOT_FORWARDED,
        "weight_bits": NOT_FORWARDED,
        "activations": NOT_FORWARDED,
        "zero_point": NOT_FORWARDED,
        "placement": NOT_FORWARDED,
        "ranges": NOT_FORWARDED,
    }
    override_routes: ClassVar = {
        "precision": NOT_FORWARDED,
        "weight_bits": NOT_FORWARDED,
        "method": NOT_FORWARDED,
        "range": NOT_FORWARDED,
    }

    def write_samples(self, directory: Path, input_names: list[str], rows: SampleRows, row_count: int) -> None:
        write_stacks(directory, len(input_names), rows, row_count)

    def rewrite_graph(self, graph: Graph) -> Graph:
        return _add_kernel_shapes(replace_gelu_formulas(graph))

    def get_script_values(self, build: Build) -> dict[str, Any]:
        return {
            "stacks": get_stack_names(len(build.graph.inputs)),
            "sample_axes": [_find_sample_axes(layout) for layout in build.layouts],
        }


def _add_kernel_shapes(graph: Graph) -> Graph:
    """Return the graph with the optional attribute kernel_shape on each ConvTranspose. onnx2tf fails without it."""
    editor = GraphEditor(graph)
    for node in graph.nodes:
        if node.op == "ConvTranspose" and "kernel_shape" not in node.attrs:
            kernel_shape = list(graph.get_shape(node.inputs[1])[2:])
            editor.replace_node(node, replace(node, attrs=node.attrs | {"kernel_shape": kernel_shape}))
    return editor.build_graph() if editor.replaced_count else graph


def _find_sample_axes(layout: InputPermutation) -> list[int]:
    """Return the model input's axes in the order in which a saved sample stores them, outermost first."""
    rank = len(layout.model_shape)
    indices = np.arange(layout.order.size).reshape(layout.model_shape)
    if np.array_equal(layout.order, indices):
        return list(range(rank))
    if rank > 2 and np.array_equal(layout.order, np.moveaxis(indices, 1, -1)):
        return [0, *range(2, rank), 1]
    positions = np.argsort(layout.order.ravel()).reshape(layout.model_shape)
    strides = [positions.take(-1, axis).flat[0] // max(size - 1, 1) for axis, size in enumerate(layout.model_shape)]
    return sorted(range(rank), key=lambda axis: -(strides[axis] or positions.size))
