"""The jobs that measure quantization error: cumulative, isolated, and each layer's contribution to the output."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from calibwb.analysis.job_results import (
    AblationResult,
    CumulativeErrorResult,
    ErrorContributions,
    SensitivityResult,
)
from calibwb.engine.executor import to_arrays
from calibwb.engine.kernel_builder import Values
from calibwb.graph import op_traits
from calibwb.graph.ir import Arrays, Graph
from calibwb.metrics.accumulator import Accumulator
from calibwb.metrics.output_evaluator import OutputEvaluator
from calibwb.quantization.planner import list_calibrated_tensors
from calibwb.quantization.simulator import FakeQuantModel, FloatModel
from calibwb.quantization.tensor_reducers import flatten_in_memory_order, reduce_per_channel
from calibwb.samples.sample_store import Batch

# In a tensor that stays float, larger magnitudes and NaN are masked positions, which are excluded from the signal.
_MAX_SIGNAL_MAGNITUDE = 1e8
# The error of a non-finite output whose FP32 value is finite.
_NON_FINITE_ERROR = 1e18


@dataclass
class _SimulationJob:
    simulation: FakeQuantModel
    probe_weights: dict[str, float]

    @property
    def graph(self) -> Graph:
        return self.simulation.reference.graph


@dataclass
class CumulativeErrorJob(_SimulationJob):
    """Run the FP32 and the quantized model in lockstep, recording each layer's error and the output scores."""

    evaluator: OutputEvaluator
    title: str = "Simulating INT8"

    @cached_property
    def calibrated_tensors(self) -> set[str]:
        return set(list_calibrated_tensors(self.graph, self.simulation.reference.layers))

    def measure(self, batch: Batch, accumulator: Accumulator, quantized_states: Arrays | None = None) -> None:
        reference = self.simulation.reference
        sums = torch.zeros(len(reference.layers), 5, device=reference.executor.device)

        def record_layer(index: int, expected: Values, actual: Values) -> None:
            layer = reference.layers[index]
            name = layer.output
            if name not in self.calibrated_tensors or layer.stage != "device":
                return
            if expected[name].shape != actual[name].shape:
                return
            x = flatten_in_memory_order(expected[name])
            error = flatten_in_memory_order(actual[name], expected[name]) - x
            if name in self.simulation.plan.floats:
                is_signal = x.abs() < _MAX_SIGNAL_MAGNITUDE
                x = x[is_signal]
                error = error[is_signal].nan_to_num(0, 0, 0)
            if x.numel():
                torch.stack([x.dot(x), x.dot(error), error.dot(error), *error.aminmax()], out=sums[index])

        expected, actual = self.simulation.run_lockstep(
            batch.inputs, after_quantization=record_layer, quantized_states=quantized_states
        )
        result = CumulativeErrorResult(accumulator)
        result.record_outputs(
            compute_output_energy(expected, self.probe_weights),
            compute_output_error(expected, actual, self.probe_weights),
        )
        signal, cross, noise, min_error, max_error = sums.cpu().numpy().T
        result.record_layers(signal, cross, noise, np.maximum(np.abs(min_error), np.abs(max_error)))
        self.evaluator.update(
            accumulator, batch.indices, to_arrays(expected), to_arrays(actual), batch.truths, batch.frames
        )


