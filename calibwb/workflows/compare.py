"""calibwb compare: a device's outputs beside FP32 and the simulation."""

import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from calibwb.approval.comparison_store import check_comparison_destination, find_comparison, store_comparison
from calibwb.approval.device_comparison import (
    MARGIN_DB,
    DeviceComparison,
    LayerDivergence,
    OutputStage,
    Withdrawal,
    is_unquantized,
    is_within_margin,
)
from calibwb.approval.device_output_reader import (
    DeviceOutputReader,
    SampleLoader,
    match_output_names,
    open_device_outputs,
    validate_qparams,
)
from calibwb.approval.output_scoring import MeasuredOutputs, OutputScorer
from calibwb.backends.artifact_hashes import hash_compiled_model
from calibwb.common.errors import InputError
from calibwb.common.findings import Finding, create_finding
from calibwb.common.formatting import format_shape
from calibwb.common.hashing import hash_path
from calibwb.common.record import format_utc_timestamp
from calibwb.metrics.accumulator import Accumulator
from calibwb.metrics.tasks import UserMetric
from calibwb.study.storage import StoredRun, Study
from calibwb.workflows.execution import load_metric_function

logger = logging.getLogger(__name__)


def compare(
    study: str | Path,
    device_outputs: str | Path | None = None,
    *,
    run: str | None = None,
    scale: float | Sequence[float] | None = None,
    zero_point: int | Sequence[int] = 0,
    dtype: str = "float32",
    metric: str | UserMetric | None = None,
    withdraw: str | None = None,
) -> DeviceComparison:
    """Score the outputs that a device gave for the held-out samples, and keep the scores for `signoff`.

    A failed comparison fails every sign-off of that model until another replaces it or it is withdrawn.

    Args:
        study: The study's directory.
        device_outputs: A directory with one entry for each sample, or one file of stacked outputs.
        run: The run that the device model was compiled from. The default is the current run.
        scale: The scale of integer outputs: one for all outputs, or one for each.
        zero_point: The zero point of integer outputs, likewise.
        dtype: The dtype of raw files.
        metric: A custom metric, as in `analyze`.
        withdraw: The reason for withdrawing the model's latest comparison. It excludes `device_outputs`.

    Returns:
        The simulated metrics beside the device's, and the cause of a gap between them.

    Raises:
        InputError: If the outputs do not fit the model or the held-out samples, or come from a float model.
    """
    if (device_outputs is None) == (withdraw is None):
        raise InputError("Give either `device_outputs=PATH`, or `withdraw=REASON` to withdraw an earlier comparison.")
    opened_study = Study(study)
    with opened_study.lock_for_writing(), TemporaryDirectory() as scratch_directory:
        stored_run = opened_study.load_run(run)
        check_comparison_destination(opened_study)
        if device_outputs is None:
            return _withdraw_comparison(stored_run, withdraw or "")
        path = Path(device_outputs)
        load_sample = open_device_outputs(path, opened_study.holdout.entries, dtype, Path(scratch_directory))
        scorer = OutputScorer(stored_run)
        reader = _select_reader(scorer, load_sample, scale, zero_point)
        scores = scorer.score_outputs(_describe_outputs(reader), load_metric_function(metric))
        return store_comparison(opened_study, _create_record(scorer, reader, scores, path), scores)


def _withdraw_comparison(run: StoredRun, reason: str) -> DeviceComparison:
    if not reason.strip():
        raise InputError("`withdraw` needs the reason why the comparison does not count. The report shows it.")
    comparison = find_comparison(run)
    if comparison is None or comparison.record.withdrawal:
        raise InputError(f"The run '{run.directory.name}' has no device comparison to withdraw. Check `run`.")
    withdrawal = Withdrawal.parse({"time": format_utc_timestamp(), "reason": reason.strip()}, "`withdraw`")
    record = comparison.record.replace(withdrawal=withdrawal, model_sha256=hash_compiled_model(run))
    return store_comparison(run.study, record, None)


def _map_layer_keys(run: StoredRun) -> dict[str, str]:
    """Return the tensor for each key under which a layer dump may be saved."""
    return {key: layer.tensor for layer in run.record.layers for key in (layer.tensor, layer.name)}


