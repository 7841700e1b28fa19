"""Report a model's compatibility with a target and each op's cost, and optionally rewrite it."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from calibwb.collectors.config import CollectConfig
from calibwb.common import progress
from calibwb.common.destinations import write_destination
from calibwb.common.errors import InputError, wrap_as_input_error
from calibwb.common.findings import Finding, sort_by_severity
from calibwb.common.record import FrozenModel, Message
from calibwb.compatibility import checks, legalization
from calibwb.compatibility.passes import attention_masks
from calibwb.compatibility.passes.inference_mode import convert_to_inference_mode
from calibwb.graph import cost_model, pipeline
from calibwb.graph.equivalence import REWRITE_TOLERANCE, check_equivalence
from calibwb.graph.input_shapes import get_static_shape, parse_constant_inputs, resolve_input_dims
from calibwb.graph.io import read_model, write_model
from calibwb.graph.ir import Arrays, Graph, Shape
from calibwb.graph.ort_runner import OrtFileRunner, OrtGraphRunner
from calibwb.graph.passes.canonicalize import canonicalize_graph
from calibwb.graph.passes.constant_folding import fold_constants
from calibwb.graph.passes.version_conversion import convert_opset
from calibwb.profiles.loader import load_profile
from calibwb.profiles.schema import TargetProfile

logger = logging.getLogger(__name__)


_SET_ADVICE = "If a scalar or flag input needs a specific value, such as a sample rate, pass it with `set`."


class OpCost(FrozenModel):
    """The cost of one node. `bytes` is its INT8 working memory, and `on_device` whether the NPU runs it."""

    layer: str
    op: str
    shape: list[int]
    flops: int
    parameters: int
    bytes: int
    on_device: bool


class CpuFallbackSegment(FrozenModel):
    """Consecutive nodes that would run on the CPU, between the NPU layers `after` and `before` ('' at either end)."""

    after: str
    before: str
    ops: list[str]


class CheckResult(FrozenModel):
    """The result of `check`. If `fixed` names a rewritten file, `findings` and the costs describe that file."""

    target: str
    findings: list[Finding]
    flops: int
    parameters: int
    ops: list[OpCost]
    cuts: list[CpuFallbackSegment]
    fixed: str | None = None
    fixes: list[Message] = []
    resolved: list[Finding] = []
    difference: float | None = None


def check(
    model: str | Path,
    *,
    target: str | TargetProfile = "aries",
    chip: str | None = None,
    fix: str | Path | None = None,
    shape: Mapping[str, Sequence[int] | str] | None = None,
    set: Mapping[str, Any] | None = None,
    overwrite: bool = False,
) -> CheckResult:
    """Check an ONNX file against a target's compiler rules, and optionally write a rewritten model.

    Args:
        model: The path of the ONNX file.
        target: The name of a target, the path of a profile, or a profile.
        chip: The chip to check for, if the target has several. Defaults to the profile's own.
        fix: The output path of the rewritten model, which is written only if its FP32 outputs match the original's.
        shape: Static shapes by input name, for inputs with dynamic dimensions.
        set: Constant values by input name. These inputs are removed from the model.
        overwrite: Replace an existing `fix` even if `check` did not write it, or it was edited since.

    Returns:
        The findings, each op's cost and the CPU fallback segments; with `fix`, also the rewrites that were applied.

    Raises:
        InputError: The model or a parameter is invalid, or the rewritten model's outputs differ.
    """
    profile = load_profile(target, chip)
    config = CollectConfig.parse({"shape": shape or {}, "set": set or {}}, "The settings")
    if fix and Path(fix).resolve() == Path(model).resolve():
        raise InputError(f"`fix={str(fix)!r}` would replace the model itself. Give another path.")
    progress.report_progress("Reading the model")
    original = read_model(Path(model))
    constant_inputs = parse_constant_inputs(original, config.set)
    input_dims = resolve_input_dims(original, config.shape)
    inference_model = convert_to_inference_mode(original)
    try:
        shapes = {
            name: get_static_shape(name, dims) for name, dims in input_dims.items() if name not in constant_inputs
        }
    except InputError:
        if fix:
            raise
        logger.info("Skipping the op checks and costs: an input has dynamic dimensions")
        findings = sort_by_severity(checks.check_model_file(original, profile))
        return CheckResult(target=profile.name, findings=findings, flops=0, parameters=0, ops=[], cuts=[])
    converted = convert_opset(inference_model, max(original.opset, pipeline.MIN_OPSET))
    graph = fold_constants(converted, shapes, constant_inputs)
    before = _run_checks(original, graph, profile)
    if not fix:
        return before

    progress.report_progress("Rewriting")
    samples = legalization.generate_trial_inputs(graph)
    graph, rewrites = _rewrite_graph(graph, profile, samples)
    fixes = _describe_preparation(original, inference_model, shapes, constant_inputs) + rewrites
    progress.report_progress("Comparing with the original in ONNX Runtime")
    reference = Path(model) if inference_model is original else inference_model
    pairs = _run_both_models(reference, graph, samples, constant_inputs)
    equivalence = check_equivalence(pairs, REWRITE_TOLERANCE, original)
    if not equivalence.is_equivalent:
        raise InputError(
            f"The rewritten model differs from {model} by {equivalence.error:.2g} of its largest output, "
            "so it was not written. Check the model for random ops."
        )
    with write_destination(Path(fix), "check", overwrite) as temporary:
        write_model(graph, temporary)
    after = _run_checks(graph, graph, profile)
    remaining = [checks.remove_fix_advice(finding) for finding in after.findings]
    remaining_keys = {(finding.code, finding.where) for finding in remaining}
    resolved = [finding for finding in before.findings if (finding.code, finding.where) not in remaining_keys]
    return after.replace(
        findings=remaining, fixed=str(fix), fixes=fixes, resolved=resolved, difference=equivalence.error
    )


def _run_checks(model: Graph, graph: Graph, profile: TargetProfile) -> CheckResult:
    """Check `model`, as it was read, and `graph`, its constant-folded form."""
    device_nodes = checks.find_device_nodes(graph, profile)
    costs = [
        OpCost(
            layer=node.label,
            op=node.op,
            shape=list(graph.get_shape(node.output)),
            flops=cost_model.count_flops(graph, node),
            parameters=cost_model.count_parameters(graph, node),
            bytes=cost_model.count_int8_bytes(graph, node),
            on_device=node in device_nodes,
        )
        for node in graph.nodes
    ]
    return CheckResult(
        target=profile.name,
        findings=sort_by_severity([*checks.check_model_file(model, profile), *checks.check_graph(graph, profile)]),
        flops=sum(cost.flops for cost in costs),
        parameters=sum(cost.parameters for cost in costs),
        ops=costs,
        cuts=_find_cpu_segments(costs),
    )


def _find_cpu_segments(costs: list[OpCost]) -> list[CpuFallbackSegment]:
    groups = [list(group) for _, group in groupby(costs, lambda cost: cost.on_device)]
    return [
        CpuFallbackSegment(
            after=groups[index - 1][-1].layer if index else "",
            before=groups[index + 1][0].layer if index + 1 < len(groups) else "",
            ops=list(dict.fromkeys(cost.op for cost in group)),
        )
        for index, group in enumerate(groups)
        if not group[0].on_device
    ]


def _describe_preparation(
    original: Graph, inference_model: Graph, shapes: dict[str, Shape], constant_inputs: Arrays
) -> list[str]:
    """Describe the changes that precede the target's own rewrites."""
    descriptions = []
    if inference_model is not original:
        descriptions.append(
            "Training-mode nodes were put in eval mode, and the result compared with the model in that mode."
        )
    if any(original.types[name].shape is None for name in shapes):
        descriptions.append("Dynamic dimensions were made static.")
    if constant_inputs:
        descriptions.append(f"These inputs became constants: {', '.join(constant_inputs)}.")
    if checks.find_constant_nodes(original):
        descriptions.append("Constant subgraphs and masks were folded.")
    return descriptions + pipeline.describe_decompositions(original)


