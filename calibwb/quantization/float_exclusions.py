"""Find the tensors that must not be quantized, each with its reason."""

import math
from collections.abc import Iterable

import numpy as np

from calibwb.graph import op_traits
from calibwb.graph.ir import Graph, Node
from calibwb.graph.passes.partition import find_nan_masks
from calibwb.quantization.statistics import CalibrationStatistics

MASK_VALUE = -1e4

# The reasons are identifiers that plan.json stores, so their bytes are fixed. Compare against these constants only.
MASK = "a mask, or scores with a mask added"
NOT_FINITE = "a holder of NaN or infinity"
DIVISOR = "a divisor, whose small values would round to zero"
SETTING = "a size, scale or bound of another op"
UNSIZED = "empty, or of a size that depends on the data"
# Reasons that result from the recipe or the target profile, and need no finding.
OVERRIDDEN = "kept float by an override"
UNPLACED = "feeds no weighted layer"


def find_float_exclusions(graph: Graph, statistics: CalibrationStatistics) -> dict[str, str]:
    """Return the reason for each tensor that an integer type cannot represent."""
    ranges = {name: statistics.get_range(name) for name in statistics.list_tensors()}
    non_finite = [name for name, (low, high) in ranges.items() if not math.isfinite(low + high)]
    divisors = [(node, node.inputs[-1]) for node in graph.nodes if node.op in ("Div", "Reciprocal")]
    static_inputs = [
        (node, node.get_input(index))
        for node in graph.nodes
        for index in op_traits.STATIC_INPUT_INDICES.get(node.op, ())
    ]
    return {
        **dict.fromkeys(_find_exclusive_operands(graph, divisors), DIVISOR),
        **dict.fromkeys(_find_exclusive_operands(graph, static_inputs), SETTING),
        **dict.fromkeys(non_finite, NOT_FINITE),
        **dict.fromkeys(_find_masks(graph, [name for name, (low, _) in ranges.items() if low <= MASK_VALUE]), MASK),
    }


def is_mask_constant(array: np.ndarray) -> bool:
    return array.dtype.kind == "f" and bool(array.size) and bool(array.min() <= MASK_VALUE)


def _is_elementwise_or_movement(node: Node) -> bool:
    return node.op in op_traits.ELEMENTWISE or node.op in op_traits.MOVEMENT or node.op in ("Concat", "Pad", "Trilu")


def _find_masks(graph: Graph, below_mask_value: list[str]) -> set[str]:
    """Return the masks and the masked Softmax inputs. The tensors in `below_mask_value` reach `MASK_VALUE`."""
    scores = [node.inputs[0] for node in graph.nodes if node.op in ("Softmax", "LogSoftmax")]
    score_nodes = graph.find_upstream_nodes(scores, _is_elementwise_or_movement)
    score_inputs = {*scores, *(name for node in score_nodes for name in node.inputs)}
    masks = [name for name in score_inputs if name in graph.constants and is_mask_constant(graph.constants[name])]
    masks += score_inputs.intersection(below_mask_value)
    # On data without NaN these masks are constants of the compiled model, which quantizes the scores after them.
    inactive_masks = set(find_nan_masks(graph)).difference(below_mask_value)
    masked_nodes = graph.find_downstream_nodes(
        masks, lambda node: node in score_nodes and node.output not in inactive_masks
    )
    masked_scores = (name for node in masked_nodes for name in node.outputs)
    return {*masks, *inactive_masks, *masked_scores, *_find_indicator_tensors(graph)}


def _find_indicator_tensors(graph: Graph) -> set[str]:
    """Return the float tensors that are computed from boolean and integer tensors alone, such as 0/1 masks."""
    propagating_ops = op_traits.ELEMENTWISE | op_traits.REORDERING | {"Expand", "Slice"}
    indicators: set[str] = set()
    for node in graph.nodes:
        if node.op in propagating_ops and graph.is_float(node.output):
            inputs = graph.get_dynamic_inputs(node)
            if all(name in indicators or graph.get_dtype(name).kind in "bi" for name in inputs):
                indicators.add(node.output)
    return indicators


def _find_exclusive_operands(graph: Graph, uses: Iterable[tuple[Node, str]]) -> set[str]:
    """Return the input tensors in `uses`, and those of the weight-free nodes that only compute them."""
    tensors = {name for _, name in uses if name and name not in graph.constants}
    exclusive_nodes: set[Node] = set()
    for node in reversed(graph.nodes):
        consumers = graph.consumers[node.output]
        is_exclusive = node.output in tensors or (consumers and exclusive_nodes.issuperset(consumers))
        if is_exclusive and (_is_elementwise_or_movement(node) or node.op in op_traits.REDUCTIONS):
            exclusive_nodes.add(node)
            tensors.add(node.output)
    return tensors
