"""Offer a diagnosis's remedy only if the compiler can build it and it gains SQNR on calibration samples."""

import logging

from calibwb.analysis.diagnosis import diagnose_errors
from calibwb.analysis.evaluation import EvaluationResult
from calibwb.analysis.remedy_gain import MIN_GAIN_DB, MeasuredGain, build_variant, measure_gains
from calibwb.analysis.session import QuantizationSession
from calibwb.backends.delivery import resolve_delivery
from calibwb.common.errors import InputError
from calibwb.common.parameters import ParameterReference, format_command_line
from calibwb.graph.passes.partition import partition_graph
from calibwb.metrics.sqnr import compute_sqnr_db
from calibwb.profiles.schema import TargetProfile
from calibwb.quantization.recipe import LayerOverride, QuantizationRecipe
from calibwb.quantization.simulator import FakeQuantModel
from calibwb.study.remedy_commands import STUDY_PLACEHOLDER
from calibwb.study.schema import Diagnosis

logger = logging.getLogger(__name__)

# A gain is measured on at most this fraction of the held-out sample count, which bounds its part of a run's time.
_MAX_SAMPLE_FRACTION = 0.5
_MAX_SAMPLE_COUNT = 256
# A remedy whose first-order estimate is lower is not worth the time to measure it.
_MIN_ESTIMATED_GAIN_DB = 1


def diagnose_run(evaluation: EvaluationResult, run_name: str) -> list[Diagnosis]:
    """Return the causes of a run's error, largest first, with the measured remedies that start from `run_name`."""
    diagnoses = [_select_overrides(evaluation, diagnosis) for diagnosis in diagnose_errors(evaluation)]
    variants = {}
    for index, diagnosis in enumerate(diagnoses):
        if diagnosis.no_remedy_reason:
            continue
        try:
            variants[index] = _build_remedied_model(evaluation, diagnosis)
        except InputError as error:
            # For example, the overrides would leave no layer quantized.
            logger.debug("The remedy for %s has no plan: %s", diagnosis.cause, error)
            diagnoses[index] = _withhold_remedy(diagnosis, "The overrides for this give no valid quantized model.")
    if not variants:
        return diagnoses
    max_sample_count = min(int(_MAX_SAMPLE_FRACTION * len(evaluation.study.holdout)), _MAX_SAMPLE_COUNT)
    gains = measure_gains(evaluation.session, evaluation.simulation, list(variants.values()), max_sample_count)
    drift_share = _compute_drift_share(evaluation, diagnoses)
    for index, gain in zip(variants, gains, strict=True):
        logger.info("The remedy for %s: %s", diagnoses[index].cause, gain)
        diagnoses[index] = _apply_measurement(evaluation, run_name, diagnoses[index], gain, drift_share)
    return diagnoses


def _withhold_remedy(diagnosis: Diagnosis, reason: str) -> Diagnosis:
    logger.info("No remedy for %s: %s", diagnosis.cause, reason)
    return diagnosis.replace(overrides=[], expected_gain_db=0.0, no_remedy_reason=reason)


def _select_overrides(evaluation: EvaluationResult, diagnosis: Diagnosis) -> Diagnosis:
    """Return `diagnosis` with its overrides that are new and that compile.py applies, or with the reason for none."""
    if diagnosis.cause == "drift":
        reason = (
            "Calibration samples cannot measure a remedy for this. Collect again with data that reaches such values."
        )
        return _withhold_remedy(diagnosis, reason)
    if diagnosis.cause == "scaler-on-device":
        return diagnosis
    record = evaluation.record
    applied = record.recipe.resolve_overrides(evaluation.session.layers)
    deliverable = [text for item in diagnosis.overrides if (text := _find_deliverable_override(item, record.profile))]
    overrides = [text for text in dict.fromkeys(deliverable) if not _is_applied(text, applied)]
    if not deliverable:
        return _withhold_remedy(diagnosis, f"compile.py for {record.profile.name} applies no override for this.")
    if not overrides:
        return _withhold_remedy(diagnosis, "This run already has the overrides for this.")
    if diagnosis.expected_gain_db < _MIN_ESTIMATED_GAIN_DB:
        return _withhold_remedy(diagnosis, f"An override is estimated to gain under {_MIN_ESTIMATED_GAIN_DB} dB.")
    return diagnosis.replace(overrides=overrides)


