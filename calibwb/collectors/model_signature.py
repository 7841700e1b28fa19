"""A model's inputs: their dimensions after `shape` and `set`, and their roles."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

from calibwb.collectors.streams.state_pairs import STATE_NAME, can_feed, find_state_pairs
from calibwb.graph.input_shapes import get_static_shape
from calibwb.graph.ir import Arrays, Graph, Shape
from calibwb.graph.passes.constant_folding import get_declared_dims

Dims = list[int | str] | None

_TIME_SYMBOL = re.compile(r"seq|time|len|frame|step|^[tl]$", re.IGNORECASE)


@dataclass(frozen=True, eq=False)
class ModelSignature:
    """`dims` has the inputs that take data, with a symbol for each dynamic dimension. `constants` has the others.

    `state` maps each output that feeds the next call to its input.
    """

    original_graph: Graph
    dims: dict[str, Dims]
    constants: Arrays
    state: Mapping[str, str] = field(default_factory=dict, kw_only=True)

    @cached_property
    def shapes(self) -> dict[str, Shape]:
        """The static input shapes. Raises InputError if a dimension other than the batch is dynamic."""
        return {name: get_static_shape(name, dims) for name, dims in self.dims.items()}

    @property
    def is_static(self) -> bool:
        """Whether every dimension other than the batch is fixed."""
        return all(dims is not None and all(isinstance(size, int) for size in dims[1:]) for dims in self.dims.values())

    def with_shapes(self, shapes: Mapping[str, Shape]) -> Self:
        """Return a copy whose inputs have the static `shapes`."""
        return replace(self, dims={name: list(shapes[name]) for name in self.dims})

    @cached_property
    def primary_input(self) -> str:
        """The input that takes the data itself, and not a mask or a state."""
        names = [name for name in self.dims if name not in self.state.values()]
        return min(names, key=lambda name: (self.is_mask(name), bool(STATE_NAME.search(name))))

    @cached_property
    def batch_size(self) -> int:
        """The number of items that the model takes in one call."""
        if self.state:
            return 1
        sizes = {
            dims[0] if dims and len(dims) > 1 and not self._is_time_major(name) else 1
            for name, dims in self.dims.items()
        }
        return size if len(sizes) == 1 and isinstance(size := sizes.pop(), int) else 1

    def is_mask(self, name: str) -> bool:
        return self.original_graph.get_dtype(name).kind == "b" or "mask" in name.lower() or "observed" in name.lower()

    def may_be_state(self, name: str) -> bool:
        """Whether input `name` is named like a recurrent state, or an output of its type and shape could feed it."""
        if STATE_NAME.search(name):
            return True
        return any(can_feed(self.original_graph, output, name) for output in self.original_graph.outputs)

    def get_missing_input_advice(self, name: str) -> str:
        """Return the remedy for data that lacks input `name`. Only a mask, a flag or a scalar may become a constant."""
        advice = f"Give .npz files with an array for each input, or a `transform` that returns '{name}' too."
        if name == self.primary_input:
            return advice
        if name in (pairs := find_state_pairs(self.original_graph)).values():
            return (
                f"It is a recurrent state. Add `state={ {**self.state, **pairs}!r}` to feed it back along each stream."
            )
        if self.state:
            advice = "With `state`, the data feeds one input."
        if self.may_be_state(name):
            state = {**self.state, "OUTPUT": name}
            return f"{advice} If it is a recurrent state, add `state={state!r}` with the output that feeds it."
        is_scalar = math.prod(size for size in self.dims[name] or () if isinstance(size, int)) == 1
        if is_scalar or self.is_mask(name) or self.original_graph.get_dtype(name).kind != "f":
            return f"{advice} If it never changes in deployment, add `set={{{name!r}: 'VALUE'}}`."
        return advice

    def get_resizable_axes(self, name: str) -> set[int]:
        """Return the dynamic axes of input `name` that `shape` fixes, except the batch and the channels."""
        dims = self.dims[name] or []
        declared = get_declared_dims(self.original_graph, name) or ["?"] * len(dims)
        sizes = {
            axis: size for axis, size in enumerate(dims) if isinstance(size, int) and isinstance(declared[axis], str)
        }
        if not self._is_time_major(name) and (len(dims) > 1 or dims == [1]):
            sizes.pop(0, None)
        if len(sizes) >= 3:
            # With a dynamic channel axis, cropping would accept NHWC data for an NCHW input.
            del sizes[min(sizes, key=sizes.__getitem__)]
        return set(sizes)

    def _is_time_major(self, name: str) -> bool:
        declared = get_declared_dims(self.original_graph, name) or [1]
        return isinstance(declared[0], str) and bool(_TIME_SYMBOL.search(declared[0]))
