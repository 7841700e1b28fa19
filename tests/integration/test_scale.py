"""Memory, imports, resuming and clusters. Times are in benchmarks/."""

import os
import pkgutil
import subprocess
import sys

import numpy as np
import pytest
from builders import IMAGE, ModelBuilder, collect_study, generate_normal_samples, save_two_conv_model

import calibwb
from calibwb.common import progress
from calibwb.engine.scheduler import ExecutionConfig
from calibwb.study.storage import Study


def run_in_new_process(code):
    environment = {key: value for key, value in os.environ.items() if "TELEMETRY" not in key}
    return subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True, env=environment
    ).stdout.splitlines()[-1]


def test_cli_check_and_collect_do_not_import_torch_or_pandas(tmp_path):
    model = save_two_conv_model(tmp_path)
    loaded = "print(sorted({'torch', 'onnx', 'pandas'} & sys.modules.keys()))"
    np.save(tmp_path / "a.npy", generate_normal_samples(*IMAGE))
    assert run_in_new_process(f"import sys, calibwb.cli.main; {loaded}") == "[]"
    calls = (
        f"calibwb.check({str(model)!r}); calibwb.collect({str(model)!r}, {str(tmp_path / 'a.npy')!r}, "
        f"{str(tmp_path / 's')!r})"
    )
    assert run_in_new_process(f"import sys, calibwb, calibwb.cli.renderers; {calls}; {loaded}") == "['onnx']"


def test_telemetry_is_off_before_any_library_loads():
    code = (
        "import os, sys, calibwb; print(os.environ['ORT_DISABLE_TELEMETRY'], os.environ['HF_HUB_DISABLE_TELEMETRY'], "
        "'onnxruntime' in sys.modules)"
    )
    assert run_in_new_process(code) == "1 1 False"


def test_memory_does_not_grow_with_the_samples(tmp_path):
    model = save_two_conv_model(tmp_path, (1, 8, 32, 32))
    peaks = []
    # The smaller count already fills a batch on each of two threads.
    for count in (256, 2560):
        np.save(tmp_path / "a.npy", generate_normal_samples(1, 8, 32, 32, count=2 * count))
        study = str(tmp_path / str(count))
        collect = (
            f"calibwb.collect({str(model)!r}, {str(tmp_path / 'a.npy')!r}, {study!r}, samples={count}, holdout={count})"
        )
        peak = "print(next(line.split()[1] for line in open('/proc/self/status') if 'VmHWM' in line))"
        peaks.append(
            int(run_in_new_process(f"import calibwb; {collect}; calibwb.analyze({study!r}, method='entropy'); {peak}"))
        )
    assert peaks[1] < 1.1 * peaks[0]


def test_the_memory_setting_lowers_the_batch(demo_source):
    graph = Study(demo_source).graph
    assert ExecutionConfig(memory=1).choose_thread_and_batch_size(graph) == (1, 1)
    assert ExecutionConfig().choose_thread_and_batch_size(graph) > (1, 1)


def test_only_long_ops_get_a_thread_on_each_of_many_cores(tmp_path, monkeypatch):
    monkeypatch.setattr("calibwb.engine.batch_sizing.count_cpu_cores", lambda: 16)
    threads = []
    for width in (8, 512):
        net = ModelBuilder()
        shape = (1, width, 16, 16)
        model = net.save(tmp_path, net.conv(net.input(shape), net.weight(width, width, 3, 3), net.weight(width)))
        threads.append(
            ExecutionConfig().choose_thread_and_batch_size(
                Study(collect_study(model, generate_normal_samples(*shape), name=str(width))).graph
            )[0]
        )
    assert threads == [2, 16]


@pytest.fixture
def sharded_studies(tmp_path, monkeypatch):
    monkeypatch.setattr("calibwb.engine.batch_sizing._SHARD_BYTES", 2**14)
    return [
        collect_study(save_two_conv_model(tmp_path), generate_normal_samples(*IMAGE, count=256), name=name)
        for name in ("local", "other")
    ]


