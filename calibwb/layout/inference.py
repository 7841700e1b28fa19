"""Derive the shape and element order of a compiler's samples, by propagating element indices through the graph."""

import logging
import math
from dataclasses import dataclass, field, replace

import numpy as np

from calibwb.common.errors import InputError
from calibwb.common.formatting import format_shape
from calibwb.graph import op_traits, ort_runner
from calibwb.graph.ir import Arrays, Graph
from calibwb.graph.passes.partition import is_permutation, propagate_indices
from calibwb.profiles.schema import TargetProfile

logger = logging.getLogger(__name__)

_AXIS_PRESERVING_OPS = op_traits.ELEMENTWISE | {"Pad", "Slice", "Concat", "Split", "Resize", "Identity"}
_UNBATCHED_LAYOUTS = ("folded", "unbatched-channel-last")
_NAMED_LAYOUTS = ("auto", "none", "nhwc", "nchw")
_MAX_RANK = 8


@dataclass(frozen=True, eq=False)
class InputPermutation:
    """`order` has the shape of a saved sample, and holds the flat index of the input element at each position.

    `folded_tensor` is the result of the input's leading data movement, and `folded_indices` are its element indices.
    """

    name: str
    model_shape: list[int]
    order: np.ndarray
    derivation: list[str] = field(default_factory=list)
    alternatives: list[list[int]] = field(default_factory=list)
    folded_tensor: str = ""
    folded_indices: np.ndarray | None = None

    @property
    def sample_shape(self) -> list[int]:
        return list(self.order.shape)

    @property
    def permuted(self) -> bool:
        return bool((np.diff(self.order.ravel()) != 1).any())

    def apply_permutation(self, array: np.ndarray) -> np.ndarray:
        """Return a model input in the compiler's layout."""
        return np.asarray(array.ravel()[self.order])

    def accepts_shape(self, saved: np.ndarray) -> bool:
        """Return whether `saved` can be a saved sample. Raw files are flat, and stacks drop a leading 1."""
        return saved.shape in (self.order.shape, (self.order.size,)) or (1, *saved.shape) == self.order.shape

    def invert_permutation(self, saved: np.ndarray) -> np.ndarray:
        """Return a saved sample in the model's layout."""
        flat = np.empty(saved.size, saved.dtype)
        flat[self.order.ravel()] = saved.ravel()
        return flat.reshape(self.model_shape)


@dataclass(frozen=True, eq=False)
class _FoldablePrefix:
    """Leading data movement whose output `tensor` is a permutation of the input, with the element `indices`."""

    tensor: str
    indices: np.ndarray
    derivation: list[str] = field(default_factory=list)
    has_strided_slice: bool = False


def derive_layouts(device: Graph, profile: TargetProfile, layout: str) -> list[InputPermutation]:
    """Return each input's permutation. `layout` is auto, none, nhwc, nchw, a shape, or NAME=... joined by ';'."""
    assignments = (part.strip().rpartition("=") for part in layout.split(";"))
    layout_by_input = {name: value.strip().lower() for name, _, value in assignments}
    if unknown := [name for name in layout_by_input if name and name not in device.inputs]:
        raise InputError(f"`layout` names '{unknown[0]}', but the compiler's inputs are: {', '.join(device.inputs)}.")
    default = layout_by_input.get("", "auto")
    size = None if default in _NAMED_LAYOUTS else math.prod(_parse_shape(default))
    # A shape without a name applies to the inputs of its size. If there are none, it raises InputError below.
    for name in [name for name in device.inputs if size in (None, device.get_size(name))] or device.inputs:
        layout_by_input.setdefault(name, default)
    permutations = [_derive_layout(device, name, profile, layout_by_input.get(name, "auto")) for name in device.inputs]
    for permutation in permutations:
        logger.info("Layout of '%s': %s", permutation.name, " ".join(permutation.derivation))
    return permutations


