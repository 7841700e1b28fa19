"""A model partitioned into host preprocessing, the device graph and host postprocessing."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from calibwb.compatibility.legalization import legalize_for_target
from calibwb.compatibility.passes import attention_masks
from calibwb.graph.editor import GraphEditor
from calibwb.graph.ir import Arrays, Graph, Stage
from calibwb.graph.ort_runner import OrtGraphRunner
from calibwb.graph.passes.input_normalization import add_scaler
from calibwb.graph.passes.partition import extract_stage
from calibwb.metrics.tasks import TaskSpec
from calibwb.profiles.schema import TargetProfile


@dataclass(frozen=True)
class PartitionedModel:
    """`full_graph` has its masks frozen or made finite. `device` is its device stage, legalized as `fixes` lists."""

    full_graph: Graph
    device: Graph
    fixes: list[str]

    @classmethod
    def from_graph(
        cls, graph: Graph, profile: TargetProfile, frozen: Arrays, mask_value: float | None
    ) -> "PartitionedModel":
        full_graph = attention_masks.freeze_tensors(graph, frozen)
        mask_fixes = []
        if frozen:
            mask_fixes.append(
                "Masks of missing values became constants, as the data has no gaps; fill gaps before the call."
            )
        if mask_value is not None:
            full_graph = attention_masks.replace_infinite_masks(full_graph, mask_value)
            mask_fixes.append(f"Masks use {mask_value:g} in place of minus infinity.")
        device, fixes = legalize_for_target(extract_stage(full_graph, "device"), profile)
        return cls(full_graph, device, mask_fixes + fixes)

    @cached_property
    def _runners(self) -> dict[Stage, OrtGraphRunner]:
        return {}

    def run_stage(self, stage: Stage, values: Arrays) -> Arrays:
        """Return `values` merged with the outputs of `stage`."""
        if stage not in self._runners:
            graph = self.device if stage == "device" else extract_stage(self.full_graph, stage)
            self._runners[stage] = OrtGraphRunner(graph)
        return values | self._runners[stage](values)

    def compute_device_inputs(self, sample: Arrays) -> Arrays:
        values = self.run_stage("pre", sample)
        return {name: values[name].astype(self.device.get_dtype(name)) for name in self.device.inputs}

    def compute_outputs(self, sample: Arrays, device_outputs: Arrays | None = None) -> Arrays:
        """Run all stages on `sample`. `device_outputs`, if given, replace the outputs of the device stage."""
        if device_outputs is None:
            device_outputs = self.run_stage("device", self.compute_device_inputs(sample))
        values = self.full_graph.constants | self.run_stage("post", device_outputs | self.run_stage("pre", sample))
        return {name: values[name] for name in self.full_graph.outputs}


def add_window_scaler(graph: Graph, name: str, task: TaskSpec) -> Graph:
    """Return `graph` with host nodes that standardize the input `name`, and invert that on an output in its units."""
    editor = GraphEditor(graph)
    raw = editor.names.generate_name(f"{name}_raw")
    editor.types[raw] = graph.types[name]
    mean, deviation = add_scaler(editor, raw, name, task.time_axis or 0)
    outputs = list(graph.outputs)
    if task.definition.has_input_units:
        sizes = [-1 if axis == task.channel_axis else 1 for axis in range(len(graph.get_shape(task.output)))]
        shape = editor.add_constant("shape", sizes, np.int64)
        scaled = editor.add_node(None, "Mul", [task.output, editor.add_node(None, "Reshape", [deviation, shape])])
        restored = editor.names.generate_name(f"{task.output}_raw")
        outputs[outputs.index(task.output)] = editor.add_node(
            None, "Add", [scaled, editor.add_node(None, "Reshape", [mean, shape])], restored
        )
    scaled_graph = editor.build_graph(inputs=[raw if item == name else item for item in graph.inputs], outputs=outputs)
    post_nodes = scaled_graph.find_downstream_nodes([task.output])
    original_nodes = set(graph.nodes)
    nodes = [
        node if node in original_nodes else replace(node, stage="post" if node in post_nodes else "pre")
        for node in scaled_graph.nodes
    ]
    return replace(scaled_graph, nodes=nodes)
