"""Centre each channel on zero through its producer's bias, and fold the inverse into its consumers' biases."""

from collections.abc import Iterator

import numpy as np

from calibwb.quantization.statistics import CalibrationStatistics
from calibwb.tuning.candidate import Candidate
from calibwb.tuning.channel_groups import PINNED, ChannelGroups, find_channel_groups


def shift_channels(candidate: Candidate) -> Iterator[Candidate]:
    """Shift each channel group, except attention's keys, by the midpoint of its calibrated range."""
    return _shift_groups(candidate, shifts_keys=False)


def centre_keys(candidate: Candidate) -> Iterator[Candidate]:
    """Centre attention's keys. Their mean adds an offset to each row of scores, which can dwarf the scores."""
    return _shift_groups(candidate, shifts_keys=True)


def _shift_groups(candidate: Candidate, shifts_keys: bool) -> Iterator[Candidate]:
    graph = candidate.graph
    groups = find_channel_groups(graph, "shift")
    centres = _compute_centres(groups, candidate.session.calibrate_fit())
    centres[np.isin(np.arange(groups.count), groups.keys, invert=shifts_keys)] = 0
    changed = {}
    for layer in groups.layers:
        offset = -centres[layer.outputs]
        if layer.inputs is not None:
            weight = np.moveaxis(graph.constants[layer.weight], (layer.out_axis, layer.in_axis or 0), (0, 1))
            offset += weight.reshape(*weight.shape[:2], -1).sum(axis=2) @ centres[layer.inputs]
        if offset.any():
            bias = graph.constants[layer.bias]
            changed[layer.bias] = (bias + offset.reshape(bias.shape)).astype(np.float32)
    yield from candidate.rewrite_model(changed, f"{np.count_nonzero(centres)} channels")


def _compute_centres(groups: ChannelGroups, statistics: CalibrationStatistics) -> np.ndarray:
    """Return the midpoint of each group's range, or 0 for a group that is pinned or has no finite range."""
    lows = np.full(groups.count, np.inf)
    highs = np.full(groups.count, -np.inf)
    for name in filter(statistics.has_tensor, groups.tensors):
        tensor = statistics.get_tensor(name)
        np.minimum.at(lows, groups.tensors[name], tensor.lows)
        np.maximum.at(highs, groups.tensors[name], tensor.highs)
    is_shifted = np.isfinite(lows) & np.isfinite(highs)
    is_shifted[PINNED] = False
    centres = np.zeros(groups.count)
    centres[is_shifted] = (lows[is_shifted] + highs[is_shifted]) / 2
    return centres
