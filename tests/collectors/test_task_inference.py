"""The task, class axis, threshold and label numbering come from evidence."""

from unittest.mock import Mock

import numpy as np
import pytest
from builders import ModelBuilder, collect_study, generate_normal_samples, get_finding_codes

import calibwb
from calibwb.collectors.task_inference import infer_task
from calibwb.graph.ort_runner import OrtGraphRunner
from calibwb.study.storage import Study

SAMPLES = generate_normal_samples(1, 16, count=200)
WEIGHT = np.random.default_rng(0).normal(size=(16, 32)) / 4
LOGITS = SAMPLES[:, 0] @ WEIGHT


def add_logits(net, count, **options):
    return net.MatMul(net.input((1, 16)), WEIGHT[:, :count], **options)


def add_class_probability(net, op):
    return net.Gather(getattr(net, op)(add_logits(net, 2)), [1], axis=1)


LABELLED = {
    "misleading name": (lambda net: [add_logits(net, 5, out="pooled_features")], LOGITS[:, :5].argmax(1)),
    "one-based": (lambda net: [add_logits(net, 5)], LOGITS[:, :5].argmax(1) + 1),
    "one-hot": (lambda net: [add_logits(net, 5)], np.eye(5)[LOGITS[:, :5].argmax(1)]),
    "multi-label": (lambda net: [net.Sigmoid(add_logits(net, 5))], (LOGITS[:, :5] > 0).astype(int)),
    "signs": (lambda net: [add_logits(net, 1)], np.sign(LOGITS[:, 0])),
    "softmax probability": (lambda net: [add_class_probability(net, "Softmax")], LOGITS[:, :2].argmax(1)),
    "log-probability": (lambda net: [add_class_probability(net, "LogSoftmax")], LOGITS[:, :2].argmax(1)),
    "second output": (
        lambda net: [logits := add_logits(net, 32), net.MatMul(logits, np.eye(32)[:, 8:12])],
        LOGITS[:, 8:12].argmax(1),
    ),
    "square output": (
        lambda net: [net.Reshape(add_logits(net, 16), [1, 4, 4])],
        LOGITS[:, :16].reshape(-1, 4, 4).argmax(1),
    ),
}


@pytest.mark.parametrize("case", LABELLED)
def test_exact_classifier_has_full_accuracy(tmp_path, case):
    add_outputs, labels = LABELLED[case]
    net = ModelBuilder()
    metric = calibwb.analyze(
        collect_study(net.save(tmp_path, *add_outputs(net)), {"x": SAMPLES, "label": labels})
    ).metrics[0]
    assert (metric.name, metric.fp32) == ("top1", 1)


UNLABELLED = {
    "softmax": (lambda net: net.Softmax(add_logits(net, 32), out="embedding"), "classification", "task-inferred"),
    "unit norm": (lambda net: net.LpNormalization(add_logits(net, 32), out="logits"), "embedding", "task-inferred"),
    "hidden states": (
        lambda net: net.LayerNormalization(net.Reshape(add_logits(net, 32), [1, 2, 16]), np.ones(16)),
        "embedding",
        "task-inferred",
    ),
    "pooler": (lambda net: net.Tanh(add_logits(net, 32)), "embedding", "task-inferred"),
    "different scales": (lambda net: net.Mul(add_logits(net, 2), [1000.0, 1.0]), "none", "task-inferred"),
    "no evidence": (lambda net: add_logits(net, 8), "classification", "task-assumed"),
}


@pytest.mark.parametrize("case", UNLABELLED)
def test_unlabelled_task_is_reported(tmp_path, case):
    add_output, expected_kind, expected_code = UNLABELLED[case]
    net = ModelBuilder()
    manifest = Study(collect_study(net.save(tmp_path, add_output(net)), SAMPLES)).manifest
    assert manifest.task.kind == expected_kind
    assert expected_code in get_finding_codes(manifest)


def test_given_labels_that_fit_no_output_are_refused(tmp_path):
    net = ModelBuilder()
    model = net.save(tmp_path, add_logits(net, 5))
    np.save(tmp_path / "labels.npy", LOGITS[:, :3])
    with pytest.raises(calibwb.InputError, match="task='none'"):
        collect_study(model, SAMPLES, labels=str(tmp_path / "labels.npy"))
    assert (
        Study(collect_study(model, SAMPLES, labels=str(tmp_path / "labels.npy"), task="none")).manifest.task.kind
        == "none"
    )


@pytest.mark.parametrize(("correct_fraction", "expected_run_count"), [(1, 16), (0.4, 64)])
def test_only_uncertain_labels_need_many_runs(tmp_path, correct_fraction, expected_run_count):
    labels = LOGITS[:, :5].argmax(1)
    labels = np.where(np.random.default_rng(1).random(len(labels)) < correct_fraction, labels, (labels + 2) % 5)
    net = ModelBuilder()
    study = Study(collect_study(net.save(tmp_path, add_logits(net, 5)), {"x": SAMPLES, "label": labels}))
    runner = Mock(wraps=OrtGraphRunner(study.graph))
    task, _ = infer_task(study.graph, runner, study.manifest.settings, study.calibration, study.holdout)
    assert (task.kind, task.has_truth, runner.call_count) == ("classification", True, expected_run_count)
