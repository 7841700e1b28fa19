"""Find the output values that the gated metric judges, to which the default SQNR limit does not apply."""

from dataclasses import dataclass, field

import numpy as np

from calibwb.approval.evidence import Evidence
from calibwb.approval.policy import SignoffPolicy

# Below this SQNR a signal is lost entirely.
LOST_SIGNAL_DB = 3


@dataclass(frozen=True)
class MetricCoverage:
    """What the gated metric judges.

    Attributes:
        masks: For each covered output, whether each of its elements is covered.
        min_db: The SQNR that covered values must still reach, or minus infinity.
    """

    masks: dict[str, np.ndarray] = field(default_factory=dict)
    min_db: float = -np.inf


def find_coverage(evidence: Evidence, policy: SignoffPolicy, metric_name: str) -> MetricCoverage:
    if policy.max_metric_loss is None:
        return MetricCoverage()
    scores = evidence.output_scores
    graph = evidence.study.graph
    summary = scores.get_user_summary()
    if summary and summary.name == metric_name:
        return MetricCoverage({name: np.ones(graph.get_shape(name), bool) for name in summary.outputs})
    definition = evidence.task.definition
    if metric_name not in definition.metrics or evidence.is_task_assumed:
        return MetricCoverage()
    masks = {
        name: definition.find_covered_elements(scores, metric_name, name, graph.get_shape(name))
        for name in definition.covered_outputs
    }
    # Where the labels are mostly noise, even a constant output raises an error such as MAE by under 1%.
    min_db = -np.inf if definition.metrics[metric_name].is_fraction else LOST_SIGNAL_DB
    return MetricCoverage({name: mask for name, mask in masks.items() if mask.any()}, min_db)
