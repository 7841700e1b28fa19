"""Read the outputs that a device wrote for the held-out samples."""

import math
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from calibwb.approval.device_comparison import OutputStage
from calibwb.collectors.sources.numpy_files import SUFFIXES, open_arrays
from calibwb.common.errors import InputError, wrap_as_input_error
from calibwb.common.formatting import format_shape
from calibwb.graph.ir import Arrays, Graph
from calibwb.layout.inference import reshape_or_transpose
from calibwb.samples.sample_store import SampleMetadata

# Returns the saved arrays of the held-out sample with the given index.
SampleLoader = Callable[[int], Arrays]

_RAW_SUFFIXES = (".raw", ".bin")
_NUMERIC_KINDS = "biuf"
_EXPORT_CALL = "`export(STUDY, format='device-inputs')`"


@dataclass(frozen=True)
class DeviceOutputReader:
    """Reads saved arrays as the outputs of `stage` in `graph`. `keys` maps each output to its saved name."""

    graph: Graph
    load_sample: SampleLoader
    stage: OutputStage
    keys: dict[str, str]
    scales: np.ndarray | None
    zero_points: np.ndarray

    def load_tensors(self, graph: Graph, keys: Mapping[str, str], index: int) -> Arrays:
        """Return the arrays of the sample `index` that `keys` names, in their shapes in `graph`."""
        saved = self.load_sample(index)
        for name, key in keys.items():
            if key not in saved or saved[key].size != graph.get_size(name):
                raise InputError(
                    f"A sample's outputs lack '{key}', or its size is not that of "
                    f"{format_shape(graph.get_shape(name))}. Save the same arrays for every sample."
                )
        return {name: reshape_or_transpose(np.asarray(saved[key]), graph.get_shape(name)) for name, key in keys.items()}

    def load_outputs(self, index: int) -> Arrays:
        """Return the dequantized outputs of the sample `index`."""
        outputs = {}
        for output_index, (name, array) in enumerate(self.load_tensors(self.graph, self.keys, index).items()):
            if self.graph.is_float(name) and array.dtype.kind != "f":
                if self.scales is None:
                    raise InputError(
                        f"The output '{name}' is saved as {array.dtype}. Give its `scale` and `zero_point`."
                    )
                scale = self.scales[output_index % len(self.scales)]
                zero_point = self.zero_points[output_index % len(self.zero_points)]
                array = (array.astype(np.float64) - zero_point) * scale
            # A value outside the output's dtype becomes infinite or wraps, and fails the comparison.
            with np.errstate(over="ignore", invalid="ignore"):
                outputs[name] = array.astype(self.graph.get_dtype(name))
        return outputs


def validate_qparams(
    scale: float | Sequence[float] | None, zero_point: int | Sequence[int], output_counts: Collection[int]
) -> tuple[np.ndarray | None, np.ndarray]:
    """Return `scale` and `zero_point` as arrays, each with one value or one of `output_counts` values."""
    scales = None if scale is None else np.atleast_1d(scale)
    zero_points = np.atleast_1d(zero_point).astype(np.float64)
    if scales is not None and not (scales.size and np.isfinite(scales).all() and (scales > 0).all()):
        raise InputError(f"`scale` is {scale}, which is not valid. Give positive, finite numbers.")
    for parameter, values in (("scale", scales), ("zero_point", zero_points)):
        if values is not None and len(values) not in (1, *output_counts):
            raise InputError(f"`{parameter}` has {len(values)} values. Give one for all outputs, or one for each.")
    return scales, zero_points


