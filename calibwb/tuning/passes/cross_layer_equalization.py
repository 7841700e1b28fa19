"""Cross-layer equalization (Nagel et al., 2019): equalize a channel's weight range in producer and consumer."""

from collections.abc import Iterator

import numpy as np

from calibwb.quantization.qparams import compute_min_max
from calibwb.tuning.candidate import Candidate
from calibwb.tuning.channel_groups import PINNED, find_channel_groups
from calibwb.tuning.passes.channel_scaling import scale_constants

_ITERATION_COUNT = 3


def equalize_layers(candidate: Candidate) -> Iterator[Candidate]:
    """Scale each channel group by the square root of the ratio of its consumers' to its producers' weight range.

    This is tried only if some weights have one scale for all channels. Channel rescaling covers the others.
    """
    graph = candidate.graph
    encodings = candidate.build_plan().constants
    weights = (node.inputs[1] for node in graph.nodes if node.op in ("Conv", "Gemm", "MatMul"))
    if not any(name in encodings and encodings[name].is_8_bit and encodings[name].is_per_tensor for name in weights):
        return
    groups = find_channel_groups(graph, "scale")
    factors = np.ones(groups.count)
    for _ in range(_ITERATION_COUNT):
        constants = graph.constants | scale_constants(graph, groups, factors)
        producer_max = np.zeros(groups.count)
        consumer_max = np.zeros(groups.count)
        for layer in groups.layers:
            magnitudes = np.abs(constants[layer.weight])
            if magnitudes.ndim > 1:
                np.maximum.at(producer_max, layer.outputs, _compute_relative_max(magnitudes, layer.out_axis))
            if layer.inputs is not None:
                np.maximum.at(consumer_max, layer.inputs, _compute_relative_max(magnitudes, layer.in_axis))
        is_scaled = (producer_max > 0) & (consumer_max > 0)
        is_scaled[PINNED] = False
        factors[is_scaled] *= np.sqrt(consumer_max[is_scaled] / producer_max[is_scaled])
    detail = f"{np.count_nonzero(factors != 1)} channels"
    yield from candidate.rewrite_model(scale_constants(graph, groups, factors), detail)


def _compute_relative_max(magnitudes: np.ndarray, axis: int | None) -> np.ndarray:
    """Return the maximum of each slice along `axis`, as a fraction of the overall maximum."""
    _, maxima = compute_min_max(magnitudes, axis)
    return np.asarray(maxima / max(maxima.max(), 1e-30))
