"""Find out why measured outputs are further from FP32 than the simulated ones."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import permutations

import numpy as np

from calibwb.approval.device_comparison import MARGIN_DB, Gap
from calibwb.common.formatting import format_shape
from calibwb.metrics.sqnr import compute_sqnr_db

# A hypothesis that reaches these SQNRs is accepted, however high the simulation's is.
_OUTPUT_MATCH_DB = 20
_INPUT_MATCH_DB = 10
_MAX_PERMUTED_RANK = 4


@dataclass(frozen=True)
class GapDiagnosis:
    """`cause` is a clause that starts in lower case, and `fix` applies to outputs that the user saved."""

    gap: Gap
    cause: str
    fix: str


def compute_centred_sqnr(expected: np.ndarray, actual: np.ndarray) -> float:
    """Return the SQNR of stacked samples, with the mean over the samples removed from the signal."""
    expected, actual = (np.nan_to_num(array.reshape(len(array), -1)).astype(np.float64) for array in (expected, actual))
    signal = expected - expected.mean(axis=0) if len(expected) > 1 else expected
    return compute_sqnr_db(np.square(signal).sum(), np.square(actual - expected).sum())


def generate_axis_permutations(stacked: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    """Yield a shape and `stacked` after each transpose, and its inverse, was mistaken for a reshape."""
    sizes = [size for size in stacked.shape[1:] if size > 1]
    if len(sizes) > _MAX_PERMUTED_RANK:
        return
    for order in list(permutations(range(len(sizes))))[1:]:
        permuted_sizes = [sizes[axis] for axis in order]
        shape = format_shape(permuted_sizes)
        yield shape, stacked.reshape(-1, *sizes).transpose(0, *np.add(order, 1)).reshape(stacked.shape)
        yield shape, stacked.reshape(-1, *permuted_sizes).transpose(0, *np.argsort(order) + 1).reshape(stacked.shape)


def diagnose_gap(
    fp32: np.ndarray,
    simulated: np.ndarray,
    measured: np.ndarray,
    nearest: np.ndarray,
    generate_misread_outputs: Callable[[], Iterator[tuple[str, np.ndarray]]],
) -> GapDiagnosis:
    """Test each hypothesis on one output of a few stacked samples.

    `nearest` holds the FP32 outputs, of any sample, that are nearest to `measured`. `generate_misread_outputs` yields
    a description and the FP32 outputs for each wrong input layout.
    """
    if (np.isfinite(fp32) & ~np.isfinite(measured)).any():
        cause = "the outputs hold NaN or infinite values where FP32's are finite."
        return GapDiagnosis("unknown", cause, "Check `dtype` for raw files, and look for a float16 overflow.")
    improved_db = compute_centred_sqnr(fp32, measured) + MARGIN_DB
    threshold_db = max(min(compute_centred_sqnr(fp32, simulated) - 2 * MARGIN_DB, _OUTPUT_MATCH_DB), improved_db)
    if compute_centred_sqnr(nearest, measured) > threshold_db:
        cause = "the outputs are correct, but belong to other samples."
        return GapDiagnosis("sample-order", cause, "Keep the inputs' file names, which hold the ids.")
    for shape, candidate in generate_axis_permutations(measured):
        if compute_centred_sqnr(fp32, candidate) > threshold_db:
            cause = f"the outputs are correct in another axis order, {shape}."
            return GapDiagnosis("output-layout", cause, "Save them in the runtime's shape, without a reshape.")
    columns = np.stack([np.nan_to_num(measured.ravel()), np.ones(measured.size)], axis=1).astype(np.float64)
    (gain, offset), *_ = np.linalg.lstsq(columns, np.nan_to_num(fp32.ravel()).astype(np.float64))
    if compute_centred_sqnr(fp32, gain * measured + offset) > threshold_db:
        cause = f"the outputs are correct after multiplying by {gain:.4g} and adding {offset:.4g}."
        return GapDiagnosis("scale", cause, "Check `scale` and `zero_point`. A runtime may state 1/scale.")
    for description, candidate in generate_misread_outputs():
        if compute_centred_sqnr(candidate, measured) > max(min(threshold_db, _INPUT_MATCH_DB), improved_db):
            cause = f"the model gives these outputs for inputs that are {description}."
            return GapDiagnosis("input-layout", cause, "Feed the inputs in the exported layout.")
    cause = "the outputs are far below the simulation, and no layout, order or scale explains it."
    fix = "Check the input scale and the compile settings. Per-layer dumps would show the first layer that differs."
    return GapDiagnosis("unknown", cause, fix)
