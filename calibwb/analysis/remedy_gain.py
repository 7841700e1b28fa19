"""Measure, on calibration samples, the SQNR that variants of a simulation gain over it."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from calibwb.analysis.attribution import choose_sample_budget
from calibwb.analysis.closed_loop import ClosedLoop
from calibwb.analysis.error_jobs import compute_output_error
from calibwb.analysis.session import QuantizationSession
from calibwb.engine.executor import GraphExecutor
from calibwb.graph.ir import Graph
from calibwb.metrics.accumulator import Accumulator
from calibwb.metrics.sqnr import compute_sqnr_db
from calibwb.quantization.plan import QuantizationPlan
from calibwb.quantization.qparams import Encoding
from calibwb.quantization.simulator import FakeQuantModel
from calibwb.samples.sample_store import Batch
from calibwb.samples.stretches import assign_stretch_indices

logger = logging.getLogger(__name__)

MIN_GAIN_DB = 0.5
# Sampling stops at this standard error, at which 1 dB is over three standard errors.
_TARGET_STANDARD_ERROR_DB = 0.3
_MIN_SAMPLE_COUNT = 8
_TITLE = "Measuring remedies"


@dataclass(frozen=True)
class MeasuredGain:
    gain_db: float
    standard_error_db: float
    sample_count: int

    @property
    def is_conclusive(self) -> bool:
        """Whether the gain is precise, or so low that more samples would not raise it to `MIN_GAIN_DB`."""
        is_negligible = self.gain_db + 2 * self.standard_error_db < MIN_GAIN_DB
        return is_negligible or self.standard_error_db <= _TARGET_STANDARD_ERROR_DB


@dataclass(eq=False, kw_only=True)
class _VariantModel(FakeQuantModel):
    """Computes the layers at `changed_indices` itself, and all others with the weights and kernels of `base`."""

    base: FakeQuantModel
    changed_indices: frozenset[int]

    @cached_property
    def integer_executor(self) -> GraphExecutor:
        own_executor = FakeQuantModel(self.reference, self.plan, self.adjusted).integer_executor
        return self.base.integer_executor.replace_layers(own_executor, self.changed_indices)


def build_variant(base: FakeQuantModel, plan: QuantizationPlan) -> FakeQuantModel:
    """Return a model whose `run` simulates `plan`, and that holds only the weights in which it differs from `base`."""
    changed_indices = set()
    changed_inputs = set()
    for index, layer in enumerate(base.reference.layers):
        names = {name for node in layer.nodes for name in node.dependencies}
        if any(not _is_equal(_find_encoding(base.plan, name), _find_encoding(plan, name)) for name in names):
            changed_indices.add(index)
            changed_inputs |= names
    constants = {name: encoding for name, encoding in plan.constants.items() if name in changed_inputs}
    return _VariantModel(
        base.reference,
        replace(plan, constants=constants),
        base.adjusted,
        base=base,
        changed_indices=frozenset(changed_indices),
    )


def _find_encoding(plan: QuantizationPlan, name: str) -> Encoding | None:
    return plan.constants.get(name) or plan.get_encoding(name)


def _is_equal(first: Encoding | None, second: Encoding | None) -> bool:
    if first is None or second is None:
        return first is second
    is_same_format = (first.dtype, first.axis) == (second.dtype, second.axis)
    return is_same_format and np.array_equal(first.scale, second.scale) and np.array_equal(first.zero, second.zero)


@dataclass
class _SampleErrorJob:
    """Record each sample's output error in each of `models`, as rows of [samples, models]."""

    models: list[FakeQuantModel]
    probe_weights: dict[str, float]
    title: str = _TITLE

    @property
    def graph(self) -> Graph:
        return self.models[0].reference.graph

    def measure(self, batch: Batch, accumulator: Accumulator) -> None:
        expected = self.models[0].reference.executor.run(batch.inputs)
        errors = [compute_output_error(expected, model.run(batch.inputs), self.probe_weights) for model in self.models]
        accumulator.update("rows:index", batch.indices)
        accumulator.update("rows:errors", np.column_stack(errors))


def measure_gains(
    session: QuantizationSession, base: FakeQuantModel, variants: Sequence[FakeQuantModel], max_sample_count: int
) -> list[MeasuredGain]:
    """Return the gain of each of `variants` over `base`, on the same calibration samples.

    The sample count doubles, up to `max_sample_count`, for the variants whose gain is not yet conclusive. A tuned
    model is measured on the validation split, and a streaming model in closed loop on all validation stretches.
    """
    if session.validation_streams:
        base_errors = _measure_stretch_errors(session, session.validation_streams, base)
        frame_count = len(session.validation_streams.samples)
        return [
            _compute_gain(base_errors, _measure_stretch_errors(session, session.validation_streams, model), frame_count)
            for model in variants
        ]
    is_tuned = bool(base.adjusted) or session.is_rewritten
    among = session.validation_indices if is_tuned and session.validation_indices else None
    sample_count = max(choose_sample_budget(session.graph).ablation, _MIN_SAMPLE_COUNT)
    max_sample_count = max(max_sample_count, sample_count)
    measured: set[int] = set()
    errors = {model: np.zeros(0) for model in (base, *variants)}
    gains: dict[FakeQuantModel, MeasuredGain] = {}
    pending = list(variants)
    while pending and (indices := sorted(set(session.calibration.select_subset(sample_count, among)) - measured)):
        job = _SampleErrorJob([base, *pending], session.calibrate_probe_weights())
        rows = session.run_job(job, session.calibration, indices).get_rows("errors")
        for model, column in zip(job.models, rows.T, strict=True):
            errors[model] = np.concatenate([errors[model], column])
        measured.update(indices)
        gains |= {model: _compute_gain(errors[base], errors[model], len(measured)) for model in pending}
        pending = [model for model in pending if not gains[model].is_conclusive]
        logger.info("After %d calibration samples, %d remedies are inconclusive", len(measured), len(pending))
        sample_count = min(2 * sample_count, max_sample_count)
    return [gains[model] for model in variants]


def _measure_stretch_errors(session: QuantizationSession, streams: ClosedLoop, model: FakeQuantModel) -> np.ndarray:
    """Return the output error of `model` in each stretch of `streams`."""
    errors = np.zeros(len(streams.samples))
    for batch in streams.run_batches(model, session.compute, _TITLE):
        expected = session.build_reference().executor.run(batch.frames.inputs)
        errors[batch.frames.indices] = compute_output_error(expected, batch.outputs, session.calibrate_probe_weights())
    return np.bincount(assign_stretch_indices(streams.samples), errors)


def _compute_gain(before: np.ndarray, after: np.ndarray, sample_count: int) -> MeasuredGain:
    """Return the ratio of the paired errors `before` and `after` in dB, with its standard error by the delta method."""
    if not before.any():
        return MeasuredGain(0, 0, sample_count)
    deviations = before / before.mean() - after / after.mean() if after.any() else np.zeros(1)
    standard_error_db = 10 / math.log(10) * deviations.std() / math.sqrt(max(len(before) - 1, 1))
    return MeasuredGain(compute_sqnr_db(before.sum(), after.sum()), float(standard_error_db), sample_count)
