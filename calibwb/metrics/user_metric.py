"""Score a user's metric: a function of one sample, or an object that computes a metric of the whole data set."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, cast

import numpy as np

from calibwb.common.errors import InputError, wrap_as_input_error
from calibwb.graph.ir import Arrays
from calibwb.metrics.confidence_intervals import compute_bootstrap_interval
from calibwb.metrics.scores import OutputScores, UserMetricSummary
from calibwb.metrics.tasks.base import DatasetMetric, UserMetric
from calibwb.metrics.tasks.registry import CUSTOM_METRIC, get_metric_specs

_REPLICATE_COUNT = 200
_STATISTICS_NAMES = ("user-fp32", "user-int8")
_DATASET_METRIC_FIX = (
    "A data-set metric has a name, compute_statistics(outputs, truth, fp32_outputs), which returns rows of equally "
    "many numbers, and compute_value(rows), which returns a number."
)


def _wrap_errors(step: str) -> AbstractContextManager[None]:
    return wrap_as_input_error(f"The metric failed in {step}", _DATASET_METRIC_FIX)


def prepare_user_metric(metric: UserMetric, outputs: Sequence[str]) -> UserMetric:
    """Return `metric`, or an instance if it is a class.

    Raises:
        InputError: If a data-set metric is incomplete, has a built-in name, or lists an output not in `outputs`.
    """
    instance: Any = metric
    if isinstance(metric, type):
        with _wrap_errors("its constructor"):
            instance = metric()
    if not isinstance(instance, DatasetMetric):
        if callable(instance):
            return cast(UserMetric, instance)
        raise InputError(f"`metric` is neither a function nor a data-set metric. {_DATASET_METRIC_FIX}")
    if not isinstance(instance.name, str) or not instance.name or instance.name in get_metric_specs():
        raise InputError(f"The metric's name {instance.name!r} is built in, or is not text. Give it another name.")
    covered = getattr(instance, "outputs", ())
    if not isinstance(covered, list | tuple) or any(name not in outputs for name in covered):
        raise InputError(f"The metric's outputs are {covered!r}. Give a list of names from {list(outputs)!r}.")
    return instance


def score_user_metric(
    metric: UserMetric,
    scores: OutputScores,
    indices: np.ndarray,
    reference: Arrays,
    actual: Arrays,
    truths: Sequence[np.ndarray | None],
) -> None:
    """Add the values or the statistics of `metric` for FP32's outputs `reference` and INT8's outputs `actual`."""

    def call_per_sample(function: Callable[..., Any], outputs: Arrays) -> Iterator[Any]:
        for row, truth in enumerate(truths):
            yield function(_select_sample(outputs, row), truth, _select_sample(reference, row))

    if isinstance(metric, DatasetMetric):
        for name, outputs in zip(_STATISTICS_NAMES, (reference, actual), strict=True):
            with _wrap_errors("compute_statistics"):
                for index, result in zip(indices, call_per_sample(metric.compute_statistics, outputs), strict=True):
                    rows = np.atleast_2d(np.asarray(result, np.float64))
                    if rows.size:
                        scores.add_statistics(name, index[None], [rows])
        return
    fix = "It takes (outputs, truth, fp32_outputs) and returns a number."
    with wrap_as_input_error("The metric function failed", fix):
        fp32, int8 = (list(map(float, call_per_sample(metric, outputs))) for outputs in (reference, actual))
    scores.add_metric(CUSTOM_METRIC, np.array(fp32), np.array(int8))


def _select_sample(arrays: Arrays, row: int) -> Arrays:
    return {name: array[row] for name, array in arrays.items()}


def summarize_dataset_metric(
    metric: DatasetMetric, scores: OutputScores, is_distinct: np.ndarray, blocks: np.ndarray
) -> UserMetricSummary:
    """Return the values of `metric` and the interval of its loss, so that sign-off need not run the user's code."""
    fp32_statistics, int8_statistics = map(scores.get_statistics, _STATISTICS_NAMES)
    if fp32_statistics is None:
        raise InputError(f"The metric '{metric.name}' returned no rows for FP32's outputs. {_DATASET_METRIC_FIX}")
    is_score = bool(getattr(metric, "higher_is_better", True))
    is_fraction = bool(getattr(metric, "is_fraction", is_score))

    def compute_values(weights: np.ndarray) -> list[float]:
        return [
            float(metric.compute_value(statistics.repeat_rows(weights) if statistics else fp32_statistics.rows[:0]))
            for statistics in (fp32_statistics, int8_statistics)
        ]

    def compute_loss(weights: np.ndarray) -> float:
        try:
            fp32, int8 = compute_values(weights)
        except (ArithmeticError, ValueError):
            # A resample may lack a class, for example, where the metric is undefined.
            return math.nan
        return 100 * (fp32 - int8 if is_score else int8 - fp32) / (1 if is_fraction else max(abs(fp32), 1e-30))

    weights = is_distinct.astype(np.float64)
    with _wrap_errors("compute_value"), np.errstate(all="ignore"):
        fp32, int8 = compute_values(weights)
        if not math.isfinite(fp32 + int8):
            raise ValueError(f"it returned {fp32} for FP32 and {int8} for INT8")
        loss = compute_bootstrap_interval(compute_loss, weights, blocks, _REPLICATE_COUNT)
    is_bounded = math.isfinite(loss.low + loss.high)
    return UserMetricSummary(
        name=metric.name,
        title=str(getattr(metric, "title", metric.name)),
        fp32=fp32,
        int8=int8,
        loss=loss.value,
        bounds=(loss.low, loss.high) if is_bounded else None,
        block_count=loss.blocks,
        unit="points" if is_fraction else "%",
        outputs=list(getattr(metric, "outputs", ())),
    )
