"""Rotate a residual stream, which spreads its outlier channels over all channels.

A rotation that preserves the all-ones vector changes neither a token's mean nor its L2 norm, so it commutes with
LayerNorm and RMSNorm once their gains are folded into their consumers.
"""

import math
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from calibwb.graph.ir import Arrays, Graph
from calibwb.graph.passes.canonicalize import reshape_for_broadcast
from calibwb.graph.shape_nodes import append_folded_products, find_shape_dependent_constants
from calibwb.quantization.statistics import CalibrationStatistics
from calibwb.tuning.candidate import Candidate
from calibwb.tuning.layer_copies import describe_added_cost
from calibwb.tuning.passes.rotation_adapters import insert_adapters
from calibwb.tuning.residual_streams import ConstantUpdate, ResidualStream, find_rotatable_streams

_MAX_OUTLIER_COUNT = 8
# A dense rotation takes cubic time in its width. A block of this width already divides an outlier by 45.
_MAX_BLOCK_WIDTH = 2048


def rotate_streams(candidate: Candidate) -> Iterator[Candidate]:
    """Rotate every stream that needs no added layer."""
    streams = list(find_rotatable_streams(candidate.graph))
    if streams:
        rotated = _rotate_graph(candidate.graph, streams, candidate.session.calibrate_fit())
        yield from candidate.rewrite_model({}, f"{len(streams)} stream(s)", rotated)


def rotate_with_adapters(candidate: Candidate) -> Iterator[Candidate]:
    """Rotate the streams that need a dense layer added after their normalizations."""
    graph, adapters = insert_adapters(candidate.graph)
    streams = _find_adapted_streams(graph, adapters.values())
    # Only a residual sum justifies an added layer. The input of its norm is then rotated too, at no cost.
    residual_streams = (stream for stream in streams if len(stream.tensors) > 1)
    updated = {update.name for stream in residual_streams for update in stream.updates}
    required = {name for name, weight in adapters.items() if weight in updated}
    if not required:
        return
    if len(required) < len(adapters):
        graph, adapters = insert_adapters(candidate.graph, required)
        streams = _find_adapted_streams(graph, adapters.values())
    cost = describe_added_cost(candidate.graph, graph)
    detail = f"{len(streams)} stream(s), {len(adapters)} dense layers; {cost}"
    yield from candidate.rewrite_model({}, detail, _rotate_graph(graph, streams, candidate.session.calibrate_fit()))


def build_rotation_matrix(channel_abs_max: np.ndarray, seed: int) -> np.ndarray:
    """Return an orthogonal matrix that keeps the all-ones vector, and spreads the largest channels evenly.

    Those become vectors of random signs, whose peak is a quarter of a random direction's.
    """
    width = len(channel_abs_max)
    sources, targets = np.random.default_rng(seed).normal(size=(2, width, width))
    outliers = np.argsort(-channel_abs_max)[: min(_MAX_OUTLIER_COUNT, width // 4)]
    sources[:, 1 : 1 + len(outliers)] = np.eye(width)[:, outliers]
    signs = targets[:, 1 : 1 + len(outliers)]
    signs[:] = np.sign(signs - np.median(signs, axis=0))
    sources[:, 0] = targets[:, 0] = 1
    first, second = (basis * np.sign(basis[0, 0]) for basis in np.linalg.qr([sources, targets])[0])
    return np.asarray(first @ second.T, np.float32)


class BlockRotation:
    """A rotation that is dense within blocks of at most `_MAX_BLOCK_WIDTH` channels, so its cost is linear in width."""

    def __init__(self, channel_abs_max: np.ndarray, seed: int) -> None:
        block_count = math.ceil(len(channel_abs_max) / _MAX_BLOCK_WIDTH)
        # Round-robin in order of magnitude gives every block an equal share of the outliers.
        order = np.argsort(-channel_abs_max)
        self.blocks = [np.sort(order[index::block_count]) for index in range(block_count)]
        self.matrices = [build_rotation_matrix(channel_abs_max[channels], seed) for channels in self.blocks]

    def apply_update(self, array: np.ndarray, update: ConstantUpdate) -> np.ndarray:
        return self.apply(array, update.axis)

    def apply(self, array: np.ndarray, axis: int) -> np.ndarray:
        """Return `array` rotated along `axis`, as contiguous float32."""
        source = np.moveaxis(array, axis, -1)
        if len(self.blocks) == 1:
            rotated = source @ self.matrices[0]
        else:
            rotated = np.empty(source.shape, np.float32)
            for channels, matrix in zip(self.blocks, self.matrices, strict=True):
                rotated[..., channels] = source[..., channels] @ matrix
        return np.ascontiguousarray(np.moveaxis(rotated, -1, axis), np.float32)


def _find_adapted_streams(graph: Graph, adapter_weights: Iterable[str]) -> list[ResidualStream]:
    weights = set(adapter_weights)
    streams = find_rotatable_streams(graph)
    return [stream for stream in streams if any(update.name in weights for update in stream.updates)]


def _rotate_graph(graph: Graph, streams: list[ResidualStream], statistics: CalibrationStatistics) -> Graph:
    # Each stream has its own seed: an adapter between equal rotations is nearly diagonal, and quantizes badly.
    for seed, stream in enumerate(streams):
        rotation = BlockRotation(_get_channel_abs_max(statistics, stream), seed)
        graph = transform_stream(graph, stream, rotation.apply_update)
    return graph


def transform_stream(
    graph: Graph, stream: ResidualStream, transform: Callable[[np.ndarray, ConstantUpdate], np.ndarray]
) -> Graph:
    """Return the graph with the gains and shifts of `stream` folded, and the linear `transform` applied."""
    changed: Arrays = {}
    current = ChainMap(changed, graph.constants)
    for update in stream.updates:
        array = current[update.name]
        if update.shift:
            offset = np.moveaxis(array, update.axis, -1) @ current[update.shift]
            changed[update.bias] = np.ascontiguousarray(current[update.bias] + offset, np.float32)
        if update.gain:
            gain = reshape_for_broadcast(current[update.gain].ravel(), update.axis, array.ndim)
            array = np.ascontiguousarray(array * gain, np.float32)
        changed[update.name] = transform(array, update)
    changed.update({name: np.ones_like(current[name]) for name in stream.folded_gains})
    changed.update({name: np.zeros_like(current[name]) for name in stream.folded_shifts})
    # An export computes these again for each input shape, such as a class token that is expanded to the batch.
    shape_dependent = find_shape_dependent_constants(graph)
    matrices = {
        update.name: transform(np.eye(stream.width, dtype=np.float32), update)
        for update in stream.updates
        if update.name in shape_dependent and update.axis == -1
    }
    return (append_folded_products(graph, matrices) if matrices else graph).with_constants(changed)


def _get_channel_abs_max(statistics: CalibrationStatistics, stream: ResidualStream) -> np.ndarray:
    """Return each channel's largest magnitude in any tensor of `stream`."""
    abs_max = np.zeros(stream.width)
    for name in stream.tensors:
        if statistics.has_tensor(name) and len((tensor := statistics.get_tensor(name)).lows) == stream.width:
            abs_max = np.maximum(abs_max, tensor.channel_abs_max)
    return abs_max
