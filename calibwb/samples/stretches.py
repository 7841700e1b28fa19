"""The stretches of a streaming model's samples: consecutive frames that share a `group`, from a reset state."""

from collections.abc import Iterable, Mapping
from itertools import groupby

import numpy as np

from calibwb.samples.sample_store import SampleStore

# The subdirectory of the calibration samples that holds every frame of the validation stretches.
VALIDATION_DIRECTORY = "validation"
# The subdirectory that holds the first frames of the fit stretches, on which `tune` trains in closed loop.
TRAINING_DIRECTORY = "training"


def list_stretches(samples: SampleStore) -> list[range]:
    """Return the sample indices of each stretch."""
    stretches = []
    start = 0
    for _, entries in groupby(samples.entries, lambda entry: entry.group):
        stretches.append(range(start, start + sum(1 for _ in entries)))
        start = stretches[-1].stop
    return stretches


def assign_stretch_indices(samples: SampleStore) -> np.ndarray:
    """Return the index of each sample's stretch."""
    lengths = list(map(len, list_stretches(samples)))
    return np.repeat(np.arange(len(lengths)), lengths)


def list_result_outputs(outputs: Iterable[str], state: Mapping[str, str]) -> list[str]:
    """Return the `outputs` that an application reads: those that are not a state, or all if there is no other."""
    names = list(outputs)
    return [name for name in names if name not in state] or names
