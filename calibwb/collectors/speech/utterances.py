"""Convert one utterance to a sample, whole and with its transcript."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from calibwb.collectors.config import CollectConfig
from calibwb.collectors.dataset import InvalidSampleError
from calibwb.collectors.preprocessing import audio
from calibwb.collectors.preprocessing.audio import Waveform
from calibwb.collectors.preprocessing.pipeline import SamplePreprocessor
from calibwb.collectors.source_model import SourceModel
from calibwb.collectors.speech.transcripts import TEXT_COLUMNS
from calibwb.common.errors import InputError, wrap_as_input_error
from calibwb.metrics.transcription.text import MAX_TRANSCRIPT_LENGTH, encode_transcript
from calibwb.samples.sample_store import Sample, escape_surrogates


class UtterancePreprocessor(SamplePreprocessor):
    """An item is audio, a pair (audio, transcript), or a row with both. `transform` receives only the audio."""

    def __init__(self, model: SourceModel, settings: CollectConfig, transform: Callable[[Any], Any] | None) -> None:
        # The transform is applied here, so that the length of its result can be checked.
        super().__init__(model, settings, None)
        self._audio_transform = transform

    @cached_property
    def sample_rate(self) -> int | None:
        return self.hub.get_sample_rate() if self.settings.preprocessor else self.settings.sample_rate

    @cached_property
    def max_length(self) -> int | None:
        """The number of waveform values that the input holds, or None if that is unknown."""
        if shape := self.get_waveform_shape():
            return max(shape)
        return self.hub.get_window_length() if self.settings.preprocessor else None

    @property
    def has_transform(self) -> bool:
        return self._audio_transform is not None

    def find_label_key(self, keys: Sequence[str]) -> str | None:
        """A transcript is no class name, so the readers see no label."""
        return None

    def preprocess_batch(self, item: Any, origin: str) -> list[Sample]:
        return [self.preprocess_item(item, origin)]

    def preprocess_item(self, item: Any, origin: str, truth: Any = None) -> Sample:
        """Return `item` as one sample. `truth` replaces the item's own transcript.

        Raises:
            InvalidSampleError: The item has a transcript, and its audio does not fit the input.
        """
        content, text = self._split_item(item, origin)
        text = text if truth is None else truth
        if text is not None and not isinstance(text, str):
            raise InputError(f"{origin}: its transcript is of type {type(text).__name__}. Give text.")
        if isinstance(content, str):
            content = Path(content)
        content = self._prepare_content(content, origin)
        sample = super().preprocess_item(content, origin)
        if self._audio_transform:
            name = self.settings.transform or getattr(self._audio_transform, "__name__", "a function")
            sample.preprocessing["transform"] = name
        if text is None:
            return sample
        if self._is_cropped(content, sample):
            raise InvalidSampleError(f"{origin}: the utterance is longer than the model's input")
        text = escape_surrogates(text)
        if len(text) > MAX_TRANSCRIPT_LENGTH:
            raise InvalidSampleError(f"{origin}: its transcript has over {MAX_TRANSCRIPT_LENGTH:,} characters")
        return replace(sample, truth=encode_transcript(text))

    def _is_cropped(self, content: Any, sample: Sample) -> bool:
        name = self.model.primary_input
        if not isinstance(content, Waveform):
            features = content[name] if isinstance(content, Mapping) else content
            return math.prod(np.shape(features)) > sample.inputs[name].size
        if self.max_length is not None:
            return len(content.values) > self.max_length
        return self.hub.count_feature_values(content, sample.origin) > sample.inputs[name].size

    def _split_item(self, item: Any, origin: str) -> tuple[Any, Any]:
        if isinstance(item, tuple | list) and len(item) == 2 and isinstance(item[1], str):
            return item[0], item[1]
        if not isinstance(item, Mapping):
            return item, None
        if self.label_key and self.label_key not in item:
            raise InputError(f"`labels={self.label_key!r}` is neither an existing file nor a key of {origin}.")
        text_key = self.label_key or next((key for key in TEXT_COLUMNS if key in item), None)
        text = None if text_key is None else item[text_key]
        audio_key = next((key for key in (*self.settings.columns, "audio") if key in item), None)
        return item if audio_key is None else item[audio_key], text

    def _prepare_content(self, content: Any, origin: str) -> Any:
        """Return a waveform at the model's sample rate, or the arrays that the transform returns."""
        if self._audio_transform:
            with wrap_as_input_error(f"The transform failed on {origin}", "Check the function on that item."):
                content = self._audio_transform(content)
        if isinstance(content, Path):
            content = audio.read_audio(content, str(content))
        elif isinstance(content, Mapping) and "array" in content:
            content = audio.convert_audio_dict(content, origin)
        if isinstance(content, Waveform):
            return content.resample(self.sample_rate, origin)
        if not self._audio_transform:
            raise InputError(
                f"{origin} is not audio. Give a file's path, or a mapping of 'array' and 'sampling_rate'. "
                "In a row, name its key with `columns`."
            )
        if isinstance(content, tuple):
            return dict(zip(self.model.dims, content, strict=False))
        return content
