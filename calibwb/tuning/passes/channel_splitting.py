"""Split a layer's channels by magnitude, where an activation such as SiLU keeps a gain from folding into weights."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from calibwb.quantization.dtypes import INT8
from calibwb.tuning.candidate import Candidate
from calibwb.tuning.channel_chains import ChannelChain, ChannelSplit, apply_channel_splits, find_channel_chains
from calibwb.tuning.layer_copies import describe_added_cost
from calibwb.tuning.noise_model import AxisProfile, NoiseModel, WeightProfile

_MAX_GROUP_COUNT = 4
_BOUNDARY_COUNT = 16
# Each added group must remove this share of the noise that remains after all splits.
_MIN_SAVING_PER_GROUP = 0.005
# A group's gain is its headroom to one of these powers: a smaller gain leaves the consumers' weights more precise.
_GAIN_EXPONENTS = (0, 0.25, 0.5, 0.75, 1)
_SELECTION_ROUNDS = 4


@dataclass(frozen=True)
class _Option:
    split: ChannelSplit
    saving: float


def split_channels(candidate: Candidate) -> Iterator[Candidate]:
    """Split each chain for which the noise model predicts a saving that is worth the added nodes."""
    graph = candidate.graph
    chains = list(find_channel_chains(graph, candidate.find_overridden_nodes()))
    if not chains or not candidate.session.profile.concatenates_any_axis:
        return
    model = candidate.measure_noise_model()
    layers = {layer.nodes[0]: layer for layer in candidate.session.layers}
    options = []
    for chain in chains:
        scaled = (item for item in chain.consumers if item.undoes_gains)
        weights = [(model.get_weight_profile(layers[item.node]), item.offset) for item in scaled]
        consumers = [(profile, offset) for profile, offset in weights if profile]
        options.append(list(_list_options(chain, model, consumers, candidate.sets_ranges)))
    splits = _select_splits(options, model.activation_noise)
    if splits:
        rewritten = apply_channel_splits(graph, splits)
        group_count = sum(len(split.groups) for split in splits)
        detail = f"{len(splits)} layer(s) into {group_count} groups; {describe_added_cost(graph, rewritten)}"
        yield from candidate.rewrite_model({}, detail, rewritten)


def _select_splits(options: list[list[_Option]], total_noise: float) -> list[ChannelSplit]:
    """Return each chain's best split, if any. The price of a group falls as the splits remove noise."""
    selected: list[_Option] = []
    for _ in range(_SELECTION_ROUNDS):
        price = _MIN_SAVING_PER_GROUP * max(total_noise - sum(option.saving for option in selected), 1e-4 * total_noise)
        selected = []
        for chain_options in filter(None, options):
            profits = [option.saving - price * (len(option.split.groups) - 1) for option in chain_options]
            if max(profits) > 0:
                selected.append(chain_options[int(np.argmax(profits))])
    return [option.split for option in selected]


def _list_options(
    chain: ChannelChain, model: NoiseModel, consumers: list[tuple[WeightProfile, int]], ties_ranges: bool
) -> Iterator[_Option]:
    output = model.get_channels(chain.output)
    if output is None:
        return
    inner = [profile for layer in chain.layers[:-1] if (profile := model.get_channels(layer.output))]
    # Unless the ranges are tied, each group is rounded at the chain's end and after its gain, before the Concat.
    rounded = inner if ties_ranges else [*inner, output, output]

    def estimate_joined_noise(gains: np.ndarray) -> float:
        noise = output.scale(gains).estimate_noise()
        for weights, offset in consumers:
            input_gains = np.ones(len(weights.energies))
            input_gains[offset : offset + len(gains)] = gains
            noise += weights.estimate_noise(input_gains)
        return noise

    channel_count = len(output.lows)
    original_noise = sum(profile.estimate_noise() for profile in inner) + estimate_joined_noise(np.ones(channel_count))
    for groups in _list_groupings([*inner, output]):
        group_noise = sum(profile.select(group).estimate_noise() for profile in rounded for group in groups)
        scales = np.array([output.select(group).compute_scale() for group in groups])
        if not scales.all():
            continue
        for exponent in _GAIN_EXPONENTS:
            group_gains = (scales.max() / scales) ** exponent
            gains = np.ones(channel_count)
            for group, gain in zip(groups, group_gains, strict=True):
                gains[group] = gain
            saving = original_noise - group_noise - estimate_joined_noise(gains)
            if saving > 0:
                yield _Option(ChannelSplit(chain, groups, group_gains.astype(np.float32).tolist()), saving)


def _list_groupings(profiles: list[AxisProfile]) -> Iterator[list[np.ndarray]]:
    """Yield the best grouping for each group count, with the channels in order of their magnitude in each tensor."""
    for key in profiles:
        order = np.argsort(-key.compute_scales(), kind="stable")
        boundaries = np.unique(
            np.r_[np.linspace(0, len(order), _BOUNDARY_COUNT + 1), np.geomspace(1, len(order), _BOUNDARY_COUNT)].round()
        ).astype(int)
        costs = sum(_compute_interval_noise(profile.select(order), boundaries) for profile in profiles)
        for cuts in _find_best_cuts(np.asarray(costs)):
            groups = [np.sort(group) for group in np.split(order, boundaries[cuts])]
            yield sorted(groups, key=len, reverse=True)


def _compute_interval_noise(profile: AxisProfile, boundaries: np.ndarray) -> np.ndarray:
    """Return the noise of the channels from each boundary to each later one as one tensor; infinity elsewhere."""
    starts = boundaries[:-1]
    lows = np.minimum.reduceat(profile.lows, starts)
    highs = np.maximum.reduceat(profile.highs, starts)
    sensitivities = np.add.reduceat(profile.sensitivities, starts)
    noise = np.full((len(boundaries), len(boundaries)), np.inf)
    for first in range(len(starts)):
        scales = INT8.compute_scale(
            np.minimum.accumulate(lows[first:]), np.maximum.accumulate(highs[first:]), profile.symmetric
        )
        noise[first, first + 1 :] = scales**2 / 12 * np.cumsum(sensitivities[first:])
    return noise


def _find_best_cuts(costs: np.ndarray) -> Iterator[list[int]]:
    """Yield the inner boundary indices of the cheapest partition into 2, 3 and more intervals."""
    totals = costs[0]
    cuts: list[list[int]] = [[] for _ in costs]
    for _ in range(_MAX_GROUP_COUNT - 1):
        extended = totals[:, None] + costs
        cuts = [[*cuts[previous], previous] for previous in extended.argmin(axis=0)]
        totals = extended.min(axis=0)
        if np.isfinite(totals[-1]):
            yield cuts[-1]
