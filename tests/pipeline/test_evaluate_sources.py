"""`evaluate` reads tables, images, tokens and streams as the study's data was read."""

import shutil

import numpy as np
import pytest
from builders import ModelBuilder, collect_study, generate_normal_samples, get_finding_codes
from locations import STORED_DIRECTORY
from PIL import Image
from pipeline_builders import FEATURES, generate_rows, generate_series, save_classifier

import calibwb
from calibwb.study.storage import Study


def list_drift(report):
    return [(item.channel, change.kind) for item in report.inputs for change in item.changes]


def get_metrics(report):
    return {metric.name: metric for metric in report.metrics}


@pytest.fixture(scope="module")
def table_study(tmp_path_factory):
    directory = tmp_path_factory.mktemp("table")
    calibwb.collect(save_classifier(directory), generate_rows(600), directory / "study", target="ort", labels="label")
    calibwb.analyze(directory / "study")
    return directory / "study"


def test_table_keeps_its_column_order_and_class_numbering(table_study):
    rows = generate_rows(600, seed=1)
    rows = rows[rows.label != "ant"].assign(extra=1.5)[["extra", "label", *FEATURES[::-1]]]
    report = calibwb.evaluate(table_study, rows)
    assert (report.samples, get_metrics(report)["top1"].int8) == (len(rows), 1)


def test_table_without_labels_is_compared_with_fp32(table_study, tmp_path):
    (tmp_path / "policy.toml").write_text('metric = "top1"\n')
    report = calibwb.evaluate(table_study, generate_rows(500, seed=1)[FEATURES], policy=tmp_path / "policy.toml")
    assert (report.verdict, list(get_metrics(report)), list_drift(report)) == ("pass", ["agreement"], [])
    assert {"no-labels", "gate-skipped", "not-signed"} <= get_finding_codes(report)


def test_unknown_class_is_an_error_only_if_labels_are_given(table_study):
    rows = generate_rows(200, seed=1).replace("cat", "dog")
    report = calibwb.evaluate(table_study, rows)
    assert report.verdict == "inconclusive"
    assert "'dog'" in next(item.message for item in report.findings if item.code == "labels-unread")
    with pytest.raises(calibwb.InputError, match="'dog' is not one of the classes"):
        calibwb.evaluate(table_study, rows, labels="label")


def test_changed_column_and_outlier_row_are_named(table_study):
    rows = generate_rows(1500, seed=1)
    rows["mass"] *= 1000
    rows.loc[1200, "speed"] = 50
    report = calibwb.evaluate(table_study, rows)
    assert list_drift(report) == [("mass", "unit"), ("speed", "spike")]
    assert "data row 1201" in report.inputs[1].changes[0].evidence
    assert (report.verdict, report.recalibrate) == ("fail", True)


def test_headerless_table_is_read_with_and_without_its_label_column(tmp_path):
    for seed, name in enumerate(["old", "new"]):
        rows = generate_rows(300, seed)[["label", *FEATURES]].replace({"ant": 0, "bee": 1, "cat": 2})
        rows.to_csv(tmp_path / f"{name}.csv", header=False, index=False)
    rows[FEATURES].to_csv(tmp_path / "unlabelled.csv", header=False, index=False)
    calibwb.collect(save_classifier(tmp_path), tmp_path / "old.csv", tmp_path / "study", target="ort")
    calibwb.analyze(tmp_path / "study")
    labelled, unlabelled = (
        calibwb.evaluate(tmp_path / "study", tmp_path / name) for name in ("new.csv", "unlabelled.csv")
    )
    assert get_metrics(labelled)["top1"].int8 == 1
    assert (list(get_metrics(unlabelled)), unlabelled.outputs) == (["agreement"], labelled.outputs)


def test_run_that_passed_on_its_labels_does_not_fail_for_lack_of_them(tmp_path):
    """Coarse inputs flip only the close calls, which FP32 gets wrong as often as right."""

    def generate_close_calls(seed):
        rng = np.random.default_rng(seed)
        rows = generate_rows(3000, seed)
        rows[FEATURES] = rng.normal(size=(3000, 4))
        scores = rows[FEATURES[:3]].to_numpy() + rng.normal(size=(3000, 3))
        return rows.assign(label=scores.argmax(axis=1))

    study = tmp_path / "study"
    calibwb.collect(save_classifier(tmp_path), generate_close_calls(0), study, target="ort", holdout=2500)
    run = calibwb.analyze(study, overrides=["x=-25:25"])
    assert get_metrics(run)["agreement"].int8 < 0.97
    assert calibwb.signoff(study).verdict != "fail"
    rows = generate_close_calls(1)[FEATURES]
    report = calibwb.evaluate(study, rows)
    assert (report.verdict, list(get_metrics(report.signed))) == ("pass", ["agreement"])
    assert calibwb.evaluate(study, rows / 10).verdict == "fail"


