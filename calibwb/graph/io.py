"""Read and write ONNX files, and the graphs that a study stores."""

import logging
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnx.inliner
from onnx import external_data_helper, helper, numpy_helper

from calibwb.common.atomic_io import write_file_atomically
from calibwb.common.errors import InputError, wrap_as_input_error
from calibwb.graph import serde
from calibwb.graph.editor import sort_topologically
from calibwb.graph.ir import Arrays, Graph, iterate_nested_graphs

logger = logging.getLogger(__name__)


_NON_FP32_FLOAT_TYPES = (onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16, onnx.TensorProto.DOUBLE)
_MAX_EMBEDDED_WEIGHT_BYTES = 1_800_000_000
_ALIGNMENT_BYTES = 4096


def read_model(path: Path) -> Graph:
    """Read an ONNX file, convert its floats to float32 and inline its local functions."""
    if not path.is_file():
        raise InputError(f"The model {path} is not a file. Give the path of an .onnx file.")
    with wrap_as_input_error(f"{path} is corrupt, truncated or not an ONNX file", "Export or copy it again."):
        model = onnx.load(path, format="protobuf", load_external_data=False)
        if not model.graph.node or not model.graph.output or not model.opset_import:
            raise ValueError("it has no nodes, outputs or opset")
        has_float16 = any(map(_uses_float16, iterate_nested_graphs(model.graph)))
        constants = {tensor.name: _load_initializer(tensor, path) for tensor in model.graph.initializer}
        model.graph.ClearField("initializer")
        if model.functions:
            model = onnx.inliner.inline_local_functions(model)
        inputs = [value for value in model.graph.input if value.name not in constants]
        signature = onnx.GraphProto(input=inputs, output=model.graph.output)
        for scope in iterate_nested_graphs(model.graph):
            _convert_to_float32(scope, path)
        graph = serde.deserialize_graph(model, constants)
        defined = {*graph.inputs, *constants, *graph.producers}
        for name in (*graph.outputs, *(name for node in graph.nodes for name in node.dependencies)):
            if name not in defined:
                raise ValueError(f"nothing produces the tensor '{name}'")
    logger.info("Read %s: %d nodes, opsets %s", path, len(graph.nodes), graph.opsets)
    used_domains = {inner.domain for scope in iterate_nested_graphs(model.graph) for inner in scope.node}
    opsets = {"": 13} | {
        domain: version for domain, version in graph.opsets.items() if not domain or domain in used_domains
    }
    return replace(
        graph,
        nodes=sort_topologically(graph.nodes),
        opsets=opsets,
        signature=signature,
        converted_from_float16=has_float16,
    )


def write_model(graph: Graph, path: Path) -> None:
    """Write an ONNX file. The weights go to `NAME.data` only if they approach protobuf's 2 GB limit."""
    model, weights = serde.serialize_without_weights(graph)
    with write_file_atomically(path) as temporary:
        if sum(array.nbytes for array in weights.values()) > _MAX_EMBEDDED_WEIGHT_BYTES:
            _write_external_data(model, weights, temporary.with_name(f"{path.name}.data"))
            weights = {}
        with temporary.open("wb") as file:
            file.write(model.SerializeToString())
            # Concatenated messages parse as their merge, so only one weight is ever copied at a time.
            for name, array in weights.items():
                fragment = onnx.ModelProto()
                element_type = helper.np_dtype_to_tensor_dtype(array.dtype)
                fragment.graph.initializer.add(
                    name=name, dims=array.shape, data_type=element_type, raw_data=array.tobytes()
                )
                file.write(fragment.SerializeToString())


def store_graph(graph: Graph, directory: Path) -> None:
    """Store `graph` in the new `directory`, with its types, scopes, stages and original signature."""
    directory.mkdir()
    model, weights = serde.serialize_without_weights(graph, annotate=True)
    model.graph.value_info.extend(serde.make_value_infos(graph, graph.producers))
    shape_nodes = [serde.serialize_node(node, annotate=True) for node in graph.folded_shape_nodes]
    signature = helper.make_graph(shape_nodes, "signature", graph.signature.input, graph.signature.output)
    _write_external_data(model, weights, directory / "weights.bin")
    (directory / "graph.onnx").write_bytes(model.SerializeToString())
    (directory / "signature.pb").write_bytes(signature.SerializeToString())


