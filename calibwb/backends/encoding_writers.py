"""Serialize a plan in the formats through which compilers import ranges. Only tensors of `graph` are listed."""

import json
import struct
from typing import Any

import numpy as np

from calibwb.backends.partitioned_model import PartitionedModel
from calibwb.common import progress
from calibwb.common.errors import InputError
from calibwb.graph.ir import Graph
from calibwb.graph.ort_runner import OrtGraphRunner
from calibwb.quantization.dtypes import INT8
from calibwb.quantization.plan import QuantizationPlan
from calibwb.quantization.qparams import Encoding
from calibwb.samples.sample_store import SampleStore

_ORT_QUANT_TYPES = {"int8": "QInt8", "uint8": "QUInt8", "int16": "QInt16", "uint16": "QUInt16"}


def _get_activation_encodings(graph: Graph, plan: QuantizationPlan) -> dict[str, Encoding]:
    if not all(encoding.is_per_tensor for encoding in plan.activations.values()):
        raise InputError("This format holds one range per tensor, and the run has one per channel. Use `format='qdq'`.")
    return {name: encoding for name in (*graph.inputs, *graph.producers) if (encoding := plan.get_encoding(name))}


def _get_weight_encodings(graph: Graph, plan: QuantizationPlan) -> dict[str, Encoding]:
    """Return the encodings of all constants except the int32 biases, which compilers derive."""
    return {
        name: encoding
        for name, encoding in plan.constants.items()
        if name in graph.constants and encoding.dtype != "int32"
    }


def format_warboy_ranges(graph: Graph, plan: QuantizationPlan, unplanned_ranges: dict[str, tuple[float, float]]) -> str:
    """Return {tensor: [min, max]} as JSON. Warboy needs every tensor, so `unplanned_ranges` supplies the others."""
    planned_ranges = {
        name: tuple(map(float, encoding.range))
        for name, encoding in _get_activation_encodings(graph, plan).items()
        if encoding.is_integer
    }
    return json.dumps(unplanned_ranges | planned_ranges, indent=1)


def measure_unplanned_ranges(
    partitioned_model: PartitionedModel, plan: QuantizationPlan, samples: SampleStore
) -> dict[str, tuple[float, float]]:
    """Return the minimum and maximum of each float tensor that has no encoding: inside a layer, or kept float."""
    device = partitioned_model.device
    names = [
        name for name in (*device.inputs, *device.producers) if device.is_float(name) and not plan.get_encoding(name)
    ]
    runner = OrtGraphRunner(device.extract_subgraph(device.inputs, names))
    ranges = dict.fromkeys(names, (0.0, 0.0))
    for index, sample in enumerate(samples):
        progress.report_progress("Measuring the tensors inside layers", index + 1, len(samples))
        for name, array in runner(partitioned_model.compute_device_inputs(sample)).items():
            finite = array[np.isfinite(array)]
            low, high = ranges[name]
            ranges[name] = float(finite.min(initial=low)), float(finite.max(initial=high))
    return ranges


def format_aimet_encodings(graph: Graph, plan: QuantizationPlan, version: str = "0.6.1") -> str:
    """Return AIMET's encodings JSON. Every QAIRT release reads version 0.6.1, and current AIMET writes 1.0.0."""
    sections = {
        "activation_encodings": _get_activation_encodings(graph, plan),
        "param_encodings": _get_weight_encodings(graph, plan),
    }
    document: dict[str, Any] = {"version": version}
    for key, encodings in sections.items():
        if version == "1.0.0":
            document[key] = [_build_aimet_v1_entry(name, encoding) for name, encoding in encodings.items()]
        else:
            document[key] = {name: _build_aimet_v0_entries(encoding) for name, encoding in encodings.items()}
    return json.dumps(document)


def _compute_aimet_offsets(encoding: Encoding) -> np.ndarray:
    """AIMET counts integers from 0, and adds the offset where ONNX subtracts a zero point."""
    return np.atleast_1d(encoding.limits[0] - encoding.zero)


def _build_aimet_v0_entries(encoding: Encoding) -> list[dict[str, Any]]:
    """Return one entry per channel."""
    if not encoding.is_integer:
        return [{"dtype": "float", "bitwidth": encoding.bits}]
    common_fields = {"dtype": "int", "bitwidth": encoding.bits, "is_symmetric": str(encoding.symmetric)}
    columns = (*encoding.bounds, _compute_aimet_offsets(encoding), encoding.scale)
    rows = zip(*(np.atleast_1d(column).tolist() for column in columns), strict=True)
    return [common_fields | dict(zip(("min", "max", "offset", "scale"), row, strict=True)) for row in rows]


def _build_aimet_v1_entry(name: str, encoding: Encoding) -> dict[str, Any]:
    entry = {"name": name, "enc_type": "PER_TENSOR" if encoding.is_per_tensor else "PER_CHANNEL", "bw": encoding.bits}
    if not encoding.is_integer:
        return entry | {"dtype": "FLOAT"}
    return entry | {
        "dtype": "INT",
        "is_sym": encoding.symmetric,
        "scale": np.atleast_1d(encoding.scale).tolist(),
        "offset": _compute_aimet_offsets(encoding).tolist(),
    }


def format_tensorrt_cache(graph: Graph, plan: QuantizationPlan, version: str = "8600") -> str:
    """Return a calibration cache, with each scale as a big-endian float32. TensorRT reads only its own `version`."""
    lines = [f"TRT-{version}-EntropyCalibration2"]
    for name, encoding in _get_activation_encodings(graph, plan).items():
        if encoding.is_8_bit:
            scale = float(np.abs(encoding.range).max()) / INT8.symmetric_limit
            lines.append(f"{name}: {struct.pack('>f', scale).hex()}")
    return "\n".join([*lines, ""])


def format_ort_overrides(graph: Graph, plan: QuantizationPlan) -> str:
    """Return TensorQuantOverrides JSON. A reader makes rmin and rmax np.float32, and quant_type a QuantType."""
    overrides: dict[str, list[dict[str, Any]]] = {}
    entry: dict[str, Any]
    for name, encoding in _get_activation_encodings(graph, plan).items():
        if encoding.is_integer and name not in plan.moved:
            low, high = map(float, encoding.range)
            entry = {"rmin": low, "rmax": high}
            if encoding.dtype != "int8":
                entry["quant_type"] = _ORT_QUANT_TYPES[encoding.dtype]
            if encoding.symmetric:
                entry["symmetric"] = True
            overrides[name] = [entry]
    for name, encoding in _get_weight_encodings(graph, plan).items():
        if encoding.dtype == "int16" and encoding.symmetric:
            entry = {"quant_type": _ORT_QUANT_TYPES[encoding.dtype]}
            if not encoding.is_per_tensor:
                entry["axis"] = encoding.axis
            overrides[name] = [entry]
    return json.dumps(overrides, indent=1)
