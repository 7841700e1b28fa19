"""An immutable view of a model: nodes that refer to tensors by name, and NumPy constants."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
import onnx

Arrays = dict[str, np.ndarray]
Shape = tuple[int, ...]
Stage = Literal["pre", "device", "post"]


@dataclass(frozen=True)
class TensorType:
    """A value's type. Sequences and maps have no dtype; a data-dependent shape is None."""

    dtype: np.dtype[Any] | None
    shape: Shape | None
    proto: onnx.TypeProto = field(compare=False, repr=False)

    @classmethod
    def from_dtype(cls, dtype: np.dtype[Any], shape: Shape | None) -> "TensorType":
        element_type = onnx.helper.np_dtype_to_tensor_dtype(dtype)
        return cls(dtype, shape, onnx.helper.make_tensor_type_proto(element_type, shape))

    @classmethod
    def from_proto(cls, proto: onnx.TypeProto) -> "TensorType":
        tensor = proto.tensor_type
        if not tensor.elem_type:
            return cls(None, None, proto)
        sizes = tuple(dim.dim_value if dim.HasField("dim_value") else -1 for dim in tensor.shape.dim)
        is_static = tensor.HasField("shape") and all(size >= 0 for size in sizes)
        return cls(onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type), sizes if is_static else None, proto)


@dataclass(frozen=True, eq=False)
class Node:
    """One operation. An absent optional input is ''. `scope` is its PyTorch module path."""

    op: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attrs: dict[str, Any] = field(default_factory=dict)
    name: str = ""
    domain: str = ""
    scope: str = ""
    stage: Stage = "device"
    # The op that this node was decomposed from while the model was prepared. Not stored.
    source_op: str = ""

    @property
    def output(self) -> str:
        return self.outputs[0] or next(name for name in self.outputs if name)

    @property
    def label(self) -> str:
        return self.scope or self.name or self.output

    @property
    def path(self) -> str:
        """The node's name in written files. It includes the module path, as in PyTorch's TorchScript exporter."""
        return f"/{self.scope}/{self.name}" if self.scope and not self.name.startswith("/") else self.name

    @cached_property
    def subgraphs(self) -> list[onnx.GraphProto]:
        return [value for value in self.attrs.values() if isinstance(value, onnx.GraphProto)]

    @cached_property
    def dependencies(self) -> tuple[str, ...]:
        """The distinct tensors that the node reads, including those that its subgraphs capture."""
        subgraphs = self.subgraphs if self.attrs else ()
        captured = [name for subgraph in subgraphs for name in _find_captured_names(subgraph)]
        return tuple(dict.fromkeys(name for name in (*self.inputs, *captured) if name))

    def get_input(self, index: int) -> str:
        return self.inputs[index] if index < len(self.inputs) else ""

    def with_input(self, index: int, name: str) -> "Node":
        inputs = [*self.inputs, *[""] * (index + 1 - len(self.inputs))]
        inputs[index] = name
        return replace(self, inputs=tuple(inputs))


