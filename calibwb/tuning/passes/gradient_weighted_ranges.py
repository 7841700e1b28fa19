"""Choose each range for the least error at the model's output, not at the tensor."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from calibwb.graph.ir import Graph
from calibwb.metrics.accumulator import Accumulator
from calibwb.quantization.range_estimators import SaturationPenalty, estimate_mse_range
from calibwb.quantization.simulator import FloatModel
from calibwb.quantization.tensor_reducers import compute_histogram, compute_sample_means, flatten_in_memory_order
from calibwb.samples.sample_store import Batch
from calibwb.tuning.candidate import Candidate
from calibwb.tuning.objective import TuningObjective

# Saturation errors have one sign and so accumulate, and unseen data saturates more. The histogram shows neither.
_PENALTIES = (SaturationPenalty(), SaturationPenalty(1, 2), SaturationPenalty(4, 2), SaturationPenalty(16, 2))
_MAX_SAMPLES = 512
_COUNTS_KEY = "sum:weighted:"


@dataclass
class _GradientWeightedHistogramJob:
    """Each tensor's histogram, with every value weighted by its squared gradient."""

    reference: FloatModel
    names: list[str]
    objective: TuningObjective
    title: str = "Computing gradient-weighted histograms"
    gradients = True

    @property
    def graph(self) -> Graph:
        return self.reference.graph

    def measure(self, batch: Batch, accumulator: Accumulator) -> None:
        _, tensors, gradients = self.objective.compute_gradients(self.reference, batch, self.names)
        for name, tensor in tensors.items():
            squares = gradients.pop(name).square().nan_to_num(0, 0)
            # A few sensitive samples must not decide every range, so each is weighted by its RMS gradient.
            weights = flatten_in_memory_order(squares / compute_sample_means(squares).sqrt(), tensor)
            accumulator.update(_COUNTS_KEY + name, compute_histogram(flatten_in_memory_order(tensor.detach()), weights))

    @staticmethod
    def get_counts(accumulator: Accumulator, name: str) -> np.ndarray:
        return accumulator[_COUNTS_KEY + name]


def choose_ranges(candidate: Candidate) -> Iterator[Candidate]:
    """Yield one set of per-tensor 8-bit ranges for each saturation penalty."""
    session = candidate.session
    activations = candidate.build_plan().activations
    ties = candidate.find_ties(candidate.build_plan())
    names = [name for name in candidate.list_tunable_ranges() if name not in ties]
    job = _GradientWeightedHistogramJob(session.build_reference(), names, candidate.build_objective())
    accumulator = candidate.run_job(job, candidate.select_fit_indices(_MAX_SAMPLES))
    statistics = session.calibrate_fit()
    tensors = {name: replace(statistics.get_tensor(name), counts=job.get_counts(accumulator, name)) for name in names}
    for penalty in _PENALTIES:
        ranges = {
            name: estimate_mse_range(tensor, activations[name].symmetric, penalty)
            for name, tensor in tensors.items()
            if tensor.counts.any()
        }
        detail = f"saturation penalty {penalty.factor:g}, exponent {penalty.exponent}"
        yield replace(candidate, recipe=candidate.recipe.replace(ranges=ranges), detail=detail)
