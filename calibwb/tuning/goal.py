"""The goal of a mixed-precision search, and the task's metrics on the validation split."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self
from weakref import WeakKeyDictionary

import numpy as np

from calibwb.analysis.session import QuantizationSession
from calibwb.common.errors import InputError, wrap_as_input_error
from calibwb.graph.ir import Arrays, Graph
from calibwb.metrics.accumulator import Accumulator
from calibwb.metrics.output_error import TaskMetricResult, compute_task_metrics
from calibwb.metrics.output_evaluator import OutputEvaluator
from calibwb.metrics.tasks import TaskSpec, get_metric_specs
from calibwb.quantization.plan import QuantizationPlan
from calibwb.quantization.simulator import FakeQuantModel
from calibwb.samples.sample_store import Batch
from calibwb.tuning.budget import parse_fraction
from calibwb.tuning.candidate import Candidate

logger = logging.getLogger(__name__)

# Without labels, top-1 accuracy against FP32's predictions is reported under another name.
_UNLABELLED_NAMES = {"top1": "agreement"}
_measured_metrics: WeakKeyDictionary[Candidate, list[TaskMetricResult]] = WeakKeyDictionary()


@dataclass(frozen=True)
class Goal:
    """A minimum SQNR in dB or, with `metric`, the maximum loss of that task metric in its `loss_unit`."""

    limit: float
    metric: str | None = None

    @classmethod
    def parse(cls, goal: str | float, task: TaskSpec) -> Self:
        """Parse 30 or "METRIC:1%". Raises InputError for anything else, or for a metric that `task` lacks."""
        advice = "Write an SQNR in dB, such as 30, or a task metric's largest loss, such as top1:0.5%."
        with wrap_as_input_error(f"`goal={goal!r}` is not understood", advice):
            metric, _, amount = str(goal).lower().rpartition(":")
            metric = metric.strip()
            limit = 100 * parse_fraction(amount) if metric else float(amount)
            if not math.isfinite(limit):
                raise ValueError("it is not finite")
            if metric and (limit < 0 or (limit >= 100 and "%" not in amount)):
                raise ValueError("the loss must be a percentage or a fraction, and not negative")
        if metric and metric not in task.definition.metrics:
            names = ", ".join(task.definition.metrics) or "none"
            raise InputError(
                f"`goal={goal!r}` names no metric of the study's task '{task.kind}', which has: {names}. "
                "Name one of them, or give an SQNR in dB."
            )
        return cls(limit, metric or None)

    def require_measurable(self, session: QuantizationSession) -> None:
        """Raise InputError unless the validation split gives a loss in `metric`."""
        if not self.metric:
            return
        unquantized = FakeQuantModel(session.build_reference(), QuantizationPlan())
        results = _compute_metrics(session, unquantized, "FP32")
        # A loss in percent of FP32's error is undefined where that error is 0.
        results = [item for item in results if item.fp32 or get_metric_specs()[item.name].is_fraction]
        if not self._find_result(results):
            names = ", ".join(item.name for item in results) or "no metric"
            raise InputError(
                f"`goal` names {self.metric}, but the validation split of the calibration samples gives a loss in: "
                f"{names}. Collect calibration samples with labels, name another metric, or give an SQNR in dB."
            )

    def is_reached(self, candidate: Candidate) -> bool:
        if not self.metric:
            return candidate.measure_validation_db() >= self.limit
        return self.measure_loss(candidate) <= self.limit + 1e-9

    def measure_loss(self, candidate: Candidate) -> float:
        """Return the loss in `metric` on the validation split, or infinity if the outputs give no finite value."""
        result = self._find_result(measure_validation_metrics(candidate))
        return get_metric_specs()[result.name].compute_loss(result.fp32, result.int8) if result else math.inf

    def describe_shortfall(self, candidate: Candidate) -> str:
        if not self.metric:
            validation_db = candidate.measure_validation_db()
            return f"The run reaches {validation_db:.1f} dB on validation data, short of the goal of {self.limit:g} dB."
        spec = get_metric_specs()[self.metric]
        return (
            f"The run loses {self.measure_loss(candidate):.2f} {spec.loss_unit} of {spec.title} on validation data, "
            f"more than the goal of {self.limit:g}."
        )

    def _find_result(self, results: Sequence[TaskMetricResult]) -> TaskMetricResult | None:
        by_name = {item.name: item for item in results}
        name = self.metric or ""
        return by_name.get(name) or by_name.get(_UNLABELLED_NAMES.get(name, name))


@dataclass
class _TaskMetricJob:
    simulation: FakeQuantModel
    task: TaskSpec
    cache_directory: Path | None
    title: str = "Scoring the task on the validation split"

    @property
    def graph(self) -> Graph:
        return self.simulation.reference.graph

    def measure(self, batch: Batch, accumulator: Accumulator, actual: Arrays | None = None) -> None:
        evaluator = OutputEvaluator(
            self.task,
            channel_axes={},
            groupings={},
            blocks=np.zeros(0, int),
            stored_indices=frozenset(),
            entries=dict(zip(batch.indices, batch.entries, strict=True)),
            cache_directory=self.cache_directory,
        )
        expected = self.simulation.reference.executor.run(batch.inputs)
        actual = actual or self.simulation.run(batch.inputs)
        evaluator.update(accumulator, batch.indices, expected, actual, batch.truths, batch.frames)


def measure_validation_metrics(candidate: Candidate) -> list[TaskMetricResult]:
    """Return the task's metrics on the validation split, the main one first. They are measured once."""
    if not candidate.session.task.definition.metrics:
        return []
    if candidate not in _measured_metrics:
        simulation = candidate.build_simulation()
        _measured_metrics[candidate] = _compute_metrics(candidate.session, simulation, candidate.cache_key)
    return _measured_metrics[candidate]


def _compute_metrics(
    session: QuantizationSession, simulation: FakeQuantModel, cache_key: str
) -> list[TaskMetricResult]:
    """FP32's predictions are the reference unless every validation sample has labels."""
    streams = session.validation_streams
    samples = streams.samples if streams else session.calibration
    indices = range(len(samples)) if streams else session.validation_indices
    has_truth = session.task.has_truth and all(samples.load([index]).truths[0] is not None for index in indices)
    task = session.task.replace(has_truth=has_truth)
    job = _TaskMetricJob(simulation, task, session.cache.directory if session.cache else None)
    if streams:
        accumulator = Accumulator()
        for batch in streams.run_batches(simulation, session.compute, job.title):
            job.measure(batch.frames, accumulator, batch.outputs)
    else:
        accumulator = session.run_job(job, samples, indices, cache_key)
    return compute_task_metrics(accumulator, task)
