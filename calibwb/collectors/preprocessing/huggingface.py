"""Hugging Face tokenizers, image processors and audio feature extractors."""

import threading
from typing import Any

import numpy as np

from calibwb.collectors.config import CollectConfig
from calibwb.collectors.input_adapter import crop_or_pad
from calibwb.collectors.model_signature import ModelSignature
from calibwb.collectors.preprocessing.audio import Waveform
from calibwb.collectors.preprocessing.image import ImageGeometry
from calibwb.collectors.preprocessing.image_decoding import ImageSource, decode_image
from calibwb.common.errors import InputError, wrap_as_input_error
from calibwb.common.plugins import import_optional_dependency
from calibwb.graph.input_shapes import is_shape_compatible


class HubPreprocessor:
    """Applies `tokenizer` or `preprocessor`, which is loaded on first use. Thread-safe."""

    def __init__(self, signature: ModelSignature, settings: CollectConfig) -> None:
        self._signature = signature
        self._settings = settings
        self._loaded: dict[str, Any] = {}
        self._lock = threading.Lock()

    def tokenize_text(self, texts: list[str], origin: str) -> dict[str, Any]:
        """Return token ids and masks for one text or a pair, padded or truncated to the input's length."""
        signature = self._signature
        name = self._settings.tokenizer
        if not name:
            raise InputError("Text needs the model's own tokenizer. Add `tokenizer` with its hub name or directory.")
        tokenizer = self._load_pretrained("AutoTokenizer", name, "tokenizer")
        length = (1, *signature.shapes[signature.primary_input])[-1]
        with wrap_as_input_error(f"The tokenizer '{name}' failed on {origin}", "Give the tokenizer of this model."):
            tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
            tokens = dict(
                tokenizer(*texts, max_length=length, padding="max_length", truncation=True, return_token_type_ids=True)
            )
        roles = {name: "attention_mask" for name in signature.dims if signature.is_mask(name)}
        roles[signature.primary_input] = "input_ids"
        return {name: tokens[role] for name, role in roles.items() if role in tokens} | tokens

    def get_sample_rate(self) -> int | None:
        """Return the sample rate of the feature extractor, which must agree with `sample_rate`."""
        sample_rate: int | None = getattr(self._load_feature_extractor(), "sampling_rate", None)
        if sample_rate and self._settings.sample_rate not in (None, sample_rate):
            raise InputError(
                f"`sample_rate` is {self._settings.sample_rate}, but '{self._settings.preprocessor}' takes "
                f"{sample_rate} Hz. Omit `sample_rate`."
            )
        return sample_rate or self._settings.sample_rate

    def get_window_length(self) -> int | None:
        """Return the number of values to which the feature extractor crops a waveform, as Whisper's does, or None."""
        return getattr(self._load_feature_extractor(), "n_samples", None)

    def count_feature_values(self, waveform: Waveform, origin: str) -> int:
        """Return the size of the primary input's features for `waveform`, before they are cropped or padded."""
        options = {"sampling_rate": waveform.sample_rate}
        features = self._run_processor(self._load_feature_extractor(), waveform.values, origin, options)
        return int(np.size(features[self._signature.primary_input]))

    def extract_audio_features(self, waveform: Waveform, origin: str, notes: list[str]) -> dict[str, Any]:
        """Return the features of `waveform`, with their time axis cropped or zero-padded to the input's."""
        extractor = self._load_feature_extractor()
        waveform = waveform.resample(self.get_sample_rate(), origin)
        options: dict[str, Any] = {"sampling_rate": waveform.sample_rate}
        if any(map(self._signature.is_mask, self._signature.dims)):
            options["return_attention_mask"] = True
        features = self._run_processor(extractor, waveform.values, origin, options)
        feature_size = getattr(extractor, "feature_size", None)
        for name, dims in self._signature.dims.items():
            shape = np.shape(features.get(name, ()))
            if dims is None or len(shape) != len(dims):
                continue
            axes = [axis for axis in range(1, len(dims)) if not is_shape_compatible([dims[axis]], [shape[axis]])]
            if len(axes) == 1 and (len(shape) == 2 or shape[axes[0]] != feature_size):
                resized_shape = tuple(int(dims[axis]) if axis in axes else size for axis, size in enumerate(shape))
                features[name] = crop_or_pad(features[name], resized_shape, 0)
                notes.append(f"'{name}' cropped or padded to {dims[axes[0]]} frames")
        return features

    def get_image_geometry(self) -> ImageGeometry:
        """Return the input's size, with `resize` or else the image processor's own kind of resizing."""
        processor = self._load_image_processor()
        crop_fraction = getattr(processor, "crop_pct", None)
        if getattr(processor, "do_center_crop", False):
            resized_side = processor.size.get("shortest_edge") or processor.size.get("height")
            crop_fraction = min(processor.crop_size["height"] / resized_side, 1)
        name = self._signature.primary_input
        resize = self._settings.resize or ("crop" if crop_fraction else "stretch")
        return ImageGeometry.from_shape(name, self._signature.shapes[name], resize, crop_fraction or 1.0)

    def process_image(
        self, source: ImageSource, origin: str, notes: list[str], preprocessing: dict[str, str]
    ) -> dict[str, Any]:
        """Return the processor's output. It resizes only 8-bit images, and only if that gives the input's size."""
        processor = self._load_image_processor()
        name = self._signature.primary_input
        image = decode_image(source, 3, origin, notes)
        if image.depth == "unbounded":
            raise InputError(
                f"{origin} has float or 32-bit pixels, but `preprocessor` is for pixels of 0 to 255. "
                "Use `preset='native'`, with `mean` and `std` in the stored units."
            )
        features = {}
        if image.depth == "8-bit" and not self._settings.resize:
            features = self._run_processor(processor, image.planes[0], origin, {})
        dims = self._signature.dims[name]
        if not features or not is_shape_compatible(dims and dims[-2:], np.shape(features[name])[-2:]):
            geometry = self.get_image_geometry()
            pixels = np.stack(geometry.resize_channels(image, 0), dtype=np.float32)
            if image.depth == "16-bit":
                pixels *= 255 / 65535
            options = {name: False for name in ("do_resize", "do_center_crop", "do_pad") if hasattr(processor, name)}
            features = self._run_processor(processor, pixels, origin, options | {"input_data_format": "channels_first"})
            preprocessing["resize"] = geometry.describe_resize()
        if self._settings.color == "bgr":
            features[name] = features[name][:, ::-1]
            preprocessing["color"] = "bgr"
        return features

    def _run_processor(self, processor: Any, data: Any, origin: str, options: dict[str, Any]) -> dict[str, Any]:
        name = self._settings.preprocessor
        with wrap_as_input_error(
            f"The preprocessor of '{name}' failed on {origin}", "Give the preprocessor of this model."
        ):
            features = dict(processor(data, return_tensors="np", **options))
        return {self._signature.primary_input: next(iter(features.values()))} | features

    def _load_image_processor(self) -> Any:
        settings = self._settings
        if settings.preset or settings.mean or settings.std:
            raise InputError("`preprocessor` normalises the images itself. Omit it, or `preset`, `mean` and `std`.")
        return self._load_pretrained("AutoImageProcessor", settings.preprocessor or "", "preprocessor")

    def _load_feature_extractor(self) -> Any:
        return self._load_pretrained("AutoFeatureExtractor", self._settings.preprocessor or "", "preprocessor")

    def _load_pretrained(self, class_name: str, name: str, role: str) -> Any:
        with (
            self._lock,
            wrap_as_input_error(f"Cannot load the {role} '{name}'", "Give a hub name or a saved model's directory."),
        ):
            if class_name not in self._loaded:
                loader = getattr(import_optional_dependency("transformers"), class_name)
                self._loaded[class_name] = loader.from_pretrained(name, trust_remote_code=False)
            return self._loaded[class_name]