@dataclass(frozen=True, eq=False)
class Graph:
    """Nodes in execution order. Copies share their arrays, so arrays are never changed in place.

    `signature` holds the inputs and outputs as the original file declared them, and `folded_shape_nodes` the shape
    arithmetic that was constant-folded. An export uses both to restore the dynamic dimensions.
    """

    nodes: list[Node]
    inputs: list[str]
    outputs: list[str]
    constants: Arrays
    types: dict[str, TensorType]
    opsets: dict[str, int]
    signature: onnx.GraphProto = field(default_factory=onnx.GraphProto)
    folded_shape_nodes: list[Node] = field(default_factory=list)
    # Whether the user's file holds or computes 16-bit floats, which `read_model` converted. Not stored.
    converted_from_float16: bool = False

    @property
    def opset(self) -> int:
        return self.opsets[""]

    @cached_property
    def producers(self) -> dict[str, Node]:
        return {name: node for node in self.nodes for name in node.outputs if name}

    @cached_property
    def consumers(self) -> dict[str, list[Node]]:
        consumers = defaultdict(list)
        for node in self.nodes:
            for name in node.dependencies:
                consumers[name].append(node)
        return consumers

    def get_sole_consumer(self, name: str) -> Node | None:
        """Return the only consumer of `name`, or None if it has none or several, or is a graph output."""
        consumers = self.consumers[name]
        return consumers[0] if len(consumers) == 1 and name not in self.outputs else None

    def get_dynamic_inputs(self, node: Node) -> list[str]:
        """Return the dependencies of `node` that are not constants."""
        return [name for name in node.dependencies if name not in self.constants]

    def get_type(self, name: str) -> TensorType:
        if (array := self.constants.get(name)) is not None:
            return TensorType.from_dtype(array.dtype, array.shape)
        return self.types[name]

    def get_shape(self, name: str) -> Shape:
        """Return the shape of tensor `name`, or () if it is data-dependent."""
        return self.constants[name].shape if name in self.constants else self.types[name].shape or ()

    def get_size(self, name: str) -> int:
        return math.prod(self.get_shape(name))

    def get_dtype(self, name: str) -> np.dtype[Any]:
        dtype = self.constants[name].dtype if name in self.constants else self.types[name].dtype
        return np.dtype(object) if dtype is None else dtype

    def is_float(self, name: str) -> bool:
        return self.get_dtype(name).kind == "f"

    def find_upstream_nodes(
        self, names: Iterable[str], can_traverse: Callable[[Node], bool] = lambda _: True
    ) -> set[Node]:
        """Return the nodes that `names` depend on. The search stops at nodes for which `can_traverse` is false."""
        nodes: set[Node] = set()
        pending = list(names)
        while pending:
            node = self.producers.get(pending.pop())
            if node and node not in nodes and can_traverse(node):
                nodes.add(node)
                pending.extend(node.dependencies)
        return nodes

    def find_downstream_nodes(
        self, names: Iterable[str], can_traverse: Callable[[Node], bool] = lambda _: True
    ) -> set[Node]:
        """Return the nodes that depend on `names`. The search stops at nodes for which `can_traverse` is false."""
        nodes: set[Node] = set()
        pending = list(names)
        while pending:
            for node in self.consumers[pending.pop()]:
                if node not in nodes and can_traverse(node):
                    nodes.add(node)
                    pending.extend(name for name in node.outputs if name)
        return nodes

    def extract_subgraph(self, inputs: list[str], outputs: list[str]) -> "Graph":
        """Return the minimal graph that computes `outputs` from `inputs`."""
        input_names = set(inputs)
        required_nodes = self.find_upstream_nodes(outputs, lambda node: input_names.isdisjoint(node.outputs))
        nodes = [node for node in self.nodes if node in required_nodes]
        used = {name for node in (*nodes, *self.folded_shape_nodes) for name in node.dependencies} | set(outputs)
        constants = {name: array for name, array in self.constants.items() if name in used}
        return replace(self, nodes=nodes, inputs=inputs, outputs=outputs, constants=constants)

    def with_constants(self, constants: Arrays) -> "Graph":
        return replace(self, constants=self.constants | constants)


def iterate_nested_graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """Yield `graph` and, recursively, its subgraphs."""
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from iterate_nested_graphs(attribute.g)


def find_local_names(graph: onnx.GraphProto) -> set[str]:
    """Return the names of the tensors that `graph` or its subgraphs define."""
    names: set[str] = set()
    for scope in iterate_nested_graphs(graph):
        names.update(value.name for value in scope.input)
        names.update(value.name for value in scope.initializer)
        names.update(name for node in scope.node for name in node.output)
    return names


def _find_captured_names(graph: onnx.GraphProto) -> list[str]:
    local_names = find_local_names(graph)
    consumed = [name for scope in iterate_nested_graphs(graph) for node in scope.node for name in node.input]
    returned = [value.name for scope in iterate_nested_graphs(graph) for value in scope.output]
    return [name for name in (*consumed, *returned) if name not in local_names]
