"""Align the rows of outputs that are sets, so that a reordered row is no error, and a lost or a new row is one."""

import math
from collections.abc import Sequence

import numpy as np

from calibwb.graph.ir import Arrays
from calibwb.graph.set_outputs import SetGroup

# The integers that stand for an absent row. They differ from each other and from every index.
_ABSENT_FP32 = np.iinfo(np.int64).min
_ABSENT_INT8 = _ABSENT_FP32 + 1
# The assignment takes cubic time. Larger sets are matched in consecutive ranges of this many rows.
_MAX_MATCHED_ROWS = 2048
_MAX_COST = 1e30


def match_sets(groups: Sequence[SetGroup], reference: Arrays, actual: Arrays) -> tuple[Arrays, Arrays]:
    """Return the outputs of `groups` from the batches `reference` and `actual`, with corresponding rows aligned.

    The shorter set is padded, floats with zeros. A group's outputs share the assignment with the least total error.
    """
    fp32: Arrays = {}
    int8: Arrays = {}
    for group in groups:
        group_fp32, group_int8 = _match_group(group, reference, actual)
        fp32 |= group_fp32
        int8 |= group_int8
    return fp32, int8


def _match_group(group: SetGroup, reference: Arrays, actual: Arrays) -> tuple[Arrays, Arrays]:
    names = [name for name in group.axes if name in reference and name in actual]
    axes = {name: group.axes[name] + 1 for name in names if reference[name].ndim == actual[name].ndim}
    row_counts = {(reference[name].shape[axis], actual[name].shape[axis]) for name, axis in axes.items()}
    if len(row_counts) > 1:
        # One output was cut or padded, so each is matched alone.
        return match_sets([SetGroup({name: group.axes[name]}, group.set_count) for name in axes], reference, actual)
    row_count = max(max(row_counts, default=(0, 0)))
    if not row_count:
        return {}, {}
    fp32 = {name: _pad_rows(reference[name], axis, row_count, _ABSENT_FP32) for name, axis in axes.items()}
    int8 = {name: _pad_rows(actual[name], axis, row_count, _ABSENT_INT8) for name, axis in axes.items()}
    if any(fp32[name].shape != int8[name].shape for name in axes):
        return {}, {}
    fp32_sets, int8_sets = (
        [_split_sets(outputs[name], axis, group.set_count) for name, axis in axes.items()] for outputs in (fp32, int8)
    )
    orders = np.array(
        [
            _assign_rows([sets[index] for sets in fp32_sets], [sets[index] for sets in int8_sets])
            for index in range(len(fp32_sets[0]))
        ]
    )
    return fp32, {name: _reorder_rows(int8[name], axis, orders, group.set_count) for name, axis in axes.items()}


def _pad_rows(array: np.ndarray, axis: int, row_count: int, absent_integer: int) -> np.ndarray:
    if array.shape[axis] == row_count:
        return array
    widths = [(0, 0)] * array.ndim
    widths[axis] = (0, row_count - array.shape[axis])
    if array.dtype.kind == "f":
        return np.pad(array, widths)
    return np.pad(array.astype(np.int64), widths, constant_values=absent_integer)


def _split_sets(array: np.ndarray, axis: int, set_count: int) -> np.ndarray:
    """Return a batch as [sets, rows, values]."""
    rows = array if set_count > 1 else np.moveaxis(array, axis, 1)
    return rows.reshape(len(array) * set_count, array.shape[axis], -1)


def _reorder_rows(array: np.ndarray, axis: int, orders: np.ndarray, set_count: int) -> np.ndarray:
    shape = [1] * array.ndim
    shape[0] = len(array)
    if set_count > 1:
        shape[:axis] = array.shape[:axis]
    shape[axis] = array.shape[axis]
    return np.take_along_axis(array, orders.reshape(shape), axis)


def _assign_rows(fp32: list[np.ndarray], int8: list[np.ndarray]) -> np.ndarray:
    """Return the INT8 row for each FP32 row. Each list holds one [rows, values] array an output."""
    from scipy.optimize import linear_sum_assignment

    order = np.arange(len(fp32[0]))
    for indices in np.array_split(order.copy(), math.ceil(len(order) / _MAX_MATCHED_ROWS)):
        costs = sum(_compute_costs(first[indices], second[indices]) for first, second in zip(fp32, int8, strict=True))
        order[indices] = indices[linear_sum_assignment(costs)[1]]
    return order


def _compute_costs(fp32: np.ndarray, int8: np.ndarray) -> np.ndarray:
    """Return the squared distances of float rows relative to their energy, or the share of unequal integers."""
    from scipy.spatial.distance import cdist

    if fp32.dtype.kind != "f":
        return (fp32[:, None] != int8[None]).mean(axis=2)
    energy = np.square(np.nan_to_num(fp32), dtype=np.float64).sum(axis=1).mean()
    costs = cdist(fp32, int8, "sqeuclidean") / (energy or 1)
    return np.nan_to_num(costs, nan=_MAX_COST, posinf=_MAX_COST)