def test_few_samples_are_inconclusive(table_study):
    assert calibwb.evaluate(table_study, generate_rows(1, seed=1)).verdict == "inconclusive"


def write_images(directory, classes, seed, noise=5, count=20):
    rng = np.random.default_rng(seed)
    for name in classes:
        (directory / name).mkdir(parents=True)
        for index in range(count):
            pixels = 80 + 80 * (np.arange(3) == ["blue", "green", "red"][::-1].index(name))
            pixels = pixels + rng.normal(0, noise, (12, 12, 3)) + rng.normal(0, 5)
            Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(directory / name / f"{index}.png")
    return directory


def test_images_keep_their_normalization_and_classes(tmp_path):
    net = ModelBuilder()
    features = net.Conv(net.input((1, 3, 12, 12)), np.eye(3)[::-1, :, None, None])
    model = net.save(tmp_path, net.Flatten(net.GlobalAveragePool(features)))
    classes = ["blue", "green", "red"]
    study = tmp_path / "study"
    calibwb.collect(model, write_images(tmp_path / "old", classes, 0), study, target="ort", preset="symmetric")
    calibwb.analyze(study)
    assert list_drift(calibwb.evaluate(study, write_images(tmp_path / "same", classes, 1))) == []
    assert get_metrics(calibwb.evaluate(study, write_images(tmp_path / "two", classes[1:], 2)))["top1"].int8 == 1
    noisy = calibwb.evaluate(study, write_images(tmp_path / "noisy", classes, 3, noise=20))
    assert list_drift(noisy) == [(name, "noise") for name in ("red", "green", "blue")]
    assert "top1" not in get_metrics(calibwb.evaluate(study, tmp_path / "same" / "red"))


def test_labels_file_of_the_study_is_not_applied_to_new_samples(tmp_path):
    old, new = (generate_rows(120, seed) for seed in (0, 1))
    for name, rows in (("old", old), ("new", new)):
        np.save(tmp_path / f"{name}.npy", rows[FEATURES].to_numpy(np.float32))
        np.save(tmp_path / f"{name}_labels.npy", rows[FEATURES[:3]].to_numpy().argmax(axis=1))
    study = tmp_path / "study"
    calibwb.collect(save_classifier(tmp_path), tmp_path / "old.npy", study, labels=tmp_path / "old_labels.npy")
    calibwb.analyze(study)
    assert "top1" not in get_metrics(calibwb.evaluate(study, tmp_path / "new.npy"))
    report = calibwb.evaluate(study, tmp_path / "new.npy", labels=tmp_path / "new_labels.npy")
    assert get_metrics(report)["top1"].fp32 == 1


def test_new_vocabulary_is_named(tmp_path):
    net = ModelBuilder()
    model = net.save(tmp_path, net.dense(net.Gather(net.weight(200, 16), net.input((1, 8), dtype=np.int64))))
    rng = np.random.default_rng(0)
    study = collect_study(model, rng.integers(0, 100, (128, 8)))
    calibwb.analyze(study)
    assert list_drift(calibwb.evaluate(study, {"x": rng.integers(0, 100, (64, 8))})) == []
    assert list_drift(calibwb.evaluate(study, {"x": rng.integers(50, 200, (64, 8))})) == [("x", "vocabulary")]


def test_transform_is_found_from_another_directory_and_dynamic_inputs_are_padded(tmp_path, monkeypatch):
    net = ModelBuilder()
    model = net.save(tmp_path, net.dense(net.input((1, "length", 16))))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "prepare.py").write_text("def halve(item):\n    return item / 2\n")
    old = list(generate_normal_samples(8, 16))
    calibwb.collect(model, old, "study", target="ort", shape={"x": (1, 8, 16)}, transform="prepare.py:halve")
    calibwb.analyze("study")
    monkeypatch.chdir(tmp_path.parent)
    new = list(generate_normal_samples(7, 16, seed=2))
    assert calibwb.evaluate(tmp_path / "study", new).inputs[0].new.spread == pytest.approx(0.47, abs=0.05)
    (tmp_path / "prepare.py").unlink()
    with pytest.raises(calibwb.InputError, match=r"prepare\.py:halve', which is not here"):
        calibwb.evaluate(tmp_path / "study", new)


