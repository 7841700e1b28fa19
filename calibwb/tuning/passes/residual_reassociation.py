"""Reassociate chains of residual additions, so that the stream is not rounded again after every block.

`((x + a) + b) + c` rounds the stream three times at its own scale, and each error reaches the output.
`x + ((a + b) + c)` rounds the partial sums at their smaller scale, and the stream once. Each block still reads
`x + (partial sum)`, but that rounding only reaches the output through the block's small update.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from calibwb.graph import op_traits
from calibwb.graph.editor import GraphEditor
from calibwb.graph.ir import Graph, Node
from calibwb.quantization.statistics import CalibrationStatistics
from calibwb.tuning.candidate import Candidate

# An update joins a partial sum only if its range is at most this fraction of the stream's.
_MAX_RANGE_RATIO = 0.5


@dataclass(frozen=True)
class _Summands:
    """A stream tensor equals `base + partial_sum`, after each has passed through the `reorderings`."""

    base: str
    partial_sum: str
    reorderings: tuple[Node, ...] = ()


def reassociate_residuals(candidate: Candidate) -> Iterator[Candidate]:
    """Yield the candidate with its residual chains reassociated, if it has any with two small updates in a row."""
    graph, added_count = reassociate_graph(candidate.graph, candidate.session.calibrate_fit())
    if added_count:
        yield from candidate.rewrite_model({}, f"adds {added_count} elementwise additions", graph)


def reassociate_graph(graph: Graph, statistics: CalibrationStatistics) -> tuple[Graph, int]:
    """Return the rewritten graph, in which every original tensor keeps its value, and the count of added Adds."""
    editor = GraphEditor(graph)
    summands_by_tensor: dict[str, _Summands] = {}
    for node in graph.nodes:
        if node.stage != "device":
            continue
        if node.op in op_traits.REORDERING and (summands := summands_by_tensor.get(node.inputs[0])):
            summands_by_tensor[node.output] = replace(summands, reorderings=(*summands.reorderings, node))
        elif operands := _get_stream_and_update(graph, node, statistics):
            stream, update = operands
            if summands := summands_by_tensor.get(stream):
                stream, update = _extend_partial_sum(editor, node, summands, update)
            summands_by_tensor[node.output] = _Summands(stream, update)
    return editor.build_graph() if editor.replaced_count else graph, editor.replaced_count


def _get_stream_and_update(graph: Graph, node: Node, statistics: CalibrationStatistics) -> tuple[str, str] | None:
    """Return the wide and the narrow operand, if `node` adds two activations of one shape and unlike ranges."""
    if node.op != "Add" or any(graph.get_shape(name) != graph.get_shape(node.output) for name in node.inputs):
        return None
    widths = {name: width for name in node.inputs if (width := _get_range_width(graph, name, statistics))}
    if len(widths) != len(node.inputs):
        return None
    update, stream = sorted(widths, key=widths.__getitem__)
    return (stream, update) if widths[update] <= _MAX_RANGE_RATIO * widths[stream] else None


def _get_range_width(graph: Graph, name: str, statistics: CalibrationStatistics) -> float | None:
    """Return the calibrated width of tensor `name`, or None for a constant or a tensor inside a fused layer."""
    while not statistics.has_tensor(name):
        producer = graph.producers.get(name)
        if producer is None or producer.op not in op_traits.REORDERING:
            return None
        name = producer.inputs[0]
    low, high = statistics.get_tensor(name).range
    return high - low


def _extend_partial_sum(editor: GraphEditor, add: Node, summands: _Summands, update: str) -> tuple[str, str]:
    """Replace `add` by `base + (partial_sum + update)`, and return the two operands of the outer addition."""
    added_nodes = []

    def append_copy(node: Node, *inputs: str) -> str:
        # A scope of their own leaves the names of the original layers, and so the user's overrides, valid.
        scope = f"{add.scope}.partial_sum" if add.scope else ""
        name = editor.names.generate_name(f"{add.output}_partial_sum")
        node_name = editor.names.generate_name(f"{node.op}_{name}")
        added_nodes.append(replace(node, inputs=inputs, outputs=(name,), name=node_name, scope=scope))
        return name

    base = summands.base
    partial_sum = summands.partial_sum
    for node in summands.reorderings:
        base = append_copy(node, base, *node.inputs[1:])
        partial_sum = append_copy(node, partial_sum, *node.inputs[1:])
    partial_sum = append_copy(add, partial_sum, update)
    editor.replace_node(add, *added_nodes, replace(add, inputs=(base, partial_sum)))
    return base, partial_sum
