"""Recognize a run whose quantized model is destroyed, and not merely less accurate."""

from collections.abc import Sequence

from calibwb.metrics.output_error import OutputErrorMetrics, TaskMetricResult
from calibwb.metrics.sqnr import MAX_SQNR_DB
from calibwb.metrics.tasks.registry import CUSTOM_METRIC, get_metric_specs
from calibwb.metrics.value_formatting import format_metric_value

# The share of FP32's score, or of the words or characters, whose loss destroys a model.
_MAX_LOST_FRACTION = 0.25
# At this SQNR the error has half the amplitude of the signal.
_MIN_CENTRED_DB = 6
_ACCURATE_DB = 20


def describe_destruction(outputs: Sequence[OutputErrorMetrics], metrics: Sequence[TaskMetricResult]) -> str | None:
    """Return the figure that shows the model to be destroyed, or None if it is not.

    A built-in score or error rate decides if there is one, and otherwise each output's centred SQNR.
    """
    specs = get_metric_specs()
    # An output without a signal is constant in FP32 too.
    centred = {output.name: db for output in outputs if (db := output.centred_db) is not None and db > -MAX_SQNR_DB}
    is_accurate = bool(centred) and min(centred.values()) >= _ACCURATE_DB
    for metric in metrics:
        spec = specs.get(metric.name)
        # The task may be a guess, and the argmax of an accurate regression flips without harm.
        is_unreliable = metric.name == CUSTOM_METRIC or (metric.name == "agreement" and is_accurate)
        if spec is None or not spec.is_fraction or is_unreliable:
            continue
        max_loss = 100 * _MAX_LOST_FRACTION * (metric.fp32 if spec.is_score else 1)
        if spec.compute_loss(metric.fp32, metric.int8) > max_loss:
            fp32, int8 = (format_metric_value(metric.name, value) for value in (metric.fp32, metric.int8))
            return f"{metric.title} goes from {fp32} in FP32 to {int8}"
        return None
    worst = min(centred, key=centred.__getitem__, default=None)
    if worst is not None and centred[worst] < _MIN_CENTRED_DB:
        return f"the centred SQNR of '{worst}' is {centred[worst]:.1f} dB"
    return None