def _describe_outputs(reader: DeviceOutputReader) -> MeasuredOutputs:
    return MeasuredOutputs(reader.stage, list(reader.keys), reader.load_outputs)


def _select_reader(
    scorer: OutputScorer,
    load_sample: SampleLoader,
    scale: float | Sequence[float] | None,
    zero_point: int | Sequence[int],
) -> DeviceOutputReader:
    """The outputs may be from before or after the host's post-processing. Select the stage whose values fit best."""
    model = scorer.partitioned_model
    graph = model.full_graph
    stages: dict[OutputStage, list[str]] = {"device": model.device.outputs, "final": graph.outputs}
    scales, zero_points = validate_qparams(scale, zero_point, {len(names) for names in stages.values()})
    first_sample = load_sample(0)
    readers = []
    for stage, names in stages.items():
        shapes = {name: graph.get_shape(name) for name in names}
        if keys := match_output_names(first_sample, shapes, _map_layer_keys(scorer.run)):
            readers.append(DeviceOutputReader(graph, load_sample, stage, keys, scales, zero_points))
    if not readers:
        expected = ", ".join(f"'{name}' {format_shape(model.device.get_shape(name))}" for name in stages["device"])
        actual = ", ".join(f"{array.dtype} {format_shape(array.shape)}" for array in first_sample.values())
        raise InputError(
            f"The device's outputs are {expected}, but a sample holds {actual or 'nothing'}. "
            "For raw files, check `dtype`."
        )
    selected = max(readers, key=lambda reader: scorer.compute_sorted_sqnr(_describe_outputs(reader)))
    logger.info("Reading the saved arrays as the outputs of the stage '%s'", selected.stage)
    return selected


def _create_record(
    scorer: OutputScorer, reader: DeviceOutputReader, scores: Accumulator, path: Path
) -> DeviceComparison:
    run = scorer.run
    simulated = scorer.summarize_scores(run.scores)
    measured = scorer.summarize_scores(scores)
    if is_unquantized(simulated, measured):
        raise InputError(
            f"The outputs in {path} equal FP32's far more closely than those of the run '{run.directory.name}' can, "
            "so they are no evidence of it. Check that the device ran the quantized model."
        )
    layers = _compare_layers(scorer, reader)
    record = DeviceComparison(
        run=run.record.name,
        plan_sha256=hash_path(run.directory / "plan.json"),
        samples=len(run.study.holdout),
        stage=reader.stage,
        agrees=all(map(is_within_margin, simulated.outputs, measured.outputs)),
        gap="quantization",
        explanation=f"The gap to FP32 is quantization: no output is more than {MARGIN_DB} dB below the simulation.",
        simulation=simulated,
        device=measured,
        layers=layers,
        findings=_find_divergence(layers),
        model_sha256=hash_compiled_model(run),
    )
    if record.agrees:
        return record
    diagnosis = scorer.diagnose_gap(_describe_outputs(reader))
    message = f"The gap is not quantization: {diagnosis.cause}"
    finding = create_finding("error", f"device-{diagnosis.gap}", "device", message, diagnosis.fix)
    return record.replace(gap=diagnosis.gap, explanation=message, findings=[finding, *record.findings])


def _compare_layers(scorer: OutputScorer, reader: DeviceOutputReader) -> list[LayerDivergence]:
    tensors = _map_layer_keys(scorer.run)
    dump_keys = [key for key in reader.load_sample(0) if key in tensors and key not in reader.keys.values()]
    keys = {tensors[key]: key for key in dump_keys}
    if not keys:
        return []
    return scorer.compare_layer_dumps(list(keys), partial(reader.load_tensors, scorer.run.graph, keys))


def _find_divergence(layers: list[LayerDivergence]) -> list[Finding]:
    for layer in layers:
        if layer.device_db < layer.simulated_db - 2 * MARGIN_DB:
            message = (
                f"This is the first layer at which the device differs from the simulation: {layer.device_db:.1f} dB "
                f"against {layer.simulated_db:.1f} dB."
            )
            fix = "Check this layer's range and fusion in the compiler."
            return [create_finding("warning", "device-diverges", layer.name, message, fix)]
    return []
