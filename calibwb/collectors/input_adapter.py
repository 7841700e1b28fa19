"""Convert arrays to the types and shapes of a model's inputs."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from calibwb.collectors.dataset import InvalidSampleError
from calibwb.collectors.model_signature import Dims, ModelSignature
from calibwb.common.errors import InputError, wrap_as_input_error
from calibwb.common.formatting import format_name_list, format_shape
from calibwb.graph.input_shapes import MAX_SAMPLE_ELEMENTS, is_shape_compatible
from calibwb.graph.ir import Arrays, Shape
from calibwb.graph.passes.constant_folding import get_declared_dims


class InputAdapter:
    """Stateless: an axis that `shape` fixes is cropped or padded, and a dynamic axis keeps the sample's size."""

    def __init__(self, signature: ModelSignature) -> None:
        self._signature = signature
        self._resizable_axes = {name: signature.get_resizable_axes(name) for name in signature.dims}
        self._accepted_dims: dict[str, Dims] = {
            name: dims and ["?" if axis in self._resizable_axes[name] else size for axis, size in enumerate(dims)]
            for name, dims in signature.dims.items()
        }

    def is_single_sample(self, name: str, shape: Shape) -> bool:
        """Whether an array of `shape` is one sample of input `name`, with or without the batch axis."""
        dims = self._signature.dims[name]
        accepted = self._accepted_dims[name]
        if dims is None or accepted is None:
            return True
        if is_shape_compatible(accepted, shape) and (not dims or isinstance(dims[0], int) or shape[0] == 1):
            return True
        return len(dims) > 0 and 0 not in self._resizable_axes[name] and is_shape_compatible(accepted[1:], shape)

    def count_samples(self, arrays: Mapping[str, Any], origin: str) -> int | None:
        """Return the number of samples that `arrays` stack on axis 0, or None if they are one sample."""
        shapes = {name: array.shape for name, array in self._select_inputs(arrays, origin).items()}
        counts = {name: shape[0] for name, shape in shapes.items() if shape and self.is_single_sample(name, shape[1:])}
        if all(self.is_single_sample(name, shape) for name, shape in shapes.items()) and set(counts.values()) <= {1}:
            return None
        for name, shape in shapes.items():
            if name not in counts and shape:
                raise self._make_shape_error(name, shape, origin)
        if len(set(counts.values())) > 1:
            lengths = ", ".join(f"'{name}' has {count}" for name, count in counts.items())
            raise InputError(f"{origin}: the arrays hold different numbers of samples ({lengths}). Make them equal.")
        return next(iter(counts.values()), None)

    def adapt_inputs(self, arrays: Mapping[str, Any], origin: str, notes: list[str]) -> Arrays:
        """Return one sample in the inputs' types and shapes, and append each conversion to `notes`."""
        inputs = {}
        for name, array in self._select_inputs(arrays, origin).items():
            inputs[name] = self._convert_dtype(name, self._convert_shape(name, array, origin, notes), origin)
            if array.dtype != inputs[name].dtype and isinstance(arrays[name], np.ndarray):
                notes.append(f"'{name}' converted from {array.dtype} to {inputs[name].dtype}")
        return inputs

    def adapt_truth(self, truth: np.ndarray, arrays: Mapping[str, Any]) -> np.ndarray:
        """Crop a per-step or per-pixel `truth` as the primary input in `arrays` is cropped, or pad it with NaN."""
        signature = self._signature
        name = signature.primary_input
        if not truth.ndim or not self._resizable_axes[name]:
            return truth
        output_dims = get_declared_dims(signature.original_graph, signature.original_graph.outputs[0])
        if output_dims and all(isinstance(size, int) for size in output_dims[1:]):
            return truth
        input_shape = np.shape(arrays[name])
        resized_shape = self.get_adapted_shape(name, input_shape)
        input_shape = (1,) * (len(resized_shape) - len(input_shape)) + input_shape
        truth_shape = list(truth.shape)
        unmatched_axes = list(range(truth.ndim))
        for input_axis in sorted(self._resizable_axes[name]):
            axis = next((axis for axis in unmatched_axes if truth.shape[axis] == input_shape[input_axis]), None)
            if axis is not None:
                unmatched_axes.remove(axis)
                truth_shape[axis] = resized_shape[input_axis]
        return crop_or_pad(truth, tuple(truth_shape), np.nan)

    def _select_inputs(self, arrays: Mapping[str, Any], origin: str) -> Arrays:
        signature = self._signature
        if missing := [name for name in signature.dims if name not in arrays]:
            raise InputError(
                f"{origin} has no array for the model's input '{missing[0]}'; it has "
                f"{format_name_list([str(name) or 'one unnamed array' for name in arrays], 12) or 'no array'}. "
                f"{signature.get_missing_input_advice(missing[0])}"
            )
        with wrap_as_input_error(f"{origin} is not an array for each input", "Give rectangular arrays of numbers."):
            return {name: np.asarray(arrays[name]) for name in signature.dims}

    def _make_shape_error(self, name: str, shape: Shape, origin: str) -> InputError:
        return InputError(
            f"{origin}: the input '{name}' takes samples of shape "
            f"{format_shape(self._signature.dims[name] or ())}, but "
            f"the data has shape {format_shape(shape)}. Save it in the model's own axis order, stacked on a new first "
            "axis; for a set in a compiler's layout, add `from_target`."
        )

    def _convert_dtype(self, name: str, array: np.ndarray, origin: str) -> np.ndarray:
        dtype = self._signature.original_graph.get_dtype(name)
        if array.dtype.kind not in "fiub" or dtype.kind not in "fiub":
            raise InputError(
                f"{origin}: '{name}' holds {array.dtype} for an input of {dtype}. Only numbers are supported."
            )
        with np.errstate(all="ignore"):
            converted = array.astype(dtype, copy=not array.flags.owndata)
        if dtype.kind != "f" and not np.array_equal(converted, array):
            value = array[converted != array].flat[0]
            raise InputError(
                f"{origin}: '{name}' takes {dtype}, and {value} would change. Give whole numbers that fit it."
            )
        return converted

    def _convert_shape(self, name: str, array: np.ndarray, origin: str, notes: list[str]) -> np.ndarray:
        if not self.is_single_sample(name, array.shape):
            raise self._make_shape_error(name, array.shape, origin)
        shape = self.get_adapted_shape(name, array.shape)
        if math.prod(shape) > MAX_SAMPLE_ELEMENTS:
            raise InputError(f"{origin}: '{name}' has over {MAX_SAMPLE_ELEMENTS:,} elements. Use smaller samples.")
        if not array.size and 0 not in (self._signature.dims[name] or ()):
            raise InvalidSampleError(f"{origin}: '{name}' is empty")
        if array.ndim < len(shape):
            array = array[None]
        if array.shape == shape:
            return array
        notes.append(f"'{name}' cropped or extended to {format_shape(shape)}, as a compiler needs one size")
        # Floats repeat, which adds no artificial value to the ranges. Token ids and masks are padded with 0.
        is_repeated = self._signature.original_graph.get_dtype(name).kind == "f" and not self._signature.is_mask(name)
        return crop_or_pad(array, shape, None if is_repeated else 0)

    def get_adapted_shape(self, name: str, shape: Shape) -> Shape:
        """Return the shape that one sample of `shape` has after `adapt_inputs`."""
        dims = self._signature.dims[name] or []
        batched_shape = (1, *shape) if len(shape) < len(dims) else shape
        axes = self._resizable_axes[name]
        return tuple(int(dims[axis]) if axis in axes else size for axis, size in enumerate(batched_shape))


