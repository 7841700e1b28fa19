"""Public models on real data, from import to export, checked against ONNX Runtime and PyTorch."""

import json
import runpy

import numpy as np
import onnx
import pytest
import torch
from builders import compute_outputs, compute_sqnr, create_runner, get_finding_codes
from configured import import_from_config
from onnx import numpy_helper
from scipy.io import wavfile
from scipy.stats import spearmanr

import calibwb
from calibwb.analysis.error_jobs import SingleLayerAblationJob
from calibwb.analysis.job_results import AblationResult
from calibwb.analysis.session import open_session
from calibwb.engine.scheduler import ExecutionConfig
from calibwb.quantization.simulator import FakeQuantModel
from calibwb.study.storage import Study

ETT = "timeseries/ETTh1.csv"
SEATTLE = "timeseries/seattle-weather-hourly-normals.csv"


def run_and_verify_workflow(model, data, directory, tolerance_db=1.0, overrides=(), **settings):
    """Collect, analyze and export; assert that the export has the simulated error; return the manifest and the run."""
    study = directory / "study"
    manifest = calibwb.collect(model, data, study, **{"samples": 12, "holdout": 12} | settings)
    run = calibwb.analyze(study, overrides=overrides)
    exported = calibwb.export(study).path
    onnx.checker.check_model(exported, full_check=True)
    constant_inputs = {
        name: np.asarray(value, np.int64 if isinstance(value, int) else np.float32)
        for name, value in settings.get("set", {}).items()
    }
    samples = [sample | constant_inputs for sample in Study(study).holdout]
    expected_outputs = compute_outputs(model, samples)
    actual_outputs = compute_outputs(exported, samples)
    for output in run.outputs:
        expected = expected_outputs[output.name]
        actual = actual_outputs[output.name]
        if output.agreement is None:
            assert compute_sqnr(expected, actual) == pytest.approx(output.sqnr_db, abs=tolerance_db)
        else:
            assert (expected == actual).mean() == pytest.approx(output.agreement, abs=0.005)
    assert "engine-fallback" not in get_finding_codes(run)
    assert sum(layer.share for layer in run.layers) == pytest.approx(1)
    return manifest, run


def get_warning_codes(manifest):
    return {item.code for item in manifest.findings if item.severity != "note" and not item.basis}


def write_recording(directory, seconds):
    """Write bursts of a harmonic signal with a speech-like pitch, plus noise."""
    time = np.arange(16000 * seconds) / 16000
    harmonics = sum(np.sin(2 * np.pi * n * (120 * time + 8 * np.sin(5 * time))) / n for n in range(1, 20))
    wave = 0.2 * harmonics * (np.sin(7 * time) > 0) + np.random.default_rng(0).normal(0, 0.01, len(time))
    wavfile.write(directory / f"{seconds}.wav", 16000, wave.astype(np.float32))
    return directory / f"{seconds}.wav"


@pytest.mark.parametrize(
    ("name", "data", "settings", "sample_shape"),
    [
        ("mnist", "images", {"preset": "raw", "task": "classification"}, [28, 28, 1]),
        ("squeezenet_fp16", "images", {"preset": "caffe", "holdout": 48}, [224, 224, 3]),
        ("ultraface_rfb_320", "images", {"mean": 127, "std": 128}, [240, 320, 3]),
        ("yolox_nano", "images", {"preset": "yolox"}, [416, 416, 3]),
        ("deeplab_v3_nhwc", "images", {"preset": "symmetric"}, [257, 257, 3]),
        (
            "ppocr_mobile_v2_cls",
            "images",
            {"preset": "symmetric", "shape": {"x": [1, 3, 48, 192]}, "holdout": 200},
            [48, 192, 3],
        ),
        ("keypoint_classifier", "onnx/keypoint.csv", {"samples": 256, "holdout": 256}, [1, 1, 42]),
        (
            "point_history_classifier_lstm",
            "onnx/point_history.csv",
            {"samples": 256, "holdout": 256, "set": {"score_threshold": 0.5}},
            None,
        ),
    ],
)
def test_public_onnx_models(shared, tmp_path, name, data, settings, sample_shape):
    manifest, run = run_and_verify_workflow(shared / "onnx" / f"{name}.onnx", shared / data, tmp_path, **settings)
    assert sample_shape in (None, manifest.inputs[0].sample_shape)
    assert get_warning_codes(manifest) <= {"leakage", "duplicate"}
    assert name != "yolox_nano" or [208, 208, 12] in manifest.inputs[0].alternatives
    assert data == "images" or run.metrics[0].fp32 > 0.93


