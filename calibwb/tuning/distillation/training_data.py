"""The sequences on which distillation trains: single samples, or consecutive frames of a streaming model."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from calibwb.analysis.session import QuantizationSession, SampleLoader
from calibwb.graph.ir import Arrays
from calibwb.samples.sample_store import SampleStore
from calibwb.samples.stretches import TRAINING_DIRECTORY, list_stretches
from calibwb.tuning.distillation.augmentation import augment_inputs

# The quantized model reads its own state over this many frames, from the FP32 state before the first.
_UNROLLED_FRAMES = 16


@dataclass(frozen=True)
class TrainingData:
    """Each row of `sequences` holds one sequence's sample indices. `state` maps outputs to the inputs they feed."""

    samples: SampleLoader
    sequences: np.ndarray
    state: Mapping[str, str]
    is_series: bool

    @classmethod
    def from_session(cls, session: QuantizationSession) -> Self:
        """Use the fit samples. A streaming model uses its stored training stretches, if the study has any."""
        streams = session.validation_streams
        state = streams.state if streams else {}
        directory = streams.directory.with_name(TRAINING_DIRECTORY) if streams else None
        if directory and directory.exists():
            samples = SampleStore(directory)
            sequences = [
                stretch[start : start + _UNROLLED_FRAMES]
                for stretch in list_stretches(samples)
                for start in range(0, len(stretch) - _UNROLLED_FRAMES + 1, _UNROLLED_FRAMES)
            ]
            if sequences:
                return cls(samples, np.array(sequences), state, is_series=False)
        indices = np.array(session.fit_indices)[:, None]
        return cls(session.calibration, indices, state, session.task.definition.has_input_units)

    @property
    def is_closed_loop(self) -> bool:
        return bool(self.sequences.shape[1] > 1)

    def load_frames(self, rows: np.ndarray, generator: np.random.Generator) -> list[Arrays]:
        """Return the inputs of each step of the sequences at `rows`. A stream is not augmented."""
        frames = [self.samples.load(indices.tolist()).inputs for indices in self.sequences[rows].T]
        return frames if self.state else [augment_inputs(frames[0], self.is_series, generator)]
