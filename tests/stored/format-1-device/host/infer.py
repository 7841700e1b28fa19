"""Inference with the device in the middle: pre.onnx, the layout, the device, post.onnx.

Replace `run_in_float` by a call to your NPU's runtime. Run this file to check the chain on example.npz.
"""

import os
from functools import cache
from pathlib import Path

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
import onnxruntime

HERE = Path(__file__).resolve().parent
INPUTS = ['x']
OUTPUTS = ['y']
# The device's inputs: name, type and shape in compiler/model.onnx.
DEVICE_INPUTS = [('x', 'float32', [1, 2, 4])]
# For each of them, the number of the element that goes to each place of the compiler's layout.
ORDERS = list(np.load(HERE / "layout.npz").values())


@cache
def session(path):
    return onnxruntime.InferenceSession(str(path), providers=["CPUExecutionProvider"])


def run(path, values):
    if not path.exists():
        return {}
    results = session(path).run(None, {item.name: values[item.name] for item in session(path).get_inputs()})
    return {item.name: result for item, result in zip(session(path).get_outputs(), results)}


def run_in_float(arranged):
    """A stand-in for the device: takes a list of arrays in the compiler's layout, and gives outputs by name."""
    feed = {}
    for (name, _, shape), order, array in zip(DEVICE_INPUTS, ORDERS, arranged):
        feed[name] = array.ravel()[np.argsort(order.ravel())].reshape(shape)
    return run(HERE.parent / "compiler" / "model.onnx", feed)


def predict(inputs, run_device=run_in_float):
    values = {**inputs, **run(HERE / "pre.onnx", inputs)}
    arranged = [values[name].astype(dtype).ravel()[order] for (name, dtype, _), order in zip(DEVICE_INPUTS, ORDERS)]
    values.update(run_device(arranged))
    values.update(run(HERE / "post.onnx", values))
    return {name: values[name] for name in OUTPUTS}


if __name__ == "__main__":
    example = list(np.load(HERE / "example.npz").values())
    outputs = predict(dict(zip(INPUTS, example)))
    for name, expected in zip(OUTPUTS, example[len(INPUTS) :]):
        miss = np.nanmax(np.abs(outputs[name].astype(float) - expected), initial=0)
        print(f"{name}: shape {list(expected.shape)}, at most {miss:.3g} from the float model in one piece")
        assert miss <= 1e-3 * np.nanmax(np.abs(expected.astype(float)), initial=0), "the chain differs from the model"
