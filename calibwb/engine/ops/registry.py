"""The registry of torch implementations of ONNX ops.

An op is a function with the ONNX inputs as arguments and the attributes as keywords. Every tensor has a leading
sample axis, which has length 1 for a constant. Shapes, axes and bounds (`STATIC_INPUT_INDICES`) are passed as Python
values, and the inputs listed in `weights` as tensors without a sample axis.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from torch import Tensor

Function = TypeVar("Function", bound=Callable[..., Any])


class UnsupportedOpError(Exception):
    """The op is registered, but does not support these attributes or inputs. ONNX Runtime runs the node instead."""


@dataclass(frozen=True)
class OpDefinition:
    function: Callable[..., Any]
    weights: tuple[int, ...] = ()


OP_REGISTRY: dict[str, OpDefinition] = {}


def register_op(*names: str, weights: tuple[int, ...] = ()) -> Callable[[Function], Function]:
    """Register the function for the ops `names`. An `op_traits.ELEMENTWISE` op receives inputs of equal rank."""

    def register(function: Function) -> Function:
        OP_REGISTRY.update(dict.fromkeys(names, OpDefinition(function, weights)))
        return function

    return register


def get_batched_axis(x: Tensor, axis: int) -> int:
    """Convert an ONNX `axis` to the dimension of `x`, which has a leading sample axis."""
    return axis + 1 if axis >= 0 else axis + x.ndim


def broadcast_samples(*tensors: Tensor) -> list[Tensor]:
    """Expand the sample axis of constants to that of the other `tensors`."""
    sample_count = max(len(tensor) for tensor in tensors)
    return [tensor.expand(sample_count, *tensor.shape[1:]) for tensor in tensors]


def require_supported(condition: object) -> None:
    """Fall back to ONNX Runtime unless `condition` holds."""
    if not condition:
        raise UnsupportedOpError
