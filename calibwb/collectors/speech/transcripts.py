"""Read transcripts from manifests, LibriSpeech and Kaldi listings, and one text file per recording."""

import csv
import io
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from calibwb.collectors.preprocessing import audio
from calibwb.collectors.sources import file_lists
from calibwb.common.errors import InputError, wrap_as_input_error
from calibwb.common.formatting import format_name_list

# In order of preference. They cover Hugging Face, Common Voice, NeMo, SpeechBrain and DeepSpeech manifests.
TEXT_COLUMNS = (
    "normalized_text",
    "normalized_transcription",
    "text",
    "transcript",
    "transcription",
    "sentence",
    "wrd",
    "words",
    "label",
)
FILE_COLUMNS = (
    "audio_filepath",
    "audio_path",
    "file_name",
    "wav_filename",
    "filename",
    "filepath",
    "file_path",
    "path",
    "file",
    "audio",
    "wav",
    "id",
)
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
MANIFEST_SUFFIXES = (".csv", ".tsv", *_JSON_SUFFIXES)
_SIDECAR_SUFFIXES = (".normalized.txt", ".txt", ".lab")
_LISTING_SUFFIX = ".trans.txt"
_METADATA_NAMES = ("metadata.csv", "metadata.jsonl")
_ADVICE = "Give UTF-8 text with the name of a recording and its transcript on each line."


@dataclass(frozen=True)
class ManifestRow:
    """The `text` of the recording `name`: a path, a file name or a file name without its suffix."""

    name: str
    text: str | None


def find_transcripts(files: Sequence[Path], data_path: Path, labels_path: Path | None) -> list[str | None]:
    """Return the transcript of each of `files`, or None. Without `labels_path`, they are sought in `data_path`."""
    if labels_path and not labels_path.is_dir():
        if len(files) == 1 and labels_path.name in _list_sidecar_names(files[0]):
            return [_read_text(labels_path)]
        return _match_rows(read_manifest(labels_path), files, labels_path)
    directories = [labels_path or data_path] if (labels_path or data_path).is_dir() else []
    candidates = [file for directory in directories for file in file_lists.find_files(directory)]
    listings = [file for file in candidates if file.name.endswith(_LISTING_SUFFIX) or file.name in _METADATA_NAMES]
    rows = [
        ManifestRow(str(listing.parent / row.name) if "/" in row.name else row.name, row.text)
        for listing in listings
        for row in read_manifest(listing)
    ]
    texts = _match_rows(rows, files, labels_path or data_path)
    for index, file in enumerate(files):
        if texts[index] is None and (sidecar := _find_sidecar(file, data_path, labels_path)):
            texts[index] = _read_text(sidecar)
    return texts


def read_manifest(path: Path, text_column: str | None = None) -> list[ManifestRow]:
    """Return the rows of a CSV, TSV or JSON Lines file, or of lines `NAME|...|TEXT` or `NAME TEXT`."""
    content = _read_text(path)
    lines = [line for line in content.split("\n") if line.strip()]
    if not lines:
        raise InputError(f"{path} is empty. {_ADVICE}")
    with wrap_as_input_error(f"Cannot read the transcripts in {path}", _ADVICE):
        if path.suffix.lower() in _JSON_SUFFIXES:
            records = json.loads(content) if content.startswith("[") else map(json.loads, lines)
            return [_parse_record(record, path, text_column) for record in records]
        rows = _split_lines(lines, content, path)
    header = [cell.strip().casefold() for cell in rows[0]]
    has_inner_text_column = bool(set(header[1:-1]) & set(TEXT_COLUMNS)) and header[-1] not in TEXT_COLUMNS
    if has_inner_text_column and not set(header) & set(FILE_COLUMNS):
        # In a header such as utt_id,text,duration, the first column names the recording.
        header[0] = "id"
    if text_column or set(header) & set(FILE_COLUMNS):
        if long_row := next((row for row in rows if len(row) > len(header)), None):
            raise InputError(f"{path}: the row of '{long_row[0]}' has more cells than the header. Correct it.")
        return [_parse_record(dict(zip(header, row, strict=False)), path, text_column) for row in rows[1:]]
    return [ManifestRow(row[0].strip(), row[-1] if len(row) > 1 else "") for row in rows]


