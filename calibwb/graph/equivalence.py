"""The FP32 equivalence check: whether two computations of one model give the same outputs."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from calibwb.graph.ir import Arrays, Graph

# Each tolerance bounds the largest error of an output, relative to that output's largest magnitude.
# The same nodes in the same runtime, with a constant changed.
SAME_NODES_TOLERANCE = 1e-6
# One node, or an algebraic rewrite of a graph.
REWRITE_TOLERANCE = 1e-4
# A whole model in another runtime, or on real data after all rewrites.
MODEL_TOLERANCE = 1e-3
# A file that rounds to float16 between ops, against its float32 conversion.
FLOAT16_TOLERANCE = 2e-2


@dataclass(frozen=True)
class EquivalenceResult:
    """`error` is the largest relative error; it is infinite if shapes or non-finite positions differ."""

    error: float
    is_equivalent: bool


def check_equivalence(
    pairs: Iterable[tuple[Arrays, Arrays]], tolerance: float, source: Graph | None = None
) -> EquivalenceResult:
    """Compare `(expected, actual)` outputs, stopping at the first pair that exceeds `tolerance`.

    Args:
        pairs: The outputs by name for each sample. Only the names in `expected` are compared.
        tolerance: One of this module's tolerances.
        source: The result of `read_model`, if `expected` comes from running that file. A file that computes in
            float16 is held to `FLOAT16_TOLERANCE`.
    """
    if source and source.converted_from_float16:
        tolerance = max(tolerance, FLOAT16_TOLERANCE)
    error = 0.0
    for expected, actual in pairs:
        error = max(error, compute_max_relative_error(expected, actual))
        if error > tolerance:
            break
    return EquivalenceResult(error, error <= tolerance)


def compute_max_relative_error(expected: Arrays, actual: Arrays) -> float:
    """Return the largest error of any numeric output, relative to that output's largest finite magnitude."""
    max_error = 0.0
    for name, value in expected.items():
        if not isinstance(value, np.ndarray) or value.dtype == object:
            continue
        reference = value.astype(np.float64)
        candidate = np.asarray(actual[name], np.float64)
        finite = np.isfinite(reference)
        if reference.shape != candidate.shape or not np.array_equal(finite, np.isfinite(candidate)):
            return math.inf
        if finite.any():
            error = np.abs(reference[finite] - candidate[finite]).max()
            max_error = max(max_error, float(error / max(np.abs(reference[finite]).max(), 1e-12)))
    return max_error
