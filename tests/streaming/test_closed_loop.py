"""Streaming models, against plain ONNX Runtime loops that feed the state back."""

import re
import runpy
import subprocess
import sys
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import soundfile
from builders import ModelBuilder, compute_sqnr, create_runner, get_finding_codes
from locations import ROOT

import calibwb
from calibwb.analysis.scoring import get_holdout_blocks
from calibwb.analysis.session import open_session
from calibwb.collectors.streams.state_pairs import find_state_pairs
from calibwb.common.errors import InputError
from calibwb.engine.scheduler import ExecutionConfig
from calibwb.graph.io import read_model
from calibwb.quantization.recipe import QuantizationRecipe
from calibwb.report import stream_plots
from calibwb.samples.sample_store import SampleStore
from calibwb.samples.stretches import list_stretches
from calibwb.study.storage import Study
from calibwb.tuning.candidate import Candidate
from calibwb.tuning.distillation.trainer import BlockTrainer
from calibwb.tuning.distillation.training_data import TrainingData
from calibwb.tuning.effort import SearchSettings

STATE = {"memory_out": "memory"}
FRAME_LENGTH = 32


def save_integrator(directory, frame_shape=(1, FRAME_LENGTH), state_shape=(1, 8), names=("memory", "memory_out")):
    """Save a leaky integrator, whose quantization error accumulates over about 50 frames."""
    net = ModelBuilder()
    frame = net.Reshape(net.input(frame_shape, "frame"), np.array([1, -1]))
    update = net.dense(frame, int(np.prod(frame_shape)), int(np.prod(state_shape)))
    decayed = net.Mul(net.input(state_shape, names[0]), 0.98)
    state = net.Add(decayed, net.Reshape(update, np.array(state_shape)), out=names[1])
    logit = net.dense(net.Reshape(state, np.array([1, -1])), int(np.prod(state_shape)), 1)
    return net.save(directory, net.Sigmoid(logit, out="score"), state)


def save_noise(path, frame_count, seed=0):
    values = np.random.default_rng(seed).normal(size=frame_count * FRAME_LENGTH).astype(np.float32) / 4
    soundfile.write(path, values, 16_000, "FLOAT")
    return values


def collect_streams(model, data, **settings):
    study = model.parent / "study"
    calibwb.collect(model, data, study, **{"state": STATE, "target": "ort", "samples": 64} | settings)
    return Study(study)


def get_first_steps(samples):
    return [int(entry.origin.rpartition(" ")[2]) for entry in samples.entries]


def run_loop(path, frames, state_shape=(1, 8)):
    """Return the scores, and the state before each frame."""
    run_model = create_runner(path)
    states = [np.zeros(state_shape, np.float32)]
    scores = []
    for frame in frames:
        outputs = run_model({"frame": frame, "memory": states[-1]})
        scores.append(outputs["score"].item())
        states.append(outputs["memory_out"])
    return np.array(scores), np.array(states[:-1])


def run_stretches(path, samples, state_shape=(1, 8)):
    stretches = (samples.load(stretch).inputs["frame"] for stretch in list_stretches(samples))
    return np.concatenate([run_loop(path, frames, state_shape)[0] for frames in stretches])


@pytest.fixture(scope="module")
def analyzed(tmp_path_factory):
    directory = tmp_path_factory.mktemp("streams")
    save_noise(directory / "noise.wav", 1600)
    study = collect_streams(save_integrator(directory), directory / "noise.wav")
    calibwb.analyze(study.path)
    calibwb.export(study.path, format="qdq", out=directory / "qdq.onnx")
    return study


def test_scores_equal_a_closed_loop_and_not_an_open_one(analyzed):
    directory = analyzed.path.parent
    expected = run_stretches(directory / "model.onnx", analyzed.holdout)
    closed_loop = run_stretches(directory / "qdq.onnx", analyzed.holdout)
    run_export = create_runner(directory / "qdq.onnx")
    open_loop = [run_export(sample)["score"].item() for sample in analyzed.holdout]
    run = analyzed.load_run()
    assert run.record.outputs[0].sqnr_db == pytest.approx(compute_sqnr(expected, closed_loop), abs=0.5)
    assert run.record.outputs[0].sqnr_db < compute_sqnr(expected, open_loop) - 6
    flip_count = np.count_nonzero((expected > 0.5) != (closed_loop > 0.5))
    assert flip_count and stream_plots.list_flipped_decisions(run)["Frames"].sum() == pytest.approx(flip_count, abs=2)
    errors = stream_plots.compute_error_over_time(run).query("output == 'memory_out (state)'")
    assert errors["dB"].iloc[0] > errors["dB"].iloc[-1] + 6


