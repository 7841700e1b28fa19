"""Convolutions. The sample axis is merged with the model's own batch axis."""

from typing import Any

import torch
from torch import Tensor

from calibwb.engine.ops.matmul import compute_linear_gradients
from calibwb.engine.ops.registry import register_op, require_supported
from calibwb.engine.ops.sliding_window import get_window_geometry, pad_input, to_channels_last


@register_op("Conv", weights=(1, 2))
def conv(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, group: int = 1, **attrs: Any) -> Tensor:
    strides, dilations, pads_begin, pads_end = get_window_geometry(x.shape, weight.shape[2:], attrs)
    images = x.flatten(0, 1)
    if pads_begin != pads_end:
        images = pad_input(images, pads_begin, pads_end)
        pads_begin = [0] * len(pads_begin)
    if images.ndim == 4 and images.is_cpu and images.numel() and torch.backends.mkldnn.is_available():
        y = _OneDnnConv.apply(to_channels_last(images), weight, bias, (pads_begin, strides, dilations, group))
    else:
        y = torch.convolution(images, weight, bias, strides, pads_begin, dilations, False, [0] * len(pads_begin), group)
    return y.unflatten(0, x.shape[:2])


class _OneDnnConv(torch.autograd.Function):
    """A 2-D convolution whose weights are packed once; packing costs a third of the convolution itself."""

    @staticmethod
    def forward(context: Any, images: Tensor, weight: Tensor, bias: Tensor | None, geometry: tuple[Any, ...]) -> Tensor:
        context.shape = images.shape
        context.weight = weight
        context.geometry = geometry
        context.images = images if weight.requires_grad else None
        packed = weight if weight.requires_grad else _pack_weight(weight, geometry, images.shape)
        return torch.ops.mkldnn._convolution_pointwise(images, packed, bias, *geometry, "none", [], "")

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        weight = context.weight
        padding, strides, dilations, group = context.geometry
        is_needed = context.needs_input_grad[:3]
        gradient = to_channels_last(gradients[0])
        images = context.images
        if images is None:
            images = torch.empty(context.shape, memory_format=torch.channels_last)
        if weight.shape[2:] != (1, 1) or context.geometry != ([0, 0], [1, 1], [1, 1], 1):
            arguments = strides, padding, dilations, False, [0], group, is_needed
            return *torch.ops.aten.convolution_backward(gradient, images, weight, [len(weight)], *arguments), None
        # Torch's own gradient of a 1x1 convolution takes a slow path.
        gradient_rows, rows = (x.movedim(1, -1).flatten(0, 2) for x in (gradient, images))
        to_rows, to_weight, to_bias = compute_linear_gradients(gradient_rows, rows, weight.flatten(1), is_needed)
        to_images = None if to_rows is None else to_rows.view(images.movedim(1, -1).shape).movedim(-1, 1)
        return to_images, None if to_weight is None else to_weight.view(weight.shape), to_bias, None


def _pack_weight(weight: Tensor, geometry: tuple[Any, ...], image_shape: torch.Size) -> Tensor:
    """Return `weight` in oneDNN's layout, which depends on the batch size and the thread count."""
    cache_key = image_shape[0], torch.get_num_threads()
    cached = vars(weight).get("packed")
    if not cached or cached[0] != cache_key:
        packed = torch.ops.mkldnn._reorder_convolution_weight(weight, *geometry, image_shape)
        cached = vars(weight)["packed"] = cache_key, packed
    return cached[1]


@register_op("ConvTranspose", weights=(1, 2))
def conv_transpose(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, group: int = 1, **attrs: Any) -> Tensor:
    require_supported("output_shape" not in attrs and not attrs.get("auto_pad", "").startswith("SAME"))
    strides, dilations, pads_begin, pads_end = get_window_geometry(x.shape, weight.shape[2:], attrs)
    zeros = [0] * len(strides)
    y = torch.convolution(x.flatten(0, 1), weight, None, strides, zeros, dilations, True, zeros, group)
    output_padding = attrs.get("output_padding") or zeros
    y = pad_input(
        y, [-pad for pad in pads_begin], [extra - pad for extra, pad in zip(output_padding, pads_end, strict=True)]
    )
    return (y if bias is None else y + bias.reshape(-1, *[1] * len(zeros))).unflatten(0, x.shape[:2])
