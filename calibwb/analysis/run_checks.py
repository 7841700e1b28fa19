"""Findings about a run: unquantized tensors, saturation, range convergence and the reliability of its figures."""

from collections import defaultdict
from collections.abc import Iterator

from calibwb.analysis.diagnosis import find_concat_scale_mismatch
from calibwb.analysis.evaluation import EvaluationResult
from calibwb.common.findings import Finding, create_finding
from calibwb.common.formatting import format_name_list
from calibwb.engine.fallback import describe_kernel_failures
from calibwb.graph.fusion import FusedLayer
from calibwb.metrics.histogram import compute_fraction_outside
from calibwb.quantization import float_exclusions
from calibwb.quantization.float_weights import find_float_weights

_MAX_SATURATED_FRACTION = 1e-3
# Calibration has converged if the validation split widens at most this fraction of the ranges by over this factor.
_MAX_WIDENED_FRACTION = 0.1
_MAX_RANGE_GROWTH = 1.25
_FLOAT_REASON_DESCRIPTIONS = {
    float_exclusions.NOT_FINITE: "non-finite on some samples (NaN or infinity)",
    float_exclusions.UNSIZED: "empty, or of a data-dependent shape",
}


def check_run(evaluation: EvaluationResult) -> list[Finding]:
    """Return the findings about a run's plan, ranges and error estimates."""
    session = evaluation.session
    plan = evaluation.simulation.plan
    integer_layers = [
        layer
        for layer in session.layers
        if layer.stage == "device" and layer.output in plan.activations and plan.activations[layer.output].is_integer
    ]
    return [
        *_check_float_tensors(evaluation),
        *_check_subgraphs(session.layers),
        *find_float_weights(session.graph, session.layers, plan),
        *_check_concat_scales(evaluation, integer_layers),
        *_check_dead_activations(evaluation, integer_layers),
        *_check_validation_saturation(evaluation, integer_layers),
        *_check_range_convergence(evaluation, integer_layers),
        *_check_attribution(evaluation),
        *_check_ort_fallbacks(evaluation),
        *_check_centred_sqnr(evaluation),
        *describe_kernel_failures(evaluation.simulation.reference.kernel_failures),
    ]


def _check_float_tensors(evaluation: EvaluationResult) -> Iterator[Finding]:
    names_by_reason = defaultdict(list)
    for layer in evaluation.session.layers:
        if layer.stage == "device" and (reason := evaluation.simulation.plan.floats.get(layer.output)):
            names_by_reason[reason].append(layer.name)
    for reason, names in names_by_reason.items():
        if reason in (float_exclusions.OVERRIDDEN, float_exclusions.UNPLACED):
            continue
        description = _FLOAT_REASON_DESCRIPTIONS.get(reason, reason)
        message = f"{len(names)} tensor(s) stay float, each being {description}: {format_name_list(names)}."
        fix = "Check that your compiler also keeps them in float."
        yield create_finding("note", "left-float", names[0], message, fix)


def _check_subgraphs(layers: list[FusedLayer]) -> Iterator[Finding]:
    for layer in layers:
        nodes = [node for body in layer.nodes[0].subgraphs for node in body.node if node.op_type != "Constant"]
        if nodes and layer.stage == "device":
            names = [f"{node.name or node.output[0]} ({node.op_type})" for node in nodes]
            message = f"The {len(nodes)} node(s) inside this {layer.op} stay float: {format_name_list(names, 8)}."
            fix = "If an input selects the branch, collect with `set` to make that input a constant."
            yield create_finding("warning", "subgraph-float", layer.name, message, fix)


def _check_concat_scales(evaluation: EvaluationResult, layers: list[FusedLayer]) -> Iterator[Finding]:
    for layer in layers:
        if mismatch := find_concat_scale_mismatch(evaluation, layer):
            message = (
                f"The {mismatch.format_evidence()}, so it keeps few quantization levels "
                "even if the SQNR of the whole tensor is high."
            )
            fix = "Rescale that input, or keep it out of the Concat. A diagnosis offers an override if one gains."
            yield create_finding("warning", "unlike-concat", layer.name, message, fix)


def _check_dead_activations(evaluation: EvaluationResult, layers: list[FusedLayer]) -> Iterator[Finding]:
    statistics = evaluation.session.calibrate()
    names = [layer.name for layer in layers if statistics.get_range(layer.output) == (0, 0)]
    if names:
        message = (
            f"{len(names)} layer(s) were zero on every sample, so their range is [0,0]: {format_name_list(names)}."
        )
        fix = "If they are nonzero on production data, calibrate on such data."
        yield create_finding("warning", "dead-activation", names[0], message, fix)


