"""Run the Q/DQ model in Qualcomm's HTP emulator, through ONNX Runtime's QNN provider. No node may run on the CPU."""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import onnxruntime_qnn

# One Qnn_SocModel_t for each HTP architecture: SA8295, SM8450, SM8550, SM8650, SM8750 and SM8850.
SOC_MODELS = {"v68": 39, "v69": 36, "v73": 43, "v75": 57, "v79": 69, "v81": 87}


def create_htp_session(path: str, chip: str) -> onnxruntime.InferenceSession:
    """Return a session for the HTP architecture `chip`, such as "v75"."""
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    devices = [device for device in onnxruntime.get_ep_devices() if device.ep_name == onnxruntime_qnn.get_ep_name()]
    provider_options = {
        "backend_path": onnxruntime_qnn.get_qnn_htp_path(),
        "offload_graph_io_quantization": "0",
        "htp_arch": chip.removeprefix("v"),
        "soc_model": str(SOC_MODELS[chip]),
    }
    options.add_provider_for_devices(devices, provider_options)
    try:
        return onnxruntime.InferenceSession(path, options, enable_fallback=False)
    except Exception as error:
        cause = " ".join(str(error).split())
        if "CPU EP fallback" in cause:
            raise SystemExit(f"The HTP emulator cannot run every node on {chip}. The log names the others.") from error
        raise SystemExit(f"QNN failed to build the graph for {chip}: {cause}") from error


def load_feed(job: dict[str, Any], path: str) -> dict[str, np.ndarray]:
    with np.load(path) as sample:
        return {item["name"]: array for item, array in zip(job["inputs"], sample.values(), strict=True)}


def save_with_outputs(source: str, names: list[str], destination: str) -> str:
    """Save the model `source` with the float tensors `names` as its outputs, and return `destination`."""
    model = onnx.load(source)
    del model.graph.output[:]
    model.graph.output.extend(onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in names)
    onnx.save(model, destination, save_as_external_data=Path(f"{source}.data").exists())
    return destination


def measure_layers(job: dict[str, Any]) -> dict[str, list[float]]:
    """Return the signal and noise energy of each quantized tensor, from a second build that outputs them all."""
    float_path = str(Path(job["compiler_directory"]) / "model.onnx")
    float_nodes, qdq_nodes = (
        onnx.load(path, load_external_data=False).graph.node for path in (float_path, job["qdq_model"])
    )
    float_tensors = {name for node in float_nodes for name in node.output}
    dequantized = [node.output[0] for node in qdq_nodes if node.op_type == "DequantizeLinear"]
    names = [name for name in dequantized if name in float_tensors]
    if not names:
        return {}
    reference = onnxruntime.InferenceSession(save_with_outputs(float_path, names, "layers.float.onnx"))
    emulator = create_htp_session(save_with_outputs(job["qdq_model"], names, "layers.qdq.onnx"), job["chip"])
    energies = np.zeros((len(names), 2))
    for input_path, _ in job["samples"][: job["layer_sample_count"]]:
        feed = load_feed(job, input_path)
        pairs = zip(reference.run(names, feed), emulator.run(names, feed), strict=True)
        energies += [[np.square(x, dtype=float).sum(), np.square(y - x, dtype=float).sum()] for x, y in pairs]
    return dict(zip(names, energies.tolist(), strict=True))


def main() -> None:
    job = json.loads(Path(sys.argv[1]).read_bytes())
    if onnxruntime_qnn.get_ep_name() not in {device.ep_name for device in onnxruntime.get_ep_devices()}:
        onnxruntime.register_execution_provider_library(
            onnxruntime_qnn.get_ep_name(), onnxruntime_qnn.get_library_path()
        )
    session = create_htp_session(job["qdq_model"], job["chip"])
    output_names = [output["name"] for output in job["outputs"]]
    for input_path, output_path in job["samples"]:
        np.savez(output_path, *session.run(output_names, load_feed(job, input_path)))
    if job["layer_sample_count"]:
        Path(job["layers_file"]).write_text(json.dumps(measure_layers(job)), encoding="utf-8")


if __name__ == "__main__":
    main()
