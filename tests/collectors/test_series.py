"""Series and tables through `collect`: file dialects, gaps, the time split and damaged files."""

import numpy as np
import pandas as pd
import pytest
from builders import ModelBuilder, get_finding_codes
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import calibwb
from calibwb.study.storage import Study


def save_forecaster(directory, channels=1, mask=False):
    """Repeats the mean of the last 24 steps for 6 more."""
    net = ModelBuilder()
    x = net.input((1, 24, channels))
    x = net.Mul(x, net.Cast(net.input((1, 24, channels), "observed", bool), to=1)) if mask else x
    return net.save(
        directory, net.Transpose(net.MatMul(net.Transpose(x, perm=[0, 2, 1]), np.full((24, 6), 1 / 24)), perm=[0, 2, 1])
    )


@pytest.fixture
def frame():
    values = np.random.default_rng(0).normal(size=(400, 2)).cumsum(axis=0).round(3)
    return pd.DataFrame(
        {"date": pd.date_range("2024-01-01", periods=400, freq="h"), "load": values[:, 0], "heat": values[:, 1] + 50}
    )


def collect_study(model, data, **settings):
    calibwb.collect(
        model,
        data,
        model.parent / "study",
        overwrite=True,
        **{"normalize": "none", "samples": 40, "holdout": 20} | settings,
    )
    return Study(model.parent / "study")


def get_sample_ids(study):
    return [entry.id for entry in study.calibration.entries + study.holdout.entries]


def test_windows_are_split_by_time_and_keep_their_future(tmp_path, frame):
    frame.to_csv(tmp_path / "a.csv", index=False)
    study = collect_study(save_forecaster(tmp_path), tmp_path / "a.csv", stride=3)
    assert max(entry.time for entry in study.calibration.entries) + 30 <= min(
        entry.time for entry in study.holdout.entries
    )
    assert {entry.group for entry in study.calibration.entries} == {"load", "heat"}
    assert not any(entry.time % 3 for entry in study.calibration.entries)
    batch = study.holdout.load(range(20))
    for entry, window, future in zip(batch.entries, batch.inputs["x"], batch.truths, strict=True):
        assert np.concatenate([window[0], future]).ravel() == pytest.approx(
            frame[entry.group][entry.time :][:30].to_numpy()
        )


SAVERS = {
    "tabs.tsv": lambda frame, path: frame.to_csv(path, sep="\t", index=False),
    "german.csv": lambda frame, path: frame.to_csv(
        path, sep=";", decimal=",", index=False, date_format="%d.%m.%Y %H:%M"
    ),
    "american.csv": lambda frame, path: frame[::-1].to_csv(path, index=False, date_format="%m/%d/%Y %I:%M %p"),
    "excel.csv": lambda frame, path: frame.rename(columns=str.upper).to_csv(
        path, index=False, encoding="utf-8-sig", lineterminator="\r\n"
    ),
    "titled.csv": lambda frame, path: path.write_text(
        "Plant 4\n\n" + frame.to_csv(index=False).replace("\n", "\n,,\n", 3) + "\n\n"
    ),
    "indexed.csv": lambda frame, path: frame.to_csv(path),
    "headless.csv": lambda frame, path: frame.to_csv(path, index=False, header=False),
    "newest-first.csv": lambda frame, path: frame[::-1].to_csv(path, index=False),
    "a.parquet": lambda frame, path: frame.to_parquet(path),
    "a.jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True, date_format="iso"),
    "a.xlsx": lambda frame, path: frame.to_excel(path, index=False, startrow=2),
}


@pytest.mark.parametrize("name", SAVERS)
def test_every_file_format_gives_the_same_samples(tmp_path, frame, name):
    model = save_forecaster(tmp_path)
    frame.to_csv(tmp_path / "clean.csv", index=False)
    SAVERS[name](frame, tmp_path / name)
    assert get_sample_ids(collect_study(model, tmp_path / "clean.csv")) == get_sample_ids(
        collect_study(model, tmp_path / name)
    )


def test_a_bad_first_row_is_not_taken_for_a_header(tmp_path, frame):
    (tmp_path / "a.csv").write_text(frame.astype(object).replace({frame.load[0]: "#DIV/0!"}).to_csv(index=False))
    with pytest.raises(calibwb.InputError, match="#DIV/0!"):
        collect_study(save_forecaster(tmp_path), tmp_path / "a.csv")


