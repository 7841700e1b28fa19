"""Streams of time steps, and the frames that a model's input takes from them."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from calibwb.collectors.config import CollectConfig
from calibwb.collectors.source_model import SourceModel
from calibwb.common.errors import InputError
from calibwb.common.formatting import format_shape
from calibwb.graph.ir import Shape

_MAX_BLOCK_VALUES = 2**20


@dataclass(frozen=True, eq=False)
class Stream:
    """One recording or series. `read_steps(first, count)` returns [count, channels], or fewer steps at the end."""

    name: str
    step_count: int
    channel_count: int
    read_steps: Callable[[int, int], np.ndarray]


@dataclass(frozen=True)
class Stretch:
    """The consecutive `frames` of `stream` that a model reads after its state is reset."""

    stream: Stream
    frames: range


@dataclass(frozen=True)
class FrameLayout:
    """A frame of `shape` has `length` steps along `time_axis`, and starts `stride` steps after the previous one."""

    shape: Shape
    time_axis: int | None
    length: int
    stride: int

    @property
    def overlap_count(self) -> int:
        """The number of later frames that share steps with a frame."""
        return (self.length - 1) // self.stride

    def count_frames(self, stream: Stream) -> int:
        return max((stream.step_count - self.length) // self.stride + 1, 0)

    def read_frames(self, stretch: Stretch) -> Iterator[tuple[int, np.ndarray]]:
        """Yield the first step and the values of each frame, reading a bounded block of steps at a time."""
        block_size = max(_MAX_BLOCK_VALUES // (self.stride * stretch.stream.channel_count), 1)
        for first_frame in stretch.frames[::block_size]:
            frame_count = min(block_size, stretch.frames.stop - first_frame)
            first_step = first_frame * self.stride
            steps = stretch.stream.read_steps(first_step, (frame_count - 1) * self.stride + self.length)
            for offset in range(0, len(steps) - self.length + 1, self.stride):
                yield first_step + offset, self._arrange_frame(steps[offset : offset + self.length])

    def _arrange_frame(self, steps: np.ndarray) -> np.ndarray:
        if self.time_axis is None:
            return steps.reshape(self.shape)
        other_sizes = [size for axis, size in enumerate(self.shape) if axis != self.time_axis]
        return np.moveaxis(steps.reshape(self.length, *other_sizes), 0, self.time_axis)


def list_time_axes(shape: Shape, channel_count: int, settings: CollectConfig) -> list[int | None]:
    """Return the axes of `shape` that leave `channel_count` channels. None means that a frame is one step."""
    size = math.prod(shape)
    if settings.time_axis is not None:
        time_axis = settings.time_axis + len(shape) if settings.time_axis < 0 else settings.time_axis
        return [axis for axis, length in enumerate(shape) if axis == time_axis and size == length * channel_count]
    if size == channel_count:
        return [None]
    return [axis for axis, length in enumerate(shape) if size == length * channel_count]


def resolve_frame_layout(model: SourceModel, stream: Stream, settings: CollectConfig) -> FrameLayout:
    """Return the layout in which the primary input takes the steps of `stream`."""
    name = model.primary_input
    shape = model.shapes[name]
    axes = list_time_axes(shape, stream.channel_count, settings)
    if not axes:
        raise InputError(
            f"{stream.name} has {stream.channel_count} value(s) a time step, which fit no frame of the input '{name}' "
            f"{format_shape(shape)}. A frame belongs to one stream, so the batch size must be 1. Check `columns` and "
            "`time_axis`, or give a `transform` that returns a file's features as [steps, channels]."
        )
    if len(axes) > 1:
        raise InputError(
            f"The time steps of '{name}' {format_shape(shape)} may lie on the axes {axes}. Give `time_axis`."
        )
    length = 1 if axes[0] is None else shape[axes[0]]
    return FrameLayout(shape, axes[0], length, settings.stride if "stride" in settings.model_fields_set else length)
