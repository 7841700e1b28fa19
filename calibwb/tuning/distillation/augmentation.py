"""Vary the training samples, so that a few dozen of them do not get memorized and the ranges gain headroom."""

import numpy as np

from calibwb.graph.ir import Arrays

# A sample moves towards another, or away from it, by at most this fraction of their difference.
_MAX_MIXING_FRACTION = 0.3
_IMAGE_CHANNEL_COUNTS = (1, 3)


def augment_inputs(inputs: Arrays, is_series: bool, generator: np.random.Generator) -> Arrays:
    """Return the batch with its largest float input varied. The FP32 model supplies the outputs to match.

    An image is mirrored and stays within the batch's values. A series is negated. Both are mixed with another sample.
    """
    name = max(inputs, key=lambda name: inputs[name].size)
    original = inputs[name]
    if original.dtype.kind != "f" or not np.isfinite(original).all():
        return inputs
    per_sample_shape = (len(original), *[1] * (original.ndim - 1))
    is_changed = generator.random(per_sample_shape) < 0.5
    width_axis = None if is_series else _find_image_width_axis(original.shape)
    varied = original
    if is_series:
        varied = np.where(is_changed, -original, original)
    elif width_axis:
        varied = np.where(is_changed, np.flip(original, width_axis), original)
    fractions = generator.uniform(-_MAX_MIXING_FRACTION, _MAX_MIXING_FRACTION, per_sample_shape).astype(original.dtype)
    varied = varied + fractions * (np.roll(varied, 1, axis=0) - varied)
    return inputs | {name: varied if is_series else varied.clip(original.min(), original.max())}


def _find_image_width_axis(shape: tuple[int, ...]) -> int | None:
    """`shape` has the sample axis first, and then the model's own batch axis."""
    if len(shape) != 5:
        return None
    if shape[2] in _IMAGE_CHANNEL_COUNTS:
        return 4
    return 3 if shape[4] in _IMAGE_CHANNEL_COUNTS else None