def test_batch_size_does_not_change_the_scores(analyzed):
    run = calibwb.analyze(analyzed.path, batch=4, name="small batches")
    assert run.error_db == pytest.approx(analyzed.load_run().record.error_db, abs=0.2)


def test_signoff_gates_the_result_over_stretches(analyzed):
    report = calibwb.signoff(analyzed.path)
    assert not [gate.name for gate in report.gates if "memory_out" in gate.name]
    assert {gate.blocks for gate in report.gates if "score" in gate.name} == {len(list_stretches(analyzed.holdout))}
    assert len(set(get_holdout_blocks(analyzed))) > 3
    (page,) = analyzed.path.rglob("report.html")
    assert "Error over time" in page.read_text(encoding="utf-8")


def test_overlapping_frames_are_disjoint_between_splits(tmp_path):
    values = save_noise(tmp_path / "noise.wav", 300)
    model = save_integrator(tmp_path)
    study = collect_streams(model, tmp_path / "noise.wav", stride=8)
    validation = SampleStore(study.paths.calibration / "validation")
    fit_indices, validation_indices = study.calibration.split_fit_and_validation()
    calibration_steps = np.array(get_first_steps(study.calibration))
    assert set(calibration_steps[validation_indices]) <= set(get_first_steps(validation))
    assert calibration_steps[fit_indices].max() + FRAME_LENGTH <= min(get_first_steps(validation))
    assert max(get_first_steps(validation)) + FRAME_LENGTH <= min(get_first_steps(study.holdout))
    frames = np.lib.stride_tricks.sliding_window_view(values, FRAME_LENGTH)[::8, None]
    states = run_loop(model, frames.copy())[1][calibration_steps[fit_indices] // 8]
    np.testing.assert_allclose(study.calibration.load(fit_indices).inputs["memory"], states, atol=1e-5)


def test_tune_validates_in_closed_loop(tmp_path):
    save_noise(tmp_path / "noise.wav", 400)
    model = save_integrator(tmp_path)
    study = collect_streams(model, tmp_path / "noise.wav")
    run = calibwb.tune(study.path, budget="50%")
    calibwb.export(study.path, format="qdq", out=tmp_path / "qdq.onnx")
    validation = SampleStore(study.paths.calibration / "validation")
    sqnr_db = compute_sqnr(run_stretches(model, validation), run_stretches(tmp_path / "qdq.onnx", validation))
    assert run.tuning.steps[-1].validation_db == pytest.approx(sqnr_db, abs=3)


def test_distillation_trains_on_the_quantized_models_own_state(tmp_path):
    save_noise(tmp_path / "noise.wav", 600)
    study = collect_streams(save_integrator(tmp_path), tmp_path / "noise.wav")
    session = open_session(study, study.manifest.profile, ExecutionConfig())
    candidate = Candidate(session, QuantizationRecipe(), settings=SearchSettings(imports_ranges=True))
    data = TrainingData.from_session(session)
    trained_steps = set(get_first_steps(data.samples))
    assert trained_steps.isdisjoint(
        get_first_steps(study.holdout) + get_first_steps(session.validation_streams.samples)
    )

    frames = data.load_frames(np.array([1]), np.random.default_rng(0))
    simulation = candidate.build_simulation()
    state = frames[0]["memory"]
    expected_error = 0
    for inputs in frames:
        outputs = simulation.run(inputs | {"memory": state})
        state = outputs["memory_out"]
        expected_error += np.square(outputs["score"] - simulation.reference.executor.run(inputs)["score"]).sum()
    error = BlockTrainer(candidate, [], data)._compute_errors(frames).item()
    assert len(frames) > 1
    assert error == pytest.approx(expected_error * session.calibrate_probe_weights()["score"], rel=0.05)


def test_scripts_carry_a_state_that_the_compiler_permutes(tmp_path):
    state_shape = (1, 2, 3, 4)
    save_noise(tmp_path / "noise.wav", 300)
    model = save_integrator(tmp_path, state_shape=state_shape)
    study = collect_streams(model, tmp_path / "noise.wav", layout="nhwc")
    assert [item.permuted for item in study.manifest.inputs] == [False, True]
    run = calibwb.analyze(study.path)
    frames = study.holdout.load(list_stretches(study.holdout)[0]).inputs["frame"]
    stream = runpy.run_path(str(study.paths.host / "infer.py"))["Stream"]()
    scores = [stream.predict({"frame": frame})["score"].item() for frame in frames]
    np.testing.assert_allclose(scores, run_loop(model, frames, state_shape)[0], atol=1e-5)

    calibwb.export(study.path, format="qdq", out=tmp_path / "qdq.onnx")
    calibwb.export(study.path, format="device-inputs", out=tmp_path / "device")
    run_export = create_runner(tmp_path / "qdq.onnx")

    def run_device(arrays):
        outputs = run_export(
            {"frame": arrays[0].reshape(1, -1), "memory": np.moveaxis(arrays[1], -1, -3).reshape(state_shape)}
        )
        return [outputs["score"], outputs["memory_out"]]

    runpy.run_path(str(tmp_path / "device" / "run_device.py"))["main"](run_device)
    comparison = calibwb.compare(study.path, tmp_path / "device" / "outputs")
    assert comparison.agrees
    assert comparison.device.outputs[0].sqnr_db == pytest.approx(run.outputs[0].sqnr_db, abs=1)


def test_compile_gives_no_open_loop_evidence(analyzed):
    result = calibwb.compile(analyzed.path, python=sys.executable)
    assert result.device is None
    assert "cannot feed a recurrent state back" in result.explanation


@pytest.mark.parametrize("frame_shape", [(1, 3), (1, 5, 3), (1, 3, 5)])
def test_frames_of_a_series(tmp_path, frame_shape):
    values = np.random.default_rng(0).normal(size=(600, 3)).astype(np.float32)
    table = pd.DataFrame(values, columns=list("abc"), index=pd.date_range("2020", periods=600, freq="h", name="date"))
    table.to_csv(tmp_path / "series.csv")
    study = collect_streams(save_integrator(tmp_path, frame_shape), tmp_path / "series.csv")
    length = np.prod(frame_shape) // 3
    first_step, second_step, *_ = get_first_steps(study.holdout)
    frame = study.holdout.load([0]).inputs["frame"][0, 0]
    assert second_step - first_step == length
    steps = frame.T if frame_shape == (1, 3, 5) else frame.reshape(length, 3)
    np.testing.assert_allclose(steps, values[first_step : first_step + length], rtol=1e-6)
    assert "streams-short" in get_finding_codes(study.manifest)


def test_negative_time_axis_counts_from_the_last(tmp_path):
    values = np.random.default_rng(0).normal(size=(300, 3)).astype(np.float32)
    study = collect_streams(save_integrator(tmp_path, (1, 3, 3)), [values], time_axis=-1)
    first_step = get_first_steps(study.holdout)[0]
    np.testing.assert_array_equal(study.holdout.load([0]).inputs["frame"][0, 0].T, values[first_step : first_step + 3])


def test_export_with_a_constant_input_of_dynamic_shape(tmp_path):
    net = ModelBuilder()
    update = net.Mul(net.dense(net.input((1, FRAME_LENGTH), "frame"), FRAME_LENGTH, 8), net.input(("N", 8), "gain"))
    state = net.Tanh(net.Add(net.input((1, 8), "memory"), update), out="memory_out")
    model = net.save(tmp_path, net.dense(state, 8, 2, out="score"), state)
    save_noise(tmp_path / "noise.wav", 200)
    study = collect_streams(model, tmp_path / "noise.wav", set={"gain": 1})
    calibwb.analyze(study.path)
    assert calibwb.export(study.path, format="qdq").unfused_db > 10


def test_repeated_streams_are_not_held_out(tmp_path):
    save_noise(tmp_path / "noise.wav", 200)
    with pytest.raises(InputError, match="repeat calibration data"):
        collect_streams(save_integrator(tmp_path), tmp_path / "noise.wav", eval_data=tmp_path / "noise.wav")


def test_shared_silence_is_no_leakage(tmp_path):
    rng = np.random.default_rng(0)
    streams = [np.concatenate([np.zeros(320), rng.normal(size=640)]) for _ in range(10)]
    study = collect_streams(save_integrator(tmp_path), streams)
    assert "leakage" not in get_finding_codes(study.manifest)
    assert not {entry.id for entry in study.calibration.entries} & {entry.id for entry in study.holdout.entries}


def test_memory_does_not_grow_with_the_stream(tmp_path, monkeypatch):
    monkeypatch.setattr("calibwb.collectors.streams.sampler._MAX_FIT_FRAMES", 100)
    monkeypatch.setattr("calibwb.collectors.streams.sampler._MAX_VALIDATION_FRAMES", 100)
    model = save_integrator(tmp_path)
    peaks = []
    for frame_count in (1000, 100_000):
        save_noise(tmp_path / "noise.wav", frame_count)
        tracemalloc.start()
        collect_streams(model, tmp_path / "noise.wav", holdout=100, overwrite=True)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] + (tmp_path / "noise.wav").stat().st_size / 10


