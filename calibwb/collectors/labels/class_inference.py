"""Resolve the class axis, the threshold and the label numbering of a classifier from its FP32 predictions."""

import math
from collections.abc import Iterator

import numpy as np

from calibwb.metrics.tasks import TaskSpec

# The decision thresholds of a logit, a probability, a log-probability and a percentage.
_THRESHOLDS = (0.0, 0.5, math.log(0.5), 50.0)
# Labels that start at 1, and a model whose class 0 is a background that the labels lack.
_LABEL_OFFSETS = (1, -1)
# An interpretation replaces the conventional one only if it is more accurate by this much, and by 3 standard errors.
_MIN_ACCURACY_GAIN = 0.15


def infer_threshold(output: np.ndarray) -> float:
    """Return 0.5 if the single scores `output` are probabilities, and 0 if they are logits."""
    return 0.5 if ((output >= 0) & (output <= 1)).all() else 0.0


def list_class_axes(task: TaskSpec, output: np.ndarray) -> list[int]:
    """Return `task.axis`, then the other axes of the stacked `output` that have several entries."""
    shape = output.shape[1:]
    others = [axis for axis, size in enumerate(shape) if size > 1 and axis != task.axis % len(shape)]
    return [axis for axis in (task.axis, *others) if shape[axis] > 1]


def compute_accuracy(task: TaskSpec, output: np.ndarray, truth: np.ndarray) -> float:
    classes = task.definition.decode_truth(truth, output.shape[1:])
    return float(np.mean(task.definition.predict(output) == classes))


def fit_class_labels(task: TaskSpec, output: np.ndarray, truth: np.ndarray, labels: np.ndarray) -> TaskSpec | None:
    """Return `task` with the interpretation of the labels that FP32's predictions support, or None if none fits.

    Args:
        task: A classification or segmentation, with the default class axis and threshold.
        output: Stacked FP32 outputs.
        truth: The labels of those samples, as [samples, values].
        labels: The distinct label values of the data, ascending.
    """
    if not task.definition.predicts_classes:
        return None
    interpretations = [
        interpretation.replace(has_truth=True) for interpretation in _list_interpretations(task, output, truth, labels)
    ]
    if not interpretations:
        return None
    accuracies = [compute_accuracy(interpretation, output, truth) for interpretation in interpretations]
    best = int(np.argmax(accuracies))
    variance = sum(accuracy * (1 - accuracy) for accuracy in (accuracies[0], accuracies[best])) / truth.size
    is_supported = accuracies[best] - accuracies[0] > max(_MIN_ACCURACY_GAIN, 3 * math.sqrt(variance))
    return interpretations[best] if is_supported else interpretations[0]


def _list_interpretations(
    task: TaskSpec, output: np.ndarray, truth: np.ndarray, labels: np.ndarray
) -> Iterator[TaskSpec]:
    """Yield the tasks under which the labels fit `output`, the most conventional one first."""
    shape = output.shape[1:]
    size = math.prod(shape)
    are_integers = bool((labels == np.rint(labels)).all())
    if output.dtype.kind != "f":
        if are_integers and truth.shape[1] == size:
            yield task
        return
    if truth.shape[1] == size:
        yield from _list_one_hot_interpretations(task, output, truth, labels)
        yield from _list_binary_interpretations(task, output, labels)
        return
    for axis in list_class_axes(task, output) if are_integers else ():
        if truth.shape[1] == size // shape[axis]:
            yield from _list_numberings(task.replace(axis=axis), labels, shape[axis])


def _list_numberings(task: TaskSpec, labels: np.ndarray, class_count: int) -> Iterator[TaskSpec]:
    if class_count == 2 and labels.tolist() == [-1, 1]:
        yield task.replace(label_encoding="sign")
    # Only labels from 1 to the class count leave no doubt that the numbering starts at 1.
    if labels[0] == 1 and labels[-1] == class_count:
        yield task.replace(label_offset=1)
    yield task
    for offset in _LABEL_OFFSETS:
        if labels[0] >= offset and labels[-1] < class_count + offset:
            yield task.replace(label_offset=offset)


def _list_one_hot_interpretations(
    task: TaskSpec, output: np.ndarray, truth: np.ndarray, labels: np.ndarray
) -> Iterator[TaskSpec]:
    vectors = truth.reshape(output.shape)
    for axis in list_class_axes(task, output) if np.isin(labels, (0, 1)).all() else ():
        if (vectors.sum(axis % (output.ndim - 1) + 1) == 1).all():
            yield task.replace(axis=axis, label_encoding="one-hot")


def _list_binary_interpretations(task: TaskSpec, output: np.ndarray, labels: np.ndarray) -> Iterator[TaskSpec]:
    """Each output value is a single score with a label of its own, which takes a class axis of size 1."""
    shape = output.shape[1:]
    axis = next((axis for axis in (task.axis, *range(len(shape))) if shape[axis] == 1), None)
    values = set(labels.tolist())
    if axis is None:
        return
    if values <= {0, 1, *task.definition.ignored_labels}:
        task = task.replace(axis=axis)
    elif values == {-1, 1}:
        task = task.replace(axis=axis, label_encoding="sign")
    elif values == {1, 2} and not 1 <= np.median(output) <= 2:
        task = task.replace(axis=axis, label_offset=1)
    else:
        return
    for threshold in (task.threshold, *_THRESHOLDS):
        yield task.replace(threshold=threshold)
