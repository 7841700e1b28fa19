"""Check a model against a target's compiler rules. Each finding states the evidence for its rule."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from calibwb.common.findings import Basis, Finding, Severity, create_finding
from calibwb.common.formatting import format_name_list, format_shape
from calibwb.compatibility.passes import attention_masks
from calibwb.compatibility.passes.batchnorm_1d import is_batchnorm_1d
from calibwb.compatibility.passes.one_sided_clip import get_one_sided_bounds
from calibwb.compatibility.passes.patch_gathers import is_patch_gather
from calibwb.graph import op_traits
from calibwb.graph.cost_model import count_int8_bytes
from calibwb.graph.fusion import group_layers
from calibwb.graph.input_shapes import format_shape_parameter
from calibwb.graph.ir import Graph, Node, iterate_nested_graphs
from calibwb.graph.passes.constant_folding import get_declared_dims
from calibwb.graph.pipeline import find_decomposable_nodes, is_training
from calibwb.profiles.schema import OpConstraint, TargetProfile

_FIX_PARAMETER = "`fix=OUT`"
_FIX_ADVICE = f"Apply it with {_FIX_PARAMETER}."


def _get_axes(graph: Graph, node: Node) -> list[int]:
    if node.op == "Slice":
        axes = graph.constants[node.inputs[3]].tolist() if node.get_input(3) in graph.constants else [0]
    else:
        axes = [node.attrs.get("axis", -1)]
    return [axis % max(len(graph.get_shape(node.output)), 1) for axis in axes]


# For each `OpConstraint.check`, the function that returns the constrained values of a node.
_CONSTRAINT_GETTERS: dict[str, Callable[[Graph, Node], Sequence[Any]]] = {
    "group": lambda graph, node: [node.attrs.get("group", 1)],
    "dilation": lambda graph, node: node.attrs.get("dilations", []),
    "kernel": lambda graph, node: node.attrs.get("kernel_shape") or graph.get_shape(node.inputs[1])[2:],
    "stride": lambda graph, node: node.attrs.get("strides", []),
    "pad": lambda graph, node: node.attrs.get("pads", []),
    "batch": lambda graph, node: graph.get_shape(node.output)[:1],
    "axis": _get_axes,
    "depth": lambda graph, node: graph.get_shape(node.inputs[0])[-1:],
    "mode": lambda graph, node: [node.attrs.get("mode", "CRD" if node.op == "SpaceToDepth" else "nearest")],
    "p": lambda graph, node: [node.attrs.get("p", 2)],
    "after": lambda graph, node: [producer.op if (producer := graph.producers.get(node.inputs[0])) else "an input"],
}


def check_model_file(model: Graph, profile: TargetProfile) -> Iterator[Finding]:
    """Yield the findings that need no inferred shapes."""
    if profile.no_route:
        yield create_finding("error", "no-onnx-route", profile.name, profile.no_route).replace(
            basis=profile.get_basis("no_route")
        )
    if profile.opsets and not profile.opsets[0] <= model.opset <= profile.opsets[1]:
        message = f"The model has opset {model.opset}; the target accepts {profile.opsets[0]} to {profile.opsets[1]}."
        yield _create_rule_finding(profile.get_basis("opsets"), "opset", "model", message, f"Convert it. {_FIX_ADVICE}")
    for name in model.inputs:
        yield from _check_input(model, name, profile)
    if training := [node for node in model.nodes if is_training(model, node)]:
        description = (
            "were exported in training mode, where BatchNorm updates its running statistics and Dropout is active"
        )
        yield _create_node_finding(
            training, "error", "reported", "training-mode", description, f"Export after model.eval(). {_FIX_ADVICE}"
        )
    if quantized := [node for node in model.nodes if node.op in op_traits.QUANTIZED]:
        description = "are already quantized, so the model is no FP32 reference"
        yield _create_node_finding(
            quantized, "warning", "inferred", "already-quantized", description, "Calibrate the float model."
        )
    unsupported = [node for node in find_decomposable_nodes(model) if not _supports_op(profile, node.domain, node.op)]
    if unsupported:
        ops = {node.op for node in unsupported}
        description = f"use {format_name_list(sorted(ops))}, which the target does not list as supported"
        yield _create_unsupported_op_finding(unsupported, ops, profile, description, f"Decompose them. {_FIX_ADVICE}")
    if constant := find_constant_nodes(model):
        description = "compute constants that the compiler would have to fold"
        fix = f"Fold them beforehand. {_FIX_ADVICE}"
        if profile.fragile_folding:
            description += ", and its folding has crashed on such graphs (NotImplementedError in inputconst.py)"
            yield _create_node_finding(
                constant, "error", profile.get_basis("fragile_folding"), "constant-subgraph", description, fix
            )
        else:
            yield _create_node_finding(constant, "note", "inferred", "constant-subgraph", description, fix)


def find_constant_nodes(model: Graph) -> list[Node]:
    """Return the foldable nodes: those whose outputs do not depend on the values of the graph inputs."""
    constant_names = set(model.constants)
    nodes = []
    for node in model.nodes:
        has_constant_inputs = constant_names.issuperset(node.dependencies)
        if node.op in ("Shape", "Size") or (has_constant_inputs and node.op not in op_traits.RANDOM):
            constant_names.update(node.outputs)
            if node.op != "Constant" and node.op not in op_traits.QUANTIZED:
                nodes.append(node)
    return nodes


def _check_input(model: Graph, name: str, profile: TargetProfile) -> Iterator[Finding]:
    if model.types[name].shape is None:
        dims = get_declared_dims(model, name)
        message = f"The input has dynamic dimensions, {format_shape(dims or '?')}. NPU compilers need static shapes."
        if dims is None or any(isinstance(size, str) for size in dims[1:]):
            fix = f"Pass {format_shape_parameter(name, dims)} with a number for each N, and {_FIX_PARAMETER}."
        else:
            fix = f"Set the batch size to 1. {_FIX_ADVICE}"
        severity: Severity = "error" if profile.ops else "note"
        yield create_finding(severity, "dynamic-shape", name, message, fix).replace(basis="inferred")
    dtype = model.get_dtype(name)
    if profile.float_inputs_only and dtype.kind == "b":
        message = "The input is bool, which users have had to rewrite for this compiler."
        fix = f"Make it float with {_FIX_PARAMETER}. If it is always true, add `set={{{name!r}: 'true'}}` to remove it."
        yield _create_rule_finding(profile.get_basis("float_inputs_only"), "bool-input", name, message, fix)
    elif profile.ops and dtype.kind in "iub":
        message = f"The input is {dtype}. The NPU computes on quantized floats, so its consumers may run on the CPU."
        fix = "Run the embedding lookup on the host if the compiler rejects it."
        yield _create_rule_finding("inferred", "integer-input", name, message, fix)


def check_graph(graph: Graph, profile: TargetProfile) -> Iterator[Finding]:
    """Yield the findings that need shapes. `graph` is the result of constant folding."""
    yield from _check_supported_ops(graph, profile)
    yield from _check_op_constraints(graph, profile)
    yield from _check_op_memory(graph, profile)
    if profile.fragile_folding:
        yield from _check_frontend_patterns(graph)


def remove_fix_advice(finding: Finding) -> Finding:
    """Return `finding` without its advice to pass `fix`, for a graph that was already rewritten."""
    if _FIX_PARAMETER not in finding.fix:
        return finding
    return finding.replace(fix="No rewrite applies; change the model if the compiler rejects it.")


def find_device_nodes(graph: Graph, profile: TargetProfile) -> set[Node]:
    """Return the nodes whose op, attributes and shapes the target supports."""
    device_nodes = _find_supported_formula_nodes(graph, profile)
    for node in graph.nodes:
        has_violation = any(_violates_constraint(graph, node, constraint) for constraint in profile.limits)
        if node.op == "Identity" or (_supports_op(profile, node.domain, node.op) and not has_violation):
            device_nodes.add(node)
    return device_nodes


def _find_supported_formula_nodes(graph: Graph, profile: TargetProfile) -> set[Node]:
    """Return the nodes of each decomposed function, such as GELU, that the compiler fuses into one supported op."""
    if not profile.supported_formulas:
        return set()
    patterns = [pattern for layer in group_layers(graph) for pattern in layer.parts if len(pattern.nodes) > 1]
    return {node for pattern in patterns if pattern.op in profile.supported_formulas for node in pattern.nodes}


def _supports_op(profile: TargetProfile, domain: str, op: str) -> bool:
    """Profiles list standard ops. The other domains, com.microsoft and ai.onnx.ml, run only in ONNX Runtime."""
    return profile.supports_op(op) and (domain in ("", "ai.onnx") or profile.compiler == "ort")


def _check_supported_ops(graph: Graph, profile: TargetProfile) -> Iterator[Finding]:
    formula_nodes = _find_supported_formula_nodes(graph, profile)
    unsupported_nodes = defaultdict(list)
    for node in graph.nodes:
        if node in formula_nodes:
            continue
        scopes = [scope for body in node.subgraphs for scope in iterate_nested_graphs(body)]
        nested_ops = [(inner.domain, inner.op_type) for scope in scopes for inner in scope.node]
        for domain, op in dict.fromkeys([(node.domain, node.op), *nested_ops]):
            if not _supports_op(profile, domain, op) and op not in ("Constant", "Identity"):
                unsupported_nodes[op].append(node)
    for op, nodes in unsupported_nodes.items():
        if op in profile.missing_ops:
            description = f"use {op}, which the compiler cannot build"
        elif profile.cpu_fallback:
            description = f"use {op}, which is not on the target's list and runs on the CPU"
        else:
            description = f"use {op}, which is not on the target's list"
        if op in attention_masks.FINITENESS_OPS:
            fix = f"Move NaN handling to the host. {_FIX_ADVICE}"
        else:
            fix = f"Try {_FIX_PARAMETER}, or replace the op."
        yield _create_unsupported_op_finding(nodes, {op}, profile, description, fix)


def _check_op_constraints(graph: Graph, profile: TargetProfile) -> Iterator[Finding]:
    violating_nodes = defaultdict(list)
    for node in graph.nodes:
        for index, constraint in enumerate(profile.limits):
            if _violates_constraint(graph, node, constraint):
                violating_nodes[index].append(node)
    for index, nodes in violating_nodes.items():
        constraint = profile.limits[index]
        allowed = " or ".join(map(str, constraint.allowed)) if constraint.most is None else f"at most {constraint.most}"
        description = f"violate the target's limit on {constraint.op} ({constraint.check}: {allowed})"
        if constraint.is_fatal:
            severity: Severity = "error"
            description += ", so the build fails"
            fix = "Change the layer."
        else:
            severity = "warning"
            description += ", and may be split or run on the CPU"
            fix = "Change the layer if latency matters."
        yield _create_node_finding(nodes, severity, profile.get_basis("limits"), "op-limit", description, fix)


def _check_op_memory(graph: Graph, profile: TargetProfile) -> Iterator[Finding]:
    if not profile.op_bytes:
        return
    capacity_bytes, failure_threshold_bytes = profile.op_bytes
    for node in graph.nodes:
        required_bytes = count_int8_bytes(graph, node)
        if required_bytes <= capacity_bytes:
            continue
        message = f"This {node.op} needs {required_bytes:,} bytes at once; the chip has {capacity_bytes:,}."
        if node.op in ("Gemm", "MatMul"):
            fix = f"Pool before flattening, or split the layer. {_FIX_ADVICE}"
        else:
            fix = "Use a smaller input or layer."
        if required_bytes > failure_threshold_bytes:
            message += ' Such a layer failed with "cannot be split under the memory budget".'
            yield create_finding("error", "op-memory", node.label, message, fix).replace(
                basis=profile.get_basis("op_bytes")
            )
        else:
            yield _create_rule_finding("inferred", "op-memory", node.label, f"{message} It may not fit.", fix)


def _create_unsupported_op_finding(
    nodes: list[Node], ops: set[str], profile: TargetProfile, description: str, fix: str
) -> Finding:
    # A profile that lists only its missing ops has no evidence about other domains.
    is_listed = bool(profile.ops) or any(not node.domain for node in nodes)
    basis = profile.get_basis("ops") if is_listed else "inferred"
    may_compile = ops.isdisjoint(profile.missing_ops) and (profile.cpu_fallback or basis == "inferred")
    severity: Severity = "warning" if may_compile else "error"
    return _create_node_finding(nodes, severity, basis, "unsupported-op", description, fix)


def _violates_constraint(graph: Graph, node: Node, constraint: OpConstraint) -> bool:
    if constraint.op != node.op:
        return False
    values = _CONSTRAINT_GETTERS[constraint.check](graph, node)
    return any(
        value not in constraint.allowed if constraint.most is None else value > constraint.most for value in values
    )


def _check_frontend_patterns(graph: Graph) -> Iterator[Finding]:
    mask_names = set(attention_masks.find_infinite_masks(graph))
    patterns: list[tuple[str, Basis, str, Callable[[Graph, Node], object]]] = [
        (
            "one-sided-clip",
            "reported",
            "clamp on one side, as the clamp_min that its PyTorch front end fails on",
            get_one_sided_bounds,
        ),
        (
            "batchnorm-1d",
            "reported",
            "are a BatchNorm1d, which its PyTorch front end fails on",
            is_batchnorm_1d,
        ),
        (
            "gather-patching",
            "reported",
            "extract patches as unfold does, which users have had to rewrite",
            is_patch_gather,
        ),
        (
            "huge-mask",
            "inferred",
            "mask with a value too large to share an INT8 scale with the attention scores",
            lambda _, node: mask_names.intersection(node.inputs),
        ),
    ]
    for code, basis, description, matches in patterns:
        if nodes := [node for node in graph.nodes if matches(graph, node)]:
            yield _create_node_finding(nodes, "warning", basis, code, description, f"Rewrite them. {_FIX_ADVICE}")


def _create_rule_finding(basis: Basis, code: str, where: str, message: str, fix: str) -> Finding:
    """Create a warning if `basis` is 'inferred', otherwise an error."""
    return create_finding("warning" if basis == "inferred" else "error", code, where, message, fix).replace(basis=basis)


def _create_node_finding(
    nodes: list[Node], severity: Severity, basis: Basis, code: str, description: str, fix: str
) -> Finding:
    labels = list(dict.fromkeys(node.label for node in nodes))
    message = f"{len(nodes)} node(s) {description}: {format_name_list(labels, 3)}."
    return create_finding(severity, code, labels[0], message, fix).replace(basis=basis)
