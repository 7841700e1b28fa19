"""Score any tool's quantized model on a study's held-out samples, one sample at a time."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from cases import Results

from calibwb.analysis.scoring import create_output_evaluator
from calibwb.graph import op_traits
from calibwb.graph.ir import Arrays
from calibwb.graph.ort_runner import OrtGraphRunner
from calibwb.metrics.accumulator import Accumulator
from calibwb.metrics.output_error import (
    OutputErrorMetrics,
    TaskMetricResult,
    compute_output_errors,
    compute_task_metrics,
)
from calibwb.study.storage import Study


def run_model_file(path: str | Path, samples: Iterable[Arrays]) -> Iterator[Arrays]:
    """Yield the outputs of the model at `path` for each of `samples`."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    # No fused kernels, which would affect the tools differently. Only weight dequantization is folded.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    session = onnxruntime.InferenceSession(path, options)
    dtypes = {value.name: np.float16 if value.type == "tensor(float16)" else None for value in session.get_inputs()}
    output_names = [value.name for value in session.get_outputs()]
    for sample in samples:
        feed = {name: np.asarray(sample[name], dtype) for name, dtype in dtypes.items()}
        yield dict(zip(output_names, session.run(None, feed), strict=True))


def score_outputs(study: Study, outputs: Iterable[Arrays]) -> Results:
    """Score `outputs`, which has the graph outputs of each held-out sample, against FP32 in ONNX Runtime."""
    evaluator = create_output_evaluator(study)
    run_fp32 = OrtGraphRunner(study.graph)
    scores = Accumulator()
    for index, actual in enumerate(outputs):
        batch = study.holdout.load([index])
        expected = {name: value[None] for name, value in run_fp32(batch.get_sample(0)).items()}
        stacked = {name: actual[name].astype(value.dtype).reshape(value.shape) for name, value in expected.items()}
        evaluator.update(scores, batch.indices, expected, stacked, batch.truths, batch.frames)
    task = study.manifest.task
    return summarize_scores(
        compute_output_errors(scores, task, study.graph.outputs), compute_task_metrics(scores, task)
    )


def summarize_scores(errors: list[OutputErrorMetrics], metrics: list[TaskMetricResult]) -> Results:
    """`sqnr` and `centred` are those of the output with the lowest centred SQNR."""
    worst = min(errors, key=lambda error: np.inf if error.centred_db is None else error.centred_db)
    return {
        "sqnr": worst.sqnr_db,
        "centred": worst.centred_db,
        "outputs": {error.name: [error.sqnr_db, error.centred_db] for error in errors},
        "metric": metrics[0].model_dump() if metrics else None,
    }


def count_quantizers(path: Path) -> int:
    """Count the quantized activations of a file, excluding those that only move already quantized values."""
    graph = onnx.load(path).graph
    producers = {name: node for node in graph.node for name in node.output}
    activations = {value.name for value in graph.input}
    for node in graph.node:
        if activations.intersection(node.input):
            activations.update(node.output)

    def is_unquantized(name: str) -> bool:
        node = producers.get(name)
        if node is None:
            return True
        if node.op_type in op_traits.SELECTING:
            return is_unquantized(node.input[0])
        return node.op_type != "DequantizeLinear" or node.input[0] not in activations

    quantized = {node.input[0] for node in graph.node if node.op_type == "QuantizeLinear"}
    return sum(map(is_unquantized, quantized & activations))
