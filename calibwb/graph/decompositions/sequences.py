"""Reads of a sequence whose elements are known, as tensor ops. A sequence carries no shape, scale or gradient."""

import onnx

from calibwb.graph.decompositions.builder import (
    NodeBuilder,
    UnsupportedVariantError,
    register_decomposition,
    require_variant,
)
from calibwb.graph.ir import Node


@register_decomposition("", "SequenceAt")
def decompose_sequence_at(builder: NodeBuilder, sequence: str, position: str) -> str:
    require_variant(position in builder.graph.constants, "its position depends on the data")
    producer = _find_producer(builder, sequence, ("SequenceConstruct", "SplitToSequence"))
    if producer.op == "SequenceConstruct":
        return producer.inputs[builder.graph.constants[position].item()]
    return _slice_element(builder, producer, position)


@register_decomposition("", "ConcatFromSequence")
def decompose_sequence_concat(builder: NodeBuilder, sequence: str) -> str:
    elements = _find_producer(builder, sequence, ("SequenceConstruct",)).inputs
    if builder.attrs.get("new_axis"):
        elements = tuple(builder.add("Unsqueeze", element, [builder.attrs["axis"]]) for element in elements)
    return builder.add("Concat", *elements, axis=builder.attrs["axis"])


def _find_producer(builder: NodeBuilder, sequence: str, expected_ops: tuple[str, ...]) -> Node:
    # `graph.producers` is cached, and the graph is still growing.
    producer = next((node for node in reversed(builder.graph.nodes) if sequence in node.outputs), None)
    if producer is None or producer.op not in expected_ops:
        raise UnsupportedVariantError(f"its sequence does not come from {' or '.join(expected_ops)}")
    return producer


def _slice_element(builder: NodeBuilder, node: Node, position: str) -> str:
    """Return one element of a SplitToSequence. Its bounds are computed by nodes, as the split may be symbolic."""
    x, split = node.inputs[0], node.get_input(1)
    axis = node.attrs.get("axis", 0)
    index = builder.add("Reshape", builder.add("Cast", position, to=onnx.TensorProto.INT64), [1])
    if not split:
        element = builder.add("Gather", x, index, axis=axis)
        return element if node.attrs.get("keepdims", 1) else builder.add("Squeeze", element, [axis])
    require_variant(split in builder.graph.constants, "its split depends on the data")
    sizes = builder.add("Cast", split, to=onnx.TensorProto.INT64)
    if builder.get_shape(split):
        end = builder.add("Gather", builder.add("CumSum", sizes, 0), index)
        return builder.add("Slice", x, builder.add("Sub", end, builder.add("Gather", sizes, index)), end, [axis])
    count = builder.add("Div", builder.add("Add", builder.add_size(x, axis), builder.add("Sub", sizes, 1)), sizes)
    start = builder.add("Mul", builder.add("Mod", index, count), sizes)
    return builder.add("Slice", x, start, builder.add("Add", start, sizes), [axis])
