"""Recognize a directory that holds one table in several files, as Hugging Face, Spark and GluonTS write it."""

import re
from pathlib import Path

_SHARD_SUFFIXES = (".parquet", ".json", ".jsonl", ".ndjson", ".json.gz", ".jsonl.gz", ".ndjson.gz")


def list_shards(directory: Path) -> list[Path]:
    """Return the entries of `directory` in numeric order if they are tables whose names differ only in numbers.

    Otherwise return an empty list. Marker files, such as _SUCCESS, are ignored.
    """
    paths = [path for path in directory.glob("*") if not path.name.startswith((".", "_"))]
    if not all(path.name.lower().endswith(_SHARD_SUFFIXES) and path.is_file() for path in paths):
        return []
    if len({re.sub(r"[0-9]+", "", path.name) for path in paths}) != 1:
        return []
    return sorted(paths, key=lambda path: [int(number) for number in re.findall(r"[0-9]+", path.name)])
