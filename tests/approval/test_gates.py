"""Gates on parts, validity and labels: bad studies do not pass, and good ones do."""

import json
import shutil

import numpy as np
import onnx
import pytest
from builders import ModelBuilder, collect_study, compute_outputs, compute_sqnr, generate_normal_samples
from hypothesis import given, settings
from hypothesis import strategies as st
from locations import STORED_DIRECTORY

import calibwb
from calibwb.analysis.scoring import create_output_evaluator
from calibwb.approval.evidence import build_evidence
from calibwb.approval.gates.evaluation import evaluate_gates
from calibwb.approval.policy import SignoffPolicy, load_policy
from calibwb.metrics.accumulator import Accumulator
from calibwb.metrics.chance import compare_with_chance
from calibwb.metrics.output_parts import format_slice, trace_output
from calibwb.study.storage import Study

RELEASED_KEYS = "index same blocks cross miss noise kept kept-outputs metric labels overlaps error signal cumulative"


def evaluate_policy(study, released_scores=False):
    """Return the default policy's gates by name; with `released_scores`, from the arrays that version 0.1 stored."""
    run = Study(study).load_run()
    arrays = run.scores.arrays
    if released_scores:
        arrays = {key: array for key, array in arrays.items() if key.split(":")[1] in RELEASED_KEYS.split()}
    evidence = build_evidence(run, Accumulator(arrays), run.study.manifest.findings)
    return {gate.name: gate for gate in evaluate_gates(evidence, SignoffPolicy())}


def list_non_passing_gates(study, released_scores=False):
    return [name for name, gate in evaluate_policy(study, released_scores).items() if gate.verdict != "pass"]


def create_analyzed_study(model, arrays, holdout_arrays=None, overrides=(), **options):
    study = collect_study(model, arrays, holdout_arrays, **options)
    calibwb.analyze(study, overrides=list(overrides))
    return study


def save_detector(directory, box_scale, postprocessor):
    net = ModelBuilder()
    x = net.input((1, 20, 16))
    boxes = net.Mul(net.Sigmoid(net.dense(x, outputs=4)), box_scale, out="boxes")
    scores = net.Sigmoid(net.dense(x, outputs=3), out="scores")
    return net.save(directory, net.Identity(postprocessor(net, net.Concat(boxes, scores, axis=-1)), out="y"))


POSTPROCESSORS = {
    "plain": (lambda net, x: x, "[:, :, 4:7]"),
    "transposed": (lambda net, x: net.Transpose(net.Mul(x, 2.0), perm=[0, 2, 1]), "[:, 4:7, :]"),
    "nested": (lambda net, x: net.Reshape(net.Concat(x, net.Neg(x), axis=1), [1, 2, 20, 7]), ":, 4:7]"),
}


@pytest.mark.parametrize("postprocessor", POSTPROCESSORS)
def test_vanished_concat_input_fails(tmp_path, postprocessor):
    add_postprocessing, expected_slice = POSTPROCESSORS[postprocessor]
    study = create_analyzed_study(
        save_detector(tmp_path, 640.0, add_postprocessing),
        generate_normal_samples(1, 20, 16, count=256),
        host_split="off",
    )
    gates = evaluate_policy(study)
    assert gates["Centred SQNR of y"].verdict == "pass"
    assert gates["Worst part of y"].verdict == "fail"
    assert "'scores' at " in gates["Worst part of y"].note
    assert expected_slice in gates["Worst part of y"].note
    if postprocessor != "transposed":
        assert "Worst part of y" in list_non_passing_gates(study, released_scores=True)


def test_part_sqnr_matches_onnx_runtime(tmp_path):
    model = save_detector(tmp_path, 2.0, POSTPROCESSORS["plain"][0])
    study = create_analyzed_study(model, generate_normal_samples(1, 20, 16, count=256))
    holdout = list(Study(study).holdout)
    fp32, int8 = (compute_outputs(path, holdout)["y"][..., 4:] for path in (model, calibwb.export(study).path))
    mean = fp32.mean(axis=(0, 1, 2))
    assert evaluate_policy(study)["Worst part of y"].value == pytest.approx(
        compute_sqnr(fp32 - mean, int8 - mean), abs=0.1
    )
    assert list_non_passing_gates(study) == []


