"""Write an average over the whole image as GlobalAveragePool, where an AveragePool must keep its input's scale."""

from collections.abc import Iterator

from calibwb.graph.editor import GraphEditor
from calibwb.tuning.candidate import Candidate


def use_global_pooling(candidate: Candidate) -> Iterator[Candidate]:
    """An average is far smaller than the largest value, so a scale of its own is far finer."""
    graph = candidate.graph
    profile = candidate.session.profile
    if "AveragePool" not in profile.shared_scale or "GlobalAveragePool" in profile.shared_scale:
        return
    editor = GraphEditor(graph)
    for node in graph.nodes:
        if node.op != "AveragePool" or node.stage != "device" or not profile.supports_op("GlobalAveragePool"):
            continue
        covers_image = tuple(node.attrs["kernel_shape"]) == graph.get_shape(node.inputs[0])[2:]
        if covers_image and set(graph.get_shape(node.output)[2:]) == {1} and not any(node.attrs.get("pads", ())):
            editor.replace_op(node, "GlobalAveragePool", node.inputs)
    if editor.replaced_count:
        yield from candidate.rewrite_model({}, f"{editor.replaced_count} layer(s)", editor.build_graph())
