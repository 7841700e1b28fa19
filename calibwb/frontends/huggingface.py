"""How to load, feed and read each kind of Hugging Face model, as identified by its config."""

import logging
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from calibwb.common.errors import InputError, wrap_as_input_error
from calibwb.common.plugins import import_optional_dependency

logger = logging.getLogger(__name__)

Config = dict[str, Any]

_DEFAULT_IMAGE_SIDE = 224
_DEFAULT_TOKEN_COUNT = 64
# One second of 16 kHz audio, as a waveform and as frames of 20 ms.
_DEFAULT_WAVEFORM_LENGTH = 16_000
_DEFAULT_FRAME_COUNT = 50
_TEXT_PAIR_HEADS = ("ForQuestionAnswering", "ForNextSentencePrediction")
_DECODER_HEADS = ("ForConditionalGeneration", "EncoderDecoderModel", "MTModel")
_BACKBONE_OUTPUT = re.compile("hidden_state|pooler_output|extract_features|attentions|loss")
_HEAD_WEIGHT = re.compile(r"^(classifier|score|qa_outputs|lm_head|head|decode_head)\.")
# Weights that no exported output depends on in eval mode.
_UNUSED_WEIGHT = re.compile("masked_spec_embed|num_batches_tracked")


@dataclass(frozen=True)
class HubModelSpec:
    """`shapes` gives the inputs' default shapes, and `outputs` the fields of the result to keep.

    Without a `loader`, the class is the one that the config names. Without `outputs`, `select_outputs` decides.
    """

    applies: Callable[[Config], bool]
    loader: str
    shapes: Callable[[Config], dict[str, tuple[int, ...]]]
    outputs: tuple[str, ...] = ()
    load_options: Config = field(default_factory=lambda: {"attn_implementation": "eager"})
    call_options: Callable[[dict[str, torch.Tensor]], Config] = lambda inputs: {}
    submodule: str = ""
    preprocessing: str = ""


def _match_model_type(model_type: str) -> Callable[[Config], bool]:
    return lambda config: config.get("model_type") == model_type


def _make_series_shape_getter(*names: str) -> Callable[[Config], dict[str, tuple[int, ...]]]:
    return lambda config: dict.fromkeys(names, (1, config["context_length"], config.get("num_input_channels", 1)))


def _get_architecture(config: Config) -> str:
    return str(next(iter(config.get("architectures") or ()), ""))


def _has_head(config: Config) -> bool:
    """Base models are named like BertModel, and the others like BertForMaskedLM or GPT2LMHeadModel."""
    name = _get_architecture(config)
    return bool(name) and (not name.endswith("Model") or bool(re.search("For[A-Z]|Head", name)))


def _match_input_name(input_name: str) -> Callable[[Config], bool]:
    return lambda config: config.get("main_input_name") == input_name


def _get_image_shapes(config: Config) -> dict[str, tuple[int, ...]]:
    size = config.get("processor_image_size") or config.get("image_size") or _DEFAULT_IMAGE_SIDE
    if isinstance(size, Mapping):
        size = size["height"], size["width"]
    height, width = (size, size) if isinstance(size, int) else size
    return {"pixel_values": (1, config.get("num_channels", 3), height, width)}


def _get_token_shapes(config: Config) -> dict[str, tuple[int, ...]]:
    names = ["input_ids", "attention_mask"]
    if config.get("type_vocab_size", 0) > 1 and _get_architecture(config).endswith(_TEXT_PAIR_HEADS):
        names.append("token_type_ids")
    max_length = config.get("max_position_embeddings") or 0
    return dict.fromkeys(names, (1, max_length if 0 < max_length < _DEFAULT_TOKEN_COUNT else _DEFAULT_TOKEN_COUNT))


