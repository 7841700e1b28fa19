"""Validate an existing calibration set."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from calibwb.backends.sample_checks import find_format_faults, restore_sample
from calibwb.collectors.config import CollectConfig
from calibwb.collectors.data_validation import SampleStatistics
from calibwb.collectors.source_model import SourceModel
from calibwb.collectors.sources.vendor_calibration_set import read_vendor_set
from calibwb.common import progress
from calibwb.common.findings import Finding, create_finding, sort_by_severity
from calibwb.common.formatting import format_name_list
from calibwb.common.record import FrozenModel
from calibwb.graph.ir import Graph
from calibwb.graph.passes.partition import extract_stage, has_input_normalization, partition_graph
from calibwb.layout.inference import InputPermutation, derive_layouts
from calibwb.profiles.loader import load_profile
from calibwb.profiles.schema import TargetProfile
from calibwb.samples.sample_store import escape_surrogates


class AuditResult(FrozenModel):
    """`sample_shapes` are those that the target's compiler expects for this model."""

    samples: int
    sample_shapes: dict[str, list[int]]
    findings: list[Finding]


class _FormatFault(NamedTuple):
    input_name: str
    code: str
    message: str
    is_in_model_order: bool


def audit(
    model: str | Path,
    path: str | Path,
    *,
    target: str = "aries",
    chip: str | None = None,
    layout: str = "auto",
    shape: Mapping[str, Sequence[int] | str] | None = None,
    set: Mapping[str, Any] | None = None,
) -> AuditResult:
    """Check the shape, order, type and contents of the samples in `path`, for compiling `model` unmodified.

    Args:
        model: The ONNX file.
        path: A directory, a list file, a JSON index or a stacked array of samples.
        target: A target's name, or the TOML file of a profile.
        chip: One of the target's chips, such as rk3576. By default, the profile's own.
        layout: The compiler's sample layout, if it is not the derived one: none, nhwc, nchw or a shape.
        shape: The static shape of each input that has dynamic dimensions, by name.
        set: The value of each input that is to be a constant, by name.

    Returns:
        The sample count, the expected sample shapes and the findings, each with its repair.

    Raises:
        InputError: The model or the samples cannot be read, or a parameter is invalid.
    """
    settings = CollectConfig.parse({"chip": chip, "shape": shape or {}, "set": set or {}}, "The settings")
    profile = load_profile(target, chip).require_onnx_support()
    source_model = SourceModel.load(Path(model), settings.replace(host_split="off"), profile)
    graph = source_model.graph
    layouts = _derive_input_layouts(graph, profile, layout)
    statistics = SampleStatistics()
    origins_by_fault: dict[_FormatFault, list[str]] = {}
    with TemporaryDirectory() as temp_directory:
        vendor_set = read_vendor_set(Path(path), layouts, Path(temp_directory))
        sample_count = vendor_set.count
        for index in range(sample_count):
            progress.report_progress("Auditing", index + 1, sample_count)
            origin, saved = vendor_set.load(index)
            origin = escape_surrogates(origin)
            for item in layouts:
                for fault in find_format_faults(item, saved[item.name], graph.get_dtype(item.name), profile):
                    origins_by_fault.setdefault(_FormatFault(item.name, *fault), []).append(origin)
            statistics.add_sample({item.name: restore_sample(item, saved[item.name]) for item in layouts}, origin)
    findings = statistics.list_findings(graph)
    for fault_key, origins in origins_by_fault.items():
        # The order is inferred from total variation, which may be wrong for a few samples.
        if fault_key.code == "wrong-order" and 2 * len(origins) <= sample_count:
            continue
        message = f"{len(origins)} of {sample_count} samples {fault_key.message}: {format_name_list(origins, 2)}."
        advice = _get_repair_advice(fault_key, str(model), str(path), target, settings, sample_count)
        findings.append(create_finding("error", fault_key.code, fault_key.input_name, message, advice))
    return AuditResult(
        samples=sample_count,
        sample_shapes={item.name: item.sample_shape for item in layouts},
        findings=sort_by_severity(findings),
    )


def _derive_input_layouts(graph: Graph, profile: TargetProfile, layout: str) -> list[InputPermutation]:
    # With the scaler on the host, the data movement that follows it folds into the device graph's input.
    is_scaler_on_host = has_input_normalization(graph) and partition_graph(graph) is not graph
    layouts = derive_layouts(
        extract_stage(partition_graph(graph), "device") if is_scaler_on_host else graph, profile, layout
    )
    if [item.model_shape for item in layouts] != [list(graph.get_shape(name)) for name in graph.inputs]:
        layouts = derive_layouts(graph, profile, layout)
    return [replace(item, name=name) for item, name in zip(layouts, graph.inputs, strict=True)]


def _get_repair_advice(
    fault: _FormatFault, model: str, path: str, target: str, settings: CollectConfig, sample_count: int
) -> str:
    if fault.code == "wrong-size":
        return "Create them again from the raw data with `collect()`."
    keywords: dict[str, Any] = {"data": path, "target": target, "chip": settings.chip}
    keywords |= {"shape": settings.shape, "set": settings.set}
    keywords = {name: value for name, value in keywords.items() if value}
    keywords |= {"holdout": 0, "samples": sample_count}
    if not fault.is_in_model_order:
        keywords["from_target"] = target
    elif Path(path).suffix.lower() in (".txt", ".json"):
        keywords["from_target"] = "ort"
    arguments = ", ".join(f"{name}={value!r}" for name, value in keywords.items())
    return f"Repair them with: `collect({model!r}, {arguments}, out='repaired-study')`"
