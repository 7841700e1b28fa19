"""Named arrays whose partial results merge in any order."""

import io
import zipfile
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from calibwb.common.atomic_io import write_file_atomically
from calibwb.common.errors import wrap_as_input_error

# Below this size, starting a compressor takes longer than the rest of writing an entry.
_MIN_COMPRESSED_BYTES = 1024


def expand_sparse(sparse: np.ndarray, length: int) -> np.ndarray:
    """Return the vector of `length` for the integers `sparse`, whose two rows are indices and the values to add."""
    dense = np.zeros(length, sparse.dtype)
    np.add.at(dense, sparse[0], sparse[1])
    return dense


def _add_sparse(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    pairs = np.concatenate([first, second], axis=1)
    dense = expand_sparse(pairs, pairs[0].max(initial=0) + 1)
    indices = np.flatnonzero(dense != 0)
    return np.array([indices, dense[indices]])


_REDUCTIONS: dict[str, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    "sum": np.add,
    "sparse": _add_sparse,
    "min": np.minimum,
    "max": np.maximum,
}


class Accumulator:
    """Sums, minima, maxima and per-sample rows. A key is 'reduction:name', such as 'sum:energy'.

    The reduction 'sparse' is a sum of vectors in the form that `expand_sparse` reads.
    """

    def __init__(self, arrays: dict[str, np.ndarray] | None = None) -> None:
        self.arrays = arrays or {}
        self._row_buffers: dict[str, np.ndarray] = {}

    def __reduce__(self) -> tuple[type, tuple[dict[str, np.ndarray]]]:
        return type(self), (self.arrays,)

    def update(self, key: str, value: Any) -> None:
        array = np.asarray(value)
        reduction = key.partition(":")[0]
        if key not in self.arrays:
            self.arrays[key] = array.copy()
        elif reduction == "rows":
            self._append_rows(key, array)
        else:
            self.arrays[key] = _REDUCTIONS[reduction](self.arrays[key], array)

    def add_at(self, key: str, indices: np.ndarray, values: np.ndarray, length: int) -> None:
        """Add each of `values` in place to its entry of a sum of `length` entries, without touching the others."""
        if key not in self.arrays:
            self.arrays[key] = np.zeros((length, *values.shape[1:]), values.dtype)
        for index in np.unique(indices):
            self.arrays[key][index] += values[indices == index].sum(axis=0)

    def _append_rows(self, key: str, new: np.ndarray) -> None:
        """Append in amortized constant time a row: `arrays[key]` is the start of a buffer that grows geometrically."""
        old = self.arrays[key]
        row_count = len(old) + len(new)
        buffer = self._row_buffers.get(key)
        is_compatible = new.dtype == old.dtype and new.shape[1:] == old.shape[1:]
        if buffer is not None and old.base is buffer and row_count <= len(buffer) and is_compatible:
            buffer[len(old) : row_count] = new
        else:
            spare_rows = np.zeros((row_count // 4, *old.shape[1:]), old.dtype)
            buffer = self._row_buffers[key] = np.concatenate([old, new, spare_rows])
        self.arrays[key] = buffer[:row_count]

    def merge(self, other: "Accumulator") -> "Accumulator":
        for key, value in other.arrays.items():
            self.update(key, value)
        return self

    def __getitem__(self, key: str) -> np.ndarray:
        return self.arrays[key]

    def __contains__(self, key: str) -> bool:
        return key in self.arrays

    def get_rows(self, name: str, order: str = "index") -> np.ndarray:
        """Return the rows `name` sorted by the rows `order`, so that the order of merges does not matter."""
        return self.arrays[f"rows:{name}"][np.argsort(self.arrays[f"rows:{order}"])]

    def save(self, path: Path, compress: bool = True) -> None:
        """Write an .npz file. `np.savez` takes four times as long for the thousands of small arrays of a deep model."""
        with write_file_atomically(path) as temporary_path, zipfile.ZipFile(temporary_path, "w") as archive:
            for key, array in self.arrays.items():
                content = _format_npy_header(array.dtype.str, array.shape) + array.tobytes()
                is_compressed = compress and array.nbytes >= _MIN_COMPRESSED_BYTES
                method = zipfile.ZIP_DEFLATED if is_compressed else zipfile.ZIP_STORED
                archive.writestr(zipfile.ZipInfo(f"{key}.npy"), content, method)

    def select_tensor(self, name: str) -> "Accumulator":
        """Return the entries of the tensor `name`, whose keys are 'reduction:quantity:name'."""
        return Accumulator({key: array for key, array in self.arrays.items() if key.split(":", 2)[2:] == [name]})

    @classmethod
    def load(cls, path: Path) -> "Accumulator":
        with wrap_as_input_error(f"{path} is damaged", "Delete it and run analyze again."), np.load(path) as archive:
            return cls(dict(archive))


@lru_cache(maxsize=256)
def _format_npy_header(dtype: str, shape: tuple[int, ...]) -> bytes:
    buffer = io.BytesIO()
    np.lib.format.write_array_header_1_0(buffer, {"descr": dtype, "fortran_order": False, "shape": shape})
    return buffer.getvalue()
