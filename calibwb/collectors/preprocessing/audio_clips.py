"""Read clips of audio files in any order, in constant memory."""

import logging
import math
import tempfile
from pathlib import Path

import numpy as np

from calibwb.collectors.dataset import InvalidSampleError
from calibwb.collectors.preprocessing import audio
from calibwb.collectors.preprocessing.audio import Waveform

logger = logging.getLogger(__name__)

_BLOCK_LENGTH = 2**20
# The filter of scipy's resample_poly extends this many periods of the lower sample rate to each side.
_FILTER_HALF_WIDTH = 10
_DTYPE = np.dtype(np.float32)


class ClipReader:
    """Reads clips at `sample_rate`, or at each file's own rate if that is None.

    A file that needs resampling, or whose codec is lossy, is converted once, into a file under `temp_directory`.
    """

    def __init__(self, sample_rate: int | None, temp_directory: Path) -> None:
        self._sample_rate = sample_rate
        self._directory = Path(tempfile.mkdtemp(prefix="audio", dir=temp_directory))
        self._converted_paths: dict[Path, Path] = {}

    def read_clip(self, file: Path, start: int, length: int) -> Waveform:
        """Return `length` values from the index `start`, or fewer at the end of `file`.

        Raises:
            InvalidSampleError: `file` is damaged, or has no value at `start`.
        """
        with audio.open_audio(file, str(file)) as decoder:
            sample_rate = self._sample_rate or decoder.samplerate
            # After a seek, a lossy decoder does not return the same values as from the start of the file.
            if sample_rate == decoder.samplerate and decoder.subtype.startswith(("PCM", "FLOAT", "DOUBLE")):
                decoder.seek(min(start, decoder.frames))
                values = audio.read_mono_values(decoder, length)
            else:
                values = None
        if values is None:
            if file not in self._converted_paths:
                self._converted_paths[file] = self._convert_file(file, sample_rate)
            values = _read_values(self._converted_paths[file], start, length)
        if not values.size:
            raise InvalidSampleError(f"{file}: it has no frames from {start} on")
        return Waveform(values, sample_rate)

    def _convert_file(self, file: Path, sample_rate: int) -> Path:
        logger.debug("Decoding %s at %d Hz", file, sample_rate)
        decoded_path = self._directory / f"{len(self._converted_paths)}.decoded"
        audio.read_header(file).check_resampled_length(sample_rate, str(file))
        with decoded_path.open("wb") as output, audio.open_audio(file, str(file)) as decoder:
            source_rate = decoder.samplerate
            while (block := audio.read_mono_values(decoder, _BLOCK_LENGTH)).size:
                output.write(block.tobytes())
        if source_rate == sample_rate:
            return decoded_path
        resampled_path = decoded_path.with_suffix(".resampled")
        _resample_file(decoded_path, source_rate, resampled_path, sample_rate, str(file))
        decoded_path.unlink()
        return resampled_path


def _read_values(path: Path, start: int, length: int) -> np.ndarray:
    with path.open("rb") as file:
        file.seek(start * _DTYPE.itemsize)
        return np.frombuffer(file.read(length * _DTYPE.itemsize), _DTYPE)


def _resample_file(source: Path, source_rate: int, destination: Path, sample_rate: int, origin: str) -> None:
    """Resample in overlapping blocks that start on an output value, which equals resampling the whole waveform."""
    period = source_rate // math.gcd(source_rate, sample_rate)
    downsampling_ratio = source_rate / sample_rate
    overlap = period * math.ceil((_FILTER_HALF_WIDTH + 1) * max(downsampling_ratio, 1) / period)
    block_length = period * math.ceil(_BLOCK_LENGTH * min(downsampling_ratio, 1) / period)
    with destination.open("wb") as output:
        for start in range(0, source.stat().st_size // _DTYPE.itemsize, block_length):
            context_length = min(overlap, start)
            block = _read_values(source, start - context_length, context_length + block_length + overlap)
            values = Waveform(block, source_rate).resample(sample_rate, origin).values
            values = values[context_length * sample_rate // source_rate :]
            output.write(values[: block_length * sample_rate // source_rate].tobytes())
