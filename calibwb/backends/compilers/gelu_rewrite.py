"""Replace GELU formulas by the Gelu op, for toolchains that have an integer kernel for GELU and none for Erf."""

import numpy as np

from calibwb.graph.editor import GraphEditor
from calibwb.graph.fusion import FusedLayer, group_layers
from calibwb.graph.ir import Graph
from calibwb.graph.ort_runner import OrtGraphRunner
from calibwb.graph.passes.constant_folding import fold_constants
from calibwb.graph.passes.version_conversion import convert_opset

_GELU_OPSET = 20
# The exact and the tanh form differ by up to 5e-4.
_GELU_TOLERANCE = 2e-5


def replace_gelu_formulas(graph: Graph) -> Graph:
    """Return an FP32-equal graph with one Gelu node for each GELU formula, or `graph` itself if it has none."""
    if not any(map(_is_gelu_formula, group_layers(graph))):
        return graph
    graph = fold_constants(convert_opset(graph, max(graph.opset, _GELU_OPSET)))
    editor = GraphEditor(graph)
    for layer in filter(_is_gelu_formula, group_layers(graph)):
        if match := _match_gelu(graph, layer):
            approximation, factor = match
            last_node = layer.nodes[-1]
            if np.isclose(factor, 1):
                editor.replace_op(last_node, "Gelu", layer.inputs, approximate=approximation)
            else:
                gelu = editor.add_node(last_node, "Gelu", layer.inputs, approximate=approximation)
                editor.replace_op(last_node, "Mul", [gelu, editor.add_constant("gelu_factor", factor, np.float32)])
    return editor.build_graph()


def _is_gelu_formula(layer: FusedLayer) -> bool:
    return layer.op == "Gelu" and layer.stage == "device" and len(layer.nodes) > 1


def _match_gelu(graph: Graph, layer: FusedLayer) -> tuple[str, float] | None:
    """Return `approximate` and `factor` such that `layer` equals factor * Gelu(x) on [-6, 6], if there are any."""
    (source,) = layer.inputs
    formula = graph.extract_subgraph([source], [layer.output])
    shape = graph.get_shape(source)
    size = graph.get_size(source)
    points = np.linspace(-6, 6, 64, dtype=np.float32)
    batches = [np.resize(points[start:], shape) for start in range(0, len(points), size)]

    def evaluate(subgraph: Graph) -> np.ndarray:
        runner = OrtGraphRunner(subgraph)
        return np.stack([runner({source: batch})[layer.output] for batch in batches])

    expected = evaluate(formula)
    for approximation in ("none", "tanh"):
        editor = GraphEditor(formula)
        editor.replace_op(layer.nodes[-1], "Gelu", [source], approximate=approximation)
        gelu = evaluate(editor.build_graph())
        factor = float(expected.flat[gelu.argmax()] / gelu.max())
        if np.allclose(factor * gelu, expected, rtol=0, atol=abs(factor) * _GELU_TOLERANCE):
            return approximation, factor
    return None
