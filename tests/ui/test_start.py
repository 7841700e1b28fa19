"""The Start page: its fields, file selection, uploads, recent studies and the demo."""

import io
import shutil

import numpy as np
import pytest
from browser import click_button, expect, get_job_bar, open_page, wait_for_job, wait_until_idle
from PIL import Image

import calibwb
from calibwb.study.storage import Study
from calibwb.ui.uploads import store_uploads


def fill_fields(page, texts):
    for label, text in texts.items():
        page.get_by_label(label, exact=True).fill(str(text))


def open_dialog(page, key):
    page.locator(f".st-key-browse-{key} button").click()
    wait_until_idle(page)
    return page.get_by_role("dialog")


def test_errors_are_in_view_and_keep_the_form(open_dashboard, tmp_path):
    page = open_dashboard(path="start")
    page.set_viewport_size({"width": 1024, "height": 500})
    cases = [
        ({"Model": "  "}, "Collect and analyze", "The field 'Model' is empty"),
        ({"Model": "model.onnx"}, "Collect and analyze", "The field 'Data' is empty"),
        ({"Data": "x.csv", "New study's directory": "~nobody-x/y"}, "Collect and analyze", "names no user's home"),
        ({"Study directory": ""}, "Open the study", "The field 'Study directory' is empty"),
        ({"Study directory": tmp_path}, "Open the study", "is not a study"),
        ({"Study directory": "x" * 300}, "Open the study", "x" * 300),
    ]
    for texts, button, message in cases:
        fill_fields(page, texts)
        page.get_by_role("button", name=button, exact=True).click()
        expect(page.get_by_test_id("stAlert").filter(has_text=message)).to_be_in_viewport()
        wait_until_idle(page)
    expect(page.get_by_label("Model", exact=True)).to_have_value("model.onnx")
    expect(page.get_by_label("Data", exact=True)).to_have_value("x.csv")


def test_paths_are_trimmed_and_expand_the_home_directory(open_dashboard, small_study, server_directory):
    home = server_directory / "home"
    shutil.copytree(small_study.parent, home / "inputs")
    np.savez(home / "held.npz", x=np.random.default_rng(5).normal(size=(9, 1, 8, 8, 8)).astype(np.float32))
    page = open_dashboard(small_study, "start")
    fill_fields(
        page, {"Model": " ~/inputs/model.onnx ", "Data": "~/inputs/data.npz ", "New study's directory": " ~/new "}
    )
    page.get_by_text("Labels, columns, images").click()
    fill_fields(page, {"Held-out data": " ~/held.npz", "Chip": " "})
    open_page(page, "Data")
    open_page(page, "Start")
    click_button(page, "Collect and analyze")
    wait_for_job(page, "Collection")
    expect(page.get_by_text("Simulated on 9 held-out samples")).to_be_visible()
    assert Study(home / "new").list_run_names() and not list(server_directory.glob("*~*"))

    page = open_dashboard(path="start")
    main = page.get_by_test_id("stMain")
    expect(main.get_by_test_id("stPageLink").first).to_contain_text("new")
    main.get_by_test_id("stPageLink").nth(1).get_by_role("link").click()
    expect(page.get_by_test_id("stSidebar").get_by_text("study · ONNX Runtime")).to_be_visible()


def test_study_from_a_chosen_file_and_an_upload(open_dashboard, small_study, server_directory, tmp_path):
    page = open_dashboard(path="start")
    fill_fields(page, {"Model": tmp_path, "New study's directory": tmp_path / "created"})
    dialog = open_dialog(page, "collect-model")
    dialog.get_by_role("button", name=small_study.parent.name).click()
    dialog.get_by_role("button", name="model.onnx").click()
    expect(page.get_by_label("Model", exact=True)).to_have_value(str(small_study.parent / "model.onnx"))

    dialog = open_dialog(page, "collect-data")
    dialog.get_by_role("tab", name="Upload").click()
    content = (small_study.parent / "data.npz").read_bytes()
    file = {"name": "**b** <i> $(x).npz", "mimeType": "application/octet-stream", "buffer": content}
    dialog.locator("input[type=file]").set_input_files(file)
    click_button(page, "Use these files")
    expect(dialog).to_have_count(0)
    click_button(page, "Collect and analyze")
    wait_for_job(page, "Collection")
    (uploaded,) = server_directory.glob("calibwb-uploads/*/*.npz")
    assert (uploaded.name, uploaded.read_bytes()) == (file["name"], content)
    assert Study(tmp_path / "created").manifest.data == str(uploaded)


def test_uploaded_directory_keeps_its_class_directories(open_dashboard, server_directory, tmp_path):
    for name in ("cat", "dog"):
        (tmp_path / "pets" / name).mkdir(parents=True)
        Image.new("RGB", (4, 4)).save(tmp_path / "pets" / name / "0.png")
    page = open_dashboard(path="start")
    dialog = open_dialog(page, "collect-data")
    dialog.get_by_role("tab", name="Upload").click()
    dialog.get_by_text("A whole directory").click()
    dialog.locator("input[webkitdirectory]").set_input_files(tmp_path / "pets")
    click_button(page, "Use these files")
    expect(dialog).to_have_count(0)
    (uploaded,) = server_directory.glob("calibwb-uploads/*/pets")
    expect(page.get_by_label("Data", exact=True)).to_have_value(str(uploaded))
    assert sorted(str(file.relative_to(uploaded)) for file in uploaded.glob("*/*")) == ["cat/0.png", "dog/0.png"]


@pytest.mark.parametrize("name", ["../a", "a/../../b", "{absolute}", "..\\a", "", ".", "a\0b", "first/a", "x" * 300])
def test_upload_with_an_invalid_name_writes_nothing(tmp_path, name):
    files = {"first": io.BytesIO(b"1"), name.format(absolute=tmp_path / "a"): io.BytesIO(b"2")}
    with pytest.raises(calibwb.InputError):
        store_uploads(files, tmp_path / "one" / "two" / "uploads")
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_uploaded_model_is_selected_beside_its_external_data(tmp_path):
    path = store_uploads({"m.onnx.data": io.BytesIO(b"1"), "m.onnx": io.BytesIO(b"2")}, tmp_path)
    assert (path.read_bytes(), path.with_name("m.onnx.data").read_bytes()) == (b"2", b"1")


def test_interrupted_demo_finishes_across_a_reload(open_dashboard, demo_source, server_directory):
    (server_directory / "demo-study").mkdir()
    (server_directory / "demo-study" / "notes.txt").write_text("not the demo")
    study = shutil.copytree(demo_source, server_directory / "demo-study-2")
    shutil.rmtree(study / "review")
    page = open_dashboard(path="start")
    page.get_by_role("button", name="Run the demo").click()
    expect(get_job_bar(page).get_by_text("The demo")).to_be_visible()
    page.reload()
    wait_for_job(page, "The demo")
    assert calibwb.verify(study).intact
    assert [path.name for path in (server_directory / "demo-study").iterdir()] == ["notes.txt"]