def test_constant_grid_in_concat_passes(tmp_path):
    net = ModelBuilder()
    grid = np.stack([np.arange(20.0) / 20, np.full(20, 0.3)], axis=1)[None]
    model = net.save(tmp_path, net.Concat(net.dense(net.input((1, 20, 16)), outputs=4), grid, axis=-1))
    assert list_non_passing_gates(create_analyzed_study(model, generate_normal_samples(1, 20, 16, count=256))) == []


def test_yolox_parts_are_boxes_objectness_and_classes(shared, tmp_path):
    images = np.random.default_rng(0).uniform(0, 255, (2, 1, 3, 416, 416)).astype(np.float32)
    np.save(tmp_path / "images.npy", images)
    calibwb.collect(shared / "onnx" / "yolox_nano.onnx", tmp_path / "images.npy", tmp_path / "study", target="ort")
    graph = Study(tmp_path / "study").graph
    structure = trace_output(graph, graph.outputs[0])
    grouping = structure.group_by_source()
    parts = structure.get_traits(grouping).parts[grouping.channels]
    expected = {
        f"[:, {anchors}, {channels}]"
        for anchors in ("0:2704", "2704:3380", "3380:3549")
        for channels in ("0:4", "4", "5:85")
    }
    assert {format_slice(parts == part) for part in np.unique(parts)} == expected


@pytest.mark.parametrize(
    ("scales", "permutation"),
    [([300, 300, 300, 0.1], [0, 1, 2]), ([300, 300, 300, 0.1], [0, 2, 1]), ([300] * 50 + [0.1] * 10, [0, 1, 2])],
)
def test_small_channel_without_concat_fails(tmp_path, scales, permutation):
    net = ModelBuilder()
    head = net.MatMul(net.input((1, 40, 16)), net.weight(16, len(scales)) * scales)
    model = net.save(tmp_path, net.Transpose(head, perm=permutation, out="y"))
    study = create_analyzed_study(model, generate_normal_samples(1, 40, 16, count=256))
    assert list_non_passing_gates(study) == ["Least accurate channel of y"]


def test_small_regression_target_fails(tmp_path):
    net = ModelBuilder()
    weight = net.weight(8, 3) * [500, 500, 0.2]
    x = generate_normal_samples(1, 8, count=600)
    model = net.save(tmp_path, net.MatMul(net.input((1, 8)), weight, out="y"))
    study = create_analyzed_study(
        model, {"x": x, "label": x[:, 0] @ weight + 500 * generate_normal_samples(3, count=600, seed=3)}
    )
    assert evaluate_policy(study)["Worst target of y"].note.startswith("[:, 2]")
    for released_scores in (False, True):
        assert evaluate_policy(study, released_scores)["Worst target of y"].verdict == "fail"


def test_small_forecast_channel_fails(tmp_path):
    net = ModelBuilder()
    steps = net.Transpose(net.input((1, 24, 2)), perm=[0, 2, 1])
    model = net.save(tmp_path, net.Transpose(net.MatMul(steps, np.eye(24)[:, :8]), perm=[0, 2, 1], out="y"))
    series = (np.sin(np.arange(4000) * np.pi / 12)[:, None] + generate_normal_samples(2, count=4000) / 3) * [1000, 0.5]
    np.savetxt(tmp_path / "series.csv", series, delimiter=",", header="load,rate", comments="")
    calibwb.collect(model, tmp_path / "series.csv", tmp_path / "study", target="ort", normalize="none")
    calibwb.analyze(tmp_path / "study")
    gates = evaluate_policy(tmp_path / "study")
    assert (gates["Centred SQNR of y"].verdict, gates["Worst target of y"].verdict) == ("pass", "fail")


