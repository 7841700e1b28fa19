"""Reductions and cumulative sums."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from calibwb.engine.ops.registry import get_batched_axis, register_op, require_supported

Reducer = Callable[[Tensor, list[int], bool], Tensor]


def _reduce_product(x: Tensor, dims: list[int], keepdim: bool) -> Tensor:
    for dim in sorted(dims, reverse=True):
        x = x.prod(dim, keepdim)
    return x


_REDUCERS: dict[str, Reducer] = {
    "ReduceSum": torch.sum,
    "ReduceMean": lambda x, dims, keepdim: torch.mean(x if x.is_floating_point() else x.double(), dims, keepdim),
    "ReduceMax": torch.amax,
    "ReduceMin": torch.amin,
    "ReduceL1": lambda x, dims, keepdim: x.abs().sum(dims, keepdim),
    "ReduceL2": lambda x, dims, keepdim: torch.linalg.vector_norm(x, 2, dims, keepdim),
    "ReduceSumSquare": lambda x, dims, keepdim: x.square().sum(dims, keepdim),
    "ReduceLogSum": lambda x, dims, keepdim: x.sum(dims, keepdim).log(),
    "ReduceProd": _reduce_product,
    "ReduceLogSumExp": torch.logsumexp,
}


def _apply_reduction(
    reducer: Reducer,
    x: Tensor,
    axes_input: list[int] | None = None,
    *,
    axes: list[int] | None = None,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Tensor:
    reduced_axes = axes_input or axes
    require_supported(x.numel() and x.ndim > 1 and (reduced_axes or not noop_with_empty_axes))
    return reducer(x, [get_batched_axis(x, axis) for axis in reduced_axes or range(x.ndim - 1)], bool(keepdims)).to(
        x.dtype
    )


def _apply_arg_reduction(
    reducer: Callable[..., Tensor], x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Tensor:
    dim = get_batched_axis(x, axis)
    if select_last_index:
        return x.shape[dim] - 1 - reducer(x.flip(dim), dim, bool(keepdims))
    return reducer(x, dim, bool(keepdims))


for _name, _reducer in _REDUCERS.items():
    register_op(_name)(partial(_apply_reduction, _reducer))
register_op("ArgMax")(partial(_apply_arg_reduction, torch.argmax))
register_op("ArgMin")(partial(_apply_arg_reduction, torch.argmin))


@register_op("CumSum")
def cumulative_sum(x: Tensor, axis: int | list[int], *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    dim = get_batched_axis(x, axis[0] if isinstance(axis, list) else axis)
    total = x.flip(dim).cumsum(dim, dtype=x.dtype).flip(dim) if reverse else x.cumsum(dim, dtype=x.dtype)
    return total - x if exclusive else total
