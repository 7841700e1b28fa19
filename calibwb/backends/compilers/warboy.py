"""Furiosa Warboy: its quantizer imports one range per tensor."""

from pathlib import Path
from typing import ClassVar

from calibwb.backends import encoding_writers
from calibwb.backends.base import NOT_FORWARDED, Backend, Build, Route
from calibwb.backends.calibration_writers import SampleRows, write_sample_files
from calibwb.quantization.plan import QuantizationPlan

_RANGES = Route("ranges.json")


class WarboyBackend(Backend):
    name = "warboy"
    recipe_routes: ClassVar = {
        "method": _RANGES,
        "percentile": _RANGES,
        "weights": NOT_FORWARDED,
        "weight_bits": NOT_FORWARDED,
        "activations": NOT_FORWARDED,
        "zero_point": NOT_FORWARDED,
        "placement": NOT_FORWARDED,
        "ranges": _RANGES,
    }
    override_routes: ClassVar = {
        "precision": NOT_FORWARDED,
        "weight_bits": NOT_FORWARDED,
        "method": _RANGES,
        "range": _RANGES,
    }
    profile_fields = frozenset({"shared_scale", "tied_scale"})
    ranges_file = _RANGES.via

    def write_samples(self, directory: Path, input_names: list[str], rows: SampleRows, row_count: int) -> None:
        write_sample_files(directory, rows)

    def write_ranges(self, path: Path, build: Build, plan: QuantizationPlan) -> None:
        path.write_text(encoding_writers.format_warboy_ranges(build.graph, plan, {}), encoding="utf-8")
