"""ONNX ops in torch, batched over a leading sample axis. Importing a module registers its ops."""

from calibwb.engine.ops import (
    conv,
    data_movement,
    elementwise,
    matmul,
    normalization,
    pooling,
    recurrent,
    reductions,
    resize,
)
from calibwb.engine.ops.registry import OP_REGISTRY, UnsupportedOpError

__all__ = [
    "OP_REGISTRY",
    "UnsupportedOpError",
    "conv",
    "data_movement",
    "elementwise",
    "matmul",
    "normalization",
    "pooling",
    "recurrent",
    "reductions",
    "resize",
]