def have_equal_figures(first, second):
    def list_figures(run):
        return [
            run.error_db,
            *(x for layer in run.layers for x in (layer.share, layer.isolated_db, layer.cumulative_db)),
        ]

    return list_figures(first) == pytest.approx(list_figures(second), rel=1e-4)


@pytest.mark.parametrize("interrupted_step", ["Calibrating", "Simulating INT8"])
def test_interrupted_run_resumes(sharded_studies, interrupted_step):
    reports = []

    def interrupt_step(step, done, total):
        if step == interrupted_step and done >= 48:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), progress.register_listener(interrupt_step):
        calibwb.analyze(sharded_studies[1], batch=4)
    with progress.register_listener(lambda step, done, _: reports.append((step, done))):
        resumed = calibwb.analyze(sharded_studies[1], batch=4)
    assert next(done for step, done in reports if step == interrupted_step) >= 48
    assert have_equal_figures(resumed, calibwb.analyze(sharded_studies[0]))


@pytest.mark.parametrize(
    "interrupted_step", ["Trying output-aware ranges", "Trying bias correction", "Simulating INT8"]
)
def test_interrupted_tune_repeats_no_finished_work(sharded_studies, interrupted_step, monkeypatch):
    calls = []
    for name in ("calibwb.engine.scheduler.measure_shard", "calibwb.tuning.passes.gptq.quantize_gptq"):
        original = pkgutil.resolve_name(name)
        monkeypatch.setattr(name, lambda *arguments, original=original: calls.append(1) or original(*arguments))

    def interrupt_step(step, *_):
        if step == interrupted_step:
            raise KeyboardInterrupt

    uninterrupted = calibwb.tune(sharded_studies[0], budget="50%")
    uninterrupted_call_count = len(calls)
    with pytest.raises(KeyboardInterrupt), progress.register_listener(interrupt_step):
        calibwb.tune(sharded_studies[1], budget="50%")
    assert uninterrupted_call_count < len(calls) < 2 * uninterrupted_call_count
    resumed = calibwb.tune(sharded_studies[1], budget="50%")
    assert len(calls) == 2 * uninterrupted_call_count
    assert resumed.error_db == pytest.approx(uninterrupted.error_db, abs=0.05)
    assert not list((sharded_studies[1] / "cache").glob("partial*"))


@pytest.mark.parametrize("kill_worker", [False, True])
def test_a_cluster_gives_the_same_figures(sharded_studies, kill_worker):
    distributed = pytest.importorskip("distributed")
    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(n_workers=2, threads_per_worker=1, silence_logs=50, **loopback) as cluster:
        pending_pids = [cluster.workers[0].pid] if kill_worker else []

        def kill_worker_during_job(step, done, total):
            if pending_pids and step == "Simulating INT8" and done >= 32:
                os.kill(pending_pids.pop(), 9)

        with progress.register_listener(kill_worker_during_job):
            remote = calibwb.analyze(sharded_studies[1], cluster=cluster.scheduler_address, batch=4)
        assert not pending_pids
        assert cluster.scheduler.n_tasks > 40
    assert have_equal_figures(remote, calibwb.analyze(sharded_studies[0]))


@pytest.mark.slow
def test_a_model_over_2_gb(tmp_path):
    import onnx

    net = ModelBuilder()
    width = 8192
    y = net.input((1, width))
    for _ in range(9):
        y = net.Tanh(net.MatMul(y, net.constant(net.random.standard_normal((width, width), np.float32) / 90)))
    opsets = [onnx.helper.make_opsetid("", 17)]
    model = onnx.helper.make_model(
        net.graph([onnx.helper.make_tensor_value_info(y, 1, (1, width))]), opset_imports=opsets, ir_version=8
    )
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, location="weights")
    del net, model
    study = collect_study(tmp_path / "model.onnx", generate_normal_samples(1, width, count=32))
    assert (study / "compiler" / "model.onnx.data").stat().st_size > 2**31
    assert calibwb.analyze(study).error_db == pytest.approx(calibwb.export(study).unfused_db, abs=1)