def _split_lines(lines: Sequence[str], content: str, path: Path) -> list[list[str]]:
    first_line = lines[0]
    delimiters = "|\t,;" if path.suffix.lower() == ".csv" else "|\t"
    delimiter = min((item for item in delimiters if item in first_line), key=first_line.index, default=None)
    is_listing = path.suffix.lower() not in MANIFEST_SUFFIXES and " " in first_line.partition(delimiter or "\n")[0]
    if delimiter is None or is_listing:
        return [line.split(maxsplit=1) for line in lines]
    if delimiter in "|\t":
        # LJSpeech and Common Voice do not quote cells, and their text has unpaired quotation marks.
        return [[cell.strip('"') for cell in line.split(delimiter)] for line in lines]
    rows = [row for row in csv.reader(io.StringIO(content), delimiter=delimiter, strict=True) if row]
    if len({len(row) for row in rows}) > 1:
        raise ValueError(f"its rows differ in their number of cells, so quote each text that has '{delimiter}'")
    return rows


def _parse_record(record: dict[str, object], path: Path, text_column: str | None) -> ManifestRow:
    cells = {key.casefold(): value for key, value in record.items()}
    text_columns = (text_column.casefold(),) if text_column else TEXT_COLUMNS
    name = next((cells[key] for key in FILE_COLUMNS if isinstance(cells.get(key), str | int)), None)
    text_key = next((key for key in text_columns if key in cells), None)
    if name is None or (text_key is None and text_column):
        raise InputError(
            f"{path} has the columns {format_name_list(list(record), 12)}. It needs one of recordings, such as "
            f"'path', and one of transcripts, such as '{text_column or 'text'}'."
        )
    if cells.get("offset") not in (None, "", "0", 0):
        raise InputError(f"{path} has a segment of '{name}' at an offset. Cut it into one file for each utterance.")
    text = None if text_key is None else cells[text_key]
    return ManifestRow(str(name).strip(), None if text is None else str(text))


def _match_rows(rows: Sequence[ManifestRow], files: Sequence[Path], path: Path) -> list[str | None]:
    """Give each file the text of the row whose name shares the most trailing path components with it."""
    texts_by_key: dict[tuple[str, ...], set[str]] = {}
    for row in rows:
        if row.text is not None:
            for key in _list_path_suffixes(row.name):
                texts_by_key.setdefault(key, set()).add(row.text)
    keys = [
        next((key for key in _list_path_suffixes(str(file.absolute())) if key in texts_by_key), ()) for file in files
    ]
    # If some rows match with their directory, a row of another directory is a different recording of the same name.
    if any(len(key) > 1 for key in keys):
        bare_names = {_list_path_suffixes(row.name)[0] for row in rows}
        keys = [key if len(key) > 1 or key in bare_names else () for key in keys]
    files_by_key: dict[tuple[str, ...], Path] = {}
    for file, key in zip(files, keys, strict=True):
        if key and (len(texts_by_key[key]) > 1 or files_by_key.setdefault(key, file).parent != file.parent):
            raise InputError(
                f"In {path}, the name '{'/'.join(key)}' fits several transcripts or recordings, such as {file}. "
                "Name each recording once, by its relative path."
            )
    return [next(iter(texts_by_key[key])) if key else None for key in keys]


def _list_path_suffixes(name: str) -> list[tuple[str, ...]]:
    """Return the trailing components of the path `name`, longest first, without an audio suffix."""
    stem, suffix = os.path.splitext(name)  # noqa: PTH122 (the name may be a Windows path)
    parts = tuple((stem if suffix.lower() in audio.SUFFIXES else name).replace("\\", "/").split("/"))
    return [parts[start:] for start in range(len(parts))]


def _list_sidecar_names(file: Path) -> list[str]:
    return [f"{file.stem}{suffix}" for suffix in _SIDECAR_SUFFIXES] + [f"{file.name}.txt"]


def _find_sidecar(file: Path, data_path: Path, labels_path: Path | None) -> Path | None:
    """Return the text file named after `file`: beside it, or else in `labels_path`, which may mirror `data_path`."""
    directories = [file.parent]
    if labels_path:
        subdirectory = file.parent.relative_to(data_path) if file.parent.is_relative_to(data_path) else Path()
        directories = [labels_path / subdirectory, labels_path]
        if file.resolve().is_relative_to(labels_path.resolve()):
            directories.append(file.parent)
    candidates = (directory / name for directory in directories for name in _list_sidecar_names(file))
    return next((path for path in candidates if path != data_path and path.is_file()), None)


def _read_text(path: Path) -> str:
    with wrap_as_input_error(f"Cannot read the transcripts in {path}", "Save the file in UTF-8."):
        return path.read_text(encoding="utf-8-sig").strip()
