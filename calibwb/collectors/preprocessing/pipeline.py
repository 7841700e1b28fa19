"""Convert an item of a source (a path, an image, text, arrays or a row) to a sample."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from calibwb.collectors.config import CollectConfig
from calibwb.collectors.input_adapter import InputAdapter, crop_or_pad
from calibwb.collectors.preprocessing import audio
from calibwb.collectors.preprocessing.audio import Waveform
from calibwb.collectors.preprocessing.huggingface import HubPreprocessor
from calibwb.collectors.preprocessing.image import ImageGeometry, ImagePreprocessor
from calibwb.collectors.source_model import SourceModel
from calibwb.common.errors import InputError, wrap_as_input_error
from calibwb.common.formatting import format_name_list, format_shape
from calibwb.graph.ir import Shape
from calibwb.samples.sample_store import Sample

LABEL_NAMES = ("label", "labels", "target", "class", "y", "truth")
TEXT_NAMES = ("text", "sentence", "content", "review")
_IMAGE_NAMES = ("image", "img", "pixel_values", "audio")
_MAX_ORIGIN_LENGTH = 300
_IGNORED_PIXEL = 255


@dataclass(frozen=True)
class TextPair:
    """Two texts that a tokenizer joins into one sequence, such as a question and its context."""

    first: str
    second: str


@dataclass
class _UnpackedItem:
    """An item's values by input name, and what is recorded about it. `text` replaces the origin of a text item."""

    origin: str
    arrays: dict[str, Any] = field(default_factory=dict)
    truth: Any = None
    text: str = ""
    notes: list[str] = field(default_factory=list)
    preprocessing: dict[str, str] = field(default_factory=dict)


