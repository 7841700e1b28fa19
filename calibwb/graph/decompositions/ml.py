"""The ai.onnx.ml ops of scikit-learn pipelines that are tensor arithmetic, as ONNX Runtime computes them."""

import numpy as np
import onnx

from calibwb.graph.decompositions.builder import ML, NodeBuilder, register_decomposition, require_variant

# Added to a norm, so that a row of zeros stays zero.
_NORM_EPSILON = 1e-30


def _cast_to_float(builder: NodeBuilder, x: str) -> str:
    return x if builder.graph.is_float(x) else builder.add("Cast", x, to=onnx.TensorProto.FLOAT)


@register_decomposition(ML, "Scaler")
def decompose_scaler(builder: NodeBuilder, x: str) -> str:
    # The features are on axis 1.
    shape = [-1, *[1] * (len(builder.get_shape(x)) - 2)]
    centered = builder.add("Sub", _cast_to_float(builder, x), np.reshape(builder.attrs["offset"], shape))
    return builder.add("Mul", centered, np.reshape(builder.attrs["scale"], shape))


@register_decomposition(ML, "Normalizer")
def decompose_normalizer(builder: NodeBuilder, x: str) -> str:
    x = _cast_to_float(builder, x)
    norm = builder.attrs.get("norm", "MAX")
    if norm == "MAX":
        maximum = builder.add_reduction("ReduceMax", x, [-1])
        return builder.add("Div", x, builder.add("Where", builder.add("Equal", maximum, 0.0), 1.0, maximum))
    if norm == "L1":
        divisor = builder.add_reduction("ReduceSum", builder.add("Abs", x), [-1])
    else:
        divisor = builder.add("Sqrt", builder.add_reduction("ReduceSum", builder.add("Mul", x, x), [-1]))
    return builder.add("Div", x, builder.add("Add", divisor, _NORM_EPSILON))


@register_decomposition(ML, "Imputer")
def decompose_imputer(builder: NodeBuilder, x: str) -> str:
    require_variant(len(builder.get_shape(x)) <= 2, "its input has more than two dimensions")
    kind = "float" if builder.graph.is_float(x) else "int64"
    missing = builder.attrs.get(f"replaced_value_{kind}", builder.graph.get_dtype(x).type(0))
    is_missing = builder.add("IsNaN", x) if np.isnan(missing) else builder.add("Equal", x, missing)
    return builder.add("Where", is_missing, builder.attrs[f"imputed_value_{kind}s"], x)


@register_decomposition(ML, "Binarizer")
def decompose_binarizer(builder: NodeBuilder, x: str) -> str:
    require_variant(builder.graph.is_float(x), "its input is not float")
    is_above = builder.add("Greater", x, builder.attrs.get("threshold", 0.0))
    return builder.add("Cast", is_above, to=onnx.TensorProto.FLOAT)


@register_decomposition(ML, "ArrayFeatureExtractor")
def decompose_feature_extractor(builder: NodeBuilder, x: str, indices: str) -> str:
    selected = builder.add("Gather", x, builder.add("Reshape", indices, [-1]), axis=-1)
    return builder.add("Unsqueeze", selected, [0]) if len(builder.get_shape(x)) == 1 else selected


@register_decomposition(ML, "ZipMap")
def decompose_zip_map(builder: NodeBuilder, scores: str) -> str:
    """No compiler returns maps, so the output becomes the tensor of scores, in the order of the class labels."""
    return scores


@register_decomposition(ML, "LinearRegressor")
def decompose_linear_regressor(builder: NodeBuilder, x: str) -> str:
    target_count = builder.attrs.get("targets", 1)
    return _add_post_transform(builder, _add_linear(builder, x, target_count), target_count)


@register_decomposition(ML, "LinearClassifier")
def decompose_linear_classifier(builder: NodeBuilder, x: str) -> list[str]:
    names = builder.attrs.get("classlabels_strings")
    labels = np.array([name.decode() for name in names], object) if names else builder.attrs["classlabels_ints"]
    score_count = len(builder.attrs["intercepts"])
    scores = _add_linear(builder, x, score_count)
    transformed = _add_post_transform(builder, scores, score_count)
    if score_count > 1:
        indices = builder.add("ArgMax", scores, axis=1, keepdims=0)
    else:
        require_variant(len(labels) == 2, "it has one score and not two class labels")
        is_positive = builder.add("Greater", builder.add("Reshape", scores, [-1]), 0.0)
        indices = builder.add("Cast", is_positive, to=onnx.TensorProto.INT64)
        positive = builder.add("Sigmoid", scores) if builder.attrs.get("post_transform") == "LOGISTIC" else scores
        transformed = builder.add("Concat", builder.add("Sub", 1.0, positive), positive, axis=1)
    return [builder.add("Gather", labels, indices), transformed]


def _add_linear(builder: NodeBuilder, x: str, output_count: int) -> str:
    weight = builder.add_constant("coefficients", np.reshape(builder.attrs["coefficients"], (output_count, -1)))
    intercepts = builder.attrs.get("intercepts", [])
    bias = builder.add_constant("intercepts", intercepts if len(intercepts) == output_count else np.zeros(output_count))
    rows = _cast_to_float(builder, x)
    if len(builder.get_shape(x)) == 1:
        rows = builder.add("Unsqueeze", rows, [0])
    return builder.add("Gemm", rows, weight, bias, transB=1)


def _add_post_transform(builder: NodeBuilder, scores: str, score_count: int) -> str:
    transform = builder.attrs.get("post_transform", "NONE")
    require_variant(transform in ("NONE", "LOGISTIC", "SOFTMAX"), f"its post_transform is {transform}")
    # ONNX Runtime leaves a single score as it is.
    if transform == "NONE" or score_count == 1:
        return scores
    return builder.add("Sigmoid", scores) if transform == "LOGISTIC" else builder.add("Softmax", scores, axis=1)
