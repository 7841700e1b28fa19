"""The data source of the task `transcription`."""

import logging
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from calibwb.collectors.config import CollectConfig
from calibwb.collectors.dataset import (
    DataSource,
    IndexedDataset,
    InvalidSampleError,
    RawSource,
    load_first_sample,
    locate_index,
)
from calibwb.collectors.preprocessing import audio
from calibwb.collectors.preprocessing.audio import AudioHeader
from calibwb.collectors.preprocessing.audio_clips import ClipReader
from calibwb.collectors.preprocessing.pipeline import SamplePreprocessor
from calibwb.collectors.source_model import SourceModel
from calibwb.collectors.sources.huggingface import is_hub_dataset
from calibwb.collectors.speech import decoders
from calibwb.collectors.speech.recordings import Recording, list_recordings
from calibwb.collectors.speech.utterances import UtterancePreprocessor
from calibwb.common.errors import InputError, wrap_as_input_error
from calibwb.common.findings import Finding, create_finding
from calibwb.common.formatting import format_name_list
from calibwb.common.plugins import import_optional_dependency
from calibwb.metrics.tasks import TaskSpec
from calibwb.metrics.transcription.text import NORMALIZATION
from calibwb.metrics.transcription.whisper import WhisperDecoder
from calibwb.samples.sample_store import Sample

logger = logging.getLogger(__name__)

_MAX_DEFAULT_SECONDS = 30
_DEFAULT_SAMPLE_RATE = 16_000

ItemReader = Callable[[Any, SamplePreprocessor, Path], RawSource]


def open_speech_source(
    data: Any, eval_data: Any, base: SamplePreprocessor, temp_directory: Path, read_items: ItemReader
) -> DataSource:
    """Return the utterances of `data` and `eval_data`. `read_items` opens a source that is not audio files."""
    settings = base.settings
    model_name = decoders.get_model_name(settings)
    model = _fix_waveform_length(base, data if eval_data is None else eval_data)
    preprocessor = UtterancePreprocessor(model, settings, base.transform)

    def open_dataset(source: Any, is_scored: bool) -> IndexedDataset:
        if _is_file_source(source):
            return _open_recordings(list_recordings(Path(source), settings, is_scored), preprocessor, temp_directory)
        if is_scored and settings.labels_file:
            raise InputError("A file of transcripts needs audio files as data. For rows, give their key as `labels`.")
        return read_items(source, preprocessor, temp_directory).dataset

    datasets = [open_dataset(data, eval_data is None)]
    if eval_data is not None:
        datasets.append(open_dataset(eval_data, True))
    first_sample = load_first_sample(datasets[-1])
    if not model.is_static and first_sample:
        model = model.with_shapes({name: array.shape for name, array in first_sample.inputs.items()})
    output, decoder = decoders.find_decoder(model.graph, model_name)
    has_truth = first_sample is not None and first_sample.truth is not None
    findings = [finding for dataset in datasets for finding in dataset.findings]
    if not has_truth:
        message = "No transcripts were found, so WER and CER compare INT8 with the transcripts of FP32."
        findings.append(create_finding("note", "no-transcripts", "", message, "Give them with `labels`."))
    if isinstance(decoder, WhisperDecoder):
        message = f"Scoring runs {decoder.describe()}. The study does not store it: scoring needs that model."
        findings.append(create_finding("note", "external-decoder", output, message))
    return DataSource(
        datasets[0],
        None if eval_data is None else datasets[1],
        TaskSpec(kind="transcription", output=output, has_truth=has_truth, text_decoder=decoder),
        {"decoding": decoder.describe(), "text normalization": NORMALIZATION},
        findings,
        model,
    )


def add_default_waveform_shape(model: Any, scored_data: Any, settings: CollectConfig) -> CollectConfig:
    """Return `settings` with a `shape` that holds whole utterances, if `model` is a hub model of waveforms."""
    if settings.task != "transcription" or settings.shape or not (isinstance(model, str) and model.startswith("hf:")):
        return settings
    name = model.removeprefix("hf:").removeprefix("//")
    transformers = import_optional_dependency("transformers")
    with wrap_as_input_error(f"Cannot load {model}", "Give a speech model that was saved with its feature extractor."):
        extractor = transformers.AutoFeatureExtractor.from_pretrained(
            settings.preprocessor or name, trust_remote_code=False
        )
    if extractor.feature_size != 1:
        return settings
    length = _choose_waveform_length(scored_data, settings, extractor.sampling_rate)
    return settings.replace(shape={extractor.model_input_names[0]: [1, length]})


