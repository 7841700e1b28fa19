"""Read the labels in the table that `labels` names: by file name, or one for each sample in order."""

from collections.abc import Sequence
from pathlib import Path

import pyarrow as pa

from calibwb.collectors.preprocessing.pipeline import LABEL_NAMES
from calibwb.collectors.tables import identifier_columns
from calibwb.collectors.tables.reader import TableReader
from calibwb.common.errors import InputError, wrap_as_input_error
from calibwb.common.formatting import format_name_list


def read_label_table(
    path: Path, item_count: int, files: Sequence[Path] | None, temp_directory: Path
) -> list[str | None]:
    """Return the label of each of `files`, with None where it has none, or else the labels in row order."""
    table = TableReader(path, temp_directory)
    names = [name for name in table.names if table.is_scalar(name)]
    cells: dict[str, list[str | None]] = {name: [] for name in names}
    for batch in table.read_batches(names):
        with wrap_as_input_error(f"Cannot read {path}", "Give a table of file names and labels."):
            for name in names:
                cells[name] += batch[name].cast(pa.string()).to_pylist()
    label_column = table.find_column(LABEL_NAMES)
    # A file of text alone cannot show whether its first line is a header, so that line is tried as data too.
    may_lack_header = not table.numeric and label_column is None
    if may_lack_header:
        cells = {name: [name, *values] for name, values in cells.items()}
    file_keys = [_list_file_keys(file) for file in files or ()]
    known_keys = {key for keys in file_keys for key in keys}
    match_counts = {
        name: len(known_keys.intersection(map(_normalize_key, cells[name]))) for name in names if name != label_column
    }
    key_column = max(match_counts, key=match_counts.__getitem__, default=None) if len(names) > 1 else None
    if key_column and 2 * match_counts[key_column] < min(len(file_keys), len(cells[key_column])):
        key_column = key_column if key_column in table.text and match_counts[key_column] else None
    if not files or key_column is None:
        label_column = label_column or _find_label_column(table, names, None)
        if files and (texts := [name for name in table.text if name != label_column]):
            raise InputError(f"No name in '{texts[0]}' of {path} matches a file such as {files[0].name}. Correct them.")
        values = _get_labels(table, cells, label_column)
        return values[1:] if may_lack_header and len(values) != item_count else values
    values = _get_labels(table, cells, label_column or _find_label_column(table, names, key_column))
    by_key: dict[str, str | None] = {}
    for key, label in zip(map(_normalize_key, cells[key_column]), values, strict=True):
        if key in known_keys and by_key.setdefault(key, label) != label:
            raise InputError(f"{path} gives '{key}' the labels '{by_key[key]}' and '{label}'. Give each file one.")
    return [next((by_key[key] for key in keys if key in by_key), None) for keys in file_keys]


def _get_labels(table: TableReader, cells: dict[str, list[str | None]], name: str) -> list[str | None]:
    if name not in cells:
        raise InputError(f"{table}: '{name}' holds lists or objects. Give vectors of labels as .npy.")
    return cells[name]


def _find_label_column(table: TableReader, names: list[str], key_column: str | None) -> str:
    """Return the one column that is neither the key nor an identifier."""
    excluded = {
        key_column,
        *identifier_columns.find_row_identifiers(table),
        *identifier_columns.find_leading_counter(table),
    }
    candidates = [name for name in names if name not in excluded]
    if len(candidates) > 1:
        candidates = [name for name in candidates if not identifier_columns.has_id_name(name) or name in table.numeric]
    if len(candidates) != 1:
        raise InputError(
            f"Cannot tell which column of {table} ({format_name_list(names, 8)}) holds the labels. Name it 'label'."
        )
    return candidates[0]


def _normalize_key(text: str | None) -> str:
    key = (text or "").strip().replace("\\", "/").removeprefix("./").casefold()
    return (key.lstrip("0") or "0") if key.isdecimal() else key


def _list_file_keys(file: Path) -> list[str]:
    """Return the ways in which a table may name `file`, the most specific first."""
    paths = ["/".join(file.parts[start:]) for start in range(len(file.parts))]
    return [_normalize_key(text) for text in (str(file), *paths, file.stem)]
