"""Compiles model.onnx with the calibration samples beside it. Run it where the vendor's tools are installed.

Written by calibwb from the vendor's documents; no NPU compiler has been run to test it.
The samples are preprocessed already: do not let the compiler normalise them again.
"""

import re
import subprocess
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
MODEL = str(HERE / "model.onnx")
# Each input's name, type, shape in the model, and shape as saved.
INPUTS = [('x_scaled', 'float32', [1, 16], [1, 16])]

# The list needs absolute paths without spaces, so it reaches this folder through a link.
scratch = Path(tempfile.mkdtemp())
(scratch / "here").symlink_to(HERE)
relative = (HERE / "input_list.txt").read_text(encoding="utf-8")
samples = scratch / "input_list.txt"
samples.write_text(re.sub(r"(?m)(^|:=)calib/", lambda found: f"{found[1]}{scratch}/here/calib/", relative), encoding="utf-8")

overrides = ["--quantization_overrides", str(HERE / 'encodings.json')]
# The simulation has 32-bit biases; the converter's default is 8.
quantization = ["--input_list", str(samples), "--bias_bitwidth", "32"]
quantization += ["--use_per_channel_quantization", "--use_per_row_quantization"]
subprocess.run(["qairt-converter", "--input_network", MODEL, "--output_path", "model.dlc", *overrides], check=True)
subprocess.run(["qairt-quantizer", "--input_dlc", "model.dlc", "--output_dlc", "quantized.dlc", *quantization], check=True)
