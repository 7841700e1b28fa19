"""Convert between the ranges of the search, which come from the fit samples, and those of a stored run."""

from math import isclose

from calibwb.analysis.session import QuantizationSession
from calibwb.quantization.recipe import QuantizationRecipe
from calibwb.tuning.candidate import Candidate


def build_final_recipe(candidate: Candidate) -> QuantizationRecipe:
    """Return the recipe to store: its ranges extended to all calibration samples, and then tied."""
    session = candidate.session
    recipe = extend_ranges(session, candidate.recipe)
    if not candidate.sets_ranges:
        return recipe
    return candidate.tie_ranges(recipe, session.build_plan(recipe, candidate.adjusted, session.calibrate()))


def extend_ranges(session: QuantizationSession, recipe: QuantizationRecipe) -> QuantizationRecipe:
    """Return `recipe` with each bound that saturates no fit sample extended to cover all calibration samples."""
    ranges = {}
    for name, (low, high) in recipe.ranges.items():
        fit_low, fit_high = session.calibrate_fit().get_tensor(name).range
        full_low, full_high = session.calibrate().get_tensor(name).range
        ranges[name] = min(low, full_low) if low <= fit_low else low, max(high, full_high) if high >= fit_high else high
    return recipe.replace(ranges=ranges)


def restrict_ranges(session: QuantizationSession, recipe: QuantizationRecipe) -> QuantizationRecipe:
    """Undo `extend_ranges`, so that a stored recipe is scored on validation samples that did not set its ranges."""
    ranges = dict(recipe.ranges)
    for name, (low, high) in recipe.ranges.items():
        if session.calibrate_fit().has_tensor(name):
            fit_low, fit_high = session.calibrate_fit().get_tensor(name).range
            full_low, full_high = session.calibrate().get_tensor(name).range
            ranges[name] = (
                fit_low if _is_same_bound(low, full_low) else low,
                fit_high if _is_same_bound(high, full_high) else high,
            )
    return recipe.replace(ranges=ranges)


def _is_same_bound(stored: float, measured: float) -> bool:
    """Another batch size or device changes a measured bound by float32 rounding."""
    return isclose(stored, measured, rel_tol=1e-4)
