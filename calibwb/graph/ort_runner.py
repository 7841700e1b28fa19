"""Run graphs, model files and single nodes in ONNX Runtime, the reference implementation."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper

from calibwb.graph import serde
from calibwb.graph.ir import Arrays, Graph, Node, TensorType


def create_session(model: onnx.ModelProto | Path, fused: bool = False, thread_count: int = 0) -> ort.InferenceSession:
    """Create a CPU session. Graph optimizations, such as Q/DQ fusion, are enabled only if `fused`.

    A `thread_count` of 0 selects one thread for each core.
    """
    options = ort.SessionOptions()
    options.intra_op_num_threads = thread_count
    options.log_severity_level = 4
    options.enable_cpu_mem_arena = False
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if not fused:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.add_session_config_entry("session.disable_prepacking", "1")
    if isinstance(model, Path):
        return ort.InferenceSession(str(model), options, providers=["CPUExecutionProvider"])
    if len(model.graph.node) == 1:
        options.intra_op_num_threads = 1
    return ort.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])


class OrtGraphRunner:
    """Runs a graph on one sample at a time, without copying its weights."""

    def __init__(self, graph: Graph) -> None:
        model, self._weights = serde.serialize_with_weight_inputs(graph)
        self._graph = graph
        self._session = create_session(model) if graph.outputs else None

    def __call__(self, sample: Arrays) -> Arrays:
        if not self._session:
            return {}
        feed = {name: np.asarray(sample[name], self._graph.get_dtype(name)) for name in self._graph.inputs}
        return dict(zip(self._graph.outputs, self._session.run(None, self._weights | feed), strict=True))


class OrtFileRunner:
    """Runs an ONNX file, casting float inputs to the precision that it declares."""

    def __init__(self, path: Path, fused: bool = False, thread_count: int = 0) -> None:
        self._session = create_session(path, fused, thread_count)

    def __call__(self, sample: Arrays) -> Arrays:
        float_dtypes = {"tensor(float16)": np.float16, "tensor(double)": np.float64}
        inputs, outputs = self._session.get_inputs(), self._session.get_outputs()
        feed = {value.name: np.asarray(sample[value.name], float_dtypes.get(value.type)) for value in inputs}
        return dict(zip((value.name for value in outputs), self._session.run(None, feed), strict=True))


def create_node_session(node: Node, types: Sequence[TensorType], opsets: dict[str, int]) -> ort.InferenceSession:
    """Create a session for one node. `types` are those of `node.dependencies`."""
    inputs = [
        helper.make_value_info(name, tensor_type.proto)
        for name, tensor_type in zip(node.dependencies, types, strict=True)
    ]
    outputs = [onnx.ValueInfoProto(name=name) for name in node.outputs if name]
    return create_session(
        serde.make_model(helper.make_graph([serde.serialize_node(node)], "node", inputs, outputs), opsets)
    )


def run_node(node: Node, values: Arrays, opsets: dict[str, int]) -> dict[str, Any]:
    """Run `node` on its inputs in `values`, and return its outputs by name."""
    feed = {name: np.asarray(values[name]) for name in node.dependencies}
    types = [TensorType.from_dtype(array.dtype, array.shape) for array in feed.values()]
    results = create_node_session(node, types, opsets).run(None, feed)
    return dict(zip((name for name in node.outputs if name), results, strict=True))
