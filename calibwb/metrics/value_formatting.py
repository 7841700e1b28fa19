"""Format the value of a task metric. Records keep fractions, and text shows percentages."""

from calibwb.metrics.tasks.registry import CUSTOM_METRIC, get_metric_specs

# Scores that are not fractions of anything.
_UNITLESS_SCORES = ("cosine", CUSTOM_METRIC)


def format_metric_value(name: str, value: float) -> str:
    """Return `value` of the task metric `name`: as a percentage if it is an accuracy, an overlap or an error rate."""
    return format_percentage(value) if is_percentage_metric(name) else f"{value:.4g}"


def is_percentage_metric(name: str) -> bool:
    spec = get_metric_specs().get(name)
    return spec is not None and spec.is_fraction and name not in _UNITLESS_SCORES


def format_percentage(fraction: float) -> str:
    """Return `fraction` with one decimal. Only exactly 0 and 1 are shown as 0.0% and 100.0%."""
    if 0.9995 <= fraction < 1:
        return ">99.9%"
    return "<0.1%" if 0 < fraction < 0.0005 else f"{fraction:.1%}"
