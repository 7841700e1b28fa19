"""Trace each element of a graph output back to the Concat input and the layer channel that computed it."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from calibwb.graph import op_traits
from calibwb.graph.ir import Graph, Node, Shape
from calibwb.graph.ort_runner import run_node

# An element's origin is one int64: the part index, then the channel index, then two flags.
_PROBABILITY_FLAG = 1
_CONSTANT_FLAG = 2
_CHANNEL_SHIFT = 2
_PART_SHIFT = 32
_PART_MASK = -1 << _PART_SHIFT
_MAX_TRACE_DEPTH = 32
_PROBABILITY_OPS = ("Sigmoid", "HardSigmoid", "Softmax")
# These give a probability if all their operands are probabilities.
_PROBABILITY_PRESERVING_OPS = ("Mul", "Sqrt", "Max", "Min", "Mean", "Cast")

# A part with more channels than this is a vector of logits or features, not a head of individual quantities.
MAX_HEAD_CHANNELS = 32
SOURCE_GROUPING = "source"


@dataclass(frozen=True)
class Grouping:
    """A partition of an output's elements into channels. `channels` holds each element's, in the output's shape."""

    name: str
    channels: np.ndarray
    channel_count: int

    @classmethod
    def from_axis(cls, shape: Shape, axis: int | None) -> "Grouping":
        if axis is None:
            return cls("whole", np.broadcast_to(0, shape), 1)
        return cls(f"axis{axis}", get_axis_indices(shape, axis), shape[axis])


@dataclass(frozen=True)
class ChannelTraits:
    """Per channel of a `Grouping`: the part of its first element, and the flags that all its elements have."""

    parts: np.ndarray
    is_probability: np.ndarray
    is_constant: np.ndarray


@dataclass(frozen=True)
class OutputStructure:
    """`origins` has the output's shape. `part_names` holds the Concat input of each part index."""

    origins: np.ndarray
    part_names: list[str]

    @cached_property
    def has_parts(self) -> bool:
        return bool(self.origins.size) and self.origins.min() >> _PART_SHIFT != self.origins.max() >> _PART_SHIFT

    def group_by_source(self) -> Grouping:
        """One channel for each channel of each part."""
        origins, channels = np.unique(self.origins, return_inverse=True)
        return Grouping(SOURCE_GROUPING, channels.reshape(self.origins.shape).astype(np.int32), len(origins))

    def group_by_short_axes(self, excluded_axis: int | None) -> list[Grouping]:
        """One grouping for each axis that may index a head's channels."""
        shape = self.origins.shape
        axes = [axis for axis, size in enumerate(shape) if 1 < size <= MAX_HEAD_CHANNELS and axis != excluded_axis]
        return [Grouping.from_axis(shape, axis) for axis in axes]

    def get_traits(self, grouping: Grouping) -> ChannelTraits:
        origins = self.origins.ravel()
        channels = grouping.channels.ravel()
        parts = np.zeros(grouping.channel_count, np.int64)
        # With repeated indices the last assignment wins, which in reverse order is the first element.
        parts[channels[::-1]] = origins[::-1] >> _PART_SHIFT

        def has_flag(flag: int) -> np.ndarray:
            return np.bincount(channels[(origins & flag) == 0], minlength=grouping.channel_count) == 0

        return ChannelTraits(parts, has_flag(_PROBABILITY_FLAG), has_flag(_CONSTANT_FLAG))


def format_slice(mask: np.ndarray) -> str:
    """Return the smallest NumPy slice that holds the true elements of `mask`, such as `[:, :, 4:7]`."""
    bounds = []
    for axis, size in enumerate(mask.shape):
        indices = np.flatnonzero(np.moveaxis(mask, axis, 0).reshape(size, -1).any(axis=1))
        start = indices[0]
        stop = indices[-1] + 1
        if stop - start == size:
            bounds.append(":")
        else:
            bounds.append(f"{start}" if stop - start == 1 else f"{start}:{stop}")
    return f"[{', '.join(bounds)}]"


def trace_output(graph: Graph, output: str) -> OutputStructure:
    """Follow `output`, which must have a static shape, back through movement, elementwise and Concat nodes."""
    tracer = _OriginTracer(graph)
    return OutputStructure(tracer.trace_tensor(output, 0), tracer.part_names)