def load_graph(directory: Path) -> Graph:
    """Load the result of `store_graph`. The weights are memory-mapped."""
    with wrap_as_input_error(
        f"The model in {directory} is damaged", "Restore the study from a copy, or collect it again."
    ):
        model = onnx.load(directory / "graph.onnx", load_external_data=False)
        external = [tensor for tensor in model.graph.initializer if external_data_helper.uses_external_data(tensor)]
        data = np.memmap(directory / "weights.bin", mode="c") if external else b""
        weights = {}
        for tensor in external:
            info = external_data_helper.ExternalDataInfo(tensor)
            dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
            weights[tensor.name] = np.ndarray(tuple(tensor.dims), dtype, data, info.offset or 0)
        signature = onnx.GraphProto.FromString((directory / "signature.pb").read_bytes())
        shape_nodes = [serde.deserialize_node(node) for node in signature.node]
        return replace(serde.deserialize_graph(model, weights), signature=signature, folded_shape_nodes=shape_nodes)


def _write_external_data(model: onnx.ModelProto, weights: Arrays, path: Path) -> None:
    with path.open("wb") as file:
        for name, array in weights.items():
            file.write(bytes(-file.tell() % _ALIGNMENT_BYTES))
            element_type = helper.np_dtype_to_tensor_dtype(array.dtype)
            tensor = model.graph.initializer.add(name=name, dims=array.shape, data_type=element_type)
            tensor.data_location = onnx.TensorProto.EXTERNAL
            for key, value in (("location", path.name), ("offset", file.tell()), ("length", array.nbytes)):
                tensor.external_data.add(key=key, value=str(value))
            file.write(np.ascontiguousarray(array).data)


def _load_initializer(tensor: onnx.TensorProto, model_path: Path) -> np.ndarray:
    if external_data_helper.uses_external_data(tensor):
        location = external_data_helper.ExternalDataInfo(tensor).location
        advice = "It must be a complete regular file inside the model's directory."
        with wrap_as_input_error(f"{model_path} keeps weights in '{location}', which cannot be read", advice):
            # Load into a copy, because `to_array` stores the external bytes in the message.
            detached = onnx.TensorProto.FromString(tensor.SerializeToString())
            array = numpy_helper.to_array(detached, str(model_path.parent))
    else:
        array = numpy_helper.to_array(tensor)
    if tensor.data_type not in _NON_FP32_FLOAT_TYPES:
        return array
    with np.errstate(over="ignore"):
        return array.astype(np.float32)


def _uses_float16(scope: onnx.GraphProto) -> bool:
    attributes = [attribute for node in scope.node for attribute in node.attribute]
    element_types = {tensor.data_type for tensor in scope.initializer}
    element_types.update(attribute.i for attribute in attributes if attribute.name in ("to", "dtype"))
    element_types.update(value.type.tensor_type.elem_type for value in (*scope.input, *scope.output))
    return not element_types.isdisjoint((onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16))


def _convert_to_float32(scope: onnx.GraphProto, model_path: Path) -> None:
    """Convert the float tensors, casts and value types of `scope` in place, and embed its external tensors."""
    attributes = [attribute for node in scope.node for attribute in node.attribute]
    for tensor in (*scope.initializer, *(attribute.t for attribute in attributes if attribute.HasField("t"))):
        if tensor.data_type in _NON_FP32_FLOAT_TYPES or external_data_helper.uses_external_data(tensor):
            tensor.CopyFrom(numpy_helper.from_array(_load_initializer(tensor, model_path), tensor.name))
    for attribute in attributes:
        if attribute.name in ("to", "dtype") and attribute.i in _NON_FP32_FLOAT_TYPES:
            attribute.i = onnx.TensorProto.FLOAT
    for value in (*scope.input, *scope.output, *scope.value_info):
        if value.type.tensor_type.elem_type in _NON_FP32_FLOAT_TYPES:
            value.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
