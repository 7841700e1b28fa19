"""Hugging Face data sets: saved, streamed from the hub, or given from Python.

Each function imports `datasets` itself, because that import takes about a second.
"""

import io
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from calibwb.collectors.dataset import IndexedDataset, InvalidSampleError, RawSource
from calibwb.collectors.preprocessing import audio
from calibwb.collectors.preprocessing.pipeline import SamplePreprocessor
from calibwb.collectors.sources.iterables import open_python_data, sample_stream
from calibwb.common.errors import InputError, make_unknown_name_error, summarize_exception, wrap_as_input_error
from calibwb.samples.sample_store import Sample


def is_hub_dataset(data: Any) -> bool:
    """Whether `data` is an hf:// address, a saved data set's directory or an object of the `datasets` package."""
    if not isinstance(data, str | Path):
        return type(data).__module__.startswith("datasets.")
    return str(data).startswith("hf://") or any(
        (Path(data) / name).is_file() for name in ("state.json", "dataset_dict.json")
    )


def open_hub_dataset(data: Any, preprocessor: SamplePreprocessor, temp_directory: Path) -> RawSource:
    """Return a uniform draw from the whole split. A stream is read to its end, and only drawn rows are decoded."""
    import datasets

    with wrap_as_input_error(f"Cannot open the data set {data}", "Check its name and `split`."):
        rows = _load_split(data, preprocessor.settings.split or "train")
        if not hasattr(rows, "features"):
            return open_python_data(rows, preprocessor, temp_directory)
        features = rows.features or {}
        media_features = {
            name: feature
            for name, feature in features.items()
            if isinstance(feature, datasets.Image | datasets.Audio) and feature.decode
        }
        # A caller's own data set may have a transform or a format that needs the decoded values.
        if not isinstance(data, str | Path):
            media_features = {name: item for name, item in media_features.items() if isinstance(item, datasets.Audio)}
        for name, feature in media_features.items():
            rows = rows.cast_column(name, type(feature)(decode=False))
    label_key = preprocessor.find_label_key(list(features))
    class_names = features[label_key].names if isinstance(features.get(label_key), datasets.ClassLabel) else ()

    def decode_row(row: Mapping[str, Any]) -> dict[str, Any]:
        return {
            name: _decode_media(media_features[name], value) if name in media_features and value else value
            for name, value in row.items()
        }

    def load_sample(index: int) -> Sample:
        with wrap_as_input_error(f"Cannot read row {index} of {data}", "Save the data set again."):
            row = rows[int(index)]
        return preprocessor.preprocess_item(decode_row(row), f"item {index}")

    has_text_labels = getattr(features.get(label_key), "dtype", None) in ("string", "large_string")
    if isinstance(rows, datasets.Dataset) and not has_text_labels:
        raw_source = RawSource(IndexedDataset(len(rows), load_sample))
    else:
        raw_source = sample_stream(rows, preprocessor, temp_directory, decode=decode_row)
    return (
        _map_indices_to_class_names(raw_source, class_names)
        if class_names and not preprocessor.transform
        else raw_source
    )


def _load_split(data: Any, split: str) -> Any:
    import datasets

    if isinstance(data, str | Path) and str(data).startswith("hf://"):
        name, _, config = str(data).removeprefix("hf://").removeprefix("datasets/").partition(":")
        return datasets.load_dataset(name, config or None, split=split, streaming=True)
    loaded = datasets.load_from_disk(str(data)) if isinstance(data, str | Path) else data
    if isinstance(loaded, dict) and split not in loaded:
        raise make_unknown_name_error("split", split, map(str, loaded))
    return loaded[split] if isinstance(loaded, dict) else loaded


def _decode_media(feature: Any, value: Mapping[str, Any]) -> Any:
    """Decode an Image or Audio value, which has `bytes` or a `path`. Common audio formats need no torchcodec."""
    import datasets

    origin = value.get("path") or "a row of the data set"
    try:
        content = value.get("bytes")
        if content is None:
            with datasets.utils.file_utils.xopen(value["path"], "rb") as file:
                content = file.read()
        if isinstance(feature, datasets.Image):
            return Image.open(io.BytesIO(content))
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise InvalidSampleError(f"{origin}: {summarize_exception(error)}") from error
    if audio.is_audio(content):
        return audio.read_audio(content, origin).resample(feature.sampling_rate, origin)
    with wrap_as_input_error(
        f"Cannot decode {origin}", "Install torchcodec for this format, or give WAV, FLAC, MP3 or Ogg files."
    ):
        decoded = feature.decode_example({"bytes": content, "path": None}).get_all_samples()
    return audio.Waveform(decoded.data.mean(dim=0).numpy(), decoded.sample_rate)


def _map_indices_to_class_names(raw_source: RawSource, class_names: list[str]) -> RawSource:
    """Replace ClassLabel indices by names, because two data sets may number one class differently."""
    dataset = raw_source.dataset

    def load_sample(index: int) -> Sample:
        sample = dataset.load(index)
        if sample.truth is None:
            return sample
        if sample.truth.size != 1 or not np.isin(sample.truth, np.arange(-1, len(class_names))).all():
            raise InputError(f"{sample.origin}: its label is not one of the {len(class_names)} declared classes.")
        class_index = int(sample.truth.item())
        # The index -1 marks an unlabelled row.
        return replace(sample, truth=None, class_name=class_names[class_index] if class_index >= 0 else "")

    return replace(
        raw_source, dataset=replace(dataset, load=load_sample), class_names=class_names, has_class_order=True
    )
