"""Carry the start of a residual stream in several rotated copies, whose rounding errors average out.

Which image patches are outliers depends on the image, so no split by position separates them, and a normalization
amplifies the rounding error of all the small tokens. A rotation keeps each token's mean and variance, so K rotated
copies side by side normalize exactly as the original does. Their consumers take the mean, with 1/K of the noise.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from calibwb.graph.cost_model import count_flops
from calibwb.graph.editor import GraphEditor, rename_tensors
from calibwb.graph.ir import Graph, Node
from calibwb.graph.shape_nodes import find_shape_dependent_constants, redirect_shape_nodes
from calibwb.graph.type_inference import infer_output_types
from calibwb.tuning.candidate import Candidate
from calibwb.tuning.layer_copies import count_graph_flops, describe_added_cost
from calibwb.tuning.noise_model import NoiseModel
from calibwb.tuning.passes.residual_rotation import BlockRotation, transform_stream
from calibwb.tuning.passes.rotation_adapters import create_adapter
from calibwb.tuning.residual_streams import ConstantUpdate, ResidualStream, find_rotatable_streams

# The most that all passes together add to the original model's FLOPs.
MAX_ADDED_FLOPS = 0.29
_MAX_COPY_COUNT = 8
# The predicted gain that doubling the FLOPs would have to bring.
_MIN_DB_PER_ADDED_FLOPS = 4


@dataclass(frozen=True)
class _Option:
    """Widen the stream up to the tensor `end`. With `needs_adapter`, a dense layer then returns to one copy."""

    end: str
    needs_adapter: bool
    copy_count: int
    profit_db: float


def widen_stream(candidate: Candidate) -> Iterator[Candidate]:
    """Widen the part of a stream for which the noise model predicts the most gain for the added FLOPs."""
    graph = candidate.graph
    streams = list(find_rotatable_streams(graph))
    if not streams or candidate.session.profile.rounds_inside_norms or candidate.find_overridden_nodes():
        return
    original_flops = max(count_graph_flops(candidate.session.original_graph or graph), 1)
    spare_flops = (1 + MAX_ADDED_FLOPS) * original_flops - count_graph_flops(graph)
    model = candidate.measure_noise_model()
    options = (item for stream in streams for item in _list_options(model, stream, spare_flops, original_flops))
    best = max(options, key=lambda option: option.profit_db, default=None)
    if best and best.profit_db > 0 and (widened := widen_graph(graph, best.end, best.needs_adapter, best.copy_count)):
        detail = f"{best.copy_count} copies up to '{graph.producers[best.end].label}'"
        yield from candidate.rewrite_model({}, f"{detail}; {describe_added_cost(graph, widened)}", widened)


def _list_options(
    model: NoiseModel, stream: ResidualStream, spare_flops: float, original_flops: int
) -> Iterator[_Option]:
    graph = model.graph
    total_noise = model.activation_noise
    members = set(stream.tensors)
    weights = {update.name for update in stream.updates}
    # The outputs of the layers that write to the stream are widened with it.
    written = (graph.consumers[update.name][0].output for update in stream.updates if not update.is_consumer)
    writers = [name for name in written if name not in members]
    after_writers = graph.find_downstream_nodes(writers, lambda node: node.output not in members)
    widened = {*members, *writers, *(node.output for node in after_writers)}
    noise = 0.0
    flops = 0
    open_tensors: set[str] = set()
    for node in graph.nodes:
        flops += 0 if weights.isdisjoint(node.inputs) else count_flops(graph, node)
        noise += model.estimate_tensor_noise(node.output) if node.output in widened else 0
        if node.output not in members:
            continue
        open_tensors = open_tensors.difference(node.inputs) | {node.output}
        if node.op != "Add" or open_tensors != {node.output} or not noise:
            continue
        needs_adapter = any(consumer.output in members for consumer in graph.consumers[node.output])
        adapter_flops = 2 * graph.get_size(node.output) * stream.width if needs_adapter else 0
        readers = _find_readers(graph, node.output, members, weights)
        copy_flops = flops + sum(count_flops(graph, reader) for reader in readers)
        for copy_count in range(2, _MAX_COPY_COUNT + 1):
            added_flops = (copy_count - 1) * copy_flops + copy_count * adapter_flops
            if added_flops <= spare_flops:
                gain_db = -10 * math.log10(1 - noise / total_noise * (1 - 1 / copy_count))
                price_db = _MIN_DB_PER_ADDED_FLOPS * added_flops / original_flops
                yield _Option(node.output, needs_adapter, copy_count, gain_db - price_db)


def _find_readers(graph: Graph, name: str, members: set[str], weights: set[str]) -> set[Node]:
    """Return the nodes with one of the stream's `weights` that read tensor `name`, directly or through a norm."""
    between = graph.find_downstream_nodes(
        [name], lambda node: node.output not in members and weights.isdisjoint(node.inputs)
    )
    sources = [name, *(node.output for node in between)]
    return {node for source in sources for node in graph.consumers[source] if not weights.isdisjoint(node.inputs)}