def _check_validation_saturation(evaluation: EvaluationResult, layers: list[FusedLayer]) -> Iterator[Finding]:
    if not evaluation.session.validation_indices:
        return
    fractions = {layer.name: _compute_saturated_fraction(evaluation, layer.output) for layer in layers}
    names = [name for name, fraction in fractions.items() if fraction > _MAX_SATURATED_FRACTION]
    if names:
        names.sort(key=fractions.__getitem__, reverse=True)
        message = (
            f"{len(names)} layer(s) saturate on validation data, the worst for {fractions[names[0]]:.1%} of values: "
            f"{format_name_list(names)}."
        )
        is_minmax = evaluation.record.recipe.method == "minmax"
        fix = "Use more samples." if is_minmax else "Use more samples, or `method='minmax'`."
        yield create_finding("warning", "validation-clipping", names[0], message, fix)


def _compute_saturated_fraction(evaluation: EvaluationResult, name: str) -> float:
    """Return the fraction of the tensor's validation values over one scale outside the range of the fit split."""
    session = evaluation.session
    encoding = evaluation.simulation.plan.activations[name]
    low, high = session.calibrate_fit().get_range(name)
    # A tuned range saturates by design, and was selected for its gain on the validation split.
    if name not in evaluation.record.recipe.ranges:
        lower_bounds, upper_bounds = encoding.bounds
        low = max(low, lower_bounds.min())
        high = min(high, upper_bounds.max())
    scale = encoding.scale.max()
    return compute_fraction_outside(session.calibrate_validation().get_tensor(name).counts, low - scale, high + scale)


def _check_range_convergence(evaluation: EvaluationResult, layers: list[FusedLayer]) -> Iterator[Finding]:
    session = evaluation.session
    if not session.validation_indices or not layers:
        return
    widened = []
    for layer in layers:
        low, high = session.calibrate().get_range(layer.output)
        fit_low, fit_high = session.calibrate_fit().get_range(layer.output)
        if high - low > _MAX_RANGE_GROWTH * (fit_high - fit_low):
            widened.append(layer.name)
    evidence = (
        f"the last quarter of the samples widened {len(widened)} of {len(layers)} by over {_MAX_RANGE_GROWTH - 1:.0%}"
    )
    if len(widened) > _MAX_WIDENED_FRACTION * len(layers):
        fix = f"Collect with `samples={4 * len(session.calibration)}`."
        message = f"The ranges have not converged: {evidence}."
        yield create_finding("warning", "ranges-unsettled", widened[0], message, fix)
    else:
        yield create_finding("note", "ranges-settled", "", f"The ranges have converged: {evidence}.")


def _check_attribution(evaluation: EvaluationResult) -> Iterator[Finding]:
    explained = evaluation.record.explained
    if evaluation.study.manifest.settings.state:
        message = (
            "Outputs and cumulative errors are measured in closed loop. The layers' shares are those of one frame on "
            f"FP32's state, and sum to {explained:.0%} of the error in closed loop."
        )
        yield create_finding("note", "closed-loop", "", message)
    elif not 0.5 <= explained <= 2:
        message = (
            f"The layers' isolated contributions sum to {explained:.0%} of the measured error, as errors interact."
        )
        fix = "The ranking of the shares is more reliable than their values."
        yield create_finding("note", "shares-do-not-add-up", "", message, fix)


def _check_ort_fallbacks(evaluation: EvaluationResult) -> Iterator[Finding]:
    reference = evaluation.simulation.reference
    if labels := [reference.graph.producers[name].label for name in reference.ort_fallback_outputs]:
        message = (
            f"{len(labels)} node(s) ran in ONNX Runtime, as calibwb's engine gave other FP32 values: "
            f"{format_name_list(labels)}."
        )
        yield create_finding("note", "engine-fallback", labels[0], message)


def _check_centred_sqnr(evaluation: EvaluationResult) -> Iterator[Finding]:
    for output in evaluation.record.outputs:
        if output.centred_db is None or output.sqnr_db is None:
            continue
        if output.centred_db < min(10, output.sqnr_db - 10):
            message = f"The plain SQNR of {output.sqnr_db:.1f} dB hides a centred SQNR of {output.centred_db:.1f} dB."
            fix = "Evaluate this output by its centred SQNR."
            yield create_finding("warning", "output-lost", output.name, message, fix)
