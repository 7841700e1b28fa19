"""Softmax and normalization ops."""

import torch
from torch import Tensor
from torch.nn import functional

from calibwb.engine.ops.registry import get_batched_axis, register_op, require_supported

_SIMD_WIDTH = 16


@register_op("Softmax")
def softmax(x: Tensor, *, axis: int = -1) -> Tensor:
    dim = get_batched_axis(x, axis)
    if x.is_cpu and dim == x.ndim - 1 and 0 < x.shape[-1] < _SIMD_WIDTH:
        # For rows shorter than a SIMD register, vectorizing across rows is six times as fast.
        return torch.softmax(x.reshape(-1, x.shape[-1]).t(), 0).t().contiguous().view(x.shape)
    return torch.softmax(x, dim)


@register_op("LogSoftmax")
def log_softmax(x: Tensor, *, axis: int = -1) -> Tensor:
    return torch.log_softmax(x, get_batched_axis(x, axis))


@register_op("LayerNormalization", weights=(1, 2))
def layer_norm(
    x: Tensor, scale: Tensor, bias: Tensor | None = None, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    shape = x.shape[get_batched_axis(x, axis) :]
    require_supported(scale.shape == shape and (bias is None or bias.shape == shape))
    return functional.layer_norm(x, shape, scale, bias, epsilon)


@register_op("RMSNormalization", weights=(1,))
def rms_norm(x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> Tensor:
    return functional.rms_norm(x, x.shape[get_batched_axis(x, axis) :], eps=epsilon) * scale


@register_op("BatchNormalization", weights=(1, 2, 3, 4))
def batch_norm(
    x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, *, epsilon: float = 1e-5, **attrs: float
) -> Tensor:
    require_supported(not attrs.get("training_mode"))
    return functional.batch_norm(x.flatten(0, 1), mean, variance, scale, bias, eps=epsilon).reshape(x.shape)


@register_op("InstanceNormalization", weights=(1, 2))
def instance_norm(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    return group_norm(x, scale, bias, num_groups=x.shape[2], epsilon=epsilon)


@register_op("GroupNormalization", weights=(1, 2))
def group_norm(
    x: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    # Before opset 21 the scale is per group.
    scale, bias = (vector.repeat_interleave(x.shape[2] // len(vector)) for vector in (scale, bias))
    return torch.group_norm(x.flatten(0, 1).contiguous(), num_groups, scale, bias, epsilon).reshape(x.shape)


@register_op("LpNormalization")
def lp_norm(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    return functional.normalize(x, p, get_batched_axis(x, axis), eps=1e-30)
