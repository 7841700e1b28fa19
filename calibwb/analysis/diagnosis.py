"""Diagnose the layers with the largest error: the cause, and the overrides that may remove it."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from calibwb.analysis.evaluation import EvaluationResult
from calibwb.analysis.job_results import SensitivityResult
from calibwb.graph.fusion import INPUT_OP, FusedLayer
from calibwb.graph.passes.partition import partition_graph
from calibwb.metrics.sqnr import estimate_gain_db
from calibwb.quantization.dtypes import get_dtype
from calibwb.quantization.statistics import Range, TensorStatistics
from calibwb.study.schema import Cause, Diagnosis, LayerErrorMetrics

_MAX_DIAGNOSED_LAYERS = 8
_MIN_LAYER_SHARE = 0.02
_MIN_SCALER_SHARE = 0.1
_MIN_NAMED_SOURCE_FRACTION = 0.05
# Ratios from which a cause applies: largest to median channel magnitude, tensor range to the largest channel range,
# and largest to smallest magnitude of the inputs of a Concat.
_OUTLIER_RATIO = 8
_SHIFT_RATIO = 4
_CONCAT_RATIO = 32


@dataclass(frozen=True)
class _LayerDiagnosis:
    """One layer's cause. Overriding the layer with `override_values` removes `removed_fraction` of its error."""

    cause: Cause
    evidence: str
    override_values: list[str]
    removed_fraction: float


@dataclass(frozen=True)
class ConcatScaleMismatch:
    """The input `name` of a Concat, whose largest magnitude `abs_max` is far below that of another input."""

    name: str
    abs_max: float
    other_abs_max: float

    def format_evidence(self) -> str:
        return (
            f"input '{self.name}' has a maximum magnitude of {self.abs_max:.3g} and shares its scale with an input "
            f"that reaches {self.other_abs_max:.3g}"
        )


def diagnose_errors(evaluation: EvaluationResult) -> list[Diagnosis]:
    """Return the causes of a run's error, largest first.

    Their overrides are unmeasured, their gains are first-order estimates, and they have no command yet.
    """
    record = evaluation.record
    diagnoses = []
    scaler_names = _find_scaler_layers(evaluation)
    scaler_share = sum(layer.share for layer in record.layers if layer.name in scaler_names)
    layers = [layer for layer in record.layers[:_MAX_DIAGNOSED_LAYERS] if layer.share >= _MIN_LAYER_SHARE]
    if scaler_share > _MIN_SCALER_SHARE:
        diagnoses.append(_diagnose_scaler(evaluation, scaler_names, scaler_share))
        layers = [layer for layer in layers if layer.name not in scaler_names]
    by_cause: dict[Cause, list[tuple[LayerErrorMetrics, _LayerDiagnosis]]] = defaultdict(list)
    for layer in layers:
        diagnosis = _LayerDiagnoser(evaluation, layer).diagnose_layer()
        by_cause[diagnosis.cause].append((layer, diagnosis))
    diagnoses += [_merge_diagnoses(evaluation, members) for members in by_cause.values()]
    return sorted(diagnoses, key=lambda diagnosis: -diagnosis.share)


def find_concat_scale_mismatch(evaluation: EvaluationResult, layer: FusedLayer) -> ConcatScaleMismatch | None:
    """Return the input of an 8-bit Concat that is too small for the shared scale, if there is one."""
    plan = evaluation.simulation.plan
    encoding = plan.activations.get(layer.output)
    if layer.op != "Concat" or not encoding or not encoding.is_8_bit or not encoding.is_per_tensor:
        return None
    statistics = evaluation.session.calibrate()
    magnitudes = {}
    for name in layer.inputs:
        source = plan.moved.get(name, name)
        if source in plan.activations and (abs_max := float(statistics.get_tensor(source).channel_abs_max.max())):
            magnitudes[source] = abs_max
    if not magnitudes or max(magnitudes.values()) < _CONCAT_RATIO * min(magnitudes.values()):
        return None
    smallest = min(magnitudes, key=magnitudes.__getitem__)
    return ConcatScaleMismatch(smallest, magnitudes[smallest], max(magnitudes.values()))


