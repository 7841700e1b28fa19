"""Infer a model's task from the labels, the FP32 outputs and the graph, and state the evidence."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from calibwb.collectors.config import CollectConfig
from calibwb.collectors.labels.class_inference import (
    compute_accuracy,
    fit_class_labels,
    infer_threshold,
    list_class_axes,
)
from calibwb.common.errors import InputError
from calibwb.common.findings import Finding, create_finding
from calibwb.common.formatting import format_shape
from calibwb.graph import op_traits
from calibwb.graph.ir import Arrays, Graph, Node
from calibwb.metrics.output_parts import trace_output
from calibwb.metrics.tasks import DEFINITIONS, TaskKind, TaskSpec
from calibwb.metrics.tasks.base import list_non_singleton_axes
from calibwb.metrics.tasks.segmentation import Segmentation
from calibwb.samples.sample_store import SampleStore

logger = logging.getLogger(__name__)

TASK_ASSUMED = "task-assumed"

_LABELS_UNUSED = "labels-unused"
_TASK_FIX = "To select the task, set `task` to classification, embedding, regression or none."
_NORM_OPS = ("LayerNormalization", "RMSNormalization", "LpNormalization")
_FEATURE_OPS = (*_NORM_OPS, "Tanh", "Relu")
_EMBEDDING_WORDS = ("embed", "hidden", "feature")
_MIN_EMBEDDING_SIZE = 16
_MAX_LABELLED_RUNS = 64
_MAX_UNLABELLED_RUNS = 16
# This many labelled runs decide if their accuracy is at least this, and the most frequent label's is this much lower.
_PRELIMINARY_RUNS = 16
_DECISIVE_ACCURACY = 0.85
_DECISIVE_ACCURACY_GAIN = 0.25
_MAX_OUTPUT_VALUES = 2**22
_MAX_READ_LABELS = 4096
_MAX_SIMILAR_SCALE_RATIO = 30


@dataclass(frozen=True)
class _ModelObservations:
    """The FP32 outputs and the labels of a few of `samples`, computed when first needed."""

    graph: Graph
    run_model: Callable[[Arrays], Arrays]
    samples: SampleStore
    max_labelled_runs: int = _MAX_LABELLED_RUNS
    # Shared by the copies of this object, so that no sample runs twice.
    results_by_index: dict[int, Arrays] = field(default_factory=dict)

    @cached_property
    def output_names(self) -> list[str]:
        """The outputs that may have a task: those with a static shape that depend on the inputs."""
        graph = self.graph
        names = [name for name in graph.outputs if name not in graph.constants]
        return [name for name in names if graph.types[name].shape is not None and graph.get_size(name)]

    @cached_property
    def label_shapes(self) -> set[tuple[int, ...]]:
        return {tuple(entry.truth[1]) for entry in self.samples.entries if entry.truth}

    @cached_property
    def _labelled_indices(self) -> list[int]:
        return [index for index, entry in enumerate(self.samples.entries) if entry.truth]

    @cached_property
    def _run_indices(self) -> list[int]:
        max_count = self.max_labelled_runs if self.label_shapes else _MAX_UNLABELLED_RUNS
        memory_limited_count = max(_MAX_OUTPUT_VALUES // sum(map(self.graph.get_size, self.output_names)), 2)
        return self.samples.select_subset(min(max_count, memory_limited_count), self._labelled_indices or None)

    @cached_property
    def outputs(self) -> Arrays:
        for index in self._run_indices:
            if index not in self.results_by_index:
                self.results_by_index[index] = self.run_model(self.samples.load([index]).get_sample(0))
        results = [self.results_by_index[index] for index in self._run_indices]
        stacks = {name: np.stack([result[name] for result in results]) for name in self.output_names}
        return {name: stack.astype(self.graph.get_dtype(name)) for name, stack in stacks.items()}

    @cached_property
    def truth(self) -> np.ndarray:
        """The labels of the samples in `outputs`, as [samples, values]."""
        return self._load_labels(self._run_indices)

    @cached_property
    def label_values(self) -> np.ndarray:
        """The distinct finite labels of more samples than `truth` has."""
        count = min(max(_MAX_OUTPUT_VALUES // max(self.truth.shape[1], 1), 2), _MAX_READ_LABELS)
        labels = self._load_labels(self.samples.select_subset(count, self._labelled_indices))
        return np.unique(labels[np.isfinite(labels)])

    def _load_labels(self, indices: list[int]) -> np.ndarray:
        return np.array([truth.ravel() for truth in self.samples.load_ground_truth(indices) if truth is not None])


def infer_task(
    graph: Graph,
    run_model: Callable[[Arrays], Arrays],
    settings: CollectConfig,
    calibration: SampleStore,
    holdout: SampleStore,
) -> tuple[TaskSpec, list[Finding]]:
    """Return the task of `graph`, and findings that state the evidence for it.

    Args:
        graph: The prepared model.
        run_model: Returns the FP32 outputs for one sample.
        settings: `settings.task` fixes the kind of task.
        calibration: The samples that decide.
        holdout: Read only if they alone have labels.

    Raises:
        InputError: If the labels were requested, by `settings.labels` or `settings.task`, and fit no output.
    """
    has_labels = [any(entry.truth for entry in samples.entries) for samples in (calibration, holdout)]
    observations = _ModelObservations(graph, run_model, holdout if has_labels == [False, True] else calibration)
    if not observations.output_names:
        return TaskSpec(), []
    # Arrays carry no timeline, so their forecasts are scored value by value.
    kind: TaskKind | None = "regression" if settings.task == "forecast" else settings.task
    findings = []
    if observations.label_shapes and (kind is None or DEFINITIONS[kind].uses_labels):
        if task := _fit_evident_classifier(observations, kind) or _fit_labels(observations, kind):
            logger.info("The labels fit the output '%s' as %s", task.output, task.kind)
            return _check_holdout_labels(task, observations.truth.shape[1], holdout)
        message = _describe_mismatch(observations, kind)
        if kind or settings.labels:
            raise InputError(f"{message} Correct the labels, or set `task='none'` and analyze with your own `metric`.")
        fix = "Give labels that fit an output, or score them with your own `metric`."
        findings.append(create_finding("warning", _LABELS_UNUSED, "", f"{message} No built-in metric uses them.", fix))
    name = _select_output(observations, kind)
    if kind:
        return _create_task(observations, name, kind), findings
    kind, reason = _infer_unlabelled_kind(observations, name)
    logger.info("Inferred task of the output '%s': %s (%s)", name, kind or "unknown", reason or "no evidence")
    if kind is None:
        message = f"Nothing shows whether '{name}' holds class scores, so both its argmax and each value are gated."
        findings.append(create_finding("warning", TASK_ASSUMED, name, message, _TASK_FIX))
    elif reason:
        findings.append(create_finding("note", "task-inferred", name, f"The task is {kind}: {reason}.", _TASK_FIX))
    return _create_task(observations, name, kind or "classification"), findings


def _check_holdout_labels(task: TaskSpec, label_size: int, holdout: SampleStore) -> tuple[TaskSpec, list[Finding]]:
    """Return `task` and its findings, without labels unless each sample of `holdout` has `label_size` values."""
    label_sizes = {math.prod(entry.truth[1]) if entry.truth else 0 for entry in holdout.entries}
    if label_sizes <= {label_size}:
        return task, _describe_labels(task)
    message = f"The held-out samples do not all have labels of {label_size} values, as the calibration samples do."
    fix = "Give `eval_data` with such labels. Until then, FP32's predictions are the reference."
    return task.replace(has_truth=False), [create_finding("warning", _LABELS_UNUSED, task.output, message, fix)]


def _describe_mismatch(observations: _ModelObservations, kind: TaskKind | None) -> str:
    shapes = ", ".join(map(format_shape, sorted(observations.label_shapes)[:3]))
    outputs = ", ".join(
        f"'{name}' {format_shape(observations.graph.get_shape(name))}" for name in observations.output_names
    )
    return f"The labels have shape {shapes}, which does not fit the output {outputs} for {kind or 'any built-in task'}."


def _describe_labels(task: TaskSpec) -> list[Finding]:
    if not task.label_offset:
        return []
    message = f"FP32's predictions show that label {task.label_offset} is the class with index 0."
    return [create_finding("note", "label-numbering", task.output, message)]


def _fit_evident_classifier(observations: _ModelObservations, kind: TaskKind | None) -> TaskSpec | None:
    """Return the task of a model with one output, if its first few predictions match the labels beyond doubt."""
    if len(observations.output_names) > 1:
        return None
    preliminary = replace(observations, max_labelled_runs=_PRELIMINARY_RUNS)
    task = _fit_labels(preliminary, kind)
    if task is None or not task.definition.predicts_classes:
        return None
    output = preliminary.outputs[task.output]
    classes = task.definition.decode_truth(preliminary.truth, output.shape[1:])
    majority_fraction = np.unique(classes, return_counts=True)[1].max() / classes.size
    min_accuracy = max(_DECISIVE_ACCURACY, majority_fraction + _DECISIVE_ACCURACY_GAIN)
    return task if compute_accuracy(task, output, preliminary.truth) >= min_accuracy else None


def _fit_labels(observations: _ModelObservations, kind: TaskKind | None) -> TaskSpec | None:
    """Return the task, of any output, whose FP32 predictions fit the labels best."""
    if len(set(map(math.prod, observations.label_shapes))) > 1 or not len(observations.label_values):
        return None
    graph = observations.graph
    truth = observations.truth
    labels = observations.label_values
    classifiers = []
    regressors = []
    for name, output in observations.outputs.items():
        if kind is None or DEFINITIONS[kind].predicts_classes:
            class_kind = kind or ("segmentation" if Segmentation.supports_output(graph, name) else "classification")
            base = _create_task(observations, name, class_kind)
            task = fit_class_labels(base, output, truth, labels)
            if task and (kind or not _has_unit_norm(output) or compute_accuracy(task, output, truth) > 0.5):
                classifiers.append(task)
        is_quantity = not DEFINITIONS[kind].predicts_classes if kind else graph.is_float(name)
        task = TaskSpec(kind=kind or "regression", output=name, has_truth=True)
        is_supported = is_quantity and task.definition.supports_output(graph, name)
        if is_supported and task.definition.accepts_labels(graph.get_size(name), truth.shape[1]):
            regressors.append(task)

    def compute_classifier_accuracy(task: TaskSpec) -> float:
        return compute_accuracy(task, observations.outputs[task.output], truth)

    def compute_regressor_error(task: TaskSpec) -> float:
        output = observations.outputs[task.output]
        if output.size != truth.size:
            return math.inf
        return float(np.nansum(np.abs(output.reshape(truth.shape) - truth)))

    best = max(classifiers, key=compute_classifier_accuracy, default=None)
    if best is None:
        return min(regressors, key=compute_regressor_error, default=None)
    # Whole-number labels may be the counts that another output predicts.
    baseline_error = np.nansum(np.abs(truth - np.nanmean(truth, axis=0)))
    alternatives = [
        task for task in regressors if task.output != best.output and compute_regressor_error(task) < baseline_error
    ]
    return (
        min(alternatives, key=compute_regressor_error)
        if alternatives and compute_classifier_accuracy(best) < 0.5
        else best
    )


def _select_output(observations: _ModelObservations, kind: TaskKind | None) -> str:
    """Return the first output, unless the task `kind` is given and only a later output can have it."""
    names = observations.output_names
    definition = DEFINITIONS[kind or "none"]
    return next((name for name in names if definition.supports_output(observations.graph, name)), names[0])


def _create_task(observations: _ModelObservations, name: str, kind: TaskKind) -> TaskSpec:
    """Return the task `kind` of the output `name`, without labels."""
    graph = observations.graph
    shape = graph.get_shape(name)
    if not graph.is_float(name):
        return TaskSpec(kind=kind, output=name)
    if not shape:
        return TaskSpec(output=name)
    axis = DEFINITIONS[kind].find_axis(graph, name)
    task = TaskSpec(kind=kind, output=name, axis=axis)
    if not task.definition.predicts_classes:
        return task
    output = observations.outputs[name]
    axis = next((other for other in list_class_axes(task, output) if _is_distribution(output, other)), axis)
    return task.replace(axis=axis, threshold=infer_threshold(output))


def _infer_unlabelled_kind(observations: _ModelObservations, name: str) -> tuple[TaskKind | None, str]:
    """Return the kind of task of the output `name` and the reason, or None if there is no evidence."""
    graph = observations.graph
    value_axes = list_non_singleton_axes(graph.get_shape(name))
    if Segmentation.supports_output(graph, name):
        if graph.is_float(name) and graph.get_shape(name)[Segmentation.find_axis(graph, name)] == 3:
            is_distribution = _is_distribution(observations.outputs[name], Segmentation.find_axis(graph, name))
            return ("segmentation", "each pixel has class probabilities") if is_distribution else ("none", "")
        return "segmentation", "the output is a map of the input image"
    if not graph.is_float(name):
        return ("classification", "the output is an integer") if len(value_axes) <= 1 else ("none", "")
    if len(value_axes) > 1 and any(node.op in _NORM_OPS for node in _find_last_nodes(graph, name)):
        return "embedding", "the output is a sequence of normalized features"
    if len(value_axes) != 1:
        return "none", ""
    output = observations.outputs[name]
    vectors = np.moveaxis(output, value_axes[0] + 1, -1).reshape(-1, graph.get_shape(name)[value_axes[0]])
    if not np.isfinite(vectors).all():
        return "none", ""
    if _is_distribution(vectors, 0):
        return "classification", "the output is a probability distribution"
    if _has_unit_norm(vectors):
        return "embedding", "the output has unit L2 norm"
    if trace_output(graph, name).has_parts or _has_different_scales(vectors):
        return "none", "the output concatenates quantities of different scales"
    is_wide = vectors.shape[1] >= _MIN_EMBEDDING_SIZE
    if is_wide and _has_dominant_score(vectors):
        return "classification", "one score dominates in most samples"
    if is_wide and _is_feature_vector(graph, name):
        return "embedding", "the output is a vector of features, with no dominant score"
    return None, ""


def _is_distribution(output: np.ndarray, axis: int) -> bool:
    """Whether stacked outputs are probabilities, or their logarithms, along the sample axis `axis`."""
    batch_axis = axis % (output.ndim - 1) + 1
    probabilities = np.exp(output) if (output <= 0).all() else output
    return bool((probabilities >= 0).all() and np.allclose(probabilities.sum(batch_axis), 1, atol=5e-3))


def _has_unit_norm(output: np.ndarray) -> bool:
    rows = output.reshape(len(output), -1)
    if output.dtype.kind != "f" or rows.shape[1] == 1 or _is_distribution(rows, 0):
        return False
    return np.allclose(np.linalg.norm(rows, axis=1), 1, atol=2e-3)


def _has_different_scales(vectors: np.ndarray) -> bool:
    deviations = vectors.std(axis=0)
    return bool(deviations.max() > _MAX_SIMILAR_SCALE_RATIO * np.quantile(deviations, 0.1, method="lower") > 0)


def _has_dominant_score(vectors: np.ndarray) -> bool:
    """Whether the largest value of most `vectors` is well above the largest of equally many Gaussian values."""
    with np.errstate(all="ignore"):
        z_scores = (vectors.max(axis=1) - vectors.mean(axis=1)) / vectors.std(axis=1)
        negative_z_scores = (vectors.mean(axis=1) - vectors.min(axis=1)) / vectors.std(axis=1)
    # Rectified features are skewed too, and an outlier feature is the largest in every sample.
    has_signs = bool((vectors < 0).any())
    is_varying = len(np.unique(vectors.argmax(axis=1))) > 1
    gaussian_maximum = math.sqrt(2 * math.log(vectors.shape[1]))
    is_peaked = np.median(z_scores) > max(1.1 * gaussian_maximum, 1.2 * np.median(negative_z_scores))
    return bool(has_signs and is_varying and is_peaked)


def _find_last_nodes(graph: Graph, name: str) -> list[Node]:
    """Return the nodes that compute the values of the tensor `name`, skipping those that only move data."""
    movement = graph.find_upstream_nodes([name], lambda node: node.op in op_traits.MOVEMENT)
    tensors = {name, *(node.get_input(0) for node in movement)}
    return [node for tensor in tensors if (node := graph.producers.get(tensor)) and node not in movement]


def _is_feature_vector(graph: Graph, name: str) -> bool:
    """Whether the graph ends in a norm, an activation or a pooling over tokens, or names a dense projection so."""
    last_nodes = _find_last_nodes(graph, name)
    if any(node.op in _FEATURE_OPS for node in last_nodes):
        return True
    if any(node.op in op_traits.REDUCTIONS and len(graph.get_shape(node.get_input(0))) == 3 for node in last_nodes):
        return True
    return any(word in name.lower() for word in _EMBEDDING_WORDS)
