"""Raise to 16 bits the activations and weights that remove the most output error for their cost."""

import logging
import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice, takewhile

from calibwb.quantization.recipe import ALL_ACTIVATIONS_16_BITS
from calibwb.study.schema import MixedPrecisionPoint
from calibwb.tuning.budget import Budget, PrecisionCostModel, find_16_bit_tensors
from calibwb.tuning.candidate import Candidate
from calibwb.tuning.goal import Goal, measure_validation_metrics
from calibwb.tuning.passes.bias_correction import correct_biases
from calibwb.tuning.precision_options import COST_TOLERANCE, PrecisionOption, list_options, rank_options
from calibwb.tuning.tensor_errors import LayerErrors, estimate_isolated_errors, estimate_joint_errors

logger = logging.getLogger(__name__)

_CURVE_FRACTIONS = (0.02, 0.05, 0.1, 0.2)
_LARGE_FRACTION = 0.5
_MAX_RANKINGS = 4
_MIN_GAIN_DB = 0.05
_MAX_CLOSED_LOOP_TRIALS = 12
# A smaller gain is within the noise of a closed loop, and would use up the budget.
_MIN_CLOSED_LOOP_GAIN_DB = 0.2


def assign_mixed_precision(
    start: Candidate, budget: Budget, goal: Goal | None = None
) -> tuple[Candidate, list[MixedPrecisionPoint]]:
    """Return the best candidate within `budget`, or the cheapest one that reaches `goal`, and the curve against cost.

    The selection grows in stages, one for each point of the curve. `start` must have no tuned constants, since those
    compensate for the errors that raising a layer removes.
    """
    search = _Search(start, budget)
    if not search.costs.totals[budget.unit]:
        return start, []
    counts = {0}
    if start.session.validation_streams and budget.fraction:
        search.extend_in_closed_loop()
        counts.add(len(search.selected))
    is_goal_reached = bool(goal and goal.is_reached(start))
    fractions = {*_CURVE_FRACTIONS, min(_LARGE_FRACTION, budget.fraction), budget.fraction} - {0}
    for fraction in sorted(fractions):
        is_final = is_goal_reached or fraction > budget.fraction
        if is_final and fraction > _CURVE_FRACTIONS[-1]:
            break
        if not is_final:
            search.update_errors()
        search.extend_selection(fraction)
        counts.add(len(search.selected))
        is_goal_reached = is_goal_reached or bool(goal and goal.is_reached(search.get_candidate(max(counts))))

    affordable_counts = [count for count in sorted(counts) if not count or search.is_within(count, budget.fraction)]
    if not budget.fraction:
        affordable_counts = [0]
    selected_count = _find_cheapest_count(search, affordable_counts, goal) if goal else None
    if selected_count is None:
        selected_count = _find_best_count(search, affordable_counts)
    logger.info("Raising %d of the %d outputs and weights that can be raised", selected_count, len(search.options))
    curve = [search.measure_point(count, count == selected_count) for count in sorted(counts | {selected_count})]
    return search.get_candidate(selected_count), curve


def _find_best_count(search: "_Search", counts: Sequence[int]) -> int:
    """Return the count with the best validation score, or the largest if that is better after bias correction.

    The mean errors of several layers can cancel, so that removing one scores worse until the biases are corrected.
    """

    def measure_corrected_db(count: int) -> float:
        candidate = search.get_candidate(count)
        return max(item.measure_objective_db() for item in (candidate, *correct_biases(candidate)))

    best_count = max(counts, key=lambda count: search.get_candidate(count).measure_objective_db())
    if best_count == max(counts) or measure_corrected_db(max(counts)) < measure_corrected_db(best_count) + _MIN_GAIN_DB:
        return best_count
    return max(counts)


def _find_cheapest_count(search: "_Search", counts: Sequence[int], goal: Goal) -> int | None:
    """Bisect below the first of `counts` that reaches `goal`. Return None if none does."""

    def is_reached(count: int) -> bool:
        return goal.is_reached(search.get_candidate(count))

    low = 0
    for count in counts:
        if is_reached(count):
            return bisect_left(range(count), True, lo=low, key=is_reached)
        low = count + 1
    return None


