"""Nearest and linear Resize, one axis at a time."""

import math
from typing import Any

import torch
from torch import Tensor

from calibwb.engine.ops.registry import register_op, require_supported


@register_op("Resize")
def resize(
    x: Tensor,
    roi: list[float] | None = None,
    scales: list[float] | None = None,
    sizes: list[int] | None = None,
    *,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    **attrs: Any,
) -> Tensor:
    has_default_attrs = not attrs.get("antialias") and attrs.get("keep_aspect_ratio_policy", "stretch") == "stretch"
    require_supported(mode != "cubic" and has_default_attrs and "axes" not in attrs and x.is_floating_point())
    for dim, input_size in enumerate(x.shape[1:], start=1):
        scale = sizes[dim - 1] / input_size if sizes else (scales or [])[dim - 1]
        output_size = sizes[dim - 1] if sizes else int(input_size * scale)
        if scale == 1:
            continue
        coordinates = (
            _compute_source_coordinates(coordinate_transformation_mode, input_size, output_size, scale)
            .to(x.device)
            .clamp(0, input_size - 1)
        )
        if mode == "nearest":
            rounded = {
                "floor": coordinates.floor(),
                "ceil": coordinates.ceil(),
                "round_prefer_ceil": (coordinates + 0.5).floor(),
            }
            x = x.index_select(dim, rounded.get(nearest_mode, (coordinates - 0.5).ceil()).long())
        else:
            low, high = (x.index_select(dim, end.long()) for end in (coordinates.floor(), coordinates.ceil()))
            x = torch.lerp(low, high, coordinates.frac().reshape(-1, *[1] * (x.ndim - 1 - dim)))
    return x


def _compute_source_coordinates(mode: str, input_size: int, output_size: int, scale: float) -> Tensor:
    """Return the input coordinate of each output index, for the coordinate transformation `mode`."""
    coordinates = torch.arange(output_size, dtype=torch.float32)
    formulas = {
        "asymmetric": coordinates / scale,
        "half_pixel": (coordinates + 0.5) / scale - 0.5,
        "pytorch_half_pixel": (coordinates + 0.5) / scale - 0.5 if output_size > 1 else coordinates,
        "align_corners": coordinates * (input_size - 1) / max(output_size - 1, 1),
    }
    require_supported(mode in formulas and (mode != "align_corners" or math.isclose(input_size * scale, output_size)))
    return formulas[mode]
