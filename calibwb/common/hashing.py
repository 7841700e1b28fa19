"""SHA-256 hashes of files, directories and text."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

from calibwb.common.atomic_io import is_temp_directory
from calibwb.common.errors import wrap_as_input_error


def hash_path(path: Path) -> str:
    """Return the SHA-256 of a file, or of the names and contents of a directory's files except hidden and .pyc ones."""
    if not path.is_dir():
        with (
            wrap_as_input_error(f"Cannot read {path}", "Check that it exists and is readable."),
            path.open("rb") as file,
        ):
            return hashlib.file_digest(file, "sha256").hexdigest()
    files = (file for file in path.rglob("*") if file.is_file() and file.name[0] != "." and file.suffix != ".pyc")
    return hash_files(path, (file for file in files if not any(map(is_temp_directory, file.relative_to(path).parents))))


def hash_files(root: Path, files: Iterable[Path]) -> str:
    """Return the SHA-256 of the contents of `files` and of their paths relative to `root`."""
    return hash_text("".join(f"{file.relative_to(root).as_posix()}\0{hash_path(file)}\n" for file in sorted(files)))


def hash_text(text: str) -> str:
    """Return the SHA-256 of `text`."""
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()