def get_axis_indices(shape: Shape, axis: int) -> np.ndarray:
    sizes = [1] * len(shape)
    sizes[axis] = -1
    return np.broadcast_to(np.arange(shape[axis]).reshape(sizes), shape)


class _OriginTracer:
    def __init__(self, graph: Graph) -> None:
        self.part_names = [""]
        self._graph = graph
        self._channel_axes = op_traits.infer_channel_axes(graph)
        self._origins: dict[str, np.ndarray] = {}

    def trace_tensor(self, name: str, depth: int) -> np.ndarray:
        if name not in self._origins:
            self._origins[name] = self._compute_origins(name, depth)
        return self._origins[name]

    def _compute_origins(self, name: str, depth: int) -> np.ndarray:
        graph = self._graph
        if name in graph.constants:
            return np.broadcast_to(np.int64(_CONSTANT_FLAG), graph.get_shape(name))
        node = graph.producers.get(name)
        if node is None or node.domain or depth == _MAX_TRACE_DEPTH or not self._has_static_inputs(node):
            return self._create_origins(name)
        variables = graph.get_dynamic_inputs(node)
        if node.op == "Concat":
            pieces = [self._assign_parts(piece, depth) for piece in node.inputs]
            return np.concatenate(pieces, node.attrs["axis"])
        if node.op in op_traits.MOVEMENT and variables == [node.get_input(0)]:
            return self._move_origins(node, {node.get_input(0): self.trace_tensor(node.get_input(0), depth + 1)})[name]
        if node.op == "ScatterND" and node.get_input(1) in graph.constants and "reduction" not in node.attrs:
            operands = {
                operand: self._assign_parts(operand, depth) for operand in (node.get_input(0), node.get_input(2))
            }
            return self._move_origins(node, operands)[name]
        if node.op in op_traits.ELEMENTWISE:
            return self._combine_operands(node, depth)
        return self._create_origins(name)

    def _has_static_inputs(self, node: Node) -> bool:
        return all(self._graph.get_type(name).shape is not None for name in node.dependencies)

    def _create_origins(self, name: str) -> np.ndarray:
        """Start a trace at `name`: one part, with the tensor's own channels."""
        shape = self._graph.get_shape(name)
        node = self._graph.producers.get(name)
        flags = _PROBABILITY_FLAG if node and node.op in _PROBABILITY_OPS else 0
        if not shape:
            return np.array(flags, np.int64)
        axis = self._channel_axes[name]
        return ((np.arange(shape[axis]) << _CHANNEL_SHIFT) | flags)[get_axis_indices(shape, axis)]

    def _assign_parts(self, name: str, depth: int) -> np.ndarray:
        """Give each part of the Concat input `name` a new index. A nested part keeps its innermost name."""
        origins = self.trace_tensor(name, depth + 1)
        old_parts, indices = np.unique(origins >> _PART_SHIFT, return_inverse=True)
        new_parts = len(self.part_names) + indices.reshape(origins.shape)
        self.part_names += [self.part_names[part] if len(old_parts) > 1 else name for part in old_parts]
        return (new_parts << _PART_SHIFT) | (origins & ~_PART_MASK)

    def _move_origins(self, node: Node, operands: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        return run_node(node, self._graph.constants | operands, self._graph.opsets)

    def _combine_operands(self, node: Node, depth: int) -> np.ndarray:
        """An elementwise result has the origins of its full-size operand, preferring one that has parts."""
        graph = self._graph
        shape = graph.get_shape(node.output)
        names = [name for name in graph.get_dynamic_inputs(node) if graph.is_float(name)]
        operands = {name: np.broadcast_to(self.trace_tensor(name, depth + 1), shape) for name in names}
        candidates = [operands[name] for name in names if graph.get_size(name) == graph.get_size(node.output)]
        if not candidates or not graph.get_size(node.output):
            return self._create_origins(node.output)
        origins = max(candidates, key=lambda candidate: candidate.max() >> _PART_SHIFT)
        flags = np.bitwise_and.reduce([operand & (_PROBABILITY_FLAG | _CONSTANT_FLAG) for operand in operands.values()])
        if node.op in _PROBABILITY_OPS:
            flags = flags | _PROBABILITY_FLAG
        elif node.op not in _PROBABILITY_PRESERVING_OPS or len(names) < len(node.dependencies):
            flags = flags & ~_PROBABILITY_FLAG
        return np.asarray((origins & ~(_PROBABILITY_FLAG | _CONSTANT_FLAG)) | flags)
