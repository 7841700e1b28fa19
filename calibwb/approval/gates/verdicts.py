"""The result of one gate, and how a measurement and a limit decide it."""

import math
from typing import Literal

import numpy as np

from calibwb.common.record import FrozenModel, Message
from calibwb.metrics.confidence_intervals import ConfidenceInterval

Verdict = Literal["pass", "fail", "inconclusive"]


class GateResult(FrozenModel):
    """The result for one limit. `low` and `high` bound `value` with 95% confidence, if there is an interval."""

    name: str
    verdict: Verdict
    value: float
    unit: str
    limit: float
    at_most: bool
    low: float | None = None
    high: float | None = None
    blocks: int | None = None
    samples_needed: int | None = None
    note: Message = ""


def evaluate_interval(
    name: str, interval: ConfidenceInterval, unit: str, limit: float, at_most: bool, sample_count: int, note: str = ""
) -> GateResult:
    """Pass only if the whole `interval` meets `limit`, and fail only if none of it does."""
    value, low, high, block_count = interval
    min_excess, max_excess = (low - limit, high - limit) if at_most else (limit - high, limit - low)
    is_bounded = math.isfinite(low + high)
    samples_needed = None
    verdict: Verdict
    if max_excess <= 0:
        verdict = "pass"
    elif min_excess > 0:
        verdict = "fail"
    else:
        verdict = "inconclusive"
        # An interval narrows with the root of the sample count. Fewer than three blocks give no interval.
        half_width = high - value if value <= limit else value - low
        ratio = min(half_width / max(abs(limit - value), 1e-9), 1000)
        factor = min(ratio**2, 1000) if is_bounded else max(4 / block_count, 2)
        samples_needed = math.ceil(sample_count * max(factor, 1.1) / 10) * 10
    return GateResult(
        name=name,
        verdict=verdict,
        value=float(np.nan_to_num(value)),
        unit=unit,
        limit=limit,
        at_most=at_most,
        low=low if is_bounded else None,
        high=high if is_bounded else None,
        blocks=block_count,
        samples_needed=samples_needed,
        note=note,
    )


def pass_on_estimate(result: GateResult) -> GateResult:
    """Pass a lowered limit in dB by the estimate. The margin replaces the interval, which one outlier can widen."""
    if result.value < result.limit:
        return result
    return result.replace(verdict="pass", low=None, high=None, samples_needed=None)


def evaluate_count(name: str, count: int, unit: str, failure_note: str, limit: int = 0) -> GateResult:
    """Fail, with `failure_note`, if `count` exceeds `limit`."""
    has_failed = count > limit
    return GateResult(
        name=name,
        verdict="fail" if has_failed else "pass",
        value=count,
        unit=unit,
        limit=limit,
        at_most=True,
        note=failure_note if has_failed else "",
    )