class SamplePreprocessor:
    """Applies the user's transform, or the built-in preprocessing that fits an item.

    Each sample records the preprocessing that produced it, so no result depends on the order of calls.
    """

    def __init__(self, model: SourceModel, settings: CollectConfig, transform: Callable[[Any], Any] | None) -> None:
        self.model = model
        self.settings = settings
        self.transform = transform
        self.adapter = InputAdapter(model)
        self.hub = HubPreprocessor(model, settings)
        self.label_key = None if settings.labels_file else settings.labels

    def preprocess_item(self, item: Any, origin: str, truth: Any = None) -> Sample:
        """Return `item` as one sample. `truth` replaces the item's own."""
        unpacked = self._unpack_item(item, origin)
        own_truth = self._convert_truth(unpacked.truth if truth is None else truth, origin)
        return self._create_sample(unpacked, unpacked.arrays, unpacked.text or origin, own_truth)

    def preprocess_batch(self, item: Any, origin: str) -> list[Sample]:
        """Return the samples of an item that may be a batch, as from a DataLoader."""
        unpacked = self._unpack_item(item, origin)
        truth = self._convert_truth(unpacked.truth, origin)
        count = self.adapter.count_samples(unpacked.arrays, origin)
        if count is None:
            return [self._create_sample(unpacked, unpacked.arrays, unpacked.text or origin, truth)]
        if truth is not None and truth.shape[:1] != (count,):
            raise InputError(
                f"{origin} has {count} samples, but labels of shape {format_shape(truth.shape)}. Give one for each."
            )
        inputs = {name: unpacked.arrays[name] for name in self.model.dims}
        return [
            self._create_sample(
                unpacked, select_row(inputs, row), f"{origin}, row {row}", None if truth is None else truth[row, ...]
            )
            for row in range(count)
        ]

    def get_image_geometry(self) -> ImageGeometry:
        """Return how images are resized to the primary input, which is also how their masks must be."""
        if self.settings.preprocessor:
            return self.hub.get_image_geometry()
        return self._create_image_preprocessor(self.model.primary_input).geometry

    def get_waveform_shape(self) -> Shape | None:
        """Return the shape of one item if the primary input takes a waveform, and None if it takes features."""
        dims = self.model.dims[self.model.primary_input] or []
        if sum(size != 1 for size in dims[1:]) > 1:
            return None
        shape = self.model.shapes[self.model.primary_input]
        item_shape = shape[1:] if self.model.batch_size > 1 else shape
        return item_shape if math.prod(item_shape) == max(item_shape, default=0) > 0 else None

    def find_label_key(self, keys: Sequence[str]) -> str | None:
        """Return the key that holds the ground truth: the one that `labels` names, or a conventional one."""
        candidates = (self.label_key,) if self.label_key else LABEL_NAMES
        return next((name for name in candidates if name in keys and name not in self.model.dims), None)

    def _create_sample(
        self, unpacked: _UnpackedItem, arrays: Mapping[str, Any], origin: str, truth: np.ndarray | None
    ) -> Sample:
        notes = list(unpacked.notes)
        inputs = self.adapter.adapt_inputs(arrays, origin, notes)
        sample = Sample(inputs, origin, notes=notes, preprocessing=unpacked.preprocessing)
        if truth is None:
            return sample
        if truth.dtype.kind != "U":
            return replace(sample, truth=self.adapter.adapt_truth(truth, arrays))
        if truth.size != 1:
            raise InputError(f"{origin} has {truth.size} labels that are text. Give one class name, or numbers.")
        return replace(sample, class_name=truth.item())

    def _convert_truth(self, truth: Any, origin: str) -> np.ndarray | None:
        """Return `truth` as float32 or as class names. An image is a mask, and is resized as the input is."""
        if truth is None:
            return None
        with wrap_as_input_error(
            f"{origin}: its label is not a number", "Give class names, class numbers or numeric truth."
        ):
            if isinstance(truth, Image.Image):
                mask = Image.fromarray(np.asarray(truth))
                truth = self.get_image_geometry().resize_image(mask, Image.Resampling.NEAREST, _IGNORED_PIXEL)
            array = np.asarray(_to_numpy(truth))
            return array.astype(str if array.dtype.kind in "US" else np.float32)

    def _unpack_item(self, item: Any, origin: str) -> _UnpackedItem:
        unpacked = _UnpackedItem(origin)
        self._extract_truth(item, unpacked)
        if self.transform:
            name = self.settings.transform or getattr(self.transform, "__name__", "a function")
            unpacked.preprocessing["transform"] = name
            with wrap_as_input_error(f"The transform failed on {origin}", "Check the function on that item."):
                item = self.transform(item)
        item = self._split_tuple(item, unpacked)
        self._extract_truth(item, unpacked)
        input_names = list(self.model.dims)
        if isinstance(item, Mapping) and not _is_image_or_audio(item) and not all(name in item for name in input_names):
            item = self._find_content(item)
        values = (
            item if isinstance(item, Mapping) and not _is_image_or_audio(item) else {self.model.primary_input: item}
        )
        unpacked.arrays = dict(values)
        for name in input_names:
            if name in values:
                unpacked.arrays |= self._preprocess_value(name, values[name], unpacked)
        return unpacked

    def _extract_truth(self, item: Any, unpacked: _UnpackedItem) -> None:
        if isinstance(item, Mapping) and (key := self.find_label_key(list(item))) is not None:
            unpacked.truth = item[key]
            unpacked.preprocessing["labels"] = key

    def _split_tuple(self, item: Any, unpacked: _UnpackedItem) -> Any:
        """Return the inputs of a sequence `(input, ...)` or `(input, ..., label)`. A list of numbers is an array."""
        if not isinstance(item, tuple | list) or not item:
            return item
        if isinstance(item[0], int | float | np.number) and np.isscalar(item[-1]):
            return item
        names = list(self.model.dims)
        if len(item) == len(names) + 1 or (len(item) == 2 and isinstance(item[0], Mapping | str)):
            *item, unpacked.truth = item
        if len(item) == 1:
            return item[0]
        return dict(zip(names, item, strict=True)) if len(item) == len(names) else item

    def _find_content(self, row: Mapping[str, Any]) -> Any:
        """Return the image, audio or text in a row whose keys are not the model's inputs, or else the row."""
        if columns := self.settings.columns:
            if missing := [name for name in columns if name not in row]:
                raise InputError(
                    f"`columns` names '{missing[0]}', but an item has {format_name_list(list(map(str, row)), 12)}."
                )
            if len(columns) == 2 and all(isinstance(row[name], str) for name in columns):
                return TextPair(row[columns[0]], row[columns[1]])
            names = list(self.model.dims)
            if len(columns) not in (1, len(names)):
                raise InputError(
                    f"`columns` names {len(columns)} keys. Give one, or one for each of {format_name_list(names)}."
                )
            return row[columns[0]] if len(columns) == 1 else dict(zip(names, map(row.get, columns), strict=True))
        if any(name in row for name in self.model.dims) and not self.settings.tokenizer:
            return row
        label_key = self.find_label_key(list(row))
        is_content = (lambda value: isinstance(value, str)) if self.settings.tokenizer else _is_image_or_audio
        keys = [key for key, value in row.items() if is_content(value) and key != label_key]
        keys = [key for key in (*TEXT_NAMES, *_IMAGE_NAMES) if key in keys][:1] or keys
        if len(keys) > 1:
            raise InputError(
                f"An item has several candidate inputs: {format_name_list(keys, 12)}. Choose with `columns`."
            )
        return row[keys[0]] if keys else row

    def _preprocess_value(self, name: str, value: Any, unpacked: _UnpackedItem) -> dict[str, Any]:
        """Return the arrays for `value` of input `name`. A tokenizer or preprocessor may add masks."""
        settings = self.settings
        if isinstance(value, str | TextPair):
            texts = [value] if isinstance(value, str) else [value.first, value.second]
            unpacked.text = " ".join(texts)[:_MAX_ORIGIN_LENGTH]
            unpacked.preprocessing["tokenizer"] = settings.tokenizer or ""
            return self.hub.tokenize_text(texts, unpacked.origin)
        if isinstance(value, Path) and value.suffix.lower() in audio.SUFFIXES:
            value = audio.read_audio(value, str(value))
        if isinstance(value, Mapping) and _is_image_or_audio(value):
            value = audio.convert_audio_dict(value, unpacked.origin)
        if isinstance(value, Waveform):
            return self._preprocess_waveform(name, value, unpacked)
        if not isinstance(value, Path | Image.Image):
            with wrap_as_input_error(f"{unpacked.origin}: '{name}' is not an array", "Give dense arrays or tensors."):
                return {name: _to_numpy(value)}
        if settings.preprocessor:
            unpacked.preprocessing["preprocessor"] = settings.preprocessor
            features = self.hub.process_image(value, unpacked.origin, unpacked.notes, unpacked.preprocessing)
            return features if name == self.model.primary_input else {name: features[self.model.primary_input]}
        image_preprocessor = self._create_image_preprocessor(name)
        return {
            name: image_preprocessor.preprocess_image(value, unpacked.origin, unpacked.notes, unpacked.preprocessing)
        }

    def _preprocess_waveform(self, name: str, waveform: Waveform, unpacked: _UnpackedItem) -> dict[str, Any]:
        settings = self.settings
        shape = self.get_waveform_shape()
        sample_rate = self.hub.get_sample_rate() if settings.preprocessor else settings.sample_rate
        waveform = waveform.resample(sample_rate, unpacked.origin)
        if settings.preprocessor:
            unpacked.preprocessing["preprocessor"] = settings.preprocessor
            if shape:
                # Crop first, because a feature extractor normalizes over the whole waveform.
                waveform = Waveform(waveform.values[: max(shape)], waveform.sample_rate)
            return self.hub.extract_audio_features(waveform, unpacked.origin, unpacked.notes)
        if shape is None:
            raise InputError(
                f"The input '{name}' {format_shape(self.model.dims[name] or ())} takes features, not a waveform. "
                "Add `preprocessor` or `transform`."
            )
        unpacked.preprocessing["audio"] = f"mono at {waveform.sample_rate} Hz, in clips of {max(shape)}"
        return {name: crop_or_pad(waveform.values, (max(shape),), 0).reshape(shape)}

    def _create_image_preprocessor(self, name: str) -> ImagePreprocessor:
        return ImagePreprocessor(name, self.model.shapes[name], self.settings)


def select_row(arrays: Mapping[str, Any], row: int) -> dict[str, Any]:
    """Return one sample of stacked arrays. A scalar applies to every sample."""
    return {name: array[row] if np.ndim(array) else array for name, array in arrays.items()}


def _is_image_or_audio(value: Any) -> bool:
    if isinstance(value, Mapping):
        return "array" in value and "sampling_rate" in value
    return isinstance(value, Image.Image | Waveform)


def _to_numpy(value: Any) -> Any:
    if not hasattr(value, "detach"):
        return value
    tensor = value.detach().cpu()
    # NumPy has no bfloat16.
    return (tensor.float() if str(tensor.dtype) == "torch.bfloat16" else tensor).numpy()
