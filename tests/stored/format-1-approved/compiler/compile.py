"""Compiles model.onnx with the calibration samples beside it. Run it where the vendor's tools are installed.

Written by calibwb from the vendor's documents; no NPU compiler has been run to test it.
The samples are preprocessed already: do not let the compiler normalise them again.
"""

import subprocess
from pathlib import Path

HERE = Path(__file__).resolve().parent
MODEL = str(HERE / "model.onnx")
# Each input's name, type, shape in the model, and shape as saved.
INPUTS = [('x', 'float32', [1, 2, 8], [1, 2, 8])]

# The run's own ranges, as Q/DQ nodes.
quantized = str(HERE / 'model.qdq.onnx')
# Up to TensorRT 10, add "--int8".
subprocess.run(["trtexec", f"--onnx={quantized}", "--saveEngine=model.plan"], check=True)
