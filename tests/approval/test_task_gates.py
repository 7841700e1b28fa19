"""Default gates by task, data-set metrics, and outputs that are sets."""

import json
import shutil

import numpy as np
import pytest
from builders import ModelBuilder, collect_study, compute_outputs, generate_normal_samples
from locations import STORED_DIRECTORY

import calibwb
from calibwb.analysis.scoring import create_output_evaluator
from calibwb.metrics.accumulator import Accumulator
from calibwb.metrics.confidence_intervals import compute_bootstrap_interval
from calibwb.metrics.damage import describe_destruction
from calibwb.metrics.output_error import compute_output_errors
from calibwb.metrics.scores import OutputScores
from calibwb.study.storage import Study

# With this range the scale is about 0.8, which leaves 4 classes apart and the SQNR far below 20 dB.
COARSE_RANGE = "x=-100:100"


def evaluate_signoff(study, policy=None):
    """Return the gates by name under the policy file whose text is `policy`."""
    path = study.parent / "policy.toml"
    path.write_text(policy or "")
    return {gate.name: gate for gate in calibwb.signoff(study, policy=path).gates}


def list_non_passing_gates(study, policy=None):
    return [name for name, gate in evaluate_signoff(study, policy).items() if gate.verdict != "pass"]


def collect_classifier(directory, has_labels=True, add_outputs=lambda net, x, y: [y]):
    random = np.random.default_rng(0)
    labels = random.integers(0, 4, 700)
    arrays = {"x": (3 * np.eye(8)[labels] + 0.2 * random.normal(size=(700, 8))).astype(np.float32)}
    if has_labels:
        arrays["label"] = labels
    net = ModelBuilder()
    x = net.input((1, 8))
    model = net.save(directory, *add_outputs(net, x, net.MatMul(x, np.eye(8)[:, :4], out="y")))
    return collect_study(model, arrays, holdout=500, task="classification")


def test_labelled_metric_decides_unless_policy_states_sqnr(tmp_path):
    study = collect_classifier(tmp_path)
    run = calibwb.analyze(study, overrides=[COARSE_RANGE])
    assert run.outputs[0].centred_db < 18
    assert describe_destruction(run.outputs, run.metrics) is None
    assert list_non_passing_gates(study) == []
    for policy in ("min_centred_db = 20", "min_centred_db = 19", "max_metric_loss = false"):
        assert list_non_passing_gates(study, policy) == ["Centred SQNR of y"]
    assert calibwb.verify(study).changes == []


def test_released_approval_stands_with_policy_that_states_default_sqnr(tmp_path):
    study = shutil.copytree(STORED_DIRECTORY / "format-1-approved", tmp_path / "study")
    stored = json.loads((study / "review" / "report.json").read_text(encoding="utf-8"))
    stated = {key: value for key, value in stored["policy"].items() if value is not None}
    assert stated["min_centred_db"] == 20
    path = tmp_path / "policy.toml"
    path.write_text("".join(f"{key} = {json.dumps(value)}\n" for key, value in stated.items()))
    assert calibwb.verify(study, policy=path).changes == []
    assert [decision.stale for decision in calibwb.signoff(study, policy=path).decisions] == [[]]


@pytest.mark.parametrize(
    ("has_labels", "add_outputs", "expected"),
    [
        (False, lambda net, x, y: [y], "Centred SQNR of y"),
        (True, lambda net, x, y: [y, net.MatMul(x, np.eye(8)[:, 5:], out="box")], "Centred SQNR of box"),
        (
            True,
            lambda net, x, y: [net.Concat(y, net.MatMul(x, np.eye(8)[:, 5:]), axis=1, out="both")],
            "Worst part of both",
        ),
    ],
    ids=["no_labels", "other_output", "other_part"],
)
def test_values_outside_metric_keep_sqnr_gate(tmp_path, has_labels, add_outputs, expected):
    study = collect_classifier(tmp_path, has_labels, add_outputs)
    calibwb.analyze(study, overrides=[COARSE_RANGE])
    assert expected in list_non_passing_gates(study)


