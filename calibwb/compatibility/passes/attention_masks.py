"""Rewrite attention masks and NaN handling. Equivalence depends on the inputs, so it is tested on samples."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from calibwb.graph import op_traits
from calibwb.graph.equivalence import SAME_NODES_TOLERANCE, check_equivalence
from calibwb.graph.ir import Arrays, Graph
from calibwb.graph.ort_runner import OrtGraphRunner
from calibwb.graph.passes.constant_folding import fold_constants
from calibwb.quantization.float_exclusions import MASK_VALUE, is_mask_constant

logger = logging.getLogger(__name__)


FINITENESS_OPS = ("IsNaN", "IsInf")
# Try the smallest magnitude first: it keeps the quantization scale of the Softmax input small.
_FINITE_MASK_VALUES = (-30.0, -1e4)


def find_infinite_masks(graph: Graph) -> list[str]:
    """Return the constants upstream of a Softmax that hold -inf, or a value that stands for it."""
    scores = [node.inputs[0] for node in graph.nodes if node.op in ("Softmax", "LogSoftmax")]
    upstream_nodes = graph.find_upstream_nodes(
        scores, lambda node: node.op in op_traits.ELEMENTWISE | op_traits.MOVEMENT or node.op == "Concat"
    )
    operands = {name for node in upstream_nodes if node.op in ("Add", "Mul", "Where") for name in node.inputs}
    return [name for name, array in graph.constants.items() if name in operands and is_mask_constant(array)]


def replace_infinite_masks(graph: Graph, value: float) -> Graph:
    """Replace the masked elements of each constant from `find_infinite_masks` by `value`."""
    clamped = {
        name: np.where(graph.constants[name] <= MASK_VALUE, np.float32(value), graph.constants[name])
        for name in find_infinite_masks(graph)
    }
    return graph.with_constants(clamped)


def find_finite_mask_value(graph: Graph, samples: Sequence[Arrays]) -> float | None:
    """Return the smallest-magnitude value that replaces -inf without changing the outputs on `samples`, or None."""
    if not find_infinite_masks(graph):
        return None
    original = OrtGraphRunner(graph)
    expected = [original(sample) for sample in samples]
    for value in _FINITE_MASK_VALUES:
        runner = OrtGraphRunner(replace_infinite_masks(graph, value))
        if check_equivalence(zip(expected, map(runner, samples), strict=True), SAME_NODES_TOLERANCE).is_equivalent:
            logger.info("Mask value %g gives the same outputs as -inf", value)
            return value
    logger.info("Masks keep -inf: the values %s change the outputs", _FINITE_MASK_VALUES)
    return None


def freeze_tensors(graph: Graph, values: Arrays) -> Graph:
    """Replace the tensors named in `values` by constants, and fold the nodes that depend only on constants."""
    if not values:
        return graph
    nodes = [node for node in graph.nodes if node.output not in values]
    folded = fold_constants(replace(graph.with_constants(values), nodes=nodes, folded_shape_nodes=[]), values=values)
    return folded.extract_subgraph(folded.inputs, folded.outputs)


def find_constant_tensors(graph: Graph, names: list[str], samples: Iterable[Arrays]) -> Arrays:
    """Return the values of the tensors in `names` that are equal for all `samples`."""
    if not names:
        return {}
    runner = OrtGraphRunner(graph.extract_subgraph(graph.inputs, names))
    invariant = None
    for sample in samples:
        values = runner(sample)
        invariant = values if invariant is None else invariant
        invariant = {name: value for name, value in invariant.items() if np.array_equal(value, values[name])}
    return invariant or {}
