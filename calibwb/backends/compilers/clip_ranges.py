"""Tuned ranges as Clip nodes, for a compiler that imports no ranges but fuses a Clip and calibrates its output."""

from dataclasses import replace

import numpy as np

from calibwb.backends.base import Build
from calibwb.graph.editor import GraphEditor
from calibwb.graph.fusion import group_layers
from calibwb.graph.ir import Graph
from calibwb.quantization.plan import QuantizationPlan


def insert_range_clips(build: Build, plan: QuantizationPlan) -> Graph:
    """Return the device graph with a Clip on each 8-bit tensor that has a tuned range and can fuse one."""
    editor = GraphEditor(build.graph)
    for layer in group_layers(build.graph, build.profile.fusions):
        encoding = plan.activations.get(layer.output)
        tuned_range = build.recipe.ranges.get(layer.output)
        if not (encoding and encoding.is_8_bit and tuned_range and build.profile.can_fuse_clip(layer.op)):
            continue
        low, high = tuned_range
        if encoding.symmetric:
            high = max(-low, high)
            low = -high
        node = layer.nodes[-1]
        if node.op == "Relu":
            low = max(low, 0)
        bounds = [editor.add_constant("range_bound", bound, np.float32) for bound in (low, high)]
        if node.op == "Relu":
            editor.replace_op(node, "Clip", [node.inputs[0], *bounds])
        else:
            unclipped = editor.names.generate_name(f"{node.output}_unclipped")
            editor.replace_node(node, replace(node, outputs=(unclipped,)))
            editor.add_node(node, "Clip", [unclipped, *bounds], node.output)
    return editor.build_graph()
