"""Series in rows, time and horizon axes, and held-out files that overlap the calibration data."""

import gzip
import json

import numpy as np
import pandas as pd
import pytest
from builders import ModelBuilder
from numpy.lib.stride_tricks import sliding_window_view
from table_builders import load_inputs, open_source, save_csv

from calibwb import InputError
from calibwb.collectors.series import overlap
from calibwb.collectors.series.column_series import TimeSeries

# Forecasts the next 5 steps of a series of period 12 from its last 24.
SEASONAL_WEIGHTS = np.eye(24)[:, 12:17]


def make_series(count, length, seed=0):
    rng = np.random.default_rng(seed)
    phases = rng.integers(0, 12, (count, 1))
    values = np.sin((np.arange(length) + phases) * np.pi / 6) + rng.normal(size=(count, length)) / 10
    return values.round(5).astype(np.float32)


def save_forecaster(directory):
    net = ModelBuilder()
    return net.save(directory, net.MatMul(net.input((1, 24)), SEASONAL_WEIGHTS))


def list_windows(series, begin_share, end_share):
    parts = (
        values[len(values) - int((1 - begin_share) * len(values) + 1e-9) : int(end_share * len(values))]
        for values in series
    )
    return np.concatenate([sliding_window_view(part, 29)[:, :24] for part in parts])


def save_gluonts(series, path):
    rows = [
        {"start": "2024-01-01", "item_id": index, "target": ["NaN", *values], "feat_static_cat": [1]}
        for index, values in enumerate(series)
    ]
    with (gzip.open if path.suffix == ".gz" else open)(path, "wt") as file:
        file.writelines(f"{json.dumps(row)}\n" for row in rows)


def save_ragged_csv(series, path, header="", prefix="H"):
    path.write_text(
        header + "".join(f"{prefix}{index},{','.join(map(str, row))}\n" for index, row in enumerate(series))
    )


def to_wide_frame(series):
    return pd.DataFrame({f"H{index}": pd.Series(values) for index, values in enumerate(series)}).T


ROW_SAVERS = {
    "chronos.parquet": lambda series, path: pd.DataFrame(
        {"id": list("abcd"), "timestamp": [list(range(len(values))) for values in series], "load": series}
    ).to_parquet(path),
    "gluonts.json": save_gluonts,
    "gluonts.jsonl.gz": save_gluonts,
    "ragged.csv": save_ragged_csv,
    "numbered.csv": lambda series, path: save_ragged_csv(series, path, prefix=""),
    "short-header.csv": lambda series, path: save_ragged_csv(series, path, "id,values\n"),
    "long-header.csv": lambda series, path: save_ragged_csv(series, path, ",".join(f"V{n}" for n in range(131)) + "\n"),
    "m4.csv": lambda series, path: to_wide_frame(series).add_prefix("V").to_csv(path, index_label="V"),
    "years.csv": lambda series, path: (
        to_wide_frame(series).rename(columns=lambda step: 1890 + step).to_csv(path, index_label="country")
    ),
    "metadata.csv": lambda series, path: (
        to_wide_frame(series).add_prefix("V").assign(weight=3).set_index("weight", append=True).to_csv(path)
    ),
    "pandas.csv": lambda series, path: to_wide_frame(series).to_csv(path),
    "m5.parquet": lambda series, path: to_wide_frame(series).add_prefix("d_").reset_index().to_parquet(path),
    "m4.xlsx": lambda series, path: to_wide_frame(series).add_prefix("V").to_excel(path, index_label="id"),
}


@pytest.mark.parametrize("name", ROW_SAVERS)
def test_one_series_a_row(tmp_path, name):
    series = [values[: 100 + 10 * index].tolist() for index, values in enumerate(make_series(4, 130))]
    ROW_SAVERS[name](series, tmp_path / name)
    source = open_source(save_forecaster(tmp_path), tmp_path / name, normalize="none")
    np.testing.assert_array_equal(load_inputs(source.dataset), list_windows(series, 0, 0.6))
    np.testing.assert_array_equal(load_inputs(source.holdout), list_windows(series, 0.7, 1))


def test_labelled_rows_longer_than_the_input_are_not_read_as_series(tmp_path):
    table = pd.DataFrame(make_series(4, 130)).add_prefix("band").assign(label=[0, 1, 2, 3])
    with pytest.raises(InputError, match="takes 24 values per row"):
        open_source(save_forecaster(tmp_path), save_csv(table, tmp_path / "a.csv"))


