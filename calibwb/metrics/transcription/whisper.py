"""Run Whisper's FP32 decoder on the outputs of its encoder."""

import json
import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import xxhash

from calibwb.common.atomic_io import write_file_atomically
from calibwb.common.errors import InputError, wrap_as_input_error
from calibwb.common.plugins import import_optional_dependency
from calibwb.common.record import FrozenModel

logger = logging.getLogger(__name__)

# The default of Transformers' speech recognition pipeline, and of OpenAI's command line.
_BEAM_COUNT = 5
_DECODER_LOCK = threading.Lock()


@dataclass(frozen=True)
class _Checkpoint:
    model: Any
    tokenizer: Any
    fingerprint: str


class WhisperDecoder(FrozenModel):
    """The decoder of the model `name`, a hub name or an absolute directory, at the hub's commit `revision`.

    The study does not store the weights. `fingerprint` is their hash, so that other weights are refused.
    """

    kind: Literal["whisper"] = "whisper"
    name: str
    revision: str | None = None
    fingerprint: str

    @classmethod
    def from_pretrained(cls, name: str, revision: str | None) -> Self:
        if Path(name).is_dir():
            name = str(Path(name).resolve())
        _load_checkpoint.cache_clear()
        return cls(name=name, revision=revision, fingerprint=_load_checkpoint(name, revision).fingerprint)

    def describe(self) -> str:
        return f"the FP32 decoder of {_describe_source(self.name, self.revision)}, with {_BEAM_COUNT} beams"

    def transcribe(self, outputs: np.ndarray, cache_directory: Path | None = None) -> list[str]:
        """Return the text of each utterance in the stacked encoder `outputs`, from `cache_directory` if it is there."""
        utterances = np.nan_to_num(outputs.astype(np.float32), posinf=0, neginf=0).reshape(-1, *outputs.shape[-2:])
        return [self._transcribe_cached(hidden_states, cache_directory) for hidden_states in utterances]

    def _transcribe_cached(self, hidden_states: np.ndarray, cache_directory: Path | None) -> str:
        if cache_directory is None:
            return self._generate_text(hidden_states)
        key = xxhash.xxh3_64_hexdigest(self.fingerprint.encode() + hidden_states.tobytes())
        path = cache_directory / f"transcript-{key}.json"
        with suppress(OSError, ValueError):
            return str(json.loads(path.read_bytes()))
        text = self._generate_text(hidden_states)
        # The write fails in a read-only study, which is scored without a cache.
        with suppress(InputError), write_file_atomically(path) as temporary_path:
            temporary_path.write_text(json.dumps(text), encoding="utf-8")
        return text

    def _generate_text(self, hidden_states: np.ndarray) -> str:
        import torch

        with _DECODER_LOCK, torch.inference_mode(), _suppress_transformers_warnings():
            checkpoint = _load_checkpoint(self.name, self.revision)
            if checkpoint.fingerprint != self.fingerprint:
                _load_checkpoint.cache_clear()
                raise InputError(
                    f"The decoder of {_describe_source(self.name, self.revision)} has changed since the study was "
                    "collected. Restore it, or collect the study again."
                )
            output_type = import_optional_dependency("transformers.modeling_outputs").BaseModelOutput
            encoder_outputs = output_type(last_hidden_state=torch.tensor(hidden_states[None]))
            token_ids = checkpoint.model.generate(encoder_outputs=encoder_outputs, num_beams=_BEAM_COUNT)
            return str(checkpoint.tokenizer.decode(token_ids[0], skip_special_tokens=True)).strip()


@contextmanager
def _suppress_transformers_warnings() -> Iterator[None]:
    """`generate` warns about deprecated keys in the published checkpoints, on which the user cannot act."""
    transformers_logging = import_optional_dependency("transformers").logging
    verbosity = transformers_logging.get_verbosity()
    transformers_logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers_logging.set_verbosity(verbosity)


def _describe_source(name: str, revision: str | None) -> str:
    return f"{name} at revision {revision}" if revision else name


@lru_cache(maxsize=1)
def _load_checkpoint(name: str, revision: str | None) -> _Checkpoint:
    transformers = import_optional_dependency("transformers")
    source = _describe_source(name, revision)
    logger.info("Loading the Whisper decoder of %s", source)
    if Path(name).is_absolute() and not Path(name).is_dir():
        raise InputError(
            f"The study needs the Whisper decoder in {name}, which does not exist. Copy or link the model there."
        )
    with wrap_as_input_error(
        f"The study needs the Whisper decoder and tokenizer of {source}, and cannot load them",
        "A hub model must be in the Hugging Face cache, or the hub must be reachable.",
    ):
        model, loading_info = transformers.WhisperForConditionalGeneration.from_pretrained(
            name, revision=revision, output_loading_info=True
        )
        if missing := sorted(key for key in loading_info["missing_keys"] if ".decoder." in key):
            raise ValueError(f"it has no weights for {missing[0]}")
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=False)
    # `generate` reads only the strides of the encoder's convolutions.
    del model.model.encoder.layers[:]
    model.float()
    digest = xxhash.xxh3_128()
    for parameter in model.model.decoder.parameters():
        digest.update(parameter.detach().contiguous().numpy().data)
    return _Checkpoint(model, tokenizer, digest.hexdigest())