def test_silero_needs_a_constant_branch_condition(shared, tmp_path):
    model = shared / "onnx" / "silero_vad.onnx"
    settings = {"shape": {"input": [1, 576], "state": [2, 1, 128]}}
    _, waveform = wavfile.read(write_recording(tmp_path, 8))
    clips = waveform[: 576 * 200].reshape(-1, 1, 576)
    run_model = create_runner(model)
    states = [np.zeros((2, 1, 128), np.float32)]
    for clip in clips[:-1]:
        states.append(run_model({"input": clip, "state": states[-1], "sr": np.array(16000)})["stateN"])
    np.savez(tmp_path / "data.npz", input=clips, state=states, sr=16000)
    _, run = run_and_verify_workflow(
        model, tmp_path / "data.npz", tmp_path, samples=100, holdout=100, set={"sr": 16000}, **settings
    )
    assert run.quantizers > 10
    calibwb.collect(model, tmp_path / "data.npz", tmp_path / "undecided", **settings)
    with pytest.raises(calibwb.InputError, match=r"Nothing was quantized.*set"):
        calibwb.analyze(tmp_path / "undecided")


@pytest.mark.xdist_group("resnet")
def test_resnet_50(shared, imported, hub, tmp_path):
    from torch.utils.flop_counter import FlopCounterMode
    from transformers import AutoModelForImageClassification

    manifest, run = run_and_verify_workflow(
        imported("resnet"),
        shared / "images",
        tmp_path,
        preprocessor=hub("resnet"),
        labels=str(shared / "image_labels.csv"),
    )
    assert not get_warning_codes(manifest)
    assert run.quantizers == 72
    assert run.metrics[0].fp32 > 0.7
    with FlopCounterMode(display=False) as counter:
        AutoModelForImageClassification.from_pretrained(hub("resnet"))(torch.zeros(1, 3, 224, 224))
    assert calibwb.check(imported("resnet")).flops == pytest.approx(counter.get_total_flops(), rel=0.01)
    raw = calibwb.collect(
        imported("resnet"),
        shared / "images",
        tmp_path / "raw",
        preset="raw",
        task="classification",
        samples=4,
        holdout=0,
    )
    assert get_warning_codes(raw) == {"not-normalised"}


def test_distilbert(shared, imported, hub, tmp_path):
    manifest, run = run_and_verify_workflow(
        imported("distilbert"), shared / "text" / "sst2_dev.tsv", tmp_path, tokenizer=hub("distilbert"), holdout=48
    )
    assert not get_warning_codes(manifest)
    assert run.metrics[0].fp32 > 0.8
    assert "left-float" in get_finding_codes(run)
    assert run.diagnoses[0].cause == "outlier-channels"


def test_whisper_encoder(imported, hub, tmp_path):
    (tmp_path / "speech").mkdir()
    for seconds in range(3, 9):
        write_recording(tmp_path / "speech", seconds)
    manifest, _ = run_and_verify_workflow(
        imported("whisper"), tmp_path / "speech", tmp_path, preprocessor=hub("whisper"), samples=4, holdout=2
    )
    assert (manifest.inputs[0].sample_shape, manifest.inputs[0].permuted) == ([1, 3000, 80], True)


