"""Tables with one sample a row: column roles, class numbering, totals rows, sheets and malformed files."""

import json
import unicodedata
from contextlib import suppress

import numpy as np
import openpyxl
import pandas as pd
import pytest
from builders import ModelBuilder
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from table_builders import load_inputs, load_truths, open_source, save_csv

from calibwb import InputError
from calibwb.collectors.dataset import InvalidSampleError
from calibwb.collectors.labels.ground_truth import ClassIndex
from calibwb.collectors.labels.label_tables import read_label_table

WEIGHTS = np.array([[1.0], [2.0], [-1.0]])
CLASS_NAMES = np.array(["ant", "bee", "café"])


def save_dense_model(directory, weights):
    net = ModelBuilder()
    return net.save(directory, net.MatMul(net.input((1, len(weights))), weights))


@pytest.fixture
def features():
    rng = np.random.default_rng(0)
    values = rng.normal(size=(60, 2)).round(3)
    return pd.DataFrame({"doors": rng.integers(0, 3, 60), "age": values[:, 0], "mass": values[:, 1]})


@pytest.mark.parametrize("index", range(4))
def test_unnamed_target_is_the_column_that_the_model_predicts(tmp_path, features, index):
    table = features.copy()
    table.insert(index, "cost", (features @ WEIGHTS)[0])
    dataset = open_source(save_dense_model(tmp_path, WEIGHTS), save_csv(table, tmp_path / "a.csv")).dataset
    assert load_inputs(dataset) == pytest.approx(features.to_numpy())
    assert load_truths(dataset) == pytest.approx(table["cost"].tolist())


@pytest.mark.parametrize("spare_count", [1, 3])
def test_spare_columns_that_the_model_does_not_predict_are_refused(tmp_path, features, spare_count):
    spare = pd.DataFrame(np.random.default_rng(1).normal(size=(60, spare_count))).add_prefix("extra")
    with pytest.raises(InputError, match=r"`labels`.*`columns`"):
        open_source(save_dense_model(tmp_path, WEIGHTS), save_csv(features.join(spare), tmp_path / "a.csv"))


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("n", range(7, 67)),
        ("record", np.arange(60) ** 2),
        ("PassengerId", np.arange(60) * 37 % 101),
        ("timestamp", 1.7e9 + 60 * np.arange(60)),
    ],
)
def test_identifier_is_neither_feature_nor_label(tmp_path, features, name, values):
    table = pd.DataFrame({name: values}).join(features)
    dataset = open_source(save_dense_model(tmp_path, WEIGHTS), save_csv(table, tmp_path / "a.csv")).dataset
    assert load_inputs(dataset) == pytest.approx(features.to_numpy())
    assert set(load_truths(dataset)) == {None}


def test_feature_with_a_label_name_stays_a_feature(tmp_path, features):
    table = features.assign(cost=(features @ WEIGHTS)[0]).rename(columns={"doors": "class"})
    source = open_source(save_dense_model(tmp_path, WEIGHTS), save_csv(table, tmp_path / "a.csv"))
    assert source.preprocessing == {"columns": "class, age, mass", "labels": "cost"}


def test_table_that_lacks_a_feature_is_not_read_as_series(tmp_path, features):
    table = features.drop(columns="doors")
    with pytest.raises(InputError, match="takes 3 values per row"):
        open_source(save_dense_model(tmp_path, WEIGHTS), save_csv(table, tmp_path / "a.csv"))


def test_table_that_awaits_one_hot_encoding_is_not_read_as_series(tmp_path, features):
    path = save_csv(pd.concat([features.assign(color=["red", "blue"] * 30)] * 3), tmp_path / "a.csv")
    with pytest.raises(InputError, match="takes 30 values per row"):
        open_source(save_dense_model(tmp_path, np.ones((30, 1))), path)