def test_short_series_go_whole_to_one_side(tmp_path):
    save_gluonts(make_series(9, 30).tolist(), tmp_path / "a.jsonl")
    source = open_source(save_forecaster(tmp_path), tmp_path / "a.jsonl")
    calibration, holdout = (
        {dataset.load(n).group for n in range(dataset.count)} for dataset in (source.dataset, source.holdout)
    )
    assert (len(calibration), len(holdout), calibration & holdout) == (6, 3, set())


@pytest.mark.parametrize("transposed", [False, True])
def test_orientation_without_ids_follows_autocorrelation(tmp_path, transposed):
    series = make_series(100, 100)
    np.savetxt(tmp_path / "a.csv", series.T if transposed else series, delimiter=",")
    dataset = open_source(save_forecaster(tmp_path), tmp_path / "a.csv", normalize="none").dataset
    np.testing.assert_array_equal(dataset.load(1).inputs["x"][0], series[0, 1:25])


def save_multivariate_forecaster(directory, channel_count, time_axis, weights=SEASONAL_WEIGHTS):
    net = ModelBuilder()
    if time_axis == 1:
        return net.save(directory, net.MatMul(weights.T, net.input((1, 24, channel_count))))
    return net.save(directory, net.MatMul(net.input((1, channel_count, 24)), weights))


def test_multivariate_gluonts(tmp_path):
    series = make_series(3, 100)
    (tmp_path / "a.json").write_text(json.dumps({"start": "2024-01-01", "target": series.tolist()}, indent=1))
    dataset = open_source(save_multivariate_forecaster(tmp_path, 3, 1), tmp_path / "a.json", normalize="none").dataset
    np.testing.assert_array_equal(dataset.load(2).inputs["x"][0], series.T[2:26])


@pytest.mark.parametrize("time_axis", [1, 2])
@pytest.mark.parametrize("channel_count", [5, 24, 30])
def test_time_and_horizon_axes_against_channel_axes(tmp_path, time_axis, channel_count):
    series = make_series(channel_count, 100)
    path = save_csv(pd.DataFrame(series.T).add_prefix("sensor"), tmp_path / "a.csv")
    source = open_source(save_multivariate_forecaster(tmp_path, channel_count, time_axis), path, normalize="none")
    assert (source.task.time_axis, source.task.axis, source.task.channel_axis) == (time_axis, time_axis, 3 - time_axis)
    np.testing.assert_array_equal(np.moveaxis(source.dataset.load(0).inputs["x"], time_axis, 2)[0], series[:, :24])


def test_square_input_without_evidence_needs_the_time_axis(tmp_path):
    net = ModelBuilder()
    model = net.save(tmp_path, net.Softmax(net.dense(net.Flatten(net.input((1, 8, 8))), 64, 3)))
    path = save_csv(pd.DataFrame(make_series(8, 100).T).add_prefix("sensor"), tmp_path / "a.csv")
    with pytest.raises(InputError, match="`time_axis`"):
        open_source(model, path)
    assert open_source(model, path, time_axis=-1).task.time_axis == 2


@pytest.mark.parametrize(("horizon", "quantile_count", "axis"), [(5, 9, 1), (5, 9, 2), (5, 5, 1), (5, 3, 2), (1, 9, 1)])
def test_horizon_axis_against_quantile_axis(tmp_path, horizon, quantile_count, axis):
    net = ModelBuilder()
    forecast = net.Unsqueeze(net.MatMul(net.input((1, 24)), SEASONAL_WEIGHTS[:, :horizon]), [3 - axis])
    offsets = np.expand_dims(np.linspace(-0.2, 0.2, quantile_count), axis - 1)
    path = save_csv(pd.DataFrame({"load": make_series(1, 200)[0]}), tmp_path / "a.csv")
    task = open_source(net.save(tmp_path, net.Add(forecast, offsets)), path).task
    assert (task.axis, task.span) == (axis, 24 + horizon)


def test_horizon_axis_without_evidence_is_refused(tmp_path):
    net = ModelBuilder()
    model = net.save(tmp_path, net.Reshape(net.MatMul(net.input((1, 24)), np.full((24, 20), 1 / 24)), [1, 4, 5]))
    path = save_csv(pd.DataFrame({"load": make_series(1, 200)[0]}), tmp_path / "a.csv")
    with pytest.raises(InputError, match="`horizon_axis`"):
        open_source(model, path)
    assert open_source(model, path, horizon=4).task.axis == open_source(model, path, horizon_axis=1).task.axis == 1


def test_as_many_series_as_inputs_is_refused(tmp_path):
    path = save_csv(pd.DataFrame(make_series(24, 100).T).add_prefix("sensor"), tmp_path / "a.csv")
    with pytest.raises(InputError, match="`rows='table'` or `rows='series'`"):
        open_source(save_forecaster(tmp_path), path)


