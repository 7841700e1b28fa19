"""The Outputs and Data pages in Chromium, and the tables and figures of every page in a narrow window."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from browser import expect, open_page, select_option, wait_until_idle
from builders import ModelBuilder, collect_study, generate_normal_samples

import calibwb
from calibwb.metrics.scores import OutputScores
from calibwb.report.sample_plots import compute_sample_sqnr
from calibwb.study.storage import Study
from calibwb.ui.widgets import format_csv

LONG_NAME = "model.encoder.layers.11.attention.self_attention.output_projection.dense"
# The text that an ellipsis cuts, and the tables that scroll sideways.
FIND_CUT_TEXT = """() => [...document.querySelectorAll('[data-testid=stMetric] *, .static-table')]
    .filter(element => element.clientWidth && element.scrollWidth > element.clientWidth + 1)
    .map(element => element.innerText)"""


def build_classifier_study(directory, has_label_output=False):
    """Ten classes, of which a coarse range changes about half."""
    net = ModelBuilder()
    logits = net.dense(net.input((1, 16)), outputs=10, name=LONG_NAME)
    model = net.save(directory, net.ArgMax(logits, axis=1, keepdims=0) if has_label_output else logits)
    samples = (generate_normal_samples(1, 16, seed=seed) for seed in (1, 2))
    study = collect_study(model, *samples, task="classification")
    calibwb.analyze(study, name="fine")
    calibwb.analyze(study, overrides=["x=-250:250"])
    return study


def build_label_study(directory):
    return build_classifier_study(directory, has_label_output=True)


def build_wind_study(directory):
    net = ModelBuilder()
    model = net.save(directory, net.MatMul(net.input((1, 24)), net.weight(24, 8), out="=forecast"))
    pd.DataFrame({"wind (m/s)": np.sin(np.arange(2000) / 3.7)}).to_csv(directory / "weather.csv", index=False)
    calibwb.collect(model, directory / "weather.csv", directory / "study", target="ort", task="forecast", holdout=32)
    calibwb.analyze(directory / "study")
    return directory / "study"


def test_sample_selector_follows_the_run(copy_study, open_dashboard):
    study = copy_study(build_classifier_study)
    page = open_dashboard(study, "outputs", sample="3")
    for name in ("fine", "minmax"):
        select_option(page, "Run", name)
        sample_db = compute_sample_sqnr(Study(study).load_run(name))[3]
        expect(page.get_by_role("combobox", name="Sample")).to_have_value(re.compile(f"^{sample_db:.1f} dB · no. 3 "))
    page = open_dashboard(study, "outputs", sample="999")
    expect(page.get_by_text("no output of the held-out sample '999'")).to_be_visible()
    expect(page.get_by_text("The output's values in both models")).to_have_count(0)


def test_every_flip_can_be_reached(copy_study, open_dashboard):
    study = copy_study(build_classifier_study)
    classes = OutputScores(Study(study).load_run().scores).get_predicted_classes()
    flips = [f"FP32 {fp32} · INT8 {int8}" for fp32, int8 in classes if fp32 != int8]
    assert len(flips) > 12
    page = open_dashboard(study, "outputs")
    for start in range(0, len(flips), 12):
        if start:
            page.get_by_role("button", name="Next").click()
        expect(page.get_by_text(re.compile(r"^FP32\s\d"))).to_have_text(flips[start : start + 12])


def test_label_output_is_a_table_and_accuracies_are_percentages(copy_study, open_dashboard):
    study = copy_study(build_label_study)
    run = Study(study).load_run()
    fp32, int8 = OutputScores(run.scores).get_predicted_classes()[5]
    page = open_dashboard(study, "outputs", sample="5")
    expect(page.get_by_role("table").last.get_by_role("cell")).to_have_text(["FP32", str(fp32), "INT8", str(int8)])
    cells = page.get_by_role("row", name="labels equal to FP32's").get_by_role("cell")
    expect(cells).to_have_text(["labels equal to FP32's", "100.0%", f"{run.record.metrics[0].int8:.1%}"])


def test_captions_keep_a_slash_and_csv_files_hold_no_formula(copy_study, open_dashboard):
    page = open_dashboard(copy_study(build_wind_study), "data")
    expect(page.get_by_text(re.compile(r"^wind \(m/s\) from step")).first).to_be_visible()
    open_page(page, "Outputs")
    expect(page.get_by_role("combobox", name="Sample")).to_have_value(re.compile(r"wind \(m/s\)"))
    with page.expect_download() as download:
        page.get_by_role("button", name="CSV").first.click()
    assert Path(download.value.path()).read_text().splitlines()[1].startswith("'=forecast,")


def test_csv_headers_hold_no_formula():
    assert format_csv(pd.DataFrame({"=1+1": ["@a"], " +cmd": [1]})).splitlines() == ["'=1+1,' +cmd", "'@a,1"]


@pytest.mark.parametrize("build_study", [build_classifier_study, build_wind_study])
def test_figures_and_tables_are_whole_at_1024_pixels(copy_study, open_dashboard, page, build_study):
    study = copy_study(build_study)
    calibwb.signoff(study)
    calibwb.decide(study, "rejected", "Reviewer", LONG_NAME * 2)
    page.set_viewport_size({"width": 1024, "height": 768})
    open_dashboard(study)
    for title in ("Overview", "Data", "Layers", "Outputs", "Sign-off", "What if"):
        open_page(page, title)
        assert not page.evaluate(FIND_CUT_TEXT), title
    page.get_by_role("tab", name="Compare runs").click()
    wait_until_idle(page)
    expect(page.get_by_role("columnheader", name="Task metric")).to_be_in_viewport(ratio=1)
    assert not page.evaluate(FIND_CUT_TEXT)
    open_page(page, "Layers")
    page.get_by_test_id("stDataFrame").first.scroll_into_view_if_needed()
    # The grid is a canvas, whose accessible copy holds only the columns in view.
    headings = page.get_by_test_id("stDataFrame").first.locator("th")
    expect(headings).to_contain_text(["Share", "Isolated (dB)", "Cumulative (dB)", "Clipped", "Layer"])


def test_report_and_overview_show_whole_layer_names_and_the_report_fits_a_phone(copy_study, open_dashboard):
    study = copy_study(build_classifier_study)
    calibwb.signoff(study)
    page = open_dashboard(study)
    page.set_viewport_size({"width": 1024, "height": 768})
    label = page.get_by_test_id("stVegaLiteChart").get_by_text(LONG_NAME)
    label.scroll_into_view_if_needed()
    expect(label).to_be_in_viewport(ratio=1)
    page.set_viewport_size({"width": 360, "height": 740})
    page.goto((study / "review" / "report.html").as_uri())
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    expect(page.locator(".share").filter(has_text=LONG_NAME)).to_be_visible()
    expect(page.get_by_role("row", name="labels equal to FP32's").last).to_contain_text("100.0%")
    # A gate's name has a line of its own.
    assert min(cell.bounding_box()["width"] for cell in page.locator(".gates td:first-child").all()) > 300
