"""Find the files of each sample, in a list file or in a directory tree."""

import json
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from calibwb.collectors.preprocessing import audio, image_decoding
from calibwb.collectors.sources import numpy_files
from calibwb.common.errors import InputError, wrap_as_input_error
from calibwb.common.formatting import format_name_list

LIST_SUFFIXES = (".txt", ".json", ".list")
RAW_SUFFIXES = (".raw", ".bin")
SAMPLE_SUFFIXES = (*image_decoding.SUFFIXES, *numpy_files.SUFFIXES, *audio.SUFFIXES)
_SPLIT_NAMES = frozenset({"train", "training", "val", "valid", "validation", "dev", "test", "testing"})
_JSON_HEAD_BYTES = 4096

# One sample's files, by input name or by input position.
SampleFiles = dict[str | int, Path]


@dataclass(frozen=True)
class FileEntry:
    """One sample's `files`, and the `label` that its line or its directory gives."""

    files: SampleFiles
    label: str = ""

    @property
    def first_file(self) -> Path:
        return next(iter(self.files.values()))


def read_file_list(path: Path) -> list[FileEntry]:
    """Read an ARIES JSON index, or lines of `PATH... [LABEL]` in which a path may be `INPUT:=PATH`."""
    if path.suffix.lower() == ".json":
        return _read_json_index(path)
    with wrap_as_input_error(f"Cannot read the list {path}", "Give one sample's path or paths on each line, in UTF-8."):
        text = path.read_text(encoding="utf-8-sig")
        if "\0" in text:
            raise ValueError("it contains NUL characters")
        lines = map(str.strip, text.splitlines())
        return [_parse_line(line, path.parent) for line in lines if line and not line.startswith(("#", "%"))]


def is_json_index(path: Path) -> bool:
    """Whether `path` is an ARIES calibration index, as opposed to a JSON table."""
    if path.suffix.lower() != ".json":
        return False
    with wrap_as_input_error(f"Cannot read {path}", "Check its permissions."), path.open("rb") as file:
        return bool(re.search(rb'"(input names|calib paths)"\s*:', file.read(_JSON_HEAD_BYTES)))


def find_files(directory: Path) -> list[Path]:
    """Return the files below `directory` that are not hidden, in sorted order."""
    paths = (path for path in directory.rglob("*") if path.is_file())
    return sorted(path for path in paths if not any(part[0] == "." for part in path.relative_to(directory).parts))


def label_by_directory(directory: Path, files: Sequence[Path]) -> list[FileEntry]:
    """Label each of `files` with its subdirectory of `directory`. A level such as train/ and test/ is passed over."""
    parents = [file.relative_to(directory).parts[:-1] for file in files]
    level = 1 if all(parts and parts[0].casefold() in _SPLIT_NAMES for parts in parents) else 0
    return [
        FileEntry({0: file}, parts[level] if len(parts) > level else "")
        for file, parts in zip(files, parents, strict=True)
    ]


def pair_input_directories(directories: Mapping[Path, Sequence[Path]], input_names: Sequence[str]) -> list[SampleFiles]:
    """Pair files of equal names across `directories`, which maps one directory per model input to its files."""
    files_by_input = {
        name: _index_by_sample_name(directory, directories[directory])
        for name, directory in _assign_directories(list(directories), input_names).items()
    }
    sample_files = {key: file for files in files_by_input.values() for key, file in files.items()}
    for name, files in files_by_input.items():
        if unpaired := sorted(sample_files.keys() - files.keys()):
            raise InputError(
                f"The input '{name}' has no file to pair with "
                f"{format_name_list([str(sample_files[key]) for key in unpaired])}. "
                "Files are paired by name: add the missing ones, or give a list with one sample's files on each line."
            )
    return [{name: files[key] for name, files in files_by_input.items()} for key in sorted(sample_files)]


def _assign_directories(directories: list[Path], input_names: Sequence[str]) -> dict[str, Path]:
    by_name = {directory.name: directory for directory in directories}
    if by_name.keys() >= set(input_names):
        return {name: by_name[name] for name in input_names}
    matches = [re.fullmatch(r"(\D*)([0-9]+)", directory.name) for directory in directories]
    numbered = {int(match[2]): by_name[match[0]] for match in matches if match}
    prefixes = {match[1] for match in matches if match}
    if len(prefixes) == 1 and len(numbered) == len(directories) == len(input_names):
        return dict(zip(input_names, (numbered[number] for number in sorted(numbered)), strict=True))
    raise InputError(
        f"{directories[0].parent} has the directories {format_name_list(sorted(by_name))}, but the model's inputs are "
        f"{format_name_list(input_names, 12)}. Name one directory after each input, or number them in the "
        "inputs' order, "
        "or give a list with one sample's files on each line."
    )


def _index_by_sample_name(directory: Path, files: Sequence[Path]) -> dict[str, Path]:
    """Key `files` by relative path, without the suffix and without the directory's own name (left/7_left.png)."""
    own_name = re.escape(directory.name)
    affix = re.compile(f"^{own_name}[-_.]?|[-_.]?{own_name}$")
    indexed: dict[str, Path] = {}
    for file in files:
        stem = file.stem if directory.name.isdecimal() else affix.sub("", file.stem)
        key = (file.parent.relative_to(directory) / stem).as_posix()
        if key in indexed:
            raise InputError(f"{indexed[key]} and {file} name the same sample. Remove one of them.")
        indexed[key] = file
    return indexed


def _read_json_index(path: Path) -> list[FileEntry]:
    advice = (
        'Give {"info": {"input names": [NAME, ...]}, "calib paths": [[PATH, ...], ...]}, with a path for each name.'
    )
    with wrap_as_input_error(f"Cannot read the list {path}", advice):
        index = json.loads(path.read_text(encoding="utf-8-sig"))
        names = index["info"]["input names"]
        rows = index["calib paths"]
        for values in (names, *rows):
            if not isinstance(values, list) or not values or not all(isinstance(value, str) for value in values):
                raise ValueError(f"{json.dumps(values)[:80]} is not a list of one or more strings")
            if len(values) != len(set(names)):
                raise ValueError(f"{json.dumps(values)[:80]} does not have one entry for each distinct input name")
        return [FileEntry({name: path.parent / file for name, file in zip(names, row, strict=True)}) for row in rows]


def _parse_line(line: str, directory: Path) -> FileEntry:
    if _is_file(directory, line):
        return FileEntry({0: directory / line})
    files: SampleFiles = {}
    words: list[str] = []
    for token in shlex.split(line, posix=False):
        # Words accumulate until they end a path, so an unquoted path may contain spaces.
        words.append(token.strip('"'))
        name, _, file = " ".join(words).rpartition(":=")
        file = file.strip('"')
        if name or file.lower().endswith((*SAMPLE_SUFFIXES, *RAW_SUFFIXES)) or _is_file(directory, file):
            files[name or len(files)] = directory / file
            words = []
    return FileEntry(files, " ".join(words)) if files else FileEntry({0: directory / line})


def _is_file(directory: Path, name: str) -> bool:
    return os.path.isfile(directory / name)  # noqa: PTH113 (Path.is_file raises for a name that is too long)
