"""Make a graph's input shapes static, and fold the nodes that then depend only on constants."""

import logging
from collections import deque
from dataclasses import replace

import numpy as np
import onnx
from onnx import numpy_helper

from calibwb.common.errors import wrap_as_input_error
from calibwb.graph import op_traits, ort_runner, serde
from calibwb.graph.decompositions import decompose_node, needs_decomposition
from calibwb.graph.editor import NameGenerator, rename_tensors, sort_topologically
from calibwb.graph.ir import Arrays, Graph, Node, Shape, TensorType, iterate_nested_graphs
from calibwb.graph.type_inference import infer_output_types

logger = logging.getLogger(__name__)


def fold_constants(graph: Graph, shapes: dict[str, Shape] | None = None, values: Arrays | None = None) -> Graph:
    """Return the graph for inputs of `shapes`, with the inputs in `values` made constant.

    Every tensor gets a type, constant subgraphs become constants, an If whose condition is known is replaced by its
    branch, and non-standard ops are decomposed into standard ones where possible.
    """
    return _ConstantFolder(graph, shapes or {}, values or {}).run()


def get_declared_dims(graph: Graph, name: str) -> list[int | str] | None:
    """Return an input's dimensions, with a symbol or '?' for each dynamic one, or None if its rank is unknown."""
    tensor = graph.types[name].proto.tensor_type
    if not tensor.HasField("shape"):
        return None
    return [
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or "?"
        for dim in tensor.shape.dim
    ]


def _get_used_opsets(graph: Graph) -> dict[str, int]:
    """Return the opsets without the domains that no node uses any more, which a compiler's parser may reject."""
    nodes = [*graph.nodes, *graph.folded_shape_nodes]
    scopes = [scope for node in nodes for body in node.subgraphs for scope in iterate_nested_graphs(body)]
    used = {"", *(node.domain for node in nodes), *(inner.domain for scope in scopes for inner in scope.node)}
    return {domain: version for domain, version in graph.opsets.items() if domain in used}


def _get_tensor_signature(graph: Graph) -> onnx.GraphProto:
    """Return the signature in which each output that a ZipMap wrote is declared as its tensor of scores."""
    signature = onnx.GraphProto.FromString(graph.signature.SerializeToString())
    for value in signature.output:
        if value.type.HasField("sequence_type") and value.name in graph.types and graph.is_float(value.name):
            dims = [None, *graph.get_shape(value.name)[1:]]
            value.type.CopyFrom(onnx.helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, dims))
    return signature


