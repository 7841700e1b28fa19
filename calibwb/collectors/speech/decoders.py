"""Find the output of a speech recognition model, and the decoder that turns it into text."""

from pathlib import Path

from calibwb.collectors.config import CollectConfig
from calibwb.common.errors import InputError, wrap_as_input_error
from calibwb.common.formatting import format_shape
from calibwb.common.plugins import import_optional_dependency
from calibwb.graph.ir import Graph, Shape
from calibwb.metrics.transcription.ctc import CtcDecoder
from calibwb.metrics.transcription.whisper import WhisperDecoder


def get_model_name(settings: CollectConfig) -> str:
    """Return the hub name or directory that has the model's tokenizer."""
    if name := settings.tokenizer or settings.preprocessor:
        return name
    raise InputError(
        "`task='transcription'` needs the model's vocabulary. Give its hub name or directory as `preprocessor`, "
        "or as `tokenizer` if the model takes an unprocessed waveform."
    )


def find_decoder(graph: Graph, name: str) -> tuple[str, CtcDecoder | WhisperDecoder]:
    """Return the output of `graph` that the hub model or directory `name` can decode, and the decoder."""
    transformers = import_optional_dependency("transformers")
    with wrap_as_input_error(f"Cannot load the tokenizer '{name}'", "Give a hub name or a saved model's directory."):
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        has_config = not Path(name).is_dir() or (Path(name) / "config.json").is_file()
        config = transformers.PretrainedConfig.get_config_dict(name)[0] if has_config else {}
    shapes = {output: graph.get_shape(output) for output in graph.outputs if graph.is_float(output)}
    if config.get("model_type") == "whisper":
        expected_shape = (config["max_source_positions"], config["d_model"])
        # An export may have the hidden states of every layer. The decoder takes the last.
        for output in sorted(shapes, key=lambda output: "last" not in output):
            if tuple(shapes[output][-2:]) == expected_shape:
                return output, WhisperDecoder.from_pretrained(name, _get_revision(name))
        raise _make_output_error(shapes, f"the encoder output {format_shape((1, *expected_shape))} of '{name}'")
    # A tokenizer may add tokens that the model has no class for.
    class_counts = range(tokenizer.vocab_size, len(tokenizer) + 1)
    for axis in (-1, -2):
        for output, shape in shapes.items():
            if len(shape) > 1 and shape[axis] in class_counts and tokenizer.pad_token:
                return output, CtcDecoder.from_tokenizer(tokenizer, shape[axis], axis)
    raise _make_output_error(shapes, f"CTC scores for the {tokenizer.vocab_size} tokens of '{name}'")


def _get_revision(name: str) -> str | None:
    """Return the commit of the hub model `name`, which names its snapshot in the cache. A directory has none."""
    if Path(name).is_dir():
        return None
    return Path(import_optional_dependency("transformers.utils").cached_file(name, "config.json")).parent.name


def _make_output_error(shapes: dict[str, Shape], expected: str) -> InputError:
    outputs = ", ".join(f"'{output}' {format_shape(shape)}" for output, shape in shapes.items()) or "none"
    return InputError(
        f"`task='transcription'` needs {expected}, but the float outputs are {outputs}. "
        "Give a CTC model or a Whisper encoder, with its own `preprocessor` or `tokenizer`."
    )
