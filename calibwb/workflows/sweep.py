"""calibwb sweep: one model and one set of samples, checked and tuned for each of several targets."""

import logging
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import AbstractContextManager
from contextvars import copy_context
from pathlib import Path
from typing import Any

import calibwb
from calibwb.approval.gates.evaluation import aggregate_verdicts
from calibwb.approval.policy import SignoffPolicy, load_policy
from calibwb.approval.report import evaluate_run, summarize_gates
from calibwb.approval.scheme import describe_scheme
from calibwb.backends.artifacts import build_partitioned_model
from calibwb.backends.compiler_files import MODEL_FILE
from calibwb.collectors.stored_model import StoredModel
from calibwb.common import progress
from calibwb.common.atomic_io import link_or_copy, write_text_atomically
from calibwb.common.errors import InputError
from calibwb.common.findings import Finding, create_finding
from calibwb.common.keywords import reject_unknown_keywords
from calibwb.common.record import format_utc_timestamp
from calibwb.compatibility import checks
from calibwb.graph.passes.canonicalize import canonicalize_graph
from calibwb.graph.passes.forward_batchnorm import fold_batchnorm_forward
from calibwb.profiles.loader import load_profile
from calibwb.profiles.schema import ARITHMETIC_FIELDS, TargetProfile, list_profile_names
from calibwb.report.document import render_svg
from calibwb.report.standing import load_study_policy
from calibwb.samples.sample_store import SampleStore
from calibwb.study.paths import StudyPaths
from calibwb.study.replacement import replace_study
from calibwb.study.storage import Study, is_study, write_record
from calibwb.tuning.budget import Budget
from calibwb.tuning.effort import Deadline, EffortName, get_effort
from calibwb.workflows import run_state
from calibwb.workflows.execution import load_metric_function, parse_execution_config
from calibwb.workflows.run_inputs import FileHasher
from calibwb.workflows.run_lifecycle import open_study_for_run
from calibwb.workflows.run_state import PipelineState, StepRecord
from calibwb.workflows.study_creation import DrawnSamples, Origins, write_study
from calibwb.workflows.sweep_results import ProfileEvidence, SweepResult, TargetResult, hash_sweep_source
from calibwb.workflows.sweep_tables import plot_targets

logger = logging.getLogger(__name__)

_CHART_WIDTH = 480


@reject_unknown_keywords
def sweep(
    study: str | Path,
    targets: Sequence[str] | str,
    *,
    effort: EffortName = "default",
    time_limit: str | float | None = None,
    budget: str | float | None = None,
    policy: str | Path | None = None,
    metric: str | None = None,
    device: str = "cpu",
    memory: str | float | None = None,
    batch: int | None = None,
    cluster: str | None = None,
) -> SweepResult:
    """Check and tune the study's model for each target, on the study's own samples.

    Each target gets a complete study in STUDY/sweep/NAME/, and one that already has a run with these options is not
    tuned again. The study's own runs, compiler/ and approvals do not change.

    Args:
        study: The study's directory.
        targets: Names or profile files, as a list or comma-separated. `rknn:rk3576` selects a chip.
        effort: The effort of each `tune`: "fast", "default" or "max".
        time_limit: The longest time for each target's search, in seconds or as "10m".
        budget: The 16-bit budget of `tune`, for the targets that have a 16-bit type.
        policy: A TOML file of limits. By default, the policy of the study's report, or else the task's.
        metric: A custom metric's "file.py:function" name.
        device: "cpu", "cuda" or "cuda:N".
        memory: A memory limit such as "4GB".
        batch: The number of samples in a batch.
        cluster: The address of a Dask scheduler.

    Returns:
        Each target's verdict, accuracy, scheme, CPU fallbacks and profile evidence, and the path of a chart.

    Raises:
        InputError: An argument is invalid, the study has no held-out samples, or no target can be tuned. One target
            that cannot be tuned only has its `error` set.
    """
    source = open_study_for_run(study, None)
    profiles = _load_profiles(targets, source)
    limits = load_policy(policy, source.manifest.task) if policy else load_study_policy(source)
    get_effort(effort)
    Deadline.parse(time_limit)
    if budget is not None:
        Budget.parse(budget)
    load_metric_function(metric)
    parse_execution_config(device, memory, batch, cluster)
    options = {"budget": budget, "metric": metric, "memory": memory, "batch": batch, "cluster": cluster}
    options["time_limit"] = time_limit
    options["effort"] = None if effort == "default" else effort
    options["device"] = None if device == "cpu" else device
    options = {key: value for key, value in options.items() if value is not None}
    with source.lock_for_writing():
        source_hash = hash_sweep_source(source)
        results = [
            _measure_target(source, source_hash, label, profile, options, limits) for label, profile in profiles.items()
        ]
        if all(result.error for result in results):
            raise InputError(f"No target could be tuned. For {results[0].target}: {results[0].error}")
        result = SweepResult(
            targets=results,
            samples=source.manifest.holdout,
            created=format_utc_timestamp(),
            chart=source.paths.sweep_chart.relative_to(source.path).as_posix(),
            source_sha256=source_hash,
            policy=limits,
        )
        write_text_atomically(source.paths.sweep_chart, render_svg(plot_targets(result), _CHART_WIDTH))
        write_record(source.paths.sweep_record, result)
    return result


