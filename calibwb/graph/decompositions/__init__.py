"""Decompose fused, contrib and ai.onnx.ml ops into the standard ops that compilers quantize."""

from calibwb.graph.decompositions import attention, fused, ml, sequences, standard
from calibwb.graph.decompositions.builder import DECOMPOSITIONS, decompose_node, needs_decomposition

__all__ = [
    "DECOMPOSITIONS",
    "attention",
    "decompose_node",
    "fused",
    "ml",
    "needs_decomposition",
    "sequences",
    "standard",
]
