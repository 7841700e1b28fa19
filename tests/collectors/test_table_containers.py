"""Tables in DataFrames, shards, list cells and JSON documents, and tables of timestamps or media files."""

import gzip
import json

import numpy as np
import pandas as pd
import pytest
from builders import ModelBuilder
from PIL import Image
from scipy.io import wavfile

import calibwb
from calibwb.common.parameters import format_for_cli
from calibwb.study.storage import Study

SERIES = (np.sin(np.arange(400) / 4) + np.random.default_rng(0).normal(size=(12, 400)) / 10).astype(np.float32)
DATES = pd.date_range("2024", periods=400, freq="h")


def save_dense_model(directory, width, output_width):
    builder = ModelBuilder()
    return builder.save(directory, builder.dense(builder.input((1, width)), width, output_width))


def collect_samples(model, data, **settings):
    """Return the calibration batch, with its samples in the order of the draw."""
    defaults = {"target": "ort", "samples": 16, "holdout": 0, "overwrite": True}
    manifest = calibwb.collect(model, data, model.parent / "study", **defaults | settings)
    return Study(model.parent / "study").calibration.load(list(range(manifest.samples)))


def assert_windows_of_series(directory, data):
    batch = collect_samples(save_dense_model(directory, 32, 8), data, normalize="none")
    windows = np.lib.stride_tricks.sliding_window_view(SERIES, 32, axis=1).reshape(-1, 32)
    errors = np.abs(batch.inputs["x"] - windows).max(axis=2).min(axis=1)
    assert errors.shape == (16,) and errors.max() < 1e-5


def create_wide_frame():
    return pd.DataFrame(SERIES.T, DATES, [f"sensor {letter}" for letter in "abcdefghijkl"])


@pytest.mark.parametrize(
    ("name", "times"),
    [
        ("ts", 1_700_000_000 + 3600 * np.arange(400)),
        ("observed", 1_700_000_000_000 + 500 * np.arange(400)),
        ("Time (s)", np.cumsum(np.random.default_rng(0).uniform(0.9, 1.1, 400))),
    ],
)
def test_numeric_timestamps_order_the_rows_and_are_not_a_series(tmp_path, name, times):
    frame = create_wide_frame().iloc[:, :2]
    frame.insert(0, name, times)
    frame[::-1].to_csv(tmp_path / "data.csv", index=False)
    assert_windows_of_series(tmp_path, tmp_path / "data.csv")


@pytest.mark.parametrize("width", [3, 4])
def test_time_column_is_a_feature_only_if_the_input_needs_it(tmp_path, width):
    values = np.column_stack([np.linspace(0, 1, 400), np.random.default_rng(0).normal(size=(400, 3))])
    frame = pd.DataFrame(values, columns=["t", "a", "b", "c"], dtype=np.float32)
    batch = collect_samples(save_dense_model(tmp_path, width, 1), frame)
    assert (batch.inputs["x"] == frame.to_numpy()[:, -width:]).all(axis=2).any(axis=1).all()


def test_data_frame_is_ordered_by_its_index(tmp_path):
    assert_windows_of_series(tmp_path, create_wide_frame()[::-1])


@pytest.mark.parametrize("orient", ["columns", "index", "split", "table"])
def test_pandas_json_orientations(tmp_path, orient):
    create_wide_frame()[::-1].to_json(tmp_path / "data.json", orient=orient, date_format="iso")
    assert_windows_of_series(tmp_path, tmp_path / "data.json")


@pytest.mark.parametrize("separator", [", ", " "])
def test_csv_cells_of_lists(tmp_path, separator):
    cells = [f"[{separator.join(map(str, values))}]" for values in SERIES]
    pd.DataFrame({"id": list("abcdefghijkl"), "target": cells}).to_csv(tmp_path / "data.csv", index=False)
    assert_windows_of_series(tmp_path, tmp_path / "data.csv")