def test_several_targets(tmp_path, features):
    weights = np.c_[WEIGHTS, WEIGHTS[::-1]]
    targets = (features @ weights).add_prefix("out")
    path = save_csv(features.join(targets), tmp_path / "a.csv")
    model = save_dense_model(tmp_path, weights)
    assert load_truths(open_source(model, path).dataset) == pytest.approx(targets.to_numpy())
    assert load_truths(open_source(model, path, labels="out1,out0").dataset) == pytest.approx(
        targets.to_numpy()[:, ::-1]
    )


def test_eval_data_uses_the_columns_and_classes_of_data(tmp_path, features):
    indices = features.to_numpy().argmax(axis=1)
    data = features.assign(species=CLASS_NAMES[indices])
    spellings = np.array(["", " BEE.", unicodedata.normalize("NFD", "Café")])
    evaluation = features.assign(species=spellings[indices])[indices > 0].iloc[:, ::-1].rename(columns=str.upper)
    paths = save_csv(data, tmp_path / "a.csv"), save_csv(evaluation, tmp_path / "b.csv")
    model = save_dense_model(tmp_path, np.eye(3))
    holdout = open_source(model, *paths).holdout
    assert load_inputs(holdout) == pytest.approx(features[indices > 0].to_numpy())
    assert load_truths(holdout) == indices[indices > 0].tolist()
    save_csv(evaluation.rename(columns={"AGE": "years"}), paths[1])
    with pytest.raises(InputError, match=r"lacks the column.*age"):
        open_source(model, *paths)


def test_missing_class_needs_the_class_list(tmp_path, features):
    path = save_csv(features.assign(label=["ant", "café"] * 30), tmp_path / "a.csv")
    model = save_dense_model(tmp_path, np.eye(3))
    with pytest.raises(InputError, match=r"2 class names.*`classes`"):
        open_source(model, path)
    assert load_truths(open_source(model, path, classes="café,bee,ant").dataset) == [2, 0] * 30


@pytest.mark.parametrize(
    ("labels", "class_count", "expected"),
    [
        (["C", "C++", "c.", "C#"], 3, [0, 2, 0, 1]),
        (["<=50K", ">50K.", ">50K"], 2, [0, 1, 1]),
        (["sea_lion", "Sea lion", "'seal'", "seal\u200b"], 2, [0, 0, 1, 1]),
        (["-1", "1", "1.0"], 2, [0, 1, 1]),
        (["2", "10", "1"], 3, [1, 2, 0]),
        (["2", "0"], 3, [2, 0]),
        (["True", "TRUE"], 2, [1, 1]),
        (["None", "mild", "severe"], 3, [1, 0, 2]),
        (["NA", "mild", "severe"], 2, [np.nan, 0, 1]),
    ],
)
def test_class_numbering(labels, class_count, expected):
    np.testing.assert_array_equal(ClassIndex.from_labels(labels, "", class_count).encode(labels, ""), expected)


def test_listed_classes_may_differ_only_in_case():
    assert ClassIndex.from_labels([], "", 3, ["a", "A", "b"]).encode(["A", "a", "B"], "").tolist() == [1, 0, 2]


@pytest.mark.parametrize("suffix", [".parquet", ".jsonl", ".json"])
def test_feature_vector_column(tmp_path, features, suffix):
    table = pd.DataFrame({"vector": features.to_numpy().tolist(), "label": features["doors"], "weight": 0.5})
    path = tmp_path / f"a{suffix}"
    if suffix == ".parquet":
        table.to_parquet(path)
    else:
        table.to_json(path, orient="records", lines=suffix == ".jsonl", indent=2 if suffix == ".json" else 0)
    dataset = open_source(save_dense_model(tmp_path, np.eye(3)), path).dataset
    assert load_inputs(dataset) == pytest.approx(features.to_numpy())
    assert load_truths(dataset) == features["doors"].tolist()


def test_boolean_feature(tmp_path, features):
    table = features.assign(doors=features["doors"] > 0)
    dataset = open_source(save_dense_model(tmp_path, WEIGHTS), save_csv(table, tmp_path / "a.csv")).dataset
    assert load_inputs(dataset) == pytest.approx(table.to_numpy(float))