def verify_layout(device: Graph, layout: InputPermutation, sample: Arrays) -> None:
    """Check on real data that the saved sample is the tensor at which the compiler's graph begins."""
    if layout.folded_indices is None or layout.folded_tensor == layout.name:
        return
    prefix = device.extract_subgraph([layout.name], [layout.folded_tensor])
    expected = ort_runner.OrtGraphRunner(prefix)(sample)[layout.folded_tensor]
    restored = layout.invert_permutation(layout.apply_permutation(sample[layout.name]))
    if not np.array_equal(restored.ravel()[layout.folded_indices], expected, equal_nan=True):
        raise InputError(
            f"The layout derived for '{layout.name}' does not reproduce the model. Give one with `layout`."
        )


def _parse_shape(layout: str) -> tuple[int, ...]:
    parts = layout.strip("[]() ").replace("x", ",").split(",")
    if not all(part.strip().isdecimal() for part in parts) or len(parts) > _MAX_RANK:
        raise InputError(
            f"`layout={layout!r}` is not understood. Use auto, none, nhwc, nchw or a shape such as 1,8,64."
        )
    return tuple(map(int, parts))


def _derive_layout(graph: Graph, name: str, profile: TargetProfile, layout: str) -> InputPermutation:
    indices = np.arange(graph.get_size(name), dtype=np.int32).reshape(graph.get_shape(name))
    identity = InputPermutation(
        name, list(indices.shape), indices, [f"The model's input is {format_shape(indices.shape)}."]
    )
    prefixes = [_FoldablePrefix(name, indices)]
    if profile.layout == "folded":
        prefixes = _find_foldable_prefixes(graph, name, indices)
    candidates = [_apply_target_layout(graph, identity, prefix, profile) for prefix in prefixes]
    derived = candidates[max(index for index, prefix in enumerate(prefixes) if not prefix.has_strided_slice)]
    if layout == "auto":
        shapes = dict.fromkeys(candidate.order.shape for candidate in (candidates[-1], candidates[0], identity))
        alternatives = [list(shape) for shape in shapes if shape != derived.order.shape]
        return replace(derived, alternatives=alternatives if profile.layout != "keep" else [])
    if layout in ("nhwc", "nchw") and indices.ndim >= 3:
        axes = _find_channel_axes(graph, name)
        order = np.moveaxis(indices, axes.pop() if len(axes) == 1 else 1, -1 if layout == "nhwc" else 1)
        if profile.layout in _UNBATCHED_LAYOUTS:
            order = _remove_batch_axis(order)
    elif layout in _NAMED_LAYOUTS:
        order = indices
    else:
        order = _find_order_for_shape(identity, _parse_shape(layout), derived, candidates)
    result = replace(identity, order=order)
    ordering = "reordered" if result.permuted else "in the same element order"
    step = f"With the requested layout {layout}, it is saved as {format_shape(order.shape)}, {ordering}."
    return replace(result, derivation=[*identity.derivation, step])


def _find_order_for_shape(
    identity: InputPermutation, shape: tuple[int, ...], derived: InputPermutation, candidates: list[InputPermutation]
) -> np.ndarray:
    """Return the first known order that has the sizes of `shape`, or else a transpose or a reshape of the input."""
    if math.prod(shape) != identity.order.size:
        raise InputError(
            f"`layout` {format_shape(shape)} holds {math.prod(shape):,} values, but the input '{identity.name}' "
            f"{format_shape(identity.model_shape)} has {identity.order.size:,}. The derived layout is "
            f"{format_shape(derived.sample_shape)}."
        )
    sizes = tuple(size for size in shape if size != 1)
    for candidate in (derived, identity, *candidates):
        if candidate.order.squeeze().shape == sizes:
            return candidate.order.reshape(shape)
    return reshape_or_transpose(identity.order, shape)