class _Search:
    """An ordered selection of options, each prefix of which is a candidate."""

    def __init__(self, start: Candidate, budget: Budget) -> None:
        self.start = start
        self.budget = budget
        # Neither whole-model W8A16 nor the tensors that the target itself runs at 16 bits count towards the budget.
        overrides = [override for override in start.recipe.overrides if override == ALL_ACTIVATIONS_16_BITS]
        baseline = replace(start, recipe=start.recipe.replace(overrides=overrides)).build_plan()
        self.costs = PrecisionCostModel(start.graph, start.session.layers, start.session.profile, baseline)
        self.options = list_options(start, self.costs, budget)
        self.selected: list[PrecisionOption] = []
        self._candidates: dict[tuple[PrecisionOption, ...], Candidate] = {(): start}
        self._wide_tensors: dict[Candidate, set[str]] = {}
        self._isolated_errors: LayerErrors | None = None
        self._joint_errors: dict[int, LayerErrors] = {}

    def get_candidate(self, count: int) -> Candidate:
        """Return the candidate with the first `count` selected options."""
        options = tuple(self.selected[:count])
        if options not in self._candidates:
            added = [override for option in options for override in option.overrides]
            recipe = self.start.recipe.replace(overrides=[*self.start.recipe.overrides, *dict.fromkeys(added)])
            layer_count = len({override.layers for override in added})
            self._candidates[options] = replace(self.start, recipe=recipe, detail=f"{layer_count} layers")
        return self._candidates[options]

    def find_wide_tensors(self, count: int) -> set[str]:
        candidate = self.get_candidate(count)
        if candidate not in self._wide_tensors:
            self._wide_tensors[candidate] = find_16_bit_tensors(candidate.build_plan())
        return self._wide_tensors[candidate]

    def is_within(self, count: int, fraction: float) -> bool:
        return self.costs.compute_cost(self.find_wide_tensors(count), self.budget.unit) <= fraction + COST_TOLERANCE

    def update_errors(self) -> None:
        """Attribute the error that the current selection leaves."""
        count = len(self.selected)
        if self.options and count not in self._joint_errors:
            with_weights = any(option.tensors & self.costs.weights for option in self.options)
            self._joint_errors[count] = estimate_joint_errors(self.get_candidate(count), with_weights)

    def _rank_remaining_options(self, max_cost: float) -> Iterator[tuple[PrecisionOption, float]]:
        self._isolated_errors = self._isolated_errors or estimate_isolated_errors(self.start)
        errors = self._isolated_errors
        if self._joint_errors:
            errors = errors.average_with(self._joint_errors[max(self._joint_errors)])
        tensor_errors = errors.index_by_tensor(self.start.session.layers, self.costs.layer_weights)
        wide_tensors = self.find_wide_tensors(len(self.selected))
        return rank_options(self.options, tensor_errors, self.costs, self.budget.unit, wide_tensors, max_cost)

    def extend_selection(self, fraction: float) -> None:
        """Add the best options up to a total cost of `fraction`, and no further than the first that exceeds it.

        An option that exceeds the budget itself is skipped. Adjacent float16 islands cost more together than apart,
        so the plan decides how many options fit.
        """
        max_cost = max(fraction, self.budget.fraction)
        for _ in range(_MAX_RANKINGS if self.options else 0):
            ranked = self._rank_remaining_options(max_cost)
            previous_count = len(self.selected)
            self.selected += [item for item, _ in takewhile(lambda pair: pair[1] <= fraction + COST_TOLERANCE, ranked)]
            if self.is_within(len(self.selected), fraction):
                return
            counts = range(previous_count + 1, len(self.selected))
            count = previous_count + bisect_right(counts, False, key=lambda size: not self.is_within(size, fraction))
            is_over_budget = count < len(self.selected) and not self.is_within(count + 1, max_cost)
            if is_over_budget:
                self.options.remove(self.selected[count])
            del self.selected[count:]
            if not is_over_budget:
                return

    def extend_in_closed_loop(self) -> None:
        """Add each of the best options that gains on validation streams.

        The estimates are those of one frame, which do not show how much of a layer's error the state accumulates.
        """
        best_db = self.start.measure_objective_db()
        for option, _ in list(islice(self._rank_remaining_options(math.inf), _MAX_CLOSED_LOOP_TRIALS)):
            self.selected.append(option)
            candidate = self.get_candidate(len(self.selected))
            is_affordable = self.is_within(len(self.selected), self.budget.fraction)
            if is_affordable and candidate.measure_objective_db() > best_db + _MIN_CLOSED_LOOP_GAIN_DB:
                best_db = candidate.measure_objective_db()
            else:
                self.selected.pop()

    def measure_point(self, count: int, is_selected: bool) -> MixedPrecisionPoint:
        candidate = self.get_candidate(count)
        tensors = self.find_wide_tensors(count)
        return MixedPrecisionPoint(
            budget=self.costs.compute_cost(tensors, "activations"),
            tensors=len(tensors & self.costs.activations),
            validation_db=candidate.measure_validation_db(),
            weight_tensors=len(tensors & self.costs.weights),
            added_bytes=self.costs.compute_cost(tensors, "bytes"),
            wide_macs=self.costs.compute_cost(tensors, "macs"),
            metrics=measure_validation_metrics(candidate),
            selected=is_selected,
        )
