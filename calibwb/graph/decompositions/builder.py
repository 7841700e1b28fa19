"""The registry of decompositions, and the builder that collects the nodes of one.

A decomposition is a function of a builder and the names of the node's inputs ('' if absent). It returns the name
that holds each output, in order. It must not rely on batch or sequence sizes, which an export makes symbolic again.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
import onnx

from calibwb.graph.editor import NameGenerator, rename_tensors
from calibwb.graph.ir import Arrays, Graph, Node, Shape

logger = logging.getLogger(__name__)

Function = TypeVar("Function", bound=Callable[..., str | Sequence[str]])

MICROSOFT = "com.microsoft"
ML = "ai.onnx.ml"
# From this opset on, every reduction takes `axes` as an input. ReduceSum does so from opset 13.
AXES_INPUT_OPSET = 18
# Standard ops that contain matrix products, whose operands must be visible to be quantized.
COMPOSITE_OPS = ("Attention", "CausalConvWithState", "GroupedMatMul")
SEQUENCE_READ_OPS = ("SequenceAt", "ConcatFromSequence")

DECOMPOSITIONS: dict[tuple[str, str], Callable[..., str | Sequence[str]]] = {}


class UnsupportedVariantError(Exception):
    """The op has a decomposition, but not for these attributes or inputs. The node stays as it is."""


@dataclass(frozen=True)
class Decomposition:
    """The nodes, in execution order, that replace one node, and the constants that they add."""

    nodes: list[Node]
    constants: Arrays


class NodeBuilder:
    """Collects the nodes that replace `node`. `graph` must have the types of the node's inputs."""

    def __init__(self, graph: Graph, node: Node, names: NameGenerator, is_used: Callable[[str], bool]) -> None:
        self.graph = graph
        self.node = node
        self.attrs = node.attrs
        self.names = names
        self._is_used = is_used
        self.nodes: list[Node] = []
        self.constants: Arrays = {}

    def add(self, op: str, *inputs: Any, **attrs: Any) -> str:
        """Add a node and return its output. Inputs other than names become constants; Python floats as float32."""
        names = tuple(
            operand if isinstance(operand, str) else self.add_constant(op.lower(), operand) for operand in inputs
        )
        output = self.names.generate_name(f"{self.node.output}_{op.lower()}")
        self.nodes.append(Node(op, names, (output,), attrs))
        return output

    def add_constant(self, hint: str, value: Any) -> str:
        array = np.asarray(value)
        name = self.names.generate_name(f"{self.node.output}_{hint}")
        self.constants[name] = array.astype(np.float32) if array.dtype.kind == "f" else array
        return name

    def add_bias(self, x: str, bias: str) -> str:
        """Return `x + bias`, or `x` if `bias` is absent."""
        return self.add("Add", x, bias) if bias else x

    def add_reduction(self, op: str, x: str, axes: list[int], keepdims: int = 1) -> str:
        if op == "ReduceSum" or self.graph.opset >= AXES_INPUT_OPSET:
            return self.add(op, x, axes, keepdims=keepdims)
        return self.add(op, x, axes=axes, keepdims=keepdims)

    def add_size(self, x: str, axis: int) -> str:
        """Return the size of one axis of `x` as an int64 scalar."""
        return self.add("Gather", self.add("Shape", x), axis)

    def get_shape(self, name: str) -> Shape:
        shape = self.graph.get_type(name).shape
        require_variant(shape is not None, f"the shape of '{name}' depends on the data")
        return shape or ()

    def build_decomposition(self, results: Sequence[str]) -> Decomposition:
        """Write `results` to the original node's outputs, and give its name to the first matrix product or node."""
        node = self.node
        unsupported = [name for index, name in enumerate(node.outputs) if not any(results[index : index + 1])]
        require_variant(not any(map(self._is_used, unsupported)), f"the outputs {unsupported} are used")
        produced = {name for added in self.nodes for name in added.outputs}
        new_names: dict[str, str] = {}
        for result, output in zip(results, node.outputs, strict=False):
            if result and output:
                is_renamable = result in produced and result not in new_names
                new_names[result if is_renamable else self.add("Identity", result)] = output
        primary = next((added for added in self.nodes if added.op in ("Conv", "Gemm", "MatMul")), self.nodes[0])
        stem = node.name or node.output
        nodes = [
            replace(
                rename_tensors(added, new_names),
                name=stem if added is primary else self.names.generate_name(f"{stem}_{added.op}"),
                scope=node.scope,
                stage=node.stage,
                source_op=node.source_op or node.op,
            )
            for added in self.nodes
        ]
        return Decomposition(nodes, self.constants)


def register_decomposition(domain: str, *ops: str) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        DECOMPOSITIONS.update({(domain, op): function for op in ops})
        return function

    return register


def require_variant(condition: object, reason: str) -> None:
    """Leave the node undecomposed unless `condition` holds. `reason` says what is the case otherwise."""
    if not condition:
        raise UnsupportedVariantError(reason)


def needs_decomposition(node: Node, opset: int) -> bool:
    """Return whether `node` has a decomposition and is composite, reads a sequence or is no standard op at `opset`."""
    if (node.domain, node.op) not in DECOMPOSITIONS:
        return False
    return bool(node.domain) or node.op in COMPOSITE_OPS + SEQUENCE_READ_OPS or not onnx.defs.has(node.op, opset)


def decompose_node(
    graph: Graph, node: Node, names: NameGenerator, is_used: Callable[[str], bool] = bool
) -> Decomposition | None:
    """Return the decomposition of `node`, or None if its variant has none. The result may need decomposing too.

    `is_used` tells whether anything reads an output; an unused optional output need not be computed.
    """
    builder = NodeBuilder(graph, node, names, is_used)
    try:
        results = DECOMPOSITIONS[node.domain, node.op](builder, *node.inputs)
        return builder.build_decomposition([results] if isinstance(results, str) else results)
    except UnsupportedVariantError as error:
        logger.info("Node '%s' (%s) is not decomposed: %s", node.label, node.op, error)
        return None
