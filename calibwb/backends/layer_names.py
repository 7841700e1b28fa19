"""The layers that a run raises above 8 bits, and the user's map from their names to the compiler's."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from calibwb.backends.registry import get_backend
from calibwb.common.atomic_io import write_text_atomically
from calibwb.common.errors import InputError, make_unknown_name_error, wrap_as_input_error
from calibwb.graph.fusion import FusedLayer
from calibwb.graph.ir import Graph
from calibwb.profiles.schema import TargetProfile
from calibwb.quantization.plan import QuantizationPlan
from calibwb.quantization.planner import is_quantization_passthrough
from calibwb.quantization.recipe import QuantizationRecipe
from calibwb.study.storage import StoredRun

LAYER_NAMES_FILE = "layer_names.json"
# Hailo's model script is source text, in which these characters would end a name.
_COMPILER_NAME = re.compile(r"[^\s,()\[\]#'\"]+")

# For each of calibwb's layers, the compiler's layers that implement it.
LayerNames = dict[str, list[str]]


def list_raised_layers(
    graph: Graph, layers: Sequence[FusedLayer], recipe: QuantizationRecipe, plan: QuantizationPlan
) -> list[dict[str, Any]]:
    """Return the layers that the overrides of `recipe` raise above 8 bits in `plan`, in execution order."""
    overrides = recipe.resolve_overrides(layers)
    raised = []
    for layer in layers:
        override = overrides.get(layer.name)
        if (
            not override
            or layer.stage != "device"
            or is_quantization_passthrough(graph, layer)
            or not graph.is_float(layer.output)
        ):
            continue
        output = plan.activations.get(layer.output)
        has_16_bit_output = override.precision == 16 and output is not None and output.bits == 16
        constants = (plan.constants.get(name) for node in layer.nodes for name in node.inputs)
        has_16_bit_weights = bool(override.weight_bits) and any(item and item.bits == 16 for item in constants)
        if has_16_bit_output or has_16_bit_weights or override.precision == "float":
            entry: dict[str, Any] = {
                "layer": layer.name,
                "op": layer.op,
                "tensor": layer.output,
                "shape": list(graph.get_shape(layer.output)),
                "output": output.dtype if output else "float",
            }
            if has_16_bit_weights:
                entry["weight_bits"] = override.weight_bits
            raised.append(entry)
    return raised


def read_layer_names(path: str | Path, profile: TargetProfile) -> LayerNames:
    """Read a JSON object that maps layer names to one compiler name or a list of them. Empty entries are skipped.

    Raises:
        InputError: If the compiler of `profile` takes no layer names, or the file is not such an object.
    """
    if not get_backend(profile).needs_layer_names:
        raise InputError(f"compile.py for {profile.title} needs no layer names. Omit `layer_names`.")
    advice = f'Fill in a copy of compiler/{LAYER_NAMES_FILE}, as in {{"encoder.fc1": "conv7"}}.'
    with wrap_as_input_error(f"Cannot read the layer names in {path}", advice):
        entries = json.loads(Path(path).read_bytes())
    if not isinstance(entries, dict):
        raise InputError(f"{path} holds no JSON object. {advice}")
    layer_names = {}
    for layer, value in entries.items():
        if value in ("", [], None):
            continue
        names = value if isinstance(value, list) else [value]
        for name in names:
            if not isinstance(name, str) or not _COMPILER_NAME.fullmatch(name):
                raise InputError(
                    f"{path}: {name!r}, given for '{layer}', is not a compiler's layer name. "
                    "Write a string without spaces, commas, quotes or brackets, or a list of such strings."
                )
        layer_names[layer] = names
    if not layer_names:
        raise InputError(f"{path} gives no compiler name for any layer. {advice}")
    return layer_names


def check_layer_names(layer_names: LayerNames, layers: Sequence[FusedLayer]) -> None:
    """Raise InputError if a key of `layer_names` is not one of `layers`."""
    known_names = {layer.name: layer for layer in layers}
    for name in layer_names:
        if name not in known_names:
            raise make_unknown_name_error("layer", name, known_names)


def load_layer_names(run: StoredRun) -> LayerNames:
    """Return the layer names stored with `run`."""
    path = run.directory / LAYER_NAMES_FILE
    return read_layer_names(path, run.record.profile) if path.exists() else {}


def store_layer_names(run: StoredRun, layer_names: LayerNames) -> None:
    if layer_names:
        write_text_atomically(run.directory / LAYER_NAMES_FILE, format_layer_names(layer_names))
    else:
        (run.directory / LAYER_NAMES_FILE).unlink(missing_ok=True)


def format_layer_names(layer_names: LayerNames) -> str:
    """Return the file's text: one line per layer, with "" where the name is still to be filled in."""
    entries = {layer: names if len(names) > 1 else "".join(names) for layer, names in layer_names.items()}
    return json.dumps(entries, indent=1, ensure_ascii=False) + "\n"
