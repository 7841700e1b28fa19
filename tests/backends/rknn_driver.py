"""Run by RKNN's Python: build each job's compiler/compile.py, and run inputs.npz through RKNN's simulator."""

import runpy
import sys
import tempfile
from pathlib import Path

import numpy as np

for directory in map(Path, sys.argv[1:]):
    build_model = runpy.run_path(str(directory / "compiler" / "compile.py"))["build_model"]
    with tempfile.TemporaryDirectory() as work_directory:
        rknn, _ = build_model(work_directory)
        assert rknn.init_runtime() == 0
        inputs = list(np.load(directory / "inputs.npz").values())
        rows = [rknn.inference(list(row), data_format=["nchw"] * len(row)) for row in zip(*inputs, strict=True)]
        np.savez(directory / "outputs.npz", *map(np.stack, zip(*rows, strict=True)))
