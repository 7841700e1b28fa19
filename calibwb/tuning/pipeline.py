"""The tuning passes, in the order in which the search tries them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

from calibwb.tuning.candidate import Candidate
from calibwb.tuning.passes.bias_correction import correct_biases
from calibwb.tuning.passes.channel_scaling import rescale_channels
from calibwb.tuning.passes.channel_shifting import centre_keys, shift_channels
from calibwb.tuning.passes.channel_splitting import split_channels
from calibwb.tuning.passes.cross_layer_equalization import equalize_layers
from calibwb.tuning.passes.distillation import distill_model
from calibwb.tuning.passes.global_pooling import use_global_pooling
from calibwb.tuning.passes.gptq import round_weights
from calibwb.tuning.passes.gradient_weighted_ranges import choose_ranges
from calibwb.tuning.passes.residual_reassociation import reassociate_residuals
from calibwb.tuning.passes.residual_rotation import rotate_streams, rotate_with_adapters
from calibwb.tuning.passes.stream_widening import widen_stream
from calibwb.tuning.passes.token_splitting import split_tokens

MIN_GAIN_DB = 0.01

Requirement = Literal[
    "zero_point",
    "channel_weights",
    "channel_activations",
    "percentile",
    "ranges",
    "added_layers",
    "reassociation",
    "splitting",
    "training",
]


@dataclass(frozen=True)
class TuningPass:
    """One way to derive candidates from the best so far.

    Attributes:
        name: The step's name in the results. No logic depends on it.
        generate_candidates: Returns the candidates to score; none if the pass does not apply.
        requirement: What the compiler or the user must accept. None for other weight values, which all accept.
        min_gain_db: The validation gain that the best candidate must exceed to be kept.
        rewrites_float_model: Whether it changes inner tensors of the float model, which then needs calibrating again.
        fits_float_model: Whether it fits ranges or constants to those tensors, so that no rewrite may follow it.
        can_overfit: Whether it trades rare errors for common ones, so that its own gain must exceed the noise.
    """

    name: str
    generate_candidates: Callable[[Candidate], Iterable[Candidate]]
    requirement: Requirement | None = None
    min_gain_db: float = MIN_GAIN_DB
    rewrites_float_model: bool = False
    fits_float_model: bool = False
    can_overfit: bool = False


def validate_pass_order(passes: Sequence[TuningPass]) -> None:
    """Raise ValueError if a pass rewrites the float model after another was fitted to it."""
    fitted: TuningPass | None = None
    for tuning_pass in passes:
        if fitted and tuning_pass.rewrites_float_model:
            raise ValueError(f"Pass '{tuning_pass.name}' rewrites the float model that '{fitted.name}' was fitted to.")
        if tuning_pass.fits_float_model:
            fitted = tuning_pass


def _change_recipe(candidate: Candidate, **changes: Any) -> Iterator[Candidate]:
    yield replace(candidate, recipe=candidate.recipe.replace(**changes), detail="")


def _sweep_percentiles(candidate: Candidate) -> Iterator[Candidate]:
    for percentile in (99.9, 99.99, 99.999, 99.9999):
        recipe = candidate.recipe.replace(method="percentile", percentile=percentile)
        yield replace(candidate, recipe=recipe, detail=str(percentile))


_OUTPUT_AWARE_RANGES = TuningPass(
    "output-aware ranges", choose_ranges, "ranges", fits_float_model=True, can_overfit=True
)

PASSES_BEFORE_MIXED_PRECISION = (
    TuningPass("zero point", partial(_change_recipe, zero_point=True), "zero_point"),
    TuningPass("per-channel weights", partial(_change_recipe, weights="channel"), "channel_weights"),
    TuningPass("per-channel activations", partial(_change_recipe, activations="channel"), "channel_activations"),
    TuningPass("global pooling", use_global_pooling, "added_layers", rewrites_float_model=True),
    TuningPass("residual rotation", rotate_streams, rewrites_float_model=True),
    # Added layers cost time on the device, so they need a larger gain.
    TuningPass(
        "rotation with added layers", rotate_with_adapters, "added_layers", min_gain_db=2, rewrites_float_model=True
    ),
    TuningPass("key centring", centre_keys, rewrites_float_model=True),
    TuningPass("stream widening", widen_stream, "splitting", min_gain_db=1, rewrites_float_model=True),
    TuningPass("cross-layer equalization", equalize_layers, rewrites_float_model=True),
    TuningPass("channel shifting", shift_channels, rewrites_float_model=True),
    TuningPass("token splitting", split_tokens, "splitting", min_gain_db=0.3, rewrites_float_model=True),
    TuningPass("channel splitting", split_channels, "splitting", min_gain_db=0.3, rewrites_float_model=True),
    TuningPass("channel rescaling", rescale_channels, rewrites_float_model=True),
    TuningPass(
        "residual reassociation", reassociate_residuals, "reassociation", min_gain_db=1, rewrites_float_model=True
    ),
    TuningPass("percentile", _sweep_percentiles, "percentile", can_overfit=True),
    _OUTPUT_AWARE_RANGES,
)

# Mixed precision removes the largest errors, which changes the best ranges of the other layers.
PASSES_AFTER_MIXED_PRECISION = (replace(_OUTPUT_AWARE_RANGES, name="output-aware ranges again"),)

# These compensate for the errors of one choice of precisions, so they run last.
CONSTANT_PASSES = (
    TuningPass("distillation", distill_model, "training", fits_float_model=True, can_overfit=True),
    TuningPass("weight rounding", round_weights, fits_float_model=True),
    TuningPass("bias correction", correct_biases, fits_float_model=True, can_overfit=True),
)
