"""Infer the types and shapes of a node's outputs."""

import logging
from collections.abc import Hashable
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from calibwb.common.errors import InputError, wrap_as_input_error
from calibwb.graph import op_traits, ort_runner, serde
from calibwb.graph.ir import Arrays, Graph, Node, TensorType

logger = logging.getLogger(__name__)

# The mean and standard deviation of the float inputs in each trial run.
_TRIAL_DISTRIBUTIONS = ((0, 0), (0, 1), (3, 5))
# The output type of these ops does not depend on the values of their inputs, so equal nodes share one inference.
_SIGNATURE_TYPED_OPS = op_traits.ELEMENTWISE | {"Conv", "DequantizeLinear", "Gemm", "MatMul", "QuantizeLinear"}

_types_by_signature: dict[Hashable, TensorType] = {}


def infer_output_types(graph: Graph, node: Node) -> dict[str, TensorType]:
    """Return the types of a node's outputs. A shape that static inference lacks is measured by running the node."""
    signature = _get_signature(graph, node)
    if signature in _types_by_signature:
        return {node.output: _types_by_signature[signature]}
    types = _infer_static_types(graph, node)
    if signature and types[node.output].shape is not None:
        _types_by_signature[signature] = types[node.output]
    unknown_shape_names = [
        name for name, tensor_type in types.items() if tensor_type.dtype is not None and tensor_type.shape is None
    ]
    if names := _select_fixed_shape_outputs(graph, node, unknown_shape_names):
        types.update(_measure_types(graph, node, names))
    return types


def _get_signature(graph: Graph, node: Node) -> Hashable:
    """Return all that determines the type of the only output of `node`, or None if values or symbolic sizes may."""
    if node.domain or node.op not in _SIGNATURE_TYPED_OPS or len(node.outputs) != 1:
        return None
    if any(name not in graph.constants and graph.types[name].shape is None for name in node.dependencies):
        return None
    inputs = tuple((graph.get_dtype(name), graph.get_shape(name)) if name else None for name in node.inputs)
    return node.op, graph.opset, repr(node.attrs), inputs


def _infer_static_types(graph: Graph, node: Node) -> dict[str, TensorType]:
    """Use ONNX's inference or, for what that lacks, ONNX Runtime's."""
    types = {name: graph.get_type(name) for name in node.dependencies}
    output_names = [name for name in node.outputs if name]
    version = graph.opsets.get(node.domain, 1)
    if onnx.defs.has(node.op, version, node.domain):
        constants = {name: graph.constants[name] for name in node.dependencies if name in graph.constants}
        inferred = onnx.shape_inference.infer_node_outputs(
            onnx.defs.get_schema(node.op, version, node.domain),
            serde.serialize_node(node),
            {name: tensor_type.proto for name, tensor_type in types.items()},
            {name: numpy_helper.from_array(array) for name, array in constants.items() if array.size <= 64},
            opset_imports=[onnx.helper.make_opsetid(*entry) for entry in graph.opsets.items()],
        )
        if all(name in inferred and inferred[name].WhichOneof("value") for name in output_names):
            return {name: TensorType.from_proto(inferred[name]) for name in output_names}
    outputs = ort_runner.create_node_session(node, list(types.values()), graph.opsets).get_outputs()
    return {item.name: _parse_runtime_type(item.type, item.shape) for item in outputs}


def _parse_runtime_type(text: str, shape: list[Any]) -> TensorType:
    if not text.startswith("tensor("):
        return TensorType(None, None, onnx.TypeProto())
    element_type = onnx.TensorProto.DataType.Value(text[len("tensor(") : -1].upper())
    # ONNX Runtime reports an unknown rank as [], just as it reports a scalar.
    return TensorType.from_proto(onnx.helper.make_tensor_type_proto(element_type, shape or None))


def _select_fixed_shape_outputs(graph: Graph, node: Node, names: list[str]) -> list[str]:
    """Return those of the outputs `names` whose shapes the shapes of the node's inputs may determine."""
    dynamic_inputs = graph.get_dynamic_inputs(node)
    if not names or any(
        graph.types[name].shape is None or graph.get_dtype(name).kind not in "fiub" for name in dynamic_inputs
    ):
        return []
    if node.op == "Loop":
        # Without a constant trip count, trial inputs may never end the loop. Only loop-carried values keep a shape.
        carried = node.outputs[: len(node.inputs) - 2]
        return [name for name in names if name in carried and node.inputs[0] in graph.constants]
    has_dynamic_parameter = any(
        node.get_input(index) in dynamic_inputs for index in op_traits.STATIC_INPUT_INDICES.get(node.op, ())
    )
    # A standard op that static inference leaves open may take a size from any integer input.
    may_read_size = (
        not node.domain and node.op not in op_traits.ELEMENTWISE and not all(map(graph.is_float, dynamic_inputs))
    )
    if node.op == "If" or node.op in op_traits.DATA_DEPENDENT_SHAPE or has_dynamic_parameter or may_read_size:
        return []
    return names


def _measure_types(graph: Graph, node: Node, names: list[str]) -> dict[str, TensorType]:
    """Return the types of those outputs in `names` that have the same shape in every trial run that succeeds."""
    trials = []
    for mean, deviation in _TRIAL_DISTRIBUTIONS:
        values = graph.constants | _generate_inputs(graph, node, mean, deviation)
        try:
            with wrap_as_input_error(f"Node '{node.label}' fails on trial inputs", "That trial is skipped."):
                trials.append(ort_runner.run_node(node, values, graph.opsets))
        except InputError as error:
            logger.info("%s", error)
    fixed = [name for name in names if len(trials) > 1 and len({trial[name].shape for trial in trials}) == 1]
    return {name: TensorType.from_dtype(trials[0][name].dtype, trials[0][name].shape) for name in fixed}


def _generate_inputs(graph: Graph, node: Node, mean: float, deviation: float) -> Arrays:
    """Generate the node's variable inputs. Integers are 0 or 1, which are valid as most indices and masks."""
    generator = np.random.default_rng(0)
    inputs = {}
    for name in graph.get_dynamic_inputs(node):
        values = np.asarray(generator.normal(mean, deviation, graph.get_shape(name)))
        inputs[name] = np.asarray(values if graph.is_float(name) else values > 0, graph.get_dtype(name))
    return inputs