def test_transform_gets_rows_without_their_label(tmp_path, features):
    path = save_csv(features.assign(label=features["doors"]), tmp_path / "a.csv")
    dataset = open_source(save_dense_model(tmp_path, np.eye(3)), path, transform=lambda row: list(row.values())).dataset
    assert load_inputs(dataset) == pytest.approx(features.to_numpy())
    assert load_truths(dataset) == features["doors"].tolist()


@pytest.mark.parametrize(
    ("keys", "footers"),
    [
        (range(60), ["Total"]),
        (range(60), [None]),
        ([f"car{index}" for index in range(60)], ["Grand total:", "Average"]),
    ],
)
@pytest.mark.parametrize("suffix", [".csv", ".xlsx", ".jsonl"])
def test_totals_rows_are_no_samples(tmp_path, features, keys, footers, suffix):
    rows = [{"id": key} | row for key, row in zip(keys, features.to_dict("records"), strict=True)]
    table = pd.DataFrame(rows + [{"id": word} | features.sum().round(3).to_dict() for word in footers], dtype=object)
    path = tmp_path / f"a{suffix}"
    if suffix == ".jsonl":
        table.to_json(path, orient="records", lines=True)
    else:
        (table.to_csv if suffix == ".csv" else table.to_excel)(path, index=False)
    source = open_source(save_dense_model(tmp_path, WEIGHTS), path)
    assert load_inputs(source.dataset) == pytest.approx(features.to_numpy())
    assert [item.code for item in source.findings] == ["rows-totals"]


def save_workbook(path, sheets):
    workbook = openpyxl.Workbook(write_only=True)
    for name, frame in sheets.items():
        sheet = workbook.create_sheet(name)
        for row in [list(frame), *frame.to_numpy().tolist()]:
            sheet.append(row)
    workbook.save(path)
    return path


def test_the_sheet_that_fits_the_model_is_read(tmp_path, features):
    model = save_dense_model(tmp_path, WEIGHTS)
    sheets = {"Notes": pd.DataFrame({"note": ["checked"] * 200}), "Train": features[:40]}
    assert open_source(model, save_workbook(tmp_path / "a.xlsx", sheets)).dataset.count == 40
    path = save_workbook(tmp_path / "a.xlsx", sheets | {"Test": features[40:]})
    with pytest.raises(InputError, match=r"Train, Test.*`sheet`"):
        open_source(model, path)
    source = open_source(model, path, path, sheet="train")
    assert (source.dataset.count, source.holdout.count) == (40, 20)


@pytest.mark.parametrize(
    "text",
    [
        "id,kind\n2,bee\n10,ant\n",
        "2.png,bee\n010.png,ant\n",
        "size,path,label\n7,set\\2.PNG,bee\n8,010,ant\n",
        "ant\nbee\n",
    ],
)
def test_label_table_is_matched_to_files(tmp_path, text):
    (tmp_path / "labels.csv").write_text(text)
    files = [tmp_path / "set" / "010.png", tmp_path / "set" / "2.png"]
    assert read_label_table(tmp_path / "labels.csv", 2, files, tmp_path) == ["ant", "bee"]


JSON_VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.sampled_from(["NaN", "2024-01-01", "1-2", "Total", ""]),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.just("key"), inner),
    max_leaves=8,
)
JSON_KEYS = st.sampled_from(["id", "date", "target", "label", "x", "a", "b", "c", "start", "step"])


@pytest.mark.parametrize("shape", [(1, 3), (1, 4, 1)])
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(rows=st.lists(st.dictionaries(JSON_KEYS, JSON_VALUES, max_size=5) | JSON_VALUES, min_size=1, max_size=3))
def test_any_json_lines_are_read_or_refused(tmp_path, shape, rows):
    net = ModelBuilder()
    model = net.save(tmp_path, net.dense(net.Flatten(net.input(shape)), shape[1], 2))
    (tmp_path / "a.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows) * 15)
    try:
        dataset = open_source(model, tmp_path / "a.jsonl").dataset
        with suppress(InvalidSampleError):
            assert dataset.load(0).inputs["x"].shape == shape
    except InputError as error:
        assert "a.jsonl" in str(error)
