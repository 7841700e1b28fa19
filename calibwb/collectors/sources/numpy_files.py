"""Samples in .npy and .npz files, one or many to a file."""

import hashlib
import zipfile
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from shutil import copyfileobj
from typing import IO

import numpy as np

from calibwb.collectors.dataset import IndexedDataset, RawSource, locate_index
from calibwb.collectors.input_adapter import check_equal_shapes
from calibwb.collectors.preprocessing.pipeline import SamplePreprocessor, select_row
from calibwb.common.errors import InputError, wrap_as_input_error
from calibwb.common.formatting import format_shape
from calibwb.graph.ir import Arrays, Shape
from calibwb.samples.sample_store import Sample

SUFFIXES = (".npy", ".npz")
MAX_ARCHIVE_BYTES = 2**35
# Deflate reaches this only on constant bytes.
_MAX_EXPANSION = 500
_IN_MEMORY_BYTES = 2**24


def open_arrays(path: Path, temp_directory: Path) -> Arrays:
    """Return the arrays in `path`, memory-mapped unless they are small. The array of a .npy file is named ''."""
    with wrap_as_input_error(f"Cannot read {path}", "Save plain number arrays with numpy.save or numpy.savez."):
        if path.suffix.lower() != ".npz":
            return {"": np.lib.format.open_memmap(path, "r")}
        arrays = {}
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
            if size > MAX_ARCHIVE_BYTES or size > max(_MAX_EXPANSION * path.stat().st_size, 2**30):
                raise InputError(
                    f"{path} expands to {size / 2**30:.1f} GB, past the limit. Save a directory of .npy files."
                )
            for member in archive.infolist():
                with archive.open(member) as member_file:
                    if member.file_size <= _IN_MEMORY_BYTES:
                        array = _read_member(member_file)
                    else:
                        key = repr((str(path.absolute()), member.filename, member.CRC)).encode()
                        extracted = temp_directory / f"{hashlib.sha256(key).hexdigest()}.npy"
                        if not extracted.exists():
                            with extracted.open("wb") as file:
                                copyfileobj(member_file, file)
                        array = np.lib.format.open_memmap(extracted, "r")
                arrays[member.filename.removesuffix(".npy")] = array
        return arrays


def open_array_files(files: Sequence[Path], preprocessor: SamplePreprocessor, temp_directory: Path) -> RawSource:
    """Return the samples of `files`. Each holds one sample, or a stack of them on axis 0."""
    model = preprocessor.model

    @lru_cache(maxsize=4)
    def open_file(path: Path) -> Arrays:
        return _open_input_arrays(path, preprocessor, temp_directory)

    stack_sizes: list[int | None] = []
    class_names: set[str] = set()
    origins_by_shape: dict[str, dict[Shape, str]] = {name: {} for name in model.dims}
    for path in files:
        arrays = open_file(path)
        stack_size = _count_stacked_samples(path, arrays, preprocessor, is_only_file=len(files) == 1)
        stack_sizes.append(stack_size)
        label_key = preprocessor.find_label_key(list(arrays))
        if label_key and arrays[label_key].dtype.kind in "US":
            with wrap_as_input_error(f"Cannot read '{label_key}' of {path}", "Save class names as Unicode strings."):
                class_names.update(np.unique(arrays[label_key]).astype(str).tolist())
        if not preprocessor.transform and not model.is_static and stack_size != 0:
            for name, origins in origins_by_shape.items():
                shape = arrays[name].shape if stack_size is None else arrays[name].shape[1:]
                origins.setdefault(preprocessor.adapter.get_adapted_shape(name, shape), str(path))
    for name, origins in origins_by_shape.items():
        check_equal_shapes(name, ((origin, shape) for shape, origin in origins.items() if 0 not in shape))
    end_offsets = np.cumsum([1 if size is None else size for size in stack_sizes])

    def load_sample(index: int) -> Sample:
        file_index, row = locate_index(end_offsets, index)
        arrays = open_file(files[file_index])
        origin = str(files[file_index])
        if (stack_size := stack_sizes[file_index]) is not None:
            stacks = {
                name: _reopen_memmap(array) for name, array in arrays.items() if array.shape[:1] in ((stack_size,), ())
            }
            arrays = select_row(stacks, row)
            origin = f"{origin}, sample {row}"
        return preprocessor.preprocess_item(arrays.get("", arrays) if preprocessor.transform else arrays, origin)

    dataset = IndexedDataset(int(end_offsets[-1]), load_sample)
    has_one_sample_per_file = all(size in (None, 1) for size in stack_sizes)
    return RawSource(
        dataset,
        files=files if has_one_sample_per_file else None,
        class_names=sorted(class_names),
        file_end_offsets=end_offsets,
    )


def _open_input_arrays(path: Path, preprocessor: SamplePreprocessor, temp_directory: Path) -> Arrays:
    """Return the arrays in `path`. An unnamed one, or the only one besides the labels, is the primary input."""
    model = preprocessor.model
    arrays = open_arrays(path, temp_directory)
    if preprocessor.transform or model.primary_input in arrays:
        return arrays
    candidates = [name for name in arrays if name in ("", "arr_0")]
    if not candidates and len(model.dims) == 1:
        label_key = preprocessor.find_label_key(list(arrays))
        candidates = [name for name in arrays if name != label_key]
    if len(candidates) == 1:
        arrays[model.primary_input] = arrays.pop(candidates[0])
    return arrays


def _read_member(file: IO[bytes]) -> np.ndarray:
    try:
        return np.lib.format.read_array(file, allow_pickle=False)
    except MemoryError as error:
        raise ValueError("an array's header declares more values than the file holds") from error


def _count_stacked_samples(
    path: Path, arrays: Arrays, preprocessor: SamplePreprocessor, is_only_file: bool
) -> int | None:
    if preprocessor.transform:
        lengths = [len(array) for array in arrays.values() if array.ndim]
        count = min(lengths, default=None) if is_only_file else None
    else:
        count = preprocessor.adapter.count_samples(arrays, str(path))
    label_key = preprocessor.find_label_key(list(arrays))
    if count and label_key and arrays[label_key].shape[:1] != (count,):
        raise InputError(
            f"{path}: '{label_key}' has shape {format_shape(arrays[label_key].shape)}, so it does not hold one label "
            f"for each of {count} samples. Give it {count} entries on axis 0."
        )
    return count


def _reopen_memmap(array: np.ndarray) -> np.ndarray:
    """Map the file anew for each read, because a lasting mapping keeps every page that it has read in memory."""
    if not isinstance(array, np.memmap) or not array.filename:
        return array
    return np.lib.format.open_memmap(array.filename, "r")
