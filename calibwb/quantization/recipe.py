"""The settings that, with a target profile, determine how a model is quantized."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Literal, Self, get_args

from pydantic import Field, model_validator

from calibwb.common.errors import InputError, make_unknown_name_error
from calibwb.common.record import FrozenModel
from calibwb.graph.fusion import FusedLayer
from calibwb.profiles.schema import Method, TargetProfile

Granularity = Literal["tensor", "channel"]
Precision = Literal[8, 16, "float"]


class LayerOverride(FrozenModel):
    """Settings for the layers whose name equals `layers` or matches it as a glob pattern."""

    layers: str
    precision: Precision | None = None
    weight_bits: Literal[16] | None = None
    method: Method | None = None
    range: tuple[float, float] | None = None

    @model_validator(mode="after")
    def _validate_range(self) -> Self:
        if self.range and self.range[0] >= self.range[1]:
            raise ValueError("a range's low end must be below its high end")
        return self

    @classmethod
    def from_text(cls, text: str) -> "LayerOverride":
        """Parse PATTERN=8, 16, float, w16, a range method or LOW:HIGH."""
        pattern, _, value = text.rpartition("=")
        choices: dict[str, dict[str, object]] = {
            **{str(precision): {"precision": precision} for precision in get_args(Precision)},
            **{method: {"method": method} for method in get_args(Method)},
            "w16": {"weight_bits": 16},
        }
        reference = f"`overrides={[text]!r}`"
        if not pattern or (value.lower() not in choices and ":" not in value):
            raise InputError(f"{reference} is not understood. Write LAYER= and one of: {', '.join(choices)}, LOW:HIGH.")
        return cls.parse({"layers": pattern} | choices.get(value.lower(), {"range": value.split(":")}), reference)

    def match_layers(self, layers: Sequence[FusedLayer]) -> list[FusedLayer]:
        """Return the matching layers. An exact name takes priority, since names may contain glob characters."""
        matches = [layer for layer in layers if layer.name == self.layers]
        matches = matches or [layer for layer in layers if fnmatchcase(layer.name, self.layers)]
        if not matches:
            raise make_unknown_name_error("layer", self.layers, (layer.name for layer in layers))
        return matches


ALL_ACTIVATIONS_16_BITS = LayerOverride(layers="*", precision=16)


class QuantizationRecipe(FrozenModel):
    """A setting of None takes the target's default. `ranges` holds tuned ranges by tensor name."""

    method: Method = "minmax"
    percentile: float = Field(default=99.99, gt=50, le=100)
    weights: Granularity | None = None
    weight_bits: Literal[7, 8] = 8
    activations: Granularity = "tensor"
    zero_point: bool | None = None
    placement: Literal["all", "weighted"] | None = None
    overrides: list[LayerOverride] = []
    ranges: dict[str, tuple[float, float]] = {}

    def with_activation_bits(self, activation_bits: int | None, profile: TargetProfile) -> Self:
        """Return the recipe with `activation_bits` for each activation that no other override sets. None keeps it."""
        if activation_bits is None:
            return self
        if activation_bits not in (8, 16):
            raise InputError(f"`activation_bits={activation_bits!r}` is not supported. Give 8 or 16.")
        if activation_bits == 16 and not profile.wide_type:
            raise InputError(f"{profile.title} has no 16-bit type (int16 or float16). Omit `activation_bits`.")
        overrides = [override for override in self.overrides if override != ALL_ACTIVATIONS_16_BITS]
        return self.replace(overrides=[ALL_ACTIVATIONS_16_BITS, *overrides] if activation_bits == 16 else overrides)

    def resolve_overrides(self, layers: Sequence[FusedLayer]) -> dict[str, LayerOverride]:
        """Return the merged override of each layer by name. Later overrides take priority."""
        merged: dict[str, LayerOverride] = {}
        layers_by_name = {layer.name: [layer] for layer in layers}
        for override in self.overrides:
            for layer in layers_by_name.get(override.layers) or override.match_layers(layers):
                # A method replaces an earlier fixed range.
                changes = ({"range": None} if override.method else {}) | override.model_dump(exclude_none=True)
                merged[layer.name] = merged.get(layer.name, override).replace(**changes)
        return merged
