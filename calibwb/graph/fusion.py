"""Group nodes into layers: the units that a target computes without rounding inside."""

import heapq
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from calibwb.graph import op_traits
from calibwb.graph.ir import Graph, Node, Stage
from calibwb.graph.passes.canonicalize import get_per_channel_constant

INPUT_OP = "Input"
_STAGES = ("pre", "device", "post")
_MAX_FORMULA_NODES = 20
# The name of a multi-node formula by the ops that it contains. The first match applies.
_FORMULA_NAMES = (
    ({"ReduceMean", "Sub"}, "LayerNorm"),
    ({"ReduceMean"}, "RMSNorm"),
    ({"ReduceSum", "Exp"}, "Softmax"),
    ({"Erf"}, "Gelu"),
    ({"Softplus", "Tanh"}, "Mish"),
    ({"Tanh"}, "Gelu"),
    ({"Sigmoid", "Mul"}, "SiLU"),
    ({"Clip", "Mul"}, "HardSwish"),
    ({"HardSigmoid", "Mul"}, "HardSwish"),
)
_PATTERN_NAMES = {
    "LayerNormalization": "LayerNorm",
    "RMSNormalization": "RMSNorm",
    "Gemm": "Linear",
    "Swish": "SiLU",
}

# For each position of a fusion, the pattern names that may stand there.
_Fusion = list[list[str]]


@dataclass(frozen=True, eq=False)
class OpPattern:
    """One mathematical function, and the one or more nodes that the exporter wrote for it."""

    op: str
    nodes: tuple[Node, ...]


@dataclass(frozen=True, eq=False)
class FusedLayer:
    """Patterns that a target fuses, such as Conv and Relu. Only the last node's outputs are visible outside.

    Attributes:
        requantizes: Whether the target gives the output a scale of its own, although the op only selects values.
    """

    name: str
    parts: tuple[OpPattern, ...]
    inputs: tuple[str, ...]
    requantizes: bool = False

    @cached_property
    def op(self) -> str:
        return "+".join(part.op for part in self.parts)

    @cached_property
    def nodes(self) -> tuple[Node, ...]:
        return tuple(node for part in self.parts for node in part.nodes)

    @cached_property
    def outputs(self) -> tuple[str, ...]:
        return tuple(name for name in self.nodes[-1].outputs if name)

    @property
    def output(self) -> str:
        return self.outputs[0]

    @cached_property
    def stage(self) -> Stage:
        return self.nodes[0].stage


def group_layers(graph: Graph, fusions: Sequence[str] = ()) -> list[FusedLayer]:
    """Return the layers in execution order. Each float input of the device is a layer too, as it is rounded there.

    Args:
        fusions: A profile's grouping rules. 'Conv|Linear+Relu|Clip' fuses a chain of patterns. 'split:SiLU|Mish' makes
            each node of those formulas a layer. 'requantize:Slice|Split' sets `FusedLayer.requantizes` for those ops.
    """
    node_indices = {node: index for index, node in enumerate(graph.nodes)}
    patterns = _match_patterns(graph, node_indices, _parse_directive(fusions, "split"))
    requantizing_ops = _parse_directive(fusions, "requantize")
    chains = [[step.split("|") for step in fusion.split("+")] for fusion in fusions if ":" not in fusion]
    chains.sort(key=len, reverse=True)
    fused: set[OpPattern] = set()
    layers = []
    for pattern in dict.fromkeys(patterns[node] for node in graph.nodes):
        if pattern not in fused:
            matches = (_match_fusion(graph, pattern, chain, patterns, fused) for chain in chains)
            parts = next(filter(None, matches), (pattern,))
            fused.update(parts)
            layers.append(FusedLayer("", parts, _list_external_inputs(graph, parts), pattern.op in requantizing_ops))
    layers.sort(key=lambda layer: node_indices[layer.nodes[-1]])
    pre, device, post = ([layer for layer in layers if layer.stage == stage] for stage in _STAGES)
    # The device's layers are named first, so that theirs are the names without a numeric suffix.
    named_layers = _assign_names(_create_input_layers(graph, device) + device + pre + post)
    return sorted(named_layers, key=lambda layer: _STAGES.index(layer.stage))


