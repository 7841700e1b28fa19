"""python rknn_jobs.py DIRECTORY ALGORITHM SAMPLE_COUNT [auto_hybrid]

Builds DIRECTORY/model.onnx with RKNN's own quantizer, and stores its simulator's outputs in DIRECTORY/outputs/.
This runs in RKNN's environment, and prints one JSON line.
"""

import json
import os
import re
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
from rknn.api import RKNN

# A row of the compiler's layer table: an index, an operator, and its data type.
_LAYER_ROW = re.compile(r"\] +\d+ +(\w+) +(INT8|INT16|FLOAT16) +(?:NPU|CPU|GPU)")
_MOVEMENT_OPS = {"OutputOperator", "Reshape", "Transpose", "Slice", "Split", "MaxPool", "exDataConvert"}


def write_dataset(stacks: list[np.ndarray], sample_count: int) -> None:
    lines = []
    for index in range(min(sample_count, len(stacks[0]))):
        paths = [f"{index}-{position}.npy" for position in range(len(stacks))]
        for path, stack in zip(paths, stacks, strict=True):
            np.save(path, stack[index])
        lines.append(" ".join(paths))
    Path("dataset.txt").write_text("\n".join(lines) + "\n")


def build_and_simulate(directory: Path, algorithm: str, sample_count: int, auto_hybrid: bool) -> dict[str, float]:
    graph = onnx.load(directory / "model.onnx").graph
    calibration, holdout = (np.load(directory / f"{name}.npz") for name in ("calibration", "holdout"))
    write_dataset([calibration[value.name] for value in graph.input], sample_count)
    cpu_start = time.process_time()
    wall_start = time.perf_counter()
    # The compiler's native library prints the layer table to file descriptor 1.
    original_stdout = os.dup(1)
    os.dup2(os.open("build.log", os.O_WRONLY | os.O_CREAT), 1)
    rknn = RKNN(verbose=True)
    rknn.config(target_platform="rk3588", quantized_algorithm=algorithm)
    if rknn.load_onnx(str(directory / "model.onnx")) or rknn.build(dataset="dataset.txt", auto_hybrid=auto_hybrid):
        raise RuntimeError("RKNN could not build the model.")
    times = {"cpu_seconds": time.process_time() - cpu_start, "build_seconds": time.perf_counter() - wall_start}
    os.dup2(original_stdout, 1)
    dtypes = [dtype for op, dtype in _LAYER_ROW.findall(Path("build.log").read_text()) if op not in _MOVEMENT_OPS]
    rknn.init_runtime()
    (directory / "outputs").mkdir(exist_ok=True)
    for index, inputs in enumerate(zip(*(holdout[value.name] for value in graph.input), strict=True)):
        outputs = rknn.inference(list(inputs), data_format=["nchw"] * len(inputs))
        np.savez(directory / "outputs" / f"{index}.npz", *outputs)
    return times | {"quantizers": len(dtypes), "wide": len(dtypes) - dtypes.count("INT8")}


if __name__ == "__main__":
    model_directory = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as work_directory:
        os.chdir(work_directory)
        result = build_and_simulate(model_directory, sys.argv[2], int(sys.argv[3]), "auto_hybrid" in sys.argv[4:])
    print("\n" + json.dumps(result))