@pytest.mark.parametrize(
    ("names", "is_pair"),
    [
        (("state", "stateN"), True),
        (("h0", "hn"), True),
        (("in_cache_2", "out_cache_2"), True),
        (("c", "new_c"), True),
        (("encoder_hidden_states", "last_hidden_state"), False),
        (("mask", "mask_out"), False),
    ],
)
def test_state_pairs_by_name(tmp_path, names, is_pair):
    pairs = find_state_pairs(read_model(save_integrator(tmp_path, names=names)))
    assert pairs == ({names[1]: names[0]} if is_pair else {})


def test_an_undeclared_state_is_pointed_out(tmp_path):
    values = save_noise(tmp_path / "noise.wav", 50)
    model = save_integrator(tmp_path)
    advice = "`state={'memory_out': 'memory'}`"
    with pytest.raises(InputError, match=re.escape(advice)):
        collect_streams(model, tmp_path / "noise.wav", state=None)
    np.savez(tmp_path / "frames.npz", frame=values.reshape(50, 1, -1), memory=values[:400].reshape(50, 1, 8))
    for data, constants in (("frames.npz", None), ("noise.wav", {"memory": 0})):
        study = collect_streams(model, tmp_path / data, state=None, set=constants, overwrite=True)
        (error,) = (item for item in study.manifest.findings if item.code == "state-not-fed-back")
        assert error.severity == "error" and advice in error.fix
    study = collect_streams(model, tmp_path / "frames.npz", overwrite=True)
    assert "state-not-fed-back" not in get_finding_codes(study.manifest)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"state": {"memory": "memory_out"}}, "output first"),
        ({"state": {"score": "memory"}}, "cannot feed"),
        ({"state": {"memory_out": "memroy"}}, "memroy"),
        ({"set": {"memory": 0}}, "cannot be constant"),
        ({"labels": "y"}, "`labels` cannot be used"),
        ({"task": "detection"}, "`task='detection'` cannot be used"),
        ({"task": "transcription"}, "`task='transcription'` cannot be used"),
        ({"decoder": "yolov8"}, "`decoder` cannot be used"),
        ({"stride": 10**6}, "too few"),
    ],
)
def test_invalid_settings(tmp_path, settings, message):
    save_noise(tmp_path / "noise.wav", 50)
    with pytest.raises(InputError, match=message):
        collect_streams(save_integrator(tmp_path), tmp_path / "noise.wav", **settings)
    assert not (tmp_path / "study").exists()


@pytest.mark.slow
def test_the_silero_example(shared, tmp_path):
    model = shared / "onnx" / "silero_vad.onnx"
    command = [sys.executable, ROOT / "examples" / "streaming_vad.py", model, shared / "speech"]
    subprocess.run(command, cwd=tmp_path, check=True)
    study = Study(tmp_path / "vad-study")
    calibwb.export(study.path, format="qdq", out=tmp_path / "qdq.onnx")

    def run_vad(path):
        run_model = create_runner(path)
        for stretch in list_stretches(study.holdout):
            state = np.zeros((2, 1, 128), np.float32)
            for frame in study.holdout.load(stretch).inputs["input"]:
                outputs = run_model({"input": frame, "state": state, "sr": np.array(16_000)})
                state = outputs["stateN"]
                yield outputs["output"].item()

    sqnr_db = compute_sqnr(list(run_vad(model)), list(run_vad(tmp_path / "qdq.onnx")))
    assert sqnr_db >= 20
    assert study.load_run().record.outputs[0].sqnr_db == pytest.approx(sqnr_db, abs=3)
