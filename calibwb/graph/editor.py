"""Build an edited copy of a graph."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx

from calibwb.common.errors import InputError
from calibwb.graph.ir import Graph, Node, find_local_names, iterate_nested_graphs
from calibwb.graph.type_inference import infer_output_types


class NameGenerator:
    """Generates names that no tensor or node of a graph, or of its subgraphs, uses."""

    def __init__(self, graph: Graph) -> None:
        self._used_names = {*graph.inputs, *graph.constants, *graph.types}
        for node in (*graph.nodes, *graph.folded_shape_nodes):
            self._used_names.update(node.outputs, [node.name], *map(find_local_names, node.subgraphs))
        self._suffixes: dict[str, int] = {}

    def generate_name(self, hint: str) -> str:
        name = hint
        while name in self._used_names:
            self._suffixes[hint] = self._suffixes.get(hint, 0) + 1
            name = f"{hint}_{self._suffixes[hint]}"
        self._used_names.add(name)
        return name


class GraphEditor:
    """Collects edits to a graph, which `build_graph` applies to a copy."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.names = NameGenerator(graph)
        self.constants = dict(graph.constants)
        self.types = dict(graph.types)
        self._replaced: dict[Node, list[Node]] = {}
        self._added: dict[Node | None, list[Node]] = {}

    @property
    def replaced_count(self) -> int:
        """The number of original nodes that were replaced or removed."""
        return len(self._replaced)

    def add_constant(self, hint: str, value: Any, dtype: Any = None) -> str:
        name = self.names.generate_name(hint)
        self.constants[name] = np.asarray(value, dtype)
        return name

    def add_node(self, anchor: Node | None, op: str, inputs: Sequence[str], output: str = "", **attrs: Any) -> str:
        """Insert a node before `anchor`, with its scope and stage, and return the name of the new output."""
        output = output or self.names.generate_name(f"{anchor.output if anchor else inputs[0]}_{op.lower()}")
        name = self.names.generate_name(f"{op}_{output}")
        location: dict[str, Any] = {"scope": anchor.scope, "stage": anchor.stage} if anchor else {}
        self._added.setdefault(anchor, []).append(Node(op, tuple(inputs), (output,), attrs, name, **location))
        return output

    def replace_node(self, old: Node, *new: Node) -> None:
        """Replace `old` by the nodes `new`, or remove it if there are none."""
        self._replaced[old] = list(new)

    def replace_op(self, old: Node, op: str, inputs: Sequence[str], **attrs: Any) -> None:
        """Replace `old` by an `op` node with the same name and first output."""
        self.replace_node(old, replace(old, op=op, inputs=tuple(inputs), outputs=(old.output,), attrs=attrs))

    def build_graph(self, **fields: Any) -> Graph:
        """Return the edited graph with `fields` replaced, unused nodes removed and new tensors' types inferred."""
        nodes = list(self._added.get(None, ()))
        for node in self.graph.nodes:
            nodes += self._added.get(node, []) + self._replaced.get(node, [node])
        graph = replace(
            self.graph, nodes=sort_topologically(nodes), constants=self.constants, types=self.types, **fields
        )
        graph = graph.extract_subgraph(graph.inputs, graph.outputs)
        for node in graph.nodes:
            if any(name and name not in graph.types for name in node.outputs):
                graph.types.update(infer_output_types(graph, node))
        return graph


def sort_topologically(nodes: Iterable[Node]) -> list[Node]:
    """Sort `nodes` so that each follows its producers, otherwise keeping their order."""
    pending = list(nodes)[::-1]
    producers = {name: node for node in pending for name in node.outputs}
    ordered: dict[Node, None] = {}
    visited: set[Node] = set()
    while pending:
        node = pending[-1]
        unsorted_producers = [
            producers[name] for name in node.dependencies if name in producers and producers[name] not in ordered
        ]
        if not unsorted_producers:
            ordered[pending.pop()] = None
        elif node in visited:
            raise InputError(f"The model has a cycle at node '{node.label}'. Export it again.")
        else:
            visited.add(node)
            pending += unsorted_producers
    return list(ordered)


def rename_tensors(node: Node, names: dict[str, str]) -> Node:
    """Return `node` with its inputs and outputs renamed by `names`, inside its subgraphs too."""
    if not any(name in names for name in (*node.dependencies, *node.outputs)):
        return node
    attrs = dict(node.attrs)
    captured_names = {name: names[name] for name in node.dependencies if name in names}
    for key, value in node.attrs.items():
        if isinstance(value, onnx.GraphProto):
            attrs[key] = onnx.GraphProto.FromString(value.SerializeToString())
            for scope in iterate_nested_graphs(attrs[key]):
                for inner in scope.node:
                    inner.input[:] = [captured_names.get(name, name) for name in inner.input]
                for output in scope.output:
                    output.name = captured_names.get(output.name, output.name)
    inputs, outputs = (tuple(names.get(name, name) for name in tensors) for tensors in (node.inputs, node.outputs))
    return replace(node, inputs=inputs, outputs=outputs, attrs=attrs)
