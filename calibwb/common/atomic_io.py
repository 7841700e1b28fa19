"""Atomic writes that replace only calibwb's own files."""

import hashlib
import json
import logging
import os
import re
import shutil
import uuid
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from calibwb.common.errors import InputError

logger = logging.getLogger(__name__)

_MAX_NAME_LENGTH = 50
_TEMP_NAME = re.compile(r"\.(?P<target>.+)\.(?P<token>[0-9a-f]{8})(?P<checksum>[0-9a-f]{8})?\.partial", re.DOTALL)


@contextmanager
def create_sibling_temp_directory(path: Path) -> Iterator[Path]:
    """Yield a temporary directory on the same file system as `path`, so that a rename can publish its contents."""
    token = uuid.uuid4().hex[:8]
    name = f".{path.name[:_MAX_NAME_LENGTH]}.{token}{_compute_checksum(token)}.partial"
    staging = path.absolute().with_name(name)
    try:
        staging.mkdir(parents=True)
        yield staging
    except OSError as error:
        advice = "Check that the directory is writable and the disk has free space."
        raise InputError(f"Cannot write {path}: {error.strerror or error}. {advice}") from error
    finally:
        _remove_temp_directory(staging)


def _compute_checksum(token: str) -> str:
    return hashlib.sha256(token.encode()).hexdigest()[:8]


def is_temp_directory(path: Path) -> bool:
    """Return whether `create_sibling_temp_directory` made `path`. The name's checksum excludes similar names."""
    match = _TEMP_NAME.fullmatch(path.name)
    return match is not None and match["checksum"] == _compute_checksum(match["token"])


def remove_stale_temp_directories(directory: Path) -> None:
    """Roll back and remove the temporary directories that killed commands left in `directory`."""
    for staging in filter(is_temp_directory, list(directory.glob(".*.partial"))):
        logger.info("Removing %s, left by an interrupted command", staging)
        _remove_temp_directory(staging)


def _remove_temp_directory(staging: Path) -> None:
    if _roll_back_swap(staging):
        shutil.rmtree(staging, ignore_errors=True)


def _roll_back_swap(staging: Path) -> bool:
    """Undo an incomplete `swap_directory`. Return False if `staging` still holds the only copy of the old directory."""
    journal = staging / "swap.json"
    if not (journal.is_file() and (staging / "new").is_dir()):
        return True
    names = json.loads(journal.read_bytes())
    target = staging.parent / names["target"]
    old = staging.parent / names["old"]
    if old.exists() and not target.exists():
        logger.info("Restoring %s after an interrupted replacement", target)
        old.rename(target)
    return not (staging / "old").exists()


def recover_interrupted_swap(path: Path) -> None:
    """Restore the directory `path` if a command was killed between the two renames of `swap_directory`."""
    path = path.resolve()
    if path.exists():
        return
    for staging in path.parent.glob(".*.partial"):
        match = _TEMP_NAME.fullmatch(staging.name)
        if not match or not path.name.startswith(match["target"]):
            continue
        if is_temp_directory(staging):
            _roll_back_swap(staging)
        elif match["target"] == path.name and (staging / "old").is_dir() and (staging / "new").is_dir():
            # Release 0.1.0 wrote neither a checksum nor a journal.
            (staging / "old").rename(path)
        if path.exists():
            return


def swap_directory(staging: Path, path: Path, backup: Path | None = None) -> None:
    """Rename `staging`/new to `path`. An existing `path` moves to its sibling `backup`, or else into `staging`."""
    if path.exists():
        old = backup or staging / "old"
        names = {"target": path.name, "old": str(old.relative_to(staging.parent))}
        write_text_atomically(staging / "swap.json", json.dumps(names))
        path.rename(old)
    (staging / "new").rename(path)


def link_or_copy(source: Path, destination: Path) -> None:
    """Make the file, symbolic link or directory tree `source` also available at `destination`."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    if source.is_symlink():
        destination.symlink_to(source.readlink())
    elif source.is_dir():
        destination.mkdir(exist_ok=True)
        for child in source.iterdir():
            link_or_copy(child, destination / child.name)
    else:
        try:
            os.link(source, destination)
        except OSError:
            # FAT and many network file systems have no hard links.
            shutil.copy2(source, destination)


@contextmanager
def write_file_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path. On success it replaces `path`, and each sibling file written with it is published too."""
    with create_sibling_temp_directory(path) as staging:
        yield staging / path.name
        for written in sorted(staging.iterdir(), key=lambda file: file.name == path.name):
            os.replace(written, path.with_name(written.name))


@contextmanager
def write_directory_atomically(path: Path, owned_names: Collection[str] | None = None) -> Iterator[Path]:
    """Yield an empty directory that replaces `path`, or the target of the symbolic link `path`, on success.

    With `owned_names`, every other entry of the old directory is kept, unless the new one has an entry of that name.
    """
    if path.exists() and not path.is_dir():
        raise InputError(f"calibwb needs a directory at {path}, which is a file. Rename that file.")
    path = path.resolve()
    with create_sibling_temp_directory(path) as staging:
        directory = staging / "new"
        directory.mkdir()
        yield directory
        if owned_names is not None and path.is_dir():
            for entry in path.iterdir():
                if not (entry.name in owned_names or is_temp_directory(entry) or (directory / entry.name).exists()):
                    link_or_copy(entry, directory / entry.name)
        swap_directory(staging, path)


def ensure_empty_directory(path: Path) -> Path:
    """Return `path` if it is absent or an empty directory, and otherwise raise InputError."""
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise InputError(f"{path} already exists and is not an empty directory. Choose another `out`, or remove it.")
    return path


def write_text_atomically(path: Path, text: str) -> None:
    """Replace `path` atomically by `text` in UTF-8."""
    with write_file_atomically(path) as temporary:
        temporary.write_text(text, encoding="utf-8")