def test_transform_receives_list_cells_as_text(tmp_path):
    frame = pd.DataFrame({"id": list("abcdefghijkl"), "vector": map(json.dumps, SERIES[:, :4].tolist())})
    frame.to_csv(tmp_path / "data.csv", index=False)
    model = save_dense_model(tmp_path, 4, 2)
    batch = collect_samples(model, tmp_path / "data.csv", transform=lambda row: json.loads(row["vector"]))
    assert sorted(batch.inputs["x"][:, 0, 0]) == sorted(SERIES[:, 0])


def test_gluonts_directory(tmp_path):
    (tmp_path / "train").mkdir()
    with gzip.open(tmp_path / "train" / "data.json.gz", "wt") as file:
        file.writelines(json.dumps({"start": "2024-01-01", "target": values}) + "\n" for values in SERIES.tolist())
    assert_windows_of_series(tmp_path, tmp_path / "train")


def test_shards_are_read_in_numeric_order_and_splits_are_not_merged(tmp_path):
    directory = tmp_path / "shards"
    directory.mkdir()
    (directory / "_SUCCESS").touch()
    frame = create_wide_frame().reset_index(drop=True)
    for index in range(20):
        frame[20 * index : 20 * (index + 1)].to_parquet(directory / f"train-{index}.parquet", index=False)
    assert_windows_of_series(tmp_path, directory)
    frame.to_parquet(directory / "test-0.parquet")
    with pytest.raises(calibwb.InputError, match="Give one table"):
        assert_windows_of_series(tmp_path, directory)


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_table_of_images(tmp_path, suffix):
    builder = ModelBuilder()
    features = builder.GlobalAveragePool(builder.Conv(builder.input((1, 3, 4, 4)), builder.weight(2, 3, 1, 1)))
    model = builder.save(tmp_path, builder.Flatten(features))
    paths = [tmp_path / f"{level}.png" for level in range(1, 7)]
    for path in paths:
        Image.new("RGB", (4, 4), (int(path.stem), 0, 9)).save(path)
    labels = ["dog", "cat"] * 3
    pd.DataFrame({"file": [path.name for path in paths], "label": labels}).to_csv(tmp_path / "data.csv")
    images = [{"bytes": path.read_bytes(), "path": None} for path in paths]
    pd.DataFrame({"image": images, "label": labels}).to_parquet(tmp_path / "data.parquet")
    batch = collect_samples(model, tmp_path / f"data.{suffix}", preset="raw")
    levels = batch.inputs["x"][:, 0, 0, 0, 0]
    assert sorted(levels) == [1, 2, 3, 4, 5, 6]
    assert batch.truths == list(levels % 2)


def test_table_of_wav_files_needs_one_column(tmp_path):
    for index, values in enumerate(SERIES):
        wavfile.write(tmp_path / f"{index}.wav", 8000, values)
    names = [f"{index}.wav" for index in range(12)]
    pd.DataFrame({"noisy": names, "clean": "0.wav"}).to_csv(tmp_path / "data.csv", index=False)
    model = save_dense_model(tmp_path, 400, 2)
    with pytest.raises(calibwb.InputError, match=r"noisy, clean\. With `columns`"):
        collect_samples(model, tmp_path / "data.csv")
    batch = collect_samples(model, tmp_path / "data.csv", columns="noisy")
    assert sorted(batch.inputs["x"][:, 0].tolist()) == sorted(SERIES.tolist())


def test_only_array_beside_the_labels_is_the_input(tmp_path):
    np.savez(tmp_path / "data.npz", X=SERIES[:, :4], y=SERIES[:, :1])
    batch = collect_samples(save_dense_model(tmp_path, 4, 1), tmp_path / "data.npz")
    assert sorted(batch.inputs["x"][:, 0, 0]) == sorted(SERIES[:, 0])
    assert np.array_equal(batch.inputs["x"][:, 0, :1], batch.truths)


def test_input_without_a_column_is_named(tmp_path):
    builder = ModelBuilder()
    scores = builder.dense(builder.input((1, 11)), 11, 3)
    model = builder.save(tmp_path, builder.Mul(scores, builder.input((1,), "gain")))
    with pytest.raises(calibwb.InputError, match="no column for the model's input 'gain'") as raised:
        collect_samples(model, create_wide_frame(), rows="table")
    assert "--set gain=VALUE" in format_for_cli(str(raised.value))
