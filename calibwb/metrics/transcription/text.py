"""Normalize transcripts, count their edits, and store them as arrays."""

import re
import unicodedata
from collections.abc import Sequence

import numpy as np
from rapidfuzz.distance import Levenshtein

NORMALIZATION = "Unicode NFKC, case folding, punctuation replaced by a space except an apostrophe inside a word"
# Labels are stored as code points, padded with zeros to this length. It suffices for four minutes of speech.
MAX_TRANSCRIPT_LENGTH = 4096

_OUTER_APOSTROPHE = re.compile(r"(?<!\w)'|'(?!\w)")


def normalize_text(text: str) -> str:
    """Apply `NORMALIZATION`, and separate the words by single spaces."""
    text = unicodedata.normalize("NFKC", text).casefold().replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")
    characters = (
        " " if character != "'" and unicodedata.category(character).startswith("P") else character for character in text
    )
    return " ".join(_OUTER_APOSTROPHE.sub(" ", "".join(characters)).split())


def count_word_errors(reference: str, hypothesis: str) -> tuple[int, int]:
    """Return the edit distance in normalized words, and the number of words in `reference`."""
    reference_words = normalize_text(reference).split()
    return Levenshtein.distance(reference_words, normalize_text(hypothesis).split()), len(reference_words)


def count_character_errors(reference: str, hypothesis: str) -> tuple[int, int]:
    """Return the edit distance in normalized characters, and their number in `reference`. Spaces count."""
    reference = normalize_text(reference)
    return Levenshtein.distance(reference, normalize_text(hypothesis)), len(reference)


def encode_transcript(text: str) -> np.ndarray:
    """Return `text` as the labels of a sample. float32 holds every code point exactly."""
    code_points = np.zeros(MAX_TRANSCRIPT_LENGTH, np.float32)
    code_points[: len(text)] = list(map(ord, text))
    return code_points


def decode_transcripts(truth: np.ndarray | Sequence[np.ndarray]) -> list[str]:
    """Invert `encode_transcript` for each of any number of stacked transcripts."""
    rows = np.reshape(truth, (-1, MAX_TRANSCRIPT_LENGTH)).astype(np.int64)
    return ["".join(map(chr, row[row > 0].tolist())) for row in rows]
