"""Run quantized.onnx in a default ONNX Runtime session on the CPU, with its fused integer kernels."""

import json
import sys
from pathlib import Path

import numpy as np
import onnxruntime


def main() -> None:
    job = json.loads(Path(sys.argv[1]).read_bytes())
    session = onnxruntime.InferenceSession("quantized.onnx", providers=["CPUExecutionProvider"])
    output_names = [output["name"] for output in job["outputs"]]
    for input_path, output_path in job["samples"]:
        with np.load(input_path) as sample:
            feed = {item["name"]: array for item, array in zip(job["inputs"], sample.values(), strict=True)}
        np.savez(output_path, *session.run(output_names, feed))


if __name__ == "__main__":
    main()
