"""Find learned weights on the device that a plan leaves in float."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import onnx

from calibwb.common.findings import Finding, create_finding
from calibwb.common.formatting import format_name_list
from calibwb.graph import op_traits, serde
from calibwb.graph.fusion import FusedLayer
from calibwb.graph.ir import Graph, Node, Shape
from calibwb.quantization import float_exclusions
from calibwb.quantization.plan import QuantizationPlan

FLOAT_WEIGHTS = "float-weights"

# For each standard op that multiplies by learned values, the indices of the inputs that can hold them.
_WEIGHT_INPUTS: dict[str, Sequence[int]] = {
    **dict.fromkeys(("Conv", "ConvTranspose", "DeformConv", "CausalConvWithState", "GroupedMatMul"), (1,)),
    **dict.fromkeys(("MatMul", "Gemm"), (0, 1)),
    **dict.fromkeys(op_traits.RECURRENT, (1, 2)),
    "Einsum": range(32),
}
# Non-standard ops whose constants are feature statistics, lookup tables, masks or rotary caches.
_WEIGHT_FREE_OPS = frozenset(
    {"Scaler", "Imputer", "LabelEncoder", "RotaryEmbedding", "GroupQueryAttention", "MultiHeadAttention", "GridSample"}
)


def find_float_weights(graph: Graph, layers: Sequence[FusedLayer], plan: QuantizationPlan) -> list[Finding]:
    """Return one error finding if `plan` leaves learned weights on the device in float, else an empty list.

    Layers that the user overrode to float are exempt. Biases, normalization gains and the embedding tables of
    targets that quantize only products are not counted as weights.
    """
    shapes = {
        name: array.shape
        for name, array in graph.constants.items()
        if array.dtype.kind == "f" and name not in plan.constants
    }
    # A subgraph reads an outer constant in float even if another consumer quantizes it.
    outer_shapes = {name: array.shape for name, array in graph.constants.items() if array.dtype.kind == "f"}
    weights_by_layer = {}
    for layer in layers:
        if layer.stage != "device" or any(
            plan.floats.get(name) == float_exclusions.OVERRIDDEN for name in layer.outputs
        ):
            continue
        names = [name for node in layer.nodes for name in _find_node_weights(node, shapes)]
        names += [name for node in layer.nodes for name in _find_subgraph_weights(node, outer_shapes)]
        if names:
            weights_by_layer[layer.name] = (
                f"{layer.name} ({layer.op}: {format_name_list(list(dict.fromkeys(names)), 2)})"
            )
    if not weights_by_layer:
        return []
    message = (
        f"{len(weights_by_layer)} layer(s) keep learned weights in float, so the simulation is no evidence for an "
        f"integer model: {format_name_list(list(weights_by_layer.values()))}."
    )
    fix = (
        "Export the model with finite weights in standard ONNX ops outside If, Loop and Scan, and collect it again. "
        "If your compiler also runs these layers in float, declare that with `overrides=['LAYER=float']`."
    )
    return [create_finding("error", FLOAT_WEIGHTS, next(iter(weights_by_layer)), message, fix)]


def _find_node_weights(node: Node, shapes: Mapping[str, Shape]) -> Iterator[str]:
    """Yield the node's weight inputs among the constants in `shapes`, and its attributes that hold weights."""
    if not node.domain:
        operands = (node.get_input(index) for index in _WEIGHT_INPUTS.get(node.op, ()))
        yield from (name for name in operands if name in shapes and _count_non_singleton_axes(shapes[name]))
    elif node.op not in _WEIGHT_FREE_OPS:
        yield from (name for name in node.inputs if name in shapes and _count_non_singleton_axes(shapes[name]) > 1)
        yield from (key for key, value in node.attrs.items() if key != "activation_params" and _is_float_data(value))


def _find_subgraph_weights(node: Node, outer_shapes: Mapping[str, Shape]) -> Iterator[str]:
    """Yield the weights inside the node's subgraphs, following constants through casts and data movement."""
    for body in node.subgraphs:
        shapes = dict(outer_shapes)
        shapes.update((tensor.name, tuple(tensor.dims)) for tensor in body.initializer if _is_float_data(tensor))
        # Loop and Scan pass their inputs to the body by position.
        for outer_name, value in zip(node.inputs, body.input, strict=False):
            if outer_name in outer_shapes:
                shapes[value.name] = outer_shapes[outer_name]
        for inner in map(serde.deserialize_node, body.node):
            yield from _find_node_weights(inner, shapes)
            yield from _find_subgraph_weights(inner, shapes)
            from_constants = bool(inner.inputs) and all(name in shapes for name in inner.inputs)
            if inner.op == "Constant" and _is_float_data(inner.attrs.get("value")):
                shapes[inner.output] = tuple(inner.attrs["value"].dims)
            elif inner.get_input(0) in shapes and (from_constants or inner.op in op_traits.MOVEMENT):
                shapes.update(dict.fromkeys(inner.outputs, shapes[inner.get_input(0)]))


def _count_non_singleton_axes(shape: Shape) -> int:
    return sum(size > 1 for size in shape)


def _is_float_data(value: object) -> bool:
    if isinstance(value, onnx.TensorProto):
        return np.issubdtype(onnx.helper.tensor_dtype_to_np_dtype(value.data_type), np.floating)
    return isinstance(value, list) and len(value) > 1 and isinstance(value[0], float)