def widen_graph(graph: Graph, end: str, needs_adapter: bool, copy_count: int) -> Graph | None:
    """Return the graph whose stream has `copy_count` copies up to tensor `end`, or None if a shape prevents that."""
    if needs_adapter:
        graph = _insert_adapter(graph, end)
    stream = next((stream for stream in find_rotatable_streams(graph) if end in stream.tensors), None)
    if stream is None:
        return None
    rotations = [BlockRotation(np.zeros(stream.width), seed) for seed in range(1, copy_count)]

    def widen_constant(array: np.ndarray, update: ConstantUpdate) -> np.ndarray:
        copies = np.concatenate([array, *(rotation.apply(array, update.axis) for rotation in rotations)], update.axis)
        return copies / np.float32(copy_count) if update.is_consumer else copies

    transformed = transform_stream(graph, stream, widen_constant)
    repeated = {
        name: np.concatenate([transformed.constants[name]] * copy_count, axis=-1)
        for name in (*stream.folded_gains, *stream.folded_shifts)
    }
    return _update_shapes(graph, transformed.with_constants(repeated), stream.width, copy_count)


def _insert_adapter(graph: Graph, end: str) -> Graph:
    """Put an identity layer between tensor `end` and the layers that continue its stream."""
    members = next(set(stream.tensors) for stream in find_rotatable_streams(graph) if end in stream.tensors)
    editor = GraphEditor(graph)
    producer = graph.producers[end]
    output = editor.names.generate_name(f"{end}_narrowed")
    _, adapter_nodes = create_adapter(editor, end, output, graph.get_shape(end)[-1], producer.label)
    editor.replace_node(producer, producer, *adapter_nodes)
    for node in graph.consumers[end]:
        if node.output in members:
            editor.replace_node(node, rename_tensors(node, {end: output}))
    return editor.build_graph()


def _update_shapes(graph: Graph, transformed: Graph, width: int, copy_count: int) -> Graph | None:
    """Return `transformed`, which is `graph` with wider constants, with the types and Reshape targets that follow."""
    editor = GraphEditor(transformed)
    shape_nodes = list(transformed.folded_shape_nodes)
    shape_dependent = find_shape_dependent_constants(graph)
    widened = replace(graph, constants=editor.constants, types=editor.types)
    changed = {name for name, array in graph.constants.items() if array.shape != transformed.get_shape(name)}
    for original in graph.nodes:
        if changed.isdisjoint(original.inputs):
            continue
        node = original
        if node.op == "Reshape":
            target = original.inputs[1]
            if graph.get_shape(node.output).count(width) != 1 or target not in graph.constants:
                return None
            # The entries -1 and 0 are kept, so that the other axes stay dynamic in an export.
            offsets = np.where(graph.constants[target] == width, (copy_count - 1) * width, 0)
            widened_target = editor.add_constant(f"{node.output}_shape", graph.constants[target] + offsets, np.int64)
            node = node.with_input(1, widened_target)
            if target in shape_dependent:
                inputs = target, editor.add_constant("size_offsets", offsets, np.int64)
                shape_nodes.append(Node("Add", inputs, (widened_target,)))
        editor.replace_node(original, node)
        editor.types.update(infer_output_types(widened, node))
        changed.update(name for name in node.outputs if name and widened.get_shape(name) != graph.get_shape(name))
    if not changed.isdisjoint(graph.outputs):
        return None
    return redirect_shape_nodes(graph, editor.build_graph(folded_shape_nodes=shape_nodes), {})