def _merge_diagnoses(
    evaluation: EvaluationResult, members: list[tuple[LayerErrorMetrics, _LayerDiagnosis]]
) -> Diagnosis:
    """Return one diagnosis for `members`, which have the same cause and are sorted by descending share."""
    overrides = [f"{layer.name}={value}" for layer, diagnosis in members for value in diagnosis.override_values]
    removed_share = sum(layer.share * diagnosis.removed_fraction for layer, diagnosis in members)
    _, worst = members[0]
    return Diagnosis(
        cause=worst.cause,
        layers=[layer.name for layer, _ in members],
        share=sum(layer.share for layer, _ in members),
        evidence=worst.evidence,
        layer_evidence={layer.name: diagnosis.evidence for layer, diagnosis in members},
        remedy="",
        overrides=overrides,
        expected_gain_db=estimate_gain_db(removed_share, evaluation.record.explained),
    )


class _LayerDiagnoser:
    def __init__(self, evaluation: EvaluationResult, layer: LayerErrorMetrics) -> None:
        self.evaluation = evaluation
        self.layer = layer
        self.has_16_bit_type = bool(evaluation.session.profile.wide_type)
        is_8_bit = layer.range is not None and get_dtype(layer.precision).is_8_bit
        self.higher_precision = "16" if self.has_16_bit_type and is_8_bit else "float"
        self.activation_fraction = layer.sources["rounding"] + layer.sources["clipping"]

    def diagnose_layer(self) -> _LayerDiagnosis:
        """Return the most specific cause that applies."""
        layer = self.layer
        if layer.sources["weights"] > self.activation_fraction or layer.range is None:
            return self._diagnose_weights()
        tensor = self.evaluation.session.calibrate().get_tensor(layer.tensor)
        if layer.sources["clipping"] > layer.sources["rounding"]:
            return self._diagnose_saturation(tensor.range, layer.range)
        return (
            self._diagnose_concat()
            or self._diagnose_shifted_mean(tensor)
            or self._diagnose_outlier_channels(tensor)
            or self._diagnose_rounding(layer.range)
        )

    def _diagnose_weights(self) -> _LayerDiagnosis:
        layer = self.layer
        evidence = f"Quantizing the weights of {layer.name} causes {layer.sources['weights']:.0%} of its error"
        if layer.weights_db is not None:
            evidence += (
                f": their SQNR is {layer.weights_db:.0f} dB, "
                f"and {layer.worst_weight_channel_db:.0f} dB in the worst channel"
            )
            if self.has_16_bit_type and self.evaluation.session.profile.wide_islands:
                # An island has 16-bit weights, and the compiler has no option for the weights alone.
                return _LayerDiagnosis("weights", f"{evidence}.", ["16"], 1)
            if self.has_16_bit_type:
                return _LayerDiagnosis("weights", f"{evidence}.", ["w16"], layer.sources["weights"])
        return _LayerDiagnosis("weights", f"{evidence}.", ["float"], 1)

    def _diagnose_saturation(self, calibrated: Range, bounds: Range) -> _LayerDiagnosis:
        """Distinguish a quantizer that saturates calibration data from held-out data outside the calibrated range."""
        layer = self.layer
        low, high = calibrated
        lower_bound, upper_bound = bounds
        holdout_low, holdout_high = SensitivityResult(self.evaluation.details).get_observed_range(layer.tensor)
        saturated_excess = max(high - upper_bound, lower_bound - low)
        holdout_excess = max(holdout_high - high, low - holdout_low)
        if saturated_excess > max(holdout_excess, 0.02 * (upper_bound - lower_bound)):
            return self._diagnose_narrow_range(calibrated, bounds)
        evidence = (
            f"{layer.name} reaches [{holdout_low:.3g}, {holdout_high:.3g}] on held-out data, and only [{low:.3g}, "
            f"{high:.3g}] in calibration, so {layer.clipped:.2%} of values saturate."
        )
        return _LayerDiagnosis("drift", evidence, [], 0)

    def _diagnose_narrow_range(self, calibrated: Range, bounds: Range) -> _LayerDiagnosis:
        layer = self.layer
        low, high = calibrated
        lower_bound, upper_bound = bounds
        evidence = (
            f"{layer.name} reaches [{low:.3g}, {high:.3g}], but its range is [{lower_bound:.3g}, "
            f"{upper_bound:.3g}], which saturates {layer.clipped:.2%} of values."
        )
        minmax_width = max(high, 0) - min(low, 0)
        current_width = max(min(upper_bound, high), 0) - min(max(lower_bound, low), 0)
        added_rounding = layer.sources["rounding"] * ((minmax_width / current_width) ** 2 - 1)
        removed_fraction = layer.sources["clipping"] - added_rounding
        if removed_fraction > 0.5:
            return _LayerDiagnosis("clipping", evidence, ["minmax"], removed_fraction)
        return _LayerDiagnosis("clipping", evidence, ["minmax", self.higher_precision], self.activation_fraction)

    def _diagnose_concat(self) -> _LayerDiagnosis | None:
        mismatch = find_concat_scale_mismatch(self.evaluation, self.evaluation.session.layers[self.layer.position])
        if not mismatch:
            return None
        return _LayerDiagnosis("unlike-concat", f"In {self.layer.name}, {mismatch.format_evidence()}.", ["float"], 1)

    def _diagnose_shifted_mean(self, tensor: TensorStatistics) -> _LayerDiagnosis | None:
        low, high = tensor.range
        channel_width = (tensor.highs - tensor.lows).max()
        abs_max = tensor.channel_abs_max
        has_narrow_channels = 0 < _SHIFT_RATIO * channel_width < max(high, 0) - min(low, 0)
        if not has_narrow_channels or _SHIFT_RATIO * np.median(abs_max) <= abs_max.max():
            return None
        evidence = (
            f"The channels of {self.layer.name} vary by at most {channel_width:.3g} "
            f"around means of up to {abs_max.max():.3g}, so most quantization levels are unused."
        )
        return _LayerDiagnosis("shifted-mean", evidence, [self.higher_precision], self.activation_fraction)

    def _diagnose_outlier_channels(self, tensor: TensorStatistics) -> _LayerDiagnosis | None:
        abs_max = tensor.channel_abs_max
        median = float(np.median(abs_max[abs_max > 0])) if abs_max.any() else 0
        if not median or abs_max.max() <= _OUTLIER_RATIO * median:
            return None
        outlier_count = np.count_nonzero(abs_max > max(_OUTLIER_RATIO * median, abs_max.max() / 4))
        evidence = (
            f"In {self.layer.name}, {outlier_count} of {len(abs_max)} channels (such as {abs_max.argmax()}) are up to "
            f"{abs_max.max() / median:.0f} times larger than the median channel."
        )
        return _LayerDiagnosis("outlier-channels", evidence, [self.higher_precision], self.activation_fraction)

    def _diagnose_rounding(self, bounds: Range) -> _LayerDiagnosis:
        layer = self.layer
        evidence = (
            f"The scale of {layer.name} is {get_dtype(layer.precision).compute_scale(*bounds):.3g}, and the output is "
            f"sensitive to it: rounding causes {layer.sources['rounding']:.0%} of the layer's error."
        )
        if layer.sources["clipping"] >= _MIN_NAMED_SOURCE_FRACTION:
            evidence += f" Clipping {layer.clipped:.2%} of its values causes another {layer.sources['clipping']:.0%}."
        return _LayerDiagnosis("rounding", evidence, [self.higher_precision], self.activation_fraction)


