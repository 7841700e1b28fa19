"""Ops that move or select elements."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from calibwb.engine.ops.registry import broadcast_samples, get_batched_axis, register_op, require_supported


@register_op("Reshape")
def reshape(x: Tensor, shape: list[int], *, allowzero: int = 0) -> Tensor:
    sizes = [x.shape[axis + 1] if size == 0 and not allowzero else size for axis, size in enumerate(shape)]
    return x.reshape(len(x), *sizes)


@register_op("Flatten")
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    dim = get_batched_axis(x, axis)
    return x.reshape(len(x), math.prod(x.shape[1:dim]), math.prod(x.shape[dim:]))


@register_op("Squeeze")
def squeeze(x: Tensor, axes: list[int] | None = None) -> Tensor:
    return x.squeeze(list(range(1, x.ndim)) if axes is None else [get_batched_axis(x, axis) for axis in axes])


@register_op("Unsqueeze")
def unsqueeze(x: Tensor, axes: list[int] | int) -> Tensor:
    axes = axes if isinstance(axes, list) else [axes]
    rank = x.ndim - 1 + len(axes)
    for axis in sorted(axis % rank for axis in axes):
        x = x.unsqueeze(axis + 1)
    return x


@register_op("Transpose")
def transpose(x: Tensor, *, perm: list[int] | None = None) -> Tensor:
    return x.permute(0, *(axis + 1 for axis in perm or reversed(range(x.ndim - 1))))


@register_op("Concat")
def concat(*tensors: Tensor, axis: int) -> Tensor:
    parts = broadcast_samples(*tensors)
    if axis > 0 and parts[0].ndim == 5:
        # Four dimensions keep a convolution's channels-last memory order.
        return torch.cat([part.flatten(0, 1) for part in parts], axis).unflatten(0, parts[0].shape[:2])
    return torch.cat(parts, get_batched_axis(parts[0], axis))


@register_op("Split")
def split(x: Tensor, sizes: list[int] | None = None, *, axis: int = 0, num_outputs: int) -> tuple[Tensor, ...]:
    dim = get_batched_axis(x, axis)
    return tuple(x.split(sizes or math.ceil(x.shape[dim] / num_outputs), dim))


@register_op("Slice")
def slice_(
    x: Tensor, starts: list[int], ends: list[int], axes: list[int] | None = None, steps: list[int] | None = None
) -> Tensor:
    for start, end, axis, step in zip(starts, ends, axes or range(len(starts)), steps or [1] * len(ends), strict=True):
        dim = get_batched_axis(x, axis)
        selected = range(x.shape[dim])[start:end:step]
        if step > 0:
            x = x[(slice(None),) * dim + (slice(selected.start, selected.stop, step),)]
        else:
            x = x.index_select(dim, torch.tensor(selected, dtype=torch.long, device=x.device))
    return x


@register_op("Gather")
def gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    dim = get_batched_axis(x, axis)
    if indices.shape == (1,) and indices.is_cpu:
        return x.select(dim, int(indices)).contiguous()
    indices = _normalize_indices(indices, x.shape[dim])
    leading_shape, trailing_shape = x.shape[1:dim], x.shape[dim + 1 :]
    if len(indices) == 1:
        return x.index_select(dim, indices.flatten()).reshape(
            len(x), *leading_shape, *indices.shape[1:], *trailing_shape
        )
    if len(x) == 1:
        selected = x[0].index_select(dim - 1, indices.flatten())
        return selected.reshape(*leading_shape, *indices.shape, *trailing_shape).movedim(dim - 1, 0)
    return torch.cat([gather(sample[None], index[None], axis=axis) for sample, index in zip(x, indices, strict=True)])


@register_op("GatherElements")
def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    x, indices = broadcast_samples(x, indices)
    dim = get_batched_axis(x, axis)
    return x.gather(dim, _normalize_indices(indices, x.shape[dim]))


@register_op("GatherND")
def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    require_supported(batch_dims == 0)
    x, indices = broadcast_samples(x, indices)
    samples = torch.arange(len(x), device=x.device).reshape(-1, *[1] * (indices.ndim - 2))
    return x[(samples, *indices.unbind(-1))]


@register_op("Expand")
def expand(x: Tensor, shape: list[int]) -> Tensor:
    x = x.reshape(len(x), *[1] * (len(shape) + 1 - x.ndim), *x.shape[1:])
    target_shape = [1] * (x.ndim - len(shape)) + shape
    return x.expand([input_size if size == 1 else size for input_size, size in zip(x.shape, target_shape, strict=True)])


@register_op("Tile")
def tile(x: Tensor, repeats: list[int]) -> Tensor:
    return x.repeat(1, *repeats)


@register_op("Pad")
def pad(
    x: Tensor,
    pads: list[int],
    value: float | list[float] | None = None,
    axes: list[int] | None = None,
    *,
    mode: str = "constant",
) -> Tensor:
    fill = value[0] if isinstance(value, list) else value
    for index, axis in enumerate(axes or range(x.ndim - 1)):
        pad_begin, pad_end = pads[index], pads[index + len(pads) // 2]
        dim = get_batched_axis(x, axis)
        if not pad_begin and not pad_end:
            continue
        if mode == "constant":
            x = functional.pad(x, [0, 0] * (x.ndim - 1 - dim) + [pad_begin, pad_end], value=fill or 0)
            continue
        require_supported(min(pad_begin, pad_end) >= 0 and x.shape[dim] > 1)
        last_index = x.shape[dim] - 1
        indices = torch.arange(-pad_begin, last_index + 1 + pad_end, device=x.device)
        mirrored = last_index - (indices % (2 * last_index) - last_index).abs()
        x = x.index_select(
            dim, {"edge": indices.clamp(0, last_index), "wrap": indices % (last_index + 1)}.get(mode, mirrored)
        )
    return x


@register_op("Trilu")
def trilu(x: Tensor, diagonal: int | None = None, *, upper: int = 1) -> Tensor:
    return (torch.triu if upper else torch.tril)(x, diagonal or 0)


@register_op("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    if mode == "DCR":
        x = x.unflatten(2, (blocksize**2, -1)).transpose(2, 3).flatten(2, 3)
    return functional.pixel_shuffle(x, blocksize)


@register_op("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    x = functional.pixel_unshuffle(x, blocksize)
    return x.unflatten(2, (-1, blocksize**2)).transpose(2, 3).flatten(2, 3) if mode == "DCR" else x


def _normalize_indices(indices: Tensor, length: int) -> Tensor:
    return torch.where(indices < 0, indices + length, indices).long()


@register_op("ScatterElements")
def scatter_elements(x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none") -> Tensor:
    require_supported(reduction == "none")
    x, indices, updates = broadcast_samples(x, indices, updates)
    dim = get_batched_axis(x, axis)
    return x.scatter(dim, _normalize_indices(indices, x.shape[dim]), updates)
