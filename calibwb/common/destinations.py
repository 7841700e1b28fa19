"""Write to a path that the user chose, without replacing a file of the user's."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from calibwb.common.atomic_io import write_file_atomically, write_text_atomically
from calibwb.common.errors import InputError
from calibwb.common.hashing import hash_path


@contextmanager
def write_destination(path: Path, command: str, overwrite: bool = False) -> Iterator[Path]:
    """Like `write_file_atomically`, for a path that the user chose.

    A hidden receipt beside `path` records the hashes of the written files. Without `overwrite`, an existing file is
    replaced only if its content stays the same, or if the same `command` wrote it and it has not been edited since.
    """
    if path.is_dir():
        raise InputError(f"The destination {path} is a directory. Give the path of a file.")
    receipt_path = path.with_name(f".{path.name}.calibwb")
    with write_file_atomically(path) as temporary:
        yield temporary
        hashes = {file.name: hash_path(file) for file in temporary.parent.iterdir()}
        receipt = receipt_path.read_bytes().splitlines() if receipt_path.is_file() else []
        for name, new_hash in hashes.items():
            existing = path.with_name(name)
            if overwrite or not os.path.lexists(existing):
                continue
            old_hash = hash_path(existing) if existing.is_file() and not existing.is_symlink() else None
            if old_hash != new_hash and f"{command} {old_hash}".encode() not in receipt:
                raise InputError(
                    f"{existing} already exists, and calibwb {command} did not write it or it was edited since. "
                    "Choose another path, or set `overwrite=True` to replace it."
                )
    write_text_atomically(receipt_path, "".join(f"{command} {file_hash}\n" for file_hash in hashes.values()))
