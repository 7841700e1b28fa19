"""Name, protect and store the runs that `analyze` and `tune` create."""

import logging
import re
from contextlib import suppress
from pathlib import Path

from calibwb.analysis.evaluation import EvaluationResult
from calibwb.analysis.run_checks import check_run
from calibwb.approval.approval_log import read_decisions
from calibwb.backends.artifact_hashes import hash_entry
from calibwb.backends.artifacts import activate_run
from calibwb.backends.delivered_run import DeliveredRun
from calibwb.backends.layer_names import LayerNames, store_layer_names
from calibwb.common.atomic_io import recover_interrupted_swap
from calibwb.common.errors import InputError
from calibwb.common.findings import sort_by_severity
from calibwb.common.hashing import hash_path
from calibwb.metrics.tasks import UserMetric
from calibwb.quantization.recipe import QuantizationRecipe
from calibwb.study.remedy_commands import relocate_remedies
from calibwb.study.schema import RunRecord, TuningHistory
from calibwb.study.storage import Study
from calibwb.tuning.remedies import diagnose_run

logger = logging.getLogger(__name__)

# A generated name is a prefix of at most this length, and a number.
MAX_NAME_PREFIX_LENGTH = 50


def open_study_for_run(path: str | Path, name: str | None, base: str | None = None) -> Study:
    """Open the study, and raise InputError before any computation if a run called `name` cannot be stored."""
    study = Study(path)
    if name:
        study.check_run_directory(name)
    check_run_replaceable(study, name, base)
    if not study.manifest.holdout:
        raise InputError(
            f"{study.path} has no held-out samples to measure on. Collect with `holdout=N` or `eval_data`."
        )
    return study


def store_run(
    evaluation: EvaluationResult,
    name: str,
    activate: bool,
    tuning: TuningHistory | None = None,
    layer_names: LayerNames | None = None,
    metric: UserMetric | None = None,
) -> RunRecord:
    """Add findings and diagnoses, store the run, and write compiler/ from it if `activate` or it is current.

    Whether compile.py builds the run changes with its layer names, so those findings are returned but not stored.
    """
    study = evaluation.study
    findings = [*evaluation.record.findings, *check_run(evaluation)]
    record = evaluation.record.replace(name=name, tuning=tuning, findings=sort_by_severity(findings))
    record = record.replace(diagnoses=diagnose_run(evaluation, name))
    evaluation.save(record)
    logger.info("Stored the run '%s' in %s", name, study.path)
    run = study.load_run(name)
    run.record = relocate_remedies(record, study.path)
    store_layer_names(run, layer_names or {})
    delivered = DeliveredRun(run, evaluation.session, metric)
    findings += delivered.list_warnings()
    if activate or name == study.current.run:
        findings += activate_run(delivered)
    evaluation.session.clear_checkpoints()
    return run.record.replace(findings=sort_by_severity(findings))


def check_run_replaceable(study: Study, name: str | None, base: str | None = None) -> None:
    """Raise InputError if a run called `name` is tuned or approved. An experiment on `base` may be repeated."""
    if name and (reason := _get_protection_reason(study, name, base)):
        raise InputError(f"The run '{name}' {reason}, and a new run would replace it. Choose another `name`.")


def _get_protection_reason(study: Study, name: str, base: str | None = None) -> str:
    """Return why the run `name` must not be replaced, or "" if it may be."""
    directory = study.get_run_directory(name)
    recover_interrupted_swap(directory)
    if not (directory / "run.json").exists():
        return ""
    if _is_approved(study, name):
        return "is approved"
    with suppress(InputError):
        if study.load_run(name).record.tuning:
            return "holds tuned weights and ranges"
    if (directory / "adjusted.npz").exists():
        weights = _hash_weights(directory)
        if not base or weights != _hash_weights(study.get_run_directory(base)):
            return "holds tuned weights"
    return ""


def _is_approved(study: Study, name: str) -> bool:
    """Return whether an approval covers the run. A stale one counts, since undoing the change restores it."""
    directory = study.get_run_directory(name)
    plan_hash = hash_entry(directory / "plan.json")
    approved_hashes = {
        decision.covers.get("run")
        for decision in read_decisions(study.paths.approvals)
        if decision.decision == "approved" and decision.covers.get("plan") == plan_hash
    }
    if not approved_hashes:
        return False
    # Several runs can have this plan. If an approved directory has changed, any of them may be that run.
    run_hashes = {hash_path(study.get_run_directory(run_name)) for run_name in study.list_run_names()}
    return hash_path(directory) in approved_hashes or not approved_hashes <= run_hashes


def _hash_weights(run_directory: Path) -> list[str]:
    return [hash_entry(run_directory / name) for name in ("adjusted.npz", "model/weights.bin")]


def choose_run_name(study: Study, recipe: QuantizationRecipe, base: str | None) -> str:
    """Return the name of a replaceable run with the same recipe, or else an unused name."""
    if base:
        return study.find_unused_run_name(base[:MAX_NAME_PREFIX_LENGTH])
    prefix = recipe.method
    for name in study.list_run_names():
        if re.fullmatch(rf"{prefix}(-\d+)?", name) and not _get_protection_reason(study, name):
            try:
                existing = study.load_run(name).record
            except InputError:
                return name
            if existing.recipe == recipe and existing.profile == study.manifest.profile and not existing.own_model:
                return name
    return study.find_unused_run_name(prefix)
