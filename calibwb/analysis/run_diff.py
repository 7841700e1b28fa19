"""Summarize runs, and compute the paired difference of two."""

import math

import numpy as np

from calibwb.analysis.scoring import get_holdout_blocks
from calibwb.common.record import FrozenModel
from calibwb.metrics.confidence_intervals import compute_ratio_interval, sum_by_block
from calibwb.metrics.output_error import OutputErrorMetrics, TaskMetricResult
from calibwb.metrics.scores import OutputScores
from calibwb.metrics.sqnr import compute_sqnr_db
from calibwb.study.schema import RunRecord
from calibwb.study.storage import StoredRun


class RunSummary(FrozenModel):
    name: str
    current: bool
    created: str
    target: str
    method: str
    quantizers: int
    wide: int
    outputs: list[OutputErrorMetrics]
    metrics: list[TaskMetricResult]


class SampleDelta(FrozenModel):
    index: int
    origin: str
    gain_db: float


class RunDiff(FrozenModel):
    """The second run's gain over the first. `samples` are sorted by ascending `gain_db`."""

    first: str
    second: str
    gain_db: float
    interval_db: tuple[float, float] | None
    blocks: int
    better: int
    worse: int
    samples: list[SampleDelta]


def summarize_run(run: RunRecord, current: str) -> RunSummary:
    shared_fields = run.model_dump(include={"name", "created", "quantizers", "wide", "outputs", "metrics"})
    return RunSummary(
        current=run.name == current,
        target=run.profile.name,
        method="tuned" if run.tuning else run.recipe.method,
        **shared_fields,
    )


def compute_run_diff(first: StoredRun, second: StoredRun) -> RunDiff:
    study = first.study
    first_errors, second_errors = (OutputScores(run.scores).get_probe_errors() for run in (first, second))
    first_sums, second_sums = sum_by_block(get_holdout_blocks(study), first_errors, second_errors)
    interval = compute_ratio_interval(first_sums, second_sums, lambda ratio: 10 * np.log10(ratio))
    deltas = [
        SampleDelta(
            index=index,
            origin=entry.origin,
            gain_db=0 if first_error == second_error else compute_sqnr_db(first_error, second_error),
        )
        for index, (entry, first_error, second_error) in enumerate(
            zip(study.holdout.entries, first_errors, second_errors, strict=True)
        )
    ]
    return RunDiff(
        first=first.record.name,
        second=second.record.name,
        gain_db=second.record.error_db - first.record.error_db,
        interval_db=(interval.low, interval.high) if math.isfinite(interval.low + interval.high) else None,
        blocks=interval.blocks,
        better=int((second_errors < first_errors).sum()),
        worse=int((second_errors > first_errors).sum()),
        samples=sorted(deltas, key=lambda delta: delta.gain_db),
    )
