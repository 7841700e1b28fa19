"""Links, reloads and the browser's history."""

from browser import click_button, expect, open_page, select_option, wait_for_job, wait_until_idle
from builders import IMAGE, collect_study, generate_normal_samples, save_two_conv_model


def expect_location(page, title, run):
    expect(page.get_by_role("heading", name=title, level=1)).to_be_visible()
    expect(page.get_by_role("combobox", name="Run", exact=True)).to_have_value(run)
    wait_until_idle(page)


def test_back_and_forward_take_one_step_each(open_dashboard, small_study):
    page = open_dashboard(small_study, "data")
    select_option(page, "Run", "float-head")
    open_page(page, "Overview")
    open_page(page, "What if")
    locations = [("Data", "minmax"), ("Data", "float-head"), ("Overview", "float-head"), ("What if", "float-head")]
    for location in reversed(locations[:-1]):
        page.go_back()
        expect_location(page, *location)
    for location in locations[1:]:
        page.go_forward()
        expect_location(page, *location)


def test_link_to_unknown_run_shows_no_other_run(open_dashboard, small_study):
    page = open_dashboard(small_study, run="deleted")
    expect(page.get_by_text("No run is called 'deleted'. Choose from: minmax, float-head.")).to_be_visible()
    expect(page.get_by_test_id("stMetric")).to_have_count(0)
    click_button(page, "Show the current run")
    expect_location(page, "Overview", "minmax")


def test_link_to_unknown_study_opens_start_with_the_error(open_dashboard, tmp_path):
    page = open_dashboard(tmp_path / "absent", "layers")
    expect(page.get_by_text("absent is not a study")).to_be_in_viewport()
    expect(page.get_by_role("heading", name="Start", level=1)).to_be_visible()


def test_study_without_runs_offers_analysis(open_dashboard, tmp_path):
    page = open_dashboard(collect_study(save_two_conv_model(tmp_path), generate_normal_samples(*IMAGE)))
    click_button(page, "Analyze")
    wait_for_job(page, "Analysis")
    expect(page.get_by_text("Where the error comes from")).to_be_visible()


def test_back_restores_the_layer_and_an_unknown_layer_is_reported(open_dashboard, small_study):
    page = open_dashboard(small_study, "layers", layer="stem")
    page.get_by_role("button", name="body.block.0").first.click()
    expect(page.get_by_role("heading", name="body.block.0")).to_be_visible()
    wait_until_idle(page)
    page.go_back()
    expect(page.get_by_role("heading", name="stem", exact=True)).to_be_visible()
    for path in ("layers", "graph"):
        open_dashboard(small_study, path, layer="deleted")
        expect(page.get_by_text("No layer is called 'deleted'")).to_be_in_viewport()
        expect(page.get_by_text("Values clipped")).to_have_count(0)
