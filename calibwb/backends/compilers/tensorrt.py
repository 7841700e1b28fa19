"""NVIDIA TensorRT: trtexec builds the simulated Q/DQ model."""

import zipfile
from pathlib import Path
from typing import ClassVar

from calibwb.backends.base import NOT_FORWARDED, Backend, Build, Route
from calibwb.backends.calibration_writers import SampleRows, get_stack_names, write_stacks
from calibwb.graph.io import write_model
from calibwb.graph.ir import Graph
from calibwb.profiles.schema import ARITHMETIC_FIELDS
from calibwb.quantization.plan import QuantizationPlan
from calibwb.quantization.qdq_export import insert_qdq_nodes

_QDQ_MODEL = Route("model.qdq.onnx")


class TensorRtBackend(Backend):
    """TensorRT accepts only symmetric int8 with one scale per activation, and has no int16."""

    name = "tensorrt"
    recipe_routes: ClassVar = {
        "method": _QDQ_MODEL,
        "percentile": _QDQ_MODEL,
        "weights": _QDQ_MODEL,
        "weight_bits": _QDQ_MODEL,
        "activations": NOT_FORWARDED,
        "zero_point": NOT_FORWARDED,
        "placement": _QDQ_MODEL,
        "ranges": _QDQ_MODEL,
    }
    override_routes: ClassVar = {
        "precision": _QDQ_MODEL,
        "weight_bits": _QDQ_MODEL,
        "method": _QDQ_MODEL,
        "range": _QDQ_MODEL,
    }
    profile_fields = ARITHMETIC_FIELDS - {
        "activation_type",
        "symmetric_activations",
        "symmetric_weights",
        "bias_bits",
        "wide_type",
    }
    ranges_file = _QDQ_MODEL.via

    def write_samples(self, directory: Path, input_names: list[str], rows: SampleRows, row_count: int) -> None:
        write_stacks(directory, len(input_names), rows, row_count)
        if len(input_names) > 1:
            with zipfile.ZipFile(directory / "calib.npz", "w") as archive:
                for input_name, file_name in zip(input_names, get_stack_names(len(input_names)), strict=True):
                    archive.write(directory / file_name, f"{input_name}.npy")
                    (directory / file_name).unlink()

    def build_qdq_model(self, graph: Graph, plan: QuantizationPlan) -> Graph:
        return insert_qdq_nodes(graph, plan, signed=True)

    def write_ranges(self, path: Path, build: Build, plan: QuantizationPlan) -> None:
        write_model(self.build_qdq_model(build.graph, plan), path)
