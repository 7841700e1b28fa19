"""The sliding-window geometry, padding and memory layout that convolutions and pooling share."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.nn import functional


def get_window_geometry(
    shape: Sequence[int], kernel: Sequence[int], attrs: dict[str, Any]
) -> tuple[list[int], list[int], list[int], list[int]]:
    """Return a sliding window's strides, dilations, and padding at the beginning and end of each spatial axis."""
    rank = len(kernel)
    mode = attrs.get("auto_pad", "NOTSET")
    strides = attrs.get("strides") or [1] * rank
    dilations = attrs.get("dilations") or [1] * rank
    if not mode.startswith("SAME"):
        pads = attrs.get("pads") or [0] * 2 * rank
        return strides, dilations, pads[:rank], pads[rank:]
    total_pads = [
        max((math.ceil(size / stride) - 1) * stride + (width - 1) * dilation + 1 - size, 0)
        for size, width, stride, dilation in zip(shape[-rank:], kernel, strides, dilations, strict=True)
    ]
    smaller_pads = [total // 2 for total in total_pads]
    larger_pads = [total - total // 2 for total in total_pads]
    if mode == "SAME_UPPER":
        return strides, dilations, smaller_pads, larger_pads
    return strides, dilations, larger_pads, smaller_pads


def pad_input(x: Tensor, pads_begin: Sequence[int], pads_end: Sequence[int], value: float = 0) -> Tensor:
    """Pad the last axes of `x` with `value`."""
    pads = [pad for pair in zip(pads_begin[::-1], pads_end[::-1], strict=True) for pad in pair]
    return functional.pad(x, pads, value=value) if any(pads) else x


def extract_patches(x: Tensor, kernel: Sequence[int], attrs: dict[str, Any]) -> Tensor:
    """Return a convolution's input patches (im2col) as [samples, N, positions..., channels, kernel...]."""
    strides, dilations, pads_begin, pads_end = get_window_geometry(x.shape, kernel, attrs)
    x = pad_input(x, pads_begin, pads_end)
    for axis, (width, stride, dilation) in enumerate(zip(kernel, strides, dilations, strict=True), 3):
        x = x.unfold(axis, (width - 1) * dilation + 1, stride)[..., ::dilation]
    return x.movedim(2, 2 + len(kernel))


def to_channels_last(images: Tensor) -> Tensor:
    """Convert to channels-last. `Tensor.contiguous` keeps a size-1 batch's stride, which selects slow kernels."""
    pixels = images.movedim(1, -1)
    return pixels.reshape(-1).view(pixels.shape).movedim(-1, 1)
