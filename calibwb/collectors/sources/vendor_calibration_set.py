"""Read a calibration set that was made for a vendor's compiler."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from calibwb.collectors.sources.file_lists import RAW_SUFFIXES, pair_input_directories, read_file_list
from calibwb.collectors.sources.numpy_files import SUFFIXES, open_arrays
from calibwb.common.errors import InputError, wrap_as_input_error
from calibwb.graph.ir import Arrays
from calibwb.layout.inference import InputPermutation


@dataclass(frozen=True)
class VendorCalibrationSet:
    """`load` returns a sample's origin and saved arrays, which are flat for raw files. `files` has one per sample."""

    count: int
    load: Callable[[int], tuple[str, Arrays]]
    files: Sequence[Path] | None = None


def read_vendor_set(path: Path, layouts: Sequence[InputPermutation], temp_directory: Path) -> VendorCalibrationSet:
    """Open a directory of files, a list, a JSON index or one stacked array."""
    names = [layout.name for layout in layouts]
    if not os.path.isfile(path) and not os.path.isdir(path):  # noqa: PTH112, PTH113 (Path raises for a long name)
        raise InputError(f"{path} does not exist. Give a directory, list or array of calibration samples.")
    if path.is_file() and path.suffix.lower() in SUFFIXES:
        return _read_stacked_arrays(path, layouts, temp_directory)
    if path.is_file():
        rows = [entry.files for entry in read_file_list(path)]
    elif len(names) > 1 and (
        directories := [item for item in path.iterdir() if item.is_dir() and _list_sample_files(item)]
    ):
        rows = pair_input_directories({directory: _list_sample_files(directory) for directory in directories}, names)
    else:
        rows = [{0: file} for file in _list_sample_files(path)]
    if not rows:
        raise InputError(
            f"{path} holds no .npy, .npz or .raw samples. Give the directory or list that the compiler reads."
        )

    def load_sample(row: int) -> tuple[str, Arrays]:
        arrays: Arrays = {}
        for key, file in rows[row].items():
            if isinstance(key, int) and key >= len(names):
                raise InputError(
                    f"{path} lists {len(rows[row])} files for one sample, but the model has {len(names)} input(s). "
                    "List one file for each input."
                )
            name = key if isinstance(key, str) else names[key]
            if file.suffix.lower() in SUFFIXES:
                arrays |= {member or name: array for member, array in open_arrays(file, temp_directory).items()}
            else:
                with wrap_as_input_error(f"Cannot read {file}", "Correct its path in the list."):
                    arrays[name] = np.fromfile(file, "<f4" if file.stat().st_size % 4 == 0 else np.uint8)
        origin = next(iter(rows[row].values()))
        return str(origin), _select_input_arrays(arrays, names, origin)

    return VendorCalibrationSet(len(rows), load_sample, [next(iter(row.values())) for row in rows])


def _read_stacked_arrays(path: Path, layouts: Sequence[InputPermutation], temp_directory: Path) -> VendorCalibrationSet:
    stacks = _select_input_arrays(open_arrays(path, temp_directory), [layout.name for layout in layouts], path)
    is_single_sample = all(
        stacks[layout.name].size == layout.order.size and stacks[layout.name].shape[:1] != (1,) for layout in layouts
    )
    if is_single_sample:
        return VendorCalibrationSet(1, lambda _: (str(path), stacks))
    counts = {name: len(np.atleast_1d(stack)) for name, stack in stacks.items()}
    count = min(counts.values())
    if not 0 < count == max(counts.values()):
        lengths = ", ".join(f"'{name}' has {length}" for name, length in counts.items())
        raise InputError(f"{path} must hold one or more samples, equally many of each input, but {lengths}.")

    def load_sample(row: int) -> tuple[str, Arrays]:
        return f"{path}, sample {row}", {name: np.atleast_1d(stack)[row] for name, stack in stacks.items()}

    return VendorCalibrationSet(count, load_sample)


def _list_sample_files(directory: Path) -> list[Path]:
    return sorted(
        file
        for file in directory.iterdir()
        if file.suffix.lower() in (*SUFFIXES, *RAW_SUFFIXES) and not file.name.startswith(".")
    )


def _select_input_arrays(arrays: Arrays, names: list[str], path: Path) -> Arrays:
    if len(arrays) == len(names) == 1:
        arrays = {names[0]: next(iter(arrays.values()))}
    for name in names:
        if name not in arrays:
            raise InputError(
                f"{path} has no array for the model's input '{name}'. Give a list with a file for each input."
            )
        if arrays[name].dtype.kind not in "fiub":
            raise InputError(f"{path}: '{name}' holds {arrays[name].dtype}. Only numbers are supported.")
    return {name: arrays[name] for name in names}
