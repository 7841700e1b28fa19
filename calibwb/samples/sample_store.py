"""Write a stream of samples to disk, and read them by index."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

import numpy as np
import xxhash

from calibwb.common.errors import wrap_as_input_error
from calibwb.common.record import FrozenModel
from calibwb.graph.ir import Arrays

FIT_FRACTION = 0.75
_READ_AHEAD_BYTES = 2**17
_TRUTH_DTYPE = np.dtype("<f4")


@dataclass
class Sample:
    """The model inputs of one inference.

    Attributes:
        inputs: The arrays by input name.
        origin: The file, row or other location that the sample was read from.
        truth: The ground truth.
        group: The name of the sample's series.
        time: The first row of a window of a series.
        frame: A window's statistics as [3, channels]: the mean and the standard deviation that normalization removed,
            and the mean absolute difference between consecutive values.
        filled: The fraction of a fixed batch that is not padding.
        notes: Remarks about the conversion of the sample.
        class_name: A label that has no class index yet.
        preprocessing: The steps that produced `inputs`.
    """

    inputs: Arrays
    origin: str
    truth: np.ndarray | None = None
    group: str = ""
    time: int | None = None
    frame: np.ndarray | None = None
    filled: float = 1.0
    notes: list[str] = field(default_factory=list)
    class_name: str | None = None
    preprocessing: dict[str, str] = field(default_factory=dict)

    @property
    def id(self) -> str:
        """A hash of the contents, which does not depend on the sample's index."""
        digest = xxhash.xxh3_64()
        for name in sorted(self.inputs):
            digest.update(self.inputs[name].ravel().data)
        return digest.hexdigest()


@dataclass(frozen=True, slots=True)
class SampleMetadata:
    """The stored fields of a `Sample`. `truth` is the ground truth's byte offset and shape in truth.bin.

    `_SampleIndex` validates them. A pydantic model would take a kilobyte for each sample.
    """

    id: str
    origin: str
    group: str = ""
    time: int | None = None
    frame: list[list[float]] | None = None
    filled: float = 1.0
    truth: tuple[int, list[int]] | None = None


class _SampleIndex(FrozenModel):
    inputs: dict[str, tuple[str, list[int]]]
    entries: list[SampleMetadata]


@dataclass(frozen=True)
class Batch:
    """Samples stacked on a new first axis."""

    indices: np.ndarray
    inputs: Arrays
    entries: list[SampleMetadata]
    truths: list[np.ndarray | None]

    @property
    def frames(self) -> np.ndarray:
        """[samples, 3, channels]; see `Sample`."""
        return np.array([entry.frame or [[0], [1], [0]] for entry in self.entries], np.float64)

    def get_sample(self, row: int) -> Arrays:
        return {name: array[row] for name, array in self.inputs.items()}


class SampleStore:
    """The calibration or held-out samples of a study."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        with self._wrap_read_errors():
            index = _SampleIndex.model_validate_json((directory / "index.json").read_bytes())
        self.inputs = index.inputs
        self.entries = index.entries

    def _wrap_read_errors(self) -> AbstractContextManager[None]:
        return wrap_as_input_error(
            f"The samples in {self.directory} are damaged", "Restore them, or collect the study again."
        )

    @classmethod
    def write(cls, directory: Path, samples: Iterable[Sample]) -> "SampleStore":
        directory.mkdir(parents=True)
        inputs: dict[str, tuple[str, list[int]]] = {}
        entries = []
        with ExitStack() as stack:
            input_files = {}
            truth_file = stack.enter_context((directory / "truth.bin").open("wb"))
            for sample in samples:
                for name, array in sample.inputs.items():
                    if name not in input_files:
                        input_files[name] = stack.enter_context((directory / f"input{len(inputs)}.bin").open("wb"))
                        inputs[name] = array.dtype.str, list(array.shape)
                    input_files[name].write(array.tobytes())
                entries.append(_create_metadata(sample, truth_file.tell()))
                if sample.truth is not None:
                    truth_file.write(sample.truth.astype(_TRUTH_DTYPE).tobytes())
        index = _SampleIndex(inputs=inputs, entries=entries)
        (directory / "index.json").write_text(index.model_dump_json(exclude_defaults=True), encoding="utf-8")
        # Free the entries before they are read again.
        del index, entries
        return cls(directory)

    def __len__(self) -> int:
        return len(self.entries)

    def __iter__(self) -> Iterator[Arrays]:
        sample_bytes = sum(np.dtype(dtype).itemsize * math.prod(shape) for dtype, shape in self.inputs.values())
        batch_size = max(_READ_AHEAD_BYTES // max(sample_bytes, 1), 1)
        for start in range(0, len(self), batch_size):
            batch = self.load(range(start, min(start + batch_size, len(self))))
            yield from map(batch.get_sample, range(len(batch.indices)))

    def load(self, indices: Sequence[int]) -> Batch:
        entries = [self.entries[index] for index in indices]
        inputs = {}
        with self._wrap_read_errors():
            for input_index, (name, (dtype, shape)) in enumerate(self.inputs.items()):
                size = np.dtype(dtype).itemsize * math.prod(shape)
                with (self.directory / f"input{input_index}.bin").open("rb") as file:
                    rows = bytearray().join(_read_bytes(file, index * size, size) for index in indices)
                inputs[name] = np.frombuffer(rows, dtype).reshape(len(indices), *shape)
        return Batch(np.array(indices), inputs, entries, self.load_ground_truth(indices))

    def load_ground_truth(self, indices: Iterable[int]) -> list[np.ndarray | None]:
        with self._wrap_read_errors(), (self.directory / "truth.bin").open("rb") as file:
            return [_read_ground_truth(file, self.entries[index]) for index in indices]

    def select_subset(self, count: int, among: Sequence[int] | None = None) -> list[int]:
        """Return up to `count` indices, of `among` if given, chosen by the samples' contents and not their order."""
        indices = range(len(self)) if among is None else among
        return sorted(sorted(indices, key=lambda index: self.entries[index].id)[:count])

    def split_fit_and_validation(self) -> tuple[list[int], list[int]]:
        """Return the indices of 75% of the samples for fitting, and of the rest (the latest windows) for validation."""
        order = sorted(range(len(self)), key=lambda index: (self.entries[index].time or 0, self.entries[index].id))
        fit_count = math.ceil(FIT_FRACTION * len(order))
        return sorted(order[:fit_count]), sorted(order[fit_count:])


def escape_surrogates(text: str) -> str:
    """Return `text` in a form that JSON can hold. A file name that is not UTF-8 decodes to lone surrogates."""
    return text.encode("utf-8", "backslashreplace").decode("utf-8")


def _create_metadata(sample: Sample, truth_offset: int) -> SampleMetadata:
    return SampleMetadata(
        id=sample.id,
        origin=escape_surrogates(sample.origin),
        group=sample.group,
        time=None if sample.time is None else int(sample.time),
        frame=None if sample.frame is None else sample.frame.tolist(),
        filled=float(sample.filled),
        truth=None if sample.truth is None else (truth_offset, list(sample.truth.shape)),
    )


def _read_ground_truth(file: BinaryIO, entry: SampleMetadata) -> np.ndarray | None:
    if entry.truth is None:
        return None
    offset, shape = entry.truth
    return np.frombuffer(_read_bytes(file, offset, _TRUTH_DTYPE.itemsize * math.prod(shape)), _TRUTH_DTYPE).reshape(
        shape
    )


def _read_bytes(file: BinaryIO, offset: int, size: int) -> bytes:
    file.seek(offset)
    return file.read(size)
