"""Open plain or gzip-compressed text files, and parse the cells of delimited text."""

import gzip
from pathlib import Path
from typing import TextIO

import pyarrow as pa
import pyarrow.compute as pc

_MISSING_WORDS = ("na", "n/a", "nan", "null", "none", "#n/a", "-", "?", "")
MISSING_VALUES = frozenset(form for word in _MISSING_WORDS for form in (word, word.upper(), word.title(), "NaN"))


def open_text(path: Path) -> TextIO:
    if path.suffix.lower() == ".gz":
        return gzip.open(path, "rt", encoding="utf-8-sig")
    return path.open(encoding="utf-8-sig")


def parse_numbers(cells: pa.Array, decimal_mark: str = ".") -> pa.Array:
    """Convert strings to float64, with nulls for MISSING_VALUES. Any other text raises `pyarrow.ArrowInvalid`."""
    cells = pc.utf8_trim_whitespace(cells)
    cells = pc.if_else(pc.is_in(cells, pa.array(MISSING_VALUES)), None, cells)
    if decimal_mark != ".":
        cells = pc.replace_substring(cells, decimal_mark, ".")
    return pc.cast(cells, pa.float64())
