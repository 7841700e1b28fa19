"""Datasets of image, audio and array files, from a directory, a list or a vendor's calibration set."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from calibwb.collectors.dataset import IndexedDataset, InvalidSampleError, RawSource, locate_index
from calibwb.collectors.preprocessing import audio, image_decoding
from calibwb.collectors.preprocessing.audio_clips import ClipReader
from calibwb.collectors.preprocessing.pipeline import SamplePreprocessor
from calibwb.collectors.sources import file_lists, numpy_files, vendor_calibration_set
from calibwb.collectors.sources.file_lists import FileEntry
from calibwb.common.errors import InputError
from calibwb.common.findings import create_finding
from calibwb.common.formatting import format_name_list, format_shape
from calibwb.graph.passes.partition import extract_stage
from calibwb.layout.inference import derive_layouts
from calibwb.profiles.loader import load_profile
from calibwb.samples.sample_store import Sample

_SUFFIXES_BY_KIND = {"images": image_decoding.SUFFIXES, "arrays": numpy_files.SUFFIXES, "audio": audio.SUFFIXES}


def open_files(path: Path, preprocessor: SamplePreprocessor, temp_directory: Path) -> RawSource:
    """Return the samples of one file, a list file or a directory."""
    entries = _find_entries(path, preprocessor)
    counts = {
        kind: sum(entry.first_file.suffix.lower() in suffixes for entry in entries)
        for kind, suffixes in _SUFFIXES_BY_KIND.items()
    }
    kind = max(counts, key=counts.__getitem__)
    if not entries or not (counts[kind] or preprocessor.transform):
        raise InputError(
            f"{path} holds no usable sample. Give one table (CSV, TSV, Parquet, JSON, xlsx), .npy or .npz arrays, "
            "images or audio files; for a compiler's own set add `from_target`, and for anything else `transform`."
        )
    ignored_files = []
    if counts[kind]:
        suffixes = _SUFFIXES_BY_KIND[kind]
        ignored_files = [entry.first_file for entry in entries if entry.first_file.suffix.lower() not in suffixes]
        entries = [entry for entry in entries if entry.first_file.suffix.lower() in suffixes]
    files = [entry.first_file for entry in entries]
    has_one_file_per_sample = all(len(entry.files) == 1 for entry in entries)
    if kind == "arrays" and has_one_file_per_sample:
        raw_source = numpy_files.open_array_files(files, preprocessor, temp_directory)
    elif kind == "audio" and has_one_file_per_sample and not preprocessor.transform:
        raw_source = _open_audio_files(files, preprocessor, temp_directory)
    else:
        raw_source = _open_entries(path, entries, preprocessor, temp_directory)
    if ignored_files:
        message = f"Not {kind}, so left out: {format_name_list([file.name for file in ignored_files], 20)}."
        raw_source.dataset.findings.append(create_finding("note", "files-ignored", str(path), message))
    return _add_entry_labels(raw_source, [entry.label for entry in entries])


def open_vendor_set(path: Path, preprocessor: SamplePreprocessor, temp_directory: Path) -> RawSource:
    """Return the samples of a calibration set in the layout of `from_target`, restored to the model's layout."""
    model = preprocessor.model
    profile = load_profile(preprocessor.settings.from_target or "")
    layouts = derive_layouts(extract_stage(model.graph, "device"), profile, "auto")
    if [layout.model_shape for layout in layouts] != [list(shape) for shape in model.shapes.values()]:
        raise InputError(
            "The compiler's inputs are not this model's, as part of it runs on the host. Add `host_split='off'`."
        )
    vendor_set = vendor_calibration_set.read_vendor_set(path, layouts, temp_directory)

    def load_sample(index: int) -> Sample:
        origin, saved = vendor_set.load(index)
        for layout in layouts:
            if not layout.accepts_shape(saved[layout.name]):
                raise InputError(
                    f"{origin}: {profile.name} samples have shape {format_shape(layout.sample_shape)}, not "
                    f"{format_shape(saved[layout.name].shape)}. Check the set with `audit()`."
                )
        restored = (layout.invert_permutation(saved[layout.name]) for layout in layouts)
        return preprocessor.preprocess_item(dict(zip(model.dims, restored, strict=True)), origin)

    return RawSource(IndexedDataset(vendor_set.count, load_sample), files=vendor_set.files)


def _find_entries(path: Path, preprocessor: SamplePreprocessor) -> list[FileEntry]:
    if not path.is_dir():
        is_list = path.suffix.lower() in file_lists.LIST_SUFFIXES
        return file_lists.read_file_list(path) if is_list else [FileEntry({0: path})]
    files = file_lists.find_files(path)
    if labels_path := preprocessor.settings.labels_file:
        labels_path = labels_path.resolve()
        is_subdirectory = labels_path.is_dir() and not path.resolve().is_relative_to(labels_path)
        files = [
            file
            for file in files
            if file.resolve() != labels_path and not (is_subdirectory and file.resolve().is_relative_to(labels_path))
        ]
    model = preprocessor.model
    data_inputs = [name for name in model.dims if not (preprocessor.settings.preprocessor and model.is_mask(name))]
    files_by_directory: dict[Path, list[Path]] = {}
    for file in files:
        suffix = file.suffix.lower()
        if file.parent != path and suffix in file_lists.SAMPLE_SUFFIXES and suffix != ".npz":
            files_by_directory.setdefault(path / file.relative_to(path).parts[0], []).append(file)
    if len(data_inputs) > 1 and len(files_by_directory) > 1 and not preprocessor.transform:
        return list(map(FileEntry, file_lists.pair_input_directories(files_by_directory, data_inputs)))
    return file_lists.label_by_directory(path, files)