def _load_profiles(targets: Sequence[str] | str, source: Study) -> dict[str, TargetProfile]:
    """Return the distinct profiles, each by a label that is unique among them."""
    specs = [str(spec).strip() for spec in (targets.split(",") if isinstance(targets, str) else targets)]
    profiles: dict[str, TargetProfile] = {}
    for spec in filter(None, specs):
        match = re.fullmatch(r"(.+):([\w.-]+)", spec)
        target, chip = match.groups() if match else (spec, None)
        profile = _find_custom_profile(source, spec) or load_profile(target, chip or _get_own_chip(source, target))
        label = f"{profile.name}:{profile.chip}" if chip else profile.name
        if profile in profiles.values():
            continue
        if profiles.setdefault(label, profile) != profile:
            raise InputError(f"Two of `targets` are called '{label}'. Give each profile its own name.")
    if not profiles:
        raise InputError("`targets` is empty. Name some, such as `targets=['aries', 'rknn']`.")
    return profiles


def _get_own_chip(source: Study, target: str) -> str | None:
    profile = source.manifest.profile
    return profile.chip if target.lower() == profile.name else None


def _get_target_paths(source: Study, label: str) -> StudyPaths:
    return StudyPaths(source.paths.sweep / re.sub(r"[^\w-]", "-", label))


def _find_custom_profile(source: Study, label: str) -> TargetProfile | None:
    """Return the profile file that the study, or an earlier sweep of it, stored under `label`."""
    name = label.partition(":")[0]
    if name.lower() in list_profile_names():
        return None
    if label == source.manifest.profile.name:
        return source.manifest.profile
    paths = _get_target_paths(source, label)
    profile = Study(paths.root).manifest.profile if is_study(paths) else None
    return profile if profile and profile.name == name else None


def _measure_target(
    source: Study, source_hash: str, label: str, profile: TargetProfile, options: dict[str, Any], policy: SignoffPolicy
) -> TargetResult:
    rule_counts = Counter(profile.get_basis(rule) for rule in _list_stated_rules(profile))
    result = TargetResult(
        target=label,
        title=profile.title,
        chip=profile.chip,
        profile=ProfileEvidence(
            rule_counts=rule_counts, measured_with=profile.measured_with, lists_operators=bool(profile.ops)
        ),
    )
    paths = _get_target_paths(source, label)
    notes = []
    if "budget" in options and not profile.wide_type:
        options = {key: value for key, value in options.items() if key != "budget"}
        notes.append(create_finding("note", "budget-unused", label, f"{profile.title} has no 16-bit type."))
    try:
        with _label_progress(label):
            _tune_target(source, source_hash, profile.require_onnx_support(), paths, options)
            run = Study(paths.root).load_run()
            evidence, gates = evaluate_run(run, policy, "simulated")
            cuts = calibwb.check(paths.compiler / MODEL_FILE, target=profile).cuts
    except InputError as error:
        logger.info("The target %s cannot be tuned: %s", label, error)
        return result.replace(error=str(error))
    return result.replace(
        verdict=aggregate_verdicts(gates),
        summary=summarize_gates(gates, len(evidence.entries), evidence.task.span is not None),
        outputs=run.record.outputs,
        metrics=run.record.metrics,
        scheme=describe_scheme(run),
        quantizers=run.record.quantizers,
        wide=run.record.wide,
        cuts=cuts,
        findings=[*(item for item in evidence.findings if item.severity != "note"), *notes],
        directory=paths.root.relative_to(source.path).as_posix(),
        run=run.record.name,
    )


