"""CUDA results match the CPU's. test_ops.py runs ONNX's node cases on the GPU."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from builders import (
    IMAGE,
    TOKENS,
    ModelBuilder,
    collect_study,
    compute_outputs,
    compute_sqnr,
    generate_normal_samples,
    get_finding_codes,
    needs_gpu,
)
from memory_sessions import build_candidate
from outlier_models import save_unused_outlier_model

import calibwb
from calibwb.analysis.session import open_session
from calibwb.engine.scheduler import ExecutionConfig
from calibwb.study.storage import Study
from calibwb.tuning.effort import EFFORTS, SearchSettings
from calibwb.tuning.passes.distillation import distill_model

pytestmark = needs_gpu


def add_convolutions(net):
    x = net.Relu(net.conv(net.input(IMAGE), net.weight(64, 8, 3, 3), net.weight(64)))
    x = net.Add(x, net.conv(x, net.weight(64, 64, 3, 3), net.weight(64)))
    return net.dense(net.Flatten(net.GlobalAveragePool(net.MaxPool(x, kernel_shape=[2, 2]))), 64)


def add_attention(net):
    x = net.dense(net.input(TOKENS))
    normed = net.LayerNormalization(x, 1 + net.weight(16), net.weight(16))
    scores = net.MatMul(net.dense(normed), net.Transpose(net.dense(normed), perm=[0, 2, 1]))
    masked = net.Add(scores, np.triu(np.full((8, 8), -3e38), 1))
    return net.dense(net.Add(x, net.dense(net.MatMul(net.Softmax(masked), net.dense(normed)))))


def add_unregistered_op(net):
    return net.conv(net.LRN(net.conv(net.input(IMAGE)), size=3))


@pytest.fixture(params=[(add_convolutions, IMAGE), (add_attention, TOKENS), (add_unregistered_op, IMAGE)])
def studies(request, tmp_path):
    build, shape = request.param
    net = ModelBuilder()
    model = net.save(tmp_path, build(net))
    return [collect_study(model, generate_normal_samples(*shape, count=256), name=name) for name in ("cpu", "cuda")]


@pytest.mark.parametrize("options", [{}, {"method": "mse", "overrides": ["*=w16"]}])
def test_analyze(studies, options):
    cpu, cuda = (calibwb.analyze(study, device=study.name, **options) for study in studies)
    assert cuda.error_db == pytest.approx(cpu.error_db, abs=0.2) and get_finding_codes(cuda) == get_finding_codes(cpu)
    expected = {layer.name: layer for layer in cpu.layers}
    for layer in cuda.layers:
        cpu_layer = expected.pop(layer.name)
        assert (layer.cumulative_db, layer.isolated_db) == pytest.approx(
            (cpu_layer.cumulative_db, cpu_layer.isolated_db), abs=0.2
        )
        assert layer.share == pytest.approx(cpu_layer.share, abs=0.02)
    assert not expected


def test_tuned_export_matches_in_onnx_runtime(studies):
    cpu, cuda = (calibwb.tune(study, device=study.name, budget="30%") for study in studies)
    assert cuda.error_db == pytest.approx(cpu.error_db, abs=1)
    samples = list(Study(studies[1]).holdout)
    name = cuda.outputs[0].name
    expected, actual = (
        compute_outputs(path, samples)[name]
        for path in (studies[1].parent / "model.onnx", calibwb.export(studies[1]).path)
    )
    assert compute_sqnr(expected, actual) == pytest.approx(cuda.outputs[0].sqnr_db, abs=0.5)


@pytest.mark.parametrize("target", ["ort", "aries"])
def test_distillation_gains_as_on_the_cpu(tmp_path, target):
    model = save_unused_outlier_model(tmp_path)
    gains = {}
    for device in ("cpu", "cuda"):
        candidate = build_candidate(model, generate_normal_samples(*TOKENS, count=256), target)
        session = replace(candidate.session, compute=ExecutionConfig(device))
        settings = SearchSettings(
            replace(EFFORTS["max"], round_count=3, round_steps=60), imports_ranges=target == "ort"
        )
        candidate = replace(candidate, session=session, settings=settings)
        (trained,) = distill_model(candidate)
        gains[device] = trained.measure_validation_db() - candidate.measure_validation_db()
    assert gains["cuda"] > 0.3
    assert gains["cuda"] == pytest.approx(gains["cpu"], abs=1)


def test_reference_does_not_use_tf32(studies):
    """TF32 keeps 11 bits, which is about 70 dB."""
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = True
    study = Study(studies[1])
    reference = open_session(study, study.manifest.profile, ExecutionConfig("cuda")).build_reference()
    name = study.graph.outputs[0]
    actual = reference.executor.run(study.holdout.load(range(len(study.holdout))).inputs)[name]
    assert compute_sqnr(compute_outputs(study.path.parent / "model.onnx", list(study.holdout))[name], actual) > 100


def test_missing_gpu_index_is_rejected(studies):
    with pytest.raises(calibwb.InputError, match="does not exist"):
        calibwb.analyze(studies[1], device=f"cuda:{torch.cuda.device_count()}")


def test_memory_limits_the_batch_and_out_of_memory_is_an_input_error(tmp_path):
    net = ModelBuilder()
    model = net.save(tmp_path, net.conv(net.Relu(net.conv(net.input((1, 8, 256, 256))))))
    study = collect_study(model, generate_normal_samples(1, 8, 256, 256, count=128))
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(2**28 / torch.cuda.mem_get_info()[1])
    try:
        with pytest.raises(calibwb.InputError, match="GPU's memory ran out"):
            calibwb.analyze(study, device="cuda", batch=64)
        assert calibwb.analyze(study, device="cuda", memory="200MB").error_db > 20
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
