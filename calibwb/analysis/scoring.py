"""Configure the scoring of a study's held-out samples, for simulated and device outputs."""

import numpy as np

from calibwb.graph import op_traits
from calibwb.graph.ir import Graph
from calibwb.graph.set_outputs import find_set_groups
from calibwb.metrics.confidence_intervals import MAX_BLOCK_COUNT, assign_blocks
from calibwb.metrics.output_evaluator import OutputEvaluator
from calibwb.metrics.output_parts import Grouping, OutputStructure, trace_output
from calibwb.metrics.tasks import TaskSpec, UserMetric
from calibwb.metrics.user_metric import prepare_user_metric
from calibwb.samples.stretches import assign_stretch_indices
from calibwb.study.storage import Study

# The task's output is stored for sample views and neighbour recall, up to this many values and samples.
_MAX_STORED_VALUES = 2**19
_MAX_STORED_SAMPLES = 1024


def get_holdout_blocks(study: Study) -> np.ndarray:
    """Return each held-out sample's block index. Samples in different blocks count as independent."""
    if study.manifest.settings.state:
        return assign_stretch_indices(study.holdout) % MAX_BLOCK_COUNT
    entries = study.holdout.entries
    return assign_blocks([entry.id for entry in entries], [entry.time for entry in entries], study.manifest.task.span)


def create_output_evaluator(study: Study, metric: UserMetric | None = None) -> OutputEvaluator:
    graph = study.graph
    task = study.manifest.task
    axes = get_channel_axes(graph, task)
    groupings = {
        name: list_groupings(structure, task, name, axes[name]) for name, structure in trace_outputs(graph).items()
    }
    return OutputEvaluator(
        task=task,
        channel_axes=axes,
        groupings=groupings,
        blocks=get_holdout_blocks(study),
        stored_indices=_select_stored_indices(study),
        metric=None if metric is None else prepare_user_metric(metric, graph.outputs),
        entries=study.holdout.entries,
        cache_directory=study.paths.cache,
        set_groups=find_set_groups(graph),
    )


def _select_stored_indices(study: Study) -> frozenset[int]:
    """Outputs of a data-dependent shape cannot be stacked, so none is stored."""
    output = study.manifest.task.output
    if not output or study.graph.types[output].shape is None:
        return frozenset()
    count = min(max(_MAX_STORED_VALUES // max(study.graph.get_size(output), 1), 2), _MAX_STORED_SAMPLES)
    return frozenset(study.holdout.select_subset(count))


def get_channel_axes(graph: Graph, task: TaskSpec) -> dict[str, int | None]:
    """Return the axis of each output along which `OutputScores.get_channel_sums` runs."""
    graph_axes = op_traits.infer_channel_axes(graph)
    axes = {}
    for name in graph.outputs:
        shape = graph.get_shape(name)
        default = graph_axes.get(name) if len(shape) > 1 else None
        axes[name] = task.get_definition(name).get_channel_axis(shape, default)
    return axes


def trace_outputs(graph: Graph) -> dict[str, OutputStructure]:
    """Return the structure of each float output that has a static shape of several elements."""
    names = [name for name in graph.outputs if graph.is_float(name) and graph.get_size(name) > 1]
    return {name: trace_output(graph, name) for name in names}


def list_groupings(structure: OutputStructure, task: TaskSpec, output: str, channel_axis: int | None) -> list[Grouping]:
    """Return the partitions of `output` that are scored in addition to the one along `channel_axis`."""
    if task.get_definition(output).has_other_channel_axes(structure.origins.shape):
        return [structure.group_by_source(), *structure.group_by_short_axes(channel_axis)]
    return [structure.group_by_source()] if structure.has_parts else []
