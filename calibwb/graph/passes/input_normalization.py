"""Standardization nodes for a model without its own. They normalize the samples and are written to host/pre.onnx."""

import numpy as np

from calibwb.graph.editor import GraphEditor
from calibwb.graph.ir import Graph, Shape, TensorType

# The variance epsilon of the scalers in TTM, PatchTST and RevIN.
SCALER_EPSILON = 1e-5


def add_scaler(editor: GraphEditor, raw: str, scaled: str, axis: int) -> tuple[str, str]:
    """Add nodes that standardize `raw` along `axis` into `scaled`. Return the mean and standard deviation tensors."""
    axes = editor.add_constant("axes", [axis], np.int64)
    count = editor.add_constant("count", (editor.types[raw].shape or ())[axis], np.float32)

    def add_mean(x: str) -> str:
        return editor.add_node(None, "Div", [editor.add_node(None, "ReduceSum", [x, axes]), count])

    mean = add_mean(raw)
    centered = editor.add_node(None, "Sub", [raw, mean])
    variance = add_mean(editor.add_node(None, "Mul", [centered, centered]))
    regularized_variance = editor.add_node(
        None, "Add", [variance, editor.add_constant("epsilon", SCALER_EPSILON, np.float32)]
    )
    deviation = editor.add_node(None, "Sqrt", [regularized_variance])
    editor.add_node(None, "Div", [centered, deviation], scaled)
    return mean, deviation


def build_statistics_graph(shape: Shape, axis: int) -> Graph:
    """Build a graph that computes the mean and standard deviation of its input 'raw' along `axis`."""
    editor = GraphEditor(
        Graph([], ["raw"], [], {}, {"raw": TensorType.from_dtype(np.dtype(np.float32), shape)}, {"": 13})
    )
    return editor.build_graph(outputs=list(add_scaler(editor, "raw", "scaled", axis)))
