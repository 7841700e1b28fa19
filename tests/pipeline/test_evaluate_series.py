"""`evaluate` on new rows of a series."""

import shutil

import numpy as np
import pandas as pd
import pytest
from builders import compute_outputs, get_finding_codes, run_cli, run_cli_json
from pipeline_builders import generate_series, read_files, save_forecaster

import calibwb
from calibwb.study.storage import Study
from calibwb.workflows.evaluation_history import list_evaluations

HISTORY = 8000
MONTH = 720


def collect_forecaster(directory, history, context=512, horizon=96, channel_count=1, **settings):
    model = save_forecaster(directory, context, horizon, channel_count)
    calibwb.collect(model, history, directory / "study", target="ort", samples=128, holdout=128, **settings)
    calibwb.analyze(directory / "study")
    return directory / "study"


@pytest.fixture(scope="module")
def approved_source(tmp_path_factory):
    directory = tmp_path_factory.mktemp("forecaster")
    study = collect_forecaster(directory, generate_series(0, HISTORY), normalize="none")
    (directory / "policy.toml").write_text("max_metric_loss = 5.0\n")
    assert calibwb.signoff(study, policy=directory / "policy.toml").verdict == "pass"
    calibwb.decide(study, "approved", "Ann")
    # Only the study is needed from here on.
    (directory / "model.onnx").unlink()
    return study


@pytest.fixture
def study(approved_source, tmp_path):
    return shutil.copytree(approved_source, tmp_path / "study")


def list_drift(report):
    return [(item.channel, change.kind) for item in report.inputs for change in item.changes]


@pytest.mark.parametrize(("row_count", "seed"), [(MONTH, 0), (MONTH, 1), (MONTH, 2), (40 * MONTH, 3)])
def test_unshifted_series_passes_without_drift(study, row_count, seed):
    report = calibwb.evaluate(study, generate_series(HISTORY, row_count, seed=seed))
    assert (report.verdict, report.recalibrate, report.findings) == ("pass", False, [])
    assert report.outputs[0].centred_db == pytest.approx(report.signed.outputs[0].centred_db, abs=1.5)


def test_metrics_equal_those_of_onnx_runtime(study, tmp_path):
    month = generate_series(HISTORY, MONTH)
    report = calibwb.evaluate(study, month)
    windows = np.lib.stride_tricks.sliding_window_view(month.load.to_numpy(np.float32), 512 + 96)
    samples = [{"x": window[None, :512, None]} for window in windows]
    calibwb.export(study, tmp_path / "qdq.onnx")
    for model, value in [(save_forecaster(tmp_path), "fp32"), (tmp_path / "qdq.onnx", "int8")]:
        expected = np.abs(compute_outputs(model, samples)["y"][:, 0, :, 0] - windows[:, 512:]).mean()
        assert getattr(report.metrics[0], value) == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(("row_count", "step"), [(MONTH, 0), (MONTH, 300), (MONTH, MONTH - 1), (40 * MONTH, 20_001)])
def test_spike_is_named_with_its_step(study, row_count, step):
    rows = generate_series(HISTORY, row_count)
    rows.loc[step, "load"] += 15
    report = calibwb.evaluate(study, rows)
    assert list_drift(report) == [("load", "spike")]
    assert f"step {step:,} " in report.findings[0].message


@pytest.mark.parametrize(("factor", "offset"), [(1000, 0), (0.001, 0), (1.8, 32)])
def test_changed_unit_is_named_and_fails(study, factor, offset):
    rows = generate_series(HISTORY, MONTH)
    report = calibwb.evaluate(study, rows.assign(load=rows.load * factor + offset))
    assert list_drift(report) == [("load", "unit")]
    assert report.inputs[0].new.spread / report.inputs[0].reference.spread == pytest.approx(factor, rel=0.1)
    assert (report.verdict, report.recalibrate) == ("fail", True)
    assert ("saturation" in get_finding_codes(report)) == (factor > 1)


def test_saturation_is_the_fraction_outside_the_frozen_range(study):
    rows = generate_series(HISTORY, 512)
    rows["load"] += 4
    layer = next(item for item in calibwb.evaluate(study, rows).layers if item.name == "x")
    low, high = layer.range
    assert layer.saturated == pytest.approx((rows.load > high + (high - low) / 510).mean())
    assert layer.saturated > 0.1 > layer.signed_saturated


@pytest.mark.parametrize("noise", [0.1, 1.5, 5])
def test_changed_noise_is_named(study, noise):
    assert list_drift(calibwb.evaluate(study, generate_series(HISTORY, MONTH, noise))) == [("load", "noise")]


