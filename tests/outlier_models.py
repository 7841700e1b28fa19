"""Small dense models, and one with an outlier channel that its consumer scales down again."""

import numpy as np
from builders import TOKENS, ModelBuilder

OUTLIER_GAINS = np.where(np.arange(16) == 3, 40.0, 1.0)


def add_linear(net, x, weight=None, bias=None):
    product = net.MatMul(x, net.weight(16, 16) if weight is None else weight)
    return net.Add(product, net.weight(16) if bias is None else bias)


def save_outlier_model(directory):
    net = ModelBuilder()
    hidden = net.Relu(add_linear(net, net.input(TOKENS), net.weight(16, 16) * OUTLIER_GAINS))
    return net.save(directory, add_linear(net, hidden, net.weight(16, 16) / OUTLIER_GAINS[:, None]))


def save_unused_outlier_model(directory):
    """One hidden channel is large but hardly used, and Tanh keeps any rewrite from shrinking it."""
    net = ModelBuilder()
    gains = np.where(np.arange(16) == 3, 12.0, 1.0)
    hidden = net.Add(net.MatMul(net.input(TOKENS), net.weight(16, 16) * gains), net.weight(16))
    hidden = net.Add(hidden, net.Tanh(hidden))
    return net.save(directory, net.Add(net.MatMul(hidden, net.weight(16, 16) / gains[:, None] ** 3), net.weight(16)))
