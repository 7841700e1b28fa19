"""Run by RKNN's Python: `rknn_op_probe.py CHIP MODEL...` prints whether RKNN builds and simulates each model.

The result for MODEL goes to MODEL.CHIP.json, and RKNN's log to MODEL.CHIP.log. Each model is built in a forked process,
since the compiler can abort.
"""

import json
import os
import re
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
from rknn.api import RKNN

SAMPLE_COUNT = 2
# The compiler exports a model with such a node, but the runtime cannot run it without a custom kernel.
NO_KERNEL_PATTERN = re.compile(r"No lowering found|Unsupport(ed)? .*op", re.IGNORECASE)


def measure_sqnr(model_path, chip):
    """Build and export the model in the current directory, and return the simulator's SQNR against ONNX Runtime."""
    session = onnxruntime.InferenceSession(model_path)
    samples = np.random.default_rng(0).normal(size=(SAMPLE_COUNT, *session.get_inputs()[0].shape)).astype(np.float32)
    for index, sample in enumerate(samples):
        np.save(f"{index}.npy", sample)
    Path("dataset.txt").write_text("\n".join(f"{index}.npy" for index in range(SAMPLE_COUNT)))
    rknn = RKNN(verbose=True)
    rknn.config(target_platform=chip)
    assert rknn.load_onnx(model=str(model_path)) == 0
    assert rknn.build(do_quantization=True, dataset="dataset.txt") == 0
    assert rknn.export_rknn("model.rknn") == 0
    assert rknn.init_runtime() == 0
    expected = session.run(None, {"x": samples[0]})[0].ravel()
    actual = rknn.inference([samples[0]], data_format=["nchw"])[0].ravel()
    return float(10 * np.log10((np.square(expected).sum() + 1e-12) / (np.square(actual - expected).sum() + 1e-24)))


def probe_model(model_path, chip):
    log_path = Path(f"{model_path}.{chip}.log")
    with tempfile.TemporaryDirectory() as directory:
        if (process_id := os.fork()) == 0:
            with log_path.open("w") as log:
                os.dup2(log.fileno(), sys.stdout.fileno())
                os.dup2(log.fileno(), sys.stderr.fileno())
            os.chdir(directory)
            try:
                Path("sqnr.json").write_text(json.dumps(measure_sqnr(model_path, chip)))
            except Exception as error:
                print(repr(error))
            finally:
                sys.stdout.flush()
                os._exit(0)
        os.waitpid(process_id, 0)
        sqnr_path = Path(directory, "sqnr.json")
        sqnr_db = json.loads(sqnr_path.read_text()) if sqnr_path.exists() else None
    log_text = log_path.read_text(errors="replace")
    return {
        "builds": sqnr_db is not None and not NO_KERNEL_PATTERN.search(log_text),
        "sqnr_db": sqnr_db,
        "cpu_ops": sorted(set(re.findall(r"\] \d+ +(\w+) +\w+ +CPU ", log_text)) - {"InputOperator", "OutputOperator"}),
    }


if __name__ == "__main__":
    for path in sys.argv[2:]:
        result = json.dumps(probe_model(Path(path).resolve(), sys.argv[1]))
        Path(f"{path}.{sys.argv[1]}.json").write_text(result)
        print(Path(path).stem, result, flush=True)
