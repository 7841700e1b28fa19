"""The types in which a data source passes its samples to the sampler."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from calibwb.collectors.source_model import SourceModel
from calibwb.common.findings import Finding
from calibwb.metrics.tasks import TaskSpec
from calibwb.samples.sample_store import Sample


class InvalidSampleError(Exception):
    """One item cannot be read, and is skipped. The message names the item and the cause."""


@dataclass
class IndexedDataset:
    """Samples that are loaded by index. `strata` maps indices to their classes or series.

    `load_in_threads` is set if `load` is slow and thread-safe. `preprocessing` and `findings` record how the source
    was read, and `resolved_settings` has the `columns` and `classes` that read other data in the same way.
    """

    count: int
    load: Callable[[int], Sample]
    strata: Callable[[np.ndarray], np.ndarray] | None = None
    load_in_threads: bool = False
    preprocessing: dict[str, str] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    resolved_settings: dict[str, list[str]] = field(default_factory=dict)


@dataclass(frozen=True)
class RawSource:
    """A `dataset` before its labels are numbered, and the items that a labels file refers to.

    An item is a file or a stream element. `item_indices` maps each dataset index to one of `item_count` items, and is
    None if the two are the same. `files` has one path per item. `class_names` lists every `Sample.class_name` of the
    source; with `has_class_order`, in the order that the source declares. `file_end_offsets` has the dataset index
    at which each file ends, if a file may hold several samples.
    """

    dataset: IndexedDataset
    item_count: int = 0
    item_indices: np.ndarray | None = None
    files: Sequence[Path] | None = None
    class_names: Sequence[str] = ()
    has_class_order: bool = False
    file_end_offsets: np.ndarray | None = None
    sample_rate: int | None = None


@dataclass
class DataSource:
    """The calibration candidates, and the `holdout` ones if the source defines them, as a split by time does.

    `preprocessing` describes what was applied to the raw data. `model` is set if the data determines dynamic input
    dimensions, and is the model at those shapes.
    """

    dataset: IndexedDataset
    holdout: IndexedDataset | None = None
    task: TaskSpec | None = None
    preprocessing: dict[str, str] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    model: SourceModel | None = None


def locate_index(end_offsets: np.ndarray, index: int) -> tuple[int, int]:
    """Return the part that holds `index` and the offset within it, for parts that end at `end_offsets`."""
    part = int(np.searchsorted(end_offsets, index, side="right"))
    start = end_offsets[part - 1] if part else 0
    return part, int(index - start)


def load_first_sample(dataset: IndexedDataset) -> Sample | None:
    """Return the usable sample with the lowest index, which does not depend on the seed."""
    for index in range(dataset.count):
        with suppress(InvalidSampleError):
            return dataset.load(index)
    return None
