"""Jobs for ONNX Runtime, AIMET, NNCF and Quark. This runs in the peers' environment, and prints one JSON line."""

import json
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime

JOB, DIRECTORY, *ARGUMENTS = sys.argv[1:]
MODEL_PATH = f"{DIRECTORY}/model.onnx"
OUTPUT_PATH = f"{DIRECTORY}/peer.onnx"

Sample = dict[str, np.ndarray]
Results = dict[str, Any]


def load_samples(name: str) -> list[Sample]:
    stacks = dict(np.load(f"{DIRECTORY}/{name}.npz"))
    return [dict(zip(stacks, row, strict=True)) for row in zip(*stacks.values(), strict=True)]


def time_session(session: onnxruntime.InferenceSession) -> Results:
    samples = load_samples("holdout")
    session.run(None, samples[0])
    start = time.perf_counter()
    for run_count, sample in enumerate(samples * 4, start=1):
        session.run(None, sample)
        if run_count >= 16 and time.perf_counter() - start > 2:
            break
    return {"per_sample": (time.perf_counter() - start) / run_count}


def create_data_reader(name: str) -> Any:
    from onnxruntime.quantization import CalibrationDataReader

    class DataReader(CalibrationDataReader):
        pending = iter(load_samples(name))

        def get_next(self) -> Sample | None:
            return next(self.pending, None)

    return DataReader()


def time_ort_fp32() -> Results:
    return time_session(onnxruntime.InferenceSession(MODEL_PATH))


def quantize_with_ort(method: str = "MinMax") -> Results:
    from onnxruntime.quantization import CalibrationMethod, quantize_static

    start = time.perf_counter()
    reader = create_data_reader("calibration")
    quantize_static(MODEL_PATH, OUTPUT_PATH, reader, per_channel=True, calibrate_method=CalibrationMethod[method])
    return {"job_seconds": time.perf_counter() - start}


def debug_with_ort() -> Results:
    from onnxruntime.quantization import qdq_loss_debug as debug

    quantize_with_ort()
    augmented_path = f"{DIRECTORY}/augmented.onnx"
    activations = []
    for path in (OUTPUT_PATH, MODEL_PATH):
        debug.modify_model_output_intermediate_tensors(path, augmented_path)
        activations.append(debug.collect_activations(augmented_path, create_data_reader("debugged")))
    return {"tensors": len(debug.compute_activation_error(debug.create_activation_matching(*activations)))}


def create_aimet_simulation(model_path: str = MODEL_PATH, use_sequential_mse: bool = False) -> Any:
    from aimet_onnx import QuantizationSimModel, apply_seq_mse

    calibration = load_samples("calibration")
    simulation = QuantizationSimModel(onnx.load(model_path), config_file="htp_v73", dummy_input=calibration[0])
    if use_sequential_mse:
        apply_seq_mse(simulation, calibration[:16])
    simulation.compute_encodings(calibration)
    return simulation


def run_aimet_sensitivity(max_layer_count: str) -> Results:
    """AIMET runs the model once per layer. Runs past `max_layer_count` are skipped, and counted at the mean time."""
    from aimet_onnx import analyze_per_layer_sensitivity

    samples = load_samples("holdout")
    fp32_session = onnxruntime.InferenceSession(MODEL_PATH)
    expected_outputs = [fp32_session.run(None, sample)[0] for sample in samples]
    durations: list[float] = []

    def score_session(session: onnxruntime.InferenceSession) -> float:
        if len(durations) >= int(max_layer_count):
            return 0.0
        start = time.perf_counter()
        pairs = zip(samples, expected_outputs, strict=True)
        error = sum(np.square(session.run(None, sample)[0] - expected).sum() for sample, expected in pairs)
        durations.append(time.perf_counter() - start)
        return -float(error)

    layer_count = len(analyze_per_layer_sensitivity(create_aimet_simulation(), score_session))
    return {"layers": layer_count, "skipped_seconds": (layer_count - len(durations)) * np.mean(durations)}


def quantize_with_aimet(recovery: str = "") -> Results:
    simulation = create_aimet_simulation(use_sequential_mse=bool(recovery))
    onnx.save(simulation.to_onnx_qdq(), OUTPUT_PATH)
    return {} if recovery else time_session(simulation.session)


def quantize_with_aimet_adaround(iteration_count: str) -> Results:
    from aimet_onnx import apply_adaround

    calibration = load_samples("calibration")
    simulation = create_aimet_simulation()
    apply_adaround(simulation, calibration, int(iteration_count))
    simulation.compute_encodings(calibration)
    onnx.save(simulation.to_onnx_qdq(), OUTPUT_PATH)
    return {}


def quantize_with_quark(algorithm: str, iteration_count: str) -> Results:
    """Asymmetric min-max activations, per-channel weights and cross-layer equalization, and then `algorithm`."""
    from quark import onnx as quark

    activation = quark.UInt8Spec(calibration_method=quark.CalibMethod.MinMax)
    weight = quark.Int8Spec(
        calibration_method=quark.CalibMethod.MinMax, quant_granularity=quark.QuantGranularity.Channel
    )
    config_type = {"AdaRound": quark.AdaRoundConfig, "AdaQuant": quark.AdaQuantConfig}[algorithm]
    algorithms = [quark.CLEConfig(), config_type(num_iterations=int(iteration_count), num_workers=0)]
    config = quark.QConfig(quark.QLayerConfig(activation=activation, weight=weight), algo_config=algorithms)
    # Quark finds the layers to train by their node names, and trains none in a model without names.
    model = onnx.load(MODEL_PATH)
    for index, node in enumerate(model.graph.node):
        node.name = node.name or f"{node.op_type}_unnamed_{index}"
    quark.ModelQuantizer(config).quantize_model(model, OUTPUT_PATH, create_data_reader("calibration"))
    return {}


def quantize_with_nncf(mode: str = "") -> Results:
    """Bias correction is on by default. The transformer `mode` adds SmoothQuant and quantizes fewer tensors."""
    import nncf

    samples = load_samples("calibration")
    model_type = nncf.ModelType.TRANSFORMER if mode else None
    model = nncf.quantize(onnx.load(MODEL_PATH), nncf.Dataset(samples), subset_size=len(samples), model_type=model_type)
    onnx.save(model, OUTPUT_PATH)
    return {}


def load_aimet_encodings(model_path: str, encodings_path: str) -> Results:
    """Count the activation quantizers that have the file's scale after AIMET has loaded it."""
    from aimet_onnx.quantsim import load_encodings_to_sim

    simulation = create_aimet_simulation(model_path)
    load_encodings_to_sim(simulation, encodings_path, strict=False)
    entries = json.loads(Path(encodings_path).read_text())["activation_encodings"]
    if isinstance(entries, dict):
        scales = {name: entry[0]["scale"] for name, entry in entries.items()}
    else:
        scales = {entry["name"]: entry["scale"][0] for entry in entries}
    quantizers = simulation.qc_quantize_op_dict
    pairs = [(quantizers[name].get_encodings(), scales[name]) for name in scales.keys() & quantizers.keys()]
    matches = [bool(np.isclose(encodings[0].delta, scale)) for encodings, scale in pairs if encodings]
    return {"loaded": sum(matches), "differing": matches.count(False)}


print("\n" + json.dumps(globals()[JOB](*ARGUMENTS)))