@pytest.mark.parametrize(("lag", "expected"), [(0, "pass"), (7, "fail")])
def test_forecast_less_accurate_than_window_mean_fails(tmp_path, lag, expected):
    net = ModelBuilder()
    # The series has a period of 24, so the model's forecast is `lag` time steps out of phase.
    weight = np.eye(24)[:, lag : lag + 8]
    model = net.save(tmp_path, net.Unsqueeze(net.MatMul(net.Flatten(net.input((1, 24, 1))), weight), [2], out="y"))
    series = np.sin(np.arange(4000) * np.pi / 12) + generate_normal_samples(1, count=4000)[:, 0] / 10
    np.savetxt(tmp_path / "series.csv", series, header="load", comments="")
    calibwb.collect(model, tmp_path / "series.csv", tmp_path / "study", target="ort", normalize="none")
    calibwb.analyze(tmp_path / "study")
    holdout = Study(tmp_path / "study").holdout
    batch = holdout.load(range(len(holdout)))
    windows = batch.inputs["x"].reshape(-1, 24)
    truth = np.reshape(batch.truths, (-1, 8))
    ratio = abs(windows @ weight - truth).mean() / abs(windows.mean(axis=1, keepdims=True) - truth).mean()
    gate = evaluate_policy(tmp_path / "study")["FP32 error relative to a naive forecast"]
    assert (gate.verdict, gate.value) == (expected, pytest.approx(100 * ratio, rel=1e-3))


@pytest.mark.parametrize("has_labels", [True, False])
def test_low_variance_logit_passes(tmp_path, has_labels):
    random = np.random.default_rng(0)
    centroids = random.normal(size=(1000, 96))
    weight = centroids.T / 96
    weight[:, 7] /= 1000
    labels = random.integers(8, 1000, 900)
    arrays = {"x": (centroids[labels] + 0.2 * random.normal(size=(900, 96))).astype(np.float32)}
    if has_labels:
        arrays["label"] = labels
    net = ModelBuilder()
    model = net.save(tmp_path, net.MatMul(net.input((1, 96)), weight))
    assert list_non_passing_gates(create_analyzed_study(model, arrays, holdout=600)) == []


def test_zeroed_embedding_channel_on_device_fails(tmp_path):
    net = ModelBuilder()
    model = net.save(tmp_path, net.dense(net.input((1, 16)), outputs=512, out="y"))
    study = Study(create_analyzed_study(model, generate_normal_samples(1, 16, count=256), task="embedding"))
    fp32 = compute_outputs(model, list(study.holdout))
    device = {"y": fp32["y"] * (np.arange(512) != 9)}
    scores = Accumulator()
    batch = study.holdout.load(range(len(study.holdout)))
    create_output_evaluator(study).update(scores, batch.indices, fp32, device, batch.truths, batch.frames)
    gates = evaluate_gates(build_evidence(study.load_run(), scores, []), SignoffPolicy())
    assert [gate.note[:6] for gate in gates if gate.verdict != "pass"] == ["[:, 9]"]


INVALID_OUTPUTS = {
    "all NaN": (lambda net, y: net.Sqrt(net.Sub(net.Neg(net.Abs(y)), 1.0)), "Non-finite outputs"),
    "partly NaN": (lambda net, y: net.Sqrt(net.Add(y, 3.0)), "Non-finite outputs"),
    "constant": (
        lambda net, y: net.Add(net.Relu(net.Sub(y, 100.0)), generate_normal_samples(4, 16, count=1)),
        "Constant FP32 outputs",
    ),
    "constant integers": (lambda net, y: net.Cast(net.Greater(y, 100.0), to=7), "Constant FP32 outputs"),
}


@pytest.mark.parametrize("fault", INVALID_OUTPUTS)
def test_invalid_fp32_output_fails(tmp_path, fault):
    add_fault, gate_name = INVALID_OUTPUTS[fault]
    net = ModelBuilder()
    model = net.save(tmp_path, add_fault(net, net.dense(net.input((1, 4, 16)))))
    study = create_analyzed_study(model, generate_normal_samples(1, 4, 16, count=256))
    assert gate_name in list_non_passing_gates(study)
    assert gate_name in list_non_passing_gates(study, released_scores=True)


