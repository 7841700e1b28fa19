"""Overview and Check never show a result that the study's files no longer give."""

import numpy as np
import pytest
from browser import expect, open_page, select_option
from builders import IMAGE, ModelBuilder, collect_study, generate_normal_samples

import calibwb
from calibwb.study.storage import Study
from calibwb.ui.views.before_after import compute_layer_errors


def test_verdict_and_approval_follow_the_files(open_dashboard, small_study, tmp_path):
    (tmp_path / "policy.toml").write_text("max_metric_loss = 50\nmin_samples = 4\n")
    calibwb.signoff(small_study, policy=tmp_path / "policy.toml")
    calibwb.decide(small_study, "approved", "Reviewer")
    page = open_dashboard(small_study, run="minmax")
    expect(page.get_by_text("Pass, by the latest report's policy")).to_be_visible()
    expect(page.get_by_text("Approved by Reviewer")).to_be_visible()

    (small_study / "compiler" / "compile.py").write_text("print('another model')\n")
    page.reload()
    expect(page.get_by_text("Fail, by the latest report's policy")).to_be_visible()
    expect(page.get_by_text("compiler-changed at")).to_be_visible()
    expect(page.get_by_text("The decision by Reviewer no longer stands")).to_be_visible()

    calibwb.runs(small_study, use="float-head")
    page.reload()
    expect(page.get_by_text("The study no longer matches this report")).to_be_visible()
    expect(page.get_by_text("Approved by Reviewer")).to_have_count(0)


def test_failure_of_the_fp32_model_is_explained_and_tuning_is_not_advised(open_dashboard, tmp_path):
    net = ModelBuilder()
    weight = net.weight(16, 4)
    model = net.save(tmp_path, net.MatMul(net.input((1, 16)), weight))
    samples = generate_normal_samples(1, 16, count=300)
    np.save(tmp_path / "labels.npy", (samples @ weight).argmax(-1).ravel())
    # The preprocessing is wrong: the features are in another order.
    shuffled = np.random.default_rng(0).permuted(samples, axis=-1)
    study = collect_study(model, shuffled, labels=tmp_path / "labels.npy", task="classification", samples=100)
    calibwb.analyze(study)
    page = open_dashboard(study)
    expect(page.get_by_test_id("stAlert").first).to_contain_text("Fail")
    expect(page.get_by_test_id("stAlert").first).to_contain_text("preprocessing")
    expect(page.get_by_text("Tuning cannot help")).to_be_in_viewport()
    expect(page.get_by_role("link", name="Tune")).to_have_count(0)


def test_before_and_after(open_dashboard, small_study):
    before, after = (Study(small_study).load_run(name).record for name in ("minmax", "float-head"))
    page = open_dashboard(small_study)
    expect(page.get_by_text("Before and after")).to_have_count(0)
    select_option(page, "Run", "float-head")
    gain_db = after.outputs[0].sqnr_db - before.outputs[0].sqnr_db
    expect(page.get_by_text(f"'float-head' against 'minmax': {gain_db:+.1f} dB")).to_be_visible()
    totals = compute_layer_errors(before, after).sum()
    assert (totals.Before, -10 * np.log10(totals.After)) == pytest.approx((1, gain_db), abs=0.01)
    page = open_dashboard(small_study, run="float-head", before="deleted")
    expect(page.get_by_text("No run is called 'deleted'")).to_be_visible()


def test_check_follows_the_target_and_the_model_file(open_dashboard, tmp_path):
    net = ModelBuilder()
    model = net.save(tmp_path, net.conv(net.Atan(net.conv(net.input(IMAGE)))))
    study = collect_study(model, generate_normal_samples(*IMAGE))
    page = open_dashboard(study, "check")
    all_clear = page.get_by_text("The model violates no known rule")
    expect(all_clear).to_be_visible()

    collect_study(model, generate_normal_samples(*IMAGE), target="rknn", overwrite=True)
    open_page(page, "Data")
    open_page(page, "Check")
    expect(page.get_by_test_id("stAlert").filter(has_text="Atan")).to_be_visible()
    expect(all_clear).to_have_count(0)

    (study / "compiler" / "model.onnx").write_text("damaged")
    page.reload()
    expect(page.get_by_text("Check failed")).to_be_visible()
    expect(page.get_by_text("FLOPs per sample")).to_have_count(0)
