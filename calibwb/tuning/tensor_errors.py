"""Estimate the output error that each 8-bit activation and weight causes, for mixed precision."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from calibwb.analysis.attribution import choose_sample_budget
from calibwb.analysis.error_jobs import SensitivityJob, SingleLayerAblationJob
from calibwb.analysis.job_results import AblationResult, SensitivityResult
from calibwb.analysis.session import QuantizationSession
from calibwb.graph.fusion import FusedLayer
from calibwb.graph.ir import Graph
from calibwb.metrics.accumulator import Accumulator
from calibwb.quantization.simulator import FakeQuantModel
from calibwb.samples.sample_store import Batch
from calibwb.tuning.candidate import Candidate
from calibwb.tuning.objective import TuningObjective

_MIN_SAMPLES = 8
_MAX_SAMPLES = 512
# The number of activation values over all samples of an estimate. A large tensor already averages over many values.
_MAX_VALUES = 2**27
_JOINT_ERRORS_KEY = "sum:joint"
# At half of every error, the derivatives of a quadratic loss sum to the loss.
_ERROR_FRACTION = 0.5


@dataclass(frozen=True)
class LayerErrors:
    """The mean output error from each layer's activation quantizer and from its weights, by layer index."""

    activations: np.ndarray
    weights: np.ndarray

    def average_with(self, other: "LayerErrors") -> "LayerErrors":
        """A negative share in `other`, of an error that cancels others, counts as 0."""
        return LayerErrors(
            (self.activations + other.activations.clip(0)) / 2, (self.weights + other.weights.clip(0)) / 2
        )

    def index_by_tensor(
        self, layers: Sequence[FusedLayer], layer_weights: Mapping[FusedLayer, list[str]]
    ) -> dict[str, float]:
        errors = {layer.output: float(error) for layer, error in zip(layers, self.activations, strict=True)}
        for layer, error in zip(layers, np.nan_to_num(self.weights), strict=True):
            for name in layer_weights.get(layer, ()):
                errors[name] = errors.get(name, 0) + float(error) / len(layer_weights[layer])
        return errors


def _choose_sample_count(session: QuantizationSession) -> int:
    """Both estimates draw from the validation split too, since it shows which ranges later data exceeds."""
    value_count = sum(session.graph.get_size(layer.output) for layer in session.layers)
    return min(max(_MAX_VALUES // max(value_count, 1), _MIN_SAMPLES), _MAX_SAMPLES)


def estimate_isolated_errors(candidate: Candidate) -> LayerErrors:
    """Return each error with the rest of the model in FP32. It is measured by ablation where no gradient arrives."""
    session = candidate.session
    simulation = candidate.build_simulation()
    probe_weights = session.calibrate_probe_weights()
    sample_indices = session.calibration.select_subset(_choose_sample_count(session))
    sensitivity = SensitivityResult(candidate.run_job(SensitivityJob(simulation, probe_weights), sample_indices))
    contributions = sensitivity.get_contributions().divide_by(len(sample_indices))
    errors = contributions.activations
    ablated_indices = [
        index
        for index in simulation.quantized_layer_indices
        if not np.isfinite(errors[index]) or (sensitivity.is_upstream_of_fallback(index) and not errors[index])
    ]
    if ablated_indices:
        activations_only = FakeQuantModel(simulation.reference, replace(simulation.plan, constants={}))
        job = SingleLayerAblationJob(activations_only, probe_weights, frozenset(ablated_indices))
        subset = session.calibration.select_subset(choose_sample_budget(session.graph).ablation)
        ablated_errors = AblationResult(candidate.run_job(job, subset)).get_errors() / len(subset)
        errors[ablated_indices] = ablated_errors[ablated_indices]
    return LayerErrors(errors, contributions.weights)


@dataclass
class _JointErrorJob:
    """Differentiate the output error by a factor on each quantizer's error, with all those errors present.

    This is the midpoint rule for integrated gradients along the path from the FP32 to the quantized model.
    """

    simulation: FakeQuantModel
    objective: TuningObjective
    title: str = "Attributing the joint error"
    gradients = True

    @property
    def graph(self) -> Graph:
        return self.simulation.reference.graph

    def measure(self, batch: Batch, accumulator: Accumulator) -> None:
        simulation = self.simulation
        executor = simulation.reference.executor
        with torch.no_grad():
            expected = executor.run_layers(executor.load_inputs(batch.inputs))
        factors = torch.full((2, len(executor.layers)), _ERROR_FRACTION, device=executor.device, requires_grad=True)
        quantized_indices = set(simulation.quantized_layer_indices)
        values = executor.load_inputs(batch.inputs)
        for index, layer in enumerate(executor.layers):
            outputs = executor.compute_layer(index, values)
            if index in quantized_indices:
                has_weights = simulation.changes_weights(layer)
                with torch.no_grad():
                    unrounded = simulation.executor.compute_layer(index, values) if has_weights else dict(outputs)
                for name in filter(self.graph.is_float, layer.outputs):
                    value = unrounded[name].detach()
                    if has_weights:
                        weight_error = (value - outputs[name].detach()).nan_to_num_(0, 0, 0)
                        outputs[name] = outputs[name] + factors[1, index] * weight_error
                    if name in simulation.quantizers:
                        rounding_error = (simulation.quantizers[name](value) - value).nan_to_num_(0, 0, 0)
                        outputs[name] = outputs[name] + factors[0, index] * rounding_error
            executor.store_outputs(index, values, outputs)
        actual = executor.get_outputs(values)
        loss = 0 * factors.sum()
        for name, weight in self.objective.compute_weights(expected).items():
            if actual[name].shape == expected[name].shape:
                loss = loss + (weight * (actual[name] - expected[name]).nan_to_num(0, 0, 0).square()).sum()
        (derivatives,) = torch.autograd.grad(loss, factors)
        accumulator.update(_JOINT_ERRORS_KEY, derivatives.nan_to_num(0, 0, 0).double().cpu().numpy())


def estimate_joint_errors(candidate: Candidate, with_weights: bool) -> LayerErrors:
    """Return each quantizer's share of the error of the whole quantized model, which includes their interactions.

    Unless `with_weights`, the weights stay FP32: the later passes remove most of their error.
    """
    session = candidate.session
    simulation = candidate.build_simulation()
    if not with_weights:
        simulation = FakeQuantModel(simulation.reference, replace(simulation.plan, constants={}))
    job = _JointErrorJob(simulation, candidate.build_objective())
    indices = session.calibration.select_subset(_choose_sample_count(session) // 2)
    accumulator = session.run_job(job, session.calibration, indices, f"{candidate.cache_key} {with_weights}")
    return LayerErrors(*accumulator[_JOINT_ERRORS_KEY] / len(indices))