def crop_or_pad(array: np.ndarray, shape: Shape, fill: float | None) -> np.ndarray:
    """Crop or pad the end of each axis to `shape`. Padding is `fill`, or repeats the array if `fill` is None."""
    cropped = array[tuple(map(slice, shape))]
    padding = [(0, expected - actual) for expected, actual in zip(shape, cropped.shape, strict=True)]
    return np.pad(cropped, padding, "wrap") if fill is None else np.pad(cropped, padding, constant_values=fill)


def check_equal_shapes(name: str, shapes: Iterable[tuple[str, Shape]]) -> None:
    """Raise InputError unless all `shapes` of input `name`, each given with its origin, are equal but for the batch."""
    origins = {shape[1:]: (origin, shape) for origin, shape in shapes}
    if len(origins) > 1:
        (first_origin, first_shape), (second_origin, second_shape), *_ = origins.values()
        sizes = zip(first_shape, second_shape, strict=False)
        template = ",".join(str(first) if first == second else "N" for first, second in sizes)
        raise InputError(
            f"The samples of '{name}' differ in shape: {first_origin} is {format_shape(first_shape)}, and "
            f"{second_origin} is {format_shape(second_shape)}. A compiler needs one shape. Add "
            f"`shape={{{name!r}: {template!r}}}` with a number for each N; samples are then cropped or padded to it."
        )