def _choose_waveform_length(scored_data: Any, settings: CollectConfig, sample_rate: int | None) -> int:
    """Return the length of the longest recording in `scored_data`, in whole seconds up to `_MAX_DEFAULT_SECONDS`."""
    headers = []
    if _is_file_source(scored_data) and Path(scored_data).exists():
        recordings = list_recordings(Path(scored_data), settings, with_transcripts=False)
        headers = [header for header in map(_try_read_header, recordings) if header]
    seconds = max((header.frame_count / header.sample_rate for header in headers), default=_MAX_DEFAULT_SECONDS)
    sample_rate = sample_rate or (headers[0].sample_rate if headers else _DEFAULT_SAMPLE_RATE)
    length = min(math.ceil(seconds), _MAX_DEFAULT_SECONDS) * sample_rate
    logger.info("The waveform input has %d values at %d Hz", length, sample_rate)
    return length


def _is_file_source(data: Any) -> bool:
    return isinstance(data, str | Path) and not is_hub_dataset(data)


def _fix_waveform_length(preprocessor: SamplePreprocessor, scored_data: Any) -> SourceModel:
    """Return the model with static shapes, if its inputs are a waveform and masks of a dynamic length."""
    model = preprocessor.model
    settings = preprocessor.settings
    if model.is_static or any(dims is None or len(dims) != 2 for dims in model.dims.values()):
        return model
    sample_rate = preprocessor.hub.get_sample_rate() if settings.preprocessor else settings.sample_rate
    shape = (model.batch_size, _choose_waveform_length(scored_data, settings, sample_rate))
    return model.with_shapes(dict.fromkeys(model.dims, shape))


def _try_read_header(recording: Recording) -> AudioHeader | None:
    """Return None for a damaged file, which the sampler reports if it draws it."""
    with suppress(InvalidSampleError):
        return audio.read_header(recording.path)
    return None


def _open_recordings(
    recordings: Sequence[Recording], preprocessor: UtterancePreprocessor, temp_directory: Path
) -> IndexedDataset:
    """A recording with a transcript is one sample. Without transcripts, a long recording is cut into clips."""
    findings: list[Finding] = []
    if any(recording.text is not None for recording in recordings):
        recordings = _select_scorable(recordings, preprocessor, findings)
    elif not preprocessor.has_transform and preprocessor.max_length:
        return _open_clips(recordings, preprocessor, preprocessor.max_length, temp_directory)

    def load_sample(index: int) -> Sample:
        recording = recordings[index]
        return preprocessor.preprocess_item(recording.path, str(recording.path), recording.text)

    return IndexedDataset(len(recordings), load_sample, findings=findings)


def _open_clips(
    recordings: Sequence[Recording], preprocessor: UtterancePreprocessor, clip_length: int, temp_directory: Path
) -> IndexedDataset:
    lengths = [_get_length(recording, preprocessor) for recording in recordings]
    end_offsets = np.cumsum([max(length // clip_length, 1) for length in lengths])
    reader = ClipReader(preprocessor.sample_rate, temp_directory)

    def load_clip(index: int) -> Sample:
        file_index, clip_index = locate_index(end_offsets, index)
        path = recordings[file_index].path
        start = clip_index * clip_length
        return preprocessor.preprocess_item(reader.read_clip(path, start, clip_length), f"{path} from {start}")

    return IndexedDataset(int(end_offsets[-1]), load_clip)


def _get_length(recording: Recording, preprocessor: UtterancePreprocessor) -> int:
    header = _try_read_header(recording)
    return header.get_length(preprocessor.sample_rate) if header else 0


def _select_scorable(
    recordings: Sequence[Recording], preprocessor: UtterancePreprocessor, findings: list[Finding]
) -> list[Recording]:
    """Return the recordings that have a transcript and fit the input, and append `findings` about the others."""
    if names := [recording.path.name for recording in recordings if recording.text is None]:
        message = f"{len(names)} recording(s) have no transcript, and were left out: {format_name_list(names)}."
        findings.append(create_finding("warning", "transcripts-missing", "", message, "Add their transcripts."))
    labelled = [recording for recording in recordings if recording.text is not None]
    max_length = None if preprocessor.has_transform else preprocessor.max_length
    if max_length is None:
        return labelled
    lengths = {recording: _get_length(recording, preprocessor) for recording in labelled}
    selected = [recording for recording in labelled if lengths[recording] <= max_length]
    if names := [recording.path.name for recording in labelled if lengths[recording] > max_length]:
        message = (
            f"{len(names)} of {len(labelled)} utterances exceed the input's {max_length:,} values, and cannot be "
            f"scored against their transcripts: {format_name_list(names)}."
        )
        fix = "Split them into shorter utterances."
        if shape := preprocessor.get_waveform_shape():
            sizes = ",".join(str(max(lengths.values()) + 1 if size == max_length else size) for size in shape)
            name = preprocessor.model.primary_input
            fix = f"Split them, or use a longer input if the model allows it: `shape={{{name!r}: {sizes!r}}}`."
        if not selected:
            raise InputError(f"{message} {fix}")
        findings.append(create_finding("warning", "utterances-too-long", "", f"{message} They were left out.", fix))
    return selected