def collect_regression(directory, create_labels, scales=(1, 1)):
    weight = np.eye(8)[:, :2] * scales
    x = generate_normal_samples(1, 8, count=1200)
    net = ModelBuilder()
    model = net.save(directory, net.MatMul(net.input((1, 8)), weight, out="y"))
    labels = create_labels(x[:, 0] @ weight, generate_normal_samples(2, count=1200, seed=4))
    return collect_study(model, {"x": x, "label": labels}, holdout=1000)


def test_regression_is_decided_by_mae_unless_its_signal_is_lost(tmp_path):
    study = collect_regression(tmp_path, lambda y, noise: y + 5 * noise)
    run = calibwb.analyze(study, overrides=["x=-64:64"])
    assert run.outputs[0].centred_db < 18
    assert list_non_passing_gates(study) == []
    run = calibwb.analyze(study, overrides=["x=-2000:2000"])
    assert "Centred SQNR of y" in list_non_passing_gates(study, "max_metric_loss = 10")
    assert "'y'" in describe_destruction(run.outputs, run.metrics)


def test_target_that_pooled_mae_hides_keeps_sqnr_gate(tmp_path):
    study = collect_regression(tmp_path, lambda y, noise: y + noise * [50, 0.1], scales=(40, 1))
    calibwb.analyze(study)
    gate = evaluate_signoff(study)["Worst target of y"]
    assert (gate.verdict, gate.limit) == ("fail", 20)
    assert gate.value > 3


@pytest.mark.parametrize("is_predicted", [True, False])
def test_one_shuffled_target_fails_unless_model_does_not_predict_it(tmp_path, is_predicted):
    def create_labels(y, noise):
        return np.c_[y[:, 0], np.zeros(len(y))] + noise

    study = collect_regression(tmp_path, create_labels, scales=(1, 1 if is_predicted else 0.1))
    calibwb.analyze(study, overrides=["*=16"])
    gates = evaluate_signoff(study)
    assert gates["FP32 above chance"].verdict == "pass"
    assert (gates["FP32 above chance in every target"].verdict == "pass") != is_predicted


class MacroRecall:
    name = "macro_recall"
    title = "macro recall"
    outputs = ("y",)

    def compute_statistics(self, outputs, truth, fp32_outputs):
        return [truth.item(), outputs["y"].argmax()]

    def compute_value(self, rows):
        return np.mean([np.mean(rows[rows[:, 0] == label, 1] == label) for label in np.unique(rows[:, 0])])


def test_user_dataset_metric_has_own_name_and_gate(tmp_path):
    study = collect_classifier(tmp_path)
    calibwb.analyze(study, overrides=[COARSE_RANGE], metric=MacroRecall())
    assert list_non_passing_gates(study) == []
    run = calibwb.analyze(study, overrides=["x=-750:750"], metric=MacroRecall, batch=7)
    holdout = Study(study).holdout
    labels = np.ravel(holdout.load_ground_truth(range(len(holdout))))
    predicted = compute_outputs(calibwb.export(study).path, list(holdout))["y"].reshape(-1, 4).argmax(axis=1)
    expected = MacroRecall().compute_value(np.c_[labels, predicted])
    assert (run.metrics[0].name, run.metrics[0].int8) == ("macro_recall", pytest.approx(expected))
    gate = evaluate_signoff(study, 'metric = "macro_recall"')["Loss in macro recall"]
    assert gate.verdict == "fail"
    assert gate.low < 100 * (1 - expected) < gate.high
    assert "top-1 accuracy" in describe_destruction(run.outputs, run.metrics)
    with pytest.raises(calibwb.InputError, match="macro_recall"):
        evaluate_signoff(study, 'metric = "macro_recal"')


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"name": "top1"}, "another name"),
        ({"outputs": ["z"]}, "'y'"),
        ({"compute_value": lambda self, rows: np.nan}, "nan for FP32"),
        ({"compute_statistics": lambda self, outputs, truth, fp32: np.ones(int(truth.item()) + 1)}, "equally many"),
    ],
)
def test_invalid_dataset_metric_is_refused(tmp_path, changes, message):
    with pytest.raises(calibwb.InputError, match=message):
        calibwb.analyze(collect_classifier(tmp_path), metric=type("Invalid", (MacroRecall,), changes))


