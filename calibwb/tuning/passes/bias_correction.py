"""Bias correction: adjust each bias so that the quantized model has the FP32 model's channel means."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from calibwb.common import progress
from calibwb.engine.kernel_builder import Values
from calibwb.graph.fusion import get_bias_name, group_layers
from calibwb.graph.ir import Arrays
from calibwb.quantization.simulator import FakeQuantModel, FloatModel
from calibwb.quantization.tensor_reducers import compute_sample_means, reduce_per_channel
from calibwb.tuning.candidate import Candidate

# All samples form one batch, since each layer's correction depends on those upstream of it.
_MAX_RESIDENT_VALUES = 2**28
_MAX_SAMPLES = 256


def correct_biases(candidate: Candidate) -> Iterator[Candidate]:
    """Correct the biases in execution order, each for the error that remains after the earlier corrections."""
    cache_key = f"biases {candidate.cache_key}"
    if corrected := candidate.session.load_or_compute(cache_key, lambda: _compute_corrected_biases(candidate)):
        yield replace(candidate, adjusted=candidate.adjusted | corrected, detail=f"{len(corrected)} layers")


def _compute_corrected_biases(candidate: Candidate) -> Arrays:
    graph = candidate.graph
    # Unfused, so that a bias's effect is measured before the activation function.
    layers = group_layers(graph)
    biases = {layer.output: get_bias_name(graph, layer) for layer in layers if layer.stage == "device"}
    biases = {name: bias for name, bias in biases.items() if bias and len(graph.consumers[bias]) == 1}
    if not biases or any(graph.types[name].shape is None for name in graph.producers):
        return {}
    reference = replace(candidate.session.build_reference(), layers=layers)
    simulation = FakeQuantModel(reference, candidate.build_plan(), candidate.adjusted)
    values_per_sample = sum(map(graph.get_size, biases)) + 8 * max(map(graph.get_size, graph.producers))
    sample_count = min(max(_MAX_RESIDENT_VALUES // values_per_sample, 1), _MAX_SAMPLES)
    gradient_weights = _measure_gradient_weights(candidate, reference, list(biases), sample_count)
    inputs = candidate.session.calibration.load(candidate.select_fit_indices(sample_count)).inputs
    corrected = {}

    def correct_layer(index: int, expected: Values, actual: Values) -> None:
        progress.report_progress("Correcting biases", index + 1, len(layers))
        name = layers[index].output
        if name not in biases:
            return
        rank = len(graph.get_shape(name))
        axis = rank - 1 if layers[index].op == "Linear" else 1
        offset = _compute_offset(expected[name] - actual[name], torch.cat(gradient_weights.pop(name)).float(), axis)
        actual[name] += offset.reshape(-1, *[1] * (rank - 1 - axis))
        bias = biases[name]
        original = candidate.adjusted.get(bias, graph.constants[bias])
        corrected[bias] = original + offset.cpu().numpy().reshape(original.shape)

    simulation.run_lockstep(inputs, before_quantization=correct_layer)
    return corrected


def _compute_offset(error: Tensor, weights: Tensor, axis: int) -> Tensor:
    """Return each channel's weighted mean error, shrunk towards zero for channels with little total weight."""
    weighted_error = reduce_per_channel(weights * error, axis, torch.sum)
    total_weight = reduce_per_channel(weights, axis, torch.sum)
    return (weighted_error / (total_weight + 0.1 * total_weight.mean())).nan_to_num(0, 0, 0)


def _measure_gradient_weights(
    candidate: Candidate, reference: FloatModel, names: list[str], sample_count: int
) -> dict[str, list[Tensor]]:
    """Return each value's relative gradient, so that padding and values that a Relu zeroes have no weight."""
    gradient_weights = defaultdict(list)
    for batch in candidate.load_fit_batches(sample_count):
        _, _, gradients = candidate.build_objective().compute_gradients(reference, batch, names)
        for name, gradient in gradients.items():
            gradient_weights[name].append((gradient.abs() / compute_sample_means(gradient.abs())).bfloat16())
    return gradient_weights
