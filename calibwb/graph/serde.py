"""Conversion between a Graph and ONNX's protobuf messages."""

import ast
from collections.abc import Collection
from typing import Any, cast

import numpy as np
import onnx
from onnx import helper, numpy_helper

from calibwb.graph.ir import Arrays, Graph, Node, Stage, TensorType

# Larger constants are weights. Shape inference never reads their values, so they are kept outside the proto.
MAX_INLINE_ELEMENTS = 1024
_SCOPE_KEY = "calibwb.scope"
_STAGE_KEY = "calibwb.stage"
_TORCH_SCOPES_KEY = "pkg.torch.onnx.name_scopes"


def deserialize_node(proto: onnx.NodeProto) -> Node:
    metadata = {entry.key: entry.value for entry in proto.metadata_props}
    return Node(
        op=proto.op_type,
        inputs=tuple(proto.input),
        outputs=tuple(proto.output),
        attrs={attribute.name: _deserialize_attribute(attribute) for attribute in proto.attribute},
        name=proto.name,
        domain="" if proto.domain == "ai.onnx" else proto.domain,
        scope=metadata.get(_SCOPE_KEY) or _parse_module_path(proto.name, metadata.get(_TORCH_SCOPES_KEY)),
        stage=cast(Stage, metadata.get(_STAGE_KEY, "device")),
    )


def serialize_node(node: Node, annotate: bool = False) -> onnx.NodeProto:
    """Convert `node` to a proto. `annotate` stores its scope and stage as metadata."""
    proto = helper.make_node(
        node.op, node.inputs, node.outputs, name=node.name if annotate else node.path, domain=node.domain or None
    )
    for key, value in node.attrs.items():
        attribute_type = onnx.AttributeProto.INTS if isinstance(value, list) and not value else None
        proto.attribute.append(helper.make_attribute(key, value, attr_type=attribute_type))
    if annotate:
        helper.set_metadata_props(proto, {_SCOPE_KEY: node.scope, _STAGE_KEY: node.stage})
    return proto


def deserialize_graph(model: onnx.ModelProto, constants: Arrays) -> Graph:
    """Convert `model` to a graph with `constants`. Other initializers are read from the proto."""
    proto = model.graph
    initializers = {
        tensor.name: numpy_helper.to_array(tensor) for tensor in proto.initializer if tensor.name not in constants
    }
    constants = constants | initializers
    declared = (*proto.value_info, *proto.output, *proto.input)
    return Graph(
        nodes=[deserialize_node(node) for node in proto.node],
        inputs=[value.name for value in proto.input if value.name not in constants],
        outputs=[value.name for value in proto.output],
        constants=constants,
        types={value.name: TensorType.from_proto(_copy_message(value.type)) for value in declared},
        opsets={"" if entry.domain == "ai.onnx" else entry.domain: entry.version for entry in model.opset_import},
    )


def serialize_without_weights(graph: Graph, annotate: bool = False) -> tuple[onnx.ModelProto, Arrays]:
    """Return the model without its weights, and the weights, so that the proto stays below protobuf's 2 GB limit."""
    consumed = {
        name for node in (*graph.nodes, *(graph.folded_shape_nodes if annotate else ())) for name in node.dependencies
    }
    consumed.update(graph.outputs)
    used = {name: array for name, array in graph.constants.items() if name in consumed}
    weights = {
        name: array for name, array in used.items() if array.size > MAX_INLINE_ELEMENTS and array.dtype != object
    }
    proto = helper.make_graph(
        [serialize_node(node, annotate) for node in graph.nodes],
        "main",
        make_value_infos(graph, graph.inputs),
        make_value_infos(graph, graph.outputs),
        [numpy_helper.from_array(array, name) for name, array in used.items() if name not in weights],
    )
    return make_model(proto, graph.opsets), weights


def serialize_with_weight_inputs(graph: Graph) -> tuple[onnx.ModelProto, Arrays]:
    """Return a valid model that declares its weights as additional inputs, and the weights."""
    model, weights = serialize_without_weights(graph)
    model.graph.input.extend(make_value_infos(graph, weights))
    return model, weights


def make_value_infos(graph: Graph, names: Collection[str]) -> list[onnx.ValueInfoProto]:
    return [helper.make_value_info(name, graph.get_type(name).proto) for name in names]


def make_model(proto: onnx.GraphProto, opsets: dict[str, int]) -> onnx.ModelProto:
    """Create a model at the oldest IR version that `opsets` allow, because vendors' parsers reject newer ones."""
    imports = [helper.make_opsetid(domain, version) for domain, version in opsets.items()]
    version = max(helper.find_min_ir_version_for(imports, ignore_unknown=True), 4)
    return helper.make_model(proto, opset_imports=imports, ir_version=version, producer_name="calibwb")


def get_constant_value(node: Node) -> np.ndarray | None:
    """Return the value of a Constant node, or None if it is sparse or a string attribute."""
    dtypes = {"value_float": np.float32, "value_floats": np.float32, "value_int": np.int64, "value_ints": np.int64}
    ((key, value),) = node.attrs.items()
    if key == "value":
        return numpy_helper.to_array(value)
    return np.array(value, dtypes[key]) if key in dtypes else None


def _deserialize_attribute(attribute: onnx.AttributeProto) -> Any:
    value = helper.get_attribute_value(attribute)
    if isinstance(value, onnx.GraphProto | onnx.TensorProto):
        return _copy_message(value)
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _copy_message(message: Any) -> Any:
    """Copy `message`, because a reference to any part of a parsed model keeps all its weights in memory."""
    copy = type(message)()
    copy.CopyFrom(message)
    return copy


def _parse_module_path(node_name: str, torch_scopes: str | None) -> str:
    if torch_scopes:
        try:
            return str(ast.literal_eval(torch_scopes)[-2])
        except (ValueError, SyntaxError, IndexError, TypeError, KeyError):
            return ""
    # The TorchScript exporter names nodes /layer1/layer1.0/conv1/Conv.
    parts = node_name.split("/")[1:-1] if node_name.startswith("/") else []
    modules = [
        part for part, next_part in zip(parts, [*parts[1:], ""], strict=False) if not next_part.startswith(f"{part}.")
    ]
    return ".".join(modules)