def test_segmentation_is_gated_on_miou(tmp_path):
    random = np.random.default_rng(0)
    masks = random.choice(3, (256, 12, 12), p=[0.7, 0.28, 0.02])
    x = np.eye(3)[masks] + 0.2 * random.normal(size=(256, 12, 12, 3))
    net = ModelBuilder()
    model = net.save(tmp_path, net.Conv(net.input((1, 3, 12, 12)), np.eye(3)[..., None, None], out="y"))
    study = collect_study(model, {"x": x.transpose(0, 3, 1, 2).astype(np.float32), "label": masks})
    calibwb.analyze(study, overrides=["x=-90:90"])
    holdout = Study(study).holdout
    truth = np.ravel(holdout.load_ground_truth(range(len(holdout))))

    def compute_miou(path):
        predicted = compute_outputs(path, list(holdout))["y"].argmax(axis=-3).ravel()
        return np.mean([sum((predicted == c) & (truth == c)) / sum((predicted == c) | (truth == c)) for c in range(3)])

    gate = evaluate_signoff(study)["Loss in mIoU"]
    expected = 100 * (compute_miou(model) - compute_miou(calibwb.export(study).path))
    assert (gate.verdict, gate.value) == ("fail", pytest.approx(expected, abs=0.01))


def measure_wer_coverage(clip_count, change_rate, trial_count=150):
    """Return how often the interval holds the true loss, where speakers differ and each block is one speaker."""
    random = np.random.default_rng(0)
    blocks = np.arange(clip_count) % min(clip_count // 2, 64)
    covered_count = 0
    for _ in range(trial_count):
        words = random.integers(3, 40, clip_count)
        rates = change_rate * random.gamma(2, 0.5, blocks.max() + 1)[blocks]
        added_errors = random.poisson(rates * words) - random.poisson(rates * words / 3)

        def compute_loss(weights, added_errors=added_errors, words=words):
            return weights @ added_errors / (weights @ words)

        interval = compute_bootstrap_interval(compute_loss, np.ones(clip_count), blocks, 200, 1 / words.sum())
        covered_count += interval.low <= change_rate * 2 / 3 <= interval.high
    return covered_count / trial_count


@pytest.mark.parametrize(("clip_count", "change_rate"), [(20, 0.05), (64, 0.001), (64, 0.02), (400, 0.02)])
def test_bootstrap_interval_covers_true_wer_loss(clip_count, change_rate):
    assert measure_wer_coverage(clip_count, change_rate) >= 0.9


def test_bootstrap_interval_is_about_as_wide_as_t_interval():
    values = np.random.default_rng(0).normal(size=64)
    interval = compute_bootstrap_interval(lambda w: w @ values / w.sum(), np.ones(64), np.arange(64), 1000)
    assert interval.high - interval.low == pytest.approx(4 * values.std(ddof=1) / 8, rel=0.1)


def test_statistics_merge_in_any_order():
    samples = [np.full((index % 3, 2), index) for index in range(40)]
    shards = [OutputScores(Accumulator()) for _ in range(2)]
    for index in np.random.default_rng(0).permutation(40):
        shards[index % 2].add_statistics("rows", index[None], [samples[index]])
    statistics = OutputScores(shards[1].accumulator.merge(shards[0].accumulator)).get_statistics("rows")
    np.testing.assert_array_equal(statistics.rows, np.concatenate(samples))


def add_nms(net, boxes, scores):
    selected = net.NonMaxSuppression(boxes, net.Unsqueeze(scores, [1]), [12], np.float32([0.9]), np.float32([0.3]))
    return net.Gather(selected, np.array(2), axis=1)


def add_top_k(net, boxes, scores):
    return net.Squeeze(net.TopK(scores, [6], out=["top_scores", "top_indices"])[1], [0])


@pytest.mark.parametrize("select_rows", [add_nms, add_top_k])
@pytest.mark.parametrize("fault", ["reordered", "lost", "boxes reordered alone"])
def test_rows_of_sets_are_matched(tmp_path, select_rows, fault):
    net = ModelBuilder()
    x = net.input((1, 20, 16))
    boxes = net.dense(x, outputs=4)
    scores = net.Squeeze(net.Sigmoid(net.dense(x, outputs=1)), [2])
    indices = net.Identity(select_rows(net, boxes, scores), out="indices")
    outputs = [net.Gather(boxes, indices, axis=1, out="boxes"), net.Gather(scores, indices, axis=1, out="scores")]
    model = net.save(tmp_path, *outputs, indices)
    study = Study(collect_study(model, generate_normal_samples(1, 20, 16, count=32), task="none"))
    evaluator = create_output_evaluator(study)
    accumulator = Accumulator()
    axes = {"boxes": 2, "scores": 2, "indices": 1}
    for index in range(len(study.holdout)):
        batch = study.holdout.load([index])
        fp32 = compute_outputs(model, [batch.get_sample(0)])
        device = {name: np.flip(fp32[name], axis) for name, axis in axes.items()}
        if fault == "boxes reordered alone":
            device = fp32 | {"boxes": device["boxes"]}
        if fault == "lost":
            rows = np.arange(1, fp32["indices"].shape[1]) if select_rows is add_nms else [1, 1, 2, 3, 4, 5]
            device = {name: device[name].take(rows, axis) for name, axis in axes.items()}
        evaluator.update(accumulator, batch.indices, fp32, device, batch.truths, batch.frames)
    box_error, score_error, index_error = compute_output_errors(accumulator, study.manifest.task, list(axes))
    if fault == "reordered":
        assert (box_error.max_error, score_error.max_error, index_error.agreement) == (0, 0, 1)
    elif fault == "lost":
        assert 2 < box_error.sqnr_db < 15
        assert 0.8 < index_error.agreement < 0.95
    else:
        assert min(box_error.sqnr_db, score_error.sqnr_db) < 20


@pytest.mark.parametrize(("row_count", "expected"), [(5, 1), (8, 0)], ids=["top_5", "whole_ranking"])
def test_top_k_is_matched_per_position_unless_it_ranks_all_items(tmp_path, row_count, expected):
    net = ModelBuilder()
    _, indices = net.TopK(net.dense(net.input((1, 3, 16)), outputs=8), [row_count], out=["values", "indices"])
    model = net.save(tmp_path, indices)
    study = Study(collect_study(model, generate_normal_samples(1, 3, 16, count=32), task="none"))
    batch = study.holdout.load(range(len(study.holdout)))
    fp32 = compute_outputs(model, list(study.holdout))
    device = {indices: fp32[indices][..., ::-1]}
    accumulator = Accumulator()
    create_output_evaluator(study).update(accumulator, batch.indices, fp32, device, batch.truths, batch.frames)
    assert compute_output_errors(accumulator, study.manifest.task, [indices])[0].agreement == expected


def test_error_of_top_k_model_is_attributed_before_selection(tmp_path):
    net = ModelBuilder()
    x = net.input((1, 40, 16))
    # The scores are nearly equal, so INT8 reorders the rows.
    scores = net.Squeeze(net.Sigmoid(net.Mul(net.dense(x, outputs=1), 0.02)), [2])
    values, indices = net.TopK(scores, [40], out=["values", "indices"])
    model = net.save(tmp_path, net.Gather(net.dense(x, outputs=4), net.Squeeze(indices, [0]), axis=1), values)
    run = calibwb.analyze(collect_study(model, generate_normal_samples(1, 40, 16, count=64), task="none"))
    assert min(run.error_db, run.outputs[0].sqnr_db) > 25
