"""calibwb analyze: simulate INT8, and measure every layer against FP32."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from calibwb.analysis.evaluation import evaluate_recipe
from calibwb.analysis.session import open_session
from calibwb.backends.layer_names import (
    LAYER_NAMES_FILE,
    LayerNames,
    check_layer_names,
    load_layer_names,
    read_layer_names,
)
from calibwb.common.errors import InputError
from calibwb.common.keywords import reject_unknown_keywords
from calibwb.common.record import read_toml
from calibwb.metrics.tasks import UserMetric
from calibwb.profiles.loader import load_profile
from calibwb.profiles.schema import Method, TargetProfile
from calibwb.quantization.recipe import Granularity, LayerOverride, QuantizationRecipe
from calibwb.study.schema import RunRecord
from calibwb.study.storage import StoredRun, Study
from calibwb.workflows.execution import freeze_garbage_collector, load_metric_function, parse_execution_config
from calibwb.workflows.run_lifecycle import check_run_replaceable, choose_run_name, open_study_for_run, store_run


@reject_unknown_keywords
def analyze(
    study: str | Path,
    *,
    name: str | None = None,
    method: Method | None = None,
    percentile: float | None = None,
    weights: Granularity | None = None,
    weight_bits: Literal[7, 8] | None = None,
    activation_bits: Literal[8, 16] | None = None,
    activations: Granularity | None = None,
    zero_point: bool | None = None,
    placement: Literal["all", "weighted"] | None = None,
    ranges: Mapping[str, tuple[float, float]] | None = None,
    overrides: Sequence[str] = (),
    recipe: str | Path | None = None,
    base: str | None = None,
    target: str | None = None,
    metric: str | UserMetric | None = None,
    device: str = "cpu",
    memory: str | float | None = None,
    batch: int | None = None,
    cluster: str | None = None,
    layer_names: str | Path | None = None,
) -> RunRecord:
    """Simulate the quantized model on the held-out samples, and store the result as a run.

    The recipe is that of `base`, updated by the file `recipe`, and then by the keywords that are not None.

    Args:
        study: The study's directory.
        name: The run's name. A run without one becomes current; a run with a new one does not.
        method: The range estimator, by default "minmax". Setting it discards the ranges of `base` and `recipe`.
        percentile: The percentage of values inside a range, by default 99.99. It implies the method "percentile".
        weights: The granularity of the weight scales. The default is the target's.
        weight_bits: The number of bits that 8-bit weights use.
        activation_bits: 16 gives every activation the target's 16-bit type (W8A16), except where overrides differ.
        activations: The granularity of the activation scales, by default "tensor".
        zero_point: Whether activations are asymmetric. The default is the target's.
        placement: Whether all activations are quantized, or only the inputs of weighted layers.
        ranges: Fixed ranges by tensor name. They are ignored if `method` or `percentile` is given.
        overrides: Per-layer settings such as "encoder.*=16". They follow those of `base` and `recipe`.
        recipe: A TOML file of recipe settings.
        base: The run whose model and recipe to start from.
        target: A target's name or profile file. One that differs from the study's needs a new `name`.
        metric: A function that scores one sample, or its "module:function" name.
        device: "cpu", "cuda" or "cuda:N".
        memory: A memory limit such as "4GB".
        batch: The number of samples in a batch.
        cluster: The address of a Dask scheduler.
        layer_names: A JSON file that maps mixed-precision layers to the compiler's names.

    Returns:
        The run's output errors, task metrics, layer errors, diagnoses and findings.

    Raises:
        InputError: An argument is invalid, the study has no held-out samples, or `name` is a tuned or approved run.
    """
    settings = {
        "method": method,
        "percentile": percentile,
        "weights": weights,
        "weight_bits": weight_bits,
        "activations": activations,
        "zero_point": zero_point,
        "placement": placement,
        "ranges": ranges,
    }
    opened_study = open_study_for_run(study, name, base)
    base_run = opened_study.load_run(base) if base else None
    profile = _resolve_profile(opened_study, base_run, target, name)
    merged_recipe = _merge_recipe(base_run, recipe, settings, overrides).with_activation_bits(activation_bits, profile)
    user_metric = load_metric_function(metric)
    compiler_names = read_layer_names(layer_names, profile) if layer_names else {}
    execution = parse_execution_config(device, memory, batch, cluster)
    with opened_study.lock_for_writing(), freeze_garbage_collector():
        check_run_replaceable(opened_study, name, base)
        session = open_session(opened_study, profile, execution, base_run.graph if base_run else None)
        merged_recipe.resolve_overrides(session.layers)
        check_layer_names(compiler_names, session.layers)
        run_name = name or choose_run_name(opened_study, merged_recipe, base)
        compiler_names = compiler_names or _inherit_layer_names(opened_study, base, run_name, profile)
        tuned_constants = base_run.adjusted if base_run else {}
        distilled = base_run.distilled if base_run else {}
        evaluation = evaluate_recipe(opened_study, session, merged_recipe, tuned_constants, user_metric, distilled)
        return store_run(evaluation, run_name, activate=not name, layer_names=compiler_names, metric=user_metric)


def _resolve_profile(study: Study, base_run: StoredRun | None, target: str | None, name: str | None) -> TargetProfile:
    """Return the profile to simulate. Only a run that does not become current may differ from the study's."""
    study_profile = study.manifest.profile
    if target:
        chip = study_profile.chip if target == study_profile.name else None
        profile = load_profile(target, chip).require_onnx_support()
    else:
        profile = base_run.record.profile if base_run else study_profile
    if profile != study_profile and (not name or name == study.current.run):
        raise InputError(f"The study's files are for {study_profile.name}. To try {profile.name}, add a new `name`.")
    return profile


def _merge_recipe(
    base_run: StoredRun | None, recipe_path: str | Path | None, settings: dict[str, Any], overrides: Sequence[str]
) -> QuantizationRecipe:
    """Return the recipe of `base_run`, updated by the file and then by `settings`. Overrides are concatenated."""
    values = base_run.record.recipe.model_dump() if base_run else {}
    base_overrides = values.pop("overrides", [])
    if recipe_path:
        values |= QuantizationRecipe.parse(read_toml(recipe_path), str(recipe_path)).model_dump(exclude_unset=True)
    values |= {key: value for key, value in settings.items() if value is not None}
    if settings["method"] or settings["percentile"]:
        values |= {"method": settings["method"] or "percentile", "ranges": {}}
    values["overrides"] = [*base_overrides, *values.get("overrides", []), *map(LayerOverride.from_text, overrides)]
    return QuantizationRecipe.parse(values, "The recipe")


def _inherit_layer_names(study: Study, base: str | None, name: str, profile: TargetProfile) -> LayerNames:
    """Return the layer names of the run that the new one starts from or replaces, which has the same graph."""
    source_name = base or name
    if not (study.get_run_directory(source_name) / LAYER_NAMES_FILE).exists():
        return {}
    source = study.load_run(source_name)
    return load_layer_names(source) if source.record.profile == profile else {}
