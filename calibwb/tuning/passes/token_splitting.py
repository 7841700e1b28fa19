"""Give the first tokens of a sequence their own scales, where they are outliers.

A class token, a register or a first patch often holds values many times larger than all other tokens, in every
channel once the stream is rotated. Layers that treat each token alone are copied for those tokens, and a Concat joins
the two parts where their magnitudes are alike again, usually after a normalization.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from itertools import takewhile

import numpy as np

from calibwb.graph import op_traits
from calibwb.graph.editor import GraphEditor
from calibwb.graph.fusion import FusedLayer
from calibwb.graph.ir import Arrays, Graph, Node
from calibwb.graph.passes.constant_folding import fold_constants
from calibwb.graph.shape_nodes import find_shape_dependent_constants, redirect_shape_nodes
from calibwb.tuning.candidate import Candidate
from calibwb.tuning.layer_copies import copy_layer, describe_added_cost
from calibwb.tuning.noise_model import AxisProfile

_MAX_PREFIX_LENGTH = 8
_TOKEN_AXIS = -2
# A split tensor must remove this share of the noise that remains after all splits, and this share of its own.
_MIN_TOTAL_SAVING = 0.002
_MIN_OWN_SAVING = 0.4
# Slice takes its bounds as inputs from this opset on.
_SLICE_INPUTS_OPSET = 10


def split_tokens(candidate: Candidate) -> Iterator[Candidate]:
    """Split the tensors in which the noise model finds outlier tokens at the start of the sequence."""
    graph = candidate.graph
    layers = candidate.session.layers
    names = _find_splittable_tensors(graph, layers, candidate.find_overridden_nodes())
    if not names or not candidate.session.profile.concatenates_any_axis or graph.opset < _SLICE_INPUTS_OPSET:
        return
    model = candidate.measure_noise_model()
    profiles_by_length: dict[int, dict[str, AxisProfile]] = defaultdict(dict)
    for name in names:
        if profile := model.get_tokens(name):
            profiles_by_length[len(profile.lows)][name] = profile
    total_noise = model.activation_noise
    selections = [_select_tensors(profiles, total_noise) for profiles in profiles_by_length.values()]
    _, prefix_length, selected = max(selections, default=(0, 0, []))
    if selected:
        rewritten = split_token_prefix(graph, layers, set(selected), prefix_length)
        detail = f"{prefix_length} token(s) in {len(selected)} tensors; {describe_added_cost(graph, rewritten)}"
        yield from candidate.rewrite_model({}, detail, rewritten)


def _select_tensors(profiles: dict[str, AxisProfile], total_noise: float) -> tuple[float, int, list[str]]:
    """Return the largest predicted saving, its prefix length, and the tensors that it splits."""
    token_count = len(next(iter(profiles.values())).lows)
    best: tuple[float, int, list[str]] = 0, 0, []
    for prefix_length in range(1, min(_MAX_PREFIX_LENGTH, token_count // 2) + 1):
        savings = {}
        for name, profile in profiles.items():
            parts = profile.select(slice(prefix_length)), profile.select(slice(prefix_length, None))
            saving = profile.estimate_noise() - sum(part.estimate_noise() for part in parts)
            if saving > _MIN_OWN_SAVING * profile.estimate_noise():
                savings[name] = saving
        min_saving = _MIN_TOTAL_SAVING * (total_noise - sum(savings.values()))
        selected = [name for name, saving in savings.items() if saving > min_saving]
        best = max(best, (sum(savings[name] for name in selected), prefix_length, selected))
    return best


def _find_splittable_tensors(graph: Graph, layers: Sequence[FusedLayer], excluded_nodes: Collection[Node]) -> list[str]:
    """Return the tensors whose producer and consumers all treat each token alone."""
    tokenwise = [layer for layer in layers if layer.nodes[0] not in excluded_nodes and _is_tokenwise(graph, layer)]
    nodes = {node for layer in tokenwise for node in layer.nodes}
    outputs = set(graph.outputs)
    names = (layer.output for layer in tokenwise)
    return [name for name in names if name not in outputs and nodes.issuperset(graph.consumers[name])]


def _is_tokenwise(graph: Graph, layer: FusedLayer) -> bool:
    shape = graph.get_shape(layer.output)
    if layer.stage != "device" or len(shape) < 3 or len(layer.outputs) > 1 or not layer.inputs:
        return False
    if any(graph.get_shape(name)[:-1] != shape[:-1] or not graph.is_float(name) for name in layer.inputs):
        return False
    return all(_is_tokenwise_node(graph, node, len(shape)) for node in layer.nodes)


def _is_tokenwise_node(graph: Graph, node: Node, rank: int) -> bool:
    if node.domain or len(graph.get_shape(node.output)) != rank:
        return False
    if node.op == "MatMul":
        return node.inputs[1] in graph.constants and len(graph.get_shape(node.inputs[1])) == 2
    if node.op in ("LayerNormalization", "RMSNormalization"):
        return node.attrs.get("axis", -1) in (-1, rank - 1)
    if node.op in op_traits.REDUCTIONS:
        return graph.get_shape(node.output)[:-1] == graph.get_shape(node.inputs[0])[:-1]
    return node.op in op_traits.ELEMENTWISE


def split_token_prefix(graph: Graph, layers: Sequence[FusedLayer], names: set[str], prefix_length: int) -> Graph:
    """Return the graph in which each tensor of `names` exists only as its first `prefix_length` tokens and the rest."""
    editor = GraphEditor(graph)
    parts = {"prefix": slice(0, prefix_length), "": slice(prefix_length, np.iinfo(np.int32).max)}
    renamed: dict[str, dict[str, str]] = {suffix: {} for suffix in parts}
    shape_nodes = list(graph.folded_shape_nodes)
    shape_dependent = find_shape_dependent_constants(graph)
    substitutes: dict[str, str] = {}
    for layer in layers:
        if names.isdisjoint((*layer.inputs, layer.output)):
            continue
        scope = f"{layer.nodes[0].label}.tokens"
        nodes = []
        for suffix, tokens in parts.items():
            for name in layer.inputs:
                if name not in renamed[suffix]:
                    renamed[suffix][name], selecting_nodes = _select_tokens(editor, name, tokens, scope)
                    nodes += selecting_nodes
            copies = copy_layer(editor, layer, renamed[suffix], _select_constants(graph, layer, tokens), suffix)
            shape_nodes += _create_shape_nodes(editor, layer, copies, shape_dependent, tokens)
            nodes += copies
        substitutes |= renamed[""]
        if layer.output not in names:
            # Later layers slice the joined tensor, so that the parts have no other use and their ranges can be tied.
            inputs = tuple(renamed[suffix].pop(layer.output) for suffix in parts)
            axis = len(graph.get_shape(layer.output)) + _TOKEN_AXIS
            nodes.append(_create_concat(editor, inputs, layer.output, axis, scope))
        for node in layer.nodes:
            editor.replace_node(node)
        editor.replace_node(layer.nodes[-1], *nodes)
    rewritten = redirect_shape_nodes(graph, editor.build_graph(folded_shape_nodes=shape_nodes), substitutes)
    has_constant_nodes = not all(map(rewritten.get_dynamic_inputs, rewritten.nodes))
    return fold_constants(rewritten) if has_constant_nodes else rewritten


def _select_tokens(editor: GraphEditor, name: str, tokens: slice, scope: str) -> tuple[str, list[Node]]:
    """Return the tensor that holds the prefix or the other `tokens` of tensor `name`, and the nodes that compute it.

    A prefix of constants, such as a class token, bypasses its Concat. RKNN folds it in any case, and the other tokens
    are then not rounded at its scale.
    """
    graph = editor.graph
    axis = len(graph.get_shape(name)) + _TOKEN_AXIS
    producer = graph.producers.get(name)
    is_joined = producer and producer.op == "Concat" and producer.attrs["axis"] in (axis, _TOKEN_AXIS)
    inputs = producer.inputs if producer and is_joined and producer.stage == "device" else ()
    constants = list(takewhile(graph.constants.__contains__, inputs))
    constant_length = sum(graph.get_shape(constant)[axis] for constant in constants)
    if constant_length < (tokens.start or tokens.stop):
        node = _create_slice(editor, name, tokens, axis, scope)
        return node.output, [node]
    nodes = []
    parts = list(inputs[len(constants) :]) if tokens.start else []
    if constant_length > tokens.start:
        joined = editor.names.generate_name(f"{name}_constants")
        nodes.append(_create_concat(editor, constants, joined, axis, scope))
        nodes.append(_create_slice(editor, joined, tokens, axis, scope))
        parts.insert(0, nodes[-1].output)
    if len(parts) == 1:
        return parts[0], nodes
    output = editor.names.generate_name(f"{name}_tokens")
    return output, [*nodes, _create_concat(editor, parts, output, axis, scope)]


def _create_concat(editor: GraphEditor, inputs: Sequence[str], output: str, axis: int, scope: str) -> Node:
    node_name = editor.names.generate_name(f"Concat_{output}")
    return Node("Concat", tuple(inputs), (output,), {"axis": axis}, node_name, scope=scope)


def _create_shape_nodes(
    editor: GraphEditor, layer: FusedLayer, copies: list[Node], shape_dependent: set[str], tokens: slice
) -> Iterator[Node]:
    """Yield the folded nodes that derive the constants of `copies` from the shape-dependent ones of `layer`."""
    copied = {
        name: copy_name
        for node, copy in zip(layer.nodes, copies, strict=True)
        for name, copy_name in zip(node.inputs, copy.inputs, strict=True)
        if name in shape_dependent and copy_name != name
    }
    for name, copy_name in copied.items():
        if editor.constants[name].shape == editor.constants[copy_name].shape:
            yield Node("Identity", (name,), (copy_name,))
        else:
            axis = editor.constants[name].ndim + _TOKEN_AXIS
            yield replace(_create_slice(editor, name, tokens, axis, ""), outputs=(copy_name,))


def _create_slice(editor: GraphEditor, name: str, tokens: slice, axis: int, scope: str) -> Node:
    bounds = [editor.add_constant("token_bound", [value], np.int64) for value in (tokens.start, tokens.stop, axis)]
    output = editor.names.generate_name(f"{name}_tokens")
    return Node("Slice", (name, *bounds), (output,), name=editor.names.generate_name(f"Slice_{output}"), scope=scope)


def _select_constants(graph: Graph, layer: FusedLayer, tokens: slice) -> Arrays:
    """Return the layer's float arrays, which each copy must own, with those that vary by token sliced."""
    constants = {}
    for node in layer.nodes:
        for name in node.inputs:
            array = graph.constants.get(name)
            if array is not None and array.size > 1 and node.op not in op_traits.REDUCTIONS:
                varies_by_token = node.op in op_traits.ELEMENTWISE and array.ndim > 1 and array.shape[_TOKEN_AXIS] > 1
                constants[name] = np.ascontiguousarray(array[..., tokens, :]) if varies_by_token else array
    return constants
