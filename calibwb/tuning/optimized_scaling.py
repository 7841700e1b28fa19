"""Choose the factors of channel rescaling by the noise model.

A larger channel has less rounding noise, but its consumers' other weights get more. The factors minimize the noise
model's total, which is convex in their logarithms.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from calibwb.quantization.dtypes import INT8
from calibwb.tuning.candidate import Candidate
from calibwb.tuning.channel_groups import PINNED, ChannelGroups
from calibwb.tuning.noise_model import AxisProfile, WeightProfile

_MAX_LOG_FACTOR = math.log(32)
_STEP_COUNT = 60
_INITIAL_STEP_SIZE = 0.15
# A maximum is smoothed into a norm of this order, so that every channel near it has a gradient.
_NORM_ORDER = 32
# The share of a tensor's sensitivity that is spread evenly, because few samples excite only some channels.
_SENSITIVITY_SHRINKAGE = 0.1

# Maps the factors of some channels to noise.
_NoiseTerm = Callable[[Tensor], Tensor]


def optimize_factors(candidate: Candidate, groups: ChannelGroups) -> np.ndarray:
    """Return the factor of each label of `groups` that minimizes the predicted noise of activations and weights."""
    return _minimize_noise(_list_noise_terms(candidate, groups), groups.count)


def _list_noise_terms(candidate: Candidate, groups: ChannelGroups) -> list[tuple[Tensor, _NoiseTerm]]:
    """Return the labels and the noise function of each activation and weight that a factor affects."""
    model = candidate.measure_noise_model()
    terms = []
    for name, labels in groups.tensors.items():
        # Every channel ends near the bound of its tensor, so each gets the largest margin that any has needed.
        if (labels != PINNED).any() and (channels := model.get_channels(name, margin_quantile=1)):
            terms.append((torch.from_numpy(labels).long(), _build_activation_term(channels)))
    input_labels = {layer.weight: layer.inputs for layer in groups.layers}
    for layer in candidate.session.layers:
        inputs = input_labels.get(layer.nodes[0].get_input(1))
        if inputs is not None and (inputs != PINNED).any() and (weights := model.get_weight_profile(layer)):
            terms.append((torch.from_numpy(inputs).long(), _build_weight_term(weights)))
    return terms


def _compute_smooth_maximum(magnitudes: Tensor) -> Tensor:
    """Return the maximum along the last axis, with the gradient of a norm of order `_NORM_ORDER`."""
    maximum = magnitudes.detach().amax(-1, keepdim=True).clamp(min=1e-100)
    shares = (magnitudes.detach() / maximum) ** _NORM_ORDER
    mean = (shares * magnitudes).sum(-1) / shares.sum(-1).clamp(min=1e-100)
    return mean * (maximum[..., 0] / mean.detach().clamp(min=1e-100))


def _build_activation_term(channels: AxisProfile) -> _NoiseTerm:
    extremes = torch.from_numpy(np.stack([-channels.lows, channels.highs]))
    sensitivities = torch.from_numpy(channels.sensitivities + _SENSITIVITY_SHRINKAGE * channels.sensitivities.mean())

    def estimate_noise(factors: Tensor) -> Tensor:
        maxima = _compute_smooth_maximum(extremes * factors)
        width = 2 * maxima.max() if channels.symmetric else maxima.sum()
        return (width / INT8.level_count) ** 2 / 12 * (sensitivities / factors**2).sum()

    return estimate_noise


def _build_weight_term(weights: WeightProfile) -> _NoiseTerm:
    magnitudes, row_factors, energies = map(torch.from_numpy, (weights.magnitudes, weights.factors, weights.energies))

    def estimate_noise(factors: Tensor) -> Tensor:
        return row_factors @ _compute_smooth_maximum(magnitudes / factors) ** 2 * (energies @ factors**2)

    return estimate_noise


def _minimize_noise(terms: list[tuple[Tensor, _NoiseTerm]], label_count: int) -> np.ndarray:
    """Descend along the gradient's sign, with a step that decays to zero. Labels without a term keep the factor 1."""
    log_factors = torch.zeros(label_count, dtype=torch.float64, requires_grad=True)
    momentum = torch.zeros_like(log_factors)
    for step in range(_STEP_COUNT if terms else 0):
        noise = torch.stack([estimate_noise(log_factors[labels].exp()) for labels, estimate_noise in terms]).sum()
        (gradient,) = torch.autograd.grad(noise, log_factors)
        with torch.no_grad():
            momentum.lerp_(gradient.nan_to_num(0, 0, 0).sign(), 0.5)
            log_factors -= _INITIAL_STEP_SIZE * (1 - step / _STEP_COUNT) ** 2 * momentum
            log_factors.clamp_(-_MAX_LOG_FACTOR, _MAX_LOG_FACTOR)
            log_factors[PINNED] = 0
    return np.asarray(log_factors.detach().exp())