def test_change_within_long_data_is_located(study):
    rows = generate_series(HISTORY, 12 * MONTH)
    rows.loc[7680:, "load"] *= 10
    report = calibwb.evaluate(study, rows)
    assert list_drift(report) == [("load", "unit")]
    assert "from about step 7,680" in report.findings[0].message


def test_gaps_are_no_drift(study):
    rows = generate_series(HISTORY, MONTH)
    rows.loc[[6, 102, *range(400, 420)], "load"] = np.nan
    assert list_drift(calibwb.evaluate(study, rows)) == []


def test_rows_without_a_complete_future_are_compared_with_fp32(study):
    report = calibwb.evaluate(study, generate_series(HISTORY, 600))
    assert (report.samples, report.metrics[0].name, get_finding_codes(report)) == (89, "mae_to_fp32", {"no-labels"})
    with pytest.raises(calibwb.InputError, match="has 500 steps, and the model reads 512"):
        calibwb.evaluate(study, generate_series(HISTORY, 500))
    assert len(list_evaluations(Study(study))) == 1


def test_calibration_rows_are_noted_and_do_not_fail(study):
    report = calibwb.evaluate(study, generate_series(0, HISTORY))
    assert (report.verdict, get_finding_codes(report)) == ("pass", {"not-new"})


def test_only_the_history_changes_and_it_outlives_recalibration(study, tmp_path):
    before = read_files(study)
    reports = [calibwb.evaluate(study, generate_series(HISTORY, MONTH, noise)) for noise in (0.5, 3)]
    after = read_files(study)
    assert {name: after[name] for name in before} == before
    assert after.keys() - before.keys() == {"evaluations/1/evaluation.json", "evaluations/2/evaluation.json"}
    assert calibwb.verify(study).intact
    calibwb.collect(save_forecaster(tmp_path), generate_series(0, 3000), study, overwrite=True, samples=8, holdout=8)
    assert list_evaluations(Study(study)) == reports


def test_short_windows_and_reordered_channels_under_window_normalization(tmp_path):
    def generate_table(start, count, noise=0.5):
        pressure = 1000 + generate_series(start, count, noise, seed=1).load
        return generate_series(start, count).assign(**{"pressure, hPa": pressure})

    study = collect_forecaster(tmp_path, generate_table(0, HISTORY), 24, 4, 2, normalize="window")
    reordered = ["pressure, hPa", "time", "load"]
    assert list_drift(calibwb.evaluate(study, generate_table(HISTORY, MONTH)[reordered])) == []
    report = calibwb.evaluate(study, generate_table(HISTORY, MONTH, noise=2)[reordered])
    assert list_drift(report) == [("pressure, hPa", "noise")]
    assert report.inputs[0].new.level == pytest.approx(1020, abs=1)
    renamed = generate_table(HISTORY, MONTH).rename(columns={"load": "power"})
    with pytest.raises(calibwb.InputError, match=r"lacks the study's column\(s\) load"):
        calibwb.evaluate(study, renamed)
    assert list_drift(calibwb.evaluate(study, renamed, columns=["power", "pressure, hPa"])) == []


def test_each_series_of_a_long_table_is_compared_with_itself(tmp_path):
    def generate_table(start, count, factors):
        parts = [generate_series(start, count, seed=seed) for seed in range(2)]
        return pd.concat(
            part.assign(load=part.load * factor, unique_id=name)
            for part, name, factor in zip(parts, ["north", "south"], factors, strict=True)
        )

    study = collect_forecaster(tmp_path, generate_table(0, HISTORY, [1, 10]), 96, 8)
    assert list_drift(calibwb.evaluate(study, generate_table(HISTORY, MONTH, [10, 10]))) == [("north", "unit")]


def test_command_prints_the_drift_and_exits_as_signoff_does(study, tmp_path):
    rows = generate_series(HISTORY, MONTH)
    rows.to_csv(tmp_path / "june.csv", index=False)
    rows.assign(load=rows.load * 1000).to_csv(tmp_path / "july.csv", index=False)
    assert {"outputs", "metrics", "findings"} < run_cli_json("evaluate", study, "--data", tmp_path / "june.csv").keys()
    process = run_cli("evaluate", "study", "--data", "july.csv", cwd=tmp_path)
    assert process.returncode == 1, process.stderr
    assert "A changed unit or gain in load" in process.stdout
    assert "june.csv" in process.stdout


def test_renamed_series_is_not_guessed_among_several_columns(study):
    rows = generate_series(HISTORY, MONTH).rename(columns={"load": "power"}).assign(wind=np.arange(MONTH) / 7)
    with pytest.raises(calibwb.InputError, match=r"lacks the study's column\(s\) load"):
        calibwb.evaluate(study, rows)
    assert [item.channel for item in calibwb.evaluate(study, rows.drop(columns="wind")).inputs] == ["power"]