class _ConstantFolder:
    def __init__(self, source: Graph, shapes: dict[str, Shape], values: Arrays) -> None:
        inputs = [name for name in source.inputs if name not in values]
        types = {
            name: TensorType.from_dtype(source.get_dtype(name), shapes.get(name, source.get_shape(name)))
            for name in inputs
        }
        # Mutated as nodes are visited, so its cached properties (`producers`, `consumers`) must not be read.
        self.graph = replace(source, nodes=[], inputs=inputs, constants=source.constants | values, types=types)
        self.pending = deque(source.nodes)
        self.names = NameGenerator(source)
        self.used_names = {*source.outputs, *(name for node in source.nodes for name in node.dependencies)}
        self.aliases: dict[str, str] = {}
        self.shape_nodes = list(source.folded_shape_nodes)
        self.has_dynamic_inputs = any(source.types[name].shape is None for name in inputs)
        self.shape_dependent_names = {name for node in source.folded_shape_nodes for name in node.outputs}

    def run(self) -> Graph:
        while self.pending:
            node = rename_tensors(self.pending.popleft(), self.aliases)
            advice = "Check the model with ONNX Runtime, and the sizes in `shape`."
            with wrap_as_input_error(f"The node '{node.label}' ({node.op}) is not valid for these inputs", advice):
                self.visit_node(node)
        graph = replace(self.graph, folded_shape_nodes=self.shape_nodes)
        graph = graph.extract_subgraph(graph.inputs, graph.outputs)
        return replace(graph, opsets=_get_used_opsets(graph), signature=_get_tensor_signature(graph))

    def visit_node(self, node: Node) -> None:
        graph = self.graph
        if node.op == "Dropout":
            node = self.remove_dropout(node)
        if node.op == "CastLike":
            element_type = onnx.helper.np_dtype_to_tensor_dtype(graph.get_dtype(node.inputs[1]))
            node = replace(node, op="Cast", inputs=node.inputs[:1], attrs={"to": element_type})
        if self.is_identity(node) and node.output not in graph.outputs:
            self.aliases[node.output] = node.inputs[0]
        elif node.op == "If" and node.inputs[0] in graph.constants:
            branch = "then_branch" if graph.constants[node.inputs[0]].item() else "else_branch"
            logger.debug("Inlining the %s of '%s', whose condition is constant", branch, node.label)
            self.inline_branch(node, node.attrs[branch])
        elif self.decompose_node(node):
            return
        elif (folded := self.evaluate_constant(node)) is not None:
            graph.constants.update(folded)
            if (self.has_dynamic_inputs and node.op in ("Shape", "Size")) or not self.shape_dependent_names.isdisjoint(
                node.dependencies
            ):
                self.shape_nodes.append(node)
                self.shape_dependent_names.update(folded)
        else:
            graph.types.update(infer_output_types(graph, node))
            graph.nodes.append(node)

    def decompose_node(self, node: Node) -> bool:
        """Queue the decomposition of `node`, and return whether it has one."""
        if not needs_decomposition(node, self.graph.opset):
            return False
        if decomposition := decompose_node(self.graph, node, self.names, self.used_names.__contains__):
            self.graph.constants.update(decomposition.constants)
            self.pending.extendleft(reversed(decomposition.nodes))
        return decomposition is not None

    def is_identity(self, node: Node) -> bool:
        if node.op == "Cast":
            return bool(self.graph.get_type(node.inputs[0]).proto.tensor_type.elem_type == node.attrs["to"])
        return node.op == "Identity"

    def remove_dropout(self, node: Node) -> Node:
        if any(node.outputs[1:]):
            self.graph.constants[node.outputs[1]] = np.ones(self.graph.get_shape(node.inputs[0]), bool)
        return replace(node, op="Identity", inputs=node.inputs[:1], outputs=node.outputs[:1], attrs={})

    def evaluate_constant(self, node: Node) -> Arrays | None:
        """Return the outputs of `node` if they are constant tensors, otherwise None."""
        graph = self.graph
        if node.op == "Constant" and (value := serde.get_constant_value(node)) is not None:
            return {node.output: value}
        if node.op in ("Shape", "Size") and (shape := graph.get_type(node.inputs[0]).shape) is not None:
            sizes = np.array(shape, np.int64)[node.attrs.get("start") : node.attrs.get("end")]
            return {node.output: sizes if node.op == "Shape" else np.asarray(sizes.prod())}
        if graph.get_dynamic_inputs(node) or node.op in op_traits.RANDOM | op_traits.QUANTIZED:
            return None
        results = ort_runner.run_node(node, graph.constants, graph.opsets)
        return results if all(isinstance(value, np.ndarray) for value in results.values()) else None

    def inline_branch(self, node: Node, branch: onnx.GraphProto) -> None:
        body = [serde.deserialize_node(inner) for inner in branch.node]
        defined = [*(tensor.name for tensor in branch.initializer), *(name for inner in body for name in inner.outputs)]
        # Sibling branches may use the same names.
        names = {name: self.names.generate_name(name) for name in defined if name}
        self.graph.constants.update(
            {names[tensor.name]: numpy_helper.to_array(tensor) for tensor in branch.initializer}
        )
        body = [
            replace(rename_tensors(inner, names), name=inner.name and self.names.generate_name(inner.name))
            for inner in body
        ]
        for branch_output, output in zip(branch.output, node.outputs, strict=True):
            body.append(Node("Identity", (names.get(branch_output.name, branch_output.name),), (output,)))
        self.used_names.update(name for inner in body for name in inner.dependencies)
        self.pending.extendleft(reversed(sort_topologically(body)))