def test_sequence_output_has_no_gate(tmp_path):
    net = ModelBuilder()
    y = net.dense(net.input((1, 4, 16)))
    model = net.save(tmp_path, y, net.SplitToSequence(y, axis=1))
    assert list_non_passing_gates(create_analyzed_study(model, generate_normal_samples(1, 4, 16, count=256))) == [
        "Outputs without a gate"
    ]


def test_data_dependent_output_is_gated(tmp_path):
    net = ModelBuilder()
    y = net.dense(net.input((1, 4, 16)))
    selected = net.Compress(y, net.Reshape(net.Greater(y, 0.0), [-1]), out="selected")
    study = create_analyzed_study(net.save(tmp_path, y, selected), generate_normal_samples(1, 4, 16, count=256))
    assert list_non_passing_gates(study) == ["Centred SQNR of selected"]


def create_classifier(directory, sample_count=900, probabilities=None, seed=0):
    """Return a model of 4 classes whose logits are its inputs, well separated samples, and their labels."""
    random = np.random.default_rng(seed)
    labels = random.choice(4, sample_count, p=probabilities)
    x = 4 * np.eye(8)[labels] + 0.3 * random.normal(size=(sample_count, 8))
    net = ModelBuilder()
    return net.save(directory, net.MatMul(net.input((1, 8)), np.eye(8)[:, :4], out="y")), x.astype(np.float32), labels


@pytest.mark.parametrize(
    ("relabel", "gate_name"),
    [
        (np.random.default_rng(1).permutation, "FP32 above chance"),
        (lambda labels: (labels + 1) % 4, "FP32 above chance"),
        (lambda labels: np.array([0, 1, 3, 2])[labels], "Labels in another numbering"),
    ],
    ids=["shuffled", "rotated", "swapped"],
)
def test_wrong_holdout_labels_fail(tmp_path, relabel, gate_name):
    model, x, labels = create_classifier(tmp_path)
    holdout = {"x": x[256:], "label": relabel(labels[256:])}
    study = create_analyzed_study(model, {"x": x[:256], "label": labels[:256]}, holdout, holdout=600)
    assert gate_name in list_non_passing_gates(study)
    assert gate_name in list_non_passing_gates(study, released_scores=True)


def test_weak_classifier_passes(tmp_path):
    model, x, labels = create_classifier(tmp_path)
    random = np.random.default_rng(2)
    noisy_labels = np.where(random.random(900) < 0.15, labels, random.integers(0, 4, 900))
    assert list_non_passing_gates(create_analyzed_study(model, {"x": x, "label": noisy_labels}, holdout=600)) == []


@pytest.mark.parametrize("are_classes", [True, False])
def test_chance_threshold_matches_normal_approximation(are_classes):
    random = np.random.default_rng(0)
    predicted, truth = random.integers(0, 2, (2, 900, 1)).astype(float)
    expected = 0.5 + 1.645 * 0.5 / 30 if are_classes else 1.645 / 30
    assert compare_with_chance(predicted, truth, are_classes).suggestive_score == pytest.approx(expected, abs=0.005)


@pytest.mark.parametrize(
    ("relabel", "expected"),
    [
        (np.random.default_rng(1).permutation, ["FP32 above chance", "FP32 above chance in every target"]),
        (lambda labels: labels / 100, ["FP32 error relative to a constant", "Labels in other units"]),
        (lambda labels: labels * 1000, ["Labels in other units"]),
        (lambda labels: labels * [1, 25] + generate_normal_samples(2, count=900, seed=4), ["Labels in other units"]),
        (
            lambda labels: labels * [1, 0.01] + [3, 0.005] * generate_normal_samples(2, count=900, seed=4),
            ["Labels in other units"],
        ),
        (lambda labels: labels + 3 * generate_normal_samples(2, count=900, seed=4), []),
    ],
    ids=["shuffled", "smaller_unit", "larger_unit", "one_larger_target", "one_smaller_target", "weak"],
)
def test_regression_labels_must_belong_to_samples(tmp_path, relabel, expected):
    net = ModelBuilder()
    weight = net.weight(8, 2)
    x = generate_normal_samples(1, 8, count=900)
    model = net.save(tmp_path, net.MatMul(net.input((1, 8)), weight))
    study = create_analyzed_study(model, {"x": x, "label": relabel(x[:, 0] @ weight)}, holdout=600)
    assert list_non_passing_gates(study) == expected


