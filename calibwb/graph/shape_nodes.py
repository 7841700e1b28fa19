"""Keep `Graph.folded_shape_nodes`, from which an export restores the symbolic sizes, consistent with a rewrite."""

import logging
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import onnx

from calibwb.common.errors import InputError
from calibwb.graph.editor import GraphEditor, NameGenerator, rename_tensors, sort_topologically
from calibwb.graph.ir import Arrays, Graph, Node
from calibwb.graph.passes.constant_folding import fold_constants
from calibwb.graph.passes.version_conversion import convert_opset

logger = logging.getLogger(__name__)


def find_shape_dependent_constants(graph: Graph) -> set[str]:
    """Return the constants whose values hold only for the graph's current input shapes."""
    return {name for node in graph.folded_shape_nodes for name in node.outputs}


def redirect_shape_nodes(original: Graph, rewritten: Graph, substitutes: Mapping[str, str]) -> Graph:
    """Return `rewritten`, with folded Shape nodes that still give the sizes that they give in `original`.

    `substitutes` maps each removed tensor to one whose sizes differ from its own by constants, as a resized one's do.
    """
    editor = GraphEditor(rewritten)
    nodes = []
    for node in rewritten.folded_shape_nodes:
        if node.op != "Shape" or node.inputs[0] not in original.producers:
            nodes.append(node)
            continue
        name = node.inputs[0]
        source = name if name in rewritten.producers else substitutes.get(name, name)
        offsets = np.subtract(original.get_shape(name), rewritten.get_shape(source))
        offsets = offsets[node.attrs.get("start") : node.attrs.get("end")]
        if not offsets.any():
            nodes.append(node.with_input(0, source))
            continue
        sizes = editor.names.generate_name(f"{source}_sizes")
        nodes.append(replace(node, inputs=(source,), outputs=(sizes,)))
        nodes.append(Node("Add", (sizes, editor.add_constant("size_offsets", offsets, np.int64)), node.outputs))
    return replace(rewritten, constants=editor.constants, folded_shape_nodes=nodes)


def append_folded_products(graph: Graph, matrices: Arrays) -> Graph:
    """Return the graph whose folded nodes multiply each shape-dependent constant in `matrices` by its matrix."""
    editor = GraphEditor(graph)
    renamed = {name: editor.names.generate_name(f"{name}_original") for name in matrices}
    nodes = [rename_tensors(node, renamed) for node in graph.folded_shape_nodes]
    for name, matrix in matrices.items():
        nodes.append(Node("MatMul", (renamed[name], editor.add_constant(f"{name}_matrix", matrix)), (name,)))
    return replace(graph, constants=editor.constants, folded_shape_nodes=nodes)


def _extract_shape_graph(graph: Graph) -> Graph:
    """Return the folded nodes that the graph depends on, as a graph whose inputs are the tensors that they read."""
    dependent = find_shape_dependent_constants(graph)
    outputs = sorted(name for name in dependent if graph.consumers[name] or name in graph.outputs)
    shape_graph = replace(
        graph,
        nodes=sort_topologically(graph.folded_shape_nodes),
        constants={name: array for name, array in graph.constants.items() if name not in dependent},
        types=graph.types | {name: graph.get_type(name) for name in outputs},
        folded_shape_nodes=[],
        signature=onnx.GraphProto(),
    ).extract_subgraph([], outputs)
    inputs = {name for node in shape_graph.nodes for name in node.dependencies} - dependent - set(graph.constants)
    return replace(shape_graph, inputs=sorted(inputs))


def has_valid_shape_nodes(graph: Graph) -> bool:
    """Return whether the folded nodes compute the constants that the graph reads, at its current input shapes."""
    shape_graph = _extract_shape_graph(graph)
    if missing := set(shape_graph.inputs).difference(graph.inputs, graph.producers):
        logger.info("Folded shape nodes read tensors that no longer exist: %s", sorted(missing))
        return False
    try:
        computed = fold_constants(shape_graph).constants
    except InputError as error:
        logger.info("Folded shape nodes do not run: %s", error)
        return False
    return all(name in computed and _is_equal(computed[name], graph.constants[name]) for name in shape_graph.outputs)


def transfer_shape_nodes(source: Graph, derived: Graph) -> Graph:
    """Return `derived`, which may have a newer opset than `source`, with the valid folded nodes of `source`."""
    shape_graph = convert_opset(_extract_shape_graph(source), derived.opset)
    # The opset converter gives the tensors that it adds the same names in every graph.
    added = {*shape_graph.producers, *shape_graph.constants}.difference(
        source.constants, find_shape_dependent_constants(source)
    )
    names = NameGenerator(derived)
    renamed = {name: names.generate_name(f"{name}_folded") for name in sorted(added)}
    constants = {renamed.get(name, name): array for name, array in shape_graph.constants.items()}
    nodes = [rename_tensors(node, renamed) for node in shape_graph.nodes]
    return replace(derived, constants=constants | derived.constants, folded_shape_nodes=nodes)


def _is_equal(actual: np.ndarray, expected: np.ndarray) -> bool:
    if expected.dtype.kind != "f" or actual.shape != expected.shape:
        return np.array_equal(actual, expected)
    tolerance = 1e-4 * np.abs(expected).max(initial=0, where=np.isfinite(expected))
    return np.allclose(actual, expected, rtol=0, atol=tolerance, equal_nan=True)


def fix_symbolic_sizes(graph: Graph) -> Graph:
    """Return the graph without folded shape nodes, and with its current shapes in place of the declared ones."""
    signature = onnx.GraphProto.FromString(graph.signature.SerializeToString())
    for value in (*signature.input, *signature.output):
        if value.name in graph.types and graph.types[value.name].shape is not None:
            value.type.tensor_type.ClearField("shape")
    return replace(graph, signature=signature, folded_shape_nodes=[])
