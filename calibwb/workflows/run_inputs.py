"""Find the files that a step of `run` depends on, and hash them by content."""

import hashlib
import importlib.util
import os
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import xxhash

import calibwb
from calibwb.common import progress
from calibwb.common.errors import wrap_as_input_error
from calibwb.common.hashing import hash_text

_SYSTEM_DIRECTORIES = ("/proc", "/sys", "/dev", "/etc", "/usr/share")

# One set for each active `record_opened_files`. Samples are read in threads, which a context variable would miss.
_recorders: list[set[str]] = []


@dataclass
class FileHasher:
    """`known` maps a path to its `os.stat` signature and its hash, so that an unchanged file is not read again.

    A directory is hashed without the entries in `excluded` and their backups.
    """

    known: Mapping[str, tuple[str, str]]
    excluded: list[Path]
    used: dict[str, tuple[str, str]] = field(default_factory=dict)

    def hash_paths(self, paths: Iterable[Path], include_hidden: bool = False) -> str:
        """Return one hash of the names and contents of the files at or below `paths`."""
        files = (file for path in paths for file in self._list_files(path, include_hidden, ()))
        return hash_text("".join(f"{file.as_posix()}\0{self._hash_file(file)}\n" for file in files))

    def _list_files(self, path: Path, include_hidden: bool, ancestors: tuple[Path, ...]) -> Iterator[Path]:
        if path.is_file():
            yield path
        elif path.is_dir() and (directory := path.resolve()) not in (*ancestors, *self.excluded):
            excluded_names = {item.name for item in self.excluded if item.parent == directory}
            for entry in sorted(path.iterdir()):
                is_hidden = entry.name.startswith(".") or entry.name == "__pycache__"
                if entry.name.partition(".backup-")[0] not in excluded_names and (include_hidden or not is_hidden):
                    yield from self._list_files(entry, include_hidden, (*ancestors, directory))

    def _hash_file(self, path: Path) -> str:
        key = os.fsencode(path).decode(errors="backslashreplace")
        with wrap_as_input_error(f"Cannot read {path}", "Check that it is readable."):
            status = path.stat()
            # A tool can preserve the modification time, but not the time of the status change.
            signature = f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}"
            known_signature, digest = self.used.get(key) or self.known.get(key, ("", ""))
            if signature != known_signature:
                progress.report_progress("Hashing the files")
                with path.open("rb") as file:
                    digest = hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
        self.used[key] = signature, digest
        return digest


def list_named_paths(values: Iterable[Any]) -> list[Path]:
    """Return the existing paths that `values` name, also inside `file.py:function` and `hf:` specifications."""
    names = (str(value).removeprefix("hf://").removeprefix("hf:") for value in values if isinstance(value, str | Path))
    files = (name.rpartition(":")[0] if ".py:" in name else name for name in names)
    return [Path(file) for file in files if os.path.lexists(file)]


@contextmanager
def record_opened_files(study_directory: Path) -> Iterator[list[str]]:
    """Yield a list that, on exit, holds the user's files that Python opened for reading.

    They include what a named input refers to: external weights, a list's images, or a transform's own imports.
    """
    _install_audit_hook()
    names: set[str] = set()
    files: list[str] = []
    _recorders.append(names)
    try:
        yield files
    finally:
        _recorders.pop()
    libraries = [sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")]
    ignored = [
        Path(name).resolve() for name in (*libraries, *calibwb.__path__, *_SYSTEM_DIRECTORIES, str(study_directory))
    ]
    for name in sorted(names):
        is_bytecode = Path(name).parent.name == "__pycache__" and name.endswith(".pyc") and name.count(".") >= 2
        path = Path(os.path.abspath(_find_source(name) if is_bytecode else name))  # noqa: PTH100 (keeps links)
        if not path.is_file() or any(map(path.resolve().is_relative_to, ignored)):
            continue
        # A relative path stays valid in a copy of the project, and omits the hidden directories that contain it.
        path = Path(os.path.relpath(path))
        # Outside the project, other hidden directories hold the caches and settings of libraries.
        is_cache = path.parts[0] == ".." and any(part.startswith(".") and part != ".." for part in path.parts)
        if not is_cache and "site-packages" not in path.parts:
            files.append(str(path))
    files[:] = sorted(set(files))


def _find_source(bytecode_path: str) -> str:
    try:
        return importlib.util.source_from_cache(bytecode_path)
    except ValueError:
        return bytecode_path


@cache
def _install_audit_hook() -> None:
    """An audit hook cannot be removed, so it is installed once, and does nothing without a recorder."""

    def record_event(event: str, arguments: tuple[Any, ...]) -> None:
        if _recorders and event == "open":
            path, _, flags = arguments
            if not isinstance(path, int) and not flags & (os.O_WRONLY | os.O_RDWR):
                _recorders[-1].add(os.fsdecode(path))

    sys.addaudithook(record_event)
