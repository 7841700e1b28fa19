"""Infer the task of a streaming model, whose state outputs are no predictions."""

from dataclasses import replace

from calibwb.collectors.config import CollectConfig
from calibwb.collectors.source_model import SourceModel
from calibwb.collectors.task_inference import infer_task
from calibwb.common.findings import Finding, create_finding
from calibwb.graph.ir import Graph
from calibwb.metrics.tasks import TaskSpec
from calibwb.samples.sample_store import SampleStore
from calibwb.samples.stretches import list_result_outputs

# The ops that leave a probability one.
_AVERAGING_OPS = ("Identity", "Reshape", "Squeeze", "Unsqueeze", "Flatten", "ReduceMean")


def infer_stream_task(
    model: SourceModel, settings: CollectConfig, calibration: SampleStore, holdout: SampleStore
) -> tuple[TaskSpec, list[Finding]]:
    """Return the task as `infer_task` does. One probability a frame is a binary decision, as in voice detection."""
    graph = replace(model.graph, outputs=list_result_outputs(model.graph.outputs, settings.state))
    name = graph.outputs[0]
    if settings.task or graph.get_size(name) != 1 or not _is_probability(graph, name):
        return infer_task(graph, model.run, settings, calibration, holdout)
    task, findings = infer_task(graph, model.run, settings.replace(task="classification"), calibration, holdout)
    message = f"The task is classification: the output is one probability, and decides at {task.threshold:g}."
    return task, [
        *findings,
        create_finding("note", "task-inferred", name, message, "To score no decisions, set `task='none'`."),
    ]


def _is_probability(graph: Graph, name: str) -> bool:
    node = graph.producers.get(name)
    while node and node.op in _AVERAGING_OPS:
        node = graph.producers.get(node.inputs[0])
    return node is not None and node.op == "Sigmoid"
