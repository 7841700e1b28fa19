"""calibwb evaluate: the current run, unchanged, on new data."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from calibwb.analysis.drift.independent_samples import find_sample_drift
from calibwb.analysis.drift.layers import find_layer_drift
from calibwb.analysis.drift.records import InputDrift
from calibwb.analysis.drift.series import find_series_drift
from calibwb.analysis.evaluation import measure_cumulative_error
from calibwb.analysis.job_results import CumulativeErrorResult
from calibwb.analysis.session import QuantizationSession
from calibwb.approval.evidence import Evidence, build_evidence
from calibwb.approval.policy import load_policy
from calibwb.collectors.stored_model import StoredModel
from calibwb.common import progress
from calibwb.common.atomic_io import create_sibling_temp_directory
from calibwb.common.findings import create_finding, sort_by_severity
from calibwb.common.hashing import hash_path
from calibwb.common.keywords import reject_unknown_keywords
from calibwb.common.record import format_utc_timestamp
from calibwb.metrics.output_error import compute_output_errors, compute_task_metrics
from calibwb.metrics.tasks import TaskSpec, UserMetric
from calibwb.quantization.simulator import FakeQuantModel
from calibwb.report.standing import load_study_policy
from calibwb.report.summary import load_run_report
from calibwb.samples.sample_store import SampleStore, escape_surrogates
from calibwb.samples.stretches import VALIDATION_DIRECTORY
from calibwb.study.paths import StudyPaths
from calibwb.study.storage import StoredRun, Study
from calibwb.workflows import evaluation_verdict
from calibwb.workflows.evaluation_history import EvaluationReport, SignedResult, store_evaluation
from calibwb.workflows.evaluation_samples import NewSamples, ReadOptions, read_new_samples
from calibwb.workflows.execution import freeze_garbage_collector, load_metric_function, parse_execution_config

_MAX_REPORTED_CHANNELS = 256


class _EvaluationStudy(Study):
    """The model and calibration samples of `study`, with new samples in place of the held-out ones."""

    def __init__(self, study: Study, paths: StudyPaths, samples: NewSamples) -> None:
        super().__init__(study.path)
        self.paths = paths
        self.manifest = study.manifest.replace(task=samples.task, holdout=len(samples.store), eval_data="new data")
        self.graph = study.graph
        self.calibration = study.calibration
        self.holdout = samples.store


class _FrozenSession(QuantizationSession):
    """A session that never calibrates. The probes' weights serve only attribution, which an evaluation omits."""

    def calibrate_probe_weights(self) -> dict[str, float]:
        return dict.fromkeys(self.build_reference().probes, 1.0)


@dataclass(frozen=True)
class _Scorer:
    run: StoredRun
    session: QuantizationSession
    simulation: FakeQuantModel
    metric: UserMetric | None

    def score_samples(self, paths: StudyPaths, samples: NewSamples) -> Evidence:
        """Simulate the run on `samples`, which are stored in `paths.holdout`."""
        study = _EvaluationStudy(self.run.study, paths, samples)
        scores = measure_cumulative_error(study, self.session, self.simulation, self.metric).accumulator
        return replace(build_evidence(self.run, scores, study.manifest.findings), study=study)

    def score_holdout_alike(self, new_task: TaskSpec, signed: Evidence) -> Evidence:
        """Return `signed`, or if the new samples lack its labels or its custom metric, the holdout scored as theirs."""
        task = signed.task.replace(has_truth=signed.task.has_truth and new_task.has_truth)
        has_custom_metric = evaluation_verdict.has_custom_metric(signed.output_scores)
        if task == signed.task and has_custom_metric == (self.metric is not None):
            return signed
        study = self.run.study
        return self.score_samples(study.paths, NewSamples(study.holdout, task, []))


