"""Estimate the SQNR that a change of a run's recipe would gain, from the stored run alone."""

from collections.abc import Collection, Sequence

import numpy as np

from calibwb.metrics.sqnr import estimate_gain_db
from calibwb.quantization.dtypes import get_dtype
from calibwb.quantization.range_estimators import RANGE_ESTIMATORS, compute_squared_error
from calibwb.quantization.recipe import LayerOverride
from calibwb.quantization.statistics import CalibrationStatistics
from calibwb.study.schema import LayerErrorMetrics
from calibwb.study.storage import StoredRun

# A run keeps the calibration histograms of this many of its worst layers.
MAX_ESTIMATED_LAYERS = 24


def estimate_change_gain_db(run: StoredRun, overrides: Sequence[LayerOverride], method: str | None) -> float:
    """Return the gain from raising the layers that `overrides` name, and from the range `method` for the others.

    If the overrides are a remedy of `run`, this is the gain that the remedy promises.
    """
    record = run.record
    for diagnosis in record.diagnoses:
        if overrides and not method and list(overrides) == list(map(LayerOverride.from_text, diagnosis.overrides)):
            return diagnosis.expected_gain_db
    raised = {override.layers: override for override in overrides}
    removed = sum(
        _estimate_override_reduction(layer, raised[layer.name]) for layer in record.layers if layer.name in raised
    )
    if method:
        removed += _estimate_method_reduction(run, method, skip=raised)
    return estimate_gain_db(removed, record.explained)


def _estimate_override_reduction(layer: LayerErrorMetrics, override: LayerOverride) -> float:
    if override.precision == "float":
        return layer.share
    if override.weight_bits:
        return layer.share * layer.sources["weights"]
    return _get_8_bit_activation_share(layer) if override.precision == 16 else 0


def _get_8_bit_activation_share(layer: LayerErrorMetrics) -> float:
    is_8_bit = layer.range is not None and get_dtype(layer.precision).is_8_bit
    return layer.share * (1 - layer.sources["weights"]) if is_8_bit else 0


def _estimate_method_reduction(run: StoredRun, method: str, skip: Collection[str]) -> float:
    """Return the fraction that `method` removes, if a layer's share is proportional to its histogram's error."""
    removed = 0.0
    for layer in run.record.layers[:MAX_ESTIMATED_LAYERS]:
        statistics = CalibrationStatistics(run.load_layer_details(layer.tensor))
        if layer.name in skip or not layer.range or not statistics.has_tensor(layer.tensor):
            continue
        tensor = statistics.get_tensor(layer.tensor)
        symmetric = run.plan.activations[layer.tensor].symmetric
        low, high = RANGE_ESTIMATORS[method](tensor, symmetric, run.record.recipe.percentile)
        proposed = (min(low, -high), max(-low, high)) if symmetric else (min(low, 0), max(high, 0))
        lows, highs = np.transpose([proposed, layer.range])
        proposed_error, current_error = compute_squared_error(tensor, lows, highs, symmetric=False)
        removed += _get_8_bit_activation_share(layer) * float(1 - proposed_error / (current_error or 1))
    return removed
