"""The whole job in the browser, and what the dashboard must never do."""

import os
import tomllib
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pandas as pd
from browser import click_button, expect, open_page, start_dashboard, wait_for_job
from builders import IMAGE, ModelBuilder, collect_study, generate_normal_samples
from locations import ROOT

import calibwb
from calibwb.ui import server
from calibwb.ui.widgets import format_csv, format_message

MARKUP_TEXT = "=1+1 <img src=x onerror=alert(1)> ![a](http://127.0.0.1:1/a.png) **b** :red[c] $d$"


def test_workflow_from_collect_to_approval(open_dashboard, tmp_path):
    net = ModelBuilder()
    model = net.save(tmp_path, net.dense(net.Relu(net.dense(net.input((1, 16)), name="first")), name="head"))
    np.save(tmp_path / "data.npy", generate_normal_samples(1, 16))
    (tmp_path / "crash.py").write_text("import ctypes\nctypes.string_at(0)\n")
    study = tmp_path / "study"
    page = open_dashboard()
    page.get_by_label("Model", exact=True).fill(f"{tmp_path}/crash.py:make")
    page.get_by_label("Data", exact=True).fill(str(tmp_path / "data.npy"))
    page.get_by_label("New study's directory").fill(str(study))
    click_button(page, "Collect and analyze")
    expect(page.get_by_text("crashed during 'Loading the model'")).to_be_in_viewport()
    page.get_by_label("Model", exact=True).fill(str(model))
    click_button(page, "Collect and analyze")
    expect(page.get_by_text("Where the error comes from")).to_be_visible()

    open_page(page, "What if")
    page.get_by_role("tab", name="Tune").click()
    page.get_by_text("fast", exact=True).click()
    click_button(page, "Start tuning")
    wait_for_job(page, "Tuning")
    open_page(page, "Overview")
    expect(page.get_by_text("'tuned' against 'minmax'")).to_be_visible()

    open_page(page, "Sign-off")
    click_button(page, "Evaluate this run")
    wait_for_job(page, "Sign-off")
    page.get_by_label("Your name").fill("Reviewer")
    page.get_by_label("Note").fill(MARKUP_TEXT)
    click_button(page, "Approve")
    expect(page.get_by_text("Approved by Reviewer")).to_be_visible()
    with page.expect_download() as download:
        page.get_by_role("button", name="report.html").click()
    assert "Reviewer" in Path(download.value.path()).read_text()
    assert [item.note for item in calibwb.verify(study, run="tuned").decisions] == [MARKUP_TEXT]


def test_markup_in_names_and_notes_stays_text(page, tmp_path):
    net = ModelBuilder()
    study = collect_study(
        net.save(tmp_path, net.conv(net.conv(net.input(IMAGE), name=MARKUP_TEXT + "2"), name=MARKUP_TEXT)),
        generate_normal_samples(*IMAGE),
    )
    calibwb.analyze(study)
    calibwb.signoff(study)
    calibwb.decide(study, "rejected", MARKUP_TEXT, MARKUP_TEXT)
    command = ("streamlit", "run", "app.py", "--server.port={port}", "--", "{study}")
    with start_dashboard(ROOT, study, command, os.environ | {"XDG_STATE_HOME": str(tmp_path)}) as address:
        requests = []
        page.on("request", lambda request: requests.append(request.url))
        page.goto(address)
        for title in ("Overview", "Data", "Outputs", "Graph", "What if", "Sign-off", "Layers"):
            open_page(page, title)
            assert (
                not page.get_by_test_id("stMain")
                .locator("img[src='x'], img[alt='a'], .katex, a[href*='/a.png']")
                .count()
            )
        page.get_by_role("textbox", name="Search").fill("onerror")
        page.keyboard.press("Enter")
        expect(page.get_by_role("heading", name="**b**")).to_be_visible()
        assert not [url for url in requests if not url.startswith((address, "data:", "blob:"))]
        page.goto((study / "review" / "report.html").as_uri())
        assert page.inner_text("body").count(MARKUP_TEXT) >= 3 and not page.locator("img[src='x']").count()


def test_formulas_stay_text_in_csv():
    assert format_csv(pd.DataFrame({"a": ["=1+1", "@x", "-2+3", "-3.5 dB", -1]})).split("\n")[1:6] == [
        "'=1+1",
        "'@x",
        "'-2+3",
        "-3.5 dB",
        "-1",
    ]


def test_server_uses_only_loopback(monkeypatch):
    from streamlit import net_util
    from streamlit.web import cli
    from streamlit.web.server.server_util import is_url_from_allowed_origins

    lookup = Mock()
    start = Mock()
    for module, name, mock in (
        (net_util, "get_external_ip", lookup),
        (net_util, "get_internal_ip", lookup),
        (cli, "main", start),
    ):
        monkeypatch.setattr(module, name, mock)
    server.serve_dashboard("study", 8501)
    assert not is_url_from_allowed_origins("http://other.invalid") and not lookup.called
    flags = start.call_args.args[0]
    assert {"--server.address=127.0.0.1", "--browser.gatherUsageStats=false"} <= set(flags)
    for name, value in (
        pd.json_normalize(tomllib.loads((ROOT / ".streamlit" / "config.toml").read_text())).iloc[0].items()
    ):
        assert all(f"--{name}={str(part).lower()}" in flags for part in (value if isinstance(value, list) else [value]))


def test_messages_name_fields_and_not_flags():
    markdown = format_message("Set `holdout=300` or `shape={'x': '1,8'}`, then `tune('study')`.")
    assert markdown.replace("\\", "") == 'Set “Held-out samples” = 300 or shape."x" = "1,8", then “Start tuning”.'
