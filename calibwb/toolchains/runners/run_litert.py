"""Run the full-integer model in LiteRT's interpreter, with its built-in integer kernels and no delegate."""

import ast
import json
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from ai_edge_litert.interpreter import Interpreter, OpResolverType

MODEL_FILE = "model_full_integer_quant.tflite"
# Tensors are matched on this many of their elements.
MATCH_ELEMENT_COUNT = 512
# A tensor whose error energy exceeds this share of the signal energy matches nothing.
MAX_MATCH_ERROR = 0.5


def quantize_tensor(array: np.ndarray, details: dict[str, Any]) -> np.ndarray:
    scale, zero_point = details["quantization"]
    if scale:
        limits = np.iinfo(details["dtype"])
        array = np.clip(np.rint(array / scale) + zero_point, limits.min, limits.max)
    return array.astype(details["dtype"]).reshape(details["shape"])


def dequantize_tensor(array: np.ndarray, details: dict[str, Any]) -> np.ndarray:
    scale, zero_point = details["quantization"]
    return np.asarray((array.astype(np.float32) - zero_point) * np.float32(scale)) if scale else array


def create_interpreter(preserve_tensors: bool = False) -> Interpreter:
    return Interpreter(
        MODEL_FILE,
        experimental_op_resolver_type=OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
        experimental_preserve_all_tensors=preserve_tensors,
    )


def load_sample(path: str) -> list[np.ndarray]:
    with np.load(path) as sample:
        return list(sample.values())


def run_sample(interpreter: Interpreter, inputs: list[np.ndarray], sample_axes: list[list[int]]) -> list[np.ndarray]:
    """Return the dequantized outputs for `inputs`, which have the shapes of model.onnx."""
    run_signature = interpreter.get_signature_runner()
    input_details = run_signature.get_input_details()
    output_details = run_signature.get_output_details()
    feed = {
        f"input_{index}": quantize_tensor(array.transpose(axes), input_details[f"input_{index}"])
        for index, (array, axes) in enumerate(zip(inputs, sample_axes, strict=True))
    }
    outputs = run_signature(**feed)
    names = [f"output_{index}" for index in range(len(outputs))]
    return [dequantize_tensor(outputs[name], output_details[name]) for name in names]


def read_activations(interpreter: Interpreter) -> dict[tuple[int, bool], np.ndarray]:
    """Return each int8 operator output, flat, by its index and by whether its last axis was moved to axis 1."""
    produced = {index for operator in interpreter._get_ops_details() for index in operator["outputs"]}
    activations = {}
    for details in interpreter.get_tensor_details():
        if details["index"] in produced and details["dtype"] == np.int8:
            array = dequantize_tensor(interpreter.get_tensor(details["index"]), details)
            activations[details["index"], False] = array.ravel()
            if array.ndim > 2:
                activations[details["index"], True] = np.moveaxis(array, -1, 1).ravel()
    return activations


def match_tensors(
    references: dict[str, np.ndarray], activations: dict[tuple[int, bool], np.ndarray]
) -> dict[str, tuple[int, bool]]:
    """Pair tensors that are each other's closest in value, because the converter keeps no ONNX tensor name."""
    keys_by_size = defaultdict(list)
    for key, array in activations.items():
        keys_by_size[array.size].append(key)
    matches = {}
    for size, keys in keys_by_size.items():
        names = [name for name, array in references.items() if array.size == size and np.isfinite(array).all()]
        if not names or not size:
            continue
        indices = np.random.default_rng(0).integers(size, size=MATCH_ELEMENT_COUNT)
        expected = np.array([references[name][indices] for name in names], float)
        actual = np.array([activations[key][indices] for key in keys], float)
        errors = np.array([np.square(actual - row).sum(axis=1) for row in expected])
        for name, row, row_errors in zip(names, expected, errors, strict=True):
            best = int(row_errors.argmin())
            if row_errors[best] == errors[:, best].min() and row_errors[best] < MAX_MATCH_ERROR * np.square(row).sum():
                matches[name] = keys[best]
    return matches


def measure_layers(job: dict[str, Any], sample_axes: list[list[int]]) -> dict[str, list[float]]:
    """Return the signal and noise energy of each tensor of model.onnx that the integer model also computes."""
    model = onnx.load(str(Path(job["compiler_directory"]) / "model.onnx"))
    names = [name for node in model.graph.node for name in node.output if name]
    del model.graph.output[:]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    reference = onnxruntime.InferenceSession(model.SerializeToString())
    interpreter = create_interpreter(preserve_tensors=True)
    matches = None
    energies: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))
    for input_path, _ in job["samples"][: job["layer_sample_count"]]:
        inputs = load_sample(input_path)
        arrays = reference.run(names, {item["name"]: x for item, x in zip(job["inputs"], inputs, strict=True)})
        references = {
            name: array.ravel()
            for name, array in zip(names, arrays, strict=True)
            if isinstance(array, np.ndarray) and array.dtype.kind == "f"
        }
        run_sample(interpreter, inputs, sample_axes)
        activations = read_activations(interpreter)
        matches = matches or match_tensors(references, activations)
        for name, key in matches.items():
            expected = references[name].astype(float)
            energies[name] += [np.square(expected).sum(), np.square(activations[key] - expected).sum()]
    return {name: energy.tolist() for name, energy in energies.items()}


def read_sample_axes(script: Path) -> list[list[int]]:
    """Return the literal SAMPLE_AXES of compile.py, without importing TensorFlow as the script does."""
    (assignment,) = (
        statement
        for statement in ast.parse(script.read_bytes()).body
        if isinstance(statement, ast.Assign) and ast.unparse(statement.targets[0]) == "SAMPLE_AXES"
    )
    return list(ast.literal_eval(assignment.value))


def main() -> None:
    job = json.loads(Path(sys.argv[1]).read_bytes())
    sample_axes = read_sample_axes(Path(job["compiler_directory"]) / "compile.py")
    interpreter = create_interpreter()
    for input_path, output_path in job["samples"]:
        np.savez(output_path, *run_sample(interpreter, load_sample(input_path), sample_axes))
    if job["layer_sample_count"]:
        Path(job["layers_file"]).write_text(json.dumps(measure_layers(job, sample_axes)), encoding="utf-8")


if __name__ == "__main__":
    main()