@reject_unknown_keywords
def evaluate(
    study: str | Path,
    data: Any,
    *,
    labels: str | Path | None = None,
    samples: int | None = None,
    policy: str | Path | None = None,
    columns: Sequence[str] | str | None = None,
    classes: Sequence[str] | str | None = None,
    split: str | None = None,
    transform: str | Callable[[Any], Any] | None = None,
    metric: str | UserMetric | None = None,
    device: str = "cpu",
    memory: str | float | None = None,
    batch: int | None = None,
    cluster: str | None = None,
) -> EvaluationReport:
    """Simulate the current run on new data, with its preprocessing and ranges frozen, and add it to the history.

    Only STUDY/evaluations/ and the cache change, so compiler/ and every approval stay as they are.

    Args:
        study: The study's directory.
        data: Any source that `collect` reads, of the same kind as the study's.
        labels: The ground truth, as in `collect`. By default, the study's label column or class directories.
        samples: The number of samples, windows or frames. By default, windows cover every step of a series.
        policy: A TOML file of limits. By default, the policy of the study's latest report.
        columns: The columns in the model's order, if they have other names than in the study.
        classes: The class names in the order of the model's output, if they differ from the study's.
        split: The split of a Hugging Face data set. By default, the study's.
        transform: The study's transform, if it was a Python function or its file has moved.
        metric: A custom metric, as in `analyze`.
        device: "cpu", "cuda" or "cuda:N".
        memory: A memory limit such as "4GB".
        batch: The number of samples in a batch.
        cluster: The address of a Dask scheduler.

    Returns:
        The verdict, whether to recalibrate, the figures beside the signed ones, and the drift of inputs and layers.

    Raises:
        InputError: The study has no current run, `data` cannot be read as the study's data was, or `policy` applies
            neither to `data` nor to the held-out samples.
    """
    opened_study = Study(study)
    run = opened_study.load_run()
    manifest = opened_study.manifest
    report = load_run_report(run)
    limits = load_policy(policy, manifest.task) if policy else load_study_policy(opened_study)
    user_metric = load_metric_function(metric)
    execution = parse_execution_config(device, memory, batch, cluster)
    model = StoredModel.from_graph(opened_study.graph, opened_study.paths.model, manifest.settings.state)
    options = ReadOptions(labels, samples, columns, classes, split, transform)
    with (
        opened_study.lock_for_writing(),
        create_sibling_temp_directory(opened_study.paths.evaluations) as temp_directory,
        freeze_garbage_collector(),
    ):
        progress.report_progress("Reading the data")
        temp_paths = StudyPaths(temp_directory)
        new_samples = read_new_samples(opened_study, model, data, options, temp_paths)
        session = _FrozenSession(run.graph, run.record.profile, opened_study.calibration, execution, task=manifest.task)
        scorer = _Scorer(run, session, FakeQuantModel(session.build_reference(), run.plan, run.adjusted), user_metric)
        evidence = scorer.score_samples(temp_paths, new_samples)
        cumulative = CumulativeErrorResult(evidence.scores)
        layers = find_layer_drift(run, session, scorer.simulation, new_samples.store, cumulative)
        progress.report_progress("Comparing the inputs")
        inputs = _find_input_drift(opened_study, new_samples, model.batch_size)
        drift = list(evaluation_verdict.describe_drift(inputs, layers))

        signed_evidence = build_evidence(run, run.scores, manifest.findings)
        comparable_evidence = scorer.score_holdout_alike(new_samples.task, signed_evidence)
        rescored_evidence = None if comparable_evidence is signed_evidence else comparable_evidence
        gates = evaluation_verdict.evaluate_new_gates(run, evidence, rescored_evidence, limits, new_samples.findings)
        outputs = compute_output_errors(evidence.scores, evidence.task, [item.name for item in run.record.outputs])
        sqnr_drop = evaluation_verdict.compute_sqnr_drop(run.record.outputs, outputs, evidence)
        decision = evaluation_verdict.decide_recalibration(gates, sqnr_drop, drift)
        findings = [*drift, *gates.findings, *new_samples.findings]
        if report is None:
            message = f"The run '{run.record.name}' has no report, so it is compared with its held-out figures."
            findings.append(create_finding("note", "not-signed", "", message))
        evaluation = EvaluationReport(
            verdict=decision.verdict,
            recalibrate=decision.recalibrate,
            summary=decision.summary,
            created=format_utc_timestamp(),
            run=run.record.name,
            plan_sha256=hash_path(run.directory / "plan.json"),
            data=escape_surrogates(str(data)) if isinstance(data, str | Path) else f"a {type(data).__name__}",
            samples=len(new_samples.store),
            outputs=outputs,
            metrics=compute_task_metrics(evidence.scores, evidence.task),
            signed=SignedResult(
                verdict=report.verdict if report else None,
                samples=manifest.holdout,
                outputs=run.record.outputs,
                metrics=compute_task_metrics(comparable_evidence.scores, comparable_evidence.task),
            ),
            gates=gates.new,
            inputs=inputs[:_MAX_REPORTED_CHANNELS],
            layers=layers,
            findings=sort_by_severity(findings),
        )
        return store_evaluation(opened_study, evaluation)


def _find_input_drift(study: Study, samples: NewSamples, batch_size: int) -> list[InputDrift]:
    """Return every channel, the drifted ones first. The windows in a fixed batch have no recorded steps."""
    manifest = study.manifest
    if manifest.settings.state:
        validation = SampleStore(study.paths.calibration / VALIDATION_DIRECTORY)
        channels = find_series_drift(manifest, [validation, study.holdout], samples.store, samples.columns)
    elif manifest.task.span is not None and batch_size == 1:
        channels = find_series_drift(manifest, [study.calibration, study.holdout], samples.store, samples.columns)
    else:
        channels = find_sample_drift(manifest, study.calibration, study.holdout, samples.store, batch_size)
    return sorted(channels, key=lambda channel: not channel.changes)
