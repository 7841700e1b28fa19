"""Distillation: its gradients against PyTorch's, its gains, its blocks, and resuming after a stop."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch
from builders import IMAGE, TOKENS, ModelBuilder, collect_study, compute_outputs, compute_sqnr, generate_normal_samples
from hypothesis import given
from hypothesis import strategies as st
from memory_sessions import build_candidate
from outlier_models import save_unused_outlier_model
from torch.nn import functional

import calibwb
from calibwb.engine.ops.conv import conv
from calibwb.engine.ops.matmul import linear
from calibwb.quantization.qparams import compute_encoding
from calibwb.study.cache import JobCache
from calibwb.study.storage import Study
from calibwb.tuning.distillation.augmentation import augment_inputs
from calibwb.tuning.distillation.quantizers import _RoundToRange
from calibwb.tuning.distillation.trainer import BlockTrainer
from calibwb.tuning.effort import EFFORTS, Deadline, SearchSettings
from calibwb.tuning.passes.distillation import distill_model

SHORT_EFFORT = replace(EFFORTS["max"], round_count=3, round_steps=60)


def compute_gradients(function, *shapes):
    generator = torch.Generator().manual_seed(0)
    tensors = [torch.randn(shape, generator=generator).requires_grad_() for shape in shapes]
    return torch.autograd.grad(function(*tensors).sin().sum(), tensors)


@pytest.mark.parametrize(
    ("weight_shape", "group", "stride"), [((6, 4, 1, 1), 1, 1), ((6, 4, 3, 3), 1, 2), ((4, 1, 3, 3), 4, 1)]
)
def test_conv_gradients_equal_pytorchs(weight_shape, group, stride):
    shapes = (3, 4, 9, 9), weight_shape, weight_shape[:1]
    expected = compute_gradients(lambda x, w, b: functional.conv2d(x, w, b, stride, groups=group), *shapes)
    actual = compute_gradients(lambda x, w, b: conv(x[:, None], w, b, group=group, strides=[stride] * 2), *shapes)
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)


def test_linear_gradients_equal_pytorchs():
    shapes = (256, 64), (96, 64), (96,)
    expected = compute_gradients(functional.linear, *shapes)
    torch.testing.assert_close(compute_gradients(linear, *shapes), expected, atol=1e-2, rtol=1e-3)


@given(st.floats(-3, -0.1), st.floats(0.1, 3))
def test_quantizer_equals_the_plans_and_passes_saturated_gradients_to_the_bounds(low, high):
    encoding = compute_encoding(low, high, "int8", symmetric=False)
    low, high = map(float, encoding.range)
    x = torch.tensor([low - 1, low - 2, 0, high + 1], requires_grad=True)
    bounds = torch.tensor([low, high], requires_grad=True)
    quantized = _RoundToRange.apply(x, bounds, (low, high), encoding)
    np.testing.assert_allclose(quantized.detach(), encoding.fake_quantize(x.detach().numpy()), atol=1e-5)
    quantized.backward(torch.tensor([1.0, 2, 4, 8]))
    assert x.grad.tolist() == [0, 0, 4, 0]
    assert bounds.grad.tolist() == pytest.approx([3, 8])


def build_trainable_candidate(directory, target="ort"):
    candidate = build_candidate(
        save_unused_outlier_model(directory), generate_normal_samples(*TOKENS, count=256), target
    )
    return replace(candidate, settings=SearchSettings(SHORT_EFFORT, imports_ranges=target == "ort"))


def test_learned_ranges_gain(tmp_path):
    candidate = build_trainable_candidate(tmp_path)
    (trained,) = distill_model(candidate)
    assert trained.measure_validation_db() > candidate.measure_validation_db() + 2
    assert trained.recipe.ranges and trained.adjusted


def test_weights_alone_narrow_the_ranges_that_the_compiler_derives(tmp_path):
    candidate = build_trainable_candidate(tmp_path, "aries")
    (trained,) = distill_model(candidate)
    assert not trained.recipe.ranges
    assert trained.measure_validation_db() > candidate.measure_validation_db() + 0.3


def test_simulated_ranges_are_those_of_the_delivered_weights(tmp_path):
    samples = generate_normal_samples(*TOKENS, count=192)
    target = tmp_path / "minmax.toml"
    target.write_text('base = "aries"\ntakes = []\n')
    study = Study(collect_study(save_unused_outlier_model(tmp_path), samples, target=str(target)))
    calibwb.tune(study.path, effort="max")
    run = study.load_run(Study(study.path).current.run)
    assert run.adjusted
    (outputs,) = compute_outputs(study.path / "compiler" / "model.onnx", list(study.calibration)).values()
    encoding = run.plan.activations[run.graph.outputs[0]]
    expected = compute_encoding(outputs.min(), outputs.max(), encoding.dtype, encoding.symmetric)
    assert encoding.scale == pytest.approx(expected.scale, rel=1e-5)


def test_stopped_training_resumes_with_the_same_result(tmp_path, monkeypatch):
    def build_cached_candidate():
        candidate = build_trainable_candidate(tmp_path)
        return replace(candidate, session=replace(candidate.session, cache=JobCache(tmp_path)))

    (expected,) = distill_model(build_trainable_candidate(tmp_path))
    train = BlockTrainer.train
    seeds = []

    def train_and_stop_once(trainer, schedule, errors):
        seeds.append(schedule.seed)
        if seeds == [0, 1]:
            raise KeyboardInterrupt
        return train(trainer, schedule, errors)

    monkeypatch.setattr(BlockTrainer, "train", train_and_stop_once)
    with pytest.raises(KeyboardInterrupt):
        list(distill_model(build_cached_candidate()))
    (resumed,) = distill_model(build_cached_candidate())
    assert seeds == [0, 1, 1, 2]
    assert resumed.cache_key == expected.cache_key


def test_time_limit_shortens_training_and_a_later_search_does_not_resume_from_it(tmp_path, monkeypatch):
    # Each reading of the clock takes one second.
    monkeypatch.setattr("calibwb.tuning.effort.monotonic", itertools.count().__next__)
    candidate = build_trainable_candidate(tmp_path)
    session = replace(candidate.session, cache=JobCache(tmp_path))
    settings = replace(candidate.settings, effort=replace(SHORT_EFFORT, round_count=1))
    step_counts = []
    for deadline in (Deadline(40), Deadline()):
        (trained,) = distill_model(replace(candidate, session=session, settings=replace(settings, deadline=deadline)))
        step_counts.append(int(trained.detail.split()[0]))
    assert 0 < step_counts[0] < 0.6 * 40
    assert step_counts[1] == SHORT_EFFORT.round_steps


def test_constants_are_trained_in_blocks_that_fit_the_memory(tmp_path, monkeypatch):
    monkeypatch.setattr("calibwb.tuning.passes.distillation._MAX_BLOCK_BYTES", 6000)
    monkeypatch.setattr("calibwb.tuning.passes.distillation._MIN_BLOCK_BYTES", 0)
    candidate = build_trainable_candidate(tmp_path)
    (trained,) = distill_model(candidate)
    assert trained.detail.endswith("in 2 block(s)")
    assert len(trained.adjusted) == 4
    assert trained.measure_validation_db() > candidate.measure_validation_db() + 2


def test_distilled_model_reaches_onnx_runtime(tmp_path):
    study = collect_study(save_unused_outlier_model(tmp_path), generate_normal_samples(*TOKENS, count=384), holdout=64)
    run = calibwb.tune(study)
    assert next(step for step in run.tuning.steps if step.name == "distillation").kept
    calibwb.export(study, tmp_path / "qdq.onnx")
    samples = list(Study(study).holdout)
    (expected,) = compute_outputs(tmp_path / "model.onnx", samples).values()
    (actual,) = compute_outputs(tmp_path / "qdq.onnx", samples).values()
    assert compute_sqnr(expected, actual) == pytest.approx(run.error_db, abs=0.2)


def test_training_is_not_attributed_to_the_weights(tmp_path):
    net = ModelBuilder()
    first = net.MatMul(net.input(TOKENS), net.weight(16, 16), name="first")
    model = net.save(tmp_path, net.dense(net.LayerNormalization(net.dense(first), np.ones(16), np.zeros(16))))
    study = collect_study(model, generate_normal_samples(*TOKENS, count=96), target="litert")
    run = calibwb.tune(study, overrides=["first=-1:1"], add_layers=False)
    assert next(step for step in run.tuning.steps if step.name == "distillation").kept
    for record in (run, calibwb.analyze(study, base=run.name)):
        assert record.weights_share < 0.02
        # Rounding normal weights to 8 bits gives about 45 dB.
        assert min(layer.weights_db for layer in record.layers if layer.weights_db) > 35


def test_augmentation_keeps_masks_and_the_pixel_range():
    images = np.random.default_rng(0).uniform(0, 255, (6, 1, 3, *IMAGE[2:])).astype(np.float32)
    inputs = {"images": images, "mask": np.ones((6, 1, 8), np.float32)}
    augmented = augment_inputs(inputs, False, np.random.default_rng(0))
    assert augmented["mask"] is inputs["mask"]
    assert images.min() <= augmented["images"].min() and augmented["images"].max() <= images.max()
    assert not np.allclose(augmented["images"], images)