def _rewrite_graph(graph: Graph, profile: TargetProfile, samples: list[Arrays]) -> tuple[Graph, list[str]]:
    """Return `graph` rewritten for `profile`, and a description of each change."""
    descriptions = []
    if profile.fold_batchnorm and len((folded := canonicalize_graph(graph)).nodes) < len(graph.nodes):
        graph = folded
        descriptions.append("BatchNorm and biases were folded into the layers before them.")
    with wrap_as_input_error("The model fails on trial inputs", _SET_ADVICE):
        if (mask_value := attention_masks.find_finite_mask_value(graph, samples)) is not None:
            graph = attention_masks.replace_infinite_masks(graph, mask_value)
            descriptions.append(f"Masks use {mask_value:g} in place of minus infinity.")
        finiteness_masks = _find_false_finiteness_masks(graph, profile, samples)
    if finiteness_masks:
        graph = attention_masks.freeze_tensors(graph, finiteness_masks)
        descriptions.append("NaN handling was left to the host: fill each gap with its window's mean before the call.")
    graph, legalizations = legalization.legalize_for_target(graph, profile)
    return replace(graph, folded_shape_nodes=[]), descriptions + legalizations


def _find_false_finiteness_masks(graph: Graph, profile: TargetProfile, samples: list[Arrays]) -> Arrays:
    """Return the outputs of unsupported IsNaN and IsInf nodes that are all false for `samples` and a constant input."""
    names = [
        node.output
        for node in graph.nodes
        if node.op in attention_masks.FINITENESS_OPS and not profile.supports_op(node.op)
    ]
    constant_sample = {name: np.ones_like(array) for name, array in samples[0].items()}
    masks = attention_masks.find_constant_tensors(graph, names, [*samples, constant_sample])
    return {name: mask for name, mask in masks.items() if not mask.any()}


def _run_both_models(
    original: Path | Graph, graph: Graph, samples: list[Arrays], constant_inputs: Arrays
) -> Iterator[tuple[Arrays, Arrays]]:
    with wrap_as_input_error("The original model fails on trial inputs", _SET_ADVICE):
        runner = OrtFileRunner(original) if isinstance(original, Path) else OrtGraphRunner(original)
        expected = [runner(sample | constant_inputs) for sample in samples]
    del runner
    return zip(expected, map(OrtGraphRunner(graph), samples), strict=True)
