"""The Sign-off page in Chromium: a verdict or a decision is never shown as standing after its files have changed."""

import json

import pytest
from browser import click_button, expect, select_option, wait_for_job, wait_until_idle

import calibwb
from calibwb.approval.approval_log import read_decisions


@pytest.fixture
def signed_study(small_study):
    calibwb.signoff(small_study)
    return small_study


def list_decisions(study):
    return [(item.decision, item.name, item.note) for item in read_decisions(study / "approvals.jsonl")]


def fill_decision(page, name="Reviewer", note="For the pilot."):
    page.get_by_label("Your name").fill(name)
    page.get_by_label("Note").fill(note)


def get_standing_cells(page):
    return page.get_by_role("table").locator("td:nth-child(4)")


def switch_run(study):
    calibwb.runs(study, use="float-head")


def edit_report(study):
    with (study / "review" / "report.html").open("a") as file:
        file.write("<!-- edited -->")


def edit_policy(study):
    (study.parent / "policy.toml").write_text("min_centred_db = 11\n")


@pytest.mark.parametrize("change", [switch_run, edit_report, edit_policy])
def test_approval_does_not_stand_after_a_change(small_study, open_dashboard, change):
    policy = small_study.parent / "policy.toml"
    policy.write_text("min_centred_db = 10\n")
    calibwb.signoff(small_study, policy=policy)
    calibwb.decide(small_study, "approved", "Reviewer", "For the pilot.")
    page = open_dashboard(small_study, "sign-off", run="minmax")
    expect(get_standing_cells(page)).to_have_text(["yes"])
    expect(page.get_by_role("button", name="report.html")).to_be_visible()
    change(small_study)
    assert not calibwb.verify(small_study).intact
    page.reload()
    expect(page.get_by_text("The decision by Reviewer no longer stands")).to_be_visible()
    wait_until_idle(page)
    expect(get_standing_cells(page)).not_to_have_text(["yes"])
    expect(page.get_by_role("button", name="report.html")).to_have_count(0)
    expect(page.get_by_role("button", name="Approve")).to_be_disabled()


def test_new_report_after_a_stale_approval_can_be_downloaded_and_decided(signed_study, open_dashboard):
    calibwb.decide(signed_study, "approved", "Reviewer", "For the pilot.")
    switch_run(signed_study)
    page = open_dashboard(signed_study, "sign-off")
    click_button(page, "Evaluate this run")
    wait_for_job(page, "Sign-off")
    expect(page.get_by_text("The decision by Reviewer is stale")).to_be_visible()
    expect(page.get_by_text("no longer matches")).to_have_count(0)
    expect(page.get_by_role("button", name="report.html")).to_be_visible()
    expect(page.get_by_role("button", name="Approve")).to_be_enabled()


def test_enter_does_not_decide_and_a_double_click_decides_once(signed_study, open_dashboard):
    page = open_dashboard(signed_study, "sign-off")
    fill_decision(page)
    for label in ("Your name", "Note"):
        page.get_by_label(label).press("Enter")
        wait_until_idle(page)
    assert not list_decisions(signed_study)
    page.get_by_role("button", name="Approve").dblclick(delay=40)
    expect(page.get_by_text("Approved by Reviewer")).to_be_visible()
    # The previous form stays in the page until the script has ended.
    expect(page.get_by_label("Note").last).to_have_value("")
    expect(page.get_by_label("Note")).to_have_count(1)
    wait_until_idle(page)
    assert list_decisions(signed_study) == [("approved", "Reviewer", "For the pilot.")]

    fill_decision(page, "Second reviewer", "Too slow.")
    click_button(page, "Reject")
    expect(get_standing_cells(page)).to_have_text(["superseded", "yes"])


def test_rejection_goes_to_the_selected_run(signed_study, open_dashboard):
    calibwb.signoff(signed_study, run="float-head")
    calibwb.signoff(signed_study)
    page = open_dashboard(signed_study, "sign-off")
    select_option(page, "Run", "float-head")
    expect(page.get_by_role("button", name="Approve")).to_be_disabled()
    fill_decision(page)
    click_button(page, "Reject")
    expect(page.get_by_text("Rejected by Reviewer")).to_be_visible()
    assert [item.decision for item in calibwb.verify(signed_study, run="float-head").decisions] == ["rejected"]
    assert not calibwb.verify(signed_study).decisions


def test_errors_are_in_view_and_keep_the_note(signed_study, open_dashboard):
    page = open_dashboard(signed_study, "sign-off")
    fill_decision(page, name=" ")
    click_button(page, "Approve")
    expect(page.get_by_text("needs the reviewer's name")).to_be_in_viewport()
    expect(page.get_by_label("Note")).to_have_value("For the pilot.")

    policy = signed_study.parent / "policy.toml"
    policy.write_text("min_centred_db = 10\n")
    calibwb.signoff(signed_study, policy=policy)
    fill_decision(page)
    click_button(page, "Approve")
    expect(page.get_by_text("The report was replaced while you read it")).to_be_in_viewport()
    expect(page.get_by_label("Note")).to_have_value("For the pilot.")
    assert not list_decisions(signed_study)


def test_evaluating_again_keeps_evidence_and_compiled_file(small_study, open_dashboard):
    artifact = calibwb.compile(small_study).artifact
    calibwb.signoff(small_study, evidence="toolchain", compiled=artifact)
    page = open_dashboard(small_study, "sign-off")
    page.get_by_text("Write the report").click()
    click_button(page, "Evaluate this run")
    wait_for_job(page, "Sign-off")
    report = json.loads((small_study / "review" / "report.json").read_text())
    assert (report["evidence"], report["compiled_file"]) == ("toolchain", artifact)


def test_run_without_a_report_is_offered_the_policy_of_the_study(small_study, open_dashboard, tmp_path):
    policy = tmp_path / "policy.toml"
    policy.write_text("min_centred_db = 90.0\n")
    calibwb.signoff(small_study, policy=policy)
    calibwb.runs(small_study, use="float-head")
    expect(open_dashboard(small_study, "sign-off").get_by_label("Policy file")).to_have_value(str(policy))
