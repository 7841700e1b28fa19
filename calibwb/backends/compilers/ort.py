"""ONNX Runtime: the compiled model is the simulated Q/DQ model."""

from pathlib import Path
from typing import ClassVar

from calibwb.backends.base import Backend, Build, Route
from calibwb.backends.calibration_writers import SampleRows, write_sample_files
from calibwb.graph.io import write_model
from calibwb.profiles.schema import ARITHMETIC_FIELDS
from calibwb.quantization.plan import QuantizationPlan

_QDQ_MODEL = Route("model.qdq.onnx")


class OrtBackend(Backend):
    name = "ort"
    recipe_routes: ClassVar = {
        "method": _QDQ_MODEL,
        "percentile": _QDQ_MODEL,
        "weights": _QDQ_MODEL,
        "weight_bits": _QDQ_MODEL,
        "activations": _QDQ_MODEL,
        "zero_point": _QDQ_MODEL,
        "placement": _QDQ_MODEL,
        "ranges": _QDQ_MODEL,
    }
    override_routes: ClassVar = {
        "precision": _QDQ_MODEL,
        "weight_bits": _QDQ_MODEL,
        "method": _QDQ_MODEL,
        "range": _QDQ_MODEL,
    }
    profile_fields = ARITHMETIC_FIELDS
    ranges_file = _QDQ_MODEL.via

    def write_samples(self, directory: Path, input_names: list[str], rows: SampleRows, row_count: int) -> None:
        write_sample_files(directory, rows)

    def write_ranges(self, path: Path, build: Build, plan: QuantizationPlan) -> None:
        write_model(self.build_qdq_model(build.graph, plan), path)
