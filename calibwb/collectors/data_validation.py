"""Find calibration data that a compiler accepts, but that gives wrong quantization ranges."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from calibwb.collectors.source_model import SourceModel
from calibwb.common.findings import Finding, Severity, create_finding
from calibwb.common.formatting import format_name_list
from calibwb.graph import op_traits
from calibwb.graph.ir import Arrays, Graph
from calibwb.graph.ort_runner import OrtGraphRunner
from calibwb.metrics.tasks import TaskSpec
from calibwb.metrics.tasks.base import TaskSample
from calibwb.samples.sample_store import Sample, SampleStore

_FAULTS = {
    "all-zero": ("are all zero", "A runtime worker has crashed on such an input without a message. Use real data."),
    "non-finite": ("hold NaN or infinity", "Remove them, or fill gaps with the sample's mean."),
    "constant": ("hold one value throughout", "Check the preprocessing, or exclude constant segments."),
    "duplicate": ("repeat an earlier sample", "Remove the duplicates; they do not change the ranges."),
}
# A layer trained on normalized inputs has an output RMS of a few units.
_MAX_FIRST_LAYER_RMS = 25
_MIN_RAW_PIXEL_PEAK = 32
_MAX_PIXEL_VALUE = 255
# Drift is more than this fraction of values outside the calibrated range, widened by this fraction of its width.
_MAX_DRIFT_FRACTION = 0.001
_DRIFT_MARGIN = 0.1


class SampleStatistics:
    """The count, the per-input ranges and the faults of a stream of samples."""

    def __init__(self) -> None:
        self.count = 0
        self.ranges: dict[str, tuple[float, float]] = {}
        self.first_sample: Arrays = {}
        self._origins_by_fault: dict[str, list[str]] = defaultdict(list)
        self._ids: set[str] = set()

    def add_sample(self, inputs: Arrays, origin: str) -> None:
        self.count += 1
        ranges = {name: (float(array.min()), float(array.max())) for name, array in inputs.items() if array.size}
        if not np.isfinite(list(ranges.values())).all():
            self._origins_by_fault["non-finite"].append(origin)
            return
        tensor_ranges = [bounds for name, bounds in ranges.items() if inputs[name].size > 1]
        sample_id = Sample(inputs, origin).id
        if tensor_ranges and all(low == high for low, high in tensor_ranges):
            code = "constant" if any(low for low, _ in tensor_ranges) else "all-zero"
            self._origins_by_fault[code].append(origin)
        elif sample_id in self._ids:
            self._origins_by_fault["duplicate"].append(origin)
        self._ids.add(sample_id)
        self.first_sample = self.first_sample or inputs
        for name, (low, high) in ranges.items():
            previous_low, previous_high = self.ranges.get(name, (low, high))
            self.ranges[name] = min(low, previous_low), max(high, previous_high)

    def list_findings(self, graph: Graph) -> list[Finding]:
        """Return the faults of the samples as inputs of `graph`."""
        findings = []
        for code, (description, fix) in _FAULTS.items():
            if origins := self._origins_by_fault[code]:
                is_majority = 2 * len(origins) > self.count
                is_error = code == "non-finite" or (is_majority and code != "duplicate")
                severity: Severity = "error" if is_error else "warning"
                message = f"{len(origins)} of {self.count} samples {description}: {format_name_list(origins)}."
                findings.append(create_finding(severity, code, origins[0], message, fix))
        return findings + _check_normalization(graph, self)


def _check_normalization(graph: Graph, statistics: SampleStatistics) -> list[Finding]:
    """Return a warning if the samples look like raw pixels and the first Conv of `graph` expects normalized ones."""
    first_layer = next((node for node in graph.nodes if op_traits.get_weight_operands(graph, node)), None)
    pixel_inputs = [
        name
        for name, (low, high) in statistics.ranges.items()
        if low >= 0 and _MIN_RAW_PIXEL_PEAK < high <= _MAX_PIXEL_VALUE
    ]
    if not first_layer or first_layer.op != "Conv" or not pixel_inputs:
        return []
    # Single-channel models are exempt: digit classifiers take raw pixels, and have large activations.
    if graph.get_shape(first_layer.inputs[0])[1] == 1:
        return []
    if any(array.shape != graph.get_shape(name) for name, array in statistics.first_sample.items()):
        return []
    runner = OrtGraphRunner(graph.extract_subgraph(graph.inputs, [first_layer.output]))
    activation_rms = float(np.sqrt(np.mean(runner(statistics.first_sample)[first_layer.output] ** 2)))
    if activation_rms < _MAX_FIRST_LAYER_RMS:
        return []
    name = pixel_inputs[0]
    message = (
        f"The values range from 0 to {statistics.ranges[name][1]:g}, like raw pixels, and the first layer's output has "
        f"an RMS of {activation_rms:.0f}, where a few units are usual. The model probably expects normalized values."
    )
    fix = "Normalize as in training, with `preset`, or with `mean` and `std`."
    return [create_finding("warning", "not-normalised", name, message, fix)]


def check_drift(calibrated_ranges: dict[str, tuple[float, float]], holdout: Iterable[Arrays]) -> list[Finding]:
    """Return a warning for each float input whose values in `holdout` lie well outside `calibrated_ranges`."""
    fractions_outside: dict[str, list[float]] = defaultdict(list)
    for sample in holdout:
        for name, (low, high) in calibrated_ranges.items():
            values = sample[name]
            if values.dtype.kind == "f" and low > -1e30:
                # A quantization range always includes 0.
                low = min(low, 0)
                high = max(high, 0)
                margin = _DRIFT_MARGIN * (high - low)
                fractions_outside[name].append(float(np.mean((values < low - margin) | (values > high + margin))))
    findings = []
    for name, fractions in fractions_outside.items():
        if np.mean(fractions) > _MAX_DRIFT_FRACTION:
            low, high = calibrated_ranges[name]
            message = (
                f"{np.mean(fractions):.1%} of held-out values lie well outside the calibrated range "
                f"[{low:.4g}, {high:.4g}], and will be clipped."
            )
            fix = "Calibrate on data that covers the range of the production inputs, or normalize each sample."
            findings.append(create_finding("warning", "drift", name, message, fix))
    return findings


def check_fp32_outputs(model: SourceModel, task: TaskSpec, samples: SampleStore) -> list[Finding]:
    """Return the task's findings about the FP32 model on the labelled `samples`."""
    if not task.has_truth:
        return []
    labelled = [index for index, entry in enumerate(samples.entries) if entry.truth]

    def run_sample(index: int) -> TaskSample:
        batch = samples.load([index])
        output = model.run(batch.get_sample(0))[task.output][None]
        return TaskSample(batch.inputs[model.primary_input], output, batch.frames, batch.truths[0])

    # The order of the ids is a fixed shuffle, so any prefix of it is a random subset.
    order = sorted(labelled, key=lambda index: samples.entries[index].id)
    return task.definition.check_fp32_model(map(run_sample, order))
