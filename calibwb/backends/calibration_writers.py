"""Calibration file formats. Lists hold relative paths, which compile.py makes absolute."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np

# For each sample, one array per input, already in the compiler's layout.
SampleRows = Iterable[Sequence[np.ndarray]]


def write_sample_files(directory: Path, rows: SampleRows, raw: bool = False) -> list[list[str]]:
    """Write one file per sample to calib/, or to calib/0/, calib/1/, ... for several inputs. Return their paths."""
    path_rows = []
    for row_index, row in enumerate(rows):
        parents = ["calib"] if len(row) == 1 else [f"calib/{index:0{len(str(len(row)))}}" for index in range(len(row))]
        paths = [f"{parent}/{row_index:06}.{'raw' if raw else 'npy'}" for parent in parents]
        for path, array in zip(paths, row, strict=True):
            (directory / path).parent.mkdir(parents=True, exist_ok=True)
            if raw:
                (directory / path).write_bytes(array.astype("<f4").tobytes())
            else:
                np.save(directory / path, array)
        path_rows.append(paths)
    return path_rows


def write_lines(path: Path, lines: Iterable[str]) -> None:
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8", newline="\n")


def write_stacks(directory: Path, input_count: int, rows: SampleRows, row_count: int, add_axis: bool = False) -> None:
    """Write one .npy file per input, with the samples joined on their batch axis or, with `add_axis`, on a new one."""
    with ExitStack() as stack:
        files = [stack.enter_context((directory / name).open("wb")) for name in get_stack_names(input_count)]
        for row_index, row in enumerate(rows):
            for file, array in zip(files, row, strict=True):
                if row_index == 0:
                    if add_axis or not array.ndim:
                        shape = (row_count, *array.shape)
                    else:
                        shape = (row_count * len(array), *array.shape[1:])
                    header = {"descr": array.dtype.str, "fortran_order": False, "shape": shape}
                    np.lib.format.write_array_header_1_0(file, header)
                file.write(array.tobytes())


def get_stack_names(input_count: int) -> list[str]:
    return ["calib.npy"] if input_count == 1 else [f"calib_{index}.npy" for index in range(input_count)]
