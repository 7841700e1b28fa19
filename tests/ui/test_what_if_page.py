"""The What if page in Chromium."""

import shlex

import pytest
from browser import click_button, expect, open_page, select_option, wait_for_job, wait_until_idle
from builders import TOKENS, collect_study, generate_normal_samples
from outlier_models import save_outlier_model

import calibwb
from calibwb.study.storage import Study


def build_outlier_study(directory):
    samples = (generate_normal_samples(*TOKENS, count=128, seed=seed) for seed in (1, 2))
    study = collect_study(save_outlier_model(directory), *samples)
    calibwb.analyze(study)
    return study


def select_layer(page, name):
    page.get_by_test_id("stMultiSelect").get_by_role("combobox").click()
    page.get_by_role("option", name=f"· {name}").click()
    page.keyboard.press("Escape")
    wait_until_idle(page)


def read_decibels(page, label):
    card = page.get_by_test_id("stMetric").filter(has_text=label)
    return float(card.get_by_test_id("stMetricValue").inner_text().removesuffix("dB"))


def test_saving_never_replaces_a_run_or_changes_the_current_one(small_study, open_dashboard):
    existing = (small_study / "runs" / "float-head" / "run.json").read_bytes()
    page = open_dashboard(small_study, "what-if")
    select_layer(page, "stem")
    estimate_db = float(page.get_by_test_id("stMetricDelta").inner_text().removesuffix("dB"))
    page.get_by_label("Save as").fill("float-head")
    click_button(page, "Measure and save")
    expect(page.get_by_text("The run 'float-head' already exists")).to_be_in_viewport()
    assert (small_study / "runs" / "float-head" / "run.json").read_bytes() == existing

    page.get_by_label("Save as").fill(" wide stem ")
    click_button(page, "Measure and save")
    wait_for_job(page, "Measurement")
    expect(page.get_by_label("Save as")).to_have_value("")
    expect(page.get_by_role("button", name="Measure and save")).to_be_disabled()
    page.reload()
    expect(page.get_by_text("Measured gain")).to_be_visible()
    wait_until_idle(page)
    gain_db = calibwb.runs(small_study, diff=("minmax", "wide stem")).diff.gain_db
    assert read_decibels(page, "Estimated gain") == estimate_db
    assert read_decibels(page, "Measured gain") == round(gain_db, 1)

    select_layer(page, "head")
    click_button(page, "Measure and save")
    expect(page.get_by_text("'what-if' against 'wide stem'").first).to_be_visible()
    runs = calibwb.runs(small_study).runs
    assert {run.name: run.current for run in runs} == {
        "minmax": True,
        "float-head": False,
        "wide stem": False,
        "what-if": False,
    }


def test_remedy_of_a_renamed_study_has_the_new_path_and_keeps_its_promise(copy_study, open_dashboard):
    original = copy_study(build_outlier_study)
    study = original.rename(original.with_name("renamed study"))
    page = open_dashboard(study)
    for title in ("Overview", "Layers", "What if"):
        open_page(page, title)
        assert shlex.split(page.get_by_test_id("stCode").first.inner_text())[:3] == ["calibwb", "analyze", str(study)]
    page.get_by_role("button", name="Apply in a new run").first.click()
    wait_for_job(page, "Measurement")
    promised_db = Study(study).load_run("minmax").record.diagnoses[0].expected_gain_db
    assert read_decibels(page, "Estimated gain") == round(promised_db, 1)
    assert read_decibels(page, "Measured gain") == pytest.approx(promised_db, abs=1)


def test_tuning_uses_the_budget_and_shows_its_curve(copy_study, open_dashboard):
    study = copy_study(build_outlier_study)
    page = open_dashboard(study, "what-if")
    page.get_by_role("tab", name="Tune").click()
    page.get_by_label("Budget for int16").fill("50")
    select_option(page, "Budget unit", "more bytes moved")
    page.get_by_text("fast", exact=True).click()
    wait_until_idle(page)
    click_button(page, "Start tuning")
    wait_for_job(page, "Tuning")
    expect(page.get_by_role("combobox", name="Run", exact=True)).to_have_value("tuned")
    expect(page.get_by_text("Growth of the bytes moved").first).to_be_visible()
    assert Study(study).load_run("tuned").record.tuning.budget_unit == "bytes"
