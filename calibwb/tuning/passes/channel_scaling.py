"""Scale low-magnitude channels up to fill the per-tensor range, and fold the inverse into the consumers' weights."""

from collections.abc import Iterator

import numpy as np

from calibwb.graph.ir import Arrays, Graph
from calibwb.graph.passes.canonicalize import reshape_for_broadcast
from calibwb.quantization.calibration import CalibrationJob
from calibwb.quantization.statistics import CalibrationStatistics
from calibwb.tuning.candidate import Candidate
from calibwb.tuning.channel_groups import PINNED, ChannelGroups, WeightedLayerChannels, find_channel_groups
from calibwb.tuning.optimized_scaling import optimize_factors

_MAX_FACTOR = 16
# The exponents that are tried: 0 leaves a channel unchanged, and 1 scales it to the tensor's maximum.
_STRENGTHS = (0, 0.25, 0.5, 0.75, 1)
# The assumed ratio of a channel's largest magnitude to its root mean square.
_CREST_FACTOR = 5


def rescale_channels(candidate: Candidate) -> Iterator[Candidate]:
    """Yield the model with cautious factors, and with those of the noise model.

    The latter gain more where channels are dense. Sparse channels, which few samples excite, can mislead them.
    """
    graph = candidate.graph
    groups = find_channel_groups(graph, "scale")
    if not any(layer.inputs is not None and (layer.inputs != PINNED).any() for layer in groups.layers):
        return
    for title, compute_factors in (("cautious", _choose_cautious_factors), ("optimized", optimize_factors)):
        factors = compute_factors(candidate, groups)
        detail = f"{np.count_nonzero(factors != 1)} channels, {title} factors"
        yield from candidate.rewrite_model(scale_constants(graph, groups, factors), detail)


def _choose_cautious_factors(candidate: Candidate, groups: ChannelGroups) -> np.ndarray:
    """Scale each group up, within its headroom, with the strength that minimizes its consumers' estimated noise."""
    graph = candidate.graph
    relative_max = _measure_relative_max(candidate, groups)
    noise = np.zeros((len(_STRENGTHS), groups.count))
    for layer in groups.layers:
        if layer.inputs is not None:
            input_max = relative_max[layer.inputs]
            layer_noise = np.array([_estimate_noise(graph, layer, input_max, strength) for strength in _STRENGTHS])
            noise[:, layer.inputs] += (layer_noise / max(layer_noise[0], 1e-30))[:, None]
    return _compute_factors(relative_max, np.array(_STRENGTHS)[noise.argmin(axis=0)])


def scale_constants(graph: Graph, groups: ChannelGroups, factors: np.ndarray) -> Arrays:
    """Return the constants that multiply each channel by `factors[label]` and leave the graph's outputs unchanged."""
    changed = {}
    for layer in groups.layers:
        weight = graph.constants[layer.weight]
        output_factors = factors[layer.outputs]
        weight_factors = reshape_for_broadcast(output_factors, layer.out_axis, weight.ndim)
        if layer.inputs is not None:
            input_factors = reshape_for_broadcast(factors[layer.inputs], layer.in_axis or 0, weight.ndim)
            weight_factors = weight_factors / input_factors
        if (weight_factors != 1).any() or (output_factors != 1).any():
            changed[layer.weight] = weight * weight_factors.astype(np.float32)
            if layer.bias:
                bias = graph.constants[layer.bias]
                changed[layer.bias] = (bias * output_factors.reshape(bias.shape)).astype(np.float32)
    return changed


def _measure_relative_max(candidate: Candidate, groups: ChannelGroups) -> np.ndarray:
    """Return each group's largest magnitude as a fraction of its tensors', with a margin for unseen data."""
    session = candidate.session
    half_indices = candidate.select_fit_indices(len(session.fit_indices) // 2)
    half_statistics = CalibrationStatistics(candidate.run_job(CalibrationJob(session.build_reference()), half_indices))
    statistics = session.calibrate_fit()
    relative_max = np.zeros(groups.count)
    for name in filter(statistics.has_tensor, groups.tensors):
        abs_max = statistics.get_tensor(name).channel_abs_max
        half_abs_max = half_statistics.get_tensor(name).channel_abs_max
        if np.isfinite(abs_max).all() and abs_max.any():
            # The margin is the largest growth of a low-magnitude channel from half of the samples to all.
            margin = (abs_max - half_abs_max)[half_abs_max < abs_max.max() / 2].max(initial=0)
            np.maximum.at(relative_max, groups.tensors[name], np.minimum((abs_max + margin) / abs_max.max(), 1))
    relative_max[relative_max == 0] = 1
    relative_max[PINNED] = 1
    return relative_max


def _compute_factors(relative_max: np.ndarray, strength: float | np.ndarray) -> np.ndarray:
    return np.minimum(relative_max**-strength, _MAX_FACTOR)


def _estimate_noise(graph: Graph, layer: WeightedLayerChannels, input_max: np.ndarray, strength: float) -> float:
    """Return the relative output noise from quantizing the layer's input and weights, after rescaling the input."""
    factors = _compute_factors(input_max, strength)
    weight = np.abs(graph.constants[layer.weight])
    is_depthwise = layer.in_axis == layer.out_axis
    if is_depthwise:
        return float(np.sum(weight.reshape(len(weight), -1) ** 2 / factors[:, None] ** 2))
    weight = np.moveaxis(weight, (layer.out_axis, layer.in_axis or 0), (0, 1))
    weight = weight.reshape(len(layer.outputs), len(factors), -1) / factors[:, None].astype(np.float32)
    scaled_max = input_max * factors
    input_noise = scaled_max.max() ** 2 * np.sum(weight**2)
    input_energy = weight.shape[2] * np.sum((scaled_max / _CREST_FACTOR) ** 2)
    return float(input_noise + input_energy * np.sum(weight.max(axis=(1, 2)) ** 2))
