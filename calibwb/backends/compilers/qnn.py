"""Qualcomm QAIRT and QNN: the converters import AIMET encodings of activations and weights."""

from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

from calibwb.backends import encoding_writers
from calibwb.backends.base import NOT_FORWARDED, Backend, Build, Route
from calibwb.backends.calibration_writers import SampleRows, write_lines, write_sample_files
from calibwb.backends.compilers.gelu_rewrite import replace_gelu_formulas
from calibwb.graph.ir import Graph
from calibwb.quantization.plan import QuantizationPlan
from calibwb.quantization.qdq_export import insert_qdq_nodes

_ENCODINGS = Route("encodings.json")
# The last node of a layer that fuses a Clip or Relu. A Linear ends in its MatMul, Gemm or the Add of its bias.
_FUSING_OPS = ("Conv", "ConvTranspose", "Gemm", "MatMul", "Add")


class QnnBackend(Backend):
    """The quantizer calibrates every tensor that has no encoding, so no tensor can be left in float."""

    name = "qnn"
    recipe_routes: ClassVar = {
        "method": _ENCODINGS,
        "percentile": _ENCODINGS,
        "weights": _ENCODINGS,
        "weight_bits": _ENCODINGS,
        "activations": NOT_FORWARDED,
        "zero_point": _ENCODINGS,
        "placement": NOT_FORWARDED,
        "ranges": _ENCODINGS,
    }
    override_routes: ClassVar = {
        "precision": Route(_ENCODINGS.via, (16,)),
        "weight_bits": _ENCODINGS,
        "method": _ENCODINGS,
        "range": _ENCODINGS,
    }
    profile_fields = frozenset(
        {
            "symmetric_activations",
            "symmetric_weights",
            "shared_scale",
            "tied_scale",
            "widening_ops",
            "wide_weights_need_wide_activations",
            "wide_weight_limit",
        }
    )
    ranges_file = _ENCODINGS.via
    sample_dtype = "float32"
    has_raw_samples = True

    def write_samples(self, directory: Path, input_names: list[str], rows: SampleRows, row_count: int) -> None:
        prefixes = [f"{name}:=" for name in input_names] if len(input_names) > 1 else [""]
        path_rows = write_sample_files(directory, rows, raw=True)
        write_lines(directory / "input_list.txt", (" ".join(map(str.__add__, prefixes, paths)) for paths in path_rows))

    def build_qdq_model(self, graph: Graph, plan: QuantizationPlan) -> Graph:
        """The converters also read Q/DQ models, so 8-bit weights keep their width."""
        return insert_qdq_nodes(replace_gelu_formulas(graph), _encode_clip_inputs(graph, plan))

    def write_ranges(self, path: Path, build: Build, plan: QuantizationPlan) -> None:
        path.write_text(encoding_writers.format_aimet_encodings(build.graph, plan), encoding="utf-8")

    def get_script_values(self, build: Build) -> dict[str, Any]:
        constants = build.plan.constants.values() if build.plan else ()
        return {"has_wide_weights": any(encoding.bits == 16 for encoding in constants)}


class LegacyQnnBackend(QnnBackend):
    name = "qnn-legacy"


def _encode_clip_inputs(graph: Graph, plan: QuantizationPlan) -> QuantizationPlan:
    """Return the plan with each fused Clip's or Relu's encoding on its input too, which changes no output value.

    The QNN provider fuses such a node only if the encoding's range lies within its bounds. Otherwise the op before it
    needs an encoding of its own.
    """
    input_encodings = {}
    for node in graph.nodes:
        encoding = plan.activations.get(node.output)
        if node.op not in ("Clip", "Relu") or not encoding or not encoding.is_per_tensor:
            continue
        source = node.inputs[0]
        producer = graph.producers.get(source)
        is_fused = producer and producer.op in _FUSING_OPS and not plan.get_encoding(source)
        if is_fused and source not in plan.floats and (node.op == "Clip" or encoding.bounds[0] < 0):
            input_encodings[source] = encoding
    return replace(plan, activations=plan.activations | input_encodings)
