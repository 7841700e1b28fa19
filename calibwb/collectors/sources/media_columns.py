"""Table columns of images or audio: file paths, or the `bytes` and `path` structs of Hugging Face."""

import io
import os
from pathlib import Path
from typing import Any

from PIL import Image

from calibwb.collectors.dataset import InvalidSampleError
from calibwb.collectors.preprocessing import audio, image_decoding
from calibwb.collectors.preprocessing.pipeline import SamplePreprocessor
from calibwb.collectors.tables import column_roles
from calibwb.collectors.tables.reader import TableReader
from calibwb.common.errors import InputError, summarize_exception
from calibwb.common.formatting import format_name_list


def find_media_columns(table: TableReader, preprocessor: SamplePreprocessor) -> list[str]:
    """Return the columns whose files feed the model's inputs, in input order. A table of numbers has none."""
    settings = preprocessor.settings
    model = preprocessor.model
    if preprocessor.transform or settings.tokenizer:
        return []
    has_image_option = settings.preset or settings.mean or settings.std or settings.preprocessor
    takes_images = has_image_option or len(model.dims[model.primary_input] or ()) == 4
    suffixes = (*audio.SUFFIXES, *image_decoding.SUFFIXES) if takes_images else audio.SUFFIXES
    candidates = [name for name in table.names if _is_media_column(table, name, suffixes)]
    if not candidates or (model.is_static and column_roles.fits_input(table, model, settings)):
        return []
    if settings.columns:
        names = [table.get_column(name) for name in settings.columns]
        if not set(names) <= set(candidates):
            return []
    else:
        names = list(model.dims) if model.dims.keys() <= set(candidates) else candidates
    is_order_known = bool(settings.columns) or names == list(model.dims)
    if len(names) > 1 and not (is_order_known and len(names) == len(model.dims)):
        raise InputError(
            f"{table} has files in the columns {format_name_list(names)}. With `columns`, name one for each of the "
            f"model's inputs ({format_name_list(list(model.dims))})."
        )
    return names


def open_media_cell(cell: Any, directory: Path, origin: str) -> Path | Image.Image | audio.Waveform:
    """Return the content or the path in `cell`. A path is relative to `directory`, or else to the working directory."""
    if isinstance(cell, dict):
        cell = cell["bytes"] or cell.get("path")
    if not cell:
        raise InvalidSampleError(f"{origin}: it has no file")
    if isinstance(cell, str):
        path = Path(cell.strip())
        return path if os.path.isfile(path) and not os.path.isfile(directory / path) else directory / path  # noqa: PTH113
    if audio.is_audio(cell):
        return audio.read_audio(cell, origin)
    try:
        return Image.open(io.BytesIO(cell))
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise InvalidSampleError(f"{origin}: {summarize_exception(error)}") from error


def _is_media_column(table: TableReader, name: str, suffixes: tuple[str, ...]) -> bool:
    if name not in table.text and (table.is_scalar(name) or name in table.lists):
        return False
    cell = next(iter(table.head[name].drop_null()[:1].to_pylist()), None)
    if isinstance(cell, dict) and "bytes" in cell:
        if isinstance(cell["bytes"], bytes):
            return audio.is_audio(cell["bytes"]) or suffixes != audio.SUFFIXES
        cell = cell.get("path")
    return isinstance(cell, str) and cell.strip().lower().endswith(suffixes)
