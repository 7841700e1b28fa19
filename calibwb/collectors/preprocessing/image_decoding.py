"""Decode images without loss of precision."""

import sys
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps

from calibwb.collectors.dataset import InvalidSampleError
from calibwb.common.errors import InputError, summarize_exception

SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".ppm", ".pgm", ".gif")
MAX_PIXELS = 80_000_000
MODES = {1: "L", 3: "RGB", 4: "RGBA"}
# A float or 32-bit integer image is "unbounded": its format defines no white level.
Depth = Literal["8-bit", "16-bit", "unbounded"]
ImageSource = Path | Image.Image

_TIFF_BITS_PER_SAMPLE = 258
_TRANSPOSING_ORIENTATIONS = (5, 6, 7, 8)
# The weights of Pillow's conversion to mode L (ITU-R 601-2).
_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)
_OPPOSITE_BYTE_ORDER = {"16B": "16L", "16L": "16B", "16N": "16B" if sys.byteorder == "little" else "16L"}

# MAX_PIXELS is the stricter limit, and has a message of its own.
warnings.simplefilter("ignore", Image.DecompressionBombWarning)


@dataclass(frozen=True)
class DecodedImage:
    """Stored values. `planes` is one 8-bit image with every channel, or one float image per channel."""

    planes: list[Image.Image]
    depth: Depth


def decode_image(source: ImageSource, channel_count: int, origin: str, notes: list[str]) -> DecodedImage:
    """Return the upright image with `channel_count` channels, or raise InvalidSampleError if `source` is damaged."""
    origin = str(source) if isinstance(source, Path) else origin
    try:
        image = _open_image(source)
        if not 0 < image.width * image.height <= MAX_PIXELS:
            raise ValueError(f"it has no pixels, or over {MAX_PIXELS:,}")
        is_truncated = _is_truncated_by_pillow(image)
        is_16_bit = is_truncated or image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM")
        if image.mode != MODES[channel_count]:
            notes.append(f"converted from image mode {image.mode} to {MODES[channel_count]}")
        if is_truncated:
            pixels = _decode_16_bit_channels(image, source, origin)
        elif is_16_bit or image.mode in ("I", "F"):
            pixels = np.asarray(_load_upright(image), np.float32)[..., None]
        else:
            image = _load_upright(image)
            converted = image if image.mode == MODES[channel_count] else image.convert(MODES[channel_count])
            return DecodedImage([converted], "8-bit")
    except (InputError, MemoryError):
        raise
    except Exception as error:  # Pillow's decoders raise many types.
        raise InvalidSampleError(f"{origin}: {summarize_exception(error)}") from error
    channels = _convert_channels(pixels, channel_count, opaque_alpha=65535 if is_16_bit else 1)
    return DecodedImage([Image.fromarray(channel) for channel in channels], "16-bit" if is_16_bit else "unbounded")


def read_upright_size(path: Path) -> tuple[int, int]:
    """Return the width and height that `decode_image` gives the file `path`, after its EXIF rotation."""
    with Image.open(path) as image:
        is_transposed = image.getexif().get(ExifTags.Base.Orientation) in _TRANSPOSING_ORIENTATIONS
        # Pillow reports the size of a TIFF file as already rotated.
        return (image.height, image.width) if is_transposed and image.format != "TIFF" else image.size


def _open_image(source: ImageSource) -> Image.Image:
    return source if isinstance(source, Image.Image) else Image.open(source)


def _load_upright(image: Image.Image) -> Image.Image:
    image.load()
    ImageOps.exif_transpose(image, in_place=True)
    return image


def _get_raw_mode(tile: ImageFile._Tile) -> str:
    return str(tile.args[0] if isinstance(tile.args, tuple) and tile.args else tile.args)


def _is_truncated_by_pillow(image: Image.Image) -> bool:
    """Whether the file has over 8 bits a channel, and Pillow would decode it to an 8-bit mode."""
    if not isinstance(image, ImageFile.ImageFile) or not image.tile or image.mode[0] in "IF":
        return False
    tile = image.tile[0]
    if image.format == "TIFF":
        return bool(np.max(getattr(image, "tag_v2", {}).get(_TIFF_BITS_PER_SAMPLE, 8)) > 8)
    if image.format == "PPM":
        return isinstance(tile.args, tuple) and isinstance(tile.args[-1], int) and tile.args[-1] > 255
    return image.format == "PNG" and ";16" in _get_raw_mode(tile)


def _decode_16_bit_channels(image: Image.Image, source: ImageSource, origin: str) -> np.ndarray:
    """Pillow keeps the high byte of each value. A second decode in the opposite byte order gives the low byte."""
    assert isinstance(image, ImageFile.ImageFile)
    channel_layout, _, byte_order = _get_raw_mode(image.tile[0]).partition(";")
    second = _open_image(Path(str(image.filename)) if source is image and image.filename else source)
    if channel_layout not in ("RGB", "RGBA", "RGBX") or byte_order not in _OPPOSITE_BYTE_ORDER or second is image:
        raise InputError(
            f"{origin} has 16 bits a channel in a form that Pillow reduces to 8 bits. Save it as an interleaved "
            "gray, RGB or RGBA PNG or TIFF file, or read it in a `transform`."
        )
    assert isinstance(second, ImageFile.ImageFile)
    raw_mode = f"{channel_layout};{_OPPOSITE_BYTE_ORDER[byte_order]}"
    second.tile = [
        tile._replace(args=(raw_mode, *tile.args[1:]) if isinstance(tile.args, tuple) else raw_mode)
        for tile in second.tile
    ]
    return 256 * np.asarray(_load_upright(image), np.float32) + np.asarray(_load_upright(second), np.float32)


def _convert_channels(pixels: np.ndarray, channel_count: int, opaque_alpha: float) -> list[np.ndarray]:
    channels = list(np.moveaxis(pixels, -1, 0))
    if channel_count == 1:
        return channels if len(channels) == 1 else [pixels[..., :3] @ _LUMA_WEIGHTS]
    if len(channels) == 1:
        channels *= 3
    if len(channels) < channel_count:
        channels.append(np.full_like(channels[0], opaque_alpha))
    return channels[:channel_count]