def _label_progress(label: str) -> AbstractContextManager[None]:
    """Prefix each step that the current listener receives with `label`."""
    context = copy_context()
    return progress.register_listener(
        lambda step, done, total: context.run(progress.notify_listener, f"{label}: {step}", done, total)
    )


def _list_stated_rules(profile: TargetProfile) -> set[str]:
    """Return the rules that have a basis, and the arithmetic ones that the profile sets without one."""
    return {*profile.basis, *(rule for rule in ARITHMETIC_FIELDS if getattr(profile, rule))}


def _tune_target(
    source: Study, source_hash: str, profile: TargetProfile, paths: StudyPaths, options: dict[str, Any]
) -> None:
    """Make a run with `options` current in the study at `paths`, and create that study first if it is out of date."""
    record = StepRecord(key=run_state.hash_values(source_hash, profile.model_dump()))
    state = run_state.load_state(paths)
    if state is None or state.collect != record:
        _copy_study(source, profile, paths.root)
        state = PipelineState(collect=record)
        write_record(paths.pipeline, state)
    hasher = FileHasher({}, [source.path.resolve()])
    tuned_run = run_state.find_tuned_run(paths, state, hasher, options)
    if tuned_run is None:
        tuned_run, _ = run_state.create_tuned_run(paths, hasher, options)
        write_record(paths.pipeline, state.replace(tuned_runs=[*state.tuned_runs, tuned_run]))
    calibwb.runs(paths.root, use=tuned_run.name)


def _copy_study(source: Study, profile: TargetProfile, out: Path) -> None:
    """Write the study that `collect` gives for `profile`, from the stored model and samples of `source`."""
    manifest = source.manifest
    graph = source.graph
    if profile.fold_batchnorm and not manifest.profile.fold_batchnorm:
        graph = canonicalize_graph(graph)
    if profile.folds_batchnorm_forward:
        graph = fold_batchnorm_forward(graph)
    layout = manifest.settings.layout if profile.name == manifest.profile.name else "auto"
    settings = manifest.settings.replace(target=profile.name, chip=profile.chip or None, layout=layout)
    with replace_study(out, overwrite=True) as replacement:
        paths = StudyPaths(replacement.directory)
        link_or_copy(source.paths.data, paths.data)
        samples = DrawnSamples(
            source_model=StoredModel.from_graph(graph, source.paths.model, settings.state),
            calibration=SampleStore(paths.calibration),
            holdout=SampleStore(paths.holdout),
            source_task=manifest.task,
            preprocessing=manifest.preprocessing,
            findings=_list_data_findings(source),
            resolved_settings=manifest.resolved_settings,
        )
        written = write_study(
            paths, samples, settings, profile, Origins(manifest.model, manifest.data, manifest.eval_data)
        )
        findings = list(dict.fromkeys(written.findings))
        write_record(paths.manifest, written.replace(model_sha256=manifest.model_sha256, findings=findings))


def _list_data_findings(study: Study) -> list[Finding]:
    """Return the findings of `collect` that do not depend on the target."""
    device = build_partitioned_model(study).device
    profile = study.manifest.profile
    target_codes = {
        item.code for item in (*checks.check_model_file(device, profile), *checks.check_graph(device, profile))
    }
    return [item for item in study.manifest.findings if item.code not in target_codes and item.basis is None]
