"""Gates on the loss in the task metric, and on integer outputs."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from calibwb.approval.evidence import Evidence
from calibwb.approval.gates.coverage import MetricCoverage
from calibwb.approval.gates.verdicts import GateResult, evaluate_interval
from calibwb.approval.policy import SignoffPolicy
from calibwb.common.errors import InputError, make_unknown_name_error
from calibwb.metrics.confidence_intervals import (
    ConfidenceInterval,
    compute_bootstrap_interval,
    compute_paired_proportion_interval,
    compute_ratio_interval,
    sum_by_block,
)
from calibwb.metrics.output_error import get_sample_metrics
from calibwb.metrics.scores import filter_finite_rows
from calibwb.metrics.tasks.registry import CUSTOM_METRIC, get_metric_specs
from calibwb.metrics.value_formatting import format_metric_value


@dataclass(frozen=True)
class GatedMetric:
    """A metric that a gate can use.

    Attributes:
        is_usable: Whether each held-out sample is distinct and has a value.
        compute_values: Returns FP32's and INT8's values on the samples of a Boolean mask.
        compute_interval: Returns the loss on the samples of a Boolean mask, in `unit`.
    """

    name: str
    title: str
    unit: str
    is_usable: np.ndarray
    compute_values: Callable[[np.ndarray], tuple[float, float]]
    compute_interval: Callable[[np.ndarray], ConfidenceInterval]


def select_metric(evidence: Evidence, policy: SignoffPolicy) -> GatedMetric | None:
    """Return the metric that `policy` names, or else the user's or the task's first one that the run has measured.

    Raises:
        InputError: If `policy.metric` cannot be gated in this run.
    """
    specs = get_metric_specs()
    measured = {metric.name: metric for metric in (*_list_sample_metrics(evidence), *_list_dataset_metrics(evidence))}
    names = [CUSTOM_METRIC, *evidence.task.definition.metrics]
    metrics = {metric.name: metric for metric in _list_user_metric(evidence, policy)}
    metrics |= {name: measured[name] for name in names if name in measured and specs[name].is_gated}
    if policy.metric and policy.metric not in metrics:
        if policy.metric not in specs:
            error = make_unknown_name_error("metric", policy.metric, metrics | specs)
            raise InputError(f"{error} To gate a metric of your own, score the run with it as `metric`.")
        raise InputError(
            f"The policy's metric '{policy.metric}' cannot be gated in this run. Available metrics: "
            f"{', '.join(metrics) or 'none'}."
        )
    return metrics[policy.metric] if policy.metric else next(iter(metrics.values()), None)


def _list_user_metric(evidence: Evidence, policy: SignoffPolicy) -> Iterator[GatedMetric]:
    user = evidence.output_scores.get_user_summary()
    if user is None:
        return
    if policy.max_slice_loss is not None and policy.metric in (None, user.name):
        raise InputError(
            f"The data-set metric '{user.name}' has no values per slice. Remove max_slice_loss from the policy, or "
            "name a built-in metric there."
        )
    low, high = user.bounds or (-math.inf, math.inf)
    interval = ConfidenceInterval(user.loss, low, high, user.block_count)
    values = user.fp32, user.int8
    yield GatedMetric(user.name, user.title, user.unit, evidence.is_distinct, lambda _: values, lambda _: interval)


def _list_sample_metrics(evidence: Evidence) -> Iterator[GatedMetric]:
    def compute_means(rows: np.ndarray, is_selected: np.ndarray) -> tuple[float, float]:
        fp32, int8 = filter_finite_rows(rows[is_selected]).mean(axis=0)
        return fp32, int8

    def compute_interval(name: str, rows: np.ndarray, is_selected: np.ndarray) -> ConfidenceInterval:
        fp32, int8 = filter_finite_rows(rows[is_selected]).T
        return compute_loss_interval(name, fp32, int8, evidence.blocks[is_selected], evidence.task.span is None)

    for name, rows in get_sample_metrics(evidence.output_scores, evidence.task).items():
        is_usable = evidence.is_distinct & np.isfinite(rows[:, 0])
        if is_usable.any():
            spec = get_metric_specs()[name]
            yield GatedMetric(
                name,
                spec.title,
                spec.loss_unit,
                is_usable,
                partial(compute_means, rows),
                partial(compute_interval, name, rows),
            )


def _list_dataset_metrics(evidence: Evidence) -> Iterator[GatedMetric]:
    definition = evidence.task.definition
    compute_metrics = definition.prepare_weighted_metrics(evidence.output_scores)
    if compute_metrics is None:
        return

    def compute_values(name: str, weights: np.ndarray) -> tuple[float, float]:
        return compute_metrics(weights.astype(np.float64)).get(name, (math.nan, math.nan))

    def compute_interval(name: str, is_selected: np.ndarray) -> ConfidenceInterval:
        return compute_bootstrap_interval(
            lambda weights: definition.metrics[name].compute_loss(*compute_values(name, weights)),
            is_selected,
            evidence.blocks,
            definition.bootstrap_replicates,
            100 * definition.get_metric_resolution(evidence.output_scores, name),
        )

    for name, values in compute_metrics(evidence.is_distinct.astype(np.float64)).items():
        if np.isfinite(values).all():
            spec = definition.metrics[name]
            yield GatedMetric(
                name,
                spec.title,
                spec.loss_unit,
                evidence.is_distinct,
                partial(compute_values, name),
                partial(compute_interval, name),
            )


def evaluate_metric_gates(evidence: Evidence, policy: SignoffPolicy, metric: GatedMetric) -> Iterator[GateResult]:
    is_usable = metric.is_usable
    title = f"Loss in {metric.title}"

    def evaluate_loss(gate_name: str, is_selected: np.ndarray, limit: float) -> GateResult:
        fp32, int8 = metric.compute_values(is_selected)
        note = f"FP32 {format_metric_value(metric.name, fp32)}, INT8 {format_metric_value(metric.name, int8)}"
        interval = metric.compute_interval(is_selected)
        result = evaluate_interval(gate_name, interval, metric.unit, limit, True, len(is_usable), note)
        if evidence.is_task_assumed and metric.name in evidence.task.definition.metrics and result.verdict != "pass":
            # The argmax of a regression or an embedding flips without harm, so only `task` can decide this gate.
            note += ". Classification is assumed: collect again and set `task` to classification, embedding or none"
            return result.replace(verdict="inconclusive", samples_needed=None, note=note)
        return result

    if policy.max_metric_loss is not None:
        yield evaluate_loss(title, is_usable, policy.max_metric_loss)
    if policy.max_slice_loss is None:
        return
    slice_names = np.array([_get_slice_name(evidence, index) for index in range(len(is_usable))])
    names, counts = np.unique(slice_names[is_usable], return_counts=True)
    slices = names[counts >= policy.min_slice_samples]
    if not any(slices):
        raise InputError(
            f"The policy gates slices, but no series or class has {policy.min_slice_samples} held-out samples. "
            "Increase `holdout`, or lower min_slice_samples."
        )
    for slice_name in slices:
        yield evaluate_loss(f"{title} for {slice_name}", is_usable & (slice_names == slice_name), policy.max_slice_loss)


def _get_slice_name(evidence: Evidence, index: int) -> str:
    """Return the series or the class of the held-out sample `index`, or "" if it has neither."""
    if evidence.task.span:
        return evidence.entries[index].group
    truth = evidence.load_truth(index) if evidence.task.definition.predicts_classes else None
    return f"class {truth.item():g}" if truth is not None and truth.size == 1 else ""


def compute_loss_interval(
    metric: str, fp32: np.ndarray, int8: np.ndarray, blocks: np.ndarray, are_independent: bool
) -> ConfidenceInterval:
    """Return the paired loss of `int8` against `fp32`, in points of a score or percent of an error."""
    spec = get_metric_specs()[metric]
    if spec.is_binary and are_independent and np.isin([fp32, int8], (0, 1)).all():
        value, low, high, count = compute_paired_proportion_interval(
            int((int8 < fp32).sum()), int((int8 > fp32).sum()), len(fp32)
        )
        return ConfidenceInterval(100 * value, 100 * low, 100 * high, count)
    losses = 100 * (fp32 - int8 if spec.is_score else int8 - fp32)
    return compute_ratio_interval(*sum_by_block(blocks, losses, np.ones(len(fp32)) if spec.is_fraction else fp32))


def evaluate_agreement_gates(
    evidence: Evidence, policy: SignoffPolicy, coverage: MetricCoverage
) -> Iterator[GateResult]:
    """Integer outputs have no SQNR, so those that no task metric covers must agree with FP32."""
    if policy.max_metric_loss is None:
        return
    task = evidence.task
    for name in evidence.outputs:
        agreement = evidence.output_scores.get_agreement(name)
        if agreement is None or name in coverage.masks or task.get_definition(name).predicts_classes:
            continue
        interval = compute_loss_interval(
            "agreement", np.ones(len(agreement)), agreement, evidence.blocks, task.span is None
        )
        gate_name = f"Values of {name} unlike FP32's"
        yield evaluate_interval(gate_name, interval, "points", policy.max_metric_loss, True, len(agreement))