def _get_audio_shapes(config: Config) -> dict[str, tuple[int, ...]]:
    name = config["main_input_name"]
    if "max_source_positions" in config and "num_mel_bins" in config:
        return {name: (1, config["num_mel_bins"], 2 * config["max_source_positions"])}
    if "num_mel_bins" in config and config.get("max_length"):
        return {name: (1, config["max_length"], config["num_mel_bins"])}
    if "feature_projection_input_dim" in config:
        return {name: (1, _DEFAULT_FRAME_COUNT, config["feature_projection_input_dim"])}
    return {name: (1, _DEFAULT_WAVEFORM_LENGTH)} if "conv_kernel" in config else {}


# The first that applies is used.
MODEL_SPECS = [
    HubModelSpec(
        _match_model_type("tinytimemixer"),
        "tsfm_public.models.tinytimemixer:TinyTimeMixerForPrediction",
        _make_series_shape_getter("past_values"),
        ("prediction_outputs",),
        load_options={},
    ),
    HubModelSpec(
        lambda config: "input_patch_size" in config.get("chronos_config", ()),
        "chronos.chronos_bolt:ChronosBoltModelForForecasting",
        lambda config: {"context": (1, 512)},
        ("quantile_preds",),
    ),
    HubModelSpec(
        _match_model_type("timesfm2_5"),
        "transformers:TimesFm2_5ModelForPrediction",
        lambda config: {"past_values": (1, 1024)},
        ("mean_predictions",),
        call_options=lambda inputs: {
            "forecast_context_len": inputs["past_values"].shape[1],
            "truncate_negative": False,
            "force_flip_invariance": False,
        },
    ),
    HubModelSpec(
        _match_model_type("patchtst"),
        "",
        _make_series_shape_getter("past_values", "past_observed_mask"),
        ("prediction_outputs", "prediction_logits", "regression_outputs"),
    ),
    HubModelSpec(
        lambda config: (
            config.get("model_type") == "whisper" and not _get_architecture(config).endswith("Classification")
        ),
        "transformers:WhisperModel",
        _get_audio_shapes,
        ("last_hidden_state",),
        submodule="encoder",
        preprocessing="preprocessor",
    ),
    HubModelSpec(_match_input_name("pixel_values"), "", _get_image_shapes, preprocessing="preprocessor"),
    HubModelSpec(_match_input_name("input_values"), "", _get_audio_shapes, preprocessing="preprocessor"),
    HubModelSpec(_match_input_name("input_features"), "", _get_audio_shapes, preprocessing="preprocessor"),
    HubModelSpec(
        lambda config: config.get("main_input_name") == "input_ids" and "vocab_size" in config,
        "",
        _get_token_shapes,
        preprocessing="tokenizer",
    ),
]


def find_model_spec(config: Config) -> HubModelSpec | None:
    """Return the specification for `config`, which also has the model class's `main_input_name`."""
    return next((model_spec for model_spec in MODEL_SPECS if model_spec.applies(config)), None)


def get_model_config(model: torch.nn.Module) -> Config:
    """Return the config of a Transformers model as `find_model_spec` takes it, or {} for any other module."""
    config: Any = getattr(model, "config", None)
    if not hasattr(config, "to_dict"):
        return {}
    # An attribute may be an alias that to_dict omits, as max_position_embeddings is of GPT-2's n_positions.
    aliases = {alias: getattr(config, alias, None) for alias in getattr(config, "attribute_map", ())}
    identity = {"architectures": [type(model).__name__], "main_input_name": getattr(model, "main_input_name", None)}
    return aliases | config.to_dict() | identity


def select_outputs(config: Config, model_spec: HubModelSpec, result: Mapping[str, Any]) -> list[str]:
    """Return the fields of `result` to export: `model_spec.outputs`, else the head's, else the last hidden state."""
    if declared_names := [name for name in model_spec.outputs if name in result]:
        return declared_names
    tensor_names = [name for name, value in result.items() if isinstance(value, torch.Tensor)]
    head_names = [name for name in tensor_names if not _BACKBONE_OUTPUT.search(name)]
    if head_names and (_has_head(config) or any("logits" in name for name in head_names)):
        return head_names
    return ["last_hidden_state"] if "last_hidden_state" in tensor_names else tensor_names


