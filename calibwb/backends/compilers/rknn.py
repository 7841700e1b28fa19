"""Rockchip RKNN: compile.py applies ranges and float16 layers through hybrid quantization."""

from pathlib import Path
from typing import Any, ClassVar

from calibwb.backends.base import NOT_FORWARDED, Backend, Build, Route
from calibwb.backends.calibration_writers import SampleRows, write_lines, write_sample_files
from calibwb.backends.compilers.rknn_encodings import serialize_encodings
from calibwb.backends.compilers.rknn_rewrites import rewrite_fusable_patterns
from calibwb.graph.ir import Graph
from calibwb.profiles.schema import TargetProfile
from calibwb.quantization.plan import QuantizationPlan

_ENCODINGS = Route("encodings.json")


class RknnBackend(Backend):
    """RKNN's `mmse` and `kl_divergence` differ from our `mse` and `entropy`, so every method arrives as ranges."""

    name = "rknn"
    recipe_routes: ClassVar = {
        "method": _ENCODINGS,
        "percentile": _ENCODINGS,
        "weights": Route("RKNN.config(quantized_method)"),
        "weight_bits": NOT_FORWARDED,
        "activations": NOT_FORWARDED,
        "zero_point": NOT_FORWARDED,
        "placement": NOT_FORWARDED,
        "ranges": _ENCODINGS,
    }
    override_routes: ClassVar = {
        "precision": _ENCODINGS,
        "weight_bits": NOT_FORWARDED,
        "method": _ENCODINGS,
        "range": _ENCODINGS,
    }
    profile_fields = frozenset({"fixed_ranges", "float_ops", "input_bounds"})
    ranges_file = _ENCODINGS.via
    extra_sample_dtypes = ("float64", "uint8")

    def specialize(self, profile: TargetProfile) -> Backend:
        return self if _get_wide_type(profile) else _Int8OnlyRknnBackend()

    def write_samples(self, directory: Path, input_names: list[str], rows: SampleRows, row_count: int) -> None:
        write_lines(directory / "dataset.txt", map(" ".join, write_sample_files(directory, rows)))

    def rewrite_graph(self, graph: Graph) -> Graph:
        return rewrite_fusable_patterns(graph)

    def write_ranges(self, path: Path, build: Build, plan: QuantizationPlan) -> None:
        path.write_text(serialize_encodings(build.graph, build.profile, plan), encoding="utf-8")

    def get_script_values(self, build: Build) -> dict[str, Any]:
        return {"chip": build.chip, "wide_type": _get_wide_type(build.profile)}


class _Int8OnlyRknnBackend(RknnBackend):
    override_routes: ClassVar = {**RknnBackend.override_routes, "precision": NOT_FORWARDED}


def _get_wide_type(profile: TargetProfile) -> str | None:
    """Return the type in which the chip runs the layers that must not be quantized to int8, if it has one."""
    return profile.wide_type or ("int16" if profile.int16_fallback else None)
