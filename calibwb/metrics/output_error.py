"""Summarize `OutputScores` as one error record an output and one result a metric."""

from collections.abc import Sequence

import numpy as np

from calibwb.common.record import FrozenModel
from calibwb.metrics.accumulator import Accumulator
from calibwb.metrics.scores import OutputScores, filter_finite_rows
from calibwb.metrics.sqnr import MAX_SQNR_DB, compute_sqnr_db
from calibwb.metrics.tasks.registry import CUSTOM_METRIC, TaskSpec, get_metric_specs


class OutputErrorMetrics(FrozenModel):
    """One output against FP32. An integer output has `agreement`, the fraction of equal values, and no SQNR."""

    name: str
    sqnr_db: float | None = None
    centred_db: float | None = None
    worst_channel_db: float | None = None
    worst_channel: int | None = None
    cosine: float | None = None
    max_error: float | None = None
    agreement: float | None = None


class TaskMetricResult(FrozenModel):
    """A task metric on the held-out samples."""

    name: str
    title: str
    fp32: float
    int8: float


def get_signal_and_noise(scores: OutputScores, task: TaskSpec, output: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the centred signal and the noise of `output`, each as [blocks, channels]."""
    sums = scores.get_channel_sums(output)
    if task.get_definition(output).is_centred_per_sample(sums):
        return sums.within_sample, sums.noise
    return sums.centred_signal, sums.noise


def get_sample_signal_and_noise(scores: OutputScores, task: TaskSpec, output: str) -> tuple[np.ndarray, np.ndarray]:
    """Return each sample's centred signal (the average one, unless the task centres per sample) and noise."""
    sums = scores.get_channel_sums(output)
    noise = scores.get_sample_noise(output)
    if task.get_definition(output).is_centred_per_sample(sums):
        return scores.get_within_sample_energy(output), noise
    return np.full(len(noise), sums.centred_signal.sum() / len(noise)), noise


def compute_output_errors(accumulator: Accumulator, task: TaskSpec, names: Sequence[str]) -> list[OutputErrorMetrics]:
    return [_summarize_output(OutputScores(accumulator), task, name) for name in names]


def _summarize_output(scores: OutputScores, task: TaskSpec, name: str) -> OutputErrorMetrics:
    if not scores.has_float_errors(name):
        agreement = scores.get_agreement(name)
        return OutputErrorMetrics(name=name, agreement=None if agreement is None else float(agreement.mean()))
    signal, noise = (blocks.sum(axis=0) for blocks in get_signal_and_noise(scores, task, name))
    energy = scores.get_channel_sums(name).energy.sum()
    channel_db = [compute_sqnr_db(*pair) if pair[0] else MAX_SQNR_DB for pair in zip(signal, noise, strict=True)]
    return OutputErrorMetrics(
        name=name,
        sqnr_db=compute_sqnr_db(energy, noise.sum()),
        centred_db=compute_sqnr_db(signal.sum(), noise.sum()),
        worst_channel_db=min(channel_db),
        worst_channel=int(np.argmin(channel_db)),
        cosine=compute_cosine(energy, scores.get_cross_product(name), noise.sum()),
        max_error=scores.get_max_error(name),
    )


def compute_cosine(signal: float, cross: float, noise: float) -> float:
    """Return the cosine of x and x + d, from the sums of x*x, x*d and d*d."""
    norms = (signal * max(signal + 2 * cross + noise, 0)) ** 0.5
    return float(min(max((signal + cross) / norms, -1), 1)) if norms else float(noise == 0)


def get_sample_metrics(scores: OutputScores, task: TaskSpec) -> dict[str, np.ndarray]:
    """Return the [samples, 2] rows of each metric that has a value per sample, the main metric first."""
    names = [CUSTOM_METRIC, *task.definition.metrics]
    return {name: rows for name in names if (rows := scores.get_metric(name)) is not None}


def compute_task_metrics(accumulator: Accumulator, task: TaskSpec) -> list[TaskMetricResult]:
    """Return the task's metrics, the main one first."""
    scores = OutputScores(accumulator)
    finite_rows = {name: filter_finite_rows(rows) for name, rows in get_sample_metrics(scores, task).items()}
    values = {name: rows.mean(axis=0) for name, rows in finite_rows.items() if len(rows)}
    values |= task.definition.compute_dataset_metrics(scores)
    results = [
        TaskMetricResult(name=name, title=get_metric_specs()[name].title, fp32=fp32, int8=int8)
        for name, (fp32, int8) in values.items()
    ]
    if user := scores.get_user_summary():
        results.insert(0, TaskMetricResult(name=user.name, title=user.title, fp32=user.fp32, int8=user.int8))
    return results
