"""Decode WAV, FLAC, MP3 and Ogg files to mono waveforms of -1 to 1, with libsndfile."""

import io
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import soundfile

from calibwb.collectors.dataset import InvalidSampleError
from calibwb.common.errors import summarize_exception, wrap_as_input_error

SUFFIXES = (".wav", ".flac", ".mp3", ".ogg", ".opus")
_MAX_SAMPLE_RATE = 1_000_000
_MAX_RESAMPLED_LENGTH = 2**30
_BLOCK_LENGTH = 2**20


@dataclass(frozen=True)
class AudioHeader:
    """The number of frames of a recording, and their rate in Hz."""

    frame_count: int
    sample_rate: int

    def get_length(self, sample_rate: int | None) -> int:
        """Return the number of values at `sample_rate`, or at the recording's own rate if that is None."""
        return self.frame_count * (sample_rate or self.sample_rate) // self.sample_rate

    def check_resampled_length(self, sample_rate: int, origin: str) -> None:
        if self.get_length(sample_rate) > _MAX_RESAMPLED_LENGTH:
            raise InvalidSampleError(f"{origin}: it has over {_MAX_RESAMPLED_LENGTH:,} values at {sample_rate} Hz")


@dataclass(frozen=True)
class Waveform:
    """Mono `values` at `sample_rate` Hz."""

    values: np.ndarray
    sample_rate: int

    def resample(self, sample_rate: int | None, origin: str) -> "Waveform":
        """Return the waveform at `sample_rate`, or unchanged if that is None."""
        if sample_rate is None or sample_rate == self.sample_rate:
            return self
        AudioHeader(len(self.values), self.sample_rate).check_resampled_length(sample_rate, origin)
        from scipy.signal import resample_poly

        return Waveform(resample_poly(self.values, sample_rate, self.sample_rate).astype(np.float32), sample_rate)


@contextmanager
def open_audio(source: Path | bytes, origin: str) -> Iterator[soundfile.SoundFile]:
    """Yield the decoder of `source`. Raises InvalidSampleError if it is missing, damaged or empty."""
    try:
        file = io.BytesIO(source) if isinstance(source, bytes) else source.open("rb")
    except (OSError, ValueError) as error:
        raise InvalidSampleError(f"{origin}: {summarize_exception(error)}") from error
    try:
        with file, soundfile.SoundFile(file, "r") as decoder:
            if not decoder.frames:
                raise InvalidSampleError(f"{origin}: it has no frames")
            if decoder.samplerate > _MAX_SAMPLE_RATE:
                raise InvalidSampleError(f"{origin}: its sample rate is {decoder.samplerate} Hz")
            yield decoder
    except soundfile.LibsndfileError as error:
        raise InvalidSampleError(f"{origin}: {error.error_string.rstrip('.')}") from error


def is_audio(content: bytes) -> bool:
    """Whether `content` starts as a WAV, FLAC, Ogg or MP3 file does."""
    has_mpeg_sync = content[:1] == b"\xff" and content[1:2] >= b"\xe0"
    return has_mpeg_sync or content.startswith((b"RF64", b"fLaC", b"OggS", b"ID3")) or content[8:12] == b"WAVE"


def read_header(path: Path) -> AudioHeader:
    """Return the length and rate of the file `path`, without decoding it."""
    with open_audio(path, str(path)) as decoder:
        return AudioHeader(decoder.frames, decoder.samplerate)


def read_mono_values(decoder: soundfile.SoundFile, frame_count: int) -> np.ndarray:
    """Decode up to `frame_count` frames, and average their channels."""
    return decoder.read(frame_count, dtype="float32", always_2d=True).mean(axis=1)


def read_audio(source: Path | bytes, origin: str) -> Waveform:
    """Decode a whole file. Raises InvalidSampleError if it is missing, damaged or empty."""
    with open_audio(source, origin) as decoder:
        # The frame count in a header may be wrong, so it does not size a buffer.
        blocks = []
        while (block := read_mono_values(decoder, _BLOCK_LENGTH)).size:
            blocks.append(block)
        if not blocks:
            raise InvalidSampleError(f"{origin}: it has no frames")
        return Waveform(np.concatenate(blocks), decoder.samplerate)


def convert_audio_dict(value: Mapping[str, Any], origin: str) -> Waveform:
    """Return the waveform of `{"array": values, "sampling_rate": rate}`, the convention of Hugging Face."""
    with wrap_as_input_error(f"{origin} is not audio", "Give a mono 'array' of -1 to 1 and its 'sampling_rate' in Hz."):
        waveform = Waveform(np.asarray(value["array"], np.float32), int(value["sampling_rate"]))
        if waveform.values.ndim != 1 or not 0 < waveform.sample_rate <= _MAX_SAMPLE_RATE:
            raise ValueError(f"it has {waveform.values.ndim} axes and a rate of {waveform.sample_rate} Hz")
    if not waveform.values.size:
        raise InvalidSampleError(f"{origin}: it has no frames")
    return waveform