def get_bias_name(graph: Graph, layer: FusedLayer) -> str:
    """Return the constant that a convolution or dense layer adds to each output channel, or ''."""
    part = layer.parts[0]
    first = part.nodes[0]
    if first.op == "MatMul" and part.op == "Linear":
        return next((name for node in part.nodes[1:] for name in node.inputs if name in graph.constants), "")
    bias = first.get_input(2) if first.op in (*op_traits.CONVOLUTIONS, "Gemm") else ""
    return bias if bias in graph.constants and len(graph.get_shape(bias)) == 1 else ""


def _parse_directive(fusions: Sequence[str], keyword: str) -> set[str]:
    """Return the names in all rules of the form 'keyword:Name|Name'."""
    prefix = f"{keyword}:"
    return {name for rule in fusions if rule.startswith(prefix) for name in rule.removeprefix(prefix).split("|")}


def _match_patterns(graph: Graph, node_indices: dict[Node, int], split_ops: Collection[str]) -> dict[Node, OpPattern]:
    """Return each node's pattern. No pattern overlaps another, spans two stages or is a formula in `split_ops`."""
    patterns: dict[Node, OpPattern] = {}
    for node in graph.nodes:
        if node in patterns:
            continue
        pattern = _match_linear(graph, node) or _match_formula(graph, node, node_indices)
        if (
            pattern is None
            or pattern.op in split_ops
            or any(member in patterns or member.stage != node.stage for member in pattern.nodes)
        ):
            pattern = OpPattern(_PATTERN_NAMES.get(node.op, node.op), (node,))
        patterns.update(dict.fromkeys(pattern.nodes, pattern))
    return patterns


def _list_external_inputs(graph: Graph, parts: Sequence[OpPattern]) -> tuple[str, ...]:
    nodes = [node for part in parts for node in part.nodes]
    produced = {name for node in nodes for name in node.outputs}
    inputs = (name for node in nodes for name in graph.get_dynamic_inputs(node) if name not in produced)
    return tuple(dict.fromkeys(inputs))


def _create_input_layers(graph: Graph, device_layers: list[FusedLayer]) -> list[FusedLayer]:
    produced = {name for layer in device_layers for name in layer.outputs}
    inputs = dict.fromkeys(name for layer in device_layers for name in layer.inputs if name not in produced)
    return [
        FusedLayer("", (OpPattern(INPUT_OP, (Node("Identity", (name,), (name,), name=name),)),), (name,))
        for name in inputs
        if graph.is_float(name)
    ]


def _match_linear(graph: Graph, node: Node) -> OpPattern | None:
    """Match a MatMul with constant weights, and the Add of its bias if there is one."""
    if node.op != "MatMul" or node.inputs[1] not in graph.constants or not graph.is_float(node.output):
        return None
    add = graph.get_sole_consumer(node.output)
    if add and add.op == "Add" and (constants := [name for name in add.inputs if name in graph.constants]):
        bias = get_per_channel_constant(graph, constants[0], node.output, -1)
        if bias is not None and bias.size == graph.get_size(constants[0]) and graph.get_shape(constants[0]):
            return OpPattern("Linear", (node, add))
    return OpPattern("Linear", (node,))


def _is_arithmetic(node: Node) -> bool:
    return node.op in op_traits.ELEMENTWISE or node.op in op_traits.REDUCTIONS


def _is_function_of(graph: Graph, node: Node, tensors: set[str]) -> bool:
    """Return whether `node` is arithmetic on `tensors` and on constants that are scalars or integers."""
    other_operands = (name for name in node.dependencies if name not in tensors)
    return (
        _is_arithmetic(node)
        and all(graph.get_size(name) <= 1 or not graph.is_float(name) for name in other_operands)
        and tensors.issuperset(graph.get_dynamic_inputs(node))
    )


