"""Decompositions of standard ops, for opsets and targets that lack them."""

import math
from typing import Any

import onnx

from calibwb.graph import serde
from calibwb.graph.decompositions.builder import COMPOSITE_OPS, NodeBuilder, register_decomposition, require_variant
from calibwb.graph.editor import rename_tensors


def _add_mean(builder: NodeBuilder, x: str) -> str:
    rank = len(builder.get_shape(builder.node.inputs[0]))
    return builder.add_reduction("ReduceMean", x, list(range(builder.attrs.get("axis", -1) % rank, rank)))


# ONNX Runtime's optimizer writes SimplifiedLayerNormalization into the default domain.
@register_decomposition("", "RMSNormalization", "SimplifiedLayerNormalization")
def decompose_rms_norm(builder: NodeBuilder, x: str, gamma: str, bias: str = "") -> str:
    mean_square = _add_mean(builder, builder.add("Mul", x, x))
    rms = builder.add("Sqrt", builder.add("Add", mean_square, builder.attrs.get("epsilon", 1e-5)))
    return builder.add_bias(builder.add("Mul", builder.add("Div", x, rms), gamma), bias)


@register_decomposition("", "LayerNormalization")
def decompose_layer_norm(builder: NodeBuilder, x: str, gamma: str, bias: str = "") -> str:
    return decompose_rms_norm(builder, builder.add("Sub", x, _add_mean(builder, x)), gamma, bias)


@register_decomposition("", "Gelu")
def decompose_gelu(builder: NodeBuilder, x: str) -> str:
    if builder.attrs.get("approximate") == "tanh":
        cubic = builder.add("Add", x, builder.add("Mul", builder.add("Pow", x, 3.0), 0.044715))
        gate = builder.add("Tanh", builder.add("Mul", cubic, math.sqrt(2 / math.pi)))
    else:
        gate = builder.add("Erf", builder.add("Mul", x, math.sqrt(0.5)))
    return builder.add("Mul", builder.add("Mul", x, builder.add("Add", gate, 1.0)), 0.5)


@register_decomposition("", "HardSwish")
def decompose_hard_swish(builder: NodeBuilder, x: str) -> str:
    return builder.add("Mul", x, builder.add("HardSigmoid", x, alpha=1 / 6, beta=0.5))


@register_decomposition("", "Mish")
def decompose_mish(builder: NodeBuilder, x: str) -> str:
    return builder.add("Mul", x, builder.add("Tanh", builder.add("Softplus", x)))


@register_decomposition("", "Swish")
def decompose_swish(builder: NodeBuilder, x: str) -> str:
    return builder.add("Mul", x, builder.add("Sigmoid", builder.add("Mul", x, builder.attrs.get("alpha", 1.0))))


@register_decomposition("", "Reciprocal")
def decompose_reciprocal(builder: NodeBuilder, x: str) -> str:
    return builder.add("Div", 1.0, x)


@register_decomposition("", "Neg")
def decompose_neg(builder: NodeBuilder, x: str) -> str:
    return builder.add("Mul", x, -1.0)


@register_decomposition("", *COMPOSITE_OPS)
def expand_function_body(builder: NodeBuilder, *inputs: str) -> list[str]:
    """Inline the function body that the ONNX standard defines for the node's op."""
    graph, node = builder.graph, builder.node
    require_variant(onnx.defs.has(node.op, graph.opset), f"opset {graph.opset} lacks it")
    schema: Any = onnx.defs.get_schema(node.op, graph.opset)
    types = [graph.get_type(name).proto.SerializeToString() if name else b"" for name in inputs]
    serialized = schema.get_context_dependent_function(serde.serialize_node(node).SerializeToString(), types)
    function = onnx.FunctionProto.FromString(serialized)
    require_variant(function.node, "ONNX defines no function body for these inputs")
    names = dict.fromkeys(function.input, "") | dict(zip(function.input, inputs, strict=False))
    defaults = {key: item.default_value for key, item in schema.attributes.items() if item.default_value.name}
    attributes = defaults | {item.name: item for item in serde.serialize_node(node).attribute}
    for inner in function.node:
        for attribute in [item for item in inner.attribute if item.ref_attr_name]:
            inner.attribute.remove(attribute)
            if attribute.ref_attr_name in attributes:
                inner.attribute.append(attributes[attribute.ref_attr_name])
                inner.attribute[-1].name = attribute.name
        names.update({name: builder.names.generate_name(f"{node.output}_{name}") for name in inner.output if name})
        builder.nodes.append(rename_tensors(serde.deserialize_node(inner), names))
    return [names.get(name, "") for name in function.output]