@pytest.mark.parametrize(
    ("name", "sample_shape"),
    [
        ("ttm", [1, 8, 64]),
        ("ttm-r1", [1, 8, 64]),
        ("chronos", [1, 32, 32]),
        ("patchtst", [7, 42, 12]),
        pytest.param("timesfm", [1, 32, 64], marks=pytest.mark.slow),
    ],
)
def test_forecasters_are_ready_for_aries(shared, imported, tmp_path, name, sample_shape):
    model = import_from_config(name, tmp_path, shallow=True) if name in ("ttm-r1", "patchtst") else imported(name)
    result = calibwb.check(model, fix=tmp_path / "fixed.onnx")
    assert result.difference < 1e-4
    # The rounding of a float32 sum changes TimesFM's SQNR by over 2 dB in W8A8, and over 1 dB in W8A16.
    options = {"overrides": ["*=16"], "tolerance_db": 2.0} if name == "timesfm" else {}
    manifest, _ = run_and_verify_workflow(model, shared / ETT, tmp_path, samples=64, holdout=64, **options)
    for path in (result.fixed, tmp_path / "study" / "compiler" / "model.onnx"):
        findings = calibwb.check(path).findings
        assert not [item for item in findings if item.severity == "error" or item.code == "constant-subgraph"]
    assert sample_shape in [item.sample_shape for item in manifest.inputs]
    assert manifest.host == ["pre", "post"]


@pytest.mark.slow
def test_tune_recovers_timesfm(shared, imported, tmp_path):
    study = tmp_path / "study"
    calibwb.collect(imported("timesfm"), shared / ETT, study, target="ort", samples=16, holdout=16)
    baseline = calibwb.analyze(study)
    tuned = calibwb.tune(study)
    assert any(step.kept and "rotation" in step.name for step in tuned.tuning.steps)
    assert tuned.error_db > baseline.error_db + 3
    assert Study(study).current.run == tuned.name


@pytest.fixture(scope="module")
def ttm_study(once, imported, shared):
    def create_study(path):
        calibwb.collect(imported("ttm"), shared / ETT, path, samples=512, holdout=512)
        calibwb.analyze(path)

    return once("ttm-study", create_study)


