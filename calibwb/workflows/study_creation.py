"""Build a new study's model, layouts, task and compiler files from its drawn samples."""

import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice

from calibwb import __version__
from calibwb.backends.artifacts import write_initial_artifacts
from calibwb.backends.partitioned_model import PartitionedModel
from calibwb.collectors import data_validation
from calibwb.collectors.config import CollectConfig
from calibwb.collectors.source_model import SourceModel
from calibwb.collectors.streams.task import infer_stream_task
from calibwb.collectors.task_inference import infer_task
from calibwb.common import progress
from calibwb.common.errors import InputError
from calibwb.common.findings import Finding, create_finding, sort_by_severity
from calibwb.common.hashing import hash_path
from calibwb.common.record import format_utc_timestamp
from calibwb.compatibility import checks
from calibwb.compatibility.passes import attention_masks
from calibwb.graph.equivalence import MODEL_TOLERANCE, check_equivalence
from calibwb.graph.io import store_graph
from calibwb.graph.ir import Arrays, Graph, Stage
from calibwb.graph.passes.output_head import split_output_head
from calibwb.graph.passes.partition import find_nan_masks
from calibwb.layout.inference import InputPermutation, derive_layouts, verify_layout
from calibwb.metrics.tasks import TaskSpec
from calibwb.profiles.schema import TargetProfile
from calibwb.samples.sample_store import SampleStore
from calibwb.study.paths import StudyPaths
from calibwb.study.schema import InputLayout, StudyManifest
from calibwb.study.storage import Study, write_arrays, write_record

_VERIFICATION_SAMPLE_COUNT = 3
_HEAD_RANGE_SAMPLE_COUNT = 16


@dataclass(frozen=True)
class Origins:
    """The origins of the model and the data, as the manifest records them."""

    model: str
    data: str
    eval_data: str | None


@dataclass(frozen=True)
class DrawnSamples:
    """The stored samples, and the model at their shapes. `source_task` is set if the source defines the task."""

    source_model: SourceModel
    calibration: SampleStore
    holdout: SampleStore
    source_task: TaskSpec | None
    preprocessing: dict[str, str]
    findings: list[Finding]
    resolved_settings: dict[str, list[str]]


def write_study(
    paths: StudyPaths, samples: DrawnSamples, settings: CollectConfig, profile: TargetProfile, origins: Origins
) -> StudyManifest:
    progress.report_progress("Preparing the model")
    source_model = samples.source_model
    graph = source_model.graph
    if source_model.split_host:
        split_graph = split_output_head(graph, islice(samples.calibration, _HEAD_RANGE_SAMPLE_COUNT))
        graph = split_graph if source_model.is_state_on_device(split_graph) else graph
    with ThreadPoolExecutor(1) as executor:
        store_future = executor.submit(store_graph, graph, paths.model)
        model_sha256 = executor.submit(hash_path, source_model.path)
        frozen = attention_masks.find_constant_tensors(graph, find_nan_masks(graph), samples.calibration)
        verification_samples = list(islice(samples.calibration, _VERIFICATION_SAMPLE_COUNT))
        mask_value = attention_masks.find_finite_mask_value(
            attention_masks.freeze_tensors(graph, frozen), verification_samples
        )
        deployment = PartitionedModel.from_graph(graph, profile, frozen, mask_value)
        layouts = derive_layouts(deployment.device, profile, settings.layout)
        _verify_deployment(source_model, deployment, layouts, verification_samples)
        task, task_findings = _resolve_task(samples, settings)
        progress.report_progress("Auditing the data")
        findings = [*samples.findings, *task_findings, *_audit_samples(samples, deployment, task)]
        findings += _check_device_graph(deployment.device, profile)
        store_future.result()
    manifest = StudyManifest(
        version=__version__,
        created=format_utc_timestamp(),
        model=origins.model,
        model_sha256=model_sha256.result(),
        data=origins.data,
        eval_data=origins.eval_data,
        settings=settings,
        profile=profile,
        task=task,
        preprocessing=samples.preprocessing,
        main_input=source_model.primary_input,
        inputs=[_create_layout_record(layout, deployment.device) for layout in layouts],
        samples=len(samples.calibration),
        holdout=len(samples.holdout),
        host=_list_host_stages(deployment, task, samples.preprocessing),
        mask_value=mask_value,
        fixes=deployment.fixes,
        findings=sort_by_severity(findings),
        resolved_settings=samples.resolved_settings,
    )
    progress.report_progress("Writing the study")
    write_arrays(paths.layout, {layout.name: layout.order for layout in layouts})
    write_arrays(paths.frozen, frozen)
    write_record(paths.manifest, manifest)
    write_initial_artifacts(Study(paths.root), deployment)
    return manifest


