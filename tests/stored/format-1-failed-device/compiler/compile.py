"""Compiles model.onnx with the calibration samples beside it. Run it where the vendor's tools are installed.

Written by calibwb from the vendor's documents; no NPU compiler has been run to test it.
The samples are preprocessed already: do not let the compiler normalise them again.
"""

from pathlib import Path

import numpy as np
from hailo_sdk_client import ClientRunner

HERE = Path(__file__).resolve().parent
MODEL = str(HERE / "model.onnx")
# Each input's name, type, shape in the model, and shape as saved.
INPUTS = [('x', 'float32', [1, 2, 4], [1, 2, 4])]
# Hailo's names for them, such as "conv7".
LAYERS_16_BITS = []

runner = ClientRunner(hw_arch="hailo8")
runner.translate_onnx_model(MODEL, "net", net_input_shapes={name: shape for name, _, shape, _ in INPUTS})
# No normalization(...) line: it would be applied to the samples again.
if LAYERS_16_BITS:
    runner.load_model_script(f"quantization_param([{', '.join(LAYERS_16_BITS)}], precision_mode=a16_w16)\n")
stacks = [np.load(HERE / name) for name in ['calib.npy']]
runner.optimize(stacks[0] if len(stacks) == 1 else {f"net/input_layer{n}": stack for n, stack in enumerate(stacks, 1)})
Path("model.hef").write_bytes(runner.compile())