@pytest.mark.xdist_group("ttm")
class TestTTM:
    @pytest.mark.parametrize(("data", "columns"), [(ETT, []), (SEATTLE, ["pressure"])])
    def test_samples_are_equal_with_and_without_the_scaler(self, imported, ttm_study, shared, tmp_path, data, columns):
        saved = []
        for name, model in (("original", imported("ttm")), ("device_only", ttm_study / "compiler" / "model.onnx")):
            manifest = calibwb.collect(model, shared / data, tmp_path / name, samples=32, holdout=8, columns=columns)
            saved.append(
                np.stack([np.load(file) for file in sorted((tmp_path / name / "compiler" / "calib").iterdir())])
            )
            assert not get_warning_codes(manifest)
        assert saved[0].shape == (32, 1, 8, 64)
        assert saved[0].dtype == np.float32
        assert abs(saved[0] - saved[1]).max() < 1e-3
        window = next(iter(Study(tmp_path / "original").holdout))["past_values"]
        (expected,) = create_runner(imported("ttm"))({"past_values": window}).values()
        for name in ("original", "device_only"):
            host = runpy.run_path(str(tmp_path / name / "host" / "infer.py"))
            (actual,) = host["predict"]({host["INPUTS"][0]: window}).values()
            assert abs(actual - expected).max() < 1e-5 * abs(expected).max()

    def test_sample_layout_fits_the_first_layer_as_a_convolution(self, imported, ttm_study):
        model = onnx.load(imported("ttm"))
        first = next(node for node in model.graph.node if node.op_type == "MatMul")
        weight = next(numpy_helper.to_array(item) for item in model.graph.initializer if item.name == first.input[1])
        model.graph.output.add(name=first.output[0])

        def apply_first_layer(hwc):
            return torch.conv2d(torch.tensor(hwc).permute(2, 0, 1)[None], torch.tensor(weight.T)[..., None, None])

        expected = create_runner(model)(next(iter(Study(ttm_study).calibration)))[first.output[0]]
        sample = np.load(ttm_study / "compiler" / "calib" / "000000.npy")
        assert apply_first_layer(sample).permute(0, 2, 3, 1).numpy() == pytest.approx(expected, abs=1e-4)
        with pytest.raises(
            RuntimeError, match=r"\[192, 64, 1, 1\], expected input\[1, 1, 1, 512\] to have 64 channels"
        ):
            apply_first_layer(sample.reshape(1, 512, 1))

    def test_the_export_has_the_simulated_error(self, imported, ttm_study, tmp_path):
        path = calibwb.export(ttm_study, tmp_path / "qdq.onnx", run="minmax").path
        samples = list(Study(ttm_study).holdout)
        expected, actual = (compute_outputs(model, samples)["prediction_outputs"] for model in (imported("ttm"), path))
        assert compute_sqnr(expected, actual) == pytest.approx(
            Study(ttm_study).load_run("minmax").record.outputs[0].sqnr_db, abs=0.5
        )

    def test_shares_rank_layers_like_single_layer_ablation(self, ttm_study):
        study = Study(ttm_study)
        run = study.load_run("minmax")
        session = open_session(study, study.manifest.profile, ExecutionConfig())
        simulation = FakeQuantModel(session.build_reference(), run.plan)
        job = SingleLayerAblationJob(
            simulation, session.calibrate_probe_weights(), frozenset(simulation.quantized_layer_indices)
        )
        errors = AblationResult(session.run_job(job, study.holdout, study.holdout.select_subset(128))).get_errors()
        layers = run.record.layers
        correlation = spearmanr([layer.share for layer in layers], [errors[layer.position] for layer in layers])
        assert correlation.statistic >= 0.95
        faulty_layer = layers[len(layers) // 2]
        faulty_run = calibwb.analyze(
            ttm_study,
            name="faulty_run",
            overrides=[f"{faulty_layer.name}={100 * faulty_layer.range[0]}:{100 * faulty_layer.range[1]}"],
        )
        assert faulty_run.layers[0].name == faulty_layer.name

    def test_tuned_run_passes_and_its_settings_alone_gain(self, ttm_study, tmp_path):
        baseline_db = Study(ttm_study).load_run("minmax").record.outputs[0].sqnr_db
        tuned = calibwb.tune(ttm_study, budget="10%")
        # ARIES builds 16-bit layers only once the user supplies the compiler's names for them.
        layers = json.loads((ttm_study / "compiler" / "layer_names.json").read_text())
        names_path = tmp_path / "names.json"
        names_path.write_text(json.dumps({name: f"conv_{index}" for index, name in enumerate(layers)}))
        calibwb.runs(ttm_study, use=tuned.name, layer_names=names_path)
        assert calibwb.signoff(ttm_study).verdict == "pass"
        assert calibwb.export(ttm_study).fused_db is not None
        settings = tuned.recipe.model_dump(exclude={"overrides"})
        assert calibwb.analyze(ttm_study, name="settings", **settings).outputs[0].sqnr_db >= baseline_db + 3

    def test_a_scaler_on_the_device_fails_despite_a_high_sqnr(self, imported, shared, tmp_path):
        calibwb.collect(imported("ttm"), shared / SEATTLE, tmp_path / "study", columns="pressure", host_split="off")
        run = calibwb.analyze(tmp_path / "study")
        assert run.outputs[0].sqnr_db > 40
        assert run.diagnoses[0].cause == "scaler-on-device"
        assert "output-lost" in get_finding_codes(run)
        assert calibwb.signoff(tmp_path / "study").verdict == "fail"

    def test_a_series_with_gaps_and_a_text_column(self, imported, shared, tmp_path):
        manifest = calibwb.collect(imported("ttm"), shared / "timeseries" / "pollution.csv", tmp_path / "study")
        assert manifest.preprocessing["columns"] == "pm2.5, DEWP, TEMP, PRES, Iws, Is, Ir"
        assert any("gaps filled" in item.message for item in manifest.findings)
