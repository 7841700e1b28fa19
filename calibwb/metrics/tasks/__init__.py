"""Model tasks: one `TaskDefinition` a file, registered in registry.py."""

from calibwb.metrics.tasks.base import UserMetric
from calibwb.metrics.tasks.forecast import arrange_forecasts, arrange_history, compute_forecast_errors
from calibwb.metrics.tasks.registry import DEFINITIONS, TaskKind, TaskSpec, get_metric_specs

__all__ = [
    "DEFINITIONS",
    "TaskKind",
    "TaskSpec",
    "UserMetric",
    "arrange_forecasts",
    "arrange_history",
    "compute_forecast_errors",
    "get_metric_specs",
]
