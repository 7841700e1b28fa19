"""Resize and normalize an image to a model's input."""

from dataclasses import dataclass, replace

import numpy as np
from PIL import Image, ImageOps

from calibwb.collectors.config import CollectConfig, Resize
from calibwb.collectors.preprocessing.image_decoding import MODES, DecodedImage, Depth, ImageSource, decode_image
from calibwb.common.errors import InputError, make_unknown_name_error
from calibwb.common.formatting import format_shape
from calibwb.graph.ir import Shape

_LETTERBOX_GRAY = 114
_COUNTS_PER_8_BIT_LEVEL = 65535 / 255


@dataclass(frozen=True)
class ImagePreprocessConfig:
    """`(pixel - mean) / std` on pixels of 0 to 255, in the order `color`. `crop_fraction` is of the short side."""

    mean: tuple[float, ...] = (0,)
    std: tuple[float, ...] = (1,)
    resize: Resize = "stretch"
    color: str = "rgb"
    crop_fraction: float = 1.0


PRESETS = {
    "imagenet": ImagePreprocessConfig((123.675, 116.28, 103.53), (58.395, 57.12, 57.375), "crop", crop_fraction=0.875),
    "unit": ImagePreprocessConfig(std=(255,)),
    "symmetric": ImagePreprocessConfig((127.5,), (127.5,)),
    "raw": ImagePreprocessConfig(),
    "native": ImagePreprocessConfig(),
    "caffe": ImagePreprocessConfig((104, 117, 123), color="bgr"),
    "yolo": ImagePreprocessConfig(std=(255,), resize="letterbox"),
    "yolox": ImagePreprocessConfig(resize="letterbox-corner", color="bgr"),
}