def load_from_hub(name: str) -> torch.nn.Module:
    """Load a model, with the head that it was saved with, by hub name or directory. Its own code is never run."""
    advice = "Load it in a function, and give that as file.py:function."
    with wrap_as_input_error(f"Cannot load hf:{name}", "Check the name, or give the directory of a saved model."):
        config, _ = import_optional_dependency("transformers").PretrainedConfig.get_config_dict(name)
        model_spec = find_model_spec(config | {"main_input_name": None})
        if model_spec and model_spec.loader:
            module_name, _, class_name = model_spec.loader.partition(":")
            model_class = getattr(import_optional_dependency(module_name), class_name)
        else:
            model_class = _find_model_class(config)
            model_spec = find_model_spec(config | {"main_input_name": getattr(model_class, "main_input_name", None)})
        if not model_spec or not model_class:
            raise InputError(f"hf:{name} ({_get_architecture(config) or 'no class'}) is not supported. {advice}")
        if not model_spec.loader and _get_architecture(config).endswith(_DECODER_HEADS):
            raise InputError(f"hf:{name} is a {_get_architecture(config)}, which runs its decoder in a loop. {advice}")
        logger.info("Loading hf:%s as %s", name, model_class.__name__)
        model, loading_info = model_class.from_pretrained(name, output_loading_info=True, **model_spec.load_options)
    if missing := sorted(key for key in loading_info["missing_keys"] if not _is_unused_weight(key, config)):
        raise InputError(f"hf:{name} has no weights for {missing[0]}, so they would be random. {advice}")
    head_weights = sorted(key for key in loading_info["unexpected_keys"] if _HEAD_WEIGHT.search(key))
    if head_weights and not model_spec.loader and not _has_head(config):
        raise InputError(
            f"hf:{name} has the weights of a head ({head_weights[0]}), but 'architectures' in its config.json names "
            f"no class with one. {advice}"
        )
    return model.float()


def get_processor_image_size(name: str, config: Config) -> tuple[int, ...] | None:
    """Return the (height, width) of the images from the processor of hf:`name`, or None if it has no processor."""
    try:
        processor = import_optional_dependency("transformers").AutoImageProcessor.from_pretrained(
            name, trust_remote_code=False
        )
        _, channel_count, height, width = _get_image_shapes(config)["pixel_values"]
        image = np.zeros((channel_count, height, width), np.uint8)
        features = processor(image, return_tensors="np", input_data_format="channels_first")
    except (OSError, ValueError, ImportError):
        return None
    return tuple(features["pixel_values"].shape[-2:])


def create_example_input(name: str, shape: tuple[int, ...], config: Config) -> torch.Tensor:
    """Return seeded values of the type that an input called `name` takes."""
    generator = torch.Generator().manual_seed(0)
    if name == "token_type_ids":
        return torch.randint(0, min(config.get("type_vocab_size") or 1, 2), shape, generator=generator)
    if name.endswith("ids"):
        return torch.randint(1, min(config.get("vocab_size") or 100, 100), shape, generator=generator)
    if name.endswith("mask"):
        return torch.ones(shape, dtype=torch.bool if "observed" in name else torch.long)
    return torch.randn(shape, generator=generator)


def _find_model_class(config: Config) -> Any:
    """Return the Transformers class that `config` names, or the base model of its type if it names no head."""
    transformers = import_optional_dependency("transformers")
    model_class = getattr(transformers, _get_architecture(config), None) if config.get("architectures") else None
    if isinstance(model_class, type) and issubclass(model_class, transformers.PreTrainedModel):
        return model_class
    if _has_head(config) or config.get("model_type") not in transformers.CONFIG_MAPPING:
        return None
    return transformers.MODEL_MAPPING[transformers.CONFIG_MAPPING[config["model_type"]]]


def _is_unused_weight(key: str, config: Config) -> bool:
    """A base model's pooler does not feed its last hidden state, but a classifier's feeds its logits."""
    return bool(_UNUSED_WEIGHT.search(key)) or ("pooler" in key and not _has_head(config))