def _find_deliverable_override(text: str, profile: TargetProfile) -> str | None:
    """Return the override `text`, or 16 bits in place of float, if the compile.py of `profile` applies it."""
    override = LayerOverride.from_text(text)
    if not resolve_delivery(QuantizationRecipe(overrides=[override]), profile).dropped:
        return text
    if override.precision == "float" and profile.wide_type:
        return _find_deliverable_override(f"{override.layers}=16", profile)
    return None


def _is_applied(text: str, applied: dict[str, LayerOverride]) -> bool:
    override = LayerOverride.from_text(text)
    existing = applied.get(override.layers)
    if existing is None:
        return False
    return all(getattr(existing, key) == value for key, value in override if value is not None and key != "layers")


def _build_remedied_model(evaluation: EvaluationResult, diagnosis: Diagnosis) -> FakeQuantModel:
    session = evaluation.session
    if diagnosis.cause == "scaler-on-device":
        graph = partition_graph(evaluation.study.graph)
        split = QuantizationSession(graph, session.profile, session.calibration, session.compute, task=session.task)
        return split.build_simulation(QuantizationRecipe(), {}, split.calibrate())
    recipe = evaluation.record.recipe
    recipe = recipe.replace(overrides=[*recipe.overrides, *map(LayerOverride.from_text, diagnosis.overrides)])
    base = evaluation.simulation
    return build_variant(base, session.build_plan(recipe, base.adjusted, session.calibrate_tuned(base.adjusted)))


def _compute_drift_share(evaluation: EvaluationResult, diagnoses: list[Diagnosis]) -> float:
    """Return the share of the held-out error that calibration samples lack, and that no other remedy removes."""
    names = {name for diagnosis in diagnoses if diagnosis.cause == "drift" for name in diagnosis.layers}
    return sum(layer.share * layer.sources["clipping"] for layer in evaluation.record.layers if layer.name in names)


def _apply_measurement(
    evaluation: EvaluationResult, run_name: str, diagnosis: Diagnosis, gain: MeasuredGain, drift_share: float
) -> Diagnosis:
    diagnosis = diagnosis.replace(measured_samples=gain.sample_count)
    gain_db = compute_sqnr_db(1, drift_share + (1 - drift_share) * 10 ** (-gain.gain_db / 10))
    if gain.gain_db < max(MIN_GAIN_DB, 2 * gain.standard_error_db):
        return _withhold_remedy(
            diagnosis, f"The remedy for this alone shows no clear gain on {gain.sample_count} calibration samples."
        )
    if gain_db < MIN_GAIN_DB:
        return _withhold_remedy(diagnosis, "The drift would hide the gain of a remedy for this.")
    return diagnosis.replace(
        remedy=_format_command(evaluation, run_name, diagnosis),
        expected_gain_db=gain_db,
        standard_error_db=gain.standard_error_db,
    )


def _format_command(evaluation: EvaluationResult, run_name: str, diagnosis: Diagnosis) -> str:
    manifest = evaluation.study.manifest
    if diagnosis.cause == "scaler-on-device":
        keywords = {"data": manifest.data} | manifest.settings.model_dump(exclude={"host_split"}, exclude_defaults=True)
        if manifest.eval_data:
            keywords["eval_data"] = manifest.eval_data
        keywords |= {"host_split": "auto", "out": f"{STUDY_PLACEHOLDER}-split"}
        return format_command_line(ParameterReference("collect", [manifest.model], keywords))
    keywords = {"base": run_name, "overrides": diagnosis.overrides}
    # A run for another target must be named, since it cannot become current.
    if evaluation.record.profile != manifest.profile:
        keywords["name"] = "remedy"
    return format_command_line(ParameterReference("analyze", [STUDY_PLACEHOLDER], keywords))