def _find_scaler_layers(evaluation: EvaluationResult) -> set[str]:
    """Return the names of the layers that a host split would move off the device, including the inputs."""
    session = evaluation.session
    if evaluation.study.manifest.settings.host_split != "off":
        return set()
    partitioned_nodes = zip(session.graph.nodes, partition_graph(session.graph).nodes, strict=True)
    host_nodes = {node for node, partitioned in partitioned_nodes if partitioned.stage != "device"}
    names = {layer.name for layer in session.layers if layer.nodes[-1] in host_nodes}
    if not names:
        return set()
    return names | {layer.name for layer in session.layers if layer.op == INPUT_OP}


def _diagnose_scaler(evaluation: EvaluationResult, scaler_names: set[str], share: float) -> Diagnosis:
    record = evaluation.record
    # The scaled input is still quantized. Its error is estimated as the mean of the remaining layers.
    remaining_layer_count = max(len(record.layers) - len(scaler_names), 1)
    return Diagnosis(
        cause="scaler-on-device",
        layers=[layer.name for layer in record.layers if layer.name in scaler_names],
        share=share,
        evidence="The model's scaler runs on the device, so raw values and their statistics are quantized to INT8.",
        remedy="",
        expected_gain_db=estimate_gain_db(share - (1 - share) / remaining_layer_count, record.explained),
    )
