"""Open audio files, tables of series and arrays as streams."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import numpy as np

from calibwb.collectors.dataset import InvalidSampleError
from calibwb.collectors.preprocessing import audio
from calibwb.collectors.preprocessing.audio_clips import ClipReader
from calibwb.collectors.preprocessing.pipeline import SamplePreprocessor
from calibwb.collectors.sources import file_lists, numpy_files, tabular
from calibwb.collectors.sources.huggingface import is_hub_dataset
from calibwb.collectors.streams.frames import Stream, list_time_axes
from calibwb.common.errors import InputError, wrap_as_input_error
from calibwb.common.findings import Finding, create_finding
from calibwb.common.formatting import format_name_list

_DATA_ADVICE = "With `state`, give audio files, a table of series, or arrays of [steps, channels], one for each stream."


@dataclass
class StreamReader:
    """Opens `data` and then `eval_data`, which must have the same sample rate or columns."""

    preprocessor: SamplePreprocessor
    temp_directory: Path
    preprocessing: dict[str, str] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    is_series: bool = False
    _reference_series: Any = None

    def open_streams(self, data: Any) -> list[Stream]:
        if not self.preprocessor.transform and tabular.is_table(data, self.preprocessor):
            return self._open_series(data)
        streams = []
        skip_reasons = []
        for index, item in enumerate(self._list_items(data)):
            try:
                streams.append(self._open_item(item, str(item) if isinstance(item, Path) else f"stream {index}"))
            except InvalidSampleError as error:
                skip_reasons.append(str(error))
        if not streams:
            reason = f" The first was {skip_reasons[0]}." if skip_reasons else ""
            raise InputError(f"No usable stream was found.{reason} {_DATA_ADVICE}")
        if skip_reasons:
            message = f"{len(skip_reasons)} unusable item(s) were skipped: {format_name_list(skip_reasons, 20)}."
            self.findings.append(create_finding("warning", "samples-skipped", "", message, "Repair or remove them."))
        return streams

    def _list_items(self, data: Any) -> Iterable[Any]:
        if isinstance(data, np.ndarray | Mapping):
            return [data]
        if not isinstance(data, Path):
            if is_hub_dataset(data) or not isinstance(data, Iterable):
                raise InputError(f"A {type(data).__name__} cannot be read as streams. {_DATA_ADVICE}")
            return (Path(item) if isinstance(item, str) else item for item in data)
        if data.is_dir():
            files = file_lists.find_files(data)
        elif data.suffix.lower() in file_lists.LIST_SUFFIXES:
            files = [entry.first_file for entry in file_lists.read_file_list(data)]
        else:
            files = [data]
        known_files = [file for file in files if file.suffix.lower() in (*audio.SUFFIXES, *numpy_files.SUFFIXES)]
        return known_files or (files if self.preprocessor.transform else [])

    def _open_item(self, item: Any, name: str) -> Stream:
        if transform := self.preprocessor.transform:
            self.preprocessing["transform"] = self.preprocessor.settings.transform or getattr(
                transform, "__name__", "a function"
            )
            with wrap_as_input_error(f"The transform failed on {name}", "Check the function on that item."):
                item = transform(item)
        if isinstance(item, Path):
            return self._open_audio(item) if item.suffix.lower() in audio.SUFFIXES else self._open_array(item, name)
        path = Path(mkdtemp(dir=self.temp_directory)) / "stream.npy"
        with wrap_as_input_error(f"{name} is not an array of numbers", _DATA_ADVICE):
            values = item[self.preprocessor.model.primary_input] if isinstance(item, Mapping) else item
            np.save(path, np.asarray(values), allow_pickle=False)
        return self._open_array(path, name)

    def _open_array(self, path: Path, name: str) -> Stream:
        input_name = self.preprocessor.model.primary_input

        def open_array() -> np.ndarray:
            arrays = numpy_files.open_arrays(path, self.temp_directory)
            array = next(iter(arrays.values())) if len(arrays) == 1 else arrays.get(input_name)
            if array is None or not array.ndim or not array.size or array.dtype.kind not in "fiub":
                raise InputError(f"{name} has no array of time steps for the input '{input_name}'. {_DATA_ADVICE}")
            return array

        step_count, *sizes = open_array().shape
        channel_count = int(np.prod(sizes))

        def read_steps(first: int, count: int) -> np.ndarray:
            return np.array(open_array()[first : first + count]).reshape(-1, channel_count)

        return Stream(name, step_count, channel_count, read_steps)

    def _open_audio(self, path: Path) -> Stream:
        header = audio.read_header(path)
        sample_rate = self.preprocessor.settings.sample_rate or header.sample_rate
        description = f"mono at {sample_rate} Hz"
        if self.preprocessing.setdefault("audio", description) != description:
            raise InputError(f"{path} differs from earlier files in sample rate. Give the model's with `sample_rate`.")

        def read_steps(first: int, count: int) -> np.ndarray:
            return self._clip_reader.read_clip(path, first, count).values[:, None]

        return Stream(str(path), header.get_length(sample_rate), 1, read_steps)

    @cached_property
    def _clip_reader(self) -> ClipReader:
        return ClipReader(self.preprocessor.settings.sample_rate, self.temp_directory)

    def _open_series(self, data: Any) -> list[Stream]:
        from calibwb.collectors.series.source import read_series

        model = self.preprocessor.model
        settings = self.preprocessor.settings
        shape = model.shapes[model.primary_input]
        table = tabular.open_table(data, None, self.preprocessor, self.temp_directory)
        for name in settings.columns:
            table.get_column(name)
        # Columns are the channels of one stream if they fit the input together, and otherwise a stream each.
        channel_counts = [size for size in shape if size > 1]
        series_set = read_series(table, model, settings, channel_counts or [1], self._reference_series)
        if not list_time_axes(shape, series_set.channel_count, settings) and list_time_axes(shape, 1, settings):
            series_set = read_series(table, model, settings, [1], self._reference_series)
        self.is_series = True
        self._reference_series = self._reference_series or series_set
        self.preprocessing.setdefault("columns", ", ".join(series_set.value_columns))
        self.findings += series_set.findings
        return [
            Stream(f"{table.path.name} {series.name}".strip(), len(series), len(series.columns), series.read_steps)
            for series in series_set.series
        ]
