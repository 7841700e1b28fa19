"""Copy layers for a part of a tensor, and describe what a rewrite adds to the model."""

from dataclasses import replace

from calibwb.graph.cost_model import count_flops, count_parameters
from calibwb.graph.editor import GraphEditor, rename_tensors
from calibwb.graph.fusion import FusedLayer
from calibwb.graph.ir import Arrays, Graph, Node


def copy_layer(
    editor: GraphEditor, layer: FusedLayer, renamed: dict[str, str], constants: Arrays, suffix: str
) -> list[Node]:
    """Return copies of the nodes of `layer`, with new outputs that are added to `renamed`.

    Args:
        renamed: The tensor that the copies read in place of each original.
        constants: The arrays that the copies read in place of these constants.
        suffix: Is appended to the layer's name. Without one the copy keeps that name, so overrides still match it.
    """
    part_name = suffix or "main"
    names = {name: editor.add_constant(f"{name}_{part_name}", array) for name, array in constants.items()}
    copies = []
    for node in layer.nodes:
        renamed.update({name: editor.names.generate_name(f"{name}_{part_name}") for name in node.outputs if name})
        copy = rename_tensors(node, renamed | names)
        node_name = node.name or node.output
        if suffix:
            scope = f"{node.scope}.{suffix}" if node.scope else ""
            copy = replace(copy, name=editor.names.generate_name(f"{node_name}.{suffix}"), scope=scope)
        copies.append(copy if suffix else replace(copy, name=node_name))
    return copies


def count_graph_flops(graph: Graph) -> int:
    return sum(count_flops(graph, node) for node in graph.nodes)


def describe_added_cost(original: Graph, rewritten: Graph) -> str:
    """Return the nodes, FLOPs and parameters that `rewritten` has beyond `original`."""
    added_flops = count_graph_flops(rewritten) / max(count_graph_flops(original), 1) - 1
    original_count, rewritten_count = (
        sum(count_parameters(graph, node) for node in graph.nodes) for graph in (original, rewritten)
    )
    added_parameters = rewritten_count / max(original_count, 1) - 1
    return (
        f"adds {len(rewritten.nodes) - len(original.nodes)} nodes, {max(added_flops, 0):.0%} to the FLOPs "
        f"and {max(added_parameters, 0):.0%} to the parameters"
    )
