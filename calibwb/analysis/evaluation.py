"""Evaluate a recipe on the held-out samples, and store the result as a run."""

import logging
from dataclasses import dataclass, replace

from calibwb.analysis.attribution import Attribution, attribute_error, choose_sample_budget
from calibwb.analysis.closed_loop import ClosedLoop
from calibwb.analysis.error_jobs import CumulativeErrorJob
from calibwb.analysis.gain_estimation import MAX_ESTIMATED_LAYERS
from calibwb.analysis.histograms import HistogramJob
from calibwb.analysis.job_results import CumulativeErrorResult
from calibwb.analysis.layer_report import LayerReportBuilder
from calibwb.analysis.scoring import create_output_evaluator
from calibwb.analysis.session import QuantizationSession
from calibwb.common.hashing import hash_text
from calibwb.common.record import format_utc_timestamp
from calibwb.graph.io import store_graph
from calibwb.graph.ir import Arrays
from calibwb.metrics.accumulator import Accumulator
from calibwb.metrics.output_error import compute_output_errors, compute_task_metrics
from calibwb.metrics.tasks import UserMetric
from calibwb.quantization.recipe import QuantizationRecipe
from calibwb.quantization.simulator import FakeQuantModel
from calibwb.study.fingerprints import compute_fingerprint
from calibwb.study.schema import RunRecord
from calibwb.study.storage import Study, write_arrays

logger = logging.getLogger(__name__)


@dataclass
class EvaluationResult:
    """A run's record and accumulators. `plan_hash` covers its plan and its tuned constants."""

    study: Study
    session: QuantizationSession
    simulation: FakeQuantModel
    record: RunRecord
    scores: Accumulator
    details: Accumulator
    plan_hash: str
    distilled: Arrays

    def save(self, record: RunRecord) -> None:
        self.study.record_plan_hash(self.plan_hash)
        with self.study.write_run(record.name) as directory:
            if self.session.is_rewritten:
                store_graph(self.session.graph, directory / "model")
            if record.own_model:
                write_arrays(directory / "adjusted.npz", self.simulation.adjusted)
            if self.distilled:
                write_arrays(directory / "distilled.npz", self.distilled)
            self.scores.save(directory / "scores.npz", compress=False)
            self.details.save(directory / "details.npz")
            (directory / "plan.json").write_text(self.simulation.plan.json, encoding="utf-8")
            (directory / "run.json").write_text(record.model_dump_json(), encoding="utf-8")


def evaluate_recipe(
    study: Study,
    session: QuantizationSession,
    recipe: QuantizationRecipe,
    adjusted: Arrays,
    metric: UserMetric | None = None,
    distilled: Arrays | None = None,
) -> EvaluationResult:
    """Measure cumulative error on every held-out sample, and isolated error and shares on a fixed subset.

    Those two use the `distilled` constants as their float reference, since training is not a quantization error.
    """
    distilled = distilled or {}
    simulation = session.build_simulation(recipe, adjusted, session.calibrate_tuned(adjusted))
    plan_hash = hash_text(simulation.plan.json + compute_fingerprint(adjusted))
    cumulative = measure_cumulative_error(study, session, simulation, metric, plan_hash)
    attributed = simulation
    if distilled:
        reference = replace(simulation.reference, graph=session.graph.with_constants(distilled))
        attributed = replace(simulation, reference=reference)
    attribution = attribute_error(session, attributed, study.holdout, cumulative.get_sample_errors(), plan_hash)
    record = _build_run_record(study, session, recipe, attributed, cumulative, attribution)
    logger.info("Output SQNR on %d held-out samples: %.2f dB", len(study.holdout), record.error_db)
    details = _collect_details(study, session, simulation, record)
    details.arrays |= attribution.sensitivity.accumulator.arrays
    return EvaluationResult(study, session, simulation, record, cumulative.accumulator, details, plan_hash, distilled)


def measure_cumulative_error(
    study: Study,
    session: QuantizationSession,
    simulation: FakeQuantModel,
    metric: UserMetric | None = None,
    cache_key: str | None = None,
    title: str = CumulativeErrorJob.title,
) -> CumulativeErrorResult:
    """Score `simulation` on every held-out sample. A user's `metric` can change between calls, and is not cached."""
    evaluator = create_output_evaluator(study, metric)
    job = CumulativeErrorJob(simulation, session.calibrate_probe_weights(), evaluator, title)
    if state := study.manifest.settings.state:
        accumulator = ClosedLoop(study.paths.holdout, state).measure_cumulative_error(job, session.compute)
    else:
        accumulator = session.run_job(job, study.holdout, range(len(study.holdout)), None if metric else cache_key)
    evaluator.finalize(accumulator)
    return CumulativeErrorResult(accumulator)


def _build_run_record(
    study: Study,
    session: QuantizationSession,
    recipe: QuantizationRecipe,
    simulation: FakeQuantModel,
    cumulative: CumulativeErrorResult,
    attribution: Attribution,
) -> RunRecord:
    layers = LayerReportBuilder(simulation, cumulative, attribution).build_reports()
    activations = simulation.plan.activations.values()
    sample_errors = cumulative.get_sample_errors()
    return RunRecord(
        name="",
        created=format_utc_timestamp(),
        profile=session.profile,
        recipe=recipe,
        own_model=bool(simulation.adjusted) or session.is_rewritten,
        quantizers=len(activations),
        wide=sum(encoding.is_16_bit for encoding in activations),
        outputs=compute_output_errors(cumulative.accumulator, study.manifest.task, session.graph.outputs),
        metrics=compute_task_metrics(cumulative.accumulator, study.manifest.task),
        error_db=cumulative.compute_output_sqnr_db(),
        explained=attribution.contributions.total.sum() / sample_errors.mean() if sample_errors.any() else 1,
        weights_share=sum(layer.share * layer.sources["weights"] for layer in layers),
        layers=layers,
        findings=[],
    )


def _collect_details(
    study: Study, session: QuantizationSession, simulation: FakeQuantModel, record: RunRecord
) -> Accumulator:
    """Return every activation's histograms, and the calibration statistics of the worst layers."""
    statistics = session.calibrate()
    indices = study.holdout.select_subset(choose_sample_budget(session.graph).histogram)
    details = session.run_job(HistogramJob(simulation, statistics), study.holdout, indices)
    for layer in record.layers[:MAX_ESTIMATED_LAYERS]:
        details.merge(statistics.export_tensor(layer.tensor))
    return details
