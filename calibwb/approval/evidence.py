"""The data of one run that the gates evaluate."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from calibwb.analysis.scoring import get_holdout_blocks
from calibwb.collectors.task_inference import TASK_ASSUMED
from calibwb.common.findings import Finding, sort_by_severity
from calibwb.metrics.accumulator import Accumulator
from calibwb.metrics.scores import OutputScores
from calibwb.metrics.tasks import TaskSpec
from calibwb.samples.sample_store import SampleMetadata
from calibwb.samples.stretches import list_result_outputs
from calibwb.study.storage import StoredRun, Study


@dataclass(frozen=True)
class Evidence:
    """The `scores` of the graph `outputs` on the held-out samples of `study`, and the open `findings`."""

    study: Study
    scores: Accumulator
    outputs: list[str]
    findings: list[Finding]

    @property
    def task(self) -> TaskSpec:
        return self.study.manifest.task

    @property
    def entries(self) -> list[SampleMetadata]:
        return self.study.holdout.entries

    @property
    def output_scores(self) -> OutputScores:
        return OutputScores(self.scores)

    @cached_property
    def blocks(self) -> np.ndarray:
        return get_holdout_blocks(self.study)

    @cached_property
    def distinct_indices(self) -> np.ndarray:
        """The index of the first sample with each id, in order of id. A repeated sample is no new evidence."""
        return np.unique([entry.id for entry in self.entries], return_index=True)[1]

    @cached_property
    def is_distinct(self) -> np.ndarray:
        """`distinct_indices` as a Boolean mask."""
        return np.isin(np.arange(len(self.entries)), self.distinct_indices)

    @cached_property
    def input_dependent_tensors(self) -> set[str]:
        graph = self.study.graph
        return {*graph.inputs, *(name for node in graph.find_downstream_nodes(graph.inputs) for name in node.outputs)}

    @property
    def is_task_assumed(self) -> bool:
        """Whether `collect` had no evidence for the task, so that the gates of every possible task apply."""
        return any(item.code == TASK_ASSUMED for item in self.findings)

    def load_truth(self, index: int) -> np.ndarray | None:
        """Return the labels of the held-out sample `index`, decoded to one value a position."""
        (truth,) = self.study.holdout.load_ground_truth([index])
        if truth is None or not self.task.has_truth:
            return None
        return self.task.definition.decode_truth(truth[None], self.study.graph.get_shape(self.task.output))[0]


def build_evidence(run: StoredRun, scores: Accumulator, findings: list[Finding]) -> Evidence:
    """Combine `scores`, which are simulated or from a device, with the study of `run` and the open `findings`."""
    outputs = list_result_outputs((output.name for output in run.record.outputs), run.study.manifest.settings.state)
    return Evidence(run.study, scores, outputs, sort_by_severity(findings))