def _open_entries(
    path: Path, entries: Sequence[FileEntry], preprocessor: SamplePreprocessor, temp_directory: Path
) -> RawSource:
    input_names = list(preprocessor.model.dims)
    file_count = max(len(entry.files) for entry in entries)
    if file_count > len(input_names) and not preprocessor.transform:
        raise InputError(
            f"{path} lists {file_count} files for one sample, but the model has {len(input_names)} input(s). "
            "List one file for each input; give masks with `labels=DIRECTORY`, or combine the files in a `transform`."
        )

    def read_item(entry: FileEntry) -> Any:
        if preprocessor.transform:
            return entry.first_file if len(entry.files) == 1 else tuple(entry.files.values())
        if list(entry.files) == [0]:
            return entry.first_file
        item: dict[str, Any] = {}
        for key, file in entry.files.items():
            name = key if isinstance(key, str) else input_names[key]
            if file.suffix.lower() in numpy_files.SUFFIXES:
                item |= {
                    member or name: array for member, array in numpy_files.open_arrays(file, temp_directory).items()
                }
            else:
                item[name] = file
        return item

    def load_sample(index: int) -> Sample:
        return preprocessor.preprocess_item(read_item(entries[index]), str(entries[index].first_file))

    files = [entry.first_file for entry in entries]
    is_thread_safe = not preprocessor.transform and all(
        file.suffix.lower() in image_decoding.SUFFIXES for entry in entries for file in entry.files.values()
    )
    return RawSource(IndexedDataset(len(entries), load_sample, load_in_threads=is_thread_safe), files=files)


def _open_audio_files(files: Sequence[Path], preprocessor: SamplePreprocessor, temp_directory: Path) -> RawSource:
    """Cut each file into clips of the input's length. For an input of features, each file is one sample."""
    settings = preprocessor.settings
    sample_rate = preprocessor.hub.get_sample_rate() if settings.preprocessor else settings.sample_rate
    shape = preprocessor.get_waveform_shape()
    if shape is None:
        dataset = IndexedDataset(
            len(files), lambda index: preprocessor.preprocess_item(files[index], str(files[index]))
        )
        return RawSource(dataset, files=files, sample_rate=sample_rate)
    clip_length = max(shape)
    clip_counts = []
    sample_rates = set()
    for file in files:
        try:
            header = audio.read_header(file)
        except InvalidSampleError:
            clip_counts.append(1)
            continue
        sample_rates.add(sample_rate or header.sample_rate)
        clip_counts.append(max(header.get_length(sample_rate) // clip_length, 1))
    if len(sample_rates) > 1:
        raise InputError(
            f"The files have different sample rates, {sorted(sample_rates)}. Give the model's with `sample_rate`."
        )
    end_offsets = np.cumsum(clip_counts)
    reader = ClipReader(sample_rate, temp_directory)

    def load_clip(index: int) -> Sample:
        file_index, clip_index = locate_index(end_offsets, index)
        start = clip_index * clip_length
        clip = reader.read_clip(files[file_index], start, clip_length)
        return preprocessor.preprocess_item(clip, f"{files[file_index]} from {start}")

    return RawSource(
        IndexedDataset(int(end_offsets[-1]), load_clip),
        item_count=len(files),
        item_indices=np.repeat(np.arange(len(files)), clip_counts),
        files=files,
        file_end_offsets=end_offsets,
        sample_rate=next(iter(sample_rates), sample_rate),
    )


def _add_entry_labels(raw_source: RawSource, labels: Sequence[str]) -> RawSource:
    """Give each sample that has no label of its own the one of its file: a class name, or several numbers."""
    dataset = raw_source.dataset
    if not any(labels) or raw_source.class_names:
        return raw_source
    end_offsets = np.arange(1, len(labels) + 1) if raw_source.file_end_offsets is None else raw_source.file_end_offsets
    vectors = {label: _parse_vector(label) for label in labels}
    has_vectors = all(vector is not None for vector in vectors.values())

    def get_labels(indices: np.ndarray) -> np.ndarray:
        return np.array([labels[index] for index in np.searchsorted(end_offsets, indices, side="right")])

    def load_sample(index: int) -> Sample:
        sample = dataset.load(index)
        label = labels[locate_index(end_offsets, index)[0]]
        if sample.truth is not None:
            return sample
        return replace(sample, truth=vectors[label]) if has_vectors else replace(sample, class_name=label)

    class_names = () if has_vectors else sorted(set(labels) - {""})
    return replace(raw_source, dataset=replace(dataset, load=load_sample, strata=get_labels), class_names=class_names)


def _parse_vector(label: str) -> np.ndarray | None:
    words = label.split()
    try:
        return np.array(words, np.float32) if len(words) > 1 else None
    except ValueError:
        return None
