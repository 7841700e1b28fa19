"""The part of a recipe and a profile that a backend's compile.py applies."""

from dataclasses import dataclass

from calibwb.backends.base import Backend
from calibwb.backends.registry import get_backend
from calibwb.common.formatting import format_name_list
from calibwb.profiles.loader import load_compiler_profile
from calibwb.profiles.schema import ARITHMETIC_FIELDS, TargetProfile
from calibwb.quantization.recipe import LayerOverride, QuantizationRecipe


@dataclass(frozen=True)
class Delivery:
    """`recipe` and `profile` describe what the compiler builds. `dropped` lists each setting that they lack."""

    recipe: QuantizationRecipe
    profile: TargetProfile
    dropped: list[str]


def resolve_delivery(recipe: QuantizationRecipe, profile: TargetProfile, has_layer_names: bool = True) -> Delivery:
    """Reset every setting that the profile's backend does not forward to the value that its compiler uses.

    A dropped setting may equal the compiler's own behaviour; only the two plans can tell.
    """
    backend = get_backend(profile)
    dropped = []
    changes = {}
    for field, route in backend.recipe_routes.items():
        value = getattr(recipe, field)
        default = QuantizationRecipe.model_fields[field].default
        if value != default and not route.accepts(value):
            changes[field] = default
            dropped.append(f"{len(value)} tuned ranges" if isinstance(value, dict) else f"{field}={value}")
    overrides, dropped_overrides = _restrict_overrides(recipe.overrides, backend, has_layer_names)
    built_in = load_compiler_profile(profile)
    profile_changes = {
        field: getattr(built_in, field)
        for field in sorted(ARITHMETIC_FIELDS - backend.profile_fields)
        if getattr(profile, field) != getattr(built_in, field)
    }
    dropped += dropped_overrides
    dropped += [f"the profile's {field}" for field in profile_changes]
    return Delivery(recipe.replace(**changes, overrides=overrides), profile.replace(**profile_changes), dropped)


def _restrict_overrides(
    overrides: list[LayerOverride], backend: Backend, has_layer_names: bool
) -> tuple[list[LayerOverride], list[str]]:
    """Return the overrides with only their forwarded fields, and a description of each dropped value."""
    restricted = []
    patterns_by_setting: dict[str, list[str]] = {}
    for override in overrides:
        values = {}
        for field, route in backend.override_routes.items():
            value = getattr(override, field)
            if value is None:
                continue
            is_forwarded = route.accepts(value) and (has_layer_names or not route.needs_layer_names)
            if is_forwarded or (field, value) == ("precision", 8):
                values[field] = value
            else:
                patterns_by_setting.setdefault(f"{field}={value}", []).append(override.layers)
        if values:
            restricted.append(LayerOverride(layers=override.layers, **values))
    return restricted, [
        f"{setting} on {format_name_list(patterns)}" for setting, patterns in patterns_by_setting.items()
    ]
