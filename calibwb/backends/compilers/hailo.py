"""Hailo: the Dataflow Compiler calibrates by itself, and raises layers by its own names."""

from pathlib import Path
from typing import Any, ClassVar

from calibwb.backends.base import NOT_FORWARDED, Backend, Build, Route
from calibwb.backends.calibration_writers import SampleRows, get_stack_names, write_stacks

_PRECISION_MODE = "quantization_param(precision_mode=a16_w16)"


class HailoBackend(Backend):
    """a16_w16 raises a layer's activations and weights together, as the profile's `wide_weights` states."""

    name = "hailo"
    recipe_routes: ClassVar = {
        "method": NOT_FORWARDED,
        "percentile": NOT_FORWARDED,
        "weights": NOT_FORWARDED,
        "weight_bits": NOT_FORWARDED,
        "activations": NOT_FORWARDED,
        "zero_point": NOT_FORWARDED,
        "placement": NOT_FORWARDED,
        "ranges": NOT_FORWARDED,
    }
    override_routes: ClassVar = {
        "precision": Route(_PRECISION_MODE, (16,), needs_layer_names=True),
        "weight_bits": Route(_PRECISION_MODE, needs_layer_names=True),
        "method": NOT_FORWARDED,
        "range": NOT_FORWARDED,
    }
    extra_sample_dtypes = ("uint8",)

    def write_samples(self, directory: Path, input_names: list[str], rows: SampleRows, row_count: int) -> None:
        write_stacks(directory, len(input_names), rows, row_count, add_axis=True)

    def get_script_values(self, build: Build) -> dict[str, Any]:
        return {"chip": build.chip, "stacks": get_stack_names(len(build.graph.inputs))}
