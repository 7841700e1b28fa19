"""Pooling ops. The sample axis is merged with the model's own batch axis."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from calibwb.engine.ops.registry import register_op, require_supported
from calibwb.engine.ops.sliding_window import get_window_geometry, pad_input, to_channels_last


@register_op("MaxPool")
def max_pool(x: Tensor, *, kernel_shape: list[int], ceil_mode: int = 0, **attrs: Any) -> Tensor:
    require_supported(x.is_floating_point())
    strides, dilations, pads_begin, pads_end = get_window_geometry(x.shape, kernel_shape, attrs)
    images = x.flatten(0, 1)
    if pads_begin != pads_end or any(2 * pad > width for pad, width in zip(pads_begin, kernel_shape, strict=True)):
        require_supported(not ceil_mode)
        images = pad_input(images, pads_begin, pads_end, -math.inf)
        pads_begin = [0] * len(pads_begin)
    images = to_channels_last(images) if images.ndim == 4 else images
    pool = getattr(functional, f"max_pool{len(kernel_shape)}d")
    return pool(images, kernel_shape, strides, pads_begin, dilations, bool(ceil_mode)).unflatten(0, x.shape[:2])


@register_op("AveragePool")
def average_pool(
    x: Tensor, *, kernel_shape: list[int], ceil_mode: int = 0, count_include_pad: int = 0, **attrs: Any
) -> Tensor:
    strides, dilations, pads_begin, pads_end = get_window_geometry(x.shape, kernel_shape, attrs)
    require_supported(max(dilations) == 1)
    pool = getattr(functional, f"avg_pool{len(kernel_shape)}d")
    images = x.flatten(0, 1)
    if pads_begin == pads_end and all(2 * pad <= width for pad, width in zip(pads_begin, kernel_shape, strict=True)):
        y = pool(images, kernel_shape, strides, pads_begin, bool(ceil_mode), bool(count_include_pad))
    else:
        require_supported(not ceil_mode)
        y = pool(pad_input(images, pads_begin, pads_end), kernel_shape, strides)
        if not count_include_pad:
            y = y / pool(pad_input(torch.ones_like(images[:1, :1]), pads_begin, pads_end), kernel_shape, strides)
    return y.unflatten(0, x.shape[:2])


@register_op("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return x.mean(list(range(3, x.ndim)), keepdim=True)


@register_op("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return x.amax(list(range(3, x.ndim)), keepdim=True)