@dataclass
class SensitivityJob(_SimulationJob):
    """Run each quantized layer on FP32 inputs. With error `d` and gradient `g`, its output error is `(g . d)**2`."""

    title: str = "Attributing the error"
    gradients = True

    @cached_property
    def channel_axes(self) -> dict[str, int]:
        return op_traits.infer_channel_axes(self.graph)

    def measure(self, batch: Batch, accumulator: Accumulator) -> None:
        simulation = self.simulation
        executor = simulation.reference.executor
        result = SensitivityResult(accumulator)
        names = [name for index in simulation.quantized_layer_indices for name in executor.layers[index].outputs]
        values, tensors, gradients = compute_probe_gradients(simulation.reference, batch, names, self.probe_weights)
        # Per layer and sample, the first-order change of the output from all errors, from weights and from clipping.
        total, weights, clipping = torch.zeros(3, len(executor.layers), len(batch.indices), device=executor.device)
        clipped_counts, value_counts = np.zeros((2, len(executor.layers)))
        with torch.no_grad():
            for index in simulation.quantized_layer_indices:
                layer = executor.layers[index]
                layer_outputs = (
                    simulation.executor.compute_layer(index, values) if simulation.changes_weights(layer) else tensors
                )
                for name in filter(gradients.__contains__, layer.outputs):
                    expected = tensors[name]
                    unquantized = layer_outputs[name]
                    gradient = gradients.pop(name)
                    if not expected.numel():
                        # A tensor after NonMaxSuppression is empty for an image without detections.
                        continue
                    error = simulation.fake_quantize_activation(name, unquantized) - expected
                    total[index].add_(_compute_sample_dot_products(gradient, error))
                    if unquantized is not expected:
                        weights[index].add_(_compute_sample_dot_products(gradient, unquantized - expected))
                    clipping_error = self._compute_saturation_error(name, unquantized)
                    if clipping_error is not None:
                        clipping[index].add_(_compute_sample_dot_products(gradient, clipping_error))
                    if name == layer.output:
                        clipped_counts[index] = 0 if clipping_error is None else int(clipping_error.count_nonzero())
                        value_counts[index] = expected.numel()
                        self._record_tensor(result, name, expected, error)
        total, weights, clipping = (effect.double().cpu() for effect in (total, weights, clipping))
        effects = total, weights, total - weights - clipping, clipping
        contributions = ErrorContributions(*(effect.square().sum(1).numpy() for effect in effects))
        result.record_layers(contributions, clipped_counts, value_counts, self._find_layers_upstream_of_fallback())

    def _find_layers_upstream_of_fallback(self) -> list[bool]:
        reference = self.simulation.reference
        fallbacks = reference.executor.fallback_nodes & self.graph.find_upstream_nodes(reference.probes)
        inputs = (name for node in fallbacks if self.graph.is_float(node.output) for name in node.dependencies)
        upstream = self.graph.find_upstream_nodes(inputs)
        return [layer.nodes[-1] in upstream for layer in reference.layers]

    def _compute_saturation_error(self, name: str, x: Tensor) -> Tensor | None:
        """Return the error of values over half a scale outside the quantizer's bounds, or None if there are none."""
        encoding = self.simulation.plan.activations.get(name)
        if not encoding or not encoding.is_integer:
            return None
        scale, zero_point = encoding.broadcast_params(x.ndim - 1)
        min_integer, max_integer = encoding.limits
        low = scale * (min_integer - zero_point - 0.5)
        high = scale * (max_integer - zero_point + 0.5)
        if not encoding.is_per_tensor:
            return x.clamp(torch.from_numpy(low).to(x.device), torch.from_numpy(high).to(x.device)) - x
        minimum, maximum = flatten_in_memory_order(x).aminmax()
        if float(low) <= float(minimum) and float(maximum) <= float(high):
            return None
        return x.clamp(float(low), float(high)) - x

    def _record_tensor(self, result: SensitivityResult, name: str, expected: Tensor, error: Tensor) -> None:
        energies = [
            reduce_per_channel(x, self.channel_axes[name], torch.sum) for x in (expected.square(), error.square_())
        ]
        low, high = flatten_in_memory_order(expected).aminmax()
        result.record_tensor(name, np.array([x.cpu().numpy() for x in energies], np.float64), (float(low), float(high)))


