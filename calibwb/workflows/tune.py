"""calibwb tune: search for a more accurate quantized model."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from calibwb.analysis.evaluation import evaluate_recipe
from calibwb.analysis.session import QuantizationSession, open_session
from calibwb.backends.artifacts import activate_run
from calibwb.backends.delivered_run import DeliveredRun
from calibwb.backends.layer_names import check_layer_names, read_layer_names
from calibwb.backends.registry import get_backend
from calibwb.common import progress
from calibwb.common.errors import InputError
from calibwb.common.findings import Finding, create_finding, sort_by_severity
from calibwb.metrics.tasks import UserMetric
from calibwb.profiles.schema import TargetProfile
from calibwb.quantization.recipe import LayerOverride, QuantizationRecipe
from calibwb.study.schema import RunRecord
from calibwb.study.storage import StoredRun, Study
from calibwb.tuning.budget import Budget
from calibwb.tuning.candidate import Candidate
from calibwb.tuning.effort import Deadline, Effort, EffortName, SearchSettings, get_effort
from calibwb.tuning.final_ranges import build_final_recipe, restrict_ranges
from calibwb.tuning.goal import Goal
from calibwb.tuning.pass_manager import search_candidates
from calibwb.tuning.pipeline import MIN_GAIN_DB, Requirement
from calibwb.workflows.execution import freeze_garbage_collector, load_metric_function, parse_execution_config
from calibwb.workflows.run_lifecycle import MAX_NAME_PREFIX_LENGTH, check_run_replaceable, open_study_for_run, store_run

logger = logging.getLogger(__name__)

_MIN_SAMPLES = 8
# For each requirement of a pass, the recipe field that the pass sets and a value that the backend must forward.
_RECIPE_SETTINGS: dict[Requirement, tuple[str, object]] = {
    "zero_point": ("zero_point", True),
    "channel_weights": ("weights", "channel"),
    "channel_activations": ("activations", "channel"),
    "percentile": ("method", "percentile"),
    "ranges": ("ranges", {"tensor": (0.0, 1.0)}),
}


@dataclass(frozen=True)
class _Baseline:
    """The run that was current when the search began, and its SQNR on the validation split."""

    name: str
    validation_db: float


def tune(
    study: str | Path,
    *,
    budget: str | float | None = None,
    goal: str | float | None = None,
    activation_bits: Literal[8, 16] | None = None,
    effort: EffortName = "default",
    time_limit: str | float | None = None,
    name: str | None = None,
    overrides: Sequence[str] = (),
    placement: Literal["all", "weighted"] | None = None,
    any_ranges: bool = False,
    add_layers: bool = True,
    metric: str | UserMetric | None = None,
    device: str = "cpu",
    memory: str | float | None = None,
    batch: int | None = None,
    cluster: str | None = None,
    layer_names: str | Path | None = None,
) -> RunRecord:
    """Search for a better model and recipe, and store the result as a run.

    The run becomes current unless the current run is better on validation data; the finding `current-run-better`
    then says so. Every choice is made on calibration samples.

    Args:
        study: The study's directory.
        budget: What int16 or float16 tensors may cost: "10%" or 0.1 of the activations, "bytes:10%" more bytes moved,
            "macs:10%" of the MACs, or "tensors:10%" of activations and weights. The last three also raise weights.
        goal: An SQNR in dB, or a task metric's largest loss such as "top1:0.5%", on validation data. The cheapest
            int16 or float16 tensors that reach it are used.
        activation_bits: 16 gives every activation the target's 16-bit type (W8A16), except where `overrides` differ.
        effort: "fast" neither splits layers nor trains, "default" does both, and "max" trains far longer.
        time_limit: The longest time for the search, in seconds or as "10m". Scoring the result comes after it.
        name: The run's name. By default `tuned`, with a number if that exists.
        overrides: Per-layer settings such as "encoder.*=16", which hold throughout the search.
        placement: "all" or "weighted": which tensors are quantized.
        any_ranges: Whether to tune ranges even if the compiler cannot import them.
        add_layers: Whether a pass may add, split or widen layers. Otherwise only constants change.
        metric: A function that scores one sample, or its "module:function" name.
        device: "cpu", "cuda" or "cuda:N".
        memory: A memory limit such as "4GB".
        batch: The number of samples in a batch.
        cluster: The address of a Dask scheduler.
        layer_names: A JSON file that maps mixed-precision layers to the compiler's names.

    Returns:
        The run's record, with the result of each pass in `tuning`.

    Raises:
        InputError: An argument is invalid, the study has too few samples, or `name` is a tuned or approved run.
    """
    deadline = Deadline.parse(time_limit)
    effort_limits = get_effort(effort)
    opened_study = open_study_for_run(study, name)
    profile = opened_study.manifest.profile
    parsed_goal = None if goal is None else Goal.parse(goal, opened_study.manifest.task)
    parsed_budget = _resolve_budget(budget, parsed_goal, profile)
    user_metric = load_metric_function(metric)
    compiler_names = read_layer_names(layer_names, profile) if layer_names else {}
    if opened_study.manifest.samples < _MIN_SAMPLES:
        raise InputError(f"Tuning needs {_MIN_SAMPLES} calibration samples or more, to validate on some. Collect more.")
    recipe = QuantizationRecipe.parse(
        {"placement": placement, "overrides": list(map(LayerOverride.from_text, overrides))}, "The recipe"
    ).with_activation_bits(activation_bits, profile)
    capabilities = _list_capabilities(profile, any_ranges, add_layers, effort_limits)
    settings = SearchSettings(effort_limits, deadline, "ranges" in capabilities)
    with opened_study.lock_for_writing(), freeze_garbage_collector():
        check_run_replaceable(opened_study, name)
        session = open_session(opened_study, profile, parse_execution_config(device, memory, batch, cluster))
        recipe.resolve_overrides(session.layers)
        check_layer_names(compiler_names, session.layers)
        if parsed_goal:
            parsed_goal.require_measurable(session)
        start = Candidate(session, recipe, settings=settings)
        baseline = _measure_current_run(opened_study, start)
        best, tuning = search_candidates(start, capabilities, parsed_budget, parsed_goal)
        validation_db = best.measure_objective_db()
        recipe = build_final_recipe(best)
        evaluation = evaluate_recipe(opened_study, best.session, recipe, best.adjusted, user_metric, best.distilled)
        if parsed_goal and not parsed_goal.is_reached(best):
            evaluation.record = evaluation.record.replace(findings=[_describe_missed_goal(best, parsed_goal)])

        better_run = baseline if baseline and baseline.validation_db > validation_db + MIN_GAIN_DB else None
        if not name or (better_run and name == better_run.name):
            name = opened_study.find_unused_run_name(name[:MAX_NAME_PREFIX_LENGTH] if name else "tuned")
        record = store_run(evaluation, name, not better_run, tuning, compiler_names, user_metric)
        if not better_run:
            return record
        logger.info("The current run '%s' is better on the validation split", better_run.name)
        delivered = DeliveredRun(opened_study.load_run(name), best.session, user_metric)
        findings = _activate_if_only_buildable(delivered, validation_db, better_run, session)
        return record.replace(findings=sort_by_severity([*record.findings, *findings]))


def _resolve_budget(budget: str | float | None, goal: Goal | None, profile: TargetProfile) -> Budget:
    """A `goal` without a `budget` may raise every activation and weight, if the backend can."""
    if budget is None:
        can_raise = get_backend(profile).override_routes["precision"].accepts(16)
        return Budget(1, "tensors") if goal and can_raise else Budget()
    parsed = Budget.parse(budget)
    if parsed.fraction and not profile.wide_type:
        raise InputError(f"{profile.title} has no 16-bit type (int16 or float16) for mixed precision. Omit `budget`.")
    return parsed


def _list_capabilities(profile: TargetProfile, any_ranges: bool, add_layers: bool, effort: Effort) -> set[Requirement]:
    """Return the settings that both the profile offers and its backend forwards, and what the user allows besides."""
    routes = get_backend(profile).recipe_routes
    capabilities: set[Requirement] = {
        requirement
        for requirement, (field, value) in _RECIPE_SETTINGS.items()
        if requirement in profile.takes and routes[field].accepts(value)
    }
    if any_ranges:
        capabilities.add("ranges")
    if add_layers:
        capabilities.add("added_layers")
        if profile.keeps_add_order:
            capabilities.add("reassociation")
        if effort.is_thorough:
            capabilities.add("splitting")
    if effort.round_count:
        capabilities.add("training")
    return capabilities


def _measure_current_run(study: Study, start: Candidate) -> _Baseline | None:
    """Score the current run as the search scores a candidate: on the validation split, with ranges from the rest."""
    if not study.current.run:
        return None
    try:
        run = study.load_run()
        recipe = run.record.recipe
        adjusted = run.adjusted
        session = start.session.with_graph(run.graph)
    except InputError as error:
        logger.info("The current run '%s' is unreadable, and is not compared: %s", study.current.run, error)
        return None
    progress.report_progress("Scoring the current run")
    settings = replace(start.settings, imports_ranges=start.settings.imports_ranges and bool(recipe.ranges))
    recipe = restrict_ranges(session, recipe)
    candidate = replace(start, session=session, recipe=recipe, adjusted=adjusted, settings=settings)
    return _Baseline(run.record.name, candidate.measure_objective_db())


def _activate_if_only_buildable(
    delivered: DeliveredRun, validation_db: float, baseline: _Baseline, session: QuantizationSession
) -> list[Finding]:
    """Make the worse run `delivered` current only if compile.py builds it and not `baseline`. Return the findings."""
    run = delivered.run
    previous = run.study.load_run(baseline.name)
    comparison = f"{_describe_run(run, validation_db)}; {_describe_run(previous, baseline.validation_db)}"
    if not delivered.check_delivery() and DeliveredRun(previous, session.with_graph(previous.graph)).check_delivery():
        message = f"This run is now current, because compile.py cannot build '{baseline.name}'. {comparison}."
        return [create_finding("note", "current-run-replaced", baseline.name, message), *activate_run(delivered)]
    message = f"This run is stored but not current, because the current run is better. {comparison}."
    fix = f"To switch anyway, run: `runs({str(run.study.path)!r}, use={run.record.name!r})`"
    return [create_finding("warning", "current-run-better", baseline.name, message, fix)]


def _describe_run(run: StoredRun, validation_db: float) -> str:
    record = run.record
    return (
        f"'{record.name}' has {validation_db:.2f} dB on validation data "
        f"({record.quantizers} activations quantized, {record.wide} of them {record.profile.wide_type or '16-bit'})"
    )


def _describe_missed_goal(candidate: Candidate, goal: Goal) -> Finding:
    fix = "Allow a larger `budget`, or apply the remedy of a diagnosis."
    return create_finding("warning", "goal-missed", "", goal.describe_shortfall(candidate), fix)
