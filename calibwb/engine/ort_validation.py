"""Validate the executor's FP32 outputs against ONNX Runtime."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from calibwb.common.errors import InputError
from calibwb.engine.executor import GraphExecutor, to_arrays
from calibwb.graph import op_traits
from calibwb.graph.equivalence import MODEL_TOLERANCE, REWRITE_TOLERANCE, check_equivalence
from calibwb.graph.fusion import FusedLayer, OpPattern
from calibwb.graph.ir import Arrays, Graph

logger = logging.getLogger(__name__)


def find_mismatched_nodes(executor: GraphExecutor, inputs: Arrays, expected: Arrays) -> list[str]:
    """Return the first output of each node that must run in ONNX Runtime for `executor` to return `expected`."""

    def matches_expected(candidate: GraphExecutor) -> bool:
        actual = candidate.run(inputs)
        shared = {name: expected[name] for name in actual if name in expected}
        return check_equivalence([(shared, actual)], MODEL_TOLERANCE).is_equivalent

    def build_executor(ort_fallback_outputs: Sequence[str]) -> GraphExecutor:
        return GraphExecutor(executor.graph, executor.layers, executor.device, ort_fallback_outputs)

    try:
        if matches_expected(executor):
            return []
    except InputError as error:
        # A wrong shape from one node makes a later one fail; the search below finds the first.
        logger.debug("The executor failed on the validation batch: %s", error)
    mismatched = list(dict.fromkeys(_compare_nodes(executor.graph, inputs, executor.device)))
    if mismatched and matches_expected(build_executor(mismatched)):
        logger.info("The producers of %s differ from ONNX Runtime, and run there instead", mismatched)
        return mismatched
    all_outputs = [node.output for node in executor.graph.nodes]
    if any(node.op in op_traits.RANDOM for node in executor.graph.nodes) or not matches_expected(
        build_executor(all_outputs)
    ):
        raise InputError(
            "The model gives different FP32 outputs from one run to the next, so it cannot be the reference. "
            "Replace its random ops by inputs, and export it in eval mode."
        )
    logger.info("All nodes run in ONNX Runtime: the FP32 mismatch could not be attributed to single nodes")
    return all_outputs


def _compare_nodes(graph: Graph, inputs: Arrays, device: str) -> list[str]:
    """Compare each node on ONNX Runtime's intermediate tensors, so that a mismatch does not propagate."""
    layers = [
        FusedLayer("", (OpPattern(node.op, (replace(node, stage="device"),)),), (*graph.get_dynamic_inputs(node),))
        for node in graph.nodes
    ]
    torch_executor = GraphExecutor(graph, layers, device)
    ort_executor = GraphExecutor(graph, layers, device, [layer.output for layer in layers])
    values = ort_executor.load_inputs(inputs)
    mismatched = []
    for index, layer in enumerate(layers):
        expected = ort_executor.compute_layer(index, values)
        pair = to_arrays(expected), to_arrays(torch_executor.compute_layer(index, values))
        if not check_equivalence([pair], REWRITE_TOLERANCE).is_equivalent:
            mismatched.append(layer.output)
        ort_executor.store_outputs(index, values, expected)
    return mismatched
