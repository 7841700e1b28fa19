"""The quantized states of stretches that run together, against one frame at a time in ONNX Runtime."""

import numpy as np
import pytest
from builders import ModelBuilder, create_runner

import calibwb
from calibwb.analysis.closed_loop import ClosedLoop
from calibwb.analysis.session import open_session
from calibwb.engine.scheduler import ExecutionConfig
from calibwb.quantization.recipe import QuantizationRecipe
from calibwb.samples.stretches import list_stretches
from calibwb.study.storage import Study

# `history` is a copy of the last frame's features, so its output depends on no state.
STATE = {"hidden_out": "hidden", "history_out": "history"}


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    directory = tmp_path_factory.mktemp("stepper")
    net = ModelBuilder()
    features = net.Tanh(net.dense(net.input((1, 16), "frame"), 16, 8), out="history_out")
    mixed = net.Add(net.Add(features, net.input((1, 8), "history")), net.Mul(net.input((1, 8), "hidden"), 0.5))
    hidden = net.Tanh(mixed, out="hidden_out")
    model = net.save(directory, net.Sigmoid(net.dense(hidden, 8, 1), out="score"), hidden, features)
    generator = np.random.default_rng(0)
    for name, frame_counts in {"data": (40, 40), "holdout": (3, 9, 1, 9, 6, 2, 8, 5)}.items():
        (directory / name).mkdir()
        for index, frame_count in enumerate(frame_counts):
            np.save(directory / name / f"{index}.npy", generator.normal(size=(frame_count, 16)).astype(np.float32))
    path = directory / "study"
    calibwb.collect(model, directory / "data", path, eval_data=directory / "holdout", state=STATE, target="ort")
    calibwb.analyze(path)
    calibwb.export(path, out=directory / "qdq.onnx")
    return Study(path)


@pytest.mark.parametrize("batch_size", [1, 3, 7, 64])
def test_states_equal_onnx_runtime_loop(study, batch_size):
    run_export = create_runner(study.path.parent / "qdq.onnx")
    stretches = list_stretches(study.holdout)
    assert len(set(map(len, stretches))) > 2
    expected = {}
    for stretch in stretches:
        states = dict.fromkeys(STATE.values(), np.zeros((1, 8), np.float32))
        for index in stretch:
            expected[index] = states
            outputs = run_export(study.holdout.load([index]).get_sample(0) | states)
            states = {name: outputs[output] for output, name in STATE.items()}

    session = open_session(study, study.manifest.profile, ExecutionConfig(batch=batch_size))
    simulation = session.build_simulation(QuantizationRecipe(), {}, session.calibrate())
    for batch in ClosedLoop(study.paths.holdout, STATE).run_batches(simulation, session.compute, "Stepping"):
        for row, index in enumerate(batch.frames.indices):
            for name, state in expected.pop(index).items():
                np.testing.assert_allclose(batch.states[name][row], state, atol=1e-6)
    assert not expected


def test_cluster_gives_equal_closed_loop_error(study):
    distributed = pytest.importorskip("distributed")
    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(n_workers=1, processes=False, protocol="tcp", silence_logs=50, **loopback) as cluster:
        run = calibwb.analyze(study.path, name="remote", cluster=cluster.scheduler_address, batch=4)
    assert run.error_db == pytest.approx(study.load_run().record.error_db, abs=1e-3)