def reshape_or_transpose(array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return `array` in `shape`: transposed if that has the same sizes in another order, and otherwise reshaped."""
    sizes = [size for size in shape if size != 1]
    squeezed = array.squeeze()
    if sorted(sizes) != sorted(squeezed.shape):
        return array.reshape(shape)
    axes: list[int] = []
    for size in sizes:
        axes.append(next(axis for axis, length in enumerate(squeezed.shape) if length == size and axis not in axes))
    return squeezed.transpose(axes).reshape(shape)


def _find_foldable_prefixes(graph: Graph, name: str, indices: np.ndarray) -> list[_FoldablePrefix]:
    """Return the prefixes of data movement, shortest first, whose only live tensor is a permutation of input `name`."""
    prefixes = [_FoldablePrefix(name, indices)]
    indices_by_tensor = {name: indices}
    live_tensors = {name}
    visited_nodes = set()
    pending_ops = []
    has_strided_slice = False
    for node in graph.nodes:
        if node.op not in op_traits.MOVEMENT and node.op != "Concat":
            continue
        data_inputs = set(node.inputs if node.op == "Concat" else node.inputs[:1])
        if set(graph.get_dynamic_inputs(node)) != data_inputs or not data_inputs <= indices_by_tensor.keys():
            continue
        indices_by_tensor |= propagate_indices(graph, node, {item: indices_by_tensor[item] for item in data_inputs})
        visited_nodes.add(node)
        pending_ops.append(node.op)
        if node.op == "Slice" and (graph.constants.get(node.get_input(4), np.ones(1)) != 1).any():
            has_strided_slice = True
        live_tensors = {
            tensor
            for tensor in (*live_tensors, *node.outputs)
            if tensor in graph.outputs or not visited_nodes.issuperset(graph.consumers[tensor])
        }
        if live_tensors == {node.output} and is_permutation(order := indices_by_tensor[node.output], indices.size):
            step = f"{' + '.join(dict.fromkeys(pending_ops))} folds into the input: {format_shape(order.shape)}."
            prefixes.append(_FoldablePrefix(node.output, order, [*prefixes[-1].derivation, step], has_strided_slice))
            pending_ops = []
    return prefixes


def _find_channel_axes(graph: Graph, name: str) -> set[int]:
    """Return the axes of tensor `name` that the first weighted ops after it take as channels."""
    rank = len(graph.get_shape(name))
    channel_axes = set()
    pending = [(name, tuple(range(rank)))]
    visited = set()
    while pending:
        tensor, axes = pending.pop()
        for node in graph.consumers[tensor]:
            if (node, axes) in visited or not rank:
                continue
            visited.add((node, axes))
            if op_traits.is_weighted(graph, node) or node.op in op_traits.CHANNELS_FIRST:
                channel_axes.add(axes[op_traits.get_input_channel_axis(graph, node, tensor)])
            elif node.op == "Transpose":
                pending.append((node.output, tuple(axes[axis] for axis in node.attrs.get("perm", range(rank)[::-1]))))
            elif node.op in _AXIS_PRESERVING_OPS:
                pending += [(output, axes) for output in node.outputs if len(graph.get_shape(output)) == rank]
    return channel_axes


def _apply_target_layout(
    graph: Graph, identity: InputPermutation, prefix: _FoldablePrefix, profile: TargetProfile
) -> InputPermutation:
    """Return the permutation that folds `prefix` into the input, and then applies `profile.layout`."""
    order = prefix.indices
    steps = [*identity.derivation, *prefix.derivation]
    if profile.layout == "keep":
        steps.append(f"{profile.name} reads samples in the model's own shape.")
    elif len(axes := _find_channel_axes(graph, prefix.tensor)) == 1:
        axis = axes.pop()
        steps.append(
            f"The first weighted op takes axis {axis} ({order.shape[axis]} values) as channels, which go last."
        )
        order = np.moveaxis(order, axis, -1)
    elif order.ndim > 1:
        reason = "Its consumers disagree on the channel axis" if axes else "No weighted op reads it directly"
        steps.append(f"{reason}, so the order is kept.")
    if profile.layout in _UNBATCHED_LAYOUTS:
        order = _remove_batch_axis(order)
        steps.append(f"Padded to N,H,W,C and without N, a sample is {format_shape(order.shape)}.")
    return replace(identity, order=order, derivation=steps, folded_tensor=prefix.tensor, folded_indices=prefix.indices)


def _remove_batch_axis(order: np.ndarray) -> np.ndarray:
    """Pad `order` to rank 4, and remove its leading axes of size 1 down to rank 3."""
    order = order.reshape((1,) * (4 - order.ndim) + order.shape)
    while order.ndim > 3 and len(order) == 1:
        order = order[0]
    return order
