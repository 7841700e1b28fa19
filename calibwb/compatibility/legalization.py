"""Select and apply a target's rewrites, and generate the inputs for their equivalence check."""

import logging
from collections.abc import Callable, Iterator

import numpy as np

from calibwb.compatibility.passes import opset_downgrade
from calibwb.compatibility.passes.batchnorm_1d import decompose_batchnorm_1d
from calibwb.compatibility.passes.bool_inputs import convert_masks_to_float
from calibwb.compatibility.passes.dense_splitting import split_dense_layers
from calibwb.compatibility.passes.no_op_elimination import eliminate_no_ops
from calibwb.compatibility.passes.one_sided_clip import complete_clip_bounds
from calibwb.compatibility.passes.patch_gathers import replace_patch_gathers
from calibwb.graph.ir import Arrays, Graph
from calibwb.graph.passes.constant_folding import fold_constants
from calibwb.graph.passes.version_conversion import convert_opset
from calibwb.graph.pipeline import MIN_OPSET
from calibwb.profiles.schema import TargetProfile

logger = logging.getLogger(__name__)

# Removing one no-op can turn its consumer into one.
_NO_OP_ELIMINATION_ROUNDS = 3
# The mean and standard deviation of the float inputs in each trial sample.
_TRIAL_DISTRIBUTIONS = ((0, 1), (0.5, 0.2), (3, 5))


def legalize_for_target(graph: Graph, profile: TargetProfile) -> tuple[Graph, list[str]]:
    """Apply the rewrites that `profile` needs to a prepared graph. Return it and a description of each change."""
    descriptions = []
    for description, rewrite in _select_passes(profile):
        if (rewritten := rewrite(graph)) is not graph:
            graph = fold_constants(rewritten)
            descriptions.append(description.format(opset=graph.opset))
            logger.info("Legalizing for %s: %s", profile.name, descriptions[-1])
    return graph, list(dict.fromkeys(descriptions))


def _select_passes(profile: TargetProfile) -> Iterator[tuple[str, Callable[[Graph], Graph]]]:
    if profile.float_inputs_only:
        yield "Bool inputs became float32 inputs of 0 and 1.", convert_masks_to_float
    if profile.ops:
        for _ in range(_NO_OP_ELIMINATION_ROUNDS):
            yield "No-op nodes were removed.", eliminate_no_ops
        yield "Gather patching became Reshape or slices.", replace_patch_gathers
        yield "One-sided Clip, Max and Min became Relu or two-sided Clip.", complete_clip_bounds
        yield "BatchNorm1d became Mul and Add.", decompose_batchnorm_1d
        yield "Unsupported ops were decomposed.", lambda graph: _decompose_unsupported_ops(graph, profile)
    if profile.op_bytes:
        max_bytes = profile.op_bytes[0]
        yield "Oversized dense layers were split.", lambda graph: split_dense_layers(graph, max_bytes)
    yield "The opset was changed to {opset}.", lambda graph: convert_to_target_opset(graph, profile)


def _decompose_unsupported_ops(graph: Graph, profile: TargetProfile) -> Graph:
    return opset_downgrade.decompose_ops(graph, lambda op: not profile.supports_op(op))


def convert_to_target_opset(graph: Graph, profile: TargetProfile) -> Graph:
    """Convert `graph` to the nearest opset that `profile` accepts."""
    min_opset, max_opset = (max(version, MIN_OPSET) for version in profile.opsets or (graph.opset, graph.opset))
    if graph.opset > max_opset:
        converted = opset_downgrade.downgrade_opset(graph, max_opset)
    else:
        converted = convert_opset(graph, max(graph.opset, min_opset))
    return graph if converted is graph else fold_constants(converted)


def generate_trial_inputs(graph: Graph) -> list[Arrays]:
    """Generate seeded samples at several scales. Masks are all ones in the first, and partly zero in the others."""
    generator = np.random.default_rng(0)
    samples = []
    for index, (mean, deviation) in enumerate(_TRIAL_DISTRIBUTIONS):
        sample = {}
        for name in graph.inputs:
            shape = graph.get_shape(name)
            dtype = graph.get_dtype(name)
            if dtype.kind == "f" and "mask" not in name.lower():
                sample[name] = np.asarray(generator.normal(mean, deviation, shape), dtype)
            else:
                sample[name] = np.asarray(generator.random(shape) >= 0.2 * index, dtype)
        samples.append(sample)
    return samples
