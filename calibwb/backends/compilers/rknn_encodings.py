"""A plan as the table from which RKNN's compile.py fills in a hybrid quantization config."""

import json
from collections.abc import Sequence

from calibwb.graph import op_traits
from calibwb.graph.fusion import FusedLayer, group_layers
from calibwb.graph.ir import Graph, Node
from calibwb.profiles.schema import TargetProfile
from calibwb.quantization import float_exclusions
from calibwb.quantization.plan import QuantizationPlan
from calibwb.quantization.planner import is_quantization_passthrough
from calibwb.quantization.qparams import FLOAT16, Encoding


def serialize_encodings(graph: Graph, profile: TargetProfile, plan: QuantizationPlan) -> str:
    """Return the format of each float tensor of the device graph `graph`, as JSON.

    The keys are `ranges` (int8 tensors), `float16`, `moved` (tensors that only rearrange another) and `internal`
    (tensors that the simulation does not round, because they lie inside a layer).
    """
    layers = group_layers(graph, profile.fusions)
    encodings = _get_layer_encodings(graph, layers, plan)
    internal = [name for name in encodings if not _is_planned(name, plan)]
    for layer in layers:
        encodings |= _get_internal_encodings(layer, encodings)
        internal += _list_internal_tensors(layer.nodes)
    table = {
        "ranges": {name: list(map(float, item.range)) for name, item in encodings.items() if item.is_integer},
        "float16": [name for name, item in encodings.items() if not item.is_integer],
        "moved": [name for layer in layers if is_quantization_passthrough(graph, layer) for name in layer.outputs],
        "internal": internal,
    }
    return json.dumps(table, indent=1)


def _is_planned(name: str, plan: QuantizationPlan) -> bool:
    return name in plan.activations or name in plan.moved or name in plan.floats


def _get_layer_encodings(graph: Graph, layers: list[FusedLayer], plan: QuantizationPlan) -> dict[str, Encoding]:
    """Return the encodings of the layers' outputs, including those that the target's graph fixes added."""
    encodings = {}
    for layer in layers:
        source = layer.nodes[0].get_input(0)
        for name in filter(graph.is_float, layer.outputs):
            if encoding := plan.get_encoding(name) or _get_reordered_encoding(graph, name, plan):
                encodings[name] = encoding
            elif is_quantization_passthrough(graph, layer):
                if source in encodings:
                    encodings[name] = encodings[source]
            elif name not in graph.inputs or plan.floats.get(name) != float_exclusions.MASK:
                encodings[name] = FLOAT16
    return encodings


def _get_reordered_encoding(graph: Graph, name: str, plan: QuantizationPlan) -> Encoding | None:
    """Return the encoding of the planned tensor that tensor `name` becomes through Reshape and the like."""
    while (consumer := graph.get_sole_consumer(name)) and consumer.op in op_traits.REORDERING:
        name = consumer.output
        if encoding := plan.get_encoding(name):
            return encoding
    return None


def _get_internal_encodings(layer: FusedLayer, encodings: dict[str, Encoding]) -> dict[str, Encoding]:
    """Return formats for the tensors inside `layer`. The others keep the range that RKNN calibrates."""
    tensors = (*layer.inputs, layer.output)
    if any(name in encodings and not encodings[name].is_integer for name in tensors):
        return dict.fromkeys(_list_internal_tensors(layer.nodes), FLOAT16)
    # RKNN quantizes every node of a composite op that it does not fuse, unless those nodes are float16.
    composite_ops = (part for part in layer.parts if part.op != "Linear")
    internal = {name: FLOAT16 for part in composite_ops for name in _list_internal_tensors(part.nodes)}
    if layer.parts[-1].op in ("Relu", "Clip") and len(layer.parts) > 1 and layer.output in encodings:
        internal[layer.nodes[-1].inputs[0]] = encodings[layer.output]
    return internal


def _list_internal_tensors(nodes: Sequence[Node]) -> list[str]:
    return [name for node in nodes[:-1] for name in node.outputs if name]