def _resolve_task(samples: DrawnSamples, settings: CollectConfig) -> tuple[TaskSpec, list[Finding]]:
    source_task = samples.source_task
    if source_task and source_task.output:
        return source_task, []
    source_model = samples.source_model
    if settings.state:
        task, findings = infer_stream_task(source_model, settings, samples.calibration, samples.holdout)
    else:
        task, findings = infer_task(
            source_model.graph, source_model.run, settings, samples.calibration, samples.holdout
        )
    if source_task:
        task = task.replace(span=source_task.span, time_axis=source_task.time_axis)
    return task, findings


def _list_host_stages(deployment: PartitionedModel, task: TaskSpec, preprocessing: dict[str, str]) -> list[Stage]:
    is_normalized = preprocessing.get("normalize") == "window"
    is_added: dict[Stage, bool] = {"pre": is_normalized, "post": is_normalized and task.definition.has_input_units}
    graph_stages = {node.stage for node in deployment.full_graph.nodes}
    return [stage for stage in is_added if is_added[stage] or stage in graph_stages]


def _create_layout_record(layout: InputPermutation, device: Graph) -> InputLayout:
    return InputLayout(
        name=layout.name,
        dtype=device.get_dtype(layout.name).name,
        model_shape=layout.model_shape,
        sample_shape=layout.sample_shape,
        permuted=layout.permuted,
        derivation=layout.derivation,
        alternatives=layout.alternatives,
    )


def _verify_deployment(
    source_model: SourceModel, deployment: PartitionedModel, layouts: list[InputPermutation], samples: list[Arrays]
) -> None:
    """Raise InputError unless the host and device graphs together reproduce the original file on `samples`."""
    progress.report_progress("Comparing with the original in ONNX Runtime")
    for sample in samples:
        for layout in layouts:
            verify_layout(deployment.device, layout, deployment.compute_device_inputs(sample))
        result = check_equivalence(
            [(source_model.run(sample), deployment.compute_outputs(sample))],
            MODEL_TOLERANCE,
            source_model.original_graph,
        )
        if not result.is_equivalent:
            error = result.error
            size = f"by {error:.2g} of the largest output" if math.isfinite(error) else "in shape or in where it is NaN"
            raise InputError(
                f"The prepared model differs from {source_model.path} {size}, so nothing was written. "
                "Check that the model has no random ops, or try `host_split='off'` and `target='ort'`."
            )


def _audit_samples(samples: DrawnSamples, deployment: PartitionedModel, task: TaskSpec) -> list[Finding]:
    calibration = samples.calibration
    holdout = samples.holdout
    input_statistics = data_validation.SampleStatistics()
    device_statistics = data_validation.SampleStatistics()
    for sample, entry in zip(calibration, calibration.entries, strict=True):
        input_statistics.add_sample(sample, entry.origin)
        device_statistics.add_sample(deployment.compute_device_inputs(sample), entry.origin)
    findings = input_statistics.list_findings(samples.source_model.graph) + data_validation.check_drift(
        device_statistics.ranges, map(deployment.compute_device_inputs, holdout)
    )
    if not len(holdout):
        message = "There are no held-out samples, so this study gives the compiler's files but cannot be analyzed."
        findings.append(
            create_finding("note", "no-holdout", "", message, "Give more data, `holdout=N` or `eval_data`.")
        )
    return findings + data_validation.check_fp32_outputs(samples.source_model, task, calibration)


def _check_device_graph(device: Graph, profile: TargetProfile) -> list[Finding]:
    """Return the findings of `check` that remain for compiler/model.onnx."""
    findings = [*checks.check_model_file(device, profile), *checks.check_graph(device, profile)]
    return list(map(checks.remove_fix_advice, findings))