def test_long_tables_equal_wide_ones(tmp_path, frame):
    model = save_forecaster(tmp_path)
    frame.to_csv(tmp_path / "wide.csv", index=False)
    frame.melt("date", var_name="sensor").sample(frac=1, random_state=0).to_csv(tmp_path / "long.csv", index=False)
    assert get_sample_ids(collect_study(model, tmp_path / "wide.csv", columns="heat,load")) == get_sample_ids(
        collect_study(model, tmp_path / "long.csv", id_column="sensor")
    )
    assert collect_study(model, tmp_path / "long.csv").manifest.preprocessing["series"] == "2, by sensor"
    frame.melt("date").drop(columns="variable").to_csv(tmp_path / "long.csv", index=False)
    with pytest.raises(calibwb.InputError, match="`id_column`"):
        collect_study(model, tmp_path / "long.csv")


def test_gaps_get_the_windows_mean_and_a_mask(tmp_path, frame):
    frame.loc[::7, "heat"] = np.nan
    frame.drop(index=range(5, 400, 50)).to_csv(tmp_path / "a.csv", index=False, na_rep="NA")
    frame.loc[5::50, ["load", "heat"]] = np.nan
    study = collect_study(save_forecaster(tmp_path, 2, mask=True), tmp_path / "a.csv")
    for entry, sample in zip(study.calibration.entries, study.calibration, strict=True):
        rows = frame[["load", "heat"]][entry.time :][:24]
        assert np.array_equal(sample["observed"][0], rows.notna())
        assert sample["x"][0] == pytest.approx(rows.fillna(rows.mean()).to_numpy(), abs=1e-4)


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (20, {}, "20 rows.*longer series"),
        (400, {"columns": "laod"}, "'laod'.*load"),
        (400, {"layout": "1,8,64"}, "512 values.*24"),
    ],
)
def test_refusal_writes_no_files(tmp_path, frame, rows, options, message):
    frame[:rows].to_csv(tmp_path / "a.csv", index=False)
    with pytest.raises(calibwb.InputError, match=message):
        collect_study(save_forecaster(tmp_path), tmp_path / "a.csv", **options)
    assert sorted(file.name for file in tmp_path.iterdir()) == ["a.csv", "model.onnx"]


def test_overlapping_evaluation_data_is_refused(tmp_path, frame):
    frame.to_csv(tmp_path / "a.csv", index=False)
    frame[200:].to_csv(tmp_path / "b.csv", index=False)
    with pytest.raises(calibwb.InputError, match="not held out"):
        collect_study(save_forecaster(tmp_path), tmp_path / "a.csv", eval_data=tmp_path / "b.csv")


def test_a_forecaster_that_is_worse_than_naive_is_an_error(tmp_path, frame):
    frame.to_csv(tmp_path / "a.csv", index=False)
    net = ModelBuilder()
    model = net.save(tmp_path, net.dense(net.input((1, 24)), 24, 6))
    assert "fp32-worse-than-naive" in get_finding_codes(collect_study(model, tmp_path / "a.csv").manifest)
    assert "fp32-worse-than-naive" not in get_finding_codes(
        collect_study(save_forecaster(tmp_path), tmp_path / "a.csv").manifest
    )


@pytest.mark.parametrize("header", [True, False])
def test_a_table_with_a_label_column(tmp_path, header):
    net = ModelBuilder()
    values = np.random.default_rng(0).normal(size=(100, 4)).round(4)
    pd.DataFrame({"Label": values.argmax(axis=1), **dict(zip("abcd", values.T, strict=True))}).to_csv(
        tmp_path / "a.csv", index=False, header=header
    )
    study = collect_study(
        net.save(tmp_path, net.MatMul(net.input(("n", 4)), np.eye(4))), tmp_path / "a.csv", sampling="stratified"
    )
    batch = study.calibration.load(range(40))
    assert batch.inputs["x"][:, 0].argmax(axis=1).tolist() == batch.truths
    assert np.bincount(np.int64(batch.truths)).tolist() == [10] * 4


@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".parquet", ".xlsx"])
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    edits=st.lists(
        st.tuples(
            st.floats(0, 1) | st.floats(0, 0.01),
            st.integers(0, 40),
            st.binary(max_size=4) | st.sampled_from([b",", b";", b'"', b"\n", b"\t", b"1e999", b"-"]),
        ),
        min_size=1,
        max_size=5,
    )
)
def test_damaged_files_are_read_or_refused(tmp_path, frame, suffix, edits):
    path = tmp_path / f"a{suffix}"
    SAVERS.get(path.name, SAVERS["indexed.csv"])(frame[:90], path)
    content = bytearray(path.read_bytes())
    for position, length, replacement in edits:
        content[int(position * len(content)) : int(position * len(content)) + length] = replacement
    path.write_bytes(content)
    try:
        assert all(
            np.isfinite(sample["x"]).all()
            for sample in collect_study(save_forecaster(tmp_path), path, samples=4, holdout=2).calibration
        )
    except calibwb.InputError as error:
        assert "\n" not in str(error)
