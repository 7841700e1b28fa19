"""The com.microsoft ops in which ONNX Runtime's optimizer fuses products, activations and normalizations."""

from collections.abc import Sequence

import onnx

from calibwb.graph.decompositions.builder import MICROSOFT, NodeBuilder, register_decomposition, require_variant

# The epsilon that the contrib normalization ops default to.
_DEFAULT_EPSILON = 1e-12
_ACTIVATION_ATTRIBUTES = {"LeakyRelu": ("alpha",), "HardSigmoid": ("alpha", "beta")}


def _split_attributes(builder: NodeBuilder) -> tuple[str, dict[str, object]]:
    """Return the fused activation's op ('' for none), and the attributes of the product itself."""
    activation = builder.attrs.get("activation", "")
    require_variant(
        activation in ("", "HardSwish") or onnx.defs.has(activation, 13), f"'{activation}' is no standard op"
    )
    return activation, {key: value for key, value in builder.attrs.items() if not key.startswith("activation")}


@register_decomposition(MICROSOFT, "FusedConv")
def decompose_fused_conv(builder: NodeBuilder, x: str, weight: str, bias: str = "", residual: str = "") -> str:
    activation, attrs = _split_attributes(builder)
    y = builder.add_bias(builder.add("Conv", *filter(None, (x, weight, bias)), **attrs), residual)
    parameters: Sequence[float] = builder.attrs.get("activation_params", ())
    if activation == "Clip":
        return builder.add("Clip", y, *parameters)
    attrs = dict(zip(_ACTIVATION_ATTRIBUTES.get(activation, ()), parameters, strict=False))
    return builder.add(activation, y, **attrs) if activation else y


@register_decomposition(MICROSOFT, "FusedGemm")
def decompose_fused_gemm(builder: NodeBuilder, *inputs: str) -> str:
    activation, attrs = _split_attributes(builder)
    y = builder.add("Gemm", *filter(None, inputs), **attrs)
    prefix = "activation_"
    attrs = {key.removeprefix(prefix): value for key, value in builder.attrs.items() if key.startswith(prefix)}
    return builder.add(activation, y, **attrs) if activation else y


@register_decomposition(MICROSOFT, "FusedMatMul", "TransposeMatMul")
def decompose_fused_matmul(builder: NodeBuilder, a: str, b: str) -> str:
    alpha = builder.attrs.get("alpha", 1.0)
    left, right = _transpose_operand(builder, a, "A"), _transpose_operand(builder, b, "B")
    if alpha == 1:
        return builder.add("MatMul", left, right)
    if b in builder.graph.constants:
        return builder.add("MatMul", left, builder.add("Mul", right, alpha))
    return builder.add("Mul", builder.add("MatMul", left, right), alpha)


def _transpose_operand(builder: NodeBuilder, name: str, side: str) -> str:
    perm = list(range(len(builder.get_shape(name))))
    if builder.attrs.get(f"transBatch{side}") and len(perm) > 2:
        perm = [*perm[1:-1], 0, perm[-1]]
    if builder.attrs.get(f"trans{side}"):
        perm[-2:] = reversed(perm[-2:])
    return name if perm == sorted(perm) else builder.add("Transpose", name, perm=perm)


@register_decomposition(MICROSOFT, "Gelu", "BiasGelu")
def decompose_bias_gelu(builder: NodeBuilder, x: str, bias: str = "") -> str:
    return builder.add("Gelu", builder.add_bias(x, bias))


@register_decomposition(MICROSOFT, "FastGelu")
def decompose_fast_gelu(builder: NodeBuilder, x: str, bias: str = "") -> str:
    return builder.add("Gelu", builder.add_bias(x, bias), approximate="tanh")


@register_decomposition(MICROSOFT, "QuickGelu")
def decompose_quick_gelu(builder: NodeBuilder, x: str) -> str:
    alpha = builder.attrs.get("alpha", 1.702)
    return builder.add("Mul", x, builder.add("Sigmoid", x if alpha == 1 else builder.add("Mul", x, alpha)))


def _add_norm(builder: NodeBuilder, op: str, x: str, gamma: str, bias: str = "") -> str:
    epsilon = builder.attrs.get("epsilon", _DEFAULT_EPSILON)
    return builder.add(op, *filter(None, (x, gamma, bias)), axis=-1, epsilon=epsilon)


@register_decomposition(MICROSOFT, "SkipLayerNormalization")
def decompose_skip_layer_norm(
    builder: NodeBuilder, x: str, skip: str, gamma: str, beta: str = "", bias: str = ""
) -> list[str]:
    # The bias comes first, so that it joins the MatMul that produced `x`.
    residual_sum = builder.add("Add", builder.add_bias(x, bias), skip)
    return [_add_norm(builder, "LayerNormalization", residual_sum, gamma, beta), "", "", residual_sum]


@register_decomposition(MICROSOFT, "SkipSimplifiedLayerNormalization")
def decompose_skip_rms_norm(builder: NodeBuilder, x: str, skip: str, gamma: str, bias: str = "") -> list[str]:
    residual_sum = builder.add("Add", builder.add_bias(x, bias), skip)
    return [_add_norm(builder, "RMSNormalization", residual_sum, gamma), "", "", residual_sum]


@register_decomposition(MICROSOFT, "EmbedLayerNormalization")
def decompose_embed_layer_norm(
    builder: NodeBuilder,
    input_ids: str,
    segment_ids: str,
    word_table: str,
    position_table: str,
    segment_table: str,
    gamma: str,
    beta: str,
    mask: str = "",
    position_ids: str = "",
) -> list[str]:
    words = builder.add("Gather", word_table, input_ids)
    position_ids = position_ids or builder.add("Range", 0, builder.add_size(input_ids, 1), 1)
    embedding_sum = builder.add("Add", words, builder.add("Gather", position_table, position_ids))
    if segment_ids:
        embedding_sum = builder.add("Add", embedding_sum, builder.add("Gather", segment_table, segment_ids))
    mask = mask or builder.add("Sub", input_ids, input_ids)
    token_counts = builder.add_reduction("ReduceSum", mask, [1], keepdims=0)
    return [_add_norm(builder, "LayerNormalization", embedding_sum, gamma, beta), token_counts, embedding_sum]
