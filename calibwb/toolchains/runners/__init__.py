"""Scripts that run a vendor's simulator. Each is self-contained, and runs in the vendor's Python without calibwb.

`compile` runs `python compile.py` in an empty build directory, and then `python RUNNER job.json` in the same one.
A runner fails with a nonzero exit code, and states the cause in its last line of output. job.json has these keys:

    compiler_directory: A copy of the study's compiler/.
    chip: The profile's chip, or "" if the target has none.
    qdq_model: The path of the run's Q/DQ model if the driver sets `needs_qdq_model`, or else "".
    inputs, outputs: The `name`, `dtype` and `shape` of each input and output of model.onnx, in order.
    samples: An [input path, output path] pair for each held-out sample. Both are .npz files without pickled data, with
        the arrays arr_0, arr_1, ... in the order of `inputs` and `outputs`. Inputs have the shapes of model.onnx.
        Outputs are dequantized, and have its element order in any shape. The runner writes them in the samples' order.
    layer_sample_count, layers_file: A tool that dumps layers writes the JSON object {tensor of model.onnx: [signal,
        noise]} to `layers_file`. These are sums of squares, of the FP32 tensor and of its error, over the first
        `layer_sample_count` samples.
"""
