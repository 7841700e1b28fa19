"""The com.microsoft attention ops, as projections, scaled dot products and a Softmax."""

from itertools import accumulate, pairwise

import numpy as np
import onnx

from calibwb.graph.decompositions.builder import MICROSOFT, NodeBuilder, register_decomposition, require_variant

_DEFAULT_MASK_VALUE = -10000.0


@register_decomposition(MICROSOFT, "Attention")
def decompose_attention(
    builder: NodeBuilder,
    x: str,
    weight: str,
    bias: str = "",
    mask: str = "",
    past: str = "",
    score_bias: str = "",
    past_length: str = "",
) -> list[str]:
    require_variant(
        not past_length and not builder.attrs.get("do_rotary"), "it has a shared cache or rotary embeddings"
    )
    sizes = builder.attrs.get("qkv_hidden_sizes") or [builder.get_shape(weight)[1] // 3] * 3
    weights = _slice_last_axis(builder, weight, sizes)
    biases = _slice_last_axis(builder, bias, sizes)
    query, key, value = (
        _split_heads(builder, builder.add_bias(builder.add("MatMul", x, part), part_bias), size)
        for part, part_bias, size in zip(weights, biases, sizes, strict=True)
    )
    if past:
        key = builder.add("Concat", builder.add("Gather", past, 0), key, axis=2)
        value = builder.add("Concat", builder.add("Gather", past, 1), value, axis=2)
    output = _add_attention(builder, query, key, value, sizes, mask, score_bias)
    if not any(builder.node.outputs[1:]):
        return [output]
    present = [builder.add("Unsqueeze", part, [0]) for part in (key, value)]
    return [output, builder.add("Concat", *present, axis=0)]


@register_decomposition(MICROSOFT, "MultiHeadAttention")
def decompose_multi_head_attention(
    builder: NodeBuilder,
    query: str,
    key: str = "",
    value: str = "",
    bias: str = "",
    mask: str = "",
    score_bias: str = "",
    past_key: str = "",
    past_value: str = "",
    *cache_inputs: str,
) -> list[str]:
    require_variant(key and value and not any(cache_inputs), "it has packed inputs or a shared cache")
    query_size = builder.get_shape(query)[-1]
    value_shape = builder.get_shape(value)
    # Cross attention may get its key and value already projected and split into heads.
    has_heads = len(value_shape) == 4
    sizes = [query_size, query_size, value_shape[1] * value_shape[3] if has_heads else value_shape[2]]
    query_bias, key_bias, value_bias = _slice_last_axis(builder, bias, sizes)
    query = _split_heads(builder, builder.add_bias(query, query_bias), sizes[0])
    if not has_heads:
        key = _split_heads(builder, builder.add_bias(key, key_bias), sizes[1])
        value = _split_heads(builder, builder.add_bias(value, value_bias), sizes[2])
    if past_key:
        key = builder.add("Concat", past_key, key, axis=2)
        value = builder.add("Concat", past_value, value, axis=2)
    return [_add_attention(builder, query, key, value, sizes, mask, score_bias), key, value]


def _slice_last_axis(builder: NodeBuilder, name: str, sizes: list[int]) -> list[str]:
    bounds = pairwise(accumulate(sizes, initial=0))
    return [builder.add("Slice", name, [start], [end], [-1]) if name else "" for start, end in bounds]


def _split_heads(builder: NodeBuilder, x: str, hidden_size: int) -> str:
    """Turn [batch, sequence, hidden] into [batch, heads, sequence, head size]."""
    head_count = builder.attrs["num_heads"]
    heads = builder.add("Reshape", x, [0, 0, head_count, hidden_size // head_count])
    return builder.add("Transpose", heads, perm=[0, 2, 1, 3])


def _add_attention(
    builder: NodeBuilder, query: str, key: str, value: str, sizes: list[int], mask: str, score_bias: str
) -> str:
    """Return the attention output as [batch, sequence, hidden]. `sizes` are the hidden sizes of Q, K and V."""
    scale = builder.attrs.get("scale") or (sizes[0] // builder.attrs["num_heads"]) ** -0.5
    product = builder.add("MatMul", query, builder.add("Transpose", key, perm=[0, 1, 3, 2]))
    scores = builder.add_bias(builder.add("Mul", product, scale), score_bias)
    key_count = builder.add_size(key, 2)
    key_indices = builder.add("Range", 0, key_count, 1)
    additive_mask = _build_padding_mask(builder, mask, key_indices) if mask else ""
    if builder.attrs.get("unidirectional"):
        # The queries are the last positions of the sequence of keys.
        first_query = builder.add("Sub", key_count, builder.add_size(query, 2))
        query_indices = builder.add("Unsqueeze", builder.add("Range", first_query, key_count, 1), [1])
        is_future = builder.add("Greater", key_indices, query_indices)
        additive_mask = builder.add("Where", is_future, np.finfo(np.float32).min, additive_mask or 0.0)
    probabilities = builder.add("Softmax", builder.add_bias(scores, additive_mask), axis=-1)
    context = builder.add("Transpose", builder.add("MatMul", probabilities, value), perm=[0, 2, 1, 3])
    return builder.add("Reshape", context, [0, 0, sizes[2]])


def _build_padding_mask(builder: NodeBuilder, mask: str, key_indices: str) -> str:
    """Return the mask to add to the scores, from a mask of ones and zeros or from each sequence's bounds."""
    shape = builder.get_shape(mask)
    batch_size = builder.get_shape(builder.node.inputs[0])[0]
    require_variant(len(shape) in (2, 3) or shape in ((batch_size,), (2 * batch_size,)), f"its mask has shape {shape}")
    mask = builder.add("Cast", mask, to=onnx.TensorProto.INT64)
    if len(shape) > 1:
        is_visible = builder.add("Greater", builder.add("Unsqueeze", mask, [1] if len(shape) == 3 else [1, 2]), 0)
    else:
        # One row of exclusive ends, then optionally one of inclusive starts.
        row_count = shape[0] // batch_size
        bounds = builder.add("Reshape", mask, [row_count, -1, 1, 1, 1])
        is_visible = builder.add("Less", key_indices, builder.add("Gather", bounds, 0))
        if row_count == 2:
            has_started = builder.add("GreaterOrEqual", key_indices, builder.add("Gather", bounds, 1))
            is_visible = builder.add("And", is_visible, has_started)
    return builder.add("Where", is_visible, 0.0, builder.attrs.get("mask_filter_value", _DEFAULT_MASK_VALUE))
