"""Try each pass in turn, and keep it only if it gains on validation data."""

import logging
import math
import time
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace

from calibwb.common import progress
from calibwb.study.schema import MixedPrecisionPoint, PassResult, TuningHistory
from calibwb.tuning.budget import Budget
from calibwb.tuning.candidate import Candidate
from calibwb.tuning.goal import Goal
from calibwb.tuning.passes.mixed_precision import assign_mixed_precision
from calibwb.tuning.pipeline import (
    CONSTANT_PASSES,
    PASSES_AFTER_MIXED_PRECISION,
    PASSES_BEFORE_MIXED_PRECISION,
    Requirement,
    TuningPass,
    validate_pass_order,
)

logger = logging.getLogger(__name__)

TIME_LIMIT_DETAIL = "skipped: time limit"


@dataclass
class PassManager:
    """Holds the best candidate so far. Passes whose requirement is not in `capabilities` are skipped.

    A gain counts only if it exceeds the validation noise. A pass that can overfit must do so alone. Other passes are
    kept on trial until they do so together, and `finish` undoes those that never did. A pass that reaches `goal` is
    kept, and one that loses it is not, whatever its gain.
    """

    best: Candidate
    capabilities: Collection[Requirement]
    steps: list[PassResult] = field(default_factory=list)
    goal: Goal | None = None
    applied: list[TuningPass] = field(default_factory=list)
    # The last candidate whose gain exceeded the noise, and the number of steps up to it.
    confirmed: tuple[Candidate, int] | None = None
    longest_pass_seconds: float = 0

    def run_passes(self, passes: Iterable[TuningPass]) -> None:
        """Try `passes` in order. Raises ValueError, before any of them runs, if that order is invalid."""
        enabled = [item for item in passes if item.requirement is None or item.requirement in self.capabilities]
        validate_pass_order([*self.applied, *enabled])
        self.confirmed = self.confirmed or (self.best, 0)
        for tuning_pass in enabled:
            if not self.has_time_for_pass():
                self._record_step(tuning_pass, False, 0, TIME_LIMIT_DETAIL)
                continue
            start = time.monotonic()
            self._run_pass(tuning_pass)
            self.applied.append(tuning_pass)
            # Training shortens itself to fit the time limit.
            if tuning_pass.requirement != "training":
                self.longest_pass_seconds = max(self.longest_pass_seconds, time.monotonic() - start)

    def run_requested_pass(self, tuning_pass: TuningPass) -> None:
        """Try a pass that the user asked for, whatever the time limit, and keep any gain."""
        self._run_pass(tuning_pass)
        if self.steps[-1].kept:
            self.confirm()

    def has_time_for_pass(self) -> bool:
        return self.best.settings.deadline.remaining_seconds > self.longest_pass_seconds

    def confirm(self) -> None:
        self.confirmed = self.best, len(self.steps)

    def finish(self) -> None:
        """Return to the last confirmed candidate."""
        if self.confirmed is None:
            return
        self.best, step_count = self.confirmed
        validation_db = self.best.measure_objective_db()
        undone = [step.replace(kept=False, validation_db=validation_db) for step in self.steps[step_count:]]
        self.steps = [*self.steps[:step_count], *undone]

    def _run_pass(self, tuning_pass: TuningPass) -> None:
        progress.report_progress(f"Trying {tuning_pass.name}")
        before = self.best
        before_db = before.measure_objective_db()
        candidate = max(tuning_pass.generate_candidates(before), key=Candidate.measure_objective_db, default=None)
        if candidate is None:
            self._record_step(tuning_pass, False, 0, "not applicable")
            return
        gain_db = candidate.measure_objective_db() - before_db
        noise_db = candidate.measure_scores().estimate_noise_db(before.measure_scores())
        is_kept = gain_db > tuning_pass.min_gain_db and (gain_db > noise_db or not tuning_pass.can_overfit)
        changes_goal = bool(self.goal and self.goal.is_reached(candidate) != self.goal.is_reached(before))
        if self.goal and changes_goal:
            is_kept = self.goal.is_reached(candidate)
        if is_kept:
            self.best = candidate
        logger.info("Pass '%s' gains %.2f +- %.2f dB; kept: %s", tuning_pass.name, gain_db, noise_db, is_kept)
        self._record_step(tuning_pass, is_kept, gain_db, candidate.detail, noise_db)
        if is_kept and (changes_goal or self._exceeds_noise_since_confirmation()):
            self.confirm()

    def _exceeds_noise_since_confirmation(self) -> bool:
        assert self.confirmed
        baseline = self.confirmed[0].measure_scores()
        scores = self.best.measure_scores()
        return scores.objective_db - baseline.objective_db > scores.estimate_noise_db(baseline)

    def _record_step(
        self, tuning_pass: TuningPass, is_kept: bool, gain_db: float, detail: str, noise_db: float | None = None
    ) -> None:
        step = PassResult(
            name=tuning_pass.name,
            kept=is_kept,
            gain_db=gain_db,
            validation_db=self.best.measure_objective_db(),
            detail=detail,
            noise_db=noise_db,
        )
        self.steps.append(step)


def search_candidates(
    start: Candidate, capabilities: Collection[Requirement], budget: Budget, goal: Goal | None = None
) -> tuple[Candidate, TuningHistory]:
    """Return the best candidate and the history. `capabilities` lists the pass requirements that are met."""
    profile = start.session.profile
    manager = PassManager(start, capabilities)
    manager.run_passes(PASSES_BEFORE_MIXED_PRECISION)
    left_out = [] if "ranges" in capabilities else [f"output-aware ranges: {profile.name} imports no ranges"]
    raised = manager.best
    curve: list[MixedPrecisionPoint] = []
    if not profile.wide_type:
        left_out.append(f"mixed precision: {profile.name} has no int16 or float16 activations")
    elif manager.best.build_plan().activations and (budget.fraction or _has_time_for_curve(manager)):
        raised, curve = assign_mixed_precision(manager.best, budget, goal)
    manager.goal = goal
    if raised is manager.best:
        manager.run_passes(CONSTANT_PASSES)
    elif goal and (unraised := _try_goal_without_raising(manager, goal)):
        manager = unraised
        curve = [point.replace(selected=point is curve[0]) for point in curve]
    else:
        # A selection may gain only once the biases are corrected.
        mixed_precision = TuningPass("mixed precision", lambda _: [raised], min_gain_db=-math.inf)
        manager.run_requested_pass(mixed_precision)
        manager.run_passes([*PASSES_AFTER_MIXED_PRECISION, *CONSTANT_PASSES])
    manager.finish()
    history = TuningHistory(
        start_db=start.measure_objective_db(),
        steps=manager.steps,
        curve=curve,
        left_out=left_out,
        budget_unit=budget.unit,
    )
    return manager.best, history


def _has_time_for_curve(manager: PassManager) -> bool:
    """The curve of an unused budget changes no result, so a fast or time-limited search omits it."""
    settings = manager.best.settings
    return settings.effort.is_thorough and math.isinf(settings.deadline.seconds)


def _try_goal_without_raising(manager: PassManager, goal: Goal) -> PassManager | None:
    """Return a copy of `manager` after the constant passes, if they alone reach `goal`."""
    trial = replace(manager, steps=list(manager.steps), applied=list(manager.applied))
    trial.run_passes(CONSTANT_PASSES)
    return trial if goal.is_reached(trial.best) else None