@pytest.mark.parametrize(("task", "expected"), [(None, "inconclusive"), ("classification", "fail"), ("none", "pass")])
def test_argmax_flips_fail_only_known_classifier(tmp_path, task, expected):
    net = ModelBuilder()
    # The outputs are nearly equal, so INT8 often changes their argmax, at a high SQNR.
    model = net.save(tmp_path, net.MatMul(net.input((1, 16)), net.weight(16, 1) + net.weight(16, 8) / 50))
    x = generate_normal_samples(1, 16, count=512)
    # Held-out samples lie within the calibrated range, so that no error comes from clipping.
    study = create_analyzed_study(model, x[:256], 0.7 * x[256:], task=task)
    assert calibwb.signoff(study).verdict == expected


def test_rare_class_that_vanishes_fails(tmp_path):
    model, x, labels = create_classifier(tmp_path, 2300, [0.333, 0.332, 0.332, 0.003])
    # Class 3 wins only by values that the calibrated range clips.
    x[labels == 3, 0] = 7
    x[labels == 3, 3] = 9
    calibration = np.flatnonzero(labels[:300] != 3)
    holdout = {"x": x[300:], "label": labels[300:]}
    study = create_analyzed_study(model, {"x": x[calibration], "label": labels[calibration]}, holdout, holdout=2000)
    gates = evaluate_policy(study)
    assert gates["Loss in top-1 accuracy"].verdict == "pass"
    assert "class 3" in gates["Classes that vanish"].note
    assert "Classes that vanish" in list_non_passing_gates(study, released_scores=True)


def test_multi_label_class_that_vanishes_fails(tmp_path):
    x = generate_normal_samples(1, 8, count=600)
    net = ModelBuilder()
    # Label 7 needs a value above 2, which the input's range clips.
    bias = np.r_[np.zeros(7), -2]
    model = net.save(tmp_path, net.Gemm(net.input((1, 8)), np.eye(8), bias))
    study = create_analyzed_study(model, {"x": x, "label": 1 * (x[:, 0] + bias > 0)}, overrides=["x=-1.9:1.9"])
    assert "class 7" in evaluate_policy(study)["Classes that vanish"].note


@pytest.mark.parametrize("fault", ["none", "shuffled masks", "clipped class"])
def test_segmentation_masks_and_classes(tmp_path, fault):
    random = np.random.default_rng(0)
    masks = random.choice(4, (256, 12, 12), p=[0.6, 0.2, 0.198, 0.002])
    x = np.eye(4)[masks] + 0.05 * random.normal(size=(256, 12, 12, 4))
    x[masks == 3] = [2, 0, 0, 3]
    net = ModelBuilder()
    model = net.save(tmp_path, net.Conv(net.input((1, 4, 12, 12)), np.eye(4)[..., None, None], out="y"))
    labels = random.permutation(masks) if fault == "shuffled masks" else masks
    arrays = {"x": x.transpose(0, 3, 1, 2).astype(np.float32), "label": labels}
    study = create_analyzed_study(model, arrays, overrides=["x=-1.5:1.5"] if fault == "clipped class" else [])
    for released_scores in (False, True):
        non_passing = list_non_passing_gates(study, released_scores)
        assert ("FP32 above chance" in non_passing) == (fault == "shuffled masks")
        assert ("Classes that vanish" in non_passing) == (fault == "clipped class")