def test_stream_keeps_its_stride_and_runs_in_closed_loop(tmp_path):
    net = ModelBuilder()
    frame = net.dense(net.input((1, 8)), 8, 4)
    state = net.Add(frame, net.Mul(net.input((1, 4), "state"), 0.5), out="next_state")
    model = net.save(tmp_path, net.dense(state, 4, 2, out="y"), state)
    study = tmp_path / "study"
    calibwb.collect(model, generate_series(0, 12000), study, target="ort", state={"next_state": "state"}, samples=256)
    run = calibwb.analyze(study)
    report = calibwb.evaluate(study, generate_series(12000, 1600))
    assert (report.samples, list_drift(report)) == (200, [])
    assert report.outputs[0].sqnr_db == pytest.approx(run.outputs[0].sqnr_db, abs=2)
    assert list_drift(calibwb.evaluate(study, generate_series(12000, 1600, noise=2))) == [("load", "noise")]


def test_format_1_study_keeps_its_approval(tmp_path):
    study = shutil.copytree(STORED_DIRECTORY / "format-1-approved", tmp_path / "study")
    report = calibwb.evaluate(study, study / "source" / "data.npy")
    assert (report.verdict, report.signed.verdict) == ("pass", "pass")
    assert calibwb.verify(study).intact


def test_failed_device_comparison_prevents_a_pass_until_it_is_withdrawn(table_study, tmp_path):
    study = shutil.copytree(table_study, tmp_path / "study")
    np.save(tmp_path / "device.npy", generate_normal_samples(1, 3, count=Study(study).manifest.holdout))
    assert not calibwb.compare(study, device_outputs=tmp_path / "device.npy").agrees
    rows = generate_rows(300, seed=1)
    report = calibwb.evaluate(study, rows)
    assert report.verdict == "inconclusive"
    assert "Failed device comparisons" in report.summary and "Keep the calibration" not in report.summary
    calibwb.compare(study, withdraw="The outputs were of another model.")
    assert calibwb.evaluate(study, rows).verdict == "pass"


def test_run_that_fails_on_its_labels_does_not_pass_for_lack_of_them(tmp_path):
    rows = generate_rows(400).assign(label=generate_rows(400, seed=2).label)
    calibwb.collect(save_classifier(tmp_path), rows, tmp_path / "study", target="ort", labels="label")
    calibwb.analyze(tmp_path / "study")
    report = calibwb.evaluate(tmp_path / "study", generate_rows(300, seed=1)[FEATURES])
    assert report.verdict == "inconclusive" and "FP32 above chance" in report.summary


def test_calibration_samples_do_not_count_as_new(table_study):
    samples = np.concatenate([sample["x"] for sample in Study(table_study).calibration])
    report = calibwb.evaluate(table_study, samples)
    assert report.verdict == "inconclusive" and "Samples not used in calibration" in report.summary


def test_policy_with_an_unknown_metric_is_refused(table_study, tmp_path):
    (tmp_path / "policy.toml").write_text('metric = "top_1"\n')
    with pytest.raises(calibwb.InputError, match="No metric is called 'top_1'"):
        calibwb.evaluate(table_study, generate_rows(120, seed=1), policy=tmp_path / "policy.toml")


def test_omitted_custom_metric_is_inconclusive(table_study, tmp_path):
    study = shutil.copytree(table_study, tmp_path / "study")
    (tmp_path / "metric.py").write_text("def compute_score(outputs, truth, fp32_outputs):\n    return 1.0\n")
    metric = f"{tmp_path / 'metric.py'}:compute_score"
    calibwb.analyze(study, metric=metric)
    rows = generate_rows(300, seed=1)
    report = calibwb.evaluate(study, rows)
    assert report.verdict == "inconclusive" and "Give it as `metric`" in report.summary
    assert calibwb.evaluate(study, rows, metric=metric).verdict == "pass"


def test_one_class_is_no_change_of_unit_and_needs_no_recalibration(table_study):
    rows = generate_rows(1200, seed=1)
    report = calibwb.evaluate(table_study, rows[rows.label == "bee"])
    assert (report.verdict, report.recalibrate) == ("pass", False)
    assert {kind for _, kind in list_drift(report)} == {"amplitude", "level"}
    assert list_drift(calibwb.evaluate(table_study, rows.assign(mass=rows.mass / 10))) == [("mass", "unit")]


def test_missing_column_names_the_option_that_maps_it(table_study):
    with pytest.raises(calibwb.InputError, match=r"lacks the study's column\(s\) mass.*give `columns`"):
        calibwb.evaluate(table_study, generate_rows(20).rename(columns={"mass": "weight"}))


def test_policy_of_the_study_applies_after_another_run_becomes_current(table_study, tmp_path):
    study = shutil.copytree(table_study, tmp_path / "study")
    (tmp_path / "policy.toml").write_text("min_centred_db = 90.0\n")
    calibwb.signoff(study, policy=tmp_path / "policy.toml")
    calibwb.analyze(study, method="percentile")
    assert calibwb.evaluate(study, generate_rows(300, seed=1)).verdict == "fail"
    assert calibwb.sweep(study, "ort", effort="fast").targets[0].verdict == "fail"
