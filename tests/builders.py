"""Builders of small ONNX models and studies, and ONNX Runtime runners that give reference outputs."""

import json
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import helper, numpy_helper

import calibwb

IMAGE, TOKENS = (1, 8, 8, 8), (1, 8, 16)

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


class ModelBuilder:
    """`net.Relu(x)` adds a node and returns its output. Arrays and numbers among the inputs become initializers."""

    def __init__(self, opset=17, dtype=np.float32, prefix=""):
        self.opset = opset
        self.dtype = dtype
        self.prefix = prefix
        self.nodes = []
        self.inputs = []
        self.constants = []
        self.random = np.random.default_rng(0)

    def input(self, shape, name="x", dtype=None):
        self.inputs.append(make_value_info(name, dtype or self.dtype, shape))
        return name

    def constant(self, value, name=None):
        array = np.asarray(value)
        name = name or f"{self.prefix}c{len(self.constants)}"
        self.constants.append(
            numpy_helper.from_array(array.astype(self.dtype) if array.dtype.kind == "f" else array, name)
        )
        return name

    def weight(self, *shape):
        return self.random.normal(size=shape) / np.sqrt(np.prod(shape[1:]) if len(shape) == 4 else shape[-2:][0])

    def conv(self, x, weight=None, bias=None, **attrs):
        weight = self.weight(8, 8, 3, 3) if weight is None else weight
        bias = self.weight(8) if bias is None else bias
        return self.Conv(x, weight, bias, pads=[1] * 4, **attrs)

    def dense(self, x, inputs=16, outputs=16, **attrs):
        return self.MatMul(x, self.weight(inputs, outputs), **attrs)

    def __getattr__(self, op):
        def add_node(*inputs, name="", out=None, **attrs):
            names = [item if isinstance(item, str) else self.constant(item) for item in inputs]
            out = out or name or f"{self.prefix}t{len(self.nodes)}"
            self.nodes.append(helper.make_node(op, names, [out] if isinstance(out, str) else out, name=name, **attrs))
            return out

        return add_node

    def graph(self, outputs):
        return helper.make_graph(self.nodes, "net", self.inputs, outputs, self.constants)

    def model(self, *outputs):
        opsets = [helper.make_opsetid("", self.opset)]
        graph = self.graph([onnx.ValueInfoProto(name=name) for name in outputs])
        return onnx.shape_inference.infer_shapes(helper.make_model(graph, opset_imports=opsets, ir_version=8))

    def save(self, directory, *outputs):
        onnx.save(self.model(*outputs), directory / "model.onnx")
        return directory / "model.onnx"

    def save_with_domains(self, directory, output, shape):
        """Save a model that may use com.microsoft and ai.onnx.ml ops. Shape inference cannot type their outputs."""
        graph = self.graph([make_value_info(output, np.float32, shape)])
        opsets = [helper.make_opsetid(*entry) for entry in (("", self.opset), ("com.microsoft", 1), ("ai.onnx.ml", 1))]
        onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), directory / "model.onnx")
        return directory / "model.onnx"


def make_value_info(name, dtype, shape):
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)


def generate_normal_samples(*shape, count=64, seed=1):
    return np.random.default_rng(seed).normal(size=(count, *shape)).astype(np.float32)


def save_two_conv_model(directory, shape=IMAGE):
    net = ModelBuilder()
    return net.save(directory, net.conv(net.Relu(net.conv(net.input(shape), name="first")), name="second"))


def collect_study(model, arrays, eval_arrays=None, name="study", **settings):
    """Collect a study in the model's directory from `arrays`, with `eval_arrays` as the holdout set if it is given."""
    arrays = arrays if isinstance(arrays, dict) else {"x": arrays}
    np.savez(model.parent / "data.npz", **arrays)
    if eval_arrays is not None:
        np.savez(model.parent / "held.npz", **eval_arrays if isinstance(eval_arrays, dict) else {"x": eval_arrays})
        settings["eval_data"] = model.parent / "held.npz"
    calibwb.collect(model, model.parent / "data.npz", model.parent / name, **{"target": "ort"} | settings)
    return model.parent / name


def create_runner(path, fused=False, **config):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    if not fused:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    for key, value in config.items():
        options.add_session_config_entry(f"session.{key}", value)
    session = onnxruntime.InferenceSession(
        path.SerializeToString() if isinstance(path, onnx.ModelProto) else str(path), options
    )
    input_dtypes = {value.name: np.float16 if "float16" in value.type else None for value in session.get_inputs()}

    def run_sample(values):
        results = session.run(None, {name: np.asarray(values[name], dtype) for name, dtype in input_dtypes.items()})
        return {value.name: result for value, result in zip(session.get_outputs(), results, strict=True)}

    return run_sample


def compute_outputs(path, samples, **options):
    """Return each output, stacked over `samples`."""
    results = list(map(create_runner(path, **options), samples))
    return {name: np.stack([result[name] for result in results]) for name in results[0]}


def compute_sqnr(reference, actual):
    reference, actual = np.asarray(reference, np.float64), np.asarray(actual, np.float64)
    return 10 * np.log10(np.square(reference).sum() / max(np.square(actual - reference).sum(), 1e-300))


def get_finding_codes(result):
    return {finding.code for finding in result.findings}


def run_cli(*arguments, **options):
    command = [sys.executable, "-m", "calibwb", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False, **options)


def run_cli_json(*arguments, code=0):
    process = run_cli(*arguments, "--json")
    assert process.returncode == code, process.stderr
    return json.loads(process.stdout)
