"""The checkpoint file of a job's accumulator.

It is a zip archive of two entries, because `np.savez` takes 0.1 ms for each array and a deep model has thousands.
"""

import json
import math
import zipfile
from pathlib import Path

import numpy as np

from calibwb.common.atomic_io import write_file_atomically
from calibwb.common.errors import wrap_as_input_error
from calibwb.metrics.accumulator import Accumulator

_INDEX_ENTRY = "index.json"
_DATA_ENTRY = "data.bin"


def save_checkpoint(accumulator: Accumulator, path: Path) -> None:
    index = [(key, array.dtype.str, array.shape) for key, array in accumulator.arrays.items()]
    with write_file_atomically(path) as temporary_path, zipfile.ZipFile(temporary_path, "w") as archive:
        archive.writestr(_INDEX_ENTRY, json.dumps(index))
        with archive.open(_DATA_ENTRY, "w", force_zip64=True) as stream:
            for array in accumulator.arrays.values():
                stream.write(array.tobytes())


def load_checkpoint(path: Path) -> Accumulator:
    arrays = {}
    with (
        wrap_as_input_error(f"{path} is damaged", "Delete it and run the command again."),
        zipfile.ZipFile(path) as archive,
        archive.open(_DATA_ENTRY) as stream,
    ):
        for key, dtype, shape in json.loads(archive.read(_INDEX_ENTRY)):
            content = bytearray(stream.read(np.dtype(dtype).itemsize * math.prod(shape)))
            arrays[key] = np.frombuffer(content, dtype).reshape(shape)
    return Accumulator(arrays)