@dataclass
class SingleLayerAblationJob(_SimulationJob):
    """Measure the output error with only one layer quantized, for each layer in `indices`."""

    indices: frozenset[int]
    title: str = "Ablating the most sensitive layers"

    def measure(self, batch: Batch, accumulator: Accumulator) -> None:
        simulation = self.simulation
        executor = simulation.reference.executor
        ablated_outputs = {}
        with torch.inference_mode():
            values = executor.load_inputs(batch.inputs)
            for index in range(len(executor.layers)):
                if index in self.indices:
                    ablated_values = dict(values)
                    layer_outputs = simulation.executor.compute_layer(index, ablated_values)
                    executor.store_outputs(
                        index, ablated_values, simulation.fake_quantize_outputs(index, layer_outputs)
                    )
                    ablated_outputs[index] = executor.run_layers(ablated_values, index + 1)
                executor.store_outputs(index, values, executor.compute_layer(index, values))
            errors = np.zeros(len(executor.layers))
            for index, outputs in ablated_outputs.items():
                errors[index] = compute_output_error(executor.get_outputs(values), outputs, self.probe_weights).sum()
        AblationResult(accumulator).record_errors(errors)


def compute_output_energy(outputs: Values, probe_weights: dict[str, float]) -> float:
    """Return the energy at the probes, in the units of `compute_output_error`."""
    zeros = {name: outputs[name] * 0 for name in probe_weights}
    return float(compute_output_error(outputs, zeros, probe_weights).sum())


def compute_output_error(expected: Values, actual: Values, probe_weights: Mapping[str, Tensor | float]) -> np.ndarray:
    """Return each sample's weighted squared error at the probes. An output of another shape counts as all zeros."""
    sample_errors = np.zeros(1)
    for name, weight in probe_weights.items():
        reference = torch.as_tensor(expected[name])
        output = torch.as_tensor(actual[name])
        if reference.shape == output.shape:
            error = torch.where(reference.isfinite(), output - reference, 0)
        else:
            error = reference
        error = error.nan_to_num(_NON_FINITE_ERROR, _NON_FINITE_ERROR, -_NON_FINITE_ERROR)
        squares = error.double().square_().mul_(weight)
        sample_errors = sample_errors + squares.reshape(len(error), -1).sum(1).cpu().numpy()
    return sample_errors


def compute_probe_gradients(
    reference: FloatModel,
    batch: Batch,
    names: list[str],
    probe_weights: dict[str, float],
    weigh_elements: Callable[[Values], Values] | None = None,
) -> tuple[Values, dict[str, Tensor], dict[str, Tensor]]:
    """Return all FP32 values, the tensors in `names`, and their gradients of a randomly signed sum of the probes.

    `weigh_elements` maps the outputs to elementwise weights that replace those of `probe_weights`.
    """
    executor = reference.executor
    requested = {name for name in names if reference.graph.is_float(name) and reference.graph.get_size(name)}
    tensors = {}

    def track_tensor(name: str, x: Any) -> Any:
        if name not in requested:
            return x
        # A view gives a separate gradient to a tensor that an op returns unchanged.
        tensors[name] = x.view_as(x) if x.requires_grad else x.detach().requires_grad_()
        return tensors[name]

    values = executor.load_inputs(batch.inputs)
    outputs = executor.run_layers(values, hook=track_tensor, keep=True)
    # Seeding by sample ID makes the signs independent of the batch size and order.
    generators = [np.random.default_rng([int(entry.id, 16), 0]) for entry in batch.entries]
    loss = torch.zeros((), requires_grad=True)
    for name, weight in (weigh_elements(outputs) if weigh_elements else probe_weights).items():
        bits = np.stack([generator.integers(0, 2, outputs[name].shape[1:], np.int8) for generator in generators])
        signs = torch.from_numpy(2 * bits - 1).to(executor.device)
        loss = loss + (outputs[name] * (signs * weight**0.5)).sum()
    gradients = torch.autograd.grad(loss, list(tensors.values()), materialize_grads=True) if tensors else ()
    return values, tensors, dict(zip(tensors, gradients, strict=True))


def _compute_sample_dot_products(a: Tensor, b: Tensor) -> Tensor:
    product = a * b
    return product.sum(list(range(1, product.ndim))) if product.ndim > 1 else product
