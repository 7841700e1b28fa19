"""Attribute the output error to layers: a first-order estimate for all, and an ablation where that is unreliable."""

import logging
from dataclasses import dataclass, replace

import numpy as np

from calibwb.analysis.error_jobs import SensitivityJob, SingleLayerAblationJob
from calibwb.analysis.job_results import AblationResult, ErrorContributions, SensitivityResult
from calibwb.analysis.session import QuantizationSession, SampleLoader
from calibwb.graph.cost_model import count_flops
from calibwb.graph.fusion import get_bias_name
from calibwb.graph.ir import Graph
from calibwb.quantization.simulator import FakeQuantModel

logger = logging.getLogger(__name__)

_WORST_LAYER_COUNT = 3
_LARGE_ABLATION_LAYER_COUNT = 100
_MAX_SENSITIVITY_SAMPLES = 128
_LARGE_MODEL_FLOPS = 1e9


@dataclass(frozen=True)
class SampleBudget:
    """The minimum sample counts for the sensitivity estimate and the ablation, and the count for histograms."""

    sensitivity: int
    ablation: int
    histogram: int


@dataclass(frozen=True)
class Attribution:
    """Each layer's mean contribution to the output error. Those at `ablated_indices` are measured, not estimated."""

    sensitivity: SensitivityResult
    contributions: ErrorContributions
    ablated_indices: set[int]


def choose_sample_budget(graph: Graph) -> SampleBudget:
    """Return fewer samples for a model of many FLOPs, whose large tensors already average over many values."""
    if sum(count_flops(graph, node) for node in graph.nodes) > _LARGE_MODEL_FLOPS:
        return SampleBudget(sensitivity=8, ablation=4, histogram=2)
    return SampleBudget(sensitivity=64, ablation=16, histogram=8)


def attribute_error(
    session: QuantizationSession,
    simulation: FakeQuantModel,
    samples: SampleLoader,
    sample_errors: np.ndarray,
    cache_key: str,
) -> Attribution:
    """Attribute the error on a fixed subset of `samples`. `sample_errors` has the output error of every sample."""
    budget = choose_sample_budget(session.graph)
    simulation = _remove_bias_corrections(simulation)
    probe_weights = session.calibrate_probe_weights()
    subset = samples.select_subset(min(max(len(samples) // 8, budget.sensitivity), _MAX_SENSITIVITY_SAMPLES))
    job = SensitivityJob(simulation, probe_weights)
    sensitivity = SensitivityResult(session.run_job(job, samples, subset, cache_key))

    matrix = sensitivity.get_contributions().to_matrix() / len(subset)
    unreliable = {
        index
        for index in simulation.quantized_layer_indices
        if sensitivity.is_upstream_of_fallback(index) or not np.isfinite(matrix[index]).all()
    }
    estimates = ErrorContributions.from_matrix(np.nan_to_num(matrix, posinf=0))
    worst = np.argsort(-estimates.total)[:_WORST_LAYER_COUNT]
    ablated = unreliable | {int(index) for index in worst if estimates.total[index]}
    if len(unreliable) < _LARGE_ABLATION_LAYER_COUNT:
        ablation_subset = samples.select_subset(max(len(subset) // 4, budget.ablation))
    else:
        ablation_subset = samples.select_subset(budget.histogram)
    logger.info(
        "Estimated sensitivity on %d samples; ablating %d layers (%d without a reliable gradient) on %d samples",
        len(subset),
        len(ablated),
        len(unreliable),
        len(ablation_subset),
    )
    ablation = SingleLayerAblationJob(simulation, probe_weights, frozenset(ablated))
    accumulator = session.run_job(ablation, samples, ablation_subset, f"{cache_key} {sorted(ablated)}")
    errors = AblationResult(accumulator).get_errors() / len(ablation_subset)
    # A sample's magnitude of error is common to all layers, so rescale from `ablation_subset` to `subset`.
    if sample_errors[ablation_subset].any():
        errors = errors * (sample_errors[subset].mean() / sample_errors[ablation_subset].mean())
    return Attribution(sensitivity, estimates.replace_totals({index: errors[index] for index in ablated}), ablated)


def _remove_bias_corrections(simulation: FakeQuantModel) -> FakeQuantModel:
    """Drop the corrected biases: they cancel upstream errors, so on FP32 inputs they would count as errors."""
    biases = {get_bias_name(simulation.reference.graph, layer) for layer in simulation.reference.layers}
    weights = {name: array for name, array in simulation.adjusted.items() if name not in biases}
    return simulation if len(weights) == len(simulation.adjusted) else replace(simulation, adjusted=weights)
