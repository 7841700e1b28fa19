"""Greedy decoding of connectionist temporal classification (CTC) outputs."""

from itertools import groupby
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np

from calibwb.common.record import FrozenModel

_SENTENCEPIECE_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"


class CtcDecoder(FrozenModel):
    """`tokens` has the text of each class, which is empty for the blank. `axis` is the output's class axis."""

    kind: Literal["ctc"] = "ctc"
    tokens: list[str]
    axis: int = -1

    @classmethod
    def from_tokenizer(cls, tokenizer: Any, class_count: int, axis: int) -> Self:
        """Copy the vocabulary of a Transformers tokenizer, whose padding token is the blank."""
        replacements = {tokenizer.pad_token: "", getattr(tokenizer, "word_delimiter_token", None): " "}
        tokens = tokenizer.convert_ids_to_tokens(list(range(class_count)))
        texts = [replacements.get(token, token).replace(_SENTENCEPIECE_SPACE, " ") for token in tokens]
        return cls(tokens=texts, axis=axis)

    def describe(self) -> str:
        return f"greedy CTC over {len(self.tokens)} tokens, which the study stores"

    def transcribe(self, outputs: np.ndarray, cache_directory: Path | None = None) -> list[str]:
        """Return the text of each utterance in the stacked class scores `outputs`. Nothing is cached."""
        class_indices = outputs.argmax(axis=self.axis)
        rows = class_indices.reshape(-1, class_indices.shape[-1]).tolist()
        return [" ".join("".join(self.tokens[index] for index, _ in groupby(row)).split()) for row in rows]
