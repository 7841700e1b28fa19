"""The Evaluate and Sweep pages."""

import numpy as np
from browser import click_button, expect, open_page, wait_for_job, wait_until_idle
from builders import IMAGE, ModelBuilder, collect_study, generate_normal_samples

import calibwb
from calibwb.study.storage import Study
from calibwb.workflows.sweep_results import load_sweep


def test_evaluation_reports_drift_and_is_marked_when_the_run_changes(open_dashboard, small_study, tmp_path):
    samples = generate_normal_samples(*IMAGE, count=32, seed=9)
    np.savez(tmp_path / "same.npz", x=samples)
    np.savez(tmp_path / "scaled.npz", x=10 * samples)
    calibwb.evaluate(small_study, tmp_path / "same.npz")
    page = open_dashboard(small_study, "evaluate")
    main = page.get_by_test_id("stMainBlockContainer")
    expect(main.get_by_text("Recalibration is not indicated")).to_be_visible()
    page.get_by_label("New data", exact=True).fill(f" {tmp_path / 'scaled.npz'} ")
    page.get_by_role("button", name="Evaluate", exact=True).click()
    wait_for_job(page, "Evaluation")
    expect(main.get_by_text("on 32 new samples. Recalibrate.")).to_be_visible()
    expect(main.get_by_role("heading", name="History")).to_be_visible()

    calibwb.runs(small_study, use="float-head")
    page.reload()
    expect(main.get_by_text("This evaluation is not of the current run")).to_be_visible()
    open_dashboard(small_study, "evaluate", evaluation="7")
    expect(main.get_by_text("No evaluation is called '7'")).to_be_visible()


def test_sweep_compares_targets_until_the_samples_change(open_dashboard, tmp_path):
    net = ModelBuilder()
    model = net.save(tmp_path, net.dense(net.input((1, 16))))
    study = collect_study(model, generate_normal_samples(1, 16))
    page = open_dashboard(study, "sweep")
    page.get_by_role("combobox", name="Targets").fill("rknn")
    page.get_by_role("option", name="rknn", exact=True).click()
    page.keyboard.press("Escape")
    page.get_by_text("fast", exact=True).click()
    page.get_by_role("textbox", name="Time limit").fill("soon")
    click_button(page, "Start the sweep")
    wait_for_job(page, "Sweep", "failed")
    page.get_by_role("textbox", name="Time limit").fill("5m")
    click_button(page, "Start the sweep")
    expect(page.get_by_text("Sweep failed")).to_have_count(0)
    wait_for_job(page, "Sweep")
    ort, rknn = load_sweep(Study(study)).targets
    expect(page.get_by_test_id("stVegaLiteChart")).to_contain_text(f"{ort.outputs[0].centred_db:.1f} dB")
    page.get_by_text(f"rknn: {rknn.verdict} ·").click()
    page.get_by_role("link", name="Open the study for rknn").click()
    expect(page.get_by_test_id("stMetric").first).to_contain_text(f"{rknn.outputs[0].centred_db:.1f} dB")

    (tmp_path / "policy.toml").write_text("min_centred_db = 90.0\n")
    expect(open_dashboard(study, "sweep").get_by_text("These verdicts are by another policy")).to_have_count(0)
    calibwb.analyze(study)
    calibwb.signoff(study, policy=tmp_path / "policy.toml")
    expect(open_dashboard(study, "sweep").get_by_text("These verdicts are by another policy")).to_be_visible()

    collect_study(model, generate_normal_samples(1, 16, seed=2), overwrite=True)
    open_dashboard(study, "sweep")
    expect(page.get_by_test_id("stVegaLiteChart")).to_have_count(0)


def test_remembered_labels_are_visible_after_a_page_change(open_dashboard, small_study):
    page = open_dashboard(small_study, "evaluate")
    for title in ("Evaluate", "Start"):
        open_page(page, title)
        page.get_by_text("Labels, columns, ").click()
        labels = page.get_by_role("textbox", name="Labels", exact=True)
        labels.fill("march.npy")
        labels.press("Enter")
        wait_until_idle(page)
        open_page(page, "Data")
        open_page(page, title)
        expect(labels).to_be_visible()
        expect(labels).to_have_value("march.npy")
