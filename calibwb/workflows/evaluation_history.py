"""The record of `evaluate`, and a study's history of them."""

from calibwb.analysis.drift.records import InputDrift, LayerDrift
from calibwb.approval.comparison_store import list_numbered_directories
from calibwb.approval.gates.verdicts import GateResult, Verdict
from calibwb.common.atomic_io import write_directory_atomically
from calibwb.common.findings import Finding
from calibwb.common.record import FrozenModel, Message
from calibwb.metrics.output_error import OutputErrorMetrics, TaskMetricResult
from calibwb.study.paths import EvaluationPaths
from calibwb.study.storage import Study, read_record, write_record


class SignedResult(FrozenModel):
    """The run's simulated figures on the held-out samples. `verdict` is None if the run has no report."""

    verdict: Verdict | None
    samples: int
    outputs: list[OutputErrorMetrics]
    metrics: list[TaskMetricResult]


class EvaluationReport(FrozenModel):
    """The current run on new data. `number` is its position in the study's history, from 1.

    `inputs` has the drifted channels first, and `layers` the most saturated layers first.
    """

    verdict: Verdict
    recalibrate: bool
    summary: Message
    number: int = 0
    created: str
    run: str
    plan_sha256: str
    data: str
    samples: int
    outputs: list[OutputErrorMetrics]
    metrics: list[TaskMetricResult]
    signed: SignedResult
    gates: list[GateResult]
    inputs: list[InputDrift]
    layers: list[LayerDrift]
    findings: list[Finding]


def list_evaluations(study: Study) -> list[EvaluationReport]:
    """Return the study's evaluations, oldest first. They include those of earlier runs and calibrations."""
    paths = (EvaluationPaths(directory).record for directory in list_numbered_directories(study.paths.evaluations))
    return [read_record(path, EvaluationReport) for path in paths if path.exists()]


def store_evaluation(study: Study, report: EvaluationReport) -> EvaluationReport:
    """Append `report` to the history, and return it with its number. Call with the write lock held."""
    directories = list_numbered_directories(study.paths.evaluations)
    report = report.replace(number=int(directories[-1].name) + 1 if directories else 1)
    with write_directory_atomically(study.paths.evaluations / str(report.number)) as directory:
        write_record(EvaluationPaths(directory).record, report)
    return report