@dataclass(frozen=True)
class ImageGeometry:
    """The channels and the (width, height) of an input [N,C,H,W] or [N,H,W,C], and how an image is resized to it."""

    channel_count: int
    size: tuple[int, int]
    channels_first: bool
    resize: Resize
    crop_fraction: float

    @classmethod
    def from_shape(cls, name: str, shape: Shape, resize: Resize, crop_fraction: float) -> "ImageGeometry":
        """Read the layout of input `name` from `shape`, which may lack N."""
        if len(shape) not in (3, 4) or 0 in shape or (shape[-3] not in MODES and shape[-1] not in MODES):
            raise InputError(f"The input '{name}' {format_shape(shape)} takes no image. Use `transform` or arrays.")
        if shape[-3] in MODES:
            return cls(shape[-3], (shape[-1], shape[-2]), True, resize, crop_fraction)
        return cls(shape[-1], (shape[-2], shape[-3]), False, resize, crop_fraction)

    def describe_resize(self) -> str:
        return f"{self.resize} to {self.size[0]}x{self.size[1]}, keeping {self.crop_fraction:.1%}"

    def resize_image(self, image: Image.Image, method: Image.Resampling, fill: float) -> Image.Image:
        """Return `image`, or its mask, at the input's size. `fill` is the value of letterbox borders."""
        if self.resize == "stretch":
            return image.resize(self.size, method)
        if self.resize == "crop":
            left, top, width, height = self._compute_crop(image.size)
            return image.crop((left, top, left + width, top + height)).resize(self.size, method)
        if min(image.size) * min(self.size) < max(image.size):
            # The short side would round to 0 pixels.
            shortest = -(-max(image.size) // min(self.size))
            image = image.resize((max(image.width, shortest), max(image.height, shortest)), method)
        centering = 0 if self.resize == "letterbox-corner" else 0.5
        color = (int(fill),) * len(image.getbands())
        return ImageOps.pad(image, self.size, method, color, (centering, centering))

    def _compute_crop(self, image_size: tuple[int, int]) -> tuple[int, int, int, int]:
        """Return the left, top, width and height of the central crop."""
        zoom = min(image_size[0] / self.size[0], image_size[1] / self.size[1]) * self.crop_fraction
        width, height = (max(round(side * zoom), 1) for side in self.size)
        return round((image_size[0] - width) / 2), round((image_size[1] - height) / 2), width, height

    def locate_image(self, image_size: tuple[int, int]) -> tuple[float, float, float, float]:
        """Return the left, top, right and bottom edges of a resized image, in pixels of the input."""
        if self.resize == "stretch":
            return 0, 0, *self.size
        if self.resize == "crop":
            left, top, width, height = self._compute_crop(image_size)
            x_scale = self.size[0] / width
            y_scale = self.size[1] / height
            return -left * x_scale, -top * y_scale, (image_size[0] - left) * x_scale, (image_size[1] - top) * y_scale
        # ImageOps.pad rounds the size and the offset to whole pixels.
        scale = min(self.size[0] / image_size[0], self.size[1] / image_size[1])
        width, height = (max(round(side * scale), 1) for side in image_size)
        centering = 0 if self.resize == "letterbox-corner" else 0.5
        left = round((self.size[0] - width) * centering)
        top = round((self.size[1] - height) * centering)
        return left, top, left + width, top + height

    def resize_channels(self, image: DecodedImage, fill: float) -> list[np.ndarray]:
        """Return each channel of `image` at the input's size."""
        planes = (self.resize_image(plane, Image.Resampling.BILINEAR, fill) for plane in image.planes)
        return [np.asarray(band) for plane in planes for band in plane.split()]


class ImagePreprocessor:
    """Applies `preset`, `mean`, `std`, `resize` and `color` for one input."""

    def __init__(self, name: str, shape: Shape, settings: CollectConfig) -> None:
        if not settings.preset and settings.mean is None and settings.std is None:
            raise InputError(
                "Images need the normalisation that the model was trained with, and it cannot be guessed. Give "
                f"`preset` ({', '.join(PRESETS)}), or `mean` and `std`, or `preprocessor` with the model's name on "
                "the hub."
            )
        self._settings = settings
        self._preset_name = (settings.preset or "raw").lower()
        if self._preset_name not in PRESETS:
            raise make_unknown_name_error("preset", settings.preset or "", PRESETS)
        preset = PRESETS[self._preset_name]
        if settings.color not in (None, preset.color):
            preset = replace(preset, mean=preset.mean[::-1], std=preset.std[::-1], color=str(settings.color))
        self._preset = preset
        self.geometry = ImageGeometry.from_shape(name, shape, settings.resize or preset.resize, preset.crop_fraction)
        channel_count = self.geometry.channel_count
        if not {len(settings.mean or preset.mean), len(settings.std or preset.std)} <= {1, channel_count}:
            raise InputError(f"The model takes {channel_count} channel(s). Give one `mean` and `std`, or one for each.")

    def preprocess_image(
        self, source: ImageSource, origin: str, notes: list[str], preprocessing: dict[str, str]
    ) -> np.ndarray:
        """Return the input array for `source`, and record the applied steps in `preprocessing`."""
        geometry = self.geometry
        image = decode_image(source, geometry.channel_count, origin, notes)
        divisor, mean, std = self._get_normalization(image.depth, origin)
        fill = {"8-bit": _LETTERBOX_GRAY, "16-bit": _LETTERBOX_GRAY * _COUNTS_PER_8_BIT_LEVEL, "unbounded": 0}
        channels = geometry.resize_channels(image, fill[image.depth])
        if self._preset.color == "bgr":
            channels[:3] = channels[:3][::-1]
        pixels = np.stack(channels, axis=0 if geometry.channels_first else -1, dtype=np.float32)
        broadcast_shape = (-1, 1, 1) if geometry.channels_first else (-1,)
        if divisor != 1:
            pixels /= divisor
        pixels -= np.array(mean, np.float32).reshape(broadcast_shape)
        pixels /= np.array(std, np.float32).reshape(broadcast_shape)
        preprocessing |= {
            "resize": geometry.describe_resize(),
            "color": self._preset.color,
            "mean": ", ".join(f"{value:g}" for value in mean),
            "std": ", ".join(f"{value:g}" for value in std),
        }
        if image.depth != "8-bit":
            preprocessing["pixels"] = "stored values" if divisor == 1 else f"16-bit counts / {divisor:g}, not rounded"
        return pixels

    def _get_normalization(self, depth: Depth, origin: str) -> tuple[float, list[float], list[float]]:
        """Return the divisor of the stored values, and the mean and standard deviation that apply after it."""
        settings = self._settings
        mean = settings.mean or list(self._preset.mean)
        std = settings.std or list(self._preset.std)
        is_in_counts = depth == "16-bit" and max([*(settings.mean or ()), *(settings.std or ()), 0]) > 256
        if depth == "unbounded" or is_in_counts or self._preset_name == "native":
            if (not settings.mean and any(mean)) or (not settings.std and std != [1]):
                raise InputError(
                    f"{origin} is read as stored, but `preset={settings.preset!r}` is for pixels of 0 to 255. "
                    "Use `preset='native'`, with `mean` and `std` in the stored units if the model needs them."
                )
            return 1, mean, std
        # A standard deviation below 1 is meaningful only for pixels of 0 to 1, which is torchvision's convention.
        is_unit_std = bool(settings.std) and max(std) < 1
        largest_mean = max(map(abs, settings.mean or [0]))
        if is_unit_std and largest_mean > 1:
            raise InputError("`std` is for pixels of 0 to 1, but `mean` is for 0 to 255. Give both in one unit.")
        if not is_unit_std and 0 < largest_mean < 1:
            raise InputError(
                "`mean` is for pixels of 0 to 1, but `std` is not. Give both for 0 to 255, such as `std=255`."
            )
        if is_unit_std:
            mean = [255 * value for value in mean] if settings.mean else mean
            std = [255 * value for value in std]
        return (_COUNTS_PER_8_BIT_LEVEL if depth == "16-bit" else 1), mean, std
