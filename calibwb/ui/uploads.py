"""Store the files that a browser uploads. Their names are untrusted."""

import shutil
import time
import uuid
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import BinaryIO

from calibwb.common.atomic_io import write_directory_atomically
from calibwb.common.errors import InputError

UPLOAD_DIRECTORY = Path("calibwb-uploads")


def store_uploads(files: Mapping[str, BinaryIO], parent: Path = UPLOAD_DIRECTORY) -> Path:
    """Write `files`, whose keys are relative paths, to a new directory in `parent`.

    Returns:
        The only top-level file or directory, or the only ONNX file beside its external data, or else the new directory.

    Raises:
        InputError: If a name is not a plain relative path, or a file cannot be written. Nothing is kept then.
    """
    relative_paths = {_parse_name(name): file for name, file in files.items()}
    directory = parent.absolute() / f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:6]}"
    with write_directory_atomically(directory) as staging:
        for relative_path, file in relative_paths.items():
            path = staging / relative_path
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("xb") as destination:
                file.seek(0)
                shutil.copyfileobj(file, destination)
    entries = list(directory.iterdir())
    candidates = [entry for entry in entries if entry.suffix.lower() == ".onnx"] or entries
    return candidates[0] if len(candidates) == 1 else directory


def _parse_name(name: str) -> PurePosixPath:
    if "\0" in name or any(part in ("", ".", "..") for part in name.replace("\\", "/").split("/")):
        raise InputError(f"The uploaded file {name!r} is not named by a plain relative path. Rename it.")
    return PurePosixPath(name)
