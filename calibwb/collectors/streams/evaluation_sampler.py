"""Run the FP32 model along new streams, none of which is set aside for calibration."""

from pathlib import Path
from typing import Any

from calibwb.collectors.preprocessing.pipeline import SamplePreprocessor
from calibwb.collectors.streams.frames import Stream, Stretch
from calibwb.collectors.streams.sampler import StreamSampler
from calibwb.collectors.streams.splitting import draw_stretches
from calibwb.common.errors import InputError
from calibwb.common.findings import create_finding
from calibwb.samples.sample_store import SampleStore

_STRETCH_COUNT = 6


class EvaluationStreamSampler(StreamSampler):
    """Draws up to `max_frames` frames as held-out stretches."""

    def __init__(self, data: Any, preprocessor: SamplePreprocessor, temp_directory: Path, max_frames: int) -> None:
        self._max_frames = max_frames
        super().__init__(data, None, preprocessor, temp_directory)

    def write_frames(self, directory: Path) -> SampleStore:
        frames = SampleStore.write(directory, self._run_stretches(self._holdout, "Running the streams"))
        if not len(frames):
            raise InputError("Every frame holds NaN or infinity. Check the data.")
        return frames

    def _draw_parts(self, streams: list[Stream], eval_streams: list[Stream]) -> tuple[list[Stretch], ...]:
        stretches = self._list_whole_streams(streams)
        frame_count = sum(len(stretch.frames) for stretch in stretches)
        if frame_count > self._max_frames:
            message = f"{self._max_frames:,} of the {frame_count:,} frames were evaluated."
            self._findings.append(create_finding("note", "samples-drawn", "", message, "For more, raise `samples`."))
        return [], [], draw_stretches(stretches, self._max_frames, _STRETCH_COUNT, 0, self._rng)