def _match_formula(graph: Graph, start: Node, node_indices: dict[Node, int]) -> OpPattern | None:
    """Match the smallest function of one tensor that begins at `start`, and whose branches join in a Mul or Div."""
    sources = graph.get_dynamic_inputs(start)
    if not _is_arithmetic(start) or len(sources) != 1 or not graph.is_float(sources[0]):
        return None
    reached = {sources[0]}
    candidates: list[Node] = []
    queue = [node_indices[node] for node in graph.consumers[sources[0]] if node_indices[node] >= node_indices[start]]
    while queue and len(candidates) < _MAX_FORMULA_NODES:
        node = graph.nodes[heapq.heappop(queue)]
        if node.output in reached or not _is_function_of(graph, node, reached):
            continue
        candidates.append(node)
        reached.add(node.output)
        for consumer in graph.consumers[node.output]:
            heapq.heappush(queue, node_indices[consumer])
        if node.op in ("Mul", "Div") and len(graph.get_dynamic_inputs(node)) == 2:
            ancestors = graph.find_upstream_nodes([node.output], candidates.__contains__)
            body = [candidate for candidate in candidates if candidate in ancestors]
            is_self_contained = all(
                ancestors.issuperset(graph.consumers[inner.output]) and inner.output not in graph.outputs
                for inner in body[:-1]
            )
            if start in ancestors and is_self_contained:
                return _create_formula(graph, body)
    return None


def _create_formula(graph: Graph, body: list[Node]) -> OpPattern:
    """Return the pattern of `body` and of the constant factor, or a norm's gain and shift, that follows it."""
    ops = {node.op for node in body}
    is_norm = not ops.isdisjoint(op_traits.REDUCTIONS)
    trailing_ops = [("Mul",), ("Add",)] if is_norm else [("Mul", "Div")]
    for allowed_ops in trailing_ops:
        consumer = graph.get_sole_consumer(body[-1].output)
        if consumer and consumer.op in allowed_ops and len(graph.get_dynamic_inputs(consumer)) == 1:
            sizes = [graph.get_size(name) for name in consumer.inputs if name in graph.constants]
            if sizes and (sizes[0] == 1 or (is_norm and sizes[0] in graph.get_shape(consumer.output))):
                body = [*body, consumer]
    default_name = "Norm" if is_norm else "Activation"
    name = next((name for required_ops, name in _FORMULA_NAMES if required_ops <= ops), default_name)
    return OpPattern(name, tuple(body))


def _match_fusion(
    graph: Graph, first: OpPattern, fusion: _Fusion, patterns: dict[Node, OpPattern], fused: set[OpPattern]
) -> tuple[OpPattern, ...]:
    """Return the chain of sole consumers from `first` that matches `fusion`, or () if there is none."""
    if not _matches_any_name(graph, first, fusion[0]):
        return ()
    parts = [first]
    for names in fusion[1:]:
        output = parts[-1].nodes[-1].output
        consumers = {patterns[node] for node in graph.consumers[output]}
        if len(consumers) != 1 or output in graph.outputs:
            return ()
        (consumer,) = consumers
        is_available = consumer not in fused and consumer.nodes[0].stage == first.nodes[0].stage
        if not is_available or not _matches_any_name(graph, consumer, names):
            return ()
        parts.append(consumer)
    return tuple(parts)


def _matches_any_name(graph: Graph, pattern: OpPattern, names: list[str]) -> bool:
    """Return whether `names` has the op of `pattern`, or one of the narrower names DenseConv and ErfGelu for it."""
    first = pattern.nodes[0]
    if pattern.op == "Conv" and "DenseConv" in names:
        is_depthwise = first.attrs.get("group", 1) > 1 and graph.get_shape(first.inputs[1])[1:2] == (1,)
        if not is_depthwise:
            return True
    if pattern.op == "Gelu" and "ErfGelu" in names:
        is_approximate = first.attrs.get("approximate") == "tanh" or any(node.op == "Tanh" for node in pattern.nodes)
        if not is_approximate:
            return True
    return pattern.op in names


def _assign_names(layers: list[FusedLayer]) -> list[FusedLayer]:
    """Name each layer by its module's path. Append the op if the module has several layers, and #N to a repeat."""
    computing_counts = Counter(layer.nodes[0].label for layer in layers if layer.op not in op_traits.MOVEMENT)
    name_counts: Counter[str] = Counter()
    named_layers = []
    for layer in layers:
        base_name = layer.nodes[0].label
        if layer.nodes[0].scope and (computing_counts[base_name] != 1 or layer.op in op_traits.MOVEMENT):
            base_name = f"{base_name}/{layer.op}"
        name = base_name
        while name in name_counts:
            name_counts[base_name] += 1
            name = f"{base_name}#{name_counts[base_name]}"
        name_counts[name] = 1
        named_layers.append(replace(layer, name=name))
    return named_layers