@pytest.mark.parametrize("text", [f"min_samples = {'9' * 400}", "min_centred_db = 1e300", "max_metric_loss = -1e300"])
def test_policy_numbers_are_bounded(tmp_path, text):
    (tmp_path / "policy.toml").write_text(text)
    with pytest.raises(calibwb.InputError, match=text.split()[0]):
        load_policy(tmp_path / "policy.toml")


def test_run_stored_by_released_version_is_evaluated(tmp_path):
    study = shutil.copytree(STORED_DIRECTORY / "format-1", tmp_path / "study")
    stored = json.loads((study / "review" / "report.json").read_text(encoding="utf-8"))["gates"]
    gates = evaluate_policy(study)
    assert {gate["name"]: gates[gate["name"]].value for gate in stored} == pytest.approx(
        {gate["name"]: gate["value"] for gate in stored}
    )
    new_names = gates.keys() - {gate["name"] for gate in stored}
    assert {gates[name].verdict for name in new_names} == {"pass"}


def create_study_with_fault(directory, kind, fault, seed):
    """Collect and analyze a good model of the task `kind`, with `fault` injected, and return the study."""
    random = np.random.default_rng(seed)
    channel_count = int(random.integers(3, 7))
    weight = np.linalg.qr(random.normal(size=(16, channel_count)))[0]
    if kind == "classification":
        labels = random.integers(0, channel_count, 700)
        x = 4 * weight.T[labels] + 0.3 * random.normal(size=(700, 16))
    else:
        # Bounded outputs: one held-out outlier beyond the calibrated range would leave the SQNR inconclusive.
        x = random.uniform(-2, 2, (700, 16))
        x += (random.uniform(-2, 2, (700, channel_count)) - x @ weight) @ weight.T
        labels = x @ weight + random.normal(size=(700, channel_count))
    if fault == "leaked samples":
        leaked_count = int(random.integers(50, 200))
        x[-leaked_count:] = x[:leaked_count] + 10 ** random.uniform(-6, -2) * random.normal(size=(leaked_count, 16))
        labels[-leaked_count:] = labels[:leaked_count]
    if fault == "shuffled labels":
        labels[200:] = random.permutation(labels[200:])
    net = ModelBuilder()
    model = net.save(directory, net.MatMul(net.input((1, 16)), weight, out="y"))
    x = x.astype(np.float32)
    holdout = {"x": x[200:], "label": labels[200:]}
    study = create_analyzed_study(model, {"x": x[:200], "label": labels[:200]}, holdout, holdout=500, target="qnn")
    if fault == "wrong recipe":
        signed = Study(study).load_run().record.name
        calibwb.analyze(study, overrides=["*=16"], name="other")
        calibwb.runs(study, use="other")
        shutil.copytree(study / "compiler", directory / "other")
        calibwb.runs(study, use=signed)
        shutil.copytree(directory / "other", study / "compiler", dirs_exist_ok=True)
    if fault == "zeroed channel":
        holdout_set = Study(study).holdout
        outputs = compute_outputs(onnx.load(calibwb.export(study).path), list(holdout_set))["y"]
        outputs[..., random.integers(channel_count)] = 0
        np.savez(directory / "device.npz", y=outputs, ids=[entry.id for entry in holdout_set.entries])
        calibwb.compare(study, directory / "device.npz")
    return study


@pytest.mark.parametrize("fault", ["none", "wrong recipe", "zeroed channel", "shuffled labels", "leaked samples"])
@settings(max_examples=3)
@given(kind=st.sampled_from(["classification", "regression"]), seed=st.integers(0, 2**32 - 1))
def test_only_study_without_injected_fault_passes(tmp_path_factory, fault, kind, seed):
    study = create_study_with_fault(tmp_path_factory.mktemp("injected"), kind, fault, seed)
    review = calibwb.signoff(study, evidence="device" if fault == "zeroed channel" else "simulated")
    assert (review.verdict == "pass") == (fault == "none"), review.summary