def test_labels_of_a_series_are_used_or_refused(tmp_path):
    path = save_csv(pd.DataFrame(make_series(2, 100).T, columns=["price", "y"]), tmp_path / "a.csv")
    model = save_forecaster(tmp_path)
    assert open_source(model, path, labels="y").preprocessing["columns"] == "y"
    for labels in ("price", str(path)):
        with pytest.raises(InputError, match=r"`labels=.*` cannot be used"):
            open_source(model, path, labels=labels)


def test_long_table_with_two_id_columns_and_a_totals_row(tmp_path):
    series = make_series(4, 100)
    dates = pd.date_range("2024-01-01", periods=100).strftime("%Y-%m-%d")
    index = pd.MultiIndex.from_product([[1, 2], ["tea", "tin"], dates], names=["store", "item", "date"])
    table = pd.DataFrame({"sales": series.ravel()}, index).reset_index().astype(object)
    table.loc[99.5] = [1, "tea", "Subtotal", series[0].sum()]
    table.loc[len(table)] = [None, None, "Total", series.sum()]
    dataset = open_source(
        save_forecaster(tmp_path), save_csv(table.sort_index(), tmp_path / "a.csv"), normalize="none"
    ).dataset
    np.testing.assert_array_equal(load_inputs(dataset), list_windows(series, 0, 0.6))


@pytest.mark.parametrize("order", ["sensor", "t"])
def test_long_table_without_dates(tmp_path, order):
    series = make_series(2, 100)
    index = pd.MultiIndex.from_product([["a", "b"], range(100)], names=["sensor", "t"])
    table = pd.DataFrame({"load": series.ravel()}, index).reset_index().sort_values(order, kind="stable")
    dataset = open_source(save_forecaster(tmp_path), save_csv(table, tmp_path / "a.csv"), normalize="none").dataset
    np.testing.assert_array_equal(load_inputs(dataset), list_windows(series, 0, 0.6))


def test_eval_channels_are_matched_by_name(tmp_path):
    table = pd.DataFrame(make_series(3, 200).T, columns=list("abc"))
    evaluation = table[100:].assign(d=1.5)[list("cdab")].rename(columns=str.upper)
    paths = save_csv(table[:100], tmp_path / "a.csv"), save_csv(evaluation, tmp_path / "b.csv")
    holdout = open_source(save_multivariate_forecaster(tmp_path, 3, 1), *paths, normalize="none").holdout
    np.testing.assert_array_equal(holdout.load(0).inputs["x"][0], table[100:124])


@pytest.mark.parametrize("eval_start", [0, 120, 195, 199, 200])
def test_held_out_windows_begin_after_the_shared_steps(tmp_path, eval_start):
    series = make_series(2, 300)
    data = save_csv(pd.DataFrame({"a": series[0, :200], "b": series[1, :200]}), tmp_path / "a.csv")
    evaluation = save_csv(pd.DataFrame({"renamed": series[1, eval_start:]}), tmp_path / "b.csv")
    holdout = open_source(save_forecaster(tmp_path), data, evaluation, normalize="none").holdout
    np.testing.assert_array_equal(load_inputs(holdout), list_windows([series[1, 200:]], 0, 1))


def test_rounded_copy_is_recognized_by_its_dates(tmp_path):
    first, second = make_series(2, 200)
    table = pd.DataFrame({"date": pd.date_range("2024-01-01", periods=200), "load": first})
    data = save_csv(table, tmp_path / "a.csv")
    model = save_forecaster(tmp_path)
    with pytest.raises(InputError, match="not held out"):
        open_source(model, data, save_csv(table[50:], tmp_path / "b.csv", float_format="%.2f"))
    assert open_source(model, data, save_csv(table.assign(load=second), tmp_path / "b.csv")).holdout.count == 200 - 28


@pytest.mark.parametrize("max_indexed_runs", [2**21, 500])
@pytest.mark.parametrize("rate", [0.05, 2, 1000])
def test_overlap_of_count_series(monkeypatch, max_indexed_runs, rate):
    monkeypatch.setattr(overlap, "_MAX_INDEXED_RUNS", max_indexed_runs)
    values = np.random.default_rng(0).poisson(rate, (9000, 1)).astype(np.float32)
    index = overlap.OverlapIndex([TimeSeries("a", values, [0], range(6000))])
    assert sum(map(len, index.find_unshared_ranges(TimeSeries("b", values, [0], range(6000, 9000))))) > 2900
    (unshared,) = index.find_unshared_ranges(TimeSeries("b", values, [0], range(4000, 9000)))
    assert 2000 <= unshared.start < 2100