def open_device_outputs(
    path: Path, entries: Sequence[SampleMetadata], raw_dtype: str, scratch_directory: Path
) -> SampleLoader:
    """Return the loader of `path`, which is one file of stacked samples, or a directory with an entry for each."""
    advice = "Give one such as float32, float16, int8 or uint8."
    with wrap_as_input_error(f"`dtype={raw_dtype!r}` is not a numeric type", advice):
        if np.dtype(raw_dtype).kind not in _NUMERIC_KINDS:
            raise ValueError("it is neither a float, an integer nor a bool")
    if not path.exists():
        raise InputError(f"{path} does not exist. Give the directory or file of the device's outputs.")
    if path.is_file():
        return _open_stack(path, _open_file(path, raw_dtype, scratch_directory), entries)
    suffixes = (*SUFFIXES, *_RAW_SUFFIXES)
    sample_paths = [entry for entry in _list_directory(path) if entry.is_dir() or entry.suffix.lower() in suffixes]
    if len(sample_paths) != len(entries):
        raise InputError(
            f"{path} holds {len(sample_paths)} outputs, and there are {len(entries)} held-out samples. "
            f"Run every input of {_EXPORT_CALL}."
        )
    ids = [match[0] for entry in sample_paths if (match := re.search("[0-9a-f]{16}", entry.name))]
    if len(ids) == len(sample_paths):
        sample_paths = [sample_paths[index] for index in _match_ids(ids, entries, path)]

    def load_sample(index: int) -> Arrays:
        sample_path = sample_paths[index]
        if sample_path.is_dir():
            files = (file for file in _list_directory(sample_path) if file.suffix.lower() in (".npy", *_RAW_SUFFIXES))
            arrays = {file.stem: _open_file(file, raw_dtype, scratch_directory)[""] for file in files}
        else:
            arrays = _open_file(sample_path, raw_dtype, scratch_directory)
        return {name: array for name, array in arrays.items() if name != "ids"}

    return load_sample


def match_output_names(
    saved: Arrays, shapes: dict[str, tuple[int, ...]], dump_keys: Collection[str]
) -> dict[str, str] | None:
    """Return the key in `saved` of each output in `shapes`, by name or else in order, or None if one does not fit."""
    unnamed_keys = (key for key in saved if key not in shapes and key not in dump_keys)
    keys = {}
    for name, shape in shapes.items():
        key = name if name in saved else next(unnamed_keys, None)
        if key is None or saved[key].size != math.prod(shape):
            return None
        keys[name] = key
    return keys


def _list_directory(path: Path) -> list[Path]:
    with wrap_as_input_error(f"Cannot list {path}", "Give a readable directory or file as `device_outputs`."):
        return sorted((entry for entry in path.iterdir() if not entry.name.startswith(".")), key=_get_natural_sort_key)


def _get_natural_sort_key(path: Path) -> list[str]:
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", path.name)]


def _open_file(path: Path, raw_dtype: str, scratch_directory: Path) -> Arrays:
    if path.suffix.lower() not in SUFFIXES:
        advice = "Give .npy, .npz or raw files, and the type of raw files as `dtype`."
        with wrap_as_input_error(f"Cannot read {path} as raw {raw_dtype}", advice):
            return {"": np.memmap(path, np.dtype(raw_dtype), "r")}
    arrays = open_arrays(path, scratch_directory)
    for name, array in arrays.items():
        if name != "ids" and array.dtype.kind not in _NUMERIC_KINDS:
            raise InputError(f"{path} holds an array of type {array.dtype}. Save the outputs as floats or integers.")
    return arrays


def _match_ids(ids: list[str], entries: Sequence[SampleMetadata], path: Path) -> list[int]:
    """Return the index in `ids` of each of `entries`."""
    if ids == [entry.id for entry in entries]:
        # Equal frames of a stream share an id, but the device read another state for each.
        return list(range(len(ids)))
    indices = {sample_id: index for index, sample_id in enumerate(ids)}
    if any(entry.id not in indices for entry in entries):
        raise InputError(f"{path} has the ids of other samples than this study's. Run the inputs of {_EXPORT_CALL}.")
    return [indices[entry.id] for entry in entries]


def _open_stack(path: Path, arrays: Arrays, entries: Sequence[SampleMetadata]) -> SampleLoader:
    sample_count = len(entries)
    rows: Sequence[int] = range(sample_count)
    if (ids := arrays.pop("ids", None)) is not None:
        if ids.shape != (sample_count,) or ids.dtype.kind not in "SU":
            raise InputError(
                f"'ids' in {path} is {ids.dtype} {list(ids.shape)}; expected {sample_count} strings. "
                "Save the id of each held-out sample, or leave 'ids' out."
            )
        rows = _match_ids([item.decode("latin-1") if isinstance(item, bytes) else item for item in ids], entries, path)
    for name, array in arrays.items():
        if array.ndim == 1 and array.size % sample_count == 0:
            arrays[name] = array.reshape(sample_count, array.size // sample_count)
        elif array.shape[:1] != (sample_count,):
            raise InputError(
                f"{path} has shape {list(array.shape)}, and there are {sample_count} held-out samples. "
                "Stack one output for each on the first axis."
            )
    return lambda index: {name: array[rows[index]] for name, array in arrays.items()}
